"""At these sizes a quadratic pattern would not finish. `make bench` shows how the time grows."""

import pytest
from support import hostile

import uncompact


@pytest.mark.parametrize("piece", hostile.PIECES)
def test_hostile_text_is_read_to_the_end(machine, piece):
    for name in ("README.md", "CLAUDE.md", "pyproject.toml", "go.mod", "pom.xml"):
        machine.write(name, piece * (60_000 // len(piece)))
    path = machine.transcript(hostile.chat(piece, uncompact.MAX_MESSAGE // 2))
    assert machine.run("dry-run", "--json", "--transcript", path).json["task"] == "Paint the shed."
    assert "Never guess." in machine.run("recall", "guess", "--transcript", path).out
