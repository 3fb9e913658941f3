"""`install --client codex`, and the commands that check and undo it."""

import json
import sys

import pytest
from support.conversation import GOAL, PIN, install
from support.machine import has_mode, needs_posix

CODEX = ("--client", "codex")
THEIRS = {"hooks": {"SessionStart": [{"matcher": "startup", "hooks": [{"type": "command", "command": "true"}]}]}}


@pytest.fixture
def hooks(machine):
    return machine.home / ".codex/hooks.json"


def events(path):
    return json.loads(path.read_bytes())["hooks"]


def test_install_sets_only_codexs_hooks_and_speaks_of_trust(machine, hooks):
    outcome = machine.spawn("install", "--yes", *CODEX)
    assert outcome.status == 0 and "Codex will ask you to trust" in outcome.out
    assert set(events(hooks)) == {"SessionStart", "PreCompact"}
    assert not machine.settings.exists()


def test_the_guard_is_added_and_removed_without_touching_the_other_entries(machine, hooks):
    install(machine, *CODEX)
    before = events(hooks)
    install(machine, *CODEX, "--guard")
    assert events(hooks) == {**before, "PreToolUse": events(hooks)["PreToolUse"]}
    install(machine, *CODEX, "--no-guard")
    assert events(hooks) == before


def test_codex_home_moves_the_file(machine, hooks):
    home = machine.folder / "elsewhere"
    assert machine.spawn("install", "--yes", *CODEX, CODEX_HOME=str(home)).status == 0
    assert "SessionStart" in events(home / "hooks.json") and not hooks.parent.exists()


@pytest.mark.parametrize("indent", [None, 4, "\t"])
def test_the_users_file_comes_back_byte_for_byte(machine, hooks, indent):
    before = machine.write(hooks, json.dumps(THEIRS, indent=indent)).read_bytes()
    install(machine, *CODEX, "--guard")
    assert events(hooks)["SessionStart"][0] == THEIRS["hooks"]["SessionStart"][0]  # trust goes by position
    assert machine.spawn("uninstall", "--yes", *CODEX).status == 0
    assert hooks.read_bytes() == before


@needs_posix("symbolic links and modes")
def test_a_linked_file_keeps_its_link_and_mode(machine, hooks):
    real = machine.write(machine.home / "dotfiles/hooks.json", THEIRS)
    real.chmod(0o640)
    hooks.parent.mkdir()
    hooks.symlink_to(real)
    install(machine, *CODEX)
    assert hooks.is_symlink() and has_mode(real, 0o640) and "PreCompact" in events(real)


@pytest.mark.parametrize("content", ['{"hooks": ', '{"hooks": []}'])
def test_a_broken_file_is_left_alone(machine, hooks, content):
    machine.write(hooks, content)
    outcome = machine.spawn("install", "--yes", *CODEX)
    assert outcome.status == 1 and "hooks.json" in outcome.err and hooks.read_text() == content


@pytest.mark.parametrize("flags", [(*CODEX, "--scope", "project"), ("--client", "other")])
def test_an_install_that_cannot_be_is_refused(machine, hooks, flags):
    outcome = machine.spawn("install", "--yes", *flags)
    assert outcome.status == 1 and "codex" in outcome.err.lower()
    assert not hooks.exists() and not machine.settings.exists()


@needs_posix("the spelling of a command")
def test_an_upgrade_replaces_the_program_and_keeps_the_entries(machine, hooks):
    install(machine, *CODEX, "--guard")
    program = machine.write(machine.data_home / "uncompact/codex/uncompact.pyz", "an older release")
    before = machine.write(hooks, hooks.read_text().replace(" -IS ", " -I -S ")).read_bytes()
    outcome = machine.spawn("install", "--yes", *CODEX)
    assert hooks.read_bytes() == before and "trust" not in outcome.out
    assert machine.spawn(command=[sys.executable, program, "--version"]).out == machine.spawn("--version").out


def test_a_plain_install_mentions_codex_only_when_it_is_there_and_not_set_up(machine, hooks):
    assert "Codex" not in machine.spawn("install", "--yes").out
    hooks.parent.mkdir()
    assert "install --client codex" in machine.spawn("install", "--yes").out and not hooks.exists()
    install(machine, *CODEX)
    assert "Codex" not in machine.spawn("install", "--yes").out


def test_verify_install_and_status_cover_it(machine):
    outcome = machine.spawn("verify-install", *CODEX)
    assert outcome.status == 1 and "install --client codex" in outcome.out
    install(machine, *CODEX, "--guard")
    outcome = machine.spawn("verify-install", *CODEX)
    assert outcome.status == 0 and "trust" in outcome.out
    status = machine.spawn("status", "--json").json
    assert set(status["hooks"]["codex"]) == {"SessionStart", "PreCompact", "PreToolUse"}
    assert status["guard"] and not status["problems"]
    (machine.data_home / "uncompact/codex/uncompact.pyz").unlink()
    assert machine.spawn("verify-install", *CODEX).status == 1


@pytest.mark.parametrize(("removed", "kept"), [((), CODEX), (CODEX, ())])
def test_uninstalling_for_one_client_leaves_the_other_working(machine, removed, kept):
    install(machine)
    install(machine, *CODEX)
    assert machine.spawn("uninstall", "--yes", *removed).status == 0
    assert [machine.spawn("verify-install", *flags).status for flags in (removed, kept)] == [1, 0]


def test_a_total_uninstall_takes_codexs_hooks_too(machine, hooks):
    machine.write(hooks, THEIRS)
    install(machine, *CODEX)
    assert machine.spawn("uninstall", "--yes", "--total").status == 0
    assert events(hooks) == THEIRS["hooks"] and [path.name for path in hooks.parent.iterdir()] == ["hooks.json"]


@pytest.mark.parametrize("choice", [CODEX, ("--scope", "local")])
def test_a_total_uninstall_of_one_install_is_refused_while_another_needs_the_data(machine, choice):
    install(machine)
    machine.run("pin", PIN)
    outcome = machine.spawn("uninstall", "--yes", "--total", *choice)
    assert outcome.status == 1 and "the user install uses too" in outcome.err
    assert PIN in machine.run("pin").out and machine.spawn("verify-install").status == 0


def test_with_codex_alone_the_hints_name_codex(machine):
    install(machine, *CODEX)
    assert "install --guard --client codex` turns it on" in machine.run("status").out
    assert "verify-install --client codex" in machine.spawn("verify-install").out


def test_status_says_which_client_has_the_guard(machine):
    install(machine, *CODEX)
    install(machine, "--guard")
    assert "Claude Code: on. Codex: off;" in machine.run("status").out
    assert machine.run("status", "--json").json["guard_scopes"] == ["user"]


def test_turning_one_guard_off_names_the_one_that_stays(machine):
    install(machine, *CODEX, "--guard")
    assert "install --client codex --no-guard`" in machine.spawn("install", "--yes", "--no-guard").out


def test_the_real_codexs_trust_holds_across_a_second_install(machine, codex):
    install(machine, *CODEX, "--guard")
    machine.run("pin", PIN)
    codex.turn(GOAL)
    assert PIN not in codex.requests[-1]
    codex.trust_hooks()
    codex.stop()
    machine.write(machine.data_home / "uncompact/codex/uncompact.pyz", "an older release")
    install(machine, *CODEX)
    assert [hook["trustStatus"] for hook in codex.hooks()] == ["trusted"] * 3
    assert "trust" not in machine.spawn("verify-install", *CODEX).out
    codex.start()
    codex.turn(GOAL)
    assert PIN in codex.requests[-1]


def test_the_user_hears_when_the_real_codexs_trust_has_lapsed(machine, codex):
    install(machine, *CODEX)
    codex.trust_hooks()
    codex.stop()
    assert "Codex will ask you to trust" in machine.spawn("install", "--yes", *CODEX, "--max-tokens", "900").out
    assert "modified" in [hook["trustStatus"] for hook in codex.hooks()]
    assert "trust" in machine.spawn("verify-install", *CODEX).out
