"""What a subagent is told, and what its parent is told of it."""

import pytest
from support.briefs import record, work
from support.rows import Chat, opened
from support.saved import Saved

from uncompact import estimate_tokens

RULE, TASK, PIN = "Never skip a job.", "Port the mailer to Redis.", "Always lint."


def at_start(machine, chat):
    outcome = machine.hook("SubagentStart", machine.transcript(chat), agent_id="a1")
    return outcome.out and outcome.context


def subagent(machine, parent, agent, chat):
    for row in chat.rows:
        row.update(isSidechain=True, agentId=agent)
    machine.write(parent.path.with_suffix("") / f"subagents/agent-{agent}.jsonl", chat.data())


def test_it_starts_with_the_pins_rules_and_refusals_which_are_not_its_task(machine):
    machine.run("pin", PIN)
    chat = opened().turn(RULE).refuse("Bash", {"command": "rm -r out"}, "hours of renders")
    chat.answer("Which broker?", "Kafka").user(TASK).todos(Drain="pending")
    outcome = machine.hook("SubagentStart", machine.transcript(chat), agent_id="a1")
    brief = outcome.context
    assert outcome.json == {"hookSpecificOutput": {"hookEventName": "SubagentStart", "additionalContext": brief}}
    assert record(brief) == [f"t2 {RULE}", "t2 refused `rm -r out`: hours of renders"] and PIN in brief
    assert "not your task" in brief and "## " not in brief and not machine.snapshots.exists()


def placed(message):
    """Sessions with a message as their first prompt, as a later one, and as their latest."""
    return {
        "first": Chat().turn(message).filler(1),
        "between": opened().turn(message).filler(1),
        "latest": opened().user(message),
        "before a yes": opened().turn(message, "Shall I?").user("yes"),
    }


@pytest.mark.parametrize(
    "words",
    [
        RULE,
        "Don't change anything in db/.",
        "Always run the linter.",
        "The tests run with .venv/bin/pytest here.",
        "The staging database listens on port 6390.",
    ],
)
def test_it_gets_the_rules_and_facts_of_every_prompt_without_the_request(machine, words):
    briefs = {place: at_start(machine, chat) for place, chat in placed(f"{TASK} {words}").items()}
    assert [place for place, brief in briefs.items() if words not in brief] == []
    assert {place for place, brief in briefs.items() if "mailer" in brief} <= {"between"}


@pytest.mark.parametrize(
    ("opening", "is_given"),
    [
        ("Make sure the importer reads gzip feeds.", False),
        ("The importer must read gzip feeds.", False),
        ("Use gzip instead of zip in the importer.", False),
        ("Keep going until the importer reads gzip feeds.", False),
        ("Never edit anything under legacy/.", True),
        ("Don't change anything in db/.", True),
    ],
)
def test_it_gets_the_opening_of_the_first_or_latest_request_only_if_that_forbids(machine, opening, is_given):
    chats = [chat for place, chat in placed(opening).items() if place != "between"]
    assert [opening in at_start(machine, chat) for chat in chats] == [is_given] * 3


@pytest.mark.parametrize("message", ["{} " + TASK, TASK + " {}"])
@pytest.mark.parametrize(
    "change",
    [
        "Forget what I said about dependencies.",
        "You can add a dependency now.",
        "No, that's wrong. A new dependency is fine.",
    ],
)
def test_it_never_gets_a_rule_without_the_latest_prompts_change_to_it(machine, change, message):
    chat = opened().turn(RULE).turn("Never add a dependency.").filler(1).user(message.format(change))
    brief = at_start(machine, chat)
    assert RULE in brief and "mailer" not in brief
    assert "Never add a dependency." not in brief or change.split(". ")[-1] in brief


def test_a_permission_in_the_parents_request_is_not_passed_on(machine):
    brief = at_start(machine, opened().turn(RULE).user(f"{TASK} You can push to main."))
    assert RULE in brief and "push" not in brief


def test_of_many_rules_it_starts_with_400_tokens_and_gets_all_when_it_compacts(machine):
    machine.run("pin", PIN)
    chat = opened()
    for number in range(60):
        chat.turn(f"Never rename column_{number} of the orders table.")
    start = at_start(machine, chat)
    assert 300 < estimate_tokens(start) <= 400 and PIN in start
    assert machine.hook("SessionStart", machine.transcript(chat), agent_id="a1").context.count("Never rename") == 60


def test_with_nothing_to_keep_to_it_gets_nothing_and_with_no_transcript_the_pins(machine):
    assert at_start(machine, opened()) == ""
    machine.run("pin", PIN)
    assert PIN in machine.hook("SubagentStart", machine.folder / "gone.jsonl", agent_id="a1").context


def test_when_it_compacts_it_gets_the_rules_and_its_own_task_and_work(machine):
    parent = Saved(machine, "parent").turn("Replace the cron jobs.").turn(RULE).user(TASK)
    own = Chat(machine.project).user("Find out why the exporter hangs.").edit("export.py")
    subagent(machine, parent, "a1", own.shell("pytest", "FAILED test_export.py::test_big", 1))
    subagent(machine, parent, "a2", Chat(machine.project).user("Count the widgets.").edit("widgets.py"))
    assert machine.hook("PreCompact", parent.save(), agent_id="a1") == (0, "", "") and machine.detached == []
    brief = machine.hook("SessionStart", parent.path, agent_id="a1").context
    assert record(brief) == [f"t2 {RULE}"] and "widgets" not in brief and not machine.snapshots.exists()
    assert all(words in str(work(brief)) for words in ("why the exporter hangs", "edited export.py", "test_big"))


def test_the_parents_brief_has_its_edits_but_not_its_commands_or_its_task(machine):
    parent = Saved(machine, "parent").user(TASK)
    own = Chat(machine.project).user("Never touch the exporter's tests.").edit("export.py")
    subagent(machine, parent, "a1", own.shell("pytest", "FAILED test_export.py::test_big", 1))
    parent.call("Agent", {"prompt": "Look into it."}, result={"agentId": "a1", "status": "completed"})
    brief = machine.hook("SessionStart", parent.save()).context
    assert "export.py" in brief and "test_big" not in brief and "Never touch" not in brief
