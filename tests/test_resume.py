"""Continuing a scan from its saved offset."""

import io
import random

import pytest
from rows import opened
from test_brief import random_chat

import uncompact


@pytest.mark.parametrize("seed", range(120))
def test_continuing_equals_a_fresh_scan_wherever_the_file_is_cut(machine, seed):
    rng = random.Random(seed)
    data = random_chat(rng).filler(1).data()
    fresh = machine.preview(data)
    ends = [index + 1 for index, byte in enumerate(data) if byte == 10]
    for cut in sorted(rng.choice([rng.randrange(len(data)), rng.choice(ends), rng.choice(ends) - 1]) for _ in range(3)):
        machine.hook("SessionStart", machine.transcript(data[:cut]))
    assert machine.preview(data) == fresh


def test_only_the_new_rows_are_read(machine, monkeypatch):
    chat = opened().turn("Never skip a job.").filler(40)
    machine.hook("PreCompact", machine.transcript(chat))
    starts, read = [], uncompact.Reader.read
    monkeypatch.setattr(uncompact.Reader, "read", lambda self, *rest: starts.append(self.offset) or read(self, *rest))
    size = len(chat.data())
    brief = machine.hook("SessionStart", machine.transcript(chat.turn("Paint the shed."))).context
    assert starts == [size] and "Never skip a job." in brief and "Paint the shed." in brief


@pytest.mark.parametrize("after", [opened().turn("Never drop a job.").filler(9), opened().turn("Never drop a job.")])
def test_a_replaced_or_shortened_file_is_noticed(machine, after):
    machine.hook("PreCompact", machine.transcript(opened().turn("Never skip a job.").filler(9)))
    brief = machine.hook("SessionStart", machine.transcript(after)).context
    assert "Never drop a job." in brief and "Never skip" not in brief


def test_a_rewind_behind_the_saved_offset_is_honoured(machine):
    chat = opened()
    fork = chat.tip
    machine.hook("PreCompact", machine.transcript(chat.turn("Never skip a job.")))
    chat.tip = fork
    assert "Never skip" not in machine.hook("SessionStart", machine.transcript(chat.turn("Paint the shed."))).context


def test_a_file_that_grows_while_it_is_read_loses_nothing():
    data = opened().turn("Never skip a job.").filler(2).data()

    class Growing(io.BytesIO):
        def readline(self, size):
            line, position = super().readline(size), self.tell()
            self.write(data[self.seek(0, 2) :][:97])
            self.seek(position)
            return line

    reader, whole = uncompact.Reader(Growing()), uncompact.Reader(io.BytesIO(data))
    whole.read()
    for _ in range(len(data) // 97 + 5):
        reader.read()
    assert reader.events == whole.events


def test_at_its_deadline_a_hook_gives_what_it_has_and_the_next_reads_on(machine, monkeypatch):
    monkeypatch.setattr(uncompact, "HOOK_SECONDS", 0)
    path = machine.transcript(opened().call("Read", {}, "x" * 1_500_000).turn("Paint the shed."))
    first = machine.hook("SessionStart", path)
    assert (
        "cron jobs" in first.context
        and "Only the earlier part" in first.context
        and "part" in first.json["systemMessage"]
    )
    assert "Paint the shed." in machine.hook("SessionStart", path).context


def test_saved_state_is_bounded(machine):
    chat = opened()
    for number in range(3000):
        chat.turn(f"Look at part {number}. Never rename thing{number}.").edit(f"{number}.py")
    path = machine.transcript(chat)
    assert "cron jobs" in machine.hook("SessionStart", path).context
    session, _ = uncompact._scan(str(path), uncompact.Store(usable=False))
    assert len(session.notes) <= 1000 and len(session.messages) <= 200 and len(session.edits) <= 500
    assert len(session.notes) + session.dropped_notes == 3000
