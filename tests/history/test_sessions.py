"""Listing and resuming sessions, by id or by words, and `--session`."""

import os
import re

import pytest
from support.machine import eventually
from support.past import (
    GOAL,
    NEW,
    OLD,
    OTHER_GOAL,
    RULE,
    TASK,
    THIRD,
    Dated,
    fails,
    found,
    listed,
    slash,
    titled,
    to_model,
)
from support.saved import Saved

import uncompact


def test_sessions_are_dated_and_ordered_by_their_rows_and_not_by_their_files(machine, foreign):
    first = Dated(machine, OLD).on("2021-03-04").turn(GOAL).summarise().on("2021-03-09").turn(TASK)
    os.utime(Dated(machine, NEW).on("2021-04-01").turn(OTHER_GOAL).save(), (1, 1))
    os.utime(first.save())
    Saved(machine, "unused").local("model", "opus").save()
    newest, oldest = machine.run("sessions", "--json").json
    facts = {"id": OLD, "time": first.rows[-1]["timestamp"].replace(".000", ""), "turns": 2, "compactions": 1}
    texts = {"first_request": GOAL, "task": TASK, "title": "", "branch": "main", "client": "claude", "parent": ""}
    assert oldest == {**facts, **texts} and newest["id"] == NEW
    dates = re.findall(r"(?m)^(\w+) +(\S+) ", machine.run("sessions").out)
    assert dates == [(NEW[:8], "2021-04-01"), (OLD[:8], "2021-03-09")]
    assert machine.run("resume").out.startswith(f"[Uncompact] From session {NEW}, of 2021-04-01, in Claude Code")


def test_sessions_that_began_alike_are_told_apart(machine):
    first = Saved(machine, OLD).skill("standup").shell("git log").say("Ready.").turn(GOAL).summarise()
    second = first.fork(NEW)
    second.branch = "feature/mail"
    titled(first, "Queue work").save()
    titled(titled(second.turn(TASK), "A first name"), "Mail work").save()

    fields = ("title", "task", "branch", "parent")
    assert [[session[field] for field in fields] for session in machine.run("sessions", "--json").json] == [
        ["Mail work", TASK, "feature/mail", OLD],
        ["Queue work", GOAL, "main", ""],
    ]
    head, *rest = machine.run("sessions").out.splitlines()[:4]
    assert head.endswith(f"on feature/mail, from {OLD[:8]}")
    assert rest == ["    Title:  Mail work", "    First:  /standup", f"    Latest: {TASK}"]


def test_a_list_shows_no_secret(machine):
    machine.configure(redact=["falcon-\\d+"])
    chat = Saved(machine, OLD)
    chat.branch = "fix/falcon-77"
    titled(chat.turn("Move falcon-77 to the queue.").turn("Now restart falcon-77 for me."), "On falcon-77").save()
    for flags in ([], ["--json"]):
        text = machine.run("sessions", *flags).out
        assert "Now restart" in text and "falcon-77" not in text


@pytest.mark.parametrize(
    ("words", "wanted"),
    [
        ("mailer", [NEW, OLD]),
        ("REDIS cron", [OLD]),
        ("redis invoices", []),
        ("payroll", []),
        ("aardvark", [NEW]),
        ("连接池", [NEW]),
        ("3f9c", [OLD]),
        ("3f9", [NEW, OLD]),
    ],
)
def test_sessions_are_found_by_all_the_words_a_title_or_an_id(machine, new, foreign, words, wanted):
    titled(new.turn("数据库连接池太小了。"), "Aardvark").save()
    assert listed(machine, *words.split()) == wanted


def test_the_users_words_count_before_the_models_and_a_commands_output_not_at_all(machine, old):
    Saved(machine, NEW).turn(OTHER_GOAL, "Redis holds them.").save()
    Saved(machine, THIRD).user("Look at the log.").shell("cat log", "redis is down").save()
    assert listed(machine, "redis") == [OLD, NEW]
    assert machine.run("resume", "redis", "--json").json["goal"] == GOAL


def test_resume_by_words_takes_the_newest_match_but_never_the_current_session(machine, new, monkeypatch):
    assert machine.run("resume", "the", "mailer", "--json").json["goal"] == OTHER_GOAL
    monkeypatch.setenv("CLAUDE_CODE_SESSION_ID", NEW)
    assert machine.run("resume", "the", "mailer", "--json").json["goal"] == GOAL
    assert fails(machine.run("resume", "zeppelin"), '"zeppelin"', "sessions`")


def test_a_title_finds_the_session_that_has_it_before_a_renamed_fork(machine):
    parent = titled(Saved(machine, OLD).turn(GOAL), "aardvark")
    parent.save()
    fork = titled(parent.copy(NEW, parent.rows[:-1]), "aardvark").turn(TASK)  # the client copies the title
    titled(fork, "basilisk").save()
    assert machine.run("resume", "aardvark").out.startswith(f"[Uncompact] From session {OLD}")


@pytest.mark.parametrize("word", ["db", "404"])
def test_a_word_that_only_starts_the_id_of_another_projects_session_is_still_a_word(machine, word):
    request = f"Repair the {word} page of the shop."
    Saved(machine, OLD).turn(request).save()
    Saved(machine, f"{word}77777-cccc", machine.folder / "other").turn("Audit the payroll.").save()
    assert listed(machine, word) == [OLD]
    assert machine.run("resume", word, "--json").json["goal"] == request


def test_a_bare_resume_passes_over_sessions_in_which_the_model_never_replied(machine, old):
    Saved(machine, NEW).user(OTHER_GOAL).interrupt().save()
    Saved(machine, THIRD).local("model", "opus").save()
    assert machine.run("resume", "--json").json["goal"] == GOAL
    assert OTHER_GOAL in machine.run("resume", NEW).out


def test_with_no_sessions_each_command_says_so(machine):
    assert "no session" in machine.run("sessions").out and machine.run("sessions", "--json").json == []
    assert fails(machine.run("resume"), "no earlier session")
    assert "No match" in machine.run("recall", "--all", "mailer").out and found(machine, "--all", "mailer") == []


@pytest.mark.parametrize("line", ["sessions", "learn", "recall --all mailer", "audit --all"])
def test_slow_work_shows_its_progress_beside_the_json(machine, new, monkeypatch, line):
    read, shown = uncompact.read_lines, []

    def read_slowly(*arguments, **options):
        eventually(lambda: shown or shown.extend(filter(None, [machine.capsys.readouterr().err])))
        return read(*arguments, **options)

    monkeypatch.setattr(uncompact, "read_lines", read_slowly)
    assert machine.run(*line.split(), "--json").json and "1 of 2" in shown[0]


@pytest.mark.parametrize("line", ["sessions", "learn", "resume"])
def test_a_damaged_session_is_named_and_costs_no_other(machine, old, line):
    machine.write(old.path.with_name("damaged.jsonl"), b"\xffrubbish\n")
    outcome = machine.run(line)
    assert GOAL in outcome.out and "damaged.jsonl" in outcome.err and found(machine, "--all", "skip")


def test_resume_gives_the_session_before_the_current_one(machine, new, foreign, monkeypatch):
    assert "invoices" in machine.run("resume").out
    monkeypatch.setenv("CLAUDE_CODE_SESSION_ID", NEW)
    brief, data = machine.run("resume").out, machine.run("resume", "--json").json
    assert brief.startswith(f"[Uncompact] From session {OLD}") and RULE in brief and "invoices" not in brief
    assert (data["goal"], data["task"], data["state"], data["text"]) == (GOAL, TASK, "working", brief.rstrip("\n"))


@pytest.mark.parametrize(("start", "words"), [("3f9c", TASK), ("7777", "payroll")], ids=["ours", "another project's"])
def test_the_command_at_the_end_of_a_resumed_brief_searches_that_session(machine, new, foreign, start, words):
    command = machine.spawn("resume", start).out.splitlines()[-1].split("`")[-2].replace("WORDS", "mailer")
    assert words in machine.spawn(command=machine.shell(command), CLAUDE_CODE_SESSION_ID=NEW).out


def switch(machine, _):
    machine.git("switch", "-qc", "hotfix")


def commit_twice(machine, _):
    for number in range(2):
        machine.commit({"a.py": str(number)})


def follow_a_switch(machine, chat):
    switch(machine, chat)
    chat.shell("git switch -c hotfix", "Switched to a new branch 'hotfix'")


@pytest.mark.parametrize(
    ("change", "news"),
    [
        (lambda *_: None, ""),
        (follow_a_switch, ""),
        (switch, "branch main.* now on hotfix"),
        (commit_twice, "2 commits newer"),
        (lambda machine, _: (machine.project / "web").rmdir(), "web, is gone"),
    ],
)
def test_resume_says_what_has_changed_since_the_session_and_nothing_else(machine, fresh, monkeypatch, change, news):
    with monkeypatch.context() as earlier:
        earlier.setenv("GIT_COMMITTER_DATE", "2021-03-01T12:00:00Z")
        machine.commit({"a.py": "pass\n"})
    (machine.project / "web").mkdir()
    chat = Dated(machine, OLD, machine.project / "web").on("2021-03-04").turn(GOAL)
    change(machine, chat)
    os.utime(chat.save())
    for brief in (machine.run("resume").out, to_model(slash(machine, fresh, "resume"))):
        header = brief.splitlines()[0]
        assert re.search(news, header) and len(re.findall("now on|newer|gone", header)) == bool(news)


BY_ID = ["resume {}", "brief --session {}", "run --session {}", "recall skip --session {}", "audit --session {}"]


@pytest.mark.parametrize("line", [*BY_ID, "unpin --turn 2 --session {}"])
@pytest.mark.parametrize("flags", [[], ["--json"]], ids=["text", "json"])
def test_the_start_of_an_id_picks_a_session_over_the_current_one(machine, new, monkeypatch, line, flags):
    monkeypatch.setenv("CLAUDE_CODE_SESSION_ID", NEW)
    outcome = machine.run(*line.format("3F9C").split(), *flags)
    assert outcome.status == 0 and RULE in outcome.out and "invoices" not in outcome.out
    assert not flags or outcome.json


@pytest.mark.parametrize("line", [line for line in BY_ID if not line.startswith("run")])
def test_an_ambiguous_id_lists_the_matches_and_an_unknown_one_says_where_to_look(machine, new, line):
    assert fails(machine.run(*line.format("3f9").split()), OLD, NEW)
    assert fails(machine.run(*line.format("beef").split(), "--json"), " sessions` lists them")


@pytest.mark.parametrize("flags", ["--all --turn 2", "--all --session 3f9c", "--session 3f9c --transcript a.jsonl"])
def test_flags_that_disagree_about_the_session_are_refused(machine, old, flags):
    assert fails(machine.run("recall", "mailer", *flags.split()), "--session")
