"""The offline project map."""

import itertools
import os
import re
import time

import pytest
from support.checkouts import stand_in_for_git
from support.machine import HAS_GIT, needs_posix
from support.past import OLD, Dated
from support.rows import Chat

import uncompact

pytestmark = pytest.mark.skipif(not HAS_GIT, reason="needs git")


def shop(machine):
    files = [f"src/{part}/{name}.py" for part in ("cart", "stock") for name in ("model", "view", "main")]
    files += ["src/cart/rebate.py", "tests/test_rebate.py", "docs/conf.py", "examples/main.py", "CLAUDE.md"]
    machine.write("pyproject.toml", '[project]\nname = "shop"\ndescription = "Sells socks."\ndependencies = ["flask"]')
    machine.write("src/stock/quiet.py", "def apply_voucher(): ...")
    machine.commit(dict.fromkeys([*files, *(f"src/misc/other{number}.py" for number in range(30))], ""))
    for number in range(3):
        machine.commit(dict.fromkeys(["src/cart/rebate.py", "src/stock/view.py"], str(number)), f"Tune rebate {number}")


def likely(brief):
    return re.search("Likely needed next: (.*)", brief)[1].split(", ")


def compaction(machine, chat):
    """The brief of a compaction whose worker has ranked the map."""
    path = machine.transcript(chat)
    machine.hook("PreCompact", path)
    machine.finish_background()
    return machine.hook("SessionStart", path).context


@pytest.mark.parametrize("pins", [[], ["Never discount socks."]])
def test_with_no_session_run_prints_the_whole_map_and_the_state_of_git(machine, pins):
    shop(machine)
    machine.write("src/cart/view.py", "changed")
    machine.run("pin", *pins)
    brief = machine.run("run").out
    facts = ["shop: Sells socks. Python, 43 files.", "Branch: main", "Uncommitted: M src/cart/view.py", "Tune rebate 2"]
    facts += ["src/misc/ (30); src/cart/ (4)", "Dependencies: flask\n", *pins]
    assert [fact for fact in facts if fact not in brief] == [] and "examples/" not in brief.partition("Key files:")[2]


def test_with_a_session_the_map_is_its_line_and_about_150_tokens(machine):
    shop(machine)
    brief = compaction(machine, Chat(machine.project).turn("Let a voucher stack with it.").edit("src/cart/rebate.py"))
    line, *rest = brief.partition("## Project\n")[2].splitlines()[:-1]
    assert line == "shop: Sells socks. Python, 43 files." and uncompact.estimate_tokens("\n".join(rest)) < 180
    assert [each.partition(":")[0] for each in rest] == ["Likely needed next", "Domains"]


def test_related_files_come_from_history_names_and_contents(machine):
    shop(machine)
    machine.write("src/cart/rebate.py", "def percent_off(): ...")
    machine.write("tests/test_rebate.py", "assert percent_off()")
    preview = machine.preview(Chat(machine.project).turn("Let a voucher stack with it.").edit("src/cart/rebate.py"))
    assert set(preview["related_files"][:3]) == {"src/stock/view.py", "src/stock/quiet.py", "tests/test_rebate.py"}
    assert len(preview["related_files"]) >= 15 and "src/cart/rebate.py" not in preview["related_files"]


@pytest.mark.parametrize(
    "later",
    [
        ["Never use the legacy printer driver."],
        ["Always write British spelling in the printer driver's messages.", "yes"],
        ["Good, now do the same again, please."],
    ],
)
def test_it_ranks_for_the_latest_few_requests_and_not_for_a_rule_typed_by_itself(machine, later):
    machine.commit(dict.fromkeys(["a/legacy_printer_driver.py", "b/calendar.py", "c/other.py", "z/invoice.py"], ""))
    chat = Chat(machine.project).turn("Repair the calendar.").filler(3).turn("Round each invoice to whole cents.")
    for prompt in later:
        chat.turn(prompt)
    assert machine.preview(chat)["related_files"][0] == "z/invoice.py"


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
    assert likely(compaction(machine, chat))[:2] == [own_test, neighbour]


def test_the_files_of_a_vendored_install_are_not_likely_needed_next(machine):
    machine.run("install", "--yes", "--scope", "project")
    machine.commit({"shop/sessions.py": ""})
    files = machine.preview(Chat(machine.project).turn("Resume expired sessions."))["related_files"]
    assert "shop/sessions.py" in files and "uncompact" not in "".join(files)


def likely_folders(machine, chat):
    machine.commit(dict.fromkeys(["shop/invoice.py", "shop/tax.py", "legacy/invoice.py", "legacy_tools/bill.py"], ""))
    brief = compaction(machine, chat.user("Round the invoices per line.").edit("shop/tax.py"))
    return {path.split("/")[0] for path in likely(brief)}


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
    ("name", "text", "wanted"),
    [
        ("package.json", '\ufeff{"name": "web", "description": "A site"}', "web: A site."),
        ("package.json", '{"dependencies": {"vue": "3"}, "devDependencies": {"jest": "1"}}', ": vue\n"),
        ("Cargo.toml", '[package]\r\n\r\n[dependencies]\r\nclap   = "4"\r\nlog.workspace = true\r\n', ": clap, log\n"),
        ("Cargo.toml", '[package]\nname        = "sox"\ndescription = "A \\"fast\\" parser"', 'sox: A "fast" parser.'),
        ("go.mod", "module a.org/b\n\nrequire (\n\ta.org/x v1.0.0\n\ta.org/y v1.0.0 // indirect\n)\n", ": a.org/x\n"),
        ("go.mod", "module example.org/ann/tool/v2\r\n\r\ngo 1.22\r\n", "\ntool. "),
        ("Gemfile", 'source "x"\ngem "rails", "7"\n', ": rails\n"),
        ("build.gradle.kts", 'implementation("io.ktor:ktor-core:2")', ": ktor-core\n"),
        ("mix.exs", '[{:plug, "~> 1.0"}]', ": plug\n"),
        ("pom.xml", "<dependency>\n<groupId>a</groupId>\n<artifactId>guava</artifactId>", ": guava\n"),
        ("setup.py", 'setup(\n    name="lamp",\n    description=about.text,\n)', "lamp. Python"),
        ("setup.py", "setup(\n    install_requires=['redis[fast]', 'flask'],\n)", ": redis, flask\n"),
        ("pyproject.toml", '[project]\ndependencies = [\n  # "old",\n  "redis",  # [1]\n  "rq>=2"\n]', ": redis, rq\n"),
        ("pyproject.toml", '[tool.poetry.dependencies]\npython = "3"\npython-dateutil = "2"', ": python-dateutil\n"),
        ("requirements.txt", "# pinned\nDjango==5.0\n-r dev.txt\n", ": Django\n"),
        ("Readme.MD", "Tool\n====\nIt counts sheep. Quickly.", "project: It counts sheep. "),
        ("README.md", "[![CI](a)](b)\n\n[Docs](d) | [Q](c)\n\n**It** is a [small](x)\ntool.", ": It is a small tool."),
    ],
)
def test_a_manifest_or_a_readme_describes_a_plain_folder(machine, name, text, wanted):
    machine.write("composer.json", "{broken")
    machine.write(name, text)
    assert wanted in machine.run("run").out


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
    assert machine.run("run").out.endswith("\nBranch: trunk\n")


@pytest.mark.parametrize("folder", ["home", "root"])
def test_home_and_root_are_never_walked(machine, monkeypatch, folder):
    monkeypatch.chdir(machine.home if folder == "home" else "/")
    monkeypatch.setattr(uncompact, "list_files", lambda *_, **__: pytest.fail("it was walked"))
    assert machine.run("run") == (0, "", "") and "No map is available" in machine.run("run", "--fallback").out


def test_git_runs_nothing_that_the_repository_configures(machine):
    machine.commit({"a.py": "one", ".gitattributes": "* filter=trap diff=trap"})
    trap = machine.write(machine.folder / "trap", f"#!/bin/sh\ntouch '{machine.folder}/sprung'\ncat\n")
    trap.chmod(0o755)
    keys = "core.fsmonitor core.pager filter.trap.clean filter.trap.process diff.external diff.trap.textconv"
    for key in (*keys.split(), "gpg.program"):
        machine.git("config", key, trap)
    machine.git("config", "log.showSignature", "true")
    machine.write("a.py", "two")
    assert "Uncommitted: M a.py" in machine.run("run").out
    assert machine.run("dry-run", "--list-upload").status == 0
    Dated(machine, OLD).on("2021-03-04").turn("Generate the tables.").shell("./generate").save()
    resumed = machine.run("resume", "--json").json
    assert "1 commit newer" in resumed["text"] and str(machine.project / "a.py") in resumed["edited_files"]
    assert not (machine.folder / "sprung").exists()


@needs_posix("a shell script as git")
@pytest.mark.parametrize("script", ["exit 127", "echo $$ >> pids; exec sleep 600"], ids=["missing", "hanging"])
def test_without_an_answer_from_git_the_map_is_what_the_top_files_say(machine, monkeypatch, script):
    shop(machine)
    pids = machine.write("pids", "")
    stand_in_for_git(machine, script)
    monkeypatch.setattr(uncompact, "GIT_SECONDS", 0.3)
    brief = machine.hook("SessionStart", machine.transcript(Chat(machine.project).turn("Count the socks."))).context
    assert "shop: Sells socks.\n" in brief and "Likely needed next" not in brief
    for pid in pids.read_text().split():
        with pytest.raises(ProcessLookupError):
            os.kill(int(pid), 0)


def test_with_no_worker_the_hook_ranks_without_reading_any_source(machine, monkeypatch):
    shop(machine)
    chat = Chat(machine.project).turn("Let a voucher stack with it.").edit("src/cart/rebate.py")
    assert "src/stock/quiet.py" in likely(compaction(machine, chat))[:3]
    monkeypatch.setattr(time, "monotonic", itertools.count(10**9, -60).__next__)  # so that no machine is too slow
    hurried = likely(machine.hook("SessionStart", machine.transcript(chat)).context)[:3]
    assert "src/stock/view.py" in hurried and "src/stock/quiet.py" not in hurried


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


def test_key_files_are_no_tests_and_exist(machine):
    machine.commit(dict.fromkeys(["latest.py", "conftest.py", "CartTest.kt", "cart_test.go", "gone.py"], ""))
    (machine.project / "gone.py").unlink()
    machine.git("update-index", "--assume-unchanged", "gone.py")
    assert "Key files: latest.py" in machine.run("run").out.splitlines()
