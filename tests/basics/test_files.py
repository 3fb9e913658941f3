"""A file is replaced in one step, whoever else holds it and whenever the writer dies."""

import json
import os
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest
from support.machine import ROOT, WINDOWS


def test_a_file_is_replaced_once_its_reader_lets_go(machine):
    machine.run("pin", "Always lint.")
    with machine.pins.open("rb") as reader:  # which on Windows keeps it from being replaced
        threading.Timer(0.5 * WINDOWS, reader.close).start()
        assert machine.run("pin", "Never guess.").status == 0
    assert len(machine.run("pin", "--json").json) == 2


def test_sixteen_edits_at_once_are_all_kept_while_the_file_is_being_read(machine):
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


# Runs a command, and dies without warning just before the Nth call that opens, alters or moves a JSON file.
KILLER = """import os, sys, uncompact
left = int(sys.argv[1])
def watch(event, arguments):
    global left
    if event in ("open", "os.rename", "os.chmod", "os.chown") and ".json." in str(arguments[0]):
        left -= 1
        left or os._exit(9)
sys.addaudithook(watch)
uncompact.main(sys.argv[2:])"""


@pytest.fixture
def killed(machine, bytecode_cache):
    variables = {"PYTHONPATH": str(ROOT), "PYTHONPYCACHEPREFIX": str(bytecode_cache / "python")}
    return lambda call, line: (
        machine.spawn(command=[sys.executable, "-c", KILLER, str(call), *line.split()], **variables).status == 9
    )


@pytest.mark.parametrize("line", ["install --yes --max-tokens 900", "pin Never guess.", "auth logout"])
def test_a_kill_at_any_point_of_a_write_leaves_the_old_file_or_the_new(machine, killed, line):
    files = {
        machine.settings: {"model": "opus"},
        machine.config: {"api_key": "smsk_x", "strict": True},
        machine.pins: {"projects": {str(machine.project): ["Always lint."]}},
    }
    states, was_killed = [], True
    while was_killed:
        for file, content in files.items():
            machine.write(file, content)
        was_killed = killed(len(states) + 1, line)
        states.append([json.loads(file.read_bytes()) for file in files])
    old, new = list(files.values()), states[-1]
    assert len(states) > 3 and old != new
    assert all(content in either for state in states for content, *either in zip(state, old, new))


@pytest.mark.parametrize("next_command", ["install", "uninstall"])
def test_the_next_command_removes_the_copies_of_the_settings_that_a_killed_install_left(machine, killed, next_command):
    machine.write(machine.settings, {"model": "opus"})
    call = 1
    while killed(call, "install --yes"):
        machine.write(f"{machine.settings}.4242.tmp", '{"hooks": "uncompact"}')  # as an earlier release named them
        assert machine.run(next_command, "--yes").status == 0
        assert not [name for name in os.listdir(machine.settings.parent) if name.endswith("tmp")]
        machine.run("uninstall", "--total", "--yes")
        call += 1
    assert call > 3
