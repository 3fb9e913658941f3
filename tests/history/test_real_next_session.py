"""A new session, /clear, an accepted plan and a resumed session, proved against the real Claude Code."""

import re
import time

import pytest
from support.client import after_a_pause, real_client, say, use
from support.conversation import (
    GOAL,
    NO_PUSH,
    OTHER_GOAL,
    PIN,
    RULE,
    assert_has_nothing,
    begin,
    install,
    next_request,
    request_after_compaction,
)
from support.machine import eventually

# A new session and /clear


def test_a_new_session_and_a_clear_get_the_pins_and_nothing_else(machine, client, either_install):
    machine.run("pin", PIN)
    begin(client)
    assert client.requests[0].count(PIN) == 1

    client.turn("/clear")
    after_clear = [next_request(client), request_after_compaction(client)]
    client.start()
    for request in (*after_clear, next_request(client)):
        assert request.count(PIN) == 1 and GOAL not in request and RULE not in request


def test_two_clients_in_one_folder_never_get_each_others_words(machine, client, outer_environment):
    install(machine)
    machine.configure(carry_over=True)
    with real_client(machine, outer_environment) as other:
        client.turn(f"{GOAL} {RULE}")
        assert_has_nothing(next_request(other))
        other.turn(OTHER_GOAL)
        client.turn("/clear")
        other.turn("/clear")
        first, second = next_request(client), next_request(other)
    assert GOAL in first and OTHER_GOAL not in first
    assert OTHER_GOAL in second and GOAL not in second and RULE not in second


# What was brought back stays


@pytest.mark.parametrize("way", ["resume", "carry_over"])
def test_what_was_brought_back_outlives_a_compaction_and_binds_the_guard(machine, client, way):
    remote = machine.folder / "remote.git"
    machine.commit({"ledger.py": "pass\n"})
    machine.git("init", "-q", "--bare", remote)
    machine.git("remote", "add", "origin", remote)
    install(machine, "--guard")
    machine.configure(carry_over=way == "carry_over")
    client.start("--allowedTools", "Bash")
    for prompt in (GOAL, NO_PUSH, "/clear", "/uncompact:resume" if way == "resume" else "go on"):
        client.turn(prompt)
    assert client.requests[-1].count(GOAL) == client.requests[-1].count(NO_PUSH) == 1

    client.turn("/compact")
    client.turn("Tidy the imports.", after_a_pause(use("Bash", command="git push origin main")), say("Not pushed."))
    assert client.resumed[0].count(GOAL) == client.resumed[0].count(NO_PUSH) == 1
    assert NO_PUSH in client.requests[-1].partition("Uncompact held this call once")[2]
    assert not machine.git("ls-remote", remote)


def test_sessions_shows_the_title_and_a_forks_parent_and_resume_finds_the_title(machine, client):
    install(machine)
    begin(client)
    parent = client.session_id
    client.turn("/rename aardvark")
    client.start("--resume", parent, "--fork-session")
    client.turn(OTHER_GOAL)
    fork = client.session_id
    client.turn("/rename basilisk")
    client.start()
    client.turn("/uncompact:resume basilisk")
    assert f"From session {fork}" in client.requests[-1] and OTHER_GOAL in client.requests[-1]

    sessions = {session["id"]: session for session in machine.run("sessions", "--json").json}
    assert [sessions[parent][field] for field in ("title", "parent")] == ["aardvark", ""]
    assert [sessions[fork][field] for field in ("title", "parent", "task")] == ["basilisk", parent, OTHER_GOAL]


# A plan accepted with "clear context"


def write_plan(request):
    return use("Write", file_path=re.search(r"/\S+/plans/\S+\.md", request)[0], content="Copy the rows in batches.\n")


def accept_with_clear_context(client, terminal):
    """Choose the dialog's first option, and give the next request. It ignores keys for a moment after it opens."""
    eventually(lambda: b"proceed?" in terminal.output)
    planning_requests = len(client.requests)

    def accepted():
        terminal.press("1")
        time.sleep(0.3)
        return len(client.requests) > planning_requests

    eventually(accepted)
    return client.requests[planning_requests]


def test_a_plan_accepted_with_clear_context_gets_the_words_in_its_first_request_and_keeps_them(machine, client):
    install(machine)
    machine.write(".claude/settings.json", {"showClearContextOnPlanAccept": True})
    client.script = [write_plan, use("ExitPlanMode"), say("Copied.")]
    with client.terminal("--permission-mode", "plan", f"{GOAL} {RULE}") as terminal:
        first_request = accept_with_clear_context(client, terminal)
        folder = machine.home / ".claude/projects"
        [heir] = eventually(lambda: [path for path in folder.glob("*/*.jsonl") if b'"Copied."' in path.read_bytes()])
    assert "Copy the rows in batches." in first_request and "which the user then approved" in first_request
    assert GOAL in first_request and RULE in first_request

    [planning] = set(heir.parent.glob("*.jsonl")) - {heir}
    assert not re.search("sent back|refused", first_request + machine.run("resume", planning.stem).out)

    client.start("--resume", heir.stem)
    request = request_after_compaction(client)
    assert GOAL in request and RULE in request


def test_a_plan_really_rejected_and_then_cleared_gives_nothing(machine, client):
    install(machine)
    client.start("--permission-mode", "plan")
    client.turn(f"{GOAL} {RULE}", write_plan, use("ExitPlanMode"), say("I will wait."), permit=False)
    assert [question["tool_name"] for question in client.questions] == ["ExitPlanMode"]

    client.turn("/clear")
    assert_has_nothing(next_request(client))
