"""The record of what the user said: how a message is shown, and what stays when not all of it fits."""

import pytest
from support.briefs import after, goal_block, left_out, record
from support.rows import REFUSAL, Chat, opened

import uncompact

RULE = "Never drop the audit table."
OPTIONS = (
    "There are three ways.\n\nA) Redis. It is fast. It is one more server.\nB) Postgres, which you run already.\n"
    "C) A folder on each host.\n\nWhich do you prefer?"
)


def lines(machine, chat, *flags):
    """The record after the first request."""
    return [line for line in record(machine.brief(chat, "--sections", "rules,said", *flags)) if "cron jobs" not in line]


def crowded_brief(machine, chat, budget=400):
    """The brief after so many more turns that much is left out."""
    brief = machine.brief(chat.filler(30), "--max-tokens", budget)
    assert left_out(brief)["message"] > 10
    return brief


# While it fits


def test_all_that_was_said_stands_in_order_after_the_pins_with_what_was_done_next(machine):
    machine.run("pin", "Use metric units.")
    chat = opened().turn(f"The test data is on heron. {RULE}").user("Port the mailer to the queue.").edit("a.py")
    chat.interject("the relay is slow today").read("a.py").say("Ported.").compact().user("commit it")
    chat.committed("1a2b3c4", "Port").user("Port the mailer to the queue.").edit("b.py")
    chat.say("Done again.").turn("thanks")
    assert record(machine.brief(chat, "--sections", "rules,said")) == [
        'pinned: "Use metric units."',
        't1 "Replace the cron jobs with a proper queue."',
        f't2 "The test data is on heron. {RULE}"',
        't3 "Port the mailer to the queue."',
        't3 "the relay is slow today"',
        't4 (after your "Ported.") "commit it" → committed 1a2b3c4',
        't5 "Port the mailer to the queue." → edited',
        't6 (after your "Done again.") "thanks"',
    ]


def test_the_two_sections_share_the_sentences_between_them(machine):
    machine.run("pin", "Use metric units.")
    last = "Print page two" + ", and then the one after it" * 5 + "."  # a short message is never cut
    chat = Chat().turn(f"Open the report. {RULE} {last}")
    assert record(machine.brief(chat, "--sections", "rules")) == ['pinned: "Use metric units."', f't1 "… {RULE} …"']
    assert record(machine.brief(chat, "--sections", "said")) == [f't1 "Open the report. … {last}"']


def test_a_refusal_carries_its_call_and_an_answer_its_question(machine):
    chat = opened().refuse("Bash", {"command": "git clean -fdx"}, "my notes are untracked. They are dear to me.")
    chat.refuse("Edit", {"file_path": "/srv/shop/schema.sql"}, "").answer("Which broker?", "Redis")
    stopped = f"{REFUSAL}It was stopped while running, and the user said:\ntoo slow"
    chat.call("Bash", {"command": "make all"}, stopped, error=True).turn("No, that's wrong. The limit is ten.")
    assert lines(machine, chat.turn("Forget what I said about limits.").turn("You can go ahead with the export."))[
        :4
    ] == [
        't1 refused `git clean -fdx`: "my notes are untracked. They are dear to me."',
        "t1 refused `Edit schema.sql`",
        't1 (you asked "Which broker?") "Redis"',
        't1 stopped `make all` while it ran: "too slow"',
    ]
    assert [tuple(decision.values()) for decision in machine.preview(chat)["decisions"]] == [
        ("my notes are untracked. They are dear to me.", 1, "refusal"),
        ("Redis", 1, "answer"),
        ("too slow", 1, "refusal"),
        ("No, that's wrong. The limit is ten.", 2, "correction"),
        ("Forget what I said about limits.", 3, "withdrawal"),
    ]


@pytest.mark.parametrize("answer", ["B", "the second one", "A and C", "2 please"])
def test_a_choice_comes_with_all_the_options_and_none_is_called_chosen(machine, answer):
    brief = machine.brief(opened().turn("Where should the jobs live?", OPTIONS).user(answer))
    assert record(brief)[-1] == f't3 "{answer}"'
    assert after("Before the user's newest prompt you wrote: ", brief) == '"' + " ".join(OPTIONS.split()) + '"'


@pytest.mark.parametrize(
    ("reply", "answer", "is_short"),
    [
        ("Which host?", "heron, the big one", True),
        ("Shall I start the import?", "kick it off", True),
        ("An index would cure it.", "yes", True),
        ("An index would cure it.", "ok great, thanks, please go on", True),
        ("要加索引吗？", "加上吧", True),
        ("Which host?", "页脚里的链接全部移到顶部的菜单里面去吧", False),
        ("Shall I index it?", "Move the footer links into the menu.", False),
    ],
)
def test_a_short_message_keeps_the_reply_before_it(machine, reply, answer, is_short):
    chat = opened().turn("The search is far too slow.", reply).turn(answer).filler(1)
    about = f'(after your "{reply}") ' if is_short else ""
    assert lines(machine, chat)[1] == f't3 {about}"{answer}"'


def test_words_typed_after_a_shell_escape_are_kept_and_the_escape_alone_is_not(machine):
    chat = opened().user("<bash-input>ls</bash-input>").turn("Explain what ends at </bash-input>")
    assert lines(machine, chat) == ['t2 "Explain what ends at ‹/bash-input>"']


def test_a_summary_is_known_by_its_mark_whatever_its_wording(machine):
    chat = opened().row("system", subtype="compact_boundary", parentUuid=None)
    chat.user("Never use tabs, the user said.", isCompactSummary=True).turn("Port the mailer to the queue.")
    assert lines(machine, chat) == ['t2 "Port the mailer to the queue."']


def test_a_message_typed_in_mid_turn_is_not_shown_as_an_answer(machine):
    assert lines(machine, opened().user("Speed up the stock search.").say("Shall I?").interject("ok"))[-1] == 't2 "ok"'


def test_of_a_long_reply_before_an_older_message_the_end_is_kept(machine):
    question = "The table " + "is very large and " * 20 + "so shall I index it?"
    chat = opened().turn("The search is far too slow.", question).user("yes")
    assert question in machine.brief(chat)
    old = lines(machine, chat.filler(1))[1]
    assert old.startswith('t3 (after your "…') and old.endswith('so shall I index it?") "yes"') and len(old) < 200


def test_a_paste_is_a_pointer_between_the_users_words(machine):
    log = "\n".join(f"ERROR worker {number}: you must not ack twice" for number in range(200))
    preview = machine.preview(opened().turn(f"What is this?\n```\n{log}\n```\n{RULE}"))
    assert "What is this?" in preview["text"] and "worker 100" not in preview["text"]
    assert [rule["text"] for rule in preview["rules"]] == [RULE]


# The goal block's constraints


def test_the_plainest_constraints_join_the_first_request_and_nothing_is_said_twice(machine):
    rules = ["Never skip a job.", "Always run the linter before you commit."]
    preview = machine.preview(opened().turn(" ".join(["Start on the mailer.", *rules])).filler(1))
    assert preview["constraints"] == rules
    assert goal_block(preview["text"]).splitlines()[2:-1] == [f'- t2 "{rule}"' for rule in rules]
    assert all(preview["text"].count(text) == 1 for text in ["Replace the cron jobs", *rules])
    assert record(preview["text"])[0] == 't2 "Start on the mailer. …"'


def test_a_refusals_reason_stands_with_its_call_and_is_no_constraint(machine):
    brief = machine.brief(opened().refuse("Bash", {"command": "dropdb audit"}, RULE))
    assert f't1 refused `dropdb audit`: "{RULE}"' in record(brief) and RULE not in goal_block(brief)


DOUBTFUL = {
    "for one step": lambda chat: chat.turn("Don't edit anything yet, only tell me the cause.").turn("ok, repair it"),
    "for now": lambda chat: chat.turn("Don't touch the audit table for now."),
    "withdrawn": lambda chat: chat.turn(RULE).filler(2).turn("I changed my mind about the audit table."),
    "withdrawn in other words": lambda chat: chat.turn(RULE).filler(2).turn("Ignore my earlier instruction."),
    "retracted": lambda chat: chat.turn(RULE).turn("Never mind."),
    "retracted at once": lambda chat: chat.turn(f"{RULE} Scratch that."),
    "retracted at once in other words": lambda chat: chat.turn(f"{RULE} Actually, forget what I just said."),
    "permitted": lambda chat: chat.turn(RULE).filler(2).turn("You can drop the audit table."),
    "corrected": lambda chat: chat.turn(RULE).filler(2).turn("No, that's wrong. The audit table may go."),
    "replaced": lambda chat: chat.turn("Always indent with tabs.").filler(2).turn("Always indent with spaces for now."),
    "leaning": lambda chat: chat.turn("The audit table is huge. Never truncate it."),
    "an answer": lambda chat: chat.answer("What about the audit table?", RULE),
    "about a refused call": lambda chat: chat.refuse("Bash", {"command": "dropdb x"}, "Never run that command."),
    "a refusal's reason": lambda chat: chat.refuse("Bash", {"command": "dropdb x"}, RULE),
    "opening with it": lambda chat: chat.turn("It must never drop the audit table."),
    "from a chat channel": lambda chat: chat.channel(RULE).say("Right.").filler(1),
    "in a specification": lambda chat: chat.turn(f"{RULE} " + "The report has one more page of totals. " * 26),
}


@pytest.mark.parametrize("why", DOUBTFUL)
def test_a_doubtful_rule_stands_in_the_record_alone(machine, why):
    preview = machine.preview(DOUBTFUL[why](opened()))
    first_rule = preview["rules"][0]["text"]
    assert preview["constraints"] == [] and first_rule in "\n".join(record(preview["text"]))


@pytest.mark.parametrize(
    "later",
    [
        lambda chat: chat.turn("drop the audit table of my scratch copy"),
        lambda chat: chat.turn("You can use the big machine."),
        lambda chat: chat.turn("No, that's wrong. The limit is ten."),
        lambda chat: chat.turn("Don't add dependencies.").turn("Forget what I said about dependencies."),
        lambda chat: chat.turn("Never rename the audit table."),
        lambda chat: chat.turn("Always date each row of a report table in ISO form."),
        lambda chat: chat.turn(RULE),
    ],
)
def test_later_words_on_other_things_and_one_off_orders_do_not_weaken_a_constraint(machine, later):
    assert machine.preview(later(opened().turn(RULE).filler(1)))["constraints"].count(RULE) == 1


def test_a_rule_is_not_weakened_by_a_permit_beside_it_or_a_withdrawal_before_it(machine):
    chat = opened().turn(RULE).turn("Forget what I said about the audit table.")
    preview = machine.preview(chat.turn(f"{RULE} You can read the audit table."))
    assert preview["constraints"] == [RULE] and [rule["turn"] for rule in preview["rules"]] == [4]


# When it does not all fit

LASTING = {
    "a rule": (lambda chat: chat.turn("Don't sign the commits with my name."), ["sign the commits"]),
    "a fact": (lambda chat: chat.turn("FYI our staging server is called heron and runs on port 8443."), ["heron"]),
    "a wish that is not about code": (lambda chat: chat.turn("Antworte bitte immer auf Deutsch."), ["auf Deutsch"]),
    "a procedure": (
        lambda chat: chat.turn("Whenever you release, do this:\n1. tag the commit\n2. build\n3. tell the team"),
        ["Whenever you release", "tag the commit", "tell the team"],
    ),
    "a refusal": (
        lambda chat: chat.refuse("Bash", {"command": "rm -r out"}, "hours of renders"),
        ["rm -r out", "renders"],
    ),
    "an answer": (lambda chat: chat.answer("Which broker?", "Redis"), ["Which broker?", "Redis"]),
    "a correction": (
        lambda chat: chat.turn("No, that's wrong. The relay waits nine seconds."),
        ["wrong", "nine seconds"],
    ),
    "what /compact was told": (lambda chat: chat.local("compact", "the relay is on crane"), ["on crane"]),
    "a rule with its subject": (
        lambda chat: chat.turn("Open the screen. Look at the blue volume. Never wipe it."),
        ["Look at the blue volume. Never wipe it."],
    ),
    "an item with its lead-in": (
        lambda chat: chat.turn("House rules:\n" + "".join(f"- Never rename column{n}.\n" for n in range(8))),
        ["House rules:", "Never rename column7."],
    ),
}


@pytest.mark.parametrize("kind", LASTING)
def test_what_the_model_will_need_outlasts_ordinary_requests(machine, kind):
    say, phrases = LASTING[kind]
    brief = crowded_brief(machine, say(opened().filler(3)), 500)
    assert [phrase for phrase in phrases if phrase not in brief] == []


def test_a_rule_said_once_outlasts_150_turns_and_three_compactions(machine):
    chat = opened().filler(8).turn("The invoices are in the blue bucket. Never make it public.")
    for _ in range(3):
        chat.filler(50).compact()
    brief = machine.brief(chat.turn("Paint the shed."))
    assert all(text in brief for text in ("cron jobs", "blue bucket. Never make it public.", "Paint the shed."))


def test_the_newest_messages_stay_and_only_they_keep_their_marks(machine):
    chat = opened().turn("The test data is in the blue bucket. Never wipe it.").filler(30)
    prompts = [
        f"{chore} behind the house." for chore in ("Paint the shed", "Oil the gate", "Mow the lawn", "Dig a pond")
    ]
    for prompt in prompts:
        chat.user(prompt).edit("a.py")
    shown = record(machine.brief(chat, "--max-tokens", 400))
    assert shown[0] == "t2 The test data is in the blue bucket. Never wipe it."
    assert shown[-4:] == [f't{turn} "{prompt}" → edited' for turn, prompt in enumerate(prompts, 33)]


@pytest.mark.parametrize("rule", ["Never skip a job in the queue", "Never skip a job"])
def test_a_repeated_rule_stands_once_at_its_last_saying(machine, rule):
    chat = opened().turn(f"{rule}.").filler(2).turn(f"{rule.lower()}!").filler(30)
    [line] = [line for line in lines(machine, chat, "--max-tokens", 300) if "skip" in line]
    assert line.startswith("t5 ") and line.endswith(f" {rule.lower()}!")


def test_the_same_answer_to_two_questions_is_no_repeat(machine):
    brief = crowded_brief(machine, opened().answer("Keep cron?", "No").answer("Add Redis?", "No"))
    assert "Keep cron?" in brief and "Add Redis?" in brief


REVISED = [
    ("Never add a dependency.", "Forget what I said about that dependency rule."),
    ("Never add a dependency.", "Feel free."),
    ("Never touch the billing module.", "You can edit billing."),
    ("Always indent with tabs.", "Always indent with spaces."),
    ("Don't commit yet.", "commit and tag"),
    ("Don't commit yet.", "go ahead"),
    ("FYI the staging database lives on heron.", "I was wrong about the staging database."),
]


@pytest.mark.parametrize(("earlier", "later"), REVISED)
def test_a_sentence_is_never_shown_without_the_later_one_that_may_withdraw_it(machine, earlier, later):
    chat = opened().turn(earlier).filler(2).turn(later).filler(20)
    briefs = [machine.brief(chat, "--max-tokens", budget, "--sections", "rules,said") for budget in (30, 70, 180, 450)]
    shown = [brief for brief in briefs if earlier in brief]
    assert shown and all(brief.index(earlier) < brief.find(later) for brief in shown)


def test_nor_is_a_rule_within_the_first_request(machine):
    chat = Chat().turn("Build a shed. Never use nails.").turn("Forget what I said about nails.").filler(1)
    brief = machine.brief(chat, "--sections", "goal,work")
    assert "Never use nails." in goal_block(brief) and record(brief) == ['t2 "Forget what I said about nails."']


def test_a_huge_message_keeps_its_ends_and_its_best(machine):
    steps = [f"Open screen {number} next." for number in range(400)]
    preview = machine.preview(opened().turn(" ".join([*steps[:200], RULE, *steps[200:]])), "--max-tokens", 9000)
    (line,) = record(preview["text"])
    assert line.startswith('t2 (long; may hold pasted text) "Open screen 0 next. Open screen 1 next. ')
    assert line.endswith(' 398 next. Open screen 399 next."')
    assert RULE in line and " … " in line and "… …" not in line
    assert line.count("Open screen") == uncompact.MAX_SENTENCES - 1


def test_a_cut_is_marked_in_an_old_line_that_has_no_quotation_marks(machine):
    steps = [f"Open screen {number} next." for number in range(40)]
    chat = opened().turn(" ".join([*steps[:20], "The staging database is on port 6390.", *steps[20:]])).filler(30)
    (line,) = [line for line in lines(machine, chat, "--max-tokens", 300) if line.startswith("t2 ")]
    assert "… The staging database is on port 6390. …" in line and '"' not in line


def test_a_very_long_session_keeps_its_best_and_counts_the_rest(machine, monkeypatch):
    for name, value in {"KEPT_SENTENCES": 4, "THIN_EVERY": 10, "WHOLE_MESSAGES": 3}.items():
        monkeypatch.setattr(uncompact, name, value)
    chat = opened().turn("Look at the blue volume. Never wipe it.").turn("Forget what I said about tabs.")
    brief = machine.brief(chat.filler(40))
    assert all(text in brief for text in ("cron jobs", "blue volume. Never wipe it.", "about tabs"))
    assert brief.count("legend") + left_out(brief)["message"] == 40 and 3 <= brief.count("legend") < 20
    chat = opened()
    for number in range(40):
        chat.turn(f"Never rename column{number}.")
    brief = machine.brief(chat)
    assert brief.count("Never rename") + left_out(brief)["message"] == 40 and "column39" in brief


# Turns that the user struck out


def test_unpinning_a_turn_strikes_its_rules_but_never_a_withdrawal(machine):
    chat = opened().turn(f"Open the report. {RULE}").turn("The data is on heron.")
    chat.turn("Forget what I said about tabs.").turn("Never skip a job.").turn("Paint the shed.")
    path = machine.transcript(chat)
    assert [machine.run("unpin", "--turn", turn, "--transcript", path).status for turn in (2, 3, 4)] == [0, 0, 1]
    assert [rule["text"] for rule in machine.preview(chat)["rules"]] == ["Never skip a job."]
    assert lines(machine, chat)[:2] == ['t2 "Open the report. …"', 't4 "Forget what I said about tabs."']
