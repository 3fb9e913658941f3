"""The newest replies, commands and edits are quoted, in order, and no verdict is drawn from them."""

import pytest
from support.briefs import steps
from support.rows import Chat, opened

FOUND = "The worker drops the lock before it acknowledges the job, and so a second worker picks that job up again."
RED = '`pytest` exit 1; of its output: "FAILED a.py::test_lock"'
MAKE = ("Bash", {"command": "make"})


def searching():
    return opened().user("Find out why some jobs run twice.")


def red():
    return searching().shell("pytest", "FAILED a.py::test_lock", 1)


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
    chat = red().edit("z.py").edit("a.py").edit("b.py").edit("c.py").edit("b.py").shell("pytest").edit("c.py")
    assert steps(machine.brief(chat)) == [RED, "edited b.py, c.py, a.py and others", "`pytest` exit 0", "edited c.py"]


def test_of_many_commands_the_last_four_stay_with_a_failure_that_was_not_run_again(machine):
    chat, last = red(), [f"`make part{number}` exit 0" for number in range(16, 20)]
    for number in range(20):
        chat.shell(f"make part{number}")
    assert steps(machine.brief(chat)) == [RED, *last]
    assert steps(machine.brief(chat.shell("pytest"))) == [*last[1:], "`pytest` exit 0"]


def test_steps_outlast_a_prompt_only_if_that_is_no_request_of_its_own(machine):
    assert steps(machine.brief(red().interrupt().user("go on"))) == [RED]
    assert steps(machine.brief(red().say(FOUND).begin_call(*MAKE).user("Add a dark theme.").read("a.css"))) == []


def test_a_long_reply_keeps_its_start_and_its_end_and_shows_the_gap(machine):
    middle = " ".join(f"Caller number {number} holds the lock as it should." for number in range(100))
    [step] = steps(machine.brief(searching().say(f"{FOUND} {middle} Shall I fix it?"), "--max-tokens", 600))
    assert step.startswith(f'you wrote: "{FOUND}') and " … " in step and step.endswith('Shall I fix it?"')


@pytest.mark.parametrize(
    ("line", "output", "status", "outcome"),
    [
        ("make", "cc a.c\nno rule", 2, ' exit 2; of its output: "cc a.c | no rule"'),
        ("make", "cc a.c\nthe password may fail", 0, " exit 0"),
        ("make", "start\n\x1b[32m3 passed\x1b[0m\nbye", 0, ' exit 0; of its output: "3 passed"'),
        (
            "make",
            "1 passed\n2 passed\nx\n3 passed\nFAIL: a",
            0,
            ' exit 0; of its output: "2 passed | 3 passed | FAIL: a"',
        ),
        ("make && make test;", "", 0, " exit 0"),
        ("pytest | tail -1", "1 failed", 0, '; of its output: "1 failed"'),
        ("make | tail", "cc a.c\nall built\n", 0, '; of its output: "all built"'),
        ("make | tail", "all built\nShell cwd was reset to /srv/shop", 0, '; of its output: "all built"'),
        ("make key | tee key", "hunter2", 0, ""),
        *((line, "", 0, "") for line in ("make || true", "make &", "a; b && c", "make; rc=$? && echo done")),
    ],
)
def test_a_command_is_quoted_with_no_more_of_an_outcome_than_its_status_proves(machine, line, output, status, outcome):
    assert steps(machine.brief(searching().shell(line, output, status))) == [f"`{line}`{outcome}"]


@pytest.mark.parametrize(
    ("run", "step"),
    [
        (lambda chat: chat.shell("cd /srv/shop && make"), "`make` exit 0"),
        (lambda chat: chat.call(*MAKE, "Timed out", error=True), '`make` failed; of its output: "Timed out"'),
        (lambda chat: chat.call(*MAKE, "", {"returnCodeInterpretation": "No matches"}), "`make`"),
        (lambda chat: chat.call(*MAKE, "", {"hiddenRunFailure": "x"}), "`make`"),
        (lambda chat: chat.begin_call(*MAKE), "`make` was sent; no result on file"),
        (lambda chat: chat.bang("make", "....", "8 passed"), 'the user ran `make`; of its output: "8 passed"'),
    ],
)
def test_a_command_has_only_the_outcome_that_its_row_gives(machine, run, step):
    assert steps(machine.brief(run(searching()))) == [step]


@pytest.mark.parametrize(
    "end",
    [
        lambda chat: chat.notify("j1", "failed"),
        lambda chat: chat.call("BashOutput", {"bash_id": "j1"}, "", {"status": "completed", "exitCode": 2}),
    ],
    ids=["a notice", "a look"],
)
def test_a_background_command_whose_end_is_on_file_is_not_said_to_have_none(machine, end):
    chat = searching().start("make", "j1")
    assert "no end" in machine.brief(chat) and "exit 0" not in machine.brief(chat)
    assert "no end" not in machine.brief(end(chat))


@pytest.mark.parametrize(
    "run",
    [
        lambda chat: chat.shell("ls | wc -l", "3"),
        lambda chat: chat.call(*MAKE, "<tool_use_error>Cancelled</tool_use_error>", error=True),
        lambda chat: chat.call(*MAKE, "No.", error=True, toolDenialKind="permission-rule"),
        lambda chat: chat.call(*MAKE, "PreToolUse:Bash hook error", error=True),
        lambda chat: chat.refuse(*MAKE, ""),
        lambda chat: chat.delegated(*MAKE),
        lambda chat: chat.edit("a.py", error=True),
    ],
    ids=["a look", "cancelled", "denied", "blocked", "refused", "a subagent's", "a failed edit"],
)
def test_what_only_looked_or_never_ran_here_is_no_step(machine, run):
    assert steps(machine.brief(run(red()))) == [RED]


def test_a_servers_tool_that_did_more_than_read_is_a_step(machine):
    chat = opened().user("Log a bug for that.").refuse("mcp__linear__create_issue", {}, "It belongs to Troy.")
    chat.call("mcp__linear__list_projects", {}).call("mcp__linear__create_issue", {"title": "Wrong author"})
    chat.call("mcp__linear__update_issue", {"id": "ENT-1"}, "No such issue", error=True)
    assert steps(machine.brief(chat)) == ["called mcp__linear__create_issue Wrong author"]


@pytest.mark.parametrize("tool", ["Bash", "PowerShell"])
@pytest.mark.parametrize("line", [r".venv\Scripts\pytest.exe -q", r".\gradlew.bat test"])
def test_a_windows_command_is_quoted_as_it_was_written(machine, tool, line):
    chat = opened().call(tool, {"command": line}, "Exit code 1\r\n1 failed\r\n", error=True)
    assert steps(machine.brief(chat))[-1] == f'`{line}` exit 1; of its output: "1 failed"'


@pytest.mark.parametrize("path", [r"c:\a\src\b.py", r"C:\A\src\b.py", "C:/a/src/b.py"])
def test_a_path_under_a_drive_is_made_relative_in_any_spelling(machine, path):
    chat = Chat(cwd=r"C:\a").turn("Paint the shed.").call("Edit", {"file_path": path})
    assert steps(machine.brief(chat))[-1] == "edited src/b.py"
