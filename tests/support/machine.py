"""A user's machine in a throwaway folder, and what differs from one system to another."""

import io
import json
import os
import re
import shutil
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

import pytest

import uncompact

ROOT = Path(__file__).resolve().parents[2]
DATA = ROOT / "tests/data"
WINDOWS = os.name == "nt"
HAS_GIT = not WINDOWS or bool(shutil.which("git"))  # elsewhere, a missing git is a failure
needs_windows = pytest.mark.skipif(not WINDOWS, reason="needs Windows; `make test-windows` runs it under wine")


def needs_posix(feature):
    """Marks a test, or one of its cases, that rests on something which Windows lacks."""
    return pytest.mark.skipif(WINDOWS, reason=f"needs POSIX: {feature}")


def has_mode(path, mode):
    """Whether a file has these permissions. Windows has none to compare."""
    return WINDOWS or path.stat().st_mode & 0o777 == mode


def handlers(path, event=None):
    """The hooks in a settings file: all, or those of one event."""
    events = json.loads(path.read_bytes()).get("hooks", {})
    return [hook for name in events if event in (None, name) for group in events[name] for hook in group["hooks"]]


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
        self.snapshots = self.data_home / "uncompact/snapshots" / uncompact.name_project(self.project)
        self.old_snapshots = self.project / ".papercuts/compact-snapshots"  # where releases before 2.0.0 put them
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
        command = self.shell(hook["command"])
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

    def move_project(self, name):
        """Rename the project's folder, and go on in an empty one at its path. Returns the new path."""
        self.monkeypatch.chdir(self.folder)
        moved = self.project.rename(self.folder / name)
        self.project.mkdir()
        self.monkeypatch.chdir(self.project)
        return moved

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
