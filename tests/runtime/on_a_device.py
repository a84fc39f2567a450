"""Streaming on the stand-in for a GPU, against the CPU. `test_devices.py` runs this in its own process."""

from contextlib import ExitStack, closing, nullcontext
from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file

import memfit
from memfit.runtime.torch import backend
from memfit.runtime.torch.streaming import spill
from memfit.runtime.torch.streaming.loading import load_streamed
from memfit.runtime.torch.streaming.moving import move_model
from memfit.runtime.torch.tracing import program
from memfit.runtime.torch.tracing.job import TorchJob
from memfit.train.finetune import gradients, method, scratch
from memfit.train.finetune.state import TrainingState
from memfit.train.finetune.streamed import StreamedParameters
from support import texts
from support.answers import Reference, assert_same
from support.architectures import open_checkpoint, save_small, stream_everything
from support.command import write_jsonl
from support.stand_in import DEVICE, MEMORY
from support.tagged import read_log, sentences, tags_of

pytestmark = pytest.mark.filterwarnings("ignore")


def test_the_stand_in_refuses_what_cuda_does():
    there = torch.ones(2).to(DEVICE)
    with pytest.raises(RuntimeError, match="two devices"):
        there + torch.ones(2)
    with pytest.raises((RuntimeError, TypeError)):
        there.numpy()
    assert (there + torch.tensor(1)).cpu().tolist() == [2, 2]


@pytest.mark.parametrize("task", ["ner", "classify", "embed", "qa"])
def test_predict_streams_under_a_device_budget(zoo, monkeypatch, task):
    stream_everything(monkeypatch, piece_bytes=64 << 10)
    monkeypatch.setattr(backend, "check_device", lambda device: 80 << 30)
    monkeypatch.setattr("memfit.runtime.torch.streaming.footprint._SEGMENT_BYTES", 0)
    made = backend.TransformersBackend.__init__
    monkeypatch.setattr(
        backend.TransformersBackend,
        "__init__",
        lambda self, model, task, length, _, *rest: made(self, model, task, length, str(DEVICE), *rest),
    )
    model, rows = zoo("bert", task), texts.rows_for(task, texts.mixed(8))
    options = {"device": "cuda", "max_length": 64}
    with pytest.raises(memfit.DoesNotFit, match="raise --device-budget") as refusal:
        memfit.load(model, device_budget="100MiB", **options)
    MEMORY.peak_bytes = before = MEMORY.bytes
    predictor = memfit.load(model, device_budget=refusal.value.smallest_budget_bytes - (3 << 20), **options)
    assert_same(list(predictor.predict(rows)), list(map(Reference(model, task, 64), rows)))
    assert not predictor._pipeline.runner.layout.resident
    planned = predictor._pipeline.plan.device.footprint.peak_bytes - backend.cuda_cache.CONTEXT_BYTES
    assert 0 < MEMORY.peak_bytes - before <= planned


@pytest.mark.parametrize("kind", ["bert", "albert", "gpt2", "deberta-v2"])
def test_training_steps_equal_the_cpus(tmp_path, monkeypatch, kind):
    stream_everything(monkeypatch)
    monkeypatch.setattr(spill, "_KEPT_BYTES", 0)
    monkeypatch.setattr(scratch, "PIECE_BYTES", 1000)
    folder, losses = save_small(tmp_path, kind, "ner"), {}
    for device in ("cpu", DEVICE.type):
        config, headers, weights = open_checkpoint(folder)
        with ExitStack() as stack, closing(weights):
            files = stack.enter_context(closing(StreamedParameters(tmp_path, threads=1)))
            model = load_streamed(config, "ner", headers, weights, (), files.adopt)[0].eval()
            state, saving = TrainingState(move_model(model, device), files), files.spill(lambda: None)
            for group in state._optimizer.param_groups:
                group["eps"] = 1e-4  # or a gradient that is only rounding would move its weight by a step
            torch.manual_seed(0)
            for step in range(2):
                state.clear_gradients()
                for _ in range(2):
                    batch = program.make_batch(model, TorchJob("ner", 3, 8, mode="training"), "cpu")
                    with saving:
                        loss = model(**{name: values.to(device) for name, values in batch.items()}).loss
                    loss.backward()
                    assert loss.device.type == device and saving.size_bytes
                    losses.setdefault(device, []).append(loss.item())
                state.update(step, 0.01, 2)
                state.save(tmp_path / device, whole_state=True)
                state.restore(tmp_path / device, whole_state=True)
    assert losses[DEVICE.type] == pytest.approx(losses["cpu"], rel=1e-5)
    found = load_file(tmp_path / DEVICE.type)
    for name, values in load_file(tmp_path / "cpu").items():
        np.testing.assert_allclose(found[name], values, atol=5e-5, rtol=1e-3)


def rows_to_learn(task):
    for words, spans in sentences(12):
        text = " ".join(words)
        yield {
            "ner": {"tokens": words, "tags": tags_of(len(words), spans)},
            "classify": {"text": text, "label": "ab"[len(words) % 2]},
            "qa": {"question": "Who?", "context": text, "answers": {"text": words[:1], "answer_start": [0]}},
        }[task]


@pytest.mark.parametrize(
    ("task", "how", "streams"),
    [("ner", "finetune", True), ("qa", "finetune", False), ("classify", "lora", True), ("qa", "lora", False)],
)
def test_train_keeps_to_a_device_budget(zoo, tmp_path, monkeypatch, task, how, streams):
    data = write_jsonl(tmp_path / "in.jsonl", list(rows_to_learn(task)))
    options = {"task": task, "method": how, "epochs": 2, "batch_size": 6, "dropout": 0, "max_length": 32}

    def train(name, **own):
        model = zoo(hidden=128, layers=2)
        return memfit.train(model, data, tmp_path / name, validation=data, threads=1, **options, **own).plan

    train("cpu")
    stream_everything(monkeypatch, piece_bytes=64 << 10)
    monkeypatch.setattr("memfit.runtime.torch.streaming.footprint._SEGMENT_BYTES", 0)
    monkeypatch.setattr(method, "check_device", lambda device: 80 << 30)
    monkeypatch.setattr(method, "TorchJob", lambda *a, **k: replace(TorchJob(*a, **k), device=str(DEVICE)))
    monkeypatch.setattr(torch.random, "fork_rng", lambda *_, **__: nullcontext())
    monkeypatch.setattr(gradients, "sparse_table", lambda model: None)  # the stand-in has no sparse tensors
    budget = None
    if streams:
        with pytest.raises(memfit.DoesNotFit, match="raise --device-budget") as refusal:
            train("out", device="cuda", device_budget="100MiB")
        budget = refusal.value.smallest_budget_bytes - (3 << 20)
    MEMORY.peak_bytes = before = MEMORY.bytes
    plan = train("out", device="cuda", device_budget=budget)
    assert plan["weights"] == ("streamed" if streams else "resident")
    assert 0 < MEMORY.peak_bytes - before <= plan["planned_device_bytes"] - backend.cuda_cache.CONTEXT_BYTES
    found, wanted = ([epoch["loss"] for epoch in read_log(tmp_path / name)] for name in ("out", "cpu"))
    assert found == pytest.approx(wanted, rel=1e-4)
