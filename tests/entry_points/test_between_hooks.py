"""The scan that runs between PreCompact and SessionStart, and what the one hook leaves for the other."""

import json
import os
import signal
import subprocess
import time
from contextlib import suppress

import pytest
from support.machine import WINDOWS, eventually, needs_posix
from support.rows import Chat, opened

import uncompact

RULE, LAST_RULE, TASK = "Never skip a job.", "Never drop the outbox table.", "Port the mailer to the queue."
TOLD = "Keep the retry table in mind."
needs_worker = needs_posix("ps and signals")


def grown(chat):
    """With over 2 MB more."""
    for number in range(120):
        chat.filler(1).shell(f"cat logs/day{number}.txt", "an ordinary line of the log\n" * 400)
    return chat


@pytest.fixture
def chat():
    return grown(opened().turn(RULE)).turn(LAST_RULE).user(TASK).edit("mailer.py")


@pytest.fixture
def path(machine, chat):
    path = machine.transcript(chat)
    assert path.stat().st_size > uncompact.BACKGROUND_FROM
    yield path
    if not WINDOWS:
        send(path, signal.SIGKILL)


def spawn(machine, event, path, **fields):
    outcome = machine.spawn("run", stdin=machine.payload(event, path, **fields))
    assert (outcome.status, outcome.err) == (0, "")
    return outcome


def append(path, chat):
    """Add the new rows as the client does, since a worker may be reading."""
    with open(path, "ab") as file:
        file.write(chat.data()[path.stat().st_size :])


def workers(path):
    """The ids of the processes that scan this transcript."""
    listing = subprocess.run(["ps", "-Aww", "-o", "pid=,args="], capture_output=True, text=True, check=True).stdout
    return [int(line.split()[0]) for line in listing.splitlines() if f"background --transcript {path} " in line]


def send(path, number):
    for worker in workers(path):
        with suppress(ProcessLookupError):
            os.kill(worker, number)


def wait_for_worker(path):
    eventually(lambda: not workers(path))


def snapshots(machine):
    return [file.read_text("utf-8") for file in sorted(machine.snapshots.glob("*.md"))]


def fresh_brief(machine, path):
    return machine.spawn("dry-run", "--transcript", path, XDG_DATA_HOME=str(machine.folder / "unused")).out.rstrip("\n")


FATES = {
    "finished": wait_for_worker,
    "running": lambda path: None,
    "killed": lambda path: send(path, signal.SIGKILL),
    "hung": lambda path: send(path, signal.SIGSTOP),
}


@needs_worker
@pytest.mark.parametrize("fate", FATES)
def test_whatever_becomes_of_the_worker_the_brief_is_whole_and_the_snapshot_is_saved_once(machine, chat, path, fate):
    assert "word for word" in spawn(machine, "PreCompact", path).out
    FATES[fate](path)
    append(path, chat.compact())
    outcome = spawn(machine, "SessionStart", path)
    [snapshot] = snapshots(machine)
    send(path, signal.SIGCONT)
    wait_for_worker(path)
    assert snapshots(machine) == [snapshot]
    assert all(words in text for words in (RULE, LAST_RULE, TASK) for text in (snapshot, outcome.context))
    assert "- Trigger: auto\n- Session: session-1\n" in snapshot
    assert outcome.context == fresh_brief(machine, path) and "Problem" not in outcome.json["systemMessage"]


@needs_worker
def test_the_worker_saves_the_snapshot_and_the_scan_though_no_session_start_comes(machine, path, monkeypatch):
    spawn(machine, "PreCompact", path)
    wait_for_worker(path)
    assert [TASK in snapshot for snapshot in snapshots(machine)] == [True]
    monkeypatch.delattr(uncompact, "_read_from_top")
    assert RULE in machine.hook("SessionStart", path).context


def test_a_second_large_compaction_gives_the_brief_of_a_fresh_scan(machine, chat, path):
    for rule in ("Never log an address.", "Never retry a refund."):
        append(path, grown(chat.turn(rule)))
        spawn(machine, "PreCompact", path)
        append(path, chat.compact())
        brief = spawn(machine, "SessionStart", path).context
        assert rule in brief and brief == fresh_brief(machine, path)
    assert len(snapshots(machine)) == 2


@pytest.fixture
def idle_worker(machine, monkeypatch):
    """A worker seems to start, but does nothing before `finish_background`."""
    monkeypatch.setattr(uncompact, "_detach", lambda *request: machine.detached.append(request) or True)


def test_with_much_new_pre_compact_leaves_the_scan_to_the_worker(machine, path, idle_worker):
    assert "word for word" in machine.hook("PreCompact", path).out
    assert not snapshots(machine)
    machine.finish_background()
    assert len(snapshots(machine)) == 1


def test_with_little_new_in_a_large_file_pre_compact_saves_the_snapshot_itself(machine, chat, path, idle_worker):
    machine.hook("SessionStart", path)
    machine.hook("PreCompact", machine.transcript(chat.turn("Never log an address.")))
    assert "Never log an address." in snapshots(machine)[-1]


@pytest.mark.parametrize("obstacle", ["no process", "no store"])
def test_where_no_worker_can_run_pre_compact_scans_itself(machine, path, monkeypatch, idle_worker, obstacle):
    if obstacle == "no process":
        monkeypatch.setattr(uncompact, "_detach", lambda *_: False)
    else:
        machine.store.mkdir(parents=True)
    machine.hook("PreCompact", path)
    assert len(snapshots(machine)) == 1
    assert LAST_RULE in machine.hook("SessionStart", path).context and len(snapshots(machine)) == 1


def test_strict_mode_scans_before_it_answers(machine, chat, path, idle_worker):
    machine.configure(strict=True, max_tokens=300)
    machine.transcript(chat.turn("\n".join(f"Never rename the column legacy_{number}." for number in range(40))))
    assert machine.hook("PreCompact", path, trigger="manual").json["decision"] == "block"
    machine.hook("PreCompact", machine.transcript(chat, "session-2"))
    assert ["- Session: session-2\n" in snapshot for snapshot in snapshots(machine)] == [True]


# What /compact was told


@needs_worker
@pytest.mark.parametrize("fate", ["finished", "killed"])
def test_what_compact_was_told_is_kept_across_the_background_scan(machine, path, fate):
    spawn(machine, "PreCompact", path, trigger="manual", custom_instructions=TOLD)
    FATES[fate](path)
    assert spawn(machine, "SessionStart", path).context.count(TOLD) == 1
    assert [TOLD in snapshot and "- Trigger: manual" in snapshot for snapshot in snapshots(machine)] == [True]


def test_what_compact_was_told_is_no_task_and_shows_once_when_the_transcript_has_it_too(machine):
    chat = opened().user(TASK).edit("mailer.py")
    path = machine.transcript(chat)
    machine.hook("PreCompact", path, trigger="manual", custom_instructions=TOLD)
    brief = machine.hook("SessionStart", path).context
    assert brief.count(TOLD) == 1 and f'## Current task\n- "{TASK}"' in snapshots(machine)[0]
    machine.hook("PreCompact", machine.transcript(chat.compact().local("compact", TOLD).filler(1)))
    assert machine.hook("SessionStart", path).context.count(TOLD) == 1


def test_what_a_cancelled_compact_was_told_reaches_no_later_brief_and_no_other_session(machine):
    path, other = machine.transcript(opened()), machine.transcript(opened(), "session-2")
    machine.hook("PreCompact", path, trigger="manual", custom_instructions=TOLD)
    assert TOLD not in machine.hook("SessionStart", other).context
    machine.hook("PreCompact", path)
    assert TOLD not in machine.hook("SessionStart", path).context


# A transcript that says nothing

UNREADABLE = {
    "empty": b"",
    "not JSON": b"Dear diary,\nthe queue is late.\n",
    "other rows": (json.dumps({"kind": "utterance", "speaker": "human", "words": TASK}) + "\n").encode() * 3,
    "other messages": Chat().row("human", parts=[TASK]).row("model", parts=["Finished."]).data(),
}


@pytest.mark.parametrize("content", UNREADABLE)
def test_an_empty_or_unknown_transcript_is_said_and_this_sessions_snapshot_stands_in(machine, content):
    machine.hook("PreCompact", machine.transcript(opened().turn(RULE)))
    machine.hook("PreCompact", machine.transcript(opened().turn(LAST_RULE), "session-2"))
    path = machine.transcript(UNREADABLE[content])
    machine.hook("PreCompact", path)
    outcome = machine.hook("SessionStart", path)
    assert RULE in outcome.context and LAST_RULE not in outcome.context and "snapshot" in outcome.context
    assert "Problem" in outcome.json["systemMessage"] and path.name in outcome.json["systemMessage"]
    assert len(snapshots(machine)) == 2


@pytest.mark.parametrize("content", UNREADABLE)
def test_without_a_snapshot_the_model_is_told_that_nothing_was_read(machine, content):
    machine.hook("PreCompact", machine.transcript(opened().turn(RULE), "session-2"))
    outcome = machine.hook("SessionStart", machine.transcript(UNREADABLE[content]))
    assert "Nothing of this session could be read" in outcome.context and RULE not in outcome.context
    assert "Problem" in outcome.json["systemMessage"] and "first request" not in outcome.json["systemMessage"]


def test_snapshots_dated_in_the_future_do_not_push_out_new_ones(machine, monkeypatch):
    now = time.time
    machine.skip_ahead(400 * uncompact.DAY)
    for number in range(5):
        machine.hook("PreCompact", machine.transcript(Chat().turn(f"Paint wall {number}.")))
    monkeypatch.setattr(time, "time", now)
    for number in range(3):
        machine.hook("PreCompact", machine.transcript(Chat().turn(f"Oil hinge {number}.")))
    tasks = [snapshot["task"].strip('"') for snapshot in machine.run("snapshots", "--json").json]
    assert len(tasks) == 5 and tasks[:3] == ["Oil hinge 2.", "Oil hinge 1.", "Oil hinge 0."]
    assert "Oil hinge 2." in machine.hook("SessionStart", machine.transcript(b"")).context
