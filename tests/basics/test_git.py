"""Checkouts and changed files, as git tells them."""

import os

import pytest
from support.checkouts import SESSION_START, changed_files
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
def test_all_checkouts_of_a_repository_share_pins_and_sessions(machine, layout):
    first, second = checkouts(machine, layout)
    stranger = machine.folder / "stranger"
    machine.git("clone", "-q", first, stranger)
    save_sessions(machine, first=first, second=second, stranger=stranger)
    run_in(machine, first, "pin", "Use metric units.")
    for folder in (first, second, f"{second}/src"):
        assert pins_in(machine, folder) == ["Use metric units."]
    for folder in (first, f"{first if layout == 'submodule' else second}/src"):  # git lists no submodule's own folder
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


def test_a_plain_folder_is_its_own_only_checkout(machine):
    save_sessions(machine, own=machine.project, parent=machine.folder)
    assert sessions_in(machine, machine.project) == {"own"}
    machine.run("pin", "Use metric units.")
    assert pins_in(machine, machine.folder) == []


def test_files_changed_since_the_session_began_come_newest_first(machine):
    machine.commit({"src/a.py": "", "old.py": "", "touched.py": "", "gone.py": "", ".gitignore": "*.log"})
    (machine.project / "gone.py").unlink()
    for path, seconds in {"old.py": -1, "src/a.py": 0, "new/deep/é b.py": 2, "staged.py": 1, "run.log": 3}.items():
        os.utime(machine.write(path, "new"), (SESSION_START + seconds,) * 2)
    machine.git("add", "staged.py")
    assert changed_files(machine, machine.project) == ["new/deep/é b.py", "staged.py", "src/a.py"]
    for folder in (machine.home, "", "\0"):
        assert changed_files(machine, folder) == []
