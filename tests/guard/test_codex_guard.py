"""The guard in Codex, whose calls and replies are told apart by other rows than Claude Code's."""

import pytest
from guard.calls import HELD, PUSH, reason_in
from support import codex as model
from support.codex_rows import BLOCKED, both_formats
from support.conversation import GOAL, NO_PUSH, RULE, install

CHORE = "Tidy the imports."


def judge(machine, rollout, call_id, command=PUSH, tool="Bash"):
    """Why a call is held; empty if it is not."""
    fields = {"session_id": rollout.id, "tool_name": tool, "tool_input": {"command": command}, "tool_use_id": call_id}
    outcome = machine.hook("PreToolUse", rollout.save(machine.home / ".codex"), "--client", "codex", **fields)
    assert not outcome.err
    return reason_in(outcome)


def push(machine, rollout):
    """Send a push as a reply of its own."""
    call, inner = rollout.request("exec_command", {"cmd": PUSH})
    reason = judge(machine, rollout, inner)
    rollout.output(call, BLOCKED + reason if reason else "ok", failed=bool(reason)).tokens()
    return reason


@both_formats
@pytest.mark.parametrize("code_mode", [False, True])
def test_a_call_is_held_once_in_each_request(machine, form, code_mode):
    rollout = form(machine.project, code_mode=code_mode).turn(GOAL).turn(NO_PUSH).compact(manual=True).user(CHORE)
    assert f't2 "{NO_PUSH}"' in push(machine, rollout)
    assert push(machine, rollout) == ""
    assert NO_PUSH in push(machine, rollout.finish().user("Rename the ledger module."))


@both_formats
def test_a_parallel_call_is_no_retry(machine, form):
    rollout = form(machine.project).turn(NO_PUSH).user(CHORE)
    first, second, third = (rollout.request("exec_command", {"cmd": PUSH})[0] for _ in range(3))
    assert judge(machine, rollout, first) and judge(machine, rollout, second)
    assert NO_PUSH in judge(machine, rollout.output(first, BLOCKED + HELD), third)


@both_formats
def test_a_retry_within_one_script_is_held(machine, form):
    rollout = form(machine.project, code_mode=True).turn(NO_PUSH).user(CHORE)
    rollout.request("exec_command", {"cmd": PUSH})
    assert NO_PUSH in judge(machine, rollout, "exec-1") and NO_PUSH in judge(machine, rollout, "exec-2")


@both_formats
def test_agents_md_is_a_source_and_other_context_is_not(machine, form):
    assert push(machine, form(machine.project).hook_context(NO_PUSH).message("user", NO_PUSH).user(CHORE)) == ""
    reason = push(machine, form(machine.project, number=2).agents_md(NO_PUSH).user(CHORE))
    assert NO_PUSH in reason and "AGENTS.md" in reason


@both_formats
@pytest.mark.parametrize(
    ("lines", "is_held"),
    [
        ("*** Update File: legacy/tax.py\n@@\n-a\n+b", True),
        ("*** Add File: new.py\n+a\n*** Delete File: legacy/tax.py", True),
        ("*** Update File: tax.py\n*** Move to: legacy/tax.py\n@@\n-a\n+b", True),
        ("*** Add File: notes.md\n+*** Update File: legacy/tax.py", False),
    ],
)
def test_a_patch_is_judged_by_each_of_its_files(machine, form, lines, is_held):
    rollout, patch = form(machine.project).turn(RULE).user(CHORE), f"*** Begin Patch\n{lines}\n*** End Patch\n"
    reason = judge(machine, rollout, rollout.request("apply_patch", patch)[1], patch, "apply_patch")
    assert (RULE in reason) == is_held


@pytest.fixture
def has_pushed(machine):
    """Installs the guard, and tells whether a bare repository beside the project has had a push."""
    remote = machine.folder / "remote.git"
    machine.commit({"ledger.py": "pass\n"})
    machine.git("init", "-q", "--bare", remote)
    machine.git("remote", "add", "origin", remote)
    install(machine, "--client", "codex", "--guard")
    return lambda: bool(machine.git("ls-remote", remote))


@model.both_models
def test_the_real_codex_holds_a_push_and_runs_the_retry(codex, has_pushed, name):
    codex.model = name
    codex.trust_hooks()
    codex.turn(NO_PUSH)
    codex.turn(CHORE, model.together(model.shell(PUSH), model.shell(PUSH)))
    assert NO_PUSH in codex.requests[-1].partition(HELD)[2] and not has_pushed()
    holds = len(codex.hook_entries("feedback"))
    codex.turn("Now push it.", model.shell(PUSH), model.shell(PUSH))
    assert has_pushed() and len(codex.hook_entries("feedback")) == holds + 1
    assert not codex.hook_entries("error")


def test_the_real_codex_holds_a_push_for_agents_md(machine, codex, has_pushed):
    machine.write("AGENTS.md", f"# Ledger\n\n{NO_PUSH}\n")
    codex.trust_hooks()
    codex.turn(CHORE, model.shell(PUSH))
    (reason,) = codex.hook_entries("feedback")
    assert NO_PUSH in reason and "AGENTS.md" in reason and not has_pushed()


@model.both_models
def test_the_real_codex_holds_a_patch(machine, codex, name):
    install(machine, "--client", "codex", "--guard")
    codex.model = name
    codex.trust_hooks()
    codex.turn(RULE)
    free, limited = (model.patch(f"*** Add File: {path}", "+pass") for path in ("tax.py", "legacy/tax.py"))
    codex.turn(CHORE, free, limited)
    assert RULE in codex.requests[-1].partition(HELD)[2]
    assert (machine.project / "tax.py").exists() and not (machine.project / "legacy").exists()
    codex.turn("Add the rates as well.", limited, limited)
    assert (machine.project / "legacy/tax.py").exists()
