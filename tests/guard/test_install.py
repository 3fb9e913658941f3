"""The guard's entries in the settings."""

import json
import re
import shlex

import pytest
from guard.calls import RULE, call, forbidding, logged, reason_in
from support.machine import handlers


def find_handler(machine, tool):
    """The one installed handler that a tool's call starts."""
    groups = json.loads(machine.settings.read_bytes())["hooks"]["PreToolUse"]
    [handler] = [hook for group in groups if re.fullmatch(group["matcher"], tool) for hook in group["hooks"]]
    return handler


def test_one_handler_covers_every_tool_that_is_watched(machine):
    machine.run("install", "--yes", "--guard")
    tools = ("Bash", "PowerShell", "Edit", "Write", "MultiEdit", "NotebookEdit")
    assert all([find_handler(machine, tool)] == handlers(machine.settings, "PreToolUse") for tool in tools)


def test_install_replaces_the_filtered_entries_of_release_1_1_and_keeps_others(machine):
    machine.run("install", "--yes", "--guard")
    current, foreign = find_handler(machine, "Bash"), {"type": "command", "command": "./lint-the-call.sh"}
    program = shlex.quote(str(machine.store.with_name("uncompact.pyz")))
    line = f"python3 -IS {program} run --scope user --handler 2 || exit 0"
    filtered = f'call=$(cat); case $call in *push*) printf %s "$call" | ( {line} );; esac'
    hooks = [{"type": "command", "command": filtered, "if": "Bash(*push*)"}, {"type": "command", "command": line}]
    machine.write(machine.settings, {"hooks": {"PreToolUse": [{"matcher": "Bash", "hooks": [*hooks, foreign]}]}})
    machine.run("install", "--yes")
    assert sorted(handlers(machine.settings, "PreToolUse"), key=foreign.__eq__) == [current, foreign]


@pytest.mark.parametrize("line", ["git commit -F - <<EOF\nIt's $done, 100%\\n\nEOF\ngit push", "Edit vendor/a.py"])
def test_the_installed_handler_holds_a_call_and_blocks_nothing_once_the_program_is_gone(machine, line):
    machine.run("install", "--yes", "--guard")
    path = machine.transcript(forbidding(machine, f"{RULE} Never edit vendor/."))
    handler, payload = find_handler(machine, call(line)["tool_name"]), machine.payload("PreToolUse", path, **call(line))
    assert 't2 "Never ' in reason_in(machine.fire(handler, payload)) and len(logged(machine)) == 1
    machine.store.with_name("uncompact.pyz").unlink()
    assert machine.fire(handler, payload)[:2] == (0, "")
