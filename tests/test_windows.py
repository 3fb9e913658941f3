"""Files that others hold, children, paths and hooks without Git Bash. `make test-windows` runs these under wine."""

import json
import os
import re
import shutil
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from briefs import after
from conftest import ROOT, WINDOWS, needs_windows
from rows import Chat, opened

import uncompact

FAILED = "Failed when last run "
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
    return handlers(machine.project / SETTINGS.get(scope, machine.settings))


def handlers(path):
    events = json.loads(path.read_bytes())["hooks"]
    return [(event, hook) for event, groups in events.items() for group in groups for hook in group["hooks"]]


def brief_hook(hooks):
    [hook] = [hook for event, hook in hooks if event == "SessionStart" and "async" not in hook]
    return hook


def fire(machine, hook, event="SessionStart", **variables):
    """Start a hook with a payload in raw UTF-8, as the client writes it."""
    transcript = machine.write(machine.home / "session-1.jsonl", opened().turn("Never touch the café's 订单.").data())
    payload = json.dumps(json.loads(machine.payload(event, transcript)), ensure_ascii=False)
    return machine.fire(hook, payload, **{"CLAUDE_PLUGIN_ROOT": str(ROOT), **variables})


def test_a_file_is_replaced_once_its_reader_lets_go(machine, monkeypatch):
    machine.run("pin", "Always lint.")
    refusals, replace = [], os.replace

    def replace_and_let_go(*paths):
        try:
            replace(*paths)
        except PermissionError:
            refusals.append(paths)
            reader.close()
            raise

    monkeypatch.setattr(os, "replace", replace_and_let_go)
    with machine.pins.open("rb") as reader:
        assert machine.run("pin", "Never guess.").status == 0
    assert len(machine.run("pin", "--json").json) == 2 and len(refusals) == WINDOWS


def test_sixteen_pins_at_once_are_all_kept_while_the_file_is_being_read(machine):
    machine.run("pin", "Always lint.")
    done = threading.Event()

    def read():
        while not done.wait(0.005):
            assert json.loads(uncompact._read_bytes(str(machine.pins)))["projects"]

    with ThreadPoolExecutor(17) as pool:
        reading = pool.submit(read)
        try:
            outcomes = list(pool.map(lambda number: machine.spawn("pin", f"Mind step {number}."), range(16)))
        finally:
            done.set()
    reading.result()
    assert {(outcome.status, outcome.err) for outcome in outcomes} == {(0, "")}
    assert len(machine.run("pin", "--json").json) == 17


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
    assert outcome.status == 0 and outcome.out.count("works on a sample transcript") == 6, outcome.out


@needs_windows
def test_git_bash_is_found_beside_git_or_where_the_client_is_told(machine, monkeypatch):
    beside, named = (machine.write(path, "") for path in ("Git/bin/bash.exe", "elsewhere/bash.exe"))
    monkeypatch.setenv("PATH", str(machine.write("Git/cmd/git.exe", "").parent))
    assert uncompact._hook_shell() == [str(beside), "-c"]
    monkeypatch.setenv("CLAUDE_CODE_GIT_BASH_PATH", str(named))
    assert uncompact._hook_shell() == [str(named), "-c"]


# Holds its parent's output until it is told to go, or gives up and says so.
GRANDCHILD = """import os, time
open("started", "w").close()
for _ in range(1200):
    if os.path.exists("go"):
        break
    time.sleep(0.05)
else:
    open("outwaited", "w").close()"""
CHILD = """import os, subprocess, sys, time
subprocess.Popen([sys.executable, "-ISc", sys.argv[1]], stdout=sys.stdout, stderr=sys.stderr)
while not os.path.exists("started"):
    time.sleep(0.05)
os.write(1, b"done")
time.sleep(int(sys.argv[2]))"""


@pytest.mark.parametrize(
    ("sleep", "limit", "outcome"),
    [(600, 3, (-1, b"", b"no answer in time")), pytest.param(0, 600, (0, b"done", b""), marks=needs_windows)],
)
def test_a_grandchild_that_holds_the_output_is_not_waited_for(machine, sleep, limit, outcome):
    command = [sys.executable, "-ISc", CHILD, GRANDCHILD, str(sleep)]
    try:
        assert uncompact._execute(command, limit, dict(os.environ)) == outcome
        assert not (machine.project / "outwaited").exists()
    finally:
        machine.write("go", "")


@pytest.mark.parametrize("tool", ["Bash", "PowerShell"])
@pytest.mark.parametrize(
    "line",
    [
        "pytest.exe",
        r".venv\Scripts\pytest.exe -q",
        "npm.cmd test",
        r".\gradlew test",
        r".\gradlew.bat test",
        "py -m pytest",
    ],
)
def test_a_check_is_known_by_its_windows_name(machine, tool, line):
    chat = opened().call(tool, {"command": line}, "Exit code 1\n1 failed", error=True)
    assert line in after(FAILED, machine.brief(chat))
    assert not after(FAILED, machine.brief(chat.call(tool, {"command": line}).edit("a.py")))


@pytest.mark.parametrize("path", [r"c:\a\src\b.py", r"C:\A\src\b.py", "C:/a/src/b.py"])
def test_a_path_under_a_drive_is_made_relative_in_any_spelling(machine, path):
    chat = Chat(cwd=r"C:\a").turn("Paint the shed.").call("Edit", {"file_path": path})
    assert after("Edited, newest first: ", machine.brief(chat)) == "src/b.py"


@needs_windows
@pytest.mark.parametrize("scope", ["user", "local"])
def test_a_personal_install_needs_no_shell_and_no_path(machine, project, scope):
    hooks = install(machine, scope, "--guard")
    assert {hook["command"] for _, hook in hooks} == {uncompact._python()}
    outcome = fire(machine, brief_hook(hooks), PATH="")
    assert (outcome.status, outcome.err) == (0, "") and "Never touch the café's 订单." in outcome.context
    machine.store.with_name("uncompact.pyz").unlink()
    outcomes = [fire(machine, hook, event, PATH="") for event, hook in hooks]
    [notice] = [outcome.json["systemMessage"] for outcome in outcomes if outcome.out]
    assert {(outcome.status, outcome.err) for outcome in outcomes} == {(0, "")} and "could not start" in notice


@needs_windows
@pytest.mark.parametrize("gone", ["program", "Python"])
@pytest.mark.parametrize("scope", ["project", "plugin"])
def test_a_shared_install_runs_in_powershell_and_exits_0_when_it_cannot_start(machine, project, scope, gone):
    hooks = install(machine, scope) if scope == "project" else handlers(ROOT / ".claude-plugin/plugin.json")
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
    brief = fire(machine, brief_hook(handlers(machine.settings))).context
    recall = re.search(r"`([^`]+) WORDS`", brief)[1]
    outcome = machine.spawn(command=machine.powershell(f"{recall} --help"))
    assert "Usage: uncompact recall" in outcome.out, recall
