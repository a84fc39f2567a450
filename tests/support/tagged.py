"""Made-up sentences with entities that a tagger can learn, in every scheme; and word vectors for them."""

import json
import random
from pathlib import Path

import numpy as np

NAMES = {
    "PER": ["Marta", "Jonas Berg", "Ana Maria Silva", "Chen"],
    "LOC": ["Paris", "New York", "Köln", "Rio de Janeiro"],
    "ORG": ["Siemens", "Red Cross", "U.N."],
}
OTHERS = ["the", "a", "met", "left", "in", "for", "said", "and", "with", "yesterday", "saw", "#", "#tag"]
OTHERS += ['"', "n/a", "null", "NaN", ",", "."]


def sentences(count, seed=0, names=NAMES, parts=(1, 9)):
    """Each is its words, and its entities as (label, start, end). Some entities touch."""
    rng, made = random.Random(seed), []
    for _ in range(count):
        words, entities = [], []
        for _ in range(rng.randint(*parts)):
            if rng.random() < 0.3:
                label = rng.choice(list(names))
                name = rng.choice(names[label]).split()
                entities.append((label, len(words), len(words) + len(name)))
                words += name
            else:
                words.append(rng.choice(OTHERS))
        made.append((words, entities))
    return made


def tags_of(length, entities, scheme="IOB2"):
    tags = ["O"] * length
    for label, start, end in entities:
        touches = start > 0 and tags[start - 1][2:] == label
        places = ["I" if scheme == "IOB1" and not touches else "B", *"I" * (end - start - 1)]
        if scheme in ("BIOES", "BILOU"):
            last, single = "ES" if scheme == "BIOES" else "LU"
            places[-1] = last if end - start > 1 else single
        tags[start:end] = [f"{place}-{label}" for place in places]
    return tags


def write_conll(path, made, scheme="IOB2", line="{word} {tag}", encoding="utf-8"):
    blocks = (
        "".join(
            line.format(number=at, word=word, tag=tag) + "\n"
            for at, (word, tag) in enumerate(
                zip(words, tags_of(len(words), entities, scheme), strict=True), 1
            )
        )
        for words, entities in made
    )
    Path(path).write_text("\n".join(blocks), encoding=encoding)
    return path


def write_vectors(path, width=12, counts=False, more=()):
    """In lower case, as GloVe's are. Gives the vectors."""
    words = [*OTHERS, *(word for names in NAMES.values() for name in names for word in name.split()), *more]
    words = list(dict.fromkeys(word.lower() for word in words))
    table = dict(
        zip(words, np.random.default_rng(0).standard_normal((len(words), width)).round(4), strict=True)
    )
    lines = [f"{word} {' '.join(map(str, vector))}\n" for word, vector in table.items()]
    Path(path).write_text(f"{len(words)} {width}\n" * counts + "".join(lines), encoding="utf-8")
    return table


def labelled(made, several=False):
    """Each sentence with the label of its first entity, or with all its labels."""
    rows = [{"text": " ".join(words), "label": [one[0] for one in entities]} for words, entities in made]
    return [
        row | {"label": sorted({*row["label"]}) if several else [*row["label"], "none"][0]} for row in rows
    ]


def questions(made):
    """Each sentence is the context, and its first person, if it has one, the answer."""
    rows = []
    for words, entities in made:
        spans = [(start, end) for label, start, end in entities if label == "PER"][:1]
        answers = {
            "text": [" ".join(words[start:end]) for start, end in spans],
            "answer_start": [sum(len(word) + 1 for word in words[:start]) for start, _ in spans],
        }
        rows.append({"question": "Who is named first?", "context": " ".join(words), "answers": answers})
    return rows


def read_log(folder):
    return [json.loads(line) for line in (Path(folder) / "log.jsonl").read_text().splitlines()]
