"""The compact Unigram gives the ids, offsets and words of `tokenizers`, or stands aside."""

import gzip
import json
import os
import random
from pathlib import Path

import pytest
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

import memfit
from memfit.tokenize import unigram, unigram_file
from memfit.tokenize.compact import CompactTokenizer
from memfit.tokenize.tokenizer_files import TokenizerFiles
from memfit.tokenize.tokenizer_folder import TokenizerFolder
from support.models import tokenizer_folder
from support.prepared import XLMR
from support.texts import hostile

MINILM = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
ALBERT, T5 = "albert/albert-base-v2", "google-t5/t5-small"
_BARE = {"add_special_tokens": False}
_SIGNS = [
    *"aab--..00  \t\n\x0b\x1c\x85\xa0\u2003\u2028\u3000\u200b\u200d\ufeff\x01\0",
    *"\u0301\u0600▁▁ﬁﷺ㌖…，東京é한🙂\ue000\U000e0001",
    *("<unk>", "\uff1cunk\uff1e", "<mask>", "</s>", "[MASK]", "new word", "``", "----------", "www", "0000"),
]


def awkward(seed, count):
    rng = random.Random(seed)
    for at in range(count):
        if at % 4 == 0:
            yield hostile(rng.random(), rng.randint(0, 40))
        elif at % 4 == 1:
            codes = (rng.randrange(rng.choice([0x250, 0x1100, 0xD800])) for _ in range(rng.randint(0, 30)))
            yield "".join(map(chr, codes))
        else:
            yield "".join(rng.choices(_SIGNS, k=rng.randint(0, 30)))


def both(folder):
    files = TokenizerFiles(TokenizerFolder(folder, None))
    ours = files.build()
    assert isinstance(ours, CompactTokenizer)
    return ours, files.build(compact=False)


def seen(encoding):
    return encoding.ids, encoding.offsets, encoding.word_ids


def assert_alike(ours, theirs, texts, alone=60):
    """Many texts at once take another path than one does."""
    texts = list(texts)
    wanted = [theirs.encode(text, **_BARE) for text in texts]
    for text, got, right in zip(texts, ours.encode_batch(texts, **_BARE), wanted, strict=True):
        assert seen(got) == seen(right), ascii(text)
    assert [each.ids for each in ours.encode_batch_fast(texts, **_BARE)] == [each.ids for each in wanted]
    for at, text in enumerate(texts[:alone]):
        assert seen(ours.encode(text, **_BARE)) == seen(wanted[at]), ascii(text)
        words = [*text.split("a"), "", "b"]
        got, right = (each.encode(words, is_pretokenized=True, **_BARE) for each in (ours, theirs))
        assert seen(got) == seen(right), ascii(text)


@pytest.mark.parametrize(
    "name", [MINILM, *(pytest.param(n, marks=pytest.mark.slow) for n in (XLMR, ALBERT, T5))]
)
def test_published_tokenizers_on_awkward_text(name):
    ours, theirs = both(tokenizer_folder(name))
    assert_alike(ours, theirs, [*awkward(0, 800), *(sign * 3000 for sign in "-.0aﷺ")])
    for number in range(0, theirs.get_vocab_size(), 97):
        piece = theirs.id_to_token(number)
        assert (ours.id_to_token(number), ours.token_to_id(piece)) == (piece, number)
        assert ours.decode([number], False) == theirs.decode([number], False)


@pytest.mark.slow
@pytest.mark.skipif("MEMFIT_DATA" not in os.environ, reason="MEMFIT_DATA names no folder of corpora")
@pytest.mark.parametrize("name", [MINILM, XLMR])
def test_every_language_of_the_real_corpora(name):
    def strings(value):
        if isinstance(value, dict | list):
            for inner in value.values() if isinstance(value, dict) else value:
                yield from strings(inner)
        elif isinstance(value, str):
            yield from value.split("\n")

    data, (ours, theirs) = Path(os.environ["MEMFIT_DATA"]), both(tokenizer_folder(name))
    records = [json.loads(path.read_bytes()) for path in data.glob("xquad/*.json")]
    records += map(json.loads, gzip.decompress((data / "tydi/tiny_dev.jsonl.gz").read_bytes()).splitlines())
    for path in ("wikitext-2/valid.txt", "banking77/test.csv", "wnut17/wnut17train.conll"):
        records.append((data / path).read_text(encoding="utf-8"))
    texts = list(dict.fromkeys(strings(records)))
    for start in range(0, len(texts), 500):
        assert_alike(ours, theirs, texts[start : start + 500], alone=5)


def made_up(rng):
    """Few letters and few scores, so that ties, equal pieces and unknown runs are common."""
    letters = ["▁", *"aab-0é東<>", "unk", '"', "\\", "]", "]]", '],["']
    scores = [-1.1, -2.2, -3.3, -0.30000000000000004, 0, 12, *(rng.uniform(-20, 0) for _ in range(3))]
    pieces = ["".join(rng.choices(letters, k=rng.randint(0, 4))) for _ in range(rng.randint(5, 150))]
    pieces += rng.sample(["<unk><unk>", "<unk>b", "▁", "<mask>"], 2)
    unknown = rng.randrange(len(pieces))
    pieces[unknown] = "<unk>"
    tokenizer = Tokenizer(models.Unigram([(piece, rng.choice(scores)) for piece in pieces], unknown))
    marks = pre_tokenizers.Metaspace()
    tokenizer.pre_tokenizer = rng.choice(
        [marks, pre_tokenizers.Sequence([pre_tokenizers.WhitespaceSplit(), marks])]
    )
    squeeze = normalizers.Sequence(
        [normalizers.Nmt(), normalizers.Strip(), normalizers.Replace(Regex(" {2,}"), " ")]
    )
    tokenizer.normalizer = rng.choice([None, normalizers.NFKC(), squeeze])
    tokenizer.decoder = decoders.Metaspace()
    added = [AddedToken("<mask>", lstrip=True), "new word", AddedToken("ab", single_word=True), "🙂"]
    tokenizer.add_tokens(rng.sample(added, rng.randint(0, 4)))
    return tokenizer, [*letters, *_SIGNS, *["<unk>", " "] * 4]


def test_made_up_tokenizers(tmp_path, monkeypatch):
    monkeypatch.setattr(unigram_file, "_BLOCK_BYTES", 300)
    monkeypatch.setattr(unigram, "_BLOCK_CHARACTERS", 1000)
    rng = random.Random(0)
    for trial in range(40):
        tokenizer, signs = made_up(rng)
        spelled = json.dumps(json.loads(tokenizer.to_str()), indent=trial % 3 or None, ensure_ascii=trial % 2)
        (tmp_path / "tokenizer.json").write_text(spelled, encoding="utf-8")
        ours, theirs = both(tmp_path)
        texts = ["".join(rng.choices(signs[: rng.choice([6, 99])], k=rng.randint(0, 30))) for _ in range(80)]
        assert_alike(ours, theirs, texts, alone=10)
        assert ours.get_added_tokens_decoder() == theirs.get_added_tokens_decoder()


def _small(**model):
    pieces = [("<unk>", 0.0), ("▁", -1.0), ("a", -2.0), ("b", -2.0)]
    tokenizer = Tokenizer(models.Unigram(**({"vocab": pieces, "unk_id": 0} | model)))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
    return tokenizer


def _with(**steps):
    tokenizer = _small()
    for name, step in steps.items():
        setattr(tokenizer, name, step)
    return tokenizer


@pytest.mark.parametrize(
    ("tokenizer", "settings"),
    [
        (_small(byte_fallback=True), {}),
        (_small(unk_id=None), {}),
        (_small(vocab=[("<unk>", 0.0), ("a" * 65, -1.0)]), {}),
        (_small(vocab=[("<unk>", 0.0), ("\0", -1.0)]), {}),
        (_with(pre_tokenizer=pre_tokenizers.Metaspace(prepend_scheme="first")), {}),
        (_with(pre_tokenizer=pre_tokenizers.Metaspace(split=False)), {}),
        (
            _with(
                pre_tokenizer=pre_tokenizers.Sequence([pre_tokenizers.Digits(), pre_tokenizers.Metaspace()])
            ),
            {},
        ),
        (_with(post_processor=processors.RobertaProcessing(("a", 2), ("b", 3))), {}),
        (_small(), {"added_tokens_decoder": {"2": {"content": "a"}}}),
        (_small(), {"tokenizer_class": "XLMRobertaTokenizer", "add_prefix_space": False}),
    ],
)
def test_anything_unusual_is_left_to_tokenizers(tmp_path, tokenizer, settings):
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    files = TokenizerFiles(TokenizerFolder(tmp_path, None))
    assert isinstance(files.build(), Tokenizer)
    assert files.cost() == files.cost(compact=False)


def test_a_damaged_file_is_read_as_tokenizers_reads_it_or_refused(tmp_path):
    whole, rng, path = _small().to_str().encode(), random.Random(0), tmp_path / "tokenizer.json"
    for _ in range(150):
        at = rng.randrange(whole.index(b'"model"'), len(whole))
        path.write_bytes(whole[:at] + rng.choice([b"", b'"', b"]", b",", b"1", b"\xff"]) + whole[at + 1 :])
        files = TokenizerFiles(TokenizerFolder(tmp_path, None))
        files.cost()
        try:
            wanted = Tokenizer.from_file(str(path))
        except Exception:
            with pytest.raises(memfit.InputError, match=r"tokenizer\.json cannot be loaded"):
                files.build()
        else:
            if isinstance(ours := files.build(), CompactTokenizer):
                assert_alike(ours, wanted, ["a b ab c"])
