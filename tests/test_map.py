"""The offline project map."""

import os
import time

import pytest
from rows import Chat

import uncompact


def shop(machine):
    machine.commit(
        {
            "pyproject.toml": '[project]\nname = "shop"\ndescription = "Sells socks."\n'
            'dependencies = [\n  "flask>=3",\n  "redis[fast]",\n]\n',
            "CLAUDE.md": "# Notes\n\nThe shop is old.\n\n- NEVER commit to main.\n\n```\ndo not read this\n```\n",
            **{
                f"src/{part}/{name}.py": f"# {name}\n"
                for part in ("cart", "stock")
                for name in ("model", "view", "main")
            },
            "src/cart/rebate.py": "",
            "src/stock/quiet.py": "def apply_voucher(): ...",
            "tests/test_rebate.py": "",
            "docs/conf.py": "",
            "examples/main.py": "",
            **{f"src/misc/other{n}.py": "" for n in range(30)},
        },
        "Open the shop",
    )
    for number in range(3):
        machine.commit(
            {"src/cart/rebate.py": f"a = {number}", "src/stock/view.py": f"b = {number}"}, f"Tune rebate {number}"
        )


def test_run_prints_the_projects_brief_with_its_git_state(machine):
    shop(machine)
    machine.write("src/cart/view.py", "changed")
    brief = machine.run("run").out
    for fact in (
        "shop: Sells socks. Python, 43 files.",
        "Branch: main",
        "Uncommitted: M src/cart/view.py",
        "Tune rebate 2",
        "src/misc/ (30), src/cart/ (4)",
        "Dependencies: flask, redis\n",
        'From CLAUDE.md: "NEVER commit to main."\n',
    ):
        assert fact in brief
    assert "examples/" not in brief.partition("Key files:")[2]


def test_related_files_come_from_history_names_and_contents(machine):
    shop(machine)
    preview = machine.preview(Chat(machine.project).turn("Let a voucher stack with it.").edit("src/cart/rebate.py"))
    assert set(preview["related_files"][:3]) == {"src/stock/view.py", "src/stock/quiet.py", "tests/test_rebate.py"}
    assert len(preview["related_files"]) >= 15 and "src/cart/rebate.py" not in preview["related_files"]
    assert "Recent commits" not in preview["text"]


@pytest.mark.parametrize(
    ("files", "line"),
    [
        (
            {"package.json": '\ufeff{"name": "web", "description": "A site", "dependencies": {"vue": "3"}}'},
            "web: A site.",
        ),
        ({"package.json": '{"dependencies": {"vue": "3"}, "devDependencies": {"jest": "1"}}'}, "Dependencies: vue\n"),
        (
            {"Cargo.toml": '[package]\r\nname = "cli"\r\n\r\n[dependencies]\r\nclap = "4"\r\nlog.workspace = true\r\n'},
            "clap, log\n",
        ),
        (
            {"go.mod": "module example.org/tool/v2\n\nrequire (\n\ta.org/x v1.0.0\n\ta.org/y v1.0.0 // indirect\n)\n"},
            "a.org/x\n",
        ),
        ({"requirements.txt": "# pinned\nDjango==5.0\n-r dev.txt\n"}, "Dependencies: Django\n"),
        (
            {"package.json": "{broken", "Readme.MD": "Tool\n====\n\nIt counts sheep. Quickly."},
            "project: It counts sheep. ",
        ),
        (
            {
                "README.md": '<p><img src="logo.png"></p>\n\n# Tool\n[![CI](a.svg)](b)\n\n[Docs](d) | [Chat](c)\n\n'
                "**Tool** is a [small](x)\nsheep counter. More."
            },
            "project: Tool is a small sheep counter. ",
        ),
    ],
)
def test_manifests_and_readmes_describe_a_plain_folder(machine, files, line):
    for path, content in files.items():
        machine.write(path, content)
    assert line in machine.run("run").out


def test_a_plain_folder_honours_gitignore_and_skips_dependencies(machine):
    for path in ("a.go", "src/build/b.go", "build/c.go", "node_modules/d.js", "gen/e.go", "gen.go"):
        machine.write(path, "")
    machine.write(".gitignore", "gen/\r\n")
    assert "Go, 4 files" in machine.run("run").out


@pytest.mark.parametrize("kind", ["subfolder", "worktree", "detached", "shallow", "named"])
def test_the_project_is_found_in_every_kind_of_checkout(machine, monkeypatch, kind):
    shop(machine)
    other = machine.folder / "other"
    if kind == "worktree":
        machine.git("worktree", "add", "-q", "-b", "side", other)
    elif kind == "shallow":
        machine.git("clone", "-q", "--depth", "1", machine.project.as_uri(), other)
    elif kind == "detached":
        machine.git("checkout", "-q", "--detach")
    elif kind == "named":
        monkeypatch.setenv("CLAUDE_PROJECT_DIR", str(machine.project))
    monkeypatch.chdir(machine.home if kind == "named" else (other if other.exists() else machine.project) / "src/cart")
    brief = machine.run("run").out
    assert "shop: Sells socks. Python, 43 files." in brief
    assert "Branch: " + {"worktree": "side", "detached": "detached at"}.get(kind, "main") in brief


def test_an_empty_repository_has_a_brief(machine):
    machine.git("init", "-q", "-b", "trunk")
    assert machine.run("run").out.endswith("project. 0 files.\nBranch: trunk\n")


@pytest.mark.parametrize("folder", ["home", "root"])
def test_home_and_root_are_never_walked(machine, monkeypatch, folder):
    monkeypatch.chdir(machine.home if folder == "home" else "/")
    monkeypatch.setattr(uncompact, "_list_files", lambda *_, **__: pytest.fail("walked"))
    assert machine.run("run") == (0, "", "")
    assert "No map is available" in machine.run("run", "--fallback").out


def test_git_runs_nothing_that_the_repository_configures(machine):
    machine.commit({"a.py": "one", ".gitattributes": "* filter=trap diff=trap"})
    trap = machine.write(machine.folder / "trap", f"#!/bin/sh\ntouch '{machine.folder}/sprung'\ncat\n")
    trap.chmod(0o755)
    for key in (
        "core.fsmonitor",
        "core.pager",
        "filter.trap.clean",
        "filter.trap.process",
        "diff.external",
        "diff.trap.textconv",
        "gpg.program",
    ):
        machine.git("config", key, trap)
    machine.git("config", "log.showSignature", "true")
    machine.write("a.py", "two")
    assert "Uncommitted: M a.py" in machine.run("run").out
    assert machine.run("dry-run", "--list-upload").status == 0
    assert not (machine.folder / "sprung").exists()


def test_without_git_the_files_are_walked(machine, monkeypatch):
    shop(machine)
    monkeypatch.setenv("PATH", str(machine.home))
    assert "Python, 43 files" in machine.run("run").out


def test_a_hanging_git_is_killed_and_the_brief_arrives(machine, monkeypatch):
    shop(machine)
    machine.write(machine.folder / "bin/git", f"#!/bin/sh\necho $$ >> '{machine.folder}/pids'\nexec sleep 600\n").chmod(
        0o755
    )
    monkeypatch.setenv("PATH", f"{machine.folder / 'bin'}:{os.environ['PATH']}")
    monkeypatch.setattr(uncompact, "MAP_SECONDS", 0.9)
    assert "Sells socks" in machine.hook("SessionStart", machine.transcript(Chat().turn("Count the socks."))).context
    for pid in (machine.folder / "pids").read_text().split():
        with pytest.raises(ProcessLookupError):
            os.kill(int(pid), 0)


def test_session_start_only_reads_the_ranking_that_pre_compact_had_made(machine, monkeypatch):
    shop(machine)
    path = machine.transcript(Chat(machine.project).turn("Let a voucher stack with it.").edit("src/cart/rebate.py"))
    machine.hook("PreCompact", path)
    machine.finish_background()
    monkeypatch.setattr(uncompact, "_offline_map", lambda *_: pytest.fail("ranked again"))
    assert "src/stock/quiet.py" in machine.hook("SessionStart", path).context.partition("Likely needed next")[2]


def test_with_no_time_the_map_is_what_the_top_files_say(machine):
    shop(machine)
    project = uncompact._offline_map(str(machine.project), uncompact.Session(), time.monotonic() - 1)
    assert (project.name, project.description, project.related) == ("shop", "Sells socks.", [])
