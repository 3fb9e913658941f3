"""The reports on daily use: status, logs and stats."""

import re

from support.installs import install, status
from support.past import hold
from support.rows import opened
from support.saved import Saved

import uncompact


def status_rows(machine):
    return dict(re.split(r"  +", line, maxsplit=1) for line in machine.run("status").out.splitlines())


def test_reports_have_helpful_empty_states_and_create_nothing(machine):
    rows = status_rows(machine)
    assert rows["Hooks"].endswith(" install`") and "2,000" in rows["Brief"] and rows["Guard"].startswith("off")
    assert rows["Snapshots"] == str(machine.snapshots) and str(machine.config) in rows["Settings"]
    assert all("Nothing is logged" in machine.run(command).out for command in ("logs", "stats"))
    assert machine.run("logs", "--json").json == [] and not list(machine.home.iterdir())


def test_status_logs_and_stats_follow_injections_and_failures(machine):
    machine.hook("SessionStart", machine.folder / "gone.jsonl")
    machine.skip_ahead(3 * 86400)
    tokens = uncompact.estimate_tokens(machine.hook("SessionStart", machine.transcript(opened())).context)
    rows = status_rows(machine)
    assert f"{tokens} tokens" in rows["Last brief"] and re.match("3 days ago.*gone.jsonl", rows["Last error"])
    assert [entry["event"] for entry in machine.run("logs", "--tail", 2, "--json").json] == ["error", "injection"]
    assert "cron" not in machine.run("logs").out
    stats = [machine.run("stats", "--json", "--since", since).json for since in ("24h", "1w", "2001-01-01")]
    assert [each["injections"] for each in stats] == [1, 2, 2] and stats[0]["tokens"] == tokens


def test_stats_count_a_held_call_once_though_it_is_sent_again(machine):
    chat = Saved(machine, "session-1").turn("Never push to main.")
    assert hold(machine, chat, "git push origin main")
    again = {"tool_name": "Bash", "tool_input": {"command": "git push origin main"}, "tool_use_id": "toolu_again"}
    machine.skip_ahead(60)
    assert "deny" not in machine.hook("PreToolUse", chat.say("It is needed.").save(), **again).out
    assert [entry["event"] for entry in machine.run("logs", "--json").json] == ["guard", "guard"]
    assert machine.run("stats", "--json").json["guard_questions"] == 1 and "1 held call" in machine.run("stats").out


def test_status_shows_the_settings_in_force_but_no_pattern_to_redact(machine):
    machine.configure(max_tokens=900, sections=["goal"], strict=True, redact=["bluebird"], snapshot_dir="kept")
    install(machine, "user", "--guard", "--max-tokens", 1200)
    rows, data = status_rows(machine), status(machine)
    assert rows["Brief"].endswith("1,200 tokens of goal") and "strict on" in rows["Settings"]
    assert data["guard_scopes"] == ["user"] and data["recall_allowed"] and "bluebird" not in f"{rows} {data}"
    assert data["settings"] == {
        "max_tokens": 1200,
        "sections": ["goal"],
        "strict": True,
        "carry_over": False,
        "redact": 1,
        "snapshot_dir": str(machine.project / "kept"),
    }


def test_status_speaks_of_uploads_only_with_a_key_and_never_shows_that(machine, monkeypatch):
    without = status_rows(machine)
    monkeypatch.setenv("SUPERMODEL_API_KEY", "smsk_example")
    rows = status_rows(machine)
    assert rows.keys() - without.keys() == {"API key", "Graph cache", "Uploads"}
    assert "SUPERMODEL_API_KEY" in rows["API key"] and "smsk_" not in str(rows)
