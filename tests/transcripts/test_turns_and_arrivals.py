"""Which of Claude Code's rows begin a turn, how the user's words arrived, and what a rewind takes back."""

import pytest
from support.rows import Chat, pointer

from uncompact import (
    BranchSeen,
    Compacted,
    FileEdited,
    HandedOver,
    InstructionsLoaded,
    Interrupted,
    JobEnded,
    LineLost,
    Moved,
    Published,
    Ran,
    Replied,
    Reported,
    Restarted,
    Said,
    Summarised,
    Titled,
    TurnEnded,
    Woken,
    _read_events,
)


@pytest.fixture
def events(machine):
    def read(chat, *kinds):
        found = _read_events(str(machine.transcript(chat)), lambda fact: True)
        return [event for event in found if type(event.fact) in kinds]

    return read


@pytest.fixture
def facts(events):
    return lambda chat, *kinds: [event.fact for event in events(chat, *kinds)]


@pytest.fixture
def said(events):
    return lambda chat: [f"t{turn} {fact.how}: {fact.text}" for _, turn, fact in events(chat, Said)]


def attach(chat, **attachment):
    return chat.row("attachment", attachment=attachment)


def rewind(chat, row):
    chat.tip = row
    return chat


# Typed text


def test_a_row_that_the_client_marks_as_its_own_is_not_the_users(said):
    chat = Chat().user("a", origin={"kind": "coordinator"}).user("b", promptSource="system").user("c", rowSource="hook")
    for mark in ("isMeta", "isVisibleInTranscriptOnly", "isCompactSummary"):
        chat.user("d", **{mark: True})
    assert said(chat) == []


@pytest.mark.parametrize("mark", [{"promptSource": "typed"}, {"origin": {"kind": "human"}}])
def test_a_row_that_is_marked_as_typed_is_the_users_whatever_it_looks_like(facts, mark):
    texts = ["API Error: why?", "<channel a>b</channel>", "Implement the following plan:\n\n# Mine"]
    chat = Chat().user("<bash-input>ls</bash-input>", **mark)
    for text in [*texts, "<bash-input> is a tag", "It ends in </bash-input>"]:
        chat.user(text, **mark)
    assert [fact.text for fact in facts(chat, Said)] == [*texts, "<bash-input> is a tag", "It ends in </bash-input>"]


def test_a_clients_tag_stays_only_where_the_user_may_be_quoting_it(facts):
    tag = "<ide_selection>x</ide_selection>"
    cases = {
        f"Why is {tag} here?": f"Why is {tag} here?",
        f"a\n{tag}b": "a\nb",
        f"a\n  {tag}b": "a\n  b",
        f"a{tag}\nb": "a\nb",
        f"{tag}a {tag} b": f"a {tag} b",
        "<ide_selection>never closed": "<ide_selection>never closed",
        "Explain <command-name>/x</command-name>": "Explain <command-name>/x</command-name>",
        "<command-line> is a tag": "<command-line> is a tag",
    }
    assert {text: facts(Chat().user(text), Said)[0].text for text in cases} == cases


def test_of_a_pasted_brief_only_what_was_added_after_it_is_the_users(said):
    brief = '[Uncompact] The user\'s own words.\nt1 "Hum."\n'
    assert said(Chat().user(brief).user(f"{brief}To search: `recall WORDS`\nGo on.")) == ["t1 prompt: Go on."]


def test_up_to_five_attachments_are_named_with_a_message(facts):
    def instruction(*paths):
        return "<system_instruction>\n" + "".join(f"- {path}\n" for path in paths) + "</system_instruction>"

    chat = Chat().user([{"type": "image"}, {"type": "image"}, {"type": "document"}])
    chat.user(f"- /typed\n{instruction('/a', 'a note')}\n- /typed").user(instruction(*(f"/{n}" for n in range(9))))
    assert [fact.attached for fact in facts(chat, Said)] == [
        ["image", "document"],
        ["attached: /a"],
        [f"attached: /{number}" for number in range(5)],
    ]


def test_a_request_is_taken_out_of_its_envelope_and_labelled(facts):
    padding = "Follow the steps.\n" * 120
    program = "a program's longer prompt"
    cases = {
        '<channel source="plugin:x:slack" user="mia">\na\n</channel>': ("a", "slack chat, from mia"),
        "<channel id=1>a": ("a", "a chat"),
        "<scheduled-task>a\n\nb</scheduled-task>": ("a\n\nb", "a scheduled task"),
        "<scheduled-task>This is an automated run.\n\nb</scheduled-task>": ("b", "a scheduled task"),
        "<user_request>a</user_request>": ("<user_request>a</user_request>", ""),
        f"{padding}<user_request></user_request>": (f"{padding}<user_request></user_request>", ""),
        f"<user_query>x</user_query>\n{padding}<user_query>a</user_query>": ("a", program),
        f"<custom_instructions>x</custom_instructions>\n<user_input>x</user_input>\n{padding}"
        "<user_query>a</user_query><custom_instructions>b</custom_instructions>": ("a\n\nb", program),
    }
    assert [(fact.text, fact.via) for text in cases for fact in facts(Chat().user(text), Said)] == [*cases.values()]


def test_a_plan_is_handed_over_only_in_the_clients_own_form(facts):
    opening = "Implement the following plan:"
    chat = Chat().user(f"{opening}\n\n# A").user(f"{opening} B{pointer('x', 'exiting plan mode')}")
    chat.user(f"{opening} C", planContent="C", planFeedback="Be quick.").user(f"{opening} do it")
    assert facts(chat, HandedOver) == [("# A",), ("B",), ("C",)]
    assert [fact[:2] for fact in facts(chat, Said)] == [("Be quick.", "mid-turn"), (f"{opening} do it", "prompt")]


def test_words_beside_a_result_are_the_users_only_if_the_call_was_allowed(said):
    chat = Chat().user("a")
    for error, block in ((False, {"text": "b"}), (True, {"text": "c"}), (False, {"type": "image"})):
        chat.call("Read", {}, error=error).rows[-1]["message"]["content"].append(block)
    assert said(chat) == ["t1 prompt: a", "t1 mid-turn: b"]


def test_a_prompt_that_a_plugin_writes_again_counts_once_but_one_typed_again_twice(said):
    chat = Chat().user("a", timestamp="1").user("a", timestamp="1", rowSource="plugin").user("a", timestamp="1")
    chat.user("b", timestamp="2", rowSource="plugin").user("c").user("c", rowSource="plugin")
    assert [line[-1] for line in said(chat)] == list("aabcc")


def test_a_hook_that_stops_a_prompt_takes_back_that_prompt_alone(facts, said):
    stop = "Operation stopped by hook: no"
    assert said(Chat().turn("a").user("b").user(stop).user("c")) == ["t1 prompt: a", "t3 prompt: c"]
    assert said(Chat().turn("a").user(stop)) == ["t1 prompt: a"]
    assert len(facts(Chat().user("a").interrupt().user(stop), Interrupted)) == 1


# Slash commands

COMMANDS = {
    "a skill": (lambda chat: chat.skill("fix"), ["t1 command: /fix"]),
    "with arguments": (lambda chat: chat.command("fix", "it"), ["t1 command: /fix it"]),
    "answered": (lambda chat: chat.command("fix").say("Yes."), ["t1 command: /fix"]),
    "unanswered": (lambda chat: chat.command("fix"), []),
    "before a prompt": (lambda chat: chat.command("fix").user("a"), ["t1 prompt: a"]),
    "two in a row": (lambda chat: chat.command("a", "b").command("c", "d"), ["t1 command: /a b", "t2 command: /c d"]),
    "the client's own": (lambda chat: chat.local("model", "opus").say("Yes."), []),
    "its own with a body": (lambda chat: chat.local("context").user("Usage", isMeta=True), []),
    "output and a body": (lambda chat: chat.local("loop", "a").user("Do it.", isMeta=True), ["t1 command: /loop a"]),
    "a goal": (lambda chat: chat.local("goal", "green"), ["t1 command: /goal green"]),
    "unknown": (lambda chat: chat.command("fxi", "it").user("Unknown skill: fxi"), []),
    "output in a system row": (
        lambda chat: chat.command("model", "a").row(
            "system", subtype="local_command", content="<local-command-stdout>"
        ),
        [],
    ),
    "before a caveat": (lambda chat: chat.command("fix").user("Caveat: The messages below", isMeta=True), []),
    "before an error": (lambda chat: chat.command("fix").user("API Error: 500"), []),
    "ours": (lambda chat: chat.skill("uncompact:pin", "a"), []),
    "a compaction": (lambda chat: chat.command("compact").say("Yes."), []),
    "words for a compaction": (lambda chat: chat.command("compact", "a b"), ["t0 compact: a b"]),
    "a path": (lambda chat: chat.user("/etc/hosts is wrong"), ["t1 prompt: /etc/hosts is wrong"]),
    "a word with a slash": (lambda chat: chat.user("and/or"), ["t1 prompt: and/or"]),
    "a path as its argument": (lambda chat: chat.command("fix", "a/b"), ["t1 command: /fix a/b"]),
}


@pytest.mark.parametrize("name", COMMANDS)
def test_a_slash_command_begins_a_turn_only_if_it_asks_the_model_for_work(said, name):
    build, expected = COMMANDS[name]
    assert said(build(Chat())) == expected


def test_the_users_shell_command_has_its_output_once_and_no_status(facts):
    chat = Chat().user("<bash-stdout>stray</bash-stdout>").bang("make", "1 passed", "it is slow")
    chat.user("<bash-stdout>stray</bash-stdout>").user("<bash-input>never ended</bash-input>")
    assert facts(chat, Ran, Said) == [Ran("make", False, None, "1 passed", "user", "it is slow")]


# The queue


def queued(*texts):
    chat = Chat().user("first")
    for text in texts:
        chat.queue("enqueue", text)
    return chat


QUEUES = {
    "still waiting": (lambda: queued("a").say("Yes."), []),
    "in order": (lambda: queued("a", "b").queue("remove").queue("remove"), ["t1 mid-turn: a", "t1 mid-turn: b"]),
    "by its text": (lambda: queued("a", "b").queue("remove", "b"), ["t1 mid-turn: b"]),
    "nothing waiting": (lambda: queued().queue("remove").queue("dequeue"), []),
    "taken back": (lambda: queued("a").queue("popAll").queue("remove"), []),
    "dequeued at the end": (lambda: queued("a", "b").queue("dequeue"), ["t2 prompt: a"]),
    "both dequeued": (lambda: queued("a", "b").queue("dequeue").queue("dequeue"), ["t2 prompt: a", "t3 prompt: b"]),
    "dequeued, then answered": (
        lambda: queued("a").queue("dequeue").say("Yes.").user("b"),
        ["t2 prompt: a", "t3 prompt: b"],
    ),
    "reworded in its row": (lambda: queued("a").queue("dequeue").user("A!").say("Yes."), ["t2 prompt: A!"]),
    "reworded as a command": (lambda: queued("a").queue("dequeue").command("compact").say("Yes."), []),
    "waiting through a prompt": (lambda: queued("a").user("b").queue("remove"), ["t2 prompt: b", "t2 mid-turn: a"]),
    "removed, then given a row": (lambda: queued("a").queue("remove").user("a"), ["t2 prompt: a"]),
    "one of two given a row": (
        lambda: queued("a", "b").queue("remove").queue("remove").interject("a"),
        ["t1 mid-turn: b", "t1 mid-turn: a"],
    ),
    "said again in a later turn": (
        lambda: queued("a").queue("remove").turn("b").user("a"),
        ["t1 mid-turn: a", "t2 prompt: b", "t3 prompt: a"],
    ),
    "the client's after all": (lambda: queued("a").queue("dequeue").user("a", isMeta=True), []),
    "a slash command": (lambda: queued("/model opus").queue("remove"), []),
    "a shell command": (lambda: attach(queued(), type="queued_command", prompt="ls", commandMode="bash"), []),
    "blocked": (lambda: queued().blocked("a").say("Yes."), []),
}


@pytest.mark.parametrize("name", QUEUES)
def test_a_queued_message_counts_once_and_only_when_it_was_delivered(said, name):
    build, expected = QUEUES[name]
    assert said(build()) == ["t1 prompt: first", *expected]


def test_a_queue_row_that_is_repeated_counts_once_unless_it_has_no_time(said):
    chat = queued("a")
    chat.rows += [chat.rows[-1], *[{"type": "queue-operation", "operation": "enqueue", "content": "b"}] * 2]
    for _ in range(4):
        chat.queue("remove")
    assert [line[-1] for line in said(chat)[1:]] == list("abb")


def test_a_prompt_came_early_only_if_it_was_queued_before_the_last_reply(facts):
    chats = [
        queued().say("Yes.").user("a"),
        queued().say("Yes.").submit("a"),
        queued().say("Yes.").queue("enqueue", "a").queue("dequeue"),
        queued("a").say("Yes.").queue("dequeue").user("a"),
        queued("a").say("Yes.").queue("dequeue"),
        Chat().user("a"),
        Chat().queue("enqueue", "a").queue("dequeue"),
    ]
    assert [facts(chat, Said)[-1].came_early for chat in chats] == [False, False, False, True, True, False, False]


# What else sets the model going


@pytest.mark.parametrize(
    "fire",
    [
        lambda chat: chat.fired("Check it."),
        lambda chat: chat.user("Check it."),
        lambda chat: chat.interject("Check it."),
        lambda chat: chat.queue("enqueue", "Check it.").queue("remove"),
    ],
    ids=["marked", "unmarked", "attached", "queued"],
)
def test_a_scheduled_prompt_is_not_the_users_and_ends_only_a_job_that_fires_once(facts, fire):
    woken = Woken("a scheduled prompt", "Check it.")
    chats = [Chat().schedule("c1", "Check it.", recurring) for recurring in (True, False)]
    chats.append(Chat().call("ScheduleWakeup", {"prompt": " Check it. "}))
    found = [facts(fire(chat), Said, Woken, JobEnded) for chat in chats]
    assert found == [[woken], [JobEnded("c1", "fired"), woken], [JobEnded("wake-up", "fired"), woken]]


def test_the_user_may_type_the_words_of_a_scheduled_prompt_or_of_a_subagents_task(said):
    chat = Chat().schedule("c1", "a").call("Agent", {"prompt": "b"}).user("a", promptSource="typed").user("b")
    chat.user("<scheduled-task>c</scheduled-task>", turnOrigin="scheduled").user("d", turnOrigin="scheduled")
    assert said(chat) == ["t1 prompt: a", "t2 prompt: b", "t3 prompt: c"]


def test_what_woke_the_model_is_named_and_only_an_agents_message_is_quoted(facts):
    chat = Chat().teammate("Port it.").stop_hook().user("<tick>1</tick>")
    chat.user("<task-notification><summary>survey</summary><result>Found.</result></task-notification>")
    assert facts(chat, Woken, Reported) == [
        Woken("another agent's message", "Port it."),
        Woken("a Stop hook"),
        Woken("the client"),
        Woken("a notice of background work"),
        Reported("survey", "Found."),
    ]


def test_a_job_ends_at_a_notice_in_the_queue_or_in_an_attachment(facts):
    notice = "<task-notification><task-id>{}</task-id><status>failed</status></task-notification>".format
    chat = Chat().queue("enqueue", notice("a")).interject(notice("b"))
    attach(chat, type="task_status", taskId="c", status="failed")
    assert facts(chat, JobEnded, Said) == [JobEnded(job, "failed") for job in "abc"]


# The model's and the client's rows


def test_a_reply_ends_the_turn_unless_its_row_says_otherwise(facts):
    chat = Chat().say(" a ").say(" ").assistant({"type": "thinking", "text": "x"})
    for fields in ({"stop_reason": None}, {"stop_reason": "tool_use"}, {"model": "<synthetic>"}):
        chat.say("b").rows[-1]["message"].update(fields)
    assert facts(chat, Replied) == [Replied("a", True), Replied("b", False), Replied("b", False)]


def test_the_clients_own_rows_tell_of_ends_compactions_titles_and_links(facts):
    chat = Chat().row("system", subtype="turn_duration").row("system", subtype="other").compact().interrupt()
    chat.user("So far.", isCompactSummary=True).user("This session is being continued from a previous one.")
    chat.row("custom-title", customTitle="Ledger").row("pr-link", prUrl="a").row("pr-link").row("other", prUrl="b")
    kinds = [TurnEnded, Compacted, Summarised, Interrupted, Summarised, Summarised, Titled, Published]
    found = facts(chat, *kinds)
    assert list(map(type, found)) == kinds and found[-2:] == [Titled("Ledger"), Published("a")]


def test_nested_instructions_add_to_the_earlier_ones(facts):
    chat = attach(attach(attach(Chat(), type="instructions"), type="nested_memory"), type="other")
    assert [fact.replaces_earlier for fact in facts(chat, InstructionsLoaded)] == [True, False]


def test_a_folder_or_branch_is_noted_when_it_changes(facts):
    chat = Chat("/a", "main").user("a").say("b")
    for chat.cwd, chat.branch in (("", ""), ("/b", "main"), ("/b", "topic")):
        chat.say("c")
    assert facts(chat, Moved, BranchSeen) == [("/a",), ("main",), ("/b",), ("topic",)]
    assert facts(Chat("/a").user("a"), Moved) == [("/a",)]


def test_a_result_finds_its_call_among_two_hundred_open_ones(facts):
    chat = Chat()
    for number in range(201):
        chat.begin_call("Edit", {"file_path": f"/{number}"})
    chat.user([{"type": "tool_result", "tool_use_id": f"toolu_{number}"} for number in (0, 1, 200, 200)])
    assert [edit.path for edit in facts(chat, FileEdited)] == ["/1", "/200"]


# Rewinds


def test_a_rewind_drops_all_from_the_replaced_prompt_on_and_nothing_before(facts, said):
    chat = Chat().turn("a", "A").turn("b", "B").turn("c", "C").row("custom-title", customTitle="Ledger").say("C")
    rewind(chat, "row-2").turn("d", "D")
    assert said(chat) == ["t1 prompt: a", "t2 prompt: d"]
    assert [fact[0] for fact in facts(chat, Replied, Titled)] == ["A", "Ledger", "D"]
    assert said(rewind(chat, "row-2").user("e")) == ["t1 prompt: a", "t2 prompt: e"]


def test_a_move_that_was_rewound_is_noted_again(facts):
    chat = Chat("/a").turn("a")
    chat.cwd, chat.branch = "/b", "topic"
    assert facts(rewind(chat.turn("b"), "row-2").turn("c"), Moved, BranchSeen)[-2:] == [("/b",), ("topic",)]


@pytest.mark.parametrize("row", ["row-3", "row-4"])
def test_work_that_goes_on_in_a_second_window_was_never_rewound(said, row):
    chat = rewind(Chat().turn("a").turn("b"), "row-2").turn("c")
    assert [line[-1] for line in said(rewind(chat, row).say("More."))] == list("abc")


def test_two_prompts_under_an_unknown_parent_are_both_kept(said):
    chat = Chat().turn("a").user("b", parentUuid="gone").user("c", parentUuid="gone")
    assert [line[-1] for line in said(chat)] == list("abc")


def test_only_a_later_prompt_with_no_parent_is_a_restart(facts):
    chat = Chat().turn("a").turn("b").queue("enqueue", "c").queue("dequeue").say("Yes.")
    assert facts(chat, Restarted) == []
    assert len(facts(rewind(chat, None).turn("d"), Restarted)) == 1


# Lines


def test_two_rows_on_a_line_both_count_and_only_a_finished_line_can_be_damaged(facts):
    first, second, third = (row + b"\n" for row in Chat().user("a").user("b").user("c").data().splitlines())
    data = b"\xef\xbb\xbf" + first[:-1] + second + b"\r\n[1]\n{oops\n" + third + third[:30]
    assert [fact[0] for fact in facts(data, Said, LineLost)] == ["a", "b", "damaged", "damaged", "c"]
    assert [fact[0] for fact in facts(first + second[:-1], Said, LineLost)] == ["a", "b"]


def test_a_row_with_a_bulky_end_keeps_its_id_and_any_row_after_it_on_its_line(facts, said):
    chat = Chat().user("a").edit("a.py", result={"filePath": "a.py", "originalFile": "x" * 5_000}).user("b")
    assert said(rewind(chat, "row-3").user("c")) == ["t1 prompt: a", "t2 prompt: c"]
    lines = chat.data().splitlines(keepends=True)
    joined = b"".join([*lines[:2], lines[2].rstrip(), lines[3]])
    assert [fact[0] for fact in facts(joined, Said, FileEdited, LineLost)] == ["a", "/srv/shop/a.py", "b"]
