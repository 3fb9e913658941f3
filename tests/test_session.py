"""The goal, the task, and what the tools prove about the work."""

import pytest
from rows import Chat, opened


def test_the_goal_is_the_first_real_request(machine):
    chat = (
        Chat()
        .turn("hi there")
        .user("<command-name>/init</command-name>")
        .turn("Add a dark theme.")
        .turn("Make it the default.")
    )
    preview = machine.preview(chat)
    assert (preview["goal"], preview["task"]) == ("Add a dark theme.", "Make it the default.")


def test_a_retyped_prompt_replaces_the_interrupted_one(machine):
    chat = Chat().user("have a look at the bug in ticket 81").user("[Request interrupted by user]")
    assert machine.preview(chat.turn("have a look at the bug in ticket 18"))["goal"].endswith("ticket 18")


def test_a_plan_handed_over_is_the_goal_but_not_the_users_rules(machine):
    plan = (
        "Implement the following plan:\n\n# Split the parser\n\nNever lex twice.\n\n1. Extract the lexer\n2. Add spans"
    )
    preview = machine.preview(Chat().user(plan, planContent="…"))
    assert preview["goal"].startswith("Split the parser") and preview["rules"] == []
    assert "carry out the approved plan" in preview["text"] and "2. Add spans" in preview["text"]


def test_a_fork_does_not_claim_to_know_the_first_request(machine):
    assert "Earliest request on file" in machine.brief(Chat().compact().filler(2))


@pytest.mark.parametrize(
    "nod", ["yes", "Go on.", "ok do it", "2", "sounds good, push it", "ok, back in an hour", "好的"]
)
def test_a_nod_is_shown_with_the_proposal_and_is_not_the_task(machine, nod):
    proposal = "Long analysis. " * 200 + "I would shard by tenant. That needs a backfill. Shall I?"
    preview = machine.preview(opened().turn("Why is the queue slow?", proposal).user(nod).say("Reading."))
    assert preview["task"] == "Why is the queue slow?"
    assert (
        f'I would shard by tenant. That needs a backfill. Shall I?"\nThen the user said (t3): "{nod}"'
        in preview["text"]
    )


@pytest.mark.parametrize(
    "last", ["Actually you can push to main.", "Scratch that. Pushing is fine.", "Never rebase, it confuses CI."]
)
def test_a_rule_or_its_withdrawal_is_not_the_task(machine, last):
    preview = machine.preview(opened().turn("Don't push to main.").turn("Port the mailer job.").turn(last))
    assert preview["task"] == "Port the mailer job." and last in preview["text"]


def test_a_withdrawn_rule_in_the_first_request_is_marked_there(machine):
    brief = machine.brief(
        Chat().turn("Build a shed. Never use nails.").turn("Forget what I said about nails.").filler(1)
    )
    assert '"Build a shed. Never use nails." (but see t2)' in brief and brief.count("Never use nails") == 1


def test_a_request_typed_mid_turn_is_shown_with_the_one_that_began_the_turn(machine):
    brief = machine.brief(opened().user("Port the mailer job.").edit("a.py").interject("also bump the version number"))
    assert 'This turn began (t2): "Port the mailer job."\nTask (t2, typed mid-turn): "also bump' in brief


def test_an_aside_typed_mid_turn_does_not_hide_the_request_that_a_nod_set_going(machine):
    chat = opened().turn("Throttle the mailer.", "Per user or per domain, 1 or 2?").user("2").edit("a.py")
    work = machine.brief(chat.interject("the wifi here is flaky")).partition("## Work\n")[2].splitlines()
    assert [line.partition(": ")[2] for line in work[:4]] == [
        '"Throttle the mailer."',
        '"Per user or per domain, 1 or 2?"',
        '"2"',
        '"the wifi here is flaky"',
    ]


@pytest.mark.parametrize("words", ["We're shelving the queue.", "Undo everything.", "Ditch the whole approach."])
def test_todos_and_a_plan_are_never_shown_without_the_words_that_call_them_off(machine, words):
    chat = opened().plan("# Queue\n1. Remove cron").todos(Remove_cron="pending").turn(words).filler(40)
    for budget in (100, 200, 400, 2000):
        brief = machine.brief(chat, "--max-tokens", budget)
        assert "Remove cron" not in brief or words in brief
    assert brief.count(", but see t2): ") == 2
    assert "Open todos (as of t42): " in machine.brief(chat.todos(Keep_cron="pending"))


def test_a_check_that_failed_in_another_folder_names_it(machine):
    chat = opened().shell("cd api && go test ./...", "--- FAIL: TestTax", 1).shell("cd web && go test ./...", "ok")
    assert "`go test ./...` in api/: TestTax" in machine.brief(chat)
    assert "`cargo test`\n" in machine.brief(opened().shell("cd /srv/shop && cargo test", "", 1))


def test_a_task_that_was_answered_is_not_presented_as_untouched(machine):
    chat = opened().user("Port the mailer job.").say("Looking.").call("Read", {"file_path": "a"})
    assert "replied to" not in machine.brief(chat)
    assert "replied to" in machine.brief(chat.say("Ported."))


@pytest.mark.parametrize(
    ("command", "output", "name"),
    [
        ("uv run python -m pytest -q", "FAILED tests/test_a.py::test_late - assert 1", "tests/test_a.py::test_late"),
        ("npx jest", "  ● cart › adds tax\n", "cart › adds tax"),
        ("pnpm exec vitest run", " FAIL  src/a.test.ts > cart > rounds", "src/a.test.ts > cart > rounds"),
        ("CGO_ENABLED=0 go test ./...", "--- FAIL: TestDrain (0.01s)", "TestDrain"),
        ("cd core && cargo test", "test queue::drains ... FAILED", "queue::drains"),
        ("npx tsc --noEmit", "src/a.ts(3,7): error TS2322: no", "src/a.ts(3,7)"),
        ("mypy src", "src/a.py:9: error: bad", "src/a.py:9"),
        ("npm run lint", "/srv/a.js\n  3:1  error  no-undef", "/srv/a.js"),
        ("make -j4", "make: *** [all] Error 2", "`make -j4`"),
    ],
)
def test_a_failing_check_stands_until_a_later_run_clears_it(machine, command, output, name):
    for line, status in ((command, 1), (f"{command} 2>&1 | tail -20", 0)):
        chat = opened().shell(line, output, status).filler(2)
        assert name in machine.brief(chat).partition("Failed when last run (t1, files edited since): ")[2]
        assert "Failed" not in machine.brief(chat.shell(command, "fine"))


@pytest.mark.parametrize(
    ("later", "left"),
    [
        ("pytest", []),
        ("make test", []),
        ("pytest tests/ -x", []),
        ("pytest tests/test_a.py", ["test_two"]),
        ("pytest tests/test_b.py::test_two", ["test_one"]),
        ("pytest tests -k test_one", ["test_two"]),
        ("pytest tests/test_c.py", ["test_one", "test_two"]),
        ("ruff check .", ["test_one", "test_two"]),
        ("pytest --co -q", ["test_one", "test_two"]),
        ("make -n test", ["test_one", "test_two"]),
        ("npm test -- --listTests", ["test_one", "test_two"]),
    ],
)
def test_a_passing_run_clears_only_what_it_ran(machine, later, left):
    chat = opened().shell("pytest tests", "FAILED tests/test_a.py::test_one\nFAILED tests/test_b.py::test_two", 1)
    brief = machine.brief(chat.shell(later, "passed"))
    assert [name for name in ("test_one", "test_two") if name in brief] == left


@pytest.mark.parametrize(
    "command", ["ls missing", "grep -r pytest .", "npm install jest", "echo 'a; pytest'", "pytest && git push"]
)
def test_other_failed_commands_are_noise(machine, command):
    assert "Failed" not in machine.brief(opened().shell(command, "3 passed\nrejected", 1))


def test_a_check_that_passes_in_the_background_clears_its_failure(machine):
    chat = opened().shell("cargo test", "test a ... FAILED", 101).start("cargo test", "job1")
    assert "Failed" in machine.brief(chat)
    assert "Failed" not in machine.brief(chat.notify("job1"))


def test_only_background_work_with_no_end_is_listed(machine):
    chat = (
        opened()
        .start("npm run dev", "alive1")
        .start("sleep 9", "ended2")
        .start("sleep 8", "killed3")
        .start("sleep 7", "read4")
    )
    chat.call("Agent", {"description": "survey"}, result={"isAsync": True, "agentId": "agent5"})
    chat.notify("ended2").call("KillShell", {"shell_id": "killed3"})
    chat.call("TaskOutput", {"task_id": "read4"}, result={"task": {"status": "completed"}})
    chat.call("BashOutput", {"bash_id": "alive1"}, result={"status": "running"})
    assert "no end seen: agent5 `agent: survey` (t1); alive1 `npm run dev` (t1)\n" in machine.brief(chat)


def test_only_the_newest_plan_is_shown_and_never_as_finished(machine):
    chat = opened().plan("1. Use carrier pigeons").turn("Think again about the transport.")
    brief = machine.brief(chat.plan("# Broker\n1. Install Redis\n2. Move the jobs").say("All done!"))
    assert "Newest plan (t2, approved): Broker; 1. Install Redis; 2. Move the jobs" in brief
    assert "pigeons" not in brief and "plan mode" not in brief


def test_a_draft_is_marked_and_plan_mode_is_named_until_approval(machine):
    path, steps = "/home/u/.claude/plans/calm-fox.md", "\n".join(f"{n}. Move job number {n} over" for n in range(1, 60))
    chat = opened().call("EnterPlanMode", {}).call("Write", {"file_path": path, "content": steps})
    brief = machine.brief(chat)
    assert "Still in plan mode" in brief and f"draft, not approved): {path}: 1. Move job" in brief
    assert "job number 12" not in brief and brief.count("calm-fox") == 1
    chat.refuse("ExitPlanMode", {"plan": steps}, "too many steps")
    assert "Move job" not in machine.brief(chat) and "Still in plan mode" in machine.brief(chat)
    assert "plan mode" not in machine.brief(chat.plan("1. Move them all", path))


def test_next_steps_stand_in_for_a_todo_list_until_they_are_stale(machine):
    chat = opened().user("Port the jobs.").say("Two are ported.\n\nRemaining:\n- the mailer\n- the nightly export")
    chat.edit("a.py").say("Checking an import.")
    assert '"Remaining: - the mailer - the nightly export"' in machine.brief(chat)
    assert "nightly export" not in machine.brief(chat.filler(2))


def test_next_steps_are_at_most_1500_characters(machine):
    brief = machine.brief(
        opened().user("Port them.").say("Next steps:\n" + "- port another one\n" * 400), "--max-tokens", 9000
    )
    assert 1400 < len(brief.partition('some may be done): "')[2].partition('"')[0]) <= 1500


def test_the_directory_the_branch_and_the_age_of_the_todos_are_given(machine):
    chat = opened().todos(Drain="in_progress").filler(3)
    chat.cwd, chat.branch = "/srv/trees/queue", "feature/queue"
    brief = machine.brief(chat.edit("worker.py"))
    assert "In /srv/trees/queue on branch feature/queue\nEdited, newest first: worker.py, " in brief
    assert "as of t1, 3 turns ago): [doing] Drain" in brief
