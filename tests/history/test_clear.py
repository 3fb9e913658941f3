"""A new or cleared session gets the pins, and more only after a plan or if asked. What is brought back stays."""

import pytest
from support.past import (
    GOAL,
    NEW,
    OLD,
    OTHER_GOAL,
    PIN,
    RULE,
    SILENCE,
    TASK,
    THIRD,
    clear,
    compact,
    found,
    given,
    hold,
    slash,
    to_model,
)
from support.saved import Saved

NO_PUSH, PUSH = "Never push to main.", "git push origin main"


@pytest.mark.parametrize("source", ["startup", "clear"])
def test_a_new_session_gets_the_pins_and_nothing_else(machine, old, fresh, source):
    machine.commit({"README.md": "# Shop\n\nSells good things.\n", "mailer.py": "pass\n"})
    assert machine.hook("SessionStart", fresh.path, source=source) == SILENCE  # though `old` stopped in mid-work
    machine.run("pin", PIN)
    outcome = machine.hook("SessionStart", fresh.path, source=source)
    header, line = (line for line in outcome.context.splitlines() if not line.startswith("<"))
    assert "pinned" in header and PIN in line and list(outcome.json) == ["hookSpecificOutput"] and not machine.detached


@pytest.mark.parametrize(("source", "folder"), [("resume", "project"), ("fork", "project"), ("startup", "other")])
def test_a_session_that_keeps_its_context_or_is_of_another_project_gets_no_pin(machine, old, source, folder):
    machine.run("pin", PIN)
    cwd = machine.write(machine.folder / folder / "notes.txt", "").parent
    assert machine.hook("SessionStart", old.path, source=source, cwd=str(cwd)) == SILENCE


def test_pins_that_cannot_be_read_are_reported_to_the_user(machine, fresh):
    machine.write(machine.pins, "{")
    answer = machine.hook("SessionStart", fresh.path, source="startup").json
    assert list(answer) == ["systemMessage"] and "pins.json" in answer["systemMessage"]


def test_clear_gives_nothing_then_or_at_the_next_compaction(machine, old, fresh):
    assert clear(machine, old, fresh) == SILENCE
    brief = compact(machine, fresh.turn(OTHER_GOAL))
    assert OTHER_GOAL in brief and RULE not in brief


def test_after_a_clear_a_bare_resume_takes_the_cleared_session_over_a_newer_one(machine, old, new, fresh):
    clear(machine, old, fresh)
    assert to_model(slash(machine, fresh, "resume")).startswith(f"[Uncompact] From session {OLD}")


# carry_over


def test_carry_over_gives_the_cleared_sessions_brief_with_the_pins_once(machine, old, new, fresh):
    machine.configure(carry_over=True)
    machine.run("pin", PIN)
    brief = clear(machine, old, fresh).context
    assert [brief.count(words) for words in (GOAL, RULE, PIN, OTHER_GOAL)] == [1, 1, 1, 0] and TASK in brief
    assert RULE not in machine.hook("SessionStart", fresh.path, source="clear").context


def test_carry_over_gives_nothing_to_a_new_client_long_after_or_from_an_unused_session(machine, old, fresh):
    machine.configure(carry_over=True)
    assert clear(machine, Saved(machine, "unused"), fresh) == SILENCE
    machine.hook("SessionEnd", old.path, reason="clear")
    assert machine.hook("SessionStart", fresh.path, source="startup") == SILENCE
    machine.skip_ahead(600)
    assert machine.hook("SessionStart", fresh.path, source="clear") == SILENCE


def test_two_clients_that_clear_at_once_each_get_their_own_session(machine, old, new, monkeypatch):
    machine.configure(carry_over=True)
    for client, chat in (("4001", old), ("4002", new)):
        monkeypatch.setenv("CLAUDE_PID", client)
        machine.hook("SessionEnd", chat.path, reason="clear")
    for client, wanted in (("4003", []), ("4001", [GOAL]), ("4002", [OTHER_GOAL])):
        monkeypatch.setenv("CLAUDE_PID", client)
        said = machine.hook("SessionStart", Saved(machine, f"after-{client}").path, source="clear").out
        assert [goal for goal in (GOAL, OTHER_GOAL) if goal in said] == wanted


# What was brought back


@pytest.fixture(params=["resume", "carry_over"])
def carry_on(request, machine):
    """Gives a new session that was handed the brief of an earlier one, in either way."""
    machine.configure(carry_over=request.param == "carry_over")

    def carry_on(earlier, name):
        earlier.save()
        chat = Saved(machine, name)
        outcome = clear(machine, earlier, chat)
        if request.param == "carry_over":
            return given(chat, outcome.context)
        brief = to_model(slash(machine, chat, "resume"))
        return given(chat.skill("uncompact:resume"), brief).say("The mailer was half done.")

    return carry_on


def test_it_outlives_every_compaction_and_can_be_recalled(machine, old, carry_on):
    chat = carry_on(old, NEW)
    for prompt in (OTHER_GOAL, "Now add a dashboard for the queue."):
        brief = compact(machine, chat.turn(prompt))
        assert brief.count(GOAL) == brief.count(RULE) == 1 and prompt in brief
    assert found(machine, "skip", "--session", NEW) == [("", 2, RULE)]


def test_it_binds_the_guard_before_and_after_a_compaction(machine, old, carry_on):
    chat = carry_on(old.turn(NO_PUSH), NEW).user(OTHER_GOAL)
    assert NO_PUSH in hold(machine, chat, PUSH)
    compact(machine, chat.say("Translated."))
    assert NO_PUSH in hold(machine, chat.user("Tidy the imports."), PUSH)


def test_it_reaches_back_through_several_sessions_and_a_fork(machine, old, carry_on):
    third = carry_on(carry_on(old, NEW).turn(NO_PUSH), THIRD).turn(OTHER_GOAL)
    compact(machine, third)
    brief = compact(machine, third.fork("fork").turn("Tidy the imports."))
    assert [brief.count(words) for words in (GOAL, RULE, NO_PUSH, OTHER_GOAL)] == [1, 1, 1, 1]


def test_what_the_earlier_session_said_afterwards_is_not_part_of_it(machine, old, carry_on):
    chat = carry_on(old, NEW).turn(OTHER_GOAL)
    old.turn(NO_PUSH).save()
    brief = compact(machine, chat)
    assert RULE in brief and NO_PUSH not in brief


def test_it_goes_with_its_transcript(machine, old, carry_on):
    chat = carry_on(old, NEW).turn(OTHER_GOAL)
    assert RULE in compact(machine, chat)
    old.path.unlink()
    brief = compact(machine, chat.turn("Tidy the imports."))
    assert OTHER_GOAL in brief and RULE not in brief


def test_two_sessions_that_resumed_each_other_have_each_word_once(machine, old, new):
    for chat, other in ((new, OLD), (old, NEW), (new, OLD)):
        brief = to_model(slash(machine, chat, f"resume {other}"))
        given(chat.skill("uncompact:resume", other), brief).say("Ok.").save()
    for chat in (old, new):
        brief = compact(machine, chat.turn("Tidy the imports of the queue."))
        assert [brief.count(words) for words in (GOAL, RULE, OTHER_GOAL)] == [1, 1, 1]


def test_a_brief_that_a_command_only_printed_links_nothing(machine, old, new):
    printed = machine.run("resume", OLD).out
    brief = compact(machine, new.user("What is in the notes?").shell("cat notes.txt", printed).say("An old brief."))
    assert OTHER_GOAL in brief and RULE not in brief


# A plan accepted with "clear context"


@pytest.fixture
def planning(machine):
    chat = Saved(machine, OLD).turn(GOAL).user(RULE, promptId="planning").propose()
    chat.save()
    return chat


@pytest.mark.parametrize("answer_is_written", [True, False])
def test_an_accepted_plan_gets_the_users_words_at_once(machine, planning, fresh, answer_is_written):
    if not answer_is_written:
        planning.rows.pop()
        planning.save()
    brief = clear(machine, planning, fresh, prompt_id="planning").context
    assert brief.count(GOAL) == brief.count(RULE) == 1 and "which the user then approved" in brief
    assert "sent back" not in brief and not machine.detached


@pytest.mark.parametrize("prompt_id", ["typed", ""])
def test_a_clear_that_was_typed_after_a_plan_gives_nothing(machine, planning, fresh, prompt_id):
    assert clear(machine, planning, fresh, prompt_id=prompt_id) == SILENCE


def test_neither_session_says_later_that_the_plan_was_sent_back(machine, planning, fresh):
    planning.user([{"type": "text", "text": "[Request interrupted by user for tool use]"}]).save()
    clear(machine, planning, fresh, prompt_id="planning")
    for brief in (compact(machine, planning.hand_over(THIRD).say("Copying.")), machine.run("resume", OLD).out):
        assert RULE in brief and "sent back" not in brief and "refused" not in brief
