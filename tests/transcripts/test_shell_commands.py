"""What each command of a shell line is: its program, folder, input and output, and whether it changes anything."""

import pytest

from uncompact import Event, Ran, Session, _parse_shell_line


def run_by(line):
    return [" ".join([command.program, *command.arguments]) for command in _parse_shell_line(line)]


def each(field, line):
    return [getattr(command, field) for command in _parse_shell_line(line)]


def steps_after(line):
    return Session().fold([Event(1, 1, Ran(line, False, 0))]).steps.runs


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


def test_a_command_keeps_its_spelling_and_its_wrappers_but_no_redirect():
    (command,) = _parse_shell_line("A=1 sudo /bin/cp 'a b' c > log")
    assert (command.text, command.prefix) == ("A=1 sudo /bin/cp 'a b' c", ("A=1", "sudo", "/bin/cp"))


def test_quotes_and_escapes_are_taken_off_the_arguments():
    line = r"""say 'a "b"' "c \"d\"" e\ f '' "" g'h'"i" C:\temp\.cache"""
    assert each("arguments", line) == [('a "b"', 'c "d"', "e f", "", "", "ghi", r"C:\temp\.cache")]


@pytest.mark.parametrize(
    ("line", "writes"),
    [
        ("a > 'one file' 2>> errors", [("one file", "errors")]),
        ("a < in 2>&1 >&2", [()]),
        ("a &> all; b >| forced", [("all",), ("forced",)]),
        ("> emptied", [("emptied",)]),
        ("A=1", []),
        ("bash -c 'a > inner; b' > outer", [("inner", "outer"), ("outer",)]),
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
    ("line", "commands"),
    [
        ("ssh box <<END\na\nb\nEND", ["a", "b"]),
        ("sudo bash -c 'a;b'", ["a", "b"]),
        ("'my tool' x", ["my tool x"]),
        ("a $(b $(c))", ["c", "b $(c)", "a $(b $(c))"]),
        ("a '`b`' '$(c)'", ["a `b` $(c)"]),
        (r'a "\$(b)"', [r"a \$(b)"]),
        ("A=$(b)", ["b"]),
        ("a) ; b", ["a", "b"]),
        ("&& a", ["a"]),
    ],
)
def test_a_script_inside_a_line_is_read_only_where_a_shell_would_run_it(line, commands):
    assert run_by(line) == commands


def test_a_command_in_a_script_has_the_wrappers_of_the_shell_that_runs_it():
    assert each("prefix", "ssh box 'sudo a x'") == [("ssh", "box", "sudo", "a")]


def test_a_shell_within_a_shell_is_followed():
    assert run_by("sh <<A\nsh <<B\nsh <<C\na\nC\nB\nA") == ["a"]
    assert run_by("sh <<A\nsh <<B\nb $(a)\nB\nA") == ["a", "b $(a)"]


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
    assert [command.folder for command in _parse_shell_line(line) if command.program == "a"] == [folder]


def test_a_line_that_only_looks_is_no_step_of_the_work():
    lines = ["ls > /dev/null", "ls 2> NUL", "git stash show", "git branch", "git branch -a", "git remote -v"]
    lines += ["git -c a=b --git-dir x status", "git config --get a", "gh status", "gh run list", "sort a", "find ."]
    assert [line for line in lines if steps_after(line)] == []


def test_a_line_that_may_change_something_is_a_step_of_the_work():
    lines = ["ls > files", "git stash pop", "git branch topic", "git branch -r -d old", "git reflog expire", "git push"]
    lines += ["git add -v a", "gh pr merge", "gh pr comment list", "sort -o a b", "sed -i.bak s/a/b/ c", "ls; make"]
    assert [line for line in lines if not steps_after(line)] == []


def test_exit_zero_is_given_only_where_it_proves_that_every_command_worked():
    proving = ["make", "make;", "make && make test", "cd a && make && make test"]
    hiding = ["make | tee log", "make; make test", "make || true", "make &", "make && make test &", "a; b && c"]
    assert [line for line in proving + hiding if steps_after(line)[0].outcome == "exit 0"] == proving
