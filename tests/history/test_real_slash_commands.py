"""The slash commands, proved against the real Claude Code."""

import json

from support.conversation import (
    GOAL,
    OTHER_GOAL,
    PIN,
    RULE,
    assert_has_nothing,
    assert_has_the_words_once,
    begin,
    install,
    next_request,
    request_after_compaction,
)
from support.past import OLD, unlike_turns
from support.saved import Saved

VERBS = ("brief", "learn", "pin", "resume", "sessions", "unpin")


def shown_without_the_model(client, prompt):
    asked = len(client.requests)
    shown = client.turn(prompt)
    assert len(client.requests) == asked
    return shown


def test_all_six_commands_answer_and_lists_do_not_pass_through_the_model(machine, client, either_install):
    text = """Print "it's $HOME" and `touch ran` or $(touch ran) as they are."""
    begin(client)
    earlier = client.session_id
    assert {f"uncompact:{verb}" for verb in VERBS} <= set(client.slash_commands)
    assert RULE in shown_without_the_model(client, "/uncompact:brief").partition("[Uncompact]")[2]

    client.start()
    listing = shown_without_the_model(client, "/uncompact:sessions ledger")
    assert earlier[:8] in listing and GOAL in listing
    assert_has_nothing(next_request(client))

    client.turn("/uncompact:resume")
    assert_has_the_words_once(client.requests[-1])
    client.turn("/uncompact:learn")
    assert f'"{RULE}"' in client.requests[-1].partition("Propose up to a dozen")[2]

    client.turn(f"/uncompact:pin {text}")
    assert json.loads(machine.pins.read_text())["projects"] == {str(machine.project): [text]}
    assert "touch ran" in shown_without_the_model(client, "/uncompact:pin")
    client.turn("/uncompact:unpin 1")
    assert machine.run("pin", "--json").json == [] and "The user withdrew" in client.requests[-1]
    assert not (machine.project / "ran").exists() and not client.questions


def test_what_the_client_restores_of_the_commands_after_a_compaction_is_harmless(machine, client, either_install):
    removed = "Wombats come before quokkas."
    begin(client)
    client.start()
    client.turn(OTHER_GOAL)
    for line in (f"pin {removed}", f"pin {PIN}", "unpin 1", "brief", "sessions", "resume"):
        client.turn(f"/uncompact:{line}")
    client.turn("Start with the glossary page.")

    request = request_after_compaction(client)
    assert request.count(PIN) == 1 and "Start with the glossary page." in request
    assert not [word for word in ("Wombats", "come before", "quokkas") if word in request]
    assert not [order for order in ("and wait", "Tell the user", "Confirm it") if order in request]


def test_learn_gives_the_model_more_than_one_hook_may_print(machine, client, either_install):
    unlike_turns(Saved(machine, OLD), "Always keep the {} apart from the {} and under the {} at night.", 400).save()
    lines = machine.run("learn").out.splitlines()[1:-1]
    assert len("\n".join(lines)) > 20_000

    client.turn("/uncompact:learn")
    [request] = client.requests
    assert [line for line in lines if request.count(line.partition(" ")[2]) != 1] == []
    assert request.count("Propose up to a dozen") == 1


def test_the_commands_work_in_an_old_client(machine, old_client):
    install(machine)
    begin(old_client)
    old_client.start()
    old_client.turn("/uncompact:resume ledger")
    assert_has_the_words_once(old_client.requests[-1])
    old_client.turn(f"/uncompact:pin {PIN}")
    assert machine.run("pin", "--json").json == [{"number": 1, "text": PIN}]
