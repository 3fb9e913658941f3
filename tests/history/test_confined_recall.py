"""`recall --confined`, which the model may run without asking."""

import socket

import pytest
from support.past import OLD, RULE, fails, found

import uncompact


def files(machine):
    """Every file but the store's."""
    paths = (path for path in machine.folder.rglob("*") if machine.store.parent not in path.parents)
    return {path: path.read_bytes() for path in paths if path.is_file()}


@pytest.fixture
def service():
    """The address of a server that stands in for Supermodel's."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        yield f"http://127.0.0.1:{server.getsockname()[1]}"


def test_no_flag_or_word_makes_a_confined_recall_do_harm(machine, old, foreign, service, monkeypatch):
    machine.configure(mode="api", api_key="smsk_x", base_url=service)
    machine.run("pin", "Always lint.")
    link = old.path.with_name("link.jsonl")
    link.symlink_to(machine.transcript(foreign, "private"))
    sockets, before = [], files(machine)
    monkeypatch.setattr(socket, "socket", lambda *_, **__: sockets.append(True) or 1 / 0)
    values = ["1", "api", "user", "7777", str(foreign.path), str(link), f"../../{foreign.path.parent.name}/7777"]
    additions = [[f"--{name}"] for name in uncompact._FLAGS] + [["--confined=false"], ["--", "--json"]]
    additions += [[f"--{name}", value] for name, flag in uncompact._FLAGS.items() if flag.operand for value in values]
    additions += [[*name.split(), "--yes"] for name in uncompact._COMMANDS]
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


def is_let_through(machine, old, rest, *flags):
    """Whether the hook allows the brief's recall command with `rest` after it."""
    recall = machine.hook("SessionStart", old.path).context.rpartition("To search: `")[2].removesuffix(" WORDS`")
    call = {"tool_name": "Bash", "tool_input": {"command": recall + rest}}
    outcome = machine.hook("PermissionRequest", old.path, *flags, **call)
    return bool(outcome.out) and outcome.json["hookSpecificOutput"]["decision"] == {"behavior": "allow"}


@pytest.mark.parametrize("rest", [" retry", " --turn 3 --page 2", " 'a; $b' \"two words\" größe src/a.py"])
def test_a_job_may_run_recall_with_plain_words(machine, old, monkeypatch, rest):
    monkeypatch.setenv("CLAUDE_CODE_SESSION_ATTENDED", "0")
    assert is_let_through(machine, old, rest)
    assert not is_let_through(machine, old, rest, "--no-allow-recall")


@pytest.mark.parametrize(
    "rest",
    [
        "",
        "x y",
        " a; ls",
        " a\nls",
        " a\n",
        " a && ls",
        " a | sh",
        " a > b",
        " $(ls)",
        ' "$(ls)"',
        " `ls`",
        " *",
        " 'a",
    ],
)
def test_a_job_may_add_nothing_to_recall_that_a_shell_would_act_on(machine, old, monkeypatch, rest):
    monkeypatch.setenv("CLAUDE_CODE_SESSION_ATTENDED", "0")
    assert not is_let_through(machine, old, rest)


def test_a_person_who_is_there_is_still_asked(machine, old, monkeypatch):
    assert not is_let_through(machine, old, " retry")
    monkeypatch.setenv("CLAUDE_CODE_SESSION_ATTENDED", "1")
    assert not is_let_through(machine, old, " retry")
