"""Where a message is cut, and which of its lines are taken for typed and which for pasted."""

import pytest

from uncompact import _score_message as read

FENCE = "```"
DATA = [f"{number},4.20,EUR" for number in range(8)]
LOG = [f"12:00:0{number} started" for number in range(8)]


def pieces(*lines):
    """The sentences of a message, with `> ` before those that are not the user's own."""
    return [sentence.text if sentence.is_typed else f"> {sentence.text}" for sentence in read("\n".join(lines))]


def pasted(*lines):
    return "<pasted_content>{}</pasted_content>".format("\n".join(lines))


def pointer(lines):
    return f"> [paste, {len(lines)} lines: {lines[0].strip()} … {lines[-1].strip()}]"


def is_prose(line):
    return not any("[paste" in piece for piece in pieces(*[line] * 6))


# Pastes


def test_six_lines_of_data_are_a_paste_and_five_are_the_users_own():
    assert pieces("Look", *DATA[:5], "Why") == ["Look", *DATA[:5], "Why"]
    assert pieces("Look", *DATA[:5], "", "", "Why") == ["Look", *DATA[:5], "Why"]
    assert pieces("Look", *DATA[:6], "Why") == ["Look", pointer(DATA[:6]), "Why"]
    assert pieces(*DATA[:6]) == [pointer(DATA[:6])]


def test_a_few_machine_lines_are_quoted_as_not_the_users_wherever_they_stand():
    assert pieces("Look", LOG[0], "Why", *DATA, "Then", "run();", "Fix") == [
        *("Look", f"> {LOG[0]}", "Why"),
        pointer(DATA),
        *("Then", "> run();", "Fix"),
    ]
    assert pieces(LOG[0]) == [f"> {LOG[0]}"]
    assert pieces("KeyError: 3") == ["> KeyError: 3"]
    assert pieces("> quoted") == ["> > quoted"]


def test_a_blank_line_does_not_end_a_paste():
    assert pieces(*DATA[:4], "", *DATA[4:]) == [pointer(DATA)]


def test_a_line_is_prose_if_it_is_mostly_words_or_a_list_item_or_a_subheading():
    prose = ["a b c d e f g 1 2 3", "Run it 1 2.", "## 1 2", "- 1 2", "  * 1 2", "12) 1 2", "№1 №2", "it's (so), ok"]
    other = ["a b c d e f 1 2 3 4", "Run it 1 2", "run it 1 2.", "Run 1 2.", "# 1 2", "12 1 2", "2031. 1 2", "if so {"]
    assert list(filter(is_prose, prose + other)) == prose


def test_only_an_indented_line_or_two_in_the_middle_of_a_paste_are_part_of_it():
    one, two, three = "  one more", "  two more", "  three more"
    assert pieces(*DATA, one, "", two, *LOG) == [pointer([*DATA, one, two, *LOG])]
    assert pieces(*DATA, one, two, three, *LOG) == [pointer(DATA), "one more", "two more", "three more", pointer(LOG)]
    assert pieces(*DATA, "I see", *LOG) == [pointer(DATA), "I see", pointer(LOG)]
    assert pieces(one, *DATA, two) == ["one more", pointer(DATA), "two more"]


def test_a_fence_marks_a_paste_from_its_opening_to_its_close():
    assert pieces(f"Look {FENCE}sh", "make it", f"now{FENCE} Why") == [
        *("Look", f"> {FENCE}sh", "> make it", f"> now{FENCE}", "Why")
    ]
    assert pieces("Look", FENCE, "never closed") == ["Look", f"> {FENCE}", "> never closed"]
    assert pieces("Look", f"Run {FENCE}make{FENCE} now", "Why") == ["Look", f"Run {FENCE}make{FENCE} now", "Why"]


def test_the_clients_marks_part_each_paste_from_the_words_around_it():
    assert pieces(f"One{pasted('a')}Two{pasted('b', 'c')}Three") == ["One", "> a", "Two", "> b", "> c", "Three"]
    assert pieces(pasted("a") + "Why") == ["> a", "Why"]
    assert pieces(pasted("a"), pasted("b")) == ["a", "b"]
    assert pieces("What is </pasted_content> for") == ["What is </pasted_content> for"]


def test_a_paste_is_quoted_whole_up_to_five_lines_and_400_characters():
    assert pieces("Look", pasted(*"abcde")) == ["Look", *(f"> {line}" for line in "abcde")]
    assert pieces("Look", pasted(*"abcdef")) == ["Look", "> [paste, 6 lines: a … f]"]
    assert pieces("Look", pasted("x" * 400)) == ["Look", "> " + "x" * 400]
    assert pieces("Look", pasted("x" * 401))[1].startswith("> [paste, 1 line: x")


def test_a_pointer_has_each_end_of_its_paste_once_and_no_fence():
    assert pieces(FENCE, *"abcd", FENCE) == ["> [paste, 6 lines: a … d]"]
    one, two = (pieces("Look", pasted("first " + "word " * 99, *rest))[1] for rest in ([], ["last"]))
    assert one.count("first") == two.count("first") == two.count("…") == 1
    assert one.endswith("word…]") and two.endswith("word… last]")


# Wrapped lines

WRAPPED = "Move the invoices of the last year to the ledger before"


def test_a_long_line_that_breaks_in_mid_sentence_is_joined_to_the_next():
    assert pieces(WRAPPED, "Friday") == [WRAPPED, "Friday"]
    assert pieces("One", "Two", WRAPPED, "the audit") == ["One", "Two", f"{WRAPPED} the audit"]
    assert pieces(WRAPPED[1:], "the audit") == [WRAPPED[1:], "the audit"]
    assert pieces(f"{WRAPPED}.", "then rest") == [f"{WRAPPED}.", "then rest"]
    assert pieces(WRAPPED, "", "then rest") == [WRAPPED, "then rest"]
    assert pieces("One\\", "Two") == ["One", "Two"]


def test_the_indented_rest_of_a_long_list_item_is_part_of_it_and_no_code():
    item = f"  - {WRAPPED[4:]}"
    assert pieces("One", "Two", item, "    Friday") == ["One", "Two", f"{item.strip()} Friday"]
    assert pieces(item, "    - Friday") == [item.strip(), "- Friday"]
    assert pieces(item, "      run(x)") == [item.strip(), "> run(x)"]
    assert pieces(item, "    ", "    run(x)") == [item.strip(), "> run(x)"]
    assert pieces("  - Short", "    run(x)") == ["- Short", "> run(x)"]


# Lists


def test_a_list_of_up_to_six_short_items_stays_with_its_lead_in():
    items = [f"- item {letter}" for letter in "abcdefg"]
    assert pieces("Hello. Do these:", *items[:6], "Bye") == ["Hello.", "\n".join(["Do these:", *items[:6]]), "Bye"]
    assert pieces("Do these:", *items) == ["Do these:", *items]
    for lead_in in ("**Do these:**", "## Steps", "手順："):
        assert pieces(lead_in, items[0]) == [f"{lead_in}\n{items[0]}"]
    assert pieces("No lead-in", *items[:2]) == ["No lead-in", *items[:2]]


def test_a_list_that_is_too_long_to_quote_as_one_is_cut_into_its_items():
    assert [len(pieces("Do:", "- " + "x" * size)) for size in (354, 355)] == [1, 2]


def test_only_the_items_under_a_lead_in_lean_on_it():
    items = [f"- item {letter}" for letter in "abcdefg"]
    assert [sentence.leans for sentence in read("\n".join(["Do:", *items, "Bye"]))] == [False, *[True] * 7, False]
    assert not any(sentence.leans for sentence in read("\n".join(items)))


# Long sentences


def test_a_sentence_is_cut_only_past_400_characters_and_then_between_clauses():
    clause = ("word " * 40).strip()
    assert [len(pieces("x" * size)) for size in (400, 401)] == [1, 2]
    assert pieces(f"{clause}; {clause}; {clause}") == [f"{clause};", f"{clause};", clause]
    assert pieces(f"{clause}, and {clause}") == [f"{clause},", f"and {clause}"]
    assert pieces(f"{clause}; {'x' * 399}") == [f"{clause};", "x" * 399]


@pytest.mark.parametrize("text", ["So; " + "word " * 300 + "; end", "x" * 1_500, "字" * 200 + "，" + "字" * 250])
def test_the_parts_of_a_run_on_hold_all_of_it_and_none_is_a_scrap(text):
    parts = pieces(text)
    assert "".join(parts).replace(" ", "") == text.replace(" ", "")
    assert all(100 < len(part) <= 400 for part in parts)


# Whose words


def test_sentences_within_a_quotation_are_not_the_users():
    assert pieces('Read it. "Stop. Wait. Go" she said. Why?') == [
        "Read it.",
        '> "Stop.',
        "> Wait.",
        '> Go" she said.',
        "Why?",
    ]
    assert pieces('It says "Stop. Wait" there. Why?') == ['It says "Stop.', '> Wait" there.', "Why?"]
    assert pieces('"Save" is broken. Why?') == ['"Save" is broken.', "Why?"]
    assert pieces('Use a 5" screen. Why?') == ['Use a 5" screen.', "Why?"]


def test_a_rule_is_not_whole_if_it_is_cut_or_may_be_someone_elses():
    rule = "Never push to main."
    whole = [rule, f"Hello. {rule}", f"Hello\n{rule}", f"Steps:\n- one\n{rule}"]
    doubtful = [f"It should say: Hello. Bye. {rule}", f"Support wrote:\nHello\n{rule}", f"{'word ' * 50}; {rule * 9}"]
    doubtful[-1] = doubtful[-1].replace(".", ", ") + rule
    assert [text for text in whole + doubtful if read(text)[-1].whole] == whole


def test_a_question_is_no_rule_but_a_polite_request_is():
    rules = ["Can you keep the API stable?", "Never push to main, ok?", "Should always run the tests first."]
    questions = ["Must we always run the tests?", "Must we always run the tests?!", "should we always run the tests"]
    assert [text for text in rules + questions if read(text)[0].kind] == rules


def test_a_rule_is_found_behind_a_list_marker_a_command_or_emphasis():
    texts = [
        "1. Always run the tests.",
        "/fix always run the tests.",
        "Fix it (always run the tests).",
        "**Always** test.",
    ]
    assert [read(text)[0].kind for text in texts] == ["habit"] * 4


def test_a_pronoun_leans_only_on_a_sentence_before_it():
    assert [sentence.leans for sentence in read("Keep it. Keep it. That is all. Tests pass.")] == [
        False,
        True,
        True,
        False,
    ]
