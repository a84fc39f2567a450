"""A tokenizer that comes only as a SentencePiece model gives transformers' ids and offsets."""

import json
import random
import shutil
from pathlib import Path

import numpy as np
import pytest
import transformers
from huggingface_hub import hf_hub_download
from sentencepiece.sentencepiece_model_pb2 import ModelProto

import memfit
from memfit.tokenize.compact import CompactTokenizer
from memfit.tokenize.sentencepiece_file import PieceOrder, scan_sentencepiece
from memfit.tokenize.tokenizer import END, ID, START, TextTokenizer
from memfit.tokenize.tokenizer_files import TokenizerFiles
from memfit.tokenize.tokenizer_folder import TokenizerFolder
from memfit.tokenize.windows import truncate_pair
from support import texts
from support.answers import Reference, assert_same
from support.models import DEBERTA, sentencepiece_model, tokenizer_folder

_FAIRSEQ = "sentencepiece.bpe.model", "<unk> <s> </s>"
# By model_type: the file's name, and its first pieces.
KINDS = {
    "deberta-v2": ("spm.model", "[PAD] [CLS] [SEP] [UNK]"),
    "xlm-roberta": _FAIRSEQ,
    "camembert": _FAIRSEQ,
    "albert": ("spiece.model", "<pad> <unk> [CLS] [SEP] [MASK]"),
    "t5": ("spiece.model", "<pad> </s> <unk>"),
}
TEXTS = [
    *texts.mixed(12),
    "  Two  spaces,\ttabs\n\nand the end.  ",
    "[CLS] a[SEP]b [UNK] [MASK] <mask> </s><s> <unk> <ctl> x<own>y <extra_id_0> <extra_id_99> <s>NOTUSED",
    "ﬁne ①② Ａ\u00a0é e\u0301 東京 🙂🙂 \u200b▁a\0b",
    f"far{' ' * 4000}apart {texts.prose(3, 700)}",
]


def save(folder, kind, settings=None, **options):
    name, first = KINDS[kind]
    (folder / name).write_bytes(sentencepiece_model(first, **options))
    (folder / "config.json").write_text(json.dumps({"model_type": kind}))
    if settings:
        (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


def assert_same_tokens(folder, compacts=(True, False)):
    theirs, files = (
        transformers.AutoTokenizer.from_pretrained(folder),
        TokenizerFiles(TokenizerFolder(folder, None)),
    )
    for compact in compacts:
        ours = TextTokenizer(files, 1 << 30, compact=compact)
        for text in TEXTS:
            tokens, wanted = np.concatenate(list(ours.pieces(text))), theirs(text, add_special_tokens=False)
            assert tokens[:, ID].tolist() == wanted.input_ids, text[:80]
            assert list(map(tuple, tokens[:, START : END + 1].tolist())) == wanted.encodings[0].offsets, text[
                :80
            ]
            pair = theirs(["Who left?"], [text], truncation=True, max_length=40)
            assert truncate_pair(ours, "Who left?", text, 40)[0].ids.tolist() == pair.input_ids[0], text[:80]
    return files


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.slow_but("deberta-v2", "camembert")
def test_each_class(tmp_path, kind):
    assert isinstance(assert_same_tokens(save(tmp_path, kind)).build(), CompactTokenizer)


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("deberta-v2", {"do_lower_case": True, "vocab_type": "spm"}),
        ("deberta-v2", {"split_by_punct": True}),
        ("deberta-v2", {"extra_special_tokens": {}}),
        ("deberta-v2", {"extra_special_tokens": []}),
        ("deberta-v2", {"additional_special_tokens": []}),
        ("deberta-v2", {"extra_special_tokens": {"own_token": "apart"}}),
        ("camembert", {"additional_special_tokens": ["<s>NOTUSED", "</s>NOTUSED"]}),
        ("xlm-roberta", {"mask_token": "[MASK]", "add_prefix_space": False}),
        ("t5", {"extra_ids": 1}),
    ],
    ids=str,
)
@pytest.mark.slow
def test_its_settings(tmp_path, kind, settings):
    assert_same_tokens(save(tmp_path, kind, settings), compacts=[True])


def test_one_with_no_table_of_characters(tmp_path):
    assert_same_tokens(save(tmp_path, "deberta-v2", table=False))


@pytest.mark.parametrize(
    ("name", "kind"), [("FacebookAI/xlm-roberta-base", "xlm-roberta"), ("albert/albert-base-v2", "albert")]
)
@pytest.mark.slow
def test_published_files(tmp_path, name, kind):
    for file in ("config.json", KINDS[kind][0]):
        shutil.copyfile(hf_hub_download(name, file), tmp_path / file)
    assert_same_tokens(tmp_path, compacts=[True])


@pytest.mark.slow
def test_debertas_published_tokenizer_json():
    assert_same_tokens(tokenizer_folder(DEBERTA), compacts=[True])


@pytest.mark.parametrize("family", ["deberta-v2", pytest.param("albert", marks=pytest.mark.slow)])
def test_a_model_with_no_other_tokenizer(zoo, tmp_path, family):
    folder = shutil.copytree(zoo(family, "ner"), tmp_path / "m", ignore=shutil.ignore_patterns("*token*"))
    (folder / KINDS[family][0]).write_bytes(sentencepiece_model(KINDS[family][1]))
    reference = Reference(folder, "ner")
    with memfit.load(folder) as predictor:
        assert_same(list(predictor.predict(TEXTS[:6])), [reference({"text": text}) for text in TEXTS[:6]])


@pytest.mark.parametrize("damage", ["empty", "pointer", "cut", "only pieces", "huge field"])
def test_a_file_that_is_not_one_is_named(tmp_path, damage):
    whole = (save(tmp_path, "deberta-v2") / "spm.model").read_bytes()
    contents = {
        "empty": b"",
        "pointer": b"version https://git-lfs.github.com/spec/v1\n",
        "cut": whole[:-9],
        "only pieces": ModelProto(pieces=ModelProto.FromString(whole).pieces).SerializeToString(),
        "huge field": b"\n\xff\xff\xff\xff\xff\x7f" + whole,
    }
    (tmp_path / "spm.model").write_bytes(contents[damage])
    with pytest.raises(memfit.InputError, match=r"spm\.model .*not a SentencePiece model"):
        TokenizerFiles(TokenizerFolder(tmp_path, None)).cost()


def test_a_damaged_file_is_refused_or_read_as_protobuf_reads_it(tmp_path):
    rng, path, read = random.Random(0), Path(tmp_path, "spm.model"), 0
    model = ModelProto.FromString(sentencepiece_model(KINDS["deberta-v2"][1], table=False))
    del model.pieces[12:]
    model.pieces.add(piece="é" * 70, score=-3)
    for _ in range(400):
        data = bytearray(model.SerializeToString())
        at = rng.randrange(len(data))
        data[at : at + rng.randrange(3)] = rng.randbytes(rng.randrange(3))
        path.write_bytes(data)
        try:
            found = scan_sentencepiece(path, PieceOrder())
        except ValueError:
            continue
        theirs, read = ModelProto.FromString(bytes(data)), read + 1
        assert list(found.entries()) == [(piece.piece, piece.score) for piece in theirs.pieces]
        assert list(found.specials) == [piece.piece for piece in theirs.pieces if piece.type == piece.CONTROL]
    assert read > 40
