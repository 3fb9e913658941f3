"""Sessions saved where Claude Code keeps them, with the links that forks and accepted plans leave."""

import os
import re

from support.rows import REFUSAL, Chat, pointer

PLAN = "# Plan\n1. Copy the rows in batches.\n"


def folder_name(cwd):
    """The client's name for a folder, with a stand-in for its hash."""
    units = memoryview(str(cwd).encode("utf-16-le")).cast("H")
    name = re.sub("[^A-Za-z0-9]", "-", "".join(map(chr, units)))
    return name if len(name) <= 200 else f"{name[:200]}-{sum(units):x}"


class Saved(Chat):
    """A session in the client's folder. Its rows have times, and uuids that no other session's have."""

    clock = 0

    def __init__(self, machine, name, cwd=None):
        super().__init__(cwd or machine.project)
        self.machine, self.name = machine, name
        self.path = machine.home / ".claude/projects" / folder_name(self.cwd) / f"{name}.jsonl"

    def row(self, kind, **fields):
        Saved.clock += 1
        super().row(kind, **fields)
        self.tip = f"{self.name}-{self.count}"
        self.rows[-1].update(uuid=self.tip, sessionId=self.name, timestamp=f"{Saved.clock:09}")
        return self

    def save(self):
        self.machine.write(self.path, self.data())
        os.utime(self.path, (Saved.clock, Saved.clock))
        return str(self.path)

    def summarise(self, summary="Work happened."):
        return self.compact(summary + pointer(self.path) + "\n\nThe messages after this summary are kept verbatim.")

    def copy(self, name, rows, **marks):
        copy = Saved(self.machine, name, self.cwd)
        copy.rows = [{"type": "mode", "mode": "normal"}, *({**row, "sessionId": name, **marks} for row in rows)]
        copy.tip = rows[-1]["uuid"]
        return copy

    def fork(self, name):
        """As `--fork-session` does it: from the last compaction on."""
        boundaries = [place for place, row in enumerate(self.rows) if row.get("subtype") == "compact_boundary"]
        return self.copy(name, self.rows[max(boundaries, default=0) :])

    def propose(self):
        return self.call("ExitPlanMode", {"plan": PLAN}, REFUSAL, error=True, toolDenialKind="user-rejected")

    def hand_over(self, name, plan=PLAN, feedback="", named=None):
        text = f"Implement the following plan:\n\n{plan}{pointer(named or self.path, 'exiting plan mode')}"
        if feedback:
            text += f"\n\nUser feedback on this plan: {feedback}"
        heir = Saved(self.machine, name, self.cwd).row("attachment", attachment={"type": "hook_success"})
        return heir.user(text, planContent=plan, planFeedback=feedback, origin={"kind": "auto-continuation"})
