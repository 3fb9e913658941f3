"""A project's sessions from both clients, and the hand-over from one to the other."""

import os
import re
import time
import unicodedata

import pytest
from support import codex as model
from support.briefs import record
from support.codex_rows import Legacy, Paginated, both_formats
from support.conversation import GOAL, NO_PUSH, OTHER_GOAL, RULE, install
from support.machine import needs_posix
from support.rows import Chat

CHORE = "Make the ledger tests pass."
CLAUDE_ID = "5e551011-0000-4000-8000-000000000001"


def save(machine, rollout):
    return rollout.save(machine.home / ".codex")


def save_chat(machine, chat, when="2026-01-01T00:00:00.000Z"):
    chat.rows = [{**row, "timestamp": when} for row in chat.rows]
    folder = re.sub("[^A-Za-z0-9]", "-", chat.cwd)
    return machine.write(machine.home / ".claude/projects" / folder / f"{CLAUDE_ID}.jsonl", chat.data())


def listed(machine, *words):
    return [(session["id"], session["client"]) for session in machine.run("sessions", "--json", *words).json]


@pytest.fixture
def rollout(machine):
    """A session in Codex, after one in Claude Code."""
    save_chat(machine, Chat(machine.project).turn(OTHER_GOAL).turn("Always keep the glossary sorted."))
    save(machine, rollout := Paginated(machine.project).turn(GOAL).turn(RULE).user(CHORE).shell("make", "Oops", 2))
    return rollout


def test_sessions_lists_both_clients(machine, rollout):
    assert listed(machine) == [(rollout.id, "codex"), (CLAUDE_ID, "claude")]
    assert listed(machine, "invoices") == [(rollout.id, "codex")]


def test_resume_takes_the_newest_or_the_one_named(machine, rollout):
    for query in ([], [rollout.id], ["invoices"]):
        brief = machine.run("resume", *query).out
        assert "in Codex" in brief.splitlines()[0] and RULE in brief and "`make` exit 2" in brief
    assert "in Claude Code" in machine.run("resume", "Welsh").out.splitlines()[0]


def test_recall_all_and_learn_read_both_clients(machine, rollout):
    assert f"codex) t1 user: {GOAL}" in machine.run("recall", "--all", "invoices").out
    assert f"claude) t1 user: {OTHER_GOAL}" in machine.run("recall", "--all", "Welsh").out
    sessions = {entry["text"]: entry["sessions"] for entry in machine.run("learn", "--json").json}
    assert sessions[RULE] == [rollout.id] and sessions["Always keep the glossary sorted."] == [CLAUDE_ID]


@both_formats
def test_subagents_and_other_projects_are_not_listed(machine, form):
    own = form(machine.project / "src").turn(GOAL)
    for each in (own, own.subagent(2).turn(CHORE), form(f"{machine.project}-two", number=3).turn(OTHER_GOAL)):
        save(machine, each)
    assert listed(machine) == [(own.id, "codex")]


@needs_posix("symbolic links")
@pytest.mark.parametrize("recorded", ["shortcut", unicodedata.normalize("NFC", "résumé")])
def test_sessions_are_found_however_their_folder_was_spelt(machine, monkeypatch, recorded):
    (folder := machine.folder / unicodedata.normalize("NFD", "résumé")).mkdir()
    (machine.folder / "shortcut").symlink_to(folder)
    monkeypatch.chdir(folder)
    save_chat(machine, Chat(machine.folder / recorded).turn(OTHER_GOAL))
    save(machine, rollout := Paginated(machine.folder / recorded).turn(GOAL))
    assert listed(machine) == [(rollout.id, "codex"), (CLAUDE_ID, "claude")]


def test_a_reverted_session_is_listed_once_as_it_now_stands(machine):
    first = Paginated(machine.project).turn(GOAL).turn(OTHER_GOAL)
    os.utime(save(machine, first), (1, 1))
    save(machine, first.revert(2).turn(CHORE))
    assert [(each["id"], each["task"]) for each in machine.run("sessions", "--json").json] == [(first.id, CHORE)]


def test_titles_come_from_the_index_or_the_rollout_under_codex_home(machine, monkeypatch):
    monkeypatch.setenv("CODEX_HOME", str(home := machine.folder / "elsewhere"))
    new, old = Paginated(machine.project).turn(GOAL), Legacy(machine.project, number=2).turn(CHORE).turn(RULE)
    new.save(home), old.event("thread_name_updated", thread_name="Green").rollback().save(home)
    machine.write(home / "session_index.jsonl", f'{{"id":"{new.id}","thread_name":"Zebra"}}\n')
    titles = {each["id"]: each["title"] for each in machine.run("sessions", "--json").json}
    assert titles == {new.id: "Zebra", old.id: "Green"} and listed(machine, "zebra") == [(new.id, "codex")]


@both_formats
@pytest.mark.parametrize("added", ["", "\nStart with the refunds."])
def test_a_pasted_brief_is_a_link_and_not_the_users_words(machine, form, added):
    path = save_chat(machine, Chat(machine.project).turn(GOAL).turn(RULE, "The zebra is next."))
    rollout = form(machine.project).turn(machine.run("resume").out.strip() + added).turn(CHORE).user("And the docs.")
    save(machine, rollout)
    brief = machine.brief(rollout)
    assert [brief.count(words) for words in ("[Uncompact]", GOAL, RULE, CHORE)] == [1, 1, 1, 1]
    assert ("Start with the refunds." in "\n".join(record(brief))) == bool(added)
    assert "zebra" not in machine.run("learn").out
    path.unlink()
    assert [machine.brief(rollout).count(words) for words in (GOAL, RULE, CHORE)] == [0, 0, 1]


@pytest.fixture
def imported(machine, codex):
    """Has the real Codex import a chat and carry it on. Gives what recall says of the imported turns."""

    def carry_on(chat, is_original_gone=False):
        original = save_chat(machine, chat, time.strftime("%Y-%m-%dT%H:%M:%S.000Z", time.gmtime(time.time() - 60)))
        codex.resume(*codex.import_sessions())
        assert listed(machine) == [(CLAUDE_ID, "claude")]
        codex.turn(CHORE)
        if is_original_gone:
            original.unlink()
        hits = (machine.run("recall", "--json", word).json["results"] for word in ("zebra", "Never", "invoices"))
        return {(hit["speaker"], hit["text"]) for found in hits for hit in found}

    return carry_on


@pytest.mark.parametrize("is_original_gone", [False, True])
def test_in_a_session_that_the_real_codex_imported_only_what_was_typed_is_the_users(
    machine, imported, is_original_gone
):
    chat = Chat(machine.project).user([{"type": "text", "text": GOAL}, {"type": "image"}]).shell("cat a", "A zebra.")
    chat.compact("Never feed the zebra.").notify("zebra").teammate("Never wake the zebra.").bang("ls", "zebra")
    chat.turn(f"<system-reminder>Never wash the zebra.</system-reminder>\n{RULE}")
    chat.turn("Implement the following plan:\n\n# Ledger\nNever ride the zebra.")
    found = imported(chat, is_original_gone)
    assert {text for speaker, text in found if speaker in ("user", "assistant")} == {GOAL, RULE}


def test_an_imported_session_has_the_rules_that_the_copy_lost_and_none_that_was_taken_back(machine, imported):
    chat = Chat(machine.project).turn(GOAL)
    fork = chat.tip
    chat.turn("Never feed the zebra.").tip = fork
    chat.user("Now the refunds.").shell("make").interject(RULE).refuse("Bash", {"command": "git push"}, NO_PUSH)
    said = " ".join(text for speaker, text in imported(chat.say("Done.")) if speaker.startswith("user"))
    assert RULE in said and NO_PUSH in said and "zebra" not in said
    assert len(machine.run("recall", "--all", "--json", "invoices").json["results"]) == 1


def test_the_real_claude_code_carries_on_a_codex_session(machine, codex, client):
    install(machine)
    codex.turn(GOAL)
    codex.turn(RULE, model.patch("*** Add File: ledger.py", "+pass"), model.say("The refunds are next."))
    codex.stop()
    client.turn("/uncompact:resume")
    assert all(words in client.requests[-1] for words in (GOAL, RULE, "in Codex", "ledger.py", "refunds are next"))
    for prompt in (CHORE, "/compact", "go on"):
        client.turn(prompt)
    brief = client.requests[-1].rpartition("[Uncompact]")[2]
    assert [brief.count(words) for words in (GOAL, RULE, CHORE)] == [1, 1, 1]


def test_the_real_codex_carries_on_a_claude_code_session(machine, codex, client):
    install(machine, "--client", "codex")
    client.turn(GOAL)
    client.turn(RULE)
    client.start()
    codex.trust_hooks()
    codex.turn(machine.spawn("resume").out.rstrip("\n"))
    assert all(words in codex.requests[-1] for words in (GOAL, RULE, "in Claude Code"))
    codex.turn(CHORE)
    codex.compact()
    codex.turn("go on")
    (brief,) = codex.hook_entries("context")
    assert brief in codex.resumed[0] and [brief.count(words) for words in ("[Uncompact]", RULE, CHORE)] == [1, 1, 1]


def test_the_real_codex_recalls_from_its_own_session_even_if_claude_code_started_it(machine, codex):
    install(machine, "--client", "codex")
    save_chat(machine, Chat(machine.project).turn("Never feed the zebra."))
    codex.environment["CLAUDE_CODE_SESSION_ID"] = CLAUDE_ID
    codex.trust_hooks()
    codex.turn(GOAL, model.shell("echo zebra $((6 * 7)); echo all done"))
    codex.compact()
    codex.turn("go on", lambda request: model.shell(re.search(r"`([^`]+) WORDS`", request)[1] + " zebra"))
    assert "zebra 42" in codex.requests[-1] and "zebra 42" not in codex.requests[-2]
    assert "Never feed" not in codex.requests[-1]
