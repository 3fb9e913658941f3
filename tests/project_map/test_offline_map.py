"""The offline project map."""

import os
import shutil

import pytest
from support.briefs import after
from support.checkouts import changed_files, stand_in_for_git
from support.machine import needs_posix
from support.rows import Chat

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


def test_of_claude_md_the_six_firmest_rules_are_given_in_order(machine):
    firm = [f"Never touch the {name} folder." for name in "red green blue grey pink teal".split()]
    items = [rule.replace("Never", "- **Never**") for rule in firm]
    machine.write("CLAUDE.md", "\n".join(["A shop.", "I'll merge it myself.", *items, "```", "Never run this.", "```"]))
    (line,) = [line for line in machine.run("run").out.splitlines() if line.startswith("From CLAUDE.md: ")]
    assert line.split('"')[1::2] == firm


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
    assert here == there and there[:2] == ["tests/test_rebate.py", "src/stock/view.py"]


@pytest.mark.parametrize(
    ("edited", "own_test", "other_test"),
    [
        ("src/cart.py", "tests/test_cart.py", "tests/test_cartel.py"),
        ("web/cart.ts", "web/cart.spec.ts", "tests/test_cart.py"),
        ("pkg/cart/cart.go", "pkg/cart/cart_test.go", "old/cart_test.go"),
        ("app/main/Cart.kt", "app/test/CartTest.kt", "app/test/StockTest.kt"),
    ],
)
def test_an_edited_files_own_test_comes_first(machine, edited, own_test, other_test):
    neighbour = edited.replace("art.", "oupon.")
    machine.commit({own_test: "", other_test: "coupon", **{f"pad/{number}": "" for number in range(60)}})
    for number in range(3):
        machine.commit(dict.fromkeys([edited, neighbour], f"coupon {number}"))
    chat = Chat(machine.project).turn("Let a coupon stack.").edit(edited)
    for brief in (machine.brief(chat), machine.hook("SessionStart", machine.transcript(chat)).context):
        assert after("Likely needed next: ", brief).split(", ")[:2] == [own_test, neighbour]


def test_the_files_of_a_vendored_install_are_not_likely_needed_next(machine):
    machine.run("install", "--yes", "--scope", "project")
    machine.commit({"shop/sessions.py": ""})
    likely = after("Likely needed next: ", machine.brief(Chat(machine.project).turn("Resume expired sessions.")))
    assert "shop/sessions.py" in likely and "uncompact" not in likely


def likely_folders(machine, chat):
    """The folders of the files that the preview and the hook call likely to be needed next."""
    machine.commit(
        dict.fromkeys(["shop/invoice.py", "shop/tax.py", "legacy/invoice.py", "legacy_tools/invoice.py"], "")
    )
    chat.user("Round the invoices per line.").edit("shop/tax.py")
    preview, hook = (
        {path.split("/")[0] for path in after("Likely needed next: ", brief).split(", ")}
        for brief in (machine.brief(chat), machine.hook("SessionStart", machine.transcript(chat)).context)
    )
    assert preview == hook
    return preview


@pytest.mark.parametrize(
    "rule",
    [
        "Never edit anything under legacy/.",
        "Don't touch the legacy folder.",
        "Leave ./legacy alone.",
        "`legacy/**` is off limits.",
        "legacy/ は絶対に変更しないでください。",
    ],
)
@pytest.mark.parametrize("is_pinned", [False, True])
def test_a_folder_that_the_user_said_to_leave_alone_is_not_likely_needed_next(machine, rule, is_pinned):
    chat = Chat(machine.project)
    machine.run("pin", rule) if is_pinned else chat.turn(rule)
    assert likely_folders(machine, chat) == {"shop", "legacy_tools"}


@pytest.mark.parametrize(
    "said",
    [
        lambda chat: chat.turn("Have a look at the code in legacy/."),
        lambda chat: chat.turn("Never edit anything under legacy/.").turn("You can edit legacy/ now."),
        lambda chat: chat.turn("Never edit anything under legacy/.").edit("legacy/fax.py"),
    ],
    ids=["only named", "allowed since", "being edited"],
)
def test_any_other_folder_may_be(machine, said):
    assert likely_folders(machine, said(Chat(machine.project))) == {"shop", "legacy", "legacy_tools"}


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
    listed, scan = [], os.scandir
    monkeypatch.setattr(os, "scandir", lambda path: listed.append(os.path.realpath(path)) or scan(path))
    assert machine.run("run") == (0, "", "")
    assert "No map is available" in machine.run("run", "--fallback").out
    assert os.getcwd() not in listed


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
    head = machine.git("rev-parse", "HEAD")[:7]
    assert set(changed_files(machine, machine.project, commits=[head])) == {"a.py", ".gitattributes"}
    assert not (machine.folder / "sprung").exists()


def test_without_git_the_files_are_walked(machine, monkeypatch):
    shop(machine)
    monkeypatch.setenv("PATH", str(machine.home))
    assert "Python, 43 files" in machine.run("run").out


def test_a_hanging_git_is_killed_and_the_brief_arrives(machine, monkeypatch):
    shop(machine)
    stand_in_for_git(machine, f"echo $$ >> '{machine.folder}/pids'; exec sleep 600")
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
    machine.git("rm", "-q", "src/stock/quiet.py")  # so a new ranking would not have it
    assert "src/stock/quiet.py" in machine.hook("SessionStart", path).context.partition("Likely needed next")[2]


def test_with_no_time_the_map_is_what_the_top_files_say(machine, monkeypatch):
    shop(machine)
    monkeypatch.setattr(uncompact, "MAP_SECONDS", -1)
    brief = machine.hook("SessionStart", machine.transcript(Chat(machine.project).turn("Count the socks."))).context
    assert "shop: Sells socks." in brief and "Likely needed next" not in brief


@needs_posix("a shell script as git")
def test_a_hurried_map_starts_git_twice_and_reads_no_source(machine, monkeypatch):
    shop(machine)
    path = machine.transcript(Chat(machine.project).turn("Stack them.").edit("src/cart/rebate.py"))
    starts, opened, open_file = machine.folder / "starts", [], open
    stand_in_for_git(machine, f"echo >> '{starts}'; exec '{shutil.which('git')}' \"$@\"")
    monkeypatch.setattr(uncompact, "MAP_SECONDS", 60)
    monkeypatch.setattr(uncompact, "HURRY_SECONDS", 600)
    monkeypatch.setattr("builtins.open", lambda *call, **options: opened.append(call[0]) or open_file(*call, **options))
    brief = machine.hook("SessionStart", path).context
    assert "src/stock/view.py" in after("Likely needed next: ", brief).split(", ")[:2] and "Python, 43 files" in brief
    assert starts.read_text() == "\n\n"
    names = {os.path.basename(str(file)) for file in opened}
    assert {"pyproject.toml", "CLAUDE.md"} <= names and not [name for name in names if name.endswith(".py")]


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
    chat = Chat("/first").turn("Round the invoices.").edit("/elsewhere/x.txt").edit("a/edited.py")
    assert machine.preview(chat)["related_files"][:2] == [wanted, rival]


@pytest.mark.parametrize(
    ("sizes", "domains"),
    [
        (
            {"": 2, "tools/deep/": 3, "src/app/": 4, "src/app/web/forms/": 9, "src/app/db/": 8, "src/app/lone/": 1},
            "src/app/web/ (9); src/app/db/ (8); src/app/ (4); tools/ (3)",
        ),
        ({"lib/": 2}, "lib/ (2)"),
    ],
)
def test_a_folder_that_holds_most_of_the_source_is_shown_as_its_parts(machine, sizes, domains):
    for folder, size in sizes.items():
        for number in range(size):
            machine.write(f"{folder}{number}.py", "")
    assert f"Domains: {domains}" in machine.run("run").out.splitlines()


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("setup.py", "setup(\n    install_requires=['redis[fast]', 'flask'],\n)"),
        ("pyproject.toml", '[project]\ndependencies = [\n  # "old",\n  "redis",  # see [1]\n  "flask"  # web\n]'),
        ("Cargo.toml", '[dependencies]\nredis    = "1"\nflask = "2"'),
    ],
)
def test_dependencies_are_read_past_comments_quotes_and_alignment(machine, name, text):
    machine.write(name, text)
    assert "\nDependencies: redis, flask" in machine.run("run").out


@pytest.mark.parametrize(
    ("name", "text", "about"),
    [
        ("Cargo.toml", '[package]\nname        = "sox"\ndescription = "A \\"fast\\" parser"', 'sox: A "fast" parser.'),
        ("README.rst", "Widget\n======\nIt parses log files quickly.\n", ": It parses log files quickly."),
    ],
)
def test_a_description_is_whole_and_holds_no_title(machine, name, text, about):
    machine.write(name, text)
    assert about in machine.run("run").out


def test_key_files_are_no_tests_and_exist(machine):
    machine.commit(dict.fromkeys(["latest.py", "conftest.py", "CartTest.kt", "cart_test.go", "gone.py"], ""))
    (machine.project / "gone.py").unlink()
    assert "Key files: latest.py" in machine.brief(Chat(machine.project).turn("Hi")).splitlines()
