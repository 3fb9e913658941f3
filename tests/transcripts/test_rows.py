"""Whose words are whose, and that no row is lost in silence, in each client's format."""

import json

import pytest
from support.briefs import after, left_out, record
from support.rows import REFUSAL, Chat, opened

import uncompact

RULE = "Never drop the audit table."
FIRST = "Replace the cron jobs with a proper queue."
LS = ("Bash", {"command": "ls"})


def blocks(*texts):
    return [{"type": "text", "text": text} for text in texts]


def attach(chat, **attachment):
    return chat.row("attachment", attachment=attachment)


def beside_result(chat, text, **options):
    """Text in the row of a call's result."""
    chat.call(*LS, **options).rows[-1]["message"]["content"] += blocks(text)
    return chat


ARRIVALS = {
    "a prompt": lambda chat: chat.user(RULE),
    "beside IDE tags": lambda chat: chat.user(blocks("<ide_opened_file>a.py</ide_opened_file>", RULE)),
    "after a reminder": lambda chat: chat.user(f"<system-reminder>\nAlways hum.\n</system-reminder>\n{RULE}"),
    "after a reminder on its line": lambda chat: chat.user(f"<system-reminder>Always hum.</system-reminder>{RULE}"),
    "before a reminder": lambda chat: chat.user(f"{RULE} <system-reminder>Always hum.</system-reminder>\n"),
    "after two tags": lambda chat: chat.user("<ide_selection>Always hum.</ide_selection> " * 2 + RULE),
    "a note for the memory": lambda chat: chat.user(f"<user-memory-input>{RULE}</user-memory-input>"),
    "queued": lambda chat: chat.queue("enqueue", RULE).interject(RULE).queue("remove", RULE),
    "only in the queue": lambda chat: chat.queue("enqueue", RULE).queue("remove"),
    "only as an attachment": lambda chat: attach(chat, type="queued_command", prompt=RULE),
    "queued, then a prompt": lambda chat: chat.queue("enqueue", blocks(RULE)).queue("dequeue").user(RULE),
    "queued with another, then one prompt": lambda chat: (
        chat.queue("enqueue", "Look at the log.").queue("enqueue", RULE).user(f"Look at the log.\n{RULE}")
    ),
    "delivered before the queue was emptied": lambda chat: chat.queue("enqueue", RULE).queue("remove").queue("popAll"),
    "queued beside one that was taken back": lambda chat: (
        chat.queue("enqueue", RULE).queue("enqueue", "Always hum.").queue("popAll", "Always hum.").queue("remove")
    ),
    "delivered first of two": lambda chat: (
        chat.queue("enqueue", RULE).queue("enqueue", "Always hum.").queue("remove").queue("popAll")
    ),
    "a queued command": lambda chat: chat.queue("enqueue", f"/fix {RULE}").queue("dequeue").skill("fix", RULE),
    "through the SDK": lambda chat: chat.submit(RULE, promptSource="sdk"),
    "dequeued, with no row of its own": lambda chat: chat.queue("enqueue", RULE).queue("dequeue").say("Right."),
    "dequeued before a compaction": lambda chat: chat.queue("enqueue", RULE).queue("dequeue").compact().user(RULE),
    "typed again after a hook blocked it": lambda chat: chat.blocked(RULE).submit(RULE),
    "queued beside a `!` command": lambda chat: (
        chat.queue("enqueue", "!hum").queue("enqueue", RULE).queue("remove").queue("remove").bang("hum")
    ),
    "through a chat channel": lambda chat: chat.channel(RULE),
    "through a chat channel in mid-turn": lambda chat: chat.channel(RULE, mid_turn=True),
    "while allowing a call": lambda chat: beside_result(chat, RULE),
    "a refusal": lambda chat: chat.refuse("Read", {"file_path": "a"}, RULE),
    "a refusal with the client's note": lambda chat: chat.refuse(*LS, f"{RULE}\n\nNote: The user must always hum."),
    "an older refusal": lambda chat: chat.call(
        *LS, f"{REFUSAL}The user provided the following reason for the rejection:  {RULE}", error=True
    ),
    "a refusal through the SDK": lambda chat: chat.call(
        "Glob", {}, RULE, error=True, permissionDecision={"source": "user_reject"}
    ),
    "a refusal's own field": lambda chat: chat.call(*LS, REFUSAL, error=True, userFeedback=RULE),
    "a refusal in other words": lambda chat: chat.call(
        *LS, "Declined.", error=True, toolDenialKind="user-rejected", userFeedback=RULE
    ),
    "a subagent's refused call": lambda chat: chat.call(
        *LS, f"{REFUSAL}the user said:\n{RULE}", error=True, aside=True
    ),
    "plan feedback": lambda chat: chat.refuse("ExitPlanMode", {"plan": "1. Drop it"}, RULE),
    "feedback on a plan handed over": lambda chat: chat.user(
        "Implement the following plan:\n1. Go", planContent="1. Go", planFeedback=RULE
    ),
    "an answer": lambda chat: chat.answer("Anything else?", RULE),
    "one of several answers": lambda chat: chat.answer("Anything else?", [RULE]),
    "a note beside an answer": lambda chat: chat.answer("Which?", "Redis", annotations={"Which?": {"notes": RULE}}),
    "a note that is the answer": lambda chat: chat.answer("Which?", RULE, annotations={"Which?": {"notes": RULE}}),
    "a note and no answer": lambda chat: chat.answer("Which?", "", annotations={"Why?": {"notes": RULE}}),
    "a free response": lambda chat: chat.answer("Which?", "", response=RULE),
    "a skill's arguments": lambda chat: chat.skill("fix", RULE),
    "a skill's arguments on a new line": lambda chat: chat.user(f"/fix\n{RULE}").say("Right."),
    "a goal": lambda chat: chat.goal(RULE),
    "told to /compact": lambda chat: chat.local("compact", RULE).compact(),
}


@pytest.mark.parametrize("way", ARRIVALS)
def test_the_users_words_are_found_once_wherever_they_arrive(machine, way):
    preview = machine.preview(ARRIVALS[way](opened()).filler(1))
    assert [rule["text"] for rule in preview["rules"]] == [RULE]
    assert preview["text"].count(RULE) == 1 and "hum" not in preview["text"]


IMPOSTORS = {
    "a meta row": lambda chat: chat.user(RULE, isMeta=True),
    "a meta row of a typed prompt": lambda chat: chat.user(RULE, isMeta=True, promptSource="typed"),
    "a row for the transcript only": lambda chat: chat.user(RULE, isVisibleInTranscriptOnly=True),
    "a system prompt": lambda chat: chat.user(RULE, promptSource="system"),
    "a summary": lambda chat: chat.compact(RULE),
    "a summary in other words": lambda chat: chat.user(RULE, isCompactSummary=True),
    "a subagent's prompt": lambda chat: chat.user(RULE, isSidechain=True),
    "a subagent's prompt in progress": lambda chat: chat.row("progress", data={"message": Chat().user(RULE).rows[0]}),
    "a request blob": lambda chat: chat.row("api-request-blob", message={"role": "user", "content": RULE}),
    "tool output": lambda chat: chat.shell("cat notes", f"{REFUSAL}the user said:\n{RULE}"),
    "a failed command's output": lambda chat: chat.shell("cat notes", f"{REFUSAL}the user said:\n{RULE}", 1),
    "text beside an error": lambda chat: beside_result(chat, RULE, error=True),
    "an earlier brief": lambda chat: attach(chat, type="hook_additional_context", content=[RULE]),
    "a brief in the user's role": lambda chat: chat.user(f"[Uncompact] Quoted.\n{RULE}"),
    "a notification": lambda chat: chat.user(f"<task-notification>x</task-notification>\n{RULE}"),
    "a queued notification": lambda chat: attach(
        chat.queue("enqueue", RULE), type="queued_command", prompt=RULE, commandMode="task-notification"
    ),
    "a queued message of a peer": lambda chat: attach(
        chat, type="queued_command", prompt=RULE, origin={"kind": "peer"}
    ),
    "another origin": lambda chat: chat.user(RULE, origin={"kind": "peer"}),
    "a teammate": lambda chat: chat.user(f'<teammate-message teammate_id="a">\n{RULE}\n</teammate-message>'),
    "shell input": lambda chat: chat.user(f"<bash-input>echo {RULE}</bash-input>", promptSource="typed"),
    "shell output": lambda chat: chat.user(f"<bash-stdout>{RULE}</bash-stdout>"),
    "a hook's stop": lambda chat: chat.user(f"Operation stopped by hook: {RULE}"),
    "a client command": lambda chat: chat.local("rename", RULE),
    "a message taken back": lambda chat: chat.queue("enqueue", RULE).queue("popAll", RULE),
    "a message that is still queued": lambda chat: chat.queue("enqueue", RULE).say("Going on."),
    "a blocked prompt": lambda chat: chat.blocked(RULE),
    "a blocked prompt of several lines": lambda chat: chat.blocked(f"Look here.\n\n{RULE}\n").say("Going on."),
    "a prompt that an older client blocked": lambda chat: chat.user(RULE).user("Operation stopped by hook: no"),
    "a queued prompt that an older client blocked": lambda chat: chat.submit(RULE).user(
        "Operation stopped by hook: no"
    ),
    "a plugin's row": lambda chat: chat.user(RULE, rowSource="hook"),
    "a plugin's queued row": lambda chat: chat.submit(RULE, rowSource="hook").say("Going on."),
    "a queued message of a peer, as a row": lambda chat: chat.submit(RULE, origin={"kind": "peer"}).say("Going on."),
    "a message from another session": lambda chat: chat.user(f"<cross-session-message>{RULE}</cross-session-message>"),
    "a hook's denial": lambda chat: chat.call(*LS, RULE, error=True, toolDenialKind="permission-rule"),
    "a wish to clarify": lambda chat: chat.refuse(
        "AskUserQuestion", {}, f"The user wants to clarify these questions. {RULE}"
    ),
    "the client in the assistant's role": lambda chat: chat.row(
        "assistant", message={"model": "<synthetic>", "content": blocks(RULE)}
    ),
}


@pytest.mark.parametrize("way", IMPOSTORS)
def test_nobody_elses_words_pass_for_the_users(machine, way):
    preview = machine.preview(IMPOSTORS[way](opened()))
    assert "audit table" not in json.dumps(preview)
    assert preview["task"] == FIRST and preview["decisions"] == []


@pytest.mark.parametrize("mark", [{"promptSource": "typed"}, {"origin": {"kind": "human"}}])
@pytest.mark.parametrize(
    "text",
    [
        "Unknown skill: is all I get from the menu. Find the cause.",
        "Stop hook feedback: shows up twice in the log. Repair the hook.",
        "Implement the following plan:\n\n# Export\nMove the export to the night.",
    ],
)
def test_what_the_client_marks_as_typed_is_the_users_whatever_it_starts_with(machine, text, mark):
    preview = machine.preview(opened().user(text, **mark))
    assert preview["task"].split() == text.split() and preview["goal"] == FIRST
    assert machine.preview(opened().user(text))["task"].split() != text.split()


def test_so_is_a_message_marked_as_typed_mid_turn(machine):
    text = "API Error: 529 again, so slow the retries down."
    chat = attach(opened().queue("enqueue", text), type="queued_command", prompt=text, origin={"kind": "human"})
    assert machine.brief(chat).count(text) == 1


@pytest.mark.parametrize(
    "text",
    [
        "Strip each <system-reminder>like this one</system-reminder> from the export.",
        "The export shows a bare <system-reminder>\nand then stops short.",
        "/var/log/app is full of stack traces, find out why.",
        "/tmp is full of our lock files, find out why.",
    ],
)
def test_a_prompt_may_look_like_the_clients_markup(machine, text):
    task = machine.preview(opened().turn(text))["task"]
    assert all(word.strip("<>") in task for word in text.split() if "<" not in word)


def test_a_queued_message_is_quoted_only_once_it_is_delivered(machine):
    chat = opened().user("Port the mailer.").queue("enqueue", "The relay is on port 2525.").edit("a.py")
    chat.rows.append(chat.rows[-3])
    assert machine.brief(chat).count("2525") == 0
    assert machine.brief(chat.queue("remove")).count("2525") == 1
    assert machine.brief(chat.interject("The relay is on port 2525.").queue("remove")).count("2525") == 1


def test_messages_that_leave_the_queue_at_one_moment_are_all_delivered(machine):
    chat = opened().user("Port the mailer.").queue("enqueue", "Use the relay.").queue("enqueue", "It is on port 25.")
    chat.queue("remove").rows.append(chat.rows[-1])
    assert record(machine.brief(chat))[1:] == ['t2 "Use the relay."', 't2 "It is on port 25."']


def test_work_done_after_a_message_that_was_taken_back_follows_from_the_one_before(machine):
    chat = opened().user("Port the mailer.").queue("enqueue", "No, stop, do the export instead.").edit("a.py")
    preview = machine.preview(chat.queue("popAll"))
    assert preview["task"] == "Port the mailer." and record(preview["text"]) == ['t2 "Port the mailer." → edited']


# Rewinds


def test_a_rewind_drops_the_abandoned_turns_and_all_that_came_of_them(machine):
    chat = opened().todos(Pick_a_broker="pending")
    fork = chat.tip
    chat.turn(RULE).edit("gone.py").todos(Pick_a_broker="completed").filler(2)
    chat.tip = fork
    preview = machine.preview(chat.turn("Try the mailer job instead."))
    assert (preview["rules"], preview["edited_files"]) == ([], [])
    assert preview["todos"] == [{"text": "Pick a broker", "status": "pending"}]
    assert record(preview["text"])[-1] == 't2 "Try the mailer job instead."'


def test_rewinds_may_nest_and_repeat(machine):
    chat = opened()
    outer = chat.tip
    inner = chat.turn("Paint the fence.").tip
    for fork, prompt in [(inner, "Oil the gate."), (inner, "Mow the lawn."), (outer, "Dig a pond."), (outer, "Rake.")]:
        chat.tip = fork
        chat.turn(prompt)
    assert record(machine.brief(chat)) == [f't1 "{FIRST}"', 't2 "Rake."']


def test_a_rewind_of_the_first_prompt_changes_the_goal(machine):
    chat = attach(Chat(), type="prompt_snapshot")
    fork = chat.tip
    chat.turn(FIRST).tip = fork
    preview = machine.preview(chat.turn("Speed up the search page."))
    assert preview["goal"] == "Speed up the search page." and "cron" not in preview["text"]


def test_a_rewind_keeps_the_count_of_damaged_lines_and_finds_its_place_again(machine):
    chat = opened()
    fork = chat.tip
    chat.cwd, chat.branch = "/srv/blog", "drafts"
    chat.turn("Paint the fence.").rows.append("not a row")
    chat.tip = fork
    brief = machine.brief(chat.turn("Oil the gate."))
    assert left_out(brief) == {"damaged transcript line": 1} and "In /srv/blog on branch drafts" in brief


@pytest.mark.parametrize("parent", ["", "a row that is not on file"])
def test_prompts_with_no_parent_on_file_erase_nothing(machine, parent):
    chat = Chat()
    for prompt in (FIRST, RULE, "Paint the fence."):
        chat.tip = parent
        chat.turn(prompt)
    preview = machine.preview(chat)
    assert (preview["goal"], preview["constraints"], preview["task"]) == (FIRST, [RULE], "Paint the fence.")


def test_words_before_a_second_parentless_prompt_stay_but_may_have_been_taken_back(machine):
    chat = opened().turn(RULE)
    chat.tip = None
    preview = machine.preview(chat.turn("Paint the fence.").turn("Oil the gate."))
    assert (preview["goal"], preview["task"], preview["constraints"]) == ("Paint the fence.", "Oil the gate.", [])
    assert record(preview["text"]) == [
        f't1 (possibly taken back) "{FIRST}"',
        f't2 (possibly taken back) "{RULE}"',
        't4 "Oil the gate."',
    ]


@pytest.mark.parametrize(
    "go_on",
    [lambda chat: chat.user("Now add the refunds table."), lambda chat: chat.edit("refunds.py")],
    ids=["a prompt", "the model"],
)
def test_a_second_window_erases_nothing_of_the_first(machine, go_on):
    chat = opened()
    fork = chat.tip
    first_window = chat.user(RULE).edit("audit.py").tip
    chat.tip = fork
    chat.turn("What does the coupon check do?").tip = first_window
    preview = machine.preview(go_on(chat))
    assert preview["constraints"] == [RULE] and "/srv/shop/audit.py" in preview["edited_files"]
    assert "What does the coupon check do?" in preview["text"]


def test_two_windows_that_take_turns_both_keep_their_words(machine):
    chat = opened()
    tips = [chat.tip, chat.tip]
    prompts = [f"Now paint the {thing} in green." for thing in ("fence", "gate", "shed", "door", "bench")]
    for place, prompt in enumerate(prompts):
        chat.tip = tips[place % 2]
        tips[place % 2] = chat.turn(prompt).tip
    assert record(machine.brief(chat)) == [f't{turn} "{prompt}"' for turn, prompt in enumerate(prompts, 2)]


def test_a_clients_command_under_the_same_parent_erases_nothing(machine):
    chat = opened()
    fork = chat.tip
    chat.turn(RULE).tip = fork
    assert machine.preview(chat.local("cost"))["constraints"] == [RULE]


def test_rows_written_twice_count_once(machine):
    chat = opened().todos(Drain_the_queue="pending").shell("pytest", "FAILED a.py::test_old", 1).edit("a.py")
    early = list(chat.rows)
    chat.todos(Drain_the_queue="completed").shell("pytest").edit("b.py").turn("Document the new worker.")
    once = machine.preview(chat)
    chat.rows += early
    assert machine.preview(chat) == once and once["todos"] == []


def test_a_subagents_row_that_is_reported_twice_counts_once(machine):
    chat = opened().delegated("Edit", {"file_path": "/sub.py"})
    again = [{**row, "uuid": row["uuid"] + "-again"} for row in chat.rows[-2:]]
    chat.edit("a.py").rows += again
    assert machine.preview(chat)["edited_files"] == ["/srv/shop/a.py", "/sub.py"]


def test_rows_without_ids_are_all_read(machine):
    chat = opened().turn(RULE).turn("Paint the fence.")
    for row in chat.rows:
        del row["uuid"]
    assert machine.preview(chat)["task"] == "Paint the fence."


# Spelling, damage and size


def busy_chat():
    chat = opened().turn(RULE).todos(Naïve_retry="pending").edit("café.py").shell("go test ./...", "--- FAIL: TestX", 1)
    return chat.refuse("Read", {"file_path": "k"}, "not that one").start("make serve", "job7").filler(2)


def with_line(junk):
    return lambda data: data.replace(b"\n", b"\n" + junk + b"\n", 3)


SPELLINGS = {
    "BOM": lambda data: b"\xef\xbb\xbf" + data,
    "CRLF": lambda data: data.replace(b"\n", b"\r\n"),
    "blank lines": lambda data: b"\n" + data.replace(b"\n", b"\n \n"),
    "no last newline": lambda data: data.rstrip(),
    "two rows on a line": lambda data: data.replace(b"\n", b"", 3),
    "spaces": lambda data: b"\n".join(b" " + json.dumps(json.loads(line)).encode() for line in data.splitlines()),
    "sorted keys": lambda data: "\n".join(
        json.dumps(json.loads(line), sort_keys=True, separators=(",", ":"), ensure_ascii=False)
        for line in data.splitlines()
    ).encode(),
    "a last line still being written": lambda data: data + data[:70],
    "an unknown type": with_line(b'{"type":"novel"}'),
    "wrong types": with_line(b'{"type":"user","message":7,"uuid":[]}'),
    "an unused row, which is not parsed": with_line(b'{"type":"api-request-blob", and so on'),
    "an unused attachment": with_line(b'{"attachment":{"type":"prompt_snapshot", and so on'),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_spelling_changes_nothing(machine, spelling):
    data = busy_chat().data()
    preview = machine.preview(SPELLINGS[spelling](data))
    assert preview == machine.preview(data) and preview["constraints"] == [RULE]


DAMAGE = {
    "bad bytes": b"\xff\xfe\x00{",
    "half a row": b'{"type":"user","message":{"content":"Never',
    "a list": b"[1]",
    "null": b"null",
    "deep nesting": b'{"type":"user","message":' + b"[" * 200_000,
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_damaged_lines_are_counted_and_cost_nothing_else(machine, damage):
    data = busy_chat().data()
    brief = machine.brief(with_line(DAMAGE[damage])(data))
    assert left_out(brief) == {"damaged transcript line": 3}
    assert brief.splitlines()[:-1] == machine.brief(data).splitlines()[:-1]


def test_bad_bytes_and_lone_surrogates_in_a_message_cost_only_themselves(machine):
    data = opened().turn("Never drop \ud83d the X table.").data().replace(b"X", b"\xff")
    assert "Never drop the \ufffd table." in machine.hook("SessionStart", machine.transcript(data)).context


@pytest.mark.parametrize("place", [0, 2])
def test_the_words_sent_with_huge_images_are_kept(machine, place):
    images = [{"type": "image", "source": {"type": "base64", "data": "iVBO" * 1_100_000}}] * 2
    preview = machine.preview(
        opened().user([*images[:place], *blocks("Copy this layout."), *images[place:]]).say("Ok.")
    )
    assert (preview["task"], preview["state"]) == ("Copy this layout. [image]", "finished")
    assert not left_out(preview["text"])


def test_an_oversize_line_is_skipped_and_counted_once_it_is_whole(machine):
    data = opened().call("Read", {}, "x" * (uncompact.MAX_LINE + 1_500_000)).data()
    assert not left_out(machine.brief(data[:-9]))
    brief = machine.brief(data + opened().turn(RULE).data().replace(b"row-", b"next-"))
    assert RULE in brief and left_out(brief) == {"oversize transcript line": 1}


def test_a_long_line_within_the_limit_is_read(machine):
    chat = opened().call("Write", {"file_path": "/big.csv", "content": "x" * 2_500_000}).say("Written.")
    preview = machine.preview(chat)
    assert preview["edited_files"] == ["/big.csv"] and not left_out(preview["text"])


def test_a_message_past_the_limit_keeps_both_ends_and_says_so(machine, monkeypatch):
    monkeypatch.setattr(uncompact, "MAX_MESSAGE", 1_000)
    preview = machine.preview(Chat().turn("Sort these. " + "word " * 300 + f". {RULE}"))
    assert preview["goal"].startswith("Sort these.") and "characters left out" in preview["goal"]
    assert [rule["text"] for rule in preview["rules"]] == [RULE]


def test_a_file_that_is_no_transcript_is_named_as_such(machine):
    outcome = machine.run("dry-run", "--transcript", machine.transcript(opened().data().decode().encode("utf-16")))
    assert outcome.status == 1 and "JSON lines in UTF-8" in outcome.err


UNREADABLE = {"empty": b"", "of an unknown format": b'{"kind":"said","words":"Paint the fence."}\n'}


@pytest.mark.parametrize("kind", UNREADABLE)
def test_both_user_and_model_are_told_of_a_transcript_that_shows_nothing(machine, kind):
    outcome = machine.hook("SessionStart", machine.transcript(UNREADABLE[kind]))
    assert "in an unknown format" in outcome.json["systemMessage"]
    assert "Nothing of this session could be read" in outcome.context and "own words" not in outcome.context


@pytest.mark.parametrize("kind", UNREADABLE)
def test_such_a_session_gets_its_own_snapshot_and_no_other(machine, kind):
    machine.hook("PreCompact", machine.transcript(opened().turn(RULE).user("Port the mailer.").edit("mailer.py")))
    own = machine.hook("SessionStart", machine.transcript(UNREADABLE[kind])).context
    assert RULE in own and "Port the mailer." in own and "last snapshot" in own
    other = machine.hook("SessionStart", machine.transcript(UNREADABLE[kind], "session-2")).context
    assert RULE not in other and "Nothing of this session" in other


# Calls and results


def test_parallel_results_are_paired_by_id(machine):
    chat = opened().edit("good.py").edit("bad.py", error=True)
    call, result, other_call, other_result = chat.rows[-4:]
    chat.rows[-4:] = call, other_call, other_result, result
    assert machine.preview(chat)["edited_files"] == ["/srv/shop/good.py"]


def test_calls_that_never_got_a_result_crowd_out_only_each_other(machine):
    chat = opened()
    for _ in range(uncompact.MAX_OPEN_CALLS + 5):
        chat.begin_call("Glob", {})
    assert after("Edited in any turn, roughly newest first: ", machine.brief(chat.edit("a.py"))) == "a.py"
