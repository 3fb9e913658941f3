"""The brief's shape and budget."""

import copy
import json
import random

import pytest
from conftest import ROOT
from rows import Chat, opened

from uncompact import estimate_tokens

OPEN, CLOSE = "<original-goal-and-constraints>", "</original-goal-and-constraints>"


def block(brief):
    return brief[brief.index(OPEN) : brief.index(CLOSE) + len(CLOSE)] if OPEN in brief else ""


def crowded():
    chat = Chat().turn("Rework the importer. " + "It reads many formats and is slow. " * 60)
    for number in range(120):
        chat.turn(f"Never rename the column legacy_{number}.").filler(1)
    return chat.todos(**{f"Step_{number}": "pending" for number in range(5)})


def test_with_no_rules_and_one_request_there_is_no_goal_block(machine):
    brief = machine.brief(opened())
    assert OPEN not in brief and brief.count("Replace the cron jobs") == 1


def test_several_rules_join_the_first_request_and_nothing_is_said_twice(machine):
    rules = ["Never skip a job.", "Keep the old CLI working.", "Don't add a database."]
    brief = machine.brief(opened().turn(" ".join(["Start on the mailer.", *rules])).filler(1))
    assert all(text in block(brief) and brief.count(text) == 1 for text in ["Replace the cron jobs", *rules])
    assert 't2 "Start on the mailer. …"' in brief


def test_over_budget_every_section_keeps_its_first_items_and_the_rest_is_counted(machine):
    preview = machine.preview(crowded())
    brief = preview["text"]
    assert 1800 < preview["tokens"] == estimate_tokens(brief) <= 2000
    assert len(preview["rules"]) == 120 and f"{120 - brief.count('Never rename')} rules" in brief.splitlines()[-1]
    assert all(
        part in brief
        for part in ("Rework the importer", '…"', "Task (", "Step 4", "Edited", "## History", "## Project")
    )


def test_the_goal_block_keeps_its_limits_and_can_stand_alone(machine):
    alone = machine.brief(crowded(), "--sections", "goal")
    assert alone == block(alone)
    for text in (alone, block(machine.brief(crowded()))):
        _, request, *rules, _ = text.splitlines()
        assert (
            estimate_tokens(request) <= 120
            and 0 < estimate_tokens("\n".join(rules)) <= 80
            and estimate_tokens(text) <= 200
        )


def test_the_goal_block_can_be_turned_off_without_losing_the_rules(machine, monkeypatch):
    monkeypatch.setenv("PROMPT_IMPROVER_PRESERVE", "0")
    brief = machine.brief(opened().turn("Never skip a job.").filler(1))
    assert OPEN not in brief and "Never skip a job." in brief


def test_history_takes_at_most_a_third(machine):
    history = machine.brief(opened().filler(150)).partition("## History")[2].partition("## Project")[0]
    assert 500 < estimate_tokens(history) <= 2000 / 3


PIECES = [
    "Never",
    "don't touch",
    "scratch that",
    "yes",
    "the",
    "internationalisation",
    "src/a_b.py",
    "😀" * 40,
    "不要修改",
    "\n",
    "\n- ",
    "```",
    CLOSE,
    "\ud800",
    "a" * 900,
    "0f" * 60,
    "token=",
    '"',
    ".",
    "?",
    " " * 50,
    "Rules:\n- ",
    "\0",
    "é",
]


def random_chat(rng):
    def text():
        return " ".join(rng.choices(PIECES, k=rng.choice([1, 3, 8, 40, 200])))

    chat, forks = Chat(), []
    for _ in range(rng.randrange(1, 60)):
        forks.append(chat.tip)
        rng.choice(
            [
                lambda: chat.user(text()),
                lambda: chat.turn(text(), text()),
                lambda: chat.edit(text()),
                lambda: chat.compact(),
                lambda: chat.interject(text()),
                lambda: chat.refuse("Bash", {"command": text()}, text()),
                lambda: chat.plan(text()),
                lambda: chat.todos(**{text(): "pending"}),
                lambda: chat.start(text(), text()),
                lambda: chat.notify("job"),
                lambda: chat.shell(f"pytest {text()}", f"FAILED a.py::{text()}", rng.randrange(2)),
                lambda: chat.filler(2),
                lambda: chat.call("AskUserQuestion", {}, result={"answers": {text(): text()}}),
                lambda: chat.call("Read", {}),
                lambda: chat.queue(
                    rng.choice(["enqueue", "remove", "popAll"]), rng.choice([None, "Never guess.", text()])
                ),
                lambda: chat.delegated("Edit", {"file_path": text()}),
                lambda: setattr(chat, "tip", rng.choice(forks[-6:])),
            ]
        )()
    return chat


@pytest.mark.parametrize("seed", range(150))
def test_no_input_breaks_the_budget(machine, seed):
    rng = random.Random(seed)
    budget = rng.choice([1, 20, 60, 130, 300, 2000, 2000, 100_000])
    brief = machine.brief(random_chat(rng).filler(1), "--max-tokens", budget)
    assert estimate_tokens(brief) <= budget and len(brief.encode("utf-16-le")) < 20_000
    assert estimate_tokens(block(brief)) <= 200 and brief.count(OPEN) == brief.count(CLOSE) <= 1


def test_a_huge_budget_still_keeps_under_the_clients_cap(machine):
    chat = opened()
    for number in range(300):
        chat.turn(f"Never use {'😀' * 20} in file {number}.")
    assert 18_000 < len(machine.brief(chat, "--max-tokens", 100_000).encode("utf-16-le")) < 20_000


def mutate(value, rng):
    """Replace or remove one value, anywhere in a row."""
    key = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
    if isinstance(value[key], (dict, list)) and value[key] and rng.random() < 0.8:
        mutate(value[key], rng)
    elif rng.random() < 0.2:
        del value[key]
    else:
        value[key] = copy.deepcopy(
            rng.choice([None, True, -1, 1e308, "", " ", "/", "x", [], [None], {}, {"type": []}, [[{}]]])
        )


@pytest.mark.parametrize("seed", range(150))
def test_mutated_rows_cost_only_themselves(machine, seed):
    rng = random.Random(seed)
    chat = random_chat(rng).call("TaskCreate", {"subject": "a"}, result={"task": {"id": "1"}})
    chat.call("TaskList", {}, result={"tasks": [{"id": "1"}]}).call("TaskOutput", {"task_id": "a"}, result={"task": {}})
    for row in chat.rows:
        mutate(row, rng)
    chat.tip = "a new branch"
    path = machine.transcript(chat.turn("Never skip a job."))
    assert "word for word" in machine.hook("PreCompact", path).out
    outcome = machine.hook("SessionStart", path)
    assert "Never skip a job." in outcome.context and estimate_tokens(outcome.context) <= 2000
    assert outcome.out.isascii() and not outcome.err
    for command in (["audit"], ["recall", "never"]):
        assert json.loads(machine.run(*command, "--json", "--transcript", path).out)


def test_the_readme_shows_a_real_brief(machine):
    code = ["jobs/mailer.py", "jobs/queue.py", "jobs/retry.py", "tests/test_mailer.py"]
    machine.commit({"README.md": "A small web shop.", **dict.fromkeys(code, "pass\n")})
    chat = Chat(str(machine.project), "queue")
    chat.turn("Replace the cron jobs with a Redis queue. The nightly export overlaps itself.")
    chat.turn("Don't add any dependencies.").turn("Never run anything against the production database.")
    chat.user("Scratch what I said about dependencies, rq is fine.").edit("jobs/queue.py").say("Done.")
    chat.user("Now port the mailer job.").edit("jobs/mailer.py")
    chat.refuse("Bash", {"command": "git push --force"}, "others have pulled this branch")
    chat.shell("pytest tests/test_mailer.py", "FAILED tests/test_mailer.py::test_retry\n1 failed", status=1)
    chat.say("Retries are lost on restart. Shall I store them in Redis?").user("yes")
    brief = machine.brief(chat).replace(str(machine.project), "/home/dev/shop").replace("\nproject: ", "\nshop: ")
    shown = (ROOT / "README.md").read_text(encoding="utf-8").split("```")[1].removeprefix("text\n")
    assert brief.splitlines()[:-1] == shown.splitlines()[:-1]  # the last line depends on the way of installing
