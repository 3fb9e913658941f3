"""Settings files, the commands written into them, and verify-install."""

import json
import os
import shutil
import sys

import pytest
from rows import opened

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


def commands(path):
    hooks = json.loads(path.read_bytes())["hooks"]
    return {event: hooks[event][-1]["hooks"][0]["command"] for event in ("SessionStart", "PreCompact")}


def fire(machine, command, event="SessionStart", **variables):
    payload = machine.payload(event, machine.transcript(opened()))
    return machine.spawn(
        command=["/bin/sh", "-c", command], stdin=payload, CLAUDE_PROJECT_DIR=str(machine.project), **variables
    )


@pytest.mark.parametrize("name", SETTINGS)
def test_install_only_adds_and_uninstall_gives_the_file_back(machine, name):
    before = SETTINGS[name]
    machine.write(machine.settings, before).chmod(0o640)
    assert machine.run("install", "--yes").status == 0
    installed = machine.settings.read_bytes()
    letters = iter(installed.decode())
    assert all(letter in letters for letter in before.replace(" ", "")) and len(commands(machine.settings)) == 2
    assert installed.count(b"\n") == installed.count(b"\r\n") or "CRLF" not in name
    assert machine.settings.with_suffix(".json.uncompact-backup").read_bytes() == before.encode()
    assert "already installed" in machine.run("install", "--yes").out and machine.settings.read_bytes() == installed
    assert machine.run("uninstall", "--yes").status == 0
    assert machine.settings.read_bytes() == before.encode() and machine.settings.stat().st_mode & 0o777 == 0o640


@pytest.mark.parametrize("indent", [2, 4, "\t"])
def test_new_entries_take_the_files_indentation(machine, indent):
    machine.write(machine.settings, json.dumps(BUSY, indent=indent))
    machine.run("install", "--yes")
    text = machine.settings.read_text()
    assert text == json.dumps(json.loads(text), indent=indent)


def test_uninstall_keeps_what_was_added_since(machine):
    machine.run("install", "--yes")
    settings = json.loads(machine.settings.read_text())
    settings["hooks"]["PreCompact"][0]["hooks"].append(THEIRS)
    machine.write(machine.settings, settings)
    machine.run("uninstall", "--yes")
    assert json.loads(machine.settings.read_text()) == {"hooks": {"PreCompact": [{"hooks": [THEIRS]}]}}


def test_a_symlink_stays_and_the_config_folder_is_honoured(machine, monkeypatch):
    real = machine.write(machine.folder / "dotfiles/claude.json", "{}")
    (machine.project / "settings.json").symlink_to(real)
    monkeypatch.setenv("CLAUDE_CONFIG_DIR", str(machine.project))
    machine.run("install", "--yes")
    assert (machine.project / "settings.json").is_symlink() and commands(real) and not machine.settings.exists()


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
def test_a_terminal_is_asked_and_gets_colour_unless_it_declines(machine, monkeypatch, colour):
    import subprocess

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
    monkeypatch.setenv("XDG_DATA_HOME", str(machine.folder / 'it\'s $(a) "b" ü'))
    download = shutil.copy(machine.pyz, machine.folder / "download.pyz")
    machine.spawn(command=[sys.executable, download, "install", "--yes"])
    os.remove(download)
    brief = fire(machine, commands(machine.settings)["SessionStart"], PATH="").context
    recall = brief.rpartition("To search: `")[2].replace(
        "WORDS`", f"cron --transcript {machine.folder}/session-1.jsonl"
    )
    assert "t1 user: Replace the cron jobs" in fire(machine, recall, PATH="").out


@pytest.mark.parametrize("scope", ["user", "project"])
def test_a_missing_program_exits_0_and_says_so(machine, scope):
    machine.run("install", "--yes", "--scope", scope)
    next(machine.folder.rglob("uncompact.pyz")).unlink()
    hooks = commands(machine.settings if scope == "user" else machine.project / ".claude/settings.json")
    assert fire(machine, hooks["PreCompact"], "PreCompact")[:2] == (0, "")
    assert "could not start" in fire(machine, hooks["SessionStart"]).json["systemMessage"]


def test_a_vendored_install_moves_with_the_project_and_leaves_nothing_behind(machine):
    machine.run("install", "--yes", "--scope", "project")
    assert (machine.project / ".claude/uncompact.pyz").read_bytes() == machine.pyz.read_bytes()
    machine.project = machine.project.rename(machine.folder / "moved here")
    assert "cron jobs" in fire(machine, commands(machine.project / ".claude/settings.json")["SessionStart"]).context
    machine.run("uninstall", "--yes")
    assert not list((machine.project / ".claude").iterdir())


def test_the_most_specific_install_that_can_run_answers(machine):
    def speakers():
        path = machine.transcript(opened())
        return [
            scope
            for scope in ("local", "project", "user", "plugin")
            if machine.hook("SessionStart", path, "--scope", scope).out
        ]

    machine.run("install", "--yes")
    assert speakers() == ["local", "project", "user"]
    machine.run("install", "--yes", "--scope", "project")
    assert speakers() == ["local", "project"]
    (machine.project / ".claude/uncompact.pyz").unlink()
    assert speakers() == ["local", "project", "user"]


def test_a_hook_written_by_hand_yields_to_a_more_specific_install(machine):
    machine.write(
        machine.settings, {"hooks": {"SessionStart": [{"hooks": [{"type": "command", "command": "uncompact run"}]}]}}
    )
    path = machine.transcript(opened())
    assert machine.hook("SessionStart", path).out and not machine.hook("SessionStart", path, "--scope", "plugin").out
    machine.run("install", "--yes", "--scope", "project")
    assert not machine.hook("SessionStart", path).out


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
    hooks = json.loads(machine.settings.read_text())["hooks"]
    assert hooks.pop("Stop") == [{"hooks": [THEIRS]}] and {event: len(groups) for event, groups in hooks.items()} == {
        "SessionStart": 1,
        "PreCompact": 1,
    }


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
    command = commands(machine.settings)["SessionStart"]
    assert (
        "--mode local" in command
        and "smsk_" not in command
        and fire(machine, command).context.startswith("<original-goal")
    )


def test_status_notices_a_missing_program(machine):
    machine.run("install", "--yes")
    machine.store.with_name("uncompact.pyz").unlink()
    assert "uncompact.pyz is missing" in machine.run("status").out


def test_session_start_alone_is_a_working_set_up_by_hand(machine):
    hook = {"type": "command", "command": f"{sys.executable} {machine.pyz} run || exit 0"}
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
    assert outcome.status == 0 and [check["ok"] for check in outcome.json["checks"]] == [True, True]
    assert not machine.store.exists() and not list(machine.project.iterdir())


@pytest.mark.parametrize(
    ("harm", "mend"),
    [
        (lambda m: m.write(".claude/settings.local.json", {"disableAllHooks": True}), 'remove "disableAllHooks"'),
        (lambda m: m.write(m.settings, {"env": {"UNCOMPACT_DISABLE": "1"}}), "remove UNCOMPACT_DISABLE"),
        (lambda m: m.write(m.settings, "{,}"), "line 1, column 2"),
        (lambda m: m.write(m.config, "{,}"), "config.json is not valid JSON"),
        (lambda m: m.write(m.settings, {"enabledPlugins": {"uncompact@uncompact": True}}), "claude plugin install"),
        (lambda m: (m.project / ".claude/uncompact.pyz").unlink(), "run `uncompact install --scope project`"),
        (lambda m: m.write(".claude/uncompact.pyz", b"#older\n" + m.pyz.read_bytes()), "is stale"),
        (
            lambda m: m.write(
                ".claude/settings.json",
                (m.project / ".claude/settings.json").read_text().replace('"compact"', '"resume"'),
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
    machine.write(machine.settings, machine.settings.read_text().replace('"compact"', '"resume"'))
    machine.run("install", "--yes")
    assert machine.run("verify-install").status == 0
