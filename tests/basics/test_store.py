"""The store is an aid: whatever is in its file, it raises nothing, costs no brief and can be cleared."""

import json
import random
import sqlite3
import sys
import time
from contextlib import closing

import pytest
from support.rows import Chat

from uncompact import Graph, ProjectMap, Store, _load_graph, _save_graph

TASK = "Count the socks."
VALUES = {"scan": ({"offset": 12}, b"\0seen"), "failures": (2, b""), "job": ({"digest": "é"}, b"")}
MAP = ProjectMap("", domains=["Checkout", "Stock"], key_files=["pay.py"])
COLUMNS = {
    "state": "kind key expires value data",
    "graphs": "project branch version fetched digest graph",
    "log": "at event project tokens ms detail",
}
ODD_VALUES = ["NULL", "-1e999", "1e999", "1e18", "9223372036854775807", "'text'", "x'00ff'", "CAST(x'ff' AS TEXT)"]
ODD_JSON = ["[]", '{"name": 1}', '{"name": "", "domains": [1]}', '{"name": "", "rules": "x"}', "[" * 100_000]
SCHEMA_FAULTS = [
    "DROP TABLE state",
    "ALTER TABLE state ADD COLUMN more",
    "ALTER TABLE graphs RENAME COLUMN project TO qroject",
    "PRAGMA writable_schema = ON; UPDATE sqlite_master SET sql = 'CREATE TABLE ' || CAST(x'ff' AS TEXT)",
    "PRAGMA writable_schema = ON; UPDATE sqlite_master SET rootpage = 2",
    "PRAGMA user_version = 65",
    "PRAGMA user_version = -1",
]


def fill(machine):
    root = str(machine.project)
    with closing(Store()) as store:
        for kind, (value, data) in VALUES.items():
            store.put(kind, root, value, 3600, data)
        _save_graph(store, root, "", Graph(1, time.time(), "digest", MAP))
        store.log("injection", root, 812, 41, "fresh graph")
        assert not store.trouble


def alter(machine, script):
    with closing(sqlite3.connect(machine.store)) as database:
        database.executescript(script)


def assert_reads_are_sound(store, root):
    for kind, stored in VALUES.items():
        assert store.get(kind, root) in (stored, (None, b""))
    if graph := _load_graph(store, root, ""):
        assert list(map(type, graph)) == [int, float, str, ProjectMap]
        assert all(isinstance(text, str) for part in graph.map for text in part)
    for entry in store.entries():
        assert list(map(type, entry)) == [float, str, str, int, int, str]
        assert time.localtime(entry.at).tm_year >= 1969


def assert_clearing_repairs(store, root):
    assert store.clear(None) >= 0 and not store.trouble
    assert store.get("scan", root) == (None, b"") and _load_graph(store, root, "") is None
    store.put("scan", root, "new", 60)
    assert store.get("scan", root) == ("new", b"")


def flipped(data, count):
    """Copies with one bit flipped: in each byte of the header, and in a seeded sample of the bytes in use."""
    chance = random.Random(1)
    used = [place for place, byte in enumerate(data) if byte]
    for place in [*range(100), *chance.choices(used, k=count)]:
        copy = bytearray(data)
        copy[place] ^= 1 << chance.randrange(8)
        yield bytes(copy)


def test_no_flipped_bit_makes_a_method_raise_or_return_a_wrong_type(machine):
    fill(machine)
    root = str(machine.project)
    for data in flipped(machine.store.read_bytes(), 900):
        machine.store.write_bytes(data)
        with closing(Store()) as store:
            assert_reads_are_sound(store, root)
            assert store.claim("told", "session", 60) in (True, False)
            store.put("map", root, {}, 60)
            _save_graph(store, root, "", Graph(2, time.time(), "", MAP))
            store.log("api", root)
            store.forget("job")
        machine.store.write_bytes(data)
        with closing(Store()) as store:
            assert_clearing_repairs(store, root)


@pytest.fixture
def transcript(machine):
    """A session that both hooks have seen, with a graph in use."""
    machine.write("pay.py", "")
    machine.configure(api_key="smsk_example", base_url="http://127.0.0.1:9")
    path = machine.transcript(Chat(machine.project).turn(TASK).edit("pay.py"))
    fill(machine)
    machine.hook("PreCompact", path)
    machine.finish_background()
    assert "Checkout" in machine.hook("SessionStart", path).context
    return path


def assert_commands_work(machine, transcript):
    damaged = machine.store.read_bytes()
    outcome = machine.hook("SessionStart", transcript)
    assert TASK in outcome.context and "Problem" not in outcome.json["systemMessage"]
    for command in ("logs", "stats", "status"):
        machine.store.write_bytes(damaged)
        outcome = machine.run(command)
        assert "a bug" not in outcome.err and (outcome.out or "cannot use" in outcome.err)
    machine.store.write_bytes(damaged)
    assert machine.run("cache", "clear").status == 0


def test_no_flipped_bit_costs_the_brief_or_a_command(machine, transcript):
    for data in list(flipped(machine.store.read_bytes(), 80))[::2]:
        machine.store.write_bytes(data)
        assert_commands_work(machine, transcript)


@pytest.mark.parametrize(("table", "column"), [(table, name) for table in COLUMNS for name in COLUMNS[table].split()])
def test_no_value_in_any_column_costs_the_brief_or_a_command(machine, transcript, table, column):
    sound = machine.store.read_bytes()
    texts = [f"'{text}'" for text in ODD_JSON if column in ("value", "graph")]
    for value in ODD_VALUES + texts:
        machine.store.write_bytes(sound)
        alter(machine, f"UPDATE OR REPLACE {table} SET {column} = {value}")
        assert_commands_work(machine, transcript)


@pytest.mark.parametrize("script", SCHEMA_FAULTS)
def test_no_damaged_schema_costs_the_brief_or_a_command(machine, transcript, script):
    alter(machine, script)
    assert_commands_work(machine, transcript)
    with closing(Store()) as store:
        store.put("scan", "key", 1, 60)
        assert store.get("scan", "key") == (1, b"")


@pytest.mark.parametrize("change", ["value = replace(value, '12', '13')", "data = x'00'", "key = 'other'"])
def test_a_value_that_changed_but_still_parses_is_not_found(machine, change):
    fill(machine)
    root = str(machine.project)
    alter(machine, f"UPDATE state SET {change} WHERE kind = 'scan'")
    with closing(Store()) as store:
        assert store.get("scan", root) == store.get("scan", "other") == (None, b"")
        assert store.get("failures", root) == VALUES["failures"]


@pytest.mark.parametrize(("kind", "value"), [("fetched", True), ("failures", 3), ("job", {"digest": "key"})])
def test_values_that_release_1_0_stored_without_a_checksum_are_found(machine, kind, value):
    fill(machine)
    alter(machine, f"INSERT INTO state VALUES ('{kind}', 'old', 1e10, '{json.dumps(value)}', NULL)")
    with closing(Store()) as store:
        assert store.get(kind, "old") == (value, b"")


def test_a_new_graph_replaces_one_that_cannot_be_read(machine):
    fill(machine)
    alter(machine, "UPDATE graphs SET version = 7, graph = 'broken'")
    with closing(Store()) as store:
        _save_graph(store, str(machine.project), "", Graph(1, time.time(), "new", MAP))
        assert _load_graph(store, str(machine.project), "").digest == "new"


def test_clearing_a_sound_store_keeps_the_log_and_the_consent_to_upload(machine):
    fill(machine)
    with closing(Store()) as store:
        store.put("fetched", "/srv/shop", True, 60)
        assert (store.clear("/srv/shop"), store.clear(None)) == (0, 1)
        assert store.get("scan", str(machine.project)) == (None, b"")
        assert store.get("fetched", "/srv/shop")[0] is True and len(store.entries()) == 1


def test_a_locked_store_is_reported_and_kept(machine):
    fill(machine)
    with closing(sqlite3.connect(machine.store, isolation_level=None)) as database:
        database.execute("BEGIN EXCLUSIVE")
        assert "locked" in machine.run("cache", "clear").err
    assert machine.run("cache", "clear", "--json").json["removed"] == 1


def test_a_claim_has_one_winner_until_it_expires(machine):
    with closing(Store()) as first, closing(Store()) as second:
        assert (first.claim("refresh", "\udcff", 60), second.claim("refresh", "\udcff", 60)) == (True, False)
        assert second.get("refresh", "\udcff") == (True, b"")
        machine.skip_ahead(61)
        assert second.claim("refresh", "\udcff", 60)


def test_a_python_without_sqlite_still_gives_the_brief(machine, transcript, monkeypatch):
    for module in ("sqlite3", "_sqlite3"):
        monkeypatch.setitem(sys.modules, module, None)
    assert TASK in machine.hook("SessionStart", transcript).context
    assert "sqlite3" in machine.run("logs").err and machine.store.exists()


def test_a_graph_with_an_unknown_field_is_not_used(machine, transcript):
    alter(machine, """UPDATE graphs SET graph = '{"unknown": [], ' || substr(graph, 2)""")
    assert "Checkout" not in machine.hook("SessionStart", transcript).context


def test_a_store_that_ends_in_the_byte_for_the_end_of_a_text_file_opens_whole(machine):
    with closing(Store()) as store:
        store.put("scan", "a", 1, 60)
    machine.store.write_bytes(machine.store.read_bytes()[:-1] + b"\x1a")
    size = machine.store.stat().st_size
    with closing(Store()) as store:
        store.get("scan", "a")
    assert machine.store.stat().st_size == size
