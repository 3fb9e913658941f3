"""Saves and resumes the scan of each shared session after every line, and compares its brief with a fresh scan's.

Run it as `python tests/tools/every_cut.py [--sample N]`. It needs the scoring data in `../shared`, and all of that
takes many minutes.
"""

import argparse
import copy
import gzip
import io
import json
import random
import sys
from array import array
from contextlib import suppress
from functools import cache
from itertools import accumulate
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
sys.path.insert(0, str(ROOT))

import uncompact  # noqa: E402
from uncompact import ClaudeReader, MustReread, Session, Timeline  # noqa: E402

SHARED = ROOT.parent / "shared/data"
LAYOUT = uncompact.Layout(2000, uncompact.SECTIONS)


def stored(state):
    return json.loads(json.dumps(state))


def twin(original):
    """A copy whose lists, sets and tables can change without changing the original's."""
    other = copy.copy(original)
    for name, value in vars(original).items():
        if isinstance(value, (list, set, dict, array)):
            setattr(other, name, copy.copy(value))
    return other


def brief(reader, session):
    """The brief if the file ended here. The reader can go on afterwards."""
    reader = twin(reader)
    reader.timeline = twin(reader.timeline)
    with suppress(MustReread):
        reader.finish()
    return uncompact._make_brief(session.fold(reader.timeline.give_events()), None, LAYOUT).text


def resume(reader, session, file, end):
    """The reader and session of the next hook."""
    later, (timeline, seen) = ClaudeReader("", Timeline()), reader.timeline.save()
    later.resume(stored(reader.save()))
    later.timeline.resume(stored(timeline), seen)
    try:
        later.read(file, end=end)
    except MustReread:
        later, session = ClaudeReader("", Timeline()), Session()
        later.read(file, end=end)
    return later, restored(session.fold(later.timeline.give_events()))


def restored(session):
    return Session.restore(stored(session.save()))


def differing_cuts(transcript):
    file, session = io.BytesIO(transcript), Session()
    fresh, reader = ClaudeReader("", Timeline()), ClaudeReader("", Timeline())
    for end in accumulate(map(len, transcript.splitlines(keepends=True))):
        before = (fresh.timeline.at, fresh.held, list(fresh.queue))
        fresh.read(file, end=end)
        reader, session = resume(reader, session, file, end)
        has_news = before != (fresh.timeline.at, fresh.held, fresh.queue)
        if has_news and brief(reader, restored(session)) != brief(fresh, Session()):
            yield end


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sample", type=int, metavar="N", help="check only N sessions, the same ones each time")
    sample = parser.parse_args().sample
    paths = sorted([*SHARED.glob("compactions/*.jsonl.gz"), *SHARED.glob("transcripts/*.jsonl.gz")])
    if not paths:
        sys.exit(f"No sessions in {SHARED}")
    if sample:
        paths = random.Random(0).sample(paths, min(sample, len(paths)))
    for name in ("_redact", "_score_message", "_measure_tokens"):  # pure, and asked the same at each cut
        setattr(uncompact, name, cache(getattr(uncompact, name)))
    cuts = faults = 0
    for path in paths:
        transcript = gzip.decompress(path.read_bytes())
        cuts += len(transcript.splitlines())
        for end in differing_cuts(transcript):
            faults += 1
            print(f"{path.name}: the briefs differ at byte {end}", flush=True)
    print(f"{faults} of {cuts:,} cuts in {len(paths)} sessions differ")
    sys.exit(bool(faults))


if __name__ == "__main__":
    main()
