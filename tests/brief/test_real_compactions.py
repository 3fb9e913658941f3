"""The comparison with the summary, and subagents, proved against the real Claude Code."""

import pytest
from support.client import after_a_pause, say, use
from support.conversation import ERRAND, GOAL, PIN, RULE, begin, install, request_after_compaction


@pytest.mark.parametrize(("version", "sees_summary"), [("client", True), ("old_client", False)])
@pytest.mark.real_client
def test_the_brief_holds_what_the_summary_dropped_and_on_an_old_client_more(machine, request, version, sees_summary):
    kept, dropped = "Our staging server is called heron.", "The relay listens on port 6390."
    client = request.getfixturevalue(version)
    answer = client.server.answer
    client.server.answer = lambda asked: answer(asked).replace("Things were done.", f"{kept} {RULE}")
    install(machine)
    begin(client)
    for prompt in (kept, dropped, "Port the mailer to the queue."):
        client.turn(prompt)
    before, _, rest = request_after_compaction(client).partition("[Uncompact]")
    brief, _, later = rest.partition("recall WORDS")
    assert kept in before + later and dropped not in before + later
    assert dropped in brief and RULE in brief and (kept not in brief) == sees_summary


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
