"""Chunks cover a text, fit the model by the tokenizer's own count, and end where a reader would."""

import random
from itertools import pairwise

import pytest
from tokenizers import Tokenizer

from memfit.tokenize.chunks import ChunkTooSmall, chunks, most_characters
from memfit.tokenize.tokenizer import TextTokenizer
from memfit.tokenize.tokenizer_files import TokenizerFiles
from support.models import read_model

WORDS = "the cat sat on a mat in Paris unbelievably Marta 3.14 e.g. Dr. don't"
SIGNS = ". |! |, |\n|\r\n|\r|\n\n|\n\n# Title\n|\n===\n|\n- |\n```\n|\t|\xa0|\x1c|\u2028"
OTHERS = "北京是首都|。|😀|👩\u200d💻|e\u0301|\u200b|[SEP]|<mask>|สวัสดี"
PARTS = [*WORDS.split(), *SIGNS.split("|"), *OTHERS.split("|"), *[" "] * 12]
RUNS = ["x" * 2500, " " * 5000, "\n" * 3000, "=" * 300, "\u200b" * 3000, "北" * 200, "ab" * 60]


def open_tokenizer(folder):
    model = read_model(folder)
    whole = Tokenizer.from_file(str(folder / "tokenizer.json"))
    whole.no_truncation()
    whole.no_padding()

    def count(text):
        return len(whole.encode(text, add_special_tokens=False).ids)

    return TextTokenizer(TokenizerFiles(model), model.spec.vocabulary), count


def cut(opened, text, room, overlap=0):
    tokenizer, count = opened
    return [
        one[:3] for one in chunks(tokenizer, text, room, overlap, lambda part: count(part) <= room or None)
    ]


@pytest.fixture(scope="module")
def bert(zoo):
    return open_tokenizer(zoo())


@pytest.mark.parametrize("family", ["bert", "roberta", "xlm-roberta"])
@pytest.mark.slow_but("bert", "roberta")
def test_any_text_is_covered_by_chunks_that_fit(zoo, family):
    opened, chance = open_tokenizer(zoo(family)), random.Random(0)
    for _ in range(30):
        parts = chance.choices(PARTS, k=chance.choice([0, 1, 5, 60, 200]))
        if chance.random() < 0.3:
            parts.insert(chance.randint(0, len(parts)), chance.choice(RUNS))
        text, room = "".join(parts), chance.choice([6, 14, 62])
        overlap = chance.choice([0, 0, 2, room - 4])
        found = cut(opened, text, room, overlap)
        covered = set()
        for start, end, part in found:
            assert part == text[start:end] == part.strip() != ""
            assert opened[1](part) <= room and len(part) <= most_characters(room)
            covered.update(range(start, end))
        assert all(at in covered or character.isspace() for at, character in enumerate(text))
        for (start, end, _), (later_start, later_end, _) in pairwise(found):
            assert start < later_start and end < later_end and (overlap or end <= later_start)


SENTENCE = "The cat sat on the mat."


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    "parts",
    [
        [f"# One\n\n{SENTENCE}\n\n", f"## Two\n\n{SENTENCE}\n\n{SENTENCE} {SENTENCE}"],
        [f"One\n===\n\n{SENTENCE}\n\n", f"Two\n~~~~~\n\n{SENTENCE}\n\n{SENTENCE}"],
        [f"{SENTENCE}\n \n", f"{SENTENCE} {SENTENCE}\n{SENTENCE}"],
        [f"# One\n\n{SENTENCE} {SENTENCE} ", SENTENCE],  # no heading is left alone
        [f"{SENTENCE} {SENTENCE} ", "The cat sat\non Dr. Marta and J. Marta, e.g. on a mat."],
        [f"- {SENTENCE} {SENTENCE}\n", f"- {SENTENCE} {SENTENCE}"],
        [f"{SENTENCE}\n\n", f"```\n{SENTENCE}\n\n# a comment\n{SENTENCE}\n```"],
        ["北京是中国的首都。它很大。", "北京是中国的首都，它有很长的历史。"],
    ],
)
def test_a_chunk_ends_at_the_best_break_within_reach(bert, parts, newline):
    parts = [part.replace("\n", newline) for part in parts]
    count = bert[1]
    for room in (max(map(count, parts)), count("".join(parts)) - 1):
        assert [one[2] for one in cut(bert, "".join(parts), room)] == [part.strip() for part in parts]


def test_words_stay_whole_and_chunks_overlap_by_the_stride(bert):
    chance, count = random.Random(1), bert[1]
    text = " ".join(chance.choices(["the", "cat", "unbelievably", "Paris"], k=2000))
    longest = max(map(count, set(text.split())))
    found = cut(bert, text, 60, overlap=20)
    for (_, end, part), (later, _, _) in pairwise(found):
        assert text[end] == text[later - 1] == " " and count(part) > 60 - longest
        assert 20 - longest < count(text[later:end]) <= 20


def test_a_character_that_cannot_fit_is_named(zoo):
    with pytest.raises(ChunkTooSmall) as raised:
        cut(open_tokenizer(zoo("roberta")), "a b 😀", room=1)
    assert raised.value.args == (4,)
