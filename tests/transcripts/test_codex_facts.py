"""The facts in each kind of Codex's rows."""

import json

import pytest
from support.codex_rows import Legacy, Paginated, both_formats, from_ide

from uncompact import (
    Answered,
    BranchSeen,
    Called,
    Compacted,
    FileDeleted,
    FileEdited,
    InstructionsLoaded,
    Interrupted,
    JobEnded,
    JobStarted,
    LinkLost,
    Moved,
    Output,
    PlanChanged,
    Ran,
    Refused,
    Replied,
    Said,
    Spawned,
    Summarised,
    Titled,
    TodosChanged,
    TurnEnded,
    Woken,
    _read_events,
)


@pytest.fixture
def events(machine):
    def read(rollout, *kinds):
        found = _read_events(str(rollout.save(machine.home / ".codex")), lambda fact: True)
        return [event for event in found if type(event.fact) in kinds]

    return read


@pytest.fixture
def facts(events):
    return lambda rollout, *kinds: [event.fact for event in events(rollout, *kinds)]


@pytest.fixture
def said(events):
    return lambda rollout: [(turn, fact.how, fact.text) for _, turn, fact in events(rollout, Said)]


def kinds_of(facts):
    return list(map(type, facts))


# Turns


@both_formats
def test_only_a_turns_first_message_is_a_prompt(said, form):
    rollout = form().user("a").steer("b").steer("c").finish().user("d").interrupt().steer("e").steer("f")
    assert said(rollout) == [
        (1, "prompt", "a"),
        (1, "mid-turn", "b"),
        (1, "mid-turn", "c"),
        (2, "prompt", "d"),
        (3, "prompt", "e"),
        (4, "prompt", "f"),
    ]


@pytest.mark.parametrize("lost", ["task_started", "turn_context"])
def test_a_turn_starts_even_if_one_of_its_opening_rows_is_lost(said, lost):
    rollout = Legacy().user("a").user("b").steer("c")
    rollout.rows = [row for row in rollout.rows if lost not in (row["type"], row["payload"].get("type"))]
    assert said(rollout) == [(1, "prompt", "a"), (2, "prompt", "b"), (2, "mid-turn", "c")]


@both_formats
def test_a_compaction_in_mid_turn_starts_no_turn(said, form):
    assert said(form().user("a").compact().steer("b")) == [(1, "prompt", "a"), (1, "mid-turn", "b")]


@both_formats
def test_replies_ends_and_compactions_come_in_order(facts, form):
    rollout = form().user("a").say(" Looking. ").say(" ").compact().finish("Done.").user("b").compact("So far.")
    found = facts(rollout.interrupt(), Replied, TurnEnded, Interrupted, Compacted, Summarised)
    assert kinds_of(found) == [Replied, Compacted, Replied, TurnEnded, Compacted, Summarised, Interrupted]
    with_text = [fact for fact in found if isinstance(fact, (Replied, Summarised))]
    assert with_text == [Replied("Looking.", False), Replied("Done.", True), Summarised("So far.")]


@both_formats
def test_what_came_with_a_prompt_is_named_beside_it(facts, form):
    rollout = form().turn("a").user("", images=["shot.png"]).finish().turn(from_ide("c"))
    rollout.turn(f"# {'x' * 99}\n## My request for Codex:\nd")
    assert [(fact.text, fact.attached) for fact in facts(rollout, Said)] == [
        ("a", []),
        ("", ["image"]),
        ("c", ["attached: Files mentioned by the user"]),
        ("d", ["attached: " + "x" * 60]),
    ]


def test_an_image_that_was_pasted_counts_like_one_from_a_file(facts):
    assert facts(Legacy().event("user_message", message="a", images=["data:"]), Said)[0].attached == ["image"]


@both_formats
def test_a_review_is_the_users_command_and_not_the_clients_wording(said, form):
    def review(rollout):
        return rollout.event("entered_review_mode") if form is Legacy else rollout.item("EnteredReviewMode")

    rollout = review(form()).user("Review the changes.").steer("a").finish().turn("b")
    review(rollout).interrupt().turn("c")
    assert said(rollout) == [(1, "command", "/review"), (1, "mid-turn", "a"), (2, "prompt", "b"), (3, "prompt", "c")]


def test_a_plan_is_approved_only_in_the_clients_words(facts):
    rollout = Paginated().user("a").item("Plan", text="# Plan").finish().turn("Shorter.")
    assert [plan[:2] for plan in facts(rollout, PlanChanged)] == [("draft", "# Plan")]
    assert [plan.state for plan in facts(rollout.turn("Implement the plan."), PlanChanged)] == ["draft", "approved"]


def test_a_goal_sets_the_model_going_each_time_that_it_changes(facts):
    rollout = Legacy()
    for objective in ("Port it.", "Port it.", "", "Test it."):
        rollout.event("thread_goal_updated", goal={"objective": objective})
    assert [woken.text for woken in facts(rollout, Woken, Said)] == ["Port it.", "Test it."]


@pytest.mark.parametrize(
    ("counts", "left"),
    [([1], "ab"), ([2], "a"), ([1, 1], "a"), ([9], ""), ([0], "abc"), ([-1], "abc"), (["1"], "abc"), ([0, 1], "ab")],
)
def test_a_rollback_drops_just_the_last_turns_with_their_work(facts, said, counts, left):
    rollout = Legacy()
    for prompt in "abc":
        rollout.turn(prompt, prompt)
    for count in counts:
        rollout.rollback(count)
    assert said(rollout.user("d")) == [(turn, "prompt", text) for turn, text in enumerate(left + "d", 1)]
    assert [reply.text for reply in facts(rollout, Replied)] == list(left)
    assert len(facts(rollout, TurnEnded)) == len(left)


def test_a_name_for_the_thread_outlives_a_rollback(facts):
    assert facts(Legacy().turn("a").title("Ledger").rollback(), Titled) == [Titled("Ledger")]


def test_a_subagents_prompts_are_the_main_agents_and_not_the_users(facts):
    found = facts(Legacy().turn("a").subagent(2).turn("b"), Said, Spawned, Woken)
    assert kinds_of(found) == [Said, Spawned, Woken]
    assert found[-1] == Woken("the main agent", "b")


# Where the session works


def test_a_fork_works_on_its_own_branch_and_follows_each_turns_folder(facts):
    parent = Legacy(branch="old").turn("a")
    parent.branch = "new"
    fork = parent.fork(2).turn("b")
    fork.cwd = "/srv/till"
    assert facts(fork.turn("c"), Moved, BranchSeen) == [("/srv/shop",), ("new",), ("/srv/till",)]


@both_formats
def test_only_the_clients_own_message_of_instructions_is_noted_as_one(facts, form):
    rollout = form().message("user", "Hello").message("developer", "# AGENTS.md instructions")
    offset = len(rollout.data())
    assert [fact[1:] for fact in facts(rollout.agents_md("Use tabs."), InstructionsLoaded)] == [(offset, True)]


# Commands


@pytest.mark.parametrize(("form", "command_events"), [(Paginated, False), (Legacy, False), (Legacy, True)])
def test_each_command_is_noted_once_with_its_status_and_output(facts, form, command_events):
    rollout = form()
    rollout.command_events = command_events
    rollout.user("a").shell("make", "built it").shell("make test", "no rule", 1).decline("make wipe")
    assert facts(rollout, Ran) == [
        Ran("make", False, 0, "", "model", "built it"),
        Ran("make test", True, 1, "no rule", "model", "no rule"),
    ]
    assert [refusal[:3] for refusal in facts(rollout, Refused)] == [("", "Bash", "make wipe")]


@both_formats
def test_a_command_that_a_hook_denied_was_neither_run_nor_refused_by_the_user(facts, form):
    assert facts(form().user("a").deny("git push", "Held."), Ran, Refused, JobStarted) == []


def test_a_command_that_outlasts_its_call_is_one_job_until_it_ends(facts):
    rollout = Legacy().user("a").start("make", 7).poll(7, "half").poll(8, "stray").poll(7, "no rule", 2).poll(7)
    found = facts(rollout, JobStarted, JobEnded, Ran)
    assert kinds_of(found) == [JobStarted, JobEnded, Ran]
    assert (found[0][:3], found[1].id, found[2][:4]) == (("7", "shell", "make"), "7", ("make", True, 2, "no rule"))
    assert facts(rollout, Output) == [("make", ""), ("make", "half"), ("make", "no rule")]


def test_a_job_ends_at_its_event_and_a_late_poll_does_not_end_it_again(facts):
    rollout = Legacy().user("a").start("make", 7).end(7)
    rollout.call("write_stdin", {"session_id": 7}, "Process exited with code 0\nOutput:\n")
    assert kinds_of(facts(rollout, JobStarted, JobEnded, Ran)) == [JobStarted, JobEnded, Ran]


def test_a_command_whose_event_follows_its_output_is_noted_once(facts):
    rollout = Legacy().user("a").shell_command("make")
    rollout.event("exec_command_end", call_id=list(rollout.calls)[-1], command=["make"], exit_code=0)
    assert [run.line for run in facts(rollout, Ran)] == ["make"]


@pytest.mark.parametrize(
    ("start", "folder", "line"),
    [
        ("/srv/shop", "file:///srv/shop", "make"),
        ("/srv/shop", "", "make"),
        ("/srv/shop", "file:///srv/shop/api", "cd /srv/shop/api && make"),
        ("/srv/my shop", "file:///srv/my%20shop", "make"),
        ("C:\\shop", "file:///C:/shop", "make"),
        ("C:/shop", "C:\\shop", "make"),
    ],
)
def test_a_command_names_its_folder_only_if_that_is_not_the_sessions(facts, start, folder, line):
    rollout = Paginated(start).item("CommandExecution", command=["sh", "-c", "make"], cwd=folder, exit_code=0)
    assert [run.line for run in facts(rollout, Ran)] == [line]


def test_the_users_own_command_is_marked_and_one_with_no_status_has_not_ended(facts):
    rollout = Paginated().item("CommandExecution", command=["a"], source="user_shell", exit_code=0)
    assert [(run.line, run.runner) for run in facts(rollout.item("CommandExecution", command=["b"]), Ran)] == [
        ("a", "user")
    ]


def test_a_script_of_old_code_mode_can_be_searched_and_shows_a_change_of_branch(facts):
    rollout = Legacy(code_mode=True).user("a").shell("git switch topic", "Switched to branch 'topic'\n")
    assert facts(rollout, BranchSeen, Ran) == [("main",), ("topic",)]
    assert ["git switch topic" in output.command for output in facts(rollout, Output)] == [True]


def test_calls_of_one_reply_each_get_their_own_output(facts):
    rollout = Legacy().user("a")
    calls = [rollout.request("exec_command", {"cmd": f"job{number}"})[0] for number in range(3)]
    for status, call in enumerate(reversed(calls)):
        rollout.output(call, f"Exit code: {status}\nOutput:\n")
    assert [(run.line, run.status) for run in facts(rollout, Ran)] == [("job2", 0), ("job1", 1), ("job0", 2)]


# Patches, todos and questions


@both_formats
def test_a_patch_edits_deletes_or_moves_a_file_only_if_it_was_applied(facts, form):
    rollout = form("/p").user("a").edit("a", "add").edit("b", "delete").edit("c", move_to="d")
    found = facts(rollout.edit("e", outcome="declined").edit("f", outcome="unverified"), FileEdited, FileDeleted)
    changes = {(type(fact), fact.path) for fact in found}
    assert changes == {(FileEdited, "/p/a"), (FileDeleted, "/p/b"), (FileDeleted, "/p/c"), (FileEdited, "/p/d")}


def test_only_a_declined_patch_is_a_refusal(facts):
    rollout = Paginated("/p").user("a").edit("a", outcome="declined").edit("b", outcome="failed")
    assert [fact[:3] for fact in facts(rollout.item("Other", status="declined"), Refused, FileEdited)] == [
        ("", "Edit", "/p/a")
    ]


@pytest.mark.parametrize("wrap", [str, lambda text: json.dumps({"output": text})], ids=["plain", "in JSON"])
def test_a_patch_with_no_event_is_known_by_its_report(facts, wrap):
    report = "M stray\nSuccess. Updated the following files:\nA a\nM /q/b\nD c\n"
    found = facts(Legacy("/p").call("apply_patch", "patch", wrap(report)), FileEdited, FileDeleted)
    assert found == [FileEdited("/p/a"), FileEdited("/q/b"), FileDeleted("/p/c")]


@both_formats
def test_a_list_of_steps_replaces_the_todos_only_if_it_was_accepted(facts, form):
    rollout = form().plan(("Port", "completed"), ("Test", "pending")).call("update_plan", {"plan": []}, "Bad input")
    (change,) = facts(rollout.call("other", {"plan": []}, "Plan updated"), TodosChanged)
    assert change.whole_list and [todo[1:] for todo in change.todos] == [("Port", "completed"), ("Test", "pending")]


@both_formats
def test_a_question_is_open_until_its_answer_and_only_the_tool_for_that_asks_one(facts, form):
    rollout = form().ask("Which?", "Redis").call("survey", {"questions": [{"id": "a", "question": "Why?"}]})
    found = facts(rollout, Called, Answered)
    assert [fact[:2] for fact in found] == [("Which?",), ("Which?", "Redis"), ("",), ("",)]


# Earlier files


def test_a_fork_takes_its_parent_up_to_the_fork_even_from_the_archive(machine, facts, said):
    parent = Paginated().turn("a")
    fork = parent.fork(2).turn("c")
    assert len(facts(fork, LinkLost)) == 1
    path = parent.turn("b").save(machine.home / ".codex")
    machine.write(machine.home / ".codex/archived_sessions" / path.name, path.read_bytes())
    path.unlink()
    assert (said(fork), facts(fork, LinkLost)) == ([(1, "prompt", "a"), (2, "prompt", "c")], [])


def test_a_subagent_has_the_users_words_from_its_own_parent(machine, said):
    parent = Paginated().turn("a")
    for rollout in (parent, Paginated(number=3).turn("b")):
        rollout.save(machine.home / ".codex")
    assert said(parent.subagent(2)) == [(1, "prompt", "a")]


def test_a_thread_that_only_names_a_parent_reads_nothing_of_it(machine, facts):
    parent = Paginated().turn("a")
    parent.save(machine.home / ".codex")
    assert facts(Paginated(number=2, parent_thread_id=parent.id), Said, LinkLost) == []


def test_a_move_that_was_rolled_back_is_noted_again(facts):
    rollout = Legacy().turn("a").turn("b")
    rollout.cwd = "/srv/other"
    assert facts(rollout.turn("c").rollback(2).turn("d"), Moved)[-1] == Moved("/srv/other")
