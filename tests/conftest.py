"""Every test gets a throwaway home, an empty project, a bare environment and no network beyond loopback."""

import io
import json
import os
import socket
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

import pytest

import uncompact

ROOT = Path(__file__).resolve().parents[1]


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
        self.home, self.project = folder / "home", folder / "project"
        self.settings = self.home / ".claude/settings.json"
        self.config = self.home / ".config/uncompact/config.json"
        self.pins = self.config.with_name("pins.json")
        self.store = self.home / ".local/share/uncompact/store.sqlite3"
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
    for name in set(os.environ) - {"PYTEST_CURRENT_TEST"}:
        monkeypatch.delenv(name)
    monkeypatch.setenv("PATH", os.path.dirname(sys.executable) + os.pathsep + outer_environment["PATH"])
    monkeypatch.setenv("HOME", str(machine.home))
    monkeypatch.setenv("XDG_DATA_HOME", str(machine.home / ".local/share"))
    monkeypatch.chdir(machine.project)
    monkeypatch.setattr(uncompact, "_detach", lambda *request: machine.detached.append(request))
    resolve = socket.getaddrinfo

    def loopback_only(host, *rest, **options):
        assert host == "127.0.0.1", f"a test tried to reach {host}"
        return resolve(host, *rest, **options)

    monkeypatch.setattr(socket, "getaddrinfo", loopback_only)
    return machine
