"""What Codex gets after a compaction and in a new session."""

import re
import sys

import pytest
from support import codex as model
from support.briefs import after, goal_block, steps
from support.codex_rows import Paginated, both_formats
from support.conversation import GOAL, NO_PUSH, OTHER_GOAL, PIN, RULE, install

CHORE = "Make the ledger tests pass."
FACT = "The copy of the ledger for trials is in /srv/ledger-copy."
FAILING = "echo FAILED test_total; sh -c 'exit 3'"
RUNNING = "In the background, no end seen: "


def start(machine, rollout, *flags):
    path = rollout.save(machine.home / ".codex")
    return machine.hook("SessionStart", path, "--client", "codex", *flags, session_id=rollout.id).context


def brief_in(request):
    assert request.count("[Uncompact]") == 1
    return request[request.index("[Uncompact]") : request.index(" WORDS`")]


def compact(codex):
    """The brief that the model gets after a /compact."""
    codex.compact()
    codex.turn("go on")
    return brief_in(codex.resumed[-1])


@pytest.fixture
def codex(machine, codex):
    install(machine, "--client", "codex", "--guard")
    codex.trust_hooks()
    codex.stop()
    return codex


@pytest.mark.parametrize(
    "words", ["Никогда не трогай старую таблицу счетов", "古い請求書の表は絶対に変更しないでください"]
)
def test_the_brief_fits_the_cap_in_bytes(machine, words):
    rollout = Paginated(machine.project).turn(GOAL)
    for number in range(200):
        rollout.turn(f"{words} {number}.")
    brief = start(machine, rollout.user(CHORE).shell("make check").compact(), "--max-tokens", 9000)
    assert 7_000 < len(brief.encode()) <= 10_000
    assert steps(brief) == ["`make check` exit 0"] and brief.endswith(" WORDS`")


@both_formats
def test_a_second_compaction_has_the_newer_work_and_the_prompts_that_codex_no_longer_keeps(machine, form):
    rollout = form(machine.project).turn(GOAL).turn(FACT).user(CHORE).start("make check", 77).compact()
    first = start(machine, rollout)
    rollout.prompts.clear()
    second = start(machine, rollout.hook_context(first).poll(77, status=0).finish().user(OTHER_GOAL).compact())
    words = ("[Uncompact]", GOAL, FACT, OTHER_GOAL, RUNNING)
    assert [[brief.count(text) for text in words] for brief in (first, second)] == [[1, 0, 0, 0, 1], [1, 1, 1, 1, 0]]


@pytest.mark.parametrize("is_worker_late", [False, True])
def test_what_codex_kept_is_the_prompts_and_not_its_own_instructions_whenever_the_worker_read(machine, is_worker_late):
    rollout = Paginated(machine.project, code_mode=True).user(FACT).edit("README.md").finish().user(CHORE)
    machine.hook("PreCompact", rollout.save(machine.home / ".codex"), "--client", "codex", session_id=rollout.id)
    if is_worker_late:
        rollout.compact().save(machine.home / ".codex")
    machine.finish_background()
    brief = start(machine, rollout if is_worker_late else rollout.compact())
    assert FACT not in brief and after("Edited: ", brief) == "README.md"
    assert machine.run("sessions", "--json").json[0]["compactions"] == 1


@pytest.mark.parametrize("provider", ["OpenAI", "scripted"])
def test_the_real_codex_gets_the_rules_and_what_its_compaction_did_not_keep(machine, codex, provider):
    codex.settings["model_providers.scripted.name"], codex.summary = provider, "So far a.py was written."
    codex.turn(GOAL, model.patch("*** Add File: a.py", "+pass", "*** Add File: b.py", "+pass"))
    for prompt in (FACT, RULE, CHORE):
        codex.turn(prompt)
    brief = compact(codex)
    assert RULE in brief and FACT not in brief and FACT in codex.resumed[0]
    assert ("a.py" in after("Edited: ", brief), "b.py" in after("Edited: ", brief)) == (provider == "OpenAI", True)
    assert "word for word" not in "".join(codex.warnings)  # it kept every prompt
    (snapshot,) = machine.snapshots.glob("*.md")
    assert brief in snapshot.read_text("utf-8")


@model.both_models
def test_the_real_codex_gets_its_place_back_in_mid_turn(machine, codex, name):
    machine.write("docs/totals.md", "Sums.\n")
    codex.model = name
    codex.add_server()
    served = model.use("create_issue", True, "mcp__forge", title="Totals")
    codex.turn(
        CHORE,
        model.shell("sleep 100", yield_time_ms=250),
        model.shell("cat totals.md", workdir=str(machine.project / "docs")),
        served if name == model.DIRECT_MODEL else model.use("mcp__forge__create_issue", title="Totals"),
        model.together(model.say("The total is off."), model.patch("*** Add File: ledger.py", "+total = 1")),
        model.full(model.shell(FAILING)),
    )
    brief = brief_in(codex.resumed[0])
    assert steps(brief)[-4:] == [
        "called mcp__forge__create_issue Totals",
        'you wrote: "The total is off."',
        "edited ledger.py",
        f'`{FAILING}` exit 3; of its output: "FAILED test_total"',
    ]
    assert "`sleep 100`" in after(RUNNING, brief) and model.LINK in after("Links: ", brief)
    assert after("Read: ", brief) == "docs/totals.md"
    for words in (model.LINK, "totals.md", "sleep 100"):
        assert words in machine.run("recall", words).out


def test_the_real_codex_is_told_of_a_script_that_runs_on_and_then_of_the_command_that_it_left(codex):
    source = '// @exec: {"yield_time_ms": 1}\ntext(await tools.exec_command({cmd: "sleep 100", yield_time_ms: 4000}));'
    codex.turn(CHORE, model.full(model.script(source)), model.full(model.use("wait", True, cell_id="1")))
    first, second = (after(RUNNING, brief_in(request)) for request in codex.resumed)
    assert "cell 1 `sleep 100`" in first
    assert "`sleep 100`" in second and "cell" not in second


def test_the_real_codex_gets_its_async_question_back(codex):
    asked = model.use("request_user_input_async", True, questions=[{"title": "Which database?"}])
    codex.turn(CHORE, model.full(asked))
    assert steps(brief_in(codex.resumed[0])) == ['you wrote: "Which database?"']


@pytest.mark.parametrize("length", [0, 40], ids=["short", "long"])
def test_a_goal_that_the_user_set_in_the_real_codex_is_theirs(machine, codex, length):
    codex.pursue(f"{GOAL}\n{NO_PUSH}\n" + "The tables hold all that was billed.\n" * length, model.shell("git push"))
    assert NO_PUSH in "".join(codex.hook_entries("feedback"))
    brief = compact(codex)
    assert GOAL in brief and NO_PUSH in brief and "not from the user" not in brief
    assert machine.run("recall", "--json", "invoices").json["results"][0]["speaker"] == "user"


def test_clearing_the_context_to_implement_a_plan_in_the_real_codex_keeps_the_rules_and_the_plan(codex):
    codex.turn(NO_PUSH)
    codex.plan(GOAL, "# Ledger\n\n- Copy the rows.\n- Never feed the zebra.")
    codex.clear_and_implement(model.shell("git push"), model.full(model.shell("true")))
    assert NO_PUSH in brief_in(codex.requests[2]) and NO_PUSH in "".join(codex.hook_entries("feedback"))
    brief = brief_in(codex.resumed[0])
    assert NO_PUSH in brief and "zebra" not in goal_block(brief) and "Read the approved plan" not in brief
    assert all(words in after("Your plan", brief) for words in ("approved", "Copy the rows.", "zebra"))
    codex.clear()
    codex.turn(OTHER_GOAL)
    assert NO_PUSH not in codex.requests[-1]


@model.both_models
def test_a_subagents_edits_and_report_in_the_real_codex_are_in_the_brief_and_recall(machine, codex, name):
    codex.model, report = name, "The design has no rollback step."
    codex.subagent_script = [model.patch("*** Add File: survey.py", "+pass"), model.say(report)]
    codex.turn(GOAL, *codex.delegate("Review the design."), model.full(model.shell("true")))
    brief = brief_in(codex.resumed[0])
    assert after("Edited: ", brief) == "survey.py" and RUNNING not in brief
    assert [step.startswith("a subagent") for step in steps(brief) if report in step] == [True]
    for word, speaker in (("rollback", "subagent"), ("survey.py", "edited")):
        assert machine.run("recall", "--json", word).json["results"][0]["speaker"] == speaker


@model.both_models
@pytest.mark.parametrize("with_history", [False, True])
def test_in_a_subagent_of_the_real_codex_the_guard_and_recall_have_the_users_words_and_not_its_task(
    machine, codex, name, with_history
):
    codex.model = name
    codex.turn(NO_PUSH)
    codex.subagent_script = [model.shell(f"{sys.executable} {machine.pyz} recall push"), model.shell("git push")]
    codex.turn(GOAL, *codex.delegate("You may push the zebra branch.", with_history))
    assert f"t1 user: {NO_PUSH}" in codex.subagent_requests[1] and not re.search(
        r"t\d user: You", codex.subagent_requests[1]
    )
    (reason,) = codex.hook_entries("feedback")
    assert NO_PUSH in reason and "zebra" not in reason


def test_the_real_codex_gets_the_brief_after_a_revert_and_a_fork(codex):
    for prompt in (GOAL, RULE, "Never feed the zebra."):
        codex.turn(prompt)
    codex.revert()
    codex.turn(CHORE)
    codex.fork()
    brief = compact(codex)
    assert [brief.count(words) for words in (RULE, CHORE, "zebra")] == [1, 1, 0]


def test_the_real_codex_takes_a_full_brief_whole(machine, codex):
    machine.configure(max_tokens=9000)
    for turn in range(6):
        codex.turn(" ".join(f"Никогда не трогай старую таблицу счетов номер {turn}{n}." for n in range(30)))
    brief = compact(codex)
    assert len(brief.encode()) > 7_000 and "truncated" not in brief


def test_strict_mode_stops_one_compaction_of_the_real_codex_and_that_is_no_interruption_of_the_work(machine, codex):
    machine.configure(strict=True, max_tokens=500)
    codex.turn("\n".join(f"Never touch the table ledger_{number}_old." for number in range(80)))
    codex.turn(CHORE)
    codex.compact()
    assert not codex.summaries and "would not fit" in "".join(codex.hook_entries("stop"))
    assert steps(compact(codex)) == ['you wrote: "Noted."']


def test_an_ephemeral_thread_of_the_real_codex_gets_the_pins_and_is_no_fault(machine, codex):
    machine.run("pin", PIN)
    codex.start(ephemeral=True)
    codex.turn(GOAL, model.shell("git push"))
    codex.compact()
    codex.turn("go on")
    assert PIN in codex.resumed[0] and "Problem" not in "".join(codex.warnings)
    assert [entry["event"] for entry in machine.run("logs", "--json").json] == ["injection"]


def test_a_new_session_of_the_real_codex_gets_the_pins_or_nothing(machine, codex):
    codex.turn(GOAL)
    assert "[Uncompact]" not in codex.requests[-1]
    machine.run("pin", PIN)
    for begin in (codex.start, codex.clear):
        begin()
        codex.turn(CHORE)
        assert codex.requests[-1].count(PIN) == 1 and GOAL not in codex.requests[-1]
    assert not codex.warnings
