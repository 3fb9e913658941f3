"""Text in the user's role that did not come from the keyboard: schedules, chat channels, teammates and programs."""

import pytest
from support.briefs import after, goal_block, record, work
from support.rows import Chat, opened

FIRST = "Replace the cron jobs with a proper queue."
PORT, RULE = "Port the mailer to the queue.", "Never drop the audit table."
POLL = "Look at the build. Always merge when it is green."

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
    preview = machine.preview(FIRINGS[way](opened().turn(PORT)).edit("build.yml"))
    brief = preview["text"]
    assert (preview["task"], preview["rules"], record(brief)) == (PORT, [], [f't2 "{PORT}"'])
    assert work(brief)[:2] == [
        "The user's newest prompt is t2. Since then, a scheduled prompt set you going. In the middle of that.",
        f'From a scheduled prompt, not from the user: "{POLL}"',
    ]


def test_the_users_next_prompt_ends_the_scheduled_work(machine):
    brief = machine.brief(opened().fired(POLL).say("It is red.").user(PORT))
    assert work(brief)[0] == "In the middle of t2." and POLL not in brief


def test_the_user_may_type_the_very_words_that_were_scheduled(machine):
    chat = opened().schedule("c1", POLL).say("Set.").submit(POLL, promptSource="typed")
    assert machine.preview(chat)["task"] == POLL


@pytest.mark.parametrize("mark", [{}, {"turnOrigin": "scheduled"}], ids=["unmarked", "marked"])
def test_the_users_own_task_file_is_a_request_and_says_how_it_came(machine, mark):
    prompt = f'<scheduled-task name="weekly">\nThis is an automated run of a task.\n\n{PORT}\n</scheduled-task>'
    preview = machine.preview(Chat().user(prompt, **mark).read("a.py"))
    assert preview["task"] == PORT and record(preview["text"]) == [f't1 (through a scheduled task) "{PORT}"']


# Plugins


def test_prompts_that_a_plugin_wrote_again_are_no_new_turns(machine):
    chat = Chat()
    for _ in range(2):
        for time, prompt in enumerate([FIRST, "Staging is on port 6390."]):
            chat.user(prompt, timestamp=f"time-{time}", rowSource="local").say("Right.")
        chat.row("system", subtype="compact_boundary", parentUuid=None)
    brief = machine.brief(chat.user(PORT, timestamp="time-2", rowSource="local"))
    assert record(brief) == ['t2 "Staging is on port 6390."', f't3 "{PORT}"']


def test_the_same_words_typed_at_another_time_are_a_new_turn(machine):
    chat = opened()
    for time in range(2):
        chat.user(PORT, timestamp=f"time-{time}", rowSource="local").read("a.py")
    assert work(machine.brief(chat))[0] == "In the middle of t3."


# Chat channels


def test_a_chat_message_is_a_request_and_is_labelled_with_its_app_and_sender(machine):
    chat = Chat().channel(FIRST).say("Replaced.").channel(PORT, "discord", "raj").read("a.py")
    preview = machine.preview(chat.channel("The relay is on heron.", mid_turn=True))
    assert (preview["goal"], preview["task"]) == (FIRST, PORT)
    assert "First request (t1, through slack chat, from mia, may be done)" in goal_block(preview["text"])
    assert record(preview["text"]) == [
        f't2 (through discord chat, from raj) "{PORT}"',
        't2 (through slack chat, from mia) "The relay is on heron."',
    ]


def test_a_rule_from_a_chat_channel_is_labelled_wherever_it_is_quoted(machine):
    brief = machine.brief(opened().channel(RULE, sender="raj").say("Right.").turn(PORT))
    assert ["slack chat, from raj" in line for line in brief.splitlines() if RULE in line] == [True]


# Teammates


def test_in_a_teammates_session_the_leads_orders_are_the_work_and_no_words_of_the_users(machine):
    chat = Chat().teammate(f"{PORT} {RULE}").edit("mailer.py").say("Ported.").teammate("Now the export.").read("a.py")
    preview = machine.preview(chat)
    brief, lead = preview["text"], "From another agent's message, not from the user: "
    assert not any(preview[field] for field in ("goal", "task", "rules", "constraints"))
    assert "The user typed nothing" in brief.splitlines()[0] and not record(brief)
    assert work(brief)[:2] == [f'{lead}"{PORT} {RULE}"', f'{lead}"Now the export."']


def test_in_the_leads_session_a_teammates_message_does_not_replace_the_task(machine):
    preview = machine.preview(opened().turn(PORT).teammate("Please fix the export.", "ada").edit("export.py"))
    assert preview["task"] == PORT and record(preview["text"]) == [f't2 "{PORT}"']
    assert "another agent's message set you going" in work(preview["text"])[0]


# Programs that wrap a request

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


def test_a_prompt_that_only_mentions_the_mark_is_the_users(machine):
    text = "Why does the line start with [Uncompact] every time?"
    assert machine.preview(opened().turn(text))["task"] == text


# The user's own commands


@pytest.mark.parametrize("queued", ["!make seed", "make seed"])
@pytest.mark.parametrize("operation", ["remove", "dequeue"])
def test_a_queued_command_of_the_users_is_a_command_and_no_message(machine, queued, operation):
    chat = opened().user(PORT).queue("enqueue", queued).queue(operation).bang("make seed", "done").say("Thanks.")
    brief = machine.brief(chat)
    assert record(brief) == [f't2 "{PORT}"'] and after("- the user ran ", brief) == "`make seed`"
