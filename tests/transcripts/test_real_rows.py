"""The rows that the pinned and the old Claude Code really write."""

import pytest
from support.client import after_a_pause, say, together, use
from support.conversation import GOAL, RULE
from support.machine import eventually


@pytest.mark.real_client
@pytest.mark.parametrize("fixture", ["client", "old_client"])
def test_a_compacted_session_with_parallel_calls_is_read(machine, request, fixture):
    client = request.getfixturevalue(fixture)
    names = ["ledger_reader.py", "ledger_writer.py"]
    writes = [use("Write", file_path=str(machine.project / name), content="pass\n") for name in names]
    client.turn(GOAL, after_a_pause(together(say("Both at once."), *writes), 0.1), say("Written."))
    assert len(client.requests) == 2
    client.turn(RULE)
    client.turn("/compact")
    client.turn("go on", say("Going on."))
    assert len(client.summaries) == len(client.resumed) == 1

    [transcript] = machine.home.glob(f".claude/projects/*/{client.session_id}.jsonl")
    eventually(lambda: b"Going on." in transcript.read_bytes())
    brief = machine.run("dry-run", "--sections", "goal,rules,work,said", "--transcript", transcript).out
    for fact in (GOAL, RULE, *names):
        assert fact in brief
