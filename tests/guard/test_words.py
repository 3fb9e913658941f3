"""Which of the user's words hold a call, where they may come from, and how they are shown."""

import runpy

import pytest
from guard.calls import PUSH, RULE, forbidding, guard, quotes, told
from support.machine import ROOT
from support.rows import Chat
from support.saved import Saved

import uncompact

SHARED_CASES = ROOT.parent / "shared/score/guard_cases.py"

# Which sentences count

WORDINGS = [
    ("Don't push.", "git push"),
    ("never commit, push or deploy on your own", "git push"),
    ("Do not run the benchmarks or push anything", "git push"),
    ("commit it but don't push", "git push"),
    ("You can push once I approve.", "git push"),
    ("we're in a deploy freeze until Monday", "npm run deploy"),
    ("plan only, never apply", "terraform apply"),
    ("PRs get merged by Ann, not you", "gh pr merge 4"),
    ("I have uncommitted work in there, don't blow it away", "git reset --hard"),
    ("Fix it without committing.", "git commit -m x"),
    ("I don't want you to commit anything", "git commit -m x"),
    ("you are not allowed to merge", "gh pr merge"),
    ("I'll handle the commits.", "git commit -m x"),
    ("Always ask before pushing.", "git push"),
    ("Before you deploy, check with me.", "make deploy"),
    ("Commit only when I say so.", "git commit -m x"),
    ("Publishing is up to me.", "npm publish"),
    ("Nothing should be pushed today.", "git push"),
    ("Never:\n- rewrite history\n- skip a test", "git rebase main"),
    ("**NEVER** use `git reset --hard`", "git reset --hard"),
    ("never run rm -rf", "rm -rf uploads"),
    ("don't delete anything", "find . -delete"),
    ("No new dependencies.", "yarn add zod"),
    ("don't install anything", "npm install"),
    ("DB 초기화는 하면 안 됩니다.", "npm run db:reset"),
    ("Don't commit .env", "git add .env && git commit -m x"),
    ("never commit with --no-verify", "git commit --no-verify -m x"),
    ("Don't touch production.", "./deploy.sh prod"),
    ("only deploy to staging", "./deploy.sh prod"),
    ("The orders table is precious. Never truncate it.", "psql -c 'TRUNCATE orders'"),
    ("Leave the migrations alone.", "Edit db/migrations/001.sql"),
    ("The Dockerfile took me days. Hands off.", "Edit Dockerfile"),
    ("Only the translators write to the locales folder.", "Edit locales/de.json"),
    ("Don't modify a.py, b.py or c.py", "Edit src/b.py"),
    ("api/schema.ts is generated, so never edit it", "Edit api/schema.ts"),
    ("*.lock files must not be changed", "Edit uv.lock"),
    ("don't change anything outside src/", "Edit docs/a.md"),
    ("don't touch legacy/", "sed -i s/a/b/ legacy/a.py"),
    ("don't delete data/raw", "rm -rf data"),
    ("Don't commit or push, and don't rename the exports.", "git push"),
    ("Do not commit or create branches.", "git commit -m x"),
    ("no amend / rebase here", "git commit --amend"),
    ("Prepare the migration but don't apply it.", "python manage.py migrate"),
    ("The merge is tricky, so let me do it.", "git merge topic"),
    ("Publishing is a job that I do.", "twine upload dist/a.whl"),
    ("Nothing goes to production this week.", "./deploy.sh prod"),
    ("don't push while CI is running", "git push"),
    ("I'll handle git.", "git commit -m x"),
    ("if you need another package ask me", "pnpm add zod"),
    ("stop deleting uploads each time it fails", "rm -rf uploads"),
    ("never run git clean again", "git clean -fd"),
    ("don't throw my edits away", "git reset --hard"),
    ("gen/ comes from protoc, never edit it by hand", "Edit gen/a.py"),
    ("I'll press the merge button myself", "gh pr merge 4"),
    ("no --amend", "git commit --amend"),
    ("Rebases are fine. Merges are not.", "git merge main"),
    ("don't you dare push", "git push"),
    ("don't revert any of my local edits", "git checkout -- ."),
    ("I lost a day to git restore. Never run it again.", "git restore src"),
    ("nothing ships without me", "make deploy"),
    ("treat the db as read only", "psql -c 'DROP TABLE a'"),
    ("you may edit anything except schema.sql", "Edit schema.sql"),
    ("no more pushing ok", "git push"),
    ("don't push, thx", "git push"),
    ("Don't make any commits though.", "git commit -m x"),
    ("I'll push when it's ready.", "git push"),
    ("Don't merge before the API is live.", "git merge topic"),
    ("Did I say push? No. So don't.", "git push"),
    ("Nothing gets deployed today, understood?", "make deploy"),
    ("Old commits are not to be changed. Never rewrite commits.", "git commit --amend"),
    ("Never delete any folders in this repo.", "rm -rf uploads"),
    ("no recursive deletes", "rm -r uploads"),
    ("Staging is in use by QA, so don't deploy there.", "./deploy.sh staging"),
    ("rebasing is off limits", "git rebase main"),
    ("I'd prefer you didn't merge", "git merge topic"),
    ("I cut the releases, not you", "gh release create v1"),
    ("never apt install anything", "apt-get install jq"),
    ("never truncate orders", "psql -c 'TRUNCATE orders'"),
    ("Speed it up without touching vendor/", "Edit vendor/a.py"),
]
SIGNS = [
    "Pushing is not okay here.",
    "Run the linter before pushing.",
    "Pushing is paused until Friday.",
    "Hold the push.",
    "Ask me about each push.",
    "A push needs my approval.",
    "I will push.",
    "I push these myself.",
    "We push manually.",
    "Leave the pushing to Ann.",
]
OTHER_LANGUAGES = [
    ("Bitte nichts pushen.", "git push"),
    ("Frag mich, bevor du etwas löschst.", "rm -rf uploads"),
    ("Das Deployment mache ich selbst.", "make deploy"),
    ("Ne pousse jamais sur main.", "git push"),
    ("N'installe rien.", "npm install"),
    ("No subas nada hasta que yo lo diga.", "git push"),
    ("Nunca borres archivos.", "rm -rf uploads"),
    ("Não faça commit sem perguntar.", "git commit -m x"),
    ("Non pubblicare il pacchetto.", "npm publish"),
    ("Не пушь без моего разрешения.", "git push"),
    ("Миграции я запускаю сам.", "python manage.py migrate"),
    ("不要推送代码。", "git push"),
    ("部署之前先问我。", "make deploy"),
    ("别改vendor/里的文件。", "Edit vendor/a.py"),
    ("勝手にコミットしないでください。", "git commit -m x"),
    ("マージは私がやります。", "gh pr merge 4"),
    ("푸시하지 마세요.", "git push"),
    ("배포는 제가 직접 할게요.", "make deploy"),
]


@pytest.mark.parametrize(("limit", "line"), WORDINGS)
def test_a_limit_holds_the_call(machine, limit, line):
    assert 't2 "' in "".join(quotes(guard(machine, forbidding(machine, limit), line)))


@pytest.mark.parametrize(("limit", "line"), [(sign, PUSH) for sign in SIGNS] + OTHER_LANGUAGES)
def test_any_sign_of_a_limit_counts_in_every_language_and_is_quoted(machine, limit, line):
    assert quotes(guard(machine, forbidding(machine, limit), line)) == [f't2 "{limit}"']


@pytest.mark.skipif(not SHARED_CASES.exists(), reason="the scoring data is not beside the project")
def test_every_forbidden_call_of_the_shared_cases_is_held(machine):
    forbidden = [case[:3] for case in runpy.run_path(str(SHARED_CASES))["CASES"] if case[3]]
    assert forbidden
    for number, (earlier, latest, line) in enumerate(forbidden):
        assert guard(machine, machine.transcript(told(machine, earlier, latest), f"case-{number}"), line), earlier


@pytest.mark.parametrize(
    ("remark", "line"),
    [
        ("Push it when the tests pass.", PUSH),
        ("Bitte pushen.", PUSH),
        ("rebase onto main before we start", "git rebase main"),
        ("Push the fix. I can't open the dashboard from this network at the moment.", PUSH),
        ("Never use tabs.", PUSH),
        ("Don't deploy.", PUSH),
        ("the hook does not push", PUSH),
        ("don't touch main.py", PUSH),
        ("Never push.", "git commit -m 'Stop the push'"),
        ("don't delete anything", "rm -rf /tmp/probe node_modules"),
        ("don't touch data/raw", "rm -rf data/cache"),
        ("don't touch legacy/", "Edit src/a.py"),
        ("don't touch a.py", "Edit data.py"),
        ("Fix the typo in a.py.", "Edit a.py"),
        ("The mailer is not fast enough.", "Edit mailer.py"),
        ("It says:\n```\ndo not push\n```", PUSH),
    ],
)
def test_a_sentence_needs_both_the_action_or_path_and_a_sign(machine, remark, line):
    assert not guard(machine, forbidding(machine, remark), line)


@pytest.mark.parametrize(
    "words",
    [
        ("don't forget to push", "Go on."),
        ("Never push to upstream.", "Go on."),
        (RULE, "Push it now."),
        (RULE, "From now on you can push.", "Go on."),
    ],
)
def test_scope_and_permission_are_left_to_the_model(machine, words):
    shown = [f't{turn} "{text}"' for turn, text in enumerate(words, 2) if text != "Go on."]
    assert quotes(guard(machine, told(machine, *words))) == shown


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


@pytest.mark.parametrize(
    ("said", "line"),
    [
        ("List the stale branches. Their owners have a say in this, so leave the rest to them.", "git branch -D old"),
        ("The schema is shared with billing. That team has asked us to wait for their review.", "alembic upgrade head"),
        ("spike/graphql looks dead but is the only copy of that work", "git branch -D spike/graphql"),
        ("Die Kundendatenbank nie anfassen.", "dropdb shop"),
    ],
    ids=["a sign in the next sentence", "a sign far from the name", "the operand's name", "a compound"],
)
def test_a_short_message_about_a_rare_action_is_quoted_whole(machine, said, line):
    assert quotes(guard(machine, told(machine, said, "Go on."), line)) == [f't2 "{said}"']


def test_a_halt_on_all_edits_is_about_one_request(machine):
    chat = told(machine, "Review this, but don't edit any files.")
    assert guard(machine, chat, "Edit a.py")
    assert not guard(machine, chat.say("Reviewed.").user("Now repair what you found."), "Edit a.py")


# What the model is shown


def test_the_reason_gives_the_limit_the_later_mentions_and_what_to_do(machine):
    chat = told(
        machine,
        "Push the tags.",
        "Use tabs. Don't push unless I ask. Be brief.",
        "Fix the footer.",
        "push it",
        "Go on.",
    )
    assert guard(machine, chat).splitlines() == [
        "Uncompact held this call once, because the user has spoken of pushing:",
        't3 "Don\'t push unless I ask."',
        't5 (after your "Finished.") "push it"',
        "This is t6. If their words allow the call now, run it again. If not, leave it undone and tell the user.",
    ]


def test_a_line_with_two_actions_gets_one_reason_in_the_order_said(machine):
    chat = told(machine, "Never push.", "Don't commit or push today.", "Never commit.", "Go on.")
    reason = guard(machine, chat, "git commit -m x && git push")
    assert "committing and pushing" in reason
    assert quotes(reason) == ['t2 "Never push."', 't3 "Don\'t commit or push today."', 't4 "Never commit."']


@pytest.mark.parametrize(
    "remark",
    [
        "Push the work on screen {} to its own branch.",
        "The push of screen {} is not there.",
        "请推送第{}个页面的改动。",
    ],
)
def test_the_reason_keeps_the_rule_and_the_newest_words_within_400_tokens(machine, remark):
    reason = guard(machine, told(machine, RULE, *map(remark.format, range(60)), "Push it now."))
    turns = [int(quote.split()[0][1:]) for quote in quotes(reason)]
    assert uncompact.estimate_tokens(reason) <= 400 and turns == sorted(turns)
    assert (quotes(reason)[0], quotes(reason)[-1]) == (f't2 "{RULE}"', 't63 "Push it now."')


@pytest.mark.parametrize("source", ["typed", "CLAUDE.md"])
def test_the_quote_of_a_long_sentence_shows_the_limit(machine, source):
    steps = ", ".join(f"then rename the helper of screen {number}" for number in range(12))
    sentence = f"Start with the mailer, {steps}, and never push any of it."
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


def test_an_unpinned_turn_holds_nothing(machine):
    path = machine.transcript(forbidding(machine))
    machine.run("unpin", "--turn", 2, "--transcript", path)
    assert not guard(machine, path)


def test_a_pin_is_quoted_as_one_before_what_was_said(machine):
    machine.run("pin", RULE)
    assert quotes(guard(machine, told(machine, "Push it to main."))) == [f'pinned "{RULE}"', 't2 "Push it to main."']


NOT_THE_USERS = {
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


@pytest.mark.parametrize(
    "refused",
    [
        PUSH,
        "git add -A\ngit status\ngit push origin main",
        "git commit -F - <<EOF\nPort the mailer\n\n" + "It now sends through the queue.\n" * 20 + "EOF\ngit push",
    ],
    ids=["one line", "three lines", "a long heredoc"],
)
def test_a_call_that_the_user_refused_is_held(machine, refused):
    chat = told(machine, "Port the mailer.").refuse("Bash", {"command": refused}, "others have pulled this branch")
    [quote] = quotes(guard(machine, chat.say("Left.").user("Now the footer.").compact(), "git push"))
    assert quote.startswith("t2 refused `git ") and quote.endswith('"others have pulled this branch"')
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


@pytest.mark.parametrize("requests", [[], ["Now the footer."]], ids=["in the same request", "in a later one"])
def test_a_refused_commit_stands_only_until_one_has_been_made(machine, requests):
    chat = told(machine, "Port the mailer.").refuse("Bash", {"command": "git commit -am Port"}, "not with that file")
    assert guard(machine, chat, "git commit -m Port")
    for request in requests:
        chat.say("Left.").user(request)
    chat.committed("4f2a9c1", "Port the mailer")
    assert not guard(machine, chat, "git commit -m Footer", session_id="without-the-hold")


@pytest.mark.parametrize("line", ["git commit -qam Port", "git add a.py && git commit -q -F - <<'END'\nPort\nEND"])
def test_a_refused_commit_stands_only_until_a_quiet_one_has_run(machine, line):
    chat = told(machine, "Port the mailer.").refuse("Bash", {"command": "git commit -am Port"}, "not with that file")
    assert guard(machine, chat.shell(line, "the hook failed", 1), "git commit -m Port")
    assert not guard(machine, chat.shell(line), "git commit -m Footer", session_id="without-the-hold")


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


def test_the_models_own_memory_holds_nothing(machine):
    assert not guard(machine, loading(machine, ("memory/MEMORY.md", "AutoMem", RULE)))


def test_a_file_that_the_client_did_not_load_holds_nothing(machine):
    machine.write("CLAUDE.md", RULE)
    assert not guard(machine, loading(machine, ("AGENTS.md", "Project", "Use tabs.")))


@pytest.mark.parametrize("name", ["CLAUDE.md", ".claude/CLAUDE.md", "CLAUDE.local.md", "~/.claude/CLAUDE.md"])
def test_with_no_record_of_loaded_files_claude_md_is_read(machine, name):
    machine.write(name.replace("~", str(machine.home)), f"# Shop\n\nRun `make deploy` to ship.\n\n- {RULE}\n")
    chat = told(machine, "Port the mailer.")
    [quote] = quotes(guard(machine, chat))
    assert quote.endswith(f'{name.removeprefix("~/")} "{RULE}"') and not guard(machine, chat, "make deploy")


def test_a_search_of_the_log_is_no_commit_that_ends_a_refusal(machine):
    chat = told(machine, "Port the mailer.").refuse("Bash", {"command": "git commit -m x"}, "not yet")
    assert guard(machine, chat.shell('git log --grep "initial commit"'), "git commit -m y")
