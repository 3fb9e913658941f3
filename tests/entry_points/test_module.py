"""The shape of the module, and what a hook imports."""

import ast
import re
import sys
from collections import Counter

import pytest
from support.machine import ROOT
from support.rows import opened

import uncompact

COSTLY = {"urllib.request", "ssl", "zipfile", "hashlib", "tempfile", "typing", "dataclasses", "difflib", "pathlib"}
PARTS = [
    "Basics",
    "Redaction",
    "Transcripts",
    "Session",
    "Project map",
    "Brief",
    "Guard",
    "History",
    "Install",
    "Entry points",
]


@pytest.mark.parametrize("warm", [True, False])
def test_a_hook_imports_nothing_costly(machine, warm):
    machine.commit({"jobs.py": ""})
    path = machine.transcript(opened())
    if warm:
        machine.hook("PreCompact", path)
        machine.finish_background()
    command = [sys.executable, "-ISX", "importtime", machine.pyz, "run"]
    report = machine.spawn(command=command, stdin=machine.payload("SessionStart", path)).err
    _, _, by_the_program = report.rpartition("| runpy")  # Python 3.9 imports typing to start any zipapp
    imported = set(re.findall(r"\| +([A-Za-z_]\S*)", by_the_program))
    assert {"argparse", "sqlite3"} <= imported and not imported & COSTLY
    assert "subprocess" not in imported or not warm  # without a ranked map it asks git


def test_loading_the_module_imports_no_plumbing(machine):
    script = f"import sys; sys.path.insert(0, {str(ROOT)!r}); import uncompact; print(*sys.modules)"
    imported = set(machine.spawn(command=[sys.executable, "-ISBc", script]).out.split())
    plumbing = {"argparse", "subprocess", "sqlite3", "threading", "shlex", "datetime"}
    assert "uncompact" in imported and not imported & (COSTLY | plumbing)


@pytest.fixture(scope="module")
def parts():
    """Each part's title and source."""
    _, *pieces = re.split(r"(?m)^# ==== (.+?) =+$", (ROOT / "uncompact.py").read_text(encoding="utf-8"))
    return list(zip(pieces[::2], pieces[1::2]))


def defined_in(source):
    """The top-level names that some source defines."""
    names = []
    for node in ast.parse(source).body:
        if isinstance(node, (ast.FunctionDef, ast.ClassDef)):
            names.append(node.name)
        elif isinstance(node, (ast.Assign, ast.AnnAssign)):
            targets = node.targets if isinstance(node, ast.Assign) else [node.target]
            names += [name.id for target in targets for name in ast.walk(target) if isinstance(name, ast.Name)]
    return names


def test_the_docstring_lists_the_ten_parts_in_their_order(parts):
    assert [title for title, _ in parts] == re.findall(r"(?m)^    (\S.*?)  ", uncompact.__doc__) == PARTS


def test_every_name_that_the_docstring_points_to_exists(parts):
    named = re.findall(r"`(\w+)`", uncompact.__doc__)
    defined = {name for _, source in parts for name in defined_in(source)} | set(dir(uncompact.ClaudeReader))
    assert len(named) > 10 and not set(named) - defined


def test_each_part_opens_with_what_comes_in_what_goes_out_and_what_holds(parts):
    for title, source in parts:
        head = source.partition("\n\n")[0]
        assert all(f"\n# {label}:" in head for label in ("In", "Out", "What always holds")), title


def test_no_name_is_defined_twice(parts):
    counts = Counter(name for _, source in parts for name in defined_in(source))
    assert not [name for name, count in counts.items() if count > 1]


def test_each_part_uses_only_the_parts_above_it(parts):
    below, too_early = set(), {}
    for title, source in reversed(parts):
        used = {node.id for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Name)}
        too_early.update(dict.fromkeys(used & below, title))
        below.update(defined_in(source))
    assert not too_early
