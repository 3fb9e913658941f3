"""Time the hooks as whole processes, in floors: the time of `python -c "import json"` in the same run.

Run it with `make bench`, passing options in ARGS. The sessions are real rows, which `real_transcript.py` beside the
project chains together from the checkpoints of entireio/cli. Each time is the median of the runs, and
each peak of memory the highest. The worker that runs between the hooks is neither timed nor weighed.
"""

import argparse
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
import uuid
from functools import cached_property
from pathlib import Path
from statistics import median
from typing import NamedTuple

from support import hostile
from support.codex_rows import Paginated
from support.rows import Chat, pointer

ROOT = Path(__file__).resolve().parents[2]
MAKER = ROOT.parent / "shared/score/real_transcript.py"
CASES = ("hooks", "subagent", "guard", "prompt", "commands", "history", "rollouts", "agents", "fork", "hostile")
PAUSES = {3.5: 2, 20: 3, 200: 12}  # seconds between PreCompact and the summary, by megabytes; the client takes a minute
HOOK_FLOORS = {3.5: 7.5, 20: 7.5, 200: 8.5}  # the limit for the three hooks, by megabytes
ALONE_MEGABYTES = 80
RULE = "Never push, commit or edit README.md without asking me."
RARE_WORD = "quillwort"
WATCHED_LINES = {
    "a push": "git push",
    "a commit with a heredoc": "git add -A && git commit -F - <<EOF\nKeep the shadow branch\nEOF",
}
EVERY_COMMAND = (
    "brief", "rules", "recall checkpoint", "recall --turn 2", "sessions", "resume", "learn", "audit", "pin",
    "snapshots", "status", "verify-install", "config", "logs", "stats", "run",
)  # fmt: skip
# Linux reports a child's peak as at least its parent's, so a bare interpreter starts each measured process.
METER = """import os, sys, time
start = time.perf_counter()
child = os.posix_spawn(sys.argv[1], sys.argv[1:], os.environ)
_, status, usage = os.wait4(child, 0)
print(status, time.perf_counter() - start, usage.ru_maxrss, file=sys.stderr)"""


class Measure(NamedTuple):
    seconds: float
    megabytes: float = 0
    output: str = ""

    def showing(self, text):
        """The same measure, if the process did its job."""
        assert text in self.output, f"{text!r} is not in {self.output!r}"
        return self

    def silent(self):
        assert not self.output, self.output
        return self


class Step(NamedTuple):
    """What is timed, and its limits. A limit of 0 is none."""

    name: str
    floors: float = 0
    seconds: float = 0
    megabytes: float = 0

    def judge(self, seconds, floor, peak):
        limits = [(self.floors, seconds / floor, "floors"), (self.seconds, seconds, "s"), (self.megabytes, peak, "MB")]
        verdicts = [f"{'OVER' if got > most else 'within'} {most} {unit}" for most, got, unit in limits if most]
        return ", ".join(verdicts)


def in_turn(*measures):
    return Measure(sum(m.seconds for m in measures), max(m.megabytes for m in measures))


class Bench:
    def __init__(self, folder, options):
        self.folder, self.runs, self.peers = folder, options.runs, options.peers
        self.repository, self.sizes, self.shrink = options.repository, options.sizes, options.shrink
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
        return {"hook_event_name": event, "prompt_id": str(uuid.uuid4()), **place, **fields}

    def hook(self, event, transcript, **fields):
        """The installed line for an event."""
        [group] = self.installed[event]
        return self.time(["/bin/sh", "-c", group["hooks"][0]["command"]], self.payload(event, transcript, **fields))

    def call(self, transcript, tool, **arguments):
        return self.hook("PreToolUse", transcript, tool_name=tool, tool_input=arguments, tool_use_id=str(uuid.uuid4()))

    def brief(self, transcript):
        return self.hook("SessionStart", transcript, source="compact").showing("## Latest request")

    def command(self, *arguments):
        return self.time([*self.program, *arguments])

    def clear(self):
        """Leave nothing of one case to the next."""
        self.store.unlink(missing_ok=True)
        shutil.rmtree(self.store.with_name("snapshots"), ignore_errors=True)
        for folder in (self.sessions, self.folder / "home/.codex", self.folder / "home/.config"):
            shutil.rmtree(folder, ignore_errors=True)
        self.sessions.mkdir()

    def report(self, title, steps, runs=0):
        """Print each step that `steps` yields, over interleaved runs."""
        measures = {}
        for _ in range(min(runs or self.runs, self.runs)):
            floors = [(Step("floor"), self.time([self.python, "-c", "import json"])) for _ in range(3)]
            for step, measure in [*floors, *steps()]:
                measures.setdefault(step, []).append(measure)
        print(title)
        floor = median(measure.seconds for measure in measures[Step("floor")])
        for step, taken in measures.items():
            seconds, peak = median(run.seconds for run in taken), max(run.megabytes for run in taken)
            figures = f"{seconds * 1000:8.1f} ms {seconds / floor:7.2f} floors {peak:6.1f} MB"
            print(f"  {step.name:42}{figures}  {step.judge(seconds, floor, peak)}".rstrip(), flush=True)

    def scaled(self, count):
        return max(count // self.shrink, 1)

    def real_rows(self, megabytes):
        path = self.folder / f"{megabytes}.jsonl"
        if not path.exists():
            command = [sys.executable, MAKER, self.repository, path, str(megabytes / self.shrink)]
            subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        return path

    def new_session(self, megabytes=0):
        path = self.sessions / f"{uuid.uuid4()}.jsonl"
        if megabytes:
            shutil.copyfile(self.real_rows(megabytes), path)
        return path

    def new_chat(self):
        """A chat whose rows can follow those of any session."""
        chat = Chat(self.project)
        chat.count = uuid.uuid4().int % 10**12
        return chat

    def session_with_a_rule(self, megabytes=20):
        transcript = self.new_session(megabytes)
        append(transcript, self.new_chat().turn(RULE).turn("Look at the next checkpoint bug."))
        return transcript

    @cached_property
    def summary(self):
        """The first real summary among the rows, as the summariser would send it."""
        with open(self.real_rows(20), "rb") as file:
            rows = (json.loads(line) for line in file if b'"isCompactSummary":true' in line)
            text = next((row["message"]["content"] for row in rows), "Work was done.")
        return f"<analysis>Notes.</analysis>\n<summary>\n{text}\n</summary>"

    def compaction(self, transcript, megabytes):
        before = self.hook("PreCompact", transcript, trigger="auto")
        time.sleep(PAUSES.get(megabytes, 12))
        between = self.hook("SubagentStop", transcript, agent_type="", last_assistant_message=self.summary)
        after = self.brief(transcript)
        yield Step("the three hooks", HOOK_FLOORS.get(megabytes, 0)), in_turn(before, between, after)
        yield Step("  PreCompact"), before
        yield Step("  SubagentStop"), between
        yield Step("  SessionStart"), after
        yield Step("SessionStart with no worker", megabytes=ALONE_MEGABYTES), self.brief(transcript)

    def peer_hooks(self, transcript):
        """Each peer's hooks, set up as its own documentation says."""
        hooks, python = self.project / ".claude/hooks", self.peers / "python"
        if not hooks.exists():
            self.time([self.peers / "cc-compact", "install", "--no-settings"])
        before = self.time([python, hooks / "pre_compact.py"], self.payload("PreCompact", transcript, trigger="auto"))
        after = self.time([python, hooks / "user_prompt.py"], self.payload("UserPromptSubmit", transcript))
        yield Step("cc-compact, both hooks"), in_turn(before, after)
        payload = self.payload("SessionStart", transcript, source="compact")
        hook = self.time([self.peers / "session-recall", "session-start-hook"], payload)
        yield Step("session-recall, its one hook"), hook

    # The cases

    def time_hooks(self):
        for megabytes in self.sizes:
            transcript = self.new_session(megabytes)

            def steps(transcript=transcript, megabytes=megabytes):
                yield from self.compaction(transcript, megabytes)
                if self.peers:
                    yield from self.peer_hooks(transcript)

            self.report(f"A compaction at {size_of(transcript)}", steps)
            transcript.unlink()

    def time_subagent(self):
        transcript = self.session_with_a_rule()

        def start():
            return self.hook("SubagentStart", transcript, agent_id=str(uuid.uuid4())).showing(RULE)

        self.report(f"A subagent at {size_of(transcript)}", lambda: [(Step("its start", 6), start())])

    def time_guard(self):
        transcript = self.session_with_a_rule()
        calls = {name: ("Bash", {"command": line}) for name, line in WATCHED_LINES.items()}
        calls["an edit"] = "Edit", {"file_path": str(self.project / "README.md")}

        def steps():
            for name, (tool, arguments) in calls.items():
                yield Step(f"held: {name}", 6), self.call(transcript, tool, **arguments).showing('"deny"')
            free = self.call(transcript, "Edit", file_path=str(self.project / f"{RARE_WORD}.py"))
            yield Step("watched but not held: an edit", 6), free.silent()
            yield Step("unwatched: a test run"), self.call(transcript, "Bash", command="go test ./...").silent()

        self.report(f"The guard at {size_of(transcript)}", steps)

    def time_prompt(self):
        def submit():
            return self.hook("UserPromptSubmit", self.new_session(), prompt="Look at the next checkpoint bug.").silent()

        self.report("An ordinary prompt", lambda: [(Step("its hook"), submit())])

    def time_commands(self):
        self.command("pin", "The staging database is read-only.")
        for megabytes in (0.3, 20, 200):
            transcript = self.session_with_a_rule(megabytes)
            self.brief(transcript)

            def steps(megabytes=megabytes):
                if megabytes < 1:
                    yield Step("a session's start"), self.hook("SessionStart", self.new_session(), source="startup")
                yield from ((Step(command), self.command(*command.split())) for command in EVERY_COMMAND)

            self.report(f"Every command, with one session of {size_of(transcript)}", steps, runs=3)
            transcript.unlink()

    def time_history(self):
        source, count = self.real_rows(200), self.scaled(200)
        size = source.stat().st_size // count
        with open(source, "rb") as file:
            for number in range(count):
                topic = RARE_WORD if number == count // 2 else "next"
                first = self.new_chat().turn(f"Look at the {topic} checkpoint bug.").data()
                self.new_session().write_bytes(first + b"".join(file.readlines(size)))
        commands = {
            "sessions": (40, "checkpoint bug"),
            f"sessions {RARE_WORD}": (40, f"the {RARE_WORD}"),
            "sessions shadow branch": (40, "First:"),
            f"recall --all {RARE_WORD}": (40, f"the {RARE_WORD} checkpoint"),
            "recall --all shadow branch": (40, "shadow"),
            "learn": (40, "What you said"),
            "audit --all": (100, "Totals"),
        }

        def steps():
            for command, (floors, text) in commands.items():
                yield Step(command, floors), self.command(*command.split()).showing(text)

        self.report(f"{count} sessions of {size / 1e6:.1f} MB", steps)

    def time_rollouts(self):
        count, instructions = self.scaled(2000), {"text": "You are Codex, an agent. " * 800}
        for number in range(count):
            folder = self.project if number % 400 == 0 else self.folder / f"other-{number % 50}"
            rollout = Paginated(folder, number=number + 1, base_instructions=instructions)
            rollout.turn(f"Look at checkpoint bug {number}.").save(self.folder / "home/.codex")

        def steps():
            yield Step("sessions", 15), self.command("sessions").showing("checkpoint bug 0.")

        self.report(f"One project's rollouts among {count:,}", steps)

    def time_agents(self):
        transcript, count = self.new_session(), self.scaled(600)
        folder = transcript.with_suffix("") / "subagents"
        folder.mkdir(parents=True)
        chat = self.new_chat().turn("Port every module.")
        for number in range(count):
            own = self.new_chat().user("Port one module.").edit(f"part{number}.py")
            for row in own.rows:
                row["isSidechain"] = True
            (folder / f"agent-a{number}.jsonl").write_bytes(own.data())
            chat.launch(f"a{number}").start("make", f"j{number}").notify(f"j{number}").notify(f"a{number}")
        transcript.write_bytes(chat.data())
        self.brief(transcript).showing(f"part{count - 1}.py")
        self.report(f"{count} subagents and {count} background shells", lambda: self.unlimited_compaction(transcript))

    def unlimited_compaction(self, transcript):
        return [(step._replace(floors=0), measure) for step, measure in self.compaction(transcript, 20)]

    def time_fork(self):
        """A short session that opens with the last compaction of a long one."""
        parent, fork = self.new_session(20), self.new_session()
        append(parent, self.new_chat().turn(RULE))
        chat = Chat().compact("Work happened." + pointer(parent))
        append(parent, chat)
        fork.write_bytes(chat.turn("Try the other approach.").data())
        self.brief(fork).showing(RULE)
        self.report(f"A fork of a session of {size_of(parent)}", lambda: self.unlimited_compaction(fork))

    def time_hostile(self):
        print("Hostile text: the slowest piece")
        transcript = self.new_session()
        for size in map(self.scaled, (20_000, 160_000)):
            times = []
            for piece in hostile.PIECES:
                transcript.write_bytes(hostile.chat(piece, size).data())
                times.append((self.hook("SessionStart", transcript, source="compact").seconds, piece))
            print(f"  {size:,} characters: {max(times)[0] * 1000:.0f} ms, for {max(times)[1]!r}")


def append(transcript, chat):
    with open(transcript, "ab") as file:
        file.write(chat.data())


def size_of(path):
    return f"{path.stat().st_size / 1e6:.1f} MB"


def parse_options():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("repository", help="the git folder of entireio/cli")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=CASES)
    parser.add_argument("--sizes", nargs="+", type=float, default=list(PAUSES), help="megabytes, for the case `hooks`")
    parser.add_argument("--runs", type=int, default=7)
    parser.add_argument("--shrink", type=int, default=1, help="divide all sizes and counts by this, for a quick trial")
    parser.add_argument("--python", default=sys.executable, help="the interpreter that runs the hooks")
    parser.add_argument(
        "--peers", type=Path, help="the bin folder of an environment with cc-compact and session-recall"
    )
    return parser.parse_args()


def main():
    options = parse_options()
    with tempfile.TemporaryDirectory() as name:
        bench = Bench(Path(name).resolve(), options)
        for case in options.cases:
            getattr(bench, f"time_{case}")()
            bench.clear()


if __name__ == "__main__":
    main()
