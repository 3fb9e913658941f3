"""The hooks of a compaction, the worker between them, and what they leave for each other."""

import pytest
from support.briefs import compaction, stored, summariser_stops
from support.machine import eventually
from support.rows import Chat, opened

import uncompact

RULE, TASK, LATER_TASK = "Never skip a job.", "Round the invoices per line.", "Resize the avatars on upload."
TOLD = {"trigger": "manual", "custom_instructions": "The relay is on crane."}


@pytest.fixture
def chat(machine):
    return Chat(machine.project).turn("Get the shop ready for spring.").turn(RULE).turn(TASK)


def begin(machine, chat, **fields):
    """A compaction, up to the end of its worker."""
    path = machine.transcript(chat)
    assert machine.hook("PreCompact", path, **fields) == (0, "", "")
    machine.finish_background()
    return path


def tasks(machine):
    return [snapshot["task"].strip('"') for snapshot in machine.run("snapshots", "--json").json]


def test_the_brief_is_the_same_whether_the_worker_ran_or_not(machine, chat):
    machine.commit(dict.fromkeys(["billing/invoice.py", "people/avatar.py", "main.py"], "pass\n"))
    chat.shell("make check", "1 failed", 1).edit("main.py").todos(Drain="pending").plan("# Round\nUse cents.")
    with_it, without = (compaction(machine, chat, "Get the shop ready for spring.", ran, **TOLD) for ran in (1, 0))
    assert with_it == without and RULE in with_it.context and tasks(machine) == [TASK, TASK]


def test_the_workers_draft_spares_the_last_hook_the_reading(machine, chat):
    path = begin(machine, chat)
    path.write_bytes(chat.data().replace(b"skip", b"lose") + b'{"type":"last-prompt"}\n')
    assert RULE in machine.hook("SessionStart", path).context


def test_if_the_session_went_on_the_brief_its_map_and_the_snapshot_are_the_later_tasks(machine, chat):
    machine.commit(dict.fromkeys(["billing/invoice.py", "people/avatar.py", "main.py"], "pass\n"))
    begin(machine, chat)
    assert tasks(machine) == [TASK]
    brief = machine.hook("SessionStart", machine.transcript(chat.user(LATER_TASK).compact())).context
    assert LATER_TASK in brief and brief == machine.brief(chat) and tasks(machine) == [LATER_TASK]


CHANGES = {
    "a call": (lambda machine, chat: machine.transcript(chat.edit("late.py")), "late.py"),
    "a reply": (lambda machine, chat: machine.transcript(chat.say("One more thing.")), "One more thing."),
    "words in mid-turn": (lambda machine, chat: machine.transcript(chat.interject("Never hum.")), "Never hum."),
    "a shorter file": (lambda machine, chat: machine.transcript(Chat().user("Oil the gate.")), "Oil the gate."),
    "a pin": (lambda machine, chat: machine.run("pin", "Use metric units."), "metric"),
    "a dropped rule": (lambda machine, chat: machine.run("unpin", "t2.1", "--transcript", "../session-1.jsonl"), RULE),
    "a pattern": (lambda machine, chat: machine.configure(redact=["spring"]), "spring"),
    "the sections": (lambda machine, chat: machine.configure(sections=["work"]), RULE),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_draft_that_has_gone_stale_is_not_given(machine, chat, change):
    make, words = CHANGES[change]
    was_there, path = words in machine.brief(chat), begin(machine, chat)
    make(machine, chat)
    assert (words in machine.hook("SessionStart", path).context) != was_there


def test_a_result_that_came_after_the_draft_is_in_the_brief(machine, chat):
    result = chat.shell("make check", "no such table", 2).rows.pop()
    path = begin(machine, chat)
    chat.rows.append(result)
    machine.transcript(chat)
    assert "no such table" in machine.hook("SessionStart", path).context


def test_only_the_newest_of_two_workers_counts(machine, chat):
    path = machine.transcript(chat)
    machine.hook("PreCompact", path, **TOLD)
    begin(machine, chat)
    assert "crane" not in machine.hook("SessionStart", path).context and tasks(machine) == [TASK]


@pytest.mark.parametrize("worker", [True, False])
def test_what_compact_was_told_is_given_once_and_is_no_task(machine, chat, worker):
    assert compaction(machine, chat, worker=worker, **TOLD).context.count("crane") == 1
    chat.local("compact", TOLD["custom_instructions"])
    assert compaction(machine, chat, worker=worker, **TOLD).context.count("crane") == 1
    assert tasks(machine) == [TASK, TASK]


@pytest.mark.parametrize("content", [None, b"", b'{"type":"from the future"}\n'])
def test_without_a_transcript_model_and_user_are_told_and_the_pins_still_come(machine, chat, content):
    machine.run("pin", "Use metric units.")
    compaction(machine, chat)
    path = machine.transcript(content or b"")
    if content is None:
        path.unlink()
    outcome = machine.hook("SessionStart", path)
    assert "rely on the summary" in outcome.context and "metric" in outcome.context and RULE not in outcome.context
    assert path.name in outcome.json["systemMessage"] and tasks(machine) == [TASK]


@pytest.mark.parametrize("waits", [True, False])
def test_with_a_real_worker_the_brief_is_whole_and_the_snapshot_is_saved_once(machine, chat, waits):
    path = machine.transcript(chat)
    assert machine.spawn("run", stdin=machine.payload("PreCompact", path)).err == ""
    if waits:
        eventually(lambda: tasks(machine))
    outcome = machine.spawn("run", stdin=machine.payload("SessionStart", path))
    assert RULE in outcome.context and TASK in outcome.context and "Problem" not in outcome.json["systemMessage"]
    assert tasks(machine) == [TASK]


# What stays in the store


@pytest.fixture
def words_left(machine):
    """Snapshots, which are meant to last, go elsewhere."""
    machine.configure(snapshot_dir=str(machine.folder / "snapshots"))
    return lambda: [word for word in ("spring", "skip a job", "invoices", "crane", "heron") if word in stored(machine)]


@pytest.mark.parametrize("worker", [True, False])
def test_once_the_brief_is_given_the_store_holds_none_of_the_users_words(machine, chat, words_left, worker):
    assert RULE in compaction(machine, chat.filler(40), "The host is heron.", worker, **TOLD).context
    machine.finish_background()
    assert words_left() == [] and len(tasks(machine)) == 1


@pytest.mark.parametrize("stage", [(uncompact.Pins, "read_session"), (uncompact, "make_offline_map")])
def test_a_worker_that_is_overtaken_writes_nothing_afterwards(machine, chat, words_left, monkeypatch, stage):
    path, go_on = machine.transcript(chat), getattr(*stage)

    def overtaken(*arguments):
        assert RULE in machine.spawn("run", stdin=machine.payload("SessionStart", path)).context
        return go_on(*arguments)

    monkeypatch.setattr(*stage, overtaken)
    begin(machine, chat, **TOLD)
    assert words_left() == [] and "Sent to the model" in machine.run("snapshots", "show").out


@pytest.mark.parametrize("event", ["PreCompact", "SessionStart", "SubagentStart"])
def test_what_a_cancelled_compaction_left_expires_and_reaches_no_other_session(machine, chat, words_left, event):
    summariser_stops(machine, begin(machine, chat, **TOLD), "The host is heron.")
    other = machine.transcript(opened(), "other")
    assert "crane" not in machine.hook("SessionStart", other).context and len(words_left()) == 5
    machine.skip_ahead(2 * 3600)
    machine.hook(event, other)
    assert words_left() == []
