"""The commands that a shell line runs: each one's program, folder, input and output, and whether it only reads."""

import random
import shlex

import pytest

from uncompact import parse_shell


def run_by(line):
    return [" ".join([command.program, *command.arguments]) for command in parse_shell(line)]


def each(field, line):
    return [getattr(command, field) for command in parse_shell(line)]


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
        ("A=1", []),
        ("ssh box <<END\na\nb\nEND", ["a", "b"]),
        ("sudo bash -c 'a;b'", ["a", "b"]),
        ("'my tool' x", ["my tool x"]),
        ("a $(b $(c))", ["c", "b $(c)", "a $(b $(c))"]),
        (r"""a '`b`' "\$(c)" """, [r"a `b` \$(c)"]),
        ("A=$(b)", ["b"]),
        ("&& a) ; b", ["a", "b"]),
        ("sh <<A\nsh <<B\nb $(a)\nB\nA", ["a", "b $(a)"]),
    ],
)
def test_a_line_is_cut_into_the_commands_that_it_runs(line, commands):
    assert run_by(line) == commands


def test_a_wrapper_with_its_options_gives_way_to_the_program_that_it_starts():
    wrappers = [
        *("A=1", "A=1 B=2", "sudo", "sudo -E -u web", "env -u HOME", "nice -n 5", "timeout -s KILL 1.5m", "xargs -I X"),
        *("npx -p tools", "poetry run", "uv run --with rich", "python -W error -m", "python3 -u", "/usr/bin/env"),
        *("ssh box", "ssh -i key box", "ssh box -t", "docker exec web", "docker exec -it -u root web", "time nohup"),
        *("docker compose exec -e A=1 web", "kubectl exec -n live pod --", "command", "command -p"),
    ]
    assert [wrapper for wrapper in wrappers if run_by(f"{wrapper} make all") != ["make all"]] == []


def test_a_program_that_starts_no_other_is_the_program_itself():
    lines = ["command -v make", "python", "python -V", "python - input", "python -u -c pass", "uv sync", "docker ps"]
    lines += ["npm run build", "docker compose up web", "py.test -q", "pythonic x"]
    assert [run_by(line) for line in lines] == [[line] for line in lines]


def test_a_program_is_named_without_its_folder_or_windows_ending():
    line = r"./bin/Make; C:\bin\NPM.CMD; run.bat; Deploy.sh; python3.12 -V; a.b.exe"
    assert each("program", line) == ["Make", "npm", "run", "Deploy.sh", "python", "a.b"]


def test_a_command_in_a_script_has_the_wrappers_of_the_shell_that_runs_it():
    assert each("prefix", "ssh box 'A=1 sudo /bin/a x'") == [["ssh", "box", "A=1", "sudo", "/bin/a"]]


def test_quotes_and_escapes_are_taken_off_the_arguments():
    line = r"""say 'a "b"' "c \"d\"" e\ f '' "" g'h'"i" C:\temp\.cache"""
    assert each("arguments", line) == [['a "b"', 'c "d"', "e f", "", "", "ghi", r"C:\temp\.cache"]]


@pytest.mark.parametrize(
    ("line", "writes"),
    [
        ("a > 'one file' 2>> errors", [["one file", "errors"]]),
        ("a < in 2>&1 >&2", [[]]),
        ("a &> all; b >| forced", [["all"], ["forced"]]),
        ("> emptied", [["emptied"]]),
        ("bash -c 'a > inner; b' > outer", [["inner", "outer"], ["outer"]]),
    ],
)
def test_a_command_knows_the_files_that_it_is_redirected_to(line, writes):
    assert each("writes", line) == writes


@pytest.mark.parametrize(
    ("line", "inputs"),
    [
        ("a <<END\none\n two\nEND\nb", ["one\n two", ""]),
        ("a <<-END\n\tone\n\tEND\nb", ["\tone", ""]),
        ("a <<ONE; b <<'TWO'\n1\nONE\n2\nTWO", ["1", "2"]),
        ("a <<'END'\nnever closed", ["never closed"]),
        ("a <<< 'some words'", ["some words"]),
        ("a < file", [""]),
        ("cat <<END\nrm -r build\nEND", ["rm -r build"]),
        ("bash load.sh <<END\nrm -r build\nEND", ["rm -r build"]),
    ],
)
def test_a_heredoc_is_the_input_of_its_own_command(line, inputs):
    assert each("stdin", line) == inputs


@pytest.mark.parametrize(
    ("line", "folder"),
    [
        ("cd api; cd src; a", "api/src"),
        ("cd api; cd /opt/x/../y; a", "/opt/y"),
        ("cd -P api; a", "api"),
        (r"cd api\src; a", "api/src"),
        ("cd api; cd; a", "~"),
        ("cd api; cd -; a", ""),
        ("pushd api; a", "api"),
        ("pushd api; popd; a", ""),
        ("(cd api); a", ""),
        ("cd api; (cd src; (cd lib); b); a", "api"),
        ("cd api; sh -c 'cd src; a'", "api/src"),
        ("cd api; sh -c 'cd src; b'; a", "api"),
        ("cd api; b $(a)", "api"),
    ],
)
def test_a_command_runs_in_the_folder_that_the_line_had_gone_to(line, folder):
    assert [command.folder for command in parse_shell(line) if command.program == "a"] == [folder]


def test_a_line_only_reads_unless_one_of_its_commands_may_change_something():
    reading = ["ls > /dev/null", "ls 2> NUL", "git stash show", "git branch", "git branch -a", "git remote -v"]
    reading += ["git -c a=b --git-dir x status", "git config --get a", "gh status", "gh run list", "sort a", "find ."]
    reading += ["cd a && ls | wc -l", "git -C a log -3 2>/dev/null", "git stash list", "sed -n 1p a", "gh pr view 3"]
    changing = ["ls > files", "git stash", "git stash pop", "git branch topic", "git branch -r -d old", "git push"]
    changing += ["git reflog expire", "git add -v a", "git tag -a v1", "gh pr merge", "gh pr comment list", "ls; make"]
    changing += ["sort -o a b", "sed -i.bak s/a/b/ c", "sed -ni p f", "find . -delete", "fd -x rm", "echo $(./load)"]
    assert [line for line in reading + changing if all(each("only_reads", line))] == reading


@pytest.mark.parametrize("piece", ["$(", '"$(', "(", "'", '"', "\\", "<<a\n", "<<'a' ", "sudo ", "bash -c ", "ssh "])
def test_a_broken_line_is_still_read(piece):
    assert run_by("first; " + piece * 5_000)[0] == "first"


PIECES = [
    *" \t\n\r'\"`\\;&|()<>$#=-é\0",
    "$(",
    "<<",
    "<<E\n",
    "\nE\n",
    "&&",
    "2>&1",
    "a",
    "A=1",
    "-c",
    "-C",
    "5s",
    "''",
]
PIECES += [f" {word} " for word in "cd git bash ssh sudo python docker exec uv run command popd stash".split()]


def test_no_text_after_a_command_hides_it_or_stops_the_reading():
    rng = random.Random(0)
    for _ in range(3_000):
        line = "first x\n" + "".join(rng.choices(PIECES, k=rng.randrange(25)))
        first, *others = parse_shell(line)
        assert (first.program, first.arguments) == ("first", ["x"]), repr(line)
        assert all(isinstance(other.only_reads, bool) and isinstance(other.place, str) for other in others)


def test_words_that_are_quoted_as_python_quotes_them_come_back_as_they_were():
    rng = random.Random(0)
    pieces = [piece for piece in PIECES if "<" not in piece]  # a heredoc is looked for before quotes are
    for _ in range(1_000):
        commands = [["".join(rng.choices(pieces, k=rng.randrange(5))) for _ in range(3)] for _ in range(3)]
        line = rng.choice([" && ", "; ", " | ", "\n"]).join(shlex.join(["say", *words]) for words in commands)
        assert each("arguments", line) == commands, repr(line)
