"""Which of Claude Code's rows begin a turn, when a queued message counts, and what a rewind takes back."""

import pytest
from support.briefs import record, steps
from support.events import spoken
from support.rows import Chat, opened

FIRST, RULE = "Replace the cron jobs with a proper queue.", "Never drop the audit table."


@pytest.fixture
def letters(machine):
    """The last letter of each thing that was said."""
    return lambda chat: "".join(line[-1] for line in spoken(machine, chat))


def test_a_prompt_that_a_plugin_writes_again_counts_once_but_one_typed_again_twice(letters):
    chat = Chat().user("a", timestamp="1").user("a", timestamp="1", rowSource="plugin").user("a", timestamp="1")
    chat.user("a", timestamp="2", rowSource="plugin").user("c").user("c", rowSource="plugin")
    assert letters(chat) == "aaacc"


def test_a_hook_that_stops_a_prompt_takes_back_that_prompt_alone(machine):
    stop = "Operation stopped by hook: no"
    assert spoken(machine, Chat().turn("a").user("b").user(stop).user("c")) == ["t1 prompt: a", "t3 prompt: c"]
    assert spoken(machine, Chat().turn("a").user(stop)) == ["t1 prompt: a"]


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
def test_a_slash_command_begins_a_turn_only_if_it_asks_the_model_for_work(machine, name):
    build, expected = COMMANDS[name]
    assert spoken(machine, build(Chat())) == expected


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
    "a shell command": (lambda: queued().attach(type="queued_command", prompt="ls", commandMode="bash"), []),
    "removed, then attached": (lambda: queued("a").queue("remove").interject("a").queue("remove"), ["t1 mid-turn: a"]),
    "blocked": (lambda: queued().blocked("a").say("Yes."), []),
}


@pytest.mark.parametrize("name", QUEUES)
def test_a_queued_message_counts_once_and_only_when_it_was_delivered(machine, name):
    build, expected = QUEUES[name]
    assert spoken(machine, build()) == ["t1 prompt: first", *expected]


def test_a_queue_row_that_is_repeated_counts_once_unless_it_has_no_time(letters):
    chat = queued("a")
    chat.rows += [chat.rows[-1], *[{"type": "queue-operation", "operation": "enqueue", "content": "b"}] * 2]
    chat.queue("remove").rows += chat.rows[-1:] * 3
    assert letters(chat)[1:] == "abb"


@pytest.mark.parametrize("text", ["!make seed", "make seed"])
@pytest.mark.parametrize("operation", ["remove", "dequeue"])
def test_a_queued_command_of_the_users_is_a_command_and_no_message(machine, text, operation):
    chat = queued(text).queue(operation).bang("make seed", "done")
    assert spoken(machine, chat) == ["t1 prompt: first"] and steps(machine.brief(chat)) == ["the user ran `make seed`"]


# Rewinds


def test_a_rewind_drops_the_abandoned_turns_and_all_that_came_of_them(machine):
    chat = opened().todos(Pick_a_broker="pending")
    fork = chat.tip
    chat.turn(RULE).edit("gone.py").todos(Pick_a_broker="completed").filler(2)
    preview = machine.preview(chat.rewind(fork).turn("Try the mailer job instead."))
    assert (preview["rules"], preview["edited_files"]) == ([], [])
    assert preview["todos"] == [{"text": "Pick a broker", "status": "pending"}]
    assert record(preview["text"])[-1] == 't2 "Try the mailer job instead."'


def test_rewinds_may_nest_and_repeat(machine):
    chat = Chat().turn("a").turn("b").rewind("row-4").turn("c").rewind("row-4").turn("d")
    assert spoken(machine, chat) == ["t1 prompt: a", "t2 prompt: b", "t3 prompt: d"]
    assert spoken(machine, chat.rewind("row-2").turn("e").rewind("row-2").turn("f")) == ["t1 prompt: a", "t2 prompt: f"]


def test_the_first_prompt_can_be_rewound(machine):
    chat = Chat().attach(type="prompt_snapshot").turn("a").rewind("row-1").turn("b")
    assert spoken(machine, chat) == ["t1 prompt: b"]


def test_a_rewind_to_a_long_result_is_seen(letters):
    chat = Chat().user("a").edit("a.py", result={"filePath": "a.py", "originalFile": "x" * 5_000}).user("b")
    assert letters(chat.rewind("row-3").user("c")) == "ac"


def test_a_rewind_keeps_the_count_of_damaged_lines_and_the_folder(machine):
    chat = opened()
    chat.cwd = "/srv/blog"
    chat.turn("Paint the fence.").rows.append("not a row")
    brief = machine.brief(chat.rewind("row-2").user("Oil the gate.").edit("gate.py"))
    assert "1 line of the transcript" in brief and steps(brief) == ["edited gate.py"]


@pytest.mark.parametrize("parent", ["", "a row that is not on file"])
def test_prompts_with_no_parent_on_file_erase_nothing(machine, parent):
    chat = Chat()
    for prompt in (FIRST, RULE, "Paint the fence."):
        chat.tip = parent
        chat.turn(prompt)
    preview = machine.preview(chat)
    assert (preview["goal"], preview["constraints"], preview["task"]) == (FIRST, [RULE], "Paint the fence.")


def test_words_before_a_second_parentless_prompt_stay_but_may_have_been_taken_back(machine):
    preview = machine.preview(opened().turn(RULE).rewind(None).turn("Paint the fence.").turn("Oil the gate."))
    assert (preview["goal"], preview["task"], preview["constraints"]) == ("Paint the fence.", "Oil the gate.", [])
    assert record(preview["text"])[:2] == [f"t1 (possibly taken back) {FIRST}", f"t2 (possibly taken back) {RULE}"]


@pytest.mark.parametrize("row", ["row-3", "row-5"])
@pytest.mark.parametrize(
    "go_on",
    [lambda chat: chat.turn("d"), lambda chat: chat.say("More."), lambda chat: chat.edit("a").edit("b").say("Done.")],
    ids=["a prompt", "a reply", "work"],
)
def test_a_second_window_erases_nothing_of_the_first(letters, row, go_on):
    chat = Chat().turn("a").user("b").edit("audit.py").rewind("row-2").turn("c")
    assert letters(go_on(chat.rewind(row)))[:3] == "abc"


def test_two_windows_that_take_turns_both_keep_their_words(letters):
    chat, tips = Chat().turn("a"), ["row-2", "row-2"]
    for place, prompt in enumerate("bcdef"):
        tips[place % 2] = chat.rewind(tips[place % 2]).turn(prompt).tip
    assert letters(chat) == "abcdef"


def test_a_clients_command_under_the_same_parent_erases_nothing(letters):
    assert letters(Chat().turn("a").turn("b").rewind("row-2").local("cost")) == "ab"
