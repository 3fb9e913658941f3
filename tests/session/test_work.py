"""Where the work stopped: todos, plans, files, git and background work."""

import pytest
from support.briefs import after, left_out, record, steps, work
from support.rows import Chat, opened

import uncompact

JOBS, TODOS = "In the background, no end seen: ", "Your todo list, as you last set it "
COMMITS, EDITS = "Commits that git reported, newest first: ", "Edited in any turn, roughly newest first: "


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
    assert after(TODOS, machine.brief(chat)) == "(t1; some may be done): [open] Fill; [doing] Drain"
    assert after(TODOS, machine.brief(chat.filler(3))).startswith("(t1, 3 turns ago; some may be done): ")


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


@pytest.mark.parametrize(
    "then",
    [lambda chat: chat.filler(9), lambda chat: chat.user("Commit all of that.").committed("1a2b3c4", "Remove it")],
    ids=["old", "committed since"],
)
def test_a_past_plan_takes_no_room(machine, then):
    chat = opened().plan("1. Remove cron")
    assert after("Newest plan ", machine.brief(chat)) and not after("Newest plan ", machine.brief(then(chat)))


def test_only_the_newest_plan_is_shown_and_never_as_finished(machine):
    chat = opened().plan("1. Use carrier pigeons", "/plans/old.md").turn("Think again about the transport.")
    brief = machine.brief(chat.plan("# Broker\n1. Install Redis\n2. Move the jobs").say("All done!"))
    assert after("Newest plan ", brief) == "(t2, approved; may be done): Broker; 1. Install Redis; 2. Move the jobs"
    assert "pigeons" not in brief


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
    assert after("Newest plan (t1, approved; may be done): ", machine.brief(opened().plan(plan))) == steps


def test_a_plan_is_marked_as_a_draft_until_it_is_approved(machine):
    path, steps = "/home/u/.claude/plans/calm-fox.md", "\n".join(f"{n}. Move job number {n} over" for n in range(1, 60))
    chat = opened().call("EnterPlanMode", {}).call("Write", {"file_path": path, "content": steps})
    brief = machine.brief(chat.user("Shorten the draft.").call("Edit", {"file_path": path}))
    assert f"(t1, no approval on file): {path}: 1. Move job" in brief
    assert "job number 12" not in brief and brief.count("calm-fox") == 1 and "→ edited" not in brief
    brief = machine.brief(chat.refuse("ExitPlanMode", {"plan": steps}, "too many steps"))
    assert after("Newest plan ", brief) == f"(t2, sent back by the user): {path}"
    assert 't2 sent the plan back: "too many steps"' in record(brief)
    brief = machine.brief(chat.plan("1. Move them all", path))
    assert after("Newest plan ", brief) == f"(t2, approved; may be done): {path}: 1. Move them all"


def test_an_edit_to_an_approved_plans_file_leaves_it_approved(machine):
    path = "/home/u/.claude/plans/calm-fox.md"
    chat = opened().plan("1. Move them all", path).user("Tick off the first step.").call("Edit", {"file_path": path})
    assert after("Newest plan ", machine.brief(chat)).startswith("(t1, approved; may be done)")


def test_a_plan_refused_without_a_word_is_not_called_sent_back(machine):
    """The client records a plan that was accepted with "clear context" in the same way."""
    brief = machine.brief(opened().refuse("ExitPlanMode", {"plan": "1. Use pigeons"}, ""))
    assert after("Newest plan ", brief) == "(t1, no approval on file): 1. Use pigeons" and len(record(brief)) == 1


@pytest.mark.parametrize("path", ["docs/plans/q3.md", ".claude/notes/q3.md", ".claude/plans/q3.py", ".git/plans/q3.md"])
def test_another_file_is_no_plan(machine, path):
    brief = machine.brief(opened().edit(path))
    assert after(EDITS, brief) == path and not after("Newest plan", brief)


# Files and git


def test_edited_files_are_the_successful_calls_newest_first(machine):
    chat = opened().edit("a.py").call("Write", {"file_path": "/w.py"}).call("MultiEdit", {"file_path": "/m.py"})
    chat.call("NotebookEdit", {"notebook_path": "/n.ipynb"}).delegated("Edit", {"file_path": "/sub.py"})
    chat.edit("failed.py", error=True).read("read.py").edit("a.py").begin_call("Edit", {"file_path": "/unanswered.py"})
    assert machine.preview(chat)["edited_files"] == ["/srv/shop/a.py", "/sub.py", "/n.ipynb", "/m.py", "/w.py"]


@pytest.mark.parametrize(
    ("tool", "arguments", "path"),
    [
        ("mcp__filesystem__edit_file", {"path": "/srv/shop/vat.py", "edits": []}, "vat.py"),
        ("mcp__filesystem__write_file", {"path": "/srv/shop/vat.py", "content": ""}, "vat.py"),
        ("mcp__filesystem__move_file", {"source": "/srv/shop/a.py", "destination": "/srv/shop/b.py"}, "b.py"),
        ("mcp__desk__edit_block", {"file_path": "/srv/shop/vat.py"}, "vat.py"),
        ("mcp__code__replace_symbol_body", {"relative_path": "tax/vat.py"}, "tax/vat.py"),
        ("mcp__ide__create_new_file", {"pathInProject": "tax/vat.py"}, "tax/vat.py"),
        ("mcp__filesystem__read_file", {"path": "/srv/shop/vat.py"}, ""),
        ("mcp__filesystem__create_directory", {"path": "/srv/shop/tax"}, ""),
        ("mcp__filesystem__edit_file", {"path": "/srv/shop/vat.py", "dryRun": True}, ""),
        ("mcp__github__create_or_update_file", {"repo": "shop", "path": "vat.py"}, ""),
    ],
)
def test_a_file_servers_edit_counts_if_it_changed_a_file_here(machine, tool, arguments, path):
    brief = machine.brief(opened().call(tool, arguments))
    assert after(EDITS, brief) == path and ("→ edited" in record(brief)[0]) == bool(path)
    assert machine.preview(opened().call(tool, arguments, error=True))["edited_files"] == []


def test_only_the_files_that_were_read_and_not_edited_for_this_task_are_listed_as_read(machine):
    chat = opened().read("past.py").edit("old.py").user("Find the leak.").read("old.py").read("new.py").edit("new.py")
    chat.call("Read", {"file_path": "/srv/shop/gone.py"}, error=True).call("Read", {"file_path": "/x.py"}, aside=True)
    assert after("Read for this task: ", machine.brief(chat.read("b.py"))) == "b.py, old.py"


def test_older_edits_share_their_folder_and_stay_in_order(machine):
    chat = opened()
    for path in ["x.py", "y.py", "ui/f.js", "lib/e.py", "ui/d.js", "ui/c.js", "ui/b.js", "ui/a.js"]:
        chat.edit(path)
    assert after(EDITS, machine.brief(chat)) == "ui/a.js, ui/b.js, ui/{c.js, d.js}, lib/e.py, ui/f.js, y.py, x.py"


def test_files_that_a_command_changed_count_where_git_shows_them(machine):
    machine.commit({"a.py": "old", "b.py": "old", "c.py": "old"})
    machine.write("a.py", "newer"), machine.write("b.py", "newer")
    chat = Chat(machine.project).user("Rename the helper.", timestamp="2020-01-01T00:00:00.000Z").edit("b.py")
    assert machine.preview(chat.shell("grep -r old ."))["edited_files"] == [f"{machine.project}/b.py"]
    preview = machine.preview(chat.shell("sed -i s/old/newer/ a.py").shell("ls").user("Now rename its callers."))
    assert preview["edited_files"] == [f"{machine.project}/b.py", f"{machine.project}/a.py"]
    assert after("Also changed since the session began, as git shows: ", preview["text"]) == "a.py"


def test_the_newest_commits_are_listed_and_follow_their_request(machine):
    chat = opened().user("Add retries.").edit("a.py").committed("1a2b3c4", "Add retries").committed("5d6e7f8", "Tidy")
    chat.user("Take the old fix too.").shell("git cherry-pick 99", "[main 9a9a9a9] Fix the lock")
    brief = machine.brief(chat.delegated("Bash", {"command": "git commit"}, "[side 7c7c7c7] Add docs"))
    assert after(COMMITS, brief) == "7c7c7c7 Add docs (t3 on side); 9a9a9a9 Fix the lock (t3); 5d6e7f8 Tidy (t2)"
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
        ("git commit -qam x", "", 0, ""),
        ("/usr/bin/git -c user.name=b commit -m x", "[main 1a2b3c4] x", 0, "committed 1a2b3c4"),
        ("cd /tmp/trial && git commit -m x", "[main 1a2b3c4] x", 0, ""),
        ("ssh box git commit -m x", "[main 1a2b3c4] x", 0, ""),
        ("git commit -qam x", "the hook failed", 1, ""),
        ("git commit -qam x; true", "nothing to commit, working tree clean", 0, ""),
        ("git commit --dry-run -m quick", "Changes to be committed", 0, ""),
        ("cat git-commit.log", "[main 1a2b3c4] x", 0, ""),
    ],
)
def test_only_a_commit_that_git_reported_here_counts(machine, command, output, status, deed):
    brief = machine.brief(opened().shell(command, output, status))
    assert record(brief)[0].partition(" → ")[2] == deed
    assert bool(after(COMMITS, brief)) == ("1a2b3c4" in deed)


def test_an_amended_commit_is_replaced(machine):
    chat = opened().committed("1a2b3c4", "Add retrys").shell("git commit --amend", "[main 5d6e7f8] Add retries")
    assert after(COMMITS, machine.brief(chat)) == "5d6e7f8 Add retries (t1)"


@pytest.mark.parametrize(
    ("command", "stays"),
    [
        ("git reset --hard HEAD~1", False),
        ("git rebase main", False),
        ("git rebase --abort", True),
        ("git pull", True),
        ("git pull --rebase", False),
        ("git reset a", True),
    ],
)
def test_a_commit_that_may_have_been_rewritten_is_not_listed(machine, command, stays):
    brief = machine.brief(opened().committed("1a2b3c4", "Old").shell(command).committed("5d6e7f8", "New"))
    assert after(COMMITS, brief) == "5d6e7f8 New (t1)" + "; 1a2b3c4 Old (t1)" * stays


SAVED = "Saved working directory and index state WIP on main"


@pytest.mark.parametrize(
    ("command", "output", "status", "left"),
    [
        ("git stash list", "stash@{0}", 0, "t1, t2"),
        ("git stash apply", "", 0, "t1"),
        ("git stash -u", SAVED, 0, "t1, t2, t3"),
        ("git stash && make", SAVED, 2, "t1, t2, t3"),
        ("git stash", "No local changes to save", 0, "t1, t2"),
        ("git stash", "fatal: index.lock exists", 128, "t1, t2"),
        ("git stash && make; git stash pop", f"{SAVED}\nDropped refs/stash@{{0}}", 0, "t1, t2"),
        ("git stash pop -q", "", 0, "t1"),
        ("git stash drop && make", "Dropped refs/stash@{0}", 2, "t1"),
        (
            "git stash pop",
            "error: a.py would be overwritten\nThe stash entry is kept in case you need it again.",
            1,
            "t1, t2",
        ),
        ("git stash pop | tail", "CONFLICT\nThe stash entry is kept in case you need it again.", 0, "t1"),
        ("git stash pop", "fatal: Unable to create '.git/index.lock': File exists.", 128, "t1, t2"),
        ("git stash clear", "", 0, ""),
        ("git stash clear", "fatal: not a git repository", 128, "t1, t2"),
        ("git push && echo stash", "", 0, "t1, t2"),
    ],
)
def test_a_stash_is_named_until_its_changes_are_brought_back_or_dropped(machine, command, output, status, left):
    chat = opened().shell("git stash", SAVED).user("Try the other fix.").shell("git stash push -m wip", SAVED)
    brief = machine.brief(chat.user("Compare the two fixes.").shell(command, output, status))
    assert after("git stash, with no pop seen: ", brief) == left


@pytest.mark.parametrize(
    ("command", "output", "status", "branch"),
    [
        ("git switch -c try/redis", "Switched to a new branch 'try/redis'", 0, "try/redis"),
        ("git checkout a && git checkout dev && make", "Switched to branch 'a'\nSwitched to branch 'dev'", 2, "dev"),
        ("git commit -m x", "[dev 1a2b3c4] x", 0, "dev"),
        ("git -C ../other commit -m x", "[dev 1a2b3c4] x", 0, "main"),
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
    assert work(machine.brief(chat.edit("worker.py")))[-2:] == [
        "In /srv/trees/queue on branch feature/queue",
        "Edited in any turn, roughly newest first: worker.py",
    ]
    chat.branch = "HEAD"
    assert "In /srv/trees/queue" in work(machine.brief(chat.say("Detached.")))


def test_the_checkout_knows_the_branch_best(machine):
    machine.commit({"a.py": ""})
    machine.git("switch", "-qc", "by-hand")
    assert (
        after(f"In {machine.project} on branch ", machine.brief(Chat(machine.project).turn("Add a job."))) == "by-hand"
    )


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
    (wake_up, "scheduled wake-up `poll CI`", lambda chat: chat.call("ScheduleWakeup", {"stop": True})),
    (
        lambda chat: chat.schedule("j1", "poll CI", recurring=False),
        "scheduled j1 `0 * * * * poll CI`",
        lambda chat: chat.fired("poll CI"),
    ),
    (lambda chat: chat.workflow("j1", "wf_1"), "workflow j1 `sweep`", lambda chat: chat.notify("j1")),
]


@pytest.mark.parametrize(("begin", "listed", "end"), BACKGROUND)
def test_background_work_is_listed_until_its_end_is_seen(machine, begin, listed, end):
    chat = begin(opened().start("make docs", "j9"))
    assert after(JOBS, machine.brief(chat)) == f"{listed} (t1); shell j9 `make docs` (t1)"
    assert after(JOBS, machine.brief(end(chat))) == "shell j9 `make docs` (t1)"


def test_a_shell_whose_end_was_written_before_its_start_is_not_running(machine):
    chat = shell(opened().start("make docs", "j9").queue("enqueue", NOTICE))
    assert after(JOBS, machine.brief(chat)) == "shell j9 `make docs` (t1)"


def test_news_of_work_that_goes_on_does_not_end_it(machine):
    chat = teammate(shell(opened())).call("BashOutput", {"bash_id": "j1"}, result={"status": "running"})
    chat.call("TaskOutput", {"task_id": "j1"}, "Timed out", error=True).notify("j1", "").notify("other")
    chat.schedule("c1", "poll CI").fired("poll CI")
    chat.call("Grep", {"id": "j1"}, "not found", error=True).user('<teammate-message teammate_id="ada">Half done.')
    assert (
        after(JOBS, machine.brief(chat))
        == f"scheduled c1 `0 * * * * poll CI` (t1); teammate ada `docs` (t1); {SHELL} (t1)"
    )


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


@pytest.mark.parametrize("status", [0, 2])
def test_a_completed_background_command_failed_only_if_its_exit_code_says_so(machine, status):
    report = {"task": {"status": "completed", "exitCode": status, "output": "built"}}
    chat = (
        opened()
        .user("Build the docs now.")
        .start("make docs", "j1")
        .call("TaskOutput", {"task_id": "j1"}, result=report)
    )
    assert ("failed" in "".join(work(machine.brief(chat)))) == bool(status)


@pytest.mark.parametrize("again", [lambda chat: chat.start("make docs", "j2"), lambda chat: chat.shell("make docs")])
def test_a_background_command_gives_way_to_a_later_run_of_it(machine, again):
    jobs = after(JOBS, machine.brief(again(opened().start("make docs", "j1").start("make site", "j3"))))
    assert "j3" in jobs and "j1" not in jobs


# Files that were edited and then removed


def edited_after(machine, line, status=0):
    chat = opened().edit("lib/old.py").edit("library.py").shell(line, "", status)
    return after(EDITS, machine.brief(chat))


@pytest.mark.parametrize(
    "line", ["rm lib/old.py", "git rm -q ./lib/old.py", "rm -rf lib/", "cd lib && rm old.py", "rm /srv/shop/lib/old.py"]
)
def test_a_file_that_a_command_removed_is_not_listed_as_edited(machine, line):
    assert edited_after(machine, line) == "library.py"


@pytest.mark.parametrize(
    ("line", "status"),
    [("rm lib/old.py", 1), ("git rm --cached lib/old.py", 0), ("ssh box rm lib/old.py", 0), ("echo rm lib", 0)],
)
def test_a_file_that_is_still_there_stays_listed(machine, line, status):
    assert edited_after(machine, line, status) == "library.py, lib/old.py"


def test_a_removed_file_that_is_written_again_is_listed(machine):
    assert after(EDITS, machine.brief(opened().edit("a.py").shell("rm a.py").edit("a.py"))) == "a.py"


def test_commits_that_are_not_shown_are_counted(machine):
    chat = opened()
    for number in range(5):
        chat.committed(f"1a2b3c{number}", f"Move job {number}")
    brief = machine.brief(chat)
    assert after(COMMITS, brief).count("Move job") + left_out(brief)["commit"] == 5


def test_an_agent_whose_end_is_written_before_its_launch_has_ended(machine):
    assert after(JOBS, machine.brief(opened().notify("a1").launch("a1"))) == ""


def test_an_agent_that_is_started_again_has_not_ended(machine):
    told_twice = opened().launch("a1").notify("a1").notify("a1").launch("a1")
    waited_for = opened().call("Agent", {"description": "survey"}, "Found it.", {"agentId": "a1"}).launch("a1")
    for chat in (told_twice, waited_for):
        assert after(JOBS, machine.brief(chat)).startswith("agent a1 ")


@pytest.mark.parametrize(
    ("line", "output", "is_listed"),
    [
        ("git status && git log --oneline -3", "On branch main\n619f25f Add receipts\n48e7f29 Start", False),
        ("git log -n 1", f"commit {'c0' * 20}\nAuthor: A", False),
        ("git log -n 1", f"commit 5130448{'0' * 33}\nAuthor: A", True),
        ("git log --oneline", "c01185d Tidy up\n5130448 Add receipts", True),
        ("git log --oneline origin/main", "48e7f29 Start", True),
        ("git log --oneline -- docs", "48e7f29 Start", True),
        ("git -C ../other log --oneline", "48e7f29 Start", True),
        ("git log --oneline | wc -l", "12", True),
        ("git log --oneline | grep Start", "48e7f29 Start", True),
        ("git log --oneline | head -1", "48e7f29 Start", False),
        ("git reset --hard upstream/main", "", False),
        ("git reset --hard HEAD", "", True),
    ],
)
def test_a_commit_that_a_later_log_lacks_or_a_reset_may_have_undone_is_not_listed(machine, line, output, is_listed):
    chat = opened().committed("5130448", "Add receipts").shell(line, output)
    assert ("5130448" in after(COMMITS, machine.brief(chat))) == is_listed


def test_a_servers_tool_that_did_more_than_read_is_a_step(machine):
    chat = opened().user("Log a bug for that.").refuse("mcp__linear__create_issue", {}, "It belongs to Troy.")
    chat.call("mcp__linear__list_projects", {}).call("mcp__linear__create_issue", {"title": "Wrong author"})
    chat.call("mcp__linear__update_issue", {"id": "ENT-1"}, "No such issue", error=True)
    assert steps(machine.brief(chat)) == ["called, with no error: `mcp__linear__create_issue Wrong author`"]


@pytest.mark.parametrize(
    ("line", "branch"),
    [
        ("git checkout topic", "topic"),
        ("cd /srv/shop && git checkout topic", "topic"),
        ("cd shop && git checkout topic", "topic"),
        ("cd /srv/other && git checkout topic", "main"),
        ("git -C ../other switch topic", "main"),
        ("cd /srv/other && gh pr checkout 4", "main"),
    ],
)
def test_a_switch_in_another_repository_is_not_the_sessions(machine, line, branch):
    chat = opened().shell(line, "Switched to branch 'topic'")
    assert after("In /srv/shop on branch ", machine.brief(chat)) == branch


def test_leaving_plan_mode_without_a_plan_names_no_plan_file(machine):
    chat = opened().call("ExitPlanMode", {}, "Approved.", {"plan": None, "filePath": "/home/u/.claude/plans/a.md"})
    assert after("Newest plan", machine.brief(chat)) == ""


def test_a_file_that_was_moved_is_not_listed_under_its_old_path(machine):
    chat = opened().edit("a.md").edit("docs/b.md").shell("git mv a.md docs")
    assert after(EDITS, machine.brief(chat)) == "docs/b.md"


@pytest.mark.parametrize(
    ("line", "left"),
    [("git -C sub rm a.py", "a.py"), ("cd shop && rm a.py", "sub/a.py"), ("mv -t sub b.py", "sub/a.py, a.py")],
)
def test_a_removal_counts_in_the_folder_where_it_ran(machine, line, left):
    assert after(EDITS, machine.brief(opened().edit("a.py").edit("sub/a.py").shell(line))) == left


def test_a_commit_in_a_container_is_not_the_sessions(machine):
    brief = machine.brief(opened().shell("docker exec box git commit -m x", "[other abc1234] x"))
    assert after(COMMITS, brief) == "" and "on branch main" in brief
