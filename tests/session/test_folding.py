"""What a session holds after each kind of fact."""

import json

import pytest

from uncompact import (
    Answered,
    Called,
    Committed,
    Compacted,
    Event,
    FileDeleted,
    FileEdited,
    FileOpened,
    HandedOver,
    HistoryRewritten,
    InstructionsLoaded,
    Interrupted,
    JobEnded,
    JobStarted,
    LineLost,
    Moved,
    PlanChanged,
    ProgramMissing,
    Published,
    Ran,
    Refused,
    Replied,
    Reported,
    Restarted,
    Said,
    Session,
    Spawned,
    StashChanged,
    Titled,
    Todo,
    TodosChanged,
    TurnBegan,
    TurnEnded,
    Woken,
)

FIRST, SECOND = Said("Port the export job."), Said("Now port the mailer.")
DONE, EDIT = Replied("Done.", True), FileEdited("/a.py")


def fold(*facts, into=None):
    """A session of these facts, in which each prompt begins a turn."""
    session = into or Session()
    events, turn = [], session.turns
    for at, fact in enumerate(facts, session.at + 1):
        turn += isinstance(fact, HandedOver) or (isinstance(fact, Said) and fact.how in ("prompt", "command"))
        events.append(Event(at, turn, fact))
    return session.fold(events)


def messages(*facts):
    return list(fold(*facts).talk.messages.values())


def commit(name, **options):
    return Committed(str(name), "Subject", "main", **options)


def worked(line):
    return Ran(line, False, 0)


def test_a_new_session_has_nothing_to_tell():
    session = Session()
    assert (session.is_empty, session.state, session.talk.goal, session.talk.task) == (True, "finished", None, None)
    assert not any([session.turns, session.compactions, session.has_replied, session.keeps_prompts])
    assert not any([session.starts_late, session.link_lost, session.shell_wrote, session.committed_at])


def test_words_an_order_or_an_edit_make_a_session_worth_a_brief():
    facts = [FIRST, Woken("a lead", "Port it."), EDIT, Woken("a hook"), DONE, Said("\u200b")]
    assert [fold(fact).is_empty for fact in facts] == [False] * 3 + [True] * 3


def test_a_session_that_was_saved_goes_on_as_if_it_had_not_been():
    before = [Woken("a lead", "Go."), FIRST, DONE, SECOND, DONE, worked("make"), Reported("a", "b"), commit(1), EDIT]
    before += [Woken("a hook"), PlanChanged("draft", "- a"), JobStarted("j", "shell", "make"), Published("a")]
    before += [TodosChanged([Todo("1", "a", "pending")], True)]

    def stored(session):
        return json.loads(json.dumps(session.save()))

    resumed = Session.restore(stored(fold(*before)))
    assert stored(resumed) == stored(fold(*before))
    assert [resumed.woken.source, resumed.first_order.text, resumed.plan.state] == ["a hook", "Go.", "draft"]
    assert [resumed.commits[0].id, resumed.steps.report.text, resumed.steps.runs[0].line] == ["1", "b", "make"]
    assert stored(fold(DONE, commit(2), into=resumed)) == stored(fold(*before, DONE, commit(2)))


# Requests


def test_the_task_is_the_newest_prompt_that_says_enough():
    enough = [
        Said("fix the tests"),
        Said("/fix it", "command"),
        Said("look", attached=["image"]),
        Said("请把导出任务改成队列"),
    ]
    little = [
        Said("fix it"),
        Said("Yes. Go."),
        Said("yes please go ahead"),
        Said("/fix", "command"),
        Said("请继续做下去"),
    ]
    little += [Said("Port the mailer too.", "mid-turn")]
    assert [said for said in enough + little if fold(FIRST, DONE, said).talk.task.turn == 2] == enough


def test_a_bare_command_becomes_the_task_when_it_leads_to_a_call():
    cases = [(Said("/fix", "command"), Called()), (Said("/fix", "command"), DONE), (Said("go on"), Called())]
    assert [fold(FIRST, DONE, *case).talk.task.turn for case in cases] == [2, 1, 1]


def test_the_goal_is_the_first_request_that_was_answered():
    hello = Said("hello")
    cases = [
        (FIRST, DONE, SECOND, DONE),
        (FIRST, SECOND, DONE),
        (hello, DONE, FIRST, DONE, SECOND),
        (hello, Called(), FIRST, DONE),
        (FIRST, DONE, Restarted(), SECOND, DONE, FIRST),
        (FIRST, DONE, Restarted(), hello),
        (FIRST, DONE, HandedOver("# Plan"), DONE, SECOND),
    ]
    assert [fold(*case).talk.goal.turn for case in cases] == [1, 2, 2, 1, 2, 2, 2]


def test_a_plan_that_was_handed_over_is_a_new_request_and_holds_no_rule():
    session = fold(FIRST, worked("make"), DONE, HandedOver("# Queue\n## Steps\nNever block."))
    assert [(sentence.text, sentence.kind) for sentence in session.talk.task.sentences] == [("Queue: Never block.", "")]
    assert (session.state, session.plan.state, session.steps.runs) == ("working", "approved", [])


def test_only_a_short_prompt_that_follows_a_reply_is_an_answer_to_it():
    asked, short = Replied("**Redis** or not?", True), Said("the first of them")
    cases = [
        (asked, short),
        (asked._replace(ends_turn=False), short),
        (asked, Said("the very first of them")),
        (asked, short._replace(came_early=True)),
        (asked, short._replace(how="mid-turn")),
        (asked, Called(), short),
        (short,),
    ]
    assert [messages(*case)[-1].about for case in cases] == ["Redis or not?"] * 2 + [""] * 5


def test_a_rule_that_only_repeats_the_models_reply_is_not_the_users_whole_sentence():
    rule = "Never push to main"
    whole = [messages(Replied(reply, True), Said(f"{rule}."))[0].sentences[0].whole for reply in ("Hi", f"{rule}, ok")]
    assert whole == [True, False]


def test_a_refusal_keeps_how_it_came_and_an_answer_its_question():
    found = messages(
        Refused("", "Bash", "make"),
        Refused("Slow.", "Bash", "make", while_running=True),
        Refused("Big.", "ExitPlanMode", ""),
        Answered("Which?", "Redis"),
        Answered("When?", ""),
    )
    assert [(message.how, message.text, message.target or message.about) for message in found] == [
        ("refused", "", "make"),
        ("stopped", "Slow.", "make"),
        ("plan refused", "Big.", ""),
        ("answer", "Redis", "Which?"),
    ]


def test_work_is_credited_only_to_a_prompt_that_had_its_turn_to_itself():
    credited = [(), (Refused("", "Bash", "ls"),), (Answered("Which?", "Redis"),)]
    shared = [(Said("Wait.", "mid-turn"),), (Refused("No.", "Bash", "ls"),), (Spawned(),)]

    def credit(*facts):
        first = messages(FIRST, *facts)[0]
        return first.edited, first.commit

    assert [credit(EDIT, commit(1), *case, commit(2)) for case in credited] == [(True, "2")] * 3
    assert [credit(EDIT, commit(1), *case, EDIT, commit(2)) for case in shared] == [(False, "")] * 3
    assert credit(EDIT, Woken("a hook"), commit(2)) == credit(FileDeleted("/a.py")) == (True, "")
    assert credit(FileEdited("/a.py", by_another=True), commit(1, by_another=True)) == (False, "")


def test_only_the_prompt_that_was_interrupted_is_marked():
    assert [message.interrupted for message in messages(Interrupted(), FIRST, SECOND, Interrupted())] == [False, True]


def test_a_long_message_keeps_150_sentences_with_both_its_ends_and_can_be_had_whole():
    sentences = [f"What is item {number}?" for number in range(200)]
    sentences[100] = "Never push to main."
    talk = fold(Said(" ".join(sentences))).talk
    kept = [sentence.text for sentence in talk.task.sentences]
    assert kept[:15] + kept[-15:] == sentences[:15] + sentences[-15:] and sentences[100] in kept
    assert len(kept) - kept.count("…") == 150 and "… …" not in " ".join(kept)
    assert [sentence.text for sentence in talk.list_whole_messages()[0].sentences] == sentences
    assert talk.task.size == sum(map(len, sentences))


def test_of_a_long_session_the_goal_the_rules_and_the_newest_thirty_messages_stay_whole():
    chores = [Said(" ".join(f"What is item {turn}x{number}?" for number in range(10))) for turn in range(89)]
    rule = Said("What is the ledger? Never edit it. What is a cent?")
    talk = fold(Said("What? Why? How so?"), DONE, rule, *chores, Said("What? " * 40)).talk
    kept = list(talk.messages.values())
    assert kept[0].text == "What? Why? How so?" and kept[1].text.startswith("What is the ledger? Never edit it.")
    assert [message.text for message in kept[-30:-1]] == [chore.text for chore in chores[-29:]]
    assert 500 <= sum(sentence.text != "…" for message in kept[1:-30] for sentence in message.sentences) <= 502
    assert talk.dropped_messages == 92 - len(kept) > 0
    assert [message.text for message in talk.list_whole_messages()[1:-1]] == [said.text for said in (rule, *chores)]


# Where the model stands


@pytest.mark.parametrize(
    ("facts", "state"),
    [
        ([], "working"),
        ([DONE], "finished"),
        ([Replied("Done.", False)], "working"),
        ([Replied("Done.", False), TurnEnded()], "finished"),
        ([Called(), TurnEnded()], "working"),
        ([Called("Which?")], "waiting"),
        ([DONE, Replied("Done.\nShall I push?", True)], "waiting"),
        ([Replied("Shall I push?", False)], "working"),
        ([Replied("Why?\nIt was the cache.", True)], "finished"),
        ([Replied("I used `a ? b : c` there.", True)], "finished"),
        ([Replied("Run `make` now?", True)], "waiting"),
        ([DONE, Interrupted()], "working"),
        ([DONE, Woken("a hook")], "working"),
    ],
)
def test_a_session_is_finished_only_after_a_last_reply_that_asks_nothing(facts, state):
    assert fold(FIRST, *facts).state == state


def test_only_the_first_order_of_a_session_with_no_prompt_stands_for_its_request():
    first, second = Woken("a lead", "Port it."), Woken("a lead", "Test it.")
    assert fold(Woken("a hook"), first, second).first_order.text == "Port it."
    assert fold(FIRST, first).first_order is fold(first, FIRST).woken is None


def test_a_subagent_starts_with_none_of_the_main_agents_work():
    work = [EDIT, commit(1), HistoryRewritten(), StashChanged("pushed"), Published("a"), worked("make"), DONE]
    work += [TodosChanged([Todo("1", "a", "pending")], True), PlanChanged("draft", "- a"), JobStarted("j", "agent", "")]
    own = fold(FIRST, *work, Spawned(), Woken("the main agent", "Test it."))
    assert not any([own.edits, own.commits, own.past_commits, own.stashes, own.links, own.habits, own.todos, own.jobs])
    assert not any([own.plan.steps, own.steps.runs, own.steps.replies])
    assert fold(FIRST, *work, Woken("a hook")).todos


def test_a_later_file_of_a_chain_keeps_the_words_but_not_the_title_or_the_jobs():
    earlier = [FileOpened("a"), FIRST, DONE, Titled("Ledger"), JobStarted("j", "shell", "make")]
    session = fold(*earlier, FileOpened("b", keeps_prompts=True))
    assert (session.title, session.jobs, session.has_replied, session.keeps_prompts) == ("", {}, False, True)
    assert session.turns_before == {"a": 0, "b": 1}
    assert fold(DONE).has_replied and fold(Called()).has_replied


def test_a_session_counts_its_times_folders_compactions_and_lost_lines():
    lost = [LineLost("damaged"), LineLost("oversize"), LineLost("damaged")]
    session = fold(TurnBegan("1"), Moved("/a"), FIRST, Compacted(), TurnBegan("2"), Moved("/b"), Compacted(), *lost)
    assert (session.began, session.prompted, session.first_folder, session.folder) == ("1", "2", "/a", "/b")
    assert (session.compactions, session.lost_lines) == (2, {"damaged": 2, "oversize": 1})
    assert not session.starts_late and fold(Compacted(), FIRST, Compacted()).starts_late


def test_instructions_replace_or_add_to_the_earlier_ones():
    loads = [InstructionsLoaded("t", offset, replaces) for offset, replaces in enumerate([False, True, False])]
    assert fold(*loads).instruction_rows == [("t", 1), ("t", 2)]


# Commands


def test_commands_outlast_a_prompt_only_if_it_says_to_go_on_with_unfinished_work():
    cases = [(Interrupted(), Said("go on")), (DONE, Said("go on")), (Interrupted(), SECOND)]
    assert [len(fold(FIRST, worked("make"), *case).steps.runs) for case in cases] == [1, 0, 0]
    assert [len(fold(*case, into=fold(FIRST, worked("make"))).steps.runs) for case in cases] == [1, 0, 0]


def test_the_six_newest_commands_are_kept_in_order_across_scans():
    runs = [worked(f"make {number}") for number in range(9)]
    for session in (fold(*runs, worked("ls")), fold(*runs[7:], into=fold(*runs[:7]))):
        assert [run.line for run in session.steps.runs] == [run.line for run in runs[3:]]


def test_the_reply_before_a_prompt_is_the_last_of_the_turn_before():
    replies = [Replied(text, False) for text in "abc"]
    steps = fold(FIRST, *replies, Reported("survey", "Found."), SECOND).steps
    assert (steps.reply_before.text, steps.replies, steps.report) == ("c", [], None)
    assert fold(FIRST, *replies, SECOND, FIRST).steps.reply_before is None


def test_a_command_with_no_proven_status_is_told_by_its_output():
    cases = {
        Ran("make", True, None, "", last_line="a b"): ("failed", ""),
        Ran("make | tail", True, 2, "Oops"): ("exit 2", "Oops"),
        Ran("make | tail", False, 0, "3 passed", last_line="a b"): ("", "3 passed"),
        Ran("make | tail", False, 0, last_line="a b"): ("", "a b"),
        Ran("make | tail", False, 0, last_line=""): ("printed nothing", ""),
        Ran("make", False, None): ("", ""),
    }
    assert [(run.outcome, run.output) for run in fold(*cases).steps.runs] == list(cases.values())


def test_a_command_is_a_habit_once_it_has_worked_three_times_since_it_failed():
    def habits(*runs):
        return [(habit.line, habit.times) for habit in fold(*runs).habits.values() if habit.line]

    make = worked("cd api && make")
    assert [habits(*[make] * times) for times in (2, 3, 4)] == [[], [(make.line, 3)], [(make.line, 4)]]
    assert habits(make, make, make, Ran(make.line, True, 1), make, make) == []
    lines = ["x" * 200, "x" * 201, "make | tail", "git push", "ls && rm a", "make \\\n all"]
    assert habits(*map(worked, lines * 3)) == [("x" * 200, 3)]
    assert habits(make, make, make, *(worked(f"job{number}") for number in range(310))) == [(make.line, 3)]


def test_a_program_is_missing_until_a_line_that_names_it_works():
    lines = [worked("apt install jq"), worked("jq ."), Ran("jq .", True, 1), worked("jquery")]
    assert [list(fold(ProgramMissing("jq"), ran).missing_programs) for ran in lines] == [[], [], ["jq"], ["jq"]]


def test_a_session_knows_whether_a_command_may_have_written_or_committed():
    assert [fold(worked(line), worked("ls")).shell_wrote for line in ("make", "ls")] == [True, False]
    runs = [worked("git commit -q"), Ran("git commit", True, 1), worked("git add ."), worked("hg commit")]
    assert [bool(fold(run).committed_at) for run in runs] == [True, False, False, False]


# The work


def test_the_500_newest_edited_files_are_kept_less_those_that_were_deleted():
    edits = [FileEdited(f"/{number}") for number in range(501)]
    session = fold(*edits, edits[1], FileDeleted("/2"))
    assert list(session.edits) == [edit.path for edit in (*edits[3:], edits[1])]


def test_commits_stand_until_they_are_amended_or_rewritten():
    def standing(*facts):
        session = fold(*facts)
        return [int(found.id) for found in session.commits[session.past_commits :]]

    assert standing(commit(1), commit(2), commit(3, amends=True)) == [1, 3]
    assert standing(commit(1), commit(2), HistoryRewritten(), commit(3)) == [3]
    assert standing(commit(1), commit(2), HistoryRewritten(), commit(3, amends=True)) == [3]
    assert standing(*map(commit, range(32))) == list(range(2, 32))
    assert standing(*map(commit, range(30)), HistoryRewritten(), commit(30), commit(31)) == [30, 31]


def test_a_pop_takes_the_newest_stash_and_a_clear_takes_all():
    push, pop, clear = map(StashChanged, ("pushed", "dropped", "cleared"))
    assert fold(pop, FIRST, push, SECOND, push, pop).stashes == [1]
    assert fold(push, push, clear).stashes == []


def test_a_link_keeps_how_it_was_made_when_the_client_notes_it_too():
    made, noted = Published("a", "gh pr create"), Published("a")
    hows = [fold(*facts).links["a"].how for facts in ([made, noted], [noted, made], [noted])]
    assert hows == [made.how, made.how, ""]


def test_an_update_of_a_todo_changes_only_what_it_names():
    listed = TodosChanged([Todo(name, name, "pending") for name in "abc"], True)
    updates = [Todo("a", "", "in_progress"), Todo("b", "new", ""), Todo("c", "", "completed"), Todo("d", "", "pending")]
    session = fold(FIRST, listed, SECOND, TodosChanged(updates, False))
    assert (session.open_todos, session.todos_turn) == ([("a", "a", "in_progress"), ("b", "new", "pending")], 2)
    assert fold(listed, TodosChanged([], True)).open_todos == []


def test_of_very_many_todos_the_newest_open_ones_stay():
    added = [TodosChanged([Todo(str(number), "a", "pending")], False) for number in range(401)]
    assert [todo.id for todo in fold(*added).open_todos] == list(map(str, range(201, 401)))


def test_a_shell_job_that_ends_with_a_result_becomes_a_step():
    def after(kind, status):
        session = fold(JobStarted("j", kind, "make"), JobEnded("j", status, "Out"))
        assert not session.jobs
        return [(run.outcome, run.output) for run in session.steps.runs]

    assert (after("shell", "completed"), after("shell", "failed")) == ([("", "Out")], [("failed", "Out")])
    assert after("shell", "stopped") == after("agent", "completed") == []


def test_a_shell_job_or_an_agent_can_have_ended_before_its_start_is_recorded():
    started = [JobStarted("a", "shell", "make"), JobStarted("b", "agent", "port"), JobStarted("c", "teammate", "")]
    assert list(fold(*(JobEnded(job.id, "completed") for job in started), *started).jobs) == ["c"]


def test_the_end_of_a_team_ends_only_teammates_and_a_prompt_only_the_wake_up():
    started = [JobStarted("ann", "teammate", ""), JobStarted("a", "agent", ""), JobStarted("wake-up", "scheduled", "")]
    assert list(fold(*started, JobEnded("team", "stopped")).jobs) == ["a", "wake-up"]
    assert list(fold(*started, FIRST).jobs) == ["ann", "a"]


def test_a_plan_keeps_its_file_and_steps_until_a_new_one_follows_its_approval():
    draft, approval = PlanChanged("draft", "- Copy", "/plan.md"), PlanChanged("approved")
    for later in ([approval], [approval, approval], [PlanChanged("draft")]):
        plan = fold(draft, *later).plan
        assert (plan.state, plan.path, plan.steps) == (later[-1].state, "/plan.md", "Copy")
    assert fold(draft, approval, PlanChanged("draft", "- Test")).plan.path == ""


@pytest.mark.parametrize(
    ("plan", "outline"),
    [
        ("# Queue\n## Why\n## Step 1 Copy\n1. no\n## 2 Switch", "Queue; Step 1 Copy; 2 Switch"),
        ("# Queue\n- no\n1. Copy\n2. Switch\n## Verification\n1. no", "Queue; 1. Copy; 2. Switch"),
        ("Intro\n# Steps\n- **Copy**\n  - no\n```\n- no\n```\n- Switch", "Copy; Switch"),
        ("# Queue\n---\n## Why\n1 copy\nThen switch", "Queue; 1 copy; Then switch"),
    ],
)
def test_a_plan_is_outlined_by_its_title_and_its_steps(plan, outline):
    assert fold(PlanChanged("draft", plan)).plan.steps == outline
