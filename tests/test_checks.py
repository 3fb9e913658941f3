"""Shell lines: the commands that they run, and what they prove about tests, builds and linters."""

import pytest

from uncompact import _git_commands, _only_looks, _shell_commands, _still_failing, _subjects, _verdicts


def run_by(line):
    return [" ".join([command.program, *command.arguments]) for command in _shell_commands(line)]


def proved(line, output="", failed=False):
    return {ran.check.tool: ran.failures for ran in _verdicts(line, output, failed)}


@pytest.mark.parametrize(
    ("line", "commands"),
    [
        ("a 'b; c' \"d && e\" f\\ g", ["a b; c d && e f g"]),
        ("a 2>&1 | b > out.txt; c # d; e", ["a", "b", "c"]),
        ("a \\\n  --long\r\nb", ["a --long", "b"]),
        ("A=1 sudo -u web env B=2 timeout 5s /usr/bin/a x", ["a x"]),
        ("uv run --with rich python3.12 -m pytest -q", ["pytest -q"]),
        (r"C:\Tools\venv\Scripts\Python.EXE -m pytest", ["pytest"]),
        ("python -c 'print(1)'", ["python -c print(1)"]),
        ("bash -lc 'a && b x'", ["a", "b x"]),
        ("bash tools/ship.sh live", ["ship.sh live"]),
        ("ssh -p 22 me@box 'a; b'", ["a", "b"]),
        ("docker compose exec -T web a x", ["a x"]),
        ("cat > f <<'END'\nit's; rm x\nEND\nb", ["cat", "b"]),
        ("sh <<END\na\nb\nEND", ["a", "b"]),
        ("echo 'x << y'\nb", ["echo x << y", "b"]),
        ("a \"$(b 'x')\" '$(c)'", ["b x", "a $(b 'x') $(c)"]),
        ("if a; then b; fi", ["a", "b", "fi"]),
        ("a 'never closed", ["a never closed"]),
        ("", []),
    ],
)
def test_a_line_is_cut_into_the_commands_that_it_runs(line, commands):
    assert run_by(line) == commands


def test_a_command_knows_its_folder_its_joint_and_what_it_writes():
    commands = _shell_commands("cd api && (cd ../web && a > log) | b || c &")
    assert [(c.program, c.folder, c.joint, c.writes) for c in commands if c.program != "cd"] == [
        ("a", "web", "|", ("log",)),
        ("b", "api", "||", ()),
        ("c", "api", "&", ()),
    ]


@pytest.mark.parametrize("piece", ["$(", '"$(', "(", "'", '"', "\\", "<<a\n", "<<'a' ", "sudo ", "bash -c ", "ssh "])
def test_a_broken_line_is_still_read(piece):
    assert run_by("first; " + piece * 5_000)[0] == "first"


@pytest.mark.parametrize(
    ("line", "output"),
    [
        ("pytest", ""),
        ("cd api && pytest && echo fine", "fine"),
        ("cat > a.py <<'END'\nx = 1\nEND\npytest", ""),
        ("set -o pipefail; pytest | tail -1", ""),
        ("pytest 2>&1 | tail -3", "===== 8 passed in 0.3s ====="),
        ("npx jest | tail", "Tests:       4 passed, 4 total"),
        ("go test ./... | tail", "ok  \tshop/cart\t0.1s"),
        ("go test ./... | head -20", "ok  \tshop/cart\t0.1s"),
        ("cargo test | tail", "test result: ok. 3 passed; 0 failed"),
        ("mypy .; git status", "Success: no issues found in 3 source files"),
        ("npx tsc --noEmit 2>&1 | head", ""),
    ],
)
def test_a_run_that_visibly_passed(line, output):
    assert list(proved(line, output).values()) == [None]


@pytest.mark.parametrize(
    ("line", "output", "failed"),
    [
        ("pytest > /dev/null 2>&1; echo exit=$?", "exit=1", False),
        ("pytest || true", "", False),
        ("true || pytest", "", False),
        ("pytest &", "", False),
        ("pytest | head -2", "collected 9 items\ntests/test_a.py ...", False),
        ("go test ./... | head -1", "ok  \tshop/cart\t0.1s", False),
        ("go test ./... | grep ok", "ok  \tshop/cart\t0.1s", False),
        ("tsc | grep cart", "", False),
        ("tsc 2>/dev/null | tail", "", False),
        ("tsc | tail", None, False),
        ("pytest | tail", "bash: pytest: command not found", False),
        ("python -m pytest", "python: No module named pytest", True),
        ("npm test", 'npm error Missing script: "test"', True),
        ("./prepare && pytest", "no such database", True),
        ("pytest --collect-only", "", False),
        ("npm ci", "", False),
        ("docker rm test", "", False),
        ("echo 'a; pytest'", "", False),
    ],
)
def test_a_run_that_proves_nothing(line, output, failed):
    assert proved(line, output, failed) == {}


@pytest.mark.parametrize(
    ("line", "output", "failed", "verdicts"),
    [
        ("pytest", "", True, {"pytest": ()}),
        ("terraform validate", "Error: Unsupported argument", True, {"terraform": ()}),
        ("docker build .", "", True, {"docker": ()}),
        ("xcodebuild test | xcpretty", "** TEST FAILED **", False, {"xcodebuild": ()}),
        ("pytest | tail -1", "1 failed, 7 passed", False, {"pytest": ()}),
        ("pytest | tail -1", "10 failed", False, {"pytest": ()}),
        ("env/Scripts/python.exe -m pytest", "FAILED a.py::test_b - no", True, {"pytest": ("a.py::test_b",)}),
        ("ruff check && pytest", "FAILED a.py::test_b", True, {"pytest": ("a.py::test_b",)}),
        ("mypy .; pytest", "a.py:3: error: bad", False, {"mypy": ("a.py:3",), "pytest": None}),
        ("mypy . && pytest | tail -1", "2 passed in 1s", False, {"mypy": None, "pytest": None}),
        ("pytest && git push", "2 passed in 1s\nrejected", True, {"pytest": None}),
    ],
)
def test_each_check_of_a_line_gets_its_own_verdict(line, output, failed, verdicts):
    assert proved(line, output, failed) == verdicts


@pytest.mark.parametrize(
    ("later", "left"),
    [
        ("pytest", None),
        ("make test", None),
        ("pytest tests/a.py", ["tests/b.py::test_two"]),
        ("pytest -k test_two", ["tests/a.py::test_one"]),
        ("mypy", ["tests/a.py::test_one", "tests/b.py::test_two"]),
    ],
)
def test_a_later_run_clears_only_what_it_ran(later, left):
    [old] = _verdicts("pytest tests", "FAILED tests/a.py::test_one\nFAILED tests/b.py::test_two", True)
    [new] = _verdicts(later, "", False)
    assert _still_failing(old.check, old.failures, new.check) == left


def test_only_a_line_that_changes_nothing_only_looks():
    looking = ["cd a && ls | wc -l", "git -C a log -3 2>/dev/null", "git stash list", "sed -n 1p a", "gh pr view 3"]
    changing = ["cat a > b", "git stash", "git branch -D a", "sed -i s/a/b/ c", "find . -delete", "echo $(./load)"]
    assert list(filter(_only_looks, looking + changing)) == looking


def test_two_ways_to_do_one_thing_share_a_subject():
    assert _subjects("python manage.py loaddata march.json") == {"march.json"}
    assert _subjects("cd app.v2 && python tools/upsert.py --key sku --from=data/march.json") == {"march.json"}


def test_git_commands_start_at_their_subcommand():
    line = "git -C a -c user.name=b commit -m 'git push' && echo git stash; /usr/bin/git --no-pager stash pop"
    assert _git_commands(line) == [("commit", "-m", "git push"), ("stash", "pop")]
