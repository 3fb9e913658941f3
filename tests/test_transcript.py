"""Whose words are whose, and what the rows prove, in each client's format."""

import json

import pytest
from rows import REFUSAL, Chat, opened

import uncompact

RULE = "Never drop the audit table."


def blocks(*texts):
    return [{"type": "text", "text": text} for text in texts]


ARRIVALS = {
    "a prompt": lambda chat: chat.user(RULE),
    "beside IDE tags": lambda chat: chat.user(blocks("<ide_opened_file>a.py</ide_opened_file>", RULE)),
    "beside a reminder": lambda chat: chat.user(f"<system-reminder>\nAlways hum.\n</system-reminder>\n{RULE}"),
    "queued": lambda chat: chat.queue("enqueue", RULE).interject(RULE).queue("remove", RULE),
    "only in the queue": lambda chat: chat.queue("enqueue", RULE).queue("remove"),
    "queued, then a prompt": lambda chat: chat.queue("enqueue", blocks(RULE)).queue("dequeue").user(RULE),
    "a refusal": lambda chat: chat.refuse("Read", {"file_path": "a"}, RULE),
    "an older refusal": lambda chat: chat.call(
        "Bash",
        {"command": "ls"},
        f"{REFUSAL}The user provided the following reason for the rejection:  {RULE}",
        error=True,
    ),
    "a refusal through the SDK": lambda chat: chat.call(
        "Glob", {}, RULE, error=True, permissionDecision={"source": "user_reject"}
    ),
    "plan feedback": lambda chat: chat.refuse("ExitPlanMode", {"plan": "1. Drop it"}, RULE),
    "an answer": lambda chat: chat.call("AskUserQuestion", {}, result={"answers": {"Anything else?": RULE}}),
    "command arguments": lambda chat: chat.user(
        f"<command-message>fix</command-message>\n<command-name>/fix</command-name>\n"
        f"<command-args>{RULE}</command-args>"
    ),
}


@pytest.mark.parametrize("way", ARRIVALS)
def test_the_users_words_are_found_once_wherever_they_arrive(machine, way):
    preview = machine.preview(ARRIVALS[way](opened()).filler(3))
    assert [rule["text"] for rule in preview["rules"]] == [RULE]
    assert preview["text"].count(RULE) == 1


IMPOSTORS = {
    "a meta row": lambda chat: chat.user(RULE, isMeta=True),
    "a summary": lambda chat: chat.compact(RULE),
    "a subagent's prompt": lambda chat: chat.user(RULE, isSidechain=True),
    "a subagent's prompt in progress": lambda chat: chat.row("progress", data={"message": Chat().user(RULE).rows[0]}),
    "a request blob": lambda chat: chat.row("api-request-blob", message={"role": "user", "content": RULE}),
    "tool output": lambda chat: chat.shell("cat notes", f"{REFUSAL}the user said:\n{RULE}"),
    "a failed command's output": lambda chat: chat.shell("cat notes", f"{REFUSAL}the user said:\n{RULE}", 1),
    "an earlier brief": lambda chat: chat.row(
        "attachment", attachment={"type": "hook_additional_context", "content": [RULE]}
    ),
    "a brief in the user's role": lambda chat: chat.user(f"[Uncompact] Quoted.\n{RULE}"),
    "a notification": lambda chat: chat.user(f"<task-notification>x</task-notification>\n{RULE}"),
    "another origin": lambda chat: chat.user(RULE, origin={"kind": "peer"}),
    "a teammate": lambda chat: chat.user(f'<teammate-message teammate_id="a">\n{RULE}\n</teammate-message>'),
    "shell output": lambda chat: chat.user(f"<bash-stdout>{RULE}</bash-stdout>"),
    "a hook's stop": lambda chat: chat.user(f"Operation stopped by hook: {RULE}"),
    "a client command": lambda chat: chat.user(
        f"<command-name>/compact</command-name><command-args>{RULE}</command-args>"
    ),
    "a message taken back": lambda chat: chat.queue("enqueue", RULE).queue("popAll", RULE),
    "a hook's denial": lambda chat: chat.call(
        "Bash", {"command": "ls"}, RULE, error=True, toolDenialKind="permission-rule"
    ),
}


@pytest.mark.parametrize("way", IMPOSTORS)
def test_nobody_elses_words_pass_for_the_users(machine, way):
    preview = machine.preview(IMPOSTORS[way](opened()))
    assert "audit table" not in json.dumps(preview)
    assert preview["task"] == "Replace the cron jobs with a proper queue."


def test_a_rewind_drops_the_abandoned_turns_and_all_that_came_of_them(machine):
    chat = opened().todos(Pick_a_broker="pending")
    fork = chat.tip
    chat.turn(RULE).edit("gone.py").todos(Pick_a_broker="completed").filler(2)
    chat.tip = fork
    preview = machine.preview(chat.turn("Try the mailer job instead."))
    assert (preview["rules"], preview["edited_files"]) == ([], [])
    assert preview["todos"] == [{"text": "Pick a broker", "status": "pending"}]
    assert "from 2 turns" in preview["text"]


def test_rewinding_the_first_prompt_changes_the_goal(machine):
    chat = opened()
    chat.tip = None
    assert machine.preview(chat.turn("Speed up the search page."))["goal"] == "Speed up the search page."


def test_rows_without_parents_are_no_rewinds(machine):
    chat = opened().turn(RULE).filler(1)
    for row in chat.rows:
        row["parentUuid"] = None
    assert RULE in machine.brief(chat)


def test_rows_written_twice_count_once(machine):
    chat = opened().todos(Drain_the_queue="pending").shell("pytest", "FAILED a.py::test_old", 1).edit("a.py")
    early = list(chat.rows)
    chat.todos(Drain_the_queue="completed").shell("pytest").edit("b.py").turn("Document the new worker.")
    once = machine.preview(chat)
    chat.rows += early
    assert machine.preview(chat) == once


def test_tasks_follow_creation_updates_failures_and_subagents(machine):
    chat = opened()
    for number, subject in enumerate(["Write", "Test", "Ship", "Toast", "Rest"], 1):
        chat.call("TaskCreate", {"subject": subject}, f"Task #{number} created", {"task": {"id": str(number)}})
    chat.delegated("TaskUpdate", {"taskId": "1", "status": "completed"})
    chat.call("TaskUpdate", {"taskId": "2", "status": "in_progress"}, result={"success": True})
    chat.call("TaskUpdate", {"taskId": "3", "status": "completed"}, "Task not found", {"success": False})
    chat.call("TaskUpdate", {"taskId": "4", "status": "deleted"}, result={"success": True})
    chat.call("TaskUpdate", {"taskId": "5", "status": "completed"}, aside=True)
    chat.call("TodoWrite", {"todos": [{"content": "The subagent's own", "status": "pending"}]}, aside=True)
    assert machine.preview(chat)["todos"] == [
        {"text": "Test", "status": "in_progress"},
        {"text": "Ship", "status": "pending"},
    ]


def test_edited_files_are_the_successful_calls_newest_first(machine):
    chat = opened().edit("a.py").call("Write", {"file_path": "/w.py"}).call("MultiEdit", {"file_path": "/m.py"})
    chat.call("NotebookEdit", {"notebook_path": "/n.ipynb"}).delegated("Edit", {"file_path": "/sub.py"})
    chat.edit("failed.py", error=True).call("Read", {"file_path": "/read.py"}).edit("a.py")
    chat.assistant({"type": "tool_use", "id": "open", "name": "Edit", "input": {"file_path": "/unanswered.py"}})
    assert machine.preview(chat)["edited_files"] == ["/srv/shop/a.py", "/sub.py", "/n.ipynb", "/m.py", "/w.py"]


def test_parallel_results_are_paired_by_id(machine):
    chat = opened().edit("good.py").edit("bad.py", error=True)
    call, result, other_call, other_result = chat.rows[-4:]
    chat.rows[-4:] = call, other_call, other_result, result
    assert machine.preview(chat)["edited_files"] == ["/srv/shop/good.py"]


def busy_chat():
    chat = opened().turn(RULE).todos(Naïve_retry="pending").edit("café.py").shell("go test ./...", "--- FAIL: TestX", 1)
    return chat.refuse("Read", {"file_path": "k"}, "not that one").start("make serve", "job7").filler(2)


SPELLINGS = {
    "BOM": lambda data: b"\xef\xbb\xbf" + data,
    "CRLF": lambda data: data.replace(b"\n", b"\r\n"),
    "blank lines": lambda data: b"\n" + data.replace(b"\n", b"\n \n"),
    "no last newline": lambda data: data.rstrip(),
    "spaces": lambda data: b"\n".join(b" " + json.dumps(json.loads(line)).encode() for line in data.splitlines()),
    "sorted keys": lambda data: "\n".join(
        json.dumps(json.loads(line), sort_keys=True, separators=(",", ":"), ensure_ascii=False)
        for line in data.splitlines()
    ).encode(),
    "a torn last line": lambda data: data + data[:70],
    **{
        f"a line of {name}": lambda data, junk=junk: data.replace(b"\n", b"\n" + junk + b"\n")
        for name, junk in {
            "bad bytes": b"\xff\xfe\x00{",
            "half a row": b'{"type":"user","message":{"content":"Never',
            "a list": b"[1]",
            "null": b"null",
            "an unknown type": b'{"type":"novel"}',
            "wrong types": b'{"type":"user","message":7,"uuid":[]}',
            "deep nesting": b'{"type":"user","message":' + b"[" * 200_000,
        }.items()
    },
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_spelling_and_damage_cost_nothing_else(machine, spelling):
    data = busy_chat().data()
    assert machine.preview(SPELLINGS[spelling](data)) == machine.preview(data)


def test_bad_bytes_and_lone_surrogates_in_a_message_cost_only_themselves(machine):
    data = opened().turn("Never drop \ud83d the X table.").data().replace(b"X", b"\xff")
    assert "Never drop the \ufffd table." in machine.hook("SessionStart", machine.transcript(data)).context


def test_a_50_mb_line_is_skipped_and_counted(machine):
    brief = machine.brief(opened().user("x" * 50_000_000).turn(RULE))
    assert RULE in brief and "1 oversize transcript line" in brief


def test_a_message_past_the_limit_keeps_both_ends_and_says_so(machine):
    preview = machine.preview(Chat().turn("Sort these. " + "word " * uncompact.MAX_MESSAGE + f". {RULE}"))
    assert preview["goal"].startswith("Sort these.") and "characters left out" in preview["goal"]
    assert [rule["text"] for rule in preview["rules"]] == [RULE]


def test_a_file_that_is_no_transcript_is_named_as_such(machine):
    outcome = machine.run("dry-run", "--transcript", machine.transcript(opened().data().decode().encode("utf-16")))
    assert outcome.status == 1 and "JSON lines in UTF-8" in outcome.err
