"""A transcript is read in any spelling, and a damaged, repeated or huge line costs nothing but itself."""

import json
import random

import pytest
from support.events import session, spoken, words_of
from support.random_rows import damage, random_chat
from support.rows import Chat, opened

import uncompact

RULE = "Never drop the audit table."


def busy_chat():
    chat = opened().turn(RULE).todos(Naïve_retry="pending").edit("café.py").shell("go test ./...", "--- FAIL: TestX", 1)
    return chat.refuse("Read", {"file_path": "k"}, "not that one").start("make serve", "job7").filler(2)


def with_line(junk):
    return lambda data: data.replace(b"\n", b"\n" + junk + b"\n", 3)


SPELLINGS = {
    "BOM": lambda data: b"\xef\xbb\xbf" + data,
    "CRLF": lambda data: data.replace(b"\n", b"\r\n"),
    "blank lines": lambda data: b"\n" + data.replace(b"\n", b"\n \n"),
    "no last newline": lambda data: data.rstrip(),
    "two rows on a line": lambda data: data.replace(b"\n", b"", 3),
    "spaces": lambda data: b"\n".join(b" " + json.dumps(json.loads(line)).encode() for line in data.splitlines()),
    "sorted keys": lambda data: "\n".join(
        json.dumps(json.loads(line), sort_keys=True, separators=(",", ":"), ensure_ascii=False)
        for line in data.splitlines()
    ).encode(),
    "a last line still being written": lambda data: data + data[:70],
    "an unknown type": with_line(b'{"type":"novel"}'),
    "wrong types": with_line(b'{"type":"user","message":7,"uuid":[]}'),
    "an unused row, which is not parsed": with_line(b'{"type":"api-request-blob", and so on'),
    "an unused attachment": with_line(b'{"attachment":{"type":"prompt_snapshot", and so on'),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_spelling_changes_nothing(machine, spelling):
    data = busy_chat().data()
    preview = machine.preview(SPELLINGS[spelling](data))
    assert preview == machine.preview(data) and preview["constraints"] == [RULE]
    assert spoken(machine, SPELLINGS[spelling](data)) == spoken(machine, data)


@pytest.mark.parametrize(
    "junk",
    [b"\xff\xfe\x00{", b'{"type":"user","message":{"content":"Never', b"[1]", b"null", b'{"a":' + b"[" * 200_000],
    ids=["bad bytes", "half a row", "a list", "null", "deep nesting"],
)
def test_damaged_lines_are_counted_and_cost_nothing_else(machine, junk):
    data = busy_chat().data()
    header, *lines = machine.brief(with_line(junk)(data)).splitlines()
    assert "3 lines of the transcript" in header and lines == machine.brief(data).splitlines()[1:]


def test_bad_bytes_and_lone_surrogates_in_a_message_cost_only_themselves(machine):
    data = opened().turn("Never drop \ud83d the X table.").data().replace(b"X", b"\xff")
    assert "Never drop the \ufffd table." in machine.hook("SessionStart", machine.transcript(data)).context


@pytest.mark.parametrize("place", [0, 2])
def test_the_words_sent_with_huge_images_are_kept(machine, place):
    content = [{"type": "image", "source": {"type": "base64", "data": "iVBO" * 1_100_000}}] * 2
    content.insert(place, {"type": "text", "text": "Copy this layout."})
    assert machine.preview(opened().turn(content))["task"] == "Copy this layout. [image]"


def test_a_long_line_is_read_and_an_oversize_one_is_skipped_and_counted(machine):
    chat = opened().call("Write", {"file_path": "/big.csv", "content": "x" * 2_500_000})
    preview = machine.preview(chat.call("Read", {}, "x" * (uncompact.MAX_LINE + 1_500_000)).turn(RULE))
    assert (preview["edited_files"], preview["task"]) == (["/big.csv"], RULE)
    assert "1 line of the transcript" in preview["text"]


@pytest.mark.parametrize("place", [2, 1], ids=["a long result", "a call"])
def test_a_prompt_that_shares_its_line_with_another_row_is_read(machine, place):
    chat = Chat().user("a").edit("a.py", result={"filePath": "a.py", "originalFile": "x" * 5_000}).user("b")
    lines = chat.data().splitlines(keepends=True)
    joined = b"".join([*lines[:place], lines[place].rstrip(), lines[3]])
    assert spoken(machine, joined) == ["t1 prompt: a", "t2 prompt: b"]


def test_a_message_past_the_limit_keeps_both_ends_and_says_so(machine, monkeypatch):
    monkeypatch.setattr(uncompact, "MAX_MESSAGE", 1_000)
    preview = machine.preview(Chat().turn("Sort these. " + "word " * 300 + f". {RULE}"))
    assert preview["goal"].startswith("Sort these.") and "characters left out" in preview["goal"]
    assert [rule["text"] for rule in preview["rules"]] == [RULE]


def test_rows_written_twice_count_once(machine):
    chat = opened().todos(Drain_the_queue="pending").shell("pytest", "FAILED a.py::test_old", 1).edit("a.py")
    early = list(chat.rows)
    chat.todos(Drain_the_queue="completed").shell("pytest").edit("b.py").turn("Document the new worker.")
    once = machine.preview(chat)
    chat.rows += early
    assert machine.preview(chat) == once and once["todos"] == []


def test_rows_without_ids_are_all_read(machine):
    chat = Chat().turn("a").turn("b")
    for row in chat.rows:
        del row["uuid"]
    assert spoken(machine, chat) == ["t1 prompt: a", "t2 prompt: b"]


def test_a_reply_that_follows_thinking_in_its_row_answers_the_first_request(machine):
    chat = Chat().turn("Why is the queue slow?")
    chat.rows[-1]["message"]["content"].insert(0, {"type": "thinking", "thinking": "Hmm. " * 300})
    chat.turn("Then add an index.")
    assert [session(machine, chat, only_words).goal.turn for only_words in (False, True)] == [1, 1]


def test_a_file_that_is_no_transcript_is_named_as_such(machine):
    outcome = machine.run("dry-run", "--transcript", machine.transcript(opened().data().decode().encode("utf-16")))
    assert outcome.status == 1 and "JSON lines in UTF-8" in outcome.err


@pytest.mark.parametrize("data", [b"", b'{"kind":"said","words":"Paint the fence."}\n'], ids=["empty", "unknown"])
def test_both_user_and_model_are_told_of_a_transcript_that_shows_nothing(machine, data):
    machine.hook("PreCompact", machine.transcript(opened().turn(RULE), "another"))
    machine.finish_background()
    outcome = machine.hook("SessionStart", machine.transcript(data))
    assert "in an unknown format" in outcome.json["systemMessage"]
    assert "Nothing of this session could be read" in outcome.context and RULE not in outcome.context


# Any rows at all


@pytest.mark.parametrize("seed", range(10))
def test_reading_only_the_users_words_finds_the_same_words_turns_first_request_and_task(machine, seed):
    rng = random.Random(seed)
    for _ in range(30):
        chat = random_chat(rng)
        assert words_of(session(machine, chat, only_words=True)) == words_of(session(machine, chat))


@pytest.mark.parametrize("seed", range(10))
def test_no_damage_to_a_transcript_stops_its_brief(machine, seed):
    rng = random.Random(seed)
    for _ in range(10):
        data = opened().data().replace(b"row-", b"first-") + damage(random_chat(rng), rng)
        assert machine.brief(data).startswith("[Uncompact]")
        assert session(machine, data, only_words=True).messages


def test_a_refusal_counts_however_many_calls_were_made_while_it_waited(machine):
    chat = opened().refuse("Bash", {"command": "make drop"}, RULE)
    refusal = chat.rows.pop()
    for number in range(60):
        chat.delegated("Bash", {"command": f"make part{number}"})
    chat.rows.append(refusal)
    assert spoken(machine, chat)[-1] == f"t1 refusal: {RULE}"
