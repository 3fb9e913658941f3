"""Which sentences are constraints, which must be shown together, and which come first."""

import pytest
from support import events
from support.rows import Chat

RULE = "Never edit the ledger."
FILLER = "The weather was calm all through the morning and the afternoon. "
MAKE = ("Bash", {"command": "make"})


def prompts(*texts):
    chat = Chat()
    for text in texts:
        chat.turn(text)
    return chat


def texts(sentences):
    return [sentence.text for sentence in sentences]


@pytest.fixture
def constraints(machine):
    return lambda chat: texts(events.session(machine, chat).list_constraints())


@pytest.fixture
def changes(machine):
    """The later sentences that may take back the first."""

    def find(*said):
        session = events.session(machine, prompts(*said))
        return texts(sorted(session.find_changes(session.sentences[0]), key=lambda sentence: sentence.key))

    return find


@pytest.fixture
def ranked(machine):
    return lambda chat: texts(events.session(machine, chat).rank())


# Constraints


def test_a_constraint_opens_with_its_rule_and_is_clear_by_itself(constraints):
    lasting = [
        RULE,
        "- Always run the tests.",
        "Please never edit the ledger, since it is audited.",
        "Amounts must be whole cents.",
        "In this repo, use tabs.",
        "Before each commit, run the tests.",
        "Don't change anything in db/.",
        "Don't change anything under db/.",
    ]
    passing = [
        "Update the docs to always name the flag.",
        "Use the linter in this repo.",
        "When you are done, run the tests.",
        "Fix the export, and never edit the ledger.",
        "We'll never edit the ledger.",
        "Never edit it.",
        "Never edit both ledgers.",
        "Don't change anything.",
        "Don't push until Friday.",
        "Never edit these:",
    ]
    assert [text for text in lasting + passing if constraints(prompts(text))] == lasting


def test_a_constraint_is_typed_by_the_user_alone_in_a_message_of_ordinary_size(constraints):
    own = [Chat().interject(RULE), Chat().skill("fix", RULE), prompts(f"<scheduled-task>{RULE}</scheduled-task>")]
    others = [Chat().channel(RULE), Chat().local("compact", RULE), prompts([{"type": "image"}, {"text": RULE}])]
    others += [prompts(FILLER * 17 + RULE), prompts("Look. Never edit its tables.")]
    others += [Chat().say(f"{RULE[:-1]}, I suggest.").user(RULE)]
    assert [constraints(chat) for chat in own + others] == [[RULE]] * len(own) + [[]] * len(others)


def test_a_rule_that_is_said_again_is_listed_once_at_its_last_saying(machine):
    rules = machine.preview(prompts(RULE, "Always run the tests.", "never edit the ledger"))["rules"]
    assert [rule["turn"] for rule in rules] == [2, 3]


def test_decisions_are_refusals_answers_corrections_and_withdrawals(machine):
    chat = Chat().refuse(*MAKE, "Too slow. Try later.").answer("Which?", "Redis. It is there.")
    chat.turn("Look. I meant the mailer.").turn("Look. Never mind.").turn("You can push.").turn(RULE)
    assert [(decision["text"], decision["kind"]) for decision in machine.preview(chat)["decisions"]] == [
        ("Too slow. Try later.", "refusal"),
        ("Redis. It is there.", "answer"),
        ("I meant the mailer.", "correction"),
        ("Never mind.", "withdrawal"),
    ]


# What stands together


def test_a_rule_brings_the_later_words_that_may_take_it_back(changes):
    bearing = ["You can open the ledger.", "I changed my mind.", "You can go ahead with editing a ledger."]
    others = ["You can push.", "Open the ledger.", "Never edit the invoices.", "never edit the ledger"]
    assert [later for later in bearing + others if changes(RULE, later) == [later]] == bearing


def test_later_words_bear_on_a_rule_in_a_script_with_no_spaces_too(changes):
    assert changes("不要修改配置文件。", "你可以修改配置文件了。", "你可以提交代码了。") == ["你可以修改配置文件了。"]


def test_a_rule_is_a_constraint_only_while_nothing_later_may_take_it_back(constraints):
    assert constraints(prompts(RULE, "You can open the ledger.")) == []
    assert constraints(prompts("You can open the ledger.", RULE)) == [RULE]


def test_a_withdrawal_that_names_one_rule_leaves_the_others_alone(changes):
    withdrawal = "Forget what I said about the tests."
    assert changes(RULE, "Always run the tests.", withdrawal) == []
    assert changes(RULE, "Always run the tests.", "Scratch that. Skip the tests.") == []
    assert changes(RULE, withdrawal, "Always run the tests.") == [withdrawal]


def test_a_plain_sentence_needs_two_shared_words_to_be_revised(changes):
    later = ["I meant the other export.", "I changed my mind.", "I meant the export of the invoices."]
    assert changes("Start the export of the invoices.", "Hello.", *later) == later[-1:]


def test_a_rule_brings_only_its_four_newest_revisions(changes):
    later = [f"You can open the ledger on {day}." for day in ("Monday", "Tuesday", "Wednesday", "Thursday", "Friday")]
    assert changes(RULE, *later) == later[1:]


def test_a_rule_brings_a_withdrawal_that_follows_it_in_its_own_message(changes):
    assert changes(f"{RULE} {FILLER}Scratch that. You can push.") == ["Scratch that."]


@pytest.mark.parametrize(
    ("text", "place", "needed"),
    [
        ("Add a cache. Keep it small. Bye.", 1, ["Add a cache."]),
        ("Keep it small. Bye.", 0, []),
        ("Add a cache. That is all.", 1, ["Add a cache."]),
        ("Hello. Never mind. Use Redis. Bye.", 1, ["Use Redis."]),
        ("Hello.\nSteps:" + "\n- Port the job" * 7 + "\nBye.", 7, ["Steps:"]),
        ("Hello.\nSteps:" + "\n- Port the job" * 7 + "\nBye.", 9, []),
        ("- Port the job\n" * 7, 5, []),
    ],
)
def test_a_sentence_brings_the_one_that_it_leans_on_or_that_explains_it(machine, text, place, needed):
    [message] = events.session(machine, prompts(text)).messages
    assert texts(message.list_context(message.sentences[place])) == needed


# What comes first


@pytest.mark.parametrize(
    "decide",
    [
        lambda chat, text: chat.refuse(*MAKE, text),
        lambda chat, text: chat.answer("Which?", text),
        lambda chat, text: chat.local("compact", text),
        lambda chat, text: chat.turn(f"That's wrong. {text}"),
    ],
    ids=["a refusal", "an answer", "told to /compact", "a correction"],
)
def test_words_that_decide_something_outrank_the_like_in_a_later_prompt(ranked, decide):
    order = ranked(decide(Chat(), "Take zorp.").turn("Take blip."))
    assert order.index("Take zorp.") < order.index("Take blip.")


def test_of_two_equal_sentences_the_newer_the_shorter_or_a_repeated_rule_comes_first(ranked):
    assert ranked(prompts("Never edit zorp.", "Never edit blip."))[0] == "Never edit blip."
    assert ranked(prompts("Never edit zorp.", "Never edit blipblipblip."))[0] == "Never edit zorp."
    assert ranked(prompts("Never edit zorp.", "Never edit zorp.", "Never edit blip."))[0] == "Never edit zorp."
    assert ranked(prompts("Open zorp.", "Open zorp.", "Open blip.")) == ["Open blip.", "Open zorp."]


def test_the_same_words_are_no_repeat_if_they_refuse_another_call(ranked):
    chat = Chat().refuse(*MAKE, "No.").refuse("Bash", {"command": "ls"}, "No.").refuse(*MAKE, "No.")
    assert ranked(chat) == ["No.", "No."]
