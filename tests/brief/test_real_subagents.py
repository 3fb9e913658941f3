"""Subagents, proved against the real Claude Code."""

from support.client import after_a_pause, say, use
from support.conversation import ERRAND, GOAL, PIN, RULE, begin, install, request_after_compaction


def delegate(client, *replies):
    """Have a subagent give these replies to the errand. Returns its requests."""
    before = len(client.requests)
    call = use("Agent", description="Errand", prompt=ERRAND, subagent_type="general-purpose", run_in_background=False)
    client.turn("go on", after_a_pause(call), *replies, say("The errand is done."), say("So I hear."))
    return client.requests[before + 1 : -1]


def test_a_subagent_starts_with_the_pins_and_rules_but_not_the_parents_task(machine, client, either_install):
    machine.spawn("pin", PIN)
    begin(client)
    [request] = delegate(client)
    assert request.count(ERRAND) == request.count(PIN) == request.count(RULE) == 1
    assert GOAL not in request


def test_a_subagent_that_compacts_gets_the_rules_and_its_own_task_and_work(machine, client):
    install(machine)
    machine.spawn("pin", PIN)
    begin(client)
    write = use("Write", file_path=str(machine.project / "callers.txt"), content="none\n")
    requests = delegate(client, write, use("Bash", command="true"), after_a_pause(use("Bash", True, command="true")))

    [request] = client.resumed
    assert request in requests
    brief = request.partition("[Uncompact]")[2]
    for words in (ERRAND, PIN, RULE, "callers.txt"):
        assert words in brief
    assert GOAL not in request


def test_the_parents_brief_counts_its_subagents_edits(machine, client):
    install(machine)
    machine.configure(sections=["goal", "work"])  # the map would name the new file too
    begin(client)
    delegate(client, use("Write", file_path=str(machine.project / "callers.txt"), content="none\n"))
    assert "callers.txt" not in client.requests[-1]

    request = request_after_compaction(client)
    assert "callers.txt" in request.partition("[Uncompact]")[2].partition("recall WORDS")[0]
    assert ERRAND not in request
