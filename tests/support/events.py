"""Read a transcript without making a brief of it."""

import uncompact


def session(machine, chat, only_words=False):
    return uncompact.Session(uncompact.Reading(only_words).read(machine.transcript(chat)))


def words_of(session):
    """All that a reading of only the user's words must get right."""
    first_request, task = (message and message.turn for message in (session.goal, session.task))
    said = [message.said for message in session.messages]
    return session.turns, first_request, task, [(each.text, each.how, each.turn, each.row) for each in said]


def said(machine, chat):
    """What the user said, on which the full reading and that of only their words must agree."""
    full = session(machine, chat)
    assert words_of(session(machine, chat, only_words=True)) == words_of(full)
    return [message.said for message in full.messages]


def spoken(machine, chat):
    return [f"t{each.turn} {each.how}: {each.text}" for each in said(machine, chat)]
