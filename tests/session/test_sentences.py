"""How a message is cut into sentences, and what each is taken to mean."""

import json
import random
from collections import Counter
from pathlib import Path

import pytest
from support.rows import opened

import uncompact
from uncompact import _score_message as read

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


@pytest.mark.parametrize(
    ("text", "terms"),
    [
        ("OK, don't touch src/db.", "ok , ^ dont touch PATH $"),
        ("fix the parser and please rerun it", "^ fix the parser and please ^ rerun it $"),
        ('Set `a b` to "on or off" (30 times)', "^ set CODE to QUOTE , ^ NUMBER times $"),
        ("see https://example.org/a and max_size", "^ see URL and ^ CODE $"),
        ("u shouldn’t **reformat** well-known files", "^ you should not reform well known files $"),
        ("不要改vendor，好", "^ 不 要 改 vendor , ^ 好 $"),
    ],
)
def test_a_sentence_is_read_as_terms(text, terms):
    assert uncompact._split_terms(text) == terms.split()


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
    "line",
    [
        "> never do this",
        "$ make clean",
        "// do not edit",
        "import os",
        '  File "app.py", line 3',
        "src/app.py:12: must be positive",
        "[worker] must stop",
        "KeyError: must be set",
        "error[E0382]: do not move",
        "WARN never call this",
        "npm ERR! must log in",
        "    must_stop = True",
        "if (never) {",
    ],
)
def test_a_machine_line_scores_below_all_that_the_user_wrote(line):
    before, machine, after = read(f"why\n{line}\nthanks")
    assert (machine.text, machine.kind) == (line.strip(), "")
    assert machine.score < min(before.score, after.score) - 5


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


@pytest.mark.parametrize(
    "text", ["Never:\n- push to main\n- skip hooks", "Whenever you deploy, do it like this:\n1. tag it\n2. upload it"]
)
def test_a_short_list_is_one_sentence_with_its_lead_in(text):
    assert texts(f"Fix the menu. {text}\n\nThen rest.") == ["Fix the menu.", text, "Then rest."]
    assert one(text).kind


def test_the_items_of_a_long_list_lean_on_its_lead_in_and_share_its_worth():
    items = [f"- open drawer {n}" for n in range(9)]
    lead_in, *listed, after = read("\n".join(["Never do these:", *items, "Fix the menu."]))
    assert [item.text for item in listed] == items
    assert all(item.leans and item.score == lead_in.score for item in listed)
    assert lead_in.kind and not (lead_in.lasting or lead_in.leans or after.leans)


def test_a_pronoun_leans_on_the_sentence_before():
    assert [sentence.leans for sentence in read("The disk is shared. Never wipe it. Fix the menu.")] == [0, 1, 0]
    assert not one("Never wipe it.").leans


def test_a_sentence_ranks_higher_in_the_company_of_rules():
    alone = one("Look in the attic.").score
    assert read("Never touch the cellar. Look in the attic.")[1].score > alone


def test_a_run_on_is_cut_into_parts_that_can_be_quoted():
    text = "so the thing goes round and round " * 100 + "and don't touch the router"
    assert " ".join(texts(text)) == text and max(map(len, texts(text))) <= 400
    assert [rule.endswith("don't touch the router") for rule in rules(text)] == [True]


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
    assert one(text).kind and one(text).lasting == lasting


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


@pytest.mark.parametrize(
    ("rule", "about_it", "about_another"),
    [
        ("Never rename the tables.", "You can go ahead with renaming a table.", "You can go ahead with the footer."),
        ("不要修改配置文件。", "你可以修改配置文件了。", "你可以提交代码了。"),
    ],
)
def test_a_later_sentence_bears_on_a_rule_that_shares_its_stems(machine, rule, about_it, about_another):
    assert machine.preview(opened().turn(rule).turn(about_it))["constraints"] == []
    assert machine.preview(opened().turn(rule).turn(about_another))["constraints"] == [rule]


def test_every_wording_of_every_cue_can_be_found():
    """A cue with a word that the tokeniser never gives, or that an idiom hides, would be dead."""
    for cue in {cue for cues in uncompact._index_cues().values() for cue in cues if cue.label != "idiom"}:
        for wording in uncompact._list_wordings(cue.phrase):
            text = " ".join(term for term in wording if term not in "^$").replace("…", "thing")
            readings = (uncompact._split_terms(frame.format(text)) for frame in ("{}", "{} thing", "thing {} thing"))
            assert any(cue in uncompact._find_cues(terms, uncompact._list_grams(terms)) for terms in readings), text


def test_any_text_comes_back_whole():
    bits = [*"\n\n  \t\"`'.:,(*_#-…。不é/1", "never", "it", "said:", "\n- ", "\n1. ", "\r\n"]
    pick = random.Random(0)
    for _ in range(3000):
        text = "".join(pick.choices(bits, k=pick.randrange(14)))
        assert "".join("".join(texts(text)).split()) == "".join(text.split()), repr(text)
        assert all(part and part == part.strip() for part in texts(text)), repr(text)


def test_rules_are_found_in_prompts_that_nothing_was_fitted_to():
    """`data/prompts.jsonl` is model-written and model-labelled. Keep it aside: do not write cues for its misses."""
    count = Counter()
    for line in (Path(__file__).parents[1] / "data/prompts.jsonl").read_bytes().splitlines():
        prompt = json.loads(line)
        found = rules(prompt["text"])
        for sentence in set(uncompact._split_sentences(prompt["text"])) - set(prompt["borderline"]):
            count[any(rule in sentence or sentence in rule for rule in found), sentence in prompt["constraints"]] += 1
    precision = count[True, True] / (count[True, True] + count[True, False])
    recall = count[True, True] / (count[True, True] + count[False, True])
    print(f"precision {precision:.2f}, recall {recall:.2f}")
    assert precision >= 0.7 and recall >= 0.6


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
