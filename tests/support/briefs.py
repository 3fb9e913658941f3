"""Take a brief apart."""

import re

OPEN, CLOSE = "<original-goal-and-constraints>", "</original-goal-and-constraints>"


def goal_block(brief):
    """The pins and the user's earlier words, with their tags."""
    return brief[brief.index(OPEN) : brief.index(CLOSE) + len(CLOSE)] if OPEN in brief else ""


def _under(heading, brief):
    lines = brief.partition(f"## {heading}")[2].partition("\n## ")[0].splitlines()[1:]
    return [line for line in lines if not line.startswith(("No room for ", "To search: "))]


def latest(brief):
    """The lines of the latest request and the work on it."""
    return _under("Latest request", brief)


def learnt(brief):
    """The lines of what the session learnt."""
    return _under("Learnt", brief)


def record(brief):
    """The lines of what the user said, in order: the earlier ones, then from the latest request on, in quotes."""
    return [line for line in goal_block(brief).splitlines() + latest(brief) if re.match(r"t\d+ ", line)]


def work(brief):
    """The lines of the work and of what was learnt, without the user's words."""
    return [line for line in latest(brief) + learnt(brief) if not re.match(r"t\d+ ", line)]


def steps(brief):
    """What the model last wrote and ran, in order."""
    return [line.removeprefix("- ") for line in latest(brief) if line.startswith("- ")]


def after(lead, brief):
    """The rest of the line that starts with `lead`; empty if the brief has a latest request but no such line."""
    lines = [line[len(lead) :] for line in brief.splitlines() if line.startswith(lead)]
    assert lines or latest(brief)
    return lines[0] if lines else ""


def left_out(brief):
    """The counts on the last line, under "pin" and "sentence"."""
    counts = re.findall(r"([\d,]+) (pin|sentence)", brief.splitlines()[-1].partition("To search")[0])
    return {noun: int(number.replace(",", "")) for number, noun in counts}


def summariser_stops(machine, path, summary, **fields):
    """The hook with which the client shows a summary before the model gets it."""
    reply = f"<analysis>Notes.</analysis>\n<summary>\n{summary}\n</summary>"
    usual = {"agent_id": "a0c0ffee", "agent_type": "", "last_assistant_message": reply}
    assert machine.hook("SubagentStop", path, **{**usual, **fields}).out == ""


def compaction(machine, chat, summary=None, worker=True, **fields):
    """Run a compaction's hooks as the client does, and give the last one's outcome. An old client shows no summary."""
    path = machine.transcript(chat)
    machine.hook("PreCompact", path, **fields)
    if worker:
        machine.finish_background()
    if summary is not None:
        summariser_stops(machine, path, summary)
    return machine.hook("SessionStart", path)


def stored(machine):
    """The bytes of all our own files but the config, as text."""
    files = [*machine.store.parent.rglob("*"), machine.pins]
    return b"\n".join(file.read_bytes() for file in files if file.is_file()).decode(errors="replace")
