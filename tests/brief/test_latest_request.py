"""The latest request, the work on it, and what the session learnt: all is quoted, and nothing is concluded."""

import pytest
from support.briefs import after, latest, learnt, steps
from support.rows import opened

TASK, PULL = "Port the mailer to the queue.", "https://github.com/acme/shop/pull/58"


def porting():
    return opened().user(TASK)


def test_a_short_prompt_stands_between_the_reply_that_it_answers_and_the_steps_since(machine):
    chat = opened().shell("mypy shop").turn("Review the ranking.", "1. The order is negated.\n2. **Phrases** fail.")
    chat.user("Fix both of them.").shell("pytest tests/test_rank.py", "FAILED test_phrase", 1).edit("rank.py")
    chat.shell("pytest", "collected 9 items\n9 passed").say("The order is right now.").read("a.py").shell("git status")
    assert latest(machine.brief(chat)) == [
        'you wrote: "1. The order is negated. 2. Phrases fail."',
        't3 "Fix both of them."',
        '- `pytest tests/test_rank.py` exit 1; of its output: "FAILED test_phrase"',
        "- edited rank.py",
        '- `pytest` exit 0; of its output: "9 passed"',
        '- you wrote: "The order is right now."',
    ]


@pytest.mark.parametrize(
    ("answer", "is_short"),
    [("B", True), ("heron, the big one", True), ("加上吧", True), ("Move the footer links into the menu.", False)],
)
def test_only_a_short_prompt_brings_the_reply_before_it_with_both_its_ends(machine, answer, is_short):
    reply = "".join(f"Finding {number} is slow. " for number in range(150)) + "Which host?"
    brief = machine.brief(opened().turn("Review the mailer.", reply).user(answer), "--max-tokens", 600)
    assert ('"Finding 0 ' in brief, 'Which host?"' in brief, "Finding 75" in brief) == (is_short, is_short, False)


def test_a_bare_prompt_comes_with_the_last_longer_one_its_work_and_the_words_typed_since(machine):
    chat = porting().shell("make lint", "unused name", 2).interrupt().user("go on").interject("be quick")
    assert latest(machine.brief(chat)) == [
        f't2 "{TASK}"',
        '- `make lint` exit 2; of its output: "unused name"',
        't3 "go on"',
        't3 "be quick"',
    ]


AGENT = {"agentId": "a1", "status": "completed", "content": [{"type": "text", "text": "It drops mail."}]}
STEPS = {
    "`make site` exit 0": lambda chat: chat.shell("cd /srv/shop && make site", "Wrote 40 pages."),
    '`pytest | tail`; of its output: "1 failed"': lambda chat: chat.shell("pytest | tail", "1 failed"),
    "`make site` was sent; no result on file": lambda chat: chat.begin_call("Bash", {"command": "make site"}),
    "`cat > a <<… ⏎ make` exit 2": lambda chat: chat.shell("cat > /srv/shop/a <<END\nbody\nEND\nmake", "", 2),
    'you asked: "Which?"; no result on file': lambda chat: chat.begin_call(
        "AskUserQuestion", {"questions": [{"question": "Which?"}]}
    ),
    'a subagent (Look) reported: "It drops mail."': lambda chat: chat.call("Agent", {"description": "Look"}, "", AGENT),
}


@pytest.mark.parametrize("step", STEPS)
def test_a_step_says_no_more_than_its_rows_prove(machine, step):
    assert steps(machine.brief(STEPS[step](porting()))) == [step]


def test_of_a_long_command_the_options_stay_and_of_its_output_the_end(machine):
    output = "".join(f"compiling unit {number}\n" for number in range(400)) + "error: no such table"
    [step] = steps(machine.brief(porting().shell(f"git commit -m '{'zigzag ' * 40}' --amend", output, 2)))
    assert "…' --amend` exit 2" in step and step.endswith('| error: no such table"') and "unit 300" not in step


def test_the_last_four_steps_come_with_an_older_failure(machine):
    chat = porting().shell("pytest", "1 failed", 1)
    for number in range(7):
        chat.shell(f"make part{number}")
    first, *last = steps(machine.brief(chat))
    assert "1 failed" in first and last == [f"`make part{n}` exit 0" for n in range(3, 7)]


def test_a_cut_that_spans_commands_does_not_give_one_the_operands_of_another(machine):
    parts = " ".join(f"art/{number}" for number in range(30))
    [step] = steps(machine.brief(porting().shell(f"rm -rf {parts} && git status {parts} assets")))
    assert step.startswith("`rm -rf art/0") and " …; … " in step and step.endswith("assets` exit 0")


def test_a_long_report_is_cut_at_its_end_so_that_no_two_findings_read_as_one(machine):
    report = f"1. The key is stale. {'It has been so for long. ' * 40}2. Hash the options."
    chat = porting().call("Agent", {"description": "Look"}, "", {**AGENT, "content": report})
    [step] = steps(machine.brief(chat))
    assert "1. The key is stale." in step and step.endswith('…"') and "Hash" not in step


def test_however_short_the_room_a_failure_is_not_shown_without_the_runs_after_it(machine):
    chat = opened().filler(10).user("Fix the cart.").shell("make check", "cart.ts:12 is wrong", 1)
    chat.edit("cart.ts").shell("npm run typecheck -- --project tsconfig.build.json --pretty false", "Clean.")
    briefs = [machine.brief(chat, "--max-tokens", budget) for budget in range(120, 1000, 50)]
    shown = [brief for brief in briefs if "is wrong" in brief]
    assert 0 < len(shown) < len(briefs) and all("typecheck" in str(steps(brief)) for brief in shown)


def test_the_last_reply_and_the_longest_before_it_are_quoted(machine):
    longest = "The cause is " + "very " * 30 + "deep."
    chat = porting().say("Looking.").read("a.py").say(longest).read("b.py").say("Hm.").read("c.py").say("Found.")
    assert steps(machine.brief(chat)) == [f'you wrote: "{longest}"', 'you wrote: "Found."']


def test_a_todo_that_is_begun_is_the_last_to_be_left_out(machine):
    chat = porting().todos(**{f"Port_job_{number}": "pending" for number in range(60)}, Drain="in_progress")
    todos = after("Todos", machine.brief(chat, "--max-tokens", 600))
    assert "Port job 59" not in todos and "Drain" in todos


@pytest.mark.parametrize("path", [None, "/home/me/.claude/plans/queue.md"])
def test_the_plan_is_whole_unless_the_client_restores_its_file(machine, path):
    points = [f"{number}. Move the job of shop {number}." for number in range(1, 30)]
    plan = after("Your plan", machine.brief(porting().plan("\n".join(points), path)))
    assert [point in plan for point in points] == [not path] * len(points) and (path or "approved") in plan


def test_what_was_learnt_in_earlier_turns_outlasts_a_compaction(machine):
    chat = porting().shell("python report.py", "zsh: command not found: python", 127).shell("uv run python report.py")
    chat.read("docs/relay.md").edit("mailer.py").committed("3f9c2ab", "Port it").shell("gh pr create", PULL)
    assert learnt(machine.brief(chat.say("Done.").compact().user("Now write the docs."))) == [
        "Commands that worked: `gh pr create`, `uv run python report.py`",
        'Errors met: t2 "zsh: command not found: python", then worked: `uv run python report.py`',
        "Last commit made in this session: 3f9c2ab Port it (t2, on main)",
        f"Links: {PULL} (t2, gh pr create)",
        "Edited: mailer.py",
        "Read: docs/relay.md",
    ]


@pytest.mark.parametrize(
    "command", ["docker login -u bob registry", "mysql -u root -pmarzipan shop", "API_TOKEN=$T make deploy"]
)
def test_a_command_that_logs_in_or_holds_a_secret_is_never_taught(machine, command):
    brief = machine.brief(porting().shell(command).shell("make site").say("Done.").user("Now write the docs."))
    assert after("Commands that worked: ", brief) == "`make site`"


@pytest.mark.parametrize("command", ["pin", "unpin", "learn"])
def test_the_reply_to_a_command_of_ours_does_not_take_the_place_of_the_last_one(machine, command):
    chat = porting().say("Shall I use A or B?").skill(f"uncompact:{command}", "1").say("Done so.")
    assert steps(machine.brief(chat)) == ['you wrote: "Shall I use A or B?"']
    assert machine.preview(chat)["state"] == "waiting"
    assert latest(machine.brief(chat.turn("B", "Using B.")))[-3:] == [
        'you wrote: "Shall I use A or B?"',
        't3 "B"',
        '- you wrote: "Using B."',
    ]


def test_a_step_that_is_left_out_is_listed_under_its_own_turn(machine):
    chat = porting().shell(f"make {'all ' * 30}").turn("yes")
    left_out = machine.preview(chat, "--max-tokens", 90)["left_out"]
    assert [entry["turn"] for entry in left_out if "make all" in entry["text"]] == [2]
