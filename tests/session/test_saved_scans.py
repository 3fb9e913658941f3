"""Continuing a scan from its saved offset."""

import gzip
import io
import random
import time

import pytest
from support.machine import ROOT
from support.random_rows import random_chat
from support.rows import Chat, opened
from support.saved import Saved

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


def new_reader():
    return uncompact.ClaudeReader("", uncompact.Timeline())


def events_of(data):
    reader = new_reader()
    reader.read(io.BytesIO(data))
    return list(reader.timeline.give_events())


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
    chat.submit("Port the mailer.").blocked("Use the real records.").schedule("c1", "Poll CI.", recurring=False)
    chat.queue("enqueue", "!make").queue("remove").bang("make", "3 passed").fired("Poll CI.").teammate("Half done.")
    chat.channel("Never page me.").shell("make docs").shell("make docs").shell("make docs").skill("fix", "the cart")
    chat.shell("gh pr create", "https://example.org/a/b/pull/7").shell("rg a", "sh: rg: not found", 127)
    data = chat.data()
    fresh = machine.preview(data)
    assert preview_after(machine, data, line_ends(data)) == fresh and starts[-1] == len(data)


@pytest.mark.parametrize("seed", range(25))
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


def test_a_second_window_behind_the_saved_offset_is_honoured(machine):
    chat = opened()
    fork = chat.tip
    first_window = chat.turn("Never skip a job.").tip
    chat.tip = fork
    chat.turn("Paint the shed.").tip = first_window
    data = chat.turn("Oil the gate.").data()
    fresh = machine.preview(data)
    assert preview_after(machine, data, line_ends(data)) == fresh and fresh["constraints"] == ["Never skip a job."]


def test_a_file_that_grows_while_it_is_read_loses_nothing():
    data = opened().turn("Never skip a job.").filler(2).data()

    class Growing(io.BytesIO):
        def readline(self, size):
            line, position = super().readline(size), self.tell()
            self.write(data[self.seek(0, 2) :][:97])
            self.seek(position)
            return line

    reader, file = new_reader(), Growing()
    for _ in range(len(data) // 97 + 5):
        reader.read(file)
    assert list(reader.timeline.give_events()) == events_of(data) != []


@pytest.fixture
def slow_row(monkeypatch):
    """The text of a reply that takes a minute to read, by a clock that otherwise stands still."""
    clock, take_row = [time.monotonic()], uncompact.ClaudeReader.take_row

    def take_slowly(reader, row):
        clock[0] += 60 * ("Thinking at length." in str(row))
        take_row(reader, row)

    monkeypatch.setattr(time, "monotonic", lambda: clock[0])
    monkeypatch.setattr(uncompact.ClaudeReader, "take_row", take_slowly)
    return "Thinking at length."


def test_at_its_deadline_a_hook_gives_what_it_has_and_the_next_reads_on(machine, slow_row):
    chat = opened().user("Never skip a job.").edit("jobs.py").say(slow_row).turn("Paint the shed.")
    first = machine.hook("SessionStart", machine.transcript(chat))
    assert all(kept in first.context for kept in ("cron jobs", "Never skip a job.", "jobs.py", "Only the earlier part"))
    assert "Paint the shed." not in first.context and "only part" in first.json["systemMessage"]
    second = machine.hook("SessionStart", machine.transcript(chat)).context
    assert "Never skip a job." in second and "Paint the shed." in second and "earlier part" not in second


def test_a_deadline_that_passes_on_the_last_row_costs_nothing(machine, slow_row):
    brief = machine.hook("SessionStart", machine.transcript(opened().turn("Paint the shed.", slow_row))).context
    assert "Paint the shed." in brief and "earlier part" not in brief


def test_a_deadline_in_an_earlier_sessions_file_keeps_what_was_read_of_that(machine, slow_row):
    old = Saved(machine, "old").turn("Replace the cron jobs.").turn("Never skip a job.", slow_row).filler(1).summarise()
    old.save()
    brief = machine.hook("SessionStart", old.fork("fork").turn("Paint the shed.").save()).context
    assert "Never skip a job." in brief and "Only the earlier part" in brief and "Paint the shed." not in brief


def test_a_deadline_before_any_words_is_not_called_a_partial_reading(machine, slow_row):
    outcome = machine.hook("SessionStart", machine.transcript(Chat().say(slow_row).turn("Paint the shed.")))
    assert "Nothing of this session could be read" in outcome.context and "own words" not in outcome.context
    assert "not read in time" in outcome.json["systemMessage"]


def test_a_session_that_was_not_all_taken_in_is_not_saved_as_if_it_were(machine, monkeypatch):
    path = machine.transcript(opened().turn("Never skip a job.").turn("Paint the shed."))
    with monkeypatch.context() as patch:
        patch.setattr(uncompact, "FOLD_SECONDS", -60)
        assert "in time" in machine.hook("SessionStart", path).json["systemMessage"]
    assert "Never skip a job." in machine.hook("SessionStart", path).context


def test_the_saved_state_grows_only_by_the_users_words(monkeypatch):
    for name in (
        "KEPT_SENTENCES",
        "THIN_EVERY",
        "MAX_EDITS",
        "MAX_READS",
        "MAX_JOBS",
        "MAX_COMMITS",
        "MAX_COUNTED_COMMANDS",
    ):
        monkeypatch.setattr(uncompact, name, 5)

    def saved_size(turns):
        chat = opened()
        for number in range(100, 100 + turns):
            chat.user(f"Look at part {number}.").read(f"{number}.py").edit(f"{number}.py").start("make", f"j{number}")
            chat.committed(f"abcd{number}", "Fix").shell(f"make part{number}").say(
                f"Part {number} had a fault in its loop."
            )
        saved = uncompact.Session().fold(events_of(chat.data())).save()
        return len(repr(saved)) - len(repr(saved["talk"]["archive"]))

    assert saved_size(120) < 1.1 * saved_size(60)


def test_replies_and_commands_are_redacted_alike_after_any_cut(machine):
    chat = opened().say("The pw is a1B!x9 now.").user("go on").shell("API_TOKEN=made-up-0123456789abcdef make")
    data = chat.say("The pw is c2D!y8 now.").say("Done.").data()
    fresh = machine.preview(data)
    assert preview_after(machine, data, line_ends(data)) == fresh and fresh["text"].count("[redacted]") >= 3
