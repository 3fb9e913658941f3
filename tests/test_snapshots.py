"""The Markdown file saved at each compaction."""

import re
import time

import pytest
from conftest import WINDOWS, needs_posix
from rows import Chat, opened


def save(machine, chat, name="session-1"):
    path = machine.transcript(chat, name)
    machine.hook("PreCompact", path, trigger="manual")
    return path


def test_a_snapshot_holds_the_whole_state_whatever_the_budget(machine):
    machine.commit({"a.py": ""})
    machine.configure(max_tokens=30)
    chat = (
        opened()
        .turn("Never skip a job.")
        .user("Port the mailer.")
        .todos(Drain="in_progress", Old="completed")
        .edit("a.py")
    )
    save(machine, chat.say("Nearly there. " * 200))
    [file] = machine.snapshots.glob("*.md")
    text = file.read_text("utf-8")
    assert (
        re.fullmatch(r"\d{4}-\d\d-\d\dT\d\d-\d\d-\d\d\.\d{6}Z\.md", file.name)
        and machine.run("snapshots", "show").out == text
    )
    for part in (
        "- Trigger: manual\n- Session: session-1",
        '## Current task\n- "Port the mailer."',
        "todos\n- [in_progress] Drain\n\n",
        "- /srv/shop/a.py",
        '## Goal\n- "Replace the cron',
        '- t2 "Never skip a job."',
    ):
        assert part in text
    assert 1400 < len(text.partition("message\n- ")[2].partition("\n")[0]) <= 1500
    assert machine.git("status", "--porcelain") == ""


def test_empty_sections_are_left_out(machine):
    save(machine, Chat().user("Paint the shed."))
    assert re.findall("## (.*)", machine.run("snapshots", "show").out) == ["Current task", "Goal"]


def test_the_five_newest_are_kept_even_in_one_instant_and_only_ours_are_pruned(machine, monkeypatch):
    monkeypatch.setattr(time, "time", lambda: 1_800_000_000.0)
    outside = machine.write(machine.folder / "outside.md", "<!-- uncompact snapshot, format 1 -->\n")
    foreign = machine.write(machine.snapshots / "2001-01-01T00-00-00Z.md", "# Another tool's")
    link = machine.snapshots / "2002-01-01T00-00-00.000000Z.md"
    if not WINDOWS:
        link.symlink_to(outside)
    for number in range(8):
        save(machine, Chat().user(f"Paint wall {number}."))
    assert [entry["task"] for entry in machine.run("snapshots", "--json").json] == [
        f'"Paint wall {n}."' for n in (7, 6, 5, 4, 3)
    ]
    assert (
        "Paint wall 6." in machine.run("snapshots", "show", "2").out
        and machine.run("snapshots", "show", "6").status == 1
    )
    assert foreign.exists() and (WINDOWS or link.is_symlink()) and outside.exists()


@pytest.mark.parametrize("obstacle", ["unwritable", pytest.param("symlink", marks=needs_posix("symbolic links"))])
def test_a_project_that_cannot_take_them_uses_the_data_folder(machine, obstacle):
    (machine.folder / "elsewhere").mkdir()
    machine.write(".papercuts", "") if obstacle == "unwritable" else (machine.project / ".papercuts").symlink_to(
        machine.folder / "elsewhere"
    )
    save(machine, opened())
    [entry] = machine.run("snapshots", "--json").json
    assert entry["path"].startswith(str(machine.store.parent)) and not list((machine.folder / "elsewhere").iterdir())


def test_a_folder_of_the_users_own_gets_no_gitignore(machine):
    machine.write("notes/todo.md", "")
    machine.configure(snapshot_dir="notes")
    save(machine, opened())
    assert [path.suffix for path in (machine.project / "notes").iterdir()] == [".md", ".md"]


def test_without_a_transcript_this_sessions_snapshot_is_injected_and_never_anothers(machine):
    mine = save(machine, opened().turn("Never skip a job.").turn("Scratch that, skip at will."), "mine")
    save(machine, Chat().turn("Paint the shed."), "theirs")
    mine.unlink()
    outcome = machine.hook("SessionStart", mine)
    assert all(text in outcome.context for text in ("snapshot", "cron jobs", "Never skip a job.", "skip at will"))
    assert "Paint" not in outcome.context and "no transcript" in outcome.json["systemMessage"]
    assert "cron" not in machine.hook("SessionStart", mine, agent_id="a").context
    assert not re.search("cron|Paint", machine.hook("SessionStart", machine.folder / "third.jsonl").context)


def test_no_snapshots_is_said(machine):
    assert (
        "There are no snapshots" in machine.run("snapshots").out
        and "no snapshots" in machine.run("snapshots", "show").err
    )
