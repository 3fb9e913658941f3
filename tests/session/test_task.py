"""Which request is the goal, which is the task, and whether the model was working, waiting or finished."""

import pytest
from support.briefs import after, goal_block, record, work
from support.rows import Chat, opened

FIRST = "Replace the cron jobs with a proper queue."
PORT = "Port the mailer job to the new worker."
GOAL = "all the jobs run on the queue and the suite is green"
PLAN = "# Split the parser\n\nNever lex twice.\n\n## Steps\n1. Extract the lexer\n2. Add spans"


def porting():
    return opened().user(PORT).edit("mailer.py")


# The goal


def test_the_goal_is_the_first_real_request(machine):
    chat = Chat().turn("hi there").local("model", "opus").turn("Add a dark theme.").turn("Make it the default.")
    preview = machine.preview(chat)
    assert (preview["goal"], preview["task"]) == ("Add a dark theme.", "Make it the default.")
    assert 'First request (t2, may be done): "Add a dark theme."' in goal_block(preview["text"])


@pytest.mark.parametrize(
    "first", ["List the slow queries, one per line, and nothing else.", "Never use tabs.", "why is it slow?"]
)
def test_the_first_prompt_that_was_answered_is_the_first_request_however_it_is_worded(machine, first):
    assert machine.preview(Chat().turn(first).turn(PORT))["goal"] == first


@pytest.mark.parametrize(
    "before",
    [
        lambda chat: chat.user("Rewrite the importer in Rust.").interrupt(),
        lambda chat: chat.blocked("Rewrite the importer in Rust."),
        lambda chat: chat.skill("warm-up").say("Ready."),
        lambda chat: chat.bang("git pull", "Already up to date."),
        lambda chat: chat.skill("uncompact:pin", "Never guess.").say("Pinned."),
    ],
    ids=["unanswered", "blocked", "a bare command with no call", "a `!` command", "our own command"],
)
def test_what_the_model_did_not_take_up_is_not_the_first_request(machine, before):
    assert machine.preview(before(Chat()).turn(FIRST).turn(PORT))["goal"] == FIRST


@pytest.mark.parametrize("kind", ["image", "document"])
def test_an_attachment_alone_is_a_first_request(machine, kind):
    chat = Chat().turn([{"type": kind, "source": {"type": "base64", "data": "iVBO"}}]).turn(PORT)
    assert machine.preview(chat)["goal"] == f"[{kind}]"


def test_a_short_first_prompt_that_led_to_a_call_is_the_first_request(machine):
    assert machine.preview(Chat().user("fix CI").read("ci.yml").say("Fixed.").turn(PORT))["goal"] == "fix CI"


def test_two_like_prompts_both_stay(machine):
    chat = opened().user("look at the bug in ticket 81").interrupt().turn("look at the bug in ticket 18")
    assert record(machine.brief(chat)) == [
        't2 "look at the bug in ticket 81" → stopped by the user',
        't3 "look at the bug in ticket 18"',
    ]


def test_a_rule_is_not_lost_because_the_next_prompt_looks_like_its_message(machine):
    request = "Move the nightly export and the weekly digest over to our new worker, then update its docs and tests."
    chat = opened().user(f"{request} Never push.").interrupt().turn(f"{request} Start with the digest.")
    brief = machine.brief(chat)
    assert "Start with the digest." in brief and "Never push." in brief


@pytest.mark.parametrize(
    "hand_over",
    [
        lambda chat: chat.user(f"Implement the following plan:\n{PLAN}", planContent=PLAN, origin={"kind": "auto"}),
        lambda chat: chat.user(f"Implement the following plan:\n\n{PLAN}"),
        lambda chat: chat.user(
            f"Implement the following plan: {PLAN}\n\nIf you need specific details from before exiting plan mode, read."
        ),
    ],
    ids=["marked", "by its heading", "by its footer"],
)
def test_a_plan_handed_over_is_the_goal_but_not_the_users_rules(machine, hand_over):
    preview = machine.preview(hand_over(opened().call("EnterPlanMode", {})))
    assert preview["goal"] == preview["task"] == "Split the parser: Never lex twice. 1. Extract the lexer 2. Add spans"
    assert (preview["rules"], preview["state"]) == ([], "working") and "plan mode" not in preview["text"]
    assert "Newest plan (t2, approved; may be done): Split the parser; 1. Extract the lexer; 2. Add spans" in work(
        preview["text"]
    )
    assert "Approved plan (t2, may be done)" in machine.brief(hand_over(opened()).turn(PORT))


def test_a_file_that_starts_at_a_compaction_does_not_claim_to_know_the_first_request(machine):
    assert "Earliest request on file (t1" in machine.brief(Chat().compact().filler(2).compact())
    assert "First request (t1" in machine.brief(opened().compact().filler(1))


# The task


@pytest.mark.parametrize(
    "short", ["yes", "Go on.", "ok do it", "2", "Yes please, go ahead and continue.", "好的", "继续吧", "Fix both."]
)
def test_after_a_short_prompt_the_task_is_the_last_longer_one_and_the_reply_is_quoted(machine, short):
    proposal = "Long analysis. " * 200 + "I would shard by tenant. That needs a backfill. Shall I?"
    preview = machine.preview(opened().turn("Why is the queue slow?", proposal).user(short).read("a.py"))
    brief = preview["text"]
    assert (preview["task"], preview["state"]) == ("Why is the queue slow?", "working")
    assert record(brief)[-1] == f't3 "{short}"'
    assert work(brief)[0] == "In the middle of t3 (the last longer request is t2)."
    assert after("Before the user's newest prompt you wrote: ", brief).endswith('That needs a backfill. Shall I?"')


def test_an_older_short_message_keeps_the_end_of_the_reply_before_it(machine):
    chat = opened().turn("Which broker suits us?", "Either 1. Redis or 2. NATS. Which?").turn("2").turn(PORT)
    assert 't3 (after your "Either 1. Redis or 2. NATS. Which?") "2"' in record(machine.brief(chat))


def test_a_short_message_is_not_paired_with_a_reply_that_came_after_it_was_typed(machine):
    chat = porting().queue("enqueue", "yes").say("Shall I drop the table?").queue("dequeue").turn("yes")
    assert 't3 "yes"' in record(machine.brief(chat.turn("Now port the export.")))


UNDER_WAY = {
    "interrupted": lambda: porting().interrupt(),
    "with open todos": lambda: porting().todos(Port_the_templates="pending").say("The sender is ported."),
    "finished": lambda: porting().say("Ported."),
    "a standing goal": lambda: porting().goal(GOAL).say("Two jobs are moved."),
}


@pytest.mark.parametrize("earlier", UNDER_WAY)
@pytest.mark.parametrize(
    "newest",
    ["what does the -x flag of pytest do?", "Never rebase, it confuses CI.", "Only fix the typo in the README."],
)
def test_the_newest_prompt_is_the_task_whatever_came_before(machine, earlier, newest):
    preview = machine.preview(UNDER_WAY[earlier]().turn(newest))
    assert preview["task"] == newest and PORT in preview["text"]


@pytest.mark.parametrize(
    "request_",
    [
        "Add a retry to the export. Never swallow errors.",
        "Deploy to staging.",
        "Set the timeout to 30. Don't touch the tests.",
        "Fix this crash",
        "Delete all branches",
        "Add a retry and test it",
        "このページの読み込みが遅い原因を調べて直してください",
    ],
)
def test_a_new_request_is_the_task(machine, request_):
    assert machine.preview(porting().say("Ported.").turn(request_))["task"] == request_


@pytest.mark.parametrize("request_", ["Upgrade React to 19.", "Pin numpy to 1.26.", "Implement phase 2."])
def test_a_request_that_ends_in_a_number_is_no_part_of_the_rule_after_it(machine, request_):
    message = f"{request_} Never touch the tests."
    preview = machine.preview(Chat().turn(message))
    assert (preview["goal"], [rule["text"] for rule in preview["rules"]]) == (message, ["Never touch the tests."])


def test_a_request_that_was_cut_off_is_still_the_task_after_go_on(machine):
    request = "Explain how the digest is scheduled."
    chat = porting().interrupt().user(request).read("digest.py").interrupt().user("continue").read("cron.py")
    assert machine.preview(chat)["task"] == request


@pytest.mark.parametrize(
    "deliver",
    [lambda chat, words: chat.interject(words), lambda chat, words: chat.queue("enqueue", words).queue("remove")],
    ids=["an attachment", "the queue alone"],
)
@pytest.mark.parametrize("words", ["also bump the version number", "Stop, forget the mailer. Fix the login page."])
def test_a_message_typed_mid_turn_is_quoted_and_is_never_the_task(machine, words, deliver):
    preview = machine.preview(deliver(porting(), words).edit("login.py").committed("1a2b3c4", "Fix"))
    assert preview["task"] == PORT and record(preview["text"]) == [f't2 "{PORT}"', f't2 "{words}"']


def test_a_bare_command_with_no_call_yet_is_the_newest_prompt_and_names_the_longer_one_too(machine):
    preview = machine.preview(opened().turn(PORT).skill("tidy-imports"))
    assert preview["task"] == PORT and record(preview["text"])[-1] == 't3 "/tidy-imports"'
    assert work(preview["text"])[0] == "In the middle of t3 (the last longer request is t2)."


@pytest.mark.parametrize("command", [Chat.skill, Chat.command])
def test_a_bare_command_that_led_to_a_call_is_a_request(machine, command):
    preview = machine.preview(command(opened().turn(PORT), "tidy-imports").read("a.py"))
    assert preview["task"] == "/tidy-imports" and record(preview["text"])[-2:] == [f't2 "{PORT}"', 't3 "/tidy-imports"']
    assert work(preview["text"])[0] == "In the middle of t3."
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


@pytest.mark.parametrize(
    "command",
    [
        lambda chat: chat.local("never-heard-of-it", "all the way up"),
        lambda chat: chat.local("context").say("No response requested."),
        lambda chat: chat.local("context").user("Usage by category.", isMeta=True),
        lambda chat: chat.command("theme", "dark").row(
            "system", subtype="local_command", content="<local-command-stdout>Set.</local-command-stdout>"
        ),
        lambda chat: chat.command("tpyo", "of mine").user("Unknown skill: tpyo"),
        lambda chat: chat.command("exit"),
        lambda chat: chat.command("exit").user("<local-command-caveat>Ignore.</local-command-caveat>", isMeta=True),
        lambda chat: chat.local("compact").compact(),
    ],
)
def test_a_command_of_the_clients_own_is_told_by_its_rows_and_is_no_request(machine, command):
    preview = machine.preview(command(porting().say("Ported.")))
    assert (preview["task"], preview["state"]) == (PORT, "finished")
    assert record(preview["text"]) == [f't2 "{PORT}" → edited']


def test_what_compact_was_told_is_neither_the_task_nor_the_cause_of_later_edits(machine):
    preview = machine.preview(opened().turn(PORT).local("compact", "the relay is on heron").compact().edit("a.py"))
    assert preview["task"] == PORT
    assert record(preview["text"]) == [f't2 "{PORT}" → edited', 't2 told /compact: "the relay is on heron"']


def test_work_that_a_stop_hook_asks_for_is_not_put_down_to_the_newest_prompt(machine):
    chat = opened().goal(GOAL).say("Two jobs are moved.").turn("Count the jobs for me.").stop_hook().edit("jobs.py")
    brief = machine.brief(chat)
    assert record(brief) == [f't2 "/goal {GOAL}"', 't3 "Count the jobs for me."']
    assert work(brief)[0] == (
        "The user's newest prompt is t3. Since then, a Stop hook set you going. In the middle of that."
    )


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
        lambda chat: chat.row("assistant", message={"model": "<synthetic>", "content": "API Error: 529"}),
    ],
    "finished": [
        lambda chat: chat.say("The mailer is ported."),
        lambda chat: chat.say("The mailer is ported. Let me know if you want more."),
        lambda chat: chat.say(
            "Why did it hang? A lock was held.\n\nI freed the lock, and the mailer is ported at last."
        ),
        lambda chat: chat.say("Ported. It now calls /send?retry=1 on the relay."),
        lambda chat: chat.say("Ported, with this query:\n```\nSELECT * FROM mail WHERE id = ?\n```"),
        lambda chat: chat.say("Ported. The query is now `WHERE id = ?` with a bound value."),
        lambda chat: cut_off(chat).row("system", subtype="turn_duration"),
        lambda chat: chat.say("Ported.").compact(),
        lambda chat: chat.say("Ported.").call("Read", {}, aside=True),
    ],
}


@pytest.mark.parametrize(("state", "ending"), [(state, ending) for state in STATES for ending in STATES[state]])
def test_the_state_is_given(machine, state, ending):
    preview = machine.preview(ending(porting()))
    assert preview["state"] == state and not after("You asked: ", preview["text"])
    assert work(preview["text"])[0].startswith({"working": "In the middle of t", "finished": "You had ended"}[state])


def test_a_reply_that_was_cut_off_is_not_called_the_end_of_the_turn(machine):
    preview = machine.preview(cut_off(porting()).compact())
    assert preview["state"] == "working" and "no row shows that the turn ended" in work(preview["text"])[0]


@pytest.mark.parametrize("reply", ["The old sender is unused. Shall I delete it?", "要删除旧的发送器吗？"])
def test_a_reply_that_ends_in_a_question_is_quoted_and_the_state_is_waiting(machine, reply):
    preview = machine.preview(porting().say(reply))
    assert preview["state"] == "waiting" and after("- you wrote: ", preview["text"]) == f'"{reply}"'


@pytest.mark.parametrize(
    ("tool", "arguments", "question"),
    [
        ("AskUserQuestion", QUESTIONS, "Which broker? How many workers?"),
        ("ExitPlanMode", {"plan": "1. Port it"}, "Is the plan approved?"),
    ],
)
def test_a_question_that_a_tool_is_putting_to_the_user_is_shown(machine, tool, arguments, question):
    preview = machine.preview(porting().begin_call(tool, arguments))
    assert preview["state"] == "waiting" and after("You asked: ", preview["text"]) == f'"{question}"'
    assert work(preview["text"])[0] == "Waiting for the user's answer in t2."


def test_an_interruption_is_named(machine):
    preview = machine.preview(porting().say("Shall I go on?").interrupt())
    assert preview["state"] == "working"
    assert work(preview["text"])[0] == "The user interrupted you in t2."


def test_a_message_typed_mid_turn_does_not_reopen_a_finished_turn(machine):
    preview = machine.preview(porting().queue("enqueue", "nice weather today").queue("remove").say("Ported."))
    assert (preview["task"], preview["state"]) == (PORT, "finished") and FIRST in preview["text"]
