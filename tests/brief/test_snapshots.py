"""The Markdown file saved at each compaction."""

import os
import re
import time
from pathlib import Path

import pytest
from support.machine import WINDOWS, has_mode, needs_posix
from support.rows import Chat, opened

OLD_FOLDER = ".papercuts/compact-snapshots"


def save(machine, chat, name="session-1"):
    path = machine.transcript(chat, name)
    machine.hook("PreCompact", path, trigger="manual")
    return path


def test_a_snapshot_holds_the_whole_state_whatever_the_budget(machine):
    machine.commit({"a.py": ""})
    machine.configure(max_tokens=30)
    chat = (
        opened()
        .turn("Never skip a job in the queue.")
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
        '- t2 "Never skip a job in the queue."',
    ):
        assert part in text
    assert 1400 < len(text.partition("message\n- ")[2].partition("\n")[0]) <= 1500
    assert machine.git("status", "--porcelain", "--ignored") == ""


def listed(machine):
    return [(entry["task"].strip('"'), Path(entry["path"]).parent) for entry in machine.run("snapshots", "--json").json]


def test_snapshots_lie_in_the_data_folder_by_project_and_only_the_user_can_read_them(machine, monkeypatch):
    machine.commit({"src/a.py": ""})
    other = machine.write(machine.folder / "clients/project/a.py", "").parent
    save(machine, Chat().user("Paint the shed."))
    machine.hook("PreCompact", machine.transcript(Chat().user("Oil the gate."), "other"), cwd=str(other))
    [file] = machine.snapshots.iterdir()
    assert machine.store.parent in file.parents and has_mode(file, 0o600) and os.listdir(other) == ["a.py"]
    monkeypatch.chdir(machine.project / "src")
    assert listed(machine) == [("Paint the shed.", machine.snapshots)]
    monkeypatch.chdir(other)
    assert [task for task, _ in listed(machine)] == ["Oil the gate."]


@pytest.mark.parametrize("setting", ["notes/saved", "~/saved", OLD_FOLDER])
def test_snapshot_dir_puts_them_where_it_says(machine, setting):
    machine.commit({"a.py": ""})
    machine.configure(snapshot_dir=setting)
    save(machine, Chat().user("Paint the shed."))
    folder = machine.home / "saved" if setting.startswith("~") else machine.project / setting
    assert listed(machine) == [("Paint the shed.", folder)] and not machine.snapshots.exists()
    assert machine.git("status", "--porcelain") == ""


@pytest.fixture
def left_in_project(machine):
    """A snapshot where releases before 2.0.0 put them."""
    machine.configure(snapshot_dir=OLD_FOLDER)
    save(machine, Chat().turn("Paint the shed.").turn("Never use the green paint."), "earlier").unlink()
    machine.configure()
    [file] = machine.old_snapshots.glob("*.md")
    return file


def test_one_left_in_the_project_is_still_listed_shown_and_used(machine, left_in_project):
    save(machine, Chat().user("Oil the gate."))
    assert [folder for _, folder in listed(machine)] == [machine.snapshots, machine.old_snapshots]
    assert machine.run("snapshots", "show", 2).out == left_in_project.read_text("utf-8")
    assert "green paint" in machine.hook("SessionStart", machine.folder / "earlier.jsonl").context


def test_install_names_it_and_moves_it_out_whole(machine, left_in_project):
    content = left_in_project.read_bytes()
    assert ".papercuts" in machine.spawn("install", "--yes").out
    assert (machine.snapshots / left_in_project.name).read_bytes() == content
    assert not (machine.project / ".papercuts").exists()


def test_install_leaves_another_tools_files_beside_it_and_keeps_them_ignored(machine, left_in_project):
    machine.write(machine.old_snapshots / "2001-01-01T00-00-00Z.md", "# Another tool's")
    assert machine.spawn("install", "--yes").status == 0
    assert sorted(os.listdir(machine.old_snapshots)) == [".gitignore", "2001-01-01T00-00-00Z.md"]


def test_install_leaves_it_where_snapshot_dir_wants_it(machine, left_in_project):
    machine.configure(snapshot_dir=OLD_FOLDER)
    assert machine.spawn("install", "--yes").status == 0
    assert listed(machine) == [("Never use the green paint.", machine.old_snapshots)]


def test_a_total_uninstall_removes_them_from_both_places(machine, left_in_project):
    save(machine, Chat().user("Oil the gate."))
    assert machine.spawn("uninstall", "--total", "--yes").status == 0
    assert not machine.snapshots.exists() and not (machine.project / ".papercuts").exists()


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
def test_a_snapshot_dir_that_cannot_take_them_gives_way_to_the_data_folder(machine, obstacle):
    machine.configure(snapshot_dir=OLD_FOLDER)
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


def brief_from_snapshot(machine, path):
    path.unlink()
    return machine.hook("SessionStart", path).context


def test_a_withdrawal_at_the_end_of_a_long_message_comes_back_with_its_rule(machine):
    rules = " ".join(f"Never edit the ledger of shop {number} by hand." for number in range(12))
    chat = opened().turn(f"Never push to main. {rules} Actually, you can push to main now.").turn("Port the mailer.")
    assert "you can push to main now" in brief_from_snapshot(machine, save(machine, chat))


def test_a_rule_that_was_struck_out_is_in_no_field_and_no_part_of_a_snapshot(machine):
    chat = Chat().turn("Build the importer for the CSV files. Never push to main.")
    machine.run("unpin", "--turn", "1", "--transcript", machine.transcript(chat))
    assert machine.preview(chat)["goal"] == "Build the importer for the CSV files."
    brief = brief_from_snapshot(machine, save(machine, chat))
    assert "Build the importer" in brief and "Never push" not in brief


def test_a_file_that_was_removed_is_not_among_the_edited(machine):
    save(machine, opened().edit("a.py").edit("b.py").shell("rm a.py"))
    assert "## Files edited\n- /srv/shop/b.py\n\n" in machine.run("snapshots", "show").out


def test_a_long_reply_without_spaces_keeps_its_end(machine):
    save(machine, opened().turn("Port the mailer.", "我已经修改了文件。" * 200))
    assert "我已经修改了文件。" * 100 in machine.run("snapshots", "show").out
