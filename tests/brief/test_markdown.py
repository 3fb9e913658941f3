"""A job's summary and a snapshot are rendered as Markdown, so what they quote must not be read as markup."""

import re

import pytest
from support.briefs import compaction
from support.rows import Chat

MARKUP = "<details> __init__.py *.py ![a](https://example.invalid/a.png) [b](c) ~~old~~ &copy; a`b<i>".split()


def outside_code(markdown):
    """What is left without fenced blocks and code spans."""
    markdown = re.sub(r"(?ms)^(```+)text\n.*?\n\1$", "", markdown)
    return re.sub(r"(?<!`)(`+)(?!`).+?(?<!`)\1(?!`)", "", markdown)


def is_code(markup, markdown, times):
    return markdown.count(markup) >= times and markup not in outside_code(markdown)


def test_a_commits_subject_is_no_markup_in_the_job_summary(machine):
    machine.commit({"a.py": ""}, "Fold <details> away")
    assert is_code("<details>", machine.run("run").out, 1) and "Fold <details> away" in machine.run("dry-run").out


@pytest.mark.parametrize("markup", MARKUP)
def test_nor_are_a_sessions_words_there_or_in_a_snapshot_but_the_model_gets_them_as_typed(machine, markup):
    chat = Chat().turn(f"Never print {markup} twice.").user(f"Explain {markup} on the page.").say(f"I found {markup}")
    assert is_code(markup, machine.run("run", "--transcript", machine.transcript(chat)).out, 3)
    assert f"Explain {markup} on the page." in compaction(machine, chat).context
    assert is_code(markup, machine.run("snapshots", "show").out, 6)


def test_plain_words_and_code_spans_are_left_as_they_are(machine):
    words = "Rename max_tokens in `a <b>` (see #12)"
    assert words in machine.run("run", "--transcript", machine.transcript(Chat().user(words))).out
