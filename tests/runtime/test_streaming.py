"""A `transformers` model whose weights stay in its files gives what `from_pretrained`'s model does."""

import os
import shutil
import weakref
from contextlib import closing
from dataclasses import replace

import pytest
import safetensors.torch
import torch
import transformers

import memfit
from memfit.memory.sizes import MIB
from memfit.runtime.torch.backend import TransformersBackend
from memfit.runtime.torch.streaming.footprint import trace_streamed
from memfit.runtime.torch.streaming.loading import differing_ties, load_streamed
from memfit.runtime.torch.streaming.sources import FileTensor
from memfit.runtime.torch.streaming.tensor import StoredTensor
from memfit.runtime.torch.tracing import program
from memfit.runtime.torch.tracing.job import TorchJob
from memfit.runtime.torch.tracing.loading import worst_checkpoint
from support import texts
from support.answers import Reference, assert_same
from support.architectures import open_checkpoint, save_small, stream_everything
from support.checkpoints import duplicated, resave, stored_as, untied
from support.command import predict, read_jsonl, smallest_budget, write_jsonl
from support.models import TASKS

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture
def streamed(monkeypatch):
    """Jobs are offered no other way."""
    stream_everything(monkeypatch)
    layouts = TransformersBackend.layouts
    monkeypatch.setattr(
        TransformersBackend, "layouts", lambda *given: [one for one in layouts(*given) if not one.resident]
    )


def assert_streams(folder, task):
    job = TorchJob(task, 2, 12)
    theirs = program.load(folder, job).eval()
    batch = program.make_batch(theirs, job, "cpu")
    config, headers, weights = open_checkpoint(folder)
    with closing(weights), torch.no_grad():
        ours, missing = load_streamed(
            config, task, headers, weights, worst_checkpoint(config, job, headers).untied
        )
        assert not missing
        assert all(isinstance(one, StoredTensor) for one in ours.parameters() if one.ndim > 1)
        torch.testing.assert_close(ours.eval()(**batch)[0], theirs(**batch)[0], atol=1e-4, rtol=1e-4)


ARCHITECTURES = {
    "albert": "fill-mask",  # shared layers, and an output matrix that is tied to the table
    "bart": "classify",  # a decoder, and a table with three names
    "t5": "encode",
    "gpt2": "ner",  # matrices that are stored transposed
    "llama": "embed",  # buffers that no checkpoint holds
    "deberta-v2": "qa",  # a table that is used whole, outside its own module
    "xlnet": "classify",  # weights of three dimensions, in `einsum`
    "squeezebert": "ner",  # convolutions
    "mamba": "embed",
    "mobilebert": "fill-mask",
    **dict.fromkeys(("bloom", "convbert", "electra", "gemma", "longformer", "mt5", "roformer", "xlm"), "ner"),
}


@pytest.mark.parametrize("kind", ARCHITECTURES)
@pytest.mark.slow_but("albert", "bart", "t5", "gpt2", "llama", "deberta-v2", "xlnet")
def test_an_architecture_streams(tmp_path, monkeypatch, kind):
    stream_everything(monkeypatch)
    assert_streams(save_small(tmp_path, kind, ARCHITECTURES[kind]), ARCHITECTURES[kind])


def legacy_names(folder):
    tensors = safetensors.torch.load_file(folder / "model.safetensors")
    old = {"Norm.weight": "Norm.gamma", "Norm.bias": "Norm.beta"}
    for new, name in old.items():
        tensors = {key.replace(new, name): values.clone() for key, values in tensors.items()}
    safetensors.torch.save_file(tensors, folder / "model.safetensors", {"format": "pt"})


TABLE, OUTPUT = "bert.embeddings.word_embeddings.weight", "cls.predictions.decoder.weight"


@pytest.mark.parametrize(
    ("changes", "apart"),
    [
        pytest.param([stored_as("float16")], [], id="float16"),
        pytest.param([stored_as("bfloat16", dimensions=[2])], [], id="mixed"),
        pytest.param([duplicated(TABLE, OUTPUT)], [], id="duplicated"),
        pytest.param([untied(TABLE, OUTPUT)], [OUTPUT], id="untied"),
    ],
)
def test_a_checkpoint_is_read_as_transformers_reads_it(tmp_path, monkeypatch, changes, apart):
    stream_everything(monkeypatch)
    legacy_names(plain := save_small(tmp_path / "plain", "bert", "fill-mask"))
    folder = resave(plain, tmp_path / "model", *changes, shards=3)
    assert_streams(folder, "fill-mask")
    config, headers, weights = open_checkpoint(folder)
    with closing(weights):
        assert differing_ties(config, "fill-mask", headers, weights) == apart


def test_a_prefix_is_dropped(tmp_path, monkeypatch):
    stream_everything(monkeypatch)
    assert_streams(save_small(tmp_path, "bert", "classify"), "embed")


@pytest.mark.parametrize(("kind", "changes"), [("mixtral", []), ("bert", [stored_as("float64")])])
def test_a_checkpoint_that_needs_converting_is_not_streamed(tmp_path, monkeypatch, kind, changes):
    stream_everything(monkeypatch)
    folder = resave(save_small(tmp_path / "plain", kind, "embed"), tmp_path / "model", *changes)
    config, headers, weights = open_checkpoint(folder)
    weights.close()
    assert trace_streamed(config, TorchJob("embed", 1, 8), headers, ()) is None


def test_the_plan_counts_a_weight_that_is_read_whole(tmp_path, monkeypatch):
    stream_everything(monkeypatch)
    found = {}
    for kind in ("bert", "squeezebert"):
        config, headers, weights = open_checkpoint(save_small(tmp_path / kind, kind, "embed"))
        weights.close()
        found[kind] = trace_streamed(config, TorchJob("embed", 1, 8), headers, ()).whole_bytes
    assert found == {"bert": 0, "squeezebert": 4 * 32 * 32}  # its one convolution with no groups


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.slow_but("ner")
def test_each_task_gives_transformers_results(zoo, streamed, task):
    model, rows = zoo("albert", task), texts.rows_for(task, [*texts.mixed(24)[:-1], texts.prose(1, 300)])
    assert_same(
        list(memfit.load(model, max_length=128).predict(rows)), list(map(Reference(model, task, 128), rows))
    )


def test_a_missing_head_is_not_filled_with_random_numbers(zoo, streamed, tmp_path):
    folder = shutil.copytree(zoo("albert", "ner"), tmp_path / "model")
    tensors = safetensors.torch.load((folder / "model.safetensors").read_bytes())
    del tensors["classifier.weight"]
    safetensors.torch.save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    with pytest.raises(memfit.InputError, match=r"classifier\.weight"):
        memfit.load(folder, max_length=16)


def test_weights_that_change_under_the_job_stop_it(zoo, streamed, tmp_path):
    folder = shutil.copytree(zoo("albert", "ner"), tmp_path / "model")
    predictor = memfit.load(folder, max_length=16)
    list(predictor.predict(["Anna left"]))
    os.truncate(folder / "model.safetensors", 4096)
    with pytest.raises(memfit.InputError, match="has changed since"):
        list(predictor.predict(["Anna left"]))


def test_a_running_job_can_give_up_its_resident_weights(zoo, monkeypatch):
    stream_everything(monkeypatch)
    predictor, rows = memfit.load(zoo("albert", "ner"), max_length=64), texts.mixed(6)
    resident, runner = list(predictor.predict(rows)), predictor._pipeline.runner
    assert runner.layout.resident
    runner.release(replace(runner.layout, resident=False))
    assert isinstance(runner._model.get_input_embeddings().weight, StoredTensor)
    assert_same(list(predictor.predict(rows)), resident)


@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize("kind", ["bert", "gpt2", "deberta-v2"])
def test_frozen_weights_pass_gradients_on_and_are_not_kept(tmp_path, monkeypatch, kind, checkpointing):
    stream_everything(monkeypatch)
    job = TorchJob("ner", 2, 12, mode="training")
    theirs = program.load(save_small(tmp_path, kind, "ner"), job).train()
    batch, read, whole = program.make_batch(theirs, job, "cpu"), [], FileTensor.whole

    def watched(*given):
        values = whole(*given)
        read.append(weakref.ref(values.untyped_storage()))
        return values

    monkeypatch.setattr(FileTensor, "whole", watched)
    config, headers, weights = open_checkpoint(tmp_path)
    with closing(weights):
        ours = load_streamed(config, "ner", headers, weights, ())[0].train()
        for model in (ours, theirs):
            for values in model.parameters():
                values.requires_grad_(values.ndim == 1)
            if checkpointing:
                model.gradient_checkpointing_enable({"use_reentrant": False})
            torch.manual_seed(0)
            loss = model(**batch).loss
            assert not any(storage() for storage in read)
            loss.backward()
    for found, wanted in zip(ours.parameters(), theirs.parameters(), strict=True):
        torch.testing.assert_close(found.grad, wanted.grad, atol=1e-5, rtol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("task", ["classify", "fill-mask"])
def test_the_smallest_budget_streams_holds_and_does_not_change_results(zoo, tmp_path, task):
    folder = shutil.copytree(zoo("roberta"), tmp_path / "model")
    sizes = {"hidden_size": 512, "num_attention_heads": 8, "num_hidden_layers": 2, "intermediate_size": 4096}
    config = transformers.AutoConfig.for_model("data2vec-text", vocab_size=50265, **sizes)
    program.model_class(task).from_config(config).save_pretrained(folder)
    lines = [texts.prose(seed, 2 + 90 * seed) for seed in range(7)] + ["a b"] * 150
    rows = [{"text": "<mask> " * (task == "fill-mask") + line} for line in lines]
    job = [folder, write_jsonl(tmp_path / "in.jsonl", rows), "-o", tmp_path / "out.jsonl", "--overwrite"]
    found, peaks = [], {}
    for budget in (smallest_budget(*job), "4GiB"):
        run = predict(*job, "--budget", budget)
        assert run.status == 0, run.stderr
        assert run.peak_bytes <= run.receipt["planned_peak_bytes"] <= run.receipt["budget_bytes"]
        found.append(read_jsonl(tmp_path / "out.jsonl"))
        peaks[run.receipt["plan"]["weights"]] = run.peak_bytes
    assert peaks["streamed in transformers on cpu"] < peaks["in transformers on cpu"] - 100 * MIB
    assert_same(*found)
