"""`recall --all`, which searches the transcripts themselves."""

import json

import pytest
from support.past import GOAL, NEW, OLD, OTHER_GOAL, RULE, TASK, THIRD, Dated, found
from support.saved import Saved

import uncompact


def test_this_projects_sessions_are_searched_and_each_is_named(machine, new, foreign):
    assert found(machine, "--all", "mailer") == [(OLD, 3, TASK), (NEW, 1, OTHER_GOAL)]
    assert TASK in machine.run("recall", "--session", OLD[:8], "--turn", 3).out


def test_each_match_has_the_date_of_its_own_turn(machine):
    Dated(machine, OLD).on("2021-03-04").turn(TASK).on("2021-03-09").turn(OTHER_GOAL).save()
    lines = machine.run("recall", "--all", "mailer").out.splitlines()
    assert f"{OLD[:8]} (2021-03-04, claude) t1 user: {TASK}" in lines
    assert f"{OLD[:8]} (2021-03-09, claude) t2 user: {OTHER_GOAL}" in lines
    assert [hit["date"] for hit in machine.run("recall", "--all", "--json", "redis").json["results"]] == ["2021-03-04"]


@pytest.mark.parametrize("lines", [400, 4000])
def test_the_middle_of_a_long_output_is_found(machine, lines):
    noise = "".join(f"compiled unit {number}\n" for number in range(lines // 2))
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


def test_a_plain_word_finds_the_letters_that_fold_to_it(machine):
    said = "Die Straße fehlt in der Adresse."
    Saved(machine, OLD).turn(said).save()
    assert found(machine, "--session", OLD, "strasse") == [("", 1, said)]
    assert found(machine, "--all", "strasse") == [(OLD, 1, said)]


def test_a_word_is_found_across_the_blocks_in_which_a_file_is_read(machine, old, monkeypatch):
    monkeypatch.setattr(uncompact, "MEGABYTE", old.data().index(b"Redis") + 2)
    assert found(machine, "--all", "redis") == [(OLD, 3, TASK)]


@pytest.mark.parametrize(("query", "wanted"), [("redis", [OLD]), ("очередь", [THIRD]), ("zeppelin", [])])
def test_a_file_that_cannot_match_is_not_parsed(machine, old, new, monkeypatch, query, wanted):
    Saved(machine, THIRD).turn("Перенеси очередь.").save()
    read, parsed = uncompact._read_events, []
    monkeypatch.setattr(uncompact, "_read_events", lambda path, keep: parsed.append(path) or read(path, keep))
    assert [session for session, _, _ in found(machine, "--all", query)] == wanted
    assert parsed == [str(old.path.with_name(f"{name}.jsonl")) for name in wanted]


def test_what_a_fork_inherited_is_found_once_under_its_parent(machine, old):
    old.fork(NEW).turn("Skip the welcome job too.").save()
    assert found(machine, "--all", "skip") == [(OLD, 2, RULE), (NEW, 4, "Skip the welcome job too.")]


def test_a_search_keeps_no_copy_and_finds_nothing_of_a_deleted_transcript(machine, old):
    assert found(machine, "--all", "skip") == [(OLD, 2, RULE)]
    old.path.unlink()
    assert not [path for path in machine.home.rglob("*") if path.is_file() and b"skip a job" in path.read_bytes()]
    assert found(machine, "--all", "skip") == []


def test_a_long_search_shows_progress_beside_the_json(machine, new, monkeypatch):
    monkeypatch.setattr(uncompact, "PROGRESS_AFTER", -1)
    outcome = machine.run("recall", "--all", "--json", "redis")
    assert len(outcome.json["results"]) == 1 and "2 of 2" in outcome.err
