"""What Codex gets after a compaction and in a new session."""

import pytest
from support import codex as model
from support.briefs import record, steps
from support.codex_rows import both_formats
from support.conversation import GOAL, OTHER_GOAL, PIN, RULE, install
from support.rows import Chat

CHORE = "Make the ledger tests pass."
WORK, RECORD = "## Where the work stopped", "## What the user said"
FAILING = "echo FAILED test_total; sh -c 'exit 3'"


def start(machine, rollout, *flags, **fields):
    path = rollout.save(machine.home / ".codex")
    return machine.hook("SessionStart", path, "--client", "codex", *flags, session_id=rollout.id, **fields)


def brief_in(request):
    assert request.count("[Uncompact]") == 1
    return request[request.index("[Uncompact]") : request.index(" WORDS`")]


@both_formats
def test_the_place_in_the_work_comes_before_the_record(machine, form):
    rollout = form(machine.project).turn(GOAL).turn(RULE).user(CHORE).shell("make check").compact()
    brief = start(machine, rollout).context
    assert brief.index(RULE) < brief.index(WORK) < brief.index(RECORD)
    assert steps(brief) == ["`make check` exit 0"]


@both_formats
def test_a_command_in_a_windows_sessions_own_folder_gets_no_cd(machine, form):
    rollout = form("C:\\work\\shop").user(CHORE).shell("make check").compact()
    assert steps(start(machine, rollout).context) == ["`make check` exit 0"]


def test_claude_code_still_gets_the_record_first(machine):
    brief = machine.brief(Chat().turn(GOAL).user(CHORE).say("Looking."))
    assert brief.index(RECORD) < brief.index(WORK)


@both_formats
@pytest.mark.parametrize(
    "words", ["Никогда не трогай старую таблицу счетов", "古い請求書の表は絶対に変更しないでください"]
)
def test_the_brief_fits_the_cap_in_bytes(machine, form, words):
    rollout = form(machine.project).turn(GOAL)
    for number in range(200):
        rollout.turn(f"{words} {number}.")
    brief = start(machine, rollout.user(CHORE).shell("make check").compact(), "--max-tokens", 9000).context
    assert 7_000 < len(brief.encode()) <= 10_000
    assert steps(brief) == ["`make check` exit 0"] and brief.endswith(" WORDS`")


@both_formats
@pytest.mark.parametrize("source", ["startup", "clear"])
def test_a_new_session_gets_the_pins_or_nothing(machine, form, source):
    assert start(machine, form(machine.project), source=source) == (0, "", "")
    machine.run("pin", PIN)
    assert PIN in start(machine, form(machine.project, number=2), source=source).context


@both_formats
def test_before_a_compaction_a_snapshot_is_saved(machine, form):
    rollout = form(machine.project).turn(GOAL).user(CHORE)
    path = rollout.save(machine.home / ".codex")
    outcome = machine.hook("PreCompact", path, "--client", "codex", session_id=rollout.id)
    assert not outcome.out.startswith(("[", "{"))  # Codex ignores plain text, and would parse this
    (snapshot,) = machine.snapshots.glob("*.md")
    assert GOAL in snapshot.read_text("utf-8")


@both_formats
def test_a_second_compaction_has_the_newer_work_and_not_the_first_brief(machine, form):
    rollout = form(machine.project).turn(GOAL).user(CHORE).start("make check", 77).compact()
    rollout.hook_context(start(machine, rollout).context).poll(77, status=0).finish().user(OTHER_GOAL).compact()
    brief = start(machine, rollout).context
    assert [brief.count(words) for words in ("[Uncompact]", GOAL, CHORE, "background")] == [1, 1, 1, 0]
    assert record(brief)[-1] == f't3 "{OTHER_GOAL}"'


@pytest.fixture
def trusting(machine, codex):
    install(machine, "--client", "codex")
    return codex


@pytest.mark.parametrize("name", [model.CODE_MODEL, model.DIRECT_MODEL])
def test_the_real_codex_gets_its_place_back_in_mid_turn(machine, trusting, name):
    codex, codex.model = trusting, name
    codex.trust_hooks()
    codex.turn(GOAL)
    edit = model.patch("*** Add File: ledger.py", "+total = 1")
    codex.turn(CHORE, model.together(model.say("The total is off."), edit), model.full(model.shell(FAILING)))
    brief = brief_in(codex.resumed[0])
    assert GOAL in brief and "In the middle of t2" in brief
    assert steps(brief) == ['you wrote: "The total is off."', f'`{FAILING}` exit 3; of its output: "FAILED test_total"']
    assert "Edited in any turn, roughly newest first: ledger.py" in brief
    (notice,) = codex.warnings
    assert notice.startswith("Uncompact restored")


def test_the_real_codex_gets_the_brief_after_a_revert_and_a_fork(trusting):
    codex = trusting
    codex.trust_hooks()
    for prompt in (GOAL, RULE, OTHER_GOAL):
        codex.turn(prompt)
    codex.revert()
    codex.turn(CHORE)
    codex.fork()
    codex.compact()
    codex.turn("go on")
    brief = brief_in(codex.resumed[0])
    assert [brief.count(words) for words in (GOAL, RULE, CHORE, OTHER_GOAL)] == [1, 1, 1, 0]


def test_the_real_codex_takes_a_full_brief_whole(machine, trusting):
    codex = trusting
    machine.configure(max_tokens=9000)
    codex.trust_hooks()
    for turn in range(6):
        codex.turn(" ".join(f"Никогда не трогай старую таблицу счетов номер {turn}{n}." for n in range(30)))
    codex.compact()
    codex.turn("go on")
    brief = brief_in(codex.resumed[0])
    assert len(brief.encode()) > 7_000 and "truncated" not in brief


def test_pins_reach_a_new_session_of_the_real_codex(machine, trusting):
    codex = trusting
    codex.trust_hooks()
    codex.turn(GOAL)
    assert "[Uncompact]" not in codex.requests[-1]
    machine.run("pin", PIN)
    for begin in (codex.start, codex.clear):
        begin()
        codex.turn(CHORE)
        assert codex.requests[-1].count(PIN) == 1 and GOAL not in codex.requests[-1]
    assert not codex.warnings
