"""Published models, by their hub names, against the libraries that their users run today."""

import numpy as np
import pytest
import torch
import transformers
from sentence_transformers import CrossEncoder, SentenceTransformer

import memfit
from support import texts
from support.answers import Reference, assert_same
from support.command import MIB, predict, read_jsonl, smallest_budget, write_jsonl

TEXTS = [" ".join(texts.WORDS), *(texts.prose(seed, 5 + 20 * seed) for seed in range(5))]


def results(tmp_path, model, rows, *flags):
    """At the smallest budget; an ample one must give the same."""
    job = [
        model,
        write_jsonl(tmp_path / "in.jsonl", rows),
        "-o",
        tmp_path / "out.jsonl",
        "--overwrite",
        *flags,
    ]
    found, weights = [], []
    for budget in (smallest_budget(*job), "2GiB"):
        run = predict(*job, "--budget", budget)
        assert run.status == 0, run.stderr
        assert run.peak_bytes <= run.receipt["planned_peak_bytes"] <= run.receipt["budget_bytes"]
        found.append([row.popitem()[1] for row in read_jsonl(tmp_path / "out.jsonl")])
        weights.append(run.receipt["plan"]["weights"])
    assert weights == ["streamed", "resident"]
    assert_same(*found)
    return found[0]


def test_embed(tmp_path):
    model, sample = "sentence-transformers/all-MiniLM-L6-v2", [*TEXTS, *texts.mixed(20, longest=400)]
    wanted = SentenceTransformer(model, device="cpu").encode(sample)
    assert_same(results(tmp_path, model, texts.rows_for("embed", sample)), list(wanted))


@pytest.mark.slow
def test_classify(tmp_path):
    model = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    wanted = transformers.pipeline("text-classification", model=model)(TEXTS, top_k=2)
    assert_same(results(tmp_path, model, texts.rows_for("classify", TEXTS), "--top-k", 2), wanted)


def test_ner(tmp_path):
    model = "dslim/bert-base-NER"
    pipeline = transformers.pipeline("ner", model=model, aggregation_strategy="first")
    wanted = [
        [
            {"label": found["entity_group"], "text": text[found["start"] : found["end"]]}
            | {"start": found["start"], "end": found["end"], "score": float(found["score"])}
            for found in pipeline(text)
        ]
        for text in TEXTS
    ]
    assert wanted[0][0]["text"] == "Marta Oyelaran"
    assert_same(results(tmp_path, model, texts.rows_for("ner", TEXTS)), wanted)


@pytest.mark.slow
def test_qa(tmp_path):
    model = "distilbert/distilbert-base-cased-distilled-squad"
    rows = [{"question": asked, "context": TEXTS[0]} for asked in ("Who left Lisbon?", "How many crates?")]
    got = results(tmp_path, model, rows, "--max-length", 64)
    assert [answer["text"] for answer in got] == ["Marta Oyelaran", "two"]
    assert_same(got, list(map(Reference(model, "qa", 64), rows)))


@pytest.mark.slow
def test_rerank(tmp_path):
    model, rows = (
        "cross-encoder/ms-marco-MiniLM-L6-v2",
        texts.rows_for("rerank", [*TEXTS, texts.prose(0, 700)]),
    )
    pairs = [(row["query"], row["text"]) for row in rows]
    wanted = CrossEncoder(model, device="cpu").predict(pairs, activation_fn=torch.nn.Sigmoid())
    np.testing.assert_allclose(results(tmp_path, model, rows), wanted, rtol=1e-3)


@pytest.mark.slow
def test_bert_base_in_256_mib(tmp_path):
    rows = write_jsonl(tmp_path / "in.jsonl", [{"text": texts.prose(seed, 300)} for seed in range(22)])
    run = predict("dslim/bert-base-NER", rows, "-o", tmp_path / "out.jsonl", "--budget", "256MiB")
    assert run.status == 0, run.stderr
    assert run.receipt["tokens"] > run.receipt["plan"]["batch_tokens"]
    assert run.peak_bytes <= run.receipt["planned_peak_bytes"] <= 256 * MIB


def test_a_model_without_the_tasks_head_is_refused():
    with pytest.raises(memfit.InputError, match="use --task embed"):
        memfit.load("sentence-transformers/all-MiniLM-L6-v2", task="ner")
