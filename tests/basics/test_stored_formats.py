"""What each released format stored must open whole. Add a folder for a new format; never change an old one.

All were written for a project at /srv/shop and a home at /home/dev, from the session in data/session-1.jsonl.
"""

import json
import os
import re
import shutil
import sqlite3
import sys
import time
from contextlib import closing

import pytest
from support.machine import DATA, handlers, needs_posix
from support.saved import folder_name

import uncompact

EVENTS = ["SessionStart", "PreCompact", "SessionEnd", "SubagentStart", "UserPromptSubmit", "PreToolUse"]
WORKING_EVENTS = {
    "format-1": EVENTS[:2],
    "format-1.1": [event for event in EVENTS if event != "UserPromptSubmit"],
    "format-2": EVENTS,
}
SESSION = (DATA / "session-1.jsonl").read_bytes()


def put_in_place(machine, folder):
    """The files of one format, a minute after they were written."""
    for path in (machine.store, machine.config, machine.pins, machine.settings):
        machine.write(path, (folder / path.name).read_bytes())
    machine.write(machine.store.with_name("uncompact.pyz"), "")
    machine.monkeypatch.setattr(time, "time", lambda: 1_798_200_060.0)


@pytest.fixture(params=sorted(DATA.glob("format-*")), ids=lambda folder: folder.name)
def stored(request, machine):
    put_in_place(machine, request.param)
    return request.param


@pytest.fixture
def in_the_shop(machine, monkeypatch):
    """The project's folder is a link to /srv/shop, for which the files were written."""
    resolve = os.path.realpath

    def resolve_project(path, **options):
        resolved = resolve(path, **options)
        return "/srv/shop" if resolved == str(machine.project) else resolved

    monkeypatch.setattr(os.path, "realpath", resolve_project)


def test_the_database_opens(machine, stored, in_the_shop):
    status = machine.run("status", "--json").json
    assert (status["cache_age"], status["hooks_upload"], status["last_injection"]["tokens"]) == (60, True, 812)
    assert "Checkout → Stock" in machine.run("dry-run").out
    assert not [problem for problem in status["problems"] if " install --scope user`" not in problem]


def test_the_config_opens(machine, stored):
    status, is_first = machine.run("status", "--json").json, stored.name == "format-1"
    assert (status["key_source"], status["mode"]) == (str(machine.config), "auto")
    assert status["settings"] == {
        "max_tokens": 1500,
        "sections": ["rules", "work", "project"],
        "strict": True,
        "carry_over": not is_first,
        "redact": 0 if is_first else 1,
        "snapshot_dir": str(machine.project / "snapshots"),
    }
    machine.commit({"pay.py": "", "private/plan.py": ""})
    listed = machine.run("dry-run", "--list-upload").out
    assert "pay.py" in listed and "plan.py" not in listed


def test_the_pins_open_and_a_struck_turn_stays_struck(machine, stored, in_the_shop):
    for _ in range(2):  # the first time may rewrite the file
        brief = machine.brief(SESSION, "--sections", "rules,said")
        assert 'pinned: "Use metric units."' in brief and "Never skip a job." in brief and "hum" not in brief
    machine.run("unpin", "--turn", 3, "--undo", "--transcript", machine.transcript(SESSION))
    assert "Don't hum." in machine.brief(SESSION, "--sections", "rules,said")


def test_the_snapshot_opens(machine, stored):
    shutil.copytree(stored, machine.project / "snapshots")
    assert [entry["task"] for entry in machine.run("snapshots", "--json").json] == ['"Port the mailer."']
    brief = machine.hook("SessionStart", machine.folder / "session-1.jsonl").context
    assert all(fact in brief for fact in ("Port the mailer.", "Never skip a job.", "Drain", "a.py"))


def test_the_hook_entries_are_still_ours(machine, stored):
    assert machine.run("status", "--json").json["hooks"] == {"user": WORKING_EVENTS[stored.name]}
    machine.run("uninstall", "--yes")
    assert not machine.settings.exists()


def test_install_leaves_just_what_a_new_install_has(machine, stored):
    assert machine.run("install", "--yes").status == machine.run("verify-install").status == 0
    upgraded = json.loads(machine.settings.read_bytes())
    machine.settings.unlink()
    machine.run("install", "--yes", *([] if stored.name == "format-1" else ["--guard"]))
    assert upgraded == json.loads(machine.settings.read_bytes())


@needs_posix("the shell that these entries were written for")
def test_the_hook_entries_run_this_program(machine, stored):
    copy = machine.write(machine.store.with_name("uncompact.pyz"), machine.pyz.read_bytes())
    text = machine.settings.read_text("utf-8").replace("/usr/bin/python3", sys.executable)
    machine.write(machine.settings, text.replace("/home/dev/.local/share/uncompact/uncompact.pyz", f"'{copy}'"))
    machine.config.unlink()
    payload = machine.payload("SessionStart", machine.transcript(SESSION))
    assert "Never skip a job." in machine.fire(handlers(machine.settings, "SessionStart")[-1], payload).context
    assert "ok    the user PreCompact hook works" in machine.run("verify-install").out


def test_status_says_what_install_would_add_to_release_1_0(machine):
    put_in_place(machine, DATA / "format-1")
    status = machine.run("status").out
    assert all(part in status for part in ("would add", "SubagentStart", "slash commands", "allows recall"))
    machine.run("install", "--yes")
    assert machine.run("status", "--json").json["install_would_add"] == {}


def test_install_takes_out_of_release_1_1_what_old_clients_cannot_read(machine):
    put_in_place(machine, DATA / "format-1.1")
    assert len(handlers(machine.settings, "PreToolUse")) == 29
    verified = machine.run("verify-install")
    assert verified.status == 1 and "UserPromptExpansion hook, for which older clients ignore" in verified.out
    assert "no longer opens a dialog" in machine.run("install", "--yes").out
    assert not re.findall('UserPromptExpansion|--await-plan|"if"|"async"', machine.settings.read_text("utf-8"))
    assert len(handlers(machine.settings, "PreToolUse")) == 2


def test_a_hook_of_the_users_own_keeps_that_event(machine):
    settings, theirs = json.loads((DATA / "format-1.1/settings.json").read_bytes()), {"command": "say hello"}
    settings["hooks"]["UserPromptExpansion"].append({"hooks": [theirs]})
    machine.write(machine.settings, settings)
    machine.run("install", "--yes")
    assert handlers(machine.settings, "UserPromptExpansion") == [theirs]


@pytest.mark.parametrize("occasion", ["install", "hook"])
def test_the_digests_of_release_1_1_are_deleted_without_a_trace(machine, occasion):
    put_in_place(machine, DATA / "format-1.1")
    assert b"cron jobs" in machine.store.read_bytes()
    if occasion == "install":
        machine.run("install", "--yes")
    else:
        machine.hook("SessionStart", machine.folder / "session-2.jsonl", source="startup")
    with closing(sqlite3.connect(machine.store)) as database:
        assert not database.execute("SELECT key FROM state WHERE kind = 'digest'").fetchall()
    assert b"cron jobs" not in machine.store.read_bytes() and machine.run("logs", "--json").json[0]["tokens"] == 812


def test_install_ties_the_struck_turns_of_release_1_1_to_their_rows(machine):
    put_in_place(machine, DATA / "format-1.1")
    machine.write(machine.home / ".claude/projects" / folder_name("/srv/shop") / "session-1.jsonl", SESSION)
    machine.run("install", "--yes")
    assert json.loads(machine.pins.read_bytes()).items() >= {"struck": ["row-5"], "unpinned": {}}.items()


@pytest.fixture
def snapshots_in_two_projects(machine, monkeypatch):
    """As release 1.1.0 left them: here, and in another project that the log names."""
    [snapshot] = (DATA / "format-1.1").glob("*.md")
    projects = [machine.project, machine.folder / "other"]
    for project in projects:
        machine.write(project / ".papercuts/compact-snapshots" / snapshot.name, snapshot.read_bytes())
        machine.write(project / ".papercuts/compact-snapshots/.gitignore", "*\n")
    machine.hook("SessionStart", machine.folder / "gone.jsonl", cwd=str(projects[1]))
    return projects, snapshot.read_text("utf-8")


def test_install_moves_the_snapshots_out_of_every_project_that_it_knows(machine, snapshots_in_two_projects):
    projects, text = snapshots_in_two_projects
    assert machine.run("install", "--dry-run").out.count("to be moved") == 2 and machine.old_snapshots.exists()
    machine.run("install", "--yes")
    for project in projects:
        machine.monkeypatch.chdir(project)
        assert machine.run("snapshots", "show").out == text and not list(project.iterdir())


@pytest.mark.parametrize("moved", [False, True])
def test_only_a_total_uninstall_removes_them(machine, snapshots_in_two_projects, moved):
    if moved:
        machine.run("install", "--yes")
    machine.run("uninstall", "--yes")
    assert len(list(machine.folder.rglob("*Z.md"))) == 2
    assert machine.run("uninstall", "--total", "--yes").status == 0
    assert not list(machine.folder.rglob("*Z.md")) and not list(machine.folder.rglob(".papercuts"))


def test_an_upgrade_between_the_two_hooks_of_a_compaction_costs_no_brief(machine):
    path = machine.write(machine.home / "session-1.jsonl", SESSION)
    as_release_1_1_left_it = ["session-1", time.time(), "auto", "", True]
    with closing(uncompact.Store()) as store:
        store.put("compaction", str(path), as_release_1_1_left_it, 60)
    assert machine.hook("SessionStart", path).context.startswith("[Uncompact] The user's own words")
