"""What a call of Claude Code's and its result prove, and what they do not."""

import pytest
from support.rows import REFUSAL, Chat

from uncompact import (
    Answered,
    BranchSeen,
    Called,
    Committed,
    FileEdited,
    FileRead,
    HistoryRewritten,
    JobEnded,
    JobStarted,
    Output,
    PlanChanged,
    ProgramMissing,
    Published,
    Ran,
    Refused,
    Reported,
    Said,
    StashChanged,
    TodosChanged,
    _read_events,
)

PULL = "https://example.com/shop/shop/pull/7"
COMMIT = "[topic 3f9c2ab] Add receipts\n 1 file changed"
SAVED = "Saved working directory and index state WIP on main"
SWITCHED = "Switched to a new branch 'topic'"


@pytest.fixture
def facts(machine):
    """The facts of some kinds in a chat."""

    def read(chat, *kinds):
        return [event.fact for event in _read_events(str(machine.transcript(chat)), lambda fact: type(fact) in kinds)]

    return read


def bare(cwd="/srv/shop"):
    """A chat whose rows name no branch."""
    return Chat(cwd, branch="")


# Commands


def test_a_command_is_noted_with_its_status_and_its_whole_output_is_kept_for_searching(facts):
    chat = bare().shell("make", "one\nbuilt it\n").shell("make test", "no such rule", 2)
    assert facts(chat, Ran) == [
        Ran("make", False, 0, "", "model", "built it"),
        Ran("make test", True, 2, "no such rule", "model", "no such rule"),
    ]
    assert facts(chat, Output) == [Output("make", "one\nbuilt it\n"), Output("make test", "no such rule")]


def test_a_command_has_no_status_where_the_row_proves_none(facts):
    chat = bare().call("Bash", {"command": "a"}, "Timed out", error=True)
    chat.call("Bash", {"command": "b"}, result={"returnCodeInterpretation": "No matches found"})
    chat.call("PowerShell", {"command": "c"}, result={"hiddenRunFailure": True})
    assert [run[:3] for run in facts(chat, Ran)] == [("a", True, None), ("b", False, None), ("c", True, None)]


def test_a_command_that_never_ran_or_never_ended_is_no_run(facts):
    chat, make = bare(), ("Bash", {"command": "make"})
    for error in ("<tool_use_error>Bad input", "Permission denied by a rule", "PreToolUse:Bash hook error"):
        chat.call(*make, error, error=True)
    chat.call(*make, "Not allowed", error=True, toolDenialKind="rule").call(*make, result={"interrupted": True})
    chat.call("Bash", {"command": "make", "run_in_background": True}).call("Grep", {}, "Exit code 2", error=True)
    assert facts(chat, Ran, Refused, JobStarted, JobEnded) == []


@pytest.mark.parametrize(
    ("output", "quoted"),
    [
        ("start\n3 passed\nbye", "3 passed"),
        ("start\n2 tests failed\nbye", "2 tests failed"),
        ("start\nFAIL: test_a\nbye", "FAIL: test_a"),
        ("\x1b[32m3 passed\x1b[0m", "3 passed"),
        ("the password may fail", ""),
        ("1 passed\n2 passed\nnext\n3 passed\n4 failed", "2 passed\n3 passed\n4 failed"),
        ("1 passed\n" + "noise\n" * 1_000, ""),
    ],
    ids=range(7),
)
def test_of_a_command_that_worked_only_the_last_test_results_are_quoted(facts, output, quoted):
    assert [run.output for run in facts(bare().shell("make test", output), Ran)] == [quoted]


def test_of_a_failed_command_the_last_whole_lines_are_quoted(facts):
    lines = [f"line {number:04}" for number in range(1_000)]
    outputs = ["\n".join(lines), "a\nb", "x" * 5_000 + " the end", "x" * 5_000 + " y\nthe end", "x" * 5_000 + " z\n"]
    chat = bare()
    for output in outputs:
        chat.shell("make", output, 1)
    long, *others = (run.output for run in facts(chat, Ran))
    assert 500 <= len(long) < 520 and long.split("\n") == lines[-len(long.split("\n")) :]
    assert others == ["a\nb", "the end", "the end", "z"]


def test_a_last_line_is_fit_to_quote_only_if_it_is_short_and_has_several_words(facts):
    fitting = "a " + "b" * 158
    chat = bare().shell("a", "").shell("a", "one two\nword").shell("a", fitting).shell("a", fitting + "b")
    assert [run.last_line for run in facts(chat, Ran)] == ["", None, fitting, None]


def test_a_program_is_missing_only_if_the_line_itself_ran_it(facts):
    chat = bare().shell("rg x", "bash: rg: command not found", 127).shell("ls; fd", "zsh: command not found: fd", 127)
    chat.shell("sudo jq .", "sh: 1: sudo: not found", 127).shell("cat log", "bash: tsc: command not found")
    assert facts(chat, ProgramMissing) == [("rg",), ("fd",), ("sudo",)]


def test_an_address_is_published_only_by_a_command_that_makes_one_and_worked(facts):
    chat = bare().shell("gh pr view", PULL).shell("gh pr create", PULL, 1).shell("echo gh pr create", PULL)
    chat.shell("gh pr create", f"It is like {PULL}")
    assert facts(chat, Published) == []
    chat.shell("gh pr create -f", f"Creating\n{PULL}").shell("glab mr note 1 && glab issue create -t x", PULL)
    assert facts(chat, Published) == [(PULL, "gh pr create"), (PULL, "glab mr note or glab issue create")]


def test_of_many_addresses_from_one_line_the_last_three_are_noted(facts):
    chat = bare().shell("xargs gh issue create", "\n".join(f"{PULL}{number}" for number in range(5)))
    assert [link.address for link in facts(chat, Published)] == [f"{PULL}2", f"{PULL}3", f"{PULL}4"]


# Git


@pytest.mark.parametrize(
    ("line", "amends", "branches"),
    [
        ("git commit -m x", False, ["topic"]),
        ("git commit --amend", True, ["topic"]),
        ("git add . && git commit --amend", True, ["topic"]),
        ("git commit --amend; git commit", False, ["topic"]),
        ("git revert HEAD", False, ["topic"]),
        ("git; git cherry-pick 1a2b3c4", False, ["topic"]),
        ("cd /srv/shop && git commit", False, ["topic"]),
        ("git -c a=b -C /srv/shop commit", False, ["topic"]),
        ("git commit -C HEAD", False, ["topic"]),
        ("git -c a=b commit", False, ["topic"]),
        ("git -C ../other commit", False, []),
        ("cd ../other && git commit", False, []),
    ],
)
def test_a_commit_that_git_reports_names_the_branch_only_in_the_sessions_own_folder(facts, line, amends, branches):
    chat = bare().shell(line, COMMIT)
    assert facts(chat, Committed) == [Committed("3f9c2ab", "Add receipts", "topic", amends, by_another=False)]
    assert [seen.branch for seen in facts(chat, BranchSeen)] == branches


def test_the_branch_is_that_of_a_lines_last_commit(facts):
    chat = bare().shell("git commit; git commit; git commit", "[a 1111111] A\n[b 2222222] B\n[c 3333333] C")
    assert facts(chat, BranchSeen) == [("c",)]


def test_a_commit_in_a_scratch_repository_on_another_machine_or_in_a_log_is_not_the_sessions(facts):
    chat = bare()
    for line in ("cd /tmp/try && git commit", "git -C $TMPDIR/x commit", "ssh box git commit", "git log --grep commit"):
        chat.shell(line, COMMIT)
    assert facts(chat.shell("hg commit", COMMIT), Committed, BranchSeen) == []
    assert facts(bare("").shell("cd /tmp/try && git commit", COMMIT), Committed) == []


def test_a_project_that_lies_in_a_temporary_folder_keeps_its_commits(facts):
    assert len(facts(bare("/tmp/shop").shell("cd /tmp/shop/api && git commit", COMMIT), Committed)) == 1


def test_a_commit_by_the_users_own_command_is_marked_as_not_the_models(facts):
    assert [commit.by_another for commit in facts(bare().bang("git commit", COMMIT), Committed)] == [True]


def test_the_branch_changes_where_a_command_that_switches_says_so(facts):
    switching = ["git switch -c topic", "git fetch && git checkout -b topic", "gh pr checkout 7"]
    lines = [*switching, "cat switch.log", "git commit", "cd /tmp/x && git switch topic"]
    assert [line for line in lines if facts(bare().shell(line, SWITCHED), BranchSeen) == [("topic",)]] == switching


def test_only_a_command_that_can_take_commits_away_rewrites_history(facts):
    rewriting = ["reset --hard HEAD~1", "reset origin/main", "reset 3f9c2ab", "rebase main", "pull --rebase"]
    harmless = ["reset", "reset HEAD a", "reset HEAD~1 -- a", "rebase --abort", "pull; git stash", "log --rebase"]
    found = [words for words in rewriting + harmless if facts(bare().shell(f"git {words}"), HistoryRewritten)]
    assert found == rewriting


def test_a_stash_changes_only_where_git_did_not_refuse(facts):
    cases = {
        ("git stash", SAVED, 0): ["pushed"],
        ("git stash -u", SAVED, 0): ["pushed"],
        ("git stash save wip", SAVED, 0): ["pushed"],
        ("git status; git stash push && make; git stash pop", SAVED, 0): ["pushed", "dropped"],
        ("git stash", "No local changes to save", 0): [],
        ("git stash list", SAVED, 0): [],
        ("git stash drop", "Dropped", 0): ["dropped"],
        ("git stash pop", "error: Your local changes would be overwritten", 1): [],
        ("git stash pop", "fatal: not a git repository", 128): [],
        ("git stash clear", "", 0): ["cleared"],
        ("git stash clear", "error", 1): [],
    }
    assert {run: [change for (change,) in facts(bare().shell(*run), StashChanged)] for run in cases} == cases


# Files


def test_a_file_counts_as_read_or_edited_only_if_the_call_worked(facts):
    chat = bare().read("a.py").edit("b.py").edit("c.py", error=True).call("Write", {"file_path": "d.py"})
    chat.call("NotebookEdit", {"notebook_path": "/e.ipynb"}).call("Write", {}).call("Edit", {})
    assert facts(chat, FileRead) == [FileRead("/srv/shop/a.py")]
    assert facts(chat, FileEdited, PlanChanged) == list(
        map(FileEdited, ["/srv/shop/b.py", "/srv/shop/d.py", "/e.ipynb"])
    )


def test_the_clients_plan_file_is_no_edited_file_but_a_projects_own_plan_is(facts):
    plans = ["/home/dev/.claude/plans/a.md", r"C:\Users\dev\.claude-work\plans\a.md"]
    others = ["/a/.claude/plans/a.txt", "/a/.claude/notes/a.md", "/a/claude/plans/a.md", "/a/.github/plans/a.md"]
    chat = bare().call("Edit", {"file_path": plans[0]})
    for path in plans + others:
        chat.call("Write", {"file_path": path, "content": "# Plan"})
    assert [edit.path for edit in facts(chat, FileEdited)] == others
    assert [plan.path for plan in facts(chat, PlanChanged)] == plans


def test_a_servers_tool_edits_a_file_only_if_it_writes_one_on_this_machine(facts):
    chat = bare().call("mcp__fs__write_file", {"path": "a"}).call("mcp__fs__read_file", {"path": "b"})
    chat.call("mcp__hub__create_file", {"path": "c", "repo": "x"}).call("mcp__fs__write_file", {})
    chat.call("mcp__fs__edit_file", {"path": "d", "dryRun": True}).call("mcp__fs__Move_File", {"destination": "e"})
    assert facts(chat, FileEdited) == [FileEdited("a"), FileEdited("e")]


def test_a_servers_tool_publishes_only_what_it_created(facts):
    chat = bare().call("mcp__hub__get_pull", {}, PULL).call("mcp__hub__create_pull", {}, f"Made {PULL} now")
    assert facts(chat.call("mcp__hub__add_label", {}), Published) == [Published(PULL, "create_pull")]


# Questions and refusals


def test_a_question_is_open_until_it_is_answered_or_fails(facts):
    asked = "AskUserQuestion", {"questions": [{"question": "Which?"}, {"question": "When?"}]}
    assert facts(bare().begin_call(*asked), Called) == [Called("Which? When?")]
    assert facts(bare().call(*asked), Called)[-1] == facts(bare().call(*asked, error=True), Called)[-1] == Called("")
    assert [bool(call.question) for call in facts(bare().plan("# Plan"), Called)] == [True, False]


def test_each_answer_comes_with_its_question_and_the_note_beside_it(facts):
    details = {
        "answers": {"A?": "Redis", "B?": ["Red", "Blue"], "C?": "Later", "D?": "My own words", "E?": " "},
        "annotations": {"C?": {"notes": "After lunch"}, "D?": {"notes": "own words "}, "F?": {"notes": "A note"}},
        "response": "Ask less.",
    }
    chat = bare().call("AskUserQuestion", {}, result=details)
    answers = {"A?": "Redis", "B?": "Red, Blue", "C?": "Later\nAfter lunch", "D?": "My own words", "F?": "A note"}
    assert facts(chat, Answered) == [Answered(*pair, "row-2") for pair in answers.items()]
    assert facts(chat, Said) == [Said("Ask less.", "mid-turn", "row-2")]


def test_an_apps_numbered_answers_count_only_if_each_question_has_one(facts):
    asked = "mcp__app__AskUserQuestion", {"questions": [{"question": "A?"}, {"question": "B?"}]}
    chat = bare().call(*asked, "Answers:\n1. Yes\n2. No").call(*asked, "1. Yes")
    assert facts(chat, Answered) == [Answered("A?", "Yes", "row-2"), Answered("B?", "No", "row-2")]


@pytest.mark.parametrize(
    ("output", "fields", "reason", "while_running"),
    [
        (REFUSAL, {}, "", False),
        (
            f"{REFUSAL}the user said: No. Last week the user said: wait.",
            {},
            "No. Last week the user said: wait.",
            False,
        ),
        (f"{REFUSAL}the user said: cut", {"userFeedback": "In full."}, "In full.", False),
        (f"{REFUSAL}It was stopped while running.\nthe user said: Slow.", {}, "Slow.", True),
        (f"{REFUSAL}the user said:\nIt stopped while running.", {}, "It stopped while running.", False),
        ("Denied.", {"toolDenialKind": "user-rejected", "userFeedback": " Not now. "}, "Not now.", False),
    ],
    ids=range(6),
)
def test_a_refusal_has_the_users_reason_and_the_call(facts, output, fields, reason, while_running):
    chat = bare().call("Bash", {"command": "make"}, output, error=True, **fields)
    assert facts(chat, Refused, Ran, PlanChanged) == [Refused(reason, "Bash", "make", "row-2", while_running)]


def test_a_plan_is_refused_only_with_a_reason_and_a_wish_to_clarify_is_no_refusal(facts):
    chat = (
        bare().refuse("ExitPlanMode", {}, "").refuse("AskUserQuestion", {}, "The user wants to clarify these questions")
    )
    assert facts(chat, Refused) == []
    chat.refuse("ExitPlanMode", {}, "Too big.")
    assert [refusal.reason for refusal in facts(chat, Refused)] == ["Too big."]
    assert [plan.state for plan in facts(chat, PlanChanged)] == ["draft", "draft", "rejected"]


# Background work


def test_each_kind_of_background_work_starts_under_its_own_id(facts):
    chat = bare().start("make watch", "b1").launch("a1").workflow("w1", "run-1").schedule("c1", "Check it.")
    chat.call("Task", {"description": "port"}, result={"status": "async_launched", "agentId": "a2"})
    chat.call("Agent", {"description": "test", "name": "ann"}, result={"status": "teammate_spawned", "name": "x"})
    chat.call("Agent", {"description": "lint"}, result={"status": "teammate_spawned", "teammate_id": "bob"})
    chat.call("Monitor", {"description": "log"}, result={"taskId": "m1"}).call("ScheduleWakeup", {"reason": "CI"})
    assert [job[:3] for job in facts(chat, JobStarted, JobEnded)] == [
        ("b1", "shell", "make watch"),
        ("a1", "agent", "survey"),
        ("w1", "workflow", "sweep"),
        ("c1", "scheduled", "0 * * * * Check it."),
        ("a2", "agent", "port"),
        ("ann", "teammate", "test"),
        ("bob", "teammate", "lint"),
        ("m1", "monitor", "log"),
        ("wake-up", "scheduled", "CI"),
    ]


def test_a_subagent_that_was_waited_for_reports_its_own_words(facts):
    chat = bare().call("Agent", {"description": "a"}, "Done. Used 9 tokens.", {"content": [{"text": "Done."}]})
    assert facts(chat.call("Task", {"description": "b"}, "Found."), Reported) == [("a", "Done."), ("b", "Found.")]


def test_a_job_ends_when_a_tool_stops_it_or_cannot_find_it(facts):
    chat = (
        bare().call("KillShell", {"shell_id": "a"}).call("TaskStop", {"task_id": "b"}, "It is not running", error=True)
    )
    chat.call("TaskOutput", {"task_id": "c"}, "No task found", error=True)
    chat.call("TaskOutput", {"task_id": "d"}, "Timed out", error=True).call(
        "Read", {"id": "e"}, "not found", error=True
    )
    chat.call("ScheduleWakeup", {"stop": True}).call("ScheduleWakeup", {}, result={"stopped": True})
    ends = [("a", "stopped"), ("b", "gone"), ("c", "gone"), ("wake-up", "stopped"), ("wake-up", "stopped")]
    assert [end[:2] for end in facts(chat, JobEnded)] == ends


@pytest.mark.parametrize(
    ("output", "details", "ends"),
    [
        ("", {"status": "running"}, []),
        ("", {}, []),
        ("", {"status": "completed", "exitCode": 0, "stdout": "a\n3 passed"}, [("completed", "3 passed")]),
        ("", {"task": {"status": "completed", "exitCode": 1, "output": "a\nb"}}, [("failed", "a\nb")]),
        ("", {"status": "killed", "exitCode": 137}, [("killed", "")]),
        ("<status>failed</status><output>No disk</output>", {}, [("failed", "No disk")]),
    ],
)
def test_a_look_at_a_job_ends_it_only_if_it_shows_an_end(facts, output, details, ends):
    chat = bare().call("TaskOutput", {"task_id": "b1"}, output, details)
    assert facts(chat, JobEnded) == [JobEnded("b1", *end) for end in ends]


def test_each_notice_in_a_row_ends_its_own_job(facts):
    notices = [
        "<task-id>a</task-id><status>completed</status><summary>exit code 0</summary>",
        "<agent-id>b</agent-id><status>completed</status><summary>exit code 2</summary>",
        "<shell-id>c</shell-id><status>killed</status><summary>exit code 137</summary>",
        "<task-id>d</task-id><event>[Monitor timed out]</event>",
        "<task-id>e</task-id><event>a new line</event>",
        "<status>completed</status>",
    ]
    between = "<task-id>f</task-id><status>completed</status>"
    chat = bare().user(between.join(f"<task-notification>{notice}</task-notification>" for notice in notices))
    ends = [("a", "completed"), ("b", "failed"), ("c", "killed"), ("d", "stopped")]
    assert [end[:2] for end in facts(chat, JobEnded)] == ends


def test_a_teammate_ends_when_it_agrees_to_shut_down(facts):
    chat = bare().teammate("Still busy.", "ann").teammate('{"type":"shutdown_approved"}', "bob")
    assert facts(chat, JobEnded) == [JobEnded("bob", "completed")]


# Todos


def test_a_list_of_todos_replaces_the_old_one_and_a_single_change_does_not(facts):
    tasks = [{"id": number, "subject": f"Step {number}", "status": "pending"} for number in ("10", "9", "2")]
    chat = bare().call("TaskList", {}, result={"tasks": tasks}).call("TaskList", {})
    chat.call("TaskCreate", {"subject": "A"}, result={"task": {"id": 11}})
    chat.call("TaskCreate", {"subject": "B"}, "Task #12 created")
    chat.call("TaskUpdate", {"taskId": 11, "status": "completed"}, "Updated\nA file was not found")
    chat.call("TaskUpdate", {"taskId": 13}, "Task not found").call(
        "TaskUpdate", {"taskId": 14}, result={"success": False}
    )
    assert facts(chat.call("TeamDelete", {}), TodosChanged) == [
        ([("2", "Step 2", "pending"), ("9", "Step 9", "pending"), ("10", "Step 10", "pending")], True),
        ([("11", "A", "pending")], False),
        ([("12", "B", "pending")], False),
        ([("11", "", "completed")], False),
        ([], True),
    ]


def test_of_a_subagents_calls_only_those_that_change_shared_state_count(facts):
    chat = bare().delegated("Edit", {"file_path": "/a"}).delegated("Read", {"file_path": "/b"})
    chat.delegated("TodoWrite", {"todos": []}).delegated("TaskCreate", {"subject": "A"}, "Task #1 created")
    chat.delegated("Bash", {"command": "git stash"}, SAVED)
    shared = [FileEdited("/a", by_another=True), ([("1", "A", "pending")], False), StashChanged("pushed")]
    assert facts(chat, FileEdited, FileRead, TodosChanged, StashChanged, Ran) == shared
