"""Fit the weights that score sentences, write them into uncompact.py, and print how they do on unseen authors.

    fit.py [--long] [SHARED]

SHARED (by default ../shared) holds data/messages.jsonl.gz and score/score.py. With --long nothing is written:
`score.py long` runs for each author with a table fitted without that author. All labels are model-labelled.
"""

import argparse
import gzip
import json
import re
import sys
import textwrap
from collections import Counter, defaultdict
from pathlib import Path
from typing import NamedTuple

import numpy as np
from sklearn.feature_extraction import DictVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score

ROOT = Path(__file__).resolve().parents[2]
sys.path.insert(0, str(ROOT))
import uncompact  # noqa: E402

WRITTEN = "tests/data/messages.jsonl"  # model-written, so all of it counts as one author
TABLE_SIZE = 1600
FEWEST_AUTHORS = 3
STRENGTH = 0.06  # scikit-learn's C
IMPORTANCE = {"constraints": 8, "facts": 12, "borderline": 4, "": 1}
WRITTEN_IMPORTANCE = 0.5
CUE_FREEDOM = 2  # how much more freely than a word's a weight may grow
PAIR_FREEDOM = 0.7
FOLDS = 8
SESSION = 100  # messages in a session of `score.py long`


class Example(NamedTuple):
    author: str
    label: str  # a key of IMPORTANCE
    features: set[str]


def read_messages(shared):
    real = gzip.decompress((shared / "data/messages.jsonl.gz").read_bytes()).splitlines()
    written = (ROOT / WRITTEN).read_bytes().splitlines()
    return [{"source": WRITTEN, **json.loads(line)} for line in real + written]


def letters(text):
    return re.sub(r"\W", "", text).lower()


def label_of(text, message):
    """The label of a piece that holds a labelled sentence, or is a fair part of one."""
    piece = letters(text)
    for label in ("constraints", "facts", "borderline"):
        for sentence in map(letters, message[label]):
            if sentence and (sentence in piece or (piece in sentence and len(piece) > 20)):
                return label
    return ""


def examples_of(message):
    sentences = uncompact.split_message(message["text"])
    for sentence in sentences:
        if sentence.is_typed:
            features, _ = sentence.read_wording(len(sentences))
            yield Example(message["source"], label_of(sentence.text, message), features)


def shared_features(examples):
    """The features that may enter the table: nobody's own words do."""
    authors = defaultdict(set)
    for example in examples:
        for feature in example.features:
            authors[feature].add(example.author)
    return {feature for feature in authors if len(authors[feature]) >= FEWEST_AUTHORS or feature.startswith("cue:")}


def importance(example):
    return IMPORTANCE[example.label] * (WRITTEN_IMPORTANCE if example.author == WRITTEN else 1)


def freedom(feature):
    if feature.startswith("cue:"):
        return CUE_FREEDOM
    return PAIR_FREEDOM if "+" in feature else 1


def row_of(example, features):
    """An example's inputs. The written messages are mostly rules, and short: that must teach nothing."""
    value = uncompact.scale_for(example.features)
    row = {feature: value * freedom(feature) for feature in sorted(example.features & features)}
    if example.author != WRITTEN:
        return row
    return {WRITTEN: 10, **{feature: row[feature] for feature in row if not feature.startswith(("size:", "end:"))}}


def regress(examples, features):
    """The log-odds that each of `features` adds, and those of a sentence with none."""
    vectorizer = DictVectorizer()
    rows = vectorizer.fit_transform(row_of(example, features) for example in examples)
    model = LogisticRegression(C=STRENGTH, solver="newton-cg", tol=1e-8)
    model.fit(rows, [bool(example.label) for example in examples], [importance(example) for example in examples])
    weights = zip(vectorizer.feature_names_, model.coef_[0])
    return {name: weight * freedom(name) for name, weight in weights if name in features}, model.intercept_[0]


def fit(examples):
    """A table of weights in tenths: fit all features, keep the strongest, and fit those again."""
    weights, _ = regress(examples, shared_features(examples))
    strongest = sorted(weights, key=lambda feature: (-round(abs(weights[feature]), 4), feature))[:TABLE_SIZE]
    weights, bias = regress(examples, set(strongest))
    tenths = {feature: round(10 * weight) for feature, weight in weights.items()}
    return {"BIAS": round(10 * bias), **{feature: weight for feature, weight in tenths.items() if weight}}


def layout(table):
    """The text of `WEIGHTS`: a row for each weight, the heaviest first."""
    rows = []
    for weight in sorted(set(table.values()), reverse=True):
        features = " ".join(sorted(feature for feature in table if table[feature] == weight))
        rows.append(textwrap.fill(f"{weight:+}: {features}", 110, subsequent_indent="    "))
    return "\n" + "\n".join(rows) + "\n"


def write(table):
    path = ROOT / "uncompact.py"
    before, opening, rest = path.read_bytes().decode().partition('\nWEIGHTS = """')
    path.write_bytes((before + opening + layout(table) + rest[rest.index('"""') :]).encode())
    print(f"Wrote {len(table):,} weights.")


def fit_without(authors, examples):
    """Make the imported module score with a table that has not seen these authors."""
    uncompact.WEIGHTS = layout(fit([example for example in examples if example.author not in authors]))
    uncompact.load_weights.cache_clear()


def unseen_sentences(messages, examples):
    """Each sentence of the real authors with its message, judged by a table that was fitted without that author."""
    sizes = Counter(message["source"] for message in messages if message["source"] != WRITTEN)
    authors = [author for author, _ in sizes.most_common()]
    for fold in range(FOLDS):
        left_out = authors[fold::FOLDS]
        fit_without(left_out, examples)
        for message in messages:
            if message["source"] in left_out:
                yield from ((sentence, message) for sentence in uncompact.score_message(message["text"]))


def cross_validate(messages, examples):
    """Print how well the user's own sentences are ranked."""
    own = [pair for pair in unseen_sentences(messages, examples) if pair[0].is_typed]
    scores = np.array([sentence.score for sentence, _ in own])
    labels = np.array([label_of(sentence.text, message) for sentence, message in own])
    top = scores > np.quantile(scores, 0.75)
    for label in ("constraints", "facts"):
        compared = (labels == label) | (labels == "")
        area = roc_auc_score(labels[compared] == label, scores[compared])
        ranked = top[labels == label]
        print(f"{label}: {ranked.mean():.0%} of {len(ranked)} in the top quarter, AUC {area:.3f}")


def long_sessions(shared, messages, examples):
    """Print `score.py long`, with each author scored by a table that was fitted without that author."""
    sys.path.insert(0, str(shared / "score"))
    import score

    found, total = Counter(), Counter()
    for author in sorted({message["source"] for message in messages} - {WRITTEN}):
        said = [message for message in messages if message["source"] == author]
        said = said[: len(said) // SESSION * SESSION]
        if not said:
            continue
        fit_without([author], examples)
        print(author, end=": ")
        for label, share in score.long(said).items():
            labelled = sum(len(message[label]) for message in said)
            found[label] += round(share * labelled)
            total[label] += labelled
    print(", ".join(f"{label} {found[label]}/{total[label]} ({found[label] / total[label]:.0%})" for label in total))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("shared", nargs="?", type=Path, default=ROOT.parent / "shared")
    parser.add_argument("--long", action="store_true")
    arguments = parser.parse_args()
    if not (arguments.shared / "data/messages.jsonl.gz").exists():
        parser.error(f"{arguments.shared} holds no data/messages.jsonl.gz")
    messages = read_messages(arguments.shared)
    examples = [example for message in messages for example in examples_of(message)]
    if arguments.long:
        long_sessions(arguments.shared, messages, examples)
    else:
        write(fit(examples))
        cross_validate(messages, examples)


if __name__ == "__main__":
    main()
