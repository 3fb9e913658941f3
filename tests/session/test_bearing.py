"""Which sentences are constraints, which must be shown together, and which come first."""

import pytest

from uncompact import Answered, Event, Record, Refused, Restarted, Said, Session

RULE = "Never edit the ledger."
FILLER = "The weather was calm all through the morning and the afternoon. "


def record(*said, struck=()):
    facts = [Said(each, row=f"row-{n}") if isinstance(each, str) else each for n, each in enumerate(said, 1)]
    return Record(Session().fold(Event(at, at, fact) for at, fact in enumerate(facts, 1)).talk, struck)


def texts(quotes):
    return [quote.sentence.text for quote in quotes]


def constraints(*said):
    return texts(record(*said).find_constraints())


def companions(sentence, *said):
    """The other sentences that must be shown with one."""
    found = record(*said)
    quote = next(quote for quote in found.quotes.values() if quote.sentence.text == sentence)
    return texts(sorted({other.key: other for other in found.find_companions(quote) if other != quote}.values()))


def later_words(first, *later):
    return companions(first, first, *later)


# Constraints


def test_a_constraint_opens_with_its_rule_and_is_clear_by_itself():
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
    assert [text for text in lasting + passing if constraints(text)] == lasting


def test_a_constraint_is_typed_by_the_user_alone_in_a_message_of_ordinary_size():
    own = [Said(RULE, "mid-turn"), Said(f"/fix {RULE}", "command"), Said(RULE, via="a scheduled task")]
    others = [Said(RULE, via="a chat"), Said(RULE, via="slack chat, from mia"), Said(RULE, "compact")]
    others += [Said(RULE, attached=["image"]), Said(FILLER * 17 + RULE), Said("Look. Never edit its tables.")]
    assert [said for said in own + others if constraints(said)] == own
    assert constraints(RULE, Restarted(), "Always run the tests.") == ["Always run the tests."]


def test_a_rule_that_is_said_again_is_listed_once_at_its_last_saying():
    rules = record(RULE, "Always run the tests.", "never edit the ledger").list_distinct_rules()
    assert [rule.message.turn for rule in rules] == [2, 3]


def test_decisions_are_refusals_answers_corrections_and_withdrawals():
    found = record(
        Refused("Too slow. Try later.", "Bash", "make"),
        Answered("Which?", "Redis. It is there."),
        "Look. I meant the mailer.",
        "Look. Never mind.",
        "You can push.",
        RULE,
    )
    assert [(quote.sentence.text, quote.decision) for quote in found.list_decisions()] == [
        ("Too slow.", "refusal"),
        ("Redis.", "answer"),
        ("I meant the mailer.", "correction"),
        ("Never mind.", "withdrawal"),
    ]


# What stands together


def test_a_rule_brings_the_later_words_that_may_take_it_back():
    bearing = ["You can open the ledger.", "I changed my mind.", "Always edit the ledger.", "Always edit the invoices."]
    others = ["You can push.", "Open the ledger.", "Never edit the invoices.", "Always edit invoices and receipts."]
    assert [later for later in bearing + others if later_words(RULE, later) == [later]] == bearing
    assert companions(RULE, "You can open the ledger.", RULE) == []


def test_a_withdrawal_that_names_one_rule_leaves_the_others_alone():
    withdrawal = "Forget what I said about the tests."
    assert later_words(RULE, "Always run the tests.", withdrawal) == []
    assert later_words(RULE, "Always run the tests.", "Scratch that. Skip the tests.") == []
    assert later_words(RULE, withdrawal, "Always run the tests.") == [withdrawal]


def test_a_rule_is_no_rival_of_its_own_repeat():
    assert later_words("Always run the tests.", "always run tests") == []


def test_a_plain_sentence_needs_two_shared_words_to_be_revised():
    later = ["I meant the other export.", "I changed my mind.", "I meant the export of the invoices."]
    assert later_words("Start the export of the invoices.", *later) == later[-1:]


def test_a_rule_brings_only_its_four_newest_revisions():
    later = [f"You can open the ledger on {day}." for day in ("Monday", "Tuesday", "Wednesday", "Thursday", "Friday")]
    assert later_words(RULE, *later) == later[1:]


def test_a_rule_brings_a_withdrawal_that_follows_it_in_its_own_message():
    assert companions(RULE, f"{FILLER * 3}Never mind. {RULE} Scratch that. You can push.") == ["Scratch that."]


def test_a_value_brings_the_newest_later_value_for_the_same_thing():
    first, second, third = (f"Redis has port {port}." for port in (6390, 6391, 6392))
    assert later_words(first, second, third) == [third]
    assert later_words(first, "Redis has a port.") == later_words("Redis has a port.", first) == []
    assert later_words(first, "Order 6390 failed.") == companions(second, first, second) == []
    assert later_words(first, second, third, "Redis has port 6393.") == []
    assert later_words("Redis listens behind proxy port 6390.", "Redis crashed twice during job 7.") == []


def test_a_short_message_stays_whole_and_a_long_one_keeps_its_two_ends():
    def message(size):
        return f"Hello. Look here. {RULE} Look {'x' * (size - 48)}. Bye."

    assert len(companions(RULE, message(160))) == 4
    assert companions(RULE, message(161)) == []
    assert companions(RULE, f"Hello. {FILLER * 9}{RULE} {FILLER * 9}Bye.\n12:00:00 started") == ["Hello.", "Bye."]


def test_a_sentence_brings_the_one_that_it_leans_on_or_that_explains_it():
    assert companions("Keep it small.", f"{FILLER * 3}Add a cache. Keep it small. Bye.") == ["Add a cache."]
    assert companions("That's wrong.", f"{FILLER * 3}That's wrong. Use Redis. Bye.")[-1] == "Use Redis."
    assert companions("Never mind.", f"{FILLER * 3}Never mind.") == []
    assert companions("Never mind.", f"{FILLER * 3}Never mind. Use Redis.") == ["Use Redis."]
    items = "".join(f"\n- Port the job of the weekday number {number}" for number in range(7))
    for number in (0, 5):
        assert companions(f"- Port the job of the weekday number {number}", f"Hello.\nSteps:{items}") == ["Steps:"]
        assert companions(f"- Port the job of the weekday number {number}", f"Steps:{items}") == ["Steps:"]


# What comes first


@pytest.mark.parametrize(
    "better",
    [Refused("Use Redis.", "Bash", "make"), Answered("Which?", "Use Redis."), Said("/goal Use Redis.", "command")],
    ids=["a refusal", "an answer", "a goal"],
)
def test_words_that_decide_something_outrank_the_like_in_a_later_prompt(better):
    ranked = texts(record(better, Said("/fix Use Redis!!?", "command"), "Use Kafka.").rank())
    assert ranked.index("Use Redis.") < ranked.index("Use Kafka.")


def test_the_explanation_of_a_correction_outranks_the_like_elsewhere():
    ranked = texts(record("Look. That's wrong. Take zorp.", "Look. That's odd. Take blip.").rank())
    assert ranked.index("Take zorp.") < ranked.index("Take blip.")


def test_of_two_equal_sentences_the_newer_the_shorter_or_a_repeated_rule_comes_first():
    def first(*said):
        return texts(record(*said).rank())[0]

    assert first("Never edit zorp.", "Never edit blip.") == "Never edit blip."
    assert first("Never edit zorp.", "Never edit blipblipblip.") == "Never edit zorp."
    assert first("Never edit zorp.", "Never edit zorp.", "Never edit blip.") == "Never edit zorp."
    assert first("Open zorp.", "Open zorp.", "Open blip.") == "Open blip."


def test_the_same_words_are_no_repeat_if_they_refuse_another_call():
    refusals = [Refused("No.", "Bash", line) for line in ("a", "b", "a")]
    assert sorted(quote.message.turn for quote in record(*refusals).rank()) == [2, 3]


def test_a_request_that_nearly_repeats_a_better_one_comes_after_all_other_typed_words():
    alike = [f"Use the dev machine for our new {name}" for name in ("zorp", "blip")]
    question, log = "Why is the button wrong?", "12:00:00 started"
    assert texts(record(log, question, *alike).rank()) == [alike[1], question, alike[0], log]
    rules = [f"Never use the dev machine for our new {name}" for name in ("zorp", "blip")]
    assert texts(record(question, *rules).rank()) == [*reversed(rules), question]


def test_a_strike_takes_a_rows_rules_or_else_all_of_it_but_never_a_permission():
    said = [f"Hello. {RULE}", "Open it. You can push.", "Hi. Never mind.", "Always test.", Said("Bye.")]
    left = texts(record(*said, struck={"row-1", "row-2", "row-3", ""}).quotes.values())
    assert left == ["Hello.", "You can push.", "Hi.", "Never mind.", "Always test.", "Bye."]
