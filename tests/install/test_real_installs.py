"""Every way of installing, proved against the real Claude Code."""

import os
import re
import time

import pytest
from support.client import say, use
from support.conversation import GOAL, PIN, RULE, begin, install, recall, request_after_compaction
from support.installs import SCOPES, add_worktree, amend, read, settings_of
from support.machine import DATA, eventually

DENYING = {"deny": ["Bash(touch:*)"]}


@pytest.fixture(params=["client", "old_client"])
def any_client(request):
    return request.getfixturevalue(request.param)


def set_up(machine, client, way, *flags):
    if way == "plugin":
        client.install_plugin()
    else:
        install(machine, "--scope", way, *flags)


def assert_one_brief(request):
    assert request.count("[Uncompact]") == request.count(RULE) == request.count(GOAL) == 1


@pytest.mark.real_client
@pytest.mark.parametrize("way", [*SCOPES, "plugin", "format-1.1", "format-2"])
def test_a_new_or_upgraded_install_gives_the_brief_with_the_users_own_settings_in_force(machine, any_client, way):
    is_upgrade, path = way.startswith("format"), settings_of(machine, way if way in SCOPES else "user")
    for stored in (machine.settings, machine.store, machine.pins) if is_upgrade else ():
        machine.write(stored, (DATA / way / stored.name).read_bytes())
    machine.write(path, {**(read(path) if is_upgrade else {}), "permissions": DENYING})
    set_up(machine, any_client, "user" if is_upgrade else way, "--guard")
    any_client.turn(GOAL, use("Bash", command="touch forbidden"), use("Bash", command="mkdir allowed"), say("Tried."))
    assert (machine.project / "allowed").exists() and not (machine.project / "forbidden").exists()
    any_client.turn(RULE)
    assert_one_brief(request_after_compaction(any_client))
    any_client.turn(f"/uncompact:pin {PIN}")
    assert machine.run("pin", "--json").json == [{"number": 1, "text": PIN}]
    verified = machine.spawn("verify-install")
    assert verified.status == 0, verified.out
    assert "/home/dev" not in path.read_text("utf-8")


def test_facts_reach_the_model_once_after_a_manual_and_two_automatic_compactions(machine, client):
    install(machine)
    written = use("Write", file_path=str(machine.project / "ledger_writer.py"), content="pass\n")
    client.turn(GOAL, written, use("TaskCreate", subject="Backfill the credit notes", description="All"), say("Begun."))
    client.turn(RULE)
    client.turn("/compact")
    idle = [use("Bash", command="true")] * 4
    client.turn("go on", use("Bash", True, command="true"), *idle, use("Bash", True, command="true"), say("Converted."))
    assert len(client.resumed) == len(machine.run("snapshots", "--json").json) == 3
    for request in client.resumed:
        assert_one_brief(request)
        brief = request.partition("[Uncompact]")[2].partition("recall WORDS")[0]
        assert "Backfill the credit notes" in brief and "ledger_writer.py" in brief


@pytest.mark.parametrize("start", ["root", "subfolder", "worktree", "user settings only"])
def test_all_installs_together_give_one_brief_however_the_client_was_started(machine, client, start):
    folders = {"worktree": add_worktree(machine), "subfolder": machine.project / "src"}
    for way in ("plugin", *SCOPES):
        set_up(machine, client, way)
    machine.project = folders.get(start, machine.project)
    if start == "user settings only":
        client.start("--setting-sources", "user")
    begin(client)
    assert_one_brief(request_after_compaction(client))
    assert len(machine.run("snapshots", "--json").json) == 1


@pytest.mark.parametrize("way", [*SCOPES, "plugin"])
def test_the_model_runs_the_briefs_recall_without_asking(machine, client, monkeypatch, way):
    client.environment["XDG_DATA_HOME"] = str(machine.home / "Application Support")
    monkeypatch.setenv("XDG_DATA_HOME", client.environment["XDG_DATA_HOME"])
    set_up(machine, client, way)
    if way == "plugin":
        rule = re.search(r"Bash\(.*\)", machine.spawn("verify-install").out)[0]
        amend(machine, machine.settings, permissions={"allow": [rule]})
    client.turn(GOAL, say("The spooler listens on 7431."))
    client.turn(RULE)
    client.turn("Port the mailer.")
    client.turn("/compact")
    client.turn("Which port was it?", recall("spooler"), say("Found."))
    assert "7431" not in client.resumed[0] and "listens on 7431" in client.requests[-1]
    assert not client.questions


def test_verify_install_notices_settings_that_the_client_ignores(machine, client):
    install(machine)
    for days, code in (("30", 1), (30, 0)):
        amend(machine, machine.settings, cleanupPeriodDays=days)
        for path in (machine.settings, machine.store.with_name("uncompact.pyz")):
            os.utime(path, (time.time() - 60,) * 2)
        client.start()
        client.turn(GOAL)
        eventually(lambda: list(machine.home.glob(f".claude/projects/*/{client.session_id}.jsonl")))
        assert machine.spawn("verify-install").status == code


def test_the_plugins_skill_shows_a_snapshot(machine, client):
    def show(request):
        return use("Bash", command=re.search(r"python3 \S.* snapshots show", request)[0])

    client.install_plugin()
    client.turn(GOAL)
    client.turn("/compact")
    client.turn("/uncompact:before-compact", show, say("There it is."))
    assert client.requests[-1].count(GOAL) > client.requests[-2].count(GOAL)


def test_strict_mode_refuses_one_manual_compaction_and_no_automatic_one(machine, client):
    install(machine)
    machine.configure(strict=True, max_tokens=200)
    client.turn(GOAL)
    client.turn("\n".join(f"Never rename the column legacy_{number}." for number in range(30)))
    client.turn("go on", use("Bash", True, command="true"), say("Done."))
    assert "would not fit" in client.turn("/compact") and len(client.summaries) == 1
    client.turn("/compact")
    assert len(client.summaries) == 2


def test_a_deleted_program_does_not_block_compaction(machine, client):
    install(machine)
    machine.store.with_name("uncompact.pyz").unlink()
    client.turn(GOAL)
    assert "Uncompact could not start" in client.turn("/compact") and len(client.summaries) == 1
