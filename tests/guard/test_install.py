"""The guard's entries in the settings, and what `install` says about them."""

import json
import shlex

import pytest
from guard.calls import RULE, SILENCE, call, forbidding, list_handlers, logged, reason_in

TOOLS = ["Bash", "PowerShell", "Edit", "Write", "MultiEdit", "NotebookEdit"]
FOREIGN = {"type": "command", "command": "./lint-the-call.sh"}


def install_guard(machine):
    outcome = machine.run("install", "--yes", "--guard")
    assert outcome.status == 0
    return outcome.out


def test_at_most_three_handlers_cover_each_tool_once(machine):
    printed = install_guard(machine)
    assert len(list_handlers(machine)) <= 3 and len(printed.splitlines()) < 150
    assert [len(list_handlers(machine, tool)) for tool in TOOLS] == [1] * len(TOOLS)
    assert not any("if" in handler for handler in list_handlers(machine))


def test_install_says_that_there_is_no_dialog_and_how_to_get_one(machine):
    assert "dialog" not in machine.run("install", "--yes").out
    printed = " ".join(install_guard(machine).split())
    assert "opens no dialog" in printed and "permissions.ask" in printed


def test_install_replaces_the_filtered_entries_of_release_1_1_and_keeps_others(machine):
    install_guard(machine)
    current, settings = list_handlers(machine), json.loads(machine.settings.read_bytes())
    run = f"python3 -IS {shlex.quote(str(machine.store.with_name('uncompact.pyz')))} run --scope user"

    def spell_handler(number, part=""):
        line = f"{run} --handler {number} || exit 0"
        if not part:
            return {"type": "command", "command": line, "timeout": 30}
        line = f'call=$(cat); case $call in *{part}*) printf %s "$call" | ( {line} );; esac'
        return {"type": "command", "command": line, "timeout": 30, "if": f"Bash(*{part}*)"}

    filtered = [spell_handler(number, part) for number, part in enumerate(["git*commit", "push", "deploy"], 1)]
    settings["hooks"]["PreToolUse"] = [
        {"matcher": "Bash", "hooks": [*filtered, FOREIGN]},
        {"matcher": "Edit|Write|MultiEdit|NotebookEdit", "hooks": [spell_handler(27)]},
        {"matcher": "PowerShell", "hooks": [spell_handler(28)]},
    ]
    machine.write(machine.settings, settings)

    printed = " ".join(machine.run("install", "--yes").out.split())
    handlers = list_handlers(machine)
    assert len(handlers) == len(current) + 1 and all(handler in handlers for handler in [*current, FOREIGN])
    assert "no longer opens a dialog" in printed


@pytest.mark.parametrize("line", ["git commit -F - <<EOF\nIt's $done, 100%\\n\nEOF\ngit push", "Edit vendor/a.py"])
def test_the_installed_handler_passes_the_call_on_whole(machine, line):
    install_guard(machine)
    path = machine.transcript(forbidding(machine, f"{RULE} Never edit vendor/."))
    [handler] = list_handlers(machine, call(line)["tool_name"])
    assert 't2 "Never ' in reason_in(machine.fire(handler, machine.payload("PreToolUse", path, **call(line))))
    assert len(logged(machine)) == 1


@pytest.mark.parametrize("line", ["git push", "Edit vendor/a.py"])
def test_a_missing_program_blocks_nothing(machine, line):
    install_guard(machine)
    machine.store.with_name("uncompact.pyz").unlink()
    path = machine.transcript(forbidding(machine, f"{RULE} Never edit vendor/."))
    [handler] = list_handlers(machine, call(line)["tool_name"])
    assert machine.fire(handler, machine.payload("PreToolUse", path, **call(line)))[:2] == SILENCE[:2]
