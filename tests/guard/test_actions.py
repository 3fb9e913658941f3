"""Which calls the guard watches."""

import pytest
from guard.calls import SILENCE, call, guard, logged, split_cases, told

import uncompact

VERBS = "commit push force merge rebase discard stash branch delete deploy publish truncate migrate install".split()
EVERY_LIMIT = " ".join(f"Never {verb} here." for verb in VERBS) + " Only touch nowhere/."


@pytest.fixture
def forbidding_all(machine):
    return machine.transcript(told(machine, EVERY_LIMIT, "Port the mailer."))


@pytest.fixture
def actions(machine, forbidding_all):
    """A function from a shell line to the actions for which it is held."""

    def list_actions(line, **fields):
        if not guard(machine, forbidding_all, line, **fields):
            return set()
        return set(logged(machine)[-1][1].removeprefix("held: ").split(", "))

    return list_actions


WATCHED = {
    "commit": "git -C api commit -m 'then git push' ¦ git cherry-pick 4f2a",
    "push": """cd api && /usr/bin/git push ¦ git -c push.default=current push ¦ git.exe push
        git -C $(git rev-parse --show-toplevel | head -1) push ¦ for remote in a b; do git push $remote; done
        echo $(git push 2>&1) ¦ jj git push ¦ git push --follow-tags""",
    "force push, push": "bash -c 'git push origin +topic' ¦ git push -fu origin topic",
    "merge": "gh pr merge 4",
    "commit, rewrite history": "git commit --amend ¦ git commit -m 'Tidy; no more' --amend",
    "rewrite history": "git rebase main ¦ git reset --soft HEAD~1",
    "discard changes": """git reset --hard ¦ git checkout -- a.py ¦ git checkout . ¦ git checkout HEAD src/a.py
        git restore a.py ¦ git restore -S -W a.py ¦ git restore --staged --worktree a.py""",
    "delete, discard changes": "git clean -fd",
    "stash": "git stash -u ¦ git stash drop ¦ git stash pop",
    "delete a branch": "git branch -D old",
    "delete a branch, push": "git push origin :old",
    "delete": "sudo rm -rf uploads ¦ ls | xargs rm ¦ find logs -name '*.gz' -delete",
    "deploy": """ssh box 'cd app && ./bin/deploy-web.sh' ¦ npm run deploy:web ¦ gh workflow run deploy.yml
        gh workflow run prod_deploy.yml ¦ terraform apply ¦ kubectl -n shop --context eu apply -f web.yml
        kubectl --context eu --namespace shop --kubeconfig here delete pod web
        ansible-playbook -i inventory/prod site.yml ¦ ./checkout-deploy.sh ¦ ./testbed-deploy.sh
        ./deploy.sh --dry-run=false ¦ kubectl apply --dry-run=none -f web.yml""",
    "publish": """cargo publish ¦ ./gradlew publishToMavenCentral ¦ dotnet nuget push Shop.nupkg
        docker buildx build --platform linux/arm64 -t shop --push . ¦ npm run pkg:release ¦ gh release create v2
        npm publish --dry-run=False ¦ cargo publish --dry-run=0""",
    "wipe data": """docker compose down -v ¦ echo 'DROP TABLE carts' | psql shop ¦ psql -c 'Drop table carts'
        mongosh --eval 'db.carts.drop()' ¦ rails db:reset ¦ make db-drop""",
    "migrate": """dotnet ef database update ¦ mix ecto.migrate ¦ npx typeorm migration:run
        goose -dir db postgres shop up ¦ python manage.py migrate""",
    "install": """flutter pub add lottie ¦ pip install -r requirements.txt ¦ python -m pip install rich
        pnpm add -D zod""",
    "edit": "sed -i s/a/b/ a.py ¦ echo é > notes.txt",
}
SPELT_ODDLY = [
    ("push", "git add -A\ngit push"),
    ("push", "git \\\n  push"),
    ("push", "git\tpush"),
    ("push", 'git -C "R&D notes" push'),
    ("force push, push", "bash <<'END'\ngit push --force-with-lease\nEND"),
    ("delete", "find logs -type f -name '*.gz' -mtime +7 -exec rm {} \\;"),
    ("wipe data", "psql shop <<END\nTRUNCATE carts;\nEND"),
    ("edit", "cat >>notes.txt <<END\ngit push\nEND"),
]
UNWATCHED = {
    "ordinary": """ls -la ¦ git ¦ git status && git log --merges ¦ git diff HEAD~1 -- src ¦ git merge-base a b
        git checkout -b topic ¦ git branch --show-current ¦ gh pr view 4
        pytest -q tests/test_mailer.py 2>&1 | tail -5 ¦ npm test ¦ npm run build >/dev/null 2> /dev/null
        cargo build --release ¦ go test ./... ¦ make lint ¦ ./gradlew test ¦ docker compose down ¦ terraform plan
        grep -rn 'push' src ¦ sed -n 1,20p a.py ¦ find . -name '*.py' ¦ for name in *.go; do wc -l $name; done""",
    "dry run": """git push --dry-run ¦ git push --help ¦ git clean -nd ¦ git push -n ¦ npm publish --dry-run=true
        kubectl apply --dry-run=client -f web.yml""",
    "lookalike": """git merge --abort ¦ git rebase --continue ¦ git restore --staged a.py ¦ git restore -S a.py
        make | tee /dev/null ¦ git stash list ¦ git rm --cached a.py ¦ echo 'git push' # rm -rf x
        cat deploy.sh | grep publish ¦ pytest tests/test_deploy.py ¦ psql -c 'select 1' ¦ ./test-deploy.sh
        ./check_deploy.sh""",
}


@pytest.mark.parametrize(("expected", "line"), split_cases(WATCHED) + SPELT_ODDLY)
def test_a_call_that_is_hard_to_undo_is_watched(actions, line, expected):
    assert actions(line) == set(expected.split(", "))


@pytest.mark.parametrize("line", ["npm run migrate:reset", "npm run db:migrate:reset"])
def test_a_task_that_resets_the_migrations_wipes_data(actions, line):
    assert "wipe data" in actions(line)


@pytest.mark.parametrize(
    ("line", "is_held"),
    [
        ("sed -i 's/a/b/' config/*.yml", True),
        ("sed -i '' -e 's/a/b/' -e '/c/d' 'config/prod.yml'", True),
        ("perl -pi -e 's/a/b/' 'my app/config/prod.yml'", True),
        ("cp notes.yml config/prod.yml", True),
        ("cp config/prod.yml notes.yml", False),
        ("rm config/*", True),
        ("rm config/*.json", False),
        ("sed -i '\\,config/prod.yml,d' notes.txt", False),
        ("git clean -dx -e config/prod.yml", False),
    ],
)
def test_the_paths_of_a_command_are_told_from_its_other_arguments(machine, line, is_held):
    assert bool(guard(machine, told(machine, "Never touch config/prod.yml.", "Port the mailer."), line)) == is_held


def test_powershell_is_watched_too(actions):
    assert actions("Remove-Item -Recurse uploads; git push", tool_name="PowerShell") == {"delete", "push"}


@pytest.mark.parametrize("line", [*(line for _, line in split_cases(UNWATCHED)), "cat <<END\ngit push\nEND"])
def test_an_ordinary_call_gets_no_answer_and_leaves_no_trace(machine, forbidding_all, line):
    assert machine.hook("PreToolUse", forbidding_all, **call(line)) == SILENCE and not logged(machine)


def test_another_tool_is_not_watched(actions):
    assert not actions("Edit a.py", tool_name="Read") and not actions("git push", tool_name="mcp__notes__add")


def list_samples(form):
    """Shell lines of a form, in which each choice of program and of argument comes up."""
    slots = [pattern.split("|") for pattern in [form.programs, *form.words]]
    for number in range(max(map(len, slots))):
        words = [choices[number % len(choices)] for choices in slots]
        yield " ".join(words).replace("*", "x")


@pytest.mark.parametrize("name", uncompact.ACTIONS)
def test_every_form_in_the_table_is_watched(actions, name):
    lines = [line for form in uncompact.ACTIONS[name].forms for line in list_samples(form)]
    assert [line for line in lines if name not in actions(line)] == []
