"""The permission rule for `recall`, proved against the real Claude Code."""

import sys

import pytest
from support.client import MODEL, say, use
from support.conversation import GOAL, install, recall

REPORT = "echo the spooler listens on port $((7000 + 431)); echo all done"  # the brief quotes only the last line


@pytest.mark.parametrize(("flags", "questions"), [([], 0), (["--no-allow-recall"], 1)])
def test_recall_runs_without_a_question_unless_the_rule_was_left_out(machine, client, flags, questions):
    install(machine, *flags)
    client.turn(GOAL, use("Bash", command=REPORT), say("Seen."))
    client.turn("/compact")
    client.questions.clear()

    client.turn("Which port was it?", recall("spooler port"), say("Found."))
    assert "7431" not in client.resumed[0] and "the spooler listens on port 7431" in client.requests[-1]
    assert len(client.questions) == questions


def test_a_headless_job_in_a_fresh_clone_can_use_recall_once_it_has_installed(machine, client):
    install(machine, "--scope", "project")
    (machine.project / ".claude/settings.local.json").unlink()  # which is never committed
    vendored = [sys.executable, ".claude/uncompact.pyz", "install", "--scope", "project", "--yes"]
    assert machine.spawn(command=vendored).status == 0
    client.script = [use("Bash", command=REPORT), use("Bash", True, command="echo"), recall("spooler port"), say("Ok.")]
    client.command("-p", GOAL, *MODEL, "--allowedTools", "Bash(echo *)")
    assert "7431" not in client.resumed[0] and "the spooler listens on port 7431" in client.requests[-1]
