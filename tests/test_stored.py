"""What an earlier version stored opens whole. `support/stored.py` made each archive, in its day."""

import json
import os
import tarfile
from pathlib import Path

import datasets
import pandas as pd
import pytest

import memfit
from support.answers import assert_same
from support.command import read_jsonl
from support.stored import FORECAST_SUFFIXES, FORECASTING, LOADING, PREPARING, TRAINING, WORDS, small_tagger

STORED = Path(__file__).with_name("stored")


def unpack(path, tmp_path, monkeypatch):
    with tarfile.open(path) as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "caches"))
    return json.loads(Path("expected.json").read_text())


@pytest.fixture(params=sorted(STORED.glob("[0-9]*.tar.xz")), ids=lambda path: path.name)
def expected(request, tmp_path, monkeypatch):
    return unpack(request.param, tmp_path, monkeypatch)


@pytest.mark.parametrize("path", sorted(STORED.glob("classifier-*.tar.xz")), ids=lambda path: path.name)
def test_a_frozen_classifier(path, tmp_path, monkeypatch):
    classes = unpack(path, tmp_path, monkeypatch)
    assert_same(next(memfit.load("classifier", top_k=3).predict([" ".join(WORDS)])), classes)


@pytest.mark.parametrize("suffix", FORECAST_SUFFIXES)
@pytest.mark.parametrize("path", sorted(STORED.glob("forecasts-*.tar.xz")), ids=lambda path: path.name)
def test_a_forecast_resumes_or_is_up_to_date(path, suffix, tmp_path, monkeypatch):
    for name, date in unpack(path, tmp_path, monkeypatch).items():
        os.utime(name, ns=(date, date))
    names = f"half.{suffix}", f"whole.{suffix}"
    receipts = [memfit.forecast("model", "sales.csv", name, **FORECASTING) for name in names]
    assert [(one.plan["resumed_rows"], one.rows) for one in receipts] == [(8, 12), (12, 12)]
    pd.testing.assert_frame_equal(*map(getattr(pd, f"read_{suffix}"), names), atol=1e-3)


@pytest.mark.parametrize("task", PREPARING)
@pytest.mark.parametrize("path", sorted(STORED.glob("prepared-*.tar.xz")), ids=lambda path: path.name)
def test_a_checkpoint_of_preparing(path, task, tmp_path, monkeypatch):
    unpack(path, tmp_path, monkeypatch)
    receipt = memfit.prepare("encoder", PREPARING[task], f"half-{task}", task=task, quiet=True)
    half, whole = (datasets.load_from_disk(f"{name}-{task}").to_dict() for name in ("half", "whole"))
    assert half == whole and receipt.plan["resumed_rows"] == len(whole["input_ids"])


def test_a_prepared_folder_and_a_loaders_state(expected):
    assert len(datasets.load_from_disk("prepared")) == 60
    loader = memfit.Loader("prepared", **LOADING)
    loader.load_state_dict(expected["loader_state"])
    assert [{name: values.tolist() for name, values in batch.items()} for batch in loader] == expected[
        "batches"
    ]


@pytest.mark.parametrize("model", ["over-vectors", "over-encoder", "fine-tuned"])
def test_a_trained_model(expected, model):
    assert expected["entities"][model]
    assert_same(next(memfit.load(model).predict([WORDS])), expected["entities"][model])


def test_a_checkpoint_of_training(expected):
    with small_tagger():
        receipt = memfit.train("vectors.txt", "train.conll", "half-trained", **TRAINING)
    assert 0 < receipt.plan["resumed_rows"] < receipt.rows
    losses = [
        [epoch["loss"] for epoch in read_jsonl(f"{name}/log.jsonl")]
        for name in ("half-trained", "over-vectors")
    ]
    assert losses[0] == pytest.approx(losses[1], rel=0.01)


def test_a_checkpoint_of_predicting(expected):
    assert memfit.predict("encoder", "texts.jsonl", "half.jsonl", quiet=True).plan["resumed_rows"] == 60
    memfit.predict("encoder", "texts.jsonl", "whole.jsonl", quiet=True)
    assert_same(read_jsonl("half.jsonl"), read_jsonl("whole.jsonl"))
