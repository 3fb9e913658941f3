"""The reports on daily use: status, logs and stats."""

import re

from support.rows import opened

import uncompact


def test_reports_have_helpful_empty_states_and_create_nothing(machine):
    assert re.search(r"Hooks +none; run `.+ install`", machine.run("status").out)
    assert all("Nothing is logged" in machine.run(command).out for command in ("logs", "stats"))
    assert machine.run("logs", "--json").json == [] and not list(machine.home.iterdir())


def test_status_logs_and_stats_follow_injections_and_failures(machine):
    machine.run("install", "--yes")
    machine.hook("SessionStart", machine.folder / "gone.jsonl")
    machine.skip_ahead(3 * 86400)
    tokens = uncompact.estimate_tokens(machine.hook("SessionStart", machine.transcript(opened())).context)
    status = machine.run("status").out
    assert (
        "user (SessionStart, PreCompact, SessionEnd" in status
        and f"{tokens} tokens in" in status
        and "3 days ago: there is no transcript" in status
    )
    assert [entry["event"] for entry in machine.run("logs", "--tail", 2, "--json").json] == ["error", "injection"]
    assert "cron" not in machine.run("logs").out
    assert [
        machine.run("stats", "--json", "--since", since).json["injections"] for since in ("24h", "1w", "2001-01-01")
    ] == [1, 2, 2]
    assert (
        machine.run("stats", "--json", "--since", "24h").json["tokens"] == tokens
        and "median" in machine.run("stats").out
    )


def test_the_guards_held_calls_and_errors_are_counted(machine):
    store = uncompact.Store()
    for event, detail in [
        ("guard", "push"),
        ("guard", uncompact.SENT_AGAIN + "push"),
        ("guard", "push"),
        ("error", uncompact.GUARD_ERROR + "x"),
        ("error", "y"),
    ]:
        store.log(event, str(machine.project), detail=detail)
    store.close()
    stats = machine.run("stats", "--json").json
    assert (stats["guard_questions"], stats["guard_errors"], stats["errors"]) == (2, 1, 2)
    assert "2 held calls, 1 error" in machine.run("stats").out and machine.run("logs").out.count(" guard ") == 3


def status_rows(machine):
    return dict(re.split(r"  +", line, maxsplit=1) for line in machine.run("status").out.splitlines())


def test_status_shows_the_default_settings(machine):
    rows = status_rows(machine)
    assert rows["Brief"] == "2,000 tokens of goal, rules, work, said, project"
    assert rows["Settings"] == f"strict off, carry_over off, 0 patterns to redact ({machine.config})"
    assert rows["Snapshots"] == str(machine.snapshots) and rows["Guard"].startswith("off")


def test_status_shows_the_settings_in_force_with_the_hooks_flags_over_the_config(machine):
    machine.configure(max_tokens=900, sections=["goal"], strict=True, redact=["bluebird"], snapshot_dir="kept")
    assert status_rows(machine)["Brief"] == "900 tokens of goal"
    machine.run("install", "--yes", "--guard", "--max-tokens", 1200)
    rows = status_rows(machine)
    assert (rows["Brief"], rows["Guard"]) == ("1,200 tokens of goal", "on")
    assert rows["Settings"].startswith("strict on, carry_over off, 1 pattern to redact")
    assert "bluebird" not in str(rows)
    assert machine.run("status", "--json").json["settings"] == {
        "max_tokens": 1200,
        "sections": ["goal"],
        "strict": True,
        "carry_over": False,
        "redact": 1,
        "snapshot_dir": str(machine.project / "kept"),
    }


def test_status_speaks_of_supermodel_only_with_a_key_and_never_shows_that(machine, monkeypatch):
    without = status_rows(machine)
    assert "Supermodel" not in str(without)
    monkeypatch.setenv("SUPERMODEL_API_KEY", "smsk_example")
    rows = status_rows(machine)
    assert rows.keys() - without.keys() == {"API key", "Graph cache", "Uploads"}
    assert rows["API key"].startswith("from SUPERMODEL_API_KEY") and "smsk_" not in str(rows)
