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


def test_transcripts(machine):
    report = score(machine, "transcripts")
    share = shares(report)
    assert share["goal"] == share["task"] == share["open_todos"] == 1 and "leaked 0, stale 0, oversize 0" in report
    assert min(share["goal field"], share["task field"]) >= 0.85 and min(share["rules"], share["edited_files"]) >= 0.9


def test_compactions(machine):
    share = shares(score(machine, "compactions"))
    assert share["task"] == 1 and share["task field"] >= 0.75
    assert share["rules"] >= 0.95 and share["facts"] >= 0.93 and share["lost by the summary"] >= 0.88
    assert share["dead called a rule"] <= 0.1 and share["live called a rule"] >= 0.12


def test_secrets(machine):
    share = shares(score(machine, "secrets"))
    assert share["leaked"] <= 0.1 and share["damaged"] <= 0.1


@pytest.mark.parametrize("job", ["cases", "reports", "truth", "origins"])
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


def test_tokens(machine):
    mean, under = map(float, re.findall(r"([\d.]+)%", score(machine, "tokens")))
    assert mean <= 8 and under <= 25


def test_recall_finds_a_labelled_phrase_from_three_of_its_words(machine, sessions):
    def letters(text):
        return re.sub(r"\W", "", text).lower()

    rng, found = random.Random(0), []
    for path, labels in sessions.items():
        for phrase in [
            labels["goal"],
            labels["task"],
            *labels["rules"],
            *labels["open_todos"],
            *labels["edited_files"],
        ]:
            words = phrase.split()
            query = [words[index] for index in sorted(rng.sample(range(len(words)), min(3, len(words))))]
            results = machine.run("recall", "--json", "--transcript", path, "--", *query).json["results"]
            found.append((len(words) > 1, any(letters(phrase) in letters(result["text"]) for result in results[:3])))
    for kind, hits in (
        ("phrases", [hit for many, hit in found if many]),
        ("file names", [hit for many, hit in found if not many]),
    ):
        print(f"{kind}: {sum(hits)} of {len(hits)}")
        assert sum(hits) >= 0.95 * len(hits)


def test_briefs_are_mostly_fact(machine, sessions):
    totals = machine.run("audit", "--all", "--json").json["totals"]
    print(totals)
    assert totals["sessions"] == len(sessions) and totals["fact_share"] > 0.8


@pytest.mark.parametrize(
    ("name", "wanted", "unwanted"),
    [
        (
            "interactive-rewind-cycle",
            ["replacement prompt", "no new deps", "use c.py instead"],
            ["ABANDONED", "bashmode"],
        ),
        ("interactive-partial-summary", ["MK_one", "MK_three", "MK_five"], ["being continued"]),
        (
            "tools-tasks-queue",
            ["do not add dependencies", "Exponential", "MK_task1", "n.ipynb"],
            ["MK_cmd", "btuejhu9j"],
        ),
        ("plan-mode", ["Add a test step", "approved", "MK_plan"], ["Still in plan mode"]),
        ("subagent-parent", ["Never touch db/."], ["MK_subprompt"]),
        ("manual-and-auto", ["NEWPROMPT", "focus on tests"], ["MK_PreCompact"]),
    ],
)
def test_recorded_sessions_of_the_pinned_client(machine, name, wanted, unwanted):
    brief = machine.brief((SHARED / f"client/recorded/{name}.jsonl").read_bytes())
    assert [phrase for phrase in wanted + unwanted if phrase in brief] == wanted
