"""Listing and resuming sessions, by id or by words, and `--session`."""

import os

import pytest
from support.past import GOAL, NEW, OLD, OTHER_GOAL, RULE, TASK, THIRD, Dated, fails, found, listed, titled
from support.saved import Saved

import uncompact


def test_sessions_lists_this_projects_newest_first(machine, old, new, foreign):
    Saved(machine, "unused").local("model", "opus").save()
    os.utime(old.path, (86_400, 86_400))
    os.utime(new.path, (90_000, 90_000))
    newest, oldest = machine.run("sessions", "--json").json
    assert oldest == {
        "id": OLD,
        "time": "1970-01-02T00:00:00Z",
        "turns": 3,
        "compactions": 1,
        "first_request": GOAL,
        "task": TASK,
        "title": "",
        "branch": "main",
        "client": "claude",
        "parent": "",
    }
    assert (newest["id"], newest["turns"], newest["compactions"]) == (NEW, 1, 0)
    text = machine.run("sessions").out
    assert text.startswith(NEW[:8]) and GOAL in text.partition(OLD[:8])[2] and text.count(OTHER_GOAL) == 1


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


@pytest.mark.parametrize("date", ["2021-03-04", "2023-11-30"])
def test_a_resumed_brief_gives_that_sessions_own_date_and_branch(machine, date):
    machine.commit({"a.py": "pass\n"})
    machine.git("switch", "-qc", "todays-branch")
    chat = Dated(machine, OLD).on("2020-01-01")
    chat.branch = "feature/queue"
    os.utime(chat.turn(GOAL).on(date).user(TASK).edit("mailer.py").save())
    brief = machine.run("resume").out
    assert brief.startswith(f"[Uncompact] From session {OLD}, of {date}, in Claude Code")
    assert "feature/queue" in brief and "todays-branch" not in brief


def test_with_no_sessions_each_command_says_so(machine):
    assert "no session" in machine.run("sessions").out and machine.run("sessions", "--json").json == []
    assert fails(machine.run("resume"), "no earlier session")
    assert "No match" in machine.run("recall", "--all", "mailer").out and found(machine, "--all", "mailer") == []


def test_a_session_is_read_again_only_when_it_has_changed(machine, old, new, monkeypatch):
    machine.run("sessions")
    read, paths = uncompact._scan, []
    monkeypatch.setattr(uncompact, "_scan", lambda context, path: paths.append(path) or read(context, path))
    old.turn("Add a dashboard.").save()
    assert [session["turns"] for session in machine.run("sessions", "--json").json] == [4, 1]
    assert found(machine, "--all", "dashboard") == [(OLD, 4, "Add a dashboard.")] and paths == [str(old.path)]


def test_a_long_first_read_shows_progress_beside_the_json(machine, new, monkeypatch):
    monkeypatch.setattr(uncompact, "PROGRESS_AFTER", -1)
    outcome = machine.run("sessions", "--json")
    assert len(outcome.json) == 2 and "2 of 2" in outcome.err


def test_a_damaged_session_is_named_and_costs_no_other(machine, old):
    machine.write(old.path.with_name("damaged.jsonl"), b"\xffrubbish\n")
    outcome = machine.run("sessions", "--json")
    assert [session["id"] for session in outcome.json] == [OLD] and "damaged.jsonl" in outcome.err
    assert found(machine, "--all", "skip") == [(OLD, 2, RULE)] and RULE in machine.run("resume").out


def test_resume_gives_the_session_before_the_current_one(machine, new, foreign, monkeypatch):
    assert "invoices" in machine.run("resume").out
    monkeypatch.setenv("CLAUDE_CODE_SESSION_ID", NEW)
    brief, data = machine.run("resume").out, machine.run("resume", "--json").json
    assert brief.startswith(f"[Uncompact] From session {OLD}") and RULE in brief and "invoices" not in brief
    assert (data["goal"], data["task"], data["state"], data["text"]) == (GOAL, TASK, "working", brief.rstrip("\n"))


def test_the_command_at_the_end_of_a_resumed_brief_searches_that_session(machine, new, monkeypatch):
    monkeypatch.setenv("CLAUDE_CODE_SESSION_ID", NEW)
    command = machine.spawn("resume", "3f9c").out.splitlines()[-1].split("`")[-2]
    assert RULE in machine.spawn(command=machine.shell(command.replace("WORDS", "skip"))).out


def test_that_command_works_for_a_session_of_another_project(machine, old, foreign):
    command = machine.spawn("resume", "77770000").out.splitlines()[-1].split("`")[-2]
    assert "payroll" in machine.spawn(command=machine.shell(command.replace("WORDS", "audit"))).out


BY_ID = ["resume {}", "dry-run --session {}", "run --session {}", "recall skip --session {}", "audit --session {}"]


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


def test_the_worktrees_of_a_project_share_their_sessions(machine, old, monkeypatch):
    machine.commit({"a.py": "pass\n"})
    worktree = machine.folder / "elsewhere"
    machine.git("worktree", "add", "-q", worktree)
    Saved(machine, NEW, worktree).turn("Speed up the mailer.").save()
    for folder in (machine.project, worktree):
        monkeypatch.chdir(folder)
        assert [session["id"] for session in machine.run("sessions", "--json").json] == [NEW, OLD]
        assert [name for name, _, _ in found(machine, "--confined", "--all", "mailer")] == [OLD, NEW]
        assert "Speed up" in machine.run("resume").out and RULE in machine.run("resume", "3f9c").out
