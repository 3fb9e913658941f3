"""Where the work stopped: replies and commands are quoted, and nothing is concluded from them."""

import pytest
from support.briefs import after, steps, work
from support.rows import opened

BEFORE = "Before the user's newest prompt you wrote: "
PULL = "https://github.com/acme/shop/pull/58"
DEPLOY = "rsync -a shop/ deploy@kestrel.example:/srv/shop/"


def porting():
    return opened().user("Port the mailer to the queue.")


def test_the_reply_before_the_prompt_and_the_steps_since_stand_in_order(machine):
    chat = opened().turn("Review the ranking.", "1. The order is negated.\n2. Phrases score as single words.")
    chat.user("Fix both of them.").shell("pytest tests/test_rank.py", "FAILED test_phrase", 1).edit("rank.py")
    chat.shell("pytest", "collected 9 items\n9 passed").say("The order is right now; phrases are next.").read("a.py")
    assert work(machine.brief(chat))[:7] == [
        "In the middle of t3.",
        BEFORE + '"1. The order is negated. 2. Phrases score as single words."',
        "Your latest steps, in order, with some left out:",
        '- `pytest tests/test_rank.py` exit 1; of its output: "FAILED test_phrase"',
        "- edited rank.py",
        '- `pytest` exit 0; of its output: "9 passed"',
        '- you wrote: "The order is right now; phrases are next."',
    ]


def test_an_earlier_requests_commands_are_not_shown(machine):
    chat = porting().shell("mypy shop", "legacy.py:4: error", 1).say("Ported.").user("Now fix the VAT rounding.")
    assert steps(machine.brief(chat.shell("make lint"))) == ["`make lint` exit 0"]


def test_going_on_after_an_interruption_keeps_the_commands(machine):
    chat = porting().shell("make lint", "mailer.py:4: unused name", 2).interrupt().user("go on")
    assert steps(machine.brief(chat)) == ['`make lint` exit 2; of its output: "mailer.py:4: unused name"']


@pytest.mark.parametrize(
    ("command", "output", "status", "shown"),
    [
        ("make site", "Wrote 40 pages.\nNever mind the warnings.", 0, "`make site` exit 0"),
        (
            "pytest | tail -2",
            "FAILED test_a\n1 failed",
            0,
            '`pytest | tail -2`; of its output: "FAILED test_a | 1 failed"',
        ),
        ("cd /srv/shop && make site", "no rule", 2, '`make site` exit 2; of its output: "no rule"'),
    ],
)
def test_a_command_gets_only_the_outcome_that_its_status_proves(machine, command, output, status, shown):
    assert steps(machine.brief(porting().shell(command, output, status))) == [shown]


def test_of_a_failed_commands_long_output_the_end_is_quoted(machine):
    output = "".join(f"compiling unit {number}\n" for number in range(400)) + "error: no such table"
    [step] = steps(machine.brief(porting().shell("make", output, 2)))
    assert step.endswith('compiling unit 399 | error: no such table"') and "unit 300" not in step


def test_commands_that_only_look_do_not_push_out_those_that_act(machine):
    chat = porting().shell("make site")
    for number in range(10):
        chat.shell(f"cat page{number}.html").shell("git status")
    assert steps(machine.brief(chat)) == ["`make site` exit 0"]


def test_however_short_the_room_a_failure_is_not_shown_without_the_runs_after_it(machine):
    chat = opened().filler(10).user("Fix the cart.").shell("make check", "cart.ts:12 is wrong", 1)
    chat.edit("cart.ts").shell("npm run typecheck -- --project tsconfig.build.json --pretty false", "Clean.")
    briefs = [machine.brief(chat, "--max-tokens", budget) for budget in range(120, 1500, 50)]
    shown = [brief for brief in briefs if "is wrong" in brief]
    assert 0 < len(shown) < len(briefs) and all("typecheck" in brief for brief in shown)


def test_a_long_reply_that_does_not_fit_keeps_its_start_and_its_question(machine):
    reply = "".join(f"Finding {number} concerns the mailer. " for number in range(150)) + "Shall I fix them all?"
    quoted = after(BEFORE, machine.brief(opened().turn("Review the mailer.", reply).user("yes"), "--max-tokens", 600))
    assert quoted.startswith('"Finding 0 ') and " … " in quoted and quoted.endswith('Shall I fix them all?"')


def test_a_subagents_report_is_labelled_as_its_own(machine):
    result = {"agentId": "a1", "status": "completed", "content": [{"type": "text", "text": "The relay drops mail."}]}
    chat = porting().call("Agent", {"description": "Check the relay", "prompt": "Look."}, result=result)
    assert steps(machine.brief(chat)) == ['a subagent (Check the relay) reported: "The relay drops mail."']


# Links


@pytest.mark.parametrize(
    ("command", "address"),
    [
        ("gh pr create", PULL),
        ("gh issue create", "https://github.com/acme/shop/issues/61"),
        ("gh pr comment", f"{PULL}#issuecomment-7001"),
        ("glab mr create", "https://gitlab.example/acme/shop/-/merge_requests/9"),
    ],
)
def test_what_was_opened_is_linked_in_later_turns_too(machine, command, address):
    chat = porting().shell(f"{command} --fill", f"Working on it\n{address}\n").say("Opened.").filler(3)
    assert after("Links: ", machine.brief(chat)) == f"{address} (t2, {command})"


def test_a_link_from_a_servers_tool_or_the_client_is_named_once(machine):
    chat = porting().call("mcp__github__create_pull_request", {"title": "Port"}, f'{{"url": "{PULL}"}}')
    chat.rows += [{"type": "pr-link", "prUrl": address} for address in (PULL, PULL + "0")]
    assert after("Links: ", machine.brief(chat)).split("; ") == [
        f"{PULL}0 (t2, linked by the client)",
        f"{PULL} (t2, create_pull_request)",
    ]


@pytest.mark.parametrize(
    ("command", "status"),
    [("gh pr view 58", 0), ("gh pr create --fill", 1), ("cat notes.md", 0), ("grep -A1 'gh pr create' notes.md", 0)],
)
def test_an_address_that_was_only_printed_is_no_link(machine, command, status):
    assert after("Links: ", machine.brief(porting().shell(command, PULL, status))) == ""


# Commands that kept working


def after_runs(machine, command, statuses):
    chat = opened()
    for status in statuses:
        chat.user("Put the newest change live.").shell(command, "", status).say("Tried.")
    return after("Worked: ", machine.brief(chat.filler(2)))


@pytest.mark.parametrize(("statuses", "times"), [([0, 0, 0], 3), ([0] * 6, 6), ([0, 1, 0, 0, 0], 3)])
def test_a_command_that_worked_three_times_in_a_row_is_kept(machine, statuses, times):
    assert after_runs(machine, DEPLOY, statuses) == f"`{DEPLOY}` ({times} times, last in t{len(statuses) + 1})"


@pytest.mark.parametrize(
    ("command", "statuses"),
    [
        (DEPLOY, [0, 0]),
        (DEPLOY, [0, 0, 0, 1]),
        (DEPLOY, [0, 0, 1, 0]),
        ("make deploy | tail -3", [0, 0, 0]),
        ("make deploy || true", [0, 0, 0]),
        ("git push", [0, 0, 0]),
        ("ls -l shop", [0, 0, 0]),
    ],
)
def test_no_other_command_is_said_to_keep_working(machine, command, statuses):
    assert after_runs(machine, command, statuses) == ""


def test_the_count_goes_on_across_compactions(machine):
    chat = porting()
    for _ in range(4):
        brief = machine.hook("SessionStart", machine.transcript(chat.shell(DEPLOY).compact())).context
    assert after("Worked: ", brief) == f"`{DEPLOY}` (4 times, last in t2)"


@pytest.mark.parametrize("output", ["bash: cargo: command not found", "zsh: command not found: cargo"])
def test_a_program_that_was_not_found_is_named_until_it_has_run(machine, output):
    chat = porting().shell("cargo build", output, 127).filler(2)
    assert after("Command not found: ", machine.brief(chat)) == "cargo (t2)"
    assert after("Command not found: ", machine.brief(chat.shell("cargo build"))) == ""
