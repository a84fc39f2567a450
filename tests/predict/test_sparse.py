"""`sparse` against sentence-transformers' SparseEncoder."""

import csv
import json
import shutil

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from sentence_transformers import SparseEncoder
from sentence_transformers.sparse_encoder import modules

import memfit
from support import texts
from support.command import predict, read_jsonl, smallest_budget, write_jsonl

slow = pytest.mark.slow
TEXTS = texts.mixed(8, longest=40)


def save(zoo, folder, pooling=(), query=False, **settings):
    first = modules.Transformer(str(zoo("modernbert", "fill-mask")), transformer_task="fill-mask")
    steps = [first, modules.SpladePooling(*pooling)]
    if query:
        weights = torch.rand(len(first.tokenizer), generator=torch.Generator().manual_seed(0))
        static = modules.SparseStaticEmbedding(first.tokenizer, weights.where(weights > 0.2, 0))
        steps = [modules.Router.for_query_document([static], steps)]
    SparseEncoder(modules=steps, device="cpu", **settings).save(str(folder), create_model_card=False)
    return folder


def assert_equal(got, wanted):
    """A score at the edge of zero may be an entry on one side only, so they are compared whole."""
    assert len(got) == len(wanted)
    for vector, theirs in zip(got, wanted.to_dense().numpy(), strict=True):
        assert list(vector) == ["indices", "values"]
        assert (np.diff(vector["indices"]) > 0).all() and np.all(vector["values"])
        whole = np.zeros_like(theirs)
        whole[vector["indices"]] = vector["values"]
        np.testing.assert_allclose(whole, theirs, atol=1e-4, rtol=1e-4)


def assert_matches(folder, rows=TEXTS, **options):
    with memfit.load(folder, **options) as ours:
        assert_equal(list(ours.predict(rows)), SparseEncoder(str(folder), device="cpu").encode(rows))


@pytest.mark.slow_but("bert")
@pytest.mark.parametrize(
    "family", ["bert", "distilbert", "roberta", "xlm-roberta", "mpnet", "nomic_bert", "electra", "deberta-v2"]
)
def test_a_masked_language_model(zoo, family):
    assert_matches(zoo(family, "fill-mask"), task="sparse")


@pytest.mark.parametrize("pooling", [("max", "log1p_relu"), ("sum", "relu"), ("sum", "log1p_relu")], ids=str)
def test_saved_poolings_with_a_text_of_several_passes(zoo, tmp_path, pooling):
    assert_matches(save(zoo, tmp_path, pooling), [*TEXTS, texts.prose(0, 260)])


def test_streamed_weights_give_the_same_bits(zoo):
    model, rows = zoo("bert", "fill-mask"), [*TEXTS, *texts.WORDS]
    with pytest.raises(memfit.DoesNotFit) as refusal:
        memfit.load(model, task="sparse", budget="1MiB")
    tight = memfit.load(model, task="sparse", budget=refusal.value.smallest_budget_bytes)
    ample = memfit.load(model, task="sparse", budget="1GiB")
    assert [one._pipeline.way.layout.resident for one in (tight, ample)] == [False, True]
    np.testing.assert_equal(list(tight.predict(rows)), list(ample.predict(rows)))


def test_prompts_and_the_most_entries(zoo, tmp_path):
    prompts = {"query": "find: ", "document": "text: "}
    save(zoo, tmp_path, prompts=prompts, default_prompt_name="document", max_active_dims=30)
    ours, theirs = memfit.load(tmp_path), SparseEncoder(str(tmp_path), device="cpu")
    assert_equal(list(ours.predict(TEXTS)), theirs.encode(TEXTS))
    assert_equal(
        list(memfit.load(tmp_path, top_k=99).predict(TEXTS)), theirs.encode(TEXTS, max_active_dims=99)
    )
    for options in ({}, {"max_active_dims": 50}, {"convert_to_sparse_tensor": False}):
        got, wanted = (model.encode_query(TEXTS, **options) for model in (ours, theirs))
        assert got.layout == wanted.layout
        torch.testing.assert_close(got.to_dense(), wanted.to_dense(), atol=1e-4, rtol=0)
    scores = [model.similarity(model.encode_query("ferry"), model.encode(TEXTS)) for model in (ours, theirs)]
    torch.testing.assert_close(*scores, rtol=1e-4, atol=1e-4)
    assert ours.dimension == theirs.get_embedding_dimension()
    with pytest.raises(memfit.InputError, match="normalize_embeddings"):
        ours.encode(TEXTS, normalize_embeddings=True)


def test_a_router_looks_up_queries_and_runs_documents(zoo, tmp_path):
    ours, theirs = memfit.load(save(zoo, tmp_path, query=True)), SparseEncoder(str(tmp_path), device="cpu")
    queries = theirs.encode_query(TEXTS[:-1])
    assert_equal(list(ours.predict(TEXTS)), theirs.encode_document(TEXTS))
    assert_equal(list(ours.predict(TEXTS[:-1], prompt_name="query")), queries)
    assert_equal(list(memfit.load(tmp_path, prompt_name="query").predict(TEXTS[:-1])), queries)
    torch.testing.assert_close(ours.encode_query(TEXTS[:-1]).to_dense(), queries.to_dense())


def test_files_in_the_older_layout(zoo, tmp_path):
    shutil.copytree(zoo("modernbert", "fill-mask"), tmp_path, dirs_exist_ok=True)
    (tmp_path / "1_SpladePooling").mkdir()
    home = "sentence_transformers.sparse_encoder.models"
    for name, content in {
        "modules.json": [
            {"idx": 0, "name": "0", "path": "", "type": f"{home}.MLMTransformer"},
            {"idx": 1, "name": "1", "path": "1_SpladePooling", "type": f"{home}.SpladePooling"},
        ],
        "config_sentence_transformers.json": {"model_type": "SparseEncoder"},
        "sentence_bert_config.json": {"max_seq_length": 20, "do_lower_case": True},
        "1_SpladePooling/config.json": {"pooling_strategy": "sum", "word_embedding_dimension": None},
    }.items():
        (tmp_path / name).write_text(json.dumps(content))
    with pytest.warns(UserWarning, match="cut to 20"):
        assert_matches(tmp_path, [*TEXTS, texts.prose(0, 30)])


def test_what_is_not_followed_is_refused(zoo, tmp_path):
    folder = save(zoo, tmp_path / "splade")
    with pytest.raises(memfit.InputError, match="holds only"):
        memfit.predict(folder, pa.table({"text": ["a"]}), tmp_path / "out.npy")
    with pytest.raises(memfit.InputError, match="not trained for"):
        memfit.load(zoo("bert", "ner"), task="sparse")
    (folder / "1_SpladePooling/config.json").write_text('{"pooling_strategy": "mean"}')
    with pytest.raises(memfit.InputError, match="'mean' is not among max, sum"):
        memfit.load(folder)
    SparseEncoder(str(zoo("modernbert")), device="cpu").save(str(tmp_path / "csr"), create_model_card=False)
    with pytest.raises(memfit.InputError, match="Pooling, SparseAutoEncoder after"):
        memfit.load(tmp_path / "csr")


def test_every_format_holds_the_same_vectors(zoo, tmp_path):
    model = zoo("modernbert", "fill-mask")
    source = write_jsonl(tmp_path / "in.jsonl", [{"text": text} for text in (None, *TEXTS)])
    for name in ("out.jsonl", "out.csv", "out.parquet", "parts/"):
        memfit.predict(model, source, f"{tmp_path}/{name}", task="sparse", keep_columns="", quiet=True)
    with open(tmp_path / "out.csv", newline="") as file:
        found = [[json.loads(row["sparse_embedding"] or "null") for row in csv.DictReader(file)]]
    found.append([row["sparse_embedding"] for row in read_jsonl(tmp_path / "out.jsonl")])
    for name in ("out.parquet", "parts"):
        column = pq.read_table(tmp_path / name)["sparse_embedding"]
        assert column.type == pa.struct({"indices": pa.list_(pa.int32()), "values": pa.list_(pa.float32())})
        found.append(column.to_pylist())
    wanted = SparseEncoder(str(model), device="cpu").encode(TEXTS)
    for vectors in found:
        assert vectors[0] is None
        assert_equal(vectors[1:], wanted)


@slow
@pytest.mark.parametrize("output", ["out.jsonl", "out.parquet"])
def test_the_smallest_budget_holds_when_most_tokens_have_an_entry(zoo, tmp_path, output):
    rows = [{"text": text} for text in (*texts.WORDS * 4, texts.prose(0, 600))]
    job = zoo("bert", "fill-mask"), write_jsonl(tmp_path / "in.jsonl", rows), "--task", "sparse"
    budget = smallest_budget(*job, "-o", tmp_path / output)
    done = predict(*job, "-o", tmp_path / output, "--budget", budget)
    assert done.status == 0 and done.peak_bytes <= done.receipt["budget_bytes"]


@slow
def test_bert_base():
    assert_matches("google-bert/bert-base-uncased", task="sparse", budget="128MiB")


def test_chunks_and_an_earlier_outputs_vectors(zoo, tmp_path):
    model, options = zoo("modernbert", "fill-mask"), {"task": "sparse", "chunk": 24, "quiet": True}
    rows = [texts.prose(seed, 20) for seed in range(3)]
    memfit.predict(model, pa.table({"text": rows[:2]}), tmp_path / "old.parquet", **options)
    reusing = {"reuse": tmp_path / "old.parquet", "receipt": tmp_path / "receipt.json"}
    table = memfit.predict(model, pa.table({"text": rows}), **options, **reusing)
    assert 2 < json.loads(reusing["receipt"].read_text())["counts"]["reused"] < len(table)
    wanted = SparseEncoder(str(model), device="cpu").encode(table["text"].to_pylist())
    assert_equal(table["sparse_embedding"].to_pylist(), wanted)
