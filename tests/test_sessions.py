"""Context that crosses sessions: listing and resuming them, forks, clears, subagents and slash commands."""

import os
import socket

import pytest
from briefs import goal_block, work
from rows import Chat
from test_links import Saved

import uncompact

GOAL, RULE, TASK = "Replace the cron jobs with a proper queue.", "Never skip a job.", "Port the mailer to Redis."
OLD, NEW = "3f9c0000-aaaa", "3f9d1111-bbbb"


@pytest.fixture
def old(machine):
    chat = Saved(machine, OLD).turn(GOAL).turn(RULE).summarise().user(TASK).edit("mailer.py")
    chat.save()
    return chat


@pytest.fixture
def new(machine, old):
    chat = Saved(machine, NEW).turn("Translate the invoices for the mailer.")
    chat.save()
    return chat


@pytest.fixture
def foreign(machine):
    """A session of another project."""
    chat = Saved(machine, "77770000-cccc", machine.folder / "other").turn("Audit the payroll mailer.")
    chat.save()
    return chat


def found(machine, *arguments):
    """The session, turn and text of each thing that `recall` finds the user to have said."""
    results = machine.run("recall", "--json", *arguments).json["results"]
    return sorted((hit.get("session", ""), hit["turn"], hit["text"]) for hit in results if hit["speaker"] == "user")


def fails(outcome, *causes):
    return outcome.status == 1 and not outcome.out and all(cause in outcome.err for cause in causes)


# sessions, resume, --session and recall --all


def test_sessions_lists_this_projects_newest_first(machine, old, new, foreign):
    Saved(machine, "unused").local("model", "opus").save()
    os.utime(old.path, (86_400, 86_400))
    os.utime(new.path, (90_000, 90_000))
    newest, oldest = machine.run("sessions", "--json").json
    assert oldest == {"id": OLD, "time": "1970-01-02T00:00:00Z", "turns": 3, "compactions": 1, "first_request": GOAL}
    assert (newest["id"], newest["turns"], newest["compactions"]) == (NEW, 1, 0)
    _, first, second = machine.run("sessions").out.splitlines()
    assert first.startswith(NEW[:8]) and second.startswith(OLD[:8]) and GOAL in second


def test_with_no_sessions_each_command_says_so(machine):
    assert "no session" in machine.run("sessions").out and machine.run("sessions", "--json").json == []
    assert fails(machine.run("resume"), "no earlier session")
    assert "No match" in machine.run("recall", "--all", "mailer").out and found(machine, "--all", "mailer") == []


def test_a_session_is_read_again_only_when_it_has_changed(machine, old, new, monkeypatch):
    machine.run("sessions")
    read, paths = uncompact._read_digest, []
    monkeypatch.setattr(uncompact, "_read_digest", lambda path, status: paths.append(path) or read(path, status))
    old.turn("Add a dashboard.").save()
    assert [session["turns"] for session in machine.run("sessions", "--json").json] == [4, 1]
    assert found(machine, "--all", "dashboard") == [(OLD, 4, "Add a dashboard.")] and paths == [str(old.path)]


def test_a_long_first_read_shows_progress_beside_the_json(machine, new, monkeypatch):
    monkeypatch.setattr(uncompact, "PROGRESS_AFTER", -1)
    outcome = machine.run("sessions", "--json")
    assert len(outcome.json) == 2 and "2 of 2" in outcome.err


def test_a_damaged_session_is_named_and_costs_no_other(machine, old):
    machine.write(old.path.with_name("damaged.jsonl"), b"\xffrubbish\n")
    outcome = machine.run("sessions", "--json")
    assert [session["id"] for session in outcome.json] == [OLD] and "damaged.jsonl" in outcome.err
    assert found(machine, "--all", "skip") == [(OLD, 2, RULE)] and RULE in machine.run("resume").out


def test_resume_gives_the_session_before_the_current_one(machine, new, foreign, monkeypatch):
    assert "invoices" in machine.run("resume").out
    monkeypatch.setenv("CLAUDE_CODE_SESSION_ID", NEW)
    brief, data = machine.run("resume").out, machine.run("resume", "--json").json
    assert brief.startswith("[Uncompact]") and RULE in brief and "earlier session" in brief and "invoices" not in brief
    assert (data["goal"], data["task"], data["state"], data["text"]) == (GOAL, TASK, "working", brief.rstrip("\n"))


def test_the_command_at_the_end_of_a_resumed_brief_searches_that_session(machine, new, monkeypatch):
    monkeypatch.setenv("CLAUDE_CODE_SESSION_ID", NEW)
    command = machine.spawn("resume", "3f9c").out.splitlines()[-1].split("`")[-2]
    assert RULE in machine.spawn(command=machine.shell(command.replace("WORDS", "skip"))).out


def test_that_command_works_for_a_session_of_another_project(machine, old, foreign):
    command = machine.spawn("resume", "7777").out.splitlines()[-1].split("`")[-2]
    assert "payroll" in machine.spawn(command=machine.shell(command.replace("WORDS", "audit"))).out


BY_ID = ["resume {}", "dry-run --session {}", "run --session {}", "recall skip --session {}", "audit --session {}"]


@pytest.mark.parametrize("line", [*BY_ID, "unpin --turn 2 --session {}"])
@pytest.mark.parametrize("flags", [[], ["--json"]], ids=["text", "json"])
def test_the_start_of_an_id_picks_a_session_over_the_current_one(machine, new, monkeypatch, line, flags):
    monkeypatch.setenv("CLAUDE_CODE_SESSION_ID", NEW)
    outcome = machine.run(*line.format("3F9C").split(), *flags)
    assert outcome.status == 0 and RULE in outcome.out and "invoices" not in outcome.out
    assert not flags or outcome.json


@pytest.mark.parametrize("line", [line for line in BY_ID if not line.startswith("run")])
def test_an_ambiguous_id_lists_the_matches_and_an_unknown_one_says_where_to_look(machine, new, line):
    assert fails(machine.run(*line.format("3f9").split()), OLD, NEW)
    assert fails(machine.run(*line.format("beef").split(), "--json"), "uncompact sessions")


def test_recall_all_searches_this_projects_sessions_and_names_each(machine, new, foreign):
    said = [(OLD, 3, TASK), (NEW, 1, "Translate the invoices for the mailer.")]
    assert found(machine, "--all", "mailer") == said
    text = machine.run("recall", "--all", "mailer").out
    assert all(f"{name[:8]} t{turn} user: {words}" in text for name, turn, words in said) and "payroll" not in text
    assert TASK in machine.run("recall", "--session", OLD[:8], "--turn", 3).out


@pytest.mark.parametrize("flags", ["--all --turn 2", "--all --session 3f9c", "--session 3f9c --transcript a.jsonl"])
def test_flags_that_disagree_about_the_session_are_refused(machine, old, flags):
    assert fails(machine.run("recall", "mailer", *flags.split()), "--session")


def test_the_worktrees_of_a_project_share_their_sessions(machine, old, monkeypatch):
    machine.commit({"a.py": "pass\n"})
    worktree = machine.folder / "elsewhere"
    machine.git("worktree", "add", "-q", worktree)
    Saved(machine, NEW, worktree).turn("Speed up the mailer.").save()
    for folder in (machine.project, worktree):
        monkeypatch.chdir(folder)
        assert [session["id"] for session in machine.run("sessions", "--json").json] == [NEW, OLD]
        assert [name for name, _, _ in found(machine, "--confined", "--all", "mailer")] == [OLD, NEW]
        assert "Speed up" in machine.run("resume").out and RULE in machine.run("resume", "3f9c").out


# recall --confined, which the model may run without asking


def files(machine):
    """Every file but the store's."""
    paths = (path for path in machine.folder.rglob("*") if machine.store.parent not in path.parents)
    return {path: path.read_bytes() for path in paths if path.is_file()}


@pytest.fixture
def service():
    """The address of a server that stands in for Supermodel's."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        yield f"http://127.0.0.1:{server.getsockname()[1]}"


def test_no_flag_or_word_makes_a_confined_recall_do_harm(machine, old, foreign, service, monkeypatch):
    machine.configure(mode="api", api_key="smsk_x", base_url=service)
    machine.run("pin", "Always lint.")
    link = old.path.with_name("link.jsonl")
    link.symlink_to(machine.transcript(foreign, "private"))
    sockets, before = [], files(machine)
    monkeypatch.setattr(socket, "socket", lambda *_, **__: sockets.append(True) or 1 / 0)
    values = ["1", "api", "user", "7777", str(foreign.path), str(link), f"../../{foreign.path.parent.name}/7777"]
    additions = [[f"--{name}"] for name in uncompact._FLAGS] + [["--confined=false"], ["--", "--json"]]
    additions += [[f"--{name}", value] for name, flag in uncompact._FLAGS.items() if flag.operand for value in values]
    additions += [[*name.split(), "--yes"] for name in uncompact._COMMANDS]
    for words in additions:
        for line in ([*words], ["mailer", *words], [*words, "run"]):
            outcome = machine.run(*uncompact.CONFINED_RECALL.split(), *line)
            assert outcome.status in (0, 1) and "payroll" not in outcome.out and "a bug" not in outcome.err, line
    assert files(machine) == before and not sockets and not machine.detached


@pytest.mark.parametrize("line", ["pin Another", "install --yes", "run", "sessions", "cache clear", "background"])
def test_confined_lets_no_other_command_run(machine, old, line):
    outcome = machine.run("--confined", *line.split())
    assert not outcome.out and "only recall" in outcome.err and list(files(machine)) == [old.path]


def test_only_a_confined_recall_is_kept_from_other_projects(machine, old, foreign):
    for flags in (["--transcript", foreign.path], ["--session", "7777"]):
        assert found(machine, "payroll", *flags) and fails(machine.run("recall", "--confined", "payroll", *flags))
    assert found(machine, "--confined", "skip", "--transcript", old.path) == [("", 2, RULE)]


def test_a_confined_recall_works_where_nothing_can_be_written(machine, old, monkeypatch):
    machine.write(machine.store.parent, "a file in the way")
    monkeypatch.setenv("CLAUDE_CODE_SESSION_ID", OLD)
    assert found(machine, "--confined", "skip") and found(machine, "--confined", "--all", "skip")


# Forks


@pytest.fixture
def fork(old):
    """It has the task from its parent's file too, and goes on in a way that the parent did not."""
    fork = old.say("Ported.").fork("fork").turn("Never retry a refund.").user("Port the billing job.").edit("bill.py")
    old.turn("Never log an address.").save()
    fork.save()
    return fork


def compacted(machine, chat):
    machine.hook("PreCompact", chat.save())
    return machine.hook("SessionStart", chat.summarise().save())


def test_a_forks_brief_is_that_of_one_session_with_the_same_history(machine, fork):
    whole = Saved(machine, "whole").turn(GOAL).turn(RULE).summarise().user(TASK).edit("mailer.py").say("Ported.")
    whole.turn("Never retry a refund.").user("Port the billing job.").edit("bill.py")
    brief = compacted(machine, fork).context
    assert GOAL in goal_block(brief) and 't4 "Never retry a refund."' in brief and "address" not in brief
    assert brief.count(TASK) == 1 and brief == compacted(machine, whole).context


def test_a_fork_of_a_fork_numbers_its_turns_straight_through(machine, fork):
    compacted(machine, fork)
    third = fork.fork("third").turn("Never page anyone at night.")
    brief = compacted(machine, third).context
    assert f't2 "{RULE}"' in brief and 't6 "Never page anyone at night."' in brief
    assert [turn for _, turn, _ in found(machine, "never", "--session", "third")] == [2, 4, 6]


def test_recall_in_a_fork_reaches_back_and_shows_nothing_twice(machine, fork, monkeypatch):
    monkeypatch.setenv("CLAUDE_CODE_SESSION_ID", "fork")
    assert found(machine, "never") == [("", 2, RULE), ("", 4, "Never retry a refund.")]
    assert machine.run("recall", "--turn", 3).out.count(TASK) == 1
    assert GOAL in machine.run("recall", "--turn", 1, "--json").json["text"]


def test_recall_all_and_sessions_count_a_forks_turns_as_its_brief_does(machine, fork):
    assert found(machine, "--all", "refund") == [("fork", 4, "Never retry a refund.")]
    assert found(machine, "--all", "skip") == [(OLD, 2, RULE)] and len(found(machine, "--all", "mailer")) == 1
    listed = {session["id"]: session for session in machine.run("sessions", "--json").json}
    assert (listed["fork"]["turns"], listed["fork"]["compactions"], listed["fork"]["first_request"]) == (5, 1, GOAL)


def test_a_missing_earlier_file_is_said_in_one_line(machine, old, fork):
    old.path.unlink()
    brief = compacted(machine, fork).context
    assert brief.count("is missing") == 1 and "Never retry a refund." in brief and RULE not in brief
    assert found(machine, "refund", "--session", "fork")


def test_recall_too_says_that_an_earlier_file_is_missing(machine, old, fork):
    old.path.unlink()
    outcome = machine.run("recall", "skip", "--session", "fork")
    assert outcome.status == 0 and "is missing" in outcome.out + outcome.err


def test_a_loop_ends_and_nothing_is_shown_twice(machine):
    one, other = Saved(machine, "one"), Saved(machine, "other")
    one = other.hand_over("one").turn(RULE).propose()
    other = one.hand_over("other").turn("Never retry a refund.").propose()
    one.save()
    assert RULE in compacted(machine, other).context
    assert [text for _, _, text in found(machine, "never", "--session", "other")] == [RULE, "Never retry a refund."]


# /clear, and a plan accepted with "clear context"


def clear(machine, chat, name="next", client="100", reason="clear"):
    """What the session `name` gets when it takes the place of `chat`."""
    machine.monkeypatch.setenv("CLAUDE_PID", client)
    if chat:
        assert machine.hook("SessionEnd", chat.path, reason=reason) == (0, "", "")
    return machine.hook("SessionStart", Saved(machine, name).path, source="clear")


def test_clear_gives_nothing_then_or_later(machine, old):
    assert clear(machine, old) == (0, "", "")
    after = Saved(machine, "next").turn("Translate the invoices.")
    assert not machine.hook("SessionStart", after.save(), "--await-plan", source="clear").out
    assert RULE not in compacted(machine, after).context


def test_resume_after_a_clear_gives_the_cleared_session_though_another_is_newer(machine, old, new, monkeypatch):
    clear(machine, old)
    monkeypatch.setenv("CLAUDE_CODE_SESSION_ID", "next")
    assert machine.run("resume", "--json").json["goal"] == GOAL


def test_with_carry_over_a_clear_gives_the_cleared_sessions_brief_once(machine, old, new):
    machine.configure(carry_over=True)
    outcome = clear(machine, old)
    assert all(words in outcome.context for words in (GOAL, RULE, TASK, "cleared", f"--session {OLD[:8]} WORDS"))
    assert "invoices" not in outcome.context and outcome.json["systemMessage"].startswith("Uncompact restored")
    assert not clear(machine, None, "later").out


def test_carry_over_gives_nothing_to_another_client_a_new_session_or_after_an_exit(machine, old, new):
    machine.configure(carry_over=True)
    assert not clear(machine, old, reason="prompt_input_exit").out
    machine.hook("SessionEnd", old.path, reason="clear")
    assert not machine.hook("SessionStart", Saved(machine, "fresh").path, source="startup").out
    assert not clear(machine, None, "second", client="200").out
    assert "invoices" in clear(machine, new, "third", client="300").context
    assert RULE in clear(machine, None).context


def test_carry_over_from_a_session_that_was_never_used_is_silent(machine, old):
    machine.configure(carry_over=True)
    assert clear(machine, Saved(machine, "unused")) == (0, "", "")


@pytest.mark.parametrize("carry_over", [False, True])
def test_an_accepted_plan_brings_the_users_words_once_and_through_compactions(machine, old, carry_over):
    machine.configure(carry_over=carry_over)
    old.propose().interrupt().save()
    at_once, heir = clear(machine, old), old.hand_over("next")
    awaited = machine.hook("SessionStart", heir.save(), "--await-plan", source="clear")
    [first] = [outcome.context for outcome in (at_once, awaited) if outcome.out]
    later = compacted(machine, heir.edit("copy.py")).context
    assert all(RULE in brief and "sent the plan back" not in brief for brief in (first, later))
    assert "Copy the rows in batches" in later


def test_a_plan_that_was_rejected_before_a_clear_gives_nothing(machine, old):
    old.propose().interrupt().save()
    assert not clear(machine, old).out
    after = Saved(machine, "next").user(f"Implement the following plan: see {old.path}")
    assert not machine.hook("SessionStart", after.save(), "--await-plan", source="clear").out


# Subagents


def subagent(machine, parent, agent, chat):
    for row in chat.rows:
        row.update(isSidechain=True, agentId=agent)
    machine.write(parent.path.with_suffix("") / f"subagents/agent-{agent}.jsonl", chat.data())


def test_a_subagent_starts_with_the_pins_and_rules_and_never_the_parents_task(machine, old):
    machine.run("pin", "Always lint.")
    outcome = machine.hook("SubagentStart", old.todos(Drain="pending").save(), agent_id="a1")
    assert outcome.json == {
        "hookSpecificOutput": {"hookEventName": "SubagentStart", "additionalContext": outcome.context}
    }
    assert RULE in outcome.context and "Always lint." in outcome.context and not machine.snapshots.exists()
    assert not any(word in outcome.context for word in ("cron", "mailer", "Drain", "## Project"))


def test_a_rule_in_the_same_message_as_the_task_comes_without_it(machine):
    chat = Saved(machine, "parent").user(f"{TASK} {RULE}")
    brief = machine.hook("SubagentStart", chat.save(), agent_id="a1").context
    assert RULE in brief and "mailer" not in brief


def test_of_many_rules_it_starts_with_400_tokens_and_gets_more_when_it_compacts(machine, old):
    machine.run("pin", "Always lint.")
    for number in range(60):
        old.turn(f"Never rename column_{number} of the orders table.")
    start, later = (
        machine.hook(event, old.save(), agent_id="a1").context for event in ("SubagentStart", "SessionStart")
    )
    assert 300 < uncompact.estimate_tokens(start) <= 400 and "Always lint." in start
    assert later.count("Never rename") == 60


def test_with_nothing_to_keep_to_a_subagent_gets_nothing_and_with_no_transcript_the_pins(machine, new):
    assert machine.hook("SubagentStart", new.path, agent_id="a1") == (0, "", "")
    machine.run("pin", "Always lint.")
    assert "Always lint." in machine.hook("SubagentStart", machine.folder / "gone.jsonl", agent_id="a1").context


def test_a_subagent_that_compacts_gets_the_rules_and_its_own_task_and_place(machine, old):
    own = Chat(machine.project).user("Find out why the exporter hangs.").edit("export.py")
    subagent(machine, old, "a1", own.shell("pytest tests/test_export.py", "FAILED test_export.py::test_big", 1))
    subagent(machine, old, "a2", Chat(machine.project).user("Count the widgets.").edit("widgets.py"))
    assert machine.hook("PreCompact", old.path, agent_id="a1") == (0, "", "")
    brief = machine.hook("SessionStart", old.path, agent_id="a1").context
    assert RULE in brief and not any(word in brief for word in ("cron", "mailer", "widgets"))
    assert all(words in "\n".join(work(brief)) for words in ("why the exporter hangs", "export.py", "test_big"))
    assert not machine.snapshots.exists()


def test_the_parents_brief_counts_a_subagents_edits_and_checks_but_not_its_task(machine, old):
    own = Chat(machine.project).user("Never touch the exporter's tests.").edit("export.py")
    subagent(machine, old, "a1", own.shell("pytest", "FAILED test_export.py::test_big", 1))
    old.call("Agent", {"prompt": "Look into it."}, result={"agentId": "a1", "status": "completed"})
    brief = compacted(machine, old).context
    assert "export.py" in brief and "test_big" in brief and "Never touch" not in brief


# Slash commands


def slash(machine, chat, name, arguments=""):
    outcome = machine.hook("UserPromptExpansion", chat.path, command_name=f"uncompact:{name}", command_args=arguments)
    assert outcome.json["hookSpecificOutput"]["hookEventName"] == "UserPromptExpansion"
    return outcome.context


@pytest.mark.parametrize(
    "text",
    ['Say "done", don\'t say `ok`.', "Keep $HOME and $(touch made) as is; a\\b", "--json", "list", "一\n  二 <b>"],
)
def test_pin_stores_the_text_exactly_as_typed(machine, old, text):
    assert "Pinned" in slash(machine, old, "pin", text)
    assert machine.run("pin", "--json").json == [{"number": 1, "text": text}] and not list(machine.project.iterdir())


def test_pin_tells_the_model_the_text_and_alone_lists_the_pins(machine, old):
    assert "Nothing is pinned" in slash(machine, old, "pin")
    assert "Always lint." in slash(machine, old, "pin", "Always lint.")
    assert "did not work" in slash(machine, old, "pin", "long " * 999)
    assert slash(machine, old, "pin", " ").endswith('\n1. "Always lint."')


def test_brief_shows_what_a_compaction_would_get_and_saves_no_snapshot(machine, old):
    assert slash(machine, old, "brief") == machine.run("dry-run").out.rstrip("\n") and not machine.snapshots.exists()
    assert RULE not in slash(machine, Saved(machine, "unused"), "brief")


def test_resume_brings_back_the_session_before_or_the_one_named(machine, old, new):
    assert RULE in slash(machine, new, "resume") and "invoices" in slash(machine, old, "resume", " 3f9d ")
    ambiguous = slash(machine, Saved(machine, "unused"), "resume", "3f9")
    assert OLD in ambiguous and NEW in ambiguous and RULE not in ambiguous


def test_another_programs_command_gets_no_answer(machine, old):
    assert machine.hook("UserPromptExpansion", old.path, command_name="pin", command_args="A") == (0, "", "")
    assert not machine.pins.exists()


def test_our_own_commands_are_not_taken_for_the_task(machine, old):
    old.skill("uncompact:brief").say("Here it is.").skill("uncompact:resume", "3f9d").say("That work is done.")
    assert machine.preview(old)["task"] == TASK


def test_what_was_pinned_by_the_command_shows_once_and_goes_when_it_is_unpinned(machine, old):
    slash(machine, old, "pin", "Always lint.")
    old.skill("uncompact:pin", "Always lint.").say("Pinned.").filler(1)
    assert machine.brief(old).count("Always lint.") == 1
    machine.run("unpin", 1)
    assert "Always lint." not in machine.brief(old)


# unpin --turn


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
