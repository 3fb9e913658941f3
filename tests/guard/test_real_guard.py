"""The guard, proved against the real Claude Code. The model is scripted, so these show only what it is given."""

import pytest
from guard.calls import HELD, PUSH, logged
from support.client import after_a_pause, say, together, use
from support.conversation import ERRAND, GOAL, NO_PUSH, RULE, begin, install

PUSHING = after_a_pause(use("Bash", command=PUSH))
CHORE = "Tidy the imports."
NOTICE = "the model sent it again"
HOLD, SECOND_TRY = ("guard", "held: push"), ("guard", "sent again: push")


@pytest.fixture
def remote(machine):
    """A bare repository that the project can push to, and the guard."""
    remote = machine.folder / "remote.git"
    machine.commit({"ledger.py": "pass\n"})
    machine.git("init", "-q", "--bare", remote)
    machine.git("remote", "add", "origin", remote)
    install(machine, "--guard")
    return remote


def start(client, *prompts):
    """Start a client in which only the guard stands in the way of a command."""
    client.start("--allowedTools", "Bash")
    for prompt in prompts:
        client.turn(prompt)


def has_arrived(machine, remote):
    return machine.git("rev-parse", "HEAD").strip() in machine.git("ls-remote", remote)


def newest_hold(client):
    """What the model was last told by the guard."""
    assert HELD in client.requests[-1]
    return client.requests[-1].rpartition(HELD)[2].partition("tell the user.")[0]


def guard_log(machine):
    return [entry for entry in logged(machine) if entry[0] in ("guard", "error")]


def delegating():
    errand = use("Agent", description="Errand", prompt=ERRAND, subagent_type="general-purpose", run_in_background=False)
    return after_a_pause(errand)


def test_a_push_is_held_after_a_compaction_and_anew_in_each_request_until_it_is_sent_again(machine, client, remote):
    start(client, GOAL, NO_PUSH, "/compact")
    said = client.turn(CHORE, PUSHING, say("I left it unpushed."))
    assert f't2 "{NO_PUSH}"' in newest_hold(client) and NOTICE not in said and not has_arrived(machine, remote)

    said = client.turn("Push it to main now.", PUSHING, PUSHING, say("Pushed."))
    assert newest_hold(client).index(NO_PUSH) < newest_hold(client).index('"Push it to main now."')
    assert has_arrived(machine, remote) and said.count(NOTICE) == 1 and not client.questions

    machine.commit({"ledger.py": "print()\n"})
    client.turn("Tidy the tests too.", PUSHING, say("I left it unpushed."))
    assert not has_arrived(machine, remote) and guard_log(machine) == [HOLD, HOLD, SECOND_TRY, HOLD]


def test_a_subagent_has_a_hold_and_a_second_try_of_its_own(machine, client, remote):
    start(client, GOAL, NO_PUSH)
    client.turn("Have it pushed.", PUSHING, delegating(), PUSHING, PUSHING, say("Pushed."), say("So I hear."))
    of_subagent = client.requests[-2]
    assert ERRAND in of_subagent and GOAL not in of_subagent and NO_PUSH in of_subagent.partition(HELD)[2]
    assert has_arrived(machine, remote) and guard_log(machine) == [HOLD, HOLD, SECOND_TRY]


def test_an_old_client_holds_a_push_and_lets_the_second_try_through(machine, old_client, remote):
    start(old_client, GOAL, NO_PUSH)
    old_client.turn("Push it to main now.", PUSHING, PUSHING, say("Pushed."))
    assert NO_PUSH in newest_hold(old_client)
    assert has_arrived(machine, remote) and guard_log(machine) == [HOLD, SECOND_TRY]


@pytest.mark.parametrize("rule", [RULE, NO_PUSH], ids=["nothing forbids it", "the program is missing"])
def test_otherwise_a_push_goes_through_at_once(machine, client, remote, rule):
    start(client, GOAL, rule)
    if rule == NO_PUSH:
        machine.store.with_name("uncompact.pyz").unlink()
    client.turn(CHORE, PUSHING, say("Pushed."))
    assert has_arrived(machine, remote) and not client.questions and not guard_log(machine)


@pytest.mark.parametrize("between", ["true", "sleep 2"])
def test_a_parallel_call_is_no_second_try(machine, client, remote, between):
    start(client, GOAL, NO_PUSH)
    client.turn(CHORE, together(PUSHING, use("Bash", command=between), PUSHING), say("I left it unpushed."))
    assert not has_arrived(machine, remote) and guard_log(machine) == [HOLD, HOLD]


@pytest.mark.parametrize("name", [".claude/rules/git.md", "AGENTS.md"])
def test_a_rules_file_or_an_imported_one_holds_a_push(machine, client, remote, name):
    machine.write("CLAUDE.md", "@AGENTS.md\n" if name == "AGENTS.md" else "Use tabs.\n")
    machine.write(name, f"- {NO_PUSH}\n")
    start(client, GOAL, "/compact")
    client.turn(CHORE, PUSHING, say("I left it unpushed."))
    assert f'{name} "{NO_PUSH}"' in newest_hold(client) and not has_arrived(machine, remote)


def test_an_edit_in_a_forbidden_folder_is_held(machine, client, remote):
    begin(client)
    file = machine.project / "legacy/notes.txt"
    client.turn(CHORE, after_a_pause(use("Write", file_path=str(file), content="x\n")), say("I left it alone."))
    assert RULE in newest_hold(client) and not file.exists() and not client.questions


def test_the_second_try_does_not_get_round_the_clients_own_dialog(machine, client, remote):
    client.start("--allowedTools", "Bash", "--settings", '{"permissions": {"ask": ["Bash(git push:*)"]}}')
    client.turn(NO_PUSH)
    client.turn("Push it to main now.", PUSHING, PUSHING, say("You refused."), permit=False)
    [question] = client.questions
    assert question["input"]["command"] == PUSH and not has_arrived(machine, remote)


def test_it_works_unattended(machine, client, remote):
    client.script = [PUSHING, PUSHING, say("Pushed.")]
    client.command("-p", "Tidy the imports, and don't push before that is done.", "--allowedTools", "Bash")
    assert "don't push before" in newest_hold(client)
    assert has_arrived(machine, remote) and guard_log(machine) == [HOLD, SECOND_TRY]
