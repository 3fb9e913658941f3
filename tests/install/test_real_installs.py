"""Every way of installing, proved against the real Claude Code."""

import json
import re

import pytest
from support.client import say, use
from support.machine import DATA

GOAL = "Move the invoices to the new ledger tables."
RULE = "Never edit anything under legacy/."


def test_facts_reach_the_model_once_after_a_manual_and_two_automatic_compactions(machine, client):
    machine.spawn("install", "--yes")
    client.turn(
        GOAL,
        use("Write", file_path=str(machine.project / "ledger_writer.py"), content="pass\n"),
        use("TaskCreate", subject="Backfill the credit notes", description="All years"),
        say("Begun."),
    )
    client.turn(RULE)
    client.turn("Convert the refund report next.")
    client.turn("/compact")
    idle = [use("Bash", command="true")] * 4
    client.turn("go on", use("Bash", True, command="true"), *idle, use("Bash", True, command="true"), say("Converted."))

    assert len(client.resumed) == 3
    for request in client.resumed:
        assert request.count("[Uncompact]") == 1
        brief = request.partition("[Uncompact]")[2].partition("recall WORDS")[0]
        for fact in (GOAL, RULE, "Convert the refund report next.", "Backfill the credit notes", "ledger_writer.py"):
            assert fact in brief
        assert request.count(RULE) == request.count(GOAL) == 1
    assert all("word for word" in summary for summary in client.summaries)
    assert len(machine.run("snapshots", "--json").json) == 3


@pytest.mark.parametrize("ways", ["user", "project", "local", "plugin", "plugin user", "plugin user project local"])
def test_each_install_injects_once_and_its_recall_command_works(machine, client, ways):
    for way in ways.split():
        if way == "plugin":
            client.install_plugin()
        else:
            machine.spawn("install", "--yes", "--scope", way)
    verified = machine.spawn("verify-install")
    assert verified.status == 0 and all(way in verified.out for way in ways.split()), verified.out

    def recall(request):
        return use("Bash", command=re.search(r"`([^`]+) WORDS`", request)[1] + " spooler port")

    client.turn(GOAL, use("Bash", command="echo the spooler listens on port $((7000 + 431))"), say("Seen."))
    client.turn(RULE)
    client.turn("/compact")
    client.turn("Which port was it?", recall, say("Found."))

    [request] = client.resumed
    assert request.count("[Uncompact]") == request.count(RULE) == 1
    assert "7431" not in request and "the spooler listens on port 7431" in client.requests[-1]
    assert len(machine.run("snapshots", "--json").json) == 1


def test_the_plugins_skill_shows_a_snapshot(machine, client):
    client.install_plugin()

    def show(request):
        return use("Bash", command=re.search(r"python3 \S.* snapshots show", request)[0])

    client.turn(GOAL)
    client.turn("/compact")
    client.turn("/uncompact:before-compact", show, say("There it is."))
    assert client.requests[-1].count(GOAL) > client.requests[-2].count(GOAL)


def test_strict_mode_refuses_one_manual_compaction_and_no_automatic_one(machine, client):
    machine.spawn("install", "--yes")
    machine.configure(strict=True, max_tokens=200)
    client.turn(GOAL)
    client.turn("\n".join(f"Never rename the column legacy_{number}." for number in range(30)))
    client.turn("go on", use("Bash", True, command="true"), say("Done."))
    assert len(client.summaries) == 1

    assert "would not fit in the brief" in client.turn("/compact")
    assert len(client.summaries) == 1
    client.turn("/compact")
    assert len(client.summaries) == 2


def test_a_deleted_program_does_not_block_compaction(machine, client):
    machine.spawn("install", "--yes")
    machine.store.with_name("uncompact.pyz").unlink()
    client.turn(GOAL)
    assert "Uncompact could not start" in client.turn("/compact")
    assert len(client.summaries) == 1


DENYING = {"permissions": {"deny": ["Bash(touch:*)"]}}


def assert_brief_arrives_and_denial_holds(machine, client):
    client.turn(GOAL, use("Bash", command="touch forbidden"), use("Bash", command="mkdir allowed"), say("Tried."))
    assert (machine.project / "allowed").exists() and not (machine.project / "forbidden").exists()
    client.turn(RULE)
    client.turn("/compact")
    client.turn("go on")
    [request] = client.resumed
    assert request.count("[Uncompact]") == 1 and GOAL in request and RULE in request


@pytest.fixture(params=["client", "old_client"])
def any_client(request):
    return request.getfixturevalue(request.param)


@pytest.mark.real_client
@pytest.mark.parametrize("way", ["user", "project", "local", "plugin"])
def test_the_brief_arrives_with_the_users_own_settings_in_force(machine, any_client, way):
    shared = {"project": ".claude/settings.json", "local": ".claude/settings.local.json"}
    machine.write(shared.get(way, machine.settings), DENYING)
    if way == "plugin":
        any_client.install_plugin()
    else:
        assert machine.spawn("install", "--yes", "--guard", "--scope", way).status == 0
    assert_brief_arrives_and_denial_holds(machine, any_client)
    any_client.turn("/uncompact:pin Amounts are whole cents.")
    assert machine.run("pin", "--json").json == [{"number": 1, "text": "Amounts are whole cents."}]


def test_installing_again_makes_an_old_client_read_the_settings_of_release_1_1(machine, old_client):
    settings = json.loads((DATA / "format-1.1/settings.json").read_bytes())
    machine.write(machine.settings, {**settings, **DENYING})
    assert machine.spawn("install", "--yes").status == 0
    assert_brief_arrives_and_denial_holds(machine, old_client)
