"""Replays the calls that ran in the shared sessions, and prints each that the guard would have asked about.

Run it as `python tests/replay_guard.py`; it takes a minute or two. It needs the scoring data in `../shared`.
"""

import gzip
import io
import json
import sys
from collections import Counter
from fnmatch import fnmatchcase
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT))

import uncompact  # noqa: E402

SHARED = ROOT.parent / "shared/data"
# The client cannot split a line with one of these, so it starts a process for every rule.
UNSPLIT = ("<<", "$(", "`", "; do", "\ndo")


class Scan:
    """A transcript, read as far as the hook would have read it at some call."""

    def __init__(self, transcript):
        self.file = io.BytesIO(transcript)
        self.reader = uncompact.Reader()

    def words_before(self, offset):
        self.reader.read(self.file, end=offset)
        return uncompact._guard_words(uncompact.Session().fold(self.reader.moments))


def parsed(line):
    try:
        return json.loads(line)
    except ValueError:
        return {}


def blocks(row, kind):
    content = uncompact._object(row.get("message")).get("content")
    return [block for block in uncompact._array(content) if block.get("type") == kind]


def calls_that_ran(transcript):
    """Each call that nobody refused: its row's offset, its row, and its block."""
    waiting, offset = {}, 0
    for line in transcript.splitlines(keepends=True):
        row = parsed(line)
        for call in blocks(row, "tool_use"):
            waiting[call["id"]] = (offset, row, call)
        for result in blocks(row, "tool_result"):
            refused = result.get("is_error") and "want to proceed" in str(result.get("content"))
            if result["tool_use_id"] in waiting and not refused:
                yield waiting.pop(result["tool_use_id"])
        offset += len(line)


def matches_a_filter(line):
    commands = [command.text for command in uncompact._shell_commands(line)]
    return any(fnmatchcase(f"Bash({text})", rule) for text in commands for rule in uncompact.GUARD_FILTERS)


def count_filtering(line, deeds, counts):
    starts = matches_a_filter(line)
    unsplit = any(sign in line for sign in UNSPLIT)
    if any(not deed.minor for deed in deeds):
        counts["watched shell calls that no filter matches"] += not (starts or unsplit)
        return
    counts["other shell calls"] += 1
    counts["  that match a filter"] += starts
    counts["  that match one, or that the client cannot split"] += starts or unsplit


def replay(path, counts):
    transcript = gzip.decompress(path.read_bytes())
    scan = Scan(transcript)
    for offset, row, call in calls_that_ran(transcript):
        deeds = uncompact._watched(call["name"], call["input"], row.get("cwd", ""), row.get("gitBranch") or "")
        if call["name"] == "Bash":
            count_filtering(call["input"].get("command", ""), deeds, counts)
        if not deeds:
            continue
        kind = "edits and minor deeds" if all(deed.minor for deed in deeds) else "watched shell calls"
        counts[kind] += 1
        if objection := uncompact._objection(deeds, scan.words_before(offset)):
            counts[f"{kind} asked about"] += 1
            print(f"{path.name} at byte {offset}: {uncompact._guard_reason(objection).partition(' Claude: ')[0]}")


def main():
    paths = sorted([*SHARED.glob("compactions/*.jsonl.gz"), *SHARED.glob("transcripts/*.jsonl.gz")])
    if not paths:
        sys.exit(f"No sessions in {SHARED}")
    counts = Counter({"watched shell calls asked about": 0, "edits and minor deeds asked about": 0})
    for path in paths:
        replay(path, counts)
    for name, count in counts.items():
        share = f" ({count / counts['other shell calls']:.1%})" if name.startswith(" ") else ""
        print(f"{name}: {count}{share}")


if __name__ == "__main__":
    main()
