"""What a session learnt of how things are done: the commands that worked, and the errors of use."""

import re

import pytest
from support.briefs import after, learnt
from support.rows import opened

MISSING = "bash: python: command not found"


@pytest.fixture
def taught(machine):
    """The commands that a later brief says have worked."""
    return lambda chat: re.findall("`([^`]+)`", after("Commands that worked: ", machine.brief(chat.filler(1))))


@pytest.fixture
def errors(machine):
    return lambda chat: after("Errors met: ", machine.brief(chat.filler(1)))


@pytest.mark.parametrize(
    ("line", "forms"),
    [
        ("make seed DB=copy", ["make seed DB=copy"]),
        ("CI=1 uv run pytest -q 2>&1 | tail -5", ["CI=1 uv run pytest -q"]),
        ("cd /srv/shop && ./bin/check", ["./bin/check"]),
        ("cd web && npm run build && npm test", ["cd web && npm run build", "cd web && npm test"]),
        ("ssh ops@wiki.example 'systemctl status wiki'", ["ssh ops@wiki.example 'systemctl status wiki'"]),
        ("pytest tests/test_login.py", ["pytest tests/test_login.py"]),
        *((line, []) for line in ("git push", "ls -l && rm a", "make", "make --help", "python - <<E\nprint(1)\nE")),
    ],
)
def test_a_command_that_worked_is_taught_unless_anyone_would_know_it(taught, line, forms):
    assert taught(opened().shell(line)) == forms


def test_only_the_newest_form_for_each_subcommand_and_host_is_taught_and_the_often_used_first(taught):
    chat = opened().shell("go test ./a").shell("go test ./b").shell("go test -race ./...").shell("go test ./c", "", 1)
    chat.shell("ssh ops@a.example uptime").shell("ssh ops@b.example uptime").shell("go vet ./...")
    assert taught(chat) == [
        "go test -race ./...",
        "go vet ./...",
        "ssh ops@b.example uptime",
        "ssh ops@a.example uptime",
    ]


FAILURES = {
    "its status": lambda chat: chat.shell("make seed", "", 2),
    "failed tests behind a pipe": lambda chat: chat.shell("make seed | tail", "2 failed, 3 passed"),
    "an error of use behind a pipe": lambda chat: chat.shell("make seed | tail", "No rule to make target 'seed'"),
    "another error behind a pipe": lambda chat: chat.shell("make seed 2>&1 | tail", "make: *** [seed] Error 1"),
    "a trace before an echo": lambda chat: chat.shell("make seed; echo done", "Traceback (most recent call last):"),
    "its fallback ran": lambda chat: chat.shell("make seed 2>/dev/null || echo 'no such luck'", "no such luck"),
    "its errors were thrown away": lambda chat: chat.shell("make seed 2>/dev/null | head", ""),
    "the user's, with an error": lambda chat: chat.bang("make seed", "", "fatal: the database is locked"),
    "the client's mark": lambda chat: chat.call("Bash", {"command": "make seed"}, "", {"hiddenRunFailure": "x"}),
    "refused": lambda chat: chat.refuse("Bash", {"command": "make seed"}, ""),
    "interrupted": lambda chat: chat.call("Bash", {"command": "make seed"}, "", {"interrupted": True}),
    "sent to the background": lambda chat: chat.start("make seed", "j1"),
    "no result": lambda chat: chat.begin_call("Bash", {"command": "make seed"}),
}


@pytest.mark.parametrize("sign", FAILURES)
def test_a_command_that_failed_or_never_ended_is_not_said_to_have_worked(taught, sign):
    assert taught(FAILURES[sign](opened())) == []


@pytest.mark.parametrize(
    "line",
    [
        "docker login -u ops registry.example",
        "gh auth status",
        "op signin --account shop",
        "export API_TOKEN=$(cat t); make deploy",
        "PGPASSWORD=tulip psql -h db shop",
        "MYSQL_PWD=tulip mysql -h db shop",
        "DB_PASS=tulip make seed",
        "mysql -uroot -ptulip shop",
        "redis-cli -a tulip ping",
        "sshpass -p tulip ssh ops@box uptime",
        "curl -u ops:tulip https://ci.example/jobs",
        "curl -H 'Authorization: Bearer tulip' https://ci.example/jobs",
        "curl -H 'Cookie: session=tulip' https://ci.example/jobs",
        "psql postgres://ops:tulip@db/shop",
        "wrangler secret put STRIPE",
        "./deploy --api-key tulip",
        "./deploy --private-key tulip",
    ],
)
def test_a_command_that_logs_in_or_names_a_credential_is_never_taught(machine, line):
    program = next(word for word in line.split(";")[-1].split() if "=" not in word)
    chat = opened().shell(f"{program} -z", "unknown option -z", 2).shell(line).filler(1)
    assert [text for text in learnt(machine.brief(chat)) if "worked" in text] == []


@pytest.mark.parametrize(
    ("wrong", "error", "right"),
    [
        ("python -m search.check", MISSING, "uv run python -m search.check"),
        ("python load.py", MISSING, "python3 load.py"),
        ("npm run check", 'npm error Missing script: "check"', "npm run lint"),
        ("gh pr view --checks", "unknown flag: --checks", "gh pr checks"),
        ("pytest -q", "ModuleNotFoundError: No module named 'shop'", "PYTHONPATH=src pytest -q"),
    ],
)
def test_an_error_of_use_is_quoted_with_the_form_that_then_worked(errors, wrong, error, right):
    chat = opened().shell(wrong, f"starting\n{error}\nbye", 1).shell("ls").shell(right)
    assert errors(chat) == f't1 "{error}", then worked: `{right}`'


@pytest.mark.parametrize("error", [MISSING, "zsh: command not found: python", "sh: 1: python: not found"])
def test_a_program_that_was_not_found_is_named_until_it_runs(errors, error):
    chat = opened().shell("python load.py", error, 127).shell("pythonic x")
    assert errors(chat) == f't1 "{error}"'
    assert errors(chat.shell("python load.py")) == ""


@pytest.mark.parametrize(
    "chat",
    [
        opened().shell("cat ci.log", MISSING),
        opened().shell("pytest -q", "1 failed", 1).shell("pytest -x"),
        opened().shell("npm run check", "Missing script", 1).shell("make lint"),
        opened().shell("npm run check", "Missing script", 1).shell("npm run lint", "", 1),
        opened().shell("make test", "log: no such file or directory", 1).shell("make fmt").shell("make test"),
        opened().shell("go build ./a", "cache: operation not permitted").shell("go test ./a"),
    ],
    ids=["in a log", "a failed test", "another program worked", "nothing worked", "it worked later", "a warning"],
)
def test_any_other_error_teaches_nothing(errors, chat):
    assert errors(chat) == ""


def test_the_identifiers_that_were_searched_for_are_named_newest_first(machine):
    chat = opened().call("Grep", {"pattern": r"\bparse_row\(|retry"}).call("Grep", {"pattern": "func.*maxRetries"})
    assert after("Searched for: ", machine.brief(chat)) == "maxRetries, parse_row"
