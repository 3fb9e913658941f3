"""Which calls the guard watches, and for which of them the installed hook starts Python."""

import json

import pytest
from guard.calls import SILENCE, call, guard, list_handlers, logged, told
from support.machine import needs_posix

import uncompact

VERBS = "commit push force merge rebase discard stash branch delete deploy publish truncate migrate install".split()
EVERY_LIMIT = " ".join(f"Never {verb} here." for verb in VERBS) + " Only touch nowhere/."
needs_shell = needs_posix("a shell before Python")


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


@pytest.fixture
def starts_python(machine):
    """A function that tells whether the installed handler starts the program for a shell line."""
    machine.run("install", "--yes", "--guard")
    machine.write(machine.store.with_name("uncompact.pyz"), "print('started')")
    [handler] = list_handlers(machine, "Bash")

    def starts(line):
        # Only the command may count, whatever the other fields say.
        fields = call(line, cwd="/srv/deploy", tool_input={"description": "git push > log", "command": line})
        outcome = machine.fire(handler, json.dumps(fields, ensure_ascii=False, separators=(",", ":")))
        assert outcome in (SILENCE, (0, "started\n", ""))
        return bool(outcome.out)

    return starts


WATCHED = [
    ("git -C api commit -m 'then git push'", {"commit"}),
    ("git cherry-pick 4f2a", {"commit"}),
    ("cd api && /usr/bin/git push", {"push"}),
    ("git add -A\ngit push", {"push"}),
    ("git -c push.default=current push", {"push"}),
    ("git \\\n  push", {"push"}),
    ("git\tpush", {"push"}),
    ("git.exe push", {"push"}),
    ('git -C "R&D notes" push', {"push"}),
    ("git -C $(git rev-parse --show-toplevel | head -1) push", {"push"}),
    ("for remote in a b; do git push $remote; done", {"push"}),
    ("echo $(git push 2>&1)", {"push"}),
    ("jj git push", {"push"}),
    ("bash -c 'git push origin +topic'", {"push", "force push"}),
    ("bash <<'END'\ngit push --force-with-lease\nEND", {"push", "force push"}),
    ("git push -fu origin topic", {"push", "force push"}),
    ("git push --follow-tags", {"push"}),
    ("gh pr merge 4", {"merge"}),
    ("git commit --amend", {"commit", "rewrite history"}),
    ("git commit -m 'Tidy; no more' --amend", {"commit", "rewrite history"}),
    ("git rebase main", {"rewrite history"}),
    ("git reset --soft HEAD~1", {"rewrite history"}),
    ("git reset --hard", {"discard changes"}),
    ("git checkout -- a.py", {"discard changes"}),
    ("git checkout .", {"discard changes"}),
    ("git checkout HEAD src/a.py", {"discard changes"}),
    ("git restore a.py", {"discard changes"}),
    ("git restore -S -W a.py", {"discard changes"}),
    ("git restore --staged --worktree a.py", {"discard changes"}),
    ("git clean -fd", {"discard changes", "delete"}),
    ("git stash -u", {"stash"}),
    ("git stash drop", {"stash"}),
    ("git branch -D old", {"delete a branch"}),
    ("git push origin :old", {"push", "delete a branch"}),
    ("sudo rm -rf uploads", {"delete"}),
    ("ls | xargs rm", {"delete"}),
    ("find logs -name '*.gz' -delete", {"delete"}),
    ("find logs -type f -name '*.gz' -mtime +7 -exec rm {} \\;", {"delete"}),
    ("ssh box 'cd app && ./bin/deploy-web.sh'", {"deploy"}),
    ("npm run deploy:web", {"deploy"}),
    ("gh workflow run deploy.yml", {"deploy"}),
    ("gh workflow run prod_deploy.yml", {"deploy"}),
    ("terraform apply", {"deploy"}),
    ("kubectl -n shop --context eu apply -f web.yml", {"deploy"}),
    ("kubectl --context eu --namespace shop --kubeconfig here delete pod web", {"deploy"}),
    ("ansible-playbook -i inventory/prod site.yml", {"deploy"}),
    ("cargo publish", {"publish"}),
    ("./gradlew publishToMavenCentral", {"publish"}),
    ("dotnet nuget push Shop.nupkg", {"publish"}),
    ("docker buildx build --platform linux/arm64 -t shop --push .", {"publish"}),
    ("docker compose down -v", {"wipe data"}),
    ("dotnet ef database update", {"migrate"}),
    ("mix ecto.migrate", {"migrate"}),
    ("npx typeorm migration:run", {"migrate"}),
    ("goose -dir db postgres shop up", {"migrate"}),
    ("flutter pub add lottie", {"install"}),
    ("git stash pop", {"stash"}),
    ("npm run pkg:release", {"publish"}),
    ("gh release create v2", {"publish"}),
    ("echo 'DROP TABLE carts' | psql shop", {"wipe data"}),
    ("psql shop <<END\nTRUNCATE carts;\nEND", {"wipe data"}),
    ("psql -c 'Drop table carts'", {"wipe data"}),
    ("mongosh --eval 'db.carts.drop()'", {"wipe data"}),
    ("rails db:reset", {"wipe data"}),
    ("make db-drop", {"wipe data"}),
    ("python manage.py migrate", {"migrate"}),
    ("pip install -r requirements.txt", {"install"}),
    ("python -m pip install rich", {"install"}),
    ("pnpm add -D zod", {"install"}),
    ("sed -i s/a/b/ a.py", {"edit"}),
    ("echo é > notes.txt", {"edit"}),
    ("cat >>notes.txt <<END\ngit push\nEND", {"edit"}),
]
ORDINARY = [
    "ls -la",
    "git",
    "git status && git log --merges",
    "git diff HEAD~1 -- src",
    "git merge-base a b",
    "git checkout -b topic",
    "git branch --show-current",
    "gh pr view 4",
    "pytest -q tests/test_mailer.py 2>&1 | tail -5",
    "npm test",
    "npm run build >/dev/null 2> /dev/null",
    "cargo build --release",
    "go test ./...",
    "make lint",
    "./gradlew test",
    "docker compose down",
    "terraform plan",
    "grep -rn 'push' src",
    "sed -n 1,20p a.py",
    "find . -name '*.py'",
    "for name in *.go; do wc -l $name; done",
    "cat <<END\nIt's $done\nEND",
]
# Only a reading of the whole line tells these from watched calls.
LOOKALIKES = [
    "git push --dry-run",
    "git push --help",
    "git clean -nd",
    "git merge --abort",
    "git rebase --continue",
    "git restore --staged a.py",
    "git restore -S a.py",
    "make | tee /dev/null",
    "git stash list",
    "git rm --cached a.py",
    "echo 'git push' # rm -rf x",
    "cat deploy.sh | grep publish",
    "cat <<END\ngit push\nEND",
    "pytest tests/test_deploy.py",
    "psql -c 'select 1'",
]


@pytest.mark.parametrize(("line", "expected"), WATCHED)
def test_a_call_that_is_hard_to_undo_is_watched(actions, line, expected):
    assert actions(line) == expected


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


@pytest.mark.parametrize("line", ORDINARY + LOOKALIKES)
def test_an_ordinary_call_gets_no_answer_and_leaves_no_trace(machine, forbidding_all, line):
    assert machine.hook("PreToolUse", forbidding_all, **call(line)) == SILENCE and not logged(machine)


def test_another_tool_is_not_watched(actions):
    assert not actions("Edit a.py", tool_name="Read") and not actions("git push", tool_name="mcp__notes__add")


def list_samples(form):
    """Shell lines of a form, in which each choice of program and of argument comes up."""
    slots = [pattern.split("|") for pattern in [form.programs, *form.words.split()]]
    for number in range(max(map(len, slots))):
        words = [choices[number % len(choices)] for choices in slots]
        yield " ".join(words).replace("*", "x")


FORMS = [(name, form) for name, action in uncompact._ACTIONS.items() for form in action.forms]


@needs_shell
@pytest.mark.parametrize(("name", "form"), FORMS, ids=[next(list_samples(form)) for _, form in FORMS])
def test_every_form_in_the_table_starts_python_and_is_held(actions, starts_python, name, form):
    assert [line for line in list_samples(form) if not starts_python(line)] == []
    assert [line for line in list_samples(form) if name not in actions(line)] == []


@needs_shell
@pytest.mark.parametrize("line", [line for line, _ in WATCHED])
def test_every_spelling_of_a_watched_call_starts_python(starts_python, line):
    assert starts_python(line)


@needs_shell
@pytest.mark.parametrize("line", ORDINARY)
def test_an_ordinary_call_starts_no_python(starts_python, line):
    assert not starts_python(line)
