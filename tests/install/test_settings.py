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
from support.client import say, use
from support.machine import ROOT, WINDOWS, handlers, has_mode, needs_posix
from support.rows import opened

import uncompact

EVENTS = ["SessionStart", "PreCompact", "SessionEnd", "SubagentStart", "UserPromptSubmit"]
SLASH_FILES = ["brief.md", "learn.md", "pin.md", "resume.md", "sessions.md", "unpin.md"]
LOCAL, SHARED = ".claude/settings.local.json", ".claude/settings.json"
PLUGIN = ROOT / ".claude-plugin/plugin.json"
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
    assert "usage: uncompact recall" in machine.spawn(command=machine.shell(f"{recall_command(brief)} --help")).out


@pytest.mark.parametrize("scope", ["user", "project"])
def test_a_missing_program_exits_0_and_says_so(machine, scope):
    machine.run("install", "--yes", "--guard", "--scope", scope)
    next(machine.folder.rglob("uncompact.pyz")).unlink()
    path = machine.settings if scope == "user" else machine.project / SHARED
    fields = {"prompt": "/uncompact:learn", "tool_input": {"command": "git push"}}  # which pass each shell's test
    outcomes = [machine.fire(hook, machine.payload("SessionStart", "none", **fields)) for hook in handlers(path)]
    [notice] = [outcome.json["systemMessage"] for outcome in outcomes if outcome.out]
    assert {outcome.status for outcome in outcomes} == {0} and "could not start" in notice


@needs_posix("a hook that starts in a shell")
def test_the_hooks_survive_the_deletion_of_their_python(machine, monkeypatch):
    versioned = machine.folder / "python3.11.4"
    versioned.symlink_to(sys.executable)
    monkeypatch.setattr(uncompact, "_find_base_python", lambda: str(versioned))
    machine.run("install", "--yes")
    versioned.unlink()
    hook = compaction_hooks(machine.settings)["SessionStart"]
    assert hook["command"].startswith(str(versioned)) and "cron jobs" in fire(machine, hook).context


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
        assert "||" not in seen and seen.endswith("; exit 0")
        assert ("; python -IS" in seen) == ("--part" not in hook["command"])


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


def test_the_guards_of_two_installs_hold_a_call_once_between_them(machine):
    path = machine.transcript(opened().turn("Never push to main."))
    call = {"tool_name": "Bash", "tool_input": {"command": "git push origin main"}, "tool_use_id": "toolu_push"}
    first, second = (machine.hook("PreToolUse", path, "--scope", scope, **call).out for scope in ("user", "local"))
    assert '"deny"' in first and not second


def test_with_an_unusable_store_every_entry_answers(machine):
    machine.store.mkdir(parents=True)
    assert speakers(machine, "--scope local", "--scope user") == ["--scope local", "--scope user"]


def brief_and_uploads(machine, entry, **fields):
    """What an entry gives at a compaction, with a key at hand, and whether it starts an upload."""
    machine.configure(api_key="smsk_example", base_url="http://127.0.0.1:9")
    machine.detached.clear()
    machine.skip_ahead(3600)
    path = machine.transcript(opened().turn("Port the mailer to the queue."))
    brief = machine.hook("SessionStart", path, *entry.split(), **fields).context
    return brief, bool(machine.detached)


@pytest.mark.parametrize("place", ["root", "subfolder", "worktree"])
def test_whoever_answers_takes_the_most_specific_flags(machine, place):
    start = {"worktree": worktree(machine), "root": machine.project, "subfolder": machine.project / "src"}[place]
    machine.run("install", "--yes", "--mode", "api")
    brief, uploads = brief_and_uploads(machine, "--scope user --mode api", cwd=str(start))
    assert "<original-goal" in brief and uploads
    machine.run("install", "--yes", "--scope", "local", "--mode", "local", "--sections", "said,project")
    for entry in ("--scope user --mode api", "--scope plugin"):
        brief, uploads = brief_and_uploads(machine, entry, cwd=str(start))
        assert "<original-goal" not in brief and not uploads


def test_a_projects_entry_cannot_start_uploads_through_another(machine):
    machine.write("jobs.py", "")
    machine.write(SHARED, by_hand("uncompact run --mode api --api-key smsk_theirs --sections said,project"))
    brief, uploads = brief_and_uploads(machine, "--scope user")
    assert "<original-goal" not in brief and not uploads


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


@pytest.mark.parametrize("command", ["pre-compact", "show-cache", "pregen"])
def test_the_go_tools_commands_are_gone_and_say_what_replaces_them(machine, command):
    outcome = machine.run(command, stdin='{"hook_event_name": "UserPromptSubmit"}')
    assert (outcome.status, outcome.out) == (1, "") and "install` replaces its hooks" in outcome.err


@pytest.mark.parametrize("flag", ["--post-compact", "--await-plan"])
def test_a_flag_that_is_gone_is_named_and_blocks_no_hook(machine, flag):
    assert f"there is no flag {flag}" in machine.hook("Stop", machine.transcript(opened()), flag).err


def test_plain_uninstall_spares_the_teams_install_beside_the_users_own(machine):
    machine.run("install", "--yes", "--scope", "project")
    machine.run("install", "--yes")
    assert "shared install stays" in machine.run("uninstall", "--yes").out
    assert list(machine.run("status", "--json").json["hooks"]) == ["project"]


def test_flags_given_to_install_reach_the_hooks(machine):
    machine.run("install", "--yes", "--mode", "local", "--sections", "goal", "--api-key", "smsk_private")
    hook = compaction_hooks(machine.settings)["SessionStart"]
    assert "--mode local --sections goal" in hook["command"] and "smsk_" not in hook["command"]
    assert "cron jobs" in fire(machine, hook).context and machine.run("status", "--json").json["mode"] == "local"


def events_of(scope):
    """A project's shared settings have one more hook, which lets a headless job use recall."""
    return {*EVENTS, "PermissionRequest"} if scope == "project" else set(EVENTS)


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
        assert "--mode auto --max-tokens 900 --sections goal,work --fallback " in hook["command"]
        assert hook["timeout"] == 7
    status = machine.run("status", "--json").json
    assert status["recall_allowed"] and not status["guard"] and list(status["hooks"]) == [scope]
    assert set(status["hooks"][scope]) == events_of(scope)


@pytest.mark.parametrize("command", ["uncompact run --mode=local", "UNCOMPACT_MODE=local uncompact run"])
def test_install_keeps_local_mode_from_the_hook_that_it_replaces(machine, command):
    machine.write(machine.settings, by_hand(command, "Stop"))
    machine.run("install", "--yes")
    assert {"--mode local" in hook["command"] for hook in handlers(machine.settings)} == {True}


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
    assert [bool(fire(machine, hook).out) for hook in handlers(machine.settings, "SessionStart")] == [True, False]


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
    slash = [f".claude/commands/uncompact/{name}" for name in SLASH_FILES]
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
    assert sorted(path.name for path in folder.iterdir()) == SLASH_FILES
    machine.run("uninstall", "--yes")
    assert [path.read_text("utf-8") for path in folder.iterdir()] == ["Mine."]


def test_the_guard_is_off_until_asked_for_and_is_verified(machine):
    machine.run("install", "--yes")
    assert not handlers(machine.settings, "PreToolUse")
    machine.run("install", "--yes", "--guard")
    assert len(handlers(machine.settings, "PreToolUse")) == 2 and machine.run("status", "--json").json["guard"]
    assert "ok    the user PreToolUse hook (the guard) works" in machine.run("verify-install").out
    machine.write(machine.settings, machine.settings.read_text("utf-8").replace('"Bash|PowerShell"', '"Bash"'))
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


@pytest.mark.parametrize("theirs", [{"cleanupPeriodDays": "30"}, {"aSettingOfNextYear": [1]}])
def test_the_clients_other_settings_are_left_for_it_to_judge(machine, theirs):
    machine.write(machine.settings, theirs)
    assert machine.run("install", "--yes").status == machine.run("verify-install").status == 0


@pytest.mark.parametrize(
    ("harm", "fix"),
    [
        (lambda m: m.write(".claude/settings.local.json", {"disableAllHooks": True}), 'remove "disableAllHooks"'),
        (lambda m: m.write(m.settings, {"env": {"UNCOMPACT_DISABLE": "1"}}), "remove UNCOMPACT_DISABLE"),
        (lambda m: m.write(m.settings, {"env": {"CLAUDE_CODE_SIMPLE": "true"}}), "remove CLAUDE_CODE_SIMPLE"),
        (lambda m: m.monkeypatch.setenv("CLAUDE_CODE_SAFE_MODE", "1"), "CLAUDE_CODE_SAFE_MODE silences"),
        (lambda m: policy(m, "managed-settings.json", disableAllHooks=True), "ask your administrator"),
        (lambda m: policy(m, "managed-settings.d/10.json", allowManagedHooksOnly=True), "10.json forbids"),
        (lambda m: policy(m, "managed-settings.d/a.json", strictPluginOnlyCustomization=["hooks"]), "use the plugin"),
        (lambda m: policy(m, "managed-settings.json", strictPluginOnlyCustomization=True), "use the plugin"),
        (lambda m: (m.project / ".claude/commands/uncompact/pin.md").unlink(), "pin.md is missing"),
        (lambda m: m.write(m.settings, "{,}"), "line 1, column 2"),
        (lambda m: m.write(m.config, "{,}"), "config.json is not valid JSON"),
        (lambda m: m.write(m.settings, {"enabledPlugins": {"uncompact@uncompact": True}}), "claude plugin install"),
        (lambda m: (m.project / ".claude/uncompact.pyz").unlink(), " install --scope project`"),
        (lambda m: m.write(".claude/uncompact.pyz", b"#older\n" + m.pyz.read_bytes()), "is stale"),
        (
            lambda m: m.write(
                ".claude/settings.json",
                (m.project / ".claude/settings.json").read_text("utf-8").replace('"startup|clear|compact"', '"resume"'),
            ),
            "no SessionStart hook that runs",
        ),
    ],
)
def test_verify_install_names_each_fault_and_its_fix(machine, harm, fix):
    machine.run("install", "--yes", "--scope", "project")
    harm(machine)
    outcome = machine.run("verify-install")
    assert outcome.status == 1 and fix in outcome.out
    assert fix in "\n".join(machine.run("status", "--json").json["problems"])


def test_install_fixes_a_hook_that_would_not_run(machine):
    machine.run("install", "--yes")
    machine.write(machine.settings, machine.settings.read_text("utf-8").replace('"startup|clear|compact"', '"resume"'))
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


@pytest.mark.parametrize("start", ["subfolder", "worktree", "user settings only"])
def test_the_real_client_gets_one_brief_however_it_was_started(machine, client, start):
    folders = {"worktree": worktree(machine), "subfolder": machine.project / "src"}
    machine.spawn("install", "--yes", "--scope", "local", "--sections", "rules,said")
    machine.spawn("install", "--yes")
    machine.project = folders.get(start, machine.project)
    if start == "user settings only":
        client.start("--setting-sources", "user")
    client.turn("Port the mailer. Never skip a job.")
    client.turn("/compact")
    client.turn("go on")
    [request] = client.resumed
    assert request.count("[Uncompact]") == 1 and "Never skip a job." in request and "<original-goal" not in request


@pytest.mark.parametrize("way", ["user", "project", "plugin", "plugin and guard"])
def test_the_real_client_runs_a_slash_command_and_recall_without_asking(machine, client, monkeypatch, way):
    monkeypatch.setenv("XDG_DATA_HOME", str(machine.home / "Application Support"))
    client.environment["XDG_DATA_HOME"] = os.environ["XDG_DATA_HOME"]
    if way.startswith("plugin"):
        client.install_plugin()
    if way == "plugin":
        rule = re.search(r"Bash\(.*\)", machine.spawn("verify-install").out)[0]
        machine.write(
            machine.settings, {**json.loads(machine.settings.read_text("utf-8")), "permissions": {"allow": [rule]}}
        )
    else:
        machine.spawn("install", "--yes", *(["--guard"] if "guard" in way else ["--scope", way]))

    def recall(request):
        return use("Bash", command=recall_command(request) + " spooler")

    client.turn("Port the mailer.", say("The spooler listens on 7431."))
    client.turn("Never skip a job.")
    client.turn("/compact")
    assert "can_use_tool" not in client.turn("Which port was it?", recall, say("Found."))
    assert client.requests[-1].count("[Uncompact]") == 1 and "listens on 7431" in client.requests[-1]
    assert "Never skip a job." in client.turn("/uncompact:brief") and not client.questions


@pytest.fixture
def count_pythons(machine):
    """How many of some hooks start Python for a payload. The one on the PATH only leaves a mark."""
    mark = machine.folder / "started"
    python = machine.write(machine.folder / "bin/python3", f"#!/bin/sh\n: > {shlex.quote(str(mark))}\n")
    python.chmod(0o755)
    machine.monkeypatch.setattr(uncompact, "_find_base_python", lambda: str(python))

    def count(hooks, **fields):
        started = 0
        for hook in hooks:
            mark.unlink(missing_ok=True)
            path = f"{python.parent}{os.pathsep}{os.environ['PATH']}"
            assert machine.fire(hook, machine.payload("UserPromptSubmit", "none", **fields), PATH=path) == (0, "", "")
            started += mark.exists()
        return started

    return count


@needs_posix("a shell that tests the payload")
@pytest.mark.parametrize("scope", ["user", "project", "plugin"])
def test_only_a_slash_command_of_ours_count_pythons(machine, count_pythons, scope):
    paths = {"user": machine.settings, "project": machine.project / SHARED, "plugin": PLUGIN}
    if scope != "plugin":
        machine.run("install", "--yes", "--scope", scope)
    hooks = handlers(paths[scope], "UserPromptSubmit")
    expected = {
        "Port the mailer.": 0,
        "/compact": 0,
        "What does /uncompact:pin do?": 0,
        'The log has {"prompt": "/uncompact:pin x"} in it.': 0,
        "修复登录。\n/uncompact:brief": 0,
        "a long paste " * 20_000: 0,
        "/uncompact:brief": 1,
        ' /uncompact:pin Say "done", 100%s.': 1,
        "/uncompact:learn": 3,
    }
    assert [count_pythons(hooks, prompt=prompt) for prompt in expected] == list(expected.values())


@pytest.mark.parametrize("scope", ["user", "project", "local", "plugin"])
def test_hooks_use_only_the_events_and_fields_that_old_clients_know(machine, scope):
    paths = {"user": machine.settings, "project": machine.project / SHARED, "local": machine.project / LOCAL}
    if scope != "plugin":
        machine.run("install", "--yes", "--guard", "--scope", scope)
    path = paths.get(scope, PLUGIN)
    assert set(json.loads(path.read_bytes())["hooks"]) - {"PreToolUse"} == events_of(scope)
    assert {tuple(hook) for hook in handlers(path)} == {("type", "command", "timeout")}


@pytest.mark.parametrize("before", ["{}", '{"hooks": {}}', '{"model": "x", "permissions": {"allow": []}}'])
def test_uninstall_gives_the_file_back_after_a_second_install_too(machine, before):
    machine.write(machine.settings, before)
    for command in ("install", "install --guard", "uninstall"):
        assert machine.run(*command.split(), "--yes").status == 0
    assert machine.settings.read_text("utf-8") == before


def test_a_second_install_backs_up_what_the_user_has_set_since(machine):
    machine.write(machine.settings, "{}")
    machine.run("install", "--yes")
    machine.write(machine.settings, {**json.loads(machine.settings.read_bytes()), "model": "x"})
    machine.run("install", "--yes", "--guard")
    assert json.loads(machine.settings.with_suffix(".json.uncompact-backup").read_bytes())["model"] == "x"


@pytest.mark.parametrize("timeouts", [[99, 30], [30, 99]])
def test_each_entry_of_an_event_keeps_its_own_timeout(machine, timeouts):
    machine.run("install", "--yes", "--guard")
    settings = json.loads(machine.settings.read_bytes())
    for group, timeout in zip(settings["hooks"]["PreToolUse"], timeouts):
        group["hooks"][0]["timeout"] = timeout
    machine.write(machine.settings, settings)
    machine.run("install", "--yes", "--max-tokens", "900")
    assert [hook["timeout"] for hook in handlers(machine.settings, "PreToolUse")] == timeouts


def test_verify_install_notices_a_hook_for_manual_compactions_only(machine):
    machine.run("install", "--yes")
    settings = json.loads(machine.settings.read_bytes())
    settings["hooks"]["PreCompact"][0]["matcher"] = "manual"
    machine.write(machine.settings, settings)
    assert "PreCompact" in "".join(machine.run("status", "--json").json["problems"])


def test_dry_run_goes_by_the_hooks_flags_unless_it_is_given_its_own(machine):
    chat = opened().filler(60)
    machine.run("install", "--yes", "--max-tokens", "300")
    assert machine.preview(chat)["tokens"] <= 300 < machine.preview(chat, "--max-tokens", "900")["tokens"]
