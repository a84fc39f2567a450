"""A model does not change under a job, and an adapter is not taken for its base."""

import os
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

import memfit
from memfit.models.weights import Weights
from memfit.predict import pipeline
from memfit.runtime.torch.unmap import unmap_weights
from memfit.train.output import ModelOutput
from support import forecasters
from support.command import read_jsonl
from support.server import Server, wait_for
from support.tagged import sentences, write_conll

CHANGED = "has changed since the model was opened"
TEXTS = [f"sentence {number} " * 20 for number in range(600)]


@pytest.fixture
def folder(zoo, tmp_path):
    return shutil.copytree(zoo(), tmp_path / "model")


def retrain(folder, how="in place", only=""):
    """Other weights of the same size."""
    path, new = folder / "model.safetensors", folder.with_name("new.safetensors")
    before = path.stat()
    tensors = {name: -one if name.startswith(only) else one for name, one in load_file(path).items()}
    with safe_open(path, "np") as old:
        save_file(tensors, new, old.metadata())
    assert new.stat().st_size == before.st_size
    (os.replace if "rename" in how else shutil.copyfile)(new, path)
    if "same date" in how:
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def at_call(monkeypatch, owner, name, number, action):
    original, calls = getattr(owner, name), []

    def counted(*arguments, **options):
        calls.append(None)
        if len(calls) == number:
            action()
        return original(*arguments, **options)

    monkeypatch.setattr(owner, name, counted)


def stream_weights(monkeypatch):
    from memfit.runtime.encoder.backend import EncoderBackend

    layouts = EncoderBackend.layouts
    monkeypatch.setattr(EncoderBackend, "layouts", lambda *given: layouts(*given)[-1:])


@pytest.mark.parametrize("how", ["in place", "in place, same date", "rename", "rename, same date"])
@pytest.mark.parametrize("streamed", [False, True])
def test_a_predictor_gives_no_row_of_another_model(folder, monkeypatch, how, streamed):
    if streamed:
        stream_weights(monkeypatch)
    with memfit.load(folder, threads=1) as model:
        expected, results = next(model.predict(TEXTS[:1])), model.predict(TEXTS[:1] * 600)
        next(results)
        retrain(folder, how)
        with pytest.raises(memfit.InputError, match=CHANGED):
            for vector in results:
                np.testing.assert_allclose(vector, expected, atol=1e-5)
        with pytest.raises(memfit.InputError, match=CHANGED):
            list(model.predict(["again"]))


def test_what_leaves_the_weights_as_they_are_stops_nothing(folder, monkeypatch):
    stream_weights(monkeypatch)
    monkeypatch.chdir(folder.parent)
    path = folder / "model.safetensors"
    with memfit.load(folder.name, threads=1) as model:
        expected = next(model.predict(["a text"]))
        for change in (
            lambda: os.chdir("/"),
            lambda: path.chmod(0o400),
            lambda: os.link(path, folder.with_name("backup")),
            lambda: shutil.rmtree(folder),
        ):
            change()
            np.testing.assert_array_equal(next(model.predict(["a text"])), expected)


def test_an_open_file_is_followed_to_another_folder(folder):
    weights = Weights([folder / "model.safetensors"])
    retrain(folder.rename(folder.with_name("moved")), "in place, same date")
    with pytest.raises(memfit.InputError, match=CHANGED):
        weights.read("embeddings.LayerNorm.bias", (32,))
    weights.close()


def test_a_job_leaves_no_output_and_resumes_only_on_its_own_model(zoo, tmp_path, monkeypatch):
    source = zoo("bert", "classify")
    folder, texts, output = (
        shutil.copytree(source, tmp_path / "m"),
        tmp_path / "in.txt",
        tmp_path / "out.jsonl",
    )
    texts.write_text("\n".join(TEXTS))
    monkeypatch.setattr("memfit.job.life_cycle.CHECKPOINT_SECONDS", 0)
    with monkeypatch.context() as patch, pytest.raises(memfit.InputError, match=CHANGED):
        at_call(patch, pipeline, "_conclude", 200, lambda: retrain(folder, "same date", only="classifier"))
        memfit.predict(folder, texts, output, threads=1, quiet=True)
    assert not output.exists()
    with pytest.raises(memfit.InputError, match="the model"):
        memfit.predict(folder, texts, output, threads=1, quiet=True)
    shutil.copy2(source / "model.safetensors", folder)
    assert memfit.predict(folder, texts, output, threads=1, quiet=True).plan["resumed_rows"] >= 200
    with memfit.load(source, threads=1) as model:
        expected = [result[0]["score"] for result in model.predict(TEXTS)]
    assert [row["classification"][0]["score"] for row in read_jsonl(output)] == pytest.approx(
        expected, abs=1e-5
    )


@pytest.mark.parametrize("name", ["config.json", "tokenizer.json", "modules.json"])
def test_a_file_that_changes_or_appears_between_planning_and_loading(folder, monkeypatch, name):
    path = folder / name
    text = path.read_text() + " " if path.exists() else "[]"
    at_call(monkeypatch, pipeline.Pipeline, "__init__", 1, lambda: path.write_text(text))
    with pytest.raises(memfit.InputError, match=f"{name} {CHANGED}"):
        memfit.load(folder)


def test_transformers_weights_do_not_follow_their_file(folder):
    import transformers

    model = transformers.AutoModel.from_pretrained(folder)
    unmap_weights(model, folder)
    stored = load_file(folder / "model.safetensors")
    retrain(folder)
    for name, tensor in model.state_dict().items():
        np.testing.assert_array_equal(tensor, stored[name])


@pytest.mark.slow
def test_a_model_that_transformers_runs_outlives_an_emptied_file(zoo, tmp_path):
    folder = shutil.copytree(zoo("gpt2"), tmp_path / "model")
    with memfit.load(folder, threads=1) as model:
        assert str(folder) not in Path("/proc/self/maps").read_text()
        results = model.predict(TEXTS * 3)
        next(results)
        os.truncate(folder / "model.safetensors", 0)
        with pytest.raises(memfit.InputError, match=CHANGED):
            list(results)


def test_a_forecast(tmp_path, monkeypatch):
    from memfit.forecast.models.runner import ForecastRunner

    folder, table, output = tmp_path / "model", tmp_path / "in.csv", tmp_path / "out.csv"
    forecasters.make_forecaster(folder, "timer")
    table.write_text("step,value\n" + "".join(f"{step},{step % 7}\n" for step in range(200)))
    at_call(monkeypatch, ForecastRunner, "_land", 1, lambda: retrain(folder, "rename"))
    with pytest.raises(memfit.InputError, match=CHANGED):
        memfit.forecast(folder, table, output, horizon=3, quiet=True)
    assert not output.exists()


@pytest.mark.slow_but("frozen")
@pytest.mark.parametrize("method", ["frozen", "finetune"])
def test_training(folder, tmp_path, monkeypatch, method):
    data, output = write_conll(tmp_path / "train.conll", sentences(20)), tmp_path / "tagger"
    at_call(monkeypatch, ModelOutput, "log", 1, lambda: retrain(folder))
    own = {"cache_dir": tmp_path / "cache"} if method == "frozen" else {}
    with pytest.raises(memfit.InputError, match=CHANGED):
        memfit.train(folder, data, output, method=method, epochs=2, quiet=True, **own)
    assert not output.exists()


def test_a_server_gives_the_planned_model_or_424(zoo, folder):
    def is_served():
        answer = server.ask("/embed", {"inputs": "a text"})
        assert answer.status == 424 or answer.json == expected
        return answer.status == 200

    with Server(folder, "--preload") as server:
        expected, loader = server.ok("/embed", {"inputs": "a text"}), server.pool("model")["loader"]["pid"]
        shutil.rmtree(folder)
        shutil.copytree(zoo("bert", "ner"), folder)
        server.kill(loader)
        wait_for(lambda: CHANGED in server.log)
        assert not is_served()
        shutil.copytree(zoo(), folder, dirs_exist_ok=True, copy_function=shutil.copyfile)
        wait_for(is_served)
        retrain(folder, "in place, same date")
        assert not is_served()


def test_spark_workers_take_only_the_model_that_was_described(folder):
    pytest.importorskip("pyspark")
    from memfit.predict.options import LoadOptions
    from memfit.spark import shares, shipping, worker

    flags = LoadOptions(model="", budget="64GiB")
    executors = shares.describe_executors({"spark.master": "local[1]"}.get)
    unpinned = worker.ModelRequest(shipping.Address(str(folder)), flags, executors, 1 << 20, 1 << 16)
    request = replace(unpinned, checksums=worker.describe(unpinned)["checksums"])
    try:
        assert worker._load(request, 0) is worker._reuse(request)
        assert worker.describe(unpinned)["checksums"] == request.checksums
        retrain(folder, "in place, same date")
        assert worker._reuse(request) is None
        with pytest.raises(memfit.InputError, match=CHANGED):
            worker._load(request, 0)
        worker._load(replace(unpinned, checksums=worker.describe(unpinned)["checksums"]), 0)
        assert worker._reuse(request) is None
    finally:
        worker.unload()


@pytest.mark.parametrize("alone", [False, True])
def test_another_kind_of_adapter_is_refused(zoo, tmp_path, alone):
    folder = shutil.copytree(zoo("bert", "classify"), tmp_path / "model")
    (folder / "adapter_config.json").write_text('{"peft_type": "IA3", "base_model_name_or_path": "base"}')
    for name in ("config.json", "model.safetensors") * alone:
        (folder / name).unlink()
    for verb in (memfit.load, memfit.estimate):
        with pytest.raises(memfit.InputError, match=r"adapter_config\.json.*IA3.*merge_and_unload"):
            verb(folder)
