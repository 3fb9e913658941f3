"""The zipapp, pipx and the plugin's files."""

import re
import shutil
import sys
import zipfile

import pytest
from support.machine import ROOT, WINDOWS
from support.rows import opened

import build_zipapp
import uncompact


def checkout(machine):
    for name in ("uncompact.py", "build_zipapp.py", "pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, machine.project)


def test_the_zipapp_is_reproducible_and_executable(machine):
    checkout(machine)
    machine.write("uncompact.py", (ROOT / "uncompact.py").read_bytes().replace(b"\n", b"\r\n"))
    assert machine.spawn(command=[sys.executable, "build_zipapp.py"], TZ="Asia/Tokyo").status == 0
    built = machine.project / "uncompact.pyz"
    assert built.read_bytes() == machine.pyz.read_bytes()
    assert zipfile.ZipFile(built).namelist() == ["__main__.py", "uncompact.py"]
    command = [sys.executable, built] if WINDOWS else [built]
    assert machine.spawn(command=[*command, "--version"]).out == f"uncompact {uncompact.__version__}\n"


@pytest.mark.parametrize(
    "damage", [lambda data: b"", lambda data: data[:999], lambda data: data.replace(b"uncompact ", b"imposture ")]
)
def test_a_damaged_bytecode_cache_heals(machine, own_cache, damage):
    expected = machine.spawn("--version")
    [cached] = (machine.cache_home / "uncompact/bytecode").iterdir()
    broken = damage(cached.read_bytes())
    cached.write_bytes(broken)
    assert machine.spawn("--version") == expected and cached.read_bytes() != broken
    healed = cached.stat().st_ino
    assert machine.spawn("--version") == expected and cached.stat().st_ino == healed


@pytest.mark.parametrize("through_git", [False, True])
def test_pipx_installs_it_and_its_hooks_outlive_pipx(machine, outer_environment, tmp_path_factory, through_git):
    checkout(machine)
    machine.commit({})
    homes = {
        "PIPX_HOME": str(machine.folder / "pipx"),
        "PIPX_BIN_DIR": str(machine.folder / "bin"),
        "PIPX_MAN_DIR": str(machine.folder / "man"),
        "PIPX_SHARED_LIBS": str(tmp_path_factory.getbasetemp() / "pipx-shared"),  # pip, which is slow to set up
        "PIP_COMPILE": "0",
    }
    url = machine.project.as_uri().replace("file://", "git+file://localhost")  # an older pipx needs the host
    source = url if through_git else str(machine.project)
    installed = machine.spawn(
        command=[sys.executable, "-m", "pipx", "install", source], **{**outer_environment, **homes}
    )
    assert installed.status == 0, installed.err
    program, path = machine.folder / "bin/uncompact", machine.transcript(opened())
    brief = machine.spawn(command=[program, "dry-run", "--transcript", path]).out
    recall = re.search(r"`([^`]+) WORDS`", brief)[1]
    assert "usage: uncompact recall" in machine.spawn(command=["sh", "-c", f"{recall} --help"]).out
    assert machine.spawn(command=[program, "install", "--yes"]).status == 0
    shutil.rmtree(machine.folder / "pipx")
    assert machine.run("verify-install").status == 0


def test_the_plugin_matches_the_module():
    for path, text in build_zipapp.plugin_files().items():
        assert path.read_text(encoding="utf-8") == text, "run `python3 build_zipapp.py --plugin`"
