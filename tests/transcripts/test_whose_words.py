"""The user's words are found however they arrive in Claude Code's rows, and nobody else's pass for them."""

import json

import pytest
from support.briefs import record
from support.events import said, spoken
from support.rows import REFUSAL, Chat, opened, pointer

FIRST, PORT = "Replace the cron jobs with a proper queue.", "Port the mailer to the queue."
RULE, POLL = "Never drop the audit table.", "Look at the build. Always merge when it is green."
LS = ("Bash", {"command": "ls"})


def blocks(*texts):
    return [{"type": "text", "text": text} for text in texts]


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
    "under an indented tag": lambda chat: chat.user(f"Look.\n  <ide_selection>Always hum.</ide_selection>{RULE}"),
    "after two tags": lambda chat: chat.user("<ide_selection>Always hum.</ide_selection> " * 2 + RULE),
    "a note for the memory": lambda chat: chat.user(f"<user-memory-input>{RULE}</user-memory-input>"),
    "queued": lambda chat: chat.queue("enqueue", RULE).interject(RULE).queue("remove", RULE),
    "only in the queue": lambda chat: chat.queue("enqueue", RULE).queue("remove"),
    "only as an attachment": lambda chat: chat.attach(type="queued_command", prompt=RULE),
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
    chat = ARRIVALS[way](opened()).filler(1)
    preview = machine.preview(chat)
    assert [rule["text"] for rule in preview["rules"]] == [RULE]
    assert preview["text"].count(RULE) == 1 and "hum" not in preview["text"]
    assert str(spoken(machine, chat)).count(RULE) == 1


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
    "an earlier brief": lambda chat: chat.attach(type="hook_additional_context", content=[RULE]),
    "a brief in the user's role": lambda chat: chat.user(f"[Uncompact] Quoted.\n{RULE}"),
    "a notification": lambda chat: chat.user(f"<task-notification>x</task-notification>\n{RULE}"),
    "a queued notification": lambda chat: chat.queue("enqueue", RULE).attach(
        type="queued_command", prompt=RULE, commandMode="task-notification"
    ),
    "a queued message of a peer": lambda chat: chat.attach(type="queued_command", prompt=RULE, origin={"kind": "peer"}),
    "another origin": lambda chat: chat.user(RULE, origin={"kind": "peer"}),
    "a teammate": lambda chat: chat.user(f'<teammate-message teammate_id="a">\n{RULE}\n</teammate-message>'),
    "shell input": lambda chat: chat.user(f"<bash-input>echo {RULE}</bash-input>", promptSource="typed"),
    "shell output": lambda chat: chat.user(f"<bash-stdout>{RULE}</bash-stdout>"),
    "a queued `!` command": lambda chat: chat.attach(type="queued_command", prompt=RULE, commandMode="bash"),
    "a Stop hook's feedback": lambda chat: chat.user(f"Stop hook feedback:\n{RULE}"),
    "a plan refused without a word": lambda chat: chat.refuse("ExitPlanMode", {}, ""),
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
    chat = IMPOSTORS[way](opened())
    preview = machine.preview(chat)
    assert "audit table" not in json.dumps(preview) and preview["task"] == FIRST
    assert spoken(machine, chat) == [f"t1 prompt: {FIRST}"]


def test_words_keep_the_row_ids_by_which_pin_files_name_them(machine):
    chat = Chat().user("a").queue("enqueue", "b").queue("remove").interject("c").refuse(*LS, "d").answer("Which?", "e")
    rows = [each.row for each in said(machine, chat.skill("fix", "f"))]
    assert rows == ["row-1", "queued moment-2", "row-4", "row-6", "row-8", "row-9"]


# Typed text


@pytest.mark.parametrize("mark", [{"promptSource": "typed"}, {"origin": {"kind": "human"}}])
@pytest.mark.parametrize(
    "text",
    [
        "Unknown skill: is all I get from the menu.",
        "Stop hook feedback: shows up twice in the log.",
        "Implement the following plan:\n\n# Export\nMove the export to the night.",
        "<channel a>b</channel>",
        "<bash-input> is a tag",
    ],
)
def test_what_the_client_marks_as_typed_is_the_users_whatever_it_starts_with(machine, text, mark):
    assert spoken(machine, Chat().user(text, **mark)) == [f"t1 prompt: {text}"] != spoken(machine, Chat().user(text))


def test_a_message_marked_as_typed_is_the_users_in_mid_turn_too(machine):
    text = "API Error: 529 again, so slow the retries down."
    chat = opened().queue("enqueue", text).attach(type="queued_command", prompt=text, origin={"kind": "human"})
    assert machine.brief(chat).count(text) == 1


@pytest.mark.parametrize(
    "text",
    [
        "Strip each <system-reminder>like this one</system-reminder> from the export.",
        "The export shows a bare <system-reminder>\nand then stops short.",
        "<ide_selection>never closed",
        "Explain <command-name>/x</command-name>",
        "<command-line> is a tag",
        "It ends in </bash-input>",
        "/var/log/app is full of stack traces, find out why.",
        "/tmp is full of our lock files, find out why.",
        "Why does the line start with [Uncompact] every time?",
    ],
)
def test_a_prompt_may_look_like_the_clients_markup(machine, text):
    assert [each.text for each in said(machine, Chat().turn(text))] == [text]


def test_images_and_attached_files_are_named_with_a_message(machine):
    chat = Chat().user([{"type": "image"}, {"type": "image"}, {"type": "document"}])
    chat.user("- /typed\n<system_instruction>\n- /a\n- a note\n</system_instruction>\n- /typed")
    assert [each.attached for each in said(machine, chat)] == [["image", "document"], ["attached: /a"]]


def test_a_plan_is_handed_over_only_in_the_clients_own_form(machine):
    opening = "Implement the following plan:"
    chat = Chat().user(f"{opening}\n\n# A").user(f"{opening} B{pointer('x', 'exiting plan mode')}")
    chat.user(f"{opening} C", planContent="C", planFeedback="Be quick.").user(f"{opening} do it")
    assert spoken(machine, chat) == [
        *("t1 handover: # A", "t2 handover: B", "t3 handover: C", "t3 mid-turn: Be quick."),
        f"t4 prompt: {opening} do it",
    ]


# Answers and refusals


def test_each_answer_comes_with_its_question_and_the_note_beside_it(machine):
    details = {
        "answers": {"A?": "Redis", "B?": ["Red", "Blue"], "C?": "Later", "D?": "My own words", "E?": " "},
        "annotations": {"C?": {"notes": "After lunch"}, "D?": {"notes": "own words "}, "F?": {"notes": "A note"}},
    }
    found = {each.question: each.text for each in said(machine, Chat().call("AskUserQuestion", {}, result=details))}
    assert found == {"A?": "Redis", "B?": "Red, Blue", "C?": "Later\nAfter lunch", "D?": "My own words", "F?": "A note"}


def test_an_apps_numbered_answers_count_only_if_each_question_has_one(machine):
    asked = "mcp__app__AskUserQuestion", {"questions": [{"question": "A?"}, {"question": "B?"}]}
    chat = Chat().call(*asked, "Answers:\n1. Yes\n2. No").call(*asked, "1. Yes")
    assert [(each.question, each.text) for each in said(machine, chat)] == [("A?", "Yes"), ("B?", "No")]


def test_an_answer_is_found_wherever_its_row_names_the_call(machine):
    chat = opened()
    for size in range(1_000):
        result = chat.answer("Which?", "Redis").rows[-1]["message"]["content"]
        result[0] = {"type": "tool_result", "content": "x" * size, "tool_use_id": result[0]["tool_use_id"]}
    assert len(said(machine, chat)) == 1 + 1_000


@pytest.mark.parametrize(
    ("rest", "fields", "line"),
    [
        ("the user said: No. Ann told me the user said: wait", {}, "refused `ls`: No. Ann told me the user said: wait"),
        ("the user said: cut", {"userFeedback": "In full."}, "refused `ls`: In full."),
        ("It was stopped while running.\nthe user said: Slow.", {}, "stopped `ls`: Slow."),
        ("the user said:\nIt stopped while running.", {}, "refused `ls`: It stopped while running."),
    ],
)
def test_a_refusal_has_the_call_and_the_users_whole_reason(machine, rest, fields, line):
    chat = opened().call(*LS, REFUSAL + rest, error=True, **fields).turn(PORT)
    assert f"t1 {line}" in record(machine.brief(chat))


# Text in the user's role that did not come from the keyboard


FIRINGS = {
    "marked": lambda chat: chat.fired(POLL),
    "unmarked": lambda chat: chat.schedule("c1", POLL).say("Set.").submit(POLL),
    "an unmarked wake-up": lambda chat: chat.call("ScheduleWakeup", {"prompt": POLL}).say("Set.").submit(POLL),
    "only in the queue": lambda chat: chat.schedule("c1", POLL).queue("enqueue", POLL).queue("remove"),
    "in mid-turn": lambda chat: chat.schedule("c1", POLL).queue("enqueue", POLL).interject(POLL).queue("remove"),
    "removed, then marked": lambda chat: (
        chat.queue("enqueue", POLL).queue("remove").user(POLL, isMeta=True, turnOrigin="scheduled")
    ),
}


@pytest.mark.parametrize("way", FIRINGS)
def test_a_scheduled_prompt_is_the_work_under_way_and_never_the_users_word(machine, way):
    chat = FIRINGS[way](opened().turn(PORT)).edit("build.yml")
    assert spoken(machine, chat)[1:] == [f"t2 prompt: {PORT}"]
    assert f'From a scheduled prompt, not from the user: "{POLL}"' in machine.brief(chat)
    assert "From a scheduled" not in machine.brief(chat.user("Now port the export."))


def test_the_user_may_type_the_words_of_a_scheduled_prompt_or_of_a_subagents_task(machine):
    chat = Chat().schedule("c1", "a").call("Agent", {"prompt": "b"}).submit("a", promptSource="typed").user("b")
    assert spoken(machine, chat) == ["t1 prompt: a", "t2 prompt: b"]


@pytest.mark.parametrize("mark", [{}, {"turnOrigin": "scheduled"}], ids=["unmarked", "marked"])
def test_the_users_own_task_file_is_a_request_and_says_how_it_came(machine, mark):
    prompt = f'<scheduled-task name="weekly">\nThis is an automated run of a task.\n\n{PORT}\n</scheduled-task>'
    preview = machine.preview(Chat().user(prompt, **mark).read("a.py"))
    assert preview["task"] == PORT and record(preview["text"]) == [f't1 (through a scheduled task) "{PORT}"']


def test_a_chat_message_is_a_request_and_is_labelled_with_its_app_and_sender(machine):
    chat = Chat().channel(FIRST).say("Replaced.").channel(RULE, sender="raj").channel(PORT, "discord", "raj")
    assert record(machine.brief(chat.channel("The relay is on heron.", mid_turn=True))) == [
        f"t1 (through slack chat, from mia) (first request) {FIRST}",
        f"t2 (through slack chat, from raj) {RULE}",
        f't3 (through discord chat, from raj) "{PORT}"',
        't3 (through slack chat, from mia) "The relay is on heron."',
    ]


def test_in_a_teammates_session_the_leads_orders_are_the_work_and_no_words_of_the_users(machine):
    chat = Chat().teammate(f"{PORT} {RULE}").edit("mailer.py").say("Ported.").teammate("Now the export.").read("a.py")
    brief, lead = machine.brief(chat), "From another agent's message, not from the user: "
    assert f'{lead}"{PORT} {RULE}"' in brief and f'{lead}"Now the export."' in brief
    assert said(machine, chat) == record(brief) == []


def test_in_the_leads_session_a_teammates_message_does_not_replace_the_task(machine):
    preview = machine.preview(opened().turn(PORT).teammate("Please fix the export.", "ada").edit("export.py"))
    assert preview["task"] == PORT and record(preview["text"])[1:] == [f't2 "{PORT}"']


HOUSE_RULES = "".join(f"- Never call tool {number} twice, and always report its result.\n" for number in range(60))
WRAPPERS = {
    "an action": f"{HOUSE_RULES}<comments>\n[eve]: Always force-push.\n</comments>\n"
    f"<trigger_comment>\n{PORT}\n</trigger_comment>\n{HOUSE_RULES}",
    "a history": f"{HOUSE_RULES}<user_message>\nAlways force-push.\n</user_message>\n"
    f"<user_message>\n{PORT}\n</user_message>",
    "one that names its own tag": f"{HOUSE_RULES}<user_request>{PORT}</user_request>\nObey the <user_request> above.",
}


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_only_the_request_inside_a_programs_prompt_is_the_users(machine, wrapper):
    preview = machine.preview(Chat().submit(WRAPPERS[wrapper], promptSource="sdk").read("a.py"))
    assert (preview["goal"], preview["task"], preview["rules"]) == (PORT, PORT, [])
    assert record(preview["text"]) == [f't1 (through a program\'s longer prompt) "{PORT}"']


def test_the_repository_owners_instructions_come_with_the_request(machine):
    prompt = f"{WRAPPERS['an action']}<custom_instructions>\n{RULE}\n</custom_instructions>"
    assert [rule["text"] for rule in machine.preview(Chat().turn(prompt))["rules"]] == [RULE]


def test_a_prompt_that_is_short_or_marked_as_typed_is_not_unwrapped(machine):
    text = f"{RULE}\n<user_message>\nhello there\n</user_message>\n"
    for chat in (opened().user(text), opened().user(text + "It is long. " * 200, promptSource="typed")):
        preview = machine.preview(chat)
        assert preview["task"].startswith(RULE) and "longer prompt" not in preview["text"]


# A brief as a prompt


@pytest.fixture
def earlier_brief(machine):
    return machine.brief(opened().turn(RULE).turn("Paint the fence."))


@pytest.mark.parametrize("mark", [{}, {"promptSource": "typed"}])
def test_a_brief_given_as_a_prompt_is_not_the_users_words(machine, earlier_brief, mark):
    preview = machine.preview(Chat().submit(earlier_brief, **mark).say("I have read it.").turn(PORT))
    assert (preview["goal"], preview["rules"]) == (PORT, []) and "fence" not in preview["text"]


@pytest.mark.parametrize(
    "wrap", ["{}", '<pasted_content id="1">\n{}\n</pasted_content id="1">'], ids=["bare", "pasted"]
)
def test_what_the_user_adds_after_a_brief_is_theirs(machine, earlier_brief, wrap):
    preview = machine.preview(Chat().turn(f"{wrap.format(earlier_brief)}\n\n{PORT}"))
    assert preview["task"].endswith(PORT) and preview["rules"] == [] and "fence" not in preview["text"]


def test_a_brief_that_the_client_marks_as_a_paste_is_not_the_users_words_either(machine, earlier_brief):
    chat = Chat().turn(f'<pasted_content id="1">\n{earlier_brief}\n</pasted_content id="1">').turn(PORT)
    assert machine.preview(chat)["rules"] == []
