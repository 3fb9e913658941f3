"""The brief's shape and budget."""

import copy
import json
import random

import pytest
from support.briefs import CLOSE, OPEN, after, goal_block, left_out, record, work
from support.random_rows import random_chat
from support.rows import Chat, opened

from uncompact import estimate_tokens

THINGS = "importer mailer exporter search cart login upload report backup scheduler".split()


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
    assert body[:11] == [
        OPEN,
        'First request (t1, may be done): "Replace the cron jobs with a proper queue."',
        CLOSE,
        "## What the user said",
        't2 "Port the mailer." → edited',
        "## Where the work stopped",
        "In the middle of t2.",
        'Before the user\'s newest prompt you wrote: "Finished."',
        "In /srv/shop on branch main",
        "Edited in any turn, roughly newest first: a.py",
        "## Project",
    ]
    assert body[11].startswith("project: A small web shop. ") and body[11].endswith(" files.")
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
    assert 'First request (t1): "Replace' in machine.brief(opened().interject("Never skip a job.").turn("go on"))


def test_a_rule_within_the_first_request_is_not_repeated_as_a_constraint(machine):
    brief = machine.brief(Chat().turn("Build a shed. Never use nails.").filler(1))
    assert "Never use nails." in goal_block(brief) and brief.count("nails") == 1


def test_a_long_first_request_goes_on_in_the_record(machine):
    steps = [f"Open screen {number} next." for number in range(40)]
    brief = machine.brief(Chat().turn(" ".join(steps)).filler(1))
    start, rest = goal_block(brief).split('"')[1], record(brief)[0].split('"')[1]
    assert start.endswith(f" … {steps[-1]}")
    assert start.replace("…", rest.strip("… ")) == " ".join(steps)


def test_a_first_sentence_too_long_for_the_block_is_cut_there_and_whole_in_the_record(machine):
    text = "Rework " + "the slow importer and " * 16 + "the export."
    brief = machine.brief(Chat().turn(text).filler(1), "--max-tokens", 270, "--sections", "goal,said")
    assert "Rework the slow importer" in goal_block(brief) and "the export" not in goal_block(brief)
    assert text in machine.brief(Chat().turn(text).filler(1), "--sections", "said")


def test_over_budget_every_section_keeps_its_first_items_and_the_rest_is_counted(machine):
    preview = machine.preview(crowded())
    brief = preview["text"]
    assert 1900 < preview["tokens"] == estimate_tokens(brief) <= 2000
    assert len(preview["rules"]) == 120
    assert left_out(brief)["message"] == 241 - brief.count("legend") - brief.count("Never rename")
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


# What gives way when room is short


@pytest.mark.parametrize(
    "paste",
    [
        "```\n" + "".join(f"ERROR shard {{0}} slot {slot}: you must never ack twice\n" for slot in range(30)) + "```",
        "".join(f"09:00:{slot:02} ERROR shard={{0}} slot={slot} must wait, never acked\n" for slot in range(30)),
    ],
    ids=["fenced", "bare"],
)
def test_the_users_own_sentences_beat_pastes(machine, paste):
    chat, asked = opened(), [f"Why is the {thing} so slow?" for thing in THINGS]
    for number, question in enumerate(asked):
        chat.turn(question + "\n" + paste.format(number))
    brief = machine.brief(chat, "--max-tokens", 330, "--sections", "rules,said")
    assert [question for question in asked if question not in brief] == []
    assert brief.count("shard") < len(asked) / 2


@pytest.mark.parametrize(
    ("fact", "change"),
    [
        ("FYI the staging relay listens on port 6390.", "The relay has 7001 now."),
        ("The launch deadline is 19 March 2027.", "Update: the launch moved to 21 August."),
        ("Our exports live in /mnt/blue/out.", "I put the exports under /mnt/green today."),
    ],
)
def test_a_changed_fact_comes_with_its_change(machine, fact, change):
    chat = opened().turn(fact).filler(3).turn(change).filler(30)
    briefs = [machine.brief(chat, "--max-tokens", budget, "--sections", "rules,said") for budget in range(60, 500, 40)]
    shown = [brief for brief in briefs if fact in brief]
    assert shown and all(brief.index(fact) < brief.find(change) for brief in shown)


def test_requests_that_are_nearly_the_same_give_way_to_different_ones(machine):
    different = ["Draw a map of the garden.", "Translate the welcome page into Welsh.", "Why do refunds take so long?"]
    chat = opened()
    for request in different:
        chat.turn(request)
    brief = machine.brief(chat.filler(40), "--max-tokens", 600)
    assert [request for request in different if request not in brief] == [] and left_out(brief)["message"] > 20


def test_only_the_ten_newest_edited_files_are_named_however_much_room_there_is(machine):
    chat = opened().user("Port the mailer.")
    for number in range(25):
        chat.edit(f"part{number}.py")
    brief = machine.brief(chat, "--max-tokens", 9000)
    assert after("Edited in any turn, roughly newest first: ", brief).split(", ") == [
        f"part{number}.py" for number in range(24, 14, -1)
    ]
    assert left_out(brief) == {"edited file": 15}


# Any input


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
