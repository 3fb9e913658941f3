"""Shell lines: the commands that they run."""

import pytest
from support.briefs import steps
from support.rows import Chat

from uncompact import _parse_shell_line


def run_by(line):
    return [" ".join([command.program, *command.arguments]) for command in _parse_shell_line(line)]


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
        ("cat > f <<'END'\nrm x", ["cat"]),
        ("echo 'x << y'\nb", ["echo x << y", "b"]),
        ("a \"$(b 'x')\" '$(c)'", ["b x", "a $(b 'x') $(c)"]),
        ('a "`b x`"', ["b x", "a `b x`"]),
        ("if a; then b; fi", ["a", "b", "fi"]),
        ("a 'never closed", ["a never closed"]),
        ("", []),
    ],
)
def test_a_line_is_cut_into_the_commands_that_it_runs(line, commands):
    assert run_by(line) == commands


def test_a_command_knows_its_folder_its_joint_and_what_it_writes():
    commands = _parse_shell_line("cd api && (cd ../web && a > log) | b || c &")
    assert [(c.program, c.folder, c.joint, c.writes) for c in commands if c.program != "cd"] == [
        ("a", "web", "|", ("log",)),
        ("b", "api", "||", ()),
        ("c", "api", "&", ()),
    ]


@pytest.mark.parametrize("piece", ["$(", '"$(', "(", "'", '"', "\\", "<<a\n", "<<'a' ", "sudo ", "bash -c ", "ssh "])
def test_a_broken_line_is_still_read(piece):
    assert run_by("first; " + piece * 5_000)[0] == "first"


def test_only_a_line_that_changes_nothing_only_looks(machine):
    looking = ["cd a && ls | wc -l", "git -C a log -3 2>/dev/null", "git stash list", "sed -n 1p a", "gh pr view 3"]
    changing = ["cat a > b", "git stash", "git branch -D a", "sed -i s/a/b/ c", "find . -delete", "echo $(./load)"]
    briefs = {line: machine.brief(Chat().user("Tidy the folder.").shell(line)) for line in looking + changing}
    assert [line for line, brief in briefs.items() if steps(brief)] == changing
