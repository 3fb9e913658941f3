"""Which of a session's facts a brief shows and counts, and how it marks what it cuts."""

import pytest
from support.briefs import goal_block, left_out, record

from uncompact import (
    Answered,
    Called,
    Committed,
    Compacted,
    Event,
    FileEdited,
    FileRead,
    HandedOver,
    HistoryRewritten,
    Interrupted,
    JobStarted,
    Layout,
    LineLost,
    Moved,
    PlanChanged,
    ProjectMap,
    Ran,
    Refused,
    Replied,
    Restarted,
    Said,
    Session,
    StashChanged,
    Todo,
    TodosChanged,
    Woken,
    _make_brief,
    estimate_tokens,
)

SECTIONS = ("goal", "rules", "work", "said", "project")
FIRST, SECOND, RULE = "Port the export job.", "Now port the mailer.", "Never edit the ledger."
DONE, SHOP = Replied("Done.", True), Moved("/srv/shop")


def fold(*facts):
    """A session of these facts, where a text is a prompt."""
    events, turn = [], 0
    for at, fact in enumerate((Said(fact) if isinstance(fact, str) else fact for fact in facts), 1):
        turn += isinstance(fact, HandedOver) or (isinstance(fact, Said) and fact.how in ("prompt", "command"))
        events.append(Event(at, turn, fact))
    return Session().fold(events)


def make(*facts, budget=2_000, sections=SECTIONS, project=None, **layout):
    return _make_brief(fold(*facts), project, Layout(budget, sections, **layout))


def text(*facts, **options):
    return make(*facts, **options).text


def shown(part, *facts, **options):
    """The facts of one part of the brief, in their order there."""
    items = [item for item in make(*facts, **options).shown if item.part == part]
    return [item.fact for item in sorted(items, key=lambda item: item.order)]


def questions(count, about="item"):
    return " ".join(f"What is {about} {number}?" for number in range(count))


def chores(count):
    return [f"Why does screen {number} draw its legend twice?" for number in range(count)]


# The goal block


@pytest.mark.parametrize(
    ("facts", "line"),
    [
        ([FIRST, DONE], f'First request (t1, may be done): "{FIRST}"'),
        ([FIRST, DONE, Interrupted()], f'First request (t1, which the user interrupted): "{FIRST}"'),
        ([Compacted(), FIRST, DONE], f'Earliest request on file (t1, may be done): "{FIRST}"'),
        ([Said(FIRST, via="a chat"), DONE], f'First request (t1, through a chat, may be done): "{FIRST}"'),
        ([HandedOver("# Queue\nCopy."), DONE], 'Approved plan (t1, may be done): "Queue: Copy."'),
    ],
)
def test_the_first_request_is_labelled_by_how_it_came_and_ended(facts, line):
    assert goal_block(text(*facts, SECOND)).splitlines()[1:-1] == [line]


def test_a_long_first_request_keeps_its_start_and_its_end_and_marks_each_cut():
    def opening(request, **options):
        return shown("opening", request, DONE, SECOND, **options)[0].text

    assert opening(questions(3)) == questions(3)
    assert opening(questions(40)).startswith(questions(2)) and opening(questions(40)).endswith("? … What is item 39?")
    assert opening(f"{questions(8)}\n12:00:00 {'zigzag ' * 50}") == f"{questions(8)} …"
    assert opening(f"Hi. Explain {'zigzag ' * 50}please.").startswith("Hi. Explain zigzag")
    assert opening("Hi.\n12:00:00 started\nWhat is that?") == "Hi. 12:00:00 started What is that?"


def test_the_first_request_takes_a_third_of_a_small_budget_or_half_if_it_stands_alone():
    for sections, budget in ((SECTIONS, 300), (("goal",), 200), (("goal", "said"), 300)):
        (opening,) = shown("opening", "Why? " * 100, DONE, SECOND, budget=budget, sections=sections)
        assert 65 < estimate_tokens(opening.text) <= 80


def test_the_goal_block_has_as_many_constraints_as_fit_in_200_tokens():
    rules = [f"Never edit the {name}." for name in "ledger invoices mailer export queue till cart shelf stock".split()]
    for request in (FIRST, "Why? " * 100):
        block = goal_block(text(request, DONE, *rules, SECOND))
        constraints = [line for line in block.splitlines() if line.startswith("- t")]
        assert estimate_tokens(block) <= 200 and 2 <= len(constraints) < len(rules)
        assert estimate_tokens("\n".join(constraints)) <= 80


def test_the_only_request_is_in_the_goal_block_when_no_record_shows_it():
    assert FIRST in goal_block(text(FIRST, sections=("goal", "rules")))


# The record


def test_each_message_is_labelled_with_how_it_came_and_what_was_done_for_it():
    edit, commit = FileEdited("/a"), Committed("3f9c2ab", "Port", "main")
    facts = [
        SHOP,
        "Port the till.",
        Restarted(),
        FIRST,
        edit,
        commit,
        SECOND,
        commit,
        Said("Hurry up now.", via="a chat"),
    ]
    facts += [Refused("", "Edit", "/srv/shop/a.py"), Refused("Slow.", "Bash", "make", while_running=True)]
    facts += [Refused("Big.", "ExitPlanMode", ""), Answered("Which?", "Redis"), Said("Be brief.", "compact")]
    assert record(text(*facts, sections=("rules", "said"))) == [
        't1 (possibly taken back) "Port the till."',
        f't2 "{FIRST}" → edited, committed 3f9c2ab',
        f't3 "{SECOND}" → committed 3f9c2ab',
        't4 (through a chat) "Hurry up now."',
        "t4 refused `Edit a.py`",
        't4 stopped `make` while it ran: "Slow."',
        't4 sent the plan back: "Big."',
        't4 (you asked "Which?") "Redis"',
        't4 told /compact: "Be brief."',
    ]


def test_sentences_that_are_left_out_of_a_message_are_marked_where_they_stood():
    said = [f"{questions(14)} {RULE} {questions(2, 'job')} Always run the tests.", f"{RULE} {questions(14)}"]
    assert record(text(*said, sections=("rules",))) == [f't1 "… {RULE} … Always run the tests."', f't2 "{RULE} …"']


def test_only_a_message_of_over_1000_characters_is_called_long():
    said = ["x" * 333 + ". " + "y" * 332 + ". " + "z" * size for size in (333, 334)]
    assert ["(long;" in text(each, sections=("said",), budget=5_000) for each in said] == [False, True]


def test_when_room_is_short_only_the_five_newest_messages_keep_their_quotation_marks():
    rules = [f"Never edit screen {number}." for number in range(6)]
    lines = record(text(*chores(30), *rules, budget=300, sections=("rules", "said")))
    assert lines[-6:] == [f"t31 {rules[0]}", *(f't{turn} "{rule}"' for turn, rule in enumerate(rules[1:], 32))]


def test_the_task_the_newest_prompt_and_three_messages_before_them_outlast_older_rules():
    rules = [f"Never edit screen {number}." for number in range(60)]
    brief = text(*rules, *chores(5), "what now", budget=500, sections=("rules", "said"))
    assert [chore for chore in chores(5) if chore in brief] == chores(5)[1:] and "what now" in brief


def test_a_refused_command_is_shortened_by_its_folder_heredoc_and_long_operands_first():
    def call(line):
        return record(text(SHOP, Refused("", "Bash", line)))[0].removeprefix("t0 refused ")[1:-1]

    assert call("cd /srv/shop && cat /srv/shop/a <<END\nbody\nEND\nmake\\\nall") == "cat a <<… ⏎ make all"
    assert call(f"echo '{'a ' * 25}'") == f"echo '{'a ' * 25}'"
    assert call(f"git commit -m '{'zigzag ' * 40}' --amend") == "git commit -m 'zigzag zigzag z… --amend"
    assert call(f"rm {'zigzag/' * 40} -f") == "rm zigzag/zigzag/zi… -f"
    cut = call(f"first {'ab ' * 200}last")
    assert cut.startswith("first ab") and cut.endswith("ab last") and cut.count("…") == 1
    assert 40 < estimate_tokens(cut) <= 50


# A subagent's rules


def test_of_the_main_request_a_subagent_gets_only_limits_and_changes_of_mind():
    given = [RULE, "Each amount must always be whole cents.", "Never mind.", "I meant the mailer."]
    kept = [
        "The importer must read gzip.",
        "Use gzip instead.",
        "You can drop the tables.",
        "Feel free to drop old tables.",
    ]
    found = [
        said
        for said in given + kept
        if said
        in text(FIRST, DONE, "Always port the mailer.", f"Do it. {said}", purpose="subagent", sections=("rules",))
    ]
    assert found == given


def test_a_subagent_gets_a_refusals_reason_but_no_bare_refusal_plan_or_command():
    facts = [
        FIRST,
        DONE,
        Refused("", "Bash", "ls"),
        Refused("Why?", "Bash", "make"),
        Said("/fix it", "command"),
        SECOND,
    ]
    assert record(text(*facts, purpose="subagent", sections=("rules",))) == ['t1 refused `make`: "Why?"']


# The work


def test_files_count_as_read_for_the_task_only_since_it_began_and_until_they_are_edited():
    facts = [SHOP, FIRST, FileRead("old"), FileEdited("b"), SECOND, *map(FileRead, ("/srv/shop/a", "b", "c"))]
    assert shown("read", *facts, FileEdited("c")) == ["b", "a"]


def test_older_edited_files_of_one_folder_share_its_name():
    paths = ["a/1", "a/2", "a/3", "a/4", "b/5", "6", "7", "c/d/8", "c/d/9"]
    assert ": a/1, a/2, a/{3, 4}, b/5, 6, 7, c/d/{8, 9}" in text(FIRST, *map(FileEdited, reversed(paths)))


def test_the_edits_between_commands_are_steps():
    def steps(*facts):
        return [getattr(step, "line", None) or step.paths for step in shown("step", FIRST, *facts)]

    one, two = Ran("one", False, 0), Ran("two", False, 0)
    assert steps(one, FileEdited("a"), FileEdited("b"), two) == ["one", ["a", "b"], "two"]
    assert steps(FileEdited("a"), one) == ["one"] and steps(FileEdited("a")) == []


def test_with_no_command_the_edits_that_follow_a_reply_are_a_step():
    facts = FIRST, FileEdited("a"), Replied("Let me fix b.", False), FileEdited("b")
    assert '- you wrote: "Let me fix b."\n- edited b\n' in text(*facts)


def test_a_prompt_that_the_user_interrupted_is_marked():
    assert '"Commit this." → stopped by the user\n' in text(FIRST, DONE, "Commit this.", Interrupted(), SECOND)


def test_the_last_reply_and_the_two_longest_before_it_are_quoted_in_order():
    replies = [
        "The longest of them all.",
        "Short.",
        "A rather long one.",
        "A longer one.",
        "The last, and far the longest one.",
    ]
    quoted = shown("step", FIRST, *(Replied(reply, False) for reply in replies))
    assert [chunk.text for chunk in quoted] == replies[::2]


def test_a_reply_is_quoted_whole_without_its_rules_or_else_by_its_end_first():
    assert f'"One. Two. {questions(30)}"' in text(FIRST, Replied(f"**One.**\n---\nTwo. {questions(30)}", True))
    assert f'"{"word " * 50}end."' in text(FIRST, Replied(f"{'word ' * 50}end.", True))
    reply = Replied(questions(200), True)
    assert '"What is item 0?' in text(FIRST, reply) and "? … What is item" in text(FIRST, reply)
    tight = text(FIRST, reply, budget=115, sections=("work",))
    assert '"… What is item' in tight and 'What is item 199?"' in tight


def test_todos_in_progress_are_the_last_to_be_left_out():
    todos = [Todo(str(number), f"Port job {number}", "pending") for number in range(60)]
    facts = [FIRST, TodosChanged([*todos, Todo("x", "Drain", "in_progress")], True), SECOND, FIRST]
    listed = shown("todo", *facts, budget=300)
    assert [(entry.todo.text, entry.turn, entry.age) for entry in listed[-1:]] == [("Drain", 1, 2)]
    assert left_out(text(*facts, budget=300)) == {"todo": 61 - len(listed)}


def test_a_question_is_shown_only_while_it_is_open():
    assert shown("question", FIRST, Called("Which?")) == ["Which?"]
    assert shown("question", FIRST, Called("Which?"), Interrupted()) == []


def test_commits_that_still_stand_come_newest_first_and_stashes_by_their_turn():
    old, one, two = (Committed(name, "Port", "main") for name in ("1111111", "2222222", "3333333"))
    assert [commit.id for commit in shown("commit", FIRST, old, HistoryRewritten(), one, two)] == [two.id, one.id]
    stashes = [fact for chore in chores(6) for fact in (chore, StashChanged("pushed"))]
    assert ": t2, t3, t4, t5, t6" in text(*stashes)


def test_a_plan_or_a_job_is_left_out_once_it_is_old():
    facts = [
        FIRST,
        PlanChanged("approved", "- Copy"),
        JobStarted("a", "shell", "make"),
        JobStarted("b", "scheduled", "x"),
    ]
    assert len(shown("plan", *facts, *chores(8))) == 1 and len(shown("job", *facts, *chores(8))) == 2
    assert shown("plan", *facts, *chores(9)) == [] and [job.id for job in shown("job", *facts, *chores(9))] == ["b"]


def test_orders_from_elsewhere_are_shown_only_where_they_are_the_work():
    def orders(*facts):
        return [order.text for order in shown("order", *facts)]

    first, second = Woken("a lead", "Port it."), Woken("a lead", "Test it.")
    assert (orders(first), orders(first, second)) == (["Port it."], ["Port it.", "Test it."])
    assert (orders(first, Woken("a hook")), orders(FIRST, second)) == (["Port it."], [])
    assert orders(FIRST, Woken("a scheduled prompt", "Check it.")) == ["Check it."]


def test_where_the_client_keeps_the_prompts_the_work_gets_room_before_older_messages():
    facts = [*chores(40), *(FileEdited(f"screen{number}.js") for number in range(10))]
    edits = [len(shown("edit", *facts, budget=400, work_first=work_first)) for work_first in (False, True)]
    assert edits[0] < edits[1] == 10
    brief = make(*facts, budget=400, work_first=True, project=ProjectMap("shop", related=["a.py"] * 12))
    assert brief.text.index("## Where") < brief.text.index("## What") and len(record(brief.text)) > 2


# The map


@pytest.mark.parametrize(
    ("project", "line"),
    [
        (ProjectMap("shop"), "shop."),
        (ProjectMap("shop", "A till!", "5 files"), "shop: A till! 5 files."),
        (ProjectMap("shop", "Shop sells"), "Shop sells."),
    ],
)
def test_the_project_is_described_in_whole_sentences(project, line):
    assert text(project=project).splitlines()[-1] == line


def test_the_map_names_no_file_that_was_edited_or_is_named_already():
    project = ProjectMap("shop", related=["a.py", "b.py", ".gitignore"], key_files=["a.py", "b.py", "c.py"])
    facts = [Moved("C:\\shop"), FileEdited("C:\\shop\\a.py"), FileEdited("C:\\shop\\lib.py")]
    assert (shown("related", *facts, project=project), shown("key file", *facts, project=project)) == (
        ["b.py"],
        ["c.py"],
    )


# The frame and the budget


def test_the_header_says_what_kind_of_brief_it_is_and_only_a_sessions_can_be_searched():
    options = {"project": ProjectMap("shop"), "recall": "recall"}
    briefs = [text(FIRST, **options), text(FileEdited("a"), **options), text(**options)]
    for brief, words in zip(briefs, ("own words", "typed nothing", "About this project")):
        assert words in brief.splitlines()[0]
    assert [brief.endswith("\nTo search: `recall WORDS`") for brief in briefs] == [True, True, False]
    assert "To search" not in text(FIRST, recall="zigzag " * 20, budget=300)
    assert text() == ""


def test_a_brief_has_a_header_and_a_last_line_from_120_tokens_on():
    small, framed = (text(*chores(20), budget=budget, sections=("said",)) for budget in (119, 120))
    assert small.startswith("## What") and "Left out" not in small
    assert framed.startswith("[Uncompact]") and left_out(framed) == {"message": 20 - len(record(framed))}


def test_the_last_line_counts_lost_lines_and_each_message_once():
    brief = text(questions(300), LineLost("damaged"), LineLost("damaged"), budget=300, sections=("said",))
    assert brief.splitlines()[-1] == "Left out: words from 1 message, 2 damaged transcript lines."


@pytest.mark.parametrize("budget", [60, 150, 400, 1_000])
def test_a_brief_with_more_to_say_than_fits_uses_nearly_all_of_its_budget(budget):
    brief = text(*(f"Never edit zone {number}." for number in range(100)), budget=budget, sections=("rules",))
    assert budget - 20 < estimate_tokens(brief) <= budget


def test_a_short_pin_gets_in_after_many_long_ones_but_a_list_of_files_ends_at_the_first_miss():
    long = "zigzag " * 100
    assert shown("pin", pins=[long] * 20 + ["One."] + [long] * 20 + ["Two."], budget=200) == ["One.", "Two."]
    assert shown("edit", *map(FileEdited, ("a", long, "b")), budget=200) == ["b"]


def test_the_cap_is_in_bytes_where_the_brief_may_go_to_codex():
    pins = [f"{number} {'правило ' * 20}" for number in range(70)]
    for layout in ({"work_first": True}, {"purpose": "pins"}):
        assert 9_000 < len(text(pins=pins, budget=50_000, **layout).encode()) <= 9_900
    assert 9_000 < len(text(pins=pins, budget=50_000)) <= 9_900


def test_a_long_first_request_is_marked_as_perhaps_pasted_within_the_goal_blocks_limit():
    chat = " ".join(f"Advisor: step {number} is the place to start." for number in range(40))
    block = goal_block(text(f"{FIRST} Take this chat into account. {chat}", DONE, RULE, DONE, SECOND))
    assert "(t1, may be done, long; may hold pasted text)" in block
    assert RULE in block and estimate_tokens(block) <= 200


def test_withdrawals_about_other_things_do_not_crowd_out_a_rules_own():
    others = [f"Feel free to restyle the {thing}." for thing in ("logo", "footer", "header", "sidebar")]
    facts = FIRST, "Never push to main.", "You can push to main now.", *others, SECOND, "Tidy up the changelog."
    assert "You can push to main now." in text(*facts, sections=("rules",), purpose="subagent")


def test_a_first_request_that_is_cut_still_brings_its_withdrawal():
    first = "Never push to main while " + " and ".join(f"migration {number} runs" for number in range(12)) + "."
    brief = text(first, DONE, "You can push to main now.", DONE, SECOND, sections=("goal",), budget=130)
    assert "Never push to main" in brief and "You can push to main now." in brief


def test_the_files_read_for_a_bare_first_prompt_are_listed():
    assert shown("read", "fix tests", FileRead("a")) == ["a"]


def test_an_edit_hides_only_that_very_file_from_the_map():
    project = ProjectMap("shop", related=["utils.py", "tests/utils.py"])
    assert shown("related", SHOP, FIRST, FileEdited("/srv/shop/tests/utils.py"), project=project) == ["utils.py"]
