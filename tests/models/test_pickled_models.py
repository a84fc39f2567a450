"""A model in pytorch_model.bin, or in a subfolder, gives the results of its safetensors."""

import json
import os
import pickle
import shutil

import numpy as np
import pytest
import transformers

import memfit
from support import forecasters, texts
from support.answers import assert_same
from support.architectures import stream_everything
from support.command import predict, read_jsonl, smallest_budget, write_jsonl
from support.pickles import FORMS, pickled, results, save_pickle

TEXTS = [texts.prose(seed, 3 + 9 * seed) for seed in range(4)]


@pytest.mark.parametrize("form", FORMS)
def test_in_the_encoder_to_the_last_bit(zoo, tmp_path, form):
    plain = zoo("bert", "ner")
    model = pickled(plain, tmp_path / "model", form)
    for resident, dtype in ((True, "float32"), (False, "int8")):
        wanted = results(plain, TEXTS, resident, dtype=dtype)
        assert results(model, TEXTS, resident, dtype=dtype) == wanted and any(wanted)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.slow_but("transposed")
def test_in_transformers(zoo, tmp_path, monkeypatch, form):
    stream_everything(monkeypatch, 1 << 16)
    plain = zoo("albert", "ner")
    model, wanted = pickled(plain, tmp_path / "model", form), results(plain, TEXTS, True)
    for resident in (True, False):
        assert_same(results(model, TEXTS, resident), wanted)


@pytest.mark.parametrize("family", ["bert", "albert"])
@pytest.mark.slow_but("bert")
def test_tied_tensors_that_are_stored_once_cost_what_they_do_in_safetensors(zoo, tmp_path, family):
    plain, rows = zoo(family, "fill-mask", dtype="bfloat16"), ["Anna lives in [MASK]."]
    model = shutil.copytree(plain, tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors"))
    save_pickle(
        transformers.AutoModelForMaskedLM.from_pretrained(plain).state_dict(), model / "pytorch_model.bin"
    )
    assert_same(results(model, rows, True), results(plain, rows, True))
    needs = []
    for folder in (plain, model):
        with memfit.load(folder, budget="4GiB") as loaded:
            ways = loaded._pipeline.ways
            needs.append([ways.backend.held(way.layout) for way in ways.all])
    assert needs[0] == needs[1]


def test_safetensors_win_and_the_pickle_is_not_opened(zoo, tmp_path):
    model = shutil.copytree(zoo(), tmp_path / "model")
    (model / "pytorch_model.bin").write_text("not a checkpoint")
    np.testing.assert_array_equal(results(model, TEXTS, True), results(zoo(), TEXTS, True))


def test_an_index_cannot_pass_a_pickle_off_as_safetensors(zoo, tmp_path):
    model = pickled(zoo("albert"), tmp_path / "model")
    (model / "model.safetensors.index.json").write_text(
        json.dumps({"weight_map": {"w": "pytorch_model.bin"}})
    )
    with pytest.raises(memfit.InputError, match=r"no \.safetensors file"):
        memfit.load(model)


@pytest.mark.slow
def test_a_dense_module(zoo, tmp_path):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer.modules import Dense

    embedder = SentenceTransformer(str(zoo()))
    embedder.append(Dense(32, 8))
    embedder.save(str(tmp_path / "plain"), create_model_card=False)
    model = pickled(tmp_path / "plain", tmp_path / "model", "older")
    assert (model / "2_Dense/pytorch_model.bin").exists()
    assert_same(results(model, TEXTS, True), list(embedder.encode(TEXTS)))


def test_a_forecaster_in_a_subfolder(tmp_path, tmp_path_factory):
    plain, _ = forecasters.shared("timer", tmp_path_factory)
    pickled(plain, tmp_path / "all/small", "transposed")
    series = write_jsonl(tmp_path / "in.jsonl", [{"value": float(one)} for one in forecasters.wave(90)])
    memfit.forecast(plain, series, tmp_path / "a.jsonl", horizon=5)
    memfit.forecast(tmp_path / "all", series, tmp_path / "b.jsonl", horizon=5, subfolder="small")
    assert read_jsonl(tmp_path / "a.jsonl") == read_jsonl(tmp_path / "b.jsonl")


def test_a_subfolder_travels_with_a_predictor_and_stays_inside_the_model(zoo, tmp_path):
    shutil.copytree(zoo(), tmp_path / "a/b")
    with memfit.load(tmp_path, subfolder="a/b/") as loaded, pickle.loads(pickle.dumps(loaded)) as copy:
        assert_same(list(copy.predict(TEXTS)), results(zoo(), TEXTS, True))
    for subfolder in ("../a", "/a", "c"):
        with pytest.raises(memfit.InputError, match="subfolder"):
            memfit.load(tmp_path / "a", subfolder=subfolder)


def test_a_pickle_that_changes_stops_the_job(zoo, tmp_path):
    model = pickled(zoo(), tmp_path / "model")
    with memfit.load(model) as loaded:
        os.utime(model / "pytorch_model.bin", (0, 0))
        with pytest.raises(memfit.InputError, match="has changed"):
            list(loaded.predict(TEXTS))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "form"), [("bert", "transposed"), ("bert", "older"), ("albert", "zipped")]
)
def test_the_smallest_budget_of_its_safetensors_holds(zoo, tmp_path, family, form):
    plain = zoo(family, "ner", hidden=384, heads=12)
    job = [write_jsonl(tmp_path / "in.jsonl", texts.rows_for("ner", TEXTS)), "-o", tmp_path / "out.jsonl"]
    run = predict(pickled(plain, tmp_path / "model", form), *job, "--budget", smallest_budget(plain, *job))
    assert run.status == 0, run.stderr
    assert run.peak_bytes <= run.receipt["budget_bytes"]


@pytest.mark.slow
@pytest.mark.parametrize("form", ["zipped", "older"])
def test_an_estimate_covers_what_transformers_takes(zoo, tmp_path, form):
    model = pickled(zoo("bert", "classify", hidden=512, heads=8), tmp_path / "model", form)
    found = memfit.estimate(model, length=16, verify=True)
    assert found.measured_peak_bytes <= found.safe_limit_bytes
    assert found.peak_bytes == pytest.approx(found.measured_peak_bytes, rel=0.1)
