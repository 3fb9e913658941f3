"""The lines that `install` writes, run as the client runs them, and the rule that allows recall."""

import os
import re
import shutil
import sys

import pytest
from support.installs import EVENTS, SCOPES, allowed, compact_through, enter, install, read, recall_command
from support.machine import ROOT, WINDOWS, handlers, needs_posix
from support.rows import opened

import uncompact


def with_the_guard(machine, scope):
    return ROOT / ".claude-plugin/plugin.json" if scope == "plugin" else install(machine, scope, "--guard")


def rule_for(brief):
    return f"Bash({recall_command(brief)} *)"


@pytest.mark.parametrize("scope", [*SCOPES, "plugin"])
def test_each_event_has_one_short_line_with_only_the_fields_that_old_clients_know(machine, scope):
    path = with_the_guard(machine, scope)
    assert list(read(path)["hooks"]) == EVENTS + ["PreToolUse"] * (scope != "plugin")
    assert [tuple(hook) for hook in handlers(path)] == [("type", "command", "timeout")] * len(read(path)["hooks"])
    paths = r"""'[^']*(?:\.pyz|\.exe)'|"\$\{CLAUDE[^"]*"|(?<![^ (;])(?:\w:)?/(?!uncompact:)\S+"""
    assert max(len(re.sub(paths, "", hook["command"])) for hook in handlers(path)) <= 210


def test_a_line_survives_odd_paths_a_bare_path_and_the_downloads_deletion(machine, monkeypatch):
    monkeypatch.setenv("XDG_DATA_HOME", str(machine.folder / ("a $(b) ü" if WINDOWS else 'it\'s $(a) "b" ü')))
    download = shutil.copy(machine.pyz, machine.folder / "download.pyz")
    machine.spawn(command=[sys.executable, download, "install", "--yes"])
    os.remove(download)
    brief = compact_through(machine, machine.settings, PATH="").context
    assert "Replace the cron jobs" in brief and (WINDOWS or allowed(machine.settings) == [rule_for(brief)])
    assert "usage: uncompact recall" in machine.spawn(command=machine.shell(f"{recall_command(brief)} --help")).out
    machine.run("uninstall", "--yes")
    assert not machine.settings.exists()


@needs_posix("symbolic links")
def test_a_line_survives_the_deletion_of_its_python(machine, monkeypatch):
    versioned = machine.folder / "python3.11.4"
    versioned.symlink_to(sys.executable)
    monkeypatch.setattr(uncompact, "find_base_python", lambda: str(versioned))
    assert str(versioned) in install(machine).read_text("utf-8")
    versioned.unlink()
    assert "cron jobs" in compact_through(machine, machine.settings).context


def test_a_vendored_install_moves_with_the_project(machine):
    install(machine, "project")
    assert (machine.project / ".claude/uncompact.pyz").read_bytes() == machine.pyz.read_bytes()
    enter(machine, machine.move_project("moved here"))
    assert "cron jobs" in compact_through(machine, machine.project / ".claude/settings.json").context


@pytest.mark.parametrize("scope", ["user", "project"])
@pytest.mark.parametrize("gone", ["program", "Python"])
def test_every_line_exits_0_when_it_cannot_start_and_a_posix_shell_says_so_once(machine, monkeypatch, scope, gone):
    if gone == "Python":
        monkeypatch.setattr(uncompact, "find_base_python", lambda: str(machine.folder / "python"))
    path, lack = with_the_guard(machine, scope), {"PATH": str(machine.folder)} if gone == "Python" else {}
    if gone == "program":
        next(machine.folder.rglob("uncompact.pyz")).unlink()
    payload = machine.payload("SessionStart", "none", prompt="/uncompact:learn")
    outcomes = [machine.fire(hook, payload, **lack) for hook in handlers(path)]
    notices = [outcome.json["systemMessage"] for outcome in outcomes if outcome.out]
    assert {outcome.status for outcome in outcomes} == {0}
    assert ["not start" in notice for notice in notices] == [True] * (not WINDOWS)


@pytest.mark.parametrize("scope", ["project", "plugin"])
def test_a_shared_line_hides_from_powershell_5_what_it_cannot_parse(machine, scope):
    for hook in handlers(with_the_guard(machine, scope)):
        seen = re.sub("<#.*#>", "", hook["command"])
        assert "||" not in seen and "&&" not in seen and " -IS " in seen and seen.endswith("exit 0")


@needs_posix("a shell that tests the payload")
@pytest.mark.parametrize("scope", ["user", "project", "plugin"])
def test_an_ordinary_prompt_starts_no_python_and_a_slash_command_reaches_it_whole(machine, monkeypatch, scope):
    python = machine.write(machine.folder / "bin/python3", "#!/bin/sh\ncat\n")
    python.chmod(0o755)
    monkeypatch.setattr(uncompact, "find_base_python", lambda: str(python))
    [hook] = handlers(with_the_guard(machine, scope), "UserPromptSubmit")
    monkeypatch.setenv("PATH", f"{python.parent}{os.pathsep}{os.environ['PATH']}")
    for prompt in ("Port the mailer.", "/compact", "a long paste " * 20_000, '/uncompact:pin Say "é\\n", 100%s.'):
        payload = machine.payload("UserPromptSubmit", "none", prompt=prompt)
        assert machine.fire(hook, payload) == (0, payload * prompt.startswith("/uncompact:"), "")


@needs_posix("the Bash tool, which the rule is for")
def test_the_rule_for_recall_is_shown_and_the_brief_spells_it_while_its_program_is_there(machine):
    shown = machine.run("install", "--yes").out
    [rule] = allowed(machine.settings)
    assert rule in shown and rule == rule_for(machine.brief(opened())) and rule.endswith(" --confined recall *)")
    machine.store.with_name("uncompact.pyz").unlink()
    assert "uncompact.pyz" not in recall_command(machine.brief(opened()))


@needs_posix("symlinks, and the Bash tool")
def test_the_brief_spells_the_rule_when_the_hook_finds_the_same_python_through_a_link(machine, monkeypatch):
    python, link = machine.write(machine.folder / "bin/python3.99", ""), machine.folder / "bin/python3"
    link.symlink_to(python)
    monkeypatch.setattr("sys.executable", str(python))
    machine.run("install", "--yes")
    monkeypatch.setattr("sys.executable", str(link))
    assert allowed(machine.settings) == [rule_for(machine.brief(opened()))]


@needs_posix("any byte in a file name")
def test_a_path_that_would_widen_the_rule_gets_none(machine, monkeypatch):
    monkeypatch.setenv("XDG_DATA_HOME", str(machine.folder / "a*b"))
    assert "no rule can name" in machine.run("install", "--yes").err
    assert handlers(machine.settings) and not allowed(machine.settings)


@needs_posix("any byte in a file name")
def test_a_path_that_is_not_utf8_is_refused_where_a_line_would_have_to_name_it(machine, monkeypatch):
    odd = machine.folder / os.fsdecode(b"caf\xe9")
    monkeypatch.setenv("XDG_DATA_HOME", str(odd))
    outcome = machine.run("install", "--yes")
    assert outcome.status == 1 and "not UTF-8" in outcome.err and not machine.settings.exists()
    odd.mkdir()
    monkeypatch.chdir(odd)
    assert machine.run("install", "--yes", "--scope", "project").status == machine.run("verify-install").status == 0
