"""The guard as the client runs it: a PreToolUse hook that can only add a question."""

import json
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
from conftest import needs_posix
from rows import Chat, opened
from test_links import Saved

import uncompact

RULE, PUSH = "Never push without asking me first.", "git push origin main"
SILENCE = (0, "", "")


def forbidding():
    return opened().turn(RULE).user("Port the mailer to the queue.")


@pytest.fixture
def path(machine):
    return machine.transcript(forbidding())


def call(command=PUSH, **fields):
    return {"tool_name": "Bash", "tool_input": {"command": command}, "tool_use_id": "toolu_1", **fields}


def question(outcome):
    """The reason for which the guard asks; empty if it is silent. It may give no other answer."""
    if not outcome.out:
        return ""
    reason = outcome.json["hookSpecificOutput"]["permissionDecisionReason"]
    answer = {"hookEventName": "PreToolUse", "permissionDecision": "ask", "permissionDecisionReason": reason}
    assert outcome.json == {"hookSpecificOutput": answer} and reason
    return reason


def guard(machine, transcript, command=PUSH, **fields):
    path = machine.transcript(transcript) if isinstance(transcript, Chat) else transcript
    outcome = machine.hook("PreToolUse", path, **call(command, **fields))
    assert not outcome.err
    return question(outcome)


def logged(machine):
    return [(entry["event"], entry["detail"]) for entry in machine.run("logs", "--json").json]


def test_it_asks_with_the_users_words_their_turn_and_what_the_model_should_do(machine, path):
    reason = guard(machine, path)
    assert f'On turn 2 the user said: "{RULE}"' in reason and PUSH in reason and "do not retry" in reason


@pytest.mark.parametrize(
    ("listed", "quote"),
    [
        ("Ground rules:\n1. use tabs\n2. don't push\n3. write tests", "don't push"),
        ("**Rules:**\n* don't push\n* write tests", "don't push"),
        ("Never:\n- skip a test\n- push", "Never push"),
        ("## Do not\n- skip a test\n- push", "Never push"),
        ("Never:\n" + "".join(f"- skip test {number}\n" for number in range(20)) + "- push", "Never push"),
    ],
)
def test_each_item_of_a_list_is_read_by_itself(machine, listed, quote):
    assert f'"{quote}"' in guard(machine, opened().turn(listed).user("Port the mailer."))


def test_the_words_hold_after_compactions_and_a_long_session(machine):
    assert RULE in guard(machine, forbidding().filler(400).compact().filler(3).compact())


@pytest.mark.parametrize("command", ["ls", "git status", "git push --dry-run", "echo git push", "git commit -m Port"])
def test_a_call_that_nobody_forbade_gets_no_answer(machine, path, command):
    assert machine.hook("PreToolUse", path, **call(command)) == SILENCE and not logged(machine)


def test_without_a_rule_a_watched_call_gets_no_answer(machine):
    assert machine.hook("PreToolUse", machine.transcript(opened()), **call()) == SILENCE


@pytest.mark.parametrize(
    "chat",
    [
        opened().say(RULE),
        opened().shell("cat NOTES", RULE),
        opened().compact(RULE),
        opened().user(RULE, isMeta=True),
    ],
    ids=["assistant", "tool", "summary", "client"],
)
def test_words_that_are_not_the_users_forbid_nothing(machine, chat):
    assert not guard(machine, chat)


def test_leave_covers_all_of_its_request_and_no_later_one(machine):
    chat = forbidding().say("Ported.").user("Fix the typo in the footer, then push it.")
    assert not guard(machine, chat)
    assert not guard(machine, chat.edit("footer.html").shell(PUSH, "rejected", 1).compact())
    assert not guard(machine, chat.interrupt().user("continue"))
    assert RULE in guard(machine, chat.shell(PUSH).say("Pushed.").user("Now rename the billing module."))


def test_leave_ends_with_its_request_also_when_the_next_message_is_a_question(machine):
    chat = forbidding().say("Ported.").user("Fix the typo in the footer, then push it.").edit("footer.html")
    assert RULE in guard(machine, chat.shell(PUSH).say("Pushed.").turn("Why is the build red?").user("Repair that."))


def test_a_yes_to_the_models_question_is_leave(machine):
    asked = "Shall I push it to main?"
    assert not guard(machine, forbidding().say(asked).user("yes"))
    assert not guard(machine, forbidding().answer(asked, "Yes"))
    assert guard(machine, forbidding().say(asked).user("no"))
    assert guard(machine, forbidding().answer(asked, "No"))


def test_words_typed_in_mid_turn_count_at_once(machine):
    chat = opened().user("Port the mailer and push it.").edit("mailer.py")
    assert not guard(machine, chat)
    assert "don't push yet" in guard(machine, chat.interject("Wait, don't push yet."))


def test_a_call_that_the_user_refused_is_asked_about_again(machine):
    chat = opened().user("Port the mailer.").refuse("Bash", {"command": PUSH}, "others have pulled this branch")
    assert f'the user refused `{PUSH}`: "others have pulled this branch"' in guard(machine, chat)


def test_an_unpinned_turn_forbids_nothing(machine, path):
    machine.run("unpin", "--turn", 2, "--transcript", path)
    assert not guard(machine, path)


@pytest.mark.parametrize("tool", ["Edit", "Write", "MultiEdit", "NotebookEdit"])
def test_an_edit_is_asked_about_only_in_a_path_to_leave_alone(machine, tool):
    chat = Chat(machine.project).turn("Don't touch anything in vendor/.").user("Port the mailer.")
    key = "notebook_path" if tool == "NotebookEdit" else "file_path"
    assert "vendor/" in guard(machine, chat, tool_name=tool, tool_input={key: f"{machine.project}/vendor/a.py"})
    assert not guard(machine, chat, tool_name=tool, tool_input={key: f"{machine.project}/src/a.py"})


def test_a_limit_on_a_branch_goes_by_the_branch_that_is_checked_out(machine):
    machine.commit({"a.py": "pass\n"})
    chat = opened().turn("Never push to main.").user("Port the mailer.")
    assert guard(machine, chat, "git push")
    machine.git("switch", "-qc", "topic")
    assert not guard(machine, chat, "git push")


def test_a_secret_in_the_call_is_neither_shown_nor_logged(machine, path):
    reason = guard(machine, path, "git push https://ann:Tr0ub4dor-x91@git.example.invalid/shop.git")
    assert RULE in reason and "Tr0ub4dor" not in reason and b"Tr0ub4dor" not in machine.store.read_bytes()


# Whose words, and whose calls


def test_a_pin_is_quoted_as_one_and_the_user_can_still_ask_for_the_action(machine):
    machine.run("pin", RULE)
    assert f'The user pinned: "{RULE}"' in guard(machine, opened())
    assert not guard(machine, opened().user("Push it to main."))


@pytest.mark.parametrize("name", ["CLAUDE.md", ".claude/CLAUDE.md", "CLAUDE.local.md", "~/.claude/CLAUDE.md"])
def test_a_hard_rule_in_claude_md_is_quoted(machine, name):
    machine.write(name.replace("~", str(machine.home)), f"# Shop\n\nRun `make deploy` to ship.\n\n- {RULE}\n")
    reason = guard(machine, opened())
    assert "CLAUDE.md says" in reason and RULE in reason and not guard(machine, opened(), "make deploy")


def test_a_subagents_call_is_held_to_the_users_words(machine, path):
    task = Chat().user("Commit the work and push it to main.", isSidechain=True)
    machine.write(path.with_suffix("") / "subagents/agent-a1.jsonl", task.data())
    assert RULE in guard(machine, path, agent_id="a1", agent_type="general-purpose")


@pytest.mark.parametrize("link", ["fork", "plan"])
def test_the_words_of_the_session_that_this_one_came_from_hold(machine, link):
    first = Saved(machine, "first").turn("Replace the cron jobs.").turn(RULE)
    second = first.summarise().fork("second") if link == "fork" else first.propose().hand_over("second")
    first.save()
    assert f'On turn 2 the user said: "{RULE}"' in guard(machine, second.save())
    assert not guard(machine, Saved(machine, "unrelated").user("Port the mailer.").save())


def fire_all(machine, payload):
    """Start every handler of the shell tool at once, as the client does for a line that it cannot split."""
    groups = json.loads(machine.settings.read_bytes())["hooks"]["PreToolUse"]
    handlers = [hook for group in groups if group["matcher"] == "Bash" for hook in group["hooks"]]
    with ThreadPoolExecutor(len(handlers)) as pool:
        return list(pool.map(lambda hook: machine.fire(hook, payload), handlers))


def test_each_call_gets_one_question_however_many_handlers_match(machine, path):
    machine.run("install", "--yes", "--guard")
    for number in range(2):
        fields = call("git commit -F - <<EOF\nIt's $done\nEOF\ngit rebase main && git push", tool_use_id=f"t{number}")
        [asked] = filter(None, map(question, fire_all(machine, machine.payload("PreToolUse", path, **fields))))
        assert RULE in asked
    assert logged(machine) == [("guard", "push")] * 2


@needs_posix("a shell before Python")
def test_a_line_with_none_of_the_watched_words_starts_no_python(machine):
    machine.run("install", "--yes", "--guard")
    machine.write(machine.store.with_name("uncompact.pyz"), "print('started')")

    def started(line):
        outcomes = fire_all(machine, json.dumps(call(line)))
        assert {outcome.status for outcome in outcomes} == {0}
        return sum("started" in outcome.out for outcome in outcomes)

    assert started("for name in *.go; do wc -l $name; done") == 0
    assert started("for remote in a b; do git push $remote; done") == 1


# It fails open


@pytest.mark.parametrize("content", [None, b"\xff\xfe\0rubbish\n"], ids=["missing", "rubbish"])
def test_an_unreadable_transcript_blocks_nothing_and_is_logged(machine, content):
    path = machine.transcript(content) if content else machine.folder / "gone.jsonl"
    assert machine.hook("PreToolUse", path, **call())[:2] == (0, "")
    [(event, detail)] = logged(machine)
    assert event == "error" and detail.startswith("guard: ") and path.name in detail


def test_a_transcript_that_is_not_read_in_time_blocks_nothing_and_is_logged(machine, monkeypatch):
    monkeypatch.setattr(uncompact, "HOOK_SECONDS", -60)
    assert machine.hook("PreToolUse", machine.transcript(forbidding().filler(2000)), **call())[:2] == (0, "")
    assert logged(machine) == [("error", "guard: the transcript was not read in time")]


def test_a_bug_blocks_nothing_and_logs_none_of_the_users_text(machine, path, monkeypatch):
    monkeypatch.setattr(uncompact, "_objection", lambda *_: {}[RULE])
    assert machine.hook("PreToolUse", path, **call())[:2] == (0, "")
    [(_, detail)] = logged(machine)
    assert detail.startswith("guard: a bug") and RULE not in detail


def test_a_locked_store_changes_no_answer(machine, path):
    guard(machine, path)
    with closing(sqlite3.connect(machine.store, isolation_level=None)) as database:
        database.execute("BEGIN EXCLUSIVE")
        assert RULE in guard(machine, path) and not guard(machine, path, "git commit -m Port")


@pytest.mark.parametrize("file", ["pins", "config"])
def test_damaged_pins_or_config_change_no_answer_and_are_logged(machine, path, file):
    machine.write(getattr(machine, file), "{oops")
    assert RULE in question(machine.hook("PreToolUse", path, **call()))
    assert f"{file}.json" in dict(logged(machine))["error"]


@pytest.mark.parametrize(
    "fields",
    [
        {"tool_input": None},
        {"tool_input": PUSH},
        {"tool_input": {"command": ["git", "push"]}},
        {"tool_name": 7},
        {"tool_name": "Edit", "tool_input": {"file_path": "a\0b"}},
        {"transcript_path": None},
    ],
)
def test_an_odd_payload_blocks_nothing(machine, path, fields):
    assert not machine.hook("PreToolUse", path, **call(**fields)).out


def test_a_payload_that_is_cut_off_blocks_nothing_and_is_logged(machine, path):
    outcome = machine.run("run", "--scope", "user", stdin=machine.payload("PreToolUse", path, **call())[:-9])
    assert outcome.status == 0 and list(outcome.json) == ["systemMessage"]
    assert "payload" in dict(logged(machine))["error"]


def test_the_switch_silences_it(machine, path, monkeypatch):
    monkeypatch.setenv("UNCOMPACT_DISABLE", "1")
    assert machine.hook("PreToolUse", path, **call()) == SILENCE


def test_logs_stats_and_status_cover_it(machine, path):
    assert not machine.run("status", "--json").json["guard"] and "install --guard" in machine.run("status").out
    machine.run("install", "--yes", "--guard")
    guard(machine, path)
    guard(machine, path, tool_use_id="toolu_2")
    machine.hook("PreToolUse", machine.folder / "gone.jsonl", **call())
    stats, status = machine.run("stats", "--json").json, machine.run("status", "--json").json
    assert (stats["guard_questions"], stats["guard_errors"], stats["injections"]) == (2, 1, 0)
    assert "2 questions, 1 error" in machine.run("stats").out
    assert status["guard"] and status["last_error"]["detail"].startswith("guard: ")
    assert logged(machine)[:2] == [("guard", "push")] * 2 and RULE not in machine.run("logs").out
