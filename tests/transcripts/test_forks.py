"""A fork has the history of the sessions before it."""

import pytest
from support.briefs import goal_block
from support.past import GOAL, OLD, RULE, TASK, found
from support.saved import Saved


@pytest.fixture
def fork(old):
    """It has the task from its parent's file too, and goes on in a way that the parent did not."""
    fork = old.say("Ported.").fork("fork").turn("Never retry a refund.").user("Port the billing job.").edit("bill.py")
    old.turn("Never log an address.").save()
    fork.save()
    return fork


def compacted(machine, chat):
    machine.hook("PreCompact", chat.save())
    return machine.hook("SessionStart", chat.summarise().save())


def test_a_forks_brief_is_that_of_one_session_with_the_same_history(machine, fork):
    whole = Saved(machine, "whole").turn(GOAL).turn(RULE).summarise().user(TASK).edit("mailer.py").say("Ported.")
    whole.turn("Never retry a refund.").user("Port the billing job.").edit("bill.py")
    brief = compacted(machine, fork).context
    assert GOAL in goal_block(brief) and 't4 "Never retry a refund."' in brief and "address" not in brief
    assert brief.count(TASK) == 1 and brief == compacted(machine, whole).context


def test_a_fork_of_a_fork_numbers_its_turns_straight_through(machine, fork):
    compacted(machine, fork)
    third = fork.fork("third").turn("Never page anyone at night.")
    brief = compacted(machine, third).context
    assert f't2 "{RULE}"' in brief and 't6 "Never page anyone at night."' in brief
    assert [turn for _, turn, _ in found(machine, "never", "--session", "third")] == [2, 4, 6]


def test_recall_in_a_fork_reaches_back_and_shows_nothing_twice(machine, fork, monkeypatch):
    monkeypatch.setenv("CLAUDE_CODE_SESSION_ID", "fork")
    assert found(machine, "never") == [("", 2, RULE), ("", 4, "Never retry a refund.")]
    assert machine.run("recall", "--turn", 3).out.count(TASK) == 1
    assert GOAL in machine.run("recall", "--turn", 1, "--json").json["text"]


def test_recall_all_and_sessions_count_a_forks_turns_as_its_brief_does(machine, fork):
    assert found(machine, "--all", "refund") == [("fork", 4, "Never retry a refund.")]
    assert found(machine, "--all", "skip") == [(OLD, 2, RULE)] and len(found(machine, "--all", "mailer")) == 1
    listed = {session["id"]: session for session in machine.run("sessions", "--json").json}
    assert (listed["fork"]["turns"], listed["fork"]["compactions"], listed["fork"]["first_request"]) == (5, 1, GOAL)


def test_a_missing_earlier_file_is_said_in_one_line(machine, old, fork):
    old.path.unlink()
    brief = compacted(machine, fork).context
    assert brief.count("is missing") == 1 and "Never retry a refund." in brief and RULE not in brief
    assert found(machine, "refund", "--session", "fork")


def test_recall_too_says_that_an_earlier_file_is_missing(machine, old, fork):
    old.path.unlink()
    outcome = machine.run("recall", "skip", "--session", "fork")
    assert outcome.status == 0 and "is missing" in outcome.out + outcome.err


def test_a_loop_ends_and_nothing_is_shown_twice(machine):
    one, other = Saved(machine, "one"), Saved(machine, "other")
    one = other.hand_over("one").turn(RULE).propose()
    other = one.hand_over("other").turn("Never retry a refund.").propose()
    one.save()
    assert RULE in compacted(machine, other).context
    assert [text for _, _, text in found(machine, "never", "--session", "other")] == [RULE, "Never retry a refund."]
