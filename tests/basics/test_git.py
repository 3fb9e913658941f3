"""Checkouts, branches and changed files, as git's own files and commands tell them."""

import os

import pytest
from support.checkouts import SESSION_START, changed_files, stand_in_for_git
from support.machine import needs_posix
from support.rows import Chat
from support.saved import Saved

LAYOUTS = ["beside", "nested", "bare shop.git", "bare shop/.git", "submodule"]


def checkouts(machine, layout):
    """Two checkouts of one repository, each with a folder `src`."""
    machine.commit({"src/a.py": ""})
    first, second = machine.project, machine.folder / "second"
    if layout == "nested":
        second = first / ".claude/worktrees/second"
    elif layout.startswith("bare"):
        bare, first = machine.folder / layout.partition(" ")[2], machine.folder / "first"
        machine.git("clone", "-q", "--bare", machine.project, bare)
        machine.git("-C", bare, "worktree", "add", "-q", first, "main")
    elif layout == "submodule":
        outer = machine.folder / "outer"
        machine.git("init", "-q", outer)
        machine.git("-C", outer, "-c", "protocol.file.allow=always", "submodule", "add", "-q", machine.project, "inner")
        first = outer / "inner"
    machine.git("-C", first, "worktree", "add", "-q", "-b", "side", second)
    return str(first), str(second)


def run_in(machine, folder, *arguments):
    machine.monkeypatch.chdir(folder)
    return machine.run(*arguments)


def pins_in(machine, folder):
    return [pin["text"] for pin in run_in(machine, folder, "pin", "--json").json]


def sessions_in(machine, folder):
    return {session["id"] for session in run_in(machine, folder, "sessions", "--json").json}


def save_sessions(machine, **folders):
    for name, folder in folders.items():
        Saved(machine, name, folder).turn("Count the socks.").save()


@pytest.mark.parametrize("layout", LAYOUTS)
def test_all_checkouts_of_a_repository_share_pins_and_sessions_with_no_need_of_git(machine, monkeypatch, layout):
    first, second = checkouts(machine, layout)
    stranger = machine.folder / "stranger"
    machine.git("clone", "-q", first, stranger)
    save_sessions(machine, first=first, second=second, stranger=stranger)
    monkeypatch.setenv("PATH", str(machine.home))
    run_in(machine, first, "pin", "Use metric units.")
    for folder in (first, second, f"{second}/src"):
        assert pins_in(machine, folder) == ["Use metric units."]
        assert sessions_in(machine, folder) == {"first", "second"}
    assert pins_in(machine, stranger) == []


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_map_is_of_the_checkout_in_which_the_model_works(machine, monkeypatch, layout):
    first, second = checkouts(machine, layout)
    stranger = machine.folder / "stranger"
    machine.git("clone", "-q", first, stranger)
    for folder, name in ((first, "one"), (second, "two"), (f"{first}/src", "inner"), (stranger, "other")):
        machine.write(f"{folder}/package.json", {"name": name})

    def mapped(project, session_folder):
        monkeypatch.setenv("CLAUDE_PROJECT_DIR", project)
        return machine.brief(Chat(session_folder).turn("Count the socks.")).partition("## Project\n")[2].split(".")[0]

    assert mapped(first, f"{second}/src") == "two"
    assert mapped(second, f"{first}/src") == "one"
    assert mapped(f"{first}/src", first) == "inner"
    for elsewhere in (f"{first}/src", stranger, machine.home, f"{first}/gone", "", "\0"):
        assert mapped(first, elsewhere) == "one"


@pytest.mark.parametrize("layout", ["beside", "bare shop.git", "submodule"])
def test_pins_under_the_keys_of_release_1_0_are_found(machine, layout):
    first, second = checkouts(machine, layout)
    machine.write(machine.pins, {"projects": {first: ["From the first."], second: ["From the second."]}})
    assert set(pins_in(machine, first)) == set(pins_in(machine, second)) == {"From the first.", "From the second."}


def test_a_worktree_that_is_gone_is_not_listed_and_a_moved_one_lists_itself(machine):
    first, second = checkouts(machine, "beside")
    moved = f"{second}-moved"
    os.rename(second, moved)
    save_sessions(machine, first=first, second=second, moved=moved)
    assert sessions_in(machine, first) == {"first"}
    assert sessions_in(machine, moved) == {"first", "moved"}


def test_a_plain_folder_is_its_own_only_checkout(machine):
    save_sessions(machine, own=machine.project, parent=machine.folder)
    assert sessions_in(machine, machine.project) == {"own"}
    machine.run("pin", "Use metric units.")
    assert pins_in(machine, machine.folder) == []
    machine.monkeypatch.chdir(machine.project)
    assert "## Project\nproject. " in machine.brief(Chat(machine.folder).turn("Count the socks."))


def branch(machine):
    return machine.run("run").out.partition("Branch: ")[2].partition("\n")[0]


def test_a_reftable_repository_has_its_real_branch(machine):
    if tuple(map(int, machine.git("version").split()[2].split(".")[:2])) < (2, 45):
        pytest.skip("this git has no reftable format")
    machine.git("init", "-q", "--ref-format=reftable", "-b", "fix/socks")
    assert branch(machine) == "fix/socks"
    machine.commit({"a.py": ""})
    machine.git("checkout", "-q", "--detach")
    assert branch(machine) == "detached at " + machine.git("rev-parse", "HEAD")[:10]


@needs_posix("a shell script as git")
@pytest.mark.parametrize(
    ("command", "answer", "shown"),
    [("symbolic-ref", "refs/heads/a/b", "a/b"), ("rev-parse", "c" * 40, "detached at " + "c" * 10), ("none", "", "")],
)
def test_git_is_asked_for_the_branch_when_head_is_the_reftable_placeholder(machine, command, answer, shown):
    machine.write(".git/HEAD", "ref: refs/heads/.invalid\n")
    stand_in_for_git(machine, f'case " $* " in *" {command} "*) echo {answer} ;; *) exit 1 ;; esac')
    assert branch(machine) == shown


def test_files_changed_since_the_session_began_come_newest_first(machine):
    machine.commit({"src/a.py": "", "old.py": "", "touched.py": "", "gone.py": "", ".gitignore": "*.log"})
    (machine.project / "gone.py").unlink()
    machine.git("init", "-q", "nested")
    for path, seconds in {"old.py": -1, "src/a.py": 0, "new/deep/é b.py": 2, "staged.py": 1, "run.log": 3}.items():
        os.utime(machine.write(path, "new"), (SESSION_START + seconds,) * 2)
    machine.git("add", "staged.py")
    assert changed_files(machine, machine.project) == ["new/deep/é b.py", "staged.py", "src/a.py"]
    assert changed_files(machine, machine.project / "src")[2:] == ["a.py"]
    for folder in (machine.home, "", "\0"):
        assert changed_files(machine, folder) == []


def test_with_no_time_for_git_no_file_is_listed_as_changed(machine):
    machine.commit({"a.py": ""})
    machine.write("a.py", "new")
    assert changed_files(machine, machine.project) == ["a.py"]
    assert changed_files(machine, machine.project, seconds=0) == []


def test_the_files_of_commits_are_found_by_hex_ids_alone(machine):
    ids = []
    for path in ("src/a.py", "é b.py", "c.py"):
        machine.commit({path: "", "notes": path})
        ids.append(machine.git("rev-parse", "HEAD").strip())
    found = changed_files(machine, machine.project, [ids[0], "0" * 9, ids[1][:7]])
    assert sorted(found) == ["notes", "src/a.py", "é b.py"]
    for other in ("0" * 9, "HEAD", "main", "--all", "--output=out", f"{ids[0]}..{ids[2]}", "", "\0"):
        assert changed_files(machine, machine.project, [other]) == []
    assert not (machine.project / "out").exists()
