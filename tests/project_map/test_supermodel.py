"""Keys, uploads, polling, the cache and each step of the fallback chain."""

import json
import os
import re
import socket
import time
import zipfile

import pytest
from support.machine import HAS_GIT, eventually, has_mode
from support.rows import opened
from support.supermodel import DONE, KEY, WORKING, Supermodel

import uncompact

pytestmark = pytest.mark.skipif(not HAS_GIT, reason="needs git")
GRAPH_LINE = "Domains: Checkout: Takes payment; Stock"


@pytest.fixture
def api(machine):
    server = Supermodel()
    machine.write("pay.py", "import stripe\n")
    machine.write("README.md", "A shop that sells socks.")
    machine.commit({})
    machine.configure(api_key=KEY, base_url=server.url)
    yield server
    server.gate.set()
    server.shutdown()
    server.server_close()


@pytest.fixture
def pauses(monkeypatch):
    """The waits between attempts, which are skipped."""
    waits, sleep = [], time.sleep
    monkeypatch.setattr(time, "sleep", lambda seconds: waits.append(seconds) if seconds >= 0.2 else sleep(seconds))
    return waits


def configure(machine, api, **settings):
    machine.configure(api_key=KEY, base_url=api.url, **settings)


def listing(machine):
    return machine.run("dry-run", "--list-upload", "--json").json


def compaction(machine, *flags):
    """What SessionStart gives; then the background work that it asked for is done."""
    context = machine.hook("SessionStart", machine.transcript(opened()), *flags).context
    machine.finish_background()
    return context


def test_a_job_is_polled_with_one_key_and_its_graph_rendered(machine, api, pauses):
    api.script = [
        (202, {"status": "pending", "retryAfter": 7}),
        (503, "<html>"),
        (502, ""),
        (202, {}, {"Retry-After": 3}),
        (429, {"status": 429}, {"RateLimit-Reset": int(time.time()) + 40}),
        (200, "not JSON"),
        DONE,
    ]
    outcome = machine.run("run")
    assert len(api.posts) == 7 and len({post["job"] for post in api.posts}) == 1
    assert pauses[:4] == [7, 1, 2, 3] and 20 < pauses[4] <= 40
    assert "uploading 2 files" in outcome.err and "still running" in outcome.err
    for line in (GRAPH_LINE, "relations: Checkout → Stock", "Key files: pay.py", "Dependencies: stripe", "socks"):
        assert line in outcome.out


@pytest.mark.parametrize(
    ("reply", "cause"),
    [
        ((200, {"status": "failed", "error": "nested archive"}), "nested archive"),
        ((401, {}), "auth login"),
        ((402, "pay"), "subscription"),
        ((413, ""), "exclude"),
        ((400, {"message": f"bad {KEY}"}), "HTTP 400"),
        ((202, {"status": "failed", "error": "upload expired"}), "upload expired"),
        ((200, {"status": "completed"}), "sent no graph"),
        ((202, {"status": "completed", "result": []}), "sent no graph"),
    ],
)
def test_a_failure_is_named_and_the_offline_map_serves(machine, api, pauses, reply, cause):
    api.usual = reply
    outcome = machine.run("run", "--debug")
    assert cause in outcome.err and "offline map" in outcome.err and "sells socks" in outcome.out
    assert len(api.posts) == 1 and KEY not in outcome.err and KEY.encode() not in machine.store.read_bytes()
    api.usual = DONE
    assert GRAPH_LINE in machine.run("run").out and api.posts[-1]["job"] != api.posts[0]["job"]


@pytest.mark.parametrize(
    ("script", "reply", "cause", "tries"),
    [
        ([], (429, {}), "HTTP 429", 5),
        ([], (500, "<html>"), "HTTP 500", 3),
        ([], (200, "[]"), "not the expected JSON", 3),
        ([WORKING], (502, ""), "HTTP 502", 6),
    ],
)
def test_a_job_keeps_its_key_through_an_outage(machine, api, pauses, script, reply, cause, tries):
    api.script, api.usual = list(script), reply
    outcome = machine.run("run")
    assert cause in outcome.err and "sells socks" in outcome.out and len(api.posts) == tries
    machine.run("run")
    api.usual = DONE
    assert GRAPH_LINE in machine.run("run").out and len({post["job"] for post in api.posts}) == 1


def pad_and_close(archive, close=zipfile.ZipFile.close):
    """Make an archive larger than the sockets' buffers."""
    if archive.fp and archive.mode == "w":
        archive.writestr("padding", bytes(30 << 20), zipfile.ZIP_STORED)
    close(archive)


@pytest.mark.parametrize(("status", "cause"), [(401, "auth login"), (413, "too large")])
def test_a_refusal_that_comes_before_the_upload_is_read_is_named(machine, api, pauses, monkeypatch, status, cause):
    monkeypatch.setattr(zipfile.ZipFile, "close", pad_and_close)
    api.early = (status, {"message": "no"})
    assert cause in machine.run("run").err and len(api.posts) == 1


def test_a_server_that_is_not_there_is_named(machine, api, pauses):
    api.shutdown()
    api.server_close()
    outcome = machine.run("run")
    assert "no connection" in outcome.err and "sells socks" in outcome.out


@pytest.mark.parametrize("wait", ["1" + "0" * 400, "1e999", "NaN", "-1e30", '"soon"', "[]"], ids=range(6))
def test_a_senseless_wait_is_replaced_by_the_usual_one(machine, api, pauses, wait):
    api.script = [(202, f'{{"status": "pending", "retryAfter": {wait}}}', {"Retry-After": wait})]
    assert GRAPH_LINE in machine.run("run").out and pauses == [5]


def test_a_job_that_outlasts_the_timeout_is_taken_up_again(machine, api):
    api.usual = (202, {"status": "processing", "retryAfter": 600})
    assert "no graph in time" in machine.run("run", "--timeout", 30).err
    api.usual = DONE
    assert GRAPH_LINE in machine.run("run").out and len({post["job"] for post in api.posts}) == 1


def test_a_server_that_never_answers_is_given_up_on(machine, api):
    api.gate.clear()
    outcome = machine.run("run", "--timeout", 1)
    assert "no graph in time" in outcome.err and "sells socks" in outcome.out


def test_a_redirect_is_not_followed(machine, api):
    api.script = [(302, "", {"Location": f"{api.url}/login"})]
    assert "HTTP 302" in machine.run("run").err
    assert api.probes == [] and len(api.posts) == 1


@pytest.mark.parametrize(
    "url", ["http://api.example.invalid", "http://127.0.0.1.example.invalid", "ftp://127.0.0.1", "nonsense"]
)
def test_the_key_is_not_sent_in_the_clear(machine, api, url):
    machine.configure(api_key=KEY, base_url=url)
    assert "must be an https:// address" in machine.run("run").err


def test_a_key_cannot_add_a_header(machine, api):
    assert "copy it again" in machine.run("run", "--api-key", "smsk_a\r\nX-Extra:1").err and not api.posts


def test_the_flag_beats_the_environment_which_beats_the_file(machine, api, monkeypatch):
    machine.run("run")
    monkeypatch.setenv("SUPERMODEL_API_KEY", "smsk_environment")
    machine.run("run", "--force-refresh")
    machine.run("--api-key", "smsk_flag", "run", "--force-refresh")
    assert [post["key"] for post in api.posts] == [KEY, "smsk_environment", "smsk_flag"]


def test_a_stored_value_that_is_no_key_is_never_sent(machine, api):
    machine.configure(api_key="b3BhcXVl", base_url=api.url)
    assert "sells socks" in machine.run("run").out and "auth login" in machine.run("auth", "status").out
    assert not api.posts and not api.probes


@pytest.mark.parametrize("tracked", [True, False])
def test_only_source_is_uploaded_and_no_record_of_what_was_typed(machine, api, tracked):
    sent = """café.py src/build/step.py src/auth/secrets.py logs/keep.txt history.py src/order_history.py
        src/history/view.ts HISTORY.md src/cursor/move.py env.py""".split()
    private = """.env app/.env.local server.pem id_rsa credentials.json .aws/config node_modules/a/i.js a.zip
        vendor/b.go customers.csv CLAUDE.local.md logs/run.txt private/plan.py x.gen.py env.staging deploy/ENV-prod
        prod.env.bak env/live env.sh .papercuts/compact-snapshots/a.md .specstory/history/2026-01-05-fix-the-cart.md
        .aider.chat.history.md .aider.input.history .aider.tags.cache.v4/notes.txt .entire/metadata/a1/prompt.txt
        web/.specstory/history/chat.md .codex/sessions/rollout.json saved/3f9c.jsonl .bash_history .zsh_history
        dotfiles/.python_history .psql_history .histfile .node_repl_history fish/fish_history ConsoleHost_history.txt"""
    (machine.project / "link.py").symlink_to(machine.config)
    machine.commit({"image.png": b"\x89PNG\0", "huge.py": "#" * (2 << 20), "notes.txt": "ghp_" + "a1" * 18})
    machine.commit(dict.fromkeys([*sent, *private.split()], "fix the cart\n"))
    machine.write(".gitignore", "logs/*\n!logs/keep.txt\n")
    configure(machine, api, exclude=["private/", "*.gen.py"])
    if not tracked:
        (machine.project / ".git").rename(machine.folder / "away")
    _, listed, warnings = machine.run("dry-run", "--list-upload")
    assert listed.splitlines() == sorted([*sent, ".gitignore", "README.md", "pay.py"])
    assert "notes.txt is left out" in warnings and not api.posts
    machine.run("run")
    assert api.posts[0]["files"] == listed.splitlines()


@pytest.mark.parametrize(
    ("pattern", "excluded", "sent"),
    [
        ("[^.]*.gen.py", "a.gen.py", ".a.gen.py"),
        ("dump[[:digit:]].py", "dump7.py", "dumps.py"),
        (r"app/\[id\]/", "app/[id]/page.py", "app/i/page.py"),
        ("cafe\u0301/", "caf\u00e9/menu.py", "cafe/menu.py"),
        ("caf\u00e9/", "cafe\u0301/menu.py", "cafe/menu.py"),
        ("./plans/", "plans/a.py", "src/plans/a.py"),
        ("**/drafts/*,!**/drafts/keep.py", "a/drafts/b.py", "a/drafts/keep.py"),
    ],
)
@pytest.mark.parametrize("place", ["tracked", "untracked", "no checkout"])
def test_exclude_is_matched_as_git_matches(machine, api, place, pattern, excluded, sent):
    for name in (excluded, sent):
        machine.commit({name: "pass\n"}) if place == "tracked" else machine.write(name, "pass\n")
    if place == "no checkout":
        (machine.project / ".git").rename(machine.folder / "away")
    configure(machine, api, exclude=pattern.split(","))
    assert listing(machine)["files"] == sorted([sent, "README.md", "pay.py"])


@pytest.mark.parametrize("ignores_case", [True, False])
def test_exclude_ignores_letter_case_where_git_does(machine, api, ignores_case):
    machine.commit({"Private/Plan.py": "pass\n"})
    machine.git("config", "core.ignoreCase", ignores_case)
    configure(machine, api, exclude=["private/"])
    assert ("Private/Plan.py" in listing(machine)["files"]) != ignores_case


@pytest.mark.parametrize("setting_now", [{"snapshot_dir": "notes"}, {}], ids=["still set", "no longer set"])
def test_snapshots_in_a_folder_of_the_project_are_never_uploaded(machine, api, setting_now):
    machine.write("notes/todo.md", "")
    configure(machine, api, snapshot_dir="notes")
    machine.hook("PreCompact", machine.transcript(opened()))
    machine.finish_background()
    assert len(list(machine.project.glob("notes/*Z.md"))) == 1
    configure(machine, api, **setting_now)
    listed = machine.run("dry-run", "--list-upload").out
    assert "pay.py" in listed and "Z.md" not in listed


def notebook(*lines):
    return json.dumps({"cells": [{"cell_type": "code", "source": [f"{line}\n" for line in lines]}]}, indent=1)


WITH_A_PASSWORD = [
    ("config.php", "define('DB_PASSWORD', 'WORD');"),
    ("config.go", 'const (\n\tdbPassword      = "WORD"\n)'),
    ("config.ts", 'const apiKey: string = "WORD";'),
    ("pod.yaml", "env:\r\n  - name: DB_PASSWORD\r\n    value: WORD\r\n"),
    ("app.ini", "\ufeffpassword = WORD\n"),
    ("start.sh", "mysql --password WORD\n"),
    ("db.js", "const pass = process.env.DB_PASSWORD || 'WORD';"),
    ("db.ts", 'connect({ password: process.env["DB_PASSWORD"] ?? "WORD" });'),
    ("db.py", 'login(os.environ.get("DB_PASSWORD") or "WORD")'),
    ("db.py", 'login(os.getenv("DB_PASSWORD", "WORD"))'),
    ("db.py", 'login(os.getenv("DB_PASSWORD", default="WORD"))'),
    ("compose.yml", "environment:\n  POSTGRES_PASSWORD: ${DB_PASSWORD:-WORD}\n"),
    ("Dockerfile", "FROM postgres\nENV POSTGRES_PASSWORD WORD\n"),
    ("load.ipynb", notebook("import db", 'password = "WORD"')),
    ("load.ipynb", notebook("%env DB_PASSWORD=WORD", "import db")),
    ("main.tf", 'variable "db_password" {\n  description = "Of the shop"\n  default     = "WORD"\n}\n'),
    ("redis.conf", "port 6379\nrequirepass WORD\n"),
    ("compose.yml", 'command: ["redis-server", "--requirepass", "WORD"]\n'),
]


@pytest.mark.parametrize(("name", "text"), WITH_A_PASSWORD)
def test_a_file_with_a_password_beside_its_name_is_withheld(machine, api, name, text):
    machine.write(name, re.sub(r"\bWORD", "marzi" + "pan", text))
    assert listing(machine)["withheld"] == [name] and name not in listing(machine)["files"]


def test_code_that_only_handles_a_password_is_sent(machine, api):
    sent = {
        "login.py": "password = entered\nlogin(user, password=given, token=token2go)\n",
        "form.ts": 'interface Form { password: Secret }\nconst SORT_KEY = "created_at";',
        "chart.yaml": "- name: DB_PASSWORD\n  valueFrom:\n    secretKeyRef: {name: db, key: password}\n",
        "db.js": "const pass = process.env.DB_PASSWORD || '';",
        "load.ipynb": notebook('password = os.environ["DB_PASSWORD"]', "connect(password=password)"),
        "main.tf": 'variable "db_password" {\n  sensitive = true\n}\nvariable "region" {\n  default = "eu-west-1"\n}\n',
        "compose.yml": "command: redis-server --requirepass ${REDIS_PASSWORD}\nDB_PASSWORD: ${DB_PASSWORD:?unset}\n",
    }
    machine.commit(sent)
    assert listing(machine)["files"] == sorted([*sent, "README.md", "pay.py"])


def give_away(machine):
    if not hasattr(os, "geteuid") or os.geteuid() != 0:
        pytest.skip("only root can give a folder to another owner")
    os.chown(machine.project, 12345, 12345)


def damage_git(machine):
    machine.write(".git/config", "[broken")


def lose_git(machine):
    (machine.project / ".git").rename(machine.folder / "away")
    machine.monkeypatch.setenv("PATH", str(machine.home))


@pytest.mark.parametrize("upset_git", [give_away, damage_git, lose_git])
def test_nothing_is_uploaded_when_git_cannot_say_what_is_ignored(machine, api, upset_git):
    upset_git(machine)
    outcome = machine.run("run")
    assert "git cannot say which files" in outcome.err and "sells socks" in outcome.out and not api.posts


def test_the_global_ignore_file_holds_even_when_it_leaves_nothing(machine, api):
    machine.git("rm", "-rq", "--cached", ".")
    machine.write(machine.home / ".config/git/ignore", "*.md\n")
    assert listing(machine)["files"] == ["pay.py"]
    machine.write(machine.home / ".config/git/ignore", "*\n")
    assert listing(machine)["files"] == []


def test_a_folder_without_source_code_is_not_uploaded(machine, api):
    (machine.project / "pay.py").rename(machine.project / "tax.txt")
    assert "holds no source code" in machine.run("run").err and not api.posts


def test_too_much_source_is_refused(machine, api, monkeypatch):
    monkeypatch.setattr(uncompact, "MAX_UPLOAD", 10)
    assert "over the upload limit" in machine.run("run").err and not api.posts


def test_fresh_is_served_and_stale_is_refreshed_without_resending_unchanged_source(machine, api):
    machine.run("run")
    machine.write("pay.py", "changed")
    assert "fresh graph" in machine.run("run", "--debug").err and len(api.posts) == 1
    machine.skip_ahead(16 * 60)
    assert "STALE" not in machine.run("run").out and len(api.posts) == 2
    machine.skip_ahead(16 * 60)
    assert "STALE" not in machine.run("run").out and len(api.posts) == 2


def test_a_failed_refresh_serves_the_last_graph_with_its_age_for_30_days(machine, api):
    machine.run("run")
    machine.write("pay.py", "changed")
    api.usual = (402, "")
    machine.skip_ahead(3 * 3600)
    assert "⚠️ STALE: this map is from a graph made 3 hours ago." in machine.run("run").out
    machine.skip_ahead(30 * 86400)
    assert "Checkout" not in machine.run("run").out
    assert machine.run("cache", "clear", "--json").json == {"removed": 0}


def test_graphs_are_kept_by_branch(machine, api):
    machine.run("run")
    machine.git("checkout", "-qb", "side")
    assert "Checkout" not in machine.run("dry-run").out


def test_api_mode_with_no_graph_is_silent_unless_a_fallback_is_asked_for(machine, api, monkeypatch):
    api.usual = (402, "")
    configure(machine, api, mode="api")
    assert machine.run("run")[:2] == (0, "") and "## Project" not in compaction(machine)
    assert "No map is available" in machine.run("run", "--fallback").out
    monkeypatch.setenv("CLAUDE_CODE_REMOTE", "true")
    assert "No map is available" in machine.run("run").out


def test_local_mode_and_dry_run_open_no_socket(machine, api, monkeypatch):
    monkeypatch.setattr(socket, "socket", lambda *_: pytest.fail("a socket was opened"))
    monkeypatch.setenv("CLAUDE_CODE_REMOTE", "true")
    assert "sells socks" in machine.run("run", "--mode", "local").out and "sells socks" in machine.run("dry-run").out
    assert "sells socks" in compaction(machine, "--mode", "local")
    assert "unknown" in machine.run("auth", "status", "--mode", "local").out


def test_a_hook_uploads_only_a_project_that_was_fetched_by_hand(machine, api):
    for flags in (["--mode", "api"], []):  # a hook's line may have come with a clone
        compaction(machine, *flags)
        machine.skip_ahead(60)
    assert not api.posts and "never fetched by hand" in machine.run("status").out
    machine.run("run")
    machine.write("pay.py", "changed")
    machine.skip_ahead(3600)
    assert "STALE" in compaction(machine) and len(api.posts) == 2
    assert "STALE" not in compaction(machine) and machine.run("status", "--json").json["hooks_upload"]
    assert machine.run("stats", "--json").json["cache_hit_rate"] == pytest.approx(1 / 4)


@pytest.mark.parametrize("is_repository", [True, False])
def test_a_graph_and_the_consent_to_upload_do_not_pass_to_another_project_at_the_same_path(machine, api, is_repository):
    machine.run("run")
    machine.move_project("renamed")
    machine.write("diary.py", "print('private')\n")
    if is_repository:
        machine.commit({})
    machine.skip_ahead(3600)
    assert GRAPH_LINE not in compaction(machine)
    assert len(api.posts) == 1 and not machine.run("status", "--json").json["hooks_upload"]


@pytest.mark.parametrize(("remote", "may_upload"), [("shop", True), ("diary", False)])
def test_a_fresh_clone_at_the_same_path_keeps_the_consent_of_its_own_remote(machine, api, remote, may_upload):
    machine.git("remote", "add", "origin", "https://example.invalid/shop.git")
    machine.run("run")
    machine.move_project("discarded")
    machine.commit({"pay.py": ""})
    machine.git("remote", "add", "origin", f"https://example.invalid/{remote}.git")
    assert machine.run("status", "--json").json["hooks_upload"] == may_upload


@pytest.mark.parametrize("remote", [True, False])
def test_api_mode_and_remote_sessions_opt_in(machine, api, monkeypatch, remote):
    monkeypatch.setenv("CLAUDE_CODE_REMOTE", str(remote).lower())
    configure(machine, api, mode="auto" if remote else "api")
    compaction(machine)
    assert GRAPH_LINE in compaction(machine) and len(api.posts) == 1


@pytest.mark.parametrize("flags", [[], ["--mode", "api"]])
def test_a_config_that_might_have_limited_uploads_stops_them(machine, api, flags):
    configure(machine, api, exclude=7)
    assert '"exclude" must be' in machine.run("run", *flags).err and not api.posts


def test_hooks_start_one_refresh_and_back_off_after_a_failure(machine, api):
    api.usual = (402, "")
    configure(machine, api, mode="api")
    for _ in range(3):
        machine.hook("SessionStart", machine.transcript(opened()))
    [(arguments, _)] = machine.detached
    assert KEY not in json.dumps(arguments)
    machine.finish_background()
    for minutes, posts in ((1, 1), (5, 2), (6, 2), (5, 3)):
        machine.skip_ahead(minutes * 60)
        compaction(machine)
        assert len(api.posts) == posts
    assert "subscription" in machine.run("status").out


def test_the_real_hook_returns_while_the_api_is_still_silent(machine, api):
    api.gate.clear()
    api.script = [WORKING]
    configure(machine, api, mode="api")
    payload = machine.payload("SessionStart", machine.transcript(opened()))
    assert "cron jobs" in machine.spawn("run", stdin=payload).context
    eventually(lambda: api.posts)
    api.gate.set()
    eventually(lambda: GRAPH_LINE in machine.run("dry-run").out)


def test_cache_clear_removes_graphs_and_keeps_pins(machine, api):
    machine.run("run")
    machine.run("pin", "Never discount socks.")
    assert "Removed 0 graphs" in machine.run("cache", "clear", "--project", machine.folder).out
    assert "Removed 1 graph" in machine.run("cache", "clear", "--project").out
    brief = machine.run("dry-run").out
    assert "Checkout" not in brief and "Never discount socks." in brief


def test_login_status_and_logout(machine, api):
    machine.configure(base_url=api.url, colour="kept")
    assert machine.run("auth", "login", stdin="smsk_wrong\n").status == 1
    login = machine.run("auth", "login", "--no-browser", stdin=f"\ufeff{KEY}\r\n")
    assert "uploads a project's source code" in login.out and KEY not in login.out and not api.posts
    assert machine.run("auth", "status", "--json").json == {"source": str(machine.config), "status": "valid"}
    assert machine.run("auth", "status", "--api-key", "smsk_other").status == 1
    api.script = [(503, "")]
    assert "unknown" in machine.run("auth", "status").out
    machine.run("auth", "logout")
    assert json.loads(machine.config.read_text("utf-8")) == {"base_url": api.url, "colour": "kept"}


@pytest.mark.parametrize("line", [["auth", "login"], ["config", "api_key", KEY]])
def test_a_saved_key_is_readable_by_the_user_alone_though_the_config_was_not(machine, api, line):
    machine.configure(base_url=api.url)
    machine.config.chmod(0o644)
    machine.run(*line, stdin=KEY)
    assert KEY in machine.config.read_text("utf-8") and has_mode(machine.config, 0o600)


def test_status_speaks_of_supermodel_only_with_a_key(machine, api):
    assert "Uploads" in machine.run("status").out
    machine.configure()
    assert not re.search("Supermodel|API key|Graph|Uploads", machine.run("status").out)


def test_login_offers_the_first_fetch(machine, api):
    assert machine.run("auth", "login", "--yes", stdin=KEY).status == 0
    assert GRAPH_LINE in compaction(machine) and len(api.posts) == 1
