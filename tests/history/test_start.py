"""What a new session is given, and the line that tells the user of unfinished work."""

import os

import pytest
from support.past import DAY, GOAL, NEW, OLD, OTHER_GOAL, PIN, RULE, SILENCE, TASK, save_aged
from support.saved import Saved


def start(machine, chat, source="startup"):
    return machine.hook("SessionStart", chat.path, source=source)


def stopped(machine, name=OLD, cwd=None):
    return Saved(machine, name, cwd).turn(GOAL).user(TASK).edit("mailer.py")


@pytest.mark.parametrize("source", ["startup", "clear"])
def test_a_new_session_gets_the_pins_and_nothing_else(machine, old, fresh, source):
    machine.commit({"README.md": "# Shop\n\nSells things.\n", "mailer.py": "pass\n"})
    assert start(machine, fresh, source) == SILENCE

    machine.run("pin", PIN)
    machine.run("pin", "Always lint.")
    outcome = start(machine, fresh, source)
    header, *lines = outcome.context.splitlines()
    assert header == "[Uncompact] The user pinned these for every session in this project."
    assert [line.partition('"')[2] for line in lines if not line.startswith("## ")] == [f'{PIN}"', 'Always lint."']
    assert list(outcome.json) == ["hookSpecificOutput"] and not machine.detached


@pytest.mark.parametrize("source", ["resume", "fork"])
def test_a_session_that_keeps_its_context_gets_nothing(machine, old, source):
    machine.run("pin", PIN)
    assert start(machine, old, source) == SILENCE


def test_a_removed_pin_and_another_projects_are_not_given(machine, fresh):
    machine.run("pin", PIN)
    other = machine.write(machine.folder / "other/notes.txt", "").parent
    assert machine.hook("SessionStart", fresh.path, source="startup", cwd=str(other)) == SILENCE
    machine.run("unpin", 1)
    assert start(machine, fresh) == SILENCE


def test_pins_that_cannot_be_read_are_reported_to_the_user(machine, fresh):
    machine.write(machine.pins, "{")
    answer = start(machine, fresh).json
    assert list(answer) == ["systemMessage"] and "pins.json" in answer["systemMessage"]


# Unfinished work

ENDINGS = {
    "after a call": lambda chat: chat,
    "in a call": lambda chat: chat.begin_call("Bash", {"command": "make"}),
    "interrupted": lambda chat: chat.say("Now the tests.").interrupt(),
    "after a nod": lambda chat: chat.say("Shall I go on?").user("yes").edit("queue.py"),
    "far from the prompt": lambda chat: chat.shell("make", "compiled\n" * 30_000),
    "closed with /exit": lambda chat: chat.interrupt().local("exit"),
}


@pytest.mark.parametrize("ending", ENDINGS)
def test_one_line_tells_the_user_what_was_left_and_how_to_bring_it_back(machine, fresh, ending):
    save_aged(ENDINGS[ending](stopped(machine)), 6.5 * DAY)
    what = f'Uncompact: your last session stopped in mid-work 6 days ago: "{TASK}".'
    assert start(machine, fresh).json == {"systemMessage": f"{what} To bring it back: /uncompact:resume {OLD[:8]}"}


def test_the_model_gets_the_pins_but_not_that_line(machine, fresh):
    save_aged(stopped(machine), 60)
    machine.run("pin", PIN)
    outcome = start(machine, fresh)
    assert TASK in outcome.json["systemMessage"] and PIN in outcome.context and "mailer" not in outcome.context


def test_that_line_is_one_short_line_without_secrets(machine, fresh):
    machine.configure(redact=["falcon-\\d+"])
    save_aged(Saved(machine, OLD).user(f"Restart falcon-77.\n\x1b[2J{RULE} " + "And so on. " * 200).edit("a.py"), 60)
    line = start(machine, fresh).json["systemMessage"]
    assert "Restart" in line and "falcon-77" not in line and line.isprintable() and len(line) < 260


QUIET = {
    "finished": lambda machine: save_aged(stopped(machine).say("Ported."), 60),
    "finished, then /exit": lambda machine: save_aged(stopped(machine).say("Ported.").local("exit"), 60),
    "finished, then compacted": lambda machine: save_aged(stopped(machine).say("Ported.").summarise(), 60),
    "finished, then a ! command": lambda machine: save_aged(stopped(machine).say("Ported.").bang("ls", "a.py"), 60),
    "over a week ago": lambda machine: save_aged(stopped(machine), 7.1 * DAY),
    "in another project": lambda machine: save_aged(stopped(machine, cwd=machine.folder / "other"), 60),
    "damaged": lambda machine: machine.write(stopped(machine).path, b"\xffrubbish\n"),
}


@pytest.mark.parametrize("case", QUIET)
def test_nothing_is_said_of_other_sessions(machine, fresh, case):
    QUIET[case](machine)
    assert start(machine, fresh) == SILENCE


def test_only_the_last_session_in_which_the_model_did_anything_counts(machine, fresh):
    save_aged(stopped(machine), 600)
    newer = save_aged(Saved(machine, NEW).user(OTHER_GOAL).interrupt(), 60)
    assert TASK in start(machine, fresh).json["systemMessage"]
    save_aged(newer.turn(OTHER_GOAL), 60)
    assert start(machine, fresh) == SILENCE


def test_a_session_that_another_client_is_running_has_not_stopped(machine, fresh):
    save_aged(stopped(machine), 60)
    note = machine.write(machine.home / f".claude/sessions/{os.getpid()}.json", {"sessionId": OLD})
    assert start(machine, fresh) == SILENCE
    note.unlink()
    assert TASK in start(machine, fresh).json["systemMessage"]
