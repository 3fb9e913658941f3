"""Replays the calls that ran in the shared sessions, and counts those that the guard would have held.

A hold counts once for a request, a branch and a target, as it does in use. Pins and instruction files play no part.
Run it as `python tests/tools/replay_guard.py`. It needs `grep`, and the scoring data in `../shared`.
It exits with 1 if too many calls are held, or if the hook's shell test would let a watched call by.
"""

import argparse
import gzip
import json
import os
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[2]
sys.path.insert(0, str(ROOT))

import uncompact  # noqa: E402

SHARED = ROOT.parent / "shared/data"
HELD_AT_MOST_ONE_IN = {"shell calls": 8, "edits": 50}


class Call(NamedTuple):
    tool: str
    subject: str  # the shell line, or the edited path
    kind: str  # "shell calls", or "edits" if it does no more than edit, by any tool; empty if it is not watched
    limit: str  # the first quote for which it is held; empty if it is not held


def find_call(fact):
    """The tool and subject of the model's call that a fact records, if any."""
    if isinstance(fact, uncompact.Ran) and fact.runner == "model":
        return "Bash", fact.line
    if isinstance(fact, uncompact.FileEdited):
        return "Edit", fact.path
    return None


def list_statements(session):
    messages = [message for message in session.talk.list_whole_messages() if message.how != uncompact.HANDOVER]
    return [statement for message in messages for statement in uncompact._list_said_statements(message, ())]


def judge_call(tool, subject, session, holds):
    """What the guard makes of a call. Its holds are added to `holds`."""
    attempts = uncompact._list_attempts(tool, subject, session.folder, session.folder)
    if not attempts:
        return Call(tool, subject, "", "")
    statements, reason = list_statements(session), ""
    for attempt in attempts:
        findings = uncompact._find_words_about(attempt, statements, session, session.folder)
        limits = tuple(finding.line for finding in findings if finding.is_limit)
        hold = (session.talk.prompt_at, session.branch, attempt, limits)
        if limits and hold not in holds:
            holds.add(hold)
            reason = reason or f"{attempt.action}: {limits[0]}"
    only_edits = all(attempt.action == "edit" for attempt in attempts)
    return Call(tool, subject, "edits" if only_edits else "shell calls", reason)


def replay(archive):
    with tempfile.TemporaryDirectory() as folder:
        transcript = Path(folder, archive.stem)
        transcript.write_bytes(gzip.decompress(archive.read_bytes()))
        events = uncompact._read_events(str(transcript), uncompact._is_for_the_brief)
    session, holds = uncompact.Session(), set()
    for event in events:
        if call := find_call(event.fact):
            yield judge_call(*call, session, holds)
        session.fold([event])


def find_starters(lines):
    """Those shell lines for which the hook's shell test starts Python."""
    members = "".join(f'"command":{json.dumps(line, ensure_ascii=False)}\n' for line in lines)
    done = subprocess.run(
        ["grep", "-aEn", uncompact._build_prefilter()],
        input=members.encode("utf-8", "replace"),
        stdout=subprocess.PIPE,
        env={**os.environ, "LC_ALL": "C"},
        check=True,
    )
    return {lines[int(match.partition(b":")[0]) - 1] for match in done.stdout.splitlines()}


def report_holds(calls):
    """Print the share of watched calls that is held; whether it is within bounds."""
    is_within = True
    for kind, one_in in HELD_AT_MOST_ONE_IN.items():
        watched = [call for call in calls if call.kind == kind]
        held = sum(bool(call.limit) for call in watched)
        print(f"{kind}: {held} held of {len(watched)} watched ({held / len(watched):.1%}; at most {1 / one_in:.1%})")
        is_within = is_within and held * one_in <= len(watched)
    return is_within


def report_starts(calls):
    """Print what the shell test gets wrong; whether it starts Python for every watched call."""
    shell_calls = [call for call in calls if call.tool == "Bash"]
    starters = find_starters([call.subject for call in shell_calls])
    unwatched = [call.subject for call in shell_calls if not call.kind]
    started = sum(line in starters for line in unwatched)
    print(f"unwatched shell calls that start Python: {started} of {len(unwatched)} ({started / len(unwatched):.1%})")
    missed = [call.subject for call in shell_calls if call.kind and call.subject not in starters]
    print(f"watched shell calls that start no Python: {len(missed)}")
    for line in missed:
        print(f"  {line[:200]!r}")
    return not missed


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--why", action="store_true", help="list the quotes that hold calls, the commonest first")
    options = parser.parse_args()
    archives = sorted([*SHARED.glob("compactions/*.jsonl.gz"), *SHARED.glob("transcripts/*.jsonl.gz")])
    if not archives:
        sys.exit(f"No sessions in {SHARED}")
    calls = [call for archive in archives for call in replay(archive)]
    if options.why:
        for limit, count in Counter(call.limit for call in calls if call.limit).most_common():
            print(f"{count:4} {limit}")
    print(f"sessions: {len(archives)}")
    return 0 if all([report_holds(calls), report_starts(calls)]) else 1


if __name__ == "__main__":
    sys.exit(main())
