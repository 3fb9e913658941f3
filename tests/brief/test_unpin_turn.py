"""Striking out a turn's rules with `unpin --turn`."""

import json

import pytest
from support.past import GOAL, NEW, OLD, RULE, TASK, fails
from support.saved import Saved


@pytest.fixture
def fork(old):
    """It has the task from its parent's file too, and goes on in a way that the parent did not."""
    fork = old.say("Ported.").fork("fork").turn("Never retry a refund.").user("Port the billing job.").edit("bill.py")
    old.turn("Never log an address.").save()
    fork.save()
    return fork


def unpin(machine, name, turn, *flags):
    return machine.run("unpin", "--session", name, "--turn", turn, *flags)


def test_unpin_turn_strikes_out_a_rule_until_it_is_undone(machine, old):
    before = machine.run("dry-run").out
    assert unpin(machine, OLD, 2, "--json").json == {"removed": [RULE]}
    assert RULE not in machine.hook("SessionStart", old.path).context
    assert RULE not in machine.hook("SubagentStart", old.path, agent_id="a1").out
    assert unpin(machine, OLD, "t2", "--undo", "--json").json == {"restored": [RULE]}
    assert machine.run("dry-run").out == before


def test_an_undo_with_nothing_to_undo_is_refused(machine, old):
    machine.run("pin", "Always lint.")
    assert fails(unpin(machine, OLD, 2, "--undo"), "not unpinned") and fails(unpin(machine, OLD, 9), "no rule")
    assert fails(machine.run("unpin", 1, "--undo"), "--turn") and len(machine.run("pin", "--json").json) == 1


def test_a_fork_inherits_what_was_struck_out_before_it_and_nothing_after(machine, fork):
    assert RULE in unpin(machine, OLD, 2).out and "address" in unpin(machine, OLD, 4).out
    brief = machine.run("resume", "fork").out
    assert RULE not in brief and "Never retry a refund." in brief
    assert RULE in unpin(machine, "fork", 2, "--undo").out and "refund" in unpin(machine, "fork", 4).out
    brief = machine.run("resume", "fork").out
    assert RULE in brief and "refund" not in brief


def test_a_forks_own_turn_stays_struck_out_when_the_earlier_file_is_gone(machine, old, fork):
    unpin(machine, "fork", 4)
    old.path.unlink()
    assert "refund" not in machine.run("resume", "fork").out


def brief_of(machine, chat):
    return machine.hook("SessionStart", chat.save()).context


@pytest.mark.parametrize(
    ("turn", "gone", "kept"), [(1, "Never use nails", "Don't hum"), (2, "Don't hum", "Never use nails")]
)
def test_a_strike_takes_a_turns_rules_and_leaves_the_same_words_in_another_session(machine, turn, gone, kept):
    chat, other = (
        Saved(machine, name).turn("Build a shed. Never use nails.").turn("Don't hum. Oil the saw.").filler(1)
        for name in (OLD, NEW)
    )
    chat.save()
    assert gone in unpin(machine, OLD, turn).out
    preview = machine.preview(chat)
    assert gone not in preview["text"] + json.dumps([preview["rules"], preview["left_out"]])
    assert all(words in preview["text"] for words in (kept, "Build a shed.", "Oil the saw."))
    assert gone in brief_of(machine, other) and unpin(machine, OLD, 4).status == 1


@pytest.mark.parametrize("new_rule", ["Never log an address.", RULE])
def test_after_a_rewind_the_new_turn_of_that_number_is_not_struck(machine, new_rule):
    chat = Saved(machine, OLD).turn(GOAL)
    before_rule = chat.tip
    chat.turn(RULE).save()
    assert unpin(machine, OLD, 2).status == 0
    chat.tip = before_rule
    assert new_rule in brief_of(machine, chat.turn(new_rule).turn(TASK))
    assert [(rule["turn"], rule["text"]) for rule in machine.preview(chat)["rules"]] == [(2, new_rule)]


@pytest.mark.parametrize("parent_is_gone", [False, True])
def test_a_struck_row_stays_struck_in_a_fork_that_holds_a_copy_of_it(machine, parent_is_gone):
    chat = Saved(machine, OLD).turn(GOAL).turn(RULE)
    chat.save()
    unpin(machine, OLD, 2)
    if parent_is_gone:
        chat.path.unlink()
    brief = brief_of(machine, chat.fork(NEW).turn(TASK))
    assert GOAL in brief and RULE not in brief


def test_a_struck_rule_is_not_saved_in_a_snapshot(machine, old):
    unpin(machine, OLD, 2)
    machine.hook("PreCompact", old.path)
    snapshot = machine.run("snapshots", "show").out
    assert GOAL in snapshot and RULE not in snapshot


# Turn numbers that releases before 2.0.0 stored


def store_turn_numbers(machine, unpinned):
    machine.write(machine.pins, {"version": 1, "projects": {}, "unpinned": unpinned})


@pytest.mark.parametrize("first_use", ["hook", "install"])
def test_a_stored_turn_number_becomes_a_strike_of_its_row(machine, first_use):
    chat = Saved(machine, OLD).turn(GOAL)
    before_rule = chat.tip
    chat.turn(RULE).turn(TASK).save()
    store_turn_numbers(machine, {OLD: [2], "elsewhere": [5]})
    if first_use == "install":
        assert machine.spawn("install", "--yes").status == 0
    else:
        assert RULE not in brief_of(machine, chat)
    assert json.loads(machine.pins.read_bytes())["unpinned"] == {"elsewhere": [5]}
    assert RULE not in brief_of(machine, chat)
    chat.tip = before_rule
    assert "Never log an address." in brief_of(machine, chat.turn("Never log an address.").turn(TASK))


def test_a_stored_turn_number_can_be_undone(machine, old):
    store_turn_numbers(machine, {OLD: [2]})
    assert unpin(machine, OLD, 2, "--undo", "--json").json == {"restored": [RULE]} and RULE in brief_of(machine, old)


def test_a_parents_stored_turn_numbers_reach_a_fork_only_up_to_where_it_began(machine, old, fork):
    store_turn_numbers(machine, {OLD: [2, 4]})
    brief = brief_of(machine, fork)
    assert RULE not in brief and "Never retry a refund." in brief
    assert "address" not in brief_of(machine, old)
