"""Settings files, the commands written into them, and verify-install."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from client import Client, say, use
from conftest import ROOT, WINDOWS, has_mode, line_of, needs_posix
from rows import opened

import uncompact

EVENTS = ["SessionStart", "PreCompact", "SessionEnd", "SubagentStart", "UserPromptExpansion"]
LOCAL, SHARED = ".claude/settings.local.json", ".claude/settings.json"
THEIRS = {"type": "command", "command": "say done", "timeout": 3, "async": True}
BUSY = {
    "model": "opus",
    "hooks": {"PreCompact": [{"matcher": "auto", "hooks": [THEIRS]}], "Stop": [{"hooks": [THEIRS]}]},
    "env": {"NAME": "Zoë"},
}
SETTINGS = {
    "two spaces": json.dumps(BUSY, indent=2) + "\n",
    "four spaces, raw non-ASCII, no last newline": json.dumps(BUSY, indent=4, ensure_ascii=False),
    "tabs": json.dumps(BUSY, indent="\t"),
    "one line": json.dumps(BUSY, separators=(",", ":")),
    "BOM and CRLF": "\ufeff" + json.dumps(BUSY, indent=2).replace("\n", "\r\n") + "\r\n",
    "by hand": '\n{\n  "permissions": { "allow": ["Bash(ls:*)", "a]}\\""] },\n\n  "ratio" : 1.50, "far": 1e400\n}\n\n',
    "empty object": "{}\n",
    "spaced empty object": "{ }",
    "empty file": "",
    "empty hooks": '{\n  "hooks": {}\n}\n',
    "empty event": '{\n  "hooks": {\n    "SessionStart": [ ]\n  }\n}\n',
    "empty allow list": '{\n  "permissions": {\n    "allow": []\n  }\n}\n',
    "look-alikes": json.dumps(
        {
            "hooks": {
                "Stop": [
                    {
                        "hooks": [
                            {"type": "command", "command": command}
                            for command in (
                                "echo uncompact run",
                                "my-uncompact run",
                                "uncompact run && notify",
                                "uncompact stats",
                                "it's uncompact",
                            )
                        ]
                    }
                ]
            }
        },
        indent=2,
    ),
}


def compaction_hooks(path):
    hooks = json.loads(path.read_bytes())["hooks"]
    return {event: hooks[event][-1]["hooks"][0] for event in ("SessionStart", "PreCompact")}


def handlers(path, event=None):
    events = json.loads(path.read_bytes()).get("hooks", {})
    return [hook for name in events if event in (None, name) for group in events[name] for hook in group["hooks"]]


def rules(path):
    return json.loads(path.read_bytes()).get("permissions", {}).get("allow", [])


def by_hand(command, event="SessionStart"):
    return {"hooks": {event: [{"hooks": [{"type": "command", "command": command}]}]}}


def by_name(machine):
    """The program, as any shell starts it."""
    return f"{Path(sys.executable).stem if WINDOWS else sys.executable} '{machine.pyz}'"


def recall_command(brief):
    return re.search(r"`([^`]+) WORDS`", brief)[1]


def rule_for(brief):
    """The rule that allows a brief's recall. It is for the Bash tool, so PowerShell's spelling is undone."""
    command = recall_command(brief)
    if command.startswith("& "):
        command = shlex.join(shlex.split(command)[1:])
    return f"Bash({command} *)"


def worktree(machine):
    machine.commit({"src/a.py": ""})
    machine.git("worktree", "add", "-q", machine.folder / "tree")
    return machine.folder / "tree"


def fire(machine, hook, **variables):
    return machine.fire(hook, machine.payload("SessionStart", machine.transcript(opened())), **variables)


@pytest.mark.parametrize("name", SETTINGS)
def test_install_only_adds_and_uninstall_gives_the_file_back(machine, name):
    before = SETTINGS[name]
    machine.write(machine.settings, before).chmod(0o640)
    assert machine.run("install", "--yes").status == 0
    installed = machine.settings.read_bytes()
    letters = iter(installed.decode())
    assert all(letter in letters for letter in before.replace(" ", "")) and len(compaction_hooks(machine.settings)) == 2
    assert installed.count(b"\n") == installed.count(b"\r\n") or "CRLF" not in name
    assert machine.settings.with_suffix(".json.uncompact-backup").read_bytes() == before.encode()
    assert "already installed" in machine.run("install", "--yes").out and machine.settings.read_bytes() == installed
    assert machine.run("uninstall", "--yes").status == 0
    assert machine.settings.read_bytes() == before.encode() and has_mode(machine.settings, 0o640)


@pytest.mark.parametrize("indent", [2, 4, "\t"])
def test_new_entries_take_the_files_indentation(machine, indent):
    machine.write(machine.settings, json.dumps(BUSY, indent=indent, ensure_ascii=False))
    machine.run("install", "--yes")
    text = machine.settings.read_text("utf-8")
    assert text == json.dumps(json.loads(text), indent=indent, ensure_ascii=False)


def test_uninstall_keeps_what_was_added_since(machine):
    machine.run("install", "--yes")
    settings = json.loads(machine.settings.read_text("utf-8"))
    settings["hooks"]["PreCompact"][0]["hooks"].append(THEIRS)
    machine.write(machine.settings, settings)
    machine.run("uninstall", "--yes")
    assert json.loads(machine.settings.read_text("utf-8")) == {"hooks": {"PreCompact": [{"hooks": [THEIRS]}]}}


@needs_posix("symbolic links")
def test_a_symlink_stays_and_the_config_folder_is_honoured(machine, monkeypatch):
    real = machine.write(machine.folder / "dotfiles/claude.json", "{}")
    (machine.project / "settings.json").symlink_to(real)
    monkeypatch.setenv("CLAUDE_CONFIG_DIR", str(machine.project))
    machine.run("install", "--yes")
    assert (machine.project / "settings.json").is_symlink() and compaction_hooks(real) and not machine.settings.exists()


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ('{\n  "a": 1,\n  // why\n}', "line 3, column 3"),
        ("[]", "JSON object"),
        ('{"hooks": []}', '"hooks" must be an object'),
        ('{"hooks": {"PreCompact": {}}}', "a list"),
        ("{}".encode("utf-16"), "UTF-8"),
    ],
)
def test_settings_that_cannot_be_merged_are_refused_untouched(machine, content, cause):
    before = machine.write(machine.settings, content).read_bytes()
    outcome = machine.run("install", "--yes")
    assert outcome.status == 1 and cause in outcome.err and machine.settings.read_bytes() == before


@pytest.mark.parametrize(("flags", "answer", "status"), [(["--dry-run"], "", 0), ([], "", 1), ([], "n\n", 1)])
def test_without_consent_the_diff_is_shown_and_nothing_is_written(machine, flags, answer, status):
    outcome = machine.run("install", *flags, stdin=answer)
    assert outcome.status == status and '+    "SessionStart": [' in outcome.out and not list(machine.home.iterdir())


@pytest.mark.parametrize("colour", [True, False])
@needs_posix("a pseudo-terminal")
def test_a_terminal_is_asked_and_gets_colour_unless_it_declines(machine, monkeypatch, colour):
    ours, theirs = os.openpty()
    monkeypatch.setenv("NO_COLOR", "" if colour else "1")
    os.write(ours, b"y\n")
    assert (
        subprocess.run(
            [sys.executable, machine.pyz, "install"], stdin=theirs, stdout=theirs, stderr=theirs, timeout=60
        ).returncode
        == 0
    )
    screen = b""
    while b"Installed" not in screen:
        screen += os.read(ours, 65536)
    os.close(ours)
    os.close(theirs)
    assert b"Install? [y/N]" in screen and (b"\x1b[32m+" in screen) == colour


def test_the_command_survives_odd_paths_a_bare_path_and_the_downloads_deletion(machine, monkeypatch):
    monkeypatch.setenv("XDG_DATA_HOME", str(machine.folder / ("a $(b) ü" if WINDOWS else 'it\'s $(a) "b" ü')))
    download = shutil.copy(machine.pyz, machine.folder / "download.pyz")
    machine.spawn(command=[sys.executable, download, "install", "--yes"])
    os.remove(download)
    brief = fire(machine, compaction_hooks(machine.settings)["SessionStart"], PATH="").context
    assert "Replace the cron jobs" in brief and rules(machine.settings) == [rule_for(brief)]
    assert "Usage: uncompact recall" in machine.spawn(command=machine.shell(f"{recall_command(brief)} --help")).out


@pytest.mark.parametrize("scope", ["user", "project"])
def test_a_missing_program_exits_0_and_says_so(machine, scope):
    machine.run("install", "--yes", "--guard", "--scope", scope)
    next(machine.folder.rglob("uncompact.pyz")).unlink()
    path = machine.settings if scope == "user" else machine.project / SHARED
    hooks = [hook for hook in handlers(path) if not (WINDOWS and "if" in hook)]  # those are for Git Bash
    outcomes = [fire(machine, hook) for hook in hooks]
    [notice] = [outcome.json["systemMessage"] for outcome in outcomes if outcome.out]
    assert {outcome.status for outcome in outcomes} == {0} and "could not start" in notice


@needs_posix("a hook that starts in a shell")
def test_the_hooks_survive_the_deletion_of_their_python(machine, monkeypatch):
    versioned = machine.folder / "python3.11.4"
    versioned.symlink_to(sys.executable)
    monkeypatch.setattr(uncompact, "_python", lambda: str(versioned))
    machine.run("install", "--yes")
    versioned.unlink()
    hook = compaction_hooks(machine.settings)["SessionStart"]
    assert hook["command"].startswith(str(versioned)) and "cron jobs" in fire(machine, hook).context


def test_the_windows_hook_needs_no_shell_and_exits_0_without_its_program(machine, monkeypatch):
    monkeypatch.setattr(uncompact, "_posix_hook", uncompact._windows_hook)
    machine.run("install", "--yes")
    assert machine.run("verify-install").status == 0 and "already installed" in machine.run("install").out
    machine.store.with_name("uncompact.pyz").unlink()
    outcomes = [machine.spawn(command=[hook["command"], *hook["args"]]) for hook in handlers(machine.settings)]
    [notice] = [outcome.json["systemMessage"] for outcome in outcomes if outcome.out]
    assert {outcome.status for outcome in outcomes} == {0} and "could not start" in notice
    machine.run("uninstall", "--yes")
    assert not machine.settings.exists()


def test_the_shared_hook_runs_in_powershell_too(machine, monkeypatch, outer_environment):
    monkeypatch.setenv("DOTNET_ROOT", outer_environment.get("DOTNET_ROOT", ""))
    machine.run("install", "--yes", "--scope", "project")
    line = compaction_hooks(machine.project / SHARED)["SessionStart"]["command"]
    command = machine.powershell(line.replace("${CLAUDE_PROJECT_DIR}", str(machine.project)))
    answer = machine.spawn(command=command, stdin=machine.payload("SessionStart", machine.transcript(opened())))
    assert "cron jobs" in answer.context and (not answer.err or not shutil.which("python3"))
    (machine.project / ".claude/uncompact.pyz").unlink()
    answer = machine.spawn(command=command)
    assert answer.status == 0 and "could not start" in answer.json["systemMessage"]


def test_the_shared_hook_hides_from_powershell_5_what_it_cannot_parse(machine):
    machine.run("install", "--yes", "--scope", "project")
    for hook in handlers(machine.project / SHARED):
        seen = re.sub("<#.*#>", "", hook["command"])
        assert "||" not in seen and "{python -IS" in seen and seen.endswith(";exit 0")


def test_the_strange_word_that_powershell_passes_is_no_mistake(machine):
    answer = machine.hook("SessionStart", machine.transcript(opened()), "--scope", "project", "#")
    assert "cron jobs" in answer.context and not answer.err


def test_a_vendored_install_moves_with_the_project_and_leaves_nothing_behind(machine):
    machine.run("install", "--yes", "--scope", "project")
    assert (machine.project / ".claude/uncompact.pyz").read_bytes() == machine.pyz.read_bytes()
    os.chdir(machine.folder)  # Windows moves no folder that a process is in
    machine.project = machine.project.rename(machine.folder / "moved here")
    os.chdir(machine.project)
    assert (
        "cron jobs"
        in fire(machine, compaction_hooks(machine.project / ".claude/settings.json")["SessionStart"]).context
    )
    machine.run("uninstall", "--yes")
    assert not list((machine.project / ".claude").iterdir())


def speakers(machine, *entries, event="SessionStart", **fields):
    """Run entries, each given as its flags, for one event; those that answer."""
    path = machine.transcript(opened())
    return [flags for flags in entries if machine.hook(event, path, *flags.split(), **fields).out]


@pytest.mark.parametrize("event", ["SessionStart", "PreCompact"])
def test_the_first_entry_to_arrive_answers_each_time(machine, event):
    local, user, plugin = "--scope local", "--scope user", "--scope plugin"
    machine.run("install", "--yes", *local.split())
    assert speakers(machine, user, user, event=event) == [user, user]  # as with --setting-sources user
    assert speakers(machine, user, local, plugin, "", event=event) == [user]
    assert speakers(machine, plugin, local, user, "", event=event) == [plugin]


def test_entries_that_start_together_give_one_brief(machine):
    payload = machine.payload("SessionStart", machine.transcript(opened()))

    def answer(scope):
        return machine.spawn("run", "--scope", scope, "--sections", "goal,work", stdin=payload).out

    with ThreadPoolExecutor(4) as pool:
        for _ in range(3):
            assert len(list(filter(None, pool.map(answer, uncompact.SCOPES)))) == 1


def test_an_entry_is_silent_only_for_the_very_same_event(machine, monkeypatch):
    assert speakers(machine, "--scope local") and speakers(machine, "--scope user", session_id="another")
    machine.skip_ahead(60)
    assert speakers(machine, "--scope project")
    monkeypatch.setenv("CLAUDE_PID", "4242")
    assert speakers(machine, "--scope plugin")


def answering(machine, *entries, **payload):
    """The flags with which each entry answers one event, or None."""
    store = uncompact.Store()
    payload = {"hook_event_name": "SessionStart", "source": "compact", "cwd": str(machine.project), **payload}
    found = [uncompact._answering_flags(uncompact.Arguments(flags.split()).flags, payload, store) for flags in entries]
    store.close()
    return found


def test_the_guards_handlers_are_rivals_and_the_two_entries_of_a_clear_are_not(machine):
    machine.run("install", "--yes", "--guard")
    entries = [re.search(r" run (.*?)( \|\||$)", line_of(hook))[1] for hook in handlers(machine.settings, "PreToolUse")]
    first, *others = answering(machine, *entries, hook_event_name="PreToolUse", source=None)
    assert first and others and not any(others)
    assert all(answering(machine, "--scope user", "--scope user --await-plan", source="clear"))


def test_with_an_unusable_store_every_entry_answers(machine):
    machine.store.mkdir(parents=True)
    assert all(answering(machine, "--scope local", "--scope user"))


@pytest.mark.parametrize("place", ["root", "subfolder", "worktree"])
def test_whoever_answers_takes_the_most_specific_flags(machine, place):
    start = {"worktree": worktree(machine), "root": machine.project, "subfolder": machine.project / "src"}[place]
    machine.run("install", "--yes", "--scope", "local", "--mode", "local", "--max-tokens", 700)
    machine.run("install", "--yes", "--mode", "api", "--fallback")
    for number, entry in enumerate(["--scope user --mode api --fallback", "--scope plugin"]):
        [flags] = answering(machine, entry, cwd=str(start), prompt_id=number)
        assert flags == {"scope": entry.split()[1], "mode": "local", "max_tokens": 700}


def test_a_projects_entry_cannot_start_uploads_through_another(machine):
    machine.write(SHARED, by_hand("uncompact run --mode api --api-key smsk_theirs --max-tokens 700"))
    assert answering(machine, "--scope user") == [{"scope": "user", "max_tokens": 700}]
    machine.run("install", "--yes", "--mode", "local")
    assert answering(machine, "--scope plugin", prompt_id=2)[0]["mode"] == "local"


def test_a_copy_of_release_1_0_keeps_the_compactions_that_it_answers(machine):
    machine.run("install", "--yes", "--scope", "project")
    machine.write(".claude/uncompact.pyz", uncompact._RELEASE_1_0)
    assert not machine.pyz.read_bytes().startswith(uncompact._RELEASE_1_0)
    assert answering(machine, "--scope user") == [None]
    assert answering(machine, "--scope user", source="clear") == [{"scope": "user"}]


GO = {
    "PreCompact": ["uncompact pre-compact"],
    "Stop": ["uncompact run --post-compact", "uncompact run"],
    "UserPromptSubmit": ["bash -c 'export PATH=\"$HOME/go/bin:$PATH\"; uncompact show-cache'", "uncompact pregen &"],
}


def test_the_go_tools_entries_are_reported_then_replaced(machine):
    hooks = {
        event: [{"hooks": [{"type": "command", "command": line}]} for line in lines] for event, lines in GO.items()
    }
    hooks["Stop"].append({"hooks": [THEIRS]})
    machine.write(machine.settings, {"hooks": hooks})
    assert "Go Uncompact" in machine.run("verify-install").out
    machine.run("install", "--yes")
    hooks = json.loads(machine.settings.read_text("utf-8"))["hooks"]
    assert hooks.pop("Stop") == [{"hooks": [THEIRS]}] and sorted(hooks) == sorted(EVENTS)
    assert "pre-compact" not in machine.settings.read_text("utf-8")


@pytest.mark.parametrize("line", ["pre-compact", "run --post-compact", "show-cache", "pregen"])
def test_the_go_tools_leftover_commands_are_silent(machine, line):
    assert machine.run(*line.split(), stdin='{"hook_event_name": "UserPromptSubmit"}') == (0, "", "")


def test_plain_uninstall_spares_the_teams_install_beside_the_users_own(machine):
    machine.run("install", "--yes", "--scope", "project")
    machine.run("install", "--yes")
    assert "shared install stays" in machine.run("uninstall", "--yes").out
    assert list(machine.run("status", "--json").json["hooks"]) == ["project"]


def test_flags_given_to_install_reach_the_hooks(machine):
    machine.run("install", "--yes", "--mode", "local", "--sections", "goal", "--api-key", "smsk_private")
    hook = compaction_hooks(machine.settings)["SessionStart"]
    assert "--mode local --sections goal" in line_of(hook) and "smsk_" not in line_of(hook)
    assert "cron jobs" in fire(machine, hook).context and machine.run("status", "--json").json["mode"] == "local"


@pytest.mark.parametrize("scope", ["user", "project", "local"])
def test_an_upgrade_keeps_the_users_choices_until_they_change_them(machine, scope):
    path = {"user": machine.settings, "project": machine.project / SHARED, "local": machine.project / LOCAL}[scope]
    choices = "--mode local --max-tokens 900 --sections goal,work --fallback --no-allow-recall"
    machine.run("install", "--yes", "--scope", scope, "--guard", *choices.split())
    machine.write(path, path.read_text("utf-8").replace('"timeout": 30', '"timeout": 7'))
    next(machine.folder.rglob("uncompact.pyz")).write_text("older")
    before = path.read_bytes()
    assert "Installed" in machine.run("install", "--yes", "--scope", scope).out and path.read_bytes() == before
    assert not machine.run("status", "--json").json["recall_allowed"]
    machine.run("install", "--yes", "--scope", scope, "--mode", "auto", "--no-guard", "--allow-recall")
    for hook in handlers(path):
        assert "--mode auto --max-tokens 900 --sections goal,work --fallback " in line_of(hook) + " "
        assert hook["timeout"] == 7
    status = machine.run("status", "--json").json
    assert status["recall_allowed"] and not status["guard"] and status["hooks"] == {scope: EVENTS}


@pytest.mark.parametrize("command", ["uncompact run --mode=local", "UNCOMPACT_MODE=local uncompact run"])
def test_install_keeps_local_mode_from_the_hook_that_it_replaces(machine, command):
    machine.write(machine.settings, by_hand(command, "Stop"))
    machine.run("install", "--yes")
    assert {"--mode local" in line_of(hook) for hook in handlers(machine.settings)} == {True}


@pytest.mark.parametrize(
    "line",
    ["{} || notify", "{} & notify", "{}\nnotify", "{}||notify", "{};notify", "{}&&notify", "{}|tee log", "cd x; {}"],
)
@pytest.mark.parametrize("ours", ["uncompact run", "python3 -IS /opt/uncompact.pyz run --scope user || exit 0"])
def test_a_command_chained_to_ours_is_never_removed(machine, line, ours):
    before = machine.write(machine.settings, by_hand(line.format(ours))).read_bytes()
    assert "left as it is" in machine.run("install", "--yes").out
    assert handlers(machine.settings)[0]["command"] == line.format(ours)
    assert "already installed" in machine.run("install", "--yes").out
    machine.run("uninstall", "--yes")
    assert machine.settings.read_bytes() == before


def test_a_chained_entry_and_the_new_one_beside_it_give_one_brief(machine):
    machine.run("install", "--yes")
    machine.write(machine.settings, by_hand(f"{by_name(machine)} run --scope user\ncd ."))
    machine.run("install", "--yes")
    waited_for = [hook for hook in handlers(machine.settings, "SessionStart") if "async" not in hook]
    assert [bool(fire(machine, hook).out) for hook in waited_for] == [True, False]


@pytest.mark.parametrize("line", ["uncompact run 2>&1", "uncompact run &>/dev/null || true", "uncompact \\\n run"])
def test_a_redirection_or_a_continued_line_is_no_chain(machine, line):
    machine.write(machine.settings, {**by_hand(line), "model": "opus"})
    machine.run("uninstall", "--yes")
    assert json.loads(machine.settings.read_text("utf-8")) == {"model": "opus"}


@needs_posix("owners of files")
def test_the_settings_keep_their_owner(machine, monkeypatch):
    if os.geteuid():
        pytest.skip("only root can give a file away")

    def refuse(*_):
        raise PermissionError

    os.chown(machine.write(machine.settings, "{}"), 4321, 4322)
    assert machine.run("install", "--yes").status == 0 and machine.settings.stat()[4:6] == (4321, 4322)
    monkeypatch.setattr(os, "chown", refuse)  # as for a member of the file's group
    assert machine.run("uninstall", "--yes").status == 0 and machine.settings.stat()[4:6] == (4321, 4322)
    assert machine.settings.read_text("utf-8") == "{}" and not list(machine.home.rglob("*.tmp"))


@pytest.mark.parametrize("in_worktree", [False, True])
def test_a_local_install_stays_out_of_git_and_a_shared_one_has_no_rule_in_it(machine, monkeypatch, in_worktree):
    tree = worktree(machine)
    machine.project = tree if in_worktree else machine.project
    monkeypatch.chdir(machine.project)
    machine.run("install", "--yes", "--scope", "local")
    assert handlers(machine.project / LOCAL) and not machine.git("status", "--porcelain")
    machine.run("install", "--yes", "--scope", "project")
    slash = [f".claude/commands/uncompact/{name}.md" for name in ("brief", "pin", "resume")]
    assert machine.git("ls-files", "-o", "--exclude-standard").split() == [*slash, SHARED, ".claude/uncompact.pyz"]
    assert not rules(machine.project / SHARED) and len(rules(machine.project / LOCAL)) == 2
    machine.run("uninstall", "--yes", "--scope", "project")
    assert not machine.git("status", "--porcelain") and machine.run("verify-install").status == 0
    machine.run("uninstall", "--yes")
    assert not list((machine.project / ".claude").iterdir())


def test_the_rule_stays_out_of_a_local_file_that_is_committed(machine):
    machine.commit({LOCAL: "{}"})
    assert "is committed" in machine.run("install", "--yes", "--scope", "local").err
    assert handlers(machine.project / LOCAL) and not rules(machine.project / LOCAL)


def test_the_rule_is_shown_and_every_brief_spells_it(machine):
    shown = machine.run("install", "--yes").out
    [rule] = rules(machine.settings)
    brief = machine.hook("SessionStart", machine.transcript(opened()), "--scope", "plugin").context
    assert rule in shown and rule == rule_for(brief) and rule.endswith(" --confined recall *)")
    machine.store.with_name("uncompact.pyz").unlink()
    assert recall_command(machine.brief(opened())).endswith("uncompact.py --confined recall")
    machine.run("install", "--yes", "--no-allow-recall")
    assert handlers(machine.settings) and not rules(machine.settings)


@needs_posix("any byte in a file name")
def test_a_path_that_would_widen_the_rule_gets_none(machine, monkeypatch):
    monkeypatch.setenv("XDG_DATA_HOME", str(machine.folder / "a*b"))
    assert "no rule can name" in machine.run("install", "--yes").err
    assert handlers(machine.settings) and not rules(machine.settings)


@needs_posix("any byte in a file name")
def test_a_path_that_is_not_utf8_is_refused_where_a_hook_would_have_to_name_it(machine, monkeypatch):
    odd = machine.folder / os.fsdecode(b"caf\xe9")
    monkeypatch.setenv("XDG_DATA_HOME", str(odd))
    outcome = machine.run("install", "--yes")
    assert outcome.status == 1 and "not UTF-8" in outcome.err and not machine.settings.exists()
    odd.mkdir()
    monkeypatch.chdir(odd)
    assert machine.run("install", "--yes", "--scope", "project").status == machine.run("verify-install").status == 0


def test_slash_commands_come_and_go_but_the_users_own_stay(machine):
    folder = machine.settings.parent / "commands/uncompact"
    machine.write(folder / "pin.md", "Mine.")
    machine.run("install", "--yes")
    assert sorted(path.name for path in folder.iterdir()) == ["brief.md", "pin.md", "resume.md"]
    machine.run("uninstall", "--yes")
    assert [path.read_text("utf-8") for path in folder.iterdir()] == ["Mine."]


def test_the_guard_is_off_until_asked_for_and_is_verified(machine):
    machine.run("install", "--yes")
    assert not handlers(machine.settings, "PreToolUse")
    machine.run("install", "--yes", "--guard")
    conditions = [hook.get("if") for hook in handlers(machine.settings, "PreToolUse")]
    assert conditions == [*uncompact.GUARD_FILTERS, None, None] and machine.run("status", "--json").json["guard"]
    assert "ok    the user PreToolUse hook (the guard) works" in machine.run("verify-install").out
    machine.write(machine.settings, machine.settings.read_text("utf-8").replace('"PowerShell"', '"Other"'))
    assert "only some of the guard's hooks" in machine.run("verify-install").out
    machine.run("uninstall", "--yes")
    assert not machine.settings.exists()


def test_status_notices_a_missing_program(machine):
    machine.run("install", "--yes")
    machine.store.with_name("uncompact.pyz").unlink()
    assert "uncompact.pyz is missing" in machine.run("status").out


def test_session_start_alone_is_a_working_set_up_by_hand(machine):
    hook = {"type": "command", "command": f"{by_name(machine)} run || exit 0"}
    machine.write(machine.settings, {"hooks": {"SessionStart": [{"matcher": "compact", "hooks": [hook]}]}})
    assert machine.run("verify-install").status == 0


def test_total_uninstall_lists_asks_and_removes_everything(machine):
    machine.spawn("install", "--yes")
    machine.run("pin", "Never guess.")
    declined = machine.run("uninstall", "--total", stdin="no\n")
    assert str(machine.config.parent) in declined.out and machine.pins.exists()
    assert machine.run("uninstall", "--total", stdin="y\n").status == 0
    assert not [path for path in machine.home.rglob("*") if path.is_file()]


def test_verify_install_passes_and_leaves_no_trace(machine):
    assert "no hooks are installed" in machine.run("verify-install").out
    machine.run("install", "--yes")
    outcome = machine.run("verify-install", "--json")
    assert outcome.status == 0 and all(f"the user {event} hook works" in outcome.out for event in EVENTS)
    assert not machine.store.exists() and not list(machine.project.iterdir())


def policy(machine, name, **settings):
    machine.monkeypatch.setattr(uncompact, "_managed_folder", lambda: str(machine.folder / "managed"))
    machine.write(machine.folder / "managed" / name, settings)


def add_settings(machine, **settings):
    machine.write(SHARED, {**json.loads((machine.project / SHARED).read_text("utf-8")), **settings})


@pytest.mark.parametrize(
    ("harm", "mend"),
    [
        (lambda m: m.write(".claude/settings.local.json", {"disableAllHooks": True}), 'remove "disableAllHooks"'),
        (lambda m: m.write(m.settings, {"env": {"UNCOMPACT_DISABLE": "1"}}), "remove UNCOMPACT_DISABLE"),
        (lambda m: m.write(m.settings, {"env": {"CLAUDE_CODE_SIMPLE": "true"}}), "remove CLAUDE_CODE_SIMPLE"),
        (lambda m: m.monkeypatch.setenv("CLAUDE_CODE_SAFE_MODE", "1"), "CLAUDE_CODE_SAFE_MODE silences"),
        (lambda m: policy(m, "managed-settings.json", disableAllHooks=True), "ask your administrator"),
        (lambda m: policy(m, "managed-settings.d/10.json", allowManagedHooksOnly=True), "10.json forbids"),
        (lambda m: policy(m, "managed-settings.d/a.json", strictPluginOnlyCustomization=["hooks"]), "use the plugin"),
        (lambda m: policy(m, "managed-settings.json", strictPluginOnlyCustomization=True), "use the plugin"),
        (lambda m: add_settings(m, cleanupPeriodDays="30"), '"cleanupPeriodDays" must be a whole number'),
        (lambda m: add_settings(m, permissions={"deny": "Bash"}), '"permissions.deny" must be a list'),
        (lambda m: (m.project / ".claude/commands/uncompact/pin.md").unlink(), "pin.md is missing"),
        (lambda m: m.write(m.settings, "{,}"), "line 1, column 2"),
        (lambda m: m.write(m.config, "{,}"), "config.json is not valid JSON"),
        (lambda m: m.write(m.settings, {"enabledPlugins": {"uncompact@uncompact": True}}), "claude plugin install"),
        (lambda m: (m.project / ".claude/uncompact.pyz").unlink(), "run `uncompact install --scope project`"),
        (lambda m: m.write(".claude/uncompact.pyz", b"#older\n" + m.pyz.read_bytes()), "is stale"),
        (
            lambda m: m.write(
                ".claude/settings.json",
                (m.project / ".claude/settings.json").read_text("utf-8").replace('"compact|clear"', '"resume"'),
            ),
            "no SessionStart hook that runs",
        ),
    ],
)
def test_verify_install_names_each_fault_and_its_mend(machine, harm, mend):
    machine.run("install", "--yes", "--scope", "project")
    harm(machine)
    outcome = machine.run("verify-install")
    assert outcome.status == 1 and mend in outcome.out


def test_install_mends_a_hook_that_would_not_run(machine):
    machine.run("install", "--yes")
    machine.write(machine.settings, machine.settings.read_text("utf-8").replace('"compact|clear"', '"resume"'))
    assert machine.run("verify-install").status == 1
    machine.run("install", "--yes")
    assert machine.run("verify-install").status == 0


def test_verify_install_knows_which_files_a_client_reads_from_here(machine, monkeypatch):
    tree = worktree(machine)
    machine.run("install", "--yes", "--scope", "project")
    monkeypatch.chdir(machine.project / "src")
    outcome = machine.run("verify-install")
    assert outcome.status == 1 and f"runs only in a client started in {machine.project}" in outcome.out
    machine.run("install", "--yes", "--scope", "local")
    assert machine.run("verify-install").status == 0
    monkeypatch.chdir(tree)
    outcome = machine.run("verify-install")
    assert outcome.status == 0 and "the local SessionStart hook works" in outcome.out
    machine.run("uninstall", "--yes")
    assert not handlers(machine.project / LOCAL) and handlers(machine.project / SHARED)


@pytest.fixture
def claude(machine, outer_environment):
    program = outer_environment.get("UNCOMPACT_TEST_CLIENT", "")
    if not os.path.exists(program):
        pytest.skip("the real Claude Code is not installed; `make test` installs it where there is Node")
    client = Client(program, machine)
    yield client
    client.close()


def add_plugin(machine, claude):
    source = machine.folder / "plugin source"
    shutil.copytree(ROOT / ".claude-plugin", source / ".claude-plugin")
    shutil.copy(ROOT / "uncompact.py", source)
    claude.command("plugin", "marketplace", "add", source)
    claude.command("plugin", "install", "uncompact@uncompact")


@pytest.mark.parametrize("start", ["subfolder", "worktree", "user settings only"])
def test_the_real_client_gets_one_brief_however_it_was_started(machine, claude, start):
    folders = {"worktree": worktree(machine), "subfolder": machine.project / "src"}
    machine.spawn("install", "--yes", "--scope", "local", "--sections", "rules,said")
    machine.spawn("install", "--yes")
    claude.project = folders.get(start, machine.project)
    if start == "user settings only":
        wrapper = f'#!/bin/sh\nexec "{claude.program}" --setting-sources user "$@"\n'
        claude.program = machine.write(machine.folder / "claude", wrapper)
        claude.program.chmod(0o755)
    claude.turn("Port the mailer. Never skip a job.")
    claude.turn("/compact")
    claude.turn("go on")
    [request] = claude.resumed
    assert request.count("[Uncompact]") == request.count("Never skip a job.") == 1 and "<original-goal" not in request


@pytest.mark.parametrize("way", ["user", "project", "plugin", "plugin and guard"])
def test_the_real_client_runs_a_slash_command_and_recall_without_asking(machine, claude, monkeypatch, way):
    monkeypatch.setenv("XDG_DATA_HOME", str(machine.home / "Application Support"))
    claude.environment["XDG_DATA_HOME"] = os.environ["XDG_DATA_HOME"]
    if way.startswith("plugin"):
        add_plugin(machine, claude)
    if way == "plugin":
        rule = re.search(r"Bash\(.*\)", machine.spawn("verify-install").out)[0]
        machine.write(
            machine.settings, {**json.loads(machine.settings.read_text("utf-8")), "permissions": {"allow": [rule]}}
        )
    else:
        machine.spawn("install", "--yes", *(["--guard"] if "guard" in way else ["--scope", way]))

    def recall(request):
        return use("Bash", command=recall_command(request) + " spooler")

    claude.turn("Port the mailer.", say("The spooler listens on 7431."))
    claude.turn("Never skip a job.")
    claude.turn("/compact")
    assert "can_use_tool" not in claude.turn("Which port was it?", recall, say("Found."))
    assert claude.requests[-1].count("[Uncompact]") == 1 and "listens on 7431" in claude.requests[-1]
    before = claude.requests[-1].count("Port the mailer.")
    claude.turn("/uncompact:brief")
    assert claude.requests[-1].count("Port the mailer.") == before + 1 and "word for word" in claude.requests[-1]
