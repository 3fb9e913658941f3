"""Take a brief apart."""

OPEN, CLOSE = "<original-goal-and-constraints>", "</original-goal-and-constraints>"


def goal_block(brief):
    return brief[brief.index(OPEN) : brief.index(CLOSE) + len(CLOSE)] if OPEN in brief else ""


def _under(heading, brief):
    lines = brief.partition(f"## {heading}\n")[2].partition("\n## ")[0].splitlines()
    return [line for line in lines if not line.startswith(("Left out: ", "To search: "))]


def record(brief):
    """The lines of what the user said."""
    return _under("What the user said", brief)


def work(brief):
    """The lines of where the work stopped."""
    return _under("Where the work stopped", brief)


def steps(brief):
    """What the model last wrote and ran, in order."""
    return [line.removeprefix("- ") for line in work(brief) if line.startswith("- ")]


def after(lead, brief):
    """The rest of the line that starts with `lead`; empty if the brief has work to show but no such line."""
    assert work(brief)
    return next((line[len(lead) :] for line in brief.splitlines() if line.startswith(lead)), "")


def left_out(brief):
    """The counts on the last line, by singular noun."""
    counts = brief.splitlines()[-1].partition("Left out: ")[2].partition(".")[0]
    pairs = (count.removeprefix("words from ").split(" ", 1) for count in counts.split(", ") if count)
    return {noun.removesuffix("s"): int(number.replace(",", "")) for number, noun in pairs}
