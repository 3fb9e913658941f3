"""Forks, proved against the real Claude Code."""

from support.client import say, use
from support.conversation import (
    GOAL,
    OTHER_GOAL,
    RULE,
    assert_has_the_words_once,
    install,
    recall,
    request_after_compaction,
)


def test_a_fork_reaches_back_through_two_sessions_but_not_past_the_fork(machine, client):
    install(machine)
    client.turn(GOAL, use("Bash", command="echo the spooler listens on port $((7000 + 431))"), say("Seen."))
    client.turn(RULE)
    client.turn("/compact")
    original = client.session_id

    client.start("--resume", original, "--fork-session")
    client.turn("Convert the refund report next.")
    client.turn("/compact")
    fork = client.session_id

    client.start("--resume", original)
    client.turn(OTHER_GOAL)

    client.start("--resume", fork, "--fork-session")
    client.turn("Keep the old report's column order.")
    request = request_after_compaction(client)
    assert len({original, fork, client.session_id}) == 3
    assert_has_the_words_once(request)
    assert request.count("Convert the refund report next.") == 1
    assert OTHER_GOAL not in request and "7431" not in request

    client.turn("Which port was it?", recall("spooler port"), say("Found."))
    assert "the spooler listens on port 7431" in client.requests[-1]


def test_a_fork_whose_earlier_file_is_gone_keeps_its_own_words(machine, client):
    install(machine)
    client.turn(GOAL)
    client.turn("/compact")
    [original] = machine.home.glob(f".claude/projects/*/{client.session_id}.jsonl")
    client.start("--resume", client.session_id, "--fork-session")
    client.turn(RULE)
    original.unlink()

    request = request_after_compaction(client)
    assert RULE in request and GOAL not in request
