"""`audit`: what the client's summaries lost."""

from support.rows import opened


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
    assert not list(machine.home.iterdir())


def test_auditing_everything_shows_progress_and_skips_what_is_unreadable(machine, monkeypatch):
    monkeypatch.setattr("uncompact.PROGRESS_AFTER", -1)
    assert "Nothing to compare" in machine.run("audit", "--all").out
    for name, data in (("a/1", compacted().data()), ("b/2", compacted().data()), ("b/3", b"rubbish\n")):
        machine.write(machine.home / f".claude/projects/{name}.jsonl", data)
    outcome = machine.run("audit", "--all")
    assert "Totals: 2 compactions in 2 sessions" in outcome.out and "3 of 3" in outcome.err and "skipped" in outcome.err


def test_the_audit_opens_with_the_rules_that_a_summary_lost(machine):
    path = machine.transcript(compacted())
    opening = machine.run("audit", "--transcript", path).out.partition("\n\n")[0].splitlines()
    assert opening == ["Rules of yours that a summary lost:", f"  In {path}:", '    t3 "Don\'t add a co-author line."']


def test_a_rule_that_two_summaries_lost_is_named_once(machine):
    path = machine.transcript(opened().turn("Never skip a job.").compact().turn("Port the mailer.").compact())
    assert machine.run("audit", "--transcript", path).out.count('t2 "Never skip a job."') == 1


def test_the_audit_leaves_out_empty_rows(machine):
    rows = ("Rules  ", "Open todos", "Edited files", "Questions the model asked", "Todos open at a compaction")
    only_a_rule = opened().turn("Never skip a job.").compact("Never skip a job.")
    for chat, wanted in ((compacted(), rows), (opened().compact(), ()), (only_a_rule, rows[:1])):
        text = machine.run("audit", "--transcript", machine.transcript(chat)).out
        assert tuple(row for row in rows if row in text) == wanted
    assert text.startswith("No summary lost a rule")
