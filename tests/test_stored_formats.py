"""What each released format stored must open whole. Add a folder for a new format; never change an old one."""

import json
import shutil
import sys
import time
from pathlib import Path

import pytest
from conftest import WINDOWS, line_of
from rows import opened

import uncompact


@pytest.fixture(params=sorted((Path(__file__).parent / "data").glob("format-*")), ids=lambda folder: folder.name)
def stored(request, machine, monkeypatch):
    """The files of one format, in place for the project /srv/shop, a minute after they were written."""
    for path in (machine.store, machine.config, machine.pins, machine.settings):
        machine.write(path, (request.param / path.name).read_bytes())
    machine.write(machine.store.with_name("uncompact.pyz"), "")
    monkeypatch.setattr(time, "time", lambda: 1_798_200_060.0)
    monkeypatch.setattr(uncompact, "_project_root", lambda *_: "/srv/shop")
    return request.param


def test_the_database_opens(machine, stored):
    status = machine.run("status", "--json").json
    assert (status["cache_age"], status["hooks_upload"], status["last_injection"]["tokens"]) == (60, True, 812)
    assert "Domain relations: Checkout → Stock" in machine.run("dry-run").out and not status["problems"]


def test_the_config_opens(machine, stored):
    config, problems = uncompact._load_config()
    assert not problems and config[:8] == (
        "smsk_example",
        "http://127.0.0.1:9",
        1500,
        "auto",
        ("rules", "work", "project"),
        True,
        "snapshots",
        ("private/",),
    )


def test_the_pins_open(machine, stored):
    brief = machine.brief(opened().turn("Never skip a job.").turn("Don't hum."))
    assert 'pinned: "Use metric units."' in brief and "Never skip a job." in brief and "hum" not in brief


def test_the_snapshot_opens(machine, stored, monkeypatch):
    monkeypatch.setattr(uncompact, "_project_root", lambda *_: str(machine.project))
    shutil.copytree(stored, machine.project / "snapshots")
    assert [entry["task"] for entry in machine.run("snapshots", "--json").json] == ['"Port the mailer."']
    brief = machine.hook("SessionStart", machine.folder / "session-1.jsonl").context
    assert all(fact in brief for fact in ("Port the mailer.", "Never skip a job.", "Drain", "a.py"))


def test_the_hook_entries_are_still_ours(machine, stored):
    assert machine.run("status", "--json").json["hooks"] == {"user": ["SessionStart", "PreCompact"]}
    machine.run("uninstall", "--yes")
    assert not machine.settings.exists()


def test_the_hook_entries_work_and_status_says_what_install_would_add(machine):
    copy = machine.write(machine.store.with_name("uncompact.pyz"), machine.pyz.read_bytes())
    text = (Path(__file__).parent / "data/format-1/settings.json").read_text("utf-8")
    text = text.replace("/usr/bin/python3", "python" if WINDOWS else sys.executable).replace(
        "--scope user", "--scope user --mode local"
    )
    machine.write(
        machine.settings, text.replace("/home/dev/.local/share/uncompact/uncompact.pyz", f"'{copy.as_posix()}'")
    )
    verified, status = machine.run("verify-install"), machine.run("status").out
    assert verified.status == 0 and "the user SessionStart hook works" in verified.out
    assert all(part in status for part in ("would add", "SubagentStart", "slash commands", "allows recall"))

    machine.run("install", "--yes")
    [group] = json.loads(machine.settings.read_text("utf-8"))["hooks"]["PreCompact"]
    assert "--mode local" in line_of(group["hooks"][0])
    assert machine.run("status", "--json").json["install_would_add"] == {}
