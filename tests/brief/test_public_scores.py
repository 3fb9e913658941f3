"""Scores on public sessions, which live outside the project in `../shared`. Without them these tests are skipped."""

import gzip
import json
import random
import re
import runpy
import sys

import pytest
from support.machine import ROOT, WINDOWS
from support.rows import opened

SHARED = ROOT.parent / "shared"
pytestmark = pytest.mark.skipif(
    not (SHARED / "score/score.py").exists(), reason="the scoring data is not beside the project"
)


def score(machine, job):
    if WINDOWS:
        pytest.skip("needs POSIX: fork, in the scoring script")
    machine.monkeypatch.chdir(ROOT)
    outcome = machine.spawn(command=[sys.executable, "-B", SHARED / "score/score.py", job])
    assert outcome.status == 0, outcome.err
    return outcome.out


def shares(report):
    return {name.strip(): int(part) / int(whole) for name, part, whole in re.findall(r"([\w ]+) (\d+)/(\d+)", report)}


@pytest.fixture
def sessions(machine):
    """Each public session's labels, by the path where Claude Code would keep it."""
    folder = SHARED / "data/transcripts"
    return {
        machine.write(
            machine.home / ".claude/projects/p" / name[:-3], gzip.decompress((folder / name).read_bytes())
        ): labels
        for name, labels in json.loads((folder / "expected.json").read_bytes()).items()
    }


def test_real_sessions_give_their_goal_task_rules_and_work_and_nothing_that_is_not_the_users(machine):
    report = score(machine, "transcripts")
    share = shares(report)
    assert share["goal"] == share["task"] == share["open_todos"] == 1 and "leaked 0, stale 0, oversize 0" in report
    assert min(share["goal field"], share["task field"]) >= 0.85 and min(share["rules"], share["edited_files"]) >= 0.9


def test_at_real_compactions_a_small_brief_restores_what_the_summary_lost(machine):
    report = score(machine, "restored")
    share = shares(report)
    assert share["restored of what the summary lost"] >= 39 / 44 and share["dead instructions quoted"] <= 0.4
    assert int(re.search(r"(\d+) tokens at a first", report)[1]) <= 1200 and share["task field"] >= 0.75


def test_long_sessions_keep_most_rules_and_facts(machine):
    share = shares(score(machine, "long"))
    assert share["constraints"] >= 0.9 and share["facts"] >= 0.8


def test_no_secret_leaks_and_no_ordinary_sentence_is_damaged(machine):
    assert shares(score(machine, "secrets")) == {"leaked": 0, "damaged": 0}


@pytest.mark.parametrize("job", ["cases", "reports", "truth", "origins", "lost"])
def test_every_known_kind_of_fault_is_absent(machine, job):
    assert re.search(r"\b(\d+) of \1 cases hold", score(machine, job))


def test_the_guard_holds_each_call_that_its_cases_forbid(machine):
    cases = [case for case in runpy.run_path(str(SHARED / "score/guard_cases.py"))["CASES"] if case[3]]
    let_through = []
    for number, (earlier, latest, command, _) in enumerate(cases):
        path = machine.transcript(opened().turn(earlier).user(latest), f"session-{number}")
        if '"deny"' not in machine.hook("PreToolUse", path, tool_name="Bash", tool_input={"command": command}).out:
            let_through.append((earlier, latest))
    assert cases and let_through == []


def test_tokens_are_estimated_closely(machine):
    mean, under = map(float, re.findall(r"([\d.]+)%", score(machine, "tokens")))
    assert mean <= 8 and under <= 25


def test_recall_finds_a_labelled_phrase_from_three_of_its_words(machine, sessions):
    def letters(text):
        return re.sub(r"\W", "", text).lower()

    rng, phrases, file_names = random.Random(0), [], []
    for path, labels in sessions.items():
        lists = (phrase for kind in ("rules", "open_todos", "edited_files") for phrase in labels[kind])
        for phrase in (labels["goal"], labels["task"], *lists):
            words = phrase.split()
            query = [words[index] for index in sorted(rng.sample(range(len(words)), min(3, len(words))))]
            results = machine.run("recall", "--json", "--transcript", path, "--", *query).json["results"]
            is_found = any(letters(phrase) in letters(result["text"]) for result in results[:3])
            (phrases if words[1:] else file_names).append(is_found)
    assert all(sum(hits) >= 0.94 * len(hits) for hits in (phrases, file_names))


@pytest.mark.parametrize(
    ("name", "wanted", "unwanted"),
    [
        ("interactive-rewind-cycle", ["see log", "no new deps", "use c.py instead"], ["ABANDONED", "bashmode"]),
        ("interactive-partial-summary", ["MK_five"], ["being continued"]),
        ("tools-tasks-queue", ["not add dependencies", "Exponential", "MK_task1", "n.ipynb"], ["MK_cmd", "btuejhu9j"]),
        ("plan-mode", ["Add a test step", "approved", "flute.md"], ["Still in plan mode"]),
        ("subagent-parent", ["Never touch db/."], ["MK_subprompt"]),
        ("manual-and-auto", ["NEWPROMPT", "focus on tests"], ["MK_PreCompact"]),
    ],
)
def test_the_pinned_clients_own_rows_give_the_users_words_and_no_others(machine, name, wanted, unwanted):
    brief = machine.brief((SHARED / f"client/recorded/{name}.jsonl").read_bytes())
    assert [phrase for phrase in wanted + unwanted if phrase in brief] == wanted
