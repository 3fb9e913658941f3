"""Pins: words that the user puts in every brief."""

import pytest
from support.briefs import record
from support.rows import opened


def test_pins_come_first_are_labelled_and_can_be_removed(machine):
    for text in ("Deploy on Tuesdays'; DROP TABLE state; --", "Use metric units.", "Use metric units."):
        machine.run("pin", text)
    chat = opened().turn("\n".join(f"Never rename column_{number}." for number in range(50)))
    assert record(machine.brief(chat, "--max-tokens", 400))[:2] == [
        'pinned: "Deploy on Tuesdays\'; DROP TABLE state; --"',
        'pinned: "Use metric units."',
    ]
    assert "Tuesdays" in machine.run("unpin", "1").out and machine.run("unpin", "2").status == 1
    machine.skip_ahead(400 * 86400)
    machine.run("cache", "clear")
    assert machine.run("pin", "list", "--json").json == [{"number": 1, "text": "Use metric units."}]


def test_pins_belong_to_one_repository_and_all_its_worktrees(machine, monkeypatch):
    machine.commit({"src/a.py": ""})
    machine.run("pin", "Use metric units.")
    machine.git("worktree", "add", "-q", machine.folder / "tree")
    monkeypatch.chdir(machine.folder / "tree/src")
    assert "metric" in machine.run("run").out
    monkeypatch.chdir(machine.home)
    assert "Nothing is pinned" in machine.run("pin").out


def test_a_pin_that_does_not_fit_is_reported(machine):
    machine.configure(max_tokens=200)
    assert "1 pin did not fit" in machine.run("pin", "Remember this. " * 60).err
    outcome = machine.hook("SessionStart", machine.transcript(opened()))
    assert "1 pin did not fit" in outcome.json["systemMessage"] and "Left out: 1 pin" in outcome.context


@pytest.mark.parametrize("content", ["{broken", '{"projects": {"/a": "b"}}', '{"version": 2}'])
def test_a_pin_file_that_cannot_be_read_is_reported_and_never_overwritten(machine, content):
    machine.write(machine.pins, content)
    assert machine.run("pin", "More.").status == 1 and machine.pins.read_text("utf-8") == content
    outcome = machine.hook("SessionStart", machine.transcript(opened()))
    assert "cron jobs" in outcome.context and "pins.json" in outcome.json["systemMessage"]


# Which repository a pin belongs to

PIN, OTHER_PIN = "Use metric units.", "Amounts are whole cents."


def pins_in(machine, folder):
    machine.monkeypatch.chdir(folder)
    return [pin["text"] for pin in machine.run("pin", "--json").json]


@pytest.fixture
def renamed(machine):
    """Where a checkout with a pin lies after it was renamed. An empty folder has its old path."""
    machine.commit({"a.py": ""})
    machine.run("pin", PIN)
    return machine.move_project("renamed")


def test_pins_follow_a_renamed_checkout_and_can_be_changed_there(machine, renamed):
    assert PIN in machine.hook("SessionStart", machine.transcript(opened()), cwd=str(renamed)).context
    assert pins_in(machine, renamed) == [PIN]
    machine.run("pin", OTHER_PIN)
    assert machine.run("unpin", 1, "--json").json == {"removed": [PIN]} and pins_in(machine, renamed) == [OTHER_PIN]


@pytest.mark.parametrize("is_repository", [True, False])
def test_another_project_at_the_old_path_neither_inherits_pins_nor_destroys_them(machine, renamed, is_repository):
    if is_repository:
        machine.commit({"b.py": ""})
    assert PIN not in machine.hook("SessionStart", machine.transcript(opened())).context
    assert pins_in(machine, machine.project) == []
    machine.run("pin", OTHER_PIN)
    assert pins_in(machine, renamed) == [PIN] and pins_in(machine, machine.project) == [OTHER_PIN]


@pytest.mark.parametrize(("remote", "pins"), [("shop", [PIN]), ("blog", [])])
def test_a_fresh_clone_at_the_same_path_keeps_the_pins_of_its_own_remote(machine, remote, pins):
    machine.commit({"a.py": ""})
    machine.git("remote", "add", "origin", "https://example.invalid/shop.git")
    machine.run("pin", PIN)
    machine.move_project("discarded")
    machine.commit({"a.py": ""})
    machine.git("remote", "add", "origin", f"https://example.invalid/{remote}.git")
    assert pins_in(machine, machine.project) == pins


def test_a_folder_keeps_its_pins_when_it_becomes_a_repository(machine):
    machine.run("pin", PIN)
    machine.commit({"a.py": ""})
    assert pins_in(machine, machine.project) == [PIN]


def test_pins_that_were_stored_by_path_alone_follow_a_rename_after_an_install(machine):
    machine.commit({"a.py": ""})
    machine.write(machine.pins, {"version": 1, "projects": {str(machine.project): [PIN]}, "unpinned": {}})
    assert machine.spawn("install", "--yes").status == 0
    assert pins_in(machine, machine.move_project("renamed")) == [PIN] and pins_in(machine, machine.project) == []


def test_a_pin_leaves_nothing_in_the_working_tree(machine):
    machine.commit({"a.py": ""})
    machine.run("pin", PIN)
    assert machine.git("status", "--porcelain", "--ignored") == ""


def test_a_flag_among_the_words_of_a_pin_is_refused_and_not_dropped(machine):
    outcome = machine.run("pin", "Never", "run", "with", "--debug", "on")
    assert outcome.status == 1 and "put the text in quotes" in outcome.err and machine.run("pin", "--json").json == []
    assert machine.run("pin", "--json", "Never", "--", "use", "--force").json[0]["text"] == "Never use --force"
