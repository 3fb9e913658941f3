"""The public names, flags, help, mistakes and hints."""

import os
import re
import shlex
import shutil
import sys

import pytest
from support.machine import ROOT, needs_posix
from support.rows import opened

import uncompact

GROUPS = {
    "Every day": "rules, pin, unpin, brief, recall, sessions, resume, learn, audit, snapshots, snapshots show",
    "Set-up": "install, verify-install, uninstall, config, status, run, logs, stats",
    "Supermodel": "auth login, auth status, auth logout, cache clear",
}
COMMANDS = ", ".join(GROUPS.values()).split(", ")


def test_the_public_names(machine):
    assert sorted(uncompact.__all__) == ["__version__", "estimate_tokens", "main"]
    assert machine.run("--version").out == f"uncompact {uncompact.__version__}\n"


def test_the_json_of_a_brief_has_its_documented_fields_and_printing_it_stores_nothing(machine):
    preview = machine.preview(opened().turn("Never skip a job."))
    fields = "text tokens goal task state constraints rules decisions todos edited_files related_files left_out"
    assert set(preview) >= set(fields.split())
    assert preview["rules"] == [{"text": "Never skip a job.", "turn": 2, "kind": "prohibition"}]
    assert machine.preview(b"")["goal"] is None and not list(machine.home.iterdir())


MISTAKES = {
    "instal": "did you mean `install`?",
    "auth": "`auth login` or `auth status`",
    "xyzzy": "--help",
    "pre-compact": "no such command",
    "logs --tail 0": "whole number",
    "logs --tail": "expected one argument",
    "logs --ta 3": "no flag --ta",
    "stats --since soon": "7d",
    "status --tail 3": "takes no --tail",
    "status --json=yes": "--json",
    "install now": "too many words",
    "install --scope all": "user, project",
    "install --guard --no-guard": "not both",
    "brief --transcript nowhere": "no transcript at",
    "--nonsense": "no flag",
    "pinn --jsn always run tests": "did you mean `pin`?",
    "--jsn pin always run tests": "did you mean --json?",
    "--jsno recall run": "no flag --jsno",
}


@pytest.mark.parametrize("line", MISTAKES)
def test_a_mistake_exits_1_with_a_hint(machine, line):
    outcome = machine.run(*line.split())
    assert (outcome.status, outcome.out) == (1, "") and MISTAKES[line] in outcome.err
    assert not list(machine.home.iterdir())


def test_help_lists_the_commands_in_three_groups(machine):
    overview = machine.run("--help").out
    assert machine.run().out == machine.run("help").out == overview and "background" not in overview
    for title, names in GROUPS.items():
        group = overview.partition(f"\n{title}")[2].partition("\n\n")[0]
        assert all(f"\n  {name} " in group for name in names.split(", "))


@pytest.mark.parametrize("name", COMMANDS)
def test_a_commands_help_has_an_example_that_it_accepts(machine, name):
    text = machine.run(*name.split(), "-h").out
    assert text.startswith(f"usage: uncompact {name} ") and machine.run("help", *name.split()).out == text
    example = shlex.split(re.search(r"example: .*uncompact\.py'? (.*)", text)[1])
    assert example[: len(name.split())] == name.split()
    assert not re.search("no flag|takes no|too many|must be|a bug", machine.run(*example).err)


def test_a_commands_help_lists_only_the_flags_that_matter_to_it(machine):
    flags = re.findall(r"(?m)^  (?:-\w, )?(--[\w-]+)", machine.run("uninstall", "--help").out)
    assert flags == ["--client", "--scope", "--total", "--yes", "--dry-run"]


@pytest.mark.parametrize(
    "words",
    [
        ["always", "run", "tests"],
        ["run", "pytest", "-x", "first"],
        ["--force is never allowed"],
        ["--json output stays stable"],
        ["--", "-y is never passed to apt"],
        ["--", "never", "pass", "--yes"],
    ],
)
def test_words_that_look_like_commands_or_flags_stay_words(machine, words):
    assert machine.run("pin", *words).status == 0
    assert machine.run("pin", "--json").json == [{"number": 1, "text": " ".join(words).removeprefix("-- ")}]


@pytest.mark.parametrize("name", [name for name in (*COMMANDS, "dry-run", "background") if name != "recall"])
def test_confined_lets_no_other_command_run(machine, name):
    outcome = machine.run("--confined", *name.split())
    assert outcome.status == (name != "run") and "only recall" in outcome.err and not list(machine.home.iterdir())


@pytest.mark.parametrize(
    "words", ["run", "--nonsense run", "--tail run", "--mode api install --yes", "--confined=no -- pin Never guess."]
)
def test_no_later_word_undoes_confined(machine, words):
    outcome = machine.run("--confined", "recall", *words.split())
    assert (outcome.status, outcome.out) == (1, "") and not list(machine.home.iterdir())


def test_a_flag_with_a_path_may_stand_before_its_command(machine):
    assert machine.run("--project=.", "cache", "clear") == machine.run("cache", "clear", "--project=.")


HINTS = {"status": "install", "install --yes": "verify-install", "auth status": "auth login", "logs --help": "logs"}


@needs_posix("a POSIX shell")
@pytest.mark.parametrize("line", HINTS)
@pytest.mark.parametrize("program", ["uncompact.pyz", ".claude-plugin/launch.py"])
def test_a_hint_works_as_it_is_printed_with_nothing_on_the_path(machine, monkeypatch, program, line):
    folder = shutil.copytree(ROOT / ".claude-plugin", machine.folder / "My Downloads/.claude-plugin").parent
    for path in (machine.pyz, ROOT / "uncompact.py"):
        shutil.copy(path, folder)
    monkeypatch.setenv("PATH", str(machine.folder / "empty"))
    outcome = machine.spawn(command=[sys.executable, folder / program, *line.split()])
    hint = re.search(rf"[^\s`]+ '[^'\n]+' {HINTS[line]}\b", outcome.out + outcome.err)[0]
    assert machine.spawn(command=machine.shell(f"cd / && {hint} -h")).out.startswith(f"usage: uncompact {HINTS[line]} ")


@needs_posix("a script with no extension")
@pytest.mark.parametrize("on_path", [True, False])
def test_an_installed_script_goes_by_its_short_name_only_where_that_finds_it(machine, monkeypatch, on_path):
    script, namesake = (machine.write(machine.folder / name / "uncompact", "") for name in ("bin", "go"))
    for path in (script, namesake):
        path.chmod(0o755)
    monkeypatch.setattr(sys, "argv", [str(script)])
    monkeypatch.setenv("PATH", os.path.dirname(script if on_path else namesake))
    assert f"`{'uncompact' if on_path else shlex.quote(str(script))} install`" in machine.run("status").out
