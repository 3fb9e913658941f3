"""Time the hooks as whole processes, in floors: the time of `python -c "import json"` in the same run.

Run it with `make bench`, passing options in ARGS. The sessions are real rows, which `real_transcript.py` beside the
project chains together from the checkpoints of entireio/cli. Each figure is the median of the runs.
"""

import argparse
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
import uuid
from fnmatch import fnmatchcase
from pathlib import Path
from statistics import median
from typing import NamedTuple

import hostile
from replay_guard import UNSPLIT
from rows import Chat, pointer

ROOT = Path(__file__).resolve().parents[1]
MAKER = ROOT.parent / "shared/score/real_transcript.py"
PAUSES = {"3.5": 1, "20": 1.5, "200": 8}  # seconds that the client's summariser takes, by megabytes
GUARDED_LINES = {
    "a push": "git push",
    "a harmless loop": "for name in *.go; do wc -l $name; done",
    "a commit with a heredoc": "git add -A && git commit -F - <<EOF\nKeep the shadow branch\nEOF",
}
# Linux reports a child's peak as at least its parent's, so a bare interpreter starts each measured process.
METER = """import os, sys, time
start = time.perf_counter()
child = os.posix_spawn(sys.argv[1], sys.argv[1:], os.environ)
_, status, usage = os.wait4(child, 0)
print(status, time.perf_counter() - start, usage.ru_maxrss, file=sys.stderr)"""
PARSE_EVERY_LINE = """import json, sys, time
start = time.perf_counter()
for line in open(sys.argv[1], "rb"):
    try:
        json.loads(line)
    except ValueError:
        pass
print(time.perf_counter() - start)"""


class Measure(NamedTuple):
    seconds: float
    megabytes: float = 0
    output: str = ""


def in_turn(*measures):
    return Measure(sum(m.seconds for m in measures), max(m.megabytes for m in measures))


class Bench:
    def __init__(self, folder, options):
        self.folder, self.runs, self.peers = folder, options.runs, options.peers
        self.project = folder / "project"
        subprocess.run(["git", "clone", "-q", ROOT, self.project], check=True)
        subprocess.run([options.python, "-m", "venv", "--without-pip", folder / "bare"], check=True)  # no site hooks
        subprocess.run([sys.executable, ROOT / "build_zipapp.py", "-o", folder / "uncompact.pyz"], check=True)
        self.python, self.store = folder / "bare/bin/python", folder / "home/.local/share/uncompact/store.sqlite3"
        self.program = [self.python, "-IS", folder / "uncompact.pyz"]
        self.sessions = folder / "home/.claude/projects" / re.sub(r"\W|_", "-", str(self.project))
        self.sessions.mkdir(parents=True)
        self.time([*self.program, "install", "--guard", "--yes"])  # which also fills the bytecode cache
        self.installed = json.loads((folder / "home/.claude/settings.json").read_bytes())["hooks"]

    def time(self, command, payload=None):
        done = subprocess.run(
            [self.python, "-IS", "-c", METER, *command],
            cwd=self.project,
            env={"PATH": os.environ["PATH"], "HOME": self.folder / "home", "CLAUDE_PROJECT_DIR": self.project},
            input=json.dumps(payload),
            capture_output=True,
            encoding="utf-8",
        )
        status, seconds, peak = done.stderr.splitlines()[-1].split()
        assert status == "0", (command, done.stderr)
        return Measure(float(seconds), int(peak) / (2**20 if sys.platform == "darwin" else 2**10), done.stdout)

    def payload(self, event, transcript, **fields):
        place = {"session_id": transcript.stem, "transcript_path": str(transcript), "cwd": str(self.project)}
        return {"hook_event_name": event, "source": "compact", "trigger": "auto", **place, **fields}

    def hook(self, event, transcript, **fields):
        """The installed entry that the client waits for."""
        handler = self.installed[event][-1]["hooks"][0]
        return self.time(["/bin/sh", "-c", handler["command"]], self.payload(event, transcript, **fields))

    def guard(self, transcript, tool, **arguments):
        """All the handlers that the client would start for a call, at once."""
        line = arguments.get("command", "")
        is_unsplit = any(sign in line for sign in UNSPLIT)
        group = next(group for group in self.installed["PreToolUse"] if tool in group["matcher"])
        started = [hook for hook in group["hooks"] if is_unsplit or fnmatchcase(f"Bash({line})", hook.get("if", "*"))]
        payload = self.folder / "payload.json"
        payload.write_text(json.dumps(self.payload("PreToolUse", transcript, tool_name=tool, tool_input=arguments)))
        script = "".join(f"/bin/sh -c {shlex.quote(hook['command'])} <{payload} & " for hook in started) + "wait"
        return self.time(["/bin/sh", "-c", script])

    def brief(self, transcript):
        measure = self.hook("SessionStart", transcript)
        assert "What the user said" in measure.output or "Where the work stopped" in measure.output, measure.output
        return measure

    def forget(self):
        self.store.unlink(missing_ok=True)
        shutil.rmtree(self.project / ".papercuts", ignore_errors=True)

    def report(self, title, steps):
        """Print each step that `steps` yields, over interleaved runs."""
        measures = {}
        for _ in range(self.runs):
            floors = [("floor", self.time([self.python, "-c", "import json"])) for _ in range(3)]
            for name, measure in [*floors, *steps()]:
                measures.setdefault(name, []).append(measure)
        print(title)
        floor = median(measure.seconds for measure in measures["floor"])
        for name, runs in measures.items():
            seconds, peak = median(run.seconds for run in runs), max(run.megabytes for run in runs)
            print(f"  {name:48}{seconds * 1000:8.1f} ms {seconds / floor:7.2f} floors {peak:6.1f} MB", flush=True)

    def new_session(self, source=None):
        path = self.sessions / f"{uuid.uuid4()}.jsonl"
        if source:
            shutil.copyfile(source, path)
        return path

    def compaction(self, transcript, pause, parent=None):
        self.forget()
        before = self.hook("PreCompact", transcript)
        time.sleep(pause)
        yield f"both hooks, {pause} s apart", in_turn(before, self.brief(transcript))
        yield "  of which PreCompact", before
        self.forget()
        yield "SessionStart alone, nothing saved", self.brief(transcript)
        parsing = float(self.time([self.python, "-c", PARSE_EVERY_LINE, parent or transcript]).output)
        floor = self.time([self.python, "-c", "import json"]).seconds
        yield "  its limit: 2 floors + 1.5 x json.loads", Measure(2 * floor + 1.5 * parsing)

    def other_moments(self, transcript):
        """With the transcript's scan saved."""
        yield "a session starts after /clear", self.hook("SessionStart", transcript, source="clear")
        yield "a subagent starts", self.hook("SubagentStart", transcript, agent_id="a1")
        yield "guard: an edit", self.guard(transcript, "Edit", file_path=str(self.project / "README.md"))
        for name, line in GUARDED_LINES.items():
            yield f"guard: {name}", self.guard(transcript, "Bash", command=line)

    def peer_hooks(self, transcript):
        """Each peer's hooks, set up as its own documentation says."""
        hooks, python = self.project / ".claude/hooks", self.peers / "python"
        if not hooks.exists():
            self.time([self.peers / "cc-compact", "install", "--no-settings"])
        before = self.time([python, hooks / "pre_compact.py"], self.payload("PreCompact", transcript))
        after = self.time([python, hooks / "user_prompt.py"], self.payload("UserPromptSubmit", transcript))
        yield "cc-compact, both hooks", in_turn(before, after)
        command = [self.peers / "session-recall", "session-start-hook"]
        yield "session-recall, its one hook", self.time(command, self.payload("SessionStart", transcript))

    def session(self, source, pause):
        transcript = self.new_session(source)

        def steps():
            yield from self.compaction(transcript, pause)
            yield from self.other_moments(transcript)
            if self.peers:
                yield from self.peer_hooks(transcript)

        self.report(f"A session of {transcript.stat().st_size / 1e6:.1f} MB", steps)
        transcript.unlink()

    def fork(self, source, pause):
        """A short session that opens with the last compaction of a long one."""
        parent, fork = self.new_session(source), self.new_session()
        chat = Chat().compact("Work happened." + pointer(parent))
        with open(parent, "ab") as file:
            file.write(chat.data())
        fork.write_bytes(chat.turn("Try the other approach.").data())
        assert re.search(r"\bt\d\d", self.brief(fork).output), "the brief does not reach back into the parent"
        self.report(
            f"A fork of a session of {parent.stat().st_size / 1e6:.1f} MB", lambda: self.compaction(fork, pause, parent)
        )
        parent.unlink()
        fork.unlink()

    def many_sessions(self, source, count):
        """`source` cut into that many sessions."""
        size = source.stat().st_size // count
        with open(source, "rb") as file:
            for _ in range(count):
                first = Chat(self.project).turn("Look at the next checkpoint bug.").data()
                self.new_session().write_bytes(first + b"".join(file.readlines(size)))
        first_read = self.time([*self.program, "sessions"])
        assert first_read.output.count("\n") > count

        def steps():
            yield "the first read (once)", first_read
            for command in (["sessions"], ["resume"], ["recall", "--all", "shadow", "branch"]):
                yield " ".join(command), self.time([*self.program, *command])

        self.report(f"{count} sessions of {size / 1e6:.1f} MB", steps)

    def hostile_text(self):
        print("Hostile text: the slowest piece")
        transcript = self.new_session()
        for size in (20_000, 160_000):
            times = []
            for piece in hostile.PIECES:
                transcript.write_bytes(hostile.chat(piece, size).data())
                self.forget()
                times.append((self.hook("SessionStart", transcript).seconds, piece))
            print(f"  {size:,} characters: {max(times)[0] * 1000:.0f} ms, for {max(times)[1]!r}")


def parse_options():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("repository", help="the git folder of entireio/cli")
    parser.add_argument("--python", default=sys.executable, help="the interpreter that runs the hooks")
    parser.add_argument("--sizes", default=",".join(PAUSES), help="megabytes")
    parser.add_argument("--parts", default="sessions,fork,many,hostile")
    parser.add_argument("--runs", type=int, default=7)
    parser.add_argument(
        "--peers", type=Path, help="the bin folder of an environment with cc-compact and session-recall"
    )
    return parser.parse_args()


def main():
    options = parse_options()
    parts, sizes = options.parts.split(","), options.sizes.split(",")
    with tempfile.TemporaryDirectory() as name:
        bench = Bench(Path(name).resolve(), options)
        sources = {size: bench.folder / f"{size}.jsonl" for size in sizes}
        for size, source in sources.items():
            subprocess.run([sys.executable, MAKER, options.repository, source, size], check=True)
            if "sessions" in parts:
                bench.session(source, PAUSES.get(size, 8))
        if "fork" in parts:
            bench.fork(sources[sizes[-1]], PAUSES.get(sizes[-1], 8))
        if "many" in parts:
            bench.many_sessions(sources[sizes[-1]], 200)
        if "hostile" in parts:
            bench.hostile_text()


if __name__ == "__main__":
    main()
