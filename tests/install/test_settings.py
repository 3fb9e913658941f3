"""What `install` and `uninstall` do to the user's files."""

import json
import os
import shlex
import subprocess
import sys

import pytest
from support.installs import (
    EVENTS,
    LOCAL,
    OLD_CALL,
    SCOPES,
    SHARED,
    add_worktree,
    allowed,
    amend,
    by_hand,
    enter,
    install,
    read,
    settings_of,
    status,
)
from support.machine import handlers, has_mode, needs_posix
from support.rows import opened

THEIRS = {"type": "command", "command": "say done", "timeout": 3, "async": True}
BUSY = {
    "model": "opus",
    "hooks": {"PreCompact": [{"matcher": "auto", "hooks": [THEIRS]}], "Stop": [{"hooks": [THEIRS]}]},
    "env": {"NAME": "Zoë"},
}
FILES = {
    "four spaces, raw non-ASCII, no last newline": json.dumps(BUSY, indent=4, ensure_ascii=False),
    "BOM, tabs and CRLF": "\ufeff" + json.dumps(BUSY, indent="\t").replace("\n", "\r\n") + "\r\n",
    "by hand": '\n{\n  "permissions": { "allow": ["Bash(ls:*)", "a]}\\""] },\n\n  "ratio" : 1.50\n}\n\n',
    "empty file": "",
    "empty object": "{ }",
    "empty lists": '{"hooks": {"SessionStart": [ ]}, "permissions": {"allow": []}}',
}


def holds(whole, part):
    """Whether JSON data has all of some other, with each list's members in their places."""
    if isinstance(part, dict):
        return all(key in whole and holds(whole[key], value) for key, value in part.items())
    return whole[: len(part)] == part if isinstance(part, list) else whole == part


@pytest.mark.parametrize("scope", SCOPES)
@pytest.mark.parametrize("name", FILES)
def test_installs_only_add_and_uninstall_gives_an_untouched_file_back_as_it_was(machine, name, scope):
    path = machine.write(settings_of(machine, scope), FILES[name])
    path.chmod(0o640)
    installed = install(machine, scope).read_bytes()
    assert holds(json.loads(installed), json.loads(FILES[name].lstrip("\ufeff") or "{}"))
    assert "already installed" in machine.run("install", "--yes", "--scope", scope).out
    assert path.read_bytes() == installed != install(machine, scope, "--guard").read_bytes()
    assert machine.run("uninstall", "--yes").status == 0
    assert path.read_bytes() == FILES[name].encode() and has_mode(path, 0o640)


def test_the_backup_is_private_and_has_what_the_user_set_before_the_last_install(machine):
    backup = machine.write(machine.settings, "{ }").with_suffix(".json.uncompact-backup")
    install(machine)
    assert backup.read_bytes() == b"{ }" and has_mode(backup, 0o600)
    amend(machine, machine.settings, model="opus")
    install(machine, "user", "--guard")
    assert read(backup).get("model") == "opus"


def test_uninstall_keeps_what_was_added_since(machine):
    machine.write(machine.settings, {"model": "opus"})
    settings = read(install(machine))
    settings["hooks"]["PreCompact"][0]["hooks"].append(THEIRS)
    machine.write(machine.settings, {**settings, "model": "haiku"})
    machine.run("uninstall", "--yes")
    assert read(machine.settings) == {"model": "haiku", "hooks": {"PreCompact": [{"hooks": [THEIRS]}]}}


@pytest.mark.parametrize(
    "line",
    [
        *(OLD_CALL + more for more in (" || notify", " & notify", "\nnotify", ";notify", "|tee log", " 2>log")),
        *(f"cd x; {OLD_CALL}", f"nice {OLD_CALL}", "python3 /opt/uncompact.pyz run || exit 0"),
        *("uncompact run && notify", "echo uncompact run", "my-uncompact run"),
    ],
)
def test_a_line_that_no_release_wrote_is_the_users_and_stays(machine, line):
    before = machine.write(machine.settings, by_hand(line)).read_bytes()
    assert "left as it is" in machine.run("install", "--yes").out and handlers(machine.settings)[0]["command"] == line
    machine.run("uninstall", "--yes")
    assert machine.settings.read_bytes() == before


def test_the_go_tools_entries_are_reported_then_replaced(machine):
    lines = ["uncompact pre-compact", "uncompact run --post-compact", "uncompact run", "uncompact pregen &"]
    lines.append("bash -c 'export PATH=\"$HOME/go/bin:$PATH\"; uncompact show-cache'")
    groups = [{"hooks": [{"type": "command", "command": line}]} for line in lines]
    machine.write(machine.settings, {"hooks": {"Stop": [*groups, {"hooks": [THEIRS]}]}})
    assert "earlier Uncompact" in machine.run("verify-install").out
    hooks = read(install(machine))["hooks"]
    assert hooks.pop("Stop") == [{"hooks": [THEIRS]}] and list(hooks) == EVENTS


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ('{\n  "a": 1,\n  // why\n}', "line 3, column 3"),
        ("[]", "JSON object"),
        ('{"hooks": []}', '"hooks" must be an object'),
        ('{"hooks": {"PreCompact": {}}}', "a list"),
        pytest.param("{}".encode("utf-16"), "UTF-8", id="UTF-16"),
    ],
)
def test_settings_that_cannot_be_merged_are_refused_untouched(machine, content, cause):
    before = machine.write(machine.settings, content).read_bytes()
    outcome = machine.run("install", "--yes")
    assert outcome.status == 1 and cause in outcome.err and machine.settings.read_bytes() == before


@needs_posix("symbolic links")
@pytest.mark.parametrize("scope", ["user", "local"])
def test_the_users_own_symlink_stays(machine, scope):
    machine.commit({"a.py": ""})
    real, link = machine.write(machine.folder / "dotfiles/claude.json", "{}"), settings_of(machine, scope)
    link.parent.mkdir()
    link.symlink_to(real)
    assert install(machine, scope).is_symlink() and handlers(real)


def test_the_clients_config_folder_is_honoured(machine, monkeypatch):
    monkeypatch.setenv("CLAUDE_CONFIG_DIR", str(machine.folder / "work"))
    assert not install(machine).exists() and handlers(machine.folder / "work/settings.json")


@needs_posix("owners of files")
def test_the_settings_keep_their_owner(machine, monkeypatch):
    def refuse(*_):
        raise PermissionError

    if os.geteuid():
        pytest.skip("only root can give a file away")
    os.chown(machine.write(machine.settings, "{}"), 4321, 4322)
    assert install(machine).stat()[4:6] == (4321, 4322)
    monkeypatch.setattr(os, "chown", refuse)  # as for a member of the file's group
    assert machine.run("uninstall", "--yes").status == 0 and machine.settings.stat()[4:6] == (4321, 4322)
    assert machine.settings.read_bytes() == b"{}" and not list(machine.home.rglob("*tmp"))


# What it says


@pytest.mark.parametrize(("flags", "answer", "code"), [(["--dry-run"], "", 0), ([], "", 1), ([], "n\n", 1)])
def test_without_consent_the_plan_and_the_diff_are_shown_and_nothing_is_written(machine, flags, answer, code):
    outcome = machine.run("install", "--max-tokens", 900, *flags, stdin=answer)
    plan, _, diff = outcome.out.partition("\n--- ")
    assert len(plan.splitlines()) <= 6 and str(machine.settings) in plan and "max_tokens 900" in plan
    assert outcome.status == code and '+    "SessionStart": [' in diff and not list(machine.home.iterdir())


def test_the_diff_shows_no_secret_of_the_settings(machine):
    machine.write(machine.settings, {"env": {"DB_PASSWORD": "tr0ub4dor-horse"}})
    shown = machine.run("install", "--yes").out
    assert "DB_PASSWORD" in shown and "tr0ub4dor" not in shown and b"tr0ub4dor" in machine.settings.read_bytes()


@needs_posix("a pseudo-terminal")
@pytest.mark.parametrize("colour", [True, False])
def test_a_terminal_is_asked_and_gets_colour_unless_it_declines(machine, monkeypatch, colour):
    ours, theirs = os.openpty()
    monkeypatch.setenv("NO_COLOR", "" if colour else "1")
    os.write(ours, b"y\n")
    with subprocess.Popen([sys.executable, machine.pyz, "install"], stdin=theirs, stdout=theirs, stderr=theirs):
        os.close(theirs)
        screen = b""
        while b"audit" not in screen:
            screen += os.read(ours, 65536)
    os.close(ours)
    assert b"Install? [y/N]" in screen and (b"\x1b[32m+" in screen) == colour


def test_a_project_install_ends_with_the_command_that_stages_all_that_a_team_needs(machine):
    machine.commit({"a.py": ""})
    shown = machine.run("install", "--yes", "--scope", "project", "--mode", "local").out
    machine.git(*shlex.split(shown.splitlines()[-1].partition("git ")[2]))
    assert {line[:2] for line in machine.git("status", "--porcelain").splitlines()} == {"A "}
    assert LOCAL not in machine.git("ls-files") and not allowed(machine.project / SHARED)


# Flags


@pytest.mark.parametrize("scope", SCOPES)
def test_flags_are_saved_in_the_config_and_no_line_carries_them(machine, scope):
    plain = install(machine, scope).read_bytes()
    install(machine, scope, "--max-tokens", 900, "--sections", "goal,work", "--fallback", "--api-key", "smsk_private")
    assert install(machine, scope).read_bytes() == plain
    assert read(machine.config) == {"max_tokens": 900, "sections": ["goal", "work"], "fallback": True}


def test_the_guard_and_the_rule_for_recall_stay_as_chosen_until_they_are_changed(machine):
    for flags, expected in [
        ("", (False, True)),
        ("--guard --no-allow-recall", (True, False)),
        ("", (True, False)),
        ("--no-guard --allow-recall", (False, True)),
    ]:
        install(machine, "user", *flags.split())
        assert (bool(handlers(machine.settings, "PreToolUse")), bool(allowed(machine.settings))) == expected


def test_the_flags_of_older_entries_move_to_the_config_once(machine):
    flags = "--mode local --max-tokens 900 --sections goal,work --fallback --no-allow-recall"
    machine.write(machine.settings, by_hand(f"{OLD_CALL} {flags} || exit 0"))
    assert "--max-tokens" not in install(machine).read_text("utf-8") and not allowed(machine.settings)
    moved = {"mode": "local", "max_tokens": 900, "sections": ["goal", "work"], "fallback": True, "allow_recall": False}
    assert read(machine.config) == moved
    machine.run("config", "max_tokens", 1200)
    install(machine)
    assert read(machine.config) == {**moved, "max_tokens": 1200}


@pytest.mark.parametrize("scope", SCOPES)
@pytest.mark.parametrize(
    "line", [f"{OLD_CALL} --mode local", "uncompact run --mode=local", "UNCOMPACT_MODE=local uncompact run"]
)
def test_an_install_never_lifts_the_local_mode_of_an_earlier_hook(machine, line, scope):
    machine.write(settings_of(machine, scope), by_hand(line, "Stop"))
    install(machine, scope)
    assert status(machine)["mode"] == "local"


# Scopes


@pytest.mark.parametrize("in_worktree", [False, True])
def test_a_local_install_stays_out_of_git_and_outlives_the_teams(machine, in_worktree):
    tree = add_worktree(machine)
    enter(machine, tree if in_worktree else machine.project)
    assert handlers(install(machine, "local", "--mode", "local")) and not machine.git("status", "--porcelain")
    install(machine, "project")
    machine.run("uninstall", "--yes", "--scope", "project")
    assert not machine.git("status", "--porcelain") and machine.run("verify-install").status == 0


@pytest.mark.parametrize("scope", ["project", "local"])
def test_uninstall_leaves_nothing_in_the_project(machine, scope):
    install(machine, scope, "--guard")
    machine.run("uninstall", "--yes")
    assert not list((machine.project / ".claude").iterdir())


def test_plain_uninstall_spares_the_teams_install_beside_the_users_own(machine):
    install(machine, "project")
    install(machine)
    assert "uninstall --scope project" in machine.run("uninstall", "--yes").out
    assert list(status(machine)["hooks"]) == ["project"]


def test_slash_commands_come_and_go_but_the_users_own_stay(machine):
    folder = machine.write(machine.settings.parent / "commands/uncompact/pin.md", "Mine.").parent
    install(machine)
    names = "brief learn pin recall resume rules sessions status unpin"
    assert sorted(path.stem for path in folder.iterdir()) == names.split()
    machine.run("uninstall", "--yes")
    assert [path.read_text("utf-8") for path in folder.iterdir()] == ["Mine."]


def test_uninstall_says_what_remains_and_a_total_one_asks_and_removes_it(machine):
    machine.write(machine.settings, "{}")
    install(machine)
    machine.run("pin", "Never guess.")
    machine.hook("SessionStart", machine.transcript(opened()))
    said = machine.run("uninstall", "--yes").out.partition("Uninstalled")[2]
    remains = (machine.pins.parent, machine.store.parent, f"{machine.settings}.uncompact-backup", "uninstall --total")
    assert all(str(part) in said for part in remains)
    assert str(machine.pins.parent) in machine.run("uninstall", "--total", stdin="no\n").out and machine.pins.exists()
    assert machine.run("uninstall", "--total", stdin="y\n").status == 0
    assert [path for path in machine.home.rglob("*") if path.is_file()] == [machine.settings]


@pytest.mark.parametrize("limit", ["--scope user", "--scope project", "--client codex", "--client claude"])
def test_a_total_uninstall_of_one_scope_or_client_is_refused(machine, limit):
    install(machine)
    machine.run("pin", "Never guess.")
    outcome = machine.run("uninstall", "--total", "--yes", *limit.split())
    assert outcome.status == 1 and "every project" in outcome.err
    assert machine.pins.exists() and handlers(machine.settings)
