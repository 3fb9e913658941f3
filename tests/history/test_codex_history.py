"""A project's sessions from both clients, and the hand-over from one to the other."""

import os
import re

import pytest
from support import codex as model
from support.briefs import record, work
from support.codex_rows import Legacy, Paginated, both_formats
from support.conversation import GOAL, OTHER_GOAL, RULE, install
from support.rows import Chat

CHORE = "Make the ledger tests pass."
CLAUDE_ID = "5e551011-0000-4000-8000-000000000001"


def save(machine, rollout):
    return rollout.save(machine.home / ".codex")


def save_chat(machine, chat):
    folder = re.sub("[^A-Za-z0-9]", "-", str(machine.project))
    return machine.write(machine.home / ".claude/projects" / folder / f"{CLAUDE_ID}.jsonl", chat.data())


def listed(machine, *words):
    return [(session["id"], session["client"]) for session in machine.run("sessions", "--json", *words).json]


@pytest.fixture(params=[Paginated, Legacy])
def rollout(request, machine):
    """A session in Codex, after one in Claude Code."""
    os.utime(
        save_chat(machine, Chat(machine.project).turn(OTHER_GOAL).turn("Always keep the glossary sorted.")), (1, 1)
    )
    rollout = request.param(machine.project).turn(GOAL).turn(RULE).user(CHORE).shell("make check", "Oops", 2)
    save(machine, rollout)
    return rollout


def test_sessions_lists_both_clients_and_names_them(machine, rollout):
    assert listed(machine) == [(rollout.id, "codex"), (CLAUDE_ID, "claude")]
    assert re.findall(r"(Codex|Claude Code), (\d) turns", machine.run("sessions").out) == [
        ("Codex", "3"),
        ("Claude Code", "2"),
    ]
    assert listed(machine, "invoices") == [(rollout.id, "codex")]


def test_resume_takes_the_newest_or_the_one_named(machine, rollout):
    for query in ([], [rollout.id], ["invoices"]):
        brief = machine.run("resume", *query).out
        assert "in Codex" in brief.splitlines()[0] and RULE in brief and "`make check` exit 2" in brief
    brief = machine.run("resume", "Welsh").out
    assert "in Claude Code" in brief.splitlines()[0] and GOAL not in brief


@pytest.mark.parametrize(("word", "said", "client"), [("invoices", GOAL, "codex"), ("Welsh", OTHER_GOAL, "claude")])
def test_recall_all_searches_both_clients_and_names_them(machine, rollout, word, said, client):
    found = machine.run("recall", "--all", word).out
    assert f"{client}) t1 user: {said}" in found


def test_learn_reads_both_clients(machine, rollout):
    sessions = {entry["text"]: entry["sessions"] for entry in machine.run("learn", "--json").json}
    assert sessions[RULE] == [rollout.id] and sessions["Always keep the glossary sorted."] == [CLAUDE_ID]


def test_learn_names_the_clients(machine, rollout):
    assert "codex" in machine.run("learn").out.lower()


@both_formats
def test_subagents_and_other_projects_are_not_listed(machine, form):
    own = form(machine.project / "src").turn(GOAL)
    for each in (own, own.subagent(2).turn(CHORE), form(f"{machine.project}-two", number=3).turn(OTHER_GOAL)):
        save(machine, each)
    assert listed(machine) == [(own.id, "codex")]


def test_a_reverted_session_is_listed_once_as_it_now_stands(machine):
    first = Paginated(machine.project).turn(GOAL).turn(OTHER_GOAL)
    os.utime(save(machine, first), (1, 1))
    save(machine, first.revert(2).turn(CHORE))
    assert [(each["id"], each["task"]) for each in machine.run("sessions", "--json").json] == [(first.id, CHORE)]


def test_titles_come_from_the_index_or_the_rollout_under_codex_home(machine, monkeypatch):
    monkeypatch.setenv("CODEX_HOME", str(home := machine.folder / "elsewhere"))
    new, old = Paginated(machine.project).turn(GOAL), Legacy(machine.project, number=2).turn(CHORE).title("Green")
    new.save(home), old.save(home)
    machine.write(home / "session_index.jsonl", f'{{"id":"{new.id}","thread_name":"Zebra"}}\n')
    titles = {each["id"]: each["title"] for each in machine.run("sessions", "--json").json}
    assert titles == {new.id: "Zebra", old.id: "Green"}
    assert listed(machine, "zebra") == [(new.id, "codex")]


@both_formats
@pytest.mark.parametrize("added", ["", "\nStart with the refunds."])
def test_a_pasted_brief_is_a_link_and_not_the_users_words(machine, form, added):
    save_chat(machine, Chat(machine.project).turn(GOAL).turn(RULE, "The zebra is next."))
    rollout = form(machine.project).turn(machine.run("resume").out.strip() + added).turn(CHORE).user("And the docs.")
    brief = machine.run("dry-run", "--json", "--transcript", save(machine, rollout)).json["text"]
    assert [brief.count(words) for words in ("[Uncompact]", GOAL, RULE, CHORE)] == [1, 1, 1, 1]
    assert ("Start with the refunds." in "\n".join(record(brief))) == bool(added)
    assert "zebra" not in machine.run("learn").out


@both_formats
def test_a_pasted_brief_whose_session_is_gone_gives_no_words(machine, form):
    path = save_chat(machine, Chat(machine.project).turn(GOAL).turn(RULE))
    pasted = machine.run("resume").out
    path.unlink()
    brief = machine.brief(form(machine.project).turn(pasted).user(CHORE))
    assert CHORE in brief and GOAL not in brief and RULE not in brief


@both_formats
def test_a_new_session_is_told_how_to_carry_on_unfinished_work(machine, form):
    save(machine, form(machine.project).user(GOAL).shell("make check"))
    new = form(machine.project, number=2)
    outcome = machine.hook("SessionStart", save(machine, new), "--client", "codex", source="startup", session_id=new.id)
    assert GOAL in outcome.json["systemMessage"] and 'codex "$(' in outcome.json["systemMessage"]


@both_formats
@pytest.mark.parametrize("has_begun", [False, True])
def test_a_turn_that_hit_the_usage_limit_is_not_called_ended(machine, form, has_begun):
    rollout = form(machine.project).turn(GOAL).user(CHORE)
    if has_begun:
        rollout.say("Looking.").shell("make check")
    save(machine, rollout.hit_limit())
    state = work(machine.run("resume").out)[0]
    assert "t2" in state and "You had ended" not in state


def test_the_real_claude_code_carries_on_a_codex_session(machine, codex, client):
    install(machine)
    codex.turn(GOAL)
    codex.turn(RULE, model.patch("*** Add File: ledger.py", "+pass"), model.say("The refunds are next."))
    codex.stop()
    client.turn("/uncompact:resume")
    for words in (GOAL, RULE, "in Codex", "ledger.py", "The refunds are next."):
        assert words in client.requests[-1]
    client.turn(CHORE)
    client.turn("/compact")
    client.turn("go on")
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
    assert brief in codex.resumed[0]
    assert [brief.count(words) for words in ("[Uncompact]", GOAL, RULE, CHORE)] == [1, 1, 1, 1]


def test_the_real_codex_can_run_the_recall_that_its_brief_offers(machine, codex):
    install(machine, "--client", "codex")
    codex.trust_hooks()
    codex.turn(GOAL, model.shell("echo zebra $((6 * 7)); echo all done"))
    codex.compact()
    codex.turn("go on", lambda request: model.shell(re.search(r"`([^`]+) WORDS`", request)[1] + " zebra"))
    assert "zebra 42" in codex.requests[-1] and "zebra 42" not in codex.requests[-2]
