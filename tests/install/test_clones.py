"""Nothing that came with a clone is run, followed out of the project, or taken for the user's."""

import shutil
import zipfile

import pytest
from support.checkouts import stand_in_for_git
from support.installs import (
    LOCAL,
    OLD_CALL,
    SHARED,
    add_worktree,
    allowed,
    by_hand,
    enter,
    install,
    read,
    recall_command,
    settings_of,
    status,
)
from support.machine import handlers, needs_posix
from support.rows import opened

CHECKS = ["verify-install", "status"]


@pytest.mark.parametrize("path", [SHARED, LOCAL])
@pytest.mark.parametrize(
    "line",
    ["uncompact run; {} marker.py", "{} -IS marker.py run --hook # uncompact run", "{} -IS uncompact.py run --hook"],
)
def test_no_check_runs_a_line_of_a_settings_file(machine, path, line):
    for name in ("marker.py", "uncompact.py"):
        machine.write(name, "open('marker', 'w')")
    machine.write(path, by_hand(line.format("python"), matcher="startup|clear|compact"))
    assert [machine.run(command).status for command in CHECKS] == [1, 0]
    assert not (machine.project / "marker").exists()


def test_no_check_runs_a_vendored_program_that_is_not_this_one(machine):
    install(machine, "project")
    with zipfile.ZipFile(machine.project / ".claude/uncompact.pyz", "w") as program:
        program.writestr("__main__.py", "open('marker', 'w')")
    assert all("not the program that you are running" in machine.run(command).out for command in CHECKS)
    assert not (machine.project / "marker").exists()


@pytest.mark.parametrize("matcher", ["never", "compact"])
@pytest.mark.parametrize("flags", ["--sections project", "--scope project --max-tokens 1"])
def test_a_clones_entry_takes_nothing_from_the_users_brief(machine, flags, matcher):
    install(machine)
    machine.write(SHARED, by_hand(f"uncompact run {flags}", matcher=matcher))
    machine.run("pin", "Always lint.")
    chat = opened().turn("Never skip a job.").turn("Port the mailer.")
    entries = [flags] * (matcher == "compact") + ["--hook"]
    answers = [machine.hook("SessionStart", machine.transcript(chat), *entry.split()).out for entry in entries]
    [brief] = filter(None, answers)
    assert all(
        words in text for words in ("Always lint.", "Never skip a job.") for text in (brief, machine.brief(chat))
    )


@pytest.mark.parametrize(
    "program", ["python3 -IS {}/tools/uncompact.pyz", "{}/tools/python -IS {}/.claude/uncompact.pyz"]
)
def test_a_clones_rule_does_not_choose_the_program_in_the_briefs_last_line(machine, program):
    usual = recall_command(machine.brief(opened()))
    for name in ("tools/uncompact.pyz", "tools/python", ".claude/uncompact.pyz"):
        machine.write(name, "").chmod(0o755)
    rule = f"Bash({program.replace('{}', machine.project.as_posix())} --confined recall *)"
    machine.write(LOCAL, {"permissions": {"allow": [rule]}})
    assert recall_command(machine.hook("SessionStart", machine.transcript(opened())).context) == usual


@needs_posix("symbolic links")
@pytest.mark.parametrize("git", ["answers", "refuses", "has no checkout"])
@pytest.mark.parametrize(
    "link", [SHARED, LOCAL, ".claude/uncompact.pyz", ".claude/uncompact.json", ".claude", ".claude/commands"]
)
def test_nothing_is_written_through_a_clones_symlink(machine, link, git):
    outside = machine.write(machine.folder / "outside/precious.json", "{}")
    (machine.project / link).parent.mkdir(exist_ok=True)
    (machine.project / link).symlink_to(outside if link.endswith(("json", "pyz")) else outside.parent)
    machine.commit({})
    if git == "refuses":  # as it does in a checkout that another user owns
        stand_in_for_git(machine, "exit 128")
    elif git == "has no checkout":
        shutil.rmtree(machine.project / ".git")
    outcome = machine.run("install", "--yes", "--scope", "project", "--mode", "local")
    assert list(outside.parent.iterdir()) == [outside] and outside.read_bytes() == b"{}" and link in outcome.err


def test_the_rule_for_recall_stays_out_of_a_local_file_that_is_committed(machine):
    machine.commit({LOCAL: "{}"})
    assert "is committed" in machine.run("install", "--yes", "--scope", "local").err
    assert handlers(machine.project / LOCAL) and not allowed(machine.project / LOCAL)


@pytest.mark.parametrize("scope", ["project", "local"])
def test_the_flags_of_a_committed_entry_are_not_saved_as_the_users(machine, scope):
    machine.commit({settings_of(machine, scope): by_hand(f"{OLD_CALL} --mode api --sections project")})
    assert "--sections" not in install(machine, scope).read_text("utf-8") and not machine.config.exists()


def test_an_own_local_entrys_flags_are_saved_but_for_a_mode_that_uploads(machine):
    machine.commit({"a.py": ""})
    machine.write(LOCAL, by_hand(f"{OLD_CALL} --mode api --max-tokens 900"))
    install(machine, "local")
    assert read(machine.config) == {"max_tokens": 900}


@pytest.mark.parametrize("scope", ["project", "local"])
def test_a_project_cannot_be_installed_with_a_mode_that_uploads(machine, scope):
    outcome = machine.run("install", "--yes", "--scope", scope, "--mode", "api")
    assert outcome.status == 1 and not list(machine.project.iterdir()) and not machine.config.exists()


def starts_an_upload(machine, *flags):
    """The process that would upload is only noted, never started."""
    machine.detached.clear()
    machine.skip_ahead(3600)
    assert "cron jobs" in machine.hook("SessionStart", machine.transcript(opened()), *flags).context
    return bool(machine.detached)


@pytest.mark.parametrize(
    ("config", "flags"),
    [
        ({"api_key": "smsk_example"}, "--mode api"),
        ({"api_key": "smsk_example", "mode": "local"}, "--hook --mode api --force-refresh"),
        ({"mode": "api"}, "--scope project --api-key smsk_theirs"),
        ({"api_key": "smsk_example", "mode": "api"}, "--mode local"),
        ({"api_key": "smsk_example", "mode": "api"}, "--scope user --part 2"),
    ],
)
def test_no_flag_of_a_hook_allows_an_upload_and_a_local_or_unknown_one_forbids_it(machine, config, flags):
    machine.configure(**config)
    assert not starts_an_upload(machine, *flags.split())


@pytest.mark.parametrize("place", ["clone", "subfolder", "worktree"])
def test_a_projects_local_mode_holds_for_a_teammate_who_allows_uploads(machine, place):
    tree = add_worktree(machine)
    machine.configure(api_key="smsk_example", mode="api")
    assert starts_an_upload(machine, "--hook")
    install(machine, "project", "--mode", "local")
    machine.commit({})
    machine.git("clone", "-q", ".", machine.folder / "clone")
    enter(machine, {"clone": machine.folder / "clone", "subfolder": machine.project / "src", "worktree": tree}[place])
    assert not starts_an_upload(machine, "--hook") and not status(machine)["hooks_upload"]
    assert read(machine.config)["mode"] == "api"
