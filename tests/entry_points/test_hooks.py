"""What `run` does for each event, and that no surroundings make it harm the session."""

import errno
import json
import os
import sqlite3
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
from support.machine import eventually, has_mode, needs_posix
from support.rows import Chat, opened

import uncompact

RULE = "Never skip a job."


@pytest.fixture
def path(machine):
    return machine.transcript(opened().turn(RULE).turn("Port the café's mailer.").todos(Drain="pending").edit("a.py"))


def test_session_start_gives_the_brief_and_one_line_for_the_user(machine, path):
    before = path.read_bytes()
    outcome = machine.hook("SessionStart", path)
    assert outcome.out.isascii() and outcome.json["hookSpecificOutput"]["hookEventName"] == "SessionStart"
    assert outcome.context == machine.run("dry-run", "--transcript", path).out.rstrip("\n")
    assert outcome.json["systemMessage"].startswith("Uncompact restored your task, ")
    assert path.read_bytes() == before


def test_pre_compact_prints_one_short_sentence_even_for_an_empty_session(machine, path):
    [sentence] = {machine.hook("PreCompact", transcript).out for transcript in (machine.folder / "none.jsonl", path)}
    assert "word for word" in sentence and uncompact.estimate_tokens(sentence) <= 50


@pytest.mark.parametrize(
    ("event", "source"),
    [
        ("SessionStart", "startup"),
        ("SessionStart", "resume"),
        ("PostCompact", ""),
        ("UserPromptSubmit", ""),
        ("Unheard", ""),
    ],
)
def test_other_events_print_nothing(machine, path, event, source):
    assert machine.hook(event, path, source=source) == (0, "", "")


def test_stop_says_to_install_once_a_session(machine, path):
    assert " install` to set" in machine.hook("Stop", path).json["systemMessage"]
    assert not machine.hook("Stop", path).out and machine.hook("Stop", path, session_id="another").out


def test_a_subagent_gets_the_rules_only(machine, path):
    machine.run("pin", "Always lint.")
    machine.hook("PreCompact", path, agent_id="a1")
    brief = machine.hook("SessionStart", path, agent_id="a1").context
    assert (
        RULE in brief
        and "Always lint." in brief
        and not any(word in brief for word in ("cron", "mailer", "Drain", "a.py"))
    )
    assert not machine.snapshots.exists()
    assert "mailer" in machine.hook("SessionStart", path, agent_type="reviewer").context


def test_the_switch_silences_everything(machine, path, monkeypatch):
    monkeypatch.setenv("UNCOMPACT_DISABLE", "1")
    assert {machine.hook(event, path, "--wrong") for event in ("PreCompact", "SessionStart", "Stop")} == {(0, "", "")}
    assert not list(machine.home.iterdir()) and not list(machine.project.iterdir())


@pytest.mark.parametrize(
    ("flags", "config", "cause"),
    [
        (["--max-tokns", "900"], "", "did you mean --max-tokens?"),
        (["--max-tokens", "lots"], "", "whole number"),
        (["--mode"], "", "expected one argument"),
        ([], "{oops", "line 1, column 2"),
        ([], '{"sections": ["gaol"]}', '"sections" must be'),
    ],
)
def test_a_wrong_flag_or_config_still_gives_the_brief_and_names_the_cause(machine, path, flags, config, cause):
    machine.write(machine.config, config)
    outcome = machine.hook("SessionStart", path, *flags)
    assert RULE in outcome.context and cause in outcome.json["systemMessage"] and outcome.err.count("\n") == 1
    assert machine.config.read_text("utf-8") == config and cause in machine.run("logs").out


@pytest.mark.parametrize("line", ["--max-tokens run", "--wrong value run", "run extra", "--sections= run"])
def test_run_exits_0_however_its_line_is_mangled(machine, path, line):
    outcome = machine.run(*line.split(), stdin=machine.payload("SessionStart", path))
    assert outcome.status == 0 and RULE in outcome.context


def test_a_missing_transcript_gives_the_project_and_the_cause(machine):
    outcome = machine.hook("SessionStart", machine.folder / "gone.jsonl")
    assert "## Project" in outcome.context and "there is no transcript at" in outcome.json["systemMessage"]


@pytest.mark.parametrize("payload", ["not JSON", "[1]", '{"hook_event_name": "Sess', '{"a":' * 100_000])
def test_a_broken_payload_is_reported(machine, payload):
    outcome = machine.run("run", stdin=payload)
    assert outcome.status == 0 and "payload" in outcome.json["systemMessage"]


def test_a_bug_exits_0_and_logs_none_of_the_users_text(machine, path, monkeypatch):
    monkeypatch.setattr(uncompact, "_make_brief", lambda *_: {}[RULE])
    assert "a bug in Uncompact" in machine.hook("SessionStart", path).json["systemMessage"]
    assert "KeyError" in machine.run("logs").out and RULE not in machine.run("logs").out


@pytest.mark.parametrize("given", [False, True])
def test_an_open_standard_input_does_not_hang_it(machine, path, given):
    with subprocess.Popen(
        [sys.executable, machine.pyz, "run"], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as process:
        process.stdin.write(machine.payload("SessionStart", path).encode() * given)
        process.stdin.flush()
        assert process.wait(60) == 0 and (b"additionalContext" if given else b"## Project") in process.stdout.read()


def test_strict_mode_refuses_a_manual_compaction_once_and_only_when_rules_would_be_lost(machine, path):
    machine.configure(strict=True, max_tokens=300)
    assert "block" not in machine.hook("PreCompact", path, trigger="manual").out
    chat = opened().turn("\n".join(f"Never rename column_{number}." for number in range(40)))
    for _ in range(2):
        crowded = machine.transcript(chat.compact())
        assert "block" not in machine.hook("PreCompact", crowded).out
        refusal = machine.hook("PreCompact", crowded, trigger="manual").json
        assert (
            refusal["decision"] == "block"
            and "Never rename column_" in refusal["reason"]
            and "max_tokens" in refusal["reason"]
        )
        assert "block" not in machine.hook("PreCompact", crowded, trigger="manual").out


def test_strict_mode_never_blocks_when_it_could_not_remember_having_done_so(machine):
    machine.configure(strict=True, max_tokens=50)
    machine.store.mkdir(parents=True)
    assert "block" not in machine.hook("PreCompact", machine.transcript(opened().turn(RULE)), trigger="manual").out


def both_hooks(machine, path):
    assert "word for word" in machine.hook("PreCompact", path).out
    assert RULE in machine.hook("SessionStart", path).context


def test_with_no_home_the_brief_arrives(machine, own_cache, path):
    payload = machine.payload("SessionStart", path)
    nowhere = dict.fromkeys(["HOME", "USERPROFILE"], f"{path}/none")
    nowhere.update(XDG_DATA_HOME="", APPDATA="", LOCALAPPDATA="")
    assert RULE in machine.spawn("run", stdin=payload, **nowhere).context


@pytest.mark.parametrize("code", [errno.EROFS, errno.ENOSPC])
def test_on_a_disk_that_takes_nothing_the_brief_arrives(machine, own_cache, path, monkeypatch, code):
    def refuse(*_, **__):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(os, "makedirs", refuse)
    both_hooks(machine, path)


@needs_posix("ulimit")
def test_writes_that_fail_part_way_lose_nothing(machine, own_cache, path):
    machine.run("pin", "Always lint.")
    limited = ["/bin/sh", "-c", 'ulimit -f 0; exec "$@"', "-", sys.executable, machine.pyz]
    assert "cannot write" in machine.spawn(command=[*limited, "pin", "Another."]).err
    assert machine.spawn(command=[*limited, "run"], stdin=machine.payload("PreCompact", path)).status == 0
    assert (
        "Always lint." in machine.spawn(command=[*limited, "run"], stdin=machine.payload("SessionStart", path)).context
    )


@pytest.mark.parametrize(
    "damage",
    [lambda data: b"rubbish" * 999, lambda data: data[:5000], lambda data: data[:4096] + b"\xff" * (len(data) - 4096)],
)
def test_a_corrupt_database_is_rebuilt(machine, path, damage):
    both_hooks(machine, path)
    machine.store.write_bytes(damage(machine.store.read_bytes()))
    both_hooks(machine, path)
    assert machine.run("stats", "--json").json["injections"] == 1 and has_mode(machine.store, 0o600)


@pytest.mark.parametrize(
    "statement", ["BEGIN EXCLUSIVE", "PRAGMA user_version = 99", "UPDATE state SET value = '{\"a\": 1}'"]
)
def test_a_locked_newer_or_garbled_database_is_worked_around(machine, path, statement):
    both_hooks(machine, path)
    with closing(sqlite3.connect(machine.store, isolation_level=None)) as database:
        database.execute(statement)
        both_hooks(machine, path)
        assert database.execute("SELECT count(*) FROM log").fetchone() == (2 if "UPDATE" in statement else 1,)


def test_cp1252_output_is_no_obstacle(machine):
    path = machine.transcript(Chat().turn("修复登录。"))
    assert (
        "修复登录。"
        in machine.spawn("run", stdin=machine.payload("SessionStart", path), PYTHONIOENCODING="cp1252").context
    )
    assert "修复登录。" in machine.spawn("dry-run", "--transcript", path, PYTHONIOENCODING="cp1252").out


@pytest.mark.parametrize("redirection", [">&-", ">&- 2>&- <&-", "> /dev/full"])
@needs_posix("closed descriptors and /dev/full")
def test_closed_output_exits_0(machine, path, redirection):
    command = ["/bin/sh", "-c", f'exec "$@" {redirection}', "-", sys.executable, uncompact.__file__, "run"]
    outcome = machine.spawn(command=command, stdin=machine.payload("SessionStart", path))
    assert outcome.status == 0 and "Traceback" not in outcome.err


def test_sixteen_sessions_at_once_each_get_their_own_and_no_pin_is_lost(machine):
    def session(number):
        path = machine.transcript(Chat().turn(f"Paint wall {number:02}."), f"session-{number}")
        machine.spawn("run", stdin=machine.payload("PreCompact", path))
        machine.spawn("pin", f"Mind step {number}.")
        return machine.spawn("run", stdin=machine.payload("SessionStart", path)).context

    with ThreadPoolExecutor(16) as pool:
        for number, brief in enumerate(pool.map(session, range(16))):
            assert brief.count("Paint wall") == 1 and f"Paint wall {number:02}." in brief
    assert len(machine.run("pin", "--json").json) == 16 and len(machine.run("snapshots", "--json").json) == 5


@needs_posix("the worker between the hooks")
def test_the_background_process_ends_by_itself(machine, path):
    machine.spawn("run", stdin=machine.payload("PreCompact", path))
    eventually(lambda: uncompact.Store().get("map", f"{machine.project} {path}")[0])
    eventually(
        lambda: str(path) not in subprocess.run(["ps", "-Aww", "-o", "args"], capture_output=True, text=True).stdout
    )


# Runs a command, and dies without warning at the Nth call that opens, writes, closes or moves a file.
KILLER = """import os, sys, uncompact
left = int(sys.argv[1])
def watch(frame, event, function):
    global left
    if event in ("c_call", "c_return") and frame.f_code.co_name in ("_write", "_editing"):
        if function.__name__ in ("open", "write", "__exit__", "replace", "chmod", "remove"):
            left -= 1
            left or os._exit(9)
sys.setprofile(watch)
uncompact.main(sys.argv[2:])"""


@pytest.mark.parametrize("line", ["install --yes", "pin Another", "auth logout"])
def test_a_kill_at_any_point_of_a_write_leaves_the_old_file_or_the_new(machine, bytecode_cache, path, line):
    files = {
        machine.settings: {"model": "opus"},
        machine.config: {"api_key": "smsk_x", "strict": True},
        machine.pins: {"projects": {str(machine.project): ["Always lint."]}},
    }
    outcomes = []
    while not outcomes or outcomes[-1][0] == 9:
        for file, content in files.items():
            machine.write(file, content)
        status = machine.spawn(
            command=[sys.executable, "-c", KILLER, str(len(outcomes) + 1), *line.split()],
            PYTHONPATH=os.path.dirname(uncompact.__file__),
            PYTHONPYCACHEPREFIX=str(bytecode_cache / "python"),
        ).status
        outcomes.append((status, [json.loads(file.read_text("utf-8")) for file in files]))
        assert "Always lint." in machine.hook("SessionStart", path, "--mode", "local").context
    old, new = list(files.values()), outcomes[-1][1]
    assert len(outcomes) > 8 and old != new
    for _, state in outcomes:
        assert all(content in either for content, *either in zip(state, old, new))
