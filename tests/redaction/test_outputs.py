"""One redaction serves all that is printed or stored, with the user's own patterns too."""

import sqlite3
import zlib
from contextlib import closing

import pytest
from support.briefs import compaction, stored, summariser_stops
from support.rows import Chat
from support.saved import Saved

SECRET = "plumtree47"
ASKED = "What is the password of the staging database?"
OWN, PATTERN = "ORCHID-4471", r"ORCHID-\d+"


def session(machine):
    return Saved(machine, "first").turn("Replace the cron jobs with a proper queue.")


def everywhere(machine, chat, secret, **compact):
    """All that is printed or stored of a session, by where."""
    path, words = chat.save(), f"staging database queue pytest {secret}"
    machine.hook("PreCompact", path, **compact)
    machine.finish_background()
    summariser_stops(machine, path, f"Keep in mind that the password is {secret}")
    texts = {"files between the hooks": stored(machine)}
    texts.update({event: machine.hook(event, path).out for event in ("SessionStart", "SubagentStart")})
    lines = "dry-run,resume first,sessions,snapshots,snapshots show,audit,logs,pin,rules,learn,recall --turn 1"
    for line in [*lines.split(","), f"recall {words}", f"recall --all {words}"]:
        outcomes = [machine.run(*line.split(), *flags) for flags in ([], ["--json"])]
        assert [outcome.status for outcome in outcomes] == [0, 0], outcomes
        texts[line] = "".join(outcome.out + outcome.err for outcome in outcomes)
    texts["later turns"] = "".join(machine.run("recall", "--turn", turn).out for turn in (2, 3))
    return {**texts, "files": stored(machine)}


def leaks(machine, chat, secret=SECRET, **compact):
    """The places that hold the secret."""
    texts = everywhere(machine, chat, secret, **compact)
    assert any("[redacted]" in text for place, text in texts.items() if "between" not in place)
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
    "check before a later request": lambda chat: chat.shell(f"make site DB_PASSWORD={SECRET}").filler(1),
    "error of use": lambda chat: chat.shell("make db", f"unknown option --password={SECRET}", 2).shell("make all"),
}


@pytest.mark.parametrize("way", WAYS)
def test_a_password_is_neither_printed_nor_stored(machine, way):
    assert leaks(machine, WAYS[way](session(machine))) == []


@pytest.mark.parametrize(
    "text",
    [
        f"the password is {SECRET}",
        f"postgres://me:{SECRET}@db.example/shop",
        f"Password:\n\n{SECRET}",
        f"- name: DB_PASSWORD\n  value: {SECRET}",
        f"| User | Password |\n|---|---|\n| bob | {SECRET} |",
        "-----BEGIN PRIVATE" + f" KEY-----\n{SECRET * 3}\n-----END PRIVATE KEY-----",
    ],
)
def test_nor_is_one_in_any_text_that_the_brief_quotes(machine, text):
    chat = session(machine).turn(f"Never share this:\n{text}", f"Next steps:\n{text}").user(text).plan(text)
    chat.call("TodoWrite", {"todos": [{"content": text, "status": "pending"}]}).shell("make db", text, 1)
    command = f"send '\n{text}\n'"
    chat.refuse("Bash", {"command": command}, text).start(command, "job1").say(text).user("yes")
    machine.run("pin", text)
    assert leaks(machine, chat) == []


@pytest.mark.parametrize(
    "form", ["-----BEGIN PRIVATE" + " KEY-----\n{}-----END PRIVATE KEY-----", "User|Password\n-|-\n{}"]
)
def test_nor_is_one_whose_name_is_above_the_lines_of_output_that_are_quoted(machine, form):
    lines = f"{'bob|' * ('|' in form)}{SECRET}{'ab' * 9}\n" * 12
    assert leaks(machine, session(machine).shell("make keys", form.format(lines), 1)) == []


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
    machine.configure(redact=[PATTERN, "dacte", ""], redacts=[r"(?i)project heron"])  # a misspelt key counts too
    chat = session(machine).turn(f"Never bill {OWN} for Project Heron twice.")
    assert "Never bill [redacted] for [redacted] twice." in compaction(machine, chat).context


def test_a_pattern_added_later_covers_what_was_read_and_pinned_before(machine):
    chat = Saved(machine, "first").turn(f"Move the queue of {OWN} to staging.")
    machine.run("pin", f"Never bill {OWN} twice.")
    assert OWN in everywhere(machine, chat, OWN)["SessionStart"]
    machine.configure(redact=[PATTERN])
    assert leaks(machine, chat, OWN) == ["files between the hooks", "files"]  # the pin and the first snapshot
    assert OWN not in machine.run("snapshots", "show", 2).out


@pytest.mark.parametrize(
    ("patterns", "cause"),
    [([PATTERN, bad], "pattern 2") for bad in ("hunter(2", "(hunter)?", "hunter{99999999999}", r"\b")]
    + [([7, PATTERN], "pattern 1")],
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
    preview = machine.preview(Chat(branch="zephyr").turn("Move the cron jobs.").committed("3f9c2ab", "Move"))
    assert "src/[redacted].py" in preview["related_files"]
    assert "on [redacted]" in preview["text"] and "zephyr" not in str(preview)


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
    for line in ("dry-run", "sessions", "recall --all queue", "audit", "rules", "learn", "resume first"):
        machine.run(*line.split())


@pytest.mark.parametrize("config", UNREADABLE)
def test_no_words_are_stored_while_the_patterns_cannot_be_read(machine, config):
    machine.write(machine.config, UNREADABLE[config])
    path = session(machine).turn(f"Never push the queue of {OWN}.").save()
    machine.hook("PreCompact", path, trigger="manual", custom_instructions=f"Keep {OWN} in mind.")
    machine.finish_background()
    summariser_stops(machine, path, f"The cron jobs are of {OWN}.")
    between, outcome = stored(machine), machine.hook("SessionStart", path)
    assert "cron jobs" in outcome.context and "config.json" in outcome.json["systemMessage"]
    use_everything(machine, path)
    pin = machine.run("pin", f"Never bill {OWN}.")
    assert pin.status == 1 and "nothing is pinned" in pin.err
    assert [words for words in (OWN, "cron jobs") if words in between + stored(machine)] == []

    machine.configure(redact=[PATTERN])
    machine.hook("SessionStart", path)
    assert "cron jobs" in stored(machine) and OWN not in stored(machine)


def test_a_fault_in_another_key_does_not_stop_snapshots(machine):
    machine.configure(redact=[PATTERN], max_tokens="plenty")
    compaction(machine, session(machine).turn(f"Never bill {OWN} twice."))
    assert "Never bill [redacted] twice." in machine.run("snapshots", "show").out


# What stays in the store


def test_no_other_hook_or_command_stores_the_users_words(machine):
    machine.configure(guard=True)
    use_everything(machine, session(machine).turn("Never push to zanzibar.").user("Port the mailer.").save())
    assert machine.store.exists() and not any(word in stored(machine) for word in ("cron", "zanzibar", "mailer"))


@pytest.mark.parametrize("kind", ["scan", "overview", "digest", "learn", "compaction"])
def test_what_an_earlier_release_kept_there_or_had_deleted_is_gone_after_a_brief(machine, kind):
    compaction(machine, session(machine))
    packed = zlib.compress(b"zanzibar")
    with closing(sqlite3.connect(machine.store, isolation_level=None)) as database:
        database.execute("PRAGMA secure_delete = OFF")
        for key, data in (("kept", packed), ("deleted", b"zanzibar " * 20_000)):
            database.execute("INSERT INTO state VALUES (?, ?, 1e12, '\"zanzibar\"', ?)", (kind, key, data))
        database.execute("DELETE FROM state WHERE key = 'deleted'")
    compaction(machine, session(machine))
    assert "zanzibar" not in stored(machine) and packed not in machine.store.read_bytes()
