"""What the pin file and a snapshot hold, exactly, and what is done when one is not as it should be."""

import json
import time

import pytest
from support.briefs import record
from support.rows import Chat, opened

RULE = "Never edit the ledger."
NOON = 1_800_014_400.25  # 2027-01-15 12:00:00 UTC


def pins(machine):
    return [pin["text"] for pin in machine.run("pin", "--json").json]


def snapshot(machine, chat, **fields):
    machine.hook("PreCompact", machine.transcript(chat), **fields)
    return machine.run("snapshots", "show", "--json").json


def section(heading, saved):
    return saved["text"].partition(f"\n## {heading}\n")[2].partition("\n## ")[0].splitlines()


# Pins


def test_a_pin_has_from_1_to_1000_characters_and_is_kept_once(machine):
    texts = [" ", "a", "a " * 499 + "bc", "a " * 500 + "b", " a "]
    assert [machine.run("pin", text).status == 0 for text in texts] == [False, True, True, False, True]
    assert pins(machine) == texts[1:3]


@pytest.mark.parametrize(
    "stored",
    [{"version": 2}, {"projects": []}, {"projects": {"a": "b"}}, {"struck": [1]}, {"unpinned": {"a": ["1"]}}],
    ids=str,
)
def test_a_pin_file_of_another_shape_is_named_left_alone_and_costs_no_brief(machine, stored):
    machine.write(machine.pins, stored)
    refused, brief = machine.run("pin", RULE), machine.run("dry-run", "--transcript", machine.transcript(opened()))
    assert refused.status and "pins.json" in refused.err and json.loads(machine.pins.read_bytes()) == stored
    assert "pins.json" in brief.err and "cron jobs" in brief.out


def test_a_key_from_a_later_release_survives_a_change_of_pins(machine):
    machine.write(machine.pins, {"colours": ["red"]})
    machine.run("pin", RULE)
    stored = json.loads(machine.pins.read_bytes())
    assert (stored["version"], stored["colours"], list(stored["projects"].values())) == (1, ["red"], [[RULE]])


def test_strikes_add_up_and_an_undo_takes_back_only_its_own(machine):
    rules = [RULE, "Always run the tests.", "Never push to main."]
    chat = opened().turn(rules[0]).turn(rules[1]).turn(rules[2])
    for flags in (("--turn", 2), ("--turn", 3), ("--turn", 4), ("--turn", 3, "--undo")):
        outcome = machine.run("unpin", *flags, "--json", "--transcript", machine.transcript(chat))
        assert list(outcome.json.values()) == [[rules[flags[1] - 2]]]
    assert [rule["text"] for rule in machine.preview(chat)["rules"]] == [rules[1]]


def test_a_turn_with_nothing_to_strike_is_refused(machine):
    path = machine.transcript(opened().turn("Never mind.").refuse("Bash", {"command": "ls"}, ""))
    for turn in (2, 9):
        assert "holds no rule" in machine.run("unpin", "--turn", turn, "--transcript", path).err


# Snapshots


def test_a_snapshot_is_named_and_headed_by_its_time_in_utc(machine, monkeypatch):
    monkeypatch.setattr(time, "time", lambda: NOON)
    first, second = snapshot(machine, opened()), snapshot(machine, opened().turn(RULE), trigger="")
    assert first["path"].endswith("2027-01-15T12-00-00.250000Z.md")
    assert second["path"].endswith("2027-01-15T12-00-00.250001Z.md")
    assert [first[key] for key in ("when", "trigger", "session")] == ["2027-01-15 12:00:00 UTC", "auto", "session-1"]
    assert (first["task"], second["trigger"]) == ('"Replace the cron jobs with a proper queue."', "unknown")


def test_a_snapshot_from_a_clock_that_ran_ahead_counts_as_the_oldest(machine, monkeypatch):
    for trigger, seconds in (("ahead", 60), ("old", -60), ("new", 0)):
        monkeypatch.setattr(time, "time", lambda seconds=seconds: NOON + seconds)
        snapshot(machine, opened(), trigger=trigger)
    newest = sorted(machine.snapshots.glob("*.md"))[1]
    for name in ("notesZ.md", "2027 notes.md"):
        machine.write(newest.with_name(name), newest.read_bytes())
    assert [saved["trigger"] for saved in machine.run("snapshots", "--json").json] == ["new", "old", "ahead"]


def test_a_snapshot_holds_the_last_reply_or_the_end_of_a_long_one(machine):
    def reply(chat):
        return section("Last assistant message", snapshot(machine, chat))

    assert reply(Chat().user("Go.").say("One.").say("Two.").say("Three.")) == ['- "Three."']
    assert reply(Chat().turn("Go.", "Before.").user("Again.")) == ['- "Before."']
    assert reply(Chat().turn("Go.", "word " * 299 + "end")) == [f'- "{"word " * 299}end"']
    assert reply(Chat().turn("Go.", "word " * 400 + "end")) == [f'- "…{"word " * 298}end"']


def test_a_snapshots_rules_come_with_what_they_lean_on_and_what_may_withdraw_them(machine):
    chat = (
        opened()
        .turn("Hello. Add a cache. Never let it grow. Bye.")
        .turn("What is that?")
        .turn("You can push to my fork.")
    )
    assert section("Rules and decisions", snapshot(machine, chat.answer("Which?", "Redis"))) == [
        '- t2 "… Add a cache. Never let it grow. …"',
        '- t4 "You can push to my fork."',
        '- t4 (you asked "Which?") "Redis"',
    ]


@pytest.mark.parametrize(("sections", "words"), [(["rules"], [RULE]), (["work"], ["cron jobs"])])
def test_a_snapshot_that_stands_in_for_a_transcript_keeps_to_the_chosen_sections(machine, sections, words):
    machine.configure(sections=sections)
    snapshot(machine, opened().turn(RULE).turn("Now port the mailer."))
    machine.transcript(b"")
    brief = machine.hook("SessionStart", machine.folder / "session-1.jsonl").context
    assert [each for each in (RULE, "cron jobs") if each in brief] == words


def test_of_a_snapshots_rules_the_newest_get_the_room(machine):
    machine.configure(max_tokens=200, sections=["rules"])
    chat = opened()
    for number in range(30):
        chat.turn(f"Never edit anything in zone {number}.")
    snapshot(machine, chat)
    lines = record(machine.hook("SessionStart", machine.transcript(b"")).context)
    assert 3 < len(lines) < 30
    assert lines == [f't{number + 2} "Never edit anything in zone {number}."' for number in range(30 - len(lines), 30)]
