"""The offline project map."""

import os
import time
from pathlib import Path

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
        "src/misc/ (30); src/cart/ (4)",
        "Dependencies: flask, redis\n",
        'From CLAUDE.md: "NEVER commit to main."\n',
    ):
        assert fact in brief
    assert "examples/" not in brief.partition("Key files:")[2]


def test_related_files_come_from_history_names_and_contents(machine):
    shop(machine)
    machine.write("src/cart/rebate.py", "def percent_off(): ...")
    machine.write("tests/test_rebate.py", "assert percent_off()")
    preview = machine.preview(Chat(machine.project).turn("Let a voucher stack with it.").edit("src/cart/rebate.py"))
    assert set(preview["related_files"][:3]) == {"src/stock/view.py", "src/stock/quiet.py", "tests/test_rebate.py"}
    assert len(preview["related_files"]) >= 15 and "src/cart/rebate.py" not in preview["related_files"]
    assert "Recent commits" not in preview["text"]


def test_a_session_from_where_the_project_used_to_be_gets_the_same_related_files(machine):
    shop(machine)
    here, there = (
        machine.preview(Chat(folder).turn("Go through it again.").edit("src/cart/rebate.py"))["related_files"]
        for folder in (machine.project, "/old/shop")
    )
    assert here == there and there[0] == "src/stock/view.py"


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
        ({"Gemfile": 'source "x"\ngem "rails", "7"\n'}, "Dependencies: rails\n"),
        ({"build.gradle.kts": 'implementation("io.ktor:ktor-core:2")'}, "Dependencies: ktor-core\n"),
        ({"mix.exs": '[{:plug, "~> 1.0"}]'}, "Dependencies: plug\n"),
        ({"pom.xml": "<dependency>\n<groupId>a</groupId>\n<artifactId>guava</artifactId>"}, "Dependencies: guava\n"),
        ({"go.mod": "module example.org/tool/v2\r\n\r\ngo 1.22\r\nrequire github.com/a/b/v3 v3.0.0\r\n"}, "tool. "),
        ({"setup.py": 'setup(\n    name="lamp",\n    description=about.text,\n)'}, "lamp. Python"),
        ({"pyproject.toml": '[tool.poetry.dependencies]\npython = "3"\npython-dateutil = "2"'}, ": python-dateutil\n"),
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
    root, head = str(machine.project), machine.git("rev-parse", "HEAD").strip()
    assert uncompact._changed_since(root, 0, uncompact.NEVER) == [str(machine.project / "a.py")]
    assert str(machine.project / "a.py") in uncompact._committed_files(root, [head], uncompact.NEVER)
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
    project = uncompact._offline_map(str(machine.project), uncompact.Focus(), time.monotonic() - 1)
    assert (project.name, project.description, project.related) == ("shop", "Sells socks.", [])


def test_a_hurried_map_starts_git_twice_and_reads_no_source(machine, monkeypatch):
    shop(machine)
    started, read = [], []
    execute, peek = uncompact._execute, uncompact._peek
    monkeypatch.setattr(uncompact, "HURRY_SECONDS", 600)
    monkeypatch.setattr(uncompact, "_execute", lambda *call: started.append(call) or execute(*call))
    monkeypatch.setattr(uncompact, "_peek", lambda path: read.append(Path(path).name) or peek(path))
    focus = uncompact.Focus("Stack them.", [str(machine.project / "src/cart/rebate.py")], has_session=True)
    project = uncompact._offline_map(str(machine.project), focus, time.monotonic() + 60)
    assert "src/stock/view.py" in project.related[:2] and project.size == "Python, 43 files"
    assert len(started) == 2 and set(read) == {"pyproject.toml", "CLAUDE.md"}


@pytest.mark.parametrize(
    ("signal", "wanted", "text", "commits"),
    [
        ("together", "z/z.py", "", [["a/edited.py", "z/z.py"], ["b/plain.py"]]),
        ("recent", "z/z.py", "", [["z/z.py"]]),
        ("folder", "a/z.py", "", []),
        ("path_words", "z/invoice.py", "", []),
        ("content_words", "z/z.py", "An Invoice", []),
        ("names", "z/z.py", "rare_name", []),
        ("kind", "z/z.py", "", []),
    ],
)
def test_each_signal_alone_puts_a_file_first(machine, signal, wanted, text, commits):
    rival = "b/plain.txt" if signal == "kind" else "b/plain.py"
    machine.commit({"a/edited.py": "rare_name", rival: "", wanted: text, **{f"pad/{n}": "" for n in range(60)}})
    for number, paths in enumerate(commits):
        machine.commit(dict.fromkeys(paths, str(number)))
    focus = uncompact.Focus("Round the invoices.", ["/first/a/edited.py", "/elsewhere/x.txt"], "/first", True)
    assert uncompact._offline_map(str(machine.project), focus).related[:2] == [wanted, rival]


def test_a_folder_that_holds_most_of_the_source_is_shown_as_its_parts():
    sizes = {"": 2, "tools/deep/": 3, "src/app/": 4, "src/app/web/forms/": 9, "src/app/db/": 8, "src/app/lone/": 1}
    source = [f"{folder}{n}.py" for folder, size in sizes.items() for n in range(size)]
    assert uncompact._domains(source) == ["src/app/web/ (9)", "src/app/db/ (8)", "src/app/ (4)", "tools/ (3)"]
    assert uncompact._domains(["lib/a.py", "lib/b.py"]) == ["lib/ (2)"]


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


@pytest.mark.parametrize("layout", ["beside", "nested", "bare shop.git", "bare shop/.git", "submodule"])
def test_all_checkouts_of_a_repository_are_one_project(machine, monkeypatch, layout):
    first, second = checkouts(machine, layout)
    stranger = machine.folder / "stranger"
    machine.git("clone", "-q", first, stranger)
    monkeypatch.setattr(uncompact, "_execute", lambda *_: pytest.fail("git was started"))
    for root in (first, second, f"{second}/src"):
        assert uncompact._worktrees(root) == [first, second]
        assert uncompact._pin_keys(root)[0] == uncompact._pin_key(first) != uncompact._pin_key(str(stranger))
    assert uncompact._working_root(first, f"{second}/src") == second
    assert uncompact._working_root(second, f"{first}/src") == first
    assert uncompact._working_root(f"{first}/src", first) == f"{first}/src"
    for elsewhere in (f"{first}/src", str(stranger), str(machine.home), f"{first}/gone", "", "\0"):
        assert uncompact._working_root(first, elsewhere) == first


def test_a_bare_repositorys_worktrees_share_pins(machine, monkeypatch):
    first, second = checkouts(machine, "bare shop.git")
    monkeypatch.chdir(first)
    machine.run("pin", "Use metric units.")
    monkeypatch.chdir(second)
    assert "Use metric units." in machine.brief(Chat().turn("Count the socks."))


@pytest.mark.parametrize("layout", ["beside", "bare shop.git", "submodule"])
def test_the_keys_of_release_1_0_are_still_offered(machine, layout):
    first, second = checkouts(machine, layout)
    assert uncompact._pin_keys(second)[1:] == ([] if layout == "beside" else [second, first])
    assert first in uncompact._pin_keys(first)


def test_a_worktree_that_is_gone_is_not_listed_and_a_moved_one_lists_itself(machine):
    first, second = checkouts(machine, "beside")
    os.rename(second, f"{second}-moved")
    assert uncompact._worktrees(first) == [first]
    assert uncompact._worktrees(f"{second}-moved") == [first, f"{second}-moved"]


def test_a_plain_folder_is_its_own_only_checkout(machine):
    root = str(machine.project)
    assert uncompact._worktrees(root) == uncompact._pin_keys(root) == [root]
    assert uncompact._working_root(root, str(machine.folder)) == root


def test_a_reftable_repository_has_its_real_branch(machine):
    if tuple(map(int, machine.git("version").split()[2].split(".")[:2])) < (2, 45):
        pytest.skip("this git has no reftable format")
    root = str(machine.project)
    machine.git("init", "-q", "--ref-format=reftable", "-b", "fix/socks")
    assert uncompact._branch(root) == "fix/socks"
    machine.commit({"a.py": ""})
    machine.git("checkout", "-q", "--detach")
    assert uncompact._branch(root) == "detached at " + machine.git("rev-parse", "HEAD")[:10]


@pytest.mark.parametrize(
    ("answers", "branch"),
    [({"symbolic-ref": "refs/heads/a/b\n"}, "a/b"), ({"rev-parse": "c" * 40}, "detached at " + "c" * 10), ({}, "")],
)
def test_git_is_asked_for_the_branch_when_head_is_the_reftable_placeholder(machine, monkeypatch, answers, branch):
    machine.write(".git/HEAD", "ref: refs/heads/.invalid\n")
    monkeypatch.setattr(uncompact, "_git", lambda root, deadline, command, *_: answers.get(command))
    assert uncompact._branch(str(machine.project)) == branch


def test_files_changed_since_a_time_come_newest_first(machine):
    machine.commit({"src/a.py": "", "old.py": "", "touched.py": "", "gone.py": "", ".gitignore": "*.log"})
    (machine.project / "gone.py").unlink()
    machine.git("init", "-q", "nested")
    written = {"old.py": 999, "src/a.py": 1000, "new/deep/é b.py": 1002, "staged.py": 1001, "run.log": 1003}
    for path, moment in written.items():
        os.utime(machine.write(path, "new"), (moment, moment))
    machine.git("add", "staged.py")
    wanted = [str(machine.project / path) for path in ("new/deep/é b.py", "staged.py", "src/a.py")]
    assert uncompact._changed_since(str(machine.project / "src"), 1000, uncompact.NEVER) == wanted
    assert uncompact._changed_since(str(machine.project), 1000, time.monotonic()) == []
    for folder in (str(machine.home), "", "\0"):
        assert uncompact._changed_since(folder, 0, uncompact.NEVER) == []


def test_the_files_of_commits_are_found_by_hex_ids_alone(machine):
    ids = []
    for path in ("src/a.py", "é b.py", "c.py"):
        machine.commit({path: "", "notes": path})
        ids.append(machine.git("rev-parse", "HEAD").strip())

    def files(*commits):
        found = uncompact._committed_files(str(machine.project / "src"), commits, uncompact.NEVER)
        return [Path(path).relative_to(machine.project).as_posix() for path in found]

    assert files(ids[1][:7], "0" * 9, ids[0].upper()) == ["notes", "é b.py", "src/a.py"]
    for other in ("0" * 9, "HEAD", "main", "--all", "--output=out", f"{ids[0]}..{ids[2]}", f"{ids[0]}\n", "", "\0"):
        assert files(other) == []
    assert not (machine.project / "out").exists()
