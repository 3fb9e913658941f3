"""Which sentences are rules, and what takes them back."""

import json
from collections import Counter
from pathlib import Path

import pytest
from rows import Chat, opened

import uncompact


def rules(machine, text):
    return [rule["text"] for rule in machine.preview(opened().turn(text))["rules"]]


@pytest.mark.parametrize(
    "text",
    [
        "Don’t touch the lockfile.",
        "dnt push anything",
        "NEVER run the seed script on staging",
        "no new dependencies",
        "fix the header dont change the footer",
        "let's not rename anything",
        "the vendor folder is off limits",
        "Keep the flags backward compatible.",
        "leave the migrations alone",
        "only edit files under api/",
        "hold off on the release",
        "ask me before you delete a branch",
        "wait for my approval between phases",
        "I'll merge it myself",
        "when you add a route, add a test for it",
        "allways run the formatter",
        "from now on reply in one paragraph",
        "use yarn, not npm",
        "can you keep the diffs small?",
        "every endpoint needs a rate limit",
        "we're only touching the parser today",
        "one commit per fix please",
        "The image cannot exceed 80 MB.",
        "I don't like it when you reorder imports.",
        "请不要改动数据库结构。",
        "以后每次提交前先跑测试。",
        "テストは削除しないでください。",
        "main 브랜치에 푸시하지 마세요.",
        "Bitte keine neuen Pakete installieren.",
        "Ne modifie jamais le fichier de configuration.",
        "No toques la carpeta de migraciones.",
        "Não altere os testes existentes.",
        "Не трогай файл настроек.",
    ],
)
def test_a_rule_is_found_verbatim(machine, text):
    assert rules(machine, text) == [text]


@pytest.mark.parametrize(
    "text",
    [
        "I don't know why it hangs.",
        "it only fails on Windows and never logs anything",
        "Never mind!",
        "keep going",
        "Should we always retry here?",
        "why don't we cache it?",
        "that must be a caching problem",
        "never seen that before",
        "the docs say you must call init first",
        "Add a spinner to the upload form.",
        "no idea, try again",
        "got this:\n```\nYou must not import this module. Do not retry.\n```",
        "it printed\nerror: do not run as root\n2026-01-02 10:00:01 WARN never call close twice",
        'The comment reads "Slow. Never cache this." and I wonder who wrote it',
        "Support wrote back:\nAlways clear your cookies first. Never use a VPN.\n\nIs that plausible?",
        "Here is the email from the bank:\n\nDear customer,\n\nYou must rotate the certificate.\n\nRegards,\nThe bank",
        "The tooltip should say: Never leave the oven on. Always wear gloves.",
        "为什么这个测试必须联网？",
        "Der Test schlägt immer fehl.",
        "No funciona el botón.",
        "Это не работает.",
    ],
)
def test_other_sentences_are_not(machine, text):
    assert rules(machine, text) == []


@pytest.mark.parametrize(
    "before",
    [
        "The vendor suggested:\nAlways retry twice.\n\n",
        "The compiler says:\nerror: unused import\n",
        "The compiler says:\n```\nunused import\n```\n",
        "As I said:\n",
        "As I've said:\n",
        "Change the title to: Welcome. ",
    ],
)
def test_the_users_own_rule_after_relayed_words_is_found(machine, before):
    preview = machine.preview(opened().turn(before + "Don't touch the lockfile."))
    assert [rule["text"] for rule in preview["rules"]] == ["Don't touch the lockfile."]
    assert before.split()[-1] in preview["text"]


def test_a_rule_that_opens_with_a_pronoun_is_shown_with_its_subject(machine):
    chat = opened().turn("Write the greeting for the kiosk. It must never mention prices.").filler(90)
    assert '- t2 "Write the greeting for the kiosk. It must never mention prices."' in machine.brief(chat)


def test_items_under_a_heading_of_rules_are_rules(machine):
    assert rules(machine, "Ground rules:\n- small commits\n- British English\n\nThen the menu.") == [
        "small commits",
        "British English",
    ]


def test_items_under_a_negative_heading_keep_it(machine):
    assert rules(machine, "Please never:\n- push to main\n- skip hooks") == [
        "Please never: - push to main - skip hooks"
    ]


@pytest.mark.parametrize("wrap", ["{}\n", "```\n{}\n```\n", '<pasted_content id="a">\n{}\n</pasted_content id="a">\n'])
def test_a_rule_after_a_huge_paste_survives_and_the_paste_becomes_a_pointer(machine, wrap):
    log = "\n".join(f"12:00:{n % 60:02} worker {n} must not block" for n in range(20_000))
    preview = machine.preview(opened().turn("Why is it slow?\n" + wrap.format(log) + "Don't restart the workers."))
    assert [rule["text"] for rule in preview["rules"]] == ["Don't restart the workers."]
    assert "[paste, 20,00" in preview["text"] and preview["tokens"] < 400


def test_a_rule_at_the_end_of_a_run_on_is_what_is_quoted(machine):
    chat = opened().turn("so the thing goes round and round " * 100 + "and whatever happens don't touch the router")
    assert "don't touch the router" in machine.brief(chat.filler(90))


WITHDRAWALS = [
    ("Never use the ORM for reports.", "Forget what I said about the ORM, it is fast enough."),
    ("Don't add any packages.", "I changed my mind, pull in whatever library helps."),
    ("Don't touch the billing module.", "You can edit billing now."),
    ("Keep the API backwards compatible.", "Breaking changes are OK now."),
    ("Never modify the specs.", "I was wrong about that, edit what you must."),
    ("Don't commit yet.", "ok commit it"),
    ("Don't write any code yet.", "Looks right, go ahead."),
    ("Always indent with tabs.", "Actually, always indent with spaces instead of tabs."),
    ("Use pip, not conda.", "We've moved to uv."),
    ("No new libraries.", "Feel free to install httpx."),
    ("Never edit the theme.", "The theme is ours, do whatever you like to it."),
    ("不要修改配置文件。", "现在可以修改配置文件了。"),
]


@pytest.mark.parametrize(("rule", "withdrawal"), WITHDRAWALS)
@pytest.mark.parametrize("first", [True, False])
def test_a_rule_is_never_shown_without_its_withdrawal(machine, rule, withdrawal, first):
    chat = (
        (Chat().turn(f"Rebuild the sales page. {rule}") if first else opened().turn(rule))
        .filler(4)
        .turn(withdrawal)
        .filler(30)
    )
    for sections in ("goal", "rules", "said,work", "goal,rules,work,said"):
        for budget in (60, 110, 160, 240, 400, 2000):
            brief = machine.brief(chat, "--sections", sections, "--max-tokens", budget)
            assert rule not in brief or withdrawal in brief, (sections, budget)
    assert brief.index(rule) < brief.index(withdrawal)


@pytest.mark.parametrize(
    "later", ["Scratch what I said about packages, rq is fine.", "Go ahead and start.", "Delete the old branch."]
)
def test_a_rule_that_was_not_meant_is_not_marked_as_withdrawn(machine, later):
    chat = opened().turn("Never touch production. Don't push yet. Ask me before you delete a branch.")
    assert "but see" not in machine.brief(chat.turn(later).filler(1))


def test_a_rule_said_again_after_its_withdrawal_stands_last(machine):
    chat = (
        opened().turn("Never mock the clock.").turn("Scratch that, mock away.").turn("Never mock the clock.").filler(2)
    )
    brief = machine.brief(chat)
    assert brief.count("Never mock the clock.") == 1 and "but see" not in brief
    assert 't4 "Never mock the clock."' in brief


def test_decisions_stand_in_the_order_said(machine):
    chat = (
        opened()
        .turn("Nope, that's wrong. The batch size is 64.")
        .refuse("Bash", {"command": "rm -r out"}, "I need those")
    )
    chat.call("AskUserQuestion", {}, result={"answers": {"Which broker?": "Redis"}}).filler(100)
    preview = machine.preview(chat)
    assert [(d["kind"], d["text"]) for d in preview["decisions"]] == [
        ("correction", "Nope, that's wrong. The batch size is 64."),
        ("refusal", "I need those"),
        ("answer", "Redis"),
    ]
    assert (
        'is 64."\n- t2 refused `rm -r out` (did not run): "I need those"\n- t2 asked "Which broker?"' in preview["text"]
    )


@pytest.mark.parametrize(
    "text",
    ["Wrong file. It is in etc.", "Nope. We deploy on Fridays.", "Wait, that's the wrong table.", "不对，超时是8秒。"],
)
def test_a_correction_outlasts_later_turns(machine, text):
    assert text in machine.brief(opened().turn(text).filler(90))


def test_a_call_stopped_while_running_is_not_said_never_to_have_run(machine):
    output = "The user doesn't want to proceed with this tool use. Correction: this call was stopped while running."
    brief = machine.brief(opened().call("Bash", {"command": "./migrate"}, output, error=True))
    assert "stopped `./migrate` while it ran" in brief and "did not run" not in brief


def test_an_early_rule_outlasts_150_turns_and_three_compactions(machine):
    chat = opened().filler(3).turn("Never log customer addresses.")
    for _ in range(3):
        chat.filler(50).compact()
    assert 't5 "Never log customer addresses."' in machine.brief(chat, "--max-tokens", 400)


def test_a_repeated_rule_ranks_higher_and_is_shown_once(machine):
    chat = opened()
    for number in range(40):
        chat.turn(f"Don't rename column{number}." if number not in (20, 25) else "Please don't skip the linter!")
    brief = machine.brief(chat.filler(3), "--max-tokens", 260)
    assert brief.count("skip the linter") == 1 and "rules" in brief.splitlines()[-1]


def test_detection_generalises_to_prompts_that_it_was_not_tuned_on():
    """`data/prompts.jsonl` is model-written and model-labelled. Keep it aside: do not write cues for its misses."""
    count = Counter()
    for line in (Path(__file__).parent / "data/prompts.jsonl").read_bytes().splitlines():
        prompt = json.loads(line)
        notes = uncompact.Session().fold([uncompact.Event("prompt", 0, 1, prompt["text"])]).notes
        found = [note.text for note in notes if note.kind not in uncompact._DECISIONS]
        for sentence in set(uncompact._sentences(prompt["text"])) - set(prompt["borderline"]):
            count[any(rule in sentence or sentence in rule for rule in found), sentence in prompt["constraints"]] += 1
    precision, recall = (
        count[True, True] / (count[True, True] + count[miss]) for miss in ((True, False), (False, True))
    )
    print(f"precision {precision:.2f}, recall {recall:.2f}")
    assert precision >= 0.6 and recall >= 0.75
