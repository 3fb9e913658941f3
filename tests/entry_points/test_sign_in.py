"""Several installs give one answer: the first entry to sign in for an event gives it."""

import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.rows import opened

NEW, OLD, BY_HAND, FLAGGED = "--hook", "--scope user", "", "--sections work"


def speakers(machine, *entries, event="SessionStart", **fields):
    """Run entries, each given as its flags, for one event; those that answer."""
    path = machine.transcript(opened().turn("Never push to main."))
    return [flags for flags in entries if machine.hook(event, path, *flags.split(), **fields).out]


@pytest.mark.parametrize(
    ("event", "fields"),
    [
        ("SessionStart", {}),
        ("SubagentStart", {"agent_id": "a1"}),
        ("UserPromptSubmit", {"prompt": "/uncompact:rules"}),
    ],
)
def test_the_first_entry_answers_each_time_that_an_event_happens(machine, event, fields):
    assert speakers(machine, NEW, NEW, event=event, **fields) == [NEW, NEW]
    assert speakers(machine, NEW, OLD, BY_HAND, FLAGGED, event=event, **fields) == [NEW]
    assert speakers(machine, OLD, BY_HAND, NEW, event=event, **fields) == [OLD]


def test_the_guards_of_two_installs_hold_a_call_once_between_them(machine):
    call = {"tool_name": "Bash", "tool_input": {"command": "git push origin main"}, "tool_use_id": "toolu_push"}
    assert speakers(machine, NEW, OLD, event="PreToolUse", **call) == [NEW]


def test_an_entry_with_flags_of_its_own_silences_none_without(machine):
    assert speakers(machine, FLAGGED, NEW) == [FLAGGED, NEW]


def test_an_entry_is_silent_only_for_the_very_same_event(machine, monkeypatch):
    assert speakers(machine, NEW) and speakers(machine, OLD, session_id="another")
    machine.skip_ahead(60)
    assert speakers(machine, OLD)
    monkeypatch.setenv("CLAUDE_PID", "4242")
    assert speakers(machine, BY_HAND)


def test_installs_that_differ_only_in_their_python_give_one_brief(machine, monkeypatch):
    assert speakers(machine, NEW)
    monkeypatch.setattr(sys, "executable", str(machine.folder / "python3.14"))
    assert not speakers(machine, NEW)


def test_entries_that_start_together_give_one_brief(machine):
    path = machine.transcript(opened())

    def answer(flags):
        return machine.spawn("run", *flags.split(), stdin=machine.payload("SessionStart", path)).out

    with ThreadPoolExecutor(4) as pool:
        for _ in range(3):
            assert len(list(filter(None, pool.map(answer, [NEW, OLD, BY_HAND, "--scope plugin"])))) == 1


def test_with_an_unusable_store_every_entry_answers(machine):
    machine.store.mkdir(parents=True)
    assert speakers(machine, NEW, OLD) == [NEW, OLD]
