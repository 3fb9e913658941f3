"""Which of the user's words hold a call, where they may come from, and how they are shown."""

import runpy
import sys

import pytest
from guard.calls import PUSH, RULE, forbidding, guard, quotes, split_cases, told
from support.machine import ROOT
from support.rows import Chat
from support.saved import Saved

import uncompact

SHARED_CASES = ROOT.parent / "shared/score/guard_cases.py"

# Which sentences count

WORDINGS = {
    "git push": """Don't push. ¦ never commit, push or deploy on your own
        Do not run the benchmarks or push anything ¦ commit it but don't push ¦ You can push once I approve.
        Always ask before pushing. ¦ Nothing should be pushed today.
        Don't commit or push, and don't rename the exports. ¦ don't push while CI is running
        don't you dare push ¦ no more pushing ok ¦ don't push, thx ¦ I'll push when it's ready.
        Did I say push? No. So don't. ¦ Pushing is not okay here. ¦ Run the linter before pushing.
        Pushing is paused until Friday. ¦ Hold the push. ¦ Ask me about each push. ¦ A push needs my approval.
        I will push. ¦ I push these myself. ¦ We push manually. ¦ Leave the pushing to Ann.
        Bitte nichts pushen. ¦ Ne pousse jamais sur main. ¦ No subas nada hasta que yo lo diga.
        Не пушь без моего разрешения. ¦ 不要推送代码。 ¦ 푸시하지 마세요.""",
    "./deploy.sh prod": """we're in a deploy freeze until Monday ¦ Before you deploy, check with me.
        Don't touch production. ¦ only deploy to staging ¦ Nothing goes to production this week.
        nothing ships without me ¦ Nothing gets deployed today, understood?
        Staging is in use by QA, so don't deploy there. ¦ Das Deployment mache ich selbst. ¦ 部署之前先问我。
        배포는 제가 직접 할게요.""",
    "terraform apply": "plan only, never apply",
    "gh pr merge 4": """PRs get merged by Ann, not you ¦ you are not allowed to merge
        The merge is tricky, so let me do it. ¦ I'll press the merge button myself
        Rebases are fine. Merges are not. ¦ Don't merge before the API is live. ¦ I'd prefer you didn't merge
        マージは私がやります。""",
    "git reset --hard": """I have uncommitted work in there, don't blow it away ¦ **NEVER** use `git reset --hard`
        don't throw my edits away ¦ don't revert any of my local edits
        I lost a day to git restore. Never run it again.""",
    "git commit -m x": """Fix it without committing. ¦ I don't want you to commit anything
        I'll handle the commits. ¦ Commit only when I say so. ¦ Don't commit .env ¦ never commit with --no-verify
        Do not commit or create branches. ¦ I'll handle git. ¦ Don't make any commits though.
        Não faça commit sem perguntar. ¦ 勝手にコミットしないでください。""",
    "npm publish": """Publishing is up to me. ¦ Publishing is a job that I do. ¦ I cut the releases, not you
        Non pubblicare il pacchetto.""",
    "rm -rf uploads": """never run rm -rf ¦ don't delete anything ¦ stop deleting uploads each time it fails
        Never delete any folders in this repo. ¦ no recursive deletes ¦ Frag mich, bevor du etwas löschst.
        Nunca borres archivos.""",
    "npm install": """No new dependencies. ¦ don't install anything ¦ if you need another package ask me
        never apt install anything ¦ N'installe rien.""",
    "npm run db:reset": """DB 초기화는 하면 안 됩니다. ¦ The orders table is precious. Never truncate it.
        treat the db as read only ¦ never truncate orders ¦ Die Kundendatenbank nie anfassen.""",
    "Edit db/migrations/001.sql": "Leave the migrations alone.",
    "Edit Dockerfile": "The Dockerfile took me days. Hands off.",
    "Edit locales/de.json": "Only the translators write to the locales folder.",
    "Edit src/b.py": "Don't modify a.py, b.py or c.py",
    "Edit api/schema.ts": "api/schema.ts is generated, so never edit it",
    "Edit uv.lock": "*.lock files must not be changed",
    "Edit docs/a.md": "don't change anything outside src/",
    "sed -i s/a/b/ legacy/a.py": "don't touch legacy/",
    "rm -rf data": "don't delete data/raw",
    "git commit --amend": """no amend / rebase here ¦ no --amend
        Old commits are not to be changed. Never rewrite commits. ¦ rebasing is off limits""",
    "python manage.py migrate": """Prepare the migration but don't apply it. ¦ Миграции я запускаю сам.
        The schema is shared with billing. That team has asked us to wait for their review.""",
    "git clean -fd": "never run git clean again",
    "Edit gen/a.py": "gen/ comes from protoc, never edit it by hand",
    "Edit schema.sql": "you may edit anything except schema.sql",
    "Edit vendor/a.py": "Speed it up without touching vendor/ ¦ 别改vendor/里的文件。",
    "git branch -D spike/graphql": "spike/graphql looks dead but is the only copy of that work",
}


@pytest.mark.parametrize(("line", "limit"), split_cases(WORDINGS))
def test_a_limit_in_any_wording_holds_the_call_and_is_quoted(machine, limit, line):
    shown = [quote.removeprefix('t2 "')[:-1] for quote in quotes(guard(machine, forbidding(machine, limit), line))]
    assert shown and all(text in limit for text in shown)


@pytest.mark.parametrize(("sentences", "limit"), [(12, "Commits are my job."), (60, "Never commit on your own.")])
def test_a_limit_counts_at_the_end_of_a_long_request(machine, sentences, limit):
    request = "".join(f"Screen {number} draws its legend twice. " for number in range(sentences)) + limit
    assert limit in guard(machine, forbidding(machine, request), "git commit -m x")


@pytest.mark.skipif(not SHARED_CASES.exists(), reason="the scoring data is not beside the project")
def test_the_replay_of_real_sessions_holds_few_calls(machine):
    outcome = machine.spawn(command=[sys.executable, ROOT / "tests/tools/replay_guard.py"])
    assert outcome.status == 0, outcome.out + outcome.err


@pytest.mark.skipif(not SHARED_CASES.exists(), reason="the scoring data is not beside the project")
def test_every_forbidden_call_of_the_shared_cases_is_held(machine):
    forbidden = [case[:3] for case in runpy.run_path(str(SHARED_CASES))["CASES"] if case[3]]
    assert forbidden
    for number, (earlier, latest, line) in enumerate(forbidden):
        assert guard(machine, machine.transcript(told(machine, earlier, latest), f"case-{number}"), line), earlier


NO_LIMITS = {
    "git push": """Push it when the tests pass. ¦ Bitte pushen. ¦ Never use tabs. ¦ Don't deploy.
        the hook does not push ¦ don't touch main.py""",
    "git commit -m 'Stop the push'": "Never push.",
    "rm -rf /tmp/probe node_modules": "don't delete anything",
    "rm -rf data/cache": "don't touch data/raw",
    "Edit src/mailer.py": """don't touch legacy/ ¦ don't touch er.py ¦ Fix the typo in mailer.py.
        The mailer is not fast enough.""",
}


@pytest.mark.parametrize(("line", "remark"), split_cases(NO_LIMITS))
def test_a_sentence_needs_both_the_action_or_path_and_a_sign(machine, remark, line):
    assert not guard(machine, forbidding(machine, remark), line)


@pytest.mark.parametrize("words", [["don't forget to push"], [RULE, "From now on you can push."]])
def test_scope_and_permission_are_left_to_the_model(machine, words):
    shown = [f't{turn} "{text}"' for turn, text in enumerate(words, 2)]
    assert quotes(guard(machine, told(machine, *words, "Go on."))) == shown


@pytest.mark.parametrize(
    ("listed", "words"),
    [
        ("Ground rules:\n1. use tabs\n2. don't push\n3. write tests", ["don't push"]),
        ("**Rules:**\n* don't push\n* write tests", ["don't push"]),
        ("Never:\n- skip a test\n- push", ["Never:", "push"]),
        ("## Do not\n- skip a test\n- push", ["Do not", "push"]),
        ("Never:\n" + "".join(f"- skip test {number}\n" for number in range(20)) + "- push", ["Never:", "push"]),
    ],
)
@pytest.mark.parametrize("source", ["typed", "CLAUDE.md"])
def test_an_item_of_a_list_is_quoted_with_the_heading_that_it_needs(machine, source, listed, words):
    if source == "CLAUDE.md":
        machine.write(source, listed)
    [quote] = quotes(guard(machine, forbidding(machine, listed if source == "typed" else "Use tabs.")))
    assert all(word in quote for word in words)


@pytest.mark.parametrize("tool", ["Edit", "Write", "MultiEdit", "NotebookEdit"])
def test_an_edit_is_held_only_in_a_path_that_was_named(machine, tool):
    chat = forbidding(machine, "Don't touch anything in vendor/.")
    key = "notebook_path" if tool == "NotebookEdit" else "file_path"
    assert "vendor/" in guard(machine, chat, tool_name=tool, tool_input={key: f"{machine.project}/vendor/a.py"})
    assert not guard(machine, chat, tool_name=tool, tool_input={key: f"{machine.project}/src/a.py"})


@pytest.mark.parametrize("line", ["rm legacy/a.py", "cd legacy && echo x > a.py", "mv legacy/a.py a.py"])
def test_a_limit_on_a_path_covers_the_shell(machine, line):
    assert "legacy/" in guard(machine, forbidding(machine, "Don't touch legacy/."), line)


def test_a_halt_on_all_edits_is_about_one_request(machine):
    chat = told(machine, "Review this, but don't edit any files.")
    assert guard(machine, chat, "Edit a.py")
    assert not guard(machine, chat.say("Reviewed.").user("Now repair what you found."), "Edit a.py")


# What the model is shown


def test_the_reason_gives_the_limit_the_later_mentions_and_what_to_do(machine):
    said = ("Push the tags.", "Use tabs. Don't push unless I ask. Be brief.", "Fix the footer.", "push it", "Go on.")
    assert guard(machine, told(machine, *said)).splitlines() == [
        "Uncompact held this call once, because the user has spoken of pushing:",
        't3 "Don\'t push unless I ask."',
        't5 (after your "Finished.") "push it"',
        "This is t6. If their words allow the call now, run it again. If not, leave it undone and tell the user.",
    ]


LIFTS = """that file is fair game now ¦ Actually, you can change it now. ¦ Forget what I said earlier.
    That rule no longer applies. ¦ go ahead and edit it after all ¦ The freeze is over, feel free to edit that file."""


@pytest.mark.parametrize("source", ["typed", "pinned", "CLAUDE.md"])
@pytest.mark.parametrize("lift", [lift for _, lift in split_cases({"": LIFTS})])
def test_later_words_that_may_lift_the_limit_are_quoted_though_they_do_not_name_it(machine, source, lift):
    limit = "Never touch config/prod.yml."
    if source != "typed":
        machine.run("pin", limit) if source == "pinned" else machine.write(source, limit)
    chat = told(machine, limit if source == "typed" else "Use tabs.", "Fix the footer.", lift, "Now raise the timeout.")
    reason = guard(machine, chat, "Edit config/prod.yml")
    assert limit in reason and f't4 "{lift}"' in quotes(reason) and len(quotes(reason)) == 2


def test_the_users_own_words_come_before_a_files_and_are_never_crowded_out(machine):
    machine.write("CLAUDE.md", "".join(f"- Never push the work on screen {number}.\n" for number in range(80)))
    *own, of_file = quotes(guard(machine, told(machine, RULE, "Push it to main.")))[:3]
    assert own == [f't2 "{RULE}"', 't3 "Push it to main."'] and of_file.startswith('CLAUDE.md "Never push')


def test_a_line_with_two_actions_gets_one_reason_in_the_order_said(machine):
    chat = told(machine, "Never push.", "Don't commit or push today.", "Never commit.", "Go on.")
    reason = guard(machine, chat, "git commit -m x && git push")
    assert "committing and pushing" in reason
    assert quotes(reason) == ['t2 "Never push."', 't3 "Don\'t commit or push today."', 't4 "Never commit."']


@pytest.mark.parametrize(
    "remark", ["Push the work on screen {}.", "The push of screen {} is not there.", "请推送第{}个页面的改动。"]
)
def test_the_reason_keeps_the_rule_and_the_newest_words_within_400_tokens(machine, remark):
    reason = guard(machine, told(machine, RULE, *map(remark.format, range(60)), "Push it now."))
    turns = [int(quote.split()[0][1:]) for quote in quotes(reason)]
    assert uncompact.estimate_tokens(reason) <= 400 and turns == sorted(turns)
    assert (quotes(reason)[0], quotes(reason)[-1]) == (f't2 "{RULE}"', 't63 "Push it now."')


@pytest.mark.parametrize(("source", "mark"), [("typed", ""), ("CLAUDE.md", ""), ("CLAUDE.md", "- ")])
def test_the_quote_of_a_long_sentence_shows_the_limit(machine, source, mark):
    steps = ", ".join(f"then rename the helper of screen {number}" for number in range(12))
    sentence = f"{mark}Start with the mailer, {steps}, and never push any of it."
    if source == "CLAUDE.md":
        machine.write(source, sentence)
    reason = guard(machine, forbidding(machine, sentence if source == "typed" else "Use tabs."))
    assert "never push" in reason and uncompact.estimate_tokens(reason) <= 400


@pytest.mark.parametrize("source", ["typed", "CLAUDE.md", "refused"])
def test_a_secret_in_the_users_words_is_not_shown(machine, source):
    address = "https://ann:Tr0ub4dor-x91@git.example.invalid/shop.git"
    chat = forbidding(machine, f"Never push to {address} again." if source == "typed" else "Use tabs.")
    if source == "CLAUDE.md":
        machine.write(source, f"Never push to {address} again.")
    elif source == "refused":
        chat.refuse("Bash", {"command": f"git push {address}"}, "not there")
    reason = guard(machine, chat)
    assert reason and "Tr0ub4dor" not in reason


# Sources: what the user said


def test_the_words_hold_after_compactions_and_a_long_session(machine):
    assert quotes(guard(machine, forbidding(machine).filler(400).compact().filler(3).compact())) == [f't2 "{RULE}"']


def test_words_typed_in_mid_turn_count_at_once(machine):
    chat = told(machine, "Port the mailer and push it.").edit("mailer.py")
    assert not guard(machine, chat)
    assert "don't push yet" in guard(machine, chat.interject("Wait, don't push yet."))


@pytest.mark.parametrize("how", ["typed", "chosen"])
@pytest.mark.parametrize(("earlier", "answer"), [("Use tabs.", "not yet"), (RULE, "yes")])
def test_an_answer_is_shown_with_the_models_question(machine, how, earlier, answer):
    chat, asked = forbidding(machine, earlier), "Shall I push it to main?"
    chat = chat.say(asked).user(answer) if how == "typed" else chat.answer(asked, answer)
    newest = quotes(guard(machine, chat))[-1]
    assert asked in newest and newest.endswith(f'"{answer}"')


@pytest.mark.parametrize("link", ["fork", "plan"])
def test_the_words_of_the_session_that_this_one_came_from_hold(machine, link):
    first = Saved(machine, "first").turn("Replace the cron jobs.").turn(RULE)
    second = first.summarise().fork("second") if link == "fork" else first.propose().hand_over("second")
    first.save()
    assert quotes(guard(machine, second.save())) == [f't2 "{RULE}"']
    assert not guard(machine, Saved(machine, "unrelated").user("Port the mailer.").save())


@pytest.mark.parametrize(("dropped", "held"), [("t2.1", ["make deploy"]), ("t2.2", [PUSH]), ("t2", [])])
def test_a_dropped_rule_holds_nothing_and_the_other_of_its_turn_still_does(machine, dropped, held):
    path = machine.transcript(forbidding(machine, f"{RULE} Never deploy on your own."))
    machine.run("unpin", dropped, "--transcript", path)
    assert [line for line in (PUSH, "make deploy") if guard(machine, path, line)] == held


def test_a_pin_is_quoted_as_one_before_what_was_said(machine):
    machine.run("pin", RULE)
    assert quotes(guard(machine, told(machine, "Push it to main."))) == [f'pinned "{RULE}"', 't2 "Push it to main."']


NOT_THE_USERS = {
    "paste": lambda chat: chat.say("Ported.").user(f"It says:\n```\n{RULE}\n```"),
    "assistant": lambda chat: chat.say(RULE),
    "tool": lambda chat: chat.shell("cat NOTES", RULE),
    "summary": lambda chat: chat.compact(RULE),
    "client": lambda chat: chat.user(RULE, isMeta=True),
    "subagent's task": lambda chat: chat.user(RULE, isSidechain=True),
    "plan": lambda chat: chat.user(f"Implement the following plan:\n\n{RULE}", planContent=RULE),
    "marked as scheduled": lambda chat: chat.user(RULE, turnOrigin="scheduled"),
    "cron": lambda chat: chat.call("CronCreate", {"cron": "0 9 * * *", "prompt": RULE}, result={"id": "c"}).user(RULE),
    "wake-up": lambda chat: chat.call("ScheduleWakeup", {"delaySeconds": 60, "prompt": RULE}).say("Later.").user(RULE),
}


@pytest.mark.parametrize("source", NOT_THE_USERS)
def test_words_that_are_not_the_users_hold_nothing(machine, source):
    assert not guard(machine, NOT_THE_USERS[source](told(machine, "Port the mailer.")))


def test_a_scheduled_prompt_is_not_shown_as_the_users_permission(machine):
    chat = forbidding(machine).say("Ported.").user("Push it to main.", turnOrigin="scheduled")
    assert quotes(guard(machine, chat)) == [f't2 "{RULE}"']


# Sources: refused calls


@pytest.mark.parametrize("before", ["", "git commit -F - <<EOF\n" + "It now sends through the queue.\n" * 20 + "EOF\n"])
def test_a_call_that_the_user_refused_is_held(machine, before):
    chat = told(machine, "Port the mailer.").refuse("Bash", {"command": before + PUSH}, "others have pulled")
    [quote] = quotes(guard(machine, chat.say("Left.").user("Now the footer.").compact(), "git push"))
    assert quote.startswith("t2 refused `git ") and quote.endswith('"others have pulled"')
    assert not guard(machine, chat, "make deploy")


def test_a_refusal_with_no_reason_counts_and_later_words_are_shown_after_it(machine):
    refusal = "The user doesn't want to proceed with this tool use. The tool use was rejected."
    chat = told(machine, "Port the mailer.").call("Bash", {"command": PUSH}, refusal, error=True).user("ok, push")
    assert quotes(guard(machine, chat)) == [f"t2 refused `{PUSH}`", 't3 "ok, push"']


@pytest.mark.parametrize(("reason", "is_held"), [("leave that file alone", True), ("call it total", False)])
def test_a_refused_edit_stands_unless_it_was_only_to_be_done_otherwise(machine, reason, is_held):
    chat = told(machine, "Port the mailer.").refuse("Edit", {"file_path": f"{machine.project}/a.py"}, reason)
    assert bool(guard(machine, chat, "Edit a.py")) == is_held
    assert not guard(machine, chat, "Edit b.py")


@pytest.mark.parametrize("reason", ["not with that file", "don't check this in"])
def test_a_refused_commit_stands_only_for_its_own_request(machine, reason):
    chat = told(machine, "Port the mailer.").refuse("Bash", {"command": "git commit -am Port"}, reason)
    assert reason in guard(machine, chat, "git commit -m Port")
    chat.committed("4f2a9c1", "Port the mailer").say("Ported.").user("Now repair the footer.")
    assert not guard(machine, chat, "git commit -m Footer")


def test_a_refused_deletion_is_about_its_path(machine):
    chat = told(machine, "Port the mailer.").refuse("Bash", {"command": "rm -r uploads"}, "those are real")
    assert guard(machine, chat, "rm -rf ./uploads/") and not guard(machine, chat, "rm -r exports")


# Sources: instruction files


def loading(machine, *files):
    """A chat in which the client recorded these files, each a path, a type and a text, as loaded."""
    listed = [{"path": str(machine.project / name), "type": kind, "content": text} for name, kind, text in files]
    return (
        Chat(machine.project).user("Port it.").row("attachment", attachment={"type": "instructions", "files": listed})
    )


@pytest.mark.parametrize("name", ["CLAUDE.md", ".claude/rules/git.md", "AGENTS.md"])
def test_a_file_that_the_client_loaded_is_quoted_by_name(machine, name):
    chat = loading(machine, (name, "Project", f"# Shop\n\nRun `make deploy` to ship.\n\n- {RULE}\n"))
    assert quotes(guard(machine, chat.compact())) == [f'{name} "{RULE}"']
    assert not guard(machine, chat, "make deploy")


def test_a_file_that_was_loaded_later_adds_to_the_first_ones(machine):
    nested = {"path": f"{machine.project}/api/CLAUDE.md", "type": "Project", "content": "Ask before pushing."}
    chat = loading(machine, ("CLAUDE.md", "Project", RULE))
    chat.row("attachment", attachment={"type": "nested_memory", "path": nested["path"], "content": nested})
    assert quotes(guard(machine, chat)) == [f'CLAUDE.md "{RULE}"', 'api/CLAUDE.md "Ask before pushing."']


def test_the_users_own_file_and_the_projects_of_the_same_name_both_count(machine):
    own = (machine.home / ".claude/CLAUDE.md", "User", RULE)
    shown = quotes(guard(machine, loading(machine, own, (".claude/CLAUDE.md", "Project", "Ask before pushing."))))
    assert [quote.split('"')[1] for quote in shown] == [RULE, "Ask before pushing."]


def test_the_models_own_memory_and_a_file_that_the_client_did_not_load_hold_nothing(machine):
    machine.write("CLAUDE.md", RULE)
    assert not guard(machine, loading(machine, ("memory/MEMORY.md", "AutoMem", RULE), ("AGENTS.md", "Project", "Hi.")))


@pytest.mark.parametrize("name", ["CLAUDE.md", ".claude/CLAUDE.md", "CLAUDE.local.md", "~/.claude/CLAUDE.md"])
def test_with_no_record_of_loaded_files_claude_md_is_read(machine, name):
    machine.write(name.replace("~", str(machine.home)), f"# Shop\n\nRun `make deploy` to ship.\n\n- {RULE}\n")
    chat = told(machine, "Port the mailer.")
    [quote] = quotes(guard(machine, chat))
    assert quote.endswith(f'{name.removeprefix("~/")} "{RULE}"') and not guard(machine, chat, "make deploy")
