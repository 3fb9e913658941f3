"""Where the work stopped: what the assistant found, and what the tools prove."""

import pytest
from briefs import after, left_out, record, work
from rows import Chat, opened

import uncompact

FOUND = "The worker drops the lock before it acknowledges the job."
FINDING, STEPS = "You last reported (t2): ", "Your own steps (some may be done): "
JOBS, FAILED = "In the background, no end seen: ", "Failed when last run "


def searching():
    return opened().user("Find out why some jobs run twice.")


# Findings and steps


@pytest.mark.parametrize(
    "replies",
    [
        [FOUND],
        ["At first sight the scheduler is to blame for this.", FOUND],
        [FOUND, "Let me look at one more caller of the worker."],
        [FOUND, "Now update the tests of the worker module.", "Checking the imports of the worker module.", "Done."],
        [f"Good, let me see. {FOUND} I'll open the scheduler next."],
        [f"My plan:\n1. Read the worker's main loop\n2. Read the scheduler\n\n{FOUND}"],
        [f"## **{FOUND}**\n```\nlock.release()\n```\n---"],
        [f"{FOUND} You could also add a metric. It would show each repeat."],
        [f"{FOUND} Is the scheduler sound? It seems so to me."],
        [f"{FOUND}\n\nNext steps:\n- add a metric\n- add an alert"],
    ],
)
def test_the_latest_finding_is_quoted_without_announcements_or_suggestions(machine, replies):
    chat = searching()
    for reply in replies:
        chat.say(reply).read("worker.py")
    assert after(FINDING, machine.brief(chat)) == f'"{FOUND}"'


@pytest.mark.parametrize("reply", [f"Why twice? {FOUND}", "Caching causes the stale lock in the worker."])
def test_a_finding_may_open_like_a_question_or_an_announcement(machine, reply):
    assert reply.split("? ")[-1] in after(FINDING, machine.brief(searching().say(reply).read("a.py")))


def test_a_finding_may_be_a_list_and_a_long_one_is_cut(machine):
    brief = machine.brief(searching().say("Two causes stand out.\n- a lost lock\n- a late ack"))
    assert after(FINDING, brief) == '"Two causes stand out. - a lost lock - a late ack"'
    cut = after(FINDING, machine.brief(searching().say(f"{FOUND} " * 300)))
    assert cut.startswith(f'"{FOUND}') and 100 < uncompact.estimate_tokens(cut) < 135


def test_the_finding_and_the_reads_of_an_earlier_task_are_not_this_ones(machine):
    chat = searching().read("worker.py").say(FOUND).user("Add a dark theme.").read("theme.css").read("base.css")
    brief = machine.brief(chat)
    assert FOUND not in brief and after("Read for this task: ", brief) == "base.css, theme.css"


def test_a_file_that_was_edited_for_the_task_is_not_also_listed_as_read(machine):
    chat = opened().edit("old.py").user("Find the leak.").read("old.py").read("new.py").edit("new.py")
    chat.call("Read", {"file_path": "/srv/shop/gone.py"}, error=True).call("Read", {"file_path": "/x.py"}, aside=True)
    assert after("Read for this task: ", machine.brief(chat)) == "old.py"


def test_the_assistants_own_steps_are_shown_while_it_carries_them_out(machine):
    chat = searching().say("Two are sound. Remaining:\n- the mailer\n- the export\nThat is all.").edit("a.py")
    assert after(STEPS, machine.brief(chat.say("Checking an import."))) == '"Remaining: - the mailer - the export"'


@pytest.mark.parametrize(
    "then",
    [
        lambda chat: chat.say("All are checked."),
        lambda chat: chat.user("thanks").read("a.py"),
        lambda chat: chat.user("Add a dark theme.").read("a.py"),
        lambda chat: chat.todos(Check_the_rest="pending"),
        lambda chat: chat.plan("1. Check the rest"),
    ],
    ids=["finished", "a later turn", "another task", "a todo list", "a plan"],
)
def test_steps_that_are_stale_or_said_better_are_not(machine, then):
    chat = searching().say("Remaining:\n- the mailer\n- the export").read("a.py")
    assert after(STEPS, machine.brief(chat)) and not after(STEPS, machine.brief(then(chat)))


@pytest.mark.parametrize("reply", ["Remaining:\n- the mailer", "These are sound:\n- the mailer\n- the export"])
def test_not_every_list_is_steps(machine, reply):
    assert not after(STEPS, machine.brief(searching().say(reply).read("a.py")))


def test_suggestions_that_the_user_never_took_up_are_not_next_steps(machine):
    chat = searching().say(f"{FOUND}\n\nPossible next steps:\n- add a dashboard\n- add an alert")
    for brief in (machine.brief(chat), machine.brief(chat.notify("job1").read("a.py"))):
        assert FOUND in brief and "dashboard" not in brief


# Todos and plans


def test_tasks_follow_creation_updates_failures_and_subagents(machine):
    chat = opened()
    for number, subject in enumerate(["Write", "Test", "Ship", "Toast", "Rest"], 1):
        chat.call("TaskCreate", {"subject": subject}, "Created.", {"task": {"id": str(number)}})
    chat.call("TaskCreate", {"subject": "Nap"}, "Task #6 created").call("TaskUpdate", {"taskId": 6, "subject": "Doze"})
    chat.delegated("TaskUpdate", {"taskId": "1", "status": "completed"})
    chat.call("TaskUpdate", {"taskId": "2", "status": "in_progress"}, result={"success": True})
    chat.call("TaskUpdate", {"taskId": "3", "status": "completed"}, "No.", {"success": False})
    chat.call("TaskUpdate", {"taskId": "3", "status": "completed"}, "Task not found")
    chat.call("TaskUpdate", {"taskId": "4", "status": "deleted"}, result={"success": True})
    chat.call("TaskUpdate", {"taskId": "5", "status": "completed"}, aside=True)
    chat.call("TaskUpdate", {"taskId": "77", "status": "pending"})
    chat.call("TodoWrite", {"todos": [{"content": "The subagent's own", "status": "pending"}]}, aside=True)
    todos = [(todo["text"], todo["status"]) for todo in machine.preview(chat)["todos"]]
    assert todos == [("Test", "in_progress"), ("Ship", "pending"), ("Doze", "pending")]


def test_a_listing_replaces_the_tasks_and_puts_them_in_order(machine):
    tasks = [{"id": number, "subject": f"Step {number}", "status": "pending"} for number in ("10", "9")]
    chat = opened().todos(Old="pending").call("TaskList", {}, result={"tasks": tasks}).call("TaskList", {})
    assert [todo["text"] for todo in machine.preview(chat)["todos"]] == ["Step 9", "Step 10"]


def test_todos_are_shown_with_their_age(machine):
    chat = opened().todos(Gone="pending").todos(Plan="completed", Fill="pending", Drain="in_progress")
    assert after("Open todos ", machine.brief(chat)) == "(as of t1): [open] Fill; [doing] Drain"
    assert after("Open todos ", machine.brief(chat.filler(3))).startswith("(as of t1, 3 turns ago): ")


def test_of_too_many_todos_the_one_under_way_is_shown_and_the_rest_are_counted(machine):
    many = {f"Move_job_number_{number}_to_the_queue": "pending" for number in range(60)}
    brief = machine.brief(opened().todos(**many, Drain="in_progress"), "--max-tokens", 400)
    assert "[doing] Drain" in brief and left_out(brief)["todo"] == 60 - brief.count("[open]") > 0


def test_hundreds_of_finished_tasks_do_not_push_out_an_open_one(machine, monkeypatch):
    monkeypatch.setattr(uncompact, "MAX_TODOS", 3)
    chat = opened()
    for number in range(12):
        chat.call("TaskCreate", {"subject": f"Step {number}"}, f"Task #{number} created")
        chat.call("TaskUpdate", {"taskId": number, "status": "completed" if number > 1 else "pending"})
    assert [todo["text"] for todo in machine.preview(chat)["todos"]] == ["Step 0", "Step 1"]


@pytest.mark.parametrize("words", ["We're shelving the queue.", "Undo everything.", "Ditch the whole approach."])
@pytest.mark.parametrize(
    "lay_out", [lambda chat: chat.plan("1. Remove cron"), lambda chat: chat.todos(Remove_cron="pending")]
)
def test_todos_and_a_plan_are_never_shown_without_the_words_that_call_them_off(machine, lay_out, words):
    chat = lay_out(opened()).turn(words).filler(3)
    briefs = [machine.brief(chat, "--max-tokens", budget, "--sections", "work") for budget in (100, 200, 400)]
    assert all(words in brief for brief in briefs if "Remove cron" in brief) and "Remove cron" in briefs[-1]


def test_words_from_before_a_list_do_not_call_it_off(machine):
    chat = opened().user("Undo everything.").todos(Remove_cron="pending").filler(1)
    brief = machine.brief(chat, "--sections", "work")
    assert "Remove cron" in brief and "Undo" not in brief


def test_only_the_newest_plan_is_shown_and_never_as_finished(machine):
    chat = opened().plan("1. Use carrier pigeons", "/plans/old.md").turn("Think again about the transport.")
    brief = machine.brief(chat.plan("# Broker\n1. Install Redis\n2. Move the jobs").say("All done!"))
    assert after("Newest plan ", brief) == "(t2, approved): Broker; 1. Install Redis; 2. Move the jobs"
    assert "pigeons" not in brief and "plan mode" not in brief


@pytest.mark.parametrize(
    ("plan", "steps"),
    [
        ("# Move\n## Context\n1. Cron is slow\n## Step 1: Add\n## 2. Drop", "Move; Step 1: Add; 2. Drop"),
        ("- a note\n1. Add\n   - a detail\n2. Drop\n## Verification\n1. Run it", "1. Add; 2. Drop"),
        ("Some context.\n- Add\n- Drop", "Add; Drop"),
        ("# Move\n## How\nAdd one, then drop the other.", "Move; Add one, then drop the other."),
    ],
)
def test_a_plan_is_shown_by_its_steps(machine, plan, steps):
    assert after("Newest plan (t1, approved): ", machine.brief(opened().plan(plan))) == steps


def test_a_draft_is_marked_and_plan_mode_is_named_until_approval(machine):
    path, steps = "/home/u/.claude/plans/calm-fox.md", "\n".join(f"{n}. Move job number {n} over" for n in range(1, 60))
    chat = opened().call("EnterPlanMode", {}).call("Write", {"file_path": path, "content": steps})
    brief = machine.brief(chat.user("Shorten the draft.").call("Edit", {"file_path": path}))
    assert "Still in plan mode" in brief and f"(t1, draft, not approved): {path}: 1. Move job" in brief
    assert "job number 12" not in brief and brief.count("calm-fox") == 1 and "→ edited" not in brief
    brief = machine.brief(chat.refuse("ExitPlanMode", {"plan": steps}, "too many steps"))
    assert after("Newest plan ", brief) == f"(t2, draft, sent back by the user): {path}"
    assert "Still in plan mode" in brief and 't2 sent the plan back: "too many steps"' in record(brief)
    brief = machine.brief(chat.plan("1. Move them all", path))
    assert "plan mode" not in brief and after("Newest plan ", brief) == f"(t2, approved): {path}: 1. Move them all"


def test_an_edit_to_an_approved_plans_file_leaves_it_approved(machine):
    path = "/home/u/.claude/plans/calm-fox.md"
    chat = opened().plan("1. Move them all", path).user("Tick off the first step.").call("Edit", {"file_path": path})
    assert after("Newest plan ", machine.brief(chat)).startswith("(t1, approved)")


def test_a_plan_sent_back_without_a_word_is_not_shown(machine):
    brief = machine.brief(opened().refuse("ExitPlanMode", {"plan": "1. Use pigeons"}, ""))
    assert after("Newest plan ", brief).endswith("to be revised") and "Still in plan mode" in brief
    assert len(record(brief)) == 1


@pytest.mark.parametrize("path", ["docs/plans/q3.md", ".claude/notes/q3.md", ".claude/plans/q3.py", ".git/plans/q3.md"])
def test_another_file_is_no_plan(machine, path):
    brief = machine.brief(opened().edit(path))
    assert after("Edited, newest first: ", brief) == path and not after("Newest plan", brief)


@pytest.mark.parametrize(
    ("enter", "leave"),
    [
        (
            lambda chat: chat.user("Plan it.", permissionMode="plan"),
            lambda chat: chat.user("Go.", permissionMode="auto"),
        ),
        (
            lambda chat: chat.row("permission-mode", permissionMode="plan").turn("Plan the move."),
            lambda chat: chat.row("permission-mode", permissionMode="default"),
        ),
        (
            lambda chat: chat.row("attachment", attachment={"type": "plan_mode"}).row(
                "attachment", attachment={"type": "plan_mode_exit", "isSubAgent": True}
            ),
            lambda chat: chat.row("attachment", attachment={"type": "plan_mode_exit"}),
        ),
        (lambda chat: chat.call("EnterPlanMode", {}), lambda chat: chat.edit("a.py")),
    ],
)
def test_plan_mode_is_followed_in_each_clients_rows(machine, enter, leave):
    chat = enter(opened())
    assert after("Still in plan mode", machine.brief(chat))
    assert not after("Still in plan mode", machine.brief(leave(chat)))


# Files and git


def test_edited_files_are_the_successful_calls_newest_first(machine):
    chat = opened().edit("a.py").call("Write", {"file_path": "/w.py"}).call("MultiEdit", {"file_path": "/m.py"})
    chat.call("NotebookEdit", {"notebook_path": "/n.ipynb"}).delegated("Edit", {"file_path": "/sub.py"})
    chat.edit("failed.py", error=True).read("read.py").edit("a.py").begin_call("Edit", {"file_path": "/unanswered.py"})
    assert machine.preview(chat)["edited_files"] == ["/srv/shop/a.py", "/sub.py", "/n.ipynb", "/m.py", "/w.py"]


def test_older_edits_are_listed_by_folder(machine):
    chat = opened()
    for path in ["x.py", "y.py", "lib/e.py", "ui/d.js", "ui/c.js", "ui/b.js", "ui/a.js"]:
        chat.edit(path)
    assert (
        after("Edited, newest first: ", machine.brief(chat))
        == "ui/a.js, ui/b.js, ui/{c.js, d.js}, lib/e.py, y.py, x.py"
    )


def test_files_that_a_command_changed_count_where_git_shows_them(machine):
    machine.commit({"a.py": "old", "b.py": "old", "c.py": "old"})
    machine.write("a.py", "newer"), machine.write("b.py", "newer")
    chat = Chat(machine.project).user("Rename the helper.", timestamp="2020-01-01T00:00:00.000Z").edit("b.py")
    assert machine.preview(chat.shell("grep -r old ."))["edited_files"] == [f"{machine.project}/b.py"]
    preview = machine.preview(chat.shell("sed -i s/old/newer/ a.py").shell("ls").user("Now rename its callers."))
    assert preview["edited_files"] == [f"{machine.project}/b.py", f"{machine.project}/a.py"]
    assert after("Also changed in this session, as git shows: ", preview["text"]) == "a.py"


def test_commits_are_listed_and_follow_their_request(machine):
    chat = opened().user("Add retries.").edit("a.py").committed("1a2b3c4", "Add retries").committed("5d6e7f8", "Tidy")
    chat.user("Take the old fix too.").shell("git cherry-pick 99", "[main 9a9a9a9] Fix the lock")
    brief = machine.brief(chat.delegated("Bash", {"command": "git commit"}, "[main 1a2b3c4] Add retries"))
    assert (
        after("Committed, newest first: ", brief)
        == "9a9a9a9 Fix the lock (t3); 5d6e7f8 Tidy (t2); 1a2b3c4 Add retries (t2)"
    )
    assert [line.partition(" → ")[2] for line in record(brief)] == ["edited, committed 5d6e7f8", "committed 9a9a9a9"]


@pytest.mark.parametrize(
    ("command", "output", "status", "deed"),
    [
        (
            "git add . && git commit -m x && git push",
            "[main (root-commit) 1a2b3c4] x\nrejected",
            1,
            "committed 1a2b3c4",
        ),
        ("git -C api commit -m x", "[detached HEAD 1a2b3c4] x", 0, "committed 1a2b3c4"),
        ("git commit -qam x", "", 0, "committed"),
        ("git commit --quiet -m x", "", 0, "committed"),
        ("git commit -qam x", "the hook failed", 1, ""),
        ("git commit -qam x; true", "nothing to commit, working tree clean", 0, ""),
        ("git commit --dry-run -m quick", "Changes to be committed", 0, ""),
        ("cat git-commit.log", "[main 1a2b3c4] x", 0, ""),
    ],
)
def test_only_a_commit_that_was_made_counts(machine, command, output, status, deed):
    brief = machine.brief(opened().shell(command, output, status))
    assert record(brief)[0].partition(" → ")[2] == deed
    assert bool(after("Committed, newest first: ", brief)) == ("1a2b3c4" in deed)


def test_an_amended_commit_is_replaced(machine):
    chat = opened().committed("1a2b3c4", "Add retrys").shell("git commit --amend", "[main 5d6e7f8] Add retries")
    assert after("Committed, newest first: ", machine.brief(chat)) == "5d6e7f8 Add retries (t1)"


SAVED = "Saved working directory and index state WIP on main"


@pytest.mark.parametrize(
    ("command", "output", "status", "left"),
    [
        ("git stash list", "stash@{0}", 0, "t1, t2"),
        ("git stash apply", "", 0, "t1, t2"),
        ("git stash -uq", "", 0, "t1, t2, t3"),
        ("git stash && make", SAVED, 2, "t1, t2, t3"),
        ("git stash", "No local changes to save", 0, "t1, t2"),
        ("git stash", "fatal: index.lock exists", 128, "t1, t2"),
        ("git stash && make; git stash pop", f"{SAVED}\nDropped refs/stash@{{0}}", 0, "t1, t2"),
        ("git stash pop -q", "", 0, "t1"),
        ("git stash drop && make", "Dropped refs/stash@{0}", 2, "t1"),
        ("git stash pop", "error: your changes would be overwritten", 1, "t1, t2"),
        ("git stash pop | tail", "CONFLICT\nThe stash entry is kept in case you need it again.", 0, "t1, t2"),
        ("git stash clear", "", 0, ""),
        ("git stash clear", "fatal: not a git repository", 128, "t1, t2"),
        ("git push && echo stash", "", 0, "t1, t2"),
    ],
)
def test_a_stash_is_named_until_it_is_popped(machine, command, output, status, left):
    chat = opened().shell("git stash", SAVED).user("Try the other fix.").shell("git stash push -m wip", SAVED)
    brief = machine.brief(chat.user("Compare the two fixes.").shell(command, output, status))
    assert after("git stash, not popped: ", brief) == left


@pytest.mark.parametrize(
    ("command", "output", "status", "branch"),
    [
        ("git switch -c try/redis", "Switched to a new branch 'try/redis'", 0, "try/redis"),
        ("git checkout a && git checkout dev && make", "Switched to branch 'a'\nSwitched to branch 'dev'", 2, "dev"),
        ("git checkout -q -b try/redis origin/main", "", 0, "try/redis"),
        ("git checkout -q -B try/redis", "", 0, "try/redis"),
        ("git switch -q dev", "", 0, "dev"),
        ("git switch -q $NEXT", "", 0, "main"),
        ("git switch dev", "no such thing", 128, "main"),
        ("git switch dev | cat", "fatal: invalid reference: dev", 0, "main"),
        ("git checkout app.py", "Updated 1 path", 0, "main"),
        ("cat git-checkout.log", "Switched to branch 'dev'", 0, "main"),
    ],
)
def test_the_branch_is_the_one_just_switched_to(machine, command, output, status, branch):
    brief = machine.brief(opened().shell(command, output, status).say("Done."))
    assert after("In /srv/shop on branch ", brief) == branch


def test_the_place_follows_the_session(machine):
    chat = opened()
    chat.cwd, chat.branch = "/srv/trees/queue", "feature/queue"
    assert work(machine.brief(chat.edit("worker.py")))[1:] == [
        "In /srv/trees/queue on branch feature/queue",
        "Edited, newest first: worker.py",
    ]
    chat.branch = "HEAD"
    assert "In /srv/trees/queue" in work(machine.brief(chat.say("Detached.")))


def test_the_checkout_knows_the_branch_best(machine):
    machine.commit({"a.py": ""})
    machine.git("switch", "-qc", "by-hand")
    assert (
        after(f"In {machine.project} on branch ", machine.brief(Chat(machine.project).turn("Add a job."))) == "by-hand"
    )


# Commands, skills and checks

WORKAROUND = "`./tools/restore --no-owner friday.dump` worked after `pg_restore friday.dump` failed (t1)"


@pytest.mark.parametrize(
    ("between", "is_shown"),
    [
        ([], True),
        (["ls", "cat friday.dump", "pwd", "ls -l", "mkdir out", "touch out/x"], True),
        (["mkdir out"] * 3, False),
    ],
)
def test_the_command_that_worked_soon_after_one_that_failed_is_kept(machine, between, is_shown):
    chat = opened().shell("pg_restore friday.dump", "role does not exist", 1)
    for command in between:
        chat.shell(command)
    chat.shell("./tools/restore --no-owner friday.dump").shell("gzip friday.dump").filler(1)
    assert [line for line in work(machine.brief(chat)) if "worked after" in line] == [WORKAROUND] * is_shown


@pytest.mark.parametrize(
    "chat",
    [
        opened().shell("pg_restore friday.dump", "", 1).shell("pg_restore friday.dump"),
        opened().shell("cat friday.dump", "", 1).shell("pg_restore friday.dump"),
        opened().shell("pg_restore friday.dump", "", 1).shell("python <<EOF\nload('x')\nEOF\nrm friday.dump"),
        opened().shell("pytest tests/test_a.py", "", 1).shell("black tests/test_a.py"),
        opened()
        .call("Bash", {"command": "pg_restore friday.dump"}, "PreToolUse:Bash hook error", error=True)
        .shell("./restore friday.dump"),
    ],
    ids=["the same again", "only a look", "a script", "a check", "blocked"],
)
def test_no_other_pair_of_commands_is_a_workaround(machine, chat):
    lines = work(machine.brief(chat))
    assert lines and not [line for line in lines if "worked after" in line]


def test_the_newest_skills_are_named(machine):
    chat = opened()
    for name in ("oldest", "pdf", "deploy", "pdf", "charts"):
        chat.call("Skill", {"skill": name})
    brief = machine.brief(chat.call("Skill", {"skill": "missing"}, error=True))
    assert after("Skills loaded: ", brief) == "charts (t1), pdf (t1), deploy (t1)"


def red():
    return opened().shell("cargo test", "test queue::drains ... FAILED", 101)


def test_a_failing_check_is_shown_with_its_names_and_whether_files_changed_since(machine):
    assert after(FAILED, machine.brief(red())) == "(t1): `cargo test`: queue::drains"
    assert after(FAILED, machine.brief(red().filler(1))) == "(t1, files edited since): `cargo test`: queue::drains"


@pytest.mark.parametrize(("count", "end"), [(6, "T5"), (7, "T5 and 1 more")])
def test_many_failures_are_counted(machine, count, end):
    output = "\n".join(f"--- FAIL: TestT{number}" for number in range(count))
    assert after(FAILED, machine.brief(opened().shell("go test ./...", output, 1))).endswith(end)


def test_a_check_that_failed_in_another_folder_names_it(machine):
    chat = opened().shell("cd api && go test ./...", "--- FAIL: TestTax", 1).shell("cd web && go test ./...", "ok")
    assert after(FAILED, machine.brief(chat)) == "(t1): `go test ./...` in api/: TestTax"
    assert after(FAILED, machine.brief(opened().shell("cd /srv/shop && cargo test", "", 1))) == "(t1): `cargo test`"


CARGO = {"command": "cargo test"}
NO_PASS = {
    "a hidden status": lambda chat: chat.shell("cargo test >/dev/null 2>&1; echo $?", "101"),
    "a swallowed status": lambda chat: chat.shell("cargo test -q || true"),
    "a cut-off pipe": lambda chat: chat.shell("cargo test 2>&1 | head -2", "Compiling queue\nrunning 9 tests"),
    "no such command": lambda chat: chat.shell("cargo test 2>&1 | tail", "sh: cargo: command not found"),
    "the client saw it fail": lambda chat: chat.call("Bash", CARGO, "", {"hiddenRunFailure": "tests"}),
    "interrupted": lambda chat: chat.call("Bash", CARGO, "", {"interrupted": True}),
    "only started": lambda chat: chat.call("Bash", {**CARGO, "run_in_background": True}),
    "killed": lambda chat: chat.start("cargo test", "job1").notify("job1", "killed"),
    "failed in the background": lambda chat: chat.start("cargo test", "job1").notify("job1", "failed"),
    "ended with a bad status": lambda chat: chat.start("cargo test", "job1").user(
        "<task-notification><task-id>job1</task-id><status>completed</status>"
        "<summary>Done (exit code 101)</summary></task-notification>"
    ),
    "read with a bad status": lambda chat: chat.start("cargo test", "job1").call(
        "BashOutput", {"bash_id": "job1"}, "", {"status": "completed", "exitCode": 101}
    ),
    "an agent of that name": lambda chat: chat.call(
        "Agent", {"description": "cargo test"}, result={"isAsync": True, "agentId": "a1"}
    ).notify("a1"),
    "another check": lambda chat: chat.shell("cargo clippy", "Finished"),
}


@pytest.mark.parametrize("run", NO_PASS)
def test_only_a_run_that_visibly_passed_clears_a_failure(machine, run):
    brief = machine.brief(NO_PASS[run](red()))
    assert after(FAILED, brief).endswith(": queue::drains") and brief.count(FAILED) == 1


@pytest.mark.parametrize(
    "run",
    [
        lambda chat: chat.shell("cargo test"),
        lambda chat: chat.shell("cargo test 2>&1 | tail -3", "test result: ok. 9 passed; 0 failed"),
        lambda chat: chat.shell("cat > src/q.rs <<'END'\nfn drain() {}\nEND\ncargo test", "test result: ok. 9 passed"),
        lambda chat: chat.call("PowerShell", {"command": r"C:\Rust\bin\cargo.exe test"}),
        lambda chat: chat.delegated("Bash", CARGO),
        lambda chat: chat.start("cargo test", "job1").notify("job1"),
    ],
)
def test_such_a_run_does(machine, run):
    assert not after(FAILED, machine.brief(run(red())))


def test_a_new_failure_replaces_the_old_and_a_narrow_pass_clears_its_part(machine):
    chat = opened().shell("pytest", "FAILED a.py::test_old", 1)
    chat.shell("pytest", "FAILED a.py::test_one\nFAILED b.py::test_two", 1).shell("pytest a.py", "1 passed")
    assert after(FAILED, machine.brief(chat)) == "(t1): `pytest`: b.py::test_two"


@pytest.mark.parametrize(
    "blocked",
    [{"output": "<tool_use_error>Cancelled</tool_use_error>"}, {"output": "No.", "toolDenialKind": "permission-rule"}],
)
def test_a_check_that_was_not_allowed_to_run_has_not_failed(machine, blocked):
    assert not after(FAILED, machine.brief(opened().call("Bash", CARGO, error=True, **blocked)))


def test_a_background_checks_output_names_what_failed(machine):
    output = "<status>failed</status>\ntest queue::fills ... FAILED"
    chat = opened().start("cargo test", "job1").call("TaskOutput", {"task_id": "job1"}, output)
    assert after(FAILED, machine.brief(chat)) == "(t1): `cargo test`: queue::fills"


# Background work

NOTICE = "<task-notification><task-id>j1</task-id><status>completed</status></task-notification>"


def shell(chat):
    return chat.start("npm run dev", "j1")


def teammate(chat):
    return chat.call("Agent", {"name": "ada", "description": "docs"}, result={"status": "teammate_spawned"})


def wake_up(chat):
    return chat.call("ScheduleWakeup", {"reason": "poll CI"})


SHELL = "shell j1 `npm run dev`"
BACKGROUND = [
    (shell, SHELL, lambda chat: chat.notify("j1")),
    (shell, SHELL, lambda chat: chat.queue("enqueue", NOTICE)),
    (shell, SHELL, lambda chat: chat.interject(NOTICE)),
    (shell, SHELL, lambda chat: chat.user(NOTICE.replace("j1", "j0") + NOTICE)),
    (shell, SHELL, lambda chat: chat.user(NOTICE.replace("task-id", "shell-id").replace("task", "bash"))),
    (shell, SHELL, lambda chat: chat.call("KillShell", {"shell_id": "j1"})),
    (shell, SHELL, lambda chat: chat.call("TaskStop", {"task_id": "j1"}, "Task j1 is not running", error=True)),
    (shell, SHELL, lambda chat: chat.call("TaskOutput", {"task_id": "j1"}, "No task found", error=True)),
    (shell, SHELL, lambda chat: chat.call("TaskOutput", {"task_id": "j1"}, result={"task": {"status": "completed"}})),
    (
        shell,
        SHELL,
        lambda chat: chat.row("attachment", attachment={"type": "task_status", "taskId": "j1", "status": "killed"}),
    ),
    (
        lambda chat: chat.call("Task", {"description": "survey"}, result={"status": "async_launched", "agentId": "j1"}),
        "agent j1 `survey`",
        lambda chat: chat.call("Task", {"resume": "j1"}, result={"status": "completed", "agentId": "j1"}),
    ),
    (
        lambda chat: chat.call("Agent", {"description": "survey"}, result={"isAsync": True, "agentId": "j1"}),
        "agent j1 `survey`",
        lambda chat: chat.user(NOTICE.replace("task", "agent")),
    ),
    (teammate, "teammate ada `docs`", lambda chat: chat.call("TeamDelete", {})),
    (
        teammate,
        "teammate ada `docs`",
        lambda chat: chat.user('<teammate-message teammate_id="ada">{"type":"shutdown_approved"}'),
    ),
    (
        lambda chat: chat.call("Monitor", {"description": "watch the log"}, result={"taskId": "j1"}),
        "monitor j1 `watch the log`",
        lambda chat: chat.notify("j1", "killed"),
    ),
    (
        lambda chat: chat.call("CronCreate", {"cron": "0 * * * *", "prompt": "poll CI"}, result={"id": "j1"}),
        "scheduled j1 `0 * * * * poll CI`",
        lambda chat: chat.call("CronDelete", {"id": "j1"}),
    ),
    (wake_up, "scheduled wake-up `poll CI`", lambda chat: chat.user("<scheduled-task>poll CI</scheduled-task>")),
    (wake_up, "scheduled wake-up `poll CI`", lambda chat: chat.user("Look at the export.")),
]


@pytest.mark.parametrize(("begin", "listed", "end"), BACKGROUND)
def test_background_work_is_listed_until_its_end_is_seen(machine, begin, listed, end):
    chat = begin(opened().start("make docs", "j9"))
    assert after(JOBS, machine.brief(chat)) == f"{listed} (t1); shell j9 `make docs` (t1)"
    assert after(JOBS, machine.brief(end(chat))) == "shell j9 `make docs` (t1)"


def test_news_of_work_that_goes_on_does_not_end_it(machine):
    chat = teammate(shell(opened())).call("BashOutput", {"bash_id": "j1"}, result={"status": "running"})
    chat.call("TaskOutput", {"task_id": "j1"}, "Timed out", error=True).notify("j1", "").notify("other")
    chat.call("Grep", {"id": "j1"}, "not found", error=True).user('<teammate-message teammate_id="ada">Half done.')
    assert after(JOBS, machine.brief(chat)) == f"teammate ada `docs` (t1); {SHELL} (t1)"


@pytest.mark.parametrize("details", [{"status": "completed"}, {"isAsync": True}], ids=["ended", "running"])
def test_what_a_subagents_own_file_shows_counts_too(machine, details):
    own = Chat().user("Port the export.").edit("export.py")
    for row in own.rows:
        row["isSidechain"] = True
    machine.write(machine.folder / "session-1/subagents/agent-a77.jsonl", own.data())
    preview = machine.preview(opened().call("Agent", {"description": "port"}, result={"agentId": "a77", **details}))
    assert preview["edited_files"] == ["/srv/shop/export.py"] and "Port the export" not in preview["text"]


def test_no_secret_is_repeated_from_the_work(machine):
    secret = "made-up-0123456789abcdef"
    text = f"API_TOKEN={secret}"
    chat = opened().start(f"{text} npm start", "j1").todos(**{f"Set {text}".replace("API_", ""): "pending"})
    chat.shell(f"{text} ./load a.csv", "", 1).shell(f"{text} ./load --force a.csv").plan(f"1. Set {text}")
    chat.shell(f"pytest --password={secret}", "", 1).committed("1a2b3c4", f"Set {text}")
    chat.refuse("Bash", {"command": f"{text} ./deploy"}, "not today").answer(f"Use {text}?", "later")
    chat.turn("Check the settings.", f"Shall I set {text} now?").user("yes")
    preview = machine.preview(chat.say(f"The settings hold {text} in plain text. Is {text} still valid?"))
    assert secret not in str(preview) and preview["text"].count("TOKEN=") >= 9
