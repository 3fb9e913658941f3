"""Codex's rollouts, in both formats, give the same facts as Claude Code's transcripts."""

import pytest
from support.briefs import after, record, steps, work
from support.codex_rows import Legacy, Paginated, both_formats, from_ide
from support.conversation import GOAL, OTHER_GOAL, RULE
from support.rows import Chat

CHORE = "Make the ledger tests pass."
EDITED = "Edited in any turn, roughly newest first: "


def brief_of(machine, rollout, *earlier):
    for each in earlier:
        each.save(machine.home / ".codex")
    outcome = machine.run("dry-run", "--json", "--transcript", rollout.save(machine.home / ".codex"))
    assert outcome.status == 0, outcome.err
    return outcome.json["text"]


def working(form, **options):
    return form(**options).turn(GOAL).user(CHORE)


@both_formats
def test_the_same_session_gives_the_same_lines_from_either_client(machine, form):
    briefs = []
    for session in (Chat(machine.project), form(machine.project)):
        session.turn(GOAL).turn(RULE).user(CHORE)
        session.say("The totals are off by one.")
        session.edit("ledger.py")
        session.shell("pytest -q", "FAILED test_total", 1)
        briefs.append(sorted(machine.brief(session).splitlines()[:-1]))
    assert briefs[0] == briefs[1]
    assert '- `pytest -q` exit 1; of its output: "FAILED test_total"' in briefs[1]


@both_formats
def test_only_typed_words_are_the_users(machine, form):
    rollout = form().agents_md("Never use zebra tabs.").hook_context("Always feed the zebra.").turn(GOAL)
    for tag in ("environment_context", "subagent_notification", "user_shell_command"):
        rollout.message("user", f"<{tag}>Never wake the zebra.</{tag}>")
    brief = machine.brief(rollout.user(CHORE).interrupt().compact("The zebra was fed."))
    assert brief.count(GOAL) == brief.count(CHORE) == 1
    assert "zebra" not in brief and "turn_aborted" not in brief


@both_formats
def test_what_the_app_puts_before_a_prompt_is_not_quoted(machine, form):
    brief = machine.brief(form().turn(GOAL).user(from_ide(CHORE, "src/zebra.py")))
    assert record(brief)[-1].startswith(f't2 "{CHORE}')
    assert "My request" not in brief and "zebra" not in brief


@both_formats
def test_a_steering_message_belongs_to_the_running_turn(machine, form):
    brief = machine.brief(working(form).shell("make check").steer("Use the staging copy for that."))
    assert [line.split()[0] for line in record(brief)[-2:]] == ["t2", "t2"]
    assert "Use the staging copy for that." in record(brief)[-1]
    assert work(brief)[0].startswith("In the middle of t2")


@pytest.mark.parametrize(("form", "code_mode"), [(Paginated, False), (Paginated, True), (Legacy, False)])
def test_commands_have_their_exit_status_once(machine, form, code_mode):
    rollout = (
        working(form, code_mode=code_mode).shell("make build").start("make check", 77).poll(77).poll(77, "Oops", 2)
    )
    brief = machine.brief(rollout)
    assert steps(brief) == ["`make build` exit 0", '`make check` exit 2; of its output: "Oops"']
    assert "background" not in brief


def test_the_desktop_apps_shell_tool_is_read(machine):
    rollout = working(Legacy)
    rollout.command_events = True
    rollout.shell_command("make build").shell_command("make check", "Oops", 2)
    assert steps(machine.brief(rollout)) == ["`make build` exit 0", '`make check` exit 2; of its output: "Oops"']


def test_a_script_that_completed_gives_no_exit_status(machine):
    rollout = working(Legacy, code_mode=True).say("Checking.").shell("make check", "Oops", 2)
    assert "exit 0" not in "\n".join(work(machine.brief(rollout)))


def test_a_command_that_was_never_polled_ends_with_its_event(machine):
    rollout = working(Legacy).start("make check", 77)
    assert "shell 77" in after("In the background", machine.brief(rollout))
    assert "shell 77" not in after("In the background", machine.brief(rollout.end(77, "Oops", 1)))


def test_a_command_that_ended_before_its_first_output_is_not_running(machine):
    rollout = working(Legacy).start("make check", 77).end(77, "Oops", 1)
    rollout.rows.insert(-2, rollout.rows.pop())
    assert "shell 77" not in after("In the background", machine.brief(rollout))


@both_formats
@pytest.mark.parametrize("code_mode", [False, True])
def test_only_patches_that_were_applied_are_edits(machine, form, code_mode):
    rollout = working(form, code_mode=code_mode).edit("a.py", "add").edit("b.py", move_to="c.py")
    rollout.edit("d.py", outcome="declined").edit("e.py", outcome="unverified")
    assert after(EDITED, machine.brief(rollout)) == "c.py, a.py"


def test_a_patch_with_no_event_is_known_by_its_output(machine):
    rollout = working(Legacy).edit("a.py")
    rollout.rows = [row for row in rollout.rows if row["payload"].get("type") != "patch_apply_end"]
    assert after(EDITED, machine.brief(rollout)) == "a.py"


@both_formats
def test_a_deleted_file_is_not_called_edited(machine, form):
    brief = machine.brief(working(form).edit("a.py").edit("scratch.py", "delete"))
    assert after(EDITED, brief) == "a.py"
    assert "edited scratch.py" not in brief


@both_formats
def test_a_declined_or_denied_command_did_not_run(machine, form):
    rollout = working(form).shell("make build").decline("make deploy").deny("make publish", "Never feed the zebra.")
    brief = machine.brief(rollout)
    assert [step for step in steps(brief) if " exit " in step] == ["`make build` exit 0"]
    assert "zebra" not in brief


@both_formats
def test_the_plan_and_an_answer_are_kept(machine, form):
    rollout = working(form).ask("Which database?", "SQLite").plan(("Copy rows", "in_progress"), ("Compare", "pending"))
    brief = machine.brief(rollout)
    assert after("Your todo list", brief).endswith("[doing] Copy rows; [open] Compare")
    assert "Which database?" in record(brief)[-1] and "SQLite" in record(brief)[-1]


def test_the_branch_is_the_one_last_recorded(machine):
    rollout = working(Legacy).finish()
    rollout.row("session_meta", {**rollout.rows[0]["payload"], "git": {"branch": "fix/totals"}})
    assert after("In /srv/shop", machine.brief(rollout.user("Now the refunds."))) == " on branch fix/totals"


@both_formats
def test_a_fork_has_its_parents_words_up_to_the_fork(machine, form):
    parent = form().turn(GOAL).turn(RULE)
    fork = parent.fork(2).turn(CHORE)
    second = fork.fork(3).user("Now the refunds.")
    brief = brief_of(machine, second, parent.turn(OTHER_GOAL), fork.turn(OTHER_GOAL))
    assert [brief.count(words) for words in (GOAL, RULE, CHORE, OTHER_GOAL)] == [1, 1, 1, 0]
    assert record(brief)[-1] == 't4 "Now the refunds."'


def test_a_fork_reaches_an_archived_parent(machine):
    parent = Paginated().turn(GOAL)
    path = parent.save(machine.home / ".codex")
    machine.write(machine.home / ".codex/archived_sessions" / path.name, path.read_bytes())
    path.unlink()
    assert GOAL in brief_of(machine, parent.fork(2).user(CHORE))


def test_a_fork_whose_parent_is_gone_keeps_its_own_words(machine):
    brief = brief_of(machine, Paginated().turn(GOAL).fork(2).user(CHORE))
    assert CHORE in brief and GOAL not in brief


def test_reverted_turns_are_gone(machine):
    first = Paginated().turn(GOAL).user(OTHER_GOAL).edit("welsh.po").finish()
    second = first.revert(2).turn(RULE).turn("Never feed the zebra.")
    brief = brief_of(machine, second.revert(3).user(CHORE), first, second)
    assert [brief.count(words) for words in (GOAL, RULE, CHORE, OTHER_GOAL, "zebra")] == [1, 1, 1, 0, 0]


@pytest.mark.parametrize(("turns", "rules"), [(1, 1), (2, 0)])
def test_rolled_back_turns_are_gone(machine, turns, rules):
    brief = machine.brief(Legacy().turn(GOAL).turn(RULE).turn(OTHER_GOAL).rollback(turns).user(CHORE))
    assert [brief.count(words) for words in (GOAL, RULE, CHORE, OTHER_GOAL)] == [1, rules, 1, 0]


def test_a_subagents_task_is_not_the_users(machine):
    child = Legacy().turn(GOAL).subagent(2).user("Never feed the zebra.").say("Looking.")
    (line,) = [line for line in machine.brief(child).splitlines() if "zebra" in line]
    assert line.startswith("From the main agent, not from the user")


def test_a_subagent_is_not_credited_with_the_main_agents_work(machine):
    parent = Legacy().turn(GOAL).user(CHORE).edit("a.py").shell("git commit -m Add", "[main 3f9c2ab] Add")
    assert record(machine.brief(parent))[-1].endswith("→ edited, committed 3f9c2ab")
    child = parent.subagent(2).user("Look into the totals.").edit("b.py")
    assert record(machine.brief(child))[-1] == f't2 "{CHORE}"'


@both_formats
@pytest.mark.parametrize("code_mode", [False, True])
def test_the_branch_is_the_one_just_switched_to(machine, form, code_mode):
    rollout = working(form, code_mode=code_mode).shell(
        "gh pr checkout 7", "Switched to a new branch 'tax'\nup to 'date'\n"
    )
    assert "In /srv/shop on branch tax\n" in machine.brief(rollout)


@both_formats
def test_a_prompt_survives_a_torn_row_before_it(machine, form):
    rollout = form().user(GOAL).finish()
    ended = len(rollout.rows)
    lines = rollout.user(CHORE).data().splitlines(keepends=True)
    lines[ended - 2 : ended] = [lines[ended - 2][:90]]  # Codex was killed in mid-row, and went on in the same line
    assert record(machine.brief(b"".join(lines)))[-1] == f't2 "{CHORE}"'


@pytest.mark.parametrize("first", ['{"id":"a","instructions":null}', '{"type":"thread_header","payload":{}}'])
def test_an_unknown_format_gets_a_clear_message(machine, first):
    outcome = machine.run("dry-run", "--transcript", machine.transcript(f"{first}\n".encode()))
    assert outcome.status == 1 and "unknown format" in outcome.err and not outcome.out


def test_an_unknown_history_mode_gets_a_clear_message(machine):
    rollout = Paginated(history_mode="segmented").event("prompt_recorded", text=GOAL)
    outcome = machine.run("dry-run", "--transcript", machine.transcript(rollout))
    assert "unknown format" in outcome.out + outcome.err and GOAL not in outcome.out


def test_a_plan_that_codex_rejected_sets_no_todos(machine):
    rollout = Legacy(machine.project).user(CHORE).plan(("Fix the totals", "pending"))
    rollout.call("update_plan", {"plan": [{"step": "Drop the ledger", "status": "pending"}]}, "failed to parse")
    brief = brief_of(machine, rollout)
    assert "Fix the totals" in brief and "Drop the ledger" not in brief
