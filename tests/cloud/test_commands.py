"""Each command, from a bucket to a bucket, gives what it gives on a disk."""

import gc
import json
import os
import signal
import subprocess
import sys
from importlib import import_module
from pathlib import Path

import pytest

import memfit
from memfit.errors import InputError
from memfit.job.output import bucket_state
from support.bucket import KEY, SECRET, TOKEN
from support.command import MIB, run, smallest_budget
from support.forecasters import shared, wave
from support.tagged import sentences, write_conll, write_vectors

QUIET = {"quiet": True, "threads": 1}
# The command, with a job's waits and sizes cut down, so that a small one has parts and saves often.
HURRIED = """
import memfit.cli, memfit.job.life_cycle as cycle
from memfit.job.output import bucket_state as state, lease
cycle.CHECKPOINT_SECONDS, state.SAVE_SECONDS, state.PART_BYTES, lease.RENEW_SECONDS = 0, 0, 60_000, 0.2
memfit.cli.main()
"""


def test_documents_are_indexed_and_the_index_is_updated(bucket, zoo, tmp_path):
    (tmp_path / "docs/deep").mkdir(parents=True)
    for n in range(20):
        (tmp_path / f"docs/{'deep/' * (n % 2)}{n}.md").write_text(
            f"# Page {n}\n\n" + f"Marta left {n} times. " * n
        )
    bucket.upload(tmp_path / "docs", "docs")
    docs, index = f"{bucket.url}/docs/", f"{bucket.url}/index/"
    first = memfit.predict(zoo(), docs, index, chunk=32, receipt=f"{bucket.url}/receipt.json", **QUIET)
    assert json.loads(bucket["receipt.json"])["rows"] == first.rows
    assert memfit.predict(zoo(), docs, index, chunk=32, **QUIET).plan["resumed_rows"] == first.rows
    bucket["docs/4.md"] = "Jonas came."
    (tmp_path / "docs/4.md").write_text("Jonas came.")
    with pytest.raises(InputError, match=r"the input \(4.md\) changed"):
        memfit.predict(zoo(), docs, index, chunk=32, **QUIET)
    second = memfit.predict(zoo(), docs, index, chunk=32, reuse=index, overwrite=True, **QUIET)
    assert second.counts["reused"] == second.rows - 1
    local, found = memfit.predict(zoo(), "docs", chunk=32, **QUIET), bucket.table("index/")
    assert found.drop_columns("embedding").to_pylist() == local.drop_columns("embedding").to_pylist()
    assert found["embedding"].to_pylist() == [
        pytest.approx(one, abs=1e-5) for one in local["embedding"].to_pylist()
    ]
    with pytest.raises(InputError, match="is inside the input folder"):
        memfit.predict(zoo(), docs, f"{docs}index/", **QUIET)
    assert all(
        key.startswith(("docs/", "index/", ".index.memfit/state", "receipt")) for key in bucket.listed()
    )
    assert not any(
        secret.encode() in bucket[key] for key in bucket.listed() for secret in (KEY, SECRET, TOKEN)
    )


def test_a_model_in_a_bucket_is_the_same_on_another_disk_until_it_is_replaced(
    bucket, zoo, tmp_path, monkeypatch
):
    bucket.upload(zoo(), "model")
    bucket["in.txt"] = "Marta left\n"
    job = [f"{bucket.url}/{name}" for name in ("model", "in.txt", "out.jsonl")]

    def predict_on(disk):
        (tmp_path / disk).mkdir()
        monkeypatch.setenv("TMPDIR", str(tmp_path / disk))
        return memfit.predict(*job, **QUIET)

    predict_on("first")
    assert predict_on("second").plan["resumed_rows"] == 1
    weights = bytearray(bucket["model/model.safetensors"])
    weights[len(weights) // 2 + 70_000] ^= 1
    bucket["model/model.safetensors"] = bytes(weights)
    with pytest.raises(InputError, match="the model changed"):
        predict_on("third")


@pytest.mark.slow
def test_a_killed_command_is_resumed_from_an_empty_disk_inside_its_smallest_budget(s3, bucket, zoo, tmp_path):
    bucket["in.jsonl"] = "".join(json.dumps({"text": f"Marta left {n} times"}) + "\n" for n in range(4000))
    job = [str(zoo()), f"{bucket.url}/in.jsonl", "-o", f"{bucket.url}/out/", "--max-row-bytes", "64KiB"]
    budget = smallest_budget(*job)
    with subprocess.Popen([sys.executable, "-c", HURRIED, "predict", *job, "--budget", budget]) as first:
        s3.fault = lambda request: first.send_signal(signal.SIGKILL) if "parts-2" in request else None
    assert first.returncode == -signal.SIGKILL and not bucket.listed("out/")
    s3.fail_one_in(10)
    (tmp_path / "other").mkdir()
    second = run("predict", *job, "--budget", budget, env=os.environ | {"TMPDIR": str(tmp_path / "other")})
    assert second.status == 0, second.stderr
    assert 0 < second.receipt["plan"]["resumed_rows"] < 4000
    assert second.peak_bytes <= int(budget.removesuffix("MiB")) * MIB
    assert bucket.table("out/")["text"].to_pylist() == [f"Marta left {n} times" for n in range(4000)]


@pytest.mark.slow
def test_forecast_and_its_plot(bucket, tmp_path, tmp_path_factory):
    model = shared("bolt", tmp_path_factory)[0]
    (tmp_path / "in.csv").write_text("sold\n" + "".join(f"{value}\n" for value in wave(40, 0)))
    bucket["in.csv"] = (tmp_path / "in.csv").read_bytes()
    memfit.forecast(model, "in.csv", "out.csv", horizon=5, **QUIET)
    for plot in ("first.png", "later.png"):
        paths = f"{bucket.url}/in.csv", f"{bucket.url}/out.csv"
        memfit.forecast(model, *paths, horizon=5, plot=f"{bucket.url}/{plot}", **QUIET)
        assert bucket[plot].startswith(b"\x89PNG")
    assert bucket["out.csv"] == (tmp_path / "out.csv").read_bytes()


def test_prepared_folders_share_their_labels_and_load(bucket, zoo, tmp_path):
    bucket["train.conll"] = write_conll(tmp_path / "train.conll", sentences(30)).read_bytes()
    bucket["dev.conll"] = "Marta B-PER\nleft O\n"
    memfit.prepare(zoo(), "train.conll", "local", task="ner", **QUIET)
    for split in ("train", "dev"):
        memfit.prepare(
            zoo(), f"{bucket.url}/{split}.conll", f"{bucket.url}/data/{split}", task="ner", **QUIET
        )
    assert all(
        bucket[f"data/train/{path.name}"] == path.read_bytes() for path in (tmp_path / "local").iterdir()
    )
    assert (
        len({str(json.loads(bucket[f"data/{split}/memfit.json"])["labels"]) for split in ("train", "dev")})
        == 1
    )
    loaders = [memfit.Loader(folder, 8) for folder in ("local", *[f"{bucket.url}/data/train"] * 2)]
    assert len(list(Path(os.environ["TMPDIR"]).glob("*/copy-*"))) == 1
    del loaders[2]
    gc.collect()
    local, copied = ([batch["input_ids"].tolist() for batch in loader] for loader in loaders)
    assert local == copied and len(local) == 4
    del loaders
    gc.collect()
    assert not list(Path(os.environ["TMPDIR"]).glob("*/copy-*"))


@pytest.mark.slow
def test_training_resumes_from_the_bucket_and_its_model_is_scored_from_there(bucket, tmp_path, monkeypatch):
    monkeypatch.setattr(import_module("memfit.train.job"), "find_spec", lambda name: None)
    monkeypatch.setattr(bucket_state, "SAVE_SECONDS", 0)
    bucket["train.conll"] = write_conll(tmp_path / "train.conll", sentences(40)).read_bytes()
    write_vectors(vectors := tmp_path / "vectors.txt")
    data, target = f"{bucket.url}/train.conll", f"{bucket.url}/tagger"
    options = {"epochs": 3, "max_row_bytes": "64KiB", "cache_dir": "cache", **QUIET}
    memfit.train(vectors, "train.conll", "local", validation="train.conll", **options)

    bucket["vectors.txt"], bucket["vectors.txt.old"] = vectors.read_bytes(), "other"
    vectors = f"{bucket.url}/vectors.txt"

    def stop(record, *_):
        if record["epoch"] == 2:
            raise KeyboardInterrupt
        return ""

    with monkeypatch.context() as stopping, pytest.raises(KeyboardInterrupt):
        stopping.setattr(import_module("memfit.train.job"), "describe_epoch", stop)
        memfit.train(vectors, data, target, validation=data, **options)
    assert not bucket.listed("tagger/") and not list(Path(os.environ["TMPDIR"]).glob("*/[!c]*"))
    assert memfit.train(vectors, data, target, validation=data, **options).plan["resumed_rows"] == 80
    for path in (tmp_path / "local").rglob("*.safetensors"):
        assert bucket[f"tagger/{path.relative_to(tmp_path / 'local')}"] == path.read_bytes()
    assert memfit.train(vectors, data, target, validation=data, **options).plan["epochs_run"] == 3
    assert memfit.evaluate(target, data, **QUIET) == memfit.evaluate("local", "train.conll", **QUIET)
