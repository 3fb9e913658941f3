"""How a message is cut into sentences, and what each is taken to mean."""

import json
import random
from collections import Counter

import pytest
from support.machine import DATA

import uncompact
from uncompact import score_message as read

CHORES = [
    "Add a spinner to the upload form.",
    "Why does the report load twice?",
    "commit and push this",
    "Write a docstring for the parser.",
]


def one(text):
    (sentence,) = read(text)
    return sentence


def texts(text):
    return [sentence.text for sentence in read(text)]


def rules(text):
    return [sentence.text for sentence in read(text) if sentence.kind]


def best_chore():
    return max(one(chore).score for chore in CHORES)


# Where a message is cut

WRAPPED = "Move the invoices of the last year to the ledger before"


@pytest.mark.parametrize(
    ("text", "sentences"),
    [
        (f"{WRAPPED}\nthe audit", [f"{WRAPPED} the audit"]),
        (f"{WRAPPED}\nFriday", [WRAPPED, "Friday"]),
        (f"{WRAPPED[1:]}\nthe audit", [WRAPPED[1:], "the audit"]),
        (f"{WRAPPED}.\nthen rest", [f"{WRAPPED}.", "then rest"]),
        (f"{WRAPPED}\n\nthen rest", [WRAPPED, "then rest"]),
        (f"  - {WRAPPED}\n    Friday", [f"- {WRAPPED} Friday"]),
        (f"  - {WRAPPED}\n    - Friday", [f"- {WRAPPED}", "- Friday"]),
        ("One\\\nTwo", ["One", "Two"]),
    ],
)
def test_only_a_long_line_that_breaks_in_mid_sentence_is_joined_to_the_next(text, sentences):
    assert texts(text) == sentences


@pytest.mark.parametrize(
    "sentences",
    [
        ["Go from 1.29 to 1.31.", "Stay out of prod."],
        ["do step 2.", "dont commit"],
        ["1. Drain the queue"],
        ["Steps: 1. drain it 2. stop it 3. restart"],
        ["Ändere nie die 2. Spalte.", "Am Ende testen."],
    ],
)
def test_a_number_ends_a_sentence_unless_it_numbers_what_follows(sentences):
    assert texts(" ".join(sentences)) == sentences


@pytest.mark.parametrize("lead_in", ["Never:", "**Do these:**", "## Steps", "手順："])
def test_a_short_list_is_one_sentence_with_its_lead_in_and_a_long_one_is_cut(lead_in):
    short = lead_in + "\n- an item" * 6
    assert texts(f"Fix the menu.\n{short}\nThen rest.") == ["Fix the menu.", short, "Then rest."]
    assert len(texts(f"{short}\n- one more")) == 8 and len(texts(f"{lead_in}\n- {'x' * 360}")) == 2


def test_the_items_of_a_long_list_share_the_worth_of_its_lead_in():
    lead_in, *items = read("\n".join(["Never do these:", *(f"- open drawer {number}" for number in range(9))]))
    assert lead_in.kind and not lead_in.is_lasting and {item.score for item in items} == {lead_in.score}


def test_a_sentence_is_cut_only_past_400_characters_and_then_between_clauses():
    clause = ("word " * 40).strip()
    assert [len(texts("x" * size)) for size in (400, 401)] == [1, 2]
    assert texts(f"{clause}; {clause}; {clause}") == [f"{clause};", f"{clause};", clause]
    assert texts(f"{clause}, and {clause}") == [f"{clause},", f"and {clause}"]
    assert texts(f"{clause}; {'x' * 399}") == [f"{clause};", "x" * 399]


@pytest.mark.parametrize("text", ["So; " + "word " * 300 + "; end", "x" * 1_500, "字" * 200 + "，" + "字" * 250])
def test_the_parts_of_a_run_on_hold_all_of_it_and_none_is_a_scrap(text):
    parts = texts(text)
    assert "".join(parts).replace(" ", "") == text.replace(" ", "")
    assert all(100 < len(part) <= 400 for part in parts)


def test_any_text_comes_back_whole():
    bits = [*"\n\n  \t\"`'.:,(*_#-…。不é/1", "never", "it", "said:", "\n- ", "\n1. ", "\r\n"]
    pick = random.Random(0)
    for _ in range(3000):
        text = "".join(pick.choices(bits, k=pick.randrange(14)))
        assert "".join("".join(texts(text)).split()) == "".join(text.split()), repr(text)
        assert all(part and part == part.strip() for part in texts(text)), repr(text)


# Rules


@pytest.mark.parametrize(
    ("kind", "text"),
    [
        ("prohibition", "Don’t touch the lockfile."),
        ("prohibition", "dnt push to main"),
        ("prohibition", "NEVER run the seed script on staging"),
        ("prohibition", "no new dependencies"),
        ("prohibition", "fix the header dont change the footer"),
        ("prohibition", "let's not rename the tables"),
        ("prohibition", "the vendor folder is off limits"),
        ("prohibition", "I don't like it when you reorder imports."),
        ("keep", "Keep the flags backward compatible."),
        ("keep", "leave the migrations alone"),
        ("keep", "can you keep the diffs small?"),
        ("keep", "/build keep each commit working"),
        ("scope", "only edit files under api/"),
        ("hold", "hold off on the release"),
        ("hold", "Don't commit yet."),
        ("gate", "ask me before you delete a branch"),
        ("gate", "wait for my approval between phases"),
        ("reserved", "I'll merge it myself"),
        ("habit", "when you add a route, add a test for it"),
        ("habit", "Fix it (always run the tests)."),
        ("habit", "**Always** test."),
        ("habit", "Should always run the tests first."),
        ("prohibition", "Never push to main, ok?"),
        ("habit", "2. allways run the formatter"),
        ("habit", "from now on reply in one paragraph"),
        ("preference", "use yarn, not npm"),
        ("requirement", "every endpoint needs a rate limit"),
        ("prohibition", "请不要改动数据库结构。"),
        ("habit", "以后每次提交前先跑测试。"),
        ("prohibition", "テストは削除しないでください。"),
        ("prohibition", "main 브랜치에 푸시하지 마세요."),
        ("prohibition", "Ändere niemals die Datei schema.sql."),
        ("prohibition", "Ne modifie jamais le fichier de configuration."),
        ("prohibition", "No toques la carpeta de migraciones."),
        ("preference", "Háblame en español, por favor."),
        ("prohibition", "Não altere os testes existentes."),
        ("prohibition", "Не трогай файл настроек."),
    ],
)
def test_a_rule_has_its_kind_and_outranks_chores(kind, text):
    sentence = one(text)
    assert (sentence.text, sentence.kind) == (text, kind)
    assert sentence.score > best_chore()


def test_a_wish_in_another_language_outranks_a_chore_in_that_language():
    assert one("Háblame en español, por favor.").score > one("Arregla el botón de la portada.").score


@pytest.mark.parametrize(
    "text",
    [
        "The service runs on a machine called heron, as the user deploy.",
        "We use Postgres 14 in production.",
        "FYI our customers are all on Windows.",
    ],
)
def test_a_fact_is_no_rule_but_outranks_chores(text):
    assert one(text).kind == "" and one(text).score > best_chore()


@pytest.mark.parametrize(
    "text",
    [
        *CHORES,
        "I don't know why it hangs.",
        "it only fails on Windows and never logs anything",
        "Never mind!",
        "keep going",
        "Should we always retry here?",
        "should we always retry here",
        "Must we always run the tests?!",
        "that must be a caching problem",
        "never seen that before",
        "the docs say you must call init first",
        "Search for `never use this` in the logs.",
        'The comment reads "Slow. Never cache this. Ever." and I wonder who wrote it',
        "got this:\n```\nYou must not import this module. Do not retry.\n```",
        "it printed\nerror: do not run as root\n2026-01-02 10:00:01 WARN never call close twice",
        "为什么这个测试必须联网？",
        "Der Test schlägt immer fehl.",
        "Это не работает.",
    ],
)
def test_other_sentences_are_returned_but_are_no_rules(text):
    assert rules(text) == []
    assert " ".join(texts(text)).split() == text.split()


@pytest.mark.parametrize(
    "before",
    [
        "The compiler says:\nerror: unused import\n",
        "The compiler says:\n```\nunused import\n```\n",
        "It fails with ```\nunused import\n``` ",
        "As I said:\n",
        "As I've said:\r\n",
        "Change the title to: Welcome. ",
        'It prints "Slow. Sorry." now. ',
    ],
)
def test_the_users_own_rule_after_other_words_is_found(before):
    assert rules(before + "Don't touch the lockfile.") == ["Don't touch the lockfile."]


def test_a_rule_is_not_whole_if_it_is_cut_or_may_be_someone_elses():
    rule = "Never push to main."
    whole = [rule, f"Hello. {rule}", f"Hello\n{rule}", f"Steps:\n- one\n{rule}"]
    doubtful = [f"It should say: Hello. Bye. {rule}", f"Support wrote:\nHello\n{rule}", f"{'word ' * 50}; {rule * 9}"]
    doubtful[-1] = doubtful[-1].replace(".", ", ") + rule
    assert [text for text in whole + doubtful if read(text)[-1].is_whole] == whole


def test_a_sentence_ranks_higher_in_the_company_of_rules():
    alone = one("Look in the attic.").score
    assert read("Never touch the cellar. Look in the attic.")[1].score > alone


@pytest.mark.parametrize(
    ("text", "lasting"),
    [
        ("Don't touch the database layer.", True),
        ("Preserve behavior.", True),
        ("Never commit or push unless I ask for it.", True),
        ("Don't change anything, just explain the rounding.", False),
        ("Don't write any code yet.", False),
        ("let's keep it simple for now", False),
        ("Maybe we should never cache prices.", False),
        ("Never rename " + "the tables, " * 20 + "or the views.", False),
    ],
)
def test_a_rule_lasts_unless_it_is_for_one_step_doubtful_or_long(text, lasting):
    assert one(text).kind and one(text).is_lasting == lasting


@pytest.mark.parametrize(
    ("revises", "text"),
    [
        ("retraction", "Scratch that, mock away."),
        ("retraction", "Never mind!"),
        ("withdrawal", "Forget what I said about the ORM, it is fast enough."),
        ("withdrawal", "I changed my mind, pull in whatever library helps."),
        ("withdrawal", "You can edit billing now."),
        ("withdrawal", "Breaking changes are OK now."),
        ("withdrawal", "We've moved to uv."),
        ("withdrawal", "Feel free to install httpx."),
        ("withdrawal", "现在可以修改配置文件了。"),
        ("permit", "Looks right, go ahead."),
        ("permit", "You can use the ORM for this report."),
        ("correction", "No, that's wrong."),
        ("correction", "Wait, that's the wrong table."),
        ("correction", "不对，超时是8秒。"),
        ("", "Is it fine to edit billing?"),
        ("", "Delete the old branch."),
    ],
)
def test_what_a_sentence_may_take_back(revises, text):
    assert (one(text).revises, one(text).kind) == (revises, "")


def test_every_wording_of_every_cue_can_be_found():
    """A cue with a word that the tokeniser never gives, or that an idiom hides, would be dead."""
    for cue in {cue for cues in uncompact.index_cues().values() for cue in cues if cue.label != "idiom"}:
        for wording in uncompact.list_wordings(cue.phrase):
            text = " ".join(term for term in wording if term not in "^$").replace("…", "thing")
            readings = (uncompact.split_terms(frame.format(text)) for frame in ("{}", "{} thing", "thing {} thing"))
            assert any(cue in uncompact.find_cues(terms, uncompact.list_grams(terms)) for terms in readings), text


def test_rules_are_found_in_prompts_that_nothing_was_fitted_to():
    """`data/prompts.jsonl` is model-written and model-labelled. Keep it aside: do not write cues for its misses."""
    count = Counter()
    for line in (DATA / "prompts.jsonl").read_bytes().splitlines():
        prompt = json.loads(line)
        found = rules(prompt["text"])
        for sentence in set(uncompact.split_sentences(prompt["text"])) - set(prompt["borderline"]):
            count[any(rule in sentence or sentence in rule for rule in found), sentence in prompt["constraints"]] += 1
    precision = count[True, True] / (count[True, True] + count[True, False])
    recall = count[True, True] / (count[True, True] + count[False, True])
    print(f"precision {precision:.2f}, recall {recall:.2f}")
    assert precision >= 0.7 and recall >= 0.6
