"""The config file: how it is read and edited, and what overrides it."""

import pytest
from support.installs import read, status
from support.machine import WINDOWS, has_mode
from support.rows import Chat, opened


@pytest.mark.parametrize(
    ("line", "value"),
    [
        ("max_tokens 900", 900),
        ("Max-Tokens 900", 900),
        ("sections goal,work", ["goal", "work"]),
        ("sections goal work", ["goal", "work"]),
        ("strict True", True),
        ("allow_recall false", False),
        ("mode Local", "local"),
        ("snapshot_dir kept/here", "kept/here"),
        ("exclude private/ *.pem", ["private/", "*.pem"]),
        ("exclude private/,*.pem", ["private/", "*.pem"]),
        ('exclude ["private/","a,b"]', ["private/", "a,b"]),
        (r"redact ACME-\d{2,4} [0-9]x", [r"ACME-\d{2,4}", "[0-9]x"]),
    ],
)
def test_config_saves_one_setting_in_its_proper_type_and_an_empty_value_resets_it(machine, line, value):
    name, *words = line.split()
    key, default = name.lower().replace("-", "_"), machine.run("config", name, "--json").json
    machine.configure(carry_over=True, anotherTools=[1])
    assert machine.run("config", name, *words).status == 0
    assert read(machine.config) == {"carry_over": True, "anotherTools": [1], key: value}
    assert machine.run("config", name, "--json").json == {key: value}
    assert machine.run("config", name, "", "--json").json == default and key not in read(machine.config)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("max_token 900", "did you mean max_tokens?"),
        ("max_tokens lots", "whole number"),
        ("sections gaol", "goal,rules"),
        ("mode offline", "auto, api or local"),
        ("redact hunter2(", "not a regular expression"),
        ("redact a*", "empty string"),
    ],
)
def test_config_refuses_a_wrong_key_or_value_and_saves_nothing(machine, line, cause):
    outcome = machine.run("config", *line.split())
    assert outcome.status == 1 and cause in outcome.err and not machine.config.exists()


def test_config_lists_the_settings_without_a_secret_and_keeps_the_file_private(machine):
    shown = machine.run("config", "api_key", "smsk_example").out
    machine.run("config", "redact", "hunter2")
    shown += machine.run("config").out + machine.run("config", "--json").out + machine.run("config", "api_key").out
    assert "max_tokens" in shown and "smsk_" not in shown and "hunter2" not in shown and has_mode(machine.config, 0o600)


def test_config_warns_when_a_new_list_drops_a_pattern(machine):
    machine.configure(exclude=["private/"])
    assert not machine.run("config", "exclude", "private/", "keys/").err
    assert "1 earlier pattern" in machine.run("config", "exclude", "keys/").err


@pytest.mark.parametrize("line", ["config mode local", "install --yes --max-tokens 900"])
def test_a_damaged_config_is_never_overwritten(machine, line):
    machine.write(machine.config, '{"exclude": ["private/"],}')
    assert machine.run(*line.split()).status == 1 and machine.config.read_bytes() == b'{"exclude": ["private/"],}'


def test_a_flag_works_on_either_side_of_the_command_and_beats_the_file(machine):
    path = machine.transcript(opened().turn("\n".join(f"Never rename column_{number}." for number in range(90))))
    machine.configure(max_tokens=400)
    sizes = [
        machine.run(*line.split(), "--json", "--transcript", path).json["tokens"]
        for line in ("brief", "--max-tokens 600 brief", "dry-run --max-tokens=600")
    ]
    assert sizes[0] <= 400 < sizes[1] == sizes[2] <= 600


@pytest.mark.parametrize(
    "content",
    [
        '\ufeff{\r\n\r\n"sections": ["work"]\r\n}\r\n',
        '{"Sections": "WORK", "Mode": "Local", "max_tokens": "900", "strict": null}',
    ],
)
def test_a_config_as_editors_save_it_reads_like_a_clean_one(machine, content):
    machine.write(machine.config, content)
    assert status(machine)["settings"]["sections"] == ["work"] and not status(machine)["problems"]


@pytest.mark.parametrize(
    ("content", "cause", "mode"),
    [
        ('{"mode": "api", "max_token": 9}', 'spelt "max_tokens"', "api"),
        ('{"mode": "api", "exlude": ["private/"]}', 'spelt "exclude"', "local"),
        ('{"mode": "api",}', "trailing comma", "local"),
        pytest.param('{"mode": "api"}'.encode("utf-16"), "save it as UTF-8", "local", id="UTF-16"),
    ],
)
def test_a_fault_is_named_and_stops_uploads_if_it_might_hide_a_limit(machine, content, cause, mode):
    machine.write(machine.config, content)
    assert cause in machine.run("brief").err and cause in machine.run("status").out and status(machine)["mode"] == mode


@pytest.mark.parametrize(
    ("variable", "stored", "mode"),
    [("local", "api", "local"), (" Local", "", "local"), ("api", "local", "local"), ("api", "", "auto")],
)
def test_the_environment_can_only_make_the_mode_local(machine, monkeypatch, variable, stored, mode):
    machine.configure(mode=stored)
    monkeypatch.setenv("UNCOMPACT_MODE", variable)
    assert status(machine)["mode"] == mode


def test_patterns_to_redact_are_taken_as_written(machine):
    machine.configure(redact=["ACME-\\d{2,4} ", "x,Y"])
    brief = machine.brief(Chat().turn("Close ACME-123 today, plot x,Y and keep ACME-45, x and Y."))
    assert "Close [redacted]today, plot [redacted] and keep ACME-45, x and Y." in brief


@pytest.mark.parametrize(
    ("fault", "is_redacted"),
    [
        ({"redact": ["bluebird", "hunter2("]}, True),
        ({"redact": [7, "bluebird"]}, True),
        ({"redacts": ["bluebird"]}, True),
        ({"redact": 7}, False),
    ],
)
def test_a_fault_in_redact_is_reported_and_stops_uploads(machine, fault, is_redacted):
    machine.configure(mode="api", **fault)
    [problem] = status(machine)["problems"]
    assert status(machine)["mode"] == "local" and "redact" in problem and "hunter2" not in problem
    brief = machine.hook("SessionStart", machine.transcript(Chat().turn("Ship bluebird today."))).context
    assert ("Ship [redacted] today." if is_redacted else "Ship bluebird today.") in brief


@pytest.mark.parametrize("home", ["~", "relative"])  # Python makes the first of a user who has no home
def test_with_no_home_the_project_does_not_become_one(machine, own_cache, monkeypatch, home):
    for name in ("XDG_DATA_HOME", "APPDATA", "LOCALAPPDATA"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("USERPROFILE" if WINDOWS else "HOME", home)
    payload = machine.payload("SessionStart", machine.transcript(opened()))
    assert "cron jobs" in machine.spawn("run", "--hook", stdin=payload).context
    for line in ("install --yes", "pin Never guess.", "config strict true"):
        outcome = machine.spawn(*line.split())
        assert outcome.status == 1 and "set HOME" in outcome.err
    assert not list(machine.project.iterdir())
