"""Every short cut gives what `tokenizers` gives for the whole text."""

import json
import random
import shutil
import string

import numpy as np
import pytest
from tokenizers import AddedToken, Regex, Tokenizer, normalizers, pre_tokenizers, processors
from transformers.models.qwen2.tokenization_qwen2 import PRETOKENIZE_REGEX

from memfit.prepare import tokenizing
from memfit.prepare.tokenizing import BulkTokenizer
from memfit.tokenize import word_table
from memfit.tokenize.runs import Runs
from memfit.tokenize.tokenizer import TextTokenizer
from memfit.tokenize.tokenizer_files import TokenizerFiles
from memfit.tokenize.tokenizer_folder import TokenizerFolder
from support.models import tokenizer_folder
from support.prepared import BERT, MULTILINGUAL, ROBERTA, XLMR
from support.texts import hostile, prose

ALBERT, T5, GPT2 = "albert/albert-base-v2", "google-t5/t5-small", "distilbert/distilgpt2"
MODERNBERT = "answerdotai/ModernBERT-base"
_SIGNS = [
    *string.punctuation,
    *"aAbsStT019  \t\n\r\x0b\x0c\x1c\x1f\x7f\x85",
    *"\xa0\xad\u1680\u2003\u2028\u202f\u205f\u3000\u200b\u200d\ufeff\ufffd",
    *"\u0301\u0338\u0600\u06dd\u0d4e\u4dc0\u4dff\u4e00\u4dbf東。，Σςİßǅﬁ▁Ġéд م🙂\ue000",
    *("'s", "'ll", "``", "''", "[CLS]", "[cls]", "<unk>", "<mask>", "</s>", "<|endoftext|>", "<extra_id_7>"),
    *("[unused7]", "|||IP_ADDRESS|||", " " * 30, "\u212a", "'S", "!\n\n"),
    *("new-word", "NEW-WORD", "two words", "zzz", "x" * 31, "y" * 32, "é" * 17),
]


def texts(seed, count):
    rng = random.Random(seed)
    return [
        hostile(rng.random(), rng.randint(0, 30))
        if at % 3 == 0
        else "".join(rng.choices(_SIGNS, k=rng.randint(0, 25)))
        for at in range(count)
    ]


def load(folder):
    files = TokenizerFiles(TokenizerFolder(folder, None))
    plain = TextTokenizer(files, 1 << 31)
    plain.reference = plain.library if isinstance(plain.library, Tokenizer) else files.build(compact=False)
    return plain


def as_lists(runs):
    spans = [None] * len(runs.ids) if runs.spans is None else list(map(tuple, runs.spans.tolist()))
    pairs = list(zip(runs.ids.tolist(), spans, strict=True))
    return [pairs[start:end] for start, end in zip(runs.bounds, runs.bounds[1:], strict=False)]


def whole(plain, text, offsets):
    encoding = plain.reference.encode(text, add_special_tokens=False)
    return list(zip(encoding.ids, encoding.offsets if offsets else [None] * len(encoding), strict=True))


def compare(plain, offsets, count=1500, cached_words=700):
    """The cache is small, so that it is emptied while batches are under way."""
    bulk = BulkTokenizer(plain, offsets, 2, cached_words)
    groups = [texts(seed, 25) for seed in range(count // 25)]
    batches = [bulk.start(group * 2, repeats=at % 2 == 0) for at, group in enumerate(groups)]
    for group, batch in zip(groups, batches, strict=True):
        wanted = {text: whole(plain, text, offsets) for text in group}
        for text, ours in zip(group * 2, as_lists(bulk.finish(batch)), strict=True):
            assert ours == wanted[text], ascii(text)
    bulk.close()
    return bulk


@pytest.mark.parametrize("name", [BERT, MULTILINGUAL, ROBERTA, XLMR, ALBERT, T5, GPT2, MODERNBERT])
@pytest.mark.slow_but(BERT, ROBERTA, T5)
def test_published_tokenizers_on_hostile_text(name, monkeypatch):
    plain = load(tokenizer_folder(name))
    monkeypatch.setattr(tokenizing, "SEGMENT_CHARACTERS", 300)
    for offsets in (False, True):
        bulk = compare(plain, offsets)
        assert bulk.rule is not None, "the short cut was not taken"
        for seed in range(12):
            text = " ".join(part for part in texts(seed, 40) if seed % 2 or bulk.rule.allows(part))
            pieces, begins = zip(*bulk.segments(text), strict=True)
            runs = bulk.finish(bulk.start(pieces))
            runs.shift(np.array(begins))
            assert as_lists(runs.merged([0, len(runs)])) == [whole(plain, text, offsets)], ascii(text)
            assert as_lists(bulk.leading(text, 200)) == [whole(plain, text, offsets)[:200]]
        bulk.close()
    for text in texts(1, 400):
        assert plain.leading_ids(text, 3, "a: ") == [id for id, _ in whole(plain, "a: " + text, False)[:3]]


def _add(*tokens):
    return lambda tokenizer: tokenizer.add_tokens(list(tokens))


def _set(**steps):
    return lambda tokenizer: [setattr(tokenizer, name, step) for name, step in steps.items()]


def _split_by(pattern):
    steps = [
        pre_tokenizers.Split(Regex(pattern), "isolated"),
        pre_tokenizers.ByteLevel(False, use_regex=False),
    ]
    return pre_tokenizers.Sequence(steps)


_SQUEEZE = normalizers.Replace(Regex(" {2,}"), " ")
# The tokenizer, a change to it, and whether ids can still come from the cache.
_VARIANTS = [
    (BERT, _add("zzz"), True),
    (BERT, _add("new-word"), False),
    (BERT, _add(AddedToken("new-word", normalized=False), AddedToken("two words", normalized=False)), True),
    (BERT, _add(AddedToken("zzz", single_word=True, normalized=False)), True),
    (BERT, _set(normalizer=normalizers.BertNormalizer(False, False, False, False)), True),
    (BERT, _set(normalizer=normalizers.NFC()), False),
    (BERT, _set(pre_tokenizer=pre_tokenizers.Whitespace(), normalizer=normalizers.NFKC()), True),
    (GPT2, _add("new-word", "two words", AddedToken("zzz", rstrip=True)), True),
    (GPT2, _set(pre_tokenizer=pre_tokenizers.ByteLevel(True)), True),
    (
        GPT2,
        _set(
            pre_tokenizer=pre_tokenizers.ByteLevel(True),
            post_processor=processors.ByteLevel(trim_offsets=True),
        ),
        True,
    ),
    (GPT2, _set(normalizer=normalizers.NFC()), True),
    (GPT2, lambda tokenizer: [_set(normalizer=normalizers.NFC())(tokenizer), _add("K-9")(tokenizer)], False),
    (GPT2, _set(normalizer=normalizers.NFC(), pre_tokenizer=_split_by(PRETOKENIZE_REGEX)), True),
    (GPT2, _set(pre_tokenizer=_split_by(r"\S+ ?")), False),
    (GPT2, _set(pre_tokenizer=pre_tokenizers.ByteLevel(False, use_regex=False)), False),
    (T5, _set(pre_tokenizer=pre_tokenizers.Metaspace()), True),
    (T5, _set(pre_tokenizer=pre_tokenizers.Metaspace(prepend_scheme="never")), True),
    (T5, _set(pre_tokenizer=pre_tokenizers.Metaspace(prepend_scheme="first")), False),
    (T5, _set(pre_tokenizer=pre_tokenizers.Metaspace(), normalizer=_SQUEEZE), False),
    (T5, _set(normalizer=normalizers.Sequence([normalizers.Nmt(), normalizers.NFKC(), _SQUEEZE])), True),
    (T5, _set(normalizer=normalizers.Prepend("▁"), pre_tokenizer=None), False),
]


@pytest.mark.parametrize(("name", "change", "is_cached"), _VARIANTS)
def test_other_pipelines_take_the_short_cut_only_where_it_is_safe(tmp_path, name, change, is_cached):
    tokenizer = Tokenizer.from_file(str(tokenizer_folder(name) / "tokenizer.json"))
    change(tokenizer)
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    plain = load(tmp_path)
    assert (compare(plain, False, 750).rule is not None) == is_cached
    compare(plain, True, 750)


def test_words_with_the_same_hash_stay_apart(monkeypatch):
    monkeypatch.setattr(
        word_table, "_hashes", lambda spellings: (spellings[:, 0] & np.uint64(0x300)) | np.uint64(1024)
    )
    compare(load(tokenizer_folder(BERT)), True, 500, cached_words=5000)


def test_each_distinct_word_is_tokenized_once():
    bulk = BulkTokenizer(load(tokenizer_folder(BERT)), False, 1, 4096)
    for seed in range(20):
        bulk.finish(bulk.start([prose(seed, 500)]))
    bulk.close()
    assert bulk.tally["tokenized"] < 600 < bulk.tally["characters"] / 50


def test_a_tokenizer_that_keeps_the_end_of_a_text(tmp_path):
    shutil.copy(tokenizer_folder(BERT) / "tokenizer.json", tmp_path)
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"truncation_side": "left"}))
    plain, text = load(tmp_path), prose(0, 8000)
    bulk = BulkTokenizer(plain, False, 1, 4096)
    assert as_lists(bulk.leading(text, 50)) == [whole(plain, text, False)[-50:]]
    assert isinstance(next(bulk.segments("字" + "x" * 40_000))[0], Runs)
    bulk.close()
