"""Files that others hold, and children. `make test-windows` runs these under wine."""

import json
import os
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from support.machine import WINDOWS

import uncompact


def test_a_file_is_replaced_once_its_reader_lets_go(machine, monkeypatch):
    machine.run("pin", "Always lint.")
    refusals, replace = [], os.replace

    def replace_and_let_go(*paths):
        try:
            replace(*paths)
        except PermissionError:
            refusals.append(paths)
            reader.close()
            raise

    monkeypatch.setattr(os, "replace", replace_and_let_go)
    with machine.pins.open("rb") as reader:
        assert machine.run("pin", "Never guess.").status == 0
    assert len(machine.run("pin", "--json").json) == 2 and len(refusals) == WINDOWS


def test_sixteen_pins_at_once_are_all_kept_while_the_file_is_being_read(machine):
    machine.run("pin", "Always lint.")
    done = threading.Event()

    def read():
        while not done.wait(0.005):
            with suppress(PermissionError):  # Windows refuses a reader while the file is being replaced
                assert json.loads(machine.pins.read_bytes())["projects"]

    with ThreadPoolExecutor(17) as pool:
        reading = pool.submit(read)
        try:
            outcomes = list(pool.map(lambda number: machine.spawn("pin", f"Mind step {number}."), range(16)))
        finally:
            done.set()
    reading.result()
    assert {(outcome.status, outcome.err) for outcome in outcomes} == {(0, "")}
    assert len(machine.run("pin", "--json").json) == 17


# Holds its parent's output until it is told to go, or gives up and says so.
GRANDCHILD = """import os, time
open("started", "w").close()
for _ in range(1200):
    if os.path.exists("go"):
        break
    time.sleep(0.05)
else:
    open("outwaited", "w").close()"""
CHILD = """import os, subprocess, sys, time
subprocess.Popen([sys.executable, "-ISc", sys.argv[1]], stdout=sys.stdout, stderr=sys.stderr)
while not os.path.exists("started"):
    time.sleep(0.05)
os.write(1, b"done")
time.sleep(600)"""


def test_a_grandchild_that_holds_the_output_is_not_waited_for(machine):
    command = [sys.executable, "-ISc", CHILD, GRANDCHILD]
    try:
        assert uncompact._execute(command, 2, dict(os.environ)) == (-1, b"", b"no answer in time")
        assert not (machine.project / "outwaited").exists()
    finally:
        machine.write("go", "")
