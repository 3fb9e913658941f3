"""A session has the history of those that it was forked from or planned in, and of no others."""

import json

import pytest
from support.events import words_of
from support.machine import WINDOWS
from support.past import GOAL, OLD, RULE, TASK, compact, found
from support.rows import pointer
from support.saved import Saved

from uncompact import Reading, Session


@pytest.fixture
def session(machine):
    """A session whose first prompt is its name."""
    return lambda name: Saved(machine, name).turn(name)


def history(*sessions):
    """Save the sessions, and give the prompts of the last, after "lost" if an earlier file is missing."""
    for saved in sessions:
        saved.save()
    full, words = (Session(Reading(only_words).read(sessions[-1].path)) for only_words in (False, True))
    assert words_of(words) == words_of(full)
    prompts = [message.said.text for message in full.messages if message.how == "prompt"]
    return ["lost"] * len(full.list_noted("earlier session lost")) + prompts


# Forks


def test_a_fork_reaches_back_to_all_before_it_and_nothing_after(session):
    a = session("a").summarise().turn("two").summarise().turn("three")
    b = a.fork("b").turn("in the fork")
    assert history(a.turn("after the fork").summarise(), b) == ["a", "two", "three", "in the fork"]


def test_a_fork_of_a_fork_needs_only_the_files_that_were_compacted(session):
    a = session("a").summarise()
    c = a.fork("b").turn("two").fork("c").turn("three").summarise()
    assert history(a, c, c.fork("d").turn("four")) == ["a", "two", "three", "four"]


def test_a_copy_of_the_whole_history_needs_no_other_file(session):
    a = session("a").turn("two")
    assert history(a.fork("b")) == ["a", "two"]
    assert history(a.copy("branch", a.summarise().rows, forkedFrom={"sessionId": "a"})) == ["a", "two"]


def test_a_summary_may_follow_the_messages_that_it_kept(session):
    a = session("a").turn("summarised").summarise()
    kept, (boundary, summary) = a.rows[:2], a.rows[-2:]
    assert history(a, a.copy("b", [boundary, *kept, summary])) == ["a", "summarised"]


def test_a_branch_whose_summary_names_no_file_is_followed_by_its_mark(session):
    a = session("a").compact()
    assert history(a, a.copy("b", a.rows[-2:], forkedFrom={"sessionId": "a"})) == ["a"]
    assert history(a, a.fork("unmarked")) == []


def test_a_file_cut_down_to_its_last_compaction_lacks_no_earlier_one(session):
    assert history(session("a").summarise().fork("a").turn("two")) == ["two"]


def test_a_bom_crlf_and_spaces_do_not_hide_a_link(machine, session):
    a = session("a").summarise()
    b = a.fork("b")
    for saved, rows in ((a, a.rows), (b, b.rows[1:])):
        machine.write(saved.path, "\ufeff" + "\r\n\r\n".join(map(json.dumps, rows)))
    assert [message.text for message in Session(Reading().read(b.path)).messages] == ["a"]


# Plans


@pytest.mark.parametrize("is_answer_on_file", [True, False])
def test_a_hand_over_has_all_up_to_the_accepted_plan_and_nothing_said_there_later(session, is_answer_on_file):
    a = session("a").propose().turn("Try again.").propose()
    a.rows = a.rows if is_answer_on_file else a.rows[:-1]
    b = a.hand_over("b")
    assert history(a.interrupt().turn("Resumed later.").propose(), b) == ["a", "Try again."]


def test_hand_overs_and_forks_make_one_chain(session):
    a = session("a").propose()
    b = a.hand_over("b").turn("two").summarise()
    c = b.fork("c").turn("three").propose()
    assert history(a, b, c, c.hand_over("d")) == ["a", "two", "three"]


def test_a_session_is_found_after_the_clients_folder_has_moved(session):
    a = session("a").propose()
    assert history(a, a.hand_over("b", named="/old/home/.claude/projects/-srv-shop/a.jsonl")) == ["a"]


def test_a_loop_ends_and_nothing_is_read_twice(machine):
    a = Saved(machine, "b").hand_over("a").turn("one").propose()
    assert history(a, a.hand_over("b").turn("two").propose()) == ["one", "two"]


# What is never followed


def test_a_path_that_the_user_typed_or_a_tool_printed_is_no_link(machine, session):
    other = session("other").propose()
    heir = other.hand_over("b")
    assert history(other, Saved(machine, "typed").user(heir.rows[-1]["message"]["content"])) == []
    assert history(other, Saved(machine, "printed").shell("cat notes", heir.data().decode())) == []


def test_a_path_in_a_plan_its_feedback_or_a_summary_is_no_link(session):
    other, a = session("other"), session("a").propose()
    decoy = pointer(other.path) + "\n"
    heir = a.hand_over("b", plan=f"{decoy}\n\nUser feedback on this plan: {decoy}", feedback=decoy)
    assert history(other, a, heir) == history(other, a.summarise(decoy), a.fork("c")) == ["a"]


def test_a_file_that_does_not_hold_the_forks_first_row_is_not_its_history(session):
    other = session("other").summarise()
    assert history(other, session("a").compact(pointer(other.path)).fork("b")) == ["lost"]


def test_only_files_in_the_clients_folder_are_followed(machine, session):
    a = session("a").propose()
    outside = machine.write(machine.home / ".claude/projects-old/a.jsonl", a.data())
    a.path.parent.mkdir(parents=True)
    if not WINDOWS:
        a.path.symlink_to(outside)
    for named in (outside, a.path, a.path.parent / "../../projects-old/a.jsonl", "a\0.jsonl", a.path.parent):
        assert history(a.hand_over("b", named=named)) == ["lost"], named


@pytest.mark.parametrize(
    "row",
    [
        {"uuid": 1, "type": "user", "planContent": "", "message": []},
        {"uuid": [], "type": "system", "subtype": "compact_boundary", "forkedFrom": {"sessionId": 7}},
        {"uuid": [], "type": "system", "subtype": "compact_boundary", "forkedFrom": {"sessionId": "a"}},
    ],
)
def test_a_damaged_link_leads_nowhere(session, row):
    b = session("b")
    b.rows.insert(0, row)
    assert "a" not in history(session("a"), b)


# What the user sees of a fork


@pytest.fixture
def fork(old):
    """It has the task from its parent's file too, and goes on in a way that the parent did not."""
    fork = old.say("Ported.").fork("fork").turn("Never retry a refund.").user("Port the billing job.").edit("bill.py")
    old.turn("Never log an address.").save()
    fork.save()
    return fork


def test_a_forks_brief_is_that_of_one_session_with_the_same_history(machine, fork):
    whole = Saved(machine, "whole").turn(GOAL).turn(RULE).summarise().user(TASK).edit("mailer.py").say("Ported.")
    whole.turn("Never retry a refund.").user("Port the billing job.").edit("bill.py")
    brief = compact(machine, fork)
    assert GOAL in brief and "t4 Never retry a refund." in brief and brief == compact(machine, whole)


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


def test_the_brief_and_recall_say_that_an_earlier_file_is_missing(machine, old, fork):
    old.path.unlink()
    brief, recalled = compact(machine, fork), machine.run("recall", "refund", "--session", "fork")
    assert brief.count("is missing") == 1 and "Never retry a refund." in brief and RULE not in brief
    assert "is missing" in recalled.out + recalled.err and "Never retry a refund." in recalled.out
