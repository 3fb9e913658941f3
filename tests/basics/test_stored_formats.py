"""What each released format stored must open whole. Add a folder for a new format; never change an old one.

All were written for a project at /srv/shop and a home at /home/dev, from the session in data/session-1.jsonl.
"""

import os
import shutil
import sys
import time

import pytest
from support.installs import EVENTS, by_hand, install, read, status
from support.machine import DATA, handlers, needs_posix
from support.saved import folder_name

SESSION = (DATA / "session-1.jsonl").read_bytes()


def put_in_place(machine, name):
    """The files of one format, a minute after they were written."""
    for path in (machine.store, machine.config, machine.pins, machine.settings):
        machine.write(path, (DATA / name / path.name).read_bytes())
    machine.monkeypatch.setattr(time, "time", lambda: 1_798_200_060.0)


@pytest.fixture(params=sorted(folder.name for folder in DATA.glob("format-*")))
def stored(request, machine):
    put_in_place(machine, request.param)
    return request.param


@pytest.fixture
def in_the_shop(machine, monkeypatch):
    """The project's folder is a link to /srv/shop, for which the files were written."""
    resolve = os.path.realpath

    def resolve_project(path, **options):
        resolved = resolve(path, **options)
        return "/srv/shop" if resolved == str(machine.project) else resolved

    monkeypatch.setattr(os.path, "realpath", resolve_project)


@needs_posix("the paths in these files")
def test_the_database_opens(machine, stored, in_the_shop):
    data = status(machine)
    assert (data["cache_age"], data["hooks_upload"], data["last_injection"]["tokens"]) == (60, True, 812)
    assert "Checkout → Stock" in machine.run("brief").out
    assert not [problem for problem in data["problems"] if " install --scope user`" not in problem]


def test_clearing_the_cache_keeps_the_log(machine, stored):
    assert machine.run("cache", "clear", "--json").json["removed"] == 1
    assert machine.run("logs", "--json").json[0]["tokens"] == 812


def test_the_config_opens(machine, stored):
    data, is_first = status(machine), stored == "format-1"
    assert (data["key_source"], data["mode"]) == (str(machine.config), "auto")
    assert data["settings"] == {
        "max_tokens": 1500,
        "sections": ["rules", "work", "project"],
        "strict": True,
        "carry_over": not is_first,
        "redact": 0 if is_first else 1,
        "snapshot_dir": str(machine.project / "snapshots"),
    }
    assert machine.run("config", "exclude").out == "private/\n"


@needs_posix("the paths in these files")
def test_the_pins_open_and_what_was_dropped_stays_dropped(machine, stored, in_the_shop):
    brief = machine.brief(SESSION, "--sections", "rules,said")
    assert "Use metric units." in brief and "Never skip a job." in brief and "hum" not in brief
    machine.run("pin", "Always lint.")
    assert all(words not in machine.brief(SESSION) for words in ("hum", "No room"))
    machine.run("unpin", "--turn", 3, "--undo", "--transcript", machine.transcript(SESSION))
    assert all(words in machine.brief(SESSION) for words in ("Don't hum.", "Use metric units."))


def test_the_snapshot_opens(machine, stored):
    shutil.copytree(DATA / stored, machine.project / "snapshots")
    [entry] = machine.run("snapshots", "--json").json
    assert (entry["task"], entry["session"], entry["trigger"]) == ('"Port the mailer."', "session-1", "auto")
    assert all(fact in machine.run("snapshots", "show").out for fact in ("Never skip a job.", "Drain", "a.py"))


def test_uninstall_knows_every_hook_entry(machine, stored):
    assert list(status(machine)["hooks"]) == ["user"]
    machine.run("uninstall", "--yes")
    assert not machine.settings.exists()


def test_install_leaves_just_what_a_new_install_has(machine, stored):
    assert machine.run("verify-install").status == 1
    upgraded = read(install(machine))
    assert machine.run("verify-install").status == 0 and status(machine)["install_would_add"] == {}
    machine.settings.unlink()
    assert upgraded == read(install(machine, "user", *["--guard"] * (stored != "format-1")))


CALL = '{} -IS "${{CLAUDE_PROJECT_DIR}}/.claude/uncompact.pyz" run --scope project'.format
OTHER_LINES = {
    "2.0.0 for a team": {
        "command": "echo `# <#` >/dev/null; call=$(cat); printf %s \"$call\" | LC_ALL=C grep -Eq -e '--confined recall'"
        f' || exit 0; printf %s "$call" | ( {CALL("python3")} || {CALL("python")} || exit 0 ) #> >$null; '
        f"{CALL('python3')}; if ($?) {{exit 0}}; {CALL('python')}; if ($?) {{exit 0}}; exit 0; exit 0"
    },
    "1.1.0 on Windows": {
        "command": "C:/Python/python.exe",
        "args": ["-IS", "-c", "import os, runpy, sys", "C:/Data/uncompact/uncompact.pyz", "run", "--scope", "user"],
    },
}


@pytest.mark.parametrize("kind", OTHER_LINES)
def test_install_replaces_the_lines_of_other_scopes_and_systems_too(machine, kind):
    machine.write(".claude/settings.json", {"hooks": {"PermissionRequest": [{"hooks": [OTHER_LINES[kind]]}]}})
    assert list(read(install(machine, "project"))["hooks"]) == EVENTS


@needs_posix("the shell that these entries were written for")
@pytest.mark.parametrize("event", ["SessionStart", "UserPromptSubmit"])
def test_until_then_the_old_entries_run_this_program_and_answer_once(machine, stored, event):
    copy = machine.write(machine.store.with_name("uncompact.pyz"), machine.pyz.read_bytes())
    text = machine.settings.read_text("utf-8").replace("/usr/bin/python3", sys.executable)
    machine.write(machine.settings, text.replace("/home/dev/.local/share/uncompact/uncompact.pyz", f"'{copy}'"))
    machine.config.unlink()
    path = machine.write(machine.home / ".claude/projects" / folder_name(machine.project) / "session-1.jsonl", SESSION)
    machine.write(path, SESSION.replace(b"/srv/shop", bytes(machine.project)))
    hooks, payload = handlers(machine.settings, event), machine.payload(event, path, prompt="/uncompact:learn")
    answers = [machine.fire(hook, payload).out for hook in hooks]
    assert ["Never skip a job." in answer for answer in answers if answer] == [True] * bool(hooks)


def test_install_takes_out_the_hook_of_release_1_1_that_old_clients_cannot_read_but_not_the_users(machine):
    settings, theirs = read(DATA / "format-1.1/settings.json"), by_hand("say hello")["hooks"]["SessionStart"]
    settings["hooks"]["UserPromptExpansion"] += theirs
    machine.write(machine.settings, settings)
    assert "older clients ignore" in machine.run("verify-install").out
    assert read(install(machine))["hooks"]["UserPromptExpansion"] == theirs


@pytest.mark.parametrize("release", ["format-1.1", "format-2"])
@pytest.mark.parametrize("occasion", ["install", "hook"])
def test_the_words_that_earlier_releases_stored_are_deleted_without_a_trace(machine, release, occasion):
    put_in_place(machine, release)
    assert b"cron jobs" in machine.store.read_bytes()
    if occasion == "install":
        install(machine)
    else:
        machine.hook("SessionStart", machine.folder / "session-2.jsonl", source="startup")
    assert b"cron jobs" not in machine.store.read_bytes() and machine.run("logs", "--json").json[0]["tokens"] == 812


def test_install_ties_the_struck_turns_of_release_1_1_to_their_rows(machine):
    put_in_place(machine, "format-1.1")
    machine.write(machine.home / ".claude/projects" / folder_name("/srv/shop") / "session-1.jsonl", SESSION)
    install(machine)
    assert read(machine.pins).items() >= {"struck": ["row-5"], "unpinned": {}}.items()


@pytest.fixture
def snapshots_in_two_projects(machine):
    """As release 1.1.0 left them: here, and in another project that the log names."""
    [snapshot] = (DATA / "format-1.1").glob("*.md")
    projects = [machine.project, machine.folder / "other"]
    for project in projects:
        machine.write(project / ".papercuts/compact-snapshots" / snapshot.name, snapshot.read_bytes())
        machine.write(project / ".papercuts/compact-snapshots/.gitignore", "*\n")
    machine.hook("SessionStart", machine.folder / "gone.jsonl", cwd=str(projects[1]))
    return projects, snapshot.read_text("utf-8")


def test_install_moves_the_snapshots_out_of_every_project_that_it_knows(machine, snapshots_in_two_projects):
    projects, text = snapshots_in_two_projects
    assert machine.run("install", "--dry-run").out.count("Z.md") == 2 and machine.old_snapshots.exists()
    install(machine)
    for project in projects:
        machine.monkeypatch.chdir(project)
        assert machine.run("snapshots", "show").out == text and not list(project.iterdir())


@pytest.mark.parametrize("moved", [False, True])
def test_only_a_total_uninstall_removes_them(machine, snapshots_in_two_projects, moved):
    if moved:
        install(machine)
    machine.run("uninstall", "--yes")
    assert len(list(machine.folder.rglob("*Z.md"))) == 2
    assert machine.run("uninstall", "--total", "--yes").status == 0
    assert not list(machine.folder.rglob("*Z.md")) and not list(machine.folder.rglob(".papercuts"))
