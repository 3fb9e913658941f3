"""Pins, and which checkout they and the snapshots belong to."""

import json
import shutil

import pytest
from support.briefs import compaction, goal_block
from support.rows import Chat, opened

PIN, OTHER_PIN = "Use metric units.", "Amounts are whole cents."


def pins(machine):
    return [pin["text"] for pin in machine.run("pin", "--json").json]


def test_pins_come_first_once_each_and_last_until_they_are_removed(machine):
    for text in ("Deploy on Tuesdays'; DROP TABLE state; --", PIN, f" {PIN} "):
        machine.run("pin", text)
    brief = machine.brief(opened().turn("Never skip a job."))
    assert goal_block(brief).splitlines()[1:3] == [f'pinned: "{pin}"' for pin in pins(machine)]
    assert "Tuesdays" in machine.run("unpin", "1").out and machine.run("unpin", "2").status == 1
    machine.skip_ahead(400 * 86400)
    machine.run("cache", "clear")
    assert machine.run("pin", "list", "--json").json == [{"number": 1, "text": PIN}]


@pytest.mark.parametrize(
    "words",
    [
        *"rm 1|remove 1 2|rm 1,2|rm #1|Remove 1|delete t2.1|clear|Clear|clear all|ls|help|1|t2|--list".split("|"),
        "Never run it with --debug",
        "Never run with --debug on",
        "Never pass --json",
        "Never pass -y",
        "Never answer with --help",
        "Never use --force",
        ["add", OTHER_PIN],
        ["remove", PIN],
        ["a " * 500 + "b"],
    ],
    ids=lambda words: str(words)[:30],
)
def test_what_reads_like_a_command_may_lose_a_word_or_is_too_long_pins_nothing(machine, words):
    machine.run("pin", PIN)
    outcome = machine.run("pin", *words.split() if isinstance(words, str) else words)
    assert outcome.status == 1 and outcome.err and pins(machine) == [PIN]


@pytest.mark.parametrize(
    "words",
    [
        ["Never run it with --debug"],
        ["--", "Never", "use", "--force"],
        ["Never", "run", "rm", "-rf"],
        ["clear", "the", "cache", "first"],
        ["Use Python 3"],
        ["不要修改配置"],
        ["a " * 499 + "bc"],
    ],
    ids=lambda words: str(words)[:30],
)
def test_any_other_text_is_pinned_as_it_was_typed(machine, words):
    text = " ".join(words).removeprefix("-- ")
    assert text in machine.run("pin", *words).out and pins(machine) == [text]


@pytest.mark.parametrize(
    "content",
    ["{broken", '{"version": 2}', '{"projects": []}', '{"projects": {"a": "b"}}', '{"unpinned": {"a": ["1"]}}'],
)
def test_a_pin_file_that_cannot_be_read_is_named_left_alone_and_costs_no_brief(machine, content):
    machine.write(machine.pins, content)
    outcome = compaction(machine, opened().turn("Never skip a job."))
    assert "cron jobs" in outcome.context and "pins.json" in outcome.json["systemMessage"]
    for words in (["pin", PIN], ["pin"], ["unpin", 1], ["unpin", "t2.1", "--transcript", "../session-1.jsonl"]):
        refused = machine.run(*words)
        assert refused.status == 1 and "pins.json" in refused.err
    assert machine.pins.read_text("utf-8") == content


def test_a_key_from_a_later_release_survives_a_change_of_pins(machine):
    machine.write(machine.pins, {"colours": ["red"]})
    machine.run("pin", PIN)
    assert json.loads(machine.pins.read_bytes())["colours"] == ["red"] and pins(machine) == [PIN]


# Which checkout they belong to

MINE, OTHERS, NONE = ([PIN], [PIN]), ([OTHER_PIN], [OTHER_PIN]), ([], [])


def leave(machine, folder, words):
    """Pin some words in a folder, and compact a session there whose task they are."""
    machine.monkeypatch.chdir(folder)
    machine.run("pin", words)
    machine.hook("SessionStart", machine.transcript(Chat().user(words)), cwd=str(folder))


def kept_in(machine, folder):
    """A folder's pins, and the tasks of its snapshots."""
    machine.monkeypatch.chdir(folder)
    return pins(machine), [snapshot["task"].strip('"') for snapshot in machine.run("snapshots", "--json").json]


@pytest.fixture
def checkout(machine):
    machine.commit({"src/a.py": ""})
    machine.git("remote", "add", "origin", "https://example.invalid/shop.git")
    leave(machine, machine.project, PIN)
    return machine.project


def test_a_repositorys_folders_and_worktrees_share_them_and_git_sees_nothing(machine, checkout):
    machine.git("worktree", "add", "-q", machine.folder / "tree")
    assert kept_in(machine, checkout / "src") == kept_in(machine, machine.folder / "tree/src") == MINE
    assert kept_in(machine, machine.home) == NONE and machine.git("status", "--porcelain", "--ignored") == ""


def test_they_follow_a_checkout_through_its_renames(machine, checkout):
    renamed = machine.move_project("renamed")
    assert kept_in(machine, renamed) == MINE
    leave(machine, renamed, OTHER_PIN)
    machine.monkeypatch.chdir(machine.folder)
    assert kept_in(machine, renamed.rename(machine.folder / "again")) == ([PIN, OTHER_PIN], [OTHER_PIN, PIN])


def test_snapshots_follow_a_checkout_that_never_had_a_pin(machine):
    machine.commit({"a.py": ""})
    compaction(machine, Chat().user(PIN))
    assert kept_in(machine, machine.move_project("renamed")) == ([], [PIN])


@pytest.mark.parametrize("was_renamed", [False, True])
def test_a_copy_starts_with_none_and_changes_none_of_the_originals(machine, checkout, was_renamed):
    original = machine.move_project("renamed") if was_renamed else checkout
    machine.hook("SessionStart", machine.folder / "new.jsonl", source="startup", cwd=str(original))
    copy = shutil.copytree(original, machine.folder / "copy")
    assert kept_in(machine, copy) == NONE and machine.run("unpin", 1).status == 1
    leave(machine, copy, OTHER_PIN)
    assert kept_in(machine, original) == MINE and kept_in(machine, copy) == OTHERS


@pytest.mark.parametrize("is_repository", [True, False])
def test_another_project_at_the_old_path_neither_inherits_nor_destroys_them(machine, checkout, is_repository):
    renamed = machine.move_project("renamed")
    if is_repository:
        machine.commit({"b.py": ""})
    assert kept_in(machine, machine.project) == NONE
    leave(machine, machine.project, OTHER_PIN)
    assert kept_in(machine, renamed) == MINE and kept_in(machine, machine.project) == OTHERS


@pytest.mark.parametrize(("remote", "kept"), [("shop", MINE), ("blog", NONE)])
def test_a_fresh_clone_at_the_same_path_keeps_those_of_its_own_remote(machine, checkout, remote, kept):
    shutil.rmtree(machine.move_project("discarded"), ignore_errors=True)
    machine.commit({"a.py": ""})
    machine.git("remote", "add", "origin", f"https://example.invalid/{remote}.git")
    assert kept_in(machine, machine.project) == kept


def test_a_folder_keeps_them_when_it_becomes_a_repository(machine):
    leave(machine, machine.project, PIN)
    machine.commit({"a.py": ""})
    assert kept_in(machine, machine.project) == MINE


def test_pins_that_were_stored_by_path_alone_follow_a_rename_after_an_install(machine):
    machine.commit({"a.py": ""})
    machine.write(machine.pins, {"version": 1, "projects": {str(machine.project): [PIN]}, "unpinned": {}})
    assert machine.spawn("install", "--yes").status == 0
    assert kept_in(machine, machine.move_project("renamed"))[0] == [PIN] and kept_in(machine, machine.project) == NONE
