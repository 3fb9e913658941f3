"""Time the hooks as whole processes, as ratios to `python -c "import json"` in the same run. Run it with `make bench`.

    bench.py [--python PATH] [--sizes 2,20,200] [--runs 9] [--peers BIN] [--transcript FILE ...]

--python runs the hooks under another interpreter than the one that builds the .pyz. --peers names the bin folder of
a virtual environment with cc-compact and session-recall, to time them too.
--transcript replaces the generated sessions.
"""

import argparse
import json
import os
import random
import re
import shutil
import sqlite3
import subprocess
import sys
import tempfile
import time
import uuid
from contextlib import closing
from pathlib import Path

import hostile
from rows import Chat

ROOT = Path(__file__).resolve().parents[1]
NOUNS = "account basket carrier coupon courier invoice ledger order parcel price receipt refund shelf stock tax".split()
# Linux reports a child's peak as at least its parent's, so a bare interpreter starts each measured process.
METER = """import os, sys, time
start = time.perf_counter()
child = os.posix_spawn(sys.argv[2], sys.argv[2:], os.environ)
_, status, usage = os.wait4(child, 0)
open(sys.argv[1], "w").write(f"{status} {time.perf_counter() - start} {usage.ru_maxrss}")"""


def grow(path, megabytes, seed):
    """Append a session's worth of rows: mostly tool output, a prompt every ten calls, and a 1 MB line now and then."""
    rng, chat = random.Random(seed), Chat()
    chat.count, chat.tip = seed * 10_000_000, f"seed-{seed}"
    lines = [f'    {rng.choice(NOUNS)} = load("{rng.choice(NOUNS)}", {number})' for number in range(3000)]

    def code(size):
        return "\n".join(rng.choices(lines, k=int(size) // 32 + 1))

    with open(path, "ab") as file:
        start, turn = file.tell(), 0
        while file.tell() - start < megabytes * 1e6:
            turn += 1
            chat.user(f"Now look at the {' '.join(rng.choices(NOUNS, k=12))}." + " Don't rename it." * (turn % 50 == 1))
            for _ in range(10):
                kind, name = rng.random(), f"src/{rng.choice(NOUNS)}/{rng.choice(NOUNS)}.py"
                if rng.random() < 0.4:
                    chat.say(f"Checking the {' '.join(rng.choices(NOUNS, k=30))}.")
                if kind < 0.35:
                    text = code(5e5 if rng.random() < 0.003 else min(6e4, rng.lognormvariate(8.4, 0.9)))
                    chat.call("Read", {"file_path": name}, text, {"file": {"content": text}})
                elif kind < 0.65:
                    chat.shell(f"pytest -q -k {rng.choice(NOUNS)}", code(rng.lognormvariate(6.5, 1.1)))
                elif kind < 0.9:
                    chat.edit(name, result={"originalFile": code(rng.randrange(2000, 14000))})
                else:
                    chat.todos(**{f"Mend_{noun}": "pending" for noun in rng.sample(NOUNS, 3)})
            file.write((chat.compact() if turn % 16 == 0 else chat).data())
            chat.rows.clear()


def repository(folder, files):
    """A git repository with that many source files and 300 commits."""
    rng = random.Random(files)
    paths = [f"src/{NOUNS[n % 15]}/part{n // 500}/{NOUNS[n // 15 % 15]}_{n}.py" for n in range(files)]
    stream = ""
    for number in range(300):
        stream += "commit refs/heads/main\ncommitter Bench <bench@example.invalid> 1 +0000\ndata 1\nx\n"
        for path in rng.sample(paths, 4) if number else paths:
            text = f"import {rng.choice(NOUNS)}\n" + f"{rng.choice(NOUNS)}_total = {number}\n" * 40
            stream += f"M 100644 inline {path}\ndata {len(text)}\n{text}\n"
    subprocess.run(["git", "init", "-q", "-b", "main", folder], check=True)
    subprocess.run(["git", "-C", folder, "fast-import", "--quiet"], input=stream.encode(), check=True)
    subprocess.run(["git", "-C", folder, "reset", "-q", "--hard"], check=True)
    return folder


class Bench:
    def __init__(self, folder, python, runs):
        self.folder, self.runs, self.project = folder, runs, folder / "project"
        self.project.mkdir()
        subprocess.run(
            [python, "-m", "venv", "--without-pip", folder / "bare"], check=True
        )  # no site hooks to flatter us
        subprocess.run([sys.executable, ROOT / "build_zipapp.py", "-o", folder / "uncompact.pyz"], check=True)
        self.python, self.store = folder / "bare/bin/python", folder / "home/.local/share/uncompact/store.sqlite3"
        self.program = [self.python, folder / "uncompact.pyz"]
        self.time([*self.program, "--version"])  # fills the bytecode cache

    def time(self, command, payload=None):
        """Seconds and peak megabytes of one process."""
        variables = {"PATH": os.environ["PATH"], "HOME": self.folder / "home", "CLAUDE_PROJECT_DIR": self.project}
        subprocess.run(
            [self.python, "-IS", "-c", METER, self.folder / "meter", *command],
            cwd=self.project,
            check=True,
            env=variables,
            input=json.dumps(payload).encode(),
            stdout=subprocess.PIPE,
        )
        status, seconds, peak = (self.folder / "meter").read_text().split()
        assert status == "0", command
        return float(seconds), int(peak) / (2**20 if sys.platform == "darwin" else 2**10)

    def payload(self, event, transcript):
        return {
            "hook_event_name": event,
            "source": "compact",
            "trigger": "auto",
            "session_id": transcript.stem,
            "transcript_path": str(transcript),
            "cwd": str(self.project),
        }

    def hook(self, event, transcript):
        if event == "PreCompact" and self.store.exists():
            self.sql("DELETE FROM state WHERE kind = 'map'")
        measured = self.time([*self.program, "run"], self.payload(event, transcript))
        deadline = time.monotonic() + 120
        while event == "PreCompact" and not self.sql("SELECT 1 FROM state WHERE kind = 'map'"):
            assert time.monotonic() < deadline, "the background ranking never ended"
            time.sleep(0.05)
        time.sleep(0.05)
        return measured

    def sql(self, statement):
        with closing(sqlite3.connect(self.store, timeout=10)) as database, database:
            return database.execute(statement).fetchall()

    def best(self, round_):
        """Print the best time of each step that `round_` yields, over interleaved runs."""
        steps = {}
        for _ in range(self.runs):
            for name, measured in [("import json", self.time([self.python, "-c", "import json"])), *round_()]:
                steps.setdefault(name, []).append(measured)
        base = min(steps["import json"])[0]
        for name, results in steps.items():
            seconds, peak = min(results)[0], max(peak for _, peak in results)
            print(f"  {name:42}{seconds * 1000:8.1f} ms {seconds / base:7.2f} x {peak:6.1f} MB", flush=True)

    def cold(self, event, transcript):
        self.store.unlink(missing_ok=True)
        return self.hook(event, transcript)

    def session(self, transcript, peers):
        size, more = transcript.stat().st_size, self.folder / "more.jsonl"
        if not more.exists():
            grow(more, 1.85, 2)

        def round_():
            yield "first hook: SessionStart", self.cold("SessionStart", transcript)
            yield "first hook: PreCompact", self.cold("PreCompact", transcript)
            yield "SessionStart after PreCompact", self.hook("SessionStart", transcript)
            with open(transcript, "ab") as file:
                file.write(more.read_bytes())
            yield "PreCompact with 2 MB new", self.hook("PreCompact", transcript)
            os.truncate(transcript, size)
            if size < 5e7:
                yield (
                    "recall",
                    self.time([*self.program, "recall", "refund", "the", "ledger", "--transcript", transcript]),
                )
            if peers:
                yield from self.peers(transcript, peers)

        self.best(round_)

    def peers(self, transcript, programs):
        """Each peer's hooks, set up as its own documentation says."""
        hooks = self.project / ".claude/hooks"
        if not hooks.exists():
            self.time([programs / "cc-compact", "install", "--no-settings"])
        for name, event, command in (
            ("cc-compact", "PreCompact", [programs / "python", hooks / "pre_compact.py"]),
            ("cc-compact", "UserPromptSubmit", [programs / "python", hooks / "user_prompt.py"]),
            ("session-recall", "SessionStart", [programs / "session-recall", "session-start-hook"]),
        ):
            yield f"{name}: {event}", self.time(command, self.payload(event, transcript))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--python", default=sys.executable)
    parser.add_argument("--sizes", default="2,20,200")
    parser.add_argument("--files", default="5000,50000")
    parser.add_argument("--runs", type=int, default=9)
    parser.add_argument("--peers", type=Path)
    parser.add_argument("--transcript", type=Path, nargs="+")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name).resolve()
        bench = Bench(folder, options.python, options.runs)
        transcript = (
            folder / "home/.claude/projects" / re.sub(r"\W|_", "-", str(bench.project)) / f"{uuid.uuid4()}.jsonl"
        )
        transcript.parent.mkdir(parents=True)
        for source in options.transcript or options.sizes.split(","):
            transcript.unlink(missing_ok=True)
            shutil.copyfile(source, transcript) if options.transcript else grow(transcript, float(source), 1)
            print(f"A session of {transcript.stat().st_size / 1e6:.0f} MB")
            bench.session(transcript, options.peers)

        transcript.unlink()
        grow(transcript, 2, 1)
        print("The plugin, 2 MB")
        zipapp, bench.program = bench.program, [bench.python, ROOT / ".claude-plugin/launch.py"]
        bench.session(transcript, None)
        bench.program = zipapp

        def map_round():
            yield "SessionStart, no map ready", bench.cold("SessionStart", transcript)
            yield "PreCompact", bench.cold("PreCompact", transcript)
            yield "SessionStart after PreCompact", bench.hook("SessionStart", transcript)
            yield "dry-run", bench.time([*bench.program, "dry-run", "--transcript", transcript])

        for files in filter(None, options.files.split(",")):
            print(f"A repository of {int(files):,} files, 2 MB")
            bench.project = repository(folder / f"repository{files}", int(files))
            bench.best(map_round)

        print("A session with a 50 MB line")
        bench.project = folder / "project"
        with open(transcript, "ab") as file:
            file.write(Chat().user("x" * 50_000_000).data())
        bench.best(lambda: [("first hook: SessionStart", bench.cold("SessionStart", transcript))])

        print("Hostile text: the slowest piece")
        for size in (20_000, 160_000):
            times = []
            for piece in hostile.PIECES:
                transcript.write_bytes(hostile.chat(piece, size).data())
                times.append((bench.cold("SessionStart", transcript)[0], piece))
            print(f"  {size:,} characters: {max(times)[0] * 1000:.0f} ms, for {max(times)[1]!r}")


if __name__ == "__main__":
    main()
