"""A paste is one pointer, and what the user typed around it stays."""

import pytest
from support.briefs import record
from support.rows import opened

QUESTION, RULE = "Why is it slow?", "Don't restart the workers."
LOG = [f"12:00:{number % 60:02} worker {number} must not block" for number in range(2000)]
ARTICLE = ["You must always clear the cache first.", "Never use a proxy."] * 6
MARKED, FENCED = '<pasted_content id="a">\n{}\n</pasted_content id="a">', "```\n{}\n```"


def rules(preview):
    return [rule["text"] for rule in preview["rules"]]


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


def test_a_sentence_typed_between_two_pastes_stays(machine):
    log = "\n".join(LOG[:20])
    preview = machine.preview(opened().turn(f"{log}\n{RULE}\n{log}"))
    pointer = f"[paste, 20 lines: {LOG[0]} … {LOG[19]}]"
    assert preview["task"] == f"{pointer} {RULE} {pointer}" and rules(preview) == [RULE]


@pytest.mark.parametrize("wrap", [MARKED, FENCED, "error: {}"], ids=["marked", "fenced", "an error"])
def test_a_short_paste_is_quoted_but_is_no_rule(machine, wrap):
    preview = machine.preview(opened().turn(f"{QUESTION}\n{wrap.format('Never call close twice.')}"))
    assert "Never call close twice." in preview["task"] and rules(preview) == preview["constraints"] == []


def test_a_paste_with_nothing_around_it_is_the_message(machine):
    preview = machine.preview(opened().turn(MARKED.format("Never force-push.\nThen fix the menu.")))
    assert rules(preview) == ["Never force-push."] and preview["task"] == "Never force-push. Then fix the menu."


@pytest.mark.parametrize("line", ["- rename `job_{0}` in src/jobs/{0}.py", "Then look at the job with number {0} too."])
def test_a_long_list_or_long_prose_is_no_paste(machine, line):
    lines = [line.format(number) for number in range(12)]
    assert machine.preview(opened().turn("\n".join(lines)))["task"] == " ".join(lines)


def test_an_indented_document_with_subheadings_and_wrapped_list_items_is_no_paste(machine):
    item = "  - Part {0} of the export has to finish within its own hour, even when\n    `jobs/{0}.py` (v2) retries."
    items = "\n".join(item.format(number) for number in range(4))
    task = machine.preview(opened().turn(f"Fix the export.\n\n  ## Goal\n{items}\n\n  ## Checks\n{items}"))["task"]
    assert "[paste" not in task and "even when `jobs/3.py` (v2) retries." in task


def test_a_paste_with_two_words_is_a_request_of_its_own(machine):
    preview = machine.preview(opened().turn("fix this\n" + "\n".join(LOG[:20])))
    assert preview["task"].startswith("fix this [paste, 20 lines")


def test_a_prompt_that_names_the_clients_tag_loses_nothing_after_it(machine):
    steps = "\n".join(f"Then check the export of part {number} again." for number in range(6))
    preview = machine.preview(opened().turn(f"Strip each <pasted_content> tag from the export.\n{steps}\n{RULE}"))
    assert rules(preview) == [RULE] and "[paste" not in "".join(record(preview["text"]))


def test_a_closing_tag_before_an_opening_one_marks_no_paste(machine):
    text = f"Why does </pasted_content> come before <pasted_content> in the export?\n{RULE}"
    assert rules(machine.preview(opened().turn(text))) == [RULE]


def test_half_a_wrapped_line_is_no_constraint(machine):
    text = "In the close handler, which runs once for each worker, flush the queue and\nnever wait for the reply"
    preview = machine.preview(opened().turn(text).turn("Now fix the mailer."))
    assert "never wait for the reply" not in preview["constraints"] and text.replace("\n", " ") in preview["text"]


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


@pytest.mark.parametrize("prompt", ["$ ", "❯ "])
@pytest.mark.parametrize("gap", ["\n", "\n\n"], ids=["typed right after it", "after a blank line"])
def test_what_a_command_printed_under_a_shells_prompt_is_not_the_users(machine, prompt, gap):
    terminal = f"{prompt}shop migrate\nYou must always back up first.\nNever run this twice."
    assert rules(machine.preview(opened().turn(f"{QUESTION}\n{terminal}{gap}{RULE}"))) == [RULE]


def test_a_shells_prompt_on_the_last_line_is_kept(machine):
    assert machine.preview(opened().turn(f"{QUESTION}\n$ make bench"))["task"] == f"{QUESTION} $ make bench"


def test_several_commands_from_a_terminal_are_one_pointer(machine):
    terminal = "$ make\nall is built\n\n" * 6
    task = machine.preview(opened().turn(f"{QUESTION}\n{terminal}{RULE}"))["task"]
    assert task == f"{QUESTION} [paste, 12 lines: $ make … all is built] {RULE}"
