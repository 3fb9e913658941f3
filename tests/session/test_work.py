"""Where the work stopped: todos, plans, files, commits, links and background work."""

import pytest
from support.briefs import after, record
from support.rows import Chat, opened

JOBS, TODOS, PLAN = "In the background, no end seen: ", "Todos left open in ", "Your plan of "
COMMIT, EDITS = "Last commit made in this session: ", "Edited: "
PLAN_FILE, PULL = "/home/u/.claude/plans/calm-fox.md", "https://example.org/acme/shop/pull/58"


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


def test_a_listing_replaces_the_tasks_and_the_end_of_a_team_clears_them(machine):
    tasks = [{"id": number, "subject": f"Step {number}", "status": "pending"} for number in ("9", "10")]
    chat = opened().todos(Old="pending").call("TaskList", {}, result={"tasks": tasks}).call("TaskList", {})
    assert [todo["text"] for todo in machine.preview(chat)["todos"]] == ["Step 9", "Step 10"]
    assert machine.preview(chat.call("TeamDelete", {}))["todos"] == []


def test_open_todos_are_shown_with_their_turn(machine):
    chat = opened().todos(Gone="pending").todos(Plan="completed", Fill="pending", Drain="in_progress")
    assert after(TODOS, machine.brief(chat)) == "t1 (some may be done): Drain (begun); Fill"
    assert after(TODOS, machine.brief(chat.filler(3))) == "t1 (some may be done): Drain (begun); Fill"


def test_only_the_newest_plan_is_shown_whole_and_never_as_finished(machine):
    chat = opened().plan("1. Use carrier pigeons").turn("Think again about the transport.")
    brief = machine.brief(chat.plan("# Broker\n1. Install Redis\n2. Move the jobs").say("All done!"))
    label, _, text = after(PLAN, brief).partition(": ")
    assert label.startswith("t2 (approved") and text.split(" ⏎")[:3] == [
        "Broker",
        " 1. Install Redis",
        " 2. Move the jobs",
    ]
    assert "pigeons" not in brief


def test_a_plan_in_a_file_is_named_and_an_edit_to_that_leaves_it_approved(machine):
    chat = (
        opened().plan("1. Move them all", PLAN_FILE).user("Tick off step one.").call("Edit", {"file_path": PLAN_FILE})
    )
    plan = after(PLAN, machine.brief(chat))
    assert plan.startswith("t1 (approved") and plan.endswith(PLAN_FILE)


def test_a_plan_is_not_called_approved_before_it_is(machine):
    plan = "ExitPlanMode", {"plan": "1. Use pigeons"}
    assert after(PLAN, machine.brief(opened().begin_call(*plan))).startswith("t1 (no approval on file)")
    assert "pigeons" not in machine.brief(opened().refuse(*plan, ""))
    brief = machine.brief(opened().refuse(*plan, "too many steps"))
    assert "pigeons" not in brief and record(brief)[-1] == 't1 sent the plan back: "too many steps"'


@pytest.mark.parametrize(
    "then",
    [
        lambda chat: chat.filler(9),
        lambda chat: chat.user("Commit all of that.").committed("1a2b3c4", "Remove it"),
        lambda chat: chat.call("ExitPlanMode", {}, "Approved.", {"plan": None, "filePath": PLAN_FILE}),
    ],
    ids=["old", "committed since", "plan mode left with no plan"],
)
def test_a_past_plan_takes_no_room(machine, then):
    chat = opened().plan("1. Remove cron")
    assert after(PLAN, machine.brief(chat)) and not after(PLAN, machine.brief(then(chat)))


# Files


def test_edited_files_are_the_successful_calls_newest_first(machine):
    chat = opened().edit("a.py").call("Write", {"file_path": "/w.py"}).call("MultiEdit", {"file_path": "/m.py"})
    chat.call("NotebookEdit", {"notebook_path": "/n.ipynb"}).delegated("Edit", {"file_path": "/sub.py"})
    chat.edit("failed.py", error=True).read("read.py").edit("a.py").begin_call("Edit", {"file_path": "/unanswered.py"})
    assert machine.preview(chat)["edited_files"] == ["/srv/shop/a.py", "/sub.py", "/n.ipynb", "/m.py", "/w.py"]


def test_parallel_results_are_paired_with_their_calls_by_id(machine):
    chat = opened().edit("good.py").edit("bad.py", error=True)
    call, result, other_call, other_result = chat.rows[-4:]
    chat.rows[-4:] = call, other_call, other_result, result
    assert machine.preview(chat)["edited_files"] == ["/srv/shop/good.py"]


def test_the_clients_plan_file_is_no_edited_file_but_a_projects_own_plan_is(machine):
    others = ["/a/.claude/plans/a.txt", "/a/.claude/notes/a.md", "/a/claude/plans/a.md", "/a/.github/plans/a.md"]
    chat = opened()
    for path in [PLAN_FILE, r"C:\Users\dev\.claude-work\plans\a.md", *others]:
        chat.call("Write", {"file_path": path, "content": "# Plan"})
    assert machine.preview(chat)["edited_files"] == others[::-1]


@pytest.mark.parametrize(
    ("tool", "arguments", "path"),
    [
        ("mcp__filesystem__edit_file", {"path": "/srv/shop/vat.py", "edits": []}, "vat.py"),
        ("mcp__filesystem__write_file", {"path": "/srv/shop/vat.py", "content": ""}, "vat.py"),
        ("mcp__filesystem__move_file", {"source": "/srv/shop/a.py", "destination": "/srv/shop/b.py"}, "b.py"),
        ("mcp__desk__edit_block", {"file_path": "/srv/shop/vat.py"}, "vat.py"),
        ("mcp__code__replace_symbol_body", {"relative_path": "tax/vat.py"}, "tax/vat.py"),
        ("mcp__filesystem__read_file", {"path": "/srv/shop/vat.py"}, ""),
        ("mcp__filesystem__create_directory", {"path": "/srv/shop/tax"}, ""),
        ("mcp__filesystem__edit_file", {"path": "/srv/shop/vat.py", "dryRun": True}, ""),
        ("mcp__github__create_or_update_file", {"repo": "shop", "path": "vat.py"}, ""),
    ],
)
def test_a_file_servers_edit_counts_if_it_changed_a_file_here(machine, tool, arguments, path):
    assert after(EDITS, machine.brief(opened().call(tool, arguments))) == path
    assert machine.preview(opened().call(tool, arguments, error=True))["edited_files"] == []


@pytest.mark.parametrize(
    ("line", "status", "left"),
    [
        *((line, 0, "library.py") for line in ("rm lib/old.py", "git rm -q ./lib/old.py", "rm -rf lib/")),
        *((line, 0, "library.py") for line in ("cd lib && rm old.py", "git -C lib rm old.py", "git mv lib/old.py a")),
        ("rm /srv/shop/lib/old.py", 0, "library.py"),
        ("cd shop && rm library.py", 0, "lib/old.py"),
        ("rm lib/old.py", 1, "library.py, lib/old.py"),
        *((line, 0, "library.py, lib/old.py") for line in ("git rm --cached lib/old.py", "ssh box rm lib/old.py")),
        *((line, 0, "library.py, lib/old.py") for line in ("echo rm lib", "mv -t lib b.py", "mv b.py lib")),
    ],
)
def test_an_edited_file_is_listed_unless_a_command_then_removed_it_here(machine, line, status, left):
    assert after(EDITS, machine.brief(opened().edit("lib/old.py").edit("library.py").shell(line, "", status))) == left


def test_a_removed_file_that_is_written_again_is_listed(machine):
    assert after(EDITS, machine.brief(opened().edit("a.py").shell("rm a.py").edit("a.py"))) == "a.py"


def test_files_that_were_only_read_are_listed_newest_first(machine):
    chat = opened().read("past.py").user("Find the leak.").read("old.py").read("new.py").edit("new.py").read("b.py")
    chat.call("Read", {"file_path": "/srv/shop/gone.py"}, error=True).delegated("Read", {"file_path": "/srv/shop/x.py"})
    assert after("Read: ", machine.brief(chat)) == "b.py, old.py, past.py"


def test_files_that_a_command_changed_count_where_git_shows_them(machine):
    machine.commit({"a.py": "old", "b.py": "old", "c.py": "old"})
    machine.write("a.py", "newer"), machine.write("b.py", "newer")
    chat = Chat(machine.project).user("Rename the helper.", timestamp="2020-01-01T00:00:00.000Z").edit("b.py")
    assert machine.preview(chat.shell("grep -r old ."))["edited_files"] == [f"{machine.project}/b.py"]
    preview = machine.preview(chat.shell("sed -i s/old/newer/ a.py").user("Now rename its callers."))
    assert preview["edited_files"] == [f"{machine.project}/b.py", f"{machine.project}/a.py"]


# Commits and links


@pytest.mark.parametrize(
    "commit",
    [
        lambda chat, report: chat.shell("git add . && git commit -m x && git push", f"{report}\nrejected", 1),
        lambda chat, report: chat.shell("git commit", report.replace("dev", "dev (root-commit)")),
        lambda chat, report: chat.shell("git commit; git commit --amend", f"[main 9a9a9a9] Typo\n{report}"),
        lambda chat, report: chat.shell("/usr/bin/git -c a=b -C api cherry-pick 99", report),
        lambda chat, report: chat.shell("git rebase main && git revert HEAD", report),
        lambda chat, report: chat.bang("git commit", report),
        lambda chat, report: chat.delegated("Bash", {"command": "git commit"}, report),
    ],
)
def test_the_newest_commit_is_the_last_that_git_reported(machine, commit):
    chat = commit(opened().committed("5d6e7f8", "Old"), "[dev 1a2b3c4] Add retries").filler(1)
    assert after(COMMIT, machine.brief(chat)) == "1a2b3c4 Add retries (t1, on dev)"


def test_a_commit_in_a_scratch_repository_on_another_machine_or_in_a_log_is_not_the_sessions(machine):
    chat = Chat("/tmp/shop").user("Add retries.").shell("cd /tmp/shop/api && git commit", "[main 5d6e7f8] Ours")
    lines = ["cd /tmp/try && git commit", "git -C $TMPDIR/x commit", "ssh box git commit", "docker exec box git commit"]
    for line in [*lines, "git log --grep commit", "cat git-commit.log", "hg commit"]:
        chat.shell(line, "[main 1a2b3c4] Theirs")
    assert after(COMMIT, machine.brief(chat)).startswith("5d6e7f8 Ours")


def test_no_commit_is_called_the_newest_once_git_may_have_replaced_it(machine):
    outdating = ["reset --hard HEAD~1", "reset origin/main", "reset 3f9c2ab", "reset --hard upstream/main"]
    outdating += ["rebase main", "pull --rebase", "commit -qam x"]
    harmless = ["reset", "reset --hard HEAD", "reset HEAD a", "reset HEAD~1 -- a", "rebase --abort", "log --rebase"]
    briefs = {
        words: machine.brief(opened().committed("1a2b3c4", "A").shell(f"git {words}")) for words in outdating + harmless
    }
    assert [words for words, brief in briefs.items() if not after(COMMIT, brief)] == outdating


@pytest.mark.parametrize(
    ("run", "links"),
    [
        (lambda chat: chat.shell("gh pr create --fill", PULL), f"{PULL} (t1, gh pr create)"),
        (lambda chat: chat.bang("gh pr comment -b hi", PULL), f"{PULL} (t1, gh pr comment)"),
        (lambda chat: chat.call("mcp__hub__create_pull_request", {}, PULL), f"{PULL} (t1, create_pull_request)"),
        (lambda chat: chat.row("pr-link", prUrl=PULL).row("pr-link", prUrl=PULL), f"{PULL} (t1, linked by the client)"),
        (lambda chat: chat.shell("glab mr note 1", PULL).row("pr-link", prUrl=PULL), f"{PULL} (t1, glab mr note)"),
        (lambda chat: chat.shell("gh pr view", PULL).shell("echo gh pr create", PULL), ""),
        (lambda chat: chat.call("mcp__hub__get_pull", {}, PULL).shell("gh pr create", f"It is like {PULL}"), ""),
        (lambda chat: chat.shell("gh pr create", f"one already exists:\n{PULL}", 1), ""),
    ],
)
def test_what_was_opened_is_linked(machine, run, links):
    assert after("Links: ", machine.brief(run(opened()).filler(1))) == links


# Background work

NOTICE = "<task-notification><task-id>j1</task-id><status>completed</status></task-notification>"
SHELL = "shell j1 `npm run dev`"


def shell(chat):
    return chat.start("npm run dev", "j1")


def teammate(chat):
    return chat.call("Agent", {"name": "ada", "description": "docs"}, result={"status": "teammate_spawned"})


def wake_up(chat):
    return chat.call("ScheduleWakeup", {"prompt": "poll CI"})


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
    (shell, SHELL, lambda chat: chat.call("TaskOutput", {"task_id": "j1"}, "<status>failed</status>")),
    (shell, SHELL, lambda chat: chat.attach(type="task_status", taskId="j1", status="killed")),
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
    (teammate, "teammate ada `docs`", lambda chat: chat.teammate('{"type":"shutdown_approved"}', "ada")),
    (
        lambda chat: chat.call("Monitor", {"description": "watch the log"}, result={"taskId": "j1"}),
        "monitor j1 `watch the log`",
        lambda chat: chat.user("<task-notification><task-id>j1</task-id><event>[Monitor timed out]</event>"),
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


@pytest.mark.parametrize("start", [shell, lambda chat: chat.launch("j1")], ids=["a shell", "an agent"])
def test_work_whose_end_was_written_before_its_calls_result_has_ended(machine, start):
    chat = start(opened()).queue("enqueue", NOTICE)
    chat.rows[-2:] = reversed(chat.rows[-2:])
    assert after(JOBS, machine.brief(chat)) == ""


def test_an_agent_that_is_started_again_has_not_ended(machine):
    told_twice = opened().launch("a1").notify("a1").notify("a1").launch("a1")
    waited_for = opened().call("Agent", {"description": "survey"}, "Found it.", {"agentId": "a1"}).launch("a1")
    for chat in (told_twice, waited_for):
        assert after(JOBS, machine.brief(chat)).startswith("agent a1 ")


def test_news_of_work_that_goes_on_does_not_end_it(machine):
    chat = teammate(shell(opened())).call("BashOutput", {"bash_id": "j1"}, result={"status": "running"})
    chat.call("TaskOutput", {"task_id": "j1"}, "Timed out", error=True).notify("j1", "").notify("other")
    chat.schedule("c1", "poll CI").fired("poll CI")
    chat.user('<teammate-message teammate_id="ada">Half done.')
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
