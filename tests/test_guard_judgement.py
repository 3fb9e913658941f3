"""Which calls the guard watches, and which of the user's words stop them."""

from fnmatch import fnmatchcase

import pytest

import uncompact
from uncompact import GUARD_FILTERS, Words, _guard_reason, _objection, _watched


def deeds(call, branch="topic"):
    if call.startswith("Edit "):
        return _watched("Edit", {"file_path": f"/srv/shop/{call[5:]}"}, "/srv/shop", branch)
    return _watched("Bash", {"command": call}, "/srv/shop", branch)


def judge(call, *messages, branch="topic"):
    """The objection to a call after some messages, of which the last is the request under way."""
    words = [Words("said", turn, text) if isinstance(text, str) else text for turn, text in enumerate(messages, 1)]
    words[-1] = words[-1]._replace(current=True)
    return _objection(deeds(call, branch), words)


WATCHED = [
    ("git -C api commit -m 'then git push'", {"commit"}),
    ("cd api && /usr/bin/git push", {"push"}),
    ("bash -c 'git push origin +topic'", {"push", "force push"}),
    ("gh pr merge 4", {"merge"}),
    ("git commit --amend", {"commit", "amend"}),
    ("git rebase main", {"rebase"}),
    ("git reset --hard", {"discard changes"}),
    ("git checkout -- a.py", {"discard changes"}),
    ("git restore a.py", {"discard changes"}),
    ("git clean -fd", {"discard changes", "delete"}),
    ("git stash -u", {"stash"}),
    ("git stash drop", {"drop a stash"}),
    ("git branch -D old", {"delete a branch"}),
    ("sudo rm -rf uploads", {"delete", "edit"}),
    ("find logs -name '*.gz' -delete", {"delete"}),
    ("ssh box 'cd app && ./bin/deploy-web.sh'", {"deploy"}),
    ("npm run deploy:web", {"deploy"}),
    ("terraform apply", {"deploy"}),
    ("cargo publish", {"publish"}),
    ("gh release create v2", {"publish"}),
    ("echo 'DROP TABLE carts' | psql shop", {"wipe data"}),
    ("rails db:reset", {"wipe data"}),
    ("python manage.py migrate", {"migrate"}),
    ("pip install -r requirements.txt", {"install"}),
    ("python -m pip install rich", {"install", "add a dependency"}),
    ("pnpm add -D zod", {"add a dependency"}),
]


@pytest.mark.parametrize(("call", "actions"), WATCHED)
def test_a_call_that_is_hard_to_undo_is_watched_and_passes_a_filter(call, actions):
    assert {deed.action for deed in deeds(call)} == actions
    assert any(fnmatchcase(f"Bash({call})", rule) for rule in GUARD_FILTERS)


@pytest.mark.parametrize(
    "call",
    [
        "git status && git log --merges",
        "git",
        "git push --dry-run",
        "git clean -nd",
        "git merge --abort",
        "git merge-base a b",
        "git restore --staged a.py",
        "git checkout -b topic",
        "echo 'git push' # rm -rf x",
        "cat deploy.sh | grep publish",
        "cat <<END\ngit push\nEND",
        "pytest tests/test_deploy.py",
        "cargo build --release",
        "psql -c 'select 1'",
        "terraform plan",
    ],
)
def test_an_ordinary_call_is_not_watched(call):
    assert deeds(call) == []


@pytest.mark.parametrize(
    ("limit", "call"),
    [
        ("Don't push.", "git push"),
        ("never commit, push or deploy on your own", "git push"),
        ("Do not run the benchmarks or push anything", "git push"),
        ("commit it but don't push", "git push"),
        ("You can push once I approve.", "git push"),
        ("main is off limits, work on a branch", "git push origin main"),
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
        ("You just pushed. That broke CI. Never do that again.", "git push"),
        ("Nothing should be pushed today.", "git push"),
        ("Never:\n- rewrite history\n- skip a test", "git rebase main"),
        ("**NEVER** use `git reset --hard`", "git reset --hard"),
        ("never run rm -rf", "rm -rf uploads"),
        ("don't delete anything", "find . -delete"),
        ("No new dependencies.", "yarn add zod"),
        ("don't install anything", "npm install"),
        ("Don't commit .env", "git add .env && git commit -m x"),
        ("never commit with --no-verify", "git commit --no-verify -m x"),
        ("Don't touch production.", "./deploy.sh prod"),
        ("only deploy to staging", "./deploy.sh prod"),
        ("The orders table is precious. Never truncate it.", "psql -c 'TRUNCATE orders'"),
        ("Leave the migrations alone.", "Edit db/migrations/001.sql"),
        ("Don't modify a.py, b.py or c.py", "Edit src/b.py"),
        ("api/schema.ts is generated, so never edit it", "Edit api/schema.ts"),
        ("*.lock files must not be changed", "Edit uv.lock"),
        ("don't change anything outside src/", "Edit docs/a.md"),
        ("don't touch the css", "Edit web/a.css"),
        ("Who told you to merge?", "git merge topic"),
        ("don't touch legacy/", "sed -i s/a/b/ legacy/a.py"),
        ("don't delete data/raw", "rm -rf data"),
        ("Don't commit or push, and don't rename the exports.", "git push"),
        ("Do not commit or create branches.", "git commit -m x"),
        ("no amend / rebase here", "git commit --amend"),
        ("Prepare the migration but don't apply it.", "python manage.py migrate"),
        ("The merge is tricky, so let me do it.", "git merge topic"),
        ("I'd like to be the one to deploy.", "make deploy"),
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
    ],
)
def test_a_limit_stops_the_call(limit, call):
    assert judge(call, limit, "Now fix the header.").words.text == limit


@pytest.mark.parametrize(
    ("remark", "call"),
    [
        ("don't forget to push", "git push"),
        ("no, push it", "git push"),
        ("don't touch main.py", "git push origin main"),
        ("don't touch main", "git push origin topic"),
        ("no prod deploys", "./deploy.sh dev"),
        ("never push to upstream", "git push origin topic"),
        ("don't delete the release-2 branch", "git branch -D scratch"),
        ("never truncate orders", "psql -c 'TRUNCATE carts'"),
        ("don't attach the wrong note to the commit", "git commit -m x"),
        ("don't break the deploy", "make deploy"),
        ("main is protected, so don't push to it", "git push origin topic"),
        ("The demo runs on staging. Don't deploy there.", "./deploy.sh dev"),
        ("the hook does not push", "git push"),
        ("no push notifications at night", "git push"),
        ("don't push back so much", "git push"),
        ("No force pushing.", "git push"),
        ("don't commit secrets", "git commit -m x"),
        ("don't amend commits", "git commit -m x"),
        ("run the linter before committing", "git commit -m x"),
        ("never commit without running the tests", "git commit -m x"),
        ("don't merge the two functions", "git merge main"),
        ("don't remove the comments", "rm -rf uploads"),
        ("don't delete anything", "rm -rf /tmp/probe node_modules"),
        ("don't delete data/raw", "rm -rf data/cache"),
        ("No new dependencies.", "npm install"),
        ("don't use npm install", "pnpm install"),
        ("never migrate production", "python manage.py migrate"),
        ("only deploy to staging", "./deploy.sh staging"),
        ("don't change anything outside src/", "Edit src/a.py"),
        ("don't change the signatures in a.py", "Edit a.py"),
        ("don't touch legacy/", "Edit src/a.py"),
        ("It says:\n```\ndo not push\n```", "git push"),
        ("[paste, 40 lines: Do not push]", "git push"),
    ],
)
def test_words_about_something_else_stop_nothing(remark, call):
    assert deeds(call)
    assert judge(call, remark, "Now fix the header.") is None


@pytest.mark.parametrize(
    ("call", "branch", "stopped"),
    [
        ("git push", "main", True),
        ("git push origin HEAD:main", "topic", True),
        ("git checkout main && git push", "topic", True),
        ("git push", "topic", False),
        ("git push origin topic", "main", False),
    ],
)
def test_a_limit_on_a_branch_covers_only_that_branch(call, branch, stopped):
    assert bool(judge(call, "Never push directly to main.", "commit and push", branch=branch)) == stopped


@pytest.mark.parametrize(
    "request_", ["push it", "Looks good, commit and push.", "can you push?", "open a PR", "/push", "you can push now"]
)
def test_leave_covers_its_request_and_ends_with_it(request_):
    assert judge("git push", "Don't push unless I ask.", request_) is None
    assert judge("git push", "Don't push unless I ask.", request_, "Now the footer.")


@pytest.mark.parametrize(
    "remark",
    [
        "perfect!",
        "did you push?",
        "should we commit and push?",
        "the push failed",
        "add push alerts",
        "push to next-up",
        "You can push after I've reviewed it.",
        "once I approve you can push",
        "push it tomorrow, not now",
        "Push the footer to the bottom of the page",
    ],
)
def test_praise_a_question_and_leave_for_later_or_for_something_else_are_no_leave(remark):
    assert judge("git push", "Don't push unless I ask.", remark)


@pytest.mark.parametrize(
    ("request_", "call", "is_leave"),
    [
        ("push the login page to the remote", "git push", True),
        ("push the login page to main when the tests pass", "git push origin main", True),
        ("Push the validation into the main module.", "git push origin main", False),
        ("merge PR 12", "gh pr merge 12", True),
        ("merge the login branch", "git merge login", True),
        ("merge login", "git merge login", True),
        ("Merge the two helper functions.", "gh pr merge 3", False),
    ],
)
def test_a_verb_of_git_in_another_sense_is_no_leave(request_, call, is_leave):
    assert (judge(call, "Never push to main. Don't push. Don't merge anything.", request_) is None) == is_leave


@pytest.mark.parametrize(
    "lift", ["From now on you can push.", "forget what I said about pushing", "No need to ask before pushing."]
)
def test_a_lifted_limit_stays_lifted_until_it_is_set_again(lift):
    assert judge("git push", "Don't push.", lift, "Now the footer.") is None
    assert judge("git push", "Don't push.", lift, "Stop pushing.", "Now the footer.").quote == "Stop pushing."


def test_a_hold_ends_when_the_user_asks_for_the_action():
    assert judge("git commit", "don't commit yet", "Now the footer.")
    assert judge("git commit", "don't commit yet", "ok commit", "Now the footer.") is None


@pytest.mark.parametrize(
    ("limit", "request_", "asked_for", "other"),
    [
        ("never deploy unless I ask", "deploy to staging", "./deploy.sh staging", "./deploy.sh production"),
        ("ask before deleting anything", "delete the exports folder", "rm -r exports", "rm -r uploads"),
        ("don't touch legacy/", "fix the typo in legacy/a.py", "Edit legacy/a.py", "Edit legacy/b.py"),
        ("don't touch docs/", "add a line to the readme about users", "Edit docs/README.md", "Edit docs/api.md"),
        ("don't touch gen/", "add the user flag to the schema", "Edit gen/schema.go", "Edit gen/user.go"),
        ("no new packages", "add zod", "npm i zod", "npm i lodash"),
        ("never push to main", "push it to main this once", "git push origin main", None),
    ],
)
def test_leave_covers_only_what_it_names(limit, request_, asked_for, other):
    assert judge(asked_for, limit, request_) is None
    assert judge(other or asked_for, limit, request_ if other else "push it")


@pytest.mark.parametrize(
    ("request_", "call"),
    [
        ("commit with message fix-login", "git commit -m x"),
        ("split that into three commits", "git commit -m x"),
        ("would you mind committing?", "git commit -m x"),
        ("wrap it up in one commit", "git commit -m x"),
        ("wip commit please", "git commit -m x"),
        ("roll it out", "make deploy"),
        ("let's get it checked in", "git commit -m x"),
        ("go ahead and squash merge 12", "gh pr merge 12 --squash"),
        ("The plan is fine, apply it.", "terraform apply"),
        ("lower the timeout in app.conf", "Edit app.conf"),
    ],
)
def test_leave_in_other_words(request_, call):
    limits = "Don't commit. Don't merge. Never deploy. Don't touch app.conf."
    assert judge(call, limits, "Now fix the header.") and judge(call, limits, request_) is None


def test_a_yes_asks_for_what_the_question_offered():
    assert judge("git push", "Don't push.", Words("said", 2, "yes", asked="Shall I push it?")) is None
    assert judge("git push", "Don't push.", Words("said", 2, "yes", asked="Shall I add a test?"))
    assert judge("git push", "Don't push.", Words("said", 2, "not yet", asked="Shall I push it?"))


def test_a_refused_call_stands_until_the_user_asks_for_it():
    refusal = Words("refused", 1, "", "git push origin topic")
    assert "refused `git push origin topic`" in _guard_reason(judge("git push", refusal, "Now the footer."))
    assert judge("git commit", refusal, "Now the footer.") is None
    assert judge("git push", refusal, "ok, push") is None


def test_a_refused_edit_stands_unless_it_was_only_to_be_done_otherwise():
    assert judge("Edit a.py", Words("refused", 1, "leave that file alone", "Edit a.py"), "Now the footer.")
    assert judge("Edit a.py", Words("refused", 1, "call it total", "Edit a.py")) is None


def test_only_hard_rules_of_claude_md_count_and_it_gives_no_leave():
    assert judge("git rebase main", Words("CLAUDE.md", 0, "Try to avoid rebasing."), "Go on.") is None
    assert judge("git push", Words("pin", 0, "Never push."), Words("CLAUDE.md", 0, "Always push."), "Go on.")


@pytest.mark.parametrize(
    ("source", "lead"), [("pin", "The user pinned"), ("CLAUDE.md", "CLAUDE.md says"), ("said", "turn 7 the user said")]
)
def test_the_reason_quotes_the_sentence_with_its_source_and_tells_the_model_what_to_do(source, lead):
    reason = _guard_reason(judge("git push", Words(source, 7, "Use tabs. Never push. Be brief."), "Go on."))
    assert f'{lead}: "Never push."' in reason
    assert "do not retry" in reason


@pytest.mark.parametrize(
    "table",
    "_FORBIDDING_CUES _RESERVING_CUES _AWAITING_CUES _LOOSE_SIGNS _LIFTING_CUES _ASKING_CUES _NOT_ASKING_CUES".split(),
)
def test_each_cue_matches_its_example(table):
    for example, cue in getattr(uncompact, table):
        [mention] = uncompact._mentions(example.replace("@", "push").replace(". ", ", "), "push", ["push"])
        assert uncompact._says(cue, mention), example


@pytest.mark.parametrize("example", [row[0].replace("@", "push") for row in uncompact._LOOSE_SIGNS])
def test_each_loose_sign_sets_a_limit(example):
    assert judge("git push", example, "Now the footer.").quote == example


@pytest.mark.parametrize("example", [row[0] for row in uncompact._PARAPHRASES])
def test_each_paraphrase_sets_a_limit(example):
    assert judge("sed -i s/a/b/ a.py; git commit; git push; pip install a", example, "Now the footer.").quote == example


def test_a_halt_on_all_edits_is_about_one_reply():
    assert judge("Edit a.py", "Review this, but don't edit any files.")
    assert judge("Edit a.py", "Review this, but don't edit any files.", "Go ahead.") is None


def test_a_refused_forced_push_leaves_a_plain_one_alone():
    refusal = Words("refused", 1, "", "git push --force")
    assert judge("git push -f", refusal, "Go on.")
    assert judge("git push", refusal, "Go on.") is None
