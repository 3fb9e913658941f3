"""Every test gets a throwaway home, an empty project, a bare environment and no network beyond loopback."""

import io
import json
import os
import re
import shutil
import socket
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

import pytest

import uncompact

ROOT = Path(__file__).resolve().parents[1]
WINDOWS = os.name == "nt"
HAS_GIT = not WINDOWS or bool(shutil.which("git"))  # elsewhere, a missing git is a failure
_WINDOWS_OWN_VARIABLES = {"COMSPEC", "PATHEXT", "SYSTEMDRIVE", "SYSTEMROOT", "TEMP", "TMP", "WINDIR"}
needs_windows = pytest.mark.skipif(not WINDOWS, reason="needs Windows; `make test-windows` runs it under wine")


def needs_posix(feature):
    """Marks a test, or one of its cases, that rests on something which Windows lacks."""
    return pytest.mark.skipif(WINDOWS, reason=f"needs POSIX: {feature}")


def has_mode(path, mode):
    """Whether a file has these permissions. Windows has none to compare."""
    return WINDOWS or path.stat().st_mode & 0o777 == mode


def line_of(hook):
    """A hook's command and arguments, to be read."""
    return " ".join([hook["command"], *hook.get("args", [])])


class Outcome(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)

    @property
    def context(self):
        """What a SessionStart hook gives the model."""
        return self.json["hookSpecificOutput"]["additionalContext"]


class Machine:
    """A user's machine. `run` calls `main` in this process; `spawn` starts the built .pyz."""

    def __init__(self, folder, pyz, capsys, monkeypatch):
        self.folder, self.pyz, self.capsys, self.monkeypatch = folder, pyz, capsys, monkeypatch
        self.home, self.project = folder / ("Zoë Иванова" if WINDOWS else "home"), folder / "project"
        self.config_home = self.home / ("AppData/Roaming" if WINDOWS else ".config")
        self.data_home = self.home / ("AppData/Local" if WINDOWS else ".local/share")
        self.cache_home = self.data_home if WINDOWS else self.home / ".cache"
        self.settings = self.home / ".claude/settings.json"
        self.config = self.config_home / "uncompact/config.json"
        self.pins = self.config.with_name("pins.json")
        self.store = self.data_home / "uncompact/store.sqlite3"
        self.snapshots = self.project / ".papercuts/compact-snapshots"
        self.detached = []  # (arguments, variables) of each background process that `run` asked for

    def run(self, *arguments, stdin=""):
        self.monkeypatch.setattr(sys, "stdin", io.StringIO(stdin))
        self.capsys.readouterr()
        status = uncompact.main(list(map(str, arguments)))
        return Outcome(status, *self.capsys.readouterr())

    def spawn(self, *arguments, stdin="", command=None, **variables):
        done = subprocess.run(
            command or [sys.executable, self.pyz, *arguments],
            input=stdin,
            capture_output=True,
            encoding="utf-8",
            env={**os.environ, **variables},
            timeout=120,
        )
        return Outcome(done.returncode, done.stdout, done.stderr)

    def powershell(self, line):
        """The command that runs a line in PowerShell 7."""
        if not (program := shutil.which("pwsh")):
            pytest.skip("PowerShell is not installed")
        self.monkeypatch.setenv("POWERSHELL_TELEMETRY_OPTOUT", "1")
        return [program, "-NoProfile", "-NonInteractive", "-Command", line]

    def shell(self, line):
        """The command that runs a line as the client does; on Windows, as it does without Git Bash."""
        if WINDOWS:
            return self.powershell(re.sub(r"\$\{(CLAUDE_\w+)\}", r"${env:\1}", line))
        return ["/bin/sh", "-c", line]

    def fire(self, hook, payload, **variables):
        """Start a hook of a settings file."""
        command = [hook["command"], *hook["args"]] if "args" in hook else self.shell(hook["command"])
        return self.spawn(command=command, stdin=payload, **{"CLAUDE_PROJECT_DIR": str(self.project), **variables})

    def finish_background(self):
        """Do here what the hooks asked to have done in the background."""
        while self.detached:
            arguments, variables = self.detached.pop(0)
            with pytest.MonkeyPatch.context() as patch:
                for name, value in variables.items():
                    patch.setenv(name, value)
                assert self.run(*arguments).status == 0

    def write(self, path, content):
        path = self.project / path
        path.parent.mkdir(parents=True, exist_ok=True)
        content = json.dumps(content) if isinstance(content, (dict, list)) else content
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    def configure(self, **config):
        self.write(self.config, config)

    def transcript(self, chat, name="session-1"):
        return self.write(self.folder / f"{name}.jsonl", chat if isinstance(chat, bytes) else chat.data())

    def preview(self, chat, *flags):
        outcome = self.run("dry-run", "--json", "--transcript", self.transcript(chat), *flags)
        assert outcome.status == 0, outcome.err
        return outcome.json

    def brief(self, chat, *flags):
        return self.preview(chat, *flags)["text"]

    def payload(self, event, transcript, **fields):
        usual = {"source": "compact"} if event == "SessionStart" else {"trigger": "auto"}
        return json.dumps(
            {
                "hook_event_name": event,
                "session_id": Path(transcript).stem,
                "cwd": str(self.project),
                "transcript_path": str(transcript),
                **usual,
                **fields,
            }
        )

    def hook(self, event, transcript, *flags, **fields):
        outcome = self.run("run", *flags, stdin=self.payload(event, transcript, **fields))
        assert outcome.status == 0
        return outcome

    def git(self, *arguments):
        if not HAS_GIT:
            pytest.skip("needs git")
        identity = ["-c", "user.name=Test", "-c", "user.email=test@example.invalid"]
        return subprocess.run(
            ["git", *identity, *map(str, arguments)],
            cwd=self.project,
            check=True,
            capture_output=True,
            encoding="utf-8",
        ).stdout

    def commit(self, files, message="Change things"):
        if not (self.project / ".git").exists():
            self.git("init", "-q", "-b", "main")
        for path, content in files.items():
            self.write(path, content)
        self.git("add", "-A")
        self.git("commit", "-qm", message)

    def skip_ahead(self, seconds):
        now = time.time
        self.monkeypatch.setattr(time, "time", lambda: now() + seconds)


def eventually(condition):
    """Wait for something that another process does."""
    for _ in range(1200):
        if found := condition():
            return found
        time.sleep(0.05)
    raise AssertionError("it never happened")


@pytest.fixture(scope="session")
def pyz(tmp_path_factory):
    path = tmp_path_factory.mktemp("build") / "uncompact.pyz"
    subprocess.run([sys.executable, ROOT / "build_zipapp.py", "-o", path], check=True, capture_output=True)
    return path


@pytest.fixture(scope="session")
def outer_environment():
    """The environment from before any test emptied it."""
    return dict(os.environ)


@pytest.fixture(autouse=True)
def machine(tmp_path, pyz, outer_environment, capsys, monkeypatch):
    machine = Machine(tmp_path.resolve(), pyz, capsys, monkeypatch)
    machine.home.mkdir()
    machine.project.mkdir()
    for name in set(os.environ) - {"PYTEST_CURRENT_TEST"} - (_WINDOWS_OWN_VARIABLES if WINDOWS else set()):
        monkeypatch.delenv(name)
    monkeypatch.setenv("PATH", os.path.dirname(sys.executable) + os.pathsep + outer_environment["PATH"])
    if WINDOWS:
        folders = {"USERPROFILE": machine.home, "APPDATA": machine.config_home, "LOCALAPPDATA": machine.data_home}
    else:
        folders = {"HOME": machine.home, "XDG_DATA_HOME": machine.data_home}
    for name, folder in folders.items():
        monkeypatch.setenv(name, str(folder))
    monkeypatch.chdir(machine.project)
    monkeypatch.setattr(uncompact, "_detach", lambda *request: machine.detached.append(request))
    resolve = socket.getaddrinfo

    def loopback_only(host, *rest, **options):
        assert host == "127.0.0.1", f"a test tried to reach {host}"
        return resolve(host, *rest, **options)

    monkeypatch.setattr(socket, "getaddrinfo", loopback_only)
    return machine
