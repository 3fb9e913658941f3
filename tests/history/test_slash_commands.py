"""The slash commands, as the hook that answers them."""

import pytest
from support.machine import ROOT
from support.past import GOAL, NEW, OLD, OTHER_GOAL, PIN, RULE, SILENCE, TASK, given, slash, to_model, to_user
from support.saved import Saved


@pytest.mark.parametrize(
    "text",
    ['Say "done", don\'t say `ok`.', "Keep $HOME and $(touch made) as is; a\\b", "--json", "list", "一\n  二 <b>"],
)
def test_pin_stores_the_text_exactly_as_typed(machine, old, text):
    assert "The user pinned this" in to_model(slash(machine, old, f"pin {text}"))
    assert machine.run("pin", "--json").json == [{"number": 1, "text": text}] and not list(machine.project.iterdir())


def test_pin_tells_the_model_the_text_and_alone_shows_the_user_the_pins(machine, old):
    assert "Nothing is pinned" in to_user(slash(machine, old, "pin"))
    assert PIN in to_model(slash(machine, old, f"pin {PIN}"))
    assert "did not work" in to_user(slash(machine, old, "pin " + "long " * 999))
    for line in ("pin  ", "unpin"):
        assert to_user(slash(machine, old, line)).endswith(f'\n1. "{PIN}"')


def test_unpin_removes_a_pin_and_tells_the_model_that_it_no_longer_holds(machine, old):
    machine.run("pin", "Always lint.")
    machine.run("pin", PIN)
    assert 'no longer hold: "Always lint."' in to_model(slash(machine, old, "unpin 1"))
    for wrong in ("2", "0", "lint", "t99"):
        assert "did not work" in to_user(slash(machine, old, f"unpin {wrong}"))
    assert machine.run("pin", "--json").json == [{"number": 1, "text": PIN}]


@pytest.mark.parametrize("turn", ["t2", "--turn 2", "--turn=t2"])
def test_unpin_strikes_a_turn_and_brings_it_back(machine, old, turn):
    assert f'no longer hold: "{RULE}"' in to_model(slash(machine, old, f"unpin {turn}"))
    assert RULE not in to_user(slash(machine, old, "brief"))
    assert f'back: "{RULE}"' in to_model(slash(machine, old, f"unpin {turn} --undo"))
    assert RULE in to_user(slash(machine, old, "brief"))


def test_brief_shows_the_user_what_a_compaction_would_get_and_saves_no_snapshot(machine, old, fresh):
    assert to_user(slash(machine, old, "brief")) == machine.run("dry-run").out.rstrip("\n")
    assert RULE not in to_user(slash(machine, fresh, "brief")) and not machine.snapshots.exists()


def test_sessions_shows_the_user_all_sessions_or_those_with_the_words(machine, new, fresh):
    for words in ("", "redis"):
        shown = to_user(slash(machine, fresh, f"sessions {words}"))
        assert shown.startswith(machine.run("sessions", words).out) and "/uncompact:resume ID" in shown
        assert GOAL in shown and (OTHER_GOAL in shown) == (not words)
    assert "no session with those words" in to_user(slash(machine, fresh, "sessions zeppelin"))


def test_sessions_shows_only_the_newest_and_finds_an_older_one_by_words(machine, old, fresh):
    for number in range(20):
        Saved(machine, f"{number:08}").turn(OTHER_GOAL).save()
    shown = to_user(slash(machine, fresh, "sessions"))
    assert shown.startswith("00000019") and shown.count(OTHER_GOAL) == 15 and GOAL not in shown
    assert GOAL in to_user(slash(machine, fresh, "sessions cron"))


def test_sessions_is_not_emptied_by_newer_sessions_in_which_nothing_was_said(machine, old, fresh):
    for number in range(15):
        Saved(machine, f"{number:08}").local("model", "opus").save()
    assert GOAL in to_user(slash(machine, fresh, "sessions"))


def test_resume_gives_the_model_the_session_before_or_the_one_named(machine, old, new, fresh):
    assert RULE in to_model(slash(machine, new, "resume"))
    assert OTHER_GOAL in to_model(slash(machine, old, "resume  3f9d "))
    assert RULE in to_model(slash(machine, fresh, "resume cron queue"))
    ambiguous = to_user(slash(machine, fresh, "resume 3f9"))
    assert OLD in ambiguous and NEW in ambiguous and RULE not in ambiguous


@pytest.mark.parametrize("prompt", ["/pin A", "/other:pin A", "/uncompact:pins A", "Run /uncompact:pin A", ""])
def test_any_other_prompt_gets_no_answer(machine, old, prompt):
    assert machine.hook("UserPromptSubmit", old.path, prompt=prompt) == SILENCE and not machine.pins.exists()


def test_the_further_hooks_of_learn_answer_no_other_command(machine, old):
    assert slash(machine, old, f"pin {PIN}", "--part", 2) == SILENCE and not machine.pins.exists()


@pytest.mark.parametrize("verb", ["brief", "learn", "pin", "resume", "sessions", "unpin"])
def test_our_own_commands_are_not_taken_for_the_task(machine, old, verb):
    old.skill(f"uncompact:{verb}", "the invoices of last week").say("Here it is.")
    assert machine.preview(old)["task"] == TASK


def test_what_was_pinned_by_the_command_shows_once_and_goes_when_it_is_unpinned(machine, old):
    note = to_model(slash(machine, old, "pin Always lint."))
    given(old.skill("uncompact:pin", "Always lint."), note).say("Pinned.").filler(1)
    assert machine.brief(old).count("Always lint.") == 1
    given(old.skill("uncompact:unpin", "1"), to_model(slash(machine, old, "unpin 1"))).say("Removed.").save()
    assert "Always lint." not in machine.brief(old) + machine.run("learn").out


def test_every_commands_text_asks_for_nothing_and_is_for_the_user_alone():
    texts = {path.stem: path.read_text() for path in (ROOT / ".claude-plugin/commands").iterdir()}
    assert sorted(texts) == ["brief", "learn", "pin", "resume", "sessions", "unpin"]
    for text in texts.values():
        assert "asks for nothing" in text and "disable-model-invocation: true" in text and "$ARGUMENTS" not in text
