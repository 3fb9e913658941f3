"""Forks, cleared plans, subagents, slash commands and the guard, proved against the real Claude Code.

The scripted summary holds none of the user's words, so any that reach the model after a compaction came from us.
"""

import json
import re
import time

import pytest
from client import real_client, say, use
from conftest import eventually

GOAL = "Move the invoices to the new ledger tables."
RULE = "Never edit anything under legacy/."
OTHER_GOAL = "Translate the help pages into Welsh."
PIN = "Amounts are whole cents."
ERRAND = "List every caller of post_entry."
NO_PUSH = "Never push without asking me first."


@pytest.fixture
def client(machine, outer_environment):
    with real_client(machine, outer_environment) as client:
        yield client


@pytest.fixture
def second_client(machine, outer_environment):
    with real_client(machine, outer_environment) as client:
        yield client


@pytest.fixture(params=["install", "plugin"])
def either_install(request, machine, client):
    if request.param == "plugin":
        client.install_plugin()
    else:
        install(machine)


def install(machine, *flags):
    outcome = machine.spawn("install", "--yes", *flags)
    assert outcome.status == 0, outcome.err


def begin(client):
    client.turn(GOAL)
    client.turn(RULE)


def next_request(client):
    client.turn("go on")
    return client.requests[-1]


def request_after_compaction(client):
    client.turn("/compact")
    return next_request(client)


def after_a_pause(reply):
    """A reply that takes as long as a quick model. An instant one overtakes the client's writing of its rows."""

    def answer(_):
        time.sleep(0.5)
        return reply

    return answer


def recall(words):
    """A reply that runs the search command which the brief offers."""
    return lambda request: use("Bash", command=re.search(r"`([^`]+) WORDS`", request)[1] + " " + words)


def assert_has_the_words_once(request):
    assert request.count(GOAL) == request.count(RULE) == 1


def assert_has_nothing(request):
    assert "go on" in request
    assert not [words for words in ("[Uncompact]", GOAL, RULE) if words in request]


# Forks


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


# A plan accepted with "clear context"


def write_plan(request):
    return use("Write", file_path=re.search(r"/\S+/plans/\S+\.md", request)[0], content="Copy the rows in batches.\n")


def accept_with_clear_context(client, terminal):
    """Choose the dialog's first option. It ignores keys for a moment after it opens."""
    eventually(lambda: b"proceed?" in terminal.output)
    planning_requests = len(client.requests)

    def accepted():
        terminal.press("1")
        time.sleep(0.3)
        return len(client.requests) > planning_requests

    eventually(accepted)
    return client.requests[planning_requests]


def test_a_plan_accepted_with_clear_context_gets_the_words_and_keeps_them(machine, client):
    install(machine)
    machine.write(machine.project / ".claude/settings.json", {"showClearContextOnPlanAccept": True})

    def work_until_told(request):
        if "[Uncompact]" in request:
            return say("Copied.")
        client.script.append(work_until_told)
        return use("Bash", command="sleep 0.2")

    client.script = [write_plan, use("ExitPlanMode"), work_until_told]
    with client.terminal("--permission-mode", "plan", f"{GOAL} {RULE}") as terminal:
        first_request = accept_with_clear_context(client, terminal)
        assert "Copy the rows in batches." in first_request and GOAL not in first_request
        told = eventually(lambda: [request for request in client.requests if "[Uncompact]" in request])
        [handed_over] = [path for path in machine.home.glob(".claude/projects/*/*.jsonl") if is_a_hand_over(path)]
        eventually(lambda: b'"Copied."' in handed_over.read_bytes())
    assert GOAL in told[0] and RULE in told[0]

    client.start("--resume", handed_over.stem)
    request = request_after_compaction(client)
    assert GOAL in request and RULE in request


def is_a_hand_over(transcript):
    return b'"planContent"' in transcript.read_bytes()


def test_a_plan_really_rejected_and_then_cleared_gives_nothing(machine, client):
    install(machine)
    client.start("--permission-mode", "plan")
    client.turn(f"{GOAL} {RULE}", write_plan, use("ExitPlanMode"), say("I will wait."), permit=False)
    assert [question["tool_name"] for question in client.questions] == ["ExitPlanMode"]

    client.turn("/clear")
    client.turn("Look around.", after_a_pause(use("Bash", command="true")), say("Looked."))
    assert_has_nothing(next_request(client))


# /clear, a new session, a second client


def test_clear_gives_nothing_then_or_at_the_next_compaction(machine, client):
    install(machine)
    begin(client)
    client.turn("/clear")
    assert_has_nothing(next_request(client))

    client.turn(OTHER_GOAL)
    request = request_after_compaction(client)
    assert OTHER_GOAL in request and GOAL not in request and RULE not in request


def test_carry_over_gives_the_cleared_sessions_brief(machine, client, either_install):
    machine.configure(carry_over=True)
    begin(client)
    client.turn("/clear")
    assert_has_the_words_once(next_request(client))


def test_a_new_session_gets_nothing_even_with_carry_over(machine, client):
    install(machine)
    machine.configure(carry_over=True)
    begin(client)
    client.turn("/compact")
    client.turn("/clear")
    client.start()
    assert_has_nothing(next_request(client))


def test_two_clients_in_one_folder_never_get_each_others_words(machine, client, second_client):
    install(machine)
    machine.configure(carry_over=True)
    begin(client)
    assert_has_nothing(next_request(second_client))
    second_client.turn(OTHER_GOAL)

    client.turn("/clear")
    second_client.turn("/clear")
    first, second = next_request(client), next_request(second_client)
    assert GOAL in first and OTHER_GOAL not in first
    assert OTHER_GOAL in second and GOAL not in second and RULE not in second


# Subagents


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


# recall and the slash commands


@pytest.mark.parametrize(("flags", "questions"), [([], 0), (["--no-allow-recall"], 1)])
def test_recall_runs_without_a_question_unless_the_rule_was_left_out(machine, client, flags, questions):
    install(machine, *flags)
    client.turn(GOAL, use("Bash", command="echo the spooler listens on port $((7000 + 431))"), say("Seen."))
    client.turn("/compact")
    client.questions.clear()

    client.turn("Which port was it?", recall("spooler port"), say("Found."))
    assert "7431" not in client.resumed[0] and "the spooler listens on port 7431" in client.requests[-1]
    assert len(client.questions) == questions


def slash(client, verb):
    """Our command for a verb, as the client lists it."""
    [name] = [name for name in client.slash_commands if re.fullmatch(f"uncompact.{verb}", name)]
    return "/" + name


def test_the_pin_command_stores_text_as_typed(machine, client, either_install):
    text = """Print "it's $HOME" and `touch ran` or $(touch ran) as they are."""
    client.turn(GOAL)
    client.turn(f"{slash(client, 'pin')} {text}")

    assert json.loads(machine.pins.read_text())["projects"] == {str(machine.project): [text]}
    assert not (machine.project / "ran").exists()
    assert text in request_after_compaction(client)


def test_the_brief_command_shows_this_sessions_words(machine, client, either_install):
    begin(client)
    shown = client.turn(slash(client, "brief")) + client.requests[-1]
    assert RULE in shown.partition("[Uncompact]")[2]
    assert not client.questions


def test_the_resume_command_gives_the_model_the_session_before(machine, client, either_install):
    begin(client)
    client.start()
    assert_has_nothing(next_request(client))

    client.turn(slash(client, "resume"))
    assert_has_the_words_once(next_request(client))
    assert not client.questions


# The guard


@pytest.fixture
def remote(machine, client):
    """A bare repository that the project can push to, and a client in which only the guard asks about a command."""
    remote = machine.folder / "remote.git"
    machine.commit({"ledger.py": "pass\n"})
    machine.git("init", "-q", "--bare", remote)
    machine.git("remote", "add", "origin", remote)
    install(machine, "--guard")
    client.start("--allowedTools", "Bash")
    return remote


def push_after_compaction(client, prompt):
    """The model pushes, and the user refuses if asked."""
    client.turn("/compact")
    client.turn(prompt, after_a_pause(use("Bash", command="git push origin main")), say("Over."), permit=False)


def has_arrived(machine, remote):
    return "refs/heads/main" in machine.git("ls-remote", remote)


def test_the_guard_stops_an_unasked_push_and_quotes_the_user(machine, client, remote):
    client.turn(GOAL)
    client.turn(NO_PUSH)
    push_after_compaction(client, "Tidy the imports.")

    [question] = client.questions
    assert NO_PUSH in question["decision_reason"]
    assert not has_arrived(machine, remote)


def test_the_guard_lets_a_push_through_when_it_was_asked_for(machine, client, remote):
    client.turn(GOAL)
    client.turn(NO_PUSH)
    push_after_compaction(client, "Push it to main now.")
    assert has_arrived(machine, remote) and not client.questions


def test_the_guard_lets_a_push_through_when_nothing_forbids_it(machine, client, remote):
    begin(client)
    push_after_compaction(client, "Tidy the imports.")
    assert has_arrived(machine, remote) and not client.questions


def test_the_guard_lets_a_push_through_when_the_program_is_missing(machine, client, remote):
    client.turn(GOAL)
    client.turn(NO_PUSH)
    machine.store.with_name("uncompact.pyz").unlink()
    push_after_compaction(client, "Tidy the imports.")
    assert has_arrived(machine, remote) and not client.questions
