"""Flags, config, help and the reports on daily use."""

import os
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from conftest import WINDOWS, needs_posix
from rows import opened

import uncompact

DETACH = uncompact._detach  # each test's machine replaces it


def test_the_public_names():
    assert sorted(uncompact.__all__) == ["__version__", "estimate_tokens", "main"]


def test_the_json_of_dry_run(machine):
    preview = machine.preview(opened().turn("Never skip a job."))
    assert set(preview) >= {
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
        ("install --guard --no-guard", "not both"),
        ("recall x --session a --transcript b", "not both"),
        ("resume a b", "too many words"),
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
        command, arguments = uncompact._parse_command_line(example.split())
        assert f"  {name} " in overview and (command, arguments.mistakes) == (name, [])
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


def test_the_guards_questions_and_errors_are_counted(machine):
    store = uncompact.Store()
    for event, detail in [("guard", "push"), ("guard", "push"), ("error", uncompact.GUARD_ERROR + "x"), ("error", "y")]:
        store.log(event, str(machine.project), detail=detail)
    store.close()
    stats = machine.run("stats", "--json").json
    assert (stats["guard_questions"], stats["guard_errors"], stats["errors"]) == (2, 1, 2)
    assert "2 questions, 1 error" in machine.run("stats").out and machine.run("logs").out.count(" guard ") == 2


@pytest.mark.parametrize("name", [name for name in uncompact._COMMANDS if name != "recall"])
def test_confined_lets_no_other_command_run(machine, name):
    outcome = machine.run("--confined", *name.split())
    assert outcome.status == (name != "run") and "only recall" in outcome.err and not list(machine.home.iterdir())


@pytest.mark.parametrize("words", ["run", "--nonsense run", "--mode api install --yes", "--confined=no -- pin x"])
def test_no_later_word_undoes_confined(machine, monkeypatch, words):
    seen = []
    for name, command in uncompact._COMMANDS.items():

        def note(context, name=name):
            seen.append((name, context.flags["confined"], context.config.mode))
            return 0

        monkeypatch.setitem(uncompact._COMMANDS, name, command._replace(action=note))
    machine.run("--confined", "recall", "x")
    machine.run("--confined", "recall", *words.split())
    assert set(seen) == {("recall", True, "local")}


@pytest.mark.parametrize(
    ("variable", "stored", "mode"),
    [("local", "api", "local"), (" Local", "", "local"), ("api", "local", "local"), ("api", "", "auto")],
)
def test_the_environment_can_only_make_the_mode_local(machine, monkeypatch, variable, stored, mode):
    machine.configure(mode=stored)
    monkeypatch.setenv("UNCOMPACT_MODE", variable)
    assert machine.run("status", "--json").json["mode"] == mode


def test_patterns_to_redact_are_taken_as_written(machine):
    machine.configure(redact=["ACME-\\d{2,4} ", "x,Y"], carry_over="True")
    config, problems = uncompact._load_config()
    assert (config.redact, config.carry_over, config.mode, problems) == (("ACME-\\d{2,4} ", "x,Y"), True, "auto", [])


@pytest.mark.parametrize(
    ("fault", "kept"),
    [
        ({"redact": ["ok", "hunter2("]}, ("ok",)),
        ({"redact": [7, "ok"]}, ("ok",)),
        ({"redacts": ["ok"]}, ("ok",)),
        ({"redact": 7}, ()),
    ],
)
def test_a_fault_in_redact_is_reported_and_stops_uploads(machine, fault, kept):
    machine.configure(mode="api", **fault)
    config, [problem] = uncompact._load_config()
    assert (config.mode, config.redact) == ("local", kept) and "redact" in problem and "hunter2" not in problem


@pytest.mark.parametrize("home", ["~", "relative"])  # Python makes the first of a user who has no home
def test_with_no_home_the_project_does_not_become_one(machine, monkeypatch, home):
    for name in ("XDG_DATA_HOME", "APPDATA", "LOCALAPPDATA"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("USERPROFILE" if WINDOWS else "HOME", home)
    payload = machine.payload("SessionStart", machine.transcript(opened()))
    assert "cron jobs" in machine.spawn("run", "--scope", "user", stdin=payload).context
    for line in ("install --yes", "pin Never"):
        outcome = machine.spawn(*line.split())
        assert outcome.status == 1 and "set HOME" in outcome.err
    assert {path.name for path in machine.project.iterdir()} <= {".papercuts"}  # snapshots belong there


def test_edits_at_the_same_time_are_all_kept(machine):
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda number: machine.spawn("pin", f"Rule {number}."), range(8)))
    assert len(machine.run("pin", "--json").json) == 8


def test_a_file_that_windows_holds_for_a_moment_is_still_replaced(machine, monkeypatch):
    refusals, replace = [PermissionError(), PermissionError()], os.replace

    def busy(*paths):
        if refusals:
            raise refusals.pop()
        replace(*paths)

    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", busy)
        patch.setattr(sys, "platform", "win32")
        uncompact._write(str(machine.project / "file"), b"new")
    assert (machine.project / "file").read_bytes() == b"new" and not refusals


@pytest.fixture(params=[pytest.param("_execute_with_pipes", marks=needs_posix("posix_spawn")), "_execute_with_files"])
def python(request, monkeypatch):
    """Runs a script in the POSIX way or in the Windows way."""
    monkeypatch.setattr(uncompact, "_execute_with_pipes", getattr(uncompact, request.param))
    return lambda script, seconds, given=b"": uncompact._execute(
        [sys.executable, "-ISc", "import os, sys, time; " + script], seconds, dict(os.environ), given
    )


def test_a_child_may_write_much_before_it_reads_or_never_read(python):
    much = b"x" * 500_000
    script = "sys.stderr.write('x' * 500_000); sys.stdout.write(sys.stdin.read()); sys.exit(3)"
    assert python(script, 60, much) == (3, much, much)
    assert python("os.write(1, b'ok')", 60, much) == (0, b"ok", b"")
    assert uncompact._execute(["no-such-program"], 60, dict(os.environ))[0] == -1


@pytest.mark.parametrize("script", ["time.sleep(600)", "os.close(1); os.close(2); time.sleep(600)"])
def test_a_child_that_takes_too_long_is_given_up(python, script):
    assert python(script, 0.5) == (-1, b"", b"no answer in time")


@needs_posix("process groups")
def test_a_grandchild_does_not_outlive_the_call():
    reading, writing = os.pipe()
    os.set_inheritable(writing, True)
    command = ["sh", "-c", "sleep 600 >/dev/null 2>&1 & echo started"]
    assert uncompact._execute(command, 60, dict(os.environ)) == (0, b"started\n", b"")
    os.close(writing)
    assert os.read(reading, 1) == b""  # which it is only once the last holder of the pipe has ended
    os.close(reading)


@needs_posix("inherited descriptors")
def test_a_detached_child_keeps_inheritable_descriptors(machine, monkeypatch):
    script = machine.write(
        "child.py", "import os, sys; os.write(int(sys.argv[1]), b'%d %d' % (os.getpid(), sys.flags.no_site))"
    )
    monkeypatch.setattr(uncompact, "_entry", lambda: str(script))
    reading, writing = os.pipe()
    os.set_inheritable(writing, True)
    child = DETACH([str(writing)], {})
    os.close(writing)
    assert os.read(reading, 99) == b"%d 1" % child and os.waitpid(child, 0) == (child, 0)
    os.close(reading)
    monkeypatch.setattr(sys, "executable", str(machine.folder / "gone"))
    assert DETACH([], {}) == 0
