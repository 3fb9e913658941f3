"""The config file: how it is read and edited, and what overrides it."""

import os
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.machine import WINDOWS
from support.rows import Chat, opened

import build_zipapp


def test_a_flag_works_on_either_side_of_the_command_and_beats_the_file(machine):
    path = machine.transcript(opened().filler(40))
    machine.configure(max_tokens=300)
    sizes = [
        machine.run(*line.split(), "--json", "--transcript", path).json["tokens"]
        for line in ("dry-run", "--max-tokens 600 dry-run", "dry-run --max-tokens=600")
    ]
    assert 250 < sizes[0] <= 300 and 500 < sizes[1] == sizes[2] <= 600


@pytest.mark.parametrize(
    "content",
    [
        '\ufeff{\r\n\r\n"sections": ["work"]\r\n}\r\n',
        '{"Sections": "WORK", "Mode": "Local", "max_tokens": "900", "strict": null}',
        '{"sections": ["work"]}'.encode("utf-16"),
    ],
)
def test_a_config_as_editors_save_it_reads_like_a_clean_one(machine, content):
    machine.write(machine.config, content)
    assert (
        machine.brief(opened())
        == machine.brief(opened(), "--sections", "work")
        != machine.brief(opened(), "--sections", "work,project")
    )


@pytest.mark.parametrize(
    ("content", "cause"), [('{"max_token": 9}', 'spelt "max_tokens"'), ('{"strict": true,}', "trailing comma")]
)
def test_a_config_that_cannot_be_understood_names_the_cause(machine, content, cause):
    machine.write(machine.config, content)
    assert cause in machine.run("dry-run").err and cause in machine.run("status").out


@pytest.mark.parametrize(
    ("variable", "stored", "mode"),
    [("local", "api", "local"), (" Local", "", "local"), ("api", "local", "local"), ("api", "", "auto")],
)
def test_the_environment_can_only_make_the_mode_local(machine, monkeypatch, variable, stored, mode):
    machine.configure(mode=stored)
    monkeypatch.setenv("UNCOMPACT_MODE", variable)
    assert machine.run("status", "--json").json["mode"] == mode


def test_patterns_to_redact_are_taken_as_written(machine):
    machine.configure(redact=["ACME-\\d{2,4} ", "x,Y"], carry_over="True")
    status = machine.run("status", "--json").json
    assert (status["mode"], status["problems"]) == ("auto", [])
    brief = machine.brief(Chat().turn("Close ACME-123 today, plot x,Y and keep ACME-45, x and Y."))
    assert "Close [redacted]today, plot [redacted] and keep ACME-45, x and Y." in brief


@pytest.mark.parametrize(
    ("fault", "is_redacted"),
    [
        ({"redact": ["bluebird", "hunter2("]}, True),
        ({"redact": [7, "bluebird"]}, True),
        ({"redacts": ["bluebird"]}, True),
        ({"redact": 7}, False),
    ],
)
def test_a_fault_in_redact_is_reported_and_stops_uploads(machine, fault, is_redacted):
    machine.configure(mode="api", **fault)
    status = machine.run("status", "--json").json
    [problem] = status["problems"]
    assert status["mode"] == "local" and "redact" in problem and "hunter2" not in problem
    brief = machine.hook("SessionStart", machine.transcript(Chat().turn("Ship bluebird today."))).context
    assert ("Ship [redacted] today." if is_redacted else "Ship bluebird today.") in brief


@pytest.mark.parametrize("home", ["~", "relative"])  # Python makes the first of a user who has no home
def test_with_no_home_the_project_does_not_become_one(machine, own_cache, monkeypatch, home):
    for name in ("XDG_DATA_HOME", "APPDATA", "LOCALAPPDATA"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("USERPROFILE" if WINDOWS else "HOME", home)
    payload = machine.payload("SessionStart", machine.transcript(opened()))
    assert "cron jobs" in machine.spawn("run", "--scope", "user", stdin=payload).context
    for line in ("install --yes", "pin Never"):
        outcome = machine.spawn(*line.split())
        assert outcome.status == 1 and "set HOME" in outcome.err
    assert not list(machine.project.iterdir())


def test_edits_at_the_same_time_are_all_kept(machine):
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda number: machine.spawn("pin", f"Rule {number}."), range(8)))
    assert len(machine.run("pin", "--json").json) == 8


def test_a_file_that_windows_holds_for_a_moment_is_still_replaced(machine, monkeypatch):
    refusals, replace = [PermissionError(), PermissionError()], os.replace

    def busy(*paths):
        if refusals:
            raise refusals.pop()
        replace(*paths)

    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", busy)
        patch.setattr(sys, "platform", "win32")
        patch.setattr(sys, "argv", ["build_zipapp.py", "-o", "built.pyz"])  # it writes a file and takes no lock
        assert build_zipapp.main() == 0
    assert (machine.project / "built.pyz").read_bytes() == machine.pyz.read_bytes() and not refusals
