"""Each hint names a command that works as it is printed, though `uncompact` is not on the PATH."""

import ast
import os
import re
import shlex
import shutil
import sys

import pytest
from support.machine import ROOT, needs_posix
from support.rows import opened

import uncompact

HINTS = {  # a command line, and the command that its answer names
    "status": "install",
    "verify-install": "install",
    "install --yes": "verify-install",
    "logs": "verify-install",
    "pin": "pin",
    "unpin": "unpin",
    "recall": "recall",
    "resume nothing-like-it": "sessions",
    "auth status": "auth login",
    "pregen": "install",
    "xyzzy": "--help",
    "logs --help": "logs",
    "--help": "dry-run",
}


@pytest.fixture
def download(machine, monkeypatch):
    """The program in a folder whose name needs quoting, with nothing on the PATH."""
    monkeypatch.setenv("PATH", str(machine.folder / "empty"))
    return machine.write(machine.folder / "My Downloads/uncompact.pyz", machine.pyz.read_bytes())


def assert_names_a_working_command(machine, text, command):
    hint = re.search(rf"[^\s`]+ '[^'\n]+' {command}\b", text)
    assert hint, text
    answer = machine.spawn(command=machine.shell(f"cd / && {hint[0]} --help"))
    assert answer.status == 0 and answer.out.startswith(f"usage: uncompact {command.replace('--help', 'COMMAND')} ")


@needs_posix("a POSIX shell")
@pytest.mark.parametrize("line", HINTS)
def test_a_commands_hint_works(machine, download, line):
    outcome = machine.spawn(command=[sys.executable, download, *line.split()])
    assert_names_a_working_command(machine, outcome.out + outcome.err, HINTS[line])


@needs_posix("a POSIX shell")
def test_the_plugins_hint_works(machine, download):
    plugin = machine.folder / "the plugin"
    shutil.copytree(ROOT / ".claude-plugin", plugin / ".claude-plugin")
    shutil.copy(ROOT / "uncompact.py", plugin)
    machine.configure(strict=True, max_tokens=200)
    path = machine.transcript(
        opened().turn("\n".join(f"Never rename the column legacy_{number}." for number in range(40)))
    )
    command = [sys.executable, "-IS", plugin / ".claude-plugin/launch.py", "run", "--scope", "plugin"]
    refusal = machine.spawn(command=command, stdin=machine.payload("PreCompact", path, trigger="manual")).json
    assert_names_a_working_command(machine, refusal["reason"], "unpin")


@needs_posix("a script with no extension")
@pytest.mark.parametrize("on_path", [True, False])
def test_an_installed_script_goes_by_its_short_name_only_where_that_finds_it(machine, monkeypatch, on_path):
    script, namesake = (machine.write(machine.folder / name / "uncompact", "") for name in ("bin", "go"))
    for path in (script, namesake):
        path.chmod(0o755)
    monkeypatch.setattr(sys, "argv", [str(script)])
    monkeypatch.setenv("PATH", os.path.dirname(script if on_path else namesake))
    assert f"`{'uncompact' if on_path else shlex.quote(str(script))} install`" in machine.run("status").out


def test_no_message_has_the_short_name_written_into_it():
    tree = ast.parse((ROOT / "uncompact.py").read_text(encoding="utf-8"))
    docstrings = {node.value for node in ast.walk(tree) if isinstance(node, ast.Expr)}
    texts = [node.value for node in ast.walk(tree) if isinstance(node, ast.Constant) and node not in docstrings]
    hint = re.compile(rf"[` ]uncompact (?:--|{'|'.join(uncompact._COMMANDS)})")
    assert not [text for text in texts if isinstance(text, str) and hint.search(text)]
