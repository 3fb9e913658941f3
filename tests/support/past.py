"""Past sessions with dates, and the hooks that reach for them."""

import json
import os
import random
import time

from support.saved import Saved

GOAL, RULE, TASK = "Replace the cron jobs with a proper queue.", "Never skip a job.", "Port the mailer to Redis."
OTHER_GOAL, PIN = "Translate the invoices for the mailer.", "Amounts are whole cents."
OLD, NEW, THIRD = "3f9c0000-aaaa", "3f9d1111-bbbb", "5e5e2222-dddd"
SILENCE = (0, "", "")
DAY = 86_400


class Dated(Saved):
    """A session whose rows are written at noon, local time, on the day that `on` last named."""

    noon = 0.0

    def on(self, date):
        self.noon = time.mktime(time.strptime(f"{date} 12", "%Y-%m-%d %H"))
        return self

    def row(self, kind, **fields):
        super().row(kind, **fields)
        self.rows[-1]["timestamp"] = time.strftime("%Y-%m-%dT%H:%M:%S.000Z", time.gmtime(self.noon + self.count))
        return self


def save_aged(chat, seconds):
    """Save a session as last written so long ago."""
    os.utime(chat.save(), (time.time() - seconds,) * 2)
    return chat


def unlike_turns(chat, wording, count):
    """Turns of one wording, each with other made-up words for its `{}`, so that no two are merged."""
    letters = random.Random(0)
    for _ in range(count):
        chat.turn(wording.format(*("".join(letters.choices("bdgklmnprtaeiou", k=6)) for _ in range(3))))
    return chat


def titled(chat, title):
    chat.rows.append({"type": "custom-title", "customTitle": title, "sessionId": chat.name})
    return chat


def given(chat, text):
    """The row in which the client records what a hook gave the model."""
    return chat.row("attachment", attachment={"type": "hook_additional_context", "content": [text]})


def listed(machine, *words):
    return [session["id"] for session in machine.run("sessions", "--json", *words).json]


def found(machine, *arguments):
    """The session, turn and text of each thing that `recall` finds the user to have said."""
    results = machine.run("recall", "--json", *arguments).json["results"]
    return sorted((hit.get("session", ""), hit["turn"], hit["text"]) for hit in results if hit["speaker"] == "user")


def fails(outcome, *causes):
    return outcome.status == 1 and not outcome.out and all(cause in outcome.err for cause in causes)


def slash(machine, chat, line, *flags):
    return machine.hook("UserPromptSubmit", chat.path, *flags, prompt=f"/uncompact:{line}")


def to_model(outcome):
    """What a slash command gives the model. The prompt goes on."""
    assert outcome.json.keys() <= {"hookSpecificOutput", "systemMessage"} and outcome.context.startswith("[Uncompact] ")
    assert outcome.json["hookSpecificOutput"]["hookEventName"] == "UserPromptSubmit"
    return outcome.context


def to_user(outcome):
    """What a slash command shows the user. The prompt ends there."""
    assert outcome.json == {"decision": "block", "reason": outcome.json.get("reason")}
    return outcome.json["reason"]


def clear(machine, before, after, client="4001", **fields):
    """The two hooks of a /clear in the client with that process id. Returns the second's outcome."""
    machine.monkeypatch.setenv("CLAUDE_PID", client)
    assert machine.hook("SessionEnd", before.path, reason="clear", **fields) == SILENCE
    return machine.hook("SessionStart", after.path, source="clear")


def compact(machine, chat):
    """The brief that a compaction gets now."""
    machine.hook("PreCompact", chat.save())
    return machine.hook("SessionStart", chat.summarise().save()).context


def hold(machine, chat, command):
    """Why the guard holds a command; empty if it does not."""
    call = {"tool_name": "Bash", "tool_input": {"command": command}, "tool_use_id": "toolu_first"}
    answer = json.loads(machine.hook("PreToolUse", chat.save(), **call).out or "{}")
    return answer.get("hookSpecificOutput", {}).get("permissionDecisionReason", "")
