"""`recall --confined`, which the model may run without asking."""

import socket

import pytest
from support.past import OLD, RULE, fails, found

import uncompact


def files(machine):
    """Every file but the store's."""
    paths = (path for path in machine.folder.rglob("*") if machine.store.parent not in path.parents)
    return {path: path.read_bytes() for path in paths if path.is_file()}


def test_no_flag_or_word_makes_a_confined_recall_do_harm(machine, old, foreign, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as server:
        machine.configure(mode="api", api_key="smsk_x", base_url=f"http://127.0.0.1:{server.getsockname()[1]}")
    machine.run("pin", "Always lint.")
    link = old.path.with_name("link.jsonl")
    link.symlink_to(machine.transcript(foreign, "private"))
    sockets, before = [], files(machine)
    monkeypatch.setattr(socket, "socket", lambda *_, **__: sockets.append(True) or 1 / 0)
    values = ["1", "api", "user", "7777", str(foreign.path), str(link), f"../../{foreign.path.parent.name}/7777"]
    additions = [[f"--{name}"] for name in uncompact.FLAGS] + [["--confined=false"], ["--", "--json"]]
    additions += [[f"--{name}", value] for name, flag in uncompact.FLAGS.items() if flag[1] for value in values]
    additions += [[*name.split(), "--yes"] for name in uncompact.COMMANDS]
    for words in additions:
        for line in ([*words], ["mailer", *words], [*words, "run"]):
            outcome = machine.run(*uncompact.CONFINED_RECALL.split(), *line)
            assert outcome.status in (0, 1) and "payroll" not in outcome.out and "a bug" not in outcome.err, line
    assert files(machine) == before and not sockets and not machine.detached


@pytest.mark.parametrize("line", ["pin Another", "install --yes", "run", "sessions", "cache clear", "background"])
def test_confined_lets_no_other_command_run(machine, old, line):
    outcome = machine.run("--confined", *line.split())
    assert not outcome.out and "only recall" in outcome.err and list(files(machine)) == [old.path]


def test_only_a_confined_recall_is_kept_from_other_projects(machine, old, foreign):
    for flags in (["--transcript", foreign.path], ["--session", "7777"]):
        assert found(machine, "payroll", *flags) and fails(machine.run("recall", "--confined", "payroll", *flags))
    assert found(machine, "--confined", "skip", "--transcript", old.path) == [("", 2, RULE)]


def test_a_confined_recall_works_where_nothing_can_be_written(machine, own_cache, old, monkeypatch):
    machine.write(machine.store.parent, "a file in the way")
    monkeypatch.setenv("CLAUDE_CODE_SESSION_ID", OLD)
    assert found(machine, "--confined", "skip") and found(machine, "--confined", "--all", "skip")
