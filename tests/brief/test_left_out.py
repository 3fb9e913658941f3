"""What the user is told of a brief: what it holds, and what did not fit."""

import re

from support.briefs import left_out
from support.rows import Chat, opened

import uncompact

RULES = {turn: f"Never rename the column legacy_{turn} of orders." for turn in range(2, 42)}


def many_rules():
    chat = opened()
    for rule in RULES.values():
        chat.turn(rule)
    return chat.user("Port the mailer to the queue.")


def printed(machine, chat, *flags):
    outcome = machine.run("dry-run", "--left-out", "--transcript", machine.transcript(chat), *flags)
    assert outcome.status == 0
    return outcome.out.splitlines()


def test_each_message_is_either_in_the_brief_or_left_out_with_its_turn(machine):
    preview = machine.preview(many_rules(), "--max-tokens", 400, "--sections", "goal,rules,said")
    missing = {turn: rule for turn, rule in RULES.items() if rule not in preview["text"]}
    assert preview["left_out"] == [{"turn": turn, "text": rule} for turn, rule in missing.items()]
    assert 10 < len(missing) == left_out(preview["text"])["message"]
    lines = printed(machine, many_rules(), "--max-tokens", 400, "--sections", "goal,rules,said")
    assert lines == [f"t{turn} {rule}" for turn, rule in missing.items()]


def test_when_all_fits_that_is_said(machine):
    assert machine.preview(many_rules())["left_out"] == []
    assert printed(machine, many_rules()) == ["Nothing was left out."]


def test_of_a_message_that_is_shown_in_part_only_the_rest_is_listed(machine):
    sentences = [f"Open screen {number} next." for number in range(60)]
    preview = machine.preview(
        Chat().turn(" ".join(sentences)).filler(1), "--max-tokens", 300, "--sections", "goal,said"
    )
    [entry] = preview["left_out"]
    assert entry["turn"] == 1 and all((text in entry["text"]) != (text in preview["text"]) for text in sentences)


def test_a_pin_that_does_not_fit_is_listed_without_a_turn(machine):
    pin = "Speak " + "very " * 150 + "softly."
    machine.run("pin", pin)
    outcome = machine.run("dry-run", "--json", "--max-tokens", 150, "--transcript", machine.transcript(opened()))
    assert outcome.json["left_out"][0] == {"turn": None, "text": pin}


def test_work_that_does_not_fit_is_listed_too(machine):
    chat = opened().user("Port the mailer to the queue.")
    for number in range(12):
        chat.edit(f"part{number}.py")
    assert printed(machine, chat) == ["t2 Edited in any turn, roughly newest first: part1.py, part0.py"]


def test_what_a_very_long_session_no_longer_has_at_hand_is_listed(machine):
    preview = machine.preview(opened().filler(1000))
    listed = [entry["turn"] for entry in preview["left_out"] if "legend" in entry["text"]]
    assert len(set(listed)) == 1000 - preview["text"].count("legend") == left_out(preview["text"])["message"]


# The line after a compaction


def test_the_line_counts_what_the_brief_holds(machine):
    machine.run("pin", "Use metric units.")
    chat = opened().turn("The relay is slow on Mondays.").user("Port the mailer to the queue.")
    chat.todos(Drain="pending", Switch="pending", Plan="completed").edit("mailer.py")
    outcome = machine.hook("SessionStart", machine.transcript(chat))
    assert outcome.json["systemMessage"] == (
        "Uncompact restored your task, 1 pin, 2 messages, 2 todos, 1 edited file, the project map "
        f"({uncompact.estimate_tokens(outcome.context)} tokens)."
    )


def test_the_line_counts_no_rules_and_nothing_that_was_left_out(machine):
    machine.configure(max_tokens=400, sections=["rules", "said"])
    outcome = machine.hook("SessionStart", machine.transcript(many_rules()))
    shown = len(re.findall(r"(?m)^t\d+ ", outcome.context))
    assert shown < 30 and re.fullmatch(
        rf"Uncompact restored {shown} messages \(\d+ tokens\)\.", outcome.json["systemMessage"]
    )
