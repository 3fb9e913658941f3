"""Replays the calls that ran in the shared sessions, and counts those that the guard would have held.

A hold counts once for a request, a branch and a target, as it does in use. Pins and instruction files play no part.
Run it as `python tests/tools/replay_guard.py`. It needs the scoring data in `../shared`.
It exits with 1 if too many calls are held.
"""

import argparse
import gzip
import sys
import tempfile
from collections import Counter
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
sys.path.insert(0, str(ROOT))

import uncompact  # noqa: E402

SHARED = ROOT.parent / "shared/data"
HELD_AT_MOST_ONE_IN = {"shell calls": 6, "edits": 50}


def read_session(archive):
    with tempfile.TemporaryDirectory() as folder:
        transcript = Path(folder, archive.stem)
        transcript.write_bytes(gzip.decompress(archive.read_bytes()))
        return uncompact.Session(uncompact.Reading().read(transcript))


def cut_before(call, whole):
    """The session as it stood at a call, with no instruction files. Its messages are scored once for all calls."""
    session = uncompact.Session([uncompact.Noted("instructions"), *whole.events[: call.at]])
    session.notes = [note for note in session.notes if note.kind != "instructions" or not note.value]
    session.messages = [message for message in whole.messages if message.at < call.at]
    return session


def replay(whole):
    """Each watched call's kind, with the first words for which it is held, if it is.

    A call that does no more than edit, by any tool, is an edit.
    """
    holds = set()
    for call in whole.calls:
        if call.by == uncompact.USER or call.state == uncompact.NOT_RUN:
            continue
        if not (attempts := uncompact.list_attempts(call, whole.folder, whole.folder)):
            continue
        session, reason = cut_before(call, whole), ""
        words = uncompact.Words(session, [], Path(whole.folder))
        for attempt in attempts:
            limits = tuple(finding.line for finding in words.find(attempt) if finding.is_limit)
            branch = "" if attempt.action in uncompact.FILE_ACTIONS else session.get_noted("branch")
            hold = (session.turns, branch, attempt.action, attempt.target, limits)
            if limits and hold not in holds:
                holds.add(hold)
                reason = reason or f"{attempt.action}: {limits[0]}"
        yield "edits" if all(attempt.action == "edit" for attempt in attempts) else "shell calls", reason


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--why", action="store_true", help="list the quotes that hold calls, the commonest first")
    options = parser.parse_args()
    archives = sorted([*SHARED.glob("compactions/*.jsonl.gz"), *SHARED.glob("transcripts/*.jsonl.gz")])
    if not archives:
        sys.exit(f"No sessions in {SHARED}")
    calls = [call for archive in archives for call in replay(read_session(archive))]
    if options.why:
        for reason, count in Counter(reason for _, reason in calls if reason).most_common():
            print(f"{count:4} {reason}")
    print(f"sessions: {len(archives)}")
    watched, held = Counter(kind for kind, _ in calls), Counter(kind for kind, reason in calls if reason)
    for kind, one_in in HELD_AT_MOST_ONE_IN.items():
        share = held[kind] / watched[kind]
        print(f"{kind}: {held[kind]} held of {watched[kind]} watched ({share:.1%}; at most {1 / one_in:.1%})")
    return int(any(held[kind] * one_in > watched[kind] for kind, one_in in HELD_AT_MOST_ONE_IN.items()))


if __name__ == "__main__":
    sys.exit(main())
