"""Settings files, as an install, an earlier release or their owner leaves them."""

import json
import re

from support.machine import handlers
from support.rows import opened

LOCAL, SHARED = ".claude/settings.local.json", ".claude/settings.json"
SCOPES = ["user", "project", "local"]
EVENTS = ["SessionStart", "PreCompact", "SubagentStop", "SessionEnd", "SubagentStart", "UserPromptSubmit"]
OLD_CALL = "python3 -IS /opt/uncompact.pyz run --scope user"  # as releases before 3.0.0 began a line


def settings_of(machine, scope):
    return machine.project / {"user": machine.settings, "project": SHARED, "local": LOCAL}[scope]


def install(machine, scope="user", *flags):
    """Install in this process, and give the settings file."""
    outcome = machine.run("install", "--yes", "--scope", scope, *flags)
    assert outcome.status == 0, outcome.err
    return settings_of(machine, scope)


def read(path):
    return json.loads(path.read_bytes())


def amend(machine, path, **settings):
    machine.write(path, {**read(path), **settings})


def by_hand(line, event="SessionStart", **group):
    return {"hooks": {event: [{**group, "hooks": [{"type": "command", "command": line}]}]}}


def allowed(path):
    return read(path).get("permissions", {}).get("allow", [])


def status(machine):
    return machine.run("status", "--json").json


def recall_command(brief):
    return re.search(r"`([^`]+) WORDS`", brief)[1]


def compact_through(machine, path, **variables):
    """What the last SessionStart line of a settings file answers after a compaction."""
    payload = machine.payload("SessionStart", machine.transcript(opened()))
    return machine.fire(handlers(path, "SessionStart")[-1], payload, **variables)


def add_worktree(machine):
    machine.commit({"src/a.py": ""})
    machine.git("worktree", "add", "-q", machine.folder / "tree")
    return machine.folder / "tree"


def enter(machine, folder):
    machine.project = folder
    machine.monkeypatch.chdir(folder)
