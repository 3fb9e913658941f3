"""Which of the client's files belong to a session, and to a project."""

import json
import os
import re
import tracemalloc

import pytest
from conftest import WINDOWS, needs_posix
from rows import REFUSAL, Chat, pointer

import uncompact
from uncompact import Ancestor, Chain, Problem

NO_CHAIN = Chain([], missing=False)
PLAN = "# Plan\n1. Copy the rows in batches.\n"


def folder_name(cwd):
    """The client's name for a folder, with a stand-in for its hash."""
    units = memoryview(str(cwd).encode("utf-16-le")).cast("H")
    name = re.sub("[^A-Za-z0-9]", "-", "".join(map(chr, units)))
    return name if len(name) <= 200 else f"{name[:200]}-{sum(units):x}"


class Saved(Chat):
    """A session in the client's folder. Its rows have times, and uuids that no other session's have."""

    clock = 0

    def __init__(self, machine, name, cwd=None):
        super().__init__(cwd or machine.project)
        self.machine, self.name = machine, name
        self.path = machine.home / ".claude/projects" / folder_name(self.cwd) / f"{name}.jsonl"

    def row(self, kind, **fields):
        Saved.clock += 1
        super().row(kind, **fields)
        self.tip = f"{self.name}-{self.count}"
        self.rows[-1].update(uuid=self.tip, sessionId=self.name, timestamp=f"{Saved.clock:09}")
        return self

    def save(self):
        self.machine.write(self.path, self.data())
        os.utime(self.path, (Saved.clock, Saved.clock))
        return str(self.path)

    def summarise(self, summary="Work happened."):
        return self.compact(summary + pointer(self.path) + "\n\nThe messages after this summary are kept verbatim.")

    def copy(self, name, rows, **marks):
        copy = Saved(self.machine, name, self.cwd)
        copy.rows = [{"type": "mode", "mode": "normal"}, *({**row, "sessionId": name, **marks} for row in rows)]
        copy.tip = rows[-1]["uuid"]
        return copy

    def fork(self, name):
        """As `--fork-session` does it: from the last compaction on."""
        boundaries = [place for place, row in enumerate(self.rows) if row.get("subtype") == "compact_boundary"]
        return self.copy(name, self.rows[max(boundaries, default=0) :])

    def propose(self):
        return self.call("ExitPlanMode", {"plan": PLAN}, REFUSAL, error=True, toolDenialKind="user-rejected")

    def hand_over(self, name, plan=PLAN, feedback="", named=None):
        text = f"Implement the following plan:\n\n{plan}{pointer(named or self.path, 'exiting plan mode')}"
        if feedback:
            text += f"\n\nUser feedback on this plan: {feedback}"
        heir = Saved(self.machine, name, self.cwd).row("attachment", attachment={"type": "hook_success"})
        return heir.user(text, planContent=plan, planFeedback=feedback, origin={"kind": "auto-continuation"})


@pytest.fixture
def session(machine):
    return lambda name, cwd=None: Saved(machine, name, cwd).turn(f"The first request of {name}.")


def chain(*sessions):
    """Save the sessions, and give the chain of the last."""
    return uncompact._chain([session.save() for session in sessions][-1])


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
    assert chain(a.say("x" * padding), b).ancestors == [Ancestor(str(a.path), before, handed_over=False)]


def test_the_search_for_the_fork_point_holds_little_in_memory(session):
    a = session("a").summarise()
    fork = a.fork("b").save()
    a.say("x" * 20_000_000).save()
    tracemalloc.start()
    found = uncompact._chain(fork)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert paths(found) == [str(a.path)] and peak < 1_000_000


# Plans


def test_a_hand_over_ends_at_the_answer_to_the_accepted_plan(session):
    a = session("a").propose().turn("Try again.").propose()
    accepted = len(a.data())
    b = a.hand_over("b")
    a.user("[Request interrupted by user for tool use]").turn("Resumed later.").propose()
    assert chain(a, b) == Chain([Ancestor(str(a.path), accepted, handed_over=True)], missing=False)
    assert uncompact._is_handed_over(str(b.path)) and not uncompact._is_handed_over(str(a.path))


def test_a_hand_over_whose_answer_was_never_written_ends_at_the_plan(session):
    a = session("a").propose()
    a.rows.pop()
    proposed = len(a.data())
    b = a.hand_over("b")
    assert chain(a.turn("Resumed later."), b).ancestors == [Ancestor(str(a.path), proposed, handed_over=True)]


def test_hand_overs_and_forks_make_one_chain(session):
    a = session("a").propose()
    b = a.hand_over("b").turn("two").summarise()
    c = b.fork("c").turn("three").propose()
    d = c.hand_over("d")
    assert [ancestor.handed_over for ancestor in chain(a, b, c, d).ancestors] == [True, False, True]
    assert history(a, b, c, d) == ["The first request of a.", "two", "three"]


def test_the_wait_for_a_hand_over_lasts_until_the_first_message_is_whole(machine, session, monkeypatch):
    heir = session("a").propose().hand_over("b")
    stages = [b"", heir.data()[:-40], heir.data()]
    monkeypatch.setattr(uncompact.time, "sleep", lambda _: machine.write(heir.path, stages.pop(0)))
    assert uncompact._await_hand_over(str(heir.path))


def test_the_wait_ends_at_once_after_a_plain_clear_and_in_the_end_without_a_file(machine, monkeypatch):
    naps = []
    monkeypatch.setattr(uncompact.time, "sleep", naps.append)
    monkeypatch.setattr(uncompact.time, "monotonic", lambda: sum(naps))
    cleared = Saved(machine, "b").user("<command-name>/clear</command-name>").save()
    assert not uncompact._await_hand_over(cleared) and not naps
    assert not uncompact._await_hand_over(str(machine.folder / "never.jsonl"))
    assert sum(naps) == pytest.approx(uncompact.HAND_OVER_SECONDS, abs=0.1)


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
    assert uncompact._chain(str(machine.transcript(content))) == NO_CHAIN


def test_a_bom_crlf_and_spaces_do_not_hide_a_link(machine, session):
    a = session("a").summarise()
    b = a.fork("b")
    for saved, rows in ((a, a.rows), (b, b.rows[1:])):
        machine.write(saved.path, "\ufeff" + "\r\n\r\n".join(map(json.dumps, rows)))
    assert paths(uncompact._chain(str(b.path))) == [str(a.path)]


# Subagents


def test_subagent_files_are_those_in_the_sessions_own_folder(machine, session):
    a = session("a")
    transcript, folder = a.save(), a.path.with_suffix("") / "subagents"
    assert uncompact._subagent_files(transcript) == []
    older, newer = (machine.write(folder / f"agent-{name}.jsonl", "") for name in ("b2", "aalice-1f"))
    os.utime(older, (1, 1))
    machine.write(folder / "agent-b2.meta.json", "{}")
    (folder / "agent-dir").mkdir()
    if not WINDOWS:
        (folder / "agent-link.jsonl").symlink_to(machine.write("private.jsonl", ""))

    assert uncompact._subagent_files(transcript) == [str(older), str(newer)]
    assert uncompact._subagent_file(transcript, "b2") == str(older)
    for agent in ("", "b", "*", "link", "dir/../../../a", "b2\0", "\ud800", "x" * 5000):
        assert uncompact._subagent_file(transcript, agent) == ""


# A project's sessions


def listed(root):
    return [uncompact._session_id(path) for path in uncompact._project_transcripts(str(root))]


def test_a_project_has_the_sessions_of_its_worktrees_and_subfolders_newest_first(machine, session):
    machine.commit({"src/app.py": "pass\n"})
    worktree = machine.folder / "elsewhere"
    machine.git("worktree", "add", "-q", worktree)
    machine.git("init", "-q", "nested")
    session("root").save()
    session("worktree", worktree).save()
    session("subfolder", machine.project / "src").save()
    session("removed", machine.project / ".claude/worktrees/old").save()
    session("agent-a1").save()
    session("nested", machine.project / "nested").save()
    session("sibling", machine.folder / "project-src").save()

    assert listed(machine.project) == listed(worktree) == ["removed", "subfolder", "worktree", "root"]
    everything = [uncompact._session_id(path) for path in uncompact._all_transcripts()]
    assert everything == ["sibling", "nested", "removed", "subfolder", "worktree", "root"]


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ("a/b", "a-b"),
        ("shop", "shop2"),
        ("🚀 shop", "🎉 shop"),
        ("商店", "工場"),
        pytest.param("x" * 200 + "/a", "x" * 200 + "/b", marks=needs_posix("paths of over 260 characters")),
    ],
    ids=["slash", "prefix", "emoji", "chinese", "long"],
)
def test_a_sibling_with_a_like_name_is_never_listed(machine, session, ours, theirs):
    session("ours", machine.folder / ours).save()
    session("theirs", machine.folder / theirs).save()
    assert listed(machine.folder / ours) == ["ours"]
    assert listed(machine.folder / theirs) == ["theirs"]


def test_a_session_that_was_moved_into_the_projects_folder_is_listed(machine, session):
    moved = session("moved", "/srv/old-name")
    moved.path = session("moved").path
    moved.save()
    assert listed(machine.project) == ["moved"]


def test_the_home_folder_does_not_own_the_projects_in_it(machine, session):
    assert listed(machine.home) == uncompact._all_transcripts() == []
    session("home", machine.home).save()
    session("notes", machine.home / "notes").save()
    assert listed(machine.home) == ["home"]


TRANSCRIPTS = ["/p/ab12.jsonl", "/p/ab.jsonl", "/p/ab34.jsonl", "/p/cd56.jsonl", "/q/cd56.jsonl"]


@pytest.mark.parametrize(("prefix", "name"), [("ab1", "ab12"), ("ab", "ab"), (" C ", "cd56")])
def test_a_session_is_found_by_its_id_or_a_unique_start_of_it(prefix, name):
    assert uncompact._transcript_by_id(prefix, TRANSCRIPTS) == f"/p/{name}.jsonl"


@pytest.mark.parametrize(
    ("prefix", "message"), [("a", "3 sessions .*: ab, ab12, ab34$"), ("", "no session"), ("*", "no session")]
)
def test_an_unknown_or_ambiguous_id_is_a_problem(prefix, message):
    with pytest.raises(Problem, match=message):
        uncompact._transcript_by_id(prefix, TRANSCRIPTS)
