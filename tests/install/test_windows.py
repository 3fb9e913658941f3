"""Hooks and verification without Git Bash. `make test-windows` runs these under wine."""

import json
import os
import re
import shutil
import sys

import pytest
from support.machine import ROOT, handlers, needs_windows
from support.rows import opened

import uncompact

SETTINGS = {"local": ".claude/settings.local.json", "project": ".claude/settings.json"}


@pytest.fixture
def project(machine, monkeypatch):
    """A project whose path would trip a shell, and is in no single code page."""
    machine.project = machine.home / "Zoë's $shop (店) & co"
    machine.project.mkdir()
    monkeypatch.chdir(machine.project)


def install(machine, scope, *flags):
    """The handlers of a new install, each with its event."""
    assert machine.spawn("install", "--yes", "--scope", scope, *flags).status == 0
    return hooks_by_event(machine.project / SETTINGS.get(scope, machine.settings))


def hooks_by_event(path):
    events = json.loads(path.read_bytes())["hooks"]
    return [(event, hook) for event in events for hook in handlers(path, event)]


def brief_hook(hooks):
    [hook] = [hook for event, hook in hooks if event == "SessionStart"]
    return hook


def fire(machine, hook, event="SessionStart", **variables):
    """Start a hook with a payload in raw UTF-8, as the client writes it."""
    transcript = machine.write(machine.home / "session-1.jsonl", opened().turn("Never touch the café's 订单.").data())
    payload = json.dumps(json.loads(machine.payload(event, transcript)), ensure_ascii=False)
    return machine.fire(hook, payload, **{"CLAUDE_PLUGIN_ROOT": str(ROOT), **variables})


@needs_windows
@pytest.mark.parametrize("scope", ["user", "local", "project"])
@pytest.mark.parametrize("bash", ["none", "WSL's"])
def test_verify_install_needs_no_bash_and_takes_none_from_the_path(machine, project, monkeypatch, scope, bash):
    folders = [os.path.dirname(sys.executable), os.path.dirname(machine.powershell("")[0])]
    if bash != "none":
        folders.insert(0, str(machine.write(machine.folder / "System32/bash.exe", "no program").parent))
    monkeypatch.setenv("PATH", os.pathsep.join(folders))
    install(machine, scope, "--guard")
    outcome = machine.run("verify-install")
    hooks = 7 if scope == "project" else 6  # only a project has the hook that lets a job run recall
    assert outcome.status == 0 and outcome.out.count("works on a sample transcript") == hooks, outcome.out


@needs_windows
def test_git_bash_is_found_beside_git_or_where_the_client_is_told(machine, monkeypatch):
    beside, named = (machine.write(path, "") for path in ("Git/bin/bash.exe", "elsewhere/bash.exe"))
    monkeypatch.setenv("PATH", str(machine.write("Git/cmd/git.exe", "").parent))
    assert uncompact._hook_shell() == [str(beside), "-c"]
    monkeypatch.setenv("CLAUDE_CODE_GIT_BASH_PATH", str(named))
    assert uncompact._hook_shell() == [str(named), "-c"]


@needs_windows
@pytest.mark.parametrize("scope", ["user", "local"])
def test_a_personal_install_runs_in_powershell_with_no_path(machine, project, scope):
    hooks = install(machine, scope, "--guard")
    outcome = fire(machine, brief_hook(hooks), PATH="")
    assert (outcome.status, outcome.err) == (0, "") and "Never touch the café's 订单." in outcome.context
    machine.store.with_name("uncompact.pyz").unlink()
    outcomes = [fire(machine, hook, event, PATH="") for event, hook in hooks]
    [notice] = [outcome.json["systemMessage"] for outcome in outcomes if outcome.out]
    assert {outcome.status for outcome in outcomes} == {0} and "could not start" in notice


@needs_windows
@pytest.mark.parametrize("gone", ["program", "Python"])
@pytest.mark.parametrize("scope", ["project", "plugin"])
def test_a_shared_install_runs_in_powershell_and_exits_0_when_it_cannot_start(machine, project, scope, gone):
    hooks = install(machine, scope) if scope == "project" else hooks_by_event(ROOT / ".claude-plugin/plugin.json")
    outcome = fire(machine, brief_hook(hooks))
    assert outcome.status == 0 and "Never touch the café's 订单." in outcome.context
    empty = str(machine.folder)
    lack = {"PATH": empty} if gone == "Python" else {"CLAUDE_PROJECT_DIR": empty, "CLAUDE_PLUGIN_ROOT": empty}
    outcomes = [fire(machine, hook, event, **lack) for event, hook in hooks]
    [notice] = [outcome.json["systemMessage"] for outcome in outcomes if outcome.out]
    assert {outcome.status for outcome in outcomes} == {0} and "could not start" in notice


@needs_windows
def test_powershell_can_run_the_recall_command_of_a_brief(machine, monkeypatch):
    folder = machine.folder / "Program Files"
    shutil.copytree(
        sys.base_prefix, folder, ignore=lambda _, names: [n for n in names if not n.endswith(("exe", "dll"))]
    )
    machine.write(folder / "python._pth", f"{sys.base_prefix}\\Lib\n{sys.base_prefix}\\DLLs\n")
    monkeypatch.setenv("PATH", str(folder) + os.pathsep + os.environ["PATH"])
    machine.spawn(command=[folder / "python.exe", machine.pyz, "install", "--yes"])
    brief = fire(machine, brief_hook(hooks_by_event(machine.settings))).context
    recall = re.search(r"`([^`]+) WORDS`", brief)[1]
    outcome = machine.spawn(command=machine.powershell(f"{recall} --help"))
    assert "usage: uncompact recall" in outcome.out, recall
