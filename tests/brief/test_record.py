"""The user's words: how a message is shown, and what stays when not all of them fit."""

import pytest
from support.briefs import goal_block, left_out, record
from support.rows import REFUSAL, Chat, opened

RULE, FIRST, TASK = "Never drop the audit table.", "Port the export job.", "Port the mailer to the queue."


def lines(machine, chat, *flags):
    """The user's words between the first request and a new one."""
    return record(machine.brief(chat.user(TASK), *flags))[1:-1]


def test_the_words_stand_once_and_in_order_without_old_short_replies(machine):
    chat = opened().turn(f"The test data is on heron. {RULE}").user("Speed up the search.").edit("a.py")
    chat.interject("the relay is slow today").say("Shall I commit?").compact().turn("yes").turn("thanks")
    assert lines(machine, chat.turn("Never skip a job.").turn("never skip a job!")) == [
        f"t2 The test data is on heron. {RULE}",
        "t3 Speed up the search.",
        "t3 the relay is slow today",
        "t7 never skip a job!",
    ]


def test_a_message_is_labelled_with_how_it_came_and_what_it_answers(machine):
    chat = opened().refuse("Bash", {"command": "cd /srv/shop && git clean -fdx"}, "my notes are untracked")
    chat.refuse("Edit", {"file_path": "/srv/shop/schema.sql"}, "").refuse("ExitPlanMode", {"plan": "Copy."}, "too big")
    stopped = f"{REFUSAL}It was stopped while running, and the user said:\ntoo slow"
    chat.call("Bash", {"command": "make all"}, stopped, error=True).answer("Keep cron?", "No").answer("Add rq?", "No")
    assert lines(machine, chat.local("compact", "the relay is on crane")) == [
        "t1 refused `git clean -fdx`: my notes are untracked",
        "t1 sent the plan back: too big",
        "t1 stopped `make all`: too slow",
        't1 (you asked "Keep cron?") No',
        't1 (you asked "Add rq?") No',
        "t1 told /compact: the relay is on crane",
    ]


@pytest.mark.parametrize(
    ("chat", "label"),
    [
        (Chat().turn(FIRST), "(first request)"),
        (Chat().compact().turn(FIRST), "(earliest request on file)"),
        (Chat().channel(FIRST).say("Ported."), "(through "),
        (Chat().turn(FIRST + "".join(f" Advisor: start at step {n}." for n in range(40))), "may hold pasted text"),
    ],
    ids=["typed", "after a summary", "from a chat app", "long"],
)
def test_the_first_request_is_labelled_with_any_doubt_about_it(machine, chat, label):
    assert label in record(machine.brief(chat.user(TASK)))[0].partition(FIRST)[0]


def test_decisions_are_listed_with_their_kinds(machine):
    chat = opened().refuse("Bash", {"command": "git clean"}, "My notes. Keep them.").answer("Which broker?", "Redis")
    chat.turn("No, that's wrong. The limit is ten.").turn("Forget what I said about limits.")
    assert [tuple(decision.values()) for decision in machine.preview(chat)["decisions"]] == [
        ("My notes. Keep them.", 1, "refusal"),
        ("Redis", 1, "answer"),
        ("No, that's wrong. The limit is ten.", 2, "correction"),
        ("Forget what I said about limits.", 3, "withdrawal"),
    ]


def test_a_short_message_is_whole_and_each_cut_in_a_longer_one_is_marked(machine):
    steps = " ".join(f"Open screen {number} next." for number in range(20))
    chat = Chat().turn("Open the report. Never hum. Print it.").turn(f"{steps} {RULE} {steps} Always run the tests.")
    assert record(machine.brief(chat, "--sections", "rules")) == [
        "t1 (first request) Open the report. Never hum. Print it.",
        f"t2 … {RULE} … Always run the tests.",
    ]


@pytest.mark.parametrize("is_latest", [True, False])
def test_a_huge_request_keeps_its_start_its_end_and_its_rule(machine, is_latest):
    steps = [f"Open screen {number} next." for number in range(400)]
    chat = Chat().turn(" ".join([*steps[:200], RULE, *steps[200:]]))
    line = record(machine.brief(chat if is_latest else chat.user(TASK), "--max-tokens", 600))[0]
    assert all(part in line for part in (steps[0], RULE, steps[-1], " … ")) and "… …" not in line


def test_a_paste_is_cut_short_in_the_latest_request_and_gone_from_an_older_one(machine):
    log = "\n".join(f"ERROR worker {number}: you must not ack twice" for number in range(200))
    chat = opened().turn(f"What is this?\n```\n{log}\n```\n{RULE}")
    preview = machine.preview(chat)
    assert "worker 0" in preview["text"] and "worker 100" not in preview["text"]
    assert [rule["text"] for rule in preview["rules"]] == [RULE]
    assert lines(machine, chat) == [f"t2 What is this? … {RULE}"]


# Constraints

DOUBTFUL = {
    "for one step": lambda chat: chat.turn("Don't edit anything yet, only tell me the cause.").turn("ok, repair it"),
    "for now": lambda chat: chat.turn("Don't touch the audit table for now."),
    "withdrawn": lambda chat: chat.turn(RULE).filler(2).turn("I changed my mind about the audit table."),
    "withdrawn in other words": lambda chat: chat.turn(RULE).filler(2).turn("Ignore my earlier instruction."),
    "retracted": lambda chat: chat.turn(RULE).turn("Never mind."),
    "retracted at once": lambda chat: chat.turn(f"{RULE} Actually, forget what I just said."),
    "permitted": lambda chat: chat.turn(RULE).filler(2).turn("You can drop the audit table."),
    "corrected": lambda chat: chat.turn(RULE).filler(2).turn("No, that's wrong. The audit table may go."),
    "replaced": lambda chat: chat.turn("Always indent with tabs.").filler(2).turn("Indent with spaces instead."),
    "leaning": lambda chat: chat.turn("The audit table is huge. Never truncate it."),
    "an answer": lambda chat: chat.answer("What about the audit table?", RULE),
    "a refusal's reason": lambda chat: chat.refuse("Bash", {"command": "dropdb x"}, RULE),
    "from a chat app": lambda chat: chat.channel(RULE).say("Right.").filler(1),
    "in a specification": lambda chat: chat.turn(f"{RULE} " + "The report has one more page of totals. " * 26),
}


@pytest.mark.parametrize("why", DOUBTFUL)
def test_a_doubtful_rule_is_quoted_but_is_no_constraint(machine, why):
    preview = machine.preview(DOUBTFUL[why](opened()))
    assert preview["constraints"] == [] and preview["rules"][0]["text"] in preview["text"]


@pytest.mark.parametrize(
    "later",
    [
        ["drop the audit table of my scratch copy"],
        ["You can use the big machine."],
        ["No, that's wrong. The limit is ten."],
        ["Don't add dependencies.", "Forget what I said about dependencies."],
        ["Never rename the audit table."],
        ["Forget what I said about the audit table.", f"{RULE} You can read the audit table."],
    ],
    ids=str,
)
def test_later_words_on_other_things_do_not_weaken_a_constraint(machine, later):
    chat = opened().turn(RULE).filler(1)
    for words in later:
        chat.turn(words)
    assert machine.preview(chat)["constraints"].count(RULE) == 1


# When they do not all fit

LASTING = {
    "sign the commits": lambda chat: chat.turn("Don't sign the commits with my name."),
    "heron": lambda chat: chat.turn("FYI our staging server is called heron and runs on port 8443."),
    "auf Deutsch": lambda chat: chat.turn("Antworte bitte immer auf Deutsch."),
    "1. tag it 2. build": lambda chat: chat.turn("Whenever you release, do this:\n1. tag it\n2. build"),
    "`rm -r out`: hours of renders": lambda chat: chat.refuse("Bash", {"command": "rm -r out"}, "hours of renders"),
    "Redis": lambda chat: chat.answer("Which broker?", "Redis"),
    "wrong. The relay waits": lambda chat: chat.turn("No, that's wrong. The relay waits nine seconds."),
    "on crane": lambda chat: chat.local("compact", "the relay is on crane"),
    "the blue volume. Never wipe it.": lambda chat: chat.turn("Why? " * 99 + "Look at the blue volume. Never wipe it."),
}


@pytest.mark.parametrize("phrase", LASTING)
def test_what_the_model_will_need_outlasts_ordinary_requests(machine, phrase):
    brief = machine.brief(LASTING[phrase](opened().filler(3)).filler(30), "--max-tokens", 500)
    assert phrase in goal_block(brief) and left_out(brief)["sentence"] > 10


def test_a_rule_said_once_outlasts_150_turns_and_three_compactions(machine):
    chat = opened().filler(8).turn("The invoices are in the blue bucket. Never make it public.")
    for _ in range(3):
        chat.filler(50).compact()
    brief = machine.brief(chat.turn(TASK))
    assert all(text in brief for text in ("cron jobs", "blue bucket. Never make it public.", TASK))


@pytest.mark.parametrize("is_first", [True, False])
@pytest.mark.parametrize(
    ("earlier", "later"),
    [
        ("Never add a dependency.", "Forget what I said about that dependency rule."),
        ("Never add a dependency.", "Feel free."),
        ("Never touch the billing module.", "You can edit billing."),
        ("Always indent with tabs.", "Always indent with spaces instead."),
        ("FYI the staging database lives on heron.", "I was wrong about the staging database."),
    ],
)
def test_a_sentence_is_never_shown_without_the_later_one_that_may_withdraw_it(machine, earlier, later, is_first):
    chat = (Chat() if is_first else opened()).turn(earlier).filler(2).turn(later).filler(20)
    choices = [("--max-tokens", budget) for budget in (70, 100, 180, 450)] + [("--sections", "goal,rules")]
    shown = [brief for flags in choices if earlier in (brief := machine.brief(chat, *flags))]
    assert shown and all(brief.index(earlier) < brief.find(later) for brief in shown)


@pytest.mark.parametrize("lifting", ["go ahead", "ok, commit"])
def test_a_hold_is_not_shown_without_the_short_reply_that_lifted_it(machine, lifting):
    chat = opened().turn("Don't commit yet.", "Ready. Shall I commit?").turn(lifting).filler(2)
    brief = machine.brief(chat)
    assert "Don't commit yet." not in brief or lifting in brief
