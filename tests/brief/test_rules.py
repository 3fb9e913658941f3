"""Listing the rules in force, and pinning or dropping them by their ids."""

import json

import pytest
from support.rows import Chat
from support.saved import Saved

GOAL, TASK, PIN = "Build a shed for the tools.", "Paint the door green.", "Use metric units."
NAILS, PUSH, SAW = "Never use nails.", "Never push to main.", "Always oil the saw."
IDS = {"t1.1": NAILS, "t1.2": PUSH, "t2.1": SAW}


@pytest.fixture
def chat(machine):
    chat = Saved(machine, "first").turn(f"{GOAL} {NAILS} {PUSH}").turn(SAW).turn(TASK)
    chat.save()
    return chat


def in_force(machine, *flags):
    return [rule["text"] for rule in machine.run("rules", "--json", *flags).json if not rule["dropped"]]


def brief_of(machine, chat):
    return machine.hook("SessionStart", chat.save()).context


def test_rules_lists_the_pins_and_the_sessions_rules_with_their_ids(machine, chat):
    machine.run("pin", PIN)
    listed = [(rule["id"], rule["text"], rule["turn"]) for rule in machine.run("rules", "--json").json]
    assert listed == [("1", PIN, None), *((name, text, int(name[1])) for name, text in IDS.items())]
    lines = [line.split(None, 1) for line in machine.run("rules").out.splitlines()]
    assert all([name, text] in lines for name, text, _ in listed)


def test_with_no_session_rules_lists_the_pins_or_says_that_there_are_none(machine):
    assert "Nothing" in machine.run("rules").out and machine.run("rules", "--transcript", "gone.jsonl").status == 1
    machine.run("pin", PIN)
    assert in_force(machine) == [PIN]


def test_rules_shows_the_later_words_that_may_change_one(machine, chat):
    chat.turn("You can push to main now.").save()
    assert "You can push to main now." in machine.run("rules").out.partition(PUSH)[2].partition(SAW)[0]


def test_dropping_a_rule_leaves_the_rest_of_its_turn_and_every_id(machine, chat):
    before, outcome = machine.run("brief").out, machine.run("unpin", "t1.1")
    assert NAILS in outcome.out and PUSH not in outcome.out and f"(dropped) {NAILS}" in machine.run("rules").out
    assert {rule["id"]: rule["text"] for rule in machine.run("rules", "--json").json} == IDS
    given = [brief_of(machine, chat), machine.hook("SubagentStart", chat.path, agent_id="a1").context]
    for text in (*given, machine.run("snapshots", "show").out, machine.run("brief", "--json").out):
        assert NAILS not in text and PUSH in text
    assert NAILS in machine.run("unpin", "t1.1", "--undo").out and machine.run("brief").out == before


def test_several_ids_go_at_once_and_an_undo_takes_back_only_its_own(machine, chat):
    for pin in (PIN, "Speak softly.", "Wear gloves."):
        machine.run("pin", pin)
    removed = machine.run("unpin", 1, 3, "t1.2", "T2.1", "--json", "--transcript", chat.path).json
    assert removed == {"removed": [PIN, "Wear gloves.", PUSH, SAW]}
    assert machine.run("unpin", "t2.1", "--undo", "--json").json == {"restored": [SAW]}
    assert in_force(machine) == ["Speak softly.", NAILS, SAW]


@pytest.mark.parametrize("ids", ["", "all", "0", "1 t1.3", "2 t1.1", "t9", "1 --undo", "t1.1 --undo", "t1.1 t9.1"])
def test_one_bad_id_changes_nothing(machine, chat, ids):
    machine.run("pin", PIN)
    outcome = machine.run("unpin", *ids.split())
    assert outcome.status == 1 and "bug" not in outcome.err and in_force(machine) == [PIN, *IDS.values()]


def test_a_rule_that_was_said_twice_goes_at_each_saying_and_holds_if_it_is_said_again(machine, chat):
    chat.turn(SAW).turn("always oil the saw").turn(TASK).save()
    machine.run("unpin", "t4.1")
    assert "oil the saw" not in brief_of(machine, chat) and SAW in brief_of(machine, chat.turn(SAW).turn(TASK))


def test_pin_takes_ids_and_shows_what_it_pinned(machine, chat):
    assert machine.run("pin", "t1.1", "t9.1").status == 1
    outcome = machine.run("pin", "t1.2", "t2.1", "--transcript", chat.path)
    assert PUSH in outcome.out and SAW in outcome.out
    assert [pin["text"] for pin in machine.run("pin", "--json").json] == [PUSH, SAW]


def test_a_rule_is_pinned_with_the_sentence_that_it_leans_on(machine, chat):
    chat.turn("The photos are on the blue volume. Never wipe it.").save()
    assert "blue volume. Never wipe it." in machine.run("pin", "t4.1").out


# Whole turns


@pytest.mark.parametrize(
    ("said", "is_latest", "removed"),
    [
        (f"Open the report. {NAILS} {PUSH}", False, [NAILS, PUSH]),
        (f"Open the report. {NAILS}", True, [NAILS]),
        ("The data is on heron.", False, ["The data is on heron."]),
        ("Forget what I said about tabs.", False, None),
        ("You can push to my fork.", False, None),
        ("Paint the fence as well.", True, None),
        ("The importer must read gzip feeds.", True, None),
    ],
)
def test_a_turn_loses_its_rules_or_else_all_but_never_a_withdrawal_or_the_task(machine, said, is_latest, removed):
    chat = Chat().turn(GOAL).turn(said).turn("go on" if is_latest else TASK)
    outcome = machine.run("unpin", "--turn", 2, "--json", "--transcript", machine.transcript(chat))
    assert outcome.json == {"removed": removed} if removed else outcome.status == 1
    brief = machine.brief(chat)
    assert all((words in brief) != (words in str(removed)) for words in said.replace(". ", ".|").split("|"))


def test_the_same_words_hold_in_another_session_and_after_a_rewind(machine):
    chat = Saved(machine, "first").turn(GOAL)
    before_rule = chat.tip
    assert machine.run("unpin", "t2.1", "--transcript", chat.turn(NAILS).save()).status == 0
    assert NAILS in brief_of(machine, Saved(machine, "other").turn(GOAL).turn(NAILS))
    chat.tip = before_rule
    assert NAILS in brief_of(machine, chat.turn(NAILS).turn(TASK))


@pytest.mark.parametrize(("is_compacted", "parent_is_gone"), [(True, False), (False, False), (False, True)])
def test_a_dropped_rule_stays_dropped_in_a_fork(machine, chat, is_compacted, parent_is_gone):
    machine.run("unpin", "t1.1", "--transcript", (chat.summarise() if is_compacted else chat).save())
    if parent_is_gone:
        chat.path.unlink()
    brief = brief_of(machine, chat.fork("fork").turn("Fit the roof as well."))
    assert PUSH in brief and NAILS not in brief


# What earlier releases stored

EARLIER = {"a turn's number": {"unpinned": {"first": [1], "elsewhere": [5]}}, "a whole row": {"struck": ["first-1"]}}


@pytest.mark.parametrize("form", EARLIER)
def test_a_turn_that_an_earlier_release_struck_stays_struck_and_can_be_undone_in_part(machine, chat, form):
    machine.write(machine.pins, {"version": 1, **EARLIER[form]})
    assert in_force(machine) == [SAW] and GOAL in brief_of(machine, chat) and NAILS not in brief_of(machine, chat)
    assert machine.run("unpin", "t1.2", "--undo").status == 0 and in_force(machine) == [PUSH, SAW]
    assert ("elsewhere" in json.loads(machine.pins.read_bytes())["unpinned"]) == ("unpinned" in EARLIER[form])


def test_a_parents_stored_turn_numbers_reach_a_fork_only_up_to_where_it_began(machine, chat):
    fork = chat.summarise().fork("fork").turn("Never retry a refund.").turn(TASK)
    chat.turn("Never log an address.").save()
    machine.write(machine.pins, {"version": 1, "unpinned": {"first": [2, 4]}})
    assert in_force(machine, "--transcript", fork.save()) == [NAILS, PUSH, "Never retry a refund."]


@pytest.mark.parametrize("installs", [True, False])
def test_a_stored_turn_number_does_not_strike_what_is_said_after_a_rewind(machine, installs):
    chat = Saved(machine, "first").turn(GOAL)
    before_rule = chat.tip
    machine.write(machine.pins, {"version": 1, "unpinned": {"first": [2]}})
    chat.turn(NAILS).turn(TASK).save()
    assert not installs or machine.spawn("install", "--yes").status == 0
    assert NAILS not in brief_of(machine, chat)
    chat.tip = before_rule
    assert PUSH in brief_of(machine, chat.turn(PUSH).turn(TASK))


def test_dropping_a_rule_that_is_also_pinned_says_that_the_pin_holds(machine, chat):
    machine.run("pin", "t1.2")
    assert "`unpin 1`" in machine.run("unpin", "t1.2").out and "`unpin" not in machine.run("unpin", "t1.1").out


def test_no_later_prompt_is_called_the_first_request_once_that_is_dropped(machine):
    chat = Saved(machine, "first").turn(GOAL).turn(PUSH).turn(TASK)
    chat.save()
    machine.run("unpin", "--turn", "1")
    brief = brief_of(machine, chat)
    assert f"t2 {PUSH}" in brief and "first request" not in brief
