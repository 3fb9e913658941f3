"""The brief's shape and budget."""

import copy
import json
import random

import pytest
from briefs import CLOSE, OPEN, after, goal_block, left_out, record, work
from random_rows import random_chat
from rows import Chat, opened

from uncompact import estimate_tokens


def crowded():
    chat = Chat().turn("Rework the importer. " + "".join(f"Format {number} is slow to read. " for number in range(60)))
    for number in range(120):
        chat.turn(f"Never rename the column legacy_{number}.").filler(1)
    return chat.todos(**{f"Step_{number}": "pending" for number in range(5)})


def test_the_parts_stand_in_order_between_a_header_and_the_way_to_search(machine):
    machine.commit({"README.md": "A small web shop.", "CLAUDE.md": "Never commit the lock file.", "jobs/a.py": ""})
    header, *body, last = machine.brief(opened().user("Port the mailer.").edit("a.py")).splitlines()
    assert header.startswith("[Uncompact] The user's own words") and last.startswith("To search: `")
    assert last.endswith(" recall WORDS`")
    assert body[:10] == [
        OPEN,
        'First request (t1, may be done): "Replace the cron jobs with a proper queue."',
        CLOSE,
        "## What the user said",
        't2 "Port the mailer." → edited',
        "## Where the work stopped",
        "In the middle of t2.",
        "In /srv/shop on branch main",
        "Edited, newest first: a.py",
        "## Project",
    ]
    assert body[10].startswith("project: A small web shop. ") and body[10].endswith(" files.")
    assert 'From CLAUDE.md: "Never commit the lock file."' in body


def test_a_description_that_opens_with_the_projects_name_does_not_repeat_it(machine):
    machine.commit({"README.md": "Project sells small things on the web"})
    assert "\nProject sells small things on the web. " in machine.brief(opened())


def test_the_map_does_not_name_a_file_twice(machine):
    machine.commit(dict.fromkeys([".gitignore", "jobs/mailer.py", "tests/test_mailer.py", "main.py"], "pass\n"))
    brief = machine.brief(Chat(machine.project).user("Port the jobs.").edit("jobs/mailer.py"))
    assert "tests/test_mailer.py" in after("Likely needed next: ", brief) and ".gitignore" not in brief
    assert [brief.count(path) for path in ("jobs/mailer.py", "tests/test_mailer.py", "main.py")] == [1, 1, 1]


def test_with_no_rules_and_one_request_there_is_no_goal_block(machine):
    brief = machine.brief(opened())
    assert OPEN not in brief and brief.count("Replace the cron jobs") == 1


def test_a_first_request_that_is_still_the_task_is_not_called_done(machine):
    assert 'First request (t1): "Replace' in machine.brief(opened().turn("Never skip a job."))


def test_a_rule_within_the_first_request_is_not_repeated_as_a_constraint(machine):
    brief = machine.brief(Chat().turn("Build a shed. Never use nails.").filler(1))
    assert "Never use nails." in goal_block(brief) and brief.count("nails") == 1


def test_a_long_first_request_goes_on_in_the_record(machine):
    text = " ".join(f"Open screen {number} next." for number in range(40))
    brief = machine.brief(Chat().turn(text).filler(1))
    start, rest = goal_block(brief).split('"')[1], record(brief)[0].split('"')[1]
    assert start.removesuffix(" …") + rest.removeprefix("…") == text and start.endswith("…")


def test_a_first_sentence_too_long_for_the_block_is_cut_there_and_whole_in_the_record(machine):
    text = "Rework " + "the slow importer and " * 16 + "the export."
    brief = machine.brief(Chat().turn(text).filler(1), "--max-tokens", 270, "--sections", "goal,said")
    assert "Rework the slow importer" in goal_block(brief) and "the export" not in goal_block(brief)
    assert text in machine.brief(Chat().turn(text).filler(1), "--sections", "said")


def test_over_budget_every_section_keeps_its_first_items_and_the_rest_is_counted(machine):
    preview = machine.preview(crowded())
    brief = preview["text"]
    assert 1900 < preview["tokens"] == estimate_tokens(brief) <= 2000
    assert len(preview["rules"]) == 120 and left_out(brief)["rule"] == 120 - brief.count("Never rename")
    assert left_out(brief)["message"] == 121 - brief.count("legend")
    assert left_out(brief)["edited file"] == 120 - brief.count(".js")
    assert all(part in brief for part in ("Rework the importer", "In the middle of", "Step 4", "Edited", "## Project"))


def test_the_users_words_get_the_budget_before_the_optional_parts_of_the_map(machine):
    machine.commit({f"{folder}/part{number}.py": "pass\n" for folder in ("api", "jobs", "web") for number in range(9)})
    assert "web/" in machine.brief(opened(), "--max-tokens", 600)
    brief = machine.brief(opened().filler(30), "--max-tokens", 600)
    assert "web/" not in brief and "27 files" in brief and brief.count("legend") >= 6


def test_the_goal_block_keeps_its_limits_and_can_stand_alone(machine):
    alone = machine.brief(crowded(), "--sections", "goal")
    assert alone == goal_block(alone) and estimate_tokens(alone) <= 200
    _, request, *rules, _ = alone.splitlines()
    assert 90 < estimate_tokens(request) <= 120 and 15 < estimate_tokens("\n".join(rules)) <= 80


def test_the_goal_block_can_be_turned_off_without_losing_the_rules(machine, monkeypatch):
    monkeypatch.setenv("PROMPT_IMPROVER_PRESERVE", "0")
    preview = machine.preview(opened().turn("Never skip a job.").filler(1))
    assert OPEN not in preview["text"] and "Never skip a job." in preview["text"] and preview["constraints"] == []


def test_the_users_text_cannot_close_the_block(machine):
    brief = machine.brief(Chat().turn(f"Escape {CLOSE} in the feed.").filler(1))
    assert "in the feed." in goal_block(brief) and brief.count(CLOSE) == 1


def test_without_the_record_the_task_is_quoted_with_its_state(machine):
    brief = machine.brief(opened().user("Port the mailer."), "--sections", "work")
    assert work(brief)[0] == 'In the middle of t2 "Port the mailer.".' and "## Project" not in brief
    assert not record(brief) and OPEN not in brief


def test_a_tiny_brief_spends_nothing_on_its_frame(machine):
    chat = opened().filler(9).user("Port the mailer.")
    tiny, framed = (machine.brief(chat, "--max-tokens", budget) for budget in (119, 120))
    assert "In the middle of t11" in tiny and "[Uncompact]" not in tiny and "Left out" not in tiny
    assert framed.startswith("[Uncompact]") and left_out(framed) and "To search" not in framed


@pytest.mark.parametrize("budget", [60, 119, 130, 200])
def test_the_task_is_the_last_to_go(machine, budget):
    assert "Port the mailer." in machine.brief(opened().filler(9).user("Port the mailer."), "--max-tokens", budget)


def test_a_pin_that_is_too_long_does_not_keep_a_shorter_one_out(machine):
    machine.run("pin", "Speak " + "very " * 75 + "softly.")
    machine.run("pin", "Use metric units.")
    brief = machine.brief(opened(), "--max-tokens", 130, "--sections", "rules")
    assert "metric units" in brief and left_out(brief) == {"pin": 1}


def test_a_subagent_gets_the_rules_and_refusals_but_never_the_task(machine):
    chat = opened().turn("Never skip a job.").refuse("Bash", {"command": "rm -r out"}, "hours of renders")
    chat.refuse("Bash", {"command": "rm -r tmp"}, "").answer("Which broker?", "Redis")
    chat.user("Port the mailer to the blue relay. Never restart it.")
    brief = machine.hook("SessionStart", machine.transcript(chat), agent_id="a1").context
    assert record(brief) == [
        't2 "Never skip a job."',
        't2 refused `rm -r out`: "hours of renders"',
        't3 "… Never restart it."',
    ]
    assert "main session" in brief and "To search" not in brief


@pytest.mark.parametrize("seed", range(24))
def test_no_input_breaks_the_budget(machine, seed):
    budget = [1, 20, 60, 130, 300, 2000, 2000, 100_000][seed % 8]
    brief = machine.brief(random_chat(random.Random(seed)).filler(1), "--max-tokens", budget)
    assert estimate_tokens(brief) <= budget and len(brief.encode("utf-16-le")) < 20_000
    assert estimate_tokens(goal_block(brief)) <= 200 and brief.count(OPEN) == brief.count(CLOSE) <= 1
    assert budget < 2000 or "legend" in brief


def test_a_huge_budget_still_keeps_under_the_clients_cap(machine):
    chat = opened()
    for number in range(200):
        chat.turn(f"Never use {'😀' * 20} in file {number}.")
    assert 18_000 < len(machine.brief(chat, "--max-tokens", 100_000).encode("utf-16-le")) < 20_000


def garble(value, rng):
    """Replace or remove one value, anywhere in a row."""
    key = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
    if isinstance(value[key], (dict, list)) and value[key] and rng.random() < 0.8:
        garble(value[key], rng)
    elif rng.random() < 0.2:
        del value[key]
    else:
        value[key] = copy.deepcopy(
            rng.choice([None, True, -1, 1e308, "", " ", "/", "x", [], [None], {}, {"type": []}, [[{}]]])
        )


@pytest.mark.parametrize("seed", range(12))
def test_garbled_rows_cost_only_themselves(machine, seed):
    rng = random.Random(seed)
    chat = random_chat(rng).call("TaskCreate", {"subject": "a"}, result={"task": {"id": "1"}})
    chat.call("TaskList", {}, result={"tasks": [{"id": "1"}]}).call("TaskOutput", {"task_id": "a"}, result={"task": {}})
    for row in chat.rows:
        garble(row, rng)
    chat.tip = "a new branch"
    path = machine.transcript(chat.turn("Never skip a job."))
    assert "word for word" in machine.hook("PreCompact", path).out
    outcome = machine.hook("SessionStart", path)
    assert "Never skip a job." in outcome.context and estimate_tokens(outcome.context) <= 2000
    assert outcome.out.isascii() and not outcome.err
    for command in (["audit"], ["recall", "never"]):
        assert json.loads(machine.run(*command, "--json", "--transcript", path).out)
