"""The module's one-way order, and what a hook imports."""

import dis
import re
import sys
from types import CodeType

from support.machine import ROOT
from support.rows import opened

COSTLY = {"urllib.request", "ssl", "zipfile", "hashlib", "tempfile", "typing", "dataclasses", "difflib", "argparse"}


def test_an_installed_hook_imports_nothing_costly(machine):
    machine.commit({"jobs.py": ""})
    command = [sys.executable, "-ISX", "importtime", machine.pyz, "run", "--hook"]
    report = machine.spawn(command=command, stdin=machine.payload("SessionStart", machine.transcript(opened()))).err
    _, _, by_the_program = report.rpartition("| runpy")  # Python 3.9 imports typing to start any zipapp
    imported = set(re.findall(r"\| +([A-Za-z_]\S*)", by_the_program))
    assert "sqlite3" in imported and not imported & COSTLY


def list_globals_used(code):
    yield from (step.argval for step in dis.get_instructions(code) if step.opname in ("LOAD_GLOBAL", "LOAD_NAME"))
    for inner in code.co_consts:
        yield from list_globals_used(inner) if isinstance(inner, CodeType) else ()


def test_each_part_uses_only_the_parts_above_it_and_defines_no_name_again():
    _, *parts = re.split(r"(?m)^# ==== .*", (ROOT / "uncompact.py").read_text(encoding="utf-8"))
    below = []
    for source in reversed(parts):
        code = compile(f"from __future__ import annotations\n{source}", "part", "exec")
        assert not set(list_globals_used(code)).intersection(below)
        below += [step.argval for step in dis.get_instructions(code) if step.opname == "STORE_NAME"]
    assert len(parts) > 1 and not [name for name in set(below) - {"annotations"} if below.count(name) > 1]
