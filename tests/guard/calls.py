"""Send calls to the guard as the client does, and read its answers."""

import re

from support.rows import Chat

RULE, PUSH = "Never push without asking me first.", "git push origin main"
HELD = "Uncompact held this call once"
SILENCE = (0, "", "")


def told(machine, *messages):
    """A chat in which the user has said these things. The last is the request under way."""
    chat = Chat(machine.project).turn("Replace the cron jobs with a proper queue.")
    for message in messages[:-1]:
        chat.turn(message)
    return chat.user(messages[-1])


def forbidding(machine, limit=RULE):
    return told(machine, limit, "Port the mailer to the queue.")


def call(line=PUSH, **fields):
    """The payload's fields for a shell line, or for "Edit PATH"."""
    tool, arguments = ("Edit", {"file_path": line[5:]}) if line.startswith("Edit ") else ("Bash", {"command": line})
    return {"tool_name": tool, "tool_input": arguments, "tool_use_id": "toolu_first", **fields}


def split_cases(table):
    """A table's keys, each with every one of its cases. Those are parted by `¦` or a line's end."""
    return [(key, case.strip()) for key, cases in table.items() for case in re.split("[¦\n]", cases)]


def reason_in(outcome):
    """Why the guard denies a call; empty if it leaves the call to the client. It may make no other decision."""
    assert outcome.status == 0
    if not outcome.out or list(outcome.json) == ["systemMessage"]:
        return ""
    reason = outcome.json["hookSpecificOutput"]["permissionDecisionReason"]
    answer = {"hookEventName": "PreToolUse", "permissionDecision": "deny", "permissionDecisionReason": reason}
    assert outcome.json == {"hookSpecificOutput": answer} and reason.startswith(HELD)
    return reason


def guard(machine, transcript, line=PUSH, **fields):
    """Why a first try at a call is held; empty if it is not."""
    path = machine.transcript(transcript) if isinstance(transcript, Chat) else transcript
    outcome = machine.hook("PreToolUse", path, **call(line, **fields))
    assert not outcome.err
    return reason_in(outcome)


def quotes(reason):
    """The lines between a reason's first and last, without the stock reply that a short message is shown after."""
    return reason.replace(' (after your "Finished.")', "").splitlines()[1:-1]


def logged(machine):
    return [(entry["event"], entry["detail"]) for entry in machine.run("logs", "--json").json]
