"""Which request is the goal, which is the task, and whether the model was working, waiting or finished."""

import pytest
from briefs import after, goal_block, record, work
from rows import Chat, opened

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


def test_with_no_request_the_users_best_words_stand_in(machine):
    preview = machine.preview(Chat().turn("hello").turn("Never use tabs.").turn("Always sign commits.").turn("thanks"))
    assert (preview["goal"], preview["task"]) == ("hello", "Always sign commits.")


def test_a_retyped_prompt_replaces_the_interrupted_one(machine):
    preview = machine.preview(
        Chat().user("look at the bug in ticket 81").interrupt().turn("look at the bug in ticket 18")
    )
    assert preview["goal"].endswith("ticket 18") and "81" not in preview["text"]


@pytest.mark.parametrize(
    "chat",
    [
        Chat().user("look at the bug in ticket 81").edit("a.py").interrupt().turn("look at the bug in ticket 18"),
        Chat().turn("look at the bug in ticket 81").turn("look at the bug in ticket 18"),
        Chat().user("look at the bug in ticket 81").interrupt().turn("print the bug in ticket 18"),
    ],
    ids=["it led to an edit", "it was answered", "the words differ"],
)
def test_any_other_prompt_stays(machine, chat):
    preview = machine.preview(chat)
    assert preview["goal"].endswith("ticket 81") and "ticket 18" in preview["text"]


def test_words_that_were_not_typed_again_are_not_lost_with_a_retyped_prompt(machine):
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
    assert "Newest plan (t2, approved): Split the parser; 1. Extract the lexer; 2. Add spans" in work(preview["text"])
    assert "Approved plan (t2, may be done)" in machine.brief(hand_over(opened()).turn(PORT))


def test_a_file_that_starts_at_a_compaction_does_not_claim_to_know_the_first_request(machine):
    assert "Earliest request on file (t1" in machine.brief(Chat().compact().filler(2).compact())
    assert "First request (t1" in machine.brief(opened().compact().filler(1))


# The task


@pytest.mark.parametrize(
    "nod", ["yes", "Go on.", "ok do it", "2", "sounds good, push it", "ok, back in an hour", "好的", "implement that"]
)
def test_a_nod_is_not_the_task_and_is_shown_with_the_proposal(machine, nod):
    proposal = "Long analysis. " * 200 + "I would shard by tenant. That needs a backfill. Shall I?"
    preview = machine.preview(opened().turn("Why is the queue slow?", proposal).user(nod).read("a.py"))
    assert (preview["task"], preview["state"]) == ("Why is the queue slow?", "working")
    assert record(preview["text"])[-1].endswith(f'I would shard by tenant. That needs a backfill. Shall I?") "{nod}"')


@pytest.mark.parametrize(
    "last",
    [
        "Actually you can push to main.",
        "Scratch that. Pushing is fine.",
        "Never rebase, it confuses CI.",
        "Thanks. From now on always sign your commits.",
    ],
)
def test_a_rule_or_its_withdrawal_is_not_the_task(machine, last):
    preview = machine.preview(opened().turn("Don't push to main.").turn(PORT).turn(last))
    assert preview["task"] == PORT and last.split(". ")[-1] in preview["text"]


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


WITH_A_LIMIT = [
    "Now the invoices page, but don't touch the header.",
    "same for orders, no new deps though",
    "Bump Django and keep the migrations as they are.",
]


@pytest.mark.parametrize("message", WITH_A_LIMIT)
def test_a_request_with_a_limit_in_one_sentence_is_known_by_the_edits_after_it(machine, message):
    preview = machine.preview(porting().say("Ported.").user(message).edit("b.py"))
    assert (preview["task"], preview["constraints"]) == (message, [])
    assert machine.preview(Chat().user(message).edit("b.py").say("Done.").user(PORT))["goal"] == message


def test_edits_after_a_rule_serve_the_task_that_it_broke_into_or_that_it_only_guides(machine):
    assert machine.preview(porting().interrupt().user(WITH_A_LIMIT[0]).edit("b.py"))["task"] == PORT
    rule = "Never rebase, it confuses CI."
    preview = machine.preview(porting().say("Ported.").user(rule).edit("b.py"))
    assert (preview["task"], preview["constraints"]) == (PORT, [rule])


@pytest.mark.parametrize(("status", "task"), [("pending", PORT), ("completed", WITH_A_LIMIT[0])])
def test_open_todos_keep_the_task_through_a_request_with_a_limit(machine, status, task):
    chat = porting().todos(Port_retries=status).say("Ported.").user(WITH_A_LIMIT[0]).edit("b.py")
    assert machine.preview(chat)["task"] == task


def test_a_request_that_was_cut_off_is_no_answered_aside(machine):
    request = "Explain how the digest is scheduled."
    chat = porting().interrupt().user(request).read("digest.py").interrupt().user("continue").read("cron.py")
    assert machine.preview(chat)["task"] == request


def test_a_request_after_an_open_offer_is_the_task(machine):
    chat = porting().say("Ported. Anything else?").user("Document retries").edit("README.md")
    assert machine.preview(chat)["task"] == "Document retries"


@pytest.mark.parametrize(
    "steer",
    ["also bump the version number", "the wifi here is flaky", "restart the dev server", "use port 8081 instead"],
)
def test_a_steer_that_was_carried_out_is_not_the_task(machine, steer):
    chat = porting().interject(steer).shell("./ctl apply").say("That is done. Back to the mailer.")
    preview = machine.preview(chat.edit("mailer.py").edit("worker.py"))
    assert preview["task"] == PORT and f't2 "{steer}"' in preview["text"]


@pytest.mark.parametrize("words", ["Stop, forget the mailer. Fix the login page instead.", "scrap that, do the export"])
def test_a_change_of_course_typed_mid_turn_is_the_task(machine, words):
    assert machine.preview(porting().interject(words).edit("login.py"))["task"] == words


ASIDE = ("what does the -x flag of pytest do?", "It stops at the first failure.")
UNDER_WAY = {
    "interrupted": lambda: porting().interrupt(),
    "with open todos": lambda: porting().todos(Port_the_templates="pending").say("The sender is ported."),
    "that changed files": lambda: porting().say("Ported."),
}


@pytest.mark.parametrize("earlier", UNDER_WAY)
@pytest.mark.parametrize(
    "then",
    [
        lambda chat: chat,
        lambda chat: chat.user("ok, carry on").edit("mailer.py"),
        lambda chat: chat.turn("and what about -q?", "It prints less.").user("continue").read("mailer.py"),
        lambda chat: chat.notify("job1").edit("mailer.py"),
    ],
    ids=["nothing", "told to go on", "another aside", "woken"],
)
def test_an_answered_aside_does_not_replace_the_task(machine, earlier, then):
    preview = machine.preview(then(UNDER_WAY[earlier]().turn(*ASIDE)))
    assert preview["task"] == PORT and f't3 "{ASIDE[0]}"' in record(preview["text"])


@pytest.mark.parametrize(
    "then",
    [
        lambda chat: chat.read("a.py"),
        lambda chat: chat.edit("a.py").say("A lock was held."),
        lambda chat: chat.committed("1a2b3c4", "Free the lock").say("A lock was held."),
        lambda chat: chat.todos(Find_the_lock="completed").say("A lock was held."),
        lambda chat: chat.say("A lock is held. Shall I free it?"),
        lambda chat: chat.say("A lock is held. Shall I free it?").user("go on").read("a.py"),
        lambda chat: chat.say("Let me look at the lock."),
    ],
    ids=["under way", "edited", "committed", "todos", "asked back", "agreed", "announced"],
)
def test_a_question_that_became_work_is_the_task(machine, then):
    assert (
        machine.preview(then(porting().interrupt().user("why does the export hang?")))["task"]
        == "why does the export hang?"
    )


def test_a_question_after_nothing_but_talk_is_the_task(machine):
    assert machine.preview(opened().turn(*ASIDE))["task"] == ASIDE[0]


def test_a_request_for_words_after_finished_work_is_the_task(machine):
    chat = porting().todos(Port="completed").say("Ported.").turn("Review the export module.", "It is sound.")
    assert machine.preview(chat)["task"] == "Review the export module."


def test_an_aside_does_not_lend_its_answer_to_the_task(machine):
    chat = porting().say("The sender is ported, but not the templates.").interrupt().turn(*ASIDE)
    assert "not the templates" in after("You last reported", machine.brief(chat.user("continue").read("a.py")))


@pytest.mark.parametrize(
    ("command", "task"),
    [
        (lambda chat: chat.skill("tidy-imports"), "/tidy-imports"),
        (lambda chat: chat.skill("team:triage", "issue 12"), "/team:triage issue 12"),
        (lambda chat: chat.skill("model", "the checkout flow"), "/model the checkout flow"),
        (lambda chat: chat.command("tidy-imports").read("a.py"), "/tidy-imports"),
        (lambda chat: chat.command("triage", "issue 12"), "/triage issue 12"),
        (lambda chat: chat.command("triage", "issue 12").local("cost"), "/triage issue 12"),
        (lambda chat: chat.goal(GOAL), f"/goal {GOAL}"),
    ],
)
def test_a_skill_command_or_a_goal_is_a_request(machine, command, task):
    preview = machine.preview(command(opened()))
    assert (preview["task"], preview["state"]) == (task, "working")
    assert machine.preview(command(Chat()).filler(1))["goal"] == task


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


def test_a_standing_goal_is_the_task_again_when_its_hook_speaks(machine):
    chat = (
        opened().goal(GOAL).say("Two jobs are moved.").user("Fix the typo in the footer.").edit("a.html").say("Done.")
    )
    assert machine.preview(chat)["task"] == "Fix the typo in the footer."
    preview = machine.preview(chat.stop_hook())
    assert (preview["task"], preview["state"]) == (f"/goal {GOAL}", "working")
    assert f't2 "/goal {GOAL}" → edited' in record(machine.brief(chat.edit("jobs.py")))


def test_an_answered_aside_does_not_replace_a_standing_goal(machine):
    chat = opened().goal(GOAL).say("Two jobs are moved.").turn("Give me a line that counts the jobs.", "ls jobs | wc")
    assert machine.preview(chat)["task"] == f"/goal {GOAL}"


def test_a_goal_that_was_cleared_does_not_come_back(machine):
    chat = opened().goal(GOAL).say("Two jobs are moved.").command("goal", "clear")
    chat.user(f"<local-command-stdout>Goal cleared: {GOAL}</local-command-stdout>")
    chat.user(PORT).edit("mailer.py").say("Ported.").stop_hook("lint: mailer.py has an unused import")
    assert machine.preview(chat)["task"] == PORT


def test_a_goal_that_was_met_does_not_come_back(machine):
    chat = opened().goal(GOAL).edit("jobs.py").say("All are moved.").filler(5)
    chat.user(PORT).edit("mailer.py").say("Ported.").stop_hook("lint: mailer.py has an unused import")
    assert machine.preview(chat)["task"] == PORT


# The state

QUESTIONS = {"questions": [{"question": "Which broker?"}, {"question": "How many workers?"}]}
STATES = {
    "working": [
        lambda chat: chat,
        lambda chat: chat.say("Ported.").user("Now port the export."),
        lambda chat: chat.say("Is it the lock?").read("lock.py"),
        lambda chat: chat.say("The sender is ported. Now I'll move the templates."),
        lambda chat: chat.say("The sender is ported.\n\nChecking the templates."),
        lambda chat: chat.begin_call("Bash", {"command": "make"}),
        lambda chat: chat.answer("Which broker?", "Redis"),
        lambda chat: chat.refuse("AskUserQuestion", QUESTIONS, "pick yourself"),
        lambda chat: chat.refuse("AskUserQuestion", QUESTIONS, "The user wants to clarify these questions."),
        lambda chat: chat.call("AskUserQuestion", QUESTIONS, "<tool_use_error>Bad</tool_use_error>", error=True),
        lambda chat: chat.plan("1. Port it"),
        lambda chat: chat.say("Ported.").stop_hook(),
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
        lambda chat: chat.say("Ported. Everything passes."),
        lambda chat: chat.say("Ported. Running the suite gives 12 passes."),
        lambda chat: chat.say("Ported. Now the mailer retries."),
        lambda chat: chat.say("Ported. I'll be here if you need anything else."),
        lambda chat: chat.say("Ported.").compact(),
        lambda chat: chat.say("Ported.").call("Read", {}, aside=True),
    ],
}


@pytest.mark.parametrize(("state", "ending"), [(state, ending) for state in STATES for ending in STATES[state]])
def test_the_state_is_given(machine, state, ending):
    preview = machine.preview(ending(porting()))
    assert preview["state"] == state and not after("You asked: ", preview["text"])
    assert work(preview["text"])[0].startswith({"working": "In the middle of t", "finished": "You had finished"}[state])


@pytest.mark.parametrize(
    ("ending", "question"),
    [
        (lambda chat: chat.say("Ported.\n\nThe old sender has no callers left. Shall I delete it today?"),
         "The old sender has no callers left. Shall I delete it today?"),
        (lambda chat: chat.say("Ported.\nThe old sender is unused.\n\n**Delete it?**"),
         "The old sender is unused. Delete it?"),
        (lambda chat: chat.say("Ported.\nWhich relay should the new worker send through?\n- heron\n- crane\n| a | b |"),
         "Which relay should the new worker send through? - heron - crane"),
        (lambda chat: chat.say("Tell me which relay to use."), "Tell me which relay to use."),
        (lambda chat: chat.say("- Keep the old sender?\n- Or drop it?"), "- Keep the old sender? - Or drop it?"),
        (lambda chat: chat.say("要删除旧的发送器吗？"), "要删除旧的发送器吗？"),
        (lambda chat: chat.begin_call("AskUserQuestion", QUESTIONS), "Which broker? How many workers?"),
        (lambda chat: chat.begin_call("ExitPlanMode", {"plan": "1. Port it"}), "Is the plan approved?"),
    ],
)  # fmt: skip
def test_a_question_that_awaits_the_user_is_shown(machine, ending, question):
    preview = machine.preview(ending(porting()))
    assert preview["state"] == "waiting" and after("You asked: ", preview["text"]) == f'"{question}"'
    assert work(preview["text"])[0] == "Waiting for the user's answer on t2."


def test_an_interruption_is_named(machine):
    preview = machine.preview(porting().say("Shall I go on?").interrupt())
    assert preview["state"] == "working"
    assert work(preview["text"])[0] == "In the middle of t2, which the user interrupted."


def test_a_message_typed_mid_turn_does_not_reopen_a_finished_turn(machine):
    preview = machine.preview(porting().queue("enqueue", "nice weather today").say("Ported."))
    assert (preview["task"], preview["state"]) == (PORT, "finished") and FIRST in preview["text"]
