"""Which request is the first, which is the task, and whether the model was working, waiting or finished."""

import pytest
from support.briefs import after, record, steps
from support.rows import Chat, opened

FIRST = "Replace the cron jobs with a proper queue."
PORT = "Port the mailer job to the new worker."
GOAL = "all the jobs run on the queue and the suite is green"
PLAN = "# Split the parser\n\nNever lex twice.\n\n## Steps\n1. Extract the lexer\n2. Add spans"
ANSWERED = "you wrote: "


def porting():
    return opened().user(PORT).edit("mailer.py")


# The first request


@pytest.mark.parametrize(
    "first", ["List the slow queries, one per line, and nothing else.", "Never use tabs.", "why is it slow?"]
)
def test_the_first_prompt_that_was_answered_is_the_first_request_however_it_is_worded(machine, first):
    assert machine.preview(Chat().turn(first).turn(PORT))["goal"] == first


@pytest.mark.parametrize(
    "before",
    [
        lambda chat: chat.user("Rewrite the importer in Rust.").interrupt(),
        lambda chat: chat.turn("hi there").local("model", "opus"),
        lambda chat: chat.blocked("Rewrite the importer in Rust."),
        lambda chat: chat.skill("warm-up").say("Ready."),
        lambda chat: chat.bang("git pull", "Already up to date."),
        lambda chat: chat.skill("uncompact:pin", "Never guess.").say("Pinned."),
    ],
    ids=["unanswered", "a greeting", "blocked", "a bare command with no call", "a `!` command", "our own command"],
)
def test_what_the_model_did_not_take_up_is_not_the_first_request(machine, before):
    assert machine.preview(before(Chat()).turn(FIRST).turn(PORT))["goal"] == FIRST


@pytest.mark.parametrize("kind", ["image", "document"])
def test_an_attachment_alone_is_a_first_request(machine, kind):
    chat = Chat().turn([{"type": kind, "source": {"type": "base64", "data": "iVBO"}}]).turn(PORT)
    assert machine.preview(chat)["goal"] == f"[{kind}]"


def test_a_short_first_prompt_that_led_to_a_call_is_the_first_request(machine):
    assert machine.preview(Chat().user("fix CI").read("ci.yml").say("Fixed.").turn(PORT))["goal"] == "fix CI"


def test_a_plan_handed_over_is_the_first_request_but_not_the_users_rules(machine):
    chat = opened().user(f"Implement the following plan:\n{PLAN}", planContent=PLAN, origin={"kind": "auto"})
    preview = machine.preview(chat)
    assert preview["goal"] == preview["task"] == "Split the parser: Never lex twice. 1. Extract the lexer 2. Add spans"
    assert (preview["rules"], preview["state"]) == ([], "working")
    lines = [line for line in machine.brief(chat.turn(PORT)).splitlines() if "Never lex" in line]
    assert lines and all("your plan" in line.lower() for line in lines)


def test_a_file_that_starts_at_a_compaction_does_not_claim_to_know_the_first_request(machine):
    assert "t1 (earliest request on file)" in machine.brief(Chat().compact().filler(2).compact())
    assert "t1 (first request)" in machine.brief(opened().compact().filler(1))


# The task


@pytest.mark.parametrize(
    "short", ["yes", "Go on.", "ok do it", "2", "Yes please, go ahead and continue.", "好的", "继续吧", "Fix both."]
)
def test_after_a_short_prompt_the_task_is_the_last_longer_one_and_the_reply_is_quoted(machine, short):
    proposal = "Long analysis. " * 200 + "I would shard by tenant. That needs a backfill. Shall I?"
    preview = machine.preview(opened().turn("Why is the queue slow?", proposal).user(short).read("a.py"))
    assert preview["task"] == "Why is the queue slow?" and record(preview["text"])[-1] == f't3 "{short}"'
    assert after(ANSWERED, preview["text"]).endswith('That needs a backfill. Shall I?"')


@pytest.mark.parametrize(
    "then",
    [
        lambda chat: chat.queue("enqueue", "yes").say("Shall I drop it?").queue("dequeue").user("yes"),
        lambda chat: chat.queue("enqueue", "yes").say("Shall I drop it?").queue("dequeue"),
        lambda chat: chat.say("Shall I drop it?").read("a.py").user("yes"),
        lambda chat: chat.say("Shall I drop it?").interrupt().user("go on"),
        lambda chat: chat.say("Shall I drop it?").user("Leave that for now, and port the export job first."),
    ],
    ids=["typed before it", "still without a row", "after a call", "after an interruption", "a new request"],
)
def test_a_prompt_is_not_paired_with_a_reply_that_it_does_not_answer(machine, then):
    assert after(ANSWERED, machine.brief(then(porting()))) == ""


UNDER_WAY = {
    "interrupted": lambda: porting().interrupt(),
    "with open todos": lambda: porting().todos(Port_the_templates="pending").say("The sender is ported."),
    "finished": lambda: porting().say("Ported."),
    "a standing goal": lambda: porting().goal(GOAL).say("Two jobs are moved."),
}


@pytest.mark.parametrize("earlier", UNDER_WAY)
def test_the_newest_request_is_the_task_whatever_came_before(machine, earlier):
    requests = ["what does the -x flag do?", "Never rebase, it confuses CI.", "Deploy to staging.", "Fix this crash"]
    requests += [
        "Upgrade React to 19. Never touch the tests.",
        "请把导出任务改成队列",
        "このページの読み込みが遅い原因を調べて",
    ]
    assert [machine.preview(UNDER_WAY[earlier]().turn(request))["task"] for request in requests] == requests


def test_a_request_that_was_cut_off_is_still_the_task_after_go_on(machine):
    request = "Explain how the digest is scheduled."
    chat = porting().interrupt().user(request).read("digest.py").interrupt().user("continue").read("cron.py")
    assert machine.preview(chat)["task"] == request


@pytest.mark.parametrize(
    ("deliver", "label"),
    [
        (Chat.interject, ""),
        (lambda chat, words: chat.queue("enqueue", words).queue("remove"), ""),
        (lambda chat, words: chat.local("compact", words).compact(), "told /compact: "),
    ],
    ids=["an attachment", "the queue alone", "/compact"],
)
def test_words_typed_since_the_prompt_are_quoted_and_are_never_the_task(machine, deliver, label):
    words = "Stop, forget the mailer. Fix the login page."
    preview = machine.preview(deliver(porting(), words).edit("login.py"))
    assert preview["task"] == PORT and record(preview["text"])[1:] == [f't2 "{PORT}"', f't2 {label}"{words}"']


@pytest.mark.parametrize("command", [Chat.skill, Chat.command])
def test_a_bare_command_is_a_request_once_it_has_led_to_a_call(machine, command):
    chat = command(opened().turn(PORT), "tidy-imports").say("On it.")
    preview = machine.preview(chat)
    assert preview["task"] == PORT and record(preview["text"])[-1] == 't3 "/tidy-imports"'
    assert machine.preview(chat.read("a.py"))["task"] == "/tidy-imports"
    assert machine.preview(command(Chat(), "tidy-imports").read("b.py").filler(1))["goal"] == "/tidy-imports"


@pytest.mark.parametrize(
    ("command", "task"),
    [
        (lambda chat: chat.skill("team:triage", "issue 12"), "/team:triage issue 12"),
        (lambda chat: chat.skill("model", "the checkout flow"), "/model the checkout flow"),
        (lambda chat: chat.command("triage", "issue 12"), "/triage issue 12"),
        (lambda chat: chat.command("triage", "issue 12").local("cost"), "/triage issue 12"),
        (lambda chat: chat.goal(GOAL), f"/goal {GOAL}"),
    ],
)
def test_a_skill_command_or_a_goal_is_a_request(machine, command, task):
    preview = machine.preview(command(opened()))
    assert (preview["task"], preview["state"]) == (task, "working")
    assert machine.preview(command(Chat()).say("On it.").filler(1))["goal"] == task


def test_a_goal_that_was_cleared_does_not_come_back(machine):
    chat = opened().goal(GOAL).say("Two jobs are moved.").command("goal", "clear")
    chat.user(f"<local-command-stdout>Goal cleared: {GOAL}</local-command-stdout>")
    chat.user(PORT).edit("mailer.py").say("Ported.").stop_hook("lint: mailer.py has an unused import")
    assert machine.preview(chat)["task"] == PORT


# The state


QUESTIONS = {"questions": [{"question": "Which broker?"}, {"question": "How many workers?"}]}


def cut_off(chat):
    """A reply whose row does not say that the turn ended."""
    return chat.row(
        "assistant", message={"content": [{"type": "text", "text": "Half is ported."}], "stop_reason": None}
    )


STATES = {
    "working": [
        lambda chat: chat,
        lambda chat: chat.say("Ported.").user("Now port the export."),
        lambda chat: chat.say("Is it the lock?").read("lock.py"),
        lambda chat: chat.begin_call("Bash", {"command": "make"}),
        lambda chat: chat.answer("Which broker?", "Redis"),
        lambda chat: chat.refuse("AskUserQuestion", QUESTIONS, "pick yourself"),
        lambda chat: chat.refuse("AskUserQuestion", QUESTIONS, "The user wants to clarify these questions."),
        lambda chat: chat.call("AskUserQuestion", QUESTIONS, "<tool_use_error>Bad</tool_use_error>", error=True),
        lambda chat: chat.plan("1. Port it"),
        lambda chat: cut_off(chat).compact(),
        lambda chat: chat.row("system", subtype="turn_duration"),
        lambda chat: chat.say("Shall I go on?").interrupt(),
        lambda chat: chat.say("Ported.").stop_hook(),
        lambda chat: chat.row("assistant", message={"model": "<synthetic>", "content": "API Error: 529"}),
    ],
    "waiting": [
        lambda chat: chat.say("The old sender is unused.\nShall I run `make clean` now?"),
        lambda chat: chat.say("要删除旧的发送器吗？"),
        lambda chat: chat.begin_call("AskUserQuestion", QUESTIONS),
        lambda chat: chat.begin_call("ExitPlanMode", {"plan": "1. Port it"}),
    ],
    "finished": [
        lambda chat: chat.row("system", subtype="stop_hook_summary"),
        lambda chat: chat.queue("enqueue", "nice weather today").queue("remove").say("Ported."),
        lambda chat: chat.say("Ported.").local("context").user("Usage by category.", isMeta=True),
        lambda chat: chat.say("The mailer is ported. Let me know if you want more."),
        lambda chat: chat.say("Why did it hang? A lock was held.\n\nI freed it."),
        lambda chat: chat.say("Ported. It now calls /send?retry=1 on the relay."),
        lambda chat: chat.say("Ported, with this query:\n```\nSELECT * FROM mail WHERE id = ?\n```"),
        lambda chat: chat.say("Ported. The query is now `WHERE id = ?` with a bound value."),
        lambda chat: cut_off(chat).row("system", subtype="turn_duration"),
        lambda chat: chat.say("Ported.").compact(),
        lambda chat: chat.say("Ported.").call("Read", {}, aside=True),
    ],
}


@pytest.mark.parametrize(("state", "ending"), [(state, ending) for state in STATES for ending in STATES[state]])
def test_a_session_is_finished_only_after_a_last_reply_that_asks_nothing(machine, state, ending):
    assert machine.preview(ending(porting()))["state"] == state


def test_a_question_that_a_tool_is_putting_to_the_user_is_shown_until_it_is_answered(machine):
    [*_, step] = steps(machine.brief(porting().begin_call("AskUserQuestion", QUESTIONS)))
    assert step.startswith('you asked: "Which broker? How many workers?"')
    assert steps(machine.brief(porting().call("AskUserQuestion", QUESTIONS))) == ["edited mailer.py"]


def test_an_interruption_is_named_until_the_work_goes_on(machine):
    assert "interrupted" in steps(machine.brief(porting().interrupt()))[-1]
    assert "interrupted" not in machine.brief(porting().interrupt().user("go on"))
