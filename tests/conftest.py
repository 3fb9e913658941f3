"""Every test gets a throwaway home, an empty project, a bare environment and no network beyond loopback."""

import os
import socket
import subprocess
import sys

import pytest
from support.client import real_client
from support.codex import real_codex
from support.conversation import install
from support.machine import ROOT, WINDOWS, Machine
from support.past import GOAL, OLD, RULE, TASK
from support.saved import Saved

import uncompact

REAL_CLIENT_FIXTURES = {"client", "old_client", "codex"}
WINDOWS_OWN_VARIABLES = {"COMSPEC", "PATHEXT", "SYSTEMDRIVE", "SYSTEMROOT", "TEMP", "TMP", "WINDIR"}


def pytest_itemcollected(item):
    if REAL_CLIENT_FIXTURES.intersection(item.fixturenames):
        item.add_marker("real_client")


@pytest.fixture(scope="session")
def pyz(tmp_path_factory):
    path = tmp_path_factory.mktemp("build") / "uncompact.pyz"
    subprocess.run([sys.executable, ROOT / "build_zipapp.py", "-o", path], check=True, capture_output=True)
    return path


@pytest.fixture(scope="session")
def outer_environment():
    """The environment from before any test emptied it."""
    return dict(os.environ)


@pytest.fixture(scope="session")
def bytecode_cache(tmp_path_factory):
    """One cache for all machines: compiling the module takes ten times as long as a hook."""
    return tmp_path_factory.mktemp("cache")


@pytest.fixture
def own_cache(machine, monkeypatch):
    """The bytecode cache starts empty and lies in the machine's home, as it does for a new user."""
    monkeypatch.delenv("XDG_CACHE_HOME")


@pytest.fixture(autouse=True)
def machine(tmp_path, pyz, bytecode_cache, outer_environment, capsys, monkeypatch):
    machine = Machine(tmp_path.resolve(), pyz, capsys, monkeypatch)
    machine.home.mkdir()
    machine.project.mkdir()
    for name in set(os.environ) - {"PYTEST_CURRENT_TEST"} - (WINDOWS_OWN_VARIABLES if WINDOWS else set()):
        monkeypatch.delenv(name)
    monkeypatch.setenv("PATH", os.path.dirname(sys.executable) + os.pathsep + outer_environment["PATH"])
    if WINDOWS:
        folders = {"USERPROFILE": machine.home, "APPDATA": machine.config_home, "LOCALAPPDATA": machine.data_home}
    else:
        folders = {"HOME": machine.home, "XDG_DATA_HOME": machine.data_home}
    for name, folder in folders.items():
        monkeypatch.setenv(name, str(folder))
    monkeypatch.setenv("XDG_CACHE_HOME", str(bytecode_cache))
    monkeypatch.chdir(machine.project)
    monkeypatch.setattr(uncompact, "detach", lambda *request: machine.detached.append(request))
    resolve = socket.getaddrinfo

    def loopback_only(host, *rest, **options):
        assert host == "127.0.0.1", f"a test tried to reach {host}"
        return resolve(host, *rest, **options)

    monkeypatch.setattr(socket, "getaddrinfo", loopback_only)
    return machine


@pytest.fixture
def old(machine):
    """An earlier session of the project, compacted once."""
    chat = Saved(machine, OLD).turn(GOAL).turn(RULE).summarise().user(TASK).edit("mailer.py")
    chat.save()
    return chat


@pytest.fixture
def client(machine, outer_environment):
    """The pinned Claude Code."""
    with real_client(machine, outer_environment) as client:
        yield client


@pytest.fixture
def old_client(machine, outer_environment):
    """An old Claude Code, which writes other rows and knows fewer hooks."""
    with real_client(machine, outer_environment, "UNCOMPACT_TEST_OLD_CLIENT") as client:
        yield client


@pytest.fixture
def codex(machine, outer_environment):
    """The pinned Codex CLI."""
    with real_codex(machine, outer_environment) as codex:
        yield codex


@pytest.fixture(params=["install", "plugin"])
def either_install(request, machine, client):
    if request.param == "plugin":
        client.install_plugin()
    else:
        install(machine)
