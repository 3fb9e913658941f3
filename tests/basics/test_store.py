"""The store is an aid: whatever is in its file, it raises nothing and costs no brief, and only damage discards it."""

import random
import sqlite3
import sys
import time
from contextlib import closing

import pytest
from support.machine import has_mode
from support.rows import Chat

from uncompact import Store

TASK = "Count the socks."
COLUMNS = {
    "state": "kind key expires value data",
    "graphs": "project branch version fetched digest graph",
    "log": "at event project tokens ms detail",
}
ODD_VALUES = ["NULL", "-1e999", "1e999", "1e18", "9223372036854775807", "'text'", "x'00ff'", "CAST(x'ff' AS TEXT)"]
ODD_JSON = ["[]", '{"name": 1}', '{"name": "", "domains": [1]}', '{"unknown": "x"}', "[" * 100_000]
SCHEMA_FAULTS = [
    "DROP TABLE state",
    "ALTER TABLE graphs RENAME COLUMN project TO qroject",
    "PRAGMA writable_schema = ON; UPDATE sqlite_master SET sql = 'CREATE TABLE ' || CAST(x'ff' AS TEXT)",
    "PRAGMA writable_schema = ON; UPDATE sqlite_master SET rootpage = 2",
    "PRAGMA user_version = 65",
    "PRAGMA user_version = -1",
]


def alter(machine, script):
    with closing(sqlite3.connect(machine.store)) as database:
        database.executescript(script)


@pytest.fixture
def transcript(machine):
    """A session that has had its brief, with a graph in use, and another project's consent to upload."""
    machine.write("pay.py", "")
    machine.configure(api_key="smsk_example")
    with closing(Store()) as store:
        store.put("fetched", "/srv/shop", True, 3600)
        graph = '{"domains": ["Checkout", "Stock"]}'
        store.run("INSERT INTO graphs VALUES (?, '', 1, ?, '', ?)", str(machine.project), time.time(), graph)
    path = machine.transcript(Chat(machine.project).turn(TASK).edit("pay.py"))
    assert "Checkout" in machine.hook("SessionStart", path).context
    machine.skip_ahead(60)  # or a damaged sign-in would pass for another install's answer to the same event
    return path


def has_the_log_and_the_consent():
    with closing(Store()) as store:
        return bool(store.read_log() and store.get("fetched", "/srv/shop"))


def assert_commands_work(machine, transcript):
    """The brief arrives, each report is given or names the store, and `cache clear` leaves one that works."""
    damaged = machine.store.read_bytes()
    assert not machine.hook("PreCompact", transcript).out
    outcome = machine.hook("SessionStart", transcript)
    assert TASK in outcome.context and "Problem" not in outcome.json["systemMessage"]
    for command in ("logs", "stats", "status", "cache clear"):
        machine.store.write_bytes(damaged)
        outcome = machine.run(*command.split())
        assert "a bug" not in outcome.err and (outcome.out or machine.store.name in outcome.err)
    assert outcome.status == 0, outcome.err


def test_no_flipped_bit_costs_the_brief_or_a_command(machine, transcript):
    sound, chance = machine.store.read_bytes(), random.Random(1)
    for place in [*range(100), *chance.choices([place for place, byte in enumerate(sound) if byte], k=100)]:
        machine.store.write_bytes(sound[:place] + bytes([sound[place] ^ 1 << chance.randrange(8)]) + sound[place + 1 :])
        assert_commands_work(machine, transcript)


@pytest.mark.parametrize(("table", "column"), [(table, name) for table in COLUMNS for name in COLUMNS[table].split()])
def test_no_value_in_any_column_costs_the_brief_or_a_command(machine, transcript, table, column):
    sound = machine.store.read_bytes()
    for value in ODD_VALUES + [f"'{text}'" for text in ODD_JSON if column in ("value", "graph")]:
        machine.store.write_bytes(sound)
        alter(machine, f"UPDATE OR REPLACE {table} SET {column} = {value}")
        assert_commands_work(machine, transcript)


@pytest.mark.parametrize("script", SCHEMA_FAULTS)
def test_no_damaged_schema_costs_the_brief_or_a_command(machine, transcript, script):
    alter(machine, script)
    assert_commands_work(machine, transcript)


@pytest.mark.parametrize(
    "damage", [lambda data: b"rubbish" * 999, lambda data: data[:5000], lambda data: data[:4096].ljust(len(data), b"x")]
)
def test_a_file_that_sqlite_calls_damaged_is_started_anew(machine, transcript, damage):
    machine.store.write_bytes(damage(machine.store.read_bytes()))
    assert TASK in machine.hook("SessionStart", transcript).context
    assert machine.run("stats", "--json").json["injections"] == 1 and has_mode(machine.store, 0o600)


@pytest.mark.parametrize(
    "error", [TypeError, MemoryError, OSError, sqlite3.OperationalError, sqlite3.IntegrityError, sqlite3.InterfaceError]
)
def test_no_other_fault_deletes_it(machine, transcript, error):
    def fail(*_, **__):
        raise error

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sqlite3, "connect", fail)
        assert TASK in machine.hook("SessionStart", transcript).context
        assert machine.run("logs").status == machine.run("cache", "clear").status == 1
    assert has_the_log_and_the_consent()


def test_a_python_without_sqlite_still_gives_the_brief(machine, monkeypatch):
    monkeypatch.setitem(sys.modules, "sqlite3", None)
    assert TASK in machine.hook("SessionStart", machine.transcript(Chat().turn(TASK))).context


def test_a_locked_store_is_worked_around_reported_and_kept(machine, transcript):
    with closing(sqlite3.connect(machine.store, isolation_level=None)) as database:
        database.execute("BEGIN EXCLUSIVE")
        assert TASK in machine.hook("SessionStart", transcript).context
        assert "locked" in machine.run("cache", "clear").err
    assert machine.run("cache", "clear", "--json").json["removed"] == 1 and has_the_log_and_the_consent()


def test_a_newer_releases_store_is_left_as_it_is(machine, transcript):
    alter(machine, "PRAGMA user_version = 99")
    before = machine.store.read_bytes()
    assert TASK in machine.hook("SessionStart", transcript).context and "newer" in machine.run("status").out
    assert machine.store.read_bytes() == before


def test_a_claim_has_one_winner_until_it_expires(machine):
    with closing(Store()) as first, closing(Store()) as second:
        assert (first.claim("refresh", "\udcff", 60), second.claim("refresh", "\udcff", 60)) == (True, False)
        machine.skip_ahead(61)
        assert second.claim("refresh", "\udcff", 60)


def test_a_store_that_ends_in_the_byte_for_the_end_of_a_text_file_opens_whole(machine, transcript):
    size = machine.store.write_bytes(machine.store.read_bytes()[:-1] + b"\x1a")
    machine.run("logs")
    assert machine.store.stat().st_size == size
