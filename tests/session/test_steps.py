"""The newest replies and commands are quoted, in order, and no verdict is drawn from them."""

import pytest
from support.briefs import after, record, work
from support.rows import opened

FOUND = "The worker drops the lock before it acknowledges the job."
BEFORE, HABITS, MISSING = "Before the user's newest prompt you wrote: ", "Worked: ", "Command not found: "
RED = '`pytest` exit 1; of its output: "FAILED a.py::test_lock"'
PULL = "https://example.org/acme/shop/pull/58"


def searching():
    return opened().user("Find out why some jobs run twice.")


def red():
    return searching().shell("pytest", "FAILED a.py::test_lock", 1)


def steps(brief):
    return [line[2:] for line in work(brief) if line.startswith("- ")]


# Replies


def test_replies_commands_and_edits_are_in_order(machine):
    chat = red().say(FOUND).edit("worker.py").shell("pytest", "....\n== 4 passed in 1s ==").say("It holds now.")
    assert steps(machine.brief(chat)) == [
        RED,
        f'you wrote: "{FOUND}"',
        "edited worker.py",
        '`pytest` exit 0; of its output: "4 passed in 1s"',
        'you wrote: "It holds now."',
    ]


def test_the_edits_between_a_failed_run_and_a_passed_one_are_shown_though_the_files_change_again(machine):
    chat = red().edit("a.py").edit("b.py").edit("worker.py").edit("b.py").shell("pytest").edit("worker.py")
    assert steps(machine.brief(chat)) == [
        RED,
        "edited b.py, worker.py and others",
        "`pytest` exit 0",
        "edited worker.py",
    ]


def test_of_an_earlier_request_only_the_last_reply_is_quoted(machine):
    brief = machine.brief(red().say("A first guess.").say(FOUND).user("Add a dark theme.").read("theme.css"))
    assert after(BEFORE, brief) == f'"{FOUND}"' and steps(brief) == []


def test_a_long_reply_keeps_its_start_and_its_end_and_shows_the_gap(machine):
    middle = " ".join(f"Caller number {number} holds the lock as it should." for number in range(100))
    [step] = steps(machine.brief(searching().say(f"{FOUND} {middle} Shall I fix it?"), "--max-tokens", 600))
    assert step.startswith(f'you wrote: "{FOUND}') and " … " in step and step.endswith('Shall I fix it?"')


# Commands


@pytest.mark.parametrize(
    ("run", "step"),
    [
        (lambda chat: chat.shell("make", "cc a.c\nno rule", 2), '`make` exit 2; of its output: "cc a.c | no rule"'),
        (lambda chat: chat.shell("make", "cc a.c\nall built"), "`make` exit 0"),
        (lambda chat: chat.shell("cd /srv/shop && make"), "`make` exit 0"),
        (lambda chat: chat.shell("pytest | tail -1", "1 failed"), '`pytest | tail -1`; of its output: "1 failed"'),
        (lambda chat: chat.shell("pytest || true"), "`pytest || true` printed nothing"),
        (lambda chat: chat.shell("make | tail", "cc a.c\nall built\n"), '`make | tail`; of its output: "all built"'),
        (lambda chat: chat.shell("make key | tee key", "hunter2"), "`make key | tee key`"),
        (lambda chat: chat.shell("pytest; echo $?", "1"), "`pytest; echo $?`"),
        (lambda chat: chat.call("Bash", {"command": "make"}, "", {"hiddenRunFailure": "x"}), "`make` failed"),
        (lambda chat: chat.start("make", "j1").notify("j1", "failed"), "ended in the background: `make` failed"),
        (lambda chat: chat.notify("j1", "failed").start("make", "j1"), "ended in the background: `make` failed"),
        (lambda chat: chat.start("make", "j1").notify("j1").notify("j1"), "ended in the background: `make`"),
        (
            lambda chat: chat.start("make", "j1").call(
                "BashOutput", {"bash_id": "j1"}, "", {"status": "completed", "exitCode": 2, "stdout": "no rule"}
            ),
            'ended in the background: `make` failed; of its output: "no rule"',
        ),
    ],
)
def test_a_command_is_quoted_with_no_more_of_an_outcome_than_the_rows_prove(machine, run, step):
    assert steps(machine.brief(run(searching()))) == [step]


@pytest.mark.parametrize(
    "run",
    [
        lambda chat: chat.shell("ls | wc -l", "3"),
        lambda chat: chat.call("Bash", {"command": "make"}, "<tool_use_error>Cancelled</tool_use_error>", error=True),
        lambda chat: chat.call("Bash", {"command": "make"}, "No.", error=True, toolDenialKind="permission-rule"),
        lambda chat: chat.call("Bash", {"command": "make"}, "PreToolUse:Bash hook error", error=True),
        lambda chat: chat.call("Bash", {"command": "make"}, "", {"interrupted": True}),
        lambda chat: chat.start("make", "j1").notify("j1", "killed"),
        lambda chat: chat.delegated("Bash", {"command": "make"}),
    ],
    ids=["a look", "cancelled", "denied", "blocked", "interrupted", "killed", "a subagent's"],
)
def test_what_only_looked_or_never_ended_here_is_no_step(machine, run):
    assert steps(machine.brief(run(red()))) == [RED]


def test_of_many_commands_the_last_are_kept(machine):
    chat = red()
    for number in range(20):
        chat.shell(f"make part{number}")
    assert steps(machine.brief(chat)) == [f"`make part{number}` exit 0" for number in range(14, 20)]


def test_go_on_keeps_the_commands_only_of_work_that_had_not_ended(machine):
    assert steps(machine.brief(red().interrupt().user("go on"))) == [RED]
    assert steps(machine.brief(red().say("I give up.").user("go on"))) == []


def test_a_command_of_the_users_is_a_step_with_no_exit_status_and_no_turn(machine):
    brief = machine.brief(red().bang("pytest", "....", "8 passed in 0.4s"))
    assert steps(brief) == [RED, 'the user ran `pytest`; of its output: "8 passed in 0.4s"']
    assert work(brief)[0] == "In the middle of t2."


def test_a_commit_of_the_users_is_listed_but_not_as_what_the_model_did(machine):
    brief = machine.brief(searching().say(FOUND).bang("git commit -am Notes", "[main 1a2b3c4] Notes"))
    assert after("Commits that git reported, newest first: ", brief) == "1a2b3c4 Notes (t2)"
    assert record(brief) == ['t2 "Find out why some jobs run twice."']


# What outlives its request


@pytest.mark.parametrize(
    ("run", "links"),
    [
        (lambda chat: chat.shell("gh pr create --fill", PULL), f"{PULL} (t1, gh pr create)"),
        (lambda chat: chat.bang("gh pr comment -b hi", PULL), f"{PULL} (t1, gh pr comment)"),
        (lambda chat: chat.call("mcp__hub__create_pull_request", {}, PULL), f"{PULL} (t1, create_pull_request)"),
        (lambda chat: chat.row("pr-link", prUrl=PULL).row("pr-link", prUrl=PULL), f"{PULL} (t1, linked by the client)"),
        (lambda chat: chat.shell("gh pr view", PULL), ""),
        (lambda chat: chat.shell("gh pr create", f"one already exists:\n{PULL}", 1), ""),
    ],
)
def test_what_was_opened_is_linked(machine, run, links):
    assert after("Links: ", machine.brief(run(opened()).filler(1))) == links


@pytest.mark.parametrize(
    ("line", "statuses", "habit"),
    [
        ("make seed DB=copy", [0, 0, 0, 0], "`make seed DB=copy` (4 times, last in t1)"),
        ("make seed", [1, 0, 0, 0], "`make seed` (3 times, last in t1)"),
        ("make seed", [0, 0], ""),
        ("make seed", [0, 0, 0, 1], ""),
        ("make seed | tail", [0, 0, 0], ""),
        ("make seed &", [0, 0, 0], ""),
        ("git push", [0, 0, 0], ""),
    ],
)
def test_a_command_that_kept_working_is_named(machine, line, statuses, habit):
    chat = opened()
    for status in statuses:
        chat.shell(line, "", status)
    assert after(HABITS, machine.brief(chat.filler(1))) == habit


@pytest.mark.parametrize("output", ["bash: python: command not found", "zsh: command not found: python"])
def test_a_program_that_was_not_found_is_named_until_it_runs(machine, output):
    chat = opened().shell("python load.py", output, 127).filler(1)
    assert after(MISSING, machine.brief(chat)) == "python (t1)"
    assert after(MISSING, machine.brief(chat.shell("python load.py"))) == ""


@pytest.mark.parametrize(("name", "instead"), [("python", "python3 load.py"), ("rg", "grep -r merge .")])
def test_it_stays_named_when_another_line_merely_holds_its_letters(machine, name, instead):
    chat = opened().shell(f"{name} x", f"bash: {name}: command not found", 127).shell(instead).filler(1)
    assert after(MISSING, machine.brief(chat)) == f"{name} (t1)"


def test_a_log_that_says_not_found_names_no_missing_program(machine):
    assert after(MISSING, machine.brief(opened().shell("cat ci.log", "bash: node: command not found"))) == ""


def test_the_clients_line_about_the_shells_folder_is_no_output(machine):
    chat = searching().shell("cd ../api && make | tail -1", "built 3 files\nShell cwd was reset to /srv/shop")
    assert steps(machine.brief(chat)) == ['`cd ../api && make | tail -1`; of its output: "built 3 files"']


def test_a_turn_whose_end_is_recorded_has_ended_even_with_no_reply_on_file(machine):
    chat = red().row("system", subtype="stop_hook_summary")
    assert work(machine.brief(chat))[0] == "You had ended your turn on t2."


def test_the_newest_command_is_shown_even_if_the_file_ends_before_its_result(machine):
    chat = red().begin_call("Bash", {"command": "gh pr create --fill"})
    assert steps(machine.brief(chat)) == [RED, "sent, with no result on file: `gh pr create --fill`"]
    assert steps(machine.brief(chat.user("Leave that, and port the mailer."))) == []


def test_a_reply_that_a_short_prompt_answers_keeps_the_list_at_its_end(machine):
    done = "\n".join(f"{number}. Rewrote the part of the worker that is numbered {number}." for number in range(1, 90))
    menu = "\n".join(f"{number}. Next, take up the option that is numbered {number}." for number in range(1, 9))
    before = after(BEFORE, machine.brief(searching().say(f"{done}\n{menu}\nWhich one?").user("1+2")))
    assert menu.replace("\n", " ") in before.partition("…")[2]


@pytest.mark.parametrize("line", ["git tag -a v1 -m one", "sed -ni s/a/b/p f", "fd -e pyc -x rm"])
def test_a_reading_program_that_is_told_to_write_is_a_step(machine, line):
    assert steps(machine.brief(searching().shell(line))) == [f"`{line}` exit 0"]


def test_an_assignment_between_two_commands_does_not_make_status_0_a_proof(machine):
    assert "exit 0" not in steps(machine.brief(searching().shell("pytest; rc=$? && echo done", "all done")))[0]
