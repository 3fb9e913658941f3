"""A job's summary and a snapshot are rendered as Markdown, so what they quote must not be read as markup."""

import re

import pytest
from support.rows import Chat

MARKUP = [
    "<details>",
    "__init__.py",
    "*.py",
    "![chart](https://example.invalid/a.png)",
    "[here](https://example.invalid)",
    "<img src=a.png>",
    "~~old~~",
    "&copy;",
    "a`b<i>",
]


def outside_code(markdown):
    """What is left of each line without its code spans."""
    return re.sub(r"(?<!`)(`+)(?!`).+?(?<!`)\1(?!`)", "", markdown)


def assert_is_quoted_as_code(markup, markdown, times):
    mark = markup.split()[0]
    assert markdown.count(mark) >= times and mark not in outside_code(markdown)


@pytest.mark.parametrize("markup", MARKUP)
def test_a_commits_subject_is_no_markup_in_the_job_summary(machine, markup):
    machine.commit({"a.py": ""}, f"Fold {markup} away")
    assert_is_quoted_as_code(markup, machine.run("run").out, 1)
    assert f"Fold {markup} away" in machine.run("dry-run").out


def test_nor_is_a_files_name(machine):
    machine.commit({"shop/__init__.py": ""})
    machine.write("shop/__init__.py", "changed")
    assert_is_quoted_as_code("__init__.py", machine.run("run").out, 1)


@pytest.mark.parametrize("markup", MARKUP)
def test_nor_are_a_sessions_words_there_or_in_a_snapshot_but_the_model_gets_them_as_typed(machine, markup):
    chat = Chat().user(f"Explain {markup} on the page.").todos(**{f"Check {markup}".replace("_", ""): "pending"})
    path = machine.transcript(chat.say(f"I found {markup} twice."))
    assert_is_quoted_as_code(markup, machine.run("run", "--transcript", path).out, 2)
    machine.hook("PreCompact", path)
    assert_is_quoted_as_code(markup, machine.run("snapshots", "show").out, 3)
    assert f"Explain {markup} on the page." in machine.hook("SessionStart", path).context


def test_the_goal_blocks_tags_are_the_only_html_in_the_job_summary(machine):
    chat = Chat().turn("Rework the <table> of prices.").turn("Never use a <blink> tag.").filler(1)
    summary = machine.run("run", "--transcript", machine.transcript(chat)).out
    assert set(re.findall(r"</?([\w-]+)>", outside_code(summary))) <= {"original-goal-and-constraints"}
    assert "<table>" in summary and "<blink>" in summary


def test_plain_words_and_code_spans_are_left_as_they_are(machine):
    subject = "Rename max_tokens in `a <b>` (see #12)"
    machine.commit({"a.py": ""}, subject)
    assert subject in machine.run("run").out
