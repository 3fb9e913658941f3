"""What subagents and workflows did, which is in files of their own, counts once for the session."""

import pytest
from support.briefs import record, steps
from support.events import spoken
from support.machine import needs_posix
from support.rows import Chat, opened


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


def test_what_the_user_told_a_subagent_counts_once_though_both_files_hold_it(machine):
    own = subagent().refuse("Bash", {"command": "make wipe"}, "that is the live data")
    save(machine, own)
    repeating = opened()
    for row in own.rows:
        repeating.row("progress", data={"message": row, "type": "agent_progress"})
    for chat in (opened(), repeating):
        chat.launch("a1").notify("a1").notify("a1")
        assert spoken(machine, chat)[1:] == ["t1 refusal: that is the live data"]
        assert "refused `make wipe`" in record(machine.brief(chat))[-1]


def test_a_later_notice_of_a_subagents_end_applies_nothing_again(machine):
    save(machine, subagent().edit("export.py"))
    chat = opened().launch("a1").notify("a1").user("Now port the mailer.").edit("mailer.py").notify("a1")
    assert edited(machine.preview(chat)) == ["mailer.py", "export.py"]


def test_a_subagents_row_that_is_reported_twice_counts_once(machine):
    chat = opened().delegated("Edit", {"file_path": "/sub.py"})
    again = [{**row, "uuid": row["uuid"] + "-again"} for row in chat.rows[-2:]]
    chat.edit("a.py").rows += again
    assert edited(machine.preview(chat)) == ["a.py", "/sub.py"]


@pytest.mark.parametrize("has_ended", [False, True])
def test_the_agents_of_a_workflow_count_and_those_of_another_run_do_not(machine, has_ended):
    save(machine, subagent(1).edit("a.py"), "workflows/wf_1/agent-b1")
    save(machine, subagent(2).call("mcp__fs__write_file", {"path": "/srv/shop/b.py"}), "workflows/wf_1/agent-b2")
    save(machine, subagent(3).edit("other.py"), "workflows/wf_2/agent-b3")
    chat = opened().workflow("w1", "wf_1")
    assert sorted(edited(machine.preview(chat.notify("w1") if has_ended else chat))) == ["a.py", "b.py"]


@pytest.mark.parametrize("end", [lambda chat: chat, lambda chat: chat.call("TeamDelete", {})], ids=["running", "ended"])
def test_a_teammates_file_is_found_by_its_name(machine, end):
    save(machine, subagent().edit("docs.md"), "agent-aada-1f2e3d4c5b6a7988")
    chat = opened().call("Agent", {"name": "ada", "description": "docs"}, result={"status": "teammate_spawned"})
    assert edited(machine.preview(end(chat))) == ["docs.md"]


def test_a_subagents_work_is_not_put_down_to_the_prompt_during_which_it_ended(machine):
    save(machine, subagent().edit("export.py").shell("make"))
    assert steps(machine.brief(opened().launch("a1").user("Explain the retry policy.").notify("a1"))) == []


@pytest.mark.parametrize(
    "report",
    [
        lambda chat, text: chat.call("Agent", {"description": "survey"}, text, {"agentId": "a1"}),
        lambda chat, text: chat.call("Task", {"description": "survey"}, "9 tokens", {"content": [{"text": text}]}),
        lambda chat, text: chat.user(f"<task-notification><summary>survey</summary><result>{text}</result>"),
    ],
)
def test_a_subagents_report_is_labelled_as_that(machine, report):
    preview = machine.preview(report(opened(), "Never use the old sender."))
    assert steps(preview["text"])[-1] == 'a subagent (survey) reported: "Never use the old sender."'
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
