"""Getting back what the brief left out with `recall`."""

import re

import pytest
from support.rows import Chat, opened

from uncompact import estimate_tokens

ERROR = "t2 command: $ cat worker.log → starting KeyError in parseInvoiceRow"


@pytest.fixture
def recall(machine):
    chat = opened().turn(
        "The mailer is odd. Its retry ceiling is nine attempts. Ask me why.", "The retry ceiling looks high."
    )
    chat.shell("cat worker.log", "starting\nKeyError in parseInvoiceRow at src/billing/rows.py:88\nstopping").compact(
        "retry ceiling"
    )
    chat.plan("1. Introduce exponential jitter").turn("数据库连接池太小了，请调大。").turn(
        "Die GRÖSSE stimmt nicht."
    ).filler(60)
    path = machine.transcript(chat)
    return lambda *words: machine.run("recall", "--transcript", path, *words)


@pytest.mark.parametrize(
    ("query", "first"),
    [
        ("ceiling RETRY", "t2 user: The mailer is odd. Its retry ceiling is nine attempts. Ask me why."),
        ("parseinvoicerow", ERROR),
        ("parse_invoice_row", ERROR),
        ("billing/rows.py", ERROR),
        ("worker.log", "t2 command: $ cat worker.log"),
        ("“jitter”", "t2 plan: 1. Introduce exponential jitter"),
        ("jitter", "t2 plan: 1. Introduce exponential jitter"),
        ("连接池", "t3 user: 数据库连接池太小了"),
        ("größe", "t4 user: Die GRÖSSE"),
        ("window nine", "t2 user: The mailer is odd."),
    ],
)
def test_the_best_passage_comes_first(recall, query, first):
    assert recall(*query.split()).out.startswith(first)


def test_output_is_bounded_and_says_how_to_get_more(recall):
    first, second = recall("legend").out, recall("legend", "--page", "2").out
    assert (
        1000 < estimate_tokens(first) <= 1500
        and "--page 2" in first
        and not set(first.splitlines()) & set(second.splitlines())
    )
    assert estimate_tokens(recall("legend", "--max-tokens", "200").out) <= 200


def test_no_match_and_no_such_turn_say_so(recall):
    assert recall("zeppelin")[:2] == (0, "No match in this session. Try fewer or other words.\n")
    assert "no turn 999" in recall("--turn", "999").err and recall().status == 1


def test_a_long_turn_is_paged_without_loss(machine):
    lines = [f"line {number} of the paste" for number in range(900)]
    path = machine.transcript(opened().turn("\n".join(lines), "Seen."))
    count = machine.run("recall", "--transcript", path, "--turn", "2", "--json").json["pages"]
    pages = [
        machine.run("recall", "--transcript", path, "--turn", "t2", "--page", page + 1).out for page in range(count)
    ]
    assert re.findall(r"line \d+ of the paste", "".join(pages)) == lines and "[assistant]\n| Seen." in pages[-1]
    assert count > 2 and max(map(estimate_tokens, pages)) <= 1500


def test_the_hint_for_a_whole_turn_keeps_the_chosen_session(machine):
    machine.write(machine.home / ".claude/projects/-elsewhere/abc.jsonl", Chat().turn("Paint it green.").data())
    assert "`recall --session ID --turn N`" in machine.run("recall", "--session", "abc", "paint").out


def test_a_preview_of_another_projects_session_names_a_recall_that_reaches_it(machine):
    machine.write(machine.home / ".claude/projects/-elsewhere/abc.jsonl", Chat().turn("Paint it green.").data())
    last_line = machine.run("dry-run", "--session", "abc").out.splitlines()[-1]
    assert "recall --session abc" in last_line and "--confined" not in last_line


def test_the_session_is_found_by_its_id_else_as_this_projects_newest(machine, monkeypatch):
    folder = machine.home / ".claude/projects"
    machine.write(folder / "-elsewhere/abc.jsonl", Chat().turn("Paint it green.").data())
    machine.write(
        folder / re.sub(r"[^A-Za-z0-9]", "-", str(machine.project)) / "def.jsonl", Chat().turn("Paint it blue.").data()
    )
    outcome = machine.run("recall", "paint")
    assert "blue" in outcome.out and "def.jsonl" in outcome.err
    monkeypatch.setenv("CLAUDE_CODE_SESSION_ID", "abc")
    assert "green" in machine.run("recall", "paint").out
    monkeypatch.setenv("CLAUDE_CODE_SESSION_ID", "missing")
    assert machine.run("recall", "paint").status == 1
    assert "Paint" not in machine.run("run").out
