"""What Uncompact learns from git."""

import os

from support.rows import Chat

SESSION_START = 1_000_000_000  # the time of the rows below


def stand_in_for_git(machine, script):
    """Put a shell script named git first on the PATH."""
    program = machine.write(machine.folder / "bin/git", f"#!/bin/sh\n{script}\n")
    program.chmod(0o755)
    machine.monkeypatch.setenv("PATH", f"{program.parent}{os.pathsep}{os.environ['PATH']}")


def changed_files(machine, folder, commits=()):
    """The files that count as edited after a session in `folder` that ran a generator and made these commits."""
    chat = Chat(folder).turn("Generate the tables.").shell("./generate")
    for commit in commits:
        chat.committed(commit, "Add tables")
    for row in chat.rows:
        row["timestamp"] = "2001-09-09T01:46:40.000Z"
    paths = machine.preview(chat)["edited_files"]
    return [os.path.relpath(path, machine.project).replace(os.sep, "/") for path in paths]
