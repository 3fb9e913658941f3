"""Saves and resumes the scan of each shared session after every line, and compares its brief with a fresh scan's.

Run it as `python tests/every_cut.py`; it takes some minutes. It needs the scoring data in `../shared`.
"""

import gzip
import io
import json
import sys
from functools import cache
from itertools import accumulate
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT))

import uncompact  # noqa: E402
from uncompact import Reader, Session  # noqa: E402

SHARED = ROOT.parent / "shared/data"
LAYOUT = uncompact.Layout(2000, uncompact.SECTIONS)


def stored(state):
    return json.loads(json.dumps(state))


def brief(session):
    session.talk.finish()
    return uncompact._brief(session, None, LAYOUT).text


def resumed(reader, session, file, end):
    """The reader and session of the next hook, and whether it found anything new."""
    later = Reader()
    later.resume(stored(reader.save()), reader.seen)
    session = Session.restore(stored(session.save()))
    try:
        later.read(file, end=end)
    except uncompact.Rewound:
        later, session = Reader(), Session()
        later.read(file, end=end)
    moments = later.take_moments()
    return later, session.fold(moments), bool(moments)


def differing_cuts(transcript):
    file, fresh, reader, session = io.BytesIO(transcript), Reader(), Reader(), Session()
    for end in accumulate(map(len, transcript.splitlines(keepends=True))):
        fresh.read(file, end=end)
        reader, session, has_news = resumed(reader, session, file, end)
        if has_news and brief(Session.restore(stored(session.save()))) != brief(Session().fold(fresh.moments)):
            yield end


def main():
    paths = sorted([*SHARED.glob("compactions/*.jsonl.gz"), *SHARED.glob("transcripts/*.jsonl.gz")])
    if not paths:
        sys.exit(f"No sessions in {SHARED}")
    for name in ("_redact", "_read_message", "_cost", "_finding", "_own_steps"):  # pure, and asked the same at each cut
        setattr(uncompact, name, cache(getattr(uncompact, name)))
    cuts = faults = 0
    for path in paths:
        transcript = gzip.decompress(path.read_bytes())
        cuts += len(transcript.splitlines())
        for end in differing_cuts(transcript):
            faults += 1
            print(f"{path.name}: the briefs differ at byte {end}", flush=True)
    print(f"{faults} of {cuts:,} cuts in {len(paths)} sessions differ")


if __name__ == "__main__":
    main()
