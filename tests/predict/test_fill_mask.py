"""`fill-mask` against the `transformers` pipeline."""

import json
import shutil

import numpy as np
import pytest
import torch
import transformers

import memfit
from memfit.predict.options import TaskOptions
from memfit.predict.tasks import make_task
from memfit.predict.tasks.vocabulary_head import Leaders
from support import texts
from support.answers import assert_same
from support.command import predict, read_jsonl, smallest_budget, write_jsonl
from support.models import read_model

slow = pytest.mark.slow


def masked(mask, count=12):
    return [f"{texts.prose(at, at % 5)} {mask} {texts.prose(-at, at % 7)}".strip() for at in range(count)]


def assert_like_the_pipeline(model, top_k=5, rows=None, **options):
    theirs = transformers.pipeline("fill-mask", str(model), dtype=torch.float32)
    rows = [row.replace("@", theirs.tokenizer.mask_token) for row in rows or masked("@")]
    for got, row in zip(memfit.load(model, top_k=top_k, **options).predict(rows), rows, strict=True):
        wanted = theirs(row, top_k=top_k)
        assert [fill["text"] for fill in got] == [fill["token_str"] for fill in wanted]
        assert [fill["score"] for fill in got] == pytest.approx([fill["score"] for fill in wanted], rel=1e-3)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("bert", {}),
        ("bert", {"tie_word_embeddings": False, "hidden_act": "relu", "dtype": "bfloat16"}),
        ("distilbert", {}),
        ("roberta", {}),
        ("modernbert", {}),
        ("albert", {}),
        *(pytest.param(family, {}, marks=slow) for family in ("xlm-roberta", "mpnet", "nomic_bert")),
    ],
    ids=str,
)
def test_matches_the_pipeline(zoo, family, settings):
    assert_like_the_pipeline(zoo(family, "fill-mask", **settings))


@slow
@pytest.mark.parametrize(
    "name",
    [
        "google-bert/bert-base-uncased",
        "distilbert/distilbert-base-uncased",
        "FacebookAI/roberta-base",
        "FacebookAI/xlm-roberta-base",
        "answerdotai/ModernBERT-base",
        "albert/albert-base-v2",
    ],
)
def test_published_models_match_the_pipeline(name):
    assert_like_the_pipeline(name, 10, ["Paris is the @ of France.", "@ is a large city.", "It was very@"])


def test_the_best_of_pieces_are_the_best_of_the_whole():
    rng = np.random.default_rng(0)
    for _ in range(100):
        logits = rng.normal(0, 30, (rng.integers(1, 5), rng.integers(1, 200))).astype(np.float32)
        top_k, step = int(rng.integers(1, logits.shape[1] + 1)), rng.integers(1, 40)
        leaders = Leaders(len(logits), top_k)
        for start in range(0, logits.shape[1], step):
            leaders.add(logits[:, start : start + step])
        for got, row in zip(leaders.best(raw=False), torch.from_numpy(logits).double(), strict=True):
            scores, tokens = row.softmax(0).topk(top_k)
            assert [token for token, _ in got] == tokens.tolist()
            assert [score for _, score in got] == pytest.approx(scores.tolist(), abs=1e-6)


@pytest.mark.parametrize(
    ("before", "after", "kept"),
    [(3, 5000, (3, 26)), (29, 40, (29, 0)), (30, 40, (15, 14)), (5000, 5000, (15, 14)), (5000, 2, (27, 2))],
)
def test_a_long_text_is_cut_but_never_its_mask(zoo, before, after, kept):
    def text(before, after):
        return "the " * before + "[MASK]" + " a" * after

    with memfit.load(zoo("bert", "fill-mask"), max_length=32) as filler:
        assert_same(*filler.predict([text(before, after), text(*kept)]))


def test_a_row_needs_exactly_one_mask(zoo, tmp_path):
    model, output = zoo("bert", "fill-mask"), tmp_path / "out.jsonl"
    rows = [{"text": text} for text in ("a [MASK]", "plain", None, "[MASK] [MASK]", "[MASK] b")]
    source = write_jsonl(tmp_path / "in.jsonl", rows)
    assert memfit.predict(model, source, output, dry_run=True, quiet=True).plan["task"] == "fill-mask"
    with pytest.raises(memfit.InputError, match=r"in\.jsonl, line 2: .*no \[MASK\].*--task embed"):
        memfit.predict(model, source, output, quiet=True)
    receipt = memfit.predict(model, source, output, skip_bad_rows=True, quiet=True)
    assert receipt.counts["rejected"] == 2
    assert [row["fills"] and len(row["fills"]) for row in read_jsonl(output)] == [5, None, 5]
    with pytest.raises(memfit.InputError, match="2 times"):
        list(memfit.load(model).predict(["[MASK] [MASK]"]))


def test_a_masked_model_embeds_where_only_vectors_can_be_meant(zoo, tmp_path):
    model, source = zoo("bert", "fill-mask"), write_jsonl(tmp_path / "in.jsonl", [{"text": "a"}])

    def task(model, output="out.jsonl", **flags):
        return memfit.predict(model, source, tmp_path / output, dry_run=True, quiet=True, **flags).plan[
            "task"
        ]

    embedder = shutil.copytree(model, tmp_path / "embedder")
    (embedder / "pooling").mkdir()
    (embedder / "pooling/config.json").write_text(json.dumps({"pooling_mode_mean_tokens": True}))
    modules = [("", "Transformer"), ("pooling", "Pooling")]
    (embedder / "modules.json").write_text(
        json.dumps([{"path": path, "type": f"sentence_transformers.models.{kind}"} for path, kind in modules])
    )
    assert {task(model, "out.npy"), task(model, dimensions=4), task(embedder)} == {"embed"}
    with pytest.raises(memfit.InputError, match="not trained for --task fill-mask"):
        memfit.load(zoo("bert"), task="fill-mask")


def test_top_k_varies_within_what_was_planned(zoo):
    task = make_task(None, read_model(zoo("bert", "fill-mask")), TaskOptions())
    task.vary(TaskOptions(top_k=100), raw=False)
    for top_k in (0, 101):
        with pytest.raises(memfit.InputError, match="--top-k"):
            task.vary(TaskOptions(top_k=top_k), raw=False)


@pytest.mark.parametrize(("family", "top_k"), [("roberta", 5), pytest.param("bert", 5000, marks=slow)])
def test_the_vocabularys_matrix_is_never_held(zoo, tmp_path, family, top_k):
    model = zoo(family, "fill-mask", hidden=256, layers=1)
    mask = "<mask>" if family == "roberta" else "[MASK]"
    rows = [{"text": text} for text in [*masked(mask, 150), mask + texts.prose(0, 600)]]
    job = [model, write_jsonl(tmp_path / "in.jsonl", rows), "-o", tmp_path / "out.jsonl"]
    job += ["--top-k", top_k, "--max-row-bytes", "64KiB"]
    run = predict(*job, "--budget", smallest_budget(*job))
    assert run.status == 0, run.stderr
    assert run.peak_bytes <= run.receipt["planned_peak_bytes"] <= run.receipt["budget_bytes"]
    assert run.receipt["plan"]["parts_bytes"]["weights"] < 4 * 256 * 28_000 / 4
    if top_k == 5:
        ample = list(memfit.load(model).predict(rows[::-1]))[::-1]
        assert_same([row["fills"] for row in read_jsonl(tmp_path / "out.jsonl")], ample)
