"""The slash commands, as the hook that answers them."""

import re

import pytest
from support.briefs import goal_block
from support.machine import ROOT
from support.past import GOAL, NEW, OLD, OTHER_GOAL, PIN, RULE, SILENCE, TASK, given, slash, to_model, to_user
from support.saved import Saved

NO_PUSH = "Never push to main."
VERBS = ["brief", "learn", "pin", "recall", "resume", "rules", "sessions", "status", "unpin"]


@pytest.mark.parametrize(
    "text",
    [
        'Say "done", don\'t say `ok`.',
        "Keep $HOME and $(touch made) as is; a\\b",
        "Never run it with --debug",
        "一\n  二 <b>",
    ],
)
def test_pin_stores_the_text_exactly_as_typed(machine, old, text):
    assert "The user pinned this" in to_model(slash(machine, old, f"pin {text}"))
    assert machine.run("pin", "--json").json == [{"number": 1, "text": text}] and not list(machine.project.iterdir())


def test_pin_tells_both_the_model_and_the_user(machine, old):
    outcome = slash(machine, old, f"pin {PIN}")
    assert PIN in to_model(outcome) and PIN in outcome.json["systemMessage"]


@pytest.mark.parametrize("line", ["pin  ", "pin list", "unpin", "rules"])
def test_a_list_of_the_pins_is_for_the_user_alone_and_adds_none(machine, old, line):
    machine.run("pin", PIN)
    assert re.search(f"1 +{PIN}", to_user(slash(machine, old, line))) and len(machine.run("pin", "--json").json) == 1


@pytest.mark.parametrize("line", ["pin", "rules", "brief"])
def test_the_user_is_told_when_the_pins_cannot_be_read(machine, old, line):
    machine.write(machine.pins, "{")
    assert "pins.json" in to_user(slash(machine, old, line))


MISTAKES = ["pin rm 1", "pin clear", "pin t9.1", "pin " + "long " * 999, "unpin 1 2", "unpin lint", "unpin 1 t99"]


@pytest.mark.parametrize("line", [*MISTAKES, "unpin t3", "recall", "recall --yes mailer"], ids=lambda line: line[:20])
def test_a_mistake_is_shown_to_the_user_and_changes_nothing(machine, old, line):
    machine.run("pin", PIN)
    before = machine.pins.read_bytes()
    assert "did not work" in to_user(slash(machine, old, line)) and machine.pins.read_bytes() == before


@pytest.fixture
def ruled(machine, fresh):
    """A session with a pin, and two rules in its second turn."""
    machine.run("pin", PIN)
    fresh.turn(GOAL).turn(f"{RULE} {NO_PUSH}").turn(TASK).save()
    return fresh


def test_rules_lists_the_pins_and_the_sessions_rules_with_their_ids(machine, ruled):
    slash(machine, ruled, "unpin t2.1")
    listed = dict(re.findall(r"(?m)^ +(\S+) +(.+)", to_user(slash(machine, ruled, "rules"))))
    assert listed == {"1": PIN, "t2.1": f"(dropped) {RULE}", "t2.2": NO_PUSH}


@pytest.mark.parametrize(
    ("ids", "dropped"),
    [("t2.1", [RULE]), ("T2.2", [NO_PUSH]), ("1", [PIN]), ("1, t2.2", [PIN, NO_PUSH])]
    + [(turn, [RULE, NO_PUSH]) for turn in ("t2", "--turn 2", "--turn=t2")],
)
def test_unpin_drops_exactly_what_is_named_and_tells_the_model_and_the_user(machine, ruled, ids, dropped):
    outcome = slash(machine, ruled, f"unpin {ids}")
    for told in (to_model(outcome), outcome.json["systemMessage"]):
        assert [text for text in (PIN, RULE, NO_PUSH) if text in told] == dropped
    brief = to_user(slash(machine, ruled, "brief"))
    assert [text for text in (PIN, RULE, NO_PUSH, TASK) if text not in brief] == dropped


def test_undo_brings_back_exactly_what_is_named(machine, ruled):
    slash(machine, ruled, "unpin t2")
    note, brief = to_model(slash(machine, ruled, "unpin t2.2 --undo")), to_user(slash(machine, ruled, "brief"))
    assert "back" in note and NO_PUSH in note and NO_PUSH in brief and RULE not in note + brief


def test_pin_takes_the_ids_of_rules_that_were_said(machine, ruled):
    assert NO_PUSH in slash(machine, ruled, "pin t2.1 t2.2").json["systemMessage"]
    assert [pin["text"] for pin in machine.run("pin", "--json").json] == [PIN, RULE, NO_PUSH]


@pytest.mark.parametrize(
    "line", ["recall mailer", "recall --turn 3", "recall --all mailer", "recall --session 3f9d the"]
)
def test_recall_shows_the_user_what_the_command_prints(machine, old, new, monkeypatch, line):
    shown = to_user(slash(machine, old, line))
    monkeypatch.setenv("CLAUDE_CODE_SESSION_ID", OLD)
    assert "mailer" in shown and shown == machine.run(*line.split()).out.rstrip("\n")


def test_status_shows_the_user_the_settings_in_force_and_no_pattern(machine, old):
    machine.configure(carry_over=True, max_tokens=900, sections=["goal", "work"], redact=["falcon-\\d+"])
    shown = to_user(slash(machine, old, "status"))
    assert "900 tokens of goal, work" in shown and "carry_over on, 1 pattern" in shown and "falcon" not in shown
    assert shown == machine.run("status").out.rstrip("\n")


def test_brief_shows_the_user_what_a_compaction_would_get_and_saves_no_snapshot(machine, old, fresh):
    words = goal_block(to_user(slash(machine, old, "brief")))
    assert RULE in words and words == goal_block(machine.run("brief").out)
    assert RULE not in to_user(slash(machine, fresh, "brief")) and not machine.snapshots.exists()


def test_sessions_shows_the_user_all_sessions_or_those_with_the_words(machine, new, fresh):
    for words in ("", "redis"):
        shown = to_user(slash(machine, fresh, f"sessions {words}"))
        assert shown.startswith(machine.run("sessions", words).out) and "/uncompact:resume ID" in shown
        assert GOAL in shown and (OTHER_GOAL in shown) == (not words)
    assert "no session with those words" in to_user(slash(machine, fresh, "sessions zeppelin"))


def test_sessions_shows_only_the_newest_that_were_used_and_finds_an_older_one_by_words(machine, old, fresh):
    for number in range(20):
        Saved(machine, f"{number:08}").turn(OTHER_GOAL).save()
        Saved(machine, f"unused-{number}").local("model", "opus").save()
    shown = to_user(slash(machine, fresh, "sessions"))
    assert shown.startswith("00000019") and shown.count(OTHER_GOAL) == 15 and GOAL not in shown
    assert GOAL in to_user(slash(machine, fresh, "sessions cron"))


def test_resume_gives_the_model_the_session_before_or_the_one_named(machine, old, new, fresh):
    assert RULE in to_model(slash(machine, new, "resume"))
    assert OTHER_GOAL in to_model(slash(machine, old, "resume  3f9d "))
    assert RULE in to_model(slash(machine, fresh, "resume cron queue"))
    ambiguous = to_user(slash(machine, fresh, "resume 3f9"))
    assert OLD in ambiguous and NEW in ambiguous and RULE not in ambiguous


@pytest.mark.parametrize(
    "prompt", ["/pin A", "/other:pin A", "/uncompact:pins A", "/uncompact:install", "Run /uncompact:pin A", ""]
)
def test_any_other_prompt_gets_no_answer(machine, old, prompt):
    assert machine.hook("UserPromptSubmit", old.path, prompt=prompt) == SILENCE and not machine.pins.exists()


@pytest.mark.parametrize("verb", VERBS)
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
    assert sorted(texts) == VERBS
    for text in texts.values():
        assert "asks for nothing" in text and "disable-model-invocation: true" in text and "$ARGUMENTS" not in text
