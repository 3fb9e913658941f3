"""What a subagent is told, and what its parent is told of it."""

import pytest
from support.briefs import record, work
from support.past import NEW, RULE, TASK
from support.rows import Chat, opened
from support.saved import Saved

import uncompact


@pytest.fixture
def new(machine, old):
    chat = Saved(machine, NEW).turn("Translate the invoices for the mailer.")
    chat.save()
    return chat


def compacted(machine, chat):
    machine.hook("PreCompact", chat.save())
    return machine.hook("SessionStart", chat.summarise().save())


def subagent(machine, parent, agent, chat):
    for row in chat.rows:
        row.update(isSidechain=True, agentId=agent)
    machine.write(parent.path.with_suffix("") / f"subagents/agent-{agent}.jsonl", chat.data())


def test_a_subagent_starts_with_the_pins_and_rules_and_never_the_parents_task(machine, old):
    machine.run("pin", "Always lint.")
    outcome = machine.hook("SubagentStart", old.todos(Drain="pending").save(), agent_id="a1")
    assert outcome.json == {
        "hookSpecificOutput": {"hookEventName": "SubagentStart", "additionalContext": outcome.context}
    }
    assert RULE in outcome.context and "Always lint." in outcome.context and not machine.snapshots.exists()
    assert not any(word in outcome.context for word in ("cron", "mailer", "Drain", "## Project"))


def test_a_rule_in_the_same_message_as_the_task_comes_without_it(machine):
    chat = Saved(machine, "parent").user(f"{TASK} {RULE}")
    brief = machine.hook("SubagentStart", chat.save(), agent_id="a1").context
    assert RULE in brief and "mailer" not in brief


def at_start(machine, chat):
    outcome = machine.hook("SubagentStart", machine.transcript(chat), agent_id="a1")
    return outcome.out and outcome.context


@pytest.mark.parametrize(
    "rule", ["Never edit the files in legacy/.", "Never edit anything under legacy/.", "Don't change anything in db/."]
)
def test_it_gets_a_rule_that_is_the_newest_longer_prompt(machine, rule):
    assert rule in at_start(machine, opened().turn(rule).user("go on"))


def test_it_gets_refusals_but_no_answers_and_no_way_to_search(machine):
    chat = opened().turn("Never skip a job in the queue.").refuse("Bash", {"command": "rm -r out"}, "hours of renders")
    chat.refuse("Bash", {"command": "rm -r tmp"}, "").answer("Which broker?", "Redis")
    brief = at_start(machine, chat.user("Port the mailer to the blue relay."))
    assert record(brief) == ['t2 "Never skip a job in the queue."', 't2 refused `rm -r out`: "hours of renders"']
    assert "main session" in brief and "To search" not in brief


@pytest.mark.parametrize(
    ("message", "fact"),
    [
        ("Never use the system Python. The tests run with .venv/bin/pytest here.", ".venv/bin/pytest"),
        ("Don't run pytest directly. Use .venv/bin/pytest.", ".venv/bin/pytest"),
        ("Never touch the live database. The staging one listens on port 6390.", "port 6390"),
    ],
)
def test_it_gets_the_facts_beside_a_rule(machine, message, fact):
    brief = at_start(machine, opened().turn(message).filler(2).user(TASK))
    assert message.split(". ")[0] in brief and fact in brief and "legend" not in brief


@pytest.mark.parametrize(
    "request_",
    [
        "Make sure the importer reads gzip feeds.",
        "The importer must read gzip feeds.",
        "Use gzip instead of zip in the importer.",
        "Keep going until the importer reads gzip feeds.",
    ],
)
def test_a_request_that_reads_like_a_rule_does_not_get_through(machine, request_):
    chats = {
        "first": Chat().turn(request_).turn(RULE).user(TASK),
        "newest": opened().turn(RULE).user(request_),
        "before a yes": opened().turn(RULE).turn(request_, "Shall I?").user("yes"),
    }
    briefs = {place: at_start(machine, chat) for place, chat in chats.items()}
    assert all(RULE in brief for brief in briefs.values())
    assert [place for place, brief in briefs.items() if "gzip" in brief] == []


@pytest.mark.parametrize(
    "change",
    [
        "Forget what I said about dependencies.",
        "You can add a dependency now.",
        "No, that's wrong. A new dependency is fine.",
    ],
)
def test_it_never_gets_a_rule_without_the_newest_prompts_change_to_it(machine, change):
    brief = at_start(machine, opened().turn(RULE).turn("Never add a dependency.").filler(1).user(f"{change} {TASK}"))
    assert "mailer" not in brief and RULE in brief
    assert "Never add a dependency." not in brief or change in brief


@pytest.mark.parametrize("permission", ["You can push to main.", "Feel free to delete the old tables."])
def test_a_permission_in_the_parents_request_is_not_passed_on(machine, permission):
    brief = at_start(machine, opened().turn(RULE).user(f"{TASK} {permission}"))
    assert RULE in brief and permission not in brief


def test_of_many_rules_it_starts_with_400_tokens_and_gets_more_when_it_compacts(machine, old):
    machine.run("pin", "Always lint.")
    for number in range(60):
        old.turn(f"Never rename column_{number} of the orders table.")
    start, later = (
        machine.hook(event, old.save(), agent_id="a1").context for event in ("SubagentStart", "SessionStart")
    )
    assert 300 < uncompact.estimate_tokens(start) <= 400 and "Always lint." in start
    assert later.count("Never rename") == 60


def test_with_nothing_to_keep_to_a_subagent_gets_nothing_and_with_no_transcript_the_pins(machine, new):
    assert machine.hook("SubagentStart", new.path, agent_id="a1") == (0, "", "")
    machine.run("pin", "Always lint.")
    assert "Always lint." in machine.hook("SubagentStart", machine.folder / "gone.jsonl", agent_id="a1").context


def test_a_subagent_that_compacts_gets_the_rules_and_its_own_task_and_place(machine, old):
    own = Chat(machine.project).user("Find out why the exporter hangs.").edit("export.py")
    subagent(machine, old, "a1", own.shell("pytest tests/test_export.py", "FAILED test_export.py::test_big", 1))
    subagent(machine, old, "a2", Chat(machine.project).user("Count the widgets.").edit("widgets.py"))
    assert machine.hook("PreCompact", old.path, agent_id="a1") == (0, "", "")
    brief = machine.hook("SessionStart", old.path, agent_id="a1").context
    assert RULE in brief and not any(word in brief for word in ("cron", "mailer", "widgets"))
    assert all(words in "\n".join(work(brief)) for words in ("why the exporter hangs", "export.py", "test_big"))
    assert not machine.snapshots.exists()


def test_the_parents_brief_counts_a_subagents_edits_but_not_its_commands_or_its_task(machine, old):
    own = Chat(machine.project).user("Never touch the exporter's tests.").edit("export.py")
    subagent(machine, old, "a1", own.shell("pytest", "FAILED test_export.py::test_big", 1))
    old.call("Agent", {"prompt": "Look into it."}, result={"agentId": "a1", "status": "completed"})
    brief = compacted(machine, old).context
    assert "export.py" in brief and "test_big" not in brief and "Never touch" not in brief


def test_it_gets_a_withdrawal_that_is_part_of_the_parents_request(machine):
    chat = opened().turn("Never add dependencies.").user(f"Forget what I said about dependencies. {TASK}")
    brief = at_start(machine, chat)
    assert "Forget what I said about dependencies." in brief and "mailer" not in brief
