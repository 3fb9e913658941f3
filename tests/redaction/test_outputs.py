"""One redaction serves all that is printed or stored, with the user's own patterns too."""

import sqlite3
import zlib
from contextlib import closing, suppress

import pytest
from support.rows import Chat
from support.saved import Saved

SECRET = "plumtree47"
ASKED = "What is the password of the staging database?"
OWN, PATTERN = "ORCHID-4471", r"ORCHID-\d+"


def session(machine):
    return Saved(machine, "first").turn("Replace the cron jobs with a proper queue.")


def stored(machine):
    """All that is in our own files, and what the store holds compressed."""
    files = [*machine.store.parent.rglob("*"), machine.pins]
    contents = [file.read_bytes() for file in files if file.is_file()]
    if machine.store.exists():
        with closing(sqlite3.connect(machine.store)) as database:
            for (data,) in database.execute("SELECT data FROM state WHERE length(data)"):
                with suppress(zlib.error):
                    contents.append(zlib.decompress(data))
    return b"\n".join(contents).decode(errors="replace")


def everywhere(machine, chat, secret, **compact):
    """All that is printed or stored of a session, by where."""
    path, words = chat.save(), f"staging database queue pytest {secret}"
    machine.hook("PreCompact", path, **compact)
    machine.finish_background()
    texts = {event: machine.hook(event, path).out for event in ("SessionStart", "SubagentStart")}
    lines = ["dry-run", "resume first", "sessions", "snapshots", "snapshots show", "audit", "logs", "pin"]
    for line in [*lines, f"recall {words}", f"recall --all {words}", "recall --turn 1"]:
        outcomes = [machine.run(*line.split(), *flags) for flags in ([], ["--json"])]
        assert [outcome.status for outcome in outcomes] == [0, 0], outcomes
        texts[line] = "".join(outcome.out + outcome.err for outcome in outcomes)
    texts["later turns"] = "".join(machine.run("recall", "--turn", turn).out for turn in (2, 3))
    return {**texts, "files": stored(machine)}


def leaks(machine, chat, secret=SECRET, **compact):
    """The places that hold the secret."""
    texts = everywhere(machine, chat, secret, **compact)
    assert "[redacted]" in "".join(texts.values())
    return [place for place, text in texts.items() if secret in text]


WAYS = {
    "answer": lambda chat: chat.answer(ASKED, SECRET),
    "note beside an answer": lambda chat: chat.answer(ASKED, "Other", annotations={ASKED: {"notes": SECRET}}),
    "bare reply": lambda chat: chat.say(ASKED).turn(SECRET),
    "reply in a sentence": lambda chat: chat.say(ASKED).turn(f"It's {SECRET}, and never write it to a file."),
    "reply after an interruption": lambda chat: chat.say(ASKED).interrupt().turn(SECRET),
    "reply in mid-turn": lambda chat: chat.say(ASKED).read("db.py").interject(SECRET),
    "failing check": lambda chat: chat.shell(f"pytest --db-password {SECRET}", "FAILED test_a.py::test_b", 1),
    "passing check": lambda chat: chat.shell(f"pytest --db-password={SECRET}", "3 passed"),
    "check's variable": lambda chat: chat.shell(f"DB_PASSWORD={SECRET} pytest", "FAILED test_a.py::test_b", 1),
    "check still running": lambda chat: chat.start(f"pytest --db-password {SECRET}", "job1"),
    "refused check": lambda chat: chat.refuse("Bash", {"command": f"pytest --db-password {SECRET}"}, "not staging"),
}


@pytest.mark.parametrize("way", WAYS)
def test_a_password_is_neither_printed_nor_stored(machine, way):
    assert leaks(machine, WAYS[way](session(machine))) == []


def test_nor_is_a_reply_whose_question_an_earlier_scan_read(machine):
    chat = session(machine).say(ASKED)
    machine.hook("PreCompact", chat.save())
    assert leaks(machine, chat.turn(SECRET)) == []


def test_nor_is_one_that_compact_was_told(machine):
    told = f"Keep in mind that the password is {SECRET}"
    assert leaks(machine, session(machine), trigger="manual", custom_instructions=told) == []


def test_an_answer_to_another_question_is_kept(machine):
    texts = everywhere(machine, session(machine).say("What is the staging database called?").turn(SECRET), SECRET)
    assert all(SECRET in texts[place] for place in ("SessionStart", "dry-run", "later turns", "files"))


@pytest.mark.parametrize("words", ["continue", "stop", "Use the read replica instead."])
def test_other_words_after_a_question_for_a_password_are_kept(machine, words):
    assert f'"{words}"' in machine.brief(session(machine).say(ASKED).read("db.py").interject(words))


# The user's own patterns

PLACES = {
    "first request": lambda chat: Saved(chat.machine, "first").turn(f"Move the queue of {OWN} to staging."),
    "rule": lambda chat: chat.turn(f"Never bill {OWN} twice."),
    "reply": lambda chat: chat.user("Find the fault.").say(f"The cause is that {OWN} has two queue entries."),
    "answer": lambda chat: chat.answer(f"Is {OWN} on staging?", f"Only {OWN}"),
    "output": lambda chat: chat.shell("cat queue.log", f"queue stalled on {OWN}"),
    "check": lambda chat: chat.shell(f"pytest -k {OWN}", f"FAILED test_a.py::test_b[{OWN}]", 1),
    "todo": lambda chat: chat.todos(**{f"Drain the queue of {OWN}": "pending"}),
    "plan": lambda chat: chat.plan(f"# Move {OWN}\n1. Drain the queue of {OWN}.\n"),
    "commit": lambda chat: chat.committed("3f9c2ab", f"Drain the queue of {OWN}"),
    "file": lambda chat: chat.read(f"queue/{OWN}.md").edit(f"queue/{OWN}.py"),
}


@pytest.mark.parametrize("place", PLACES)
def test_what_the_users_pattern_matches_is_neither_printed_nor_stored(machine, place):
    machine.configure(redact=[PATTERN])
    assert leaks(machine, PLACES[place](session(machine)), OWN) == []


def test_only_the_match_is_hidden(machine):
    machine.configure(redact=[PATTERN, r"(?i)project heron"])
    chat = session(machine).turn(f"Never bill {OWN} for Project Heron twice.")
    assert "Never bill [redacted] for [redacted] twice." in machine.brief(chat)


def test_a_pattern_added_later_covers_what_was_read_and_pinned_before(machine):
    chat = Saved(machine, "first").turn(f"Move the queue of {OWN} to staging.")
    machine.run("pin", f"Never bill {OWN} twice.")
    assert OWN in everywhere(machine, chat, OWN)["SessionStart"]
    machine.configure(redact=[PATTERN])
    assert leaks(machine, chat, OWN) in ([], ["files"])  # what was written before stays until it expires
    assert OWN not in machine.run("snapshots", "show", 2).out


@pytest.mark.parametrize(
    ("patterns", "cause"),
    [([PATTERN, "hunter(2"], "pattern 2"), ([PATTERN, "(hunter)?"], "pattern 2"), ([7, PATTERN], "pattern 1")],
    ids=["unbalanced", "matches nothing at all", "no text"],
)
def test_a_bad_pattern_is_reported_by_its_number_and_the_others_still_work(machine, patterns, cause):
    machine.configure(redact=patterns)
    path = session(machine).turn(f"Never bill {OWN} twice.").save()
    hook, preview = machine.hook("SessionStart", path), machine.run("dry-run")
    assert "Never bill [redacted] twice." in hook.context and "Never bill [redacted] twice." in preview.out
    reports = [machine.run(command).out for command in ("status", "verify-install", "logs")]
    for report in (hook.json["systemMessage"], preview.err, *reports):
        assert cause in report and "redact" in report and "hunter" not in report
    assert preview.status == 1


@pytest.mark.parametrize("pattern", ["hunter(2", "(hunter)?"])
def test_with_a_bad_pattern_nothing_is_uploaded(machine, pattern):
    machine.configure(redact=[pattern], mode="api", api_key="smsk_x")
    assert not machine.run("status", "--json").json["hooks_upload"]


def test_the_users_patterns_cover_the_branch_and_the_map(machine):
    machine.configure(redact=["zephyr"])
    machine.commit({"src/zephyr.py": "", "src/cron.py": ""})
    preview = machine.preview(Chat(branch="zephyr").turn("Move the cron jobs."))
    assert "on branch [redacted]" in preview["text"] and "src/[redacted].py" in preview["related_files"]
    assert "zephyr" not in str(preview)


# While the patterns cannot be read

UNREADABLE = {
    "no JSON": '{"redact": ["ORCHID-[0-9]+"],}',
    "no list": {"redact": {"pattern": PATTERN}},
    "a bad pattern": {"redact": [r"ORCHID-(\d+"]},
    "a mistyped key": {"redacts": [PATTERN]},
}


def use_everything(machine, path):
    """Run each hook and command that may store something of a session, but for its snapshots."""
    for event in ("SubagentStart", "Stop"):
        machine.hook(event, path)
    machine.hook("PreToolUse", path, tool_name="Bash", tool_input={"command": "git push"})
    for line in ("dry-run", "sessions", "recall --all queue", "audit"):
        machine.run(*line.split())


@pytest.mark.parametrize("config", UNREADABLE)
def test_no_words_are_stored_while_the_patterns_cannot_be_read(machine, config):
    machine.write(machine.config, UNREADABLE[config])
    path = session(machine).turn(f"Never push the queue of {OWN}.").save()
    machine.hook("PreCompact", path, trigger="manual", custom_instructions=f"Keep {OWN} in mind.")
    machine.finish_background()
    outcome = machine.hook("SessionStart", path)
    assert "cron jobs" in outcome.context and "config.json" in outcome.json["systemMessage"]
    use_everything(machine, path)
    pin = machine.run("pin", f"Never bill {OWN}.")
    assert pin.status == 1 and "nothing is pinned" in pin.err
    assert [words for words in (OWN, "cron jobs") if words in stored(machine)] == []

    machine.configure(redact=[PATTERN])
    machine.hook("PreCompact", path)
    assert "cron jobs" in stored(machine) and OWN not in stored(machine)


def test_a_fault_in_another_key_does_not_stop_snapshots(machine):
    machine.configure(redact=[PATTERN], max_tokens="plenty")
    machine.hook("PreCompact", session(machine).turn(f"Never bill {OWN} twice.").save())
    assert "Never bill [redacted] twice." in machine.run("snapshots", "show").out


# Once a transcript is deleted

MARK = "zanzibar"


def read_everywhere(machine, chat):
    """Leave all that can be left of a session in the store. Snapshots, which are meant to outlive it, go elsewhere."""
    machine.configure(snapshot_dir=str(machine.folder / "snapshots"))
    path = chat.save()
    machine.hook("SessionStart", path)
    use_everything(machine, path)
    machine.hook("PreCompact", path, trigger="manual", custom_instructions=f"Keep {MARK} in mind.")
    machine.finish_background()
    assert MARK in stored(machine)


@pytest.mark.parametrize("event", ["PreCompact", "SessionStart", "SubagentStart", "Stop"])
def test_no_words_outlive_their_transcript_by_more_than_the_next_hook(machine, event):
    machine.commit({"queue.py": ""})
    other = Saved(machine, "other").turn("Translate the help pages into Welsh.").save()
    machine.hook("SessionStart", other)
    chat = Saved(machine, "first").turn(f"Move the queue to {MARK}.").filler(40).turn(f"Never push to {MARK}.")
    read_everywhere(machine, chat)
    chat.path.unlink()
    machine.hook(event, other)
    assert MARK not in stored(machine) and "Welsh" in stored(machine)


def test_nor_do_those_that_a_fork_took_from_it(machine):
    parent = Saved(machine, "first").turn(f"Never push to {MARK}.").summarise().turn("Port the mailer to the queue.")
    parent.save()
    fork = parent.fork("fork").turn("Port the billing job too.")
    read_everywhere(machine, fork)
    parent.path.unlink()
    assert MARK not in machine.hook("SessionStart", fork.path).context and MARK not in stored(machine)


def test_nor_do_an_earlier_releases_digests_or_what_it_deleted(machine):
    path = session(machine).save()
    machine.hook("SessionStart", path)
    with closing(sqlite3.connect(machine.store, isolation_level=None)) as database:
        database.execute("PRAGMA secure_delete = OFF")
        insert = "INSERT INTO state VALUES (?, ?, 1e12, '{}', ?)"
        database.execute(insert, ("digest", f"{path} 1", zlib.compress(MARK.encode())))
        database.execute(insert, ("scan", "deleted", f"{MARK} ".encode() * 20_000))
        database.execute("DELETE FROM state WHERE key = 'deleted'")
    assert MARK.encode() in machine.store.read_bytes()
    machine.hook("SessionStart", path)
    assert MARK not in stored(machine)
