"""The brief is what the summary lost, and one line tells the user so."""

import pytest
from support.briefs import compaction, learnt, summariser_stops
from support.rows import Chat, opened
from support.saved import PLAN, Saved

from uncompact import estimate_tokens

GOAL, RULE, TASK = "Replace the cron jobs with a proper queue.", "Never skip a job.", "Port the mailer to the queue."
KEPT, LOST = "Our staging server is called heron.", "The relay listens on port 6390."
ALL = f"{GOAL} {KEPT} {LOST} {RULE} {TASK}"


def taught():
    return opened().turn(KEPT).turn(LOST).turn(RULE).user(TASK)


@pytest.mark.parametrize("worker", [True, False])
def test_what_the_summary_has_is_left_out_but_for_pins_rules_and_the_latest_request(machine, worker):
    machine.run("pin", "Use metric units.")
    brief = compaction(machine, taught(), ALL.replace(LOST, "Use metric units."), worker).context
    said = [GOAL, KEPT, LOST, RULE, TASK, "Use metric units."]
    assert [words for words in said if words in brief] == said[2:]


@pytest.mark.parametrize(
    ("said", "summary", "is_there"),
    [
        (LOST, '- "the **relay**\n  listens on PORT `6390`"', True),
        (LOST, "The relay listens on port 63901.", False),
        (LOST, "The relay now listens on port 6390.", False),
        (LOST, "Port 6390 listens on the relay.", False),
        (LOST, "The relay listens on port", False),
        ("Наш тестовый сервер называется цапля.", "наш тестовый сервер называется Цапля", True),
        ("我们的测试服务器的名字叫做苍鹭。", "用户说我们的测试服务器的名字叫做苍鹭并且很快", True),
        ("我们的测试服务器的名字叫做苍鹭。", "用户说我们的测试服务器的名字叫做白鹭", False),
    ],
)
def test_a_summary_has_a_sentence_only_if_all_its_words_are_there_in_a_row(machine, said, summary, is_there):
    assert (said not in compaction(machine, opened().turn(said).user(TASK), summary).context) == is_there


def test_a_lost_fact_comes_with_its_correction_though_the_summary_has_that(machine):
    change = "I was wrong about the relay port, it is 7001."
    brief = compaction(machine, opened().turn(LOST).filler(1).turn(change).user(TASK), change).context
    assert 0 < brief.find(LOST) < brief.find(change)


@pytest.mark.parametrize(
    ("work", "mention"),
    [
        (lambda chat: chat.shell("make reindex DATA=copy"), "make reindex DATA=copy"),
        (lambda chat: chat.edit("jobs/relay.py"), "relay.py"),
        (lambda chat: chat.read("docs/relay.md"), "relay.md"),
        (lambda chat: chat.committed("3f9c2ab", "Add receipts"), "3f9c2ab"),
        (lambda chat: chat.shell("gh pr create", "https://a.example/b/c/pull/5"), "https://a.example/b/c/pull/5"),
    ],
)
def test_what_was_learnt_is_given_only_where_the_summary_lacks_it(machine, work, mention):
    chat = work(opened().user("Speed up the search.")).say("Done.").user(TASK)
    lacking, having = (learnt(compaction(machine, chat, summary).context) for summary in ("Work.", f"See {mention}."))
    assert mention in str(lacking) and mention not in str(having)


# Whose summary it is

NO_SUMMARY = {
    "an ordinary subagent's": {"agent_type": "Explore"},
    "of no known agent": {"agent_type": None},
    "without its tags": {"last_assistant_message": ALL},
    "in the summariser's notes": {"last_assistant_message": f"<analysis><summary>{ALL}</summary></analysis>"},
    "of another session": {"transcript_path": "other.jsonl"},
}


@pytest.mark.parametrize("reply", NO_SUMMARY)
def test_a_reply_that_is_not_the_summary_hides_nothing(machine, reply):
    path = machine.transcript(taught())
    machine.hook("PreCompact", path)
    summariser_stops(machine, path, ALL, **NO_SUMMARY[reply])
    outcome = machine.hook("SessionStart", path)
    assert KEPT in outcome.context and "summary" not in outcome.json["systemMessage"]


@pytest.mark.parametrize(
    ("order", "is_trusted"),
    [
        ("begin summary", True),
        ("agent-begins summary agent-ends begin summary", True),
        ("begin summary begin summary", True),
        ("summary", False),
        ("summary begin", False),
        ("begin summary begin", False),
        ("begin summary end", False),
        ("begin summary wait", False),
        ("begin summary summary", False),
        ("agent-begins begin summary", False),
        ("begin agent-begins summary agent-ends", False),
        ("begin agent-begins summary agent-ends summary", False),
        ("agent-begins begin summary agent-ends summary", False),
    ],
)
def test_a_summary_counts_only_if_it_can_be_no_other_compactions(machine, order, is_trusted):
    path = machine.transcript(taught())
    for number, step in enumerate(order.split()):
        {
            "begin": lambda: machine.hook("PreCompact", path),
            "summary": lambda number=number: summariser_stops(machine, path, ALL, agent_id=f"summariser{number}"),
            "end": lambda: machine.hook("SessionStart", path),
            "wait": lambda: machine.skip_ahead(1800),
            "agent-begins": lambda: machine.hook("PreCompact", path, agent_id="a1"),
            "agent-ends": lambda: machine.hook("SessionStart", path, agent_id="a1"),
        }[step]()
    assert (KEPT not in machine.hook("SessionStart", path).context) == is_trusted


def test_an_earlier_compactions_summary_hides_nothing(machine):
    chat = taught().compact(ALL).user("Now port the billing job.")
    assert KEPT in compaction(machine, chat).context and KEPT in machine.brief(chat)


# The user's line


@pytest.mark.parametrize(
    ("lost", "count", "best"), [([LOST], "1 thing ", LOST), ([GOAL, RULE, TASK], "3 things ", RULE)]
)
def test_the_line_counts_what_was_given_back_and_gives_the_best_and_the_tokens(machine, lost, count, best):
    summary = " ".join(words for words in (GOAL, KEPT, LOST, RULE, TASK) if words not in lost)
    outcome = compaction(machine, taught(), summary)
    [line] = outcome.json["systemMessage"].splitlines()
    tokens = f"{estimate_tokens(outcome.context)} tokens"
    assert [part for part in (count, "not word for word in the summary", best, tokens) if part not in line] == []


@pytest.mark.parametrize("summary", [None, ALL], ids=["unseen", "complete"])
def test_the_line_claims_no_loss_that_was_not_seen(machine, summary):
    line = compaction(machine, taught(), summary).json["systemMessage"]
    assert "tokens" in line and "summary" not in line


def test_the_line_counts_nothing_that_did_not_fit(machine):
    machine.configure(max_tokens=300, sections=["rules"])
    chat = Chat()
    for number in range(40):
        chat.turn(f"Never rename the column legacy_{number}.")
    outcome = compaction(machine, chat, "Work.")
    shown = outcome.context.count("Never rename")
    assert shown < 40 and f" {shown} things " in outcome.json["systemMessage"]


@pytest.mark.parametrize("source", ["plan", "paste"])
def test_the_line_takes_neither_the_models_plan_nor_a_paste_for_something_the_user_said(machine, source):
    planning = Saved(machine, "planning").turn(GOAL).propose()
    planning.save()
    pasted = Chat().user(f"{GOAL}\n```\nERROR worker 7: acked twice\n```")
    chat = planning.hand_over("building", PLAN).edit("a.py") if source == "plan" else pasted
    assert "you said" not in compaction(machine, chat, GOAL).json["systemMessage"]
