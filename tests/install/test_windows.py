"""Hooks and verification without Git Bash. `make test-windows` runs these under wine."""

import json
import os
import shutil
import sys

import pytest
from support.installs import SCOPES, compact_through, enter, install, recall_command
from support.machine import ROOT, handlers, needs_windows
from support.rows import opened

import uncompact

pytestmark = needs_windows


@pytest.mark.parametrize("scope", [*SCOPES, "plugin"])
def test_powershell_passes_a_payload_in_utf8_from_a_folder_that_would_trip_a_shell(machine, scope):
    enter(machine, machine.write(machine.home / "Zoë's $shop (店) & co/a.py", "").parent)
    path = ROOT / ".claude-plugin/plugin.json" if scope == "plugin" else install(machine, scope)
    transcript = machine.write(machine.home / "session-1.jsonl", opened().turn("Never touch the café's 订单.").data())
    payload = json.dumps(json.loads(machine.payload("SessionStart", transcript)), ensure_ascii=False)
    outcome = machine.fire(handlers(path, "SessionStart")[0], payload, CLAUDE_PLUGIN_ROOT=str(ROOT))
    assert outcome.status == 0 and "Never touch the café's 订单." in outcome.context


def test_verify_install_takes_no_bash_from_the_path(machine, monkeypatch):
    programs = (machine.write(machine.folder / "System32/bash.exe", "WSL's"), sys.executable, machine.powershell("")[0])
    monkeypatch.setenv("PATH", os.pathsep.join(map(os.path.dirname, programs)))
    install(machine)
    outcome = machine.run("verify-install")
    assert outcome.status == 0, outcome.out


def test_git_bash_is_found_beside_git_or_where_the_client_is_told(machine, monkeypatch):
    beside, named = (machine.write(path, "") for path in ("Git/bin/bash.exe", "elsewhere/bash.exe"))
    monkeypatch.setenv("PATH", str(machine.write("Git/cmd/git.exe", "").parent))
    assert uncompact.find_posix_shell() == str(beside)
    monkeypatch.setenv("CLAUDE_CODE_GIT_BASH_PATH", str(named))
    assert uncompact.find_posix_shell() == str(named)


def test_powershell_can_run_the_recall_command_of_a_brief(machine, monkeypatch):
    folder = machine.folder / "Program Files"
    shutil.copytree(
        sys.base_prefix, folder, ignore=lambda _, names: [n for n in names if not n.endswith(("exe", "dll"))]
    )
    machine.write(folder / "python._pth", f"{sys.base_prefix}\\Lib\n{sys.base_prefix}\\DLLs\n")
    monkeypatch.setenv("PATH", str(folder) + os.pathsep + os.environ["PATH"])
    machine.spawn(command=[folder / "python.exe", machine.pyz, "install", "--yes"])
    command = recall_command(compact_through(machine, machine.settings).context)
    assert "usage: uncompact recall" in machine.spawn(command=machine.powershell(f"{command} --help")).out, command
