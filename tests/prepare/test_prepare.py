"""Each task of `prepare`, against `transformers`."""

import itertools
import json
import os
import random
from pathlib import Path

import numpy as np
import pytest

import memfit
from memfit.prepare import chunks, frames, tokenizing
from support.command import write_jsonl
from support.models import tokenizer_folder
from support.prepared import (
    BERT,
    MULTILINGUAL,
    ROBERTA,
    XLMR,
    assert_same,
    ner_rows,
    qa_rows,
    read_folder,
    reference,
)
from support.texts import WORDS, hostile, mixed, prose

GPT2 = "distilbert/distilgpt2"
DATA = Path(os.environ.get("MEMFIT_DATA", Path(__file__).parents[3] / "shared/data"))


@pytest.fixture
def prepare(tmp_path):
    def run(name, rows, **options):
        source = rows if isinstance(rows, Path) else write_jsonl(tmp_path / "in.jsonl", rows)
        receipt = memfit.prepare(name, source, tmp_path / "out", overwrite=True, quiet=True, **options)
        found = read_folder(tmp_path / "out")
        assert (receipt.rows, receipt.tokens) == (len(found["input_ids"]), sum(map(len, found["input_ids"])))
        return found, receipt.counts

    return run


@pytest.fixture
def small_chunks(monkeypatch):
    """So that short texts are spread over segments, chunks and record batches."""
    monkeypatch.setattr(chunks, "CHUNK_BYTES", 900)
    monkeypatch.setattr(tokenizing, "SEGMENT_CHARACTERS", 400)
    monkeypatch.setattr(frames, "GROUP_TOKENS", 300)


def as_rows(texts):
    return [{"text": text} for text in texts]


@pytest.mark.parametrize(
    "name",
    [
        BERT,
        ROBERTA,
        XLMR,
        GPT2,
        "dslim/bert-base-NER",
        "distilbert/distilbert-base-uncased",
        "google-t5/t5-small",
        "albert/albert-base-v2",
        "sentence-transformers/all-MiniLM-L6-v2",
        "sentence-transformers/all-mpnet-base-v2",
    ],
)
@pytest.mark.slow_but(BERT, ROBERTA, GPT2, "dslim/bert-base-NER", "google-t5/t5-small")
def test_text(prepare, small_chunks, name):
    texts = [
        *mixed(200, 300),
        " " * 900 + prose(0, 40),
        "a" + " " * 200 + "b c " * 40,
        "字" * 5000,
        "x" * 9000,
    ]
    if "t5" in name:  # where two splits score the same, the last bit of a parsed score decides
        texts = [text for text in texts if "----" not in text]
    ours, counts = prepare(name, as_rows([*texts, None]), max_length=24)
    tokenizer = reference(name)
    assert_same(ours, tokenizer([*texts, ""], truncation=True, max_length=24, padding=False))
    assert counts["truncated"] == sum(len(ids) > 24 for ids in tokenizer(texts, verbose=False)["input_ids"])
    assert counts["empty"] >= 2


def test_the_default_length_is_the_models(prepare, tmp_path):
    """RoBERTa's 514 positions hold 512 tokens; and the tokenizer's own limit may be a placeholder."""
    folder, rows = tmp_path / "tokenizer", as_rows([prose(0, 900)])
    folder.mkdir()
    (folder / "tokenizer.json").symlink_to(tokenizer_folder(ROBERTA) / "tokenizer.json")
    (folder / "tokenizer_config.json").write_text('{"model_max_length": 1e30}')
    with pytest.raises(memfit.InputError, match="--max-length"):
        prepare(folder, rows)
    (folder / "config.json").symlink_to(tokenizer_folder(ROBERTA) / "config.json")
    assert len(prepare(folder, rows)[0]["input_ids"][0]) == 512


@pytest.mark.parametrize("name", [BERT, ROBERTA, GPT2])
def test_pack(prepare, small_chunks, name):
    texts = [*mixed(60, 400), prose(1, 30)]
    ours, counts = prepare(name, as_rows(texts), task="pack", max_length=50)
    tokenizer = reference(name)
    end = [tokenizer.eos_token_id] * (name == GPT2)
    stream = [token for text in texts if text for token in tokenizer(text, verbose=False)["input_ids"] + end]
    assert ours["input_ids"] == [stream[at : at + 50] for at in range(0, len(stream) - 49, 50)]
    assert counts["dropped_tokens"] == len(stream) % 50


def questions(count):
    rng, examples = random.Random(0), {"question": [], "context": [], "answers": []}
    for at in range(count):
        context = (hostile if at % 4 == 0 else prose)(at // 2, [0, 5, 60, 400][at // 2 % 4])
        start = rng.randrange(len(context) + 1)
        text = context[start : start + rng.choice([0, 1, 8, 30, 200])]
        examples["question"].append(prose(at, rng.randint(0, 5)))
        examples["context"].append(context)
        examples["answers"].append(
            {"text": [text][: bool(text.strip())], "answer_start": [start][: bool(text.strip())]}
        )
    return examples


def by_rows(columns):
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


@pytest.mark.parametrize("name", [BERT, ROBERTA, XLMR])
@pytest.mark.slow_but(BERT, ROBERTA)
def test_qa(prepare, small_chunks, name):
    examples = questions(120)
    ours, counts = prepare(
        name, by_rows(examples), task="qa", max_length=48, stride=9, keep_columns="context"
    )
    theirs = qa_rows(reference(name), examples, 48, 9)
    assert_same(ours, theirs)
    for at, example in enumerate(ours["example_id"]):
        inside = [place for place, owner in enumerate(theirs.sequence_ids(at)) if owner == 1]
        assert list(range(ours["context_start"][at], ours["context_end"][at])) == inside
        assert ours["context"][at] == examples["context"][example]
        assert ours["answer_type"][at] == ("span" if examples["answers"][example]["text"] else "none")
    assert counts["truncated"] == counts["mismatched"] == 0 < sum(ours["start_positions"])


def test_a_question_that_leaves_no_room_is_cut_and_counted(prepare):
    answers = {"text": ["Lisbon"], "answer_start": [2]}
    rows = [
        {"question": "why " * count, "context": context, "answers": answers}
        for count, context in ((25, "a Lisbon"), (25, "in Lisbon " * 20), (9000, "a Lisbon"))
    ]
    ours, counts = prepare(BERT, rows, task="qa", max_length=32, stride=8)
    assert (counts["truncated"], counts["mismatched"]) == (2, 1)
    assert ours["context_start"][0] == 27 and set(ours["context_start"][1:]) == {2 + (29 - 8) // 2}
    assert max(map(len, ours["input_ids"])) == 32
    assert reference(BERT).decode(ours["input_ids"][1][ours["start_positions"][1]]) == "lisbon"


@pytest.mark.parametrize("name", [BERT, ROBERTA, XLMR])
def test_ner(prepare, small_chunks, name):
    rng, names = random.Random(0), ["O", "B-LOC", "I-LOC", "B-PER"]
    vocabulary = [*WORDS, "東京", "#", "New York", "🙂"]
    sentences = [rng.choices(vocabulary, k=rng.choice([1, 7, 40, 1300])) for _ in range(16)]
    labels = [rng.choices(range(4), k=len(words)) for words in sentences]
    rows = by_rows({"tokens": sentences, "tags": [[names[label] for label in some] for some in labels]})
    ours, _ = prepare(name, rows, task="ner", max_length=40, stride=7)
    tokenizer = reference(name, **{"add_prefix_space": True} if name == ROBERTA else {})
    assert_same(ours, ner_rows(tokenizer, sentences, labels, 40, 7))


def test_ner_labels(prepare, tmp_path):
    def run(name, tags, **options):
        ours, _ = prepare(
            name, [{"tokens": ["Marta", "\u200b", "left"], "ner_tags": tags}], task="ner", **options
        )
        assert sorted(set(ours["word_ids"][0])) == [-1, 0, 1, 2]  # the second gives no token of its own
        names = json.loads((tmp_path / "out/memfit.json").read_text())["labels"]
        return [label for label in ours["labels"][0] if label != -100], names

    tags = ["B-PER", "I-PER", "O"]
    assert run(BERT, tags) == ([1, 2, 0], ["O", "B-PER", "I-PER"])
    assert run("dslim/bert-base-NER", tags)[0] == [3, 4, 0]
    assert run(BERT, tags, labels="I-PER,X,B-PER,O")[0] == [2, 0, 3]
    assert run(BERT, [5, 6, 0]) == ([5, 6, 0], None)
    with pytest.raises(memfit.InputError, match=r"line 1: its tag 'I-PER' is not among .* --labels"):
        run(BERT, tags, labels="O,B-PER")
    with pytest.raises(memfit.InputError, match="line 1: it has 3 words and 2 tags"):
        run(BERT, tags[:2])


def test_ner_tags_as_tables_spell_them(prepare, tmp_path):
    def run(*rows, **options):
        ours, _ = prepare(
            BERT, [{"tokens": ["a", "b", "c"], "tags": tags} for tags in rows], task="ner", **options
        )
        return [labels[1:-1] for labels in ours["labels"]], ours.get("tags")

    assert run([0, 2, 10], [-1, -1, -1])[0] == [[0, 2, 10], [-1, -1, -1]]
    assert run([0.0, 3.0, 10.0])[0] == [[0, 3, 10]]
    assert run([0, -100, 1], labels="O,X")[0] == [[0, -100, 1]]
    assert run([0, 2, 10], ["x"], ["", "y", "y"], [0, 1, 1], skip_bad_rows=True)[0] == [[0, 2, 10], [0, 1, 1]]
    assert run(["PER", "LOC", "MISC"])[0] == [[2, 0, 1]]
    assert run(["O", "B-X ", "B-X"], keep_columns="tags") == ([[0, 1, 1]], [["O", "B-X ", "B-X"]])
    with pytest.raises(memfit.InputError, match="line 1: word 2 has a blank tag"):
        run(["O", " ", "O"])
    with pytest.raises(memfit.InputError, match=r"such as 0 \(.*line 2\), and names, such as 'O' \(.*line 1"):
        run(["O", "O", "O"], ["O", "0", "O"])


def test_a_class_label_is_matched_to_labels_by_name(prepare, tmp_path):
    import datasets

    rows = datasets.Dataset.from_dict({"tokens": [["a", "b"]], "tags": [[0, 1]]})
    rows.cast_column("tags", datasets.List(datasets.ClassLabel(names=["X", "O"]))).save_to_disk(
        tmp_path / "in"
    )
    assert prepare(BERT, tmp_path / "in", task="ner")[0]["labels"] == [[-100, 0, 1, -100]]
    assert prepare(BERT, tmp_path / "in", task="ner", labels="O,X")[0]["labels"] == [[-100, 1, 0, -100]]


def test_no_answer_points_at_cls_where_that_comes_last(prepare, tmp_path):
    from tokenizers import Tokenizer, models, pre_tokenizers, processors

    tokenizer = Tokenizer(models.WordLevel({"<unk>": 0, "<sep>": 1, "<cls>": 2, "a": 3}, "<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.post_processor = processors.TemplateProcessing(
        "$A <sep> <cls>", "$A <sep> $B <sep> <cls>", [("<sep>", 1), ("<cls>", 2)]
    )
    (folder := tmp_path / "xlnet").mkdir()
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text('{"cls_token": "<cls>"}')
    ours, _ = prepare(folder, [{"question": "a", "context": "a a"}], task="qa", max_length=16)
    assert ours["input_ids"] == [[3, 1, 3, 3, 1, 2]] and ours["start_positions"] == ours["end_positions"] == [
        5
    ]


@pytest.mark.parametrize("shape", ["paragraphs", "lines", "no sentences", "one document"])
def test_pretrain(prepare, tmp_path, shape):
    """Every word is distinct and one token, so each pair shows where it came from."""
    rng, tokenizer = random.Random(0), reference(BERT)
    words = iter(sorted(word for word in tokenizer.get_vocab() if word.isascii() and word.isalpha()))
    end = "" if shape == "no sentences" else "."
    documents = [
        [
            " ".join(itertools.islice(words, rng.choice([2, 6, 12, 50]))) + end
            for _ in range(rng.randint(1, 8))
        ]
        for _ in range(200)
    ]
    if shape == "one document":
        documents = [sum(documents, [])]  # noqa: RUF017
    source = as_rows(" ".join(sentences) for sentences in documents)
    if shape == "lines":
        source = tmp_path / "in.txt"
        source.write_text("\n\n".join("\n".join(sentences) for sentences in documents))
    ours, _ = prepare(BERT, source, task="pretrain", max_length=48, seed=1)
    assert ours != prepare(BERT, source, task="pretrain", max_length=48, seed=2)[0]

    spelled = [tokenizer.tokenize(" ".join(sentences)) for sentences in documents]
    everything, covered, fates = f" {' | '.join(map(' '.join, spelled))} ", set(), []
    for row in by_rows(ours):
        ids, labels = np.array(row["input_ids"]), np.array(row["labels"])
        chosen, second = labels != -100, row["token_type_ids"].index(1)
        fates += np.where(ids == labels, 0, np.where(ids == tokenizer.mask_token_id, 1, 2))[chosen].tolist()
        tokens = tokenizer.convert_ids_to_tokens(np.where(chosen, labels, ids).tolist())
        assert [tokens[0], tokens[second - 1], tokens[-1]] == ["[CLS]", "[SEP]", "[SEP]"] and len(ids) <= 48
        assert chosen.any() and not chosen[[0, second - 1, -1]].any()
        a, b = tokens[1 : second - 1], tokens[second:-1]
        assert a and b and f" {' '.join(a)} " in everything and f" {' '.join(b)} " in everything
        if "." not in (" ".join(a), " ".join(b)):
            assert (f" {' '.join(a + b)} " in everything) == (row["next_sentence_label"] == 0)
        covered.update(a if row["next_sentence_label"] else a + b)
    assert covered == {token for tokens in spelled for token in tokens}
    assert 0.42 < np.mean(ours["next_sentence_label"]) < 0.58
    assert 0.14 < len(fates) / sum(len(ids) - 3 for ids in ours["input_ids"]) < 0.165
    assert np.allclose(np.bincount(fates) / len(fates), [0.1, 0.8, 0.1], atol=0.025)


@pytest.mark.slow
@pytest.mark.skipif(not (DATA / "xquad").is_dir(), reason="MEMFIT_DATA does not hold the corpora")
@pytest.mark.parametrize("name", [BERT, MULTILINGUAL, ROBERTA, XLMR])
def test_real_corpora(prepare, name):
    tokenizer, source = reference(name), DATA / "wikitext-2/valid.txt"
    lines = [line for line in source.read_text().split("\n") if line.strip()]
    assert_same(prepare(name, source)[0], tokenizer(lines, truncation=True))
    for language in ("en", "zh", "ar"):
        source = DATA / f"xquad/xquad.{language}.json"
        paragraphs = [
            one for article in json.loads(source.read_bytes())["data"] for one in article["paragraphs"]
        ]
        asked = [
            (question, paragraph["context"]) for paragraph in paragraphs for question in paragraph["qas"]
        ]
        examples = {
            "question": [question["question"] for question, _ in asked],
            "context": [context for _, context in asked],
            "answers": [
                {key: [value] for key, value in question["answers"][0].items()} for question, _ in asked
            ],
        }
        ours, _ = prepare(name, source, task="qa", max_length=384, stride=64)
        assert_same(ours, qa_rows(tokenizer, examples, 384, 64))
