"""The worker between the two hooks of a compaction, and a session that goes on after the first of them."""

import os
import signal

import pytest
from support.briefs import after
from support.machine import eventually
from support.rows import Chat

import uncompact

RULE, TASK, LATER_TASK = "Never skip a job.", "Round the invoices per line.", "Resize the avatars on upload."


@pytest.fixture
def chat(machine):
    machine.commit(dict.fromkeys(["billing/invoice.py", "people/avatar.py", "main.py"], "pass\n"))
    return Chat(machine.project).turn("Get the shop ready for spring.").turn(RULE).turn(TASK)


@pytest.fixture
def large(machine, monkeypatch):
    """Any transcript is left to the worker, which does nothing before `finish_background`."""
    monkeypatch.setattr(uncompact, "BACKGROUND_FROM", 1)
    monkeypatch.setattr(uncompact, "_detach", lambda *request: machine.detached.append(request) or True)


def tasks(machine):
    return [snapshot["task"].strip('"') for snapshot in machine.run("snapshots", "--json").json]


def likeliest(brief):
    return after("Likely needed next: ", brief).split(", ")[0]


@pytest.mark.parametrize("size", ["small", "large"])
@pytest.mark.parametrize("worker_ran", [True, False])
def test_if_the_transcript_has_grown_the_snapshot_and_the_map_are_the_later_tasks(
    machine, chat, request, size, worker_ran
):
    if size == "large":
        request.getfixturevalue("large")
    machine.hook("PreCompact", machine.transcript(chat))
    if worker_ran:
        machine.finish_background()
        assert tasks(machine) == [TASK]
    brief = machine.hook("SessionStart", machine.transcript(chat.user(LATER_TASK).compact())).context
    assert tasks(machine) == [LATER_TASK] and likeliest(brief) == "people/avatar.py"
    assert "- Trigger: auto\n" in machine.run("snapshots", "show").out


def test_if_the_task_is_the_same_the_snapshot_still_gets_the_later_work(machine, chat):
    machine.hook("PreCompact", machine.transcript(chat))
    machine.finish_background()
    brief = machine.hook("SessionStart", machine.transcript(chat.edit("main.py").compact())).context
    assert tasks(machine) == [TASK] and "main.py" in machine.run("snapshots", "show").out
    assert likeliest(brief) == "billing/invoice.py"


def test_a_worker_that_comes_after_the_brief_changes_nothing(machine, chat, large):
    machine.hook("PreCompact", machine.transcript(chat))
    assert tasks(machine) == []
    assert RULE in machine.hook("SessionStart", machine.transcript(chat.compact())).context
    machine.transcript(chat.user(LATER_TASK))
    machine.finish_background()
    assert tasks(machine) == [TASK]


def test_two_workers_for_one_compaction_save_one_snapshot(machine, chat, large):
    path = machine.transcript(chat)
    for _ in range(2):
        machine.hook("PreCompact", path)
    assert len(machine.detached) == 2
    machine.finish_background()
    assert RULE in machine.hook("SessionStart", path).context and tasks(machine) == [TASK]


def test_a_worker_whose_transcript_is_gone_stores_no_snapshot(machine, chat, large):
    path = machine.transcript(chat)
    machine.hook("PreCompact", path)
    path.unlink()
    [(arguments, _)] = machine.detached
    machine.run(*arguments)
    assert tasks(machine) == []


def test_no_worker_starts_while_the_config_cannot_be_read(machine, chat, large):
    machine.write(machine.config, "{broken")
    path = machine.transcript(chat)
    machine.hook("PreCompact", path)
    assert machine.detached == [] and RULE in machine.hook("SessionStart", path).context


def test_the_hooks_and_the_worker_neither_send_nor_catch_signals(machine, chat, large, monkeypatch):
    machine.configure(sections=["goal", "rules", "said", "work"])  # the map's git has a time limit of its own
    calls, path = [], machine.transcript(chat)
    with monkeypatch.context() as patch:
        for module, name in ((os, "kill"), (os, "killpg"), (signal, "signal")):
            patch.setattr(module, name, lambda *call: calls.append(call), raising=False)
        machine.hook("PreCompact", path)
        machine.finish_background()
        machine.hook("PreCompact", path)
        brief = machine.hook("SessionStart", path).context
    assert calls == [] and RULE in brief


@pytest.mark.parametrize("waits", [True, False])
def test_with_a_real_worker_the_brief_is_whole_and_the_snapshot_is_saved_once(machine, chat, waits):
    for number in range(120):
        chat.shell(f"cat logs/day{number}.txt", "an ordinary line of the log\n" * 400)
    path = machine.transcript(chat)
    assert path.stat().st_size > uncompact.BACKGROUND_FROM
    assert machine.spawn("run", stdin=machine.payload("PreCompact", path)).err == ""
    if waits:
        eventually(lambda: tasks(machine))
    outcome = machine.spawn("run", stdin=machine.payload("SessionStart", path))
    assert RULE in outcome.context and TASK in outcome.context and "Problem" not in outcome.json["systemMessage"]
    assert tasks(machine) == [TASK]
