"""Which sessions belong to a project, and finding one by its id."""

from pathlib import Path

import pytest
from support.machine import needs_posix
from support.past import fails, found, listed
from support.saved import Saved


@pytest.fixture
def session(machine):
    return lambda name, cwd=None: Saved(machine, name, cwd).turn(f"The first request of {name}.")


def listed_in(machine, folder):
    folder.mkdir(parents=True, exist_ok=True)
    machine.monkeypatch.chdir(folder)
    return listed(machine)


def test_a_project_has_the_sessions_of_its_worktrees_and_subfolders_newest_first(machine, session):
    machine.commit({"src/app.py": "pass\n"})
    worktree = machine.folder / "elsewhere"
    machine.git("worktree", "add", "-q", worktree)
    machine.git("init", "-q", "nested")
    session("root").save()
    session("worktree", worktree).save()
    session("subfolder", machine.project / "src").save()
    session("removed", machine.project / ".claude/worktrees/old").save()
    session("agent-a1").save()
    session("nested", machine.project / "nested").save()
    session("sibling", machine.folder / "project-src").save()

    for folder in (machine.project, worktree):
        assert listed_in(machine, folder) == ["removed", "subfolder", "worktree", "root"]
        assert len(found(machine, "--confined", "--all", "request")) == 4
    everything = [Path(audit["transcript"]).stem for audit in machine.run("audit", "--all", "--json").json["sessions"]]
    assert everything == ["sibling", "nested", "removed", "subfolder", "worktree", "root"]


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ("a/b", "a-b"),
        ("shop", "shop2"),
        ("🚀 shop", "🎉 shop"),
        ("商店", "工場"),
        pytest.param("x" * 200 + "/a", "x" * 200 + "/b", marks=needs_posix("paths of over 260 characters")),
    ],
    ids=["slash", "prefix", "emoji", "chinese", "long"],
)
def test_a_sibling_with_a_like_name_is_never_listed(machine, session, ours, theirs):
    session("ours", machine.folder / ours).save()
    session("theirs", machine.folder / theirs).save()
    assert listed_in(machine, machine.folder / ours) == ["ours"]
    assert listed_in(machine, machine.folder / theirs) == ["theirs"]


def test_a_session_that_was_moved_into_the_projects_folder_is_listed(machine, session):
    moved = session("moved", "/srv/old-name")
    moved.path = session("moved").path
    moved.save()
    assert listed_in(machine, machine.project) == ["moved"]


def test_the_home_folder_does_not_own_the_projects_in_it(machine, session):
    assert listed_in(machine, machine.home) == []
    session("home", machine.home).save()
    session("notes", machine.home / "notes").save()
    assert listed_in(machine, machine.home) == ["home"]


def test_a_whole_id_is_not_ambiguous_though_others_start_with_it(machine, session):
    for name in ("ab12", "ab", "ab34"):
        session(name).save()
    assert machine.run("brief", "--json", "--session", "ab").json["goal"] == "The first request of ab."
    assert fails(machine.run("brief", "--session", "a"), "ab, ab12, ab34") and fails(
        machine.run("brief", "--session", " ")
    )
