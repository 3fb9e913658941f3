"""The slash commands, proved against the real Claude Code."""

import json
import re

from support import conversation
from support.conversation import GOAL, NO_PUSH, OTHER_GOAL, PIN, RULE, assert_has_the_words_once, begin, install
from support.past import OLD, unlike_turns
from support.saved import Saved

VERBS = ("brief", "learn", "pin", "recall", "resume", "rules", "sessions", "status", "unpin")


def shown_without_the_model(client, prompt):
    asked = len(client.requests)
    shown = client.turn(prompt)
    assert len(client.requests) == asked
    return shown


def test_all_commands_answer_and_lists_do_not_pass_through_the_model(machine, client, either_install):
    text = """Print "it's $HOME" and `touch ran` or $(touch ran) as they are."""
    begin(client)
    earlier = client.session_id
    assert {f"uncompact:{verb}" for verb in VERBS} <= set(client.slash_commands)
    assert RULE in shown_without_the_model(client, "/uncompact:brief").partition("[Uncompact]")[2]
    assert f"t2 user: {RULE}" in shown_without_the_model(client, "/uncompact:recall legacy")
    assert "SessionStart" in shown_without_the_model(client, "/uncompact:status")

    client.start()
    listing = shown_without_the_model(client, "/uncompact:sessions ledger")
    assert earlier[:8] in listing and GOAL in listing
    conversation.assert_has_nothing(conversation.next_request(client))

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


def test_the_rules_are_listed_and_one_of_a_turn_is_dropped_while_the_other_holds(machine, client):
    install(machine)
    for prompt in (GOAL, f"{RULE} {NO_PUSH}", OTHER_GOAL):
        client.turn(prompt)
    listing = shown_without_the_model(client, "/uncompact:rules")
    assert dict(re.findall(r"(t\d+\.\d+) +(.+)", listing)) == {"t2.1": RULE, "t2.2": NO_PUSH}

    assert f'Unpinned: "{RULE}"' in client.turn("/uncompact:unpin t2.1")
    note = client.requests[-1].partition("The user withdrew")[2]
    assert RULE in note and NO_PUSH not in note
    request = conversation.request_after_compaction(client)
    assert NO_PUSH in request and RULE not in request


def test_what_the_client_restores_of_the_commands_after_a_compaction_is_harmless(machine, client, either_install):
    removed = "Wombats come before quokkas."
    begin(client)
    client.start()
    client.turn(OTHER_GOAL)
    for line in (f"pin {removed}", f"pin {PIN}", "unpin 1", "brief", "sessions", "resume"):
        client.turn(f"/uncompact:{line}")
    client.turn("Start with the glossary page.")

    request = conversation.request_after_compaction(client)
    assert request.count(PIN) == 1 and "Start with the glossary page." in request
    assert not [word for word in ("Wombats", "come before", "quokkas") if word in request]
    assert not [order for order in ("and wait", "Tell the user", "Confirm it") if order in request]


def test_all_that_the_hook_of_learn_gives_reaches_the_model(machine, client):
    install(machine)
    unlike_turns(Saved(machine, OLD), "Always keep the {} apart from the {} and under the {} at night.", 400).save()
    client.turn("/uncompact:learn")
    [request] = client.requests
    assert request.count("Propose up to a dozen") == 1 and request.count("Always keep the") > 90
    assert "If you need the rest" in request


def test_the_commands_work_in_an_old_client(machine, old_client):
    install(machine)
    begin(old_client)
    old_client.start()
    old_client.turn("/uncompact:resume ledger")
    assert_has_the_words_once(old_client.requests[-1])
    old_client.turn(f"/uncompact:pin {PIN}")
    assert machine.run("pin", "--json").json == [{"number": 1, "text": PIN}]
