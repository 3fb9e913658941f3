"""Which of the client's files belong to a session."""

import json
import tracemalloc

import pytest
from support.machine import WINDOWS
from support.rows import pointer
from support.saved import Saved

import uncompact
from uncompact import Ancestor, Chain

NO_CHAIN = Chain([], missing=False)


@pytest.fixture
def session(machine):
    return lambda name, cwd=None: Saved(machine, name, cwd).turn(f"The first request of {name}.")


def chain(*sessions):
    """Save the sessions, and give the chain of the last."""
    return uncompact._find_ancestors([session.save() for session in sessions][-1])


def paths(chain):
    return [ancestor.path for ancestor in chain.ancestors]


def history(*sessions):
    """The prompts of the last session's chain, each row once."""
    parts = [(ancestor.path, ancestor.end) for ancestor in chain(*sessions).ancestors]
    rows = {}
    for path, end in [*parts, (sessions[-1].path, None)]:
        with open(path, "rb") as file:
            for row in map(json.loads, file.read(end).splitlines()):
                rows.setdefault(row.get("uuid"), row)
    prompts = [row["message"]["content"] for row in rows.values() if row["type"] == "user"]
    return [text for text in prompts if isinstance(text, str) and "\n" not in text]


# Forks


def test_a_session_that_was_only_compacted_has_no_ancestors(session):
    assert chain(session("a").summarise().turn("two")) == NO_CHAIN


def test_a_fork_reaches_back_to_all_before_it_and_nothing_after(session):
    a = session("a").summarise().turn("two").summarise().turn("three")
    b = a.fork("b").turn("in the fork")
    a.turn("after the fork").summarise()
    assert history(a, b) == ["The first request of a.", "two", "three", "in the fork"]


def test_a_fork_from_an_early_message_leaves_out_the_later_ones(session):
    a = session("a").summarise().turn("two")
    b = a.fork("b")
    a.turn("three")
    assert history(a, b.turn("in the fork")) == ["The first request of a.", "two", "in the fork"]


def test_a_fork_of_a_fork_needs_only_the_files_that_were_compacted(session):
    a = session("a").summarise()
    b = a.fork("b").turn("two")
    c = b.fork("c").turn("three").summarise()
    d = c.fork("d").turn("four")
    assert paths(chain(a, b, c, d)) == [str(a.path), str(c.path)]
    assert history(a, b, c, d) == ["The first request of a.", "two", "three", "four"]


def test_a_copy_of_the_whole_history_needs_no_ancestor(session):
    a = session("a").turn("two")
    assert chain(a, a.fork("b")) == NO_CHAIN
    a.summarise().turn("three")
    assert chain(a, a.copy("branch", a.rows, forkedFrom={"sessionId": "a"})) == NO_CHAIN


def test_a_summary_may_follow_the_messages_that_it_kept(session):
    a = session("a").turn("summarised").summarise()
    kept, (boundary, summary) = a.rows[:2], a.rows[-2:]
    assert history(a, a.copy("b", [boundary, *kept, summary])) == ["The first request of a.", "summarised"]


def test_a_branch_whose_summary_names_no_file_is_followed_by_its_mark(session):
    a = session("a").compact()
    assert paths(chain(a, a.copy("b", a.rows[-2:], forkedFrom={"sessionId": "a"}))) == [str(a.path)]
    assert chain(a, a.fork("unmarked")) == NO_CHAIN


def test_a_file_cut_down_to_its_last_compaction_is_not_its_own_ancestor(session):
    assert chain(session("a").summarise().fork("a")) == NO_CHAIN


@pytest.mark.parametrize("padding", range(0, 40, 3))
def test_the_fork_point_is_found_wherever_the_blocks_of_the_search_fall(session, monkeypatch, padding):
    monkeypatch.setattr(uncompact, "_SEARCH_BLOCK", 40)
    a = session("a")
    before = len(a.data())
    b = a.summarise().fork("b")
    assert chain(a.say("x" * padding), b).ancestors == [Ancestor(str(a.path), before)]


def test_the_search_for_the_fork_point_holds_little_in_memory(session):
    a = session("a").summarise()
    fork = a.fork("b").save()
    a.say("x" * 20_000_000).save()
    tracemalloc.start()
    found = uncompact._find_ancestors(fork)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert paths(found) == [str(a.path)] and peak < 1_000_000


# Plans


def test_a_hand_over_ends_at_the_answer_to_the_accepted_plan(session):
    a = session("a").propose().turn("Try again.").propose()
    accepted = len(a.data())
    b = a.hand_over("b")
    a.user("[Request interrupted by user for tool use]").turn("Resumed later.").propose()
    assert chain(a, b) == Chain([Ancestor(str(a.path), accepted)], missing=False)


def test_a_hand_over_whose_answer_was_never_written_ends_at_the_plan(session):
    a = session("a").propose()
    a.rows.pop()
    proposed = len(a.data())
    b = a.hand_over("b")
    assert chain(a.turn("Resumed later."), b).ancestors == [Ancestor(str(a.path), proposed)]


def test_hand_overs_and_forks_make_one_chain(session):
    a = session("a").propose()
    b = a.hand_over("b").turn("two").summarise()
    c = b.fork("c").turn("three").propose()
    d = c.hand_over("d")
    assert paths(chain(a, b, c, d)) == [str(a.path), str(b.path), str(c.path)]
    assert history(a, b, c, d) == ["The first request of a.", "two", "three"]


# What is never followed


def test_a_path_that_the_user_typed_or_a_tool_printed_is_no_link(machine, session):
    other = session("other").propose()
    text = other.hand_over("b").rows[-1]["message"]["content"]
    assert chain(other, Saved(machine, "typed").user(text)) == NO_CHAIN
    assert chain(other, Saved(machine, "printed").shell("cat notes", other.hand_over("b").data().decode())) == NO_CHAIN


def test_a_path_in_a_plan_its_feedback_or_a_summary_is_no_link(session):
    other, a = session("other"), session("a").propose()
    decoy = pointer(other.path) + "\n"
    heir = a.hand_over("b", plan=f"{decoy}\n\nUser feedback on this plan: {decoy}", feedback=decoy)
    assert paths(chain(other, a, heir)) == [str(a.path)]
    assert paths(chain(other, a.summarise(decoy), a.fork("c"))) == [str(a.path)]


def test_a_file_that_does_not_hold_the_forks_first_row_is_no_ancestor(session):
    other = session("other").summarise()
    a = session("a").compact(pointer(other.path))
    assert chain(other, a, a.fork("b")) == Chain([], missing=True)


def test_a_missing_file_ends_the_chain_and_is_said(session):
    b = session("gone").propose().hand_over("b").summarise()
    found = chain(b, b.fork("c"))
    assert paths(found) == [str(b.path)] and found.missing


def test_only_files_in_the_clients_folder_are_followed(machine, session):
    a = session("a").propose()
    outside = machine.write(machine.home / ".claude/projects-old/a.jsonl", a.data())
    a.path.parent.mkdir(parents=True)
    if not WINDOWS:
        a.path.symlink_to(outside)
    for named in (outside, a.path, a.path.parent / "../../projects-old/a.jsonl", "a\0.jsonl", a.path.parent):
        assert chain(a.hand_over("b", named=named)) == Chain([], missing=True), named


def test_a_session_is_found_after_the_clients_folder_has_moved(machine, session):
    a = session("a").propose()
    heir = a.hand_over("b", named="/old/home/.claude/projects/-srv-shop/a.jsonl")
    assert paths(chain(a, heir)) == [str(a.path)]


def test_a_loop_ends(machine):
    a = Saved(machine, "b").hand_over("a").propose()
    b = a.hand_over("b").propose()
    found = chain(a, b)
    assert paths(found) == [str(a.path)] and not found.missing


@pytest.mark.parametrize(
    "content",
    [
        b"",
        b'\xff"uuid"\n["uuid"]\n' + b"[" * 100_000 + b'"uuid"',
        b'{"uuid":1,"type":"user","planContent":"","message":[]}',
        b'{"uuid":[],"subtype":"compact_boundary","forkedFrom":{"sessionId":7}}',
    ],
    ids=["empty", "no rows", "odd plan", "odd boundary"],
)
def test_a_damaged_file_has_no_ancestors(machine, content):
    assert uncompact._find_ancestors(str(machine.transcript(content))) == NO_CHAIN


def test_a_bom_crlf_and_spaces_do_not_hide_a_link(machine, session):
    a = session("a").summarise()
    b = a.fork("b")
    for saved, rows in ((a, a.rows), (b, b.rows[1:])):
        machine.write(saved.path, "\ufeff" + "\r\n\r\n".join(map(json.dumps, rows)))
    assert paths(uncompact._find_ancestors(str(b.path))) == [str(a.path)]
