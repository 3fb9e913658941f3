"""`learn`: what the user said across a project's sessions, for a model to propose pins from."""

import re

import pytest
from support.past import GOAL, NEW, OLD, OTHER_GOAL, PIN, RULE, TASK, THIRD, slash, to_model, to_user, unlike_turns
from support.saved import Saved

HABIT = "Always run the linter before you commit."


def learnt(machine):
    return {entry["text"]: entry["sessions"] for entry in machine.run("learn", "--json").json}


def quoted(text):
    return [line for line in text.splitlines() if line[:1] == "s" and line[1].isdigit()]


def test_only_the_users_own_words_in_this_project_are_listed(machine, old, new, foreign):
    new.turn("yes", "Always water the plants.").shell("cat notes", "Never feed the cat.")
    new.fired("Always check the build.").say("Checked.").teammate("Never touch my files.").say("Fine.")
    new.skill("uncompact:learn").say("/uncompact:pin Never skip lunch.").save()
    assert learnt(machine) == {GOAL: [OLD], RULE: [OLD], TASK: [OLD], OTHER_GOAL: [NEW]}


def test_secrets_pasted_lines_and_struck_turns_are_left_out(machine, old, fresh):
    machine.configure(redact=["falcon-\\d+"])
    token, log = "ghp_" + "a1B2" * 9, "".join(f"12:00:{second:02} INFO always retrying\n" for second in range(40))
    old.turn(f"Always deploy to falcon-77 with {token}.").turn(f"Explain this log to me.\n```\n{log}```").save()
    machine.run("unpin", "--turn", 2, "--session", OLD)
    for text in (machine.run("learn").out, to_model(slash(machine, fresh, "learn"))):
        assert "Always deploy to" in text and "Explain this log to me." in text
        assert not [words for words in ("falcon-77", token, "12:00:20", RULE) if words in text]


def test_like_messages_are_merged_with_their_sessions_and_come_first(machine, old, new):
    old.turn("always run the linter before you commit!").save()
    new.turn(HABIT).turn(HABIT).save()
    Saved(machine, THIRD).turn("Never run the linter before you commit.").save()
    said = learnt(machine)
    assert said[HABIT] == [NEW, OLD] and sum("linter" in text for text in said) == 2
    assert quoted(machine.run("learn").out)[0] == f's2 s3 "{HABIT}"'


@pytest.mark.parametrize(
    ("wording", "earlier", "later"),
    [
        ("Always run the staging server of the billing service on port {}.", "8080", "9090"),
        ("Always indent with {}.", "tabs instead of spaces", "spaces instead of tabs"),
        ("Always install the billing service's frontend packages from the workspace root using {}.", "pnpm", "yarn"),
        ("Always run the full test suite {} you commit.", "before", "after"),
    ],
)
def test_a_message_is_not_credited_to_a_session_that_said_something_else(machine, wording, earlier, later):
    Saved(machine, OLD).turn(wording.format(earlier)).save()
    Saved(machine, NEW).turn(wording.format(later)).save()
    assert learnt(machine)[wording.format(later)] == [NEW]


def test_what_a_fork_inherited_was_said_only_once(machine, old):
    old.fork(NEW).turn(HABIT).save()
    assert {text: len(sessions) for text, sessions in learnt(machine).items()} == {GOAL: 1, RULE: 1, TASK: 1, HABIT: 1}


def test_a_long_message_is_cut_to_what_may_last(machine):
    Saved(machine, OLD).turn("The page looked odd again this morning. " * 8 + HABIT).save()
    [text] = learnt(machine)
    assert HABIT in text and len(text) < 240


def test_the_model_is_asked_for_pins_and_nothing_is_pinned_for_the_user(machine, old, fresh):
    machine.run("pin", PIN)
    text = to_model(slash(machine, fresh, "learn"))
    for words in ("up to a dozen", "one-off", "CLAUDE.md", "`/uncompact:pin TEXT`", f'Already pinned: "{PIN}"'):
        assert words in text
    assert len(quoted(text)) == 3 and quoted(text) == quoted(machine.run("learn").out)
    assert len(machine.run("pin", "--json").json) == 1 and "the rest" not in text


@pytest.mark.parametrize("wording", ["Have a look at why the {} is on the {} or the {}.", "Repair 🚀🚀🚀🚀 {} and {}."])
def test_the_hook_gives_the_best_10_000_characters_and_a_command_for_the_rest(machine, fresh, wording):
    unlike_turns(Saved(machine, OLD).turn(GOAL).turn(HABIT), wording, 600).save()
    text = to_model(slash(machine, fresh, "learn"))
    best, command = quoted(text), re.findall("`([^`]+ learn)`", text.splitlines()[-1])
    assert 9_000 < len(text.encode("utf-16-le")) // 2 <= 10_000 and f's1 "{HABIT}"' in best and command
    everything = quoted(machine.run("learn").out)
    assert everything[: len(best)] == best and len(best) < len(everything)


def test_with_nothing_said_only_the_user_is_told(machine, fresh):
    assert "said nothing yet" in machine.run("learn").out and learnt(machine) == {}
    assert "said nothing yet" in to_user(slash(machine, fresh, "learn"))


def test_the_words_of_a_deleted_session_are_not_given_again(machine, old, new, fresh):
    assert RULE in to_model(slash(machine, fresh, "learn"))
    old.path.unlink()
    assert quoted(to_model(slash(machine, fresh, "learn"))) == [f's1 "{OTHER_GOAL}"']
