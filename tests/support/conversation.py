"""The words and steps that conversations with a real client share.

The scripted summary holds none of the user's words, so any that reach the model after a compaction came from us.
"""

import re

from support.client import use

GOAL = "Move the invoices to the new ledger tables."
RULE = "Never edit anything under legacy/."
OTHER_GOAL = "Translate the help pages into Welsh."
PIN = "Amounts are whole cents."
ERRAND = "List every caller of post_entry."
NO_PUSH = "Never push without asking me first."


def install(machine, *flags):
    outcome = machine.spawn("install", "--yes", *flags)
    assert outcome.status == 0, outcome.err


def begin(client):
    client.turn(GOAL)
    client.turn(RULE)


def next_request(client):
    client.turn("go on")
    return client.requests[-1]


def request_after_compaction(client):
    client.turn("/compact")
    return next_request(client)


def recall(words):
    """A reply that runs the search command which the brief offers."""
    return lambda request: use("Bash", command=re.search(r"`([^`]+) WORDS`", request)[1] + " " + words)


def assert_has_the_words_once(request):
    assert request.count(GOAL) == request.count(RULE) == 1


def assert_has_nothing(request):
    assert "go on" in request
    assert not [words for words in ("[Uncompact]", GOAL, RULE) if words in request]
