"""How many small faults in the code from rows to brief do the tests catch? Run it with `make mutate`.

Each fault of a seeded random sample is written to a temporary copy of the project, and the tests that reach its
statement run, quickest first, until one fails. Some faults change nothing that a user could see, so 100% is no aim.

The faults come from `ast`, not from a mutation tool. Over half of cosmic-ray's swap one operator for every other
(`==` for `is`, `+` for `>>`); it leaves no statement out; and it runs the whole test command for each fault.
This script needs `fork`, so it does not run on Windows.
"""

import argparse
import ast
import copy
import importlib
import os
import random
import shutil
import signal
import sys
import tempfile
import time
from collections import defaultdict
from functools import cache
from pathlib import Path
from typing import NamedTuple

import pytest

ROOT = Path(__file__).resolve().parents[2]
STRETCHES = {  # of `# ----` headings: the first of each, and the one at which it ends
    "Shell lines": "Finding sessions",
    "Pastes": "What a project says of itself",
    "Pins": "The hooks of a compaction",
}
TESTS = ["tests/transcripts", "tests/session", "tests/brief", "tests/guard", "tests/history"]
TEST_SECONDS = 30  # a fault that makes a test take longer is caught
SWAPS = {
    ast.Eq: ast.NotEq, ast.NotEq: ast.Eq, ast.Lt: ast.LtE, ast.LtE: ast.Lt, ast.Gt: ast.GtE, ast.GtE: ast.Gt,
    ast.In: ast.NotIn, ast.NotIn: ast.In, ast.Is: ast.IsNot, ast.IsNot: ast.Is, ast.And: ast.Or, ast.Or: ast.And,
    ast.Add: ast.Sub, ast.Sub: ast.Add, ast.Mult: ast.FloorDiv, ast.Div: ast.Mult, ast.FloorDiv: ast.Mult,
}  # fmt: skip


class Fault(NamedTuple):
    node: ast.AST
    replacement: ast.AST
    statement: ast.stmt


def changed(node, **fields):
    other = copy.copy(node)
    vars(other).update(fields)
    return other


def replacements(node):
    """The faulty forms of a node: another operator, a constant off by one, or a part left out."""
    if type(getattr(node, "op", None)) in SWAPS:
        yield changed(node, op=SWAPS[type(node.op)]())
    if isinstance(node, ast.Compare):
        yield changed(node, ops=[SWAPS[type(node.ops[0])](), *node.ops[1:]])
    elif isinstance(node, ast.BoolOp):
        for dropped in node.values:
            yield changed(node, values=[value for value in node.values if value is not dropped])
    elif isinstance(node, ast.UnaryOp):
        yield node.operand
    elif isinstance(node, ast.IfExp):
        yield changed(node, body=node.orelse, orelse=node.body)
    elif isinstance(node, ast.Constant) and isinstance(node.value, (int, float)):
        yield ast.Constant(not node.value if isinstance(node.value, bool) else node.value + 1)
    elif isinstance(node, (ast.Continue, ast.Break, ast.Raise, ast.Delete, ast.AugAssign)) or has_side_effect(node):
        yield ast.Pass()


def has_side_effect(node):
    if isinstance(node, ast.Assign):
        return not isinstance(node.targets[0], (ast.Name, ast.Tuple))
    return isinstance(node, ast.Expr) and not isinstance(node.value, ast.Constant)


def faults_in(node, statement=None):
    statement = node if isinstance(node, ast.stmt) else statement
    for replacement in replacements(node):
        yield Fault(node, replacement, statement)
    if not isinstance(node, ast.JoinedStr):  # before Python 3.12, the places inside an f-string are not sure
        for child in ast.iter_child_nodes(node):
            yield from faults_in(child, statement)


@cache
def core_lines(source):
    numbers, unseen, end = set(), dict(STRETCHES), None
    for number, line in enumerate(source.split("\n"), 1):
        if line.startswith("# ---- "):
            heading = line.strip("# -")
            end = None if heading == end else unseen.pop(heading, end)
        if end:
            numbers.add(number)
    if unseen or end:
        sys.exit(f"uncompact.py has no heading {end or next(iter(unseen))!r}")
    return numbers


def all_faults(source):
    """Those in functions. The tables and limits outside them are tuned on data, which no test pins."""
    lines = core_lines(source)
    tops = [node for node in ast.parse(source).body if node.lineno in lines]
    functions = [node for top in tops for node in (top.body if isinstance(top, ast.ClassDef) else [top])]
    bodies = [function.body for function in functions if isinstance(function, ast.FunctionDef)]
    return [fault for body in bodies for statement in body for fault in faults_in(statement)]


def with_fault(source, fault):
    node, lines = fault.node, source.encode().split(b"\n")
    text = ast.unparse(fault.replacement)
    if isinstance(node, ast.expr):
        text = f"({text})"
    line = lines[node.lineno - 1][: node.col_offset] + text.encode() + lines[node.end_lineno - 1][node.end_col_offset :]
    return b"\n".join([*lines[: node.lineno - 1], line, *lines[node.end_lineno :]])


class Trial:
    """A pytest plugin that runs the tests once to see which lines each reaches, and then again for each fault."""

    def __init__(self, module, faults):
        self.module, self.source, self.faults = module, module.read_text(encoding="utf-8"), faults
        self.tests_by_line = defaultdict(set)
        self.seconds = {}
        self.failed = False

    def pytest_runtest_logreport(self, report):
        self.failed = self.failed or report.failed

    def passes(self, test):
        self.failed = False
        signal.alarm(TEST_SECONDS)
        test.ihook.pytest_runtest_protocol(item=test, nextitem=test.session)  # keeps what the whole session shares
        signal.alarm(0)
        return not self.failed

    def trace(self, test):
        lines, path = core_lines(self.source), str(self.module)

        def note_line(frame, event, argument):
            self.tests_by_line[frame.f_lineno].add(test)
            return note_line

        def enter(frame, event, argument):
            return note_line if frame.f_lineno in lines and frame.f_code.co_filename == path else None

        started = time.process_time()
        sys.settrace(enter)
        passed = self.passes(test)
        sys.settrace(None)
        if passed:
            self.seconds[test] = time.process_time() - started
        else:
            print(f"left out, since it fails with no fault: {test.nodeid}")

    def is_caught(self, fault):
        lines = range(fault.statement.lineno, fault.node.end_lineno + 1)
        tests = {test for line in lines for test in self.tests_by_line[line] if test in self.seconds}
        self.module.write_bytes(with_fault(self.source, fault))
        if not os.fork():
            status = 1
            try:
                importlib.reload(sys.modules["uncompact"])
                status = int(not all(map(self.passes, sorted(tests, key=self.seconds.get))))
            finally:
                os._exit(status)
        return os.wait()[1] != 0

    def pytest_runtestloop(self, session):
        for test in session.items:
            self.trace(test)
        caught = 0
        for fault in self.faults:
            if self.is_caught(fault):
                caught += 1
            else:
                before, after = ast.unparse(fault.node), ast.unparse(fault.replacement)
                print(f"survived: uncompact.py:{fault.node.lineno}: {before}  ->  {after}", flush=True)
        print(f"caught {caught} of {len(self.faults)} ({caught / len(self.faults):.0%})")
        return True


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--count", type=int, default=100)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        project = Path(folder).resolve() / "project"
        shutil.copytree(ROOT, project, ignore=shutil.ignore_patterns(".git", ".venv*", ".windows", "*cache*"))
        module = project / "uncompact.py"
        faults = all_faults(module.read_text(encoding="utf-8"))
        print(f"seed {options.seed}: {options.count} of {len(faults)} possible faults", flush=True)
        trial = Trial(module, random.Random(options.seed).sample(faults, options.count))
        os.chdir(project)
        sys.dont_write_bytecode = True  # or a fault could be taken for the one before it
        flags = [
            "-p",
            "no:terminal",
            "-p",
            "no:cacheprovider",
            "-o",
            "addopts=--import-mode=importlib",
            "--assert=plain",
            "--capture=no",
        ]
        pytest.main([*flags, f"--basetemp={folder}/tests", *TESTS], plugins=[trial])


if __name__ == "__main__":
    main()
