"""`audit`: the brief's own comparison, applied to past compactions."""

import cProfile

import pytest
from support.past import GOAL, RULE, unlike_turns
from support.rows import Chat, opened

KEPT, REWORDED = "Don't add a co-author line.", "Never rename public functions."


def audit(machine, chat, *flags):
    return machine.run("audit", "--transcript", machine.transcript(chat), *flags)


@pytest.fixture
def compacted():
    chat = opened().turn(REWORDED).turn(KEPT).edit("kept.py").edit("lost.py")
    chat.todos(Port_the_mailer="pending", Write_the_manual="pending")
    chat.compact(f"{GOAL} {KEPT} Edited kept.py. Public functions must not be renamed. Next, port the mailer.")
    chat.say("Where was I? Which broker did you want?").turn("Redis.", "Fine. Anything else?")
    return chat.todos(Port_the_mailer="completed", Write_the_manual="pending")


def test_it_counts_what_the_summary_and_the_brief_hold_and_stores_nothing(machine, compacted):
    totals = audit(machine, compacted, "--json").json["totals"]
    assert [(totals[kind]["total"], totals[kind]["summary"]) for kind in ("rules", "todos", "files")] == [(2, 1)] * 3
    assert [totals[kind]["brief"] for kind in ("rules", "files")] == [2, 2] and 0 < totals["fact_share"] < 1
    assert (totals["questions_after"], totals["todos_completed_later"]) == (2, 1) and not list(machine.home.iterdir())


def test_it_opens_with_what_would_have_been_restored_and_calls_no_paraphrase_lost(machine, compacted):
    opening, totals = audit(machine, compacted).out.split("Totals: 1 compaction in 1 session")
    assert "not word for word" in opening and f't2 "{REWORDED}"' in opening and "other words" in totals
    assert not [words for words in (GOAL, KEPT, "Redis.", "summary lost", "dropped") if words in opening + totals]


def test_it_calls_restored_only_what_that_compactions_brief_had_room_for(machine):
    machine.configure(max_tokens=300)
    chat = unlike_turns(opened(), "Never mix the {} with the {} or the {}.", 40)
    brief = machine.brief(chat, "--sections", "goal,rules,said,work")
    [report] = audit(machine, chat.compact(), "--json").json["sessions"][0]["compactions"]
    assert len(report["lost_rules"]) == 40 and 0 < report["rules"]["brief"] < 20
    assert sum(said["text"] not in brief for said in report["restored"]) <= 2  # the last lines differ in length


def test_what_two_summaries_lacked_is_named_once_and_without_its_secret(machine):
    chat = opened().turn(RULE).turn("Never share the password Tr0ub4dor-x91 with anyone.").compact()
    chat.turn("Port the mailer.").compact()
    text = audit(machine, chat).out
    assert text.count(RULE) == text.count("Never share") == 1
    assert "Tr0ub4dor" not in text + audit(machine, chat, "--json").out


def test_auditing_everything_covers_every_project_and_skips_what_is_unreadable(machine, compacted):
    assert "No summary to compare" in machine.run("audit", "--all").out
    for name, data in (("a/1", compacted.data()), ("b/2", compacted.data()), ("b/3", b"isCompactSummary\n")):
        machine.write(machine.home / f".claude/projects/{name}.jsonl", data)
    outcome = machine.run("audit", "--all")
    assert "Totals: 2 compactions in 2 sessions" in outcome.out and "3.jsonl" in outcome.err


def count_calls(action):
    """How many functions an action calls, which stands for its time on any machine."""
    profile = cProfile.Profile()
    assert profile.runcall(action).status == 0
    return sum(entry.callcount for entry in profile.getstats())


def test_a_late_compaction_costs_no_more_than_an_early_one(machine):
    chat, costs = Chat(), []
    for _ in range(4):
        for _ in range(3):
            chat.filler(200).turn(f"Never rename the table orders{chat.count}.").compact()
        costs.append(count_calls(lambda: audit(machine, chat)))
    assert costs[3] - costs[2] < 1.1 * (costs[1] - costs[0])
