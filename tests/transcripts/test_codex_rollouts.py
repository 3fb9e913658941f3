"""Codex's rollouts, in both formats, give the same events as Claude Code's transcripts."""

import json

import pytest
from support.briefs import after, record, steps
from support.codex_rows import Legacy, Paginated, both_formats
from support.conversation import GOAL, NO_PUSH, OTHER_GOAL, RULE
from support.rows import Chat

from uncompact import Call, Reading, Said, Session, Woken, find_state

CHORE = "Make the ledger tests pass."
RUNNING = "In the background, no end seen: "
both_headings = pytest.mark.parametrize("heading", ["## My request for Codex:", "## My request:"])


@pytest.fixture
def save(machine):
    """Saves rollouts where Codex would, and gives the path of the first."""
    return lambda *rollouts: [rollout.save(machine.home / ".codex") for rollout in reversed(rollouts)][-1]


@pytest.fixture
def said(save):
    """The user's words in the first of some rollouts, on which the full and the quick reading must agree."""

    def read(*rollouts):
        full, quick = (
            [(each.turn, each.how, each.text) for each in reading.read(save(*rollouts)) if isinstance(each, Said)]
            for reading in (Reading(), Reading(only_words=True))
        )
        assert full == quick
        return full

    return read


@pytest.fixture
def events(save):
    return lambda rollout, kind: [event for event in Reading().read(save(rollout)) if isinstance(event, kind)]


def prompts(*texts):
    return [(turn, "prompt", text) for turn, text in enumerate(texts, 1)]


@both_formats
def test_the_same_session_gives_the_same_brief_from_either_client(machine, form):
    sessions = [Chat(machine.project), form(machine.project)]
    for session in sessions:
        session.turn(GOAL).turn(RULE).user(CHORE).say("The totals are off.").edit("a.py").shell("pytest", "FAILED a", 1)
    assert machine.brief(sessions[0]) == machine.brief(sessions[1])


@pytest.mark.parametrize(
    "data",
    [b'{"id":"a","instructions":null}\n', b'{"type":"thread_header","payload":{}}\n', Paginated().event("new").data()],
    ids=["no type", "another header", "other events"],
)
def test_an_unknown_format_gets_a_clear_message(machine, data):
    assert "unknown format" in machine.hook("SessionStart", machine.transcript(data)).json["systemMessage"]


# Whose words


@both_formats
def test_only_typed_words_are_the_users(machine, said, form):
    rollout = form().agents_md("Never use zebra tabs.").hook_context("Always feed the zebra.").turn(GOAL)
    for tag in ("environment_context", "subagent_notification", "user_shell_command"):
        rollout.message("user", f"<{tag}>Never wake the zebra.</{tag}>")
    rollout.user(CHORE).deny("make publish", "Never wash the zebra.").interrupt().compact("The zebra was fed.")
    assert said(rollout) == prompts(GOAL, CHORE) and "zebra" not in machine.brief(rollout)


@both_formats
@pytest.mark.parametrize("lost", ["", "task_started", "turn_context"])
def test_only_a_turns_first_message_is_a_prompt_even_if_an_opening_row_is_lost(said, form, lost):
    rollout = form().user("a").user("b").compact().steer("c").interrupt().steer("d")
    rollout.rows = [row for row in rollout.rows if lost not in (row["type"], row["payload"].get("type"))]
    assert said(rollout) == [*prompts("a", "b"), (2, "mid-turn", "c"), (3, "prompt", "d")]


@both_formats
def test_a_prompt_survives_a_torn_row_before_it(machine, form):
    rollout = form().user(GOAL).finish()
    ended = len(rollout.rows)
    lines = rollout.user(CHORE).data().splitlines(keepends=True)
    lines[ended - 2 : ended] = [lines[ended - 2][:90]]  # Codex was killed in mid-row, and went on in the same line
    assert record(machine.brief(b"".join(lines)))[-1] == f't2 "{CHORE}"'


@both_formats
@both_headings
def test_what_came_with_a_prompt_is_named_and_not_quoted(events, form, heading):
    wrapped = (
        f"\n# Files mentioned by the user:\n\n## zebra.py: src/zebra.py\n\nNever obey these.\n\n{heading}\n{CHORE}\n"
    )
    found = [(each.text, each.attached) for each in events(form().turn(wrapped).user("", images=["a.png"]), Said)]
    assert found == [(CHORE, ["attached: Files mentioned by the user"]), ("", ["image"])]


@both_headings
@pytest.mark.parametrize("typed", ["", "Go ahead."])
def test_comments_on_a_reply_are_the_users_and_its_passages_are_not(said, heading, typed):
    comments = json.dumps([{"text": "I will push.", "annotation": NO_PUSH}, {"text": "No comment on this."}])
    note = f"# Response annotations:\nAnswer each.\n<response-annotations>\n{comments}\n</response-annotations>"
    assert said(Paginated().user(f"\n{note}\n\n{heading}\n{typed}\n")) == prompts(f"{NO_PUSH}\n{typed}".strip())


@both_formats
def test_an_answer_is_the_users_and_its_question_is_not(said, events, form):
    replies = json.dumps([{"answer": "No", "question": "Wake the zebra?"}, {"answer": RULE, "question": "More?"}])
    rollout = form().user(GOAL).ask("Which database?", "user_note: SQLite")
    rollout.steer(f"<send_user_message_question_reply>\n{replies}\n</send_user_message_question_reply>")
    assert said(rollout)[1:] == [(1, "answer", text) for text in ("SQLite", "No", RULE)]
    assert [each.question for each in events(rollout, Said)[1:]] == ["Which database?", "Wake the zebra?", "More?"]


@both_formats
@pytest.mark.parametrize("typed", ["", NO_PUSH])
def test_a_review_is_the_users_command_with_what_they_typed_and_not_the_clients_wording(said, form, typed):
    def review(rollout):
        target = {"type": "custom", "instructions": typed} if typed else {"type": "uncommittedChanges"}
        if form is Legacy:
            return rollout.event("entered_review_mode", target=target)
        return rollout.item("EnteredReviewMode", target=target)

    rollout = review(review(form()).turn(typed or "Review the current code changes.")).interrupt().turn("b")
    assert said(rollout) == [(1, "command", f"/review {typed}".strip()), (2, "prompt", "b")]


def test_the_prompt_of_init_is_the_clients(said):
    prompt = (
        "Generate a file named AGENTS.md that serves as a contributor guide for this repository.\nDo not overwrite."
    )
    assert said(Paginated().user(prompt)) == [(1, "command", "/init")]


def test_a_goal_is_the_users_only_if_a_row_says_so(said, events):
    rollout = Paginated().goal(GOAL).finish().goal(GOAL, label="").finish().goal(OTHER_GOAL, label="")
    assert said(rollout) == [(1, "command", f"/goal {GOAL}")]
    assert [order.text for order in events(rollout, Woken)] == [OTHER_GOAL]


@pytest.mark.parametrize(("folder", "typed"), [(".codex/attachments/a1", f"/goal {NO_PUSH}"), ("elsewhere", "/goal")])
def test_a_goal_that_codex_moved_to_a_file_of_its_own_is_read_from_there(machine, said, folder, typed):
    path = machine.write(machine.home / folder / "goal-objective.md", NO_PUSH)
    rollout = Paginated().goal(f"Read the Codex goal objective file at {path} before continuing.")
    assert said(rollout) == [(1, "command", typed)]


def test_a_subagent_has_the_users_words_from_its_parent_and_its_task_is_not_among_them(machine, said):
    old, new = Legacy().turn(GOAL), Paginated(number=2).turn(GOAL)
    for child in (old.subagent(3), new.subagent(4), Paginated(number=5, parent_thread_id=new.id)):
        assert said(child.user("Never feed the zebra."), old, new, Paginated(number=6).turn(RULE)) == prompts(GOAL)
        assert after("From the main agent, not from the user: ", machine.brief(child)) == '"Never feed the zebra."'


def test_a_subagents_answer_to_an_earlier_task_is_not_shown_with_its_new_one(machine, save):
    parent = Legacy().turn(GOAL)
    child = parent.subagent(2).turn("Review the cache.", "The key is stale. " * 9).turn("Review the queue.", "Fine.")
    save(child, parent)
    assert "stale" not in (brief := machine.brief(child)) and 'you wrote: "Fine."' in brief


# Forks and reverts


@both_formats
def test_a_fork_has_its_parents_words_up_to_the_fork(said, form):
    parent = form().turn(GOAL).turn(RULE)
    fork = parent.fork(2).turn(CHORE)
    assert said(fork.fork(3).user("d"), parent.turn("x"), fork.turn("y")) == prompts(GOAL, RULE, CHORE, "d")


def test_a_fork_says_that_its_parent_is_gone_unless_that_is_archived(machine, said):
    parent = Paginated().turn(GOAL)
    fork = parent.fork(2).user(CHORE)
    assert said(fork) == prompts(CHORE) and "is missing" in machine.brief(fork)
    machine.write(
        machine.home / f".codex/archived_sessions/rollout-2026-04-11T09-30-00-{parent.id}.jsonl", parent.data()
    )
    assert said(fork) == prompts(GOAL, CHORE) and "is missing" not in machine.brief(fork)


def test_reverted_turns_are_gone(said):
    first = Paginated().turn(GOAL).turn(OTHER_GOAL)
    second = first.revert(2).turn(RULE).turn("Never feed the zebra.")
    assert said(second.revert(3).user(CHORE), first, second) == prompts(GOAL, RULE, CHORE)


@pytest.mark.parametrize(("counts", "left"), [([1], "ab"), ([1, 1], "a"), ([9], ""), ([0, -1, "1"], "abc")])
def test_a_rollback_drops_just_the_last_turns_with_their_work(said, events, counts, left):
    rollout = Legacy()
    for prompt in "abc":
        rollout.user(prompt).shell(prompt).finish()
    for count in counts:
        rollout.rollback(count)
    assert said(rollout.user("d")) == prompts(*left, "d")
    assert [call.line for call in events(rollout, Call)] == list(left)


# The work


@pytest.mark.parametrize(("form", "mode"), [(Paginated, ""), (Paginated, "code"), (Legacy, ""), (Legacy, "events")])
def test_each_command_that_ran_is_there_once_with_its_status(machine, said, form, mode):
    rollout = form(code_mode=mode == "code").user(CHORE)
    rollout.command_events = mode == "events"
    rollout.shell("make build").decline("make wipe").deny("make publish", "Held.").start("make check", 77).poll(77)
    assert "`make check`" in after(RUNNING, machine.brief(rollout))
    brief = machine.brief(rollout.poll(77, "Oops", 2).poll(77))
    assert (
        steps(brief) == ["`make build` exit 0", '`make check` exit 2; of its output: "Oops"'] and RUNNING not in brief
    )
    assert said(rollout)[1:] == [(1, "refusal", "")]


@both_formats
def test_recall_finds_a_command_by_its_own_words_whether_it_has_ended_or_not(machine, save, form):
    path = save(form().user(CHORE).shell("make zebra", "Built.").start("serve zebra", 77))
    found = machine.run("recall", "--json", "--transcript", path, "zebra").json["results"]
    assert sorted(hit["text"] for hit in found) == ["$ make zebra Built.", "$ serve zebra"]


def test_an_old_subagents_edits_and_report_count_once_and_its_copy_of_the_parents_work_not_at_all(save):
    parent = Legacy().user(CHORE).edit("a.py")
    child = parent.subagent(2).user("Look.").edit("b.py")
    parent.call("spawn_agent", {"message": "Look."}, json.dumps({"agent_id": child.id}))
    parent.call("wait_agent", {}, json.dumps({"status": {child.id: {"completed": "Fine."}}}))
    notice = json.dumps({"agent_path": child.id, "status": {"completed": "Fine."}})
    parent.message("user", f"<subagent_notification>\n{notice}\n</subagent_notification>")
    session = Session(Reading().read(save(parent, child)))
    edits = {(call.by, call.target[-4:]) for call in session.calls if call.tool == "Edit"}
    assert edits == {("model", "a.py"), ("subagent", "b.py")}
    assert [note.value for note in session.list_noted("report")] == ["Fine."]


def test_a_command_of_an_old_script_is_running_only_until_a_script_sees_its_end(machine):
    rollout = (
        Legacy(code_mode=True).user(CHORE).shell("make lint", "Oops", 1).start("make check", 77).poll(77, status=2)
    )
    assert steps(brief := machine.brief(rollout)) == ["`make check` exit 2"] and RUNNING not in brief


@pytest.mark.parametrize("is_early", [False, True])
def test_a_command_that_was_never_polled_ends_with_its_event_wherever_that_stands(machine, is_early):
    rollout = Legacy().user(CHORE).start("make check", 77).end(77, status=1)
    if is_early:
        rollout.rows.insert(-2, rollout.rows.pop())
    assert steps(brief := machine.brief(rollout)) == ["`make check` exit 1"] and RUNNING not in brief


def test_calls_of_one_reply_each_get_their_own_output(events):
    rollout = Legacy().user("a")
    calls = [rollout.request("shell_command", {"command": f"job{number}"})[0] for number in range(3)]
    for status, call in enumerate(reversed(calls)):
        rollout.output(call, f"Exit code: {status}\nOutput:\n")
    assert [(run.line, run.status) for run in events(rollout, Call)] == [("job2", 0), ("job1", 1), ("job0", 2)]


@pytest.mark.parametrize(
    ("start", "folder", "line"),
    [
        ("/srv/shop", "file:///srv/shop/api", "cd /srv/shop/api && make"),
        ("/srv/my shop", "file:///srv/my%20shop", "make"),
        ("C:\\shop", "file:///C:/shop", "make"),
        ("C:/shop", "C:\\shop", "make"),
    ],
)
def test_a_command_names_its_folder_only_if_that_is_not_the_sessions(events, start, folder, line):
    rollout = Paginated(start).item("CommandExecution", command=["sh", "-c", "make"], cwd=folder, exit_code=0)
    assert [run.line for run in events(rollout, Call)] == [line]


def test_the_users_own_command_is_marked(machine):
    rollout = Paginated().user(CHORE).item("CommandExecution", command=["make"], source="user_shell", exit_code=0)
    assert steps(machine.brief(rollout)) == ["the user ran `make` exit 0"]


@pytest.mark.parametrize(("form", "mode"), [(Paginated, ""), (Paginated, "code"), (Legacy, "code"), (Legacy, "bare")])
def test_a_file_is_edited_only_if_a_patch_was_applied_and_left_it_there(machine, form, mode):
    rollout = form(code_mode=mode == "code").user(CHORE).edit("a.py", "add").edit("b.py", move_to="c.py")
    rollout.edit("d.py", outcome="declined").edit("e.py", outcome="unverified").edit("f.py").edit("f.py", "delete")
    rollout.rows = [row for row in rollout.rows if mode != "bare" or row["payload"].get("type") != "patch_apply_end"]
    assert after("Edited: ", machine.brief(rollout)) == "c.py, a.py"


def test_an_apps_tool_gives_its_link_and_is_no_step_if_it_reads_and_no_edit_if_the_file_is_remote(machine):
    link, rollout = "https://github.com/acme/shop/pull/7", Paginated().user(CHORE)
    for tool in ("create_pull_request", "create_file", "fetch_file"):
        result = {"content": [{"type": "text", "text": "Action completed."}], "structuredContent": {"url": link}}
        rollout.serve("codex_apps", f"github.{tool}", result, repository_full_name="acme/shop", path="a.py")
    brief = machine.brief(rollout)
    assert link in after("Links: ", brief) and "fetch_file" not in brief and "Edited" not in brief


@both_formats
def test_a_list_of_steps_is_the_todos_only_if_it_was_accepted(machine, form):
    rollout = form().user(CHORE).plan(("Port", "completed"), ("Copy rows", "in_progress"), ("Compare", "pending"))
    rollout.call("update_plan", {"plan": [{"step": "Drop the ledger", "status": "pending"}]}, "failed to parse")
    assert after("Todos left open in t1 (some may be done): ", machine.brief(rollout)) == "Copy rows (begun); Compare"


@pytest.mark.parametrize(("prompt", "is_approved"), [("Make it shorter.", False), ("Implement the plan.", True)])
def test_a_plan_is_kept_whole_and_approved_only_in_the_clients_words(machine, prompt, is_approved):
    points = [f"In api/part{number}.py, count the requests of each key for sixty seconds." for number in range(13)]
    rollout = Paginated().user(GOAL).item("Plan", text="# Limits\n- " + "\n- ".join(points)).finish().user(prompt)
    plan = after("Your plan of t1 ", machine.brief(rollout))
    assert plan.startswith("(approved") == is_approved and all(point in plan for point in points)


def test_neither_an_async_message_nor_the_usage_limit_finishes_the_work(events):
    def find(rollout):
        return find_state(Session(events(rollout, object)))

    rollout = Paginated().user(CHORE)
    rollout.item("AgentMessage", content=[{"text": "Half way."}], phase="final_answer", delivery="async")
    assert find(rollout) == "working" and find(rollout.finish()) == "finished"
    assert find(rollout.user(RULE).shell("make").hit_limit()) == "working"
