"""Which lines of a message the user typed and which they pasted. A long paste is one pointer."""

import pytest
from support.rows import opened

from uncompact import score_message as read

QUESTION, RULE = "Why is it slow?", "Don't restart the workers."
DATA = [f"{number},4.20,EUR" for number in range(8)]
LOG = [f"12:00:{number % 60:02} worker {number} must not block" for number in range(2000)]
ARTICLE = ["You must always clear the cache first.", "Never use a proxy."] * 6
FENCE, MARKED, FENCED = "```", '<pasted_content id="a">\n{}\n</pasted_content id="a">', "```\n{}\n```"


def pieces(*lines):
    """The sentences of a message, with `> ` before those that are not the user's own."""
    return [sentence.text if sentence.is_typed else f"> {sentence.text}" for sentence in read("\n".join(lines))]


def pasted(*lines):
    return "<pasted_content>{}</pasted_content>".format("\n".join(lines))


def pointer(lines):
    return f"> [paste, {len(lines)} lines: {lines[0].strip()} … {lines[-1].strip()}]"


def rules(preview):
    return [rule["text"] for rule in preview["rules"]]


# Typed lines that start as a log's do

STARTS = ["Warning: ", "WARNING: ", "Error: ", "[important] ", "[db] ", "[ ] ", "(1) "]
STARTS += ["2026-03-01: ", "2026/03/01 ", "01/03/2026 - ", "[2026-03-01] ", "    ", "\t", " " * 8]


@pytest.mark.parametrize(
    "rule",
    [
        "Never run the seed script on staging.",
        "do not restart the workers",
        "never force-push",
        "don't touch db/schema.sql",
        "never run `make reset` on db-2",
        "不要修改配置文件",
    ],
)
def test_a_typed_line_is_no_paste_because_it_starts_with_a_label_a_bracket_a_date_or_an_indent(rule):
    for frame in ("{}", "Fix the export.\n{}\nThen rest."):
        found = {start: [each.text for each in read(frame.format(start + rule)) if each.kind] for start in STARTS}
        assert found == {start: [(start + rule).strip()] for start in STARTS}


@pytest.mark.parametrize(
    ("start", "end"), [("    ", "."), ("    ", ""), ("\t", ""), ("[rule] ", "."), ("Warning: ", ".")]
)
def test_several_typed_lines_with_such_a_start_are_no_paste(start, end):
    lines = [f"{start}{rule}{end}" for rule in ("Never push to main", "Always run the tests", "Don't touch the docs")]
    assert pieces("Fix the export.", *lines) == ["Fix the export.", *map(str.strip, lines)]


@pytest.mark.parametrize(
    "lines",
    [
        [f"2026-03-01 worker {name} must not block" for name in "abc"],
        [f"[worker] queue {name} must not block" for name in "abc"],
        ["src/app.py:12: in main", "Warning: never call close twice", "src/app.py:14: in main"],
        ["def stop():", "    if not running", "    return the result"],
    ],
)
def test_such_lines_in_a_log_or_in_code_are_pasted(lines):
    assert pieces(QUESTION, *lines) == [QUESTION, *(f"> {line.strip()}" for line in lines)]


# Pastes that nothing marks


def test_a_machine_line_is_not_the_users():
    lines = ["> never do this", "$ make clean", "// do not edit", "import os", '  File "app.py", line 3', LOG[0]]
    lines += ["src/app.py:12: must be positive", "KeyError: must be set", "error[E0382]: do not move", "if (never) {"]
    lines += ["WARN never call this", "npm ERR! must log in", "    must_stop = True", "[worker] pid=7 must_stop"]
    for line in lines:
        assert pieces("why", line, "thanks") == ["why", f"> {line.strip()}", "thanks"]


def test_six_lines_of_data_are_a_paste_and_five_are_the_users_own():
    assert pieces("Look", *DATA[:5], "Why") == ["Look", *DATA[:5], "Why"]
    assert pieces("Look", *DATA[:5], "", "", "Why") == ["Look", *DATA[:5], "Why"]
    assert pieces("Look", *DATA[:6], "Why") == ["Look", pointer(DATA[:6]), "Why"]
    assert pieces(*DATA[:6]) == [pointer(DATA[:6])]


def test_a_line_is_prose_if_it_is_mostly_words_or_a_list_item_or_a_subheading():
    prose = ["a b c d e f g 1 2 3", "Run it 1 2.", "## 1 2", "- 1 2", "  * 1 2", "12) 1 2", "№1 №2", "it's (so), ok"]
    other = ["a b c d e f 1 2 3 4", "Run it 1 2", "run it 1 2.", "Run 1 2.", "# 1 2", "12 1 2", "2031. 1 2", "if so {"]
    assert [line for line in prose + other if "[paste" not in str(pieces(*[line] * 6))] == prose


def test_only_blank_lines_and_an_indented_line_or_two_in_the_middle_of_a_paste_are_part_of_it():
    one, two, three = "  one more", "  two more", "  three more"
    assert pieces(*DATA, one, "", two, *DATA) == [pointer([*DATA, one, two, *DATA])]
    assert pieces(*DATA, one, two, three, *DATA) == [pointer(DATA), "one more", "two more", "three more", pointer(DATA)]
    assert pieces(*DATA, RULE, *DATA) == [pointer(DATA), RULE, pointer(DATA)]
    assert pieces(one, *DATA, two) == ["one more", pointer(DATA), "two more"]


def test_an_indented_document_with_subheadings_and_wrapped_list_items_is_no_paste(machine):
    item = "  - Part {0} of the export has to finish within its own hour, even when\n    `jobs/{0}.py` (v2) retries."
    items = "\n".join(item.format(number) for number in range(4))
    task = machine.preview(opened().turn(f"Fix the export.\n\n  ## Goal\n{items}\n\n  ## Checks\n{items}"))["task"]
    assert "[paste" not in task and "even when `jobs/3.py` (v2) retries." in task


@pytest.mark.parametrize("prompt", ["$ ", "❯ "])
@pytest.mark.parametrize("gap", ["\n", "\n\n"], ids=["typed right after it", "after a blank line"])
def test_what_a_command_printed_under_a_shells_prompt_is_not_the_users(machine, prompt, gap):
    terminal = f"{prompt}shop migrate\nYou must always back up first.\nNever run this twice."
    assert rules(machine.preview(opened().turn(f"{QUESTION}\n{terminal}{gap}{RULE}"))) == [RULE]


def test_several_commands_from_a_terminal_are_one_pointer():
    terminal = ["$ make", "all is built", ""] * 6
    assert pieces(QUESTION, *terminal, RULE) == [QUESTION, "> [paste, 12 lines: $ make … all is built]", RULE]


# Marked pastes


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


@pytest.mark.parametrize("line", ["Strip each <pasted_content> tag.", "Is </pasted_content> before <pasted_content>?"])
def test_a_prompt_that_names_the_clients_mark_loses_nothing_after_it(line):
    assert pieces(line, *ARTICLE)[-12:] == ARTICLE


# What is quoted of a paste


@pytest.mark.parametrize(
    ("wrap", "lines", "count"),
    [
        ("{}", LOG, "2,000"),
        (MARKED, LOG, "2,000"),
        (FENCED, LOG, "2,002"),
        (MARKED, ARTICLE, "12"),
        (FENCED, ARTICLE, "14"),
        ("{}", [f"{number},4.20,EUR,2031-01" for number in range(30)], "30"),
        ("{}", ["Traceback (most recent call last):", *['  File "a.py", line 3', "    never(x)"] * 5], "11"),
        ("{}", [*LOG[:8], "  Never block the main thread", *LOG[:8]], "17"),
    ],
    ids=[
        "a log",
        "a marked log",
        "a fenced log",
        "marked prose",
        "fenced prose",
        "a table",
        "a trace",
        "prose in a log",
    ],
)
def test_a_long_paste_is_one_pointer_with_both_its_ends_between_the_typed_sentences(machine, wrap, lines, count):
    paste = wrap.format("\n".join(lines))
    preview = machine.preview(opened().turn(f"{QUESTION}\n{paste}\n{RULE}"))
    pointer = f"[paste, {count} lines: {lines[0]} … {lines[-1].strip()}]"
    assert preview["task"] == f"{QUESTION} {pointer} {RULE}" and rules(preview) == [RULE]


@pytest.mark.parametrize("wrap", [MARKED, FENCED, "error: {}"], ids=["marked", "fenced", "an error"])
def test_a_short_paste_is_quoted_but_is_no_rule(machine, wrap):
    preview = machine.preview(opened().turn(f"{QUESTION}\n{wrap.format('Never call close twice.')}"))
    assert "Never call close twice." in preview["task"] and rules(preview) == preview["constraints"] == []


def test_a_paste_is_quoted_whole_up_to_five_lines_and_400_characters():
    assert pieces("Look", pasted(*"abcde")) == ["Look", *(f"> {line}" for line in "abcde")]
    assert pieces("Look", pasted(*"abcdef")) == ["Look", "> [paste, 6 lines: a … f]"]
    assert pieces("Look", pasted("x" * 400)) == ["Look", "> " + "x" * 400]
    assert pieces("Look", pasted("x" * 401))[1].startswith("> [paste, 1 line: x")


def test_a_paste_with_two_words_is_a_request_of_its_own(machine):
    preview = machine.preview(opened().turn("fix this\n" + "\n".join(LOG[:20])))
    assert preview["task"].startswith("fix this [paste, 20 lines")


# Words that the user passes on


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


@pytest.mark.parametrize(
    "text",
    [
        "Support wrote back:\nAlways clear your cookies first. Never use a VPN.\n\nIs that plausible?",
        "Here is the email from the bank:\n\nDear customer,\n\nNever share the certificate.\n\nRegards,\nThe bank",
        "The tooltip should say: Never leave the oven on. Always wear gloves.",
    ],
    ids=["support", "an email", "a tooltip"],
)
def test_words_that_the_user_passes_on_are_quoted_with_their_lead_in_and_are_no_constraints(machine, text):
    preview = machine.preview(opened().turn(text).turn("Now fix the mailer."))
    assert preview["constraints"] == [] and " ".join(text.split()) in preview["text"]
