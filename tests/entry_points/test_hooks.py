"""What `run` does for each event, and that no surroundings make it harm the session."""

import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest
from support.machine import eventually, needs_posix
from support.rows import Chat, opened

import uncompact

RULE = "Never skip a job."


@pytest.fixture
def path(machine):
    return machine.transcript(opened().turn(RULE).turn("Port the café's mailer.").todos(Drain="pending").edit("a.py"))


def test_session_start_gives_the_brief_and_one_line_for_the_user(machine, path):
    before, outcome = path.read_bytes(), machine.hook("SessionStart", path)
    assert outcome.out.isascii() and outcome.json["hookSpecificOutput"]["hookEventName"] == "SessionStart"
    assert outcome.context == machine.run("brief", "--transcript", path).out.rstrip("\n")
    assert f"{uncompact.estimate_tokens(outcome.context)} tokens" in outcome.json["systemMessage"]
    assert path.read_bytes() == before


@pytest.mark.parametrize(
    "event",
    ["SessionStart startup", "SessionStart resume", "PreCompact", "SubagentStop", "UserPromptSubmit", "Unheard"],
)
def test_other_events_print_nothing(machine, path, event):
    name, _, source = event.partition(" ")
    assert machine.hook(name, path, source=source) == (0, "", "")


def test_stop_says_to_install_once_a_session(machine, path):
    assert " install`" in machine.hook("Stop", path).json["systemMessage"]
    assert not machine.hook("Stop", path).out and machine.hook("Stop", path, session_id="another").out


def test_only_an_agent_id_makes_it_a_subagents_compaction(machine, path):
    machine.hook("PreCompact", path, agent_id="a1")
    brief = machine.hook("SessionStart", path, agent_id="a1").context
    assert RULE in brief and "Drain" not in brief and not machine.detached and not machine.snapshots.exists()
    assert "Drain" in machine.hook("SessionStart", path, agent_type="reviewer").context


def test_the_switch_silences_everything(machine, path, monkeypatch):
    monkeypatch.setenv("UNCOMPACT_DISABLE", "1")
    assert {machine.hook(event, path, "--wrong") for event in ("PreCompact", "SessionStart", "Stop")} == {(0, "", "")}
    assert not list(machine.home.iterdir()) and not list(machine.project.iterdir())


@pytest.mark.parametrize(
    ("line", "config", "cause"),
    [
        ("run --max-tokns 900", "", "did you mean --max-tokens?"),
        ("run --max-tokens lots", "", "whole number"),
        ("run --mode", "", "expected one argument"),
        ("run --post-compact", "", "no flag --post-compact"),
        ("run extra", "", "too many words"),
        ("--max-tokens run", "", "whole number"),
        ("--wrong value run", "", "no flag --wrong"),
        ("run", "{oops", "line 1, column 2"),
        ("run", '{"sections": ["gaol"]}', '"sections" must be'),
    ],
)
def test_a_mangled_line_or_config_still_gives_the_brief_and_names_the_cause(machine, path, line, config, cause):
    machine.write(machine.config, config)
    outcome = machine.run(*line.split(), stdin=machine.payload("SessionStart", path))
    assert outcome.status == 0 and RULE in outcome.context and cause in outcome.json["systemMessage"]
    assert machine.config.read_text("utf-8") == config and cause in machine.run("logs").out


@pytest.mark.parametrize("payload", ["not JSON", "[1]", '{"hook_event_name": "Sess', '{"a":' * 100_000], ids=len)
def test_a_broken_payload_is_reported(machine, payload):
    outcome = machine.run("run", stdin=payload)
    assert outcome.status == 0 and "payload" in outcome.json["systemMessage"]


def test_a_bug_exits_0_and_logs_none_of_the_users_text(machine, path, monkeypatch):
    monkeypatch.setattr(uncompact, "estimate_tokens", lambda *_: {}[RULE])
    assert "a bug in Uncompact" in machine.hook("SessionStart", path).json["systemMessage"]
    assert "KeyError" in machine.run("logs").out and RULE not in machine.run("logs").out


@pytest.mark.parametrize("given", [False, True])
def test_an_open_standard_input_does_not_hang_it(machine, path, given):
    pipe = subprocess.PIPE
    with subprocess.Popen([sys.executable, machine.pyz, "run"], stdin=pipe, stdout=pipe) as process:
        process.stdin.write(machine.payload("SessionStart", path).encode() * given)
        process.stdin.flush()
        assert process.wait(60) == 0 and (b"additionalContext" if given else b"## Project") in process.stdout.read()


def test_strict_mode_refuses_a_manual_compaction_once_and_only_when_rules_would_be_lost(machine, path):
    machine.configure(strict=True, max_tokens=600)
    assert not machine.hook("PreCompact", path, trigger="manual").out
    chat = opened().turn("\n".join(f"Never rename column_{number}." for number in range(90)))
    for _ in range(2):
        crowded = machine.transcript(chat.compact())
        assert not machine.hook("PreCompact", crowded).out
        refusal = machine.hook("PreCompact", crowded, trigger="manual").json
        assert refusal["decision"] == "block" and "Never rename column_" in refusal["reason"]
        assert not machine.hook("PreCompact", crowded, trigger="manual").out


def test_strict_mode_never_blocks_when_it_could_not_remember_having_done_so(machine, path):
    machine.configure(strict=True, max_tokens=20)
    machine.store.mkdir(parents=True)
    assert not machine.hook("PreCompact", path, trigger="manual").out


@pytest.mark.parametrize("kinds", ["CONFIG", "DATA", "CONFIG DATA CACHE"])
def test_where_its_folders_cannot_be_made_the_brief_arrives(machine, path, kinds):
    nowhere = {f"XDG_{kind}_HOME": f"{path}/none" for kind in kinds.split()}
    assert RULE in machine.spawn("run", stdin=machine.payload("SessionStart", path), **nowhere).out


@needs_posix("ulimit")
def test_on_a_full_disk_the_brief_arrives_and_nothing_is_lost(machine, own_cache, path):
    machine.run("pin", "Always lint.")
    limited = ["/bin/sh", "-c", 'ulimit -f 0; exec "$@"', "-", sys.executable, machine.pyz]
    assert machine.pins.name in machine.spawn(command=[*limited, "pin", "Never guess."]).err
    assert machine.spawn(command=[*limited, "run"], stdin=machine.payload("PreCompact", path)).status == 0
    brief = machine.spawn(command=[*limited, "run"], stdin=machine.payload("SessionStart", path)).context
    assert "Always lint." in brief and RULE in brief


def test_output_is_utf8_whatever_the_locale(machine):
    path = machine.transcript(Chat().turn("修复登录。"))
    assert "修复登录。" in machine.spawn("brief", "--transcript", path, PYTHONIOENCODING="cp1252").out


@needs_posix("closed descriptors and /dev/full")
@pytest.mark.parametrize("redirection", [">&-", ">&- 2>&- <&-", "> /dev/full"])
def test_closed_output_exits_0(machine, path, redirection):
    command = ["/bin/sh", "-c", f'exec "$@" {redirection}', "-", sys.executable, uncompact.__file__, "run"]
    outcome = machine.spawn(command=command, stdin=machine.payload("SessionStart", path))
    assert outcome.status == 0 and "Traceback" not in outcome.err


def test_eight_sessions_at_once_each_get_their_own_brief(machine):
    def session(number):
        path = machine.transcript(Chat().turn(f"Paint wall {number}."), f"session-{number}")
        machine.spawn("run", stdin=machine.payload("PreCompact", path))
        return machine.spawn("run", stdin=machine.payload("SessionStart", path)).context

    with ThreadPoolExecutor(8) as pool:
        for number, brief in enumerate(pool.map(session, range(8))):
            assert brief.count("Paint wall") == 1 and f"Paint wall {number}." in brief


def signal_workers(path, number):
    """Signal the processes that read this transcript, and say whether there were any."""
    listing = subprocess.run(["ps", "-Aww", "-o", "pid=,args="], capture_output=True, text=True, check=True).stdout
    workers = [int(line.split()[0]) for line in listing.splitlines() if line.endswith(f"--transcript {path}")]
    for worker in workers:
        with suppress(ProcessLookupError):
            os.kill(worker, number)
    return bool(workers)


@needs_posix("ps and signals")
@pytest.mark.parametrize("fate", ["SIGKILL", "SIGSTOP", "SIGCONT"])
def test_a_killed_hung_or_running_worker_costs_nothing_and_is_gone_in_the_end(machine, fate):
    path = machine.transcript(opened().turn(RULE).filler(1500))
    assert machine.spawn("run", stdin=machine.payload("PreCompact", path)) == (0, "", "")
    signal_workers(path, getattr(signal, fate))
    outcome = machine.spawn("run", stdin=machine.payload("SessionStart", path))
    eventually(lambda: not signal_workers(path, signal.SIGCONT))
    [snapshot] = machine.snapshots.glob("*.md")
    assert RULE in outcome.context and outcome.context in snapshot.read_text("utf-8") and not outcome.err
