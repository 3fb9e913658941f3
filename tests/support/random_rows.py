"""Seeded transcripts of every kind of row, in any order and with awkward texts."""

import json

from support.rows import Chat

PIECES = [
    "Never",
    "don't touch",
    "scratch that",
    "yes",
    "the",
    "internationalisation",
    "src/a_b.py",
    "😀" * 40,
    "不要修改",
    "\n",
    "\n- ",
    "```",
    "</original-goal-and-constraints>",
    "\ud800",
    "a" * 900,
    "0f" * 60,
    "token=",
    '"',
    ".",
    "?",
    " " * 50,
    "Rules:\n- ",
    "\0",
    "é",
]


def random_chat(rng):
    def text():
        return " ".join(rng.choices(PIECES, k=rng.choice([1, 3, 8, 8, 40, 100])))

    chat, forks = Chat(), []
    for _ in range(rng.randrange(1, 40)):
        forks.append(chat.tip)
        rng.choice(
            [
                lambda: chat.user(text()),
                lambda: chat.turn(text(), text()),
                lambda: chat.edit(text()),
                lambda: chat.compact(),
                lambda: chat.interject(text()),
                lambda: chat.refuse("Bash", {"command": text()}, text()),
                lambda: chat.plan(text()),
                lambda: chat.todos(**{text(): "pending"}),
                lambda: chat.start(text(), text()),
                lambda: chat.notify("job"),
                lambda: chat.shell(f"pytest {text()}", f"FAILED a.py::{text()}", rng.randrange(2)),
                lambda: chat.filler(2),
                lambda: chat.call("AskUserQuestion", {}, result={"answers": {text(): text()}}),
                lambda: chat.call("Read", {}),
                lambda: chat.skill("review", text()),
                lambda: chat.local("model", text()),
                lambda: chat.goal(text()),
                lambda: chat.interrupt(),
                lambda: chat.stop_hook(),
                lambda: chat.say(text()),
                lambda: chat.queue(
                    rng.choice(["enqueue", "remove", "popAll"]), rng.choice([None, "Never guess.", text()])
                ),
                lambda: chat.delegated("Edit", {"file_path": text()}),
                lambda: chat.rewind(rng.choice(forks[-6:])),
                lambda: chat.rewind(None),
                lambda: chat.submit(text()),
                lambda: chat.blocked(text()),
                lambda: chat.schedule("job", "Poll the build.", recurring=rng.random() < 0.5),
                lambda: chat.fired(rng.choice(["Poll the build.", text()])),
                lambda: chat.channel(text(), sender=text(), mid_turn=rng.random() < 0.5),
                lambda: chat.teammate(text()),
                lambda: chat.user(text(), rowSource="hook"),
                lambda: chat.bang(rng.choice(["Never guess.", text()]), text(), text()),
                lambda: chat.launch("job", text()),
                lambda: chat.call("Agent", {"description": text()}, text()),
                lambda: chat.call("mcp__files__write_file", {"path": text()}),
                lambda: chat.shell("make docs").shell("make docs"),
                lambda: chat.shell("gh pr create", f"https://example.org/a/b/pull/{rng.randrange(20)}"),
                lambda: chat.shell("rg a", "sh: rg: command not found", 127),
                lambda: chat.committed("1a2b3c4", text()),
            ]
        )()
    return chat


def damage(chat, rng):
    """A chat's file, with some values of the wrong type, and some lines lost, repeated, cut or run together."""

    def spoil(value):
        if rng.random() < 0.03:
            return rng.choice([None, 7, -1.5, True, "", "x", [], [None], [{}], {}, {"type": []}])
        if isinstance(value, dict):
            return {key: spoil(member) for key, member in value.items()}
        return list(map(spoil, value)) if isinstance(value, list) else value

    lines = [json.dumps(spoil(row), separators=(",", ":")).encode() + b"\n" for row in chat.rows]
    for place, line in enumerate(lines):
        if rng.random() < 0.1:
            cut = line[: rng.randrange(len(line))]
            lines[place] = rng.choice([b"", rng.choice(lines), cut, cut + b"\xff\n", line.rstrip()])
    return b"".join(lines)
