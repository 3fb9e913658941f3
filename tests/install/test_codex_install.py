"""`install --client codex`, and the commands that check and undo it."""

import json
import os
import sys

import pytest
from support.conversation import GOAL, PIN, RULE, install
from support.machine import has_mode, needs_posix

CODEX = ("--client", "codex")
THEIR_GROUP = {"hooks": [{"type": "command", "command": "true"}]}
THEIRS = {"hooks": {"SessionStart": [THEIR_GROUP]}}


@pytest.fixture
def hooks(machine):
    return machine.home / ".codex/hooks.json"


@pytest.fixture
def verify(machine, codex, monkeypatch):
    """Runs `verify-install` with the real Codex on the PATH, and gives the checks that failed."""
    monkeypatch.setenv("PATH", os.path.dirname(codex.program) + os.pathsep + os.environ["PATH"])

    def run():
        outcome = machine.spawn("verify-install", "--json", *CODEX)
        failures = " ".join(check["message"] for check in outcome.json["checks"] if not check["ok"])
        assert outcome.status == bool(failures)
        return failures

    return run


def events(path):
    return json.loads(path.read_bytes())["hooks"]


def write_hooks_of_release_2(machine, hooks, flags):
    copy = machine.write(machine.data_home / "uncompact/codex/uncompact.pyz", "an older release")
    calls = [f"{python} -IS {copy} run --scope user --client codex{flags}" for python in (sys.executable, "python3")]
    notice = "Uncompact could not start: its file or Python 3.9+ is missing. Install it again."
    groups = {}
    for event, matcher, ending in (
        ("SessionStart", {"matcher": "startup|clear|compact"}, f"echo '{json.dumps({'systemMessage': notice})}'"),
        ("PreCompact", {}, "exit 0"),
        ("PreToolUse", {"matcher": "Bash|Edit|Write"}, "exit 0"),
    ):
        handler = {"type": "command", "command": " || ".join([*calls, ending]), "timeout": 30}
        groups[event] = [{**matcher, "hooks": [handler]}, THEIR_GROUP]
    machine.write(hooks, {"hooks": groups})


def test_install_sets_only_codexs_hooks_under_codex_home_and_speaks_of_trust(machine, hooks):
    outcome = machine.spawn("install", "--yes", *CODEX, CODEX_HOME=str(home := machine.folder / "elsewhere"))
    assert outcome.status == 0 and "Codex will ask you to trust" in outcome.out
    assert set(events(home / "hooks.json")) == {"SessionStart", "PreCompact"}
    assert not machine.settings.exists() and not hooks.parent.exists()


@pytest.mark.parametrize("indent", [None, 4, "\t"])
@pytest.mark.parametrize("flags", [CODEX, ["--total"]])
def test_the_users_file_comes_back_byte_for_byte(machine, hooks, indent, flags):
    before = machine.write(hooks, json.dumps(THEIRS, indent=indent)).read_bytes()
    install(machine, *CODEX, "--guard")
    assert events(hooks)["SessionStart"][0] == THEIR_GROUP
    assert machine.spawn("uninstall", "--yes", *flags).status == 0 and hooks.read_bytes() == before
    assert "--total" not in flags or list(hooks.parent.iterdir()) == [hooks]


@pytest.mark.parametrize(
    ("command", "place"),
    [(["install", "--max-tokens", "900"], 1), (["install", "--no-guard"], 0), (["uninstall"], 0)],
    ids=["a new setting", "no guard", "uninstall"],
)
def test_the_users_hook_keeps_its_place_or_they_are_told_to_trust_it_again(machine, hooks, command, place):
    install(machine, *CODEX, "--guard")
    groups = events(hooks)
    machine.write(hooks, {"hooks": {**groups, "PreToolUse": [*groups["PreToolUse"], THEIR_GROUP]}})
    outcome = machine.spawn(*command, "--yes", *CODEX)
    assert events(hooks)["PreToolUse"][place:] == [THEIR_GROUP] and ("trust them again" in outcome.out) == (place != 1)
    assert command == ["uninstall"] or events(hooks)["SessionStart"] == groups["SessionStart"]


@needs_posix("symbolic links and modes")
def test_a_linked_file_keeps_its_link_and_mode(machine, hooks):
    real = machine.write(machine.home / "dotfiles/hooks.json", THEIRS)
    real.chmod(0o640)
    hooks.parent.mkdir()
    hooks.symlink_to(real)
    install(machine, *CODEX)
    assert hooks.is_symlink() and has_mode(real, 0o640) and "PreCompact" in events(real)


@pytest.mark.parametrize(
    ("content", "flags", "named"),
    [
        ('{"hooks": ', CODEX, "hooks.json"),
        ('{"hooks": []}', CODEX, '"hooks"'),
        ("{}", (*CODEX, "--scope", "project"), "--scope"),
        ("{}", ("--client", "other"), "codex"),
    ],
)
def test_an_install_that_cannot_be_changes_nothing(machine, hooks, content, flags, named):
    machine.write(hooks, content)
    outcome = machine.spawn("install", "--yes", *flags)
    assert outcome.status == 1 and named in outcome.err
    assert hooks.read_text() == content and not machine.settings.exists()


def test_an_install_for_claude_code_mentions_codex_only_when_it_is_there_and_not_set_up(machine, hooks):
    assert "Codex" not in machine.spawn("install", "--yes").out
    hooks.parent.mkdir()
    assert "install --client codex" in machine.spawn("install", "--yes", "--guard").out and not hooks.exists()


@pytest.mark.parametrize(("removed", "kept"), [((), "codex"), (CODEX, "user")])
def test_uninstalling_for_one_client_leaves_the_other_as_it_was(machine, removed, kept):
    install(machine)
    install(machine, *CODEX)
    before = machine.spawn("status", "--json").json
    assert machine.spawn("uninstall", "--yes", *removed).status == 0
    status = machine.spawn("status", "--json").json
    assert status["hooks"] == {kept: before["hooks"][kept]} and set(status["problems"]) <= set(before["problems"])


def test_a_total_uninstall_for_one_client_is_refused(machine, hooks):
    install(machine, *CODEX)
    machine.run("pin", PIN)
    assert machine.spawn("uninstall", "--yes", "--total", *CODEX).status == 1
    assert PIN in machine.run("pin").out and events(hooks)


def test_with_codex_alone_the_hints_name_codex(machine):
    install(machine, *CODEX)
    assert "verify-install --client codex" in machine.spawn("verify-install").out
    assert "--guard --client codex" in machine.run("status").out


def test_each_client_has_its_own_guard(machine):
    install(machine, *CODEX, "--guard")
    assert "install --client codex --no-guard`" in machine.spawn("install", "--yes", "--no-guard").out
    assert machine.run("status", "--json").json["guard_scopes"] == ["codex"]


def test_status_does_not_trust_a_variable_to_stop_the_uploads_of_codexs_hooks(machine):
    install(machine, *CODEX)
    machine.configure(mode="api", api_key="smsk_dummy")
    status = machine.spawn("status", "--json", UNCOMPACT_MODE="local").json
    assert status["hooks_upload"] and "config mode local" in status["upload_reason"]


def test_verify_install_passes_only_once_the_real_codex_trusts_the_hooks(machine, codex, verify):
    assert "install --client codex" in verify()
    install(machine, *CODEX, "--guard")
    assert "trusted" in verify()
    codex.trust_hooks()
    codex.turn(GOAL)
    assert verify() == ""
    (machine.data_home / "uncompact/codex/uncompact.pyz").unlink()
    assert "missing" in verify()


@pytest.mark.parametrize("fault", ["all hooks off", "one hook off", "one hook changed", "an unknown key"])
def test_verify_install_fails_when_the_real_codex_would_skip_a_hook(machine, codex, hooks, verify, fault):
    install(machine, *CODEX)
    codex.trust_hooks()
    key, value = {
        "all hooks off": ("features", {"hooks": False}),
        "one hook off": ("hooks.state", {codex.hooks()[0]["key"]: {"enabled": False}}),
        "one hook changed": ("hooks.state", {codex.hooks()[0]["key"]: {"trusted_hash": "sha256:0"}}),
    }.get(fault, ("", None))
    if key:
        codex.ask("config/value/write", keyPath=key, value=value, mergeStrategy="upsert")
    else:
        machine.write(hooks, {"version": 1, "hooks": events(hooks)})
    assert "Codex" in verify()


@pytest.mark.parametrize("flags", ["", " --max-tokens 900"])
def test_an_upgrade_from_release_2_keeps_the_real_codexs_trust_unless_it_says_so(machine, codex, hooks, verify, flags):
    write_hooks_of_release_2(machine, hooks, flags)
    codex.trust_hooks()
    codex.stop()
    assert ("ask you to trust" in machine.spawn("install", "--yes", *CODEX).out) == bool(flags) == bool(verify())
    assert [hook["trustStatus"] for hook in codex.hooks()] == ["modified" if flags else "trusted", "trusted"] * 3
    if flags:
        assert machine.run("config", "max_tokens").out.strip() == "900"
        codex.trust_hooks()
    codex.turn(RULE)
    codex.compact()
    codex.turn("go on")
    assert RULE in codex.resumed[0].partition("[Uncompact]")[2]
