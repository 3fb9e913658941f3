"""Flags, config, help and the reports on daily use."""

import pytest
from rows import opened

import uncompact


def test_the_public_names():
    assert sorted(uncompact.__all__) == ["__version__", "estimate_tokens", "main"]


def test_the_json_of_dry_run(machine):
    preview = machine.preview(opened().turn("Never skip a job."))
    assert set(preview) == {
        "text",
        "tokens",
        "goal",
        "task",
        "rules",
        "decisions",
        "todos",
        "edited_files",
        "related_files",
    }
    assert preview["rules"] == [{"text": "Never skip a job.", "turn": 2, "kind": "prohibition"}]
    assert machine.preview(b"")["goal"] is None and not machine.store.exists()


def test_a_flag_works_on_either_side_of_the_command_and_beats_the_file(machine):
    path = machine.transcript(opened().filler(40))
    machine.configure(max_tokens=300)
    sizes = [
        machine.run(*line.split(), "--json", "--transcript", path).json["tokens"]
        for line in ("dry-run", "--max-tokens 600 dry-run", "dry-run --max-tokens=600")
    ]
    assert 250 < sizes[0] <= 300 and 500 < sizes[1] == sizes[2] <= 600


@pytest.mark.parametrize(
    "content",
    [
        '\ufeff{\r\n\r\n"sections": ["work"]\r\n}\r\n',
        '{"Sections": "WORK", "Mode": "Local", "max_tokens": "900", "strict": null}',
        '{"sections": ["work"]}'.encode("utf-16"),
    ],
)
def test_a_config_as_editors_save_it_reads_like_a_clean_one(machine, content):
    machine.write(machine.config, content)
    assert (
        machine.brief(opened())
        == machine.brief(opened(), "--sections", "work")
        != machine.brief(opened(), "--sections", "work,project")
    )


@pytest.mark.parametrize(
    ("content", "cause"), [('{"max_token": 9}', 'spelt "max_tokens"'), ('{"strict": true,}', "trailing comma")]
)
def test_a_config_that_cannot_be_understood_names_the_cause(machine, content, cause):
    machine.write(machine.config, content)
    assert cause in machine.run("dry-run").err and cause in machine.run("status").out


@pytest.mark.parametrize(
    ("line", "hint"),
    [
        ("instal", "did you mean `install`?"),
        ("auth", "`auth login` or `auth status`"),
        ("cache", "`cache clear`"),
        ("xyzzy", "--help"),
        ("logs --tail 0", "whole number"),
        ("stats --since soon", "7d"),
        ("status --jsno", "did you mean --json?"),
        ("status --tail 3", "takes no --tail"),
        ("install now", "too many words"),
        ("install --scope all", "user, project or local"),
        ("dry-run --transcript nowhere", "no transcript at"),
        ("unpin", "unpin N"),
        ("--nonsense", "no flag"),
    ],
)
def test_a_mistake_exits_1_with_a_hint(machine, line, hint):
    outcome = machine.run(*line.split())
    assert (outcome.status, outcome.out) == (1, "") and hint in outcome.err


def test_help_lists_every_command_and_each_example_parses(machine):
    overview = machine.run("--help").out
    assert "Examples:" in overview and machine.run().out == overview
    for name in (name for name, command in uncompact._COMMANDS.items() if command.summary):
        example = machine.run(*name.split(), "-h").out.partition("Example: uncompact ")[2]
        command, _, _, mistakes = uncompact._parse(example.split())
        assert f"  {name} " in overview and (command, mistakes) == (name, [])
    assert machine.run("--version").out == f"uncompact {uncompact.__version__}\n"


def test_reports_have_helpful_empty_states_and_create_nothing(machine):
    assert "run `uncompact install`" in machine.run("status").out
    assert all("Nothing is logged" in machine.run(command).out for command in ("logs", "stats"))
    assert machine.run("logs", "--json").json == [] and not list(machine.home.iterdir())


def test_status_logs_and_stats_follow_injections_and_failures(machine):
    machine.run("install", "--yes")
    machine.hook("SessionStart", machine.folder / "gone.jsonl")
    machine.skip_ahead(3 * 86400)
    tokens = uncompact.estimate_tokens(machine.hook("SessionStart", machine.transcript(opened())).context)
    status = machine.run("status").out
    assert (
        "user (SessionStart, PreCompact)" in status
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
