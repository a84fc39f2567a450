"""Finding models by name, against a stand-in for the hub on loopback."""

import json
import os
import pickle
import shutil
import signal
import subprocess
import sys
import threading

import numpy as np
import pytest

import memfit
from memfit.models.folder import ModelFolder
from support.command import MEMFIT, predict, read_jsonl, smallest_budget
from support.hub import NAME, TOKEN, Hub
from support.pickles import adapted, pickled
from support.server import Server, wait_for

TEXT = "Marta left Lisbon"
WHAT_AUTO_MODEL_READS = ("config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json")


@pytest.fixture
def hub(zoo, tmp_path, monkeypatch):
    with Hub() as server:
        server.publish(zoo("bert", "ner", shard="20KB"))
        server.publish(zoo("bert", "classify"), "next")
        server.cache = tmp_path / "home/hub/models--acme--model"
        threading.Thread(target=server.serve_forever, args=(0.05,)).start()
        for name in [name for name in os.environ if name.startswith(("HF_", "HUGGINGFACE_"))]:
            monkeypatch.delenv(name)
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("HF_HOME", str(tmp_path / "home"))
        monkeypatch.setenv("HF_TOKEN", TOKEN)
        yield server
        server.released.set()
        server.shutdown()


@pytest.fixture
def job(tmp_path):
    (tmp_path / "in.txt").write_text(f"{TEXT}\n")
    return [NAME, tmp_path / "in.txt", "-o", tmp_path / "out.jsonl", "--overwrite"]


@pytest.fixture(scope="module")
def embedder(zoo, tmp_path_factory):
    """A model whose vectors are wrong without its modules.json, and sentence-transformers' for TEXT."""
    from sentence_transformers import SentenceTransformer

    folder = shutil.copytree(zoo(), tmp_path_factory.mktemp("hub") / "embedder")
    kinds = {"": "Transformer", "1_Pooling": "Pooling", "2_Normalize": "Normalize"}
    modules = [
        {"idx": at, "name": str(at), "path": path, "type": f"sentence_transformers.models.{kind}"}
        for at, (path, kind) in enumerate(kinds.items())
    ]
    (folder / "modules.json").write_text(json.dumps(modules))
    (folder / "sentence_bert_config.json").write_text('{"max_seq_length": 64}')
    (folder / "1_Pooling").mkdir()
    (folder / "1_Pooling/config.json").write_text('{"word_embedding_dimension": 32, "pooling_mode": "cls"}')
    return folder, SentenceTransformer(str(folder)).encode(TEXT)


def result(model=NAME, **options):
    with memfit.load(model, threads=1, **options) as loaded:
        return next(loaded.predict([TEXT]))


def client(hub):
    return {"cache_dir": hub.cache.parent, "endpoint": os.environ["HF_ENDPOINT"], "token": TOKEN}


def cache_files(hub, names=WHAT_AUTO_MODEL_READS, revision="main"):
    from huggingface_hub import hf_hub_download

    for name in names:
        hf_hub_download(NAME, name, revision=revision, **client(hub))
    hub.asked.clear()


def downloaded(hub):
    return {path.rpartition("/")[2] for path in hub.asked if "/resolve/" in path}


def test_weights_are_fetched_once_the_job_fits_and_then_never_again(hub, job):
    budget = smallest_budget(*job)
    assert "download" in predict(*job, "--dry-run").stdout
    assert not any(path.endswith(".safetensors") for path in hub.asked)
    run = predict(*job, "--budget", budget)
    assert run.status == 0 and run.receipt["measured_peak_bytes"] <= run.receipt["planned_peak_bytes"]
    hub.asked.clear()
    assert predict(*job).status == 0 and hub.asked == []
    assert not (hub.cache / ".no_exist").exists()


@pytest.mark.slow
def test_estimating_downloads_only_the_config(hub):
    assert memfit.estimate(NAME).job["task"] == "ner"
    cached = {path.name for path in hub.cache.glob("snapshots/*/*")}
    assert cached == {"config.json", "model.safetensors.index.json"}
    with pytest.raises(memfit.InputError, match="gated"):
        memfit.estimate("acme/gated")


def test_tensors_are_known_without_their_weights(hub, zoo):
    from safetensors.numpy import load_file

    stored = load_file(zoo("bert", "classify") / "model.safetensors")
    expected = {name: ("F32", tensor.shape, "model.safetensors", "") for name, tensor in stored.items()}
    assert ModelFolder(zoo("bert", "classify"), None).tensor_shapes() == expected
    assert ModelFolder(NAME, "next").tensor_shapes() == expected
    assert not list(hub.cache.rglob("*.safetensors"))


@pytest.mark.slow
def test_a_revision(hub, job):
    for flags, column in [([], "entities"), (["--revision", "next"], "classification")]:
        assert predict(*job, *flags).status == 0
        assert column in read_jsonl(job[3])[0]
    missing = predict(*job, "--revision", "other")
    assert missing.status == 2 and "--revision" in missing.stderr


@pytest.mark.parametrize(
    ("change", "named"), [({"HF_TOKEN": "wrong"}, "HF_TOKEN"), ({"HF_HUB_OFFLINE": "1"}, "OFFLINE")]
)
def test_a_model_that_cannot_be_had(hub, job, change, named):
    run = predict(*job, env=os.environ | change)
    assert run.status == 2 and named in run.stderr


def test_a_file_that_could_not_be_fetched_is_not_taken_for_absent(hub, embedder, monkeypatch):
    folder, expected = embedder
    hub.publish(folder)
    cache_files(hub)
    with monkeypatch.context() as offline, pytest.raises(memfit.InputError, match=r"modules\.json.*OFFLINE"):
        offline.setenv("HF_HUB_OFFLINE", "1")
        result()
    hub.faults = {"/revision/": [503] * 5}
    with pytest.raises(memfit.MemfitError, match=r"modules\.json.*503"):
        result()
    hub.faults = {"/revision/": [503, 429], "GET /acme/model/resolve/": [502]}
    np.testing.assert_allclose(result(), expected, atol=1e-5)
    assert "model.safetensors" not in downloaded(hub)


@pytest.mark.parametrize(
    "lost", ["sentence_bert_config.json", "1_Pooling/config.json", "tokenizer_config.json"]
)
def test_nor_is_any_other_that_changes_results(hub, embedder, monkeypatch, lost):
    from huggingface_hub import snapshot_download

    hub.publish(embedder[0])
    snapshot_download(NAME, ignore_patterns=[lost], **client(hub))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    with pytest.raises(memfit.InputError, match=f"{lost} is not in the cache"):
        result()


@pytest.mark.parametrize("tokenizer", ["tokenizer.json", "vocab.txt"])
def test_a_classifier_that_transformers_cached_runs_offline(hub, zoo, monkeypatch, tokenizer):
    cache_files(hub, ["config.json", "model.safetensors", "tokenizer_config.json", tokenizer], "next")
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    assert result(revision="next") == result(zoo("bert", "classify")) and hub.asked == []


@pytest.mark.slow_but("snapshot")
@pytest.mark.parametrize("by", ["snapshot", "memfit", "sentence-transformers"])
def test_a_whole_copy_of_the_hubs_cache_runs_offline(hub, embedder, monkeypatch, tmp_path, by):
    from huggingface_hub import snapshot_download

    hub.publish(embedder[0])
    if by == "snapshot":
        snapshot_download(NAME, **client(hub))
    elif by == "memfit":
        result()
    else:
        program = f"import sentence_transformers as s; s.SentenceTransformer({NAME!r})"
        subprocess.run([sys.executable, "-c", program], check=True)
    monkeypatch.setenv("HF_HUB_CACHE", str(hub.cache.parent))
    monkeypatch.setenv("HF_HOME", str(tmp_path / "elsewhere"))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    np.testing.assert_allclose(result(), embedder[1], atol=1e-5)


@pytest.mark.slow
def test_the_files_used_are_part_of_a_jobs_identity(hub, job, embedder, monkeypatch):
    folder = shutil.copytree(embedder[0], job[1].with_name("pooled"), ignore=lambda *_: ["modules.json"])
    hub.publish(folder)
    cache_files(hub)
    with pytest.raises(OSError):  # as sentence-transformers asks, and then reads no 1_Pooling
        cache_files(hub, ["modules.json"])
    with monkeypatch.context() as offline:
        offline.setenv("HF_HUB_OFFLINE", "1")
        memfit.predict(NAME, job[1], job[3], quiet=True)
    with pytest.raises(memfit.InputError, match="the model"):
        memfit.predict(NAME, job[1], job[3], quiet=True)


def test_an_empty_listing_is_not_believed_and_wrong_marks_are_removed(hub, zoo):
    from huggingface_hub import snapshot_download

    cache_files(hub, ["config.json"], "next")
    marks = hub.cache / ".no_exist" / hub.branches["next"]
    marks.mkdir(parents=True)
    for name in ("tokenizer.json", "model.safetensors", "modules.json"):
        (marks / name).touch()
    hub.faults = {"/revision/": ["empty"], "/tree/": ["empty"] * 9}
    assert result(revision="next") == result(zoo("bert", "classify"))
    assert [mark.name for mark in marks.iterdir()] == ["modules.json"]
    hub.faults = {}
    assert "vocab.txt" in os.listdir(snapshot_download(NAME, revision="next", **client(hub)))


@pytest.mark.slow_but("SIGTERM")
@pytest.mark.parametrize("how", ["SIGTERM", "SIGINT to all", "SIGKILL", "SIGKILL to all"])
def test_a_download_that_is_stopped_leaves_nothing_behind(hub, job, how):
    hub.faults = {f"GET /acme/model/resolve/{hub.branches['next']}/model.safetensors": ["stall"]}
    command = [*MEMFIT, "predict", *map(str, job), "--revision", "next"]
    with subprocess.Popen(command, process_group=0, stderr=subprocess.DEVNULL) as process:
        assert hub.stalled.wait(120) and list(hub.cache.glob("blobs/*.incomplete"))
        (os.killpg if "all" in how else os.kill)(process.pid, signal.Signals[how.split()[0]])
    if how == "SIGKILL to all":  # nobody was left to clean up
        assert predict(*job, "--revision", "next").status == 0
    wait_for(lambda: not list(hub.cache.glob("blobs/*.incomplete")))


def test_another_kind_of_adapter_is_refused_before_any_weights_are_fetched(hub, zoo, tmp_path):
    folder = shutil.copytree(zoo(), tmp_path / "adapted")
    (folder / "adapter_config.json").write_text('{"peft_type": "IA3"}')
    hub.publish(folder)
    with pytest.raises(memfit.InputError, match=r"adapter_config\.json.*IA3"):
        result()
    assert "model.safetensors" not in downloaded(hub)


@pytest.mark.slow
def test_a_merged_model_beside_an_adapter_is_not_its_base(hub, zoo, tmp_path):
    model = adapted(zoo(), folder := tmp_path / "repository", "embed")
    wanted, path = result(folder), folder / "adapter_config.json"
    model.merge_and_unload().save_pretrained(folder)
    path.write_text(
        json.dumps(json.loads(path.read_text()) | {"base_model_name_or_path": NAME, "revision": "v1"})
    )
    hub.publish(zoo(), "v1")
    hub.publish(folder)
    np.testing.assert_array_equal(result(), wanted)


@pytest.mark.slow
def test_an_adapter_in_a_subfolder_and_its_pickled_base(hub, zoo, tmp_path, monkeypatch):
    adapted(zoo(), folder := tmp_path / "repository/lora", "classify", {"num_labels": 5})
    wanted, path = result(folder), folder / "adapter_config.json"
    hub.publish(pickled(zoo(), tmp_path / "base", "older"), "v1")
    path.write_text(
        json.dumps(json.loads(path.read_text()) | {"base_model_name_or_path": NAME, "revision": "v1"})
    )
    hub.publish(folder.parent)
    with pytest.raises(memfit.DoesNotFit):
        result(subfolder="lora", budget="1MiB")
    assert not [*hub.cache.rglob("*.bin"), *hub.cache.rglob("*.safetensors")]
    assert result(subfolder="lora") == wanted
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    assert result(subfolder="lora") == wanted


@pytest.mark.slow
def test_a_branch_that_moves_changes_neither_a_server_nor_a_pickle(hub, embedder, zoo):
    hub.publish(embedder[0])
    with Server(f"m={NAME}", "--preload") as server, memfit.load(NAME) as model:
        pickled = pickle.dumps(model)
        hub.publish(zoo("bert", "ner"))
        cache_files(hub)  # which moves the cached branch too
        server.kill(server.pool("m")["loader"]["pid"])
        wait_for(lambda: server.count("loads", "m") == 2)
        np.testing.assert_allclose(server.predict("m", [TEXT])[0], embedder[1], atol=1e-5)
    np.testing.assert_allclose(next(pickle.loads(pickled).predict([TEXT])), embedder[1], atol=1e-5)
