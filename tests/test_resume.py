"""Continuing a scan from its saved offset."""

import gzip
import io
import random

import pytest
from conftest import ROOT
from random_rows import random_chat
from rows import opened

import uncompact

REAL_SESSIONS = sorted((ROOT.parent / "shared/data/transcripts").glob("*.jsonl.gz"))


@pytest.fixture(autouse=True)
def every_scan_is_saved(monkeypatch):
    monkeypatch.setattr(uncompact, "WORTH_SAVING", 0)


@pytest.fixture
def starts(monkeypatch):
    """The offset at which each reading began."""
    offsets, read = [], uncompact.Reader.read

    def noting_read(reader, *arguments):
        offsets.append(reader.offset)
        return read(reader, *arguments)

    monkeypatch.setattr(uncompact.Reader, "read", noting_read)
    return offsets


def line_ends(data):
    ends = [0]
    for line in data.splitlines(keepends=True):
        ends.append(ends[-1] + len(line))
    return ends[1:]


def preview_after(machine, data, cuts):
    for cut in sorted(cuts):
        machine.hook("SessionStart", machine.transcript(data[:cut]))
    return machine.preview(data)


def test_every_kind_of_state_is_carried_over_every_row(machine, starts):
    chat = opened().goal("all jobs are moved").plan("1. Move them").todos(Move="pending").start("make serve", "job1")
    chat.shell("pytest a.py", "FAILED a.py::test_one", 1).shell("./load a.csv", "", 1).shell("./load -f a.csv")
    chat.queue("enqueue", "Never guess.").queue("enqueue", "Always hum.").queue("remove").queue("popAll")
    chat.delegated("Edit", {"file_path": "/sub.py"}).committed("1a2b3c4", "Move").shell("git stash").read("b.py")
    chat.say("The worker drops its lock too early.").say("Shall I?").user("yes").local("model", "opus")
    data = chat.data()
    fresh = machine.preview(data)
    assert preview_after(machine, data, line_ends(data)) == fresh and starts[-1] == len(data)


@pytest.mark.parametrize("seed", range(12))
def test_continuing_equals_a_fresh_scan_wherever_the_file_is_cut(machine, seed):
    rng = random.Random(seed)
    data = random_chat(rng).filler(1).data()
    fresh, ends = machine.preview(data), line_ends(data)
    assert preview_after(machine, data, [rng.randrange(len(data)), rng.choice(ends), rng.choice(ends) - 1]) == fresh


@pytest.mark.skipif(not REAL_SESSIONS, reason="the public sessions are not beside the project")
@pytest.mark.parametrize("path", REAL_SESSIONS, ids=lambda path: path.name.partition(".")[0])
def test_so_it_does_in_real_sessions(machine, starts, path):
    data = gzip.decompress(path.read_bytes())
    fresh, cuts = machine.preview(data), random.Random(path.name).sample(line_ends(data), 4)
    assert preview_after(machine, data, cuts) == fresh and fresh["task"] and max(cuts) in starts


def test_only_the_new_rows_are_read(machine, starts):
    chat = opened().turn("Never skip a job.").filler(3)
    machine.hook("PreCompact", machine.transcript(chat))
    size = len(chat.data())
    brief = machine.hook("SessionStart", machine.transcript(chat.turn("Paint the shed."))).context
    assert starts == [0, size] and "Never skip a job." in brief and "Paint the shed." in brief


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
    brief = machine.hook("SessionStart", machine.transcript(chat.turn("Paint the shed."))).context
    assert "Paint the shed." in brief and "Never skip" not in brief


def test_a_file_that_grows_while_it_is_read_loses_nothing():
    data = opened().turn("Never skip a job.").filler(2).data()

    class Growing(io.BytesIO):
        def readline(self, size):
            line, position = super().readline(size), self.tell()
            self.write(data[self.seek(0, 2) :][:97])
            self.seek(position)
            return line

    reader, whole, file = uncompact.Reader(), uncompact.Reader(), Growing()
    whole.read(io.BytesIO(data))
    for _ in range(len(data) // 97 + 5):
        reader.read(file)
    assert reader.moments == whole.moments != []


def test_at_its_deadline_a_hook_gives_what_it_has_and_the_next_reads_on(machine, monkeypatch):
    monkeypatch.setattr(uncompact, "HOOK_SECONDS", 0)
    path = machine.transcript(opened().call("Read", {}, "x" * 1_500_000).turn("Paint the shed."))
    first = machine.hook("SessionStart", path)
    assert "cron jobs" in first.context and "Paint the shed." not in first.context
    assert "Only the earlier part" in first.context and "part" in first.json["systemMessage"]
    assert "Paint the shed." in machine.hook("SessionStart", path).context


def test_the_saved_state_does_not_grow_with_the_session(monkeypatch):
    for name in ("KEPT_SENTENCES", "THIN_EVERY", "MAX_EDITS", "MAX_READS", "MAX_JOBS", "MAX_COMMITS"):
        monkeypatch.setattr(uncompact, name, 5)

    def saved_size(turns):
        chat, reader = opened(), uncompact.Reader()
        for number in range(100, 100 + turns):
            chat.user(f"Look at part {number}.").read(f"{number}.py").edit(f"{number}.py").start("make", f"j{number}")
            chat.committed(f"abcd{number}", "Fix").say(f"Part {number} had a fault in its loop.")
        reader.read(io.BytesIO(chat.data()))
        return len(repr(uncompact.Session().fold(reader.moments).save()))

    assert saved_size(120) < 1.1 * saved_size(60)


def test_a_reply_that_redaction_lengthens_is_no_finding_after_any_cut(machine):
    finding = "The worker loses its retry count at each fork."
    data = opened().user("Port the mailer.").say(finding).say("The pw is a1B!x9 now.").say("Done.").data()
    assert finding in preview_after(machine, data, line_ends(data))["text"]
