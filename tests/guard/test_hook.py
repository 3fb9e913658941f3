"""A hold: what clears it, what the user and the log are told, and how the guard fails open."""

import sqlite3
from contextlib import closing

import pytest
from guard.calls import PUSH, RULE, SILENCE, call, forbidding, guard, logged, reason_in, told
from support.rows import Chat

import uncompact

LIMITS = f"{RULE} Don't deploy or commit. Never use force. Never edit vendor/."


class Agent:
    """The main agent or a subagent, whose calls and their results go into its own file as in the client."""

    def __init__(self, machine, chat, name=""):
        self.machine, self.chat, self.name = machine, chat, name
        self.session = machine.folder / "session-1.jsonl"
        self.file = self.session.with_suffix("") / f"subagents/agent-{name}.jsonl" if name else self.session
        self.machine.write(self.file, chat.data())

    def propose(self, line, reply=None):
        """Add a call's row, to a new reply unless one is named. Returns the payload's fields."""
        fields = call(line, tool_use_id=f"toolu_{self.name}_{self.chat.count}_")
        block = {"type": "tool_use", "id": fields["tool_use_id"], "name": fields["tool_name"]}
        content = [{**block, "input": fields["tool_input"]}]
        message = {"id": reply or f"msg_{self.chat.count}", "role": "assistant", "content": content}
        self.chat.row("assistant", message=message, isSidechain=bool(self.name))
        return {**fields, "agent_id": self.name} if self.name else fields

    def ask(self, fields):
        self.machine.write(self.file, self.chat.data())
        return self.machine.hook("PreToolUse", self.session, **fields)

    def send(self, line=PUSH, reply=None, **extra):
        """A call from its row to its result. Returns the hook's outcome."""
        fields = self.propose(line, reply)
        outcome = self.ask({**fields, **extra})
        reason = reason_in(outcome)
        result = {"tool_use_id": fields["tool_use_id"], "type": "tool_result", "content": reason or "ok"}
        self.chat.user([{**result, "is_error": bool(reason)}], isSidechain=bool(self.name))
        self.machine.write(self.file, self.chat.data())
        return outcome

    def is_held(self, line=PUSH, reply=None, **extra):
        return bool(reason_in(self.send(line, reply, **extra)))


@pytest.fixture
def agent(machine):
    return Agent(machine, forbidding(machine, LIMITS))


@pytest.fixture
def path(machine):
    return machine.transcript(forbidding(machine))


# What clears a hold


@pytest.mark.parametrize(
    ("line", "action"), [(PUSH, "push"), ("./deploy.sh staging", "deploy"), ("Edit vendor/a.py", "edit")]
)
def test_a_call_runs_when_it_is_sent_again_and_the_user_is_told_once(machine, agent, line, action):
    assert agent.is_held(line)
    [(key, notice)] = agent.send(line).json.items()
    assert key == "systemMessage" and action in notice and "sent it again" in notice and "\n" not in notice
    assert agent.send(line) == SILENCE
    assert logged(machine) == [("guard", f"held: {action}"), ("guard", f"sent again: {action}")]


def test_other_work_and_a_compaction_may_come_before_the_second_try(agent):
    assert agent.is_held()
    agent.chat.shell("git status").compact()
    assert not agent.is_held()


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("git commit -m Port", "git commit -m 'Port the mailer'"),
        (f"make test && {PUSH}", "git push -u origin main 2>&1 | tail -3"),
        ("Edit vendor/a.py", "sed -i s/a/b/ ./vendor/a.py"),
    ],
)
def test_the_second_try_may_be_spelt_otherwise(agent, first, second):
    assert agent.is_held(first) and not agent.is_held(second)


@pytest.mark.parametrize(
    ("first", "other"),
    [
        ("./deploy.sh staging", "./deploy.sh production"),
        ("STAGE=staging make deploy", "STAGE=production make deploy"),
        ("ssh staging ./deploy.sh", "ssh production ./deploy.sh"),
        ("cd staging && terraform apply", "cd production && terraform apply"),
        ("git push origin topic", "git push origin main"),
        ("git push origin main", "git push upstream main"),
        ("git -C api push", "git -C web push"),
        ("git push", "git switch main && git push"),
        ("git push origin", "git push origin --all"),
        ("git push origin main", "git push --force origin main"),
        ("git commit -m Port", "git commit -m Port && git push"),
        ("Edit vendor/a.py", "Edit vendor/b.py"),
    ],
)
def test_a_hold_clears_no_other_action_or_target(agent, first, other):
    assert agent.is_held(first) and agent.is_held(other)
    assert not agent.is_held(other) and not agent.is_held(first)


def test_a_hold_on_one_branch_does_not_clear_another_that_is_checked_out(machine, agent):
    machine.commit({"a.py": "pass\n"})
    assert agent.is_held("git push")
    machine.git("switch", "-qc", "topic")
    assert agent.is_held("git push")


def test_a_call_of_the_same_reply_is_no_second_try(machine, agent):
    assert agent.is_held(reply="msg_a")
    machine.skip_ahead(60)
    assert agent.is_held(reply="msg_a")
    assert not agent.is_held(reply="msg_b")


@pytest.mark.parametrize("is_one_call", [False, True], ids=["started together", "one call twice"])
def test_a_call_that_comes_before_the_holds_result_is_no_second_try(machine, agent, is_one_call):
    first, second = agent.propose(PUSH, "msg_a"), agent.propose(PUSH, "msg_a")
    assert reason_in(agent.ask(first))
    machine.skip_ahead(60)
    assert reason_in(agent.ask(first if is_one_call else second))


@pytest.mark.parametrize("tries", [1, 2], ids=["left undone", "sent again"])
@pytest.mark.parametrize("prompt", ["Now rename the billing module.", "thanks"])
def test_the_next_request_is_held_anew(agent, tries, prompt):
    assert [agent.is_held() for _ in range(tries)] == [True, False][:tries]
    agent.chat.say("Over.").user(prompt)
    assert agent.is_held() and not agent.is_held()


@pytest.mark.parametrize("field", ["prompt_id", "session_id"])
def test_another_request_or_session_is_told_by_its_id_before_its_row_is_written(agent, field):
    assert [agent.is_held(**{field: name}) for name in ("one", "two", "two")] == [True, True, False]


def test_a_new_limit_in_mid_turn_holds_a_cleared_call_again(agent):
    assert agent.is_held() and not agent.is_held()
    agent.chat.interject("Use tabs in the mailer.")
    assert not agent.is_held()
    agent.chat.interject("Wait, don't push yet.")
    assert "don't push yet" in reason_in(agent.send())


def test_each_agent_has_holds_of_its_own(machine, agent):
    task = [Chat(machine.project).user("Push the work to main.", isSidechain=True) for _ in range(2)]
    for each in (Agent(machine, task[0], "a1"), agent, Agent(machine, task[1], "a2")):
        assert RULE in reason_in(each.send(reply="msg_a")) and each.is_held(reply="msg_a") and not each.is_held()


def test_where_the_client_writes_no_rows_only_a_call_that_comes_later_is_a_second_try(machine):
    machine.run("pin", RULE)
    unwritten = machine.folder / "unwritten.jsonl"
    assert guard(machine, unwritten, tool_use_id="toolu_1")
    machine.skip_ahead(-60)  # so that a slow machine takes no time
    assert guard(machine, unwritten, tool_use_id="toolu_2")
    machine.skip_ahead(120)
    assert not guard(machine, unwritten, tool_use_id="toolu_3")


# What is kept and reported


def test_a_secret_in_the_call_is_neither_shown_nor_stored(machine, agent):
    line = "git push https://ann:Tr0ub4dor-x91@git.example.invalid/shop.git"
    held, cleared = agent.send(line), agent.send(line)
    assert RULE in reason_in(held) and "Tr0ub4dor" not in held.out + cleared.out
    assert b"Tr0ub4dor" not in machine.store.read_bytes()


def test_logs_stats_and_status_cover_it(machine, agent):
    assert not machine.run("status", "--json").json["guard"] and "install --guard" in machine.run("status").out
    machine.run("install", "--yes", "--guard")
    for line in (PUSH, PUSH, "make deploy"):
        agent.send(line)
    machine.hook("PreToolUse", machine.transcript(b"\xff\xfe\0rubbish\n", "other"), **call())
    stats, status = machine.run("stats", "--json").json, machine.run("status", "--json").json
    assert (stats["guard_questions"], stats["guard_errors"], stats["injections"]) == (2, 1, 0)
    assert "2 held calls, 1 error" in machine.run("stats").out
    assert status["guard"] and status["last_error"]["detail"].startswith("guard: ")
    assert "sent again: push" in machine.run("logs").out and RULE not in machine.run("logs").out


# It fails open


def test_a_call_goes_ahead_if_the_store_is_locked(machine, agent):
    assert agent.is_held("make deploy")
    with closing(sqlite3.connect(machine.store, isolation_level=None)) as database:
        database.execute("BEGIN EXCLUSIVE")
        outcome = agent.send()
    assert not outcome.out and "could not be recorded" in outcome.err
    assert agent.is_held()


@pytest.mark.parametrize("is_folder_blocked", [False, True])
def test_a_store_that_is_damaged_or_cannot_be_made_makes_no_loop(machine, agent, is_folder_blocked):
    machine.write(machine.store.parent if is_folder_blocked else machine.store, b"rubbish " * 1000)
    assert [agent.is_held(), agent.is_held()] == [not is_folder_blocked, False]


def test_with_no_limit_no_transcript_or_the_switch_off_there_is_no_answer(machine, path, monkeypatch):
    for transcript in (machine.transcript(told(machine, "Push it."), "free"), machine.folder / "unwritten.jsonl"):
        assert machine.hook("PreToolUse", transcript, **call()) == SILENCE
    monkeypatch.setenv("UNCOMPACT_DISABLE", "1")
    assert machine.hook("PreToolUse", path, **call()) == SILENCE and not logged(machine)


@pytest.mark.parametrize("cause", ["no transcript rows", "not read in time"])
def test_a_transcript_that_cannot_be_read_blocks_nothing_and_is_logged(machine, path, monkeypatch, cause):
    monkeypatch.setattr(uncompact, "HOOK_SECONDS", -60) if "time" in cause else path.write_bytes(b"\xff\0rubbish\n")
    assert not machine.hook("PreToolUse", path, **call()).out
    [(event, detail)] = logged(machine)
    assert event == "error" and detail.startswith("guard: ") and cause in detail


def test_a_bug_blocks_nothing_and_logs_none_of_the_users_text(machine, path, monkeypatch):
    monkeypatch.setattr(uncompact, "Words", lambda *_: {}[RULE])
    assert not machine.hook("PreToolUse", path, **call()).out
    [(_, detail)] = logged(machine)
    assert detail.startswith("guard: a bug") and RULE not in detail


@pytest.mark.parametrize("file", ["pins", "config"])
def test_damaged_pins_or_config_change_no_answer_and_are_logged(machine, path, file):
    machine.write(getattr(machine, file), "{oops")
    assert RULE in reason_in(machine.hook("PreToolUse", path, **call()))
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
