"""Child processes: their pipes, their time limit and what they leave behind."""

import json
import os
import select
import sys

import pytest
from support.machine import eventually, needs_posix

import uncompact

DETACH = uncompact._detach  # each test's machine replaces it


def python(script, seconds, given=b""):
    command = [sys.executable, "-ISc", "import os, sys, time; " + script]
    return uncompact._execute(command, seconds, dict(os.environ), given)


def test_a_child_may_write_much_before_it_reads_or_never_read():
    much = b"x" * 500_000
    script = "sys.stderr.write('x' * 500_000); sys.stdout.write(sys.stdin.read()); sys.exit(3)"
    assert python(script, 60, much) == (3, much, much)
    assert python("os.write(1, b'ok')", 60, much) == (0, b"ok", b"")


def test_a_program_that_cannot_start_is_an_outcome_and_no_error(machine):
    assert uncompact._execute(["no-such-program"], 60, dict(os.environ)) == (-1, b"", b"there is no no-such-program")
    assert uncompact._execute([str(machine.write("notes.txt", "words"))], 60, dict(os.environ)).status == -1


@pytest.mark.parametrize("script", ["time.sleep(600)", "os.close(1); os.close(2); time.sleep(600)"])
def test_a_child_that_takes_too_long_is_given_up(script):
    assert python(script, 0.5) == (-1, b"", b"no answer in time")


@needs_posix("process groups and named pipes")
def test_a_child_that_is_given_up_takes_its_own_children_with_it(machine):
    os.mkfifo("pipe")
    reading = os.open("pipe", os.O_RDONLY | os.O_NONBLOCK)
    command = ["sh", "-c", "(echo started; exec sleep 60) >pipe & wait"]
    assert uncompact._execute(command, 1, dict(os.environ)).status == -1
    os.set_blocking(reading, True)
    with open(reading, "rb") as pipe:
        assert select.select([pipe], [], [], 30)[0] and os.read(reading, 99) == b"started\n"
        assert select.select([pipe], [], [], 30)[0] and pipe.read() == b""  # only once its last writer has ended


REPORTER = """import json, os, sys
with open("report.tmp", "w") as file:
    json.dump([sys.argv[1:], os.environ["ERRAND"], sys.stdin.read(), sys.flags.no_site], file)
print("unheard")
os.replace("report.tmp", "report")"""


def test_a_detached_child_gets_its_arguments_and_variables_and_none_of_our_streams(machine, monkeypatch):
    script = machine.write("child.py", REPORTER)
    monkeypatch.setattr(uncompact, "_find_own_file", lambda: str(script))
    assert DETACH(["a b", "--c"], {"ERRAND": "count"})
    report = machine.project / "report"
    eventually(report.exists)
    assert json.loads(report.read_bytes()) == [["a b", "--c"], "count", "", 1]
    monkeypatch.setattr(sys, "executable", str(machine.folder / "gone"))
    assert not DETACH([], {})
