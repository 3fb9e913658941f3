"""The Markdown file saved at each compaction."""

import os
import re
import time
from pathlib import Path

import pytest
from support.briefs import compaction
from support.machine import WINDOWS, has_mode, needs_posix
from support.rows import Chat, opened

OLD_FOLDER, TASK = ".papercuts/compact-snapshots", "Paint the shed."
MARK = "<!-- uncompact snapshot, format 1 -->\n"
EARLIER = f'{MARK}# Compact snapshot\n\n- Trigger: auto\n\n## Current task\n- "Oil the gate."\n'
NOON = 1_800_014_400.25  # 2027-01-15 12:00:00 UTC


def shown(machine, *number):
    return machine.run("snapshots", "show", *number).out


def listed(machine):
    return [(entry["task"].strip('"'), Path(entry["path"]).parent) for entry in machine.run("snapshots", "--json").json]


def test_before_the_summary_comes_a_snapshot_holds_the_whole_state_whatever_the_budget(machine):
    machine.configure(max_tokens=30, sections=["project"])
    task, reply = ("".join(f"{noun} {number} is slow. " for number in range(300)).strip() for noun in ("Page", "Job"))
    chat = opened().turn("Hello. Add a cache. Never let it grow. Bye.").turn("You can push to my fork.").user(task)
    chat.todos(Drain="in_progress", Old="completed").edit("a.py").edit("b.py").shell("rm b.py").say(reply)
    machine.hook("PreCompact", machine.transcript(chat))
    machine.finish_background()
    assert dict(part.strip().split("\n", 1) for part in shown(machine).split("\n## ")[1:]) == {
        "Current task": f'- "{task}"',
        "Active todos": "- [in_progress] Drain",
        "Files edited": "- /srv/shop/a.py",
        "Last assistant message": f'- "{reply}"',
        "Goal": '- "Replace the cron jobs with a proper queue."',
        "Rules and decisions": '- t2 "Add a cache. Never let it grow."\n- t3 "You can push to my fork."',
    }


@pytest.mark.parametrize("worker", [True, False])
def test_afterwards_it_also_shows_exactly_what_was_sent(machine, worker):
    chat = opened().turn("Never write ``` in *.md, and the password is otter77.").user(TASK)
    brief = compaction(machine, chat, "Replace the cron jobs with a proper queue.", worker).context
    assert "cron" not in brief and shown(machine).endswith(f"\n````text\n{brief}\n````\n") and len(listed(machine)) == 1
    assert re.findall("## (.*)", shown(machine))[:2] == ["Current task", "Last assistant message"]


def test_it_is_named_and_headed_by_its_time_and_only_the_user_can_read_it(machine, monkeypatch):
    monkeypatch.setattr(time, "time", lambda: NOON)
    compaction(machine, Chat().user(TASK), trigger="manual")
    saved, file = machine.run("snapshots", "show", "--json").json, machine.snapshots / "2027-01-15T12-00-00.250000Z.md"
    assert [saved[key] for key in ("when", "trigger", "session")] == ["2027-01-15 12:00:00 UTC", "manual", "session-1"]
    assert saved["text"] == file.read_text("utf-8") and has_mode(file, 0o600) and os.listdir(machine.project) == []


def test_no_snapshots_is_said(machine):
    assert "no snapshots" in machine.run("snapshots").out and "no snapshot" in machine.run("snapshots", "show").err


def test_the_five_newest_are_kept_and_only_ours_are_pruned(machine, monkeypatch):
    outside = machine.write(machine.folder / "outside.md", MARK)
    others = {"2001-01-01T00-00-00Z.md": "# Another tool's", "notesZ.md": MARK, "2027 notes.md": MARK}
    kept = [machine.write(machine.snapshots / name, text) for name, text in others.items()]
    if not WINDOWS:
        kept.append(machine.snapshots / "2002-01-01T00-00-00.000000Z.md")
        kept[-1].symlink_to(outside)
    for number, seconds in enumerate([9000, 1, 2, 3, 4, 5, 6]):  # the first clock runs ahead
        monkeypatch.setattr(time, "time", lambda seconds=seconds: NOON + seconds)
        compaction(machine, Chat().user(f"Paint wall {number}."))
    assert [task for task, _ in listed(machine)] == [f"Paint wall {number}." for number in (6, 5, 4, 3, 2)]
    assert "Paint wall 5." in shown(machine, 2) and machine.run("snapshots", "show", 6).status == 1
    assert all(path.exists() for path in (*kept, outside))


# Where they lie


@pytest.mark.parametrize("setting", ["notes/saved", "~/saved", OLD_FOLDER])
def test_snapshot_dir_puts_them_where_it_says_and_git_ignores_them(machine, setting):
    machine.commit({"a.py": ""})
    machine.configure(snapshot_dir=setting)
    compaction(machine, Chat().user(TASK))
    folder = machine.home / "saved" if setting.startswith("~") else machine.project / setting
    assert listed(machine) == [(TASK, folder)] and machine.git("status", "--porcelain") == ""


def test_a_folder_of_the_users_own_gets_no_gitignore(machine):
    machine.write("notes/todo.md", "")
    machine.configure(snapshot_dir="notes")
    compaction(machine, opened())
    assert [path.suffix for path in (machine.project / "notes").iterdir()] == [".md", ".md"]


@pytest.mark.parametrize("obstacle", ["file", pytest.param("symlink", marks=needs_posix("symbolic links"))])
def test_a_snapshot_dir_that_cannot_take_them_gives_way_to_the_data_folder(machine, obstacle):
    machine.configure(snapshot_dir=OLD_FOLDER)
    (elsewhere := machine.folder / "elsewhere").mkdir()
    machine.write(".papercuts", "") if obstacle == "file" else (machine.project / ".papercuts").symlink_to(elsewhere)
    compaction(machine, Chat().user(TASK))
    assert listed(machine) == [(TASK, machine.snapshots)] and os.listdir(elsewhere) == []


@pytest.fixture
def left_in_project(machine):
    """A snapshot where releases before 2.0.0 put them."""
    machine.write(machine.old_snapshots / ".gitignore", "*\n")
    return machine.write(machine.old_snapshots / "2020-01-01T00-00-00.000000Z.md", EARLIER)


def test_one_left_in_the_project_is_listed_and_shown_until_a_total_uninstall(machine, left_in_project):
    compaction(machine, Chat().user(TASK))
    assert listed(machine) == [(TASK, machine.snapshots), ("Oil the gate.", machine.old_snapshots)]
    assert shown(machine, 2) == EARLIER and machine.spawn("uninstall", "--total", "--yes").status == 0
    assert not machine.snapshots.exists() and not (machine.project / ".papercuts").exists()


def test_one_that_came_with_a_clone_is_not_listed_moved_or_deleted(machine, left_in_project):
    (machine.old_snapshots / ".gitignore").unlink()
    machine.commit({"a.py": ""})
    assert machine.spawn("install", "--yes").status == 0 and listed(machine) == []
    for _ in range(6):
        compaction(machine, opened())
    assert machine.spawn("uninstall", "--total", "--yes").status == 0 and machine.git("status", "--porcelain") == ""
