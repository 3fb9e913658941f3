"""The public names, flags, help and mistakes."""

import re
import shlex

import pytest
from support.rows import opened

import uncompact


def test_the_public_names():
    assert sorted(uncompact.__all__) == ["__version__", "estimate_tokens", "main"]


def test_the_json_of_dry_run(machine):
    preview = machine.preview(opened().turn("Never skip a job."))
    assert set(preview) >= {
        "text",
        "tokens",
        "goal",
        "task",
        "rules",
        "decisions",
        "todos",
        "edited_files",
        "related_files",
    }
    assert preview["rules"] == [{"text": "Never skip a job.", "turn": 2, "kind": "prohibition"}]
    assert machine.preview(b"")["goal"] is None and not machine.store.exists()


@pytest.mark.parametrize(
    ("line", "hint"),
    [
        ("instal", "did you mean `install`?"),
        ("auth", "`auth login` or `auth status`"),
        ("cache", "`cache clear`"),
        ("xyzzy", "--help"),
        ("logs --tail 0", "whole number"),
        ("stats --since soon", "7d"),
        ("status --jsno", "did you mean --json?"),
        ("status --tail 3", "takes no --tail"),
        ("install now", "too many words"),
        ("install --scope all", "user, project or local"),
        ("dry-run --transcript nowhere", "no transcript at"),
        ("unpin", "unpin N"),
        ("--nonsense", "no flag"),
        ("install --guard --no-guard", "not both"),
        ("recall x --session a --transcript b", "not both"),
        ("unpin 1 2", "too many words"),
        ("pinn --jsn always run tests", "did you mean `pin`?"),
        ("pin --jsn always run tests", "did you mean --json?"),
        ("--jsn pin always run tests", "did you mean --json?"),
        ("recall --pag 2 dry run", "did you mean --page?"),
        ("logs --tail", "expected one argument"),
        ("logs --ta 3", "no flag --ta"),
        ("status --json=yes", "--json"),
    ],
)
def test_a_mistake_exits_1_with_a_hint(machine, line, hint):
    outcome = machine.run(*line.split())
    assert (outcome.status, outcome.out) == (1, "") and hint in outcome.err
    assert not list(machine.home.iterdir())


def test_help_lists_every_command_and_each_example_parses(machine):
    overview = machine.run("--help").out
    assert "examples:" in overview and machine.run().out == machine.run("help").out == overview
    assert "background" not in overview
    for name in (name for name, command in uncompact._COMMANDS.items() if command.summary):
        text = machine.run(*name.split(), "-h").out
        assert text.startswith(f"usage: uncompact {name} ") and machine.run("help", *name.split()).out == text
        example = re.search(r"example: .*uncompact\.py'? (.*)", text)[1]
        command, arguments = uncompact._parse_command_line(shlex.split(example))
        assert f"  {name} " in overview and (command, arguments.mistakes) == (name, [])
    assert machine.run("--version").out == f"uncompact {uncompact.__version__}\n"


@pytest.mark.parametrize(
    ("command", "flags"),
    [
        ("pin", "--json"),
        ("logs", "--tail --json"),
        ("uninstall", "--client --scope --total --yes --dry-run"),
        ("recall", "--transcript --session --all --turn --page --max-tokens --json"),
    ],
)
def test_a_commands_help_lists_only_the_flags_that_matter_to_it(machine, command, flags):
    assert re.findall(r"(?m)^  (?:-\w, )?(--[\w-]+)", machine.run(command, "--help").out) == flags.split()


@pytest.mark.parametrize(
    ("words", "text"),
    [
        (["always", "run", "tests"], "always run tests"),
        (["run", "pytest", "-x", "first"], "run pytest -x first"),
        (["--force is never allowed"], "--force is never allowed"),
        (["--json output stays stable"], "--json output stays stable"),
        (["-y is never passed to apt"], "-y is never passed to apt"),
        (["-h must work on every script"], "-h must work on every script"),
        (["--", "never", "pass", "--yes"], "never pass --yes"),
    ],
)
def test_words_that_look_like_commands_or_flags_stay_words(machine, words, text):
    assert machine.run("pin", *words).status == 0
    assert machine.run("pin", "--json").json == [{"number": 1, "text": text}]


@pytest.mark.parametrize("name", [name for name in uncompact._COMMANDS if name != "recall"])
def test_confined_lets_no_other_command_run(machine, name):
    outcome = machine.run("--confined", *name.split())
    assert outcome.status == (name != "run") and "only recall" in outcome.err and not list(machine.home.iterdir())


@pytest.mark.parametrize("words", ["run", "--nonsense run", "--mode api install --yes", "--confined=no -- pin x"])
def test_no_later_word_undoes_confined(machine, monkeypatch, words):
    seen = []
    for name, command in uncompact._COMMANDS.items():

        def note(context, name=name):
            seen.append((name, context.flags["confined"], context.config.mode))
            return 0

        monkeypatch.setitem(uncompact._COMMANDS, name, command._replace(action=note))
    machine.run("--confined", "recall", "x")
    machine.run("--confined", "recall", *words.split())
    assert set(seen) == {("recall", True, "local")}


def test_a_bad_flag_does_not_turn_another_commands_last_word_into_run(machine):
    outcome = machine.run("--jsno", "recall", "run")
    assert outcome.status == 1 and "there is no flag --jsno" in outcome.err and not outcome.out


def test_a_flag_with_a_path_may_stand_before_its_command(machine):
    assert machine.run("--project=.", "cache", "clear") == machine.run("cache", "clear", "--project=.")
