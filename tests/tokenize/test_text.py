"""Tokens, truncation, windows and tags, against `transformers` and `seqeval`."""

import functools
import json
import random
import shutil

import numpy as np
import pytest
import transformers
from seqeval.metrics.sequence_labeling import get_entities

from memfit.tokenize.tags import Tag, continues, parse_tags
from memfit.tokenize.tokenizer import END, FIRST, ID, START, TextTokenizer
from memfit.tokenize.tokenizer_files import TokenizerFiles
from memfit.tokenize.windows import truncate_pair, truncate_text, windows
from support import texts
from support.answers import word_numbers
from support.models import FAMILIES, read_model


@functools.lru_cache(maxsize=1)
def both(folder):
    model = read_model(folder)
    ours = TextTokenizer(TokenizerFiles(model), 1 << 30)
    return ours, transformers.AutoTokenizer.from_pretrained(folder)


def assert_same_tokens(folder, samples):
    ours, theirs = both(folder)
    for text in samples:
        wanted = theirs(text, add_special_tokens=False, verbose=False).encodings[0]
        tokens = np.concatenate(list(ours.pieces(text)))
        assert tokens[:, ID].tolist() == wanted.ids
        spans = [text[start:end].strip() for start, end in tokens[:, START : END + 1].tolist()]
        assert spans == [text[start:end].strip() for start, end in wanted.offsets]
        words = word_numbers(theirs, text, wanted.word_ids, wanted.offsets)
        assert tokens[:, FIRST].tolist() == (np.diff(words, prepend=-1) != 0).tolist()
        sequence, truncated = truncate_text(ours, text, 512)
        assert sequence.ids.tolist() == theirs(text, truncation=True, max_length=512)["input_ids"]
        assert truncated == (len(wanted.ids) > 510)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.slow_but("bert", "roberta")
def test_pieces_give_the_tokens_of_the_whole_text(zoo, family):
    rng = random.Random(0)
    samples = [texts.hostile(seed, rng.choice([1, 20, 400, 3000])) for seed in range(40)]
    samples += [
        "",
        " " * 7000 + "late",
        "early" + "\u200b" * 7000 + " late",
        "".join(rng.choices("abcdefghij", k=9000)) + " end",
        "".join(rng.choices(["東京", "大学", "に", "住む", "。", "中国", "的"], k=5000)),
        "🙂" * 4000,
    ]
    assert_same_tokens(zoo(family), samples)


@pytest.mark.parametrize("family", ["bert", "distilbert", "roberta", "mpnet"])
def test_a_vocabulary_without_tokenizer_json(zoo, tmp_path, family):
    folder = shutil.copytree(zoo(family), tmp_path / "model")
    (folder / "tokenizer.json").unlink()
    size = json.loads((folder / "config.json").read_text())["vocab_size"]
    (folder / "added_tokens.json").write_text(json.dumps({"Funchal": size}))
    assert_same_tokens(folder, [texts.hostile(seed, 200) for seed in range(20)])


@pytest.mark.parametrize(
    "settings", [{"do_lower_case": True}, {"truncation_side": "left"}, {"strip_accents": True}], ids=str
)
def test_the_tokenizers_settings_win_over_its_file(zoo, tmp_path, settings):
    folder = shutil.copytree(zoo("bert"), tmp_path / "model")
    (folder / "tokenizer_config.json").write_text(json.dumps({"do_lower_case": False} | settings))
    assert_same_tokens(folder, [texts.hostile(seed, 30 * seed**2) for seed in range(8)])


@pytest.mark.parametrize(
    ("family", "stated", "wanted"),
    [
        ("bert", None, 512),
        ("bert", 1e30, 512),
        ("bert", 128, 128),
        ("roberta", None, 512),
        ("mpnet", 514, 512),
    ],
)
def test_the_longest_text(zoo, tmp_path, family, stated, wanted):
    folder = shutil.copytree(zoo(family), tmp_path / "model")
    (folder / "tokenizer_config.json").write_text(json.dumps({"model_max_length": stated}))
    assert TokenizerFiles(read_model(folder)).max_length == wanted


@pytest.mark.parametrize("family", ["bert", "roberta"])
def test_pairs_are_truncated_as_in_transformers(zoo, family):
    ours, theirs = both(zoo(family))
    rng = random.Random(0)
    for _ in range(400):
        first, second = (" ".join(["the"] * rng.randint(1, 30)) for _ in range(2))
        max_length = rng.randint(8, 30)
        wanted = theirs(first, second, truncation=True, max_length=max_length)
        sequence, _ = truncate_pair(ours, first, second, max_length)
        assert sequence.ids.tolist() == wanted["input_ids"], (len(first), len(second), max_length)
        assert len(sequence.ids) - sequence.second_start == sum(wanted.get("token_type_ids", []))


def test_each_token_belongs_to_the_window_in_which_it_is_most_central():
    rng = random.Random(0)
    for _ in range(300):
        count, size = rng.randint(0, 80), rng.randint(1, 20)
        overlap = rng.randrange(size)
        table = np.repeat(np.arange(count, dtype=np.int32)[:, None], 4, axis=1)
        found = list(windows(np.split(table, sorted(rng.choices(range(count + 1), k=3))), size, overlap))
        spans = [window.tokens[:, ID].tolist() for window in found]
        owned = [
            (token, span) for window, span in zip(found, spans, strict=True) for token in span[window.central]
        ]
        assert [token for token, _ in owned] == list(range(count))
        for token, span in owned:
            margins = [min(token - other[0], other[-1] - token) for other in spans]
            assert min(token - span[0], span[-1] - token) == max(margins)


def entities_of(names):
    found, previous = [], Tag(None)
    for at, tag in enumerate(parse_tags(names)):
        if continues(previous, tag):
            found[-1] = (*found[-1][:2], at)
        elif tag.label:
            found.append((tag.label, at, at))
        previous = tag
    return found


def test_tags_give_seqevals_entities():
    rng = random.Random(0)
    names = ["O", *(f"{prefix}-{label}" for prefix in "BIES" for label in ("PER", "creative-work"))]
    for _ in range(500):
        tags = rng.choices(names, k=rng.randint(1, 12))
        assert entities_of(tags) == get_entities(tags)
        bilou = [{"E": "L", "S": "U"}.get(tag[0], tag[0]) + tag[1:] for tag in tags]
        assert entities_of(bilou) == get_entities(tags)


def test_bare_labels_join_their_neighbours():
    assert entities_of(["LOC", "LOC", "O", "ORG", "LABEL_1"]) == [
        ("LOC", 0, 1),
        ("ORG", 3, 3),
        ("LABEL_1", 4, 4),
    ]
