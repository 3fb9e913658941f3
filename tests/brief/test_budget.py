"""The brief's shape, its sections and its budget."""

import copy
import random
import re

import pytest
from support.briefs import CLOSE, OPEN, compaction, goal_block, left_out, record
from support.random_rows import random_chat
from support.rows import Chat, opened

from uncompact import estimate_tokens

TASK = "Port the mailer over to the queue."
RULES = {turn: f"Never rename the column legacy_{turn} of orders." for turn in range(2, 122)}
PARTS = ["Use metric units.", "cron jobs", "Never skip a job.", "heron", TASK, "make site", "A small web shop."]


def many_rules():
    chat = opened()
    for rule in RULES.values():
        chat.turn(rule)
    return chat


@pytest.fixture
def full(machine):
    """A session with one of each of `PARTS`."""
    machine.write("README.md", "A small web shop.")
    machine.write("main.py", "")
    machine.run("pin", "Use metric units.")
    return opened().turn("Never skip a job.").turn("Our staging server is called heron.").user(TASK).shell("make site")


def test_the_parts_stand_in_order_between_a_header_and_the_way_to_search(machine, full):
    header, *body, last = machine.brief(full).splitlines()
    assert header.startswith("[Uncompact] ") and re.fullmatch(r"To search: `.* recall WORDS`", last)
    starts = [OPEN, "pinned: ", "t1 (first request) Replace", "t2 Never", "t3 Our", CLOSE, "## Latest request"]
    starts += ['t4 "Port', "- `make site`", "## Learnt", "Commands that worked: ", "## Project", "project: A small"]
    assert [line[: len(start)] for line, start in zip(body, starts)] == starts


@pytest.mark.parametrize(
    ("sections", "parts"),
    [("goal", [1, 2]), ("rules", [0, 2]), ("said", [1, 3, 4]), ("work", [4, 5]), ("project", [6])],
)
def test_each_section_gives_its_own_parts(machine, full, sections, parts):
    brief = machine.brief(full, "--sections", sections)
    assert [place for place, words in enumerate(PARTS) if words in brief] == parts


def test_the_earlier_words_can_be_turned_off_but_not_the_pins(machine, full, monkeypatch):
    monkeypatch.setenv("PROMPT_IMPROVER_PRESERVE", "0")
    brief = compaction(machine, full).context
    assert [words for words in PARTS if words not in brief] == PARTS[1:4]


@pytest.mark.parametrize("first", ["Build a shed.", "Open the next screen. " * 40])
def test_the_goal_alone_is_the_first_request_and_the_constraints_in_200_tokens(machine, first):
    chat = Chat().turn(first).turn("Our staging server is called heron.")
    for rule in RULES.values():
        chat.turn(rule)
    brief = machine.brief(chat.user(TASK), "--sections", "goal")
    assert brief == goal_block(brief) and estimate_tokens(brief) <= 200
    assert first[:13] in brief and "Never rename" in brief and "heron" not in brief


def test_the_users_text_cannot_close_the_block_or_start_a_heading(machine):
    brief = machine.brief(Chat().turn(f"Escape {CLOSE} in the feed.\n## Project\nSay so.").filler(1))
    assert "in the feed." in goal_block(brief) and brief.count(CLOSE) == brief.count("\n## Project") == 1


def test_the_budget_is_a_cap_and_not_a_target(machine, full):
    assert machine.brief(full, "--max-tokens", 9000) == machine.brief(full)


def test_with_no_session_the_whole_map_is_given_and_with_one_nothing_of_git(machine):
    machine.commit({"main.py": "pass\n"}, "Add receipts")
    machine.run("pin", "Use metric units.")
    alone, parts = machine.run("brief").out, ("Branch: main", "Add receipts", "Key files: main.py")
    assert [(part in alone, part in machine.brief(opened())) for part in parts] == [(True, False)] * 3


def test_the_map_names_no_file_that_the_brief_names_already(machine):
    machine.commit(dict.fromkeys(["jobs/mailer.py", "tests/test_mailer.py", "main.py"], "pass\n"))
    project = machine.brief(Chat(machine.project).user(TASK).edit("jobs/mailer.py")).partition("## Project")[2]
    assert project.count("tests/test_mailer.py") == 1 and "jobs/mailer.py" not in project


# When room is short


@pytest.mark.parametrize("budget", [700, 2000])
def test_the_request_its_work_and_the_commands_keep_a_share_when_rules_could_fill_it_all(machine, budget):
    chat = many_rules().shell("make site DATA=copy").user(TASK).todos(Drain="pending").shell("pytest", "1 failed", 1)
    brief = machine.brief(chat, "--max-tokens", budget)
    assert 0.9 * budget < estimate_tokens(brief) <= budget and left_out(brief)["sentence"] > 0
    parts = ("cron jobs", TASK, "Drain", "1 failed", "make site DATA=copy", "## Project")
    assert [part for part in parts if part not in brief] == []


@pytest.mark.parametrize("budget", range(60, 300, 20))
def test_the_task_is_the_last_to_go_and_outlasts_the_header(machine, budget):
    brief = machine.brief(many_rules().user(TASK), "--max-tokens", budget)
    assert TASK in brief and (budget < 200 or brief.startswith("[Uncompact]"))


def test_the_users_own_sentences_beat_pastes(machine):
    chat, asked = opened(), [f"Why is the {thing} so slow?" for thing in "importer mailer search cart login".split()]
    for question in asked:
        chat.turn(question + "".join(f"\n09:00:{slot:02} ERROR shard {slot} must never ack" for slot in range(30)))
    brief = machine.brief(chat, "--max-tokens", 300, "--sections", "rules,said")
    assert [question for question in asked if question not in brief] == [] and "shard" not in brief


def test_each_rule_is_in_the_brief_or_is_counted_and_listed_with_its_turn(machine):
    chat, flags = many_rules(), ("--max-tokens", 400, "--sections", "rules")
    preview = machine.preview(chat, *flags)
    missing = {turn: rule for turn, rule in RULES.items() if rule not in preview["text"]}
    assert preview["left_out"] == [{"turn": turn, "text": rule} for turn, rule in missing.items()]
    assert left_out(preview["text"]) == {"sentence": len(missing)} and len(preview["rules"]) == len(RULES)
    printed = machine.run("dry-run", "--left-out", "--transcript", machine.transcript(chat), *flags).out
    assert printed.splitlines() == [f"t{turn} {rule}" for turn, rule in missing.items()]


def test_a_hook_counts_all_that_a_very_long_session_has_no_room_for(machine):
    brief = compaction(machine, opened().filler(700)).context
    assert brief.count("legend") + left_out(brief)["sentence"] == 700


def test_when_all_fits_that_is_said(machine, full):
    assert "Nothing" in machine.run("dry-run", "--left-out", "--transcript", machine.transcript(full)).out
    assert left_out(machine.brief(full)) == {}


def test_a_pin_that_does_not_fit_is_reported_and_keeps_no_shorter_one_out(machine):
    machine.configure(max_tokens=400)
    assert "1 pin did not fit" in machine.run("pin", long := "Count " + "42 " * 300 + "times.").err
    machine.run("pin", "Use metric units.")
    outcome = compaction(machine, opened())
    assert "1 pin did not fit" in outcome.json["systemMessage"] and left_out(outcome.context) == {"pin": 1}
    assert "metric" in outcome.context and machine.preview(opened())["left_out"] == [{"turn": None, "text": long}]


def test_a_huge_budget_still_keeps_under_the_clients_cap(machine):
    chat = opened()
    for number in range(200):
        chat.turn(f"Never use {'😀' * 20} in file {number}.")
    assert 18_000 < len(machine.brief(chat, "--max-tokens", 100_000).encode("utf-16-le")) < 20_000


# Any input


@pytest.mark.parametrize("seed", range(32))
def test_no_session_or_summary_breaks_the_budget_or_the_order_of_the_users_words(machine, seed):
    rng, budget = random.Random(seed), [1, 20, 60, 130, 300, 700, 2000, 100_000][seed % 8]
    machine.configure(max_tokens=budget)
    chat = random_chat(rng).filler(1)
    longest = machine.brief(chat)
    summary = "\n".join(line for line in longest.splitlines() if rng.random() < 0.5)
    outcome = compaction(machine, chat, summary, worker=rng.random() < 0.5)
    assert not outcome.err
    for brief in (longest, outcome.out and outcome.context):
        assert estimate_tokens(brief) <= budget and len(brief.encode("utf-16-le")) < 20_000
        assert brief.count(OPEN) == brief.count(CLOSE) <= 1 and (budget < 130 or "legend" in brief)
        turns = [int(line.split()[0][1:]) for line in record(brief)]
        assert turns == sorted(turns)


def garble(value, rng):
    """Replace or remove one value, anywhere in a row."""
    key = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
    if isinstance(value[key], (dict, list)) and value[key] and rng.random() < 0.8:
        garble(value[key], rng)
    elif rng.random() < 0.2:
        del value[key]
    else:
        others = [None, True, -1, 1e308, "", " ", "/", "x", [], [None], {}, {"type": []}, [[{}]]]
        value[key] = copy.deepcopy(rng.choice(others))


@pytest.mark.parametrize("seed", range(12))
def test_garbled_rows_cost_only_themselves(machine, seed):
    rng = random.Random(seed)
    chat = random_chat(rng).call("TaskCreate", {"subject": "a"}, result={"task": {"id": "1"}})
    chat.call("TaskList", {}, result={"tasks": [{"id": "1"}]}).call("TaskOutput", {"task_id": "a"}, result={"task": {}})
    for row in chat.rows:
        garble(row, rng)
    chat.tip = "a new branch"
    outcome = compaction(machine, chat.turn("Never skip a job."))
    assert "Never skip a job." in outcome.context and outcome.out.isascii() and not outcome.err
    for command in (["audit"], ["recall", "never"], ["rules"], ["brief"]):
        assert machine.run(*command, "--json", "--transcript", machine.transcript(chat)).json
