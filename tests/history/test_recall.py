"""Getting back what the brief left out with `recall`."""

import json
import re

import pytest
from support.past import GOAL, NEW, OLD, OTHER_GOAL, RULE, TASK, Dated, found
from support.rows import opened
from support.saved import Saved

import uncompact
from uncompact import estimate_tokens

ERROR = "t2 command: $ cat worker.log → starting KeyError in parseInvoiceRow"


@pytest.fixture
def recall(machine):
    chat = opened().turn("The mailer is odd. Its retry ceiling is nine attempts. Ask me why.", "A high retry ceiling.")
    chat.shell("cat worker.log", "starting\nKeyError in parseInvoiceRow at src/billing/rows.py:88\nstopping")
    path = machine.transcript(chat.compact("retry ceiling").plan("1. Introduce exponential jitter").filler(60))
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
        ("window nine", "t2 user: The mailer is odd."),
    ],
)
def test_the_best_passage_comes_first(recall, query, first):
    assert recall(*query.split()).out.startswith(first)


def test_output_is_bounded_and_says_how_to_get_more(recall):
    first, second = recall("legend").out, recall("legend", "--page", "2").out
    assert 1000 < estimate_tokens(first) <= 1500 and estimate_tokens(recall("legend", "--max-tokens", "200").out) <= 200
    assert "--page 2" in first and not set(first.splitlines()) & set(second.splitlines())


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


def test_the_hints_for_a_named_session_of_another_project_reach_it(machine, foreign):
    assert "`recall --session ID --turn N`" in machine.run("recall", "--session", "7777", "payroll").out
    last_line = machine.run("brief", "--session", "7777").out.splitlines()[-1]
    assert "recall --session 7777" in last_line and "--confined" not in last_line


def test_the_running_session_is_searched_else_this_projects_newest(machine, old, foreign, monkeypatch):
    outcome = machine.run("recall", "mailer")
    assert TASK in outcome.out and old.path.name in outcome.err
    monkeypatch.setenv("CLAUDE_CODE_SESSION_ID", foreign.name)
    assert "payroll" in machine.run("recall", "mailer").out
    monkeypatch.setenv("CLAUDE_CODE_SESSION_ID", "missing")
    assert machine.run("recall", "mailer").status == 1


# recall --all


def test_this_projects_sessions_are_searched_and_each_is_named(machine, new, foreign):
    assert found(machine, "--all", "mailer") == [(OLD, 3, TASK), (NEW, 1, OTHER_GOAL)]
    assert TASK in machine.run("recall", "--session", OLD[:8], "--turn", 3).out


def test_each_match_has_the_date_of_its_own_turn(machine):
    Dated(machine, OLD).on("2021-03-04").turn(TASK).on("2021-03-09").turn(OTHER_GOAL).save()
    lines = machine.run("recall", "--all", "mailer").out.splitlines()
    assert f"{OLD[:8]} (2021-03-04, claude) t1 user: {TASK}" in lines
    assert f"{OLD[:8]} (2021-03-09, claude) t2 user: {OTHER_GOAL}" in lines
    assert [hit["date"] for hit in machine.run("recall", "--all", "--json", "redis").json["results"]] == ["2021-03-04"]


def test_the_middle_of_a_long_output_is_found(machine):
    noise = "".join(f"compiled unit {number}\n" for number in range(2000))
    Saved(machine, OLD).user(GOAL).shell("make", f"{noise}the spooler listens on port 7431\n{noise}").save()
    [hit] = machine.run("recall", "--all", "--json", "spooler").json["results"]
    assert (hit["session"], hit["speaker"]) == (OLD, "command") and "the spooler listens on port 7431" in hit["text"]


@pytest.mark.parametrize("escaped", [False, True], ids=["utf-8", "escaped"])
@pytest.mark.parametrize(
    ("said", "query"),
    [
        ("数据库连接池太小了，请调大。", "连接池"),
        ("Перенеси ОЧЕРЕДЬ на другой сервер.", "очередь"),
        ("Die GRÖSSE stimmt nicht.", "größe"),
        ("Die Straße fehlt in der Adresse.", "strasse"),
        ("Ο ΛΟΓΑΡΙΑΣΜΟΣ λείπει.", "λογαριασμος"),
        ("ฐานข้อมูลช้ามาก", "ข้อมูล"),
        ("데이터베이스 연결이 느립니다.", "연결"),
        ("Look at parseInvoiceRow again.", "parse_invoice_row"),
        ('Open C:\\shop\\"rows".py for me.', 'shop\\"rows"'),
        ("It doesn’t start.", "doesn't"),
        ("Why is there a ?? in the mailer?", "??"),
    ],
)
def test_the_search_of_bytes_loses_no_script_or_spelling(machine, said, query, escaped):
    chat = Saved(machine, OLD).turn(GOAL).turn(said)
    rows = (json.dumps(row, ensure_ascii=escaped, separators=(",", ":")) + "\n" for row in chat.rows)
    machine.write(chat.path, "".join(rows))
    assert found(machine, "--session", OLD, query) == [("", 2, said)]
    assert found(machine, "--all", query) == [(OLD, 2, said)]


def test_a_word_is_found_across_the_blocks_in_which_a_file_is_read(machine, old, monkeypatch):
    monkeypatch.setattr(uncompact, "MEGABYTE", old.data().index(b"Redis") + 2)
    assert found(machine, "--all", "redis") == [(OLD, 3, TASK)]


def test_what_a_fork_inherited_is_found_once_under_its_parent(machine, old):
    old.fork(NEW).turn("Skip the welcome job too.").save()
    assert found(machine, "--all", "skip") == [(OLD, 2, RULE), (NEW, 4, "Skip the welcome job too.")]


def test_a_search_keeps_no_copy_and_finds_nothing_of_a_deleted_transcript(machine, old):
    assert found(machine, "--all", "skip") == [(OLD, 2, RULE)]
    old.path.unlink()
    assert not [path for path in machine.home.rglob("*") if path.is_file() and b"skip a job" in path.read_bytes()]
    assert found(machine, "--all", "skip") == []
