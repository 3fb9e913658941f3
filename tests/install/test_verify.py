"""The checks that `verify-install` and `status` share."""

import time

import pytest
from support.installs import EVENTS, LOCAL, SCOPES, SHARED, add_worktree, amend, by_hand, enter, install, status
from support.machine import handlers
from support.saved import Saved

import uncompact


@pytest.mark.parametrize("scope", SCOPES)
def test_each_hook_is_tried_and_leaves_no_trace(machine, scope):
    assert "no hooks are installed" in machine.run("verify-install").out
    machine.write(machine.settings, {"aSettingOfNextYear": [1]})
    install(machine, scope, "--guard")
    before, outcome = set(machine.folder.rglob("*")), machine.run("verify-install", "--json")
    assert outcome.status == 0 and outcome.json["ok"] and set(machine.folder.rglob("*")) == before
    assert [check["message"].split()[1:3] for check in outcome.json["checks"]] == [
        [scope, event] for event in (*EVENTS, "PreToolUse")
    ]


def policy(machine, name, **settings):
    machine.monkeypatch.setattr(uncompact, "MANAGED_FOLDER", machine.folder / "managed")
    machine.write(machine.folder / "managed" / name, settings)


def retype(machine, old, new):
    machine.write(SHARED, (machine.project / SHARED).read_text("utf-8").replace(old, new))


OWN_FAULTS = {
    "lacks the slash commands": lambda m: (m.project / ".claude/commands/uncompact/pin.md").unlink(),
    "uncompact.pyz is missing": lambda m: (m.project / ".claude/uncompact.pyz").unlink(),
    "is stale": lambda m: m.write(".claude/uncompact.pyz", b"#older\n" + m.pyz.read_bytes()),
    "were changed": lambda m: retype(m, '"startup|clear|compact"', '"resume"'),
    "install --scope project`": lambda m: retype(m, '"timeout"', '"async": true, "timeout"'),
}
OTHER_FAULTS = {
    'remove "disableAllHooks"': lambda m: m.write(LOCAL, {"disableAllHooks": True}),
    "remove UNCOMPACT_DISABLE": lambda m: m.write(m.settings, {"env": {"UNCOMPACT_DISABLE": "1"}}),
    "CLAUDE_CODE_SAFE_MODE silences": lambda m: m.monkeypatch.setenv("CLAUDE_CODE_SAFE_MODE", "1"),
    "ask your administrator": lambda m: policy(m, "managed-settings.json", disableAllHooks=True),
    "10.json forbids": lambda m: policy(m, "managed-settings.d/10.json", allowManagedHooksOnly=True),
    "use the plugin": lambda m: policy(m, "managed-settings.json", strictPluginOnlyCustomization=["hooks"]),
    "line 1, column 2": lambda m: m.write(m.settings, "{,}"),
    "config.json is not valid JSON": lambda m: m.write(m.config, "{,}"),
    "pins.json is not valid JSON": lambda m: m.write(m.pins, "{,}"),
    "claude plugin install": lambda m: m.write(m.settings, {"enabledPlugins": {"uncompact@uncompact": True}}),
    "does not answer": lambda m: m.monkeypatch.setenv("PATH", str(m.home)),
}


@pytest.mark.parametrize("words", [*OWN_FAULTS, *OTHER_FAULTS])
def test_both_commands_name_each_fault_and_install_mends_its_own(machine, words):
    install(machine, "project")
    {**OWN_FAULTS, **OTHER_FAULTS}[words](machine)
    outcome = machine.run("verify-install", "--json")
    failures = [check["message"] for check in outcome.json["checks"] if not check["ok"]]
    assert outcome.status == 1 and words in failures[0] and status(machine)["problems"] == failures
    if words in OWN_FAULTS:
        install(machine, "project")
        assert machine.run("verify-install").status == 0


def test_a_hook_that_was_written_by_hand_is_named_and_never_called_ok(machine):
    machine.write(machine.settings, by_hand("python3 /opt/uncompact.pyz run || exit 0"))
    outcome = machine.run("verify-install")
    assert outcome.status == 1 and "was not run" in outcome.out and "ok  " not in outcome.out


def test_from_a_subfolder_it_says_where_a_project_install_runs(machine):
    machine.commit({"src/a.py": ""})
    install(machine, "project")
    machine.monkeypatch.chdir("src")
    assert f"started in {machine.project}" in machine.run("verify-install").out


def test_a_worktree_has_the_local_install_of_its_main_checkout(machine):
    tree, path = add_worktree(machine), install(machine, "local")
    enter(machine, tree)
    assert machine.run("verify-install").status == 0 and handlers(path)
    machine.run("uninstall", "--yes")
    assert not path.exists()


def begin_session(machine, name, seconds, folder=None):
    """Let some time pass, and then save the first rows of a session."""
    machine.skip_ahead(seconds)
    chat = Saved(machine, name, folder).turn("Count the socks.")
    for row in chat.rows:
        row["timestamp"] = time.strftime("%Y-%m-%dT%H:%M:%S.000Z", time.gmtime(time.time()))
    return chat.save()


@pytest.mark.parametrize("scope", ["user", "project"])
def test_it_fails_while_the_newest_session_began_after_the_install_and_ran_no_hook(machine, scope):
    begin_session(machine, "earlier", -60)
    amend(machine, install(machine, scope), cleanupPeriodDays="30")
    assert machine.run("verify-install").status == 0
    begin_session(machine, "unhooked", 600)
    assert machine.run("verify-install").status == 1 and "no hook ran" in status(machine)["problems"][0]
    machine.hook("SessionStart", begin_session(machine, "hooked", 600), "--hook", source="startup")
    assert machine.run("verify-install").status == 0
    begin_session(machine, "soon-after", 20)
    assert machine.run("verify-install").status == 1


def test_a_session_that_a_project_install_cannot_reach_is_no_fault(machine):
    machine.commit({"src/a.py": ""})
    install(machine, "project")
    begin_session(machine, "elsewhere", 600, machine.home)
    begin_session(machine, "below", 600, machine.project / "src")
    assert machine.run("verify-install").status == 0
