"""Getting back what the brief left out: recall, pins and the audit."""

import json
import re

import pytest
from briefs import record
from rows import Chat, opened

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


def test_pins_come_first_are_labelled_and_can_be_removed(machine):
    for text in ("Deploy on Tuesdays'; DROP TABLE state; --", "Use metric units.", "Use metric units."):
        machine.run("pin", text)
    chat = opened().turn("\n".join(f"Never rename column_{number}." for number in range(50)))
    assert record(machine.brief(chat, "--max-tokens", 400))[:2] == [
        'pinned: "Deploy on Tuesdays\'; DROP TABLE state; --"',
        'pinned: "Use metric units."',
    ]
    assert "Tuesdays" in machine.run("unpin", "1").out and machine.run("unpin", "2").status == 1
    machine.skip_ahead(400 * 86400)
    machine.run("cache", "clear")
    assert machine.run("pin", "list", "--json").json == [{"number": 1, "text": "Use metric units."}]


def test_pins_belong_to_one_repository_and_all_its_worktrees(machine, monkeypatch):
    machine.commit({"src/a.py": ""})
    machine.run("pin", "Use metric units.")
    machine.git("worktree", "add", "-q", machine.folder / "tree")
    monkeypatch.chdir(machine.folder / "tree/src")
    assert "metric" in machine.run("run").out
    monkeypatch.chdir(machine.home)
    assert "Nothing is pinned" in machine.run("pin").out


def test_a_pin_that_does_not_fit_is_reported(machine):
    machine.configure(max_tokens=200)
    assert "1 pin did not fit" in machine.run("pin", "Remember this. " * 60).err
    outcome = machine.hook("SessionStart", machine.transcript(opened()))
    assert "1 pin did not fit" in outcome.json["systemMessage"] and "Left out: 1 pin" in outcome.context


@pytest.mark.parametrize("content", ["{broken", '{"projects": {"/a": "b"}}', '{"version": 2}'])
def test_a_pin_file_that_cannot_be_read_is_reported_and_never_overwritten(machine, content):
    machine.write(machine.pins, content)
    assert machine.run("pin", "More.").status == 1 and machine.pins.read_text("utf-8") == content
    outcome = machine.hook("SessionStart", machine.transcript(opened()))
    assert "cron jobs" in outcome.context and "pins.json" in outcome.json["systemMessage"]


@pytest.mark.parametrize(
    ("turn", "gone", "kept"), [(1, "Never use nails", "Don't hum"), (2, "Don't hum", "Never use nails")]
)
def test_unpinning_a_turn_strikes_its_rules_from_this_session_only(machine, turn, gone, kept):
    chat = Chat().turn("Build a shed. Never use nails.").turn("Don't hum. Oil the saw.").filler(1)
    assert gone in machine.run("unpin", "--turn", turn, "--transcript", machine.transcript(chat)).out
    preview = machine.preview(chat)
    assert (
        gone not in preview["text"] + json.dumps(preview["rules"])
        and kept in preview["text"]
        and "Build a shed." in preview["text"]
    )
    assert "Oil the saw." in preview["text"]
    assert gone in machine.hook("SessionStart", machine.transcript(chat, "another")).context
    assert machine.run("unpin", "--turn", 4, "--transcript", machine.transcript(chat)).status == 1


def compacted():
    chat = (
        opened()
        .turn("Never rename public functions.")
        .turn("Don't add a co-author line.")
        .edit("kept.py")
        .edit("lost.py")
    )
    chat.todos(Port_the_mailer="pending", Write_the_manual="pending")
    chat.compact("Edited kept.py. Public functions must not be renamed. The mailer is still to be ported.")
    chat.say("Where was I? Which broker did you want?").turn("Redis.", "Fine. Anything else?")
    return chat.todos(Port_the_mailer="completed", Write_the_manual="pending")


def test_the_audit_sets_the_summary_beside_the_brief(machine):
    path = machine.transcript(compacted())
    totals = machine.run("audit", "--transcript", path, "--json").json["totals"]
    assert [totals[kind] for kind in ("rules", "todos", "files")] == [{"total": 2, "summary": 1, "brief": 2}] * 3
    assert (totals["questions_after"], totals["todos_completed_later"]) == (2, 1) and 0 < totals["fact_share"] < 1
    assert 'The summary lost t3: "Don\'t add a co-author line."' in machine.run("audit", "--transcript", path).out
    assert not list(machine.home.iterdir())


def test_auditing_everything_shows_progress_and_skips_what_is_unreadable(machine):
    assert "Nothing to compare" in machine.run("audit", "--all").out
    for name, data in (("a/1", compacted().data()), ("b/2", compacted().data()), ("b/3", b"rubbish\n")):
        machine.write(machine.home / f".claude/projects/{name}.jsonl", data)
    outcome = machine.run("audit", "--all")
    assert "Totals: 2 compactions in 2 sessions" in outcome.out and "3 of 3" in outcome.err and "skipped" in outcome.err
