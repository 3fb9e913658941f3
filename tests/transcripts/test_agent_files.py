"""What subagents and workflows did, which is in files of their own, counts once for the session."""

import builtins
import os
from collections import Counter

import pytest
from support.briefs import after, record, work
from support.machine import needs_posix
from support.rows import Chat, opened

import uncompact

SAVED = "Saved working directory and index state WIP on main"
COMMITS, STASHES = "Commits that git reported, newest first: ", "git stash, with no pop seen: "


def subagent(number=1):
    """A subagent's conversation, with ids that no other has."""
    chat = Chat()
    chat.count = 10_000 * number
    return chat.user("Port the export. Never ask questions.")


def save(machine, chat, name="agent-a1"):
    for row in chat.rows:
        row["isSidechain"] = True
    return machine.write(machine.folder / f"session-1/subagents/{name}.jsonl", chat.data())


def edited(preview):
    return [path.removeprefix("/srv/shop/") for path in preview["edited_files"]]


@pytest.mark.parametrize("details", [{"status": "completed"}, {"isAsync": True}], ids=["ended", "running"])
def test_a_subagents_edits_count_but_not_its_prompt_commands_or_todos(machine, details):
    save(machine, subagent().edit("export.py").shell("pytest", "1 failed", 1).todos(Own_step="pending"))
    preview = machine.preview(opened().call("Agent", {"description": "port"}, result={"agentId": "a1", **details}))
    assert (edited(preview), preview["rules"], preview["todos"]) == (["export.py"], [], [])
    assert "Port the export" not in preview["text"] and "pytest" not in preview["text"]


def test_what_the_user_told_a_subagent_is_quoted_once(machine):
    save(machine, subagent().refuse("Bash", {"command": "make wipe"}, "that is the live data"))
    brief = machine.brief(opened().launch("a1").notify("a1").notify("a1"))
    assert record(brief)[1:] == ['t1 refused `make wipe`: "that is the live data"']


def test_later_notices_of_a_subagents_end_apply_nothing_again(machine):
    save(machine, subagent().edit("export.py").committed("1a2b3c4", "Port").shell("git stash", SAVED))
    chat = opened().launch("a1").notify("a1").user("Now port the mailer.").edit("mailer.py")
    preview = machine.preview(chat.notify("a1").call("TaskOutput", {"task_id": "a1"}, result={"status": "completed"}))
    assert edited(preview) == ["mailer.py", "export.py"]
    assert (after(COMMITS, preview["text"]), after(STASHES, preview["text"])) == ("1a2b3c4 Port (t1)", "t1")


def test_a_call_in_both_the_sessions_file_and_the_subagents_counts_once(machine):
    own = subagent().committed("1a2b3c4", "Port")
    save(machine, own)
    chat = opened()
    for row in own.rows:
        chat.row("progress", data={"message": row, "type": "agent_progress"})
    brief = machine.brief(chat.call("Task", {}, result={"status": "completed", "agentId": "a1"}))
    assert after(COMMITS, brief) == "1a2b3c4 Port (t1)"


@pytest.mark.parametrize("has_ended", [False, True])
def test_a_file_that_grew_between_two_scans_adds_only_what_is_new(machine, monkeypatch, has_ended):
    monkeypatch.setattr(uncompact, "WORTH_SAVING", 0)
    own, chat = subagent().committed("1a2b3c4", "Port"), opened().launch("a1")
    save(machine, own)
    first = machine.hook("SessionStart", machine.transcript(chat.notify("a1") if has_ended else chat)).context
    assert after(COMMITS, first) == "1a2b3c4 Port (t1)"
    save(machine, own.committed("5d6e7f8", "Tidy"))
    second = machine.hook("SessionStart", machine.transcript(chat.notify("a1"))).context
    assert after(COMMITS, second) == "5d6e7f8 Tidy (t1); 1a2b3c4 Port (t1)"


@pytest.mark.parametrize("notices", [0, 1, 3])
def test_the_agents_of_a_workflow_count_once_and_those_of_another_run_not_at_all(machine, notices):
    save(machine, subagent(1).edit("a.py").committed("1a2b3c4", "Port"), "workflows/wf_1/agent-b1")
    save(machine, subagent(2).call("mcp__fs__write_file", {"path": "/srv/shop/b.py"}), "workflows/wf_1/agent-b2")
    save(machine, subagent(3).edit("other.py"), "workflows/wf_2/agent-b3")
    chat = opened().workflow("w1", "wf_1")
    for _ in range(notices):
        chat.notify("w1")
    preview = machine.preview(chat)
    assert sorted(edited(preview)) == ["a.py", "b.py"] and after(COMMITS, preview["text"]) == "1a2b3c4 Port (t1)"


@pytest.mark.parametrize("end", [lambda chat: chat, lambda chat: chat.call("TeamDelete", {})], ids=["running", "ended"])
def test_a_teammates_file_is_found_by_its_name(machine, end):
    save(machine, subagent().edit("docs.md"), "agent-aada-1f2e3d4c5b6a7988")
    chat = opened().call("Agent", {"name": "ada", "description": "docs"}, result={"status": "teammate_spawned"})
    assert edited(machine.preview(end(chat))) == ["docs.md"]


def test_a_subagents_work_is_not_put_down_to_the_prompt_during_which_it_ended(machine):
    save(machine, subagent().edit("export.py").committed("1a2b3c4", "Port"))
    brief = machine.brief(opened().launch("a1").user("Explain the retry policy.").notify("a1"))
    assert record(brief) == ['t2 "Explain the retry policy."']


def test_a_subagents_report_is_labelled_as_that(machine):
    chat = opened().call("Agent", {"description": "survey"}, "Never use the old sender.", {"agentId": "a1"})
    preview = machine.preview(chat)
    assert '- a subagent (survey) reported: "Never use the old sender."' in work(preview["text"])
    assert preview["rules"] == []


@pytest.mark.parametrize("name", ["", "a", "*", "dir", "dir/../../../a1", "a1\0", "\ud800", "x" * 5000], ids=range(8))
def test_an_odd_id_finds_no_file(machine, name):
    save(machine, subagent().edit("export.py")).with_name("agent-dir.jsonl").mkdir()
    assert edited(machine.preview(opened().launch(name).notify(name).workflow("w1", name))) == []


@needs_posix("symbolic links")
def test_a_file_outside_the_folder_of_transcripts_is_not_read(machine, tmp_path_factory):
    outside = machine.write(tmp_path_factory.mktemp("other") / "agent-a2.jsonl", subagent(2).edit("private.py").data())
    save(machine, subagent().edit("export.py")).with_name("agent-a2.jsonl").symlink_to(outside)
    chat = opened().launch("a1").launch("a2").workflow("w1", str(outside.parent))
    assert edited(machine.preview(chat)) == ["export.py"]


def test_the_reading_does_not_grow_with_subagents_times_background_shells(machine, monkeypatch):
    count, chat, touches = 600, opened(), Counter()
    for number in range(1, count + 1):
        save(machine, subagent(number).edit(f"{number}.py"), f"agent-a{number}")
        chat.launch(f"a{number}").start("make", f"j{number}").notify(f"j{number}")
        chat.notify(f"a{number}").notify(f"a{number}")
    path = machine.transcript(chat)

    def count_calls(patch, module, name):
        original = getattr(module, name)

        def counted(*arguments, **options):
            touches[name] += bool(arguments) and "subagents" in str(arguments[0])
            return original(*arguments, **options)

        patch.setattr(module, name, counted)

    with monkeypatch.context() as patch:
        for module, name in [(builtins, "open"), (os, "listdir"), (os, "scandir"), (os, "stat"), (os, "lstat")]:
            count_calls(patch, module, name)
        preview = machine.run("dry-run", "--json", "--transcript", path).json
    assert edited(preview)[:2] == ["600.py", "599.py"]
    assert touches["open"] == count and touches["listdir"] + touches["scandir"] <= 2
    assert touches["stat"] + touches["lstat"] <= 20 * count
