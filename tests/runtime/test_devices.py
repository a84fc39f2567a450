"""Streaming for a GPU, as far as a machine with none can check it. `make check-gpu` checks the rest."""

import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest
import torch

import memfit
from memfit.memory.sizes import MIB
from memfit.runtime.torch import backend
from memfit.runtime.torch.streaming.loading import load_streamed
from memfit.runtime.torch.streaming.moving import move_model
from memfit.runtime.torch.tracing import program
from memfit.runtime.torch.tracing.configs import build_empty
from memfit.runtime.torch.tracing.job import TorchJob
from support.architectures import open_checkpoint, save_small, stream_everything
from support.models import read_model

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.mark.slow
def test_tensors_move_between_the_host_and_a_stand_in_for_a_gpu():
    tests = Path(__file__).with_name("on_a_device.py")
    done = subprocess.run([sys.executable, "-m", "pytest", "-q", tests], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout


@pytest.mark.parametrize(
    ("kind", "task", "dtype"),
    [("llama", "embed", "bfloat16"), ("t5", "encode", "float16"), ("albert", "fill-mask", "bfloat16")],
)
def test_half_precision_streams_with_the_types_that_transformers_gives(
    tmp_path, monkeypatch, kind, task, dtype
):
    stream_everything(monkeypatch)
    job = TorchJob(task, 2, 12, dtype=dtype)
    theirs = program.load(save_small(tmp_path, kind, task), job).eval()
    config, headers, weights = open_checkpoint(tmp_path)
    with closing(weights), torch.no_grad():
        ours = load_streamed(config, task, headers, weights, ())[0].eval()
        move_model(ours, "cpu", build_empty(config, task, dtype))
        for tensors in ("parameters", "buffers"):
            found, wanted = ([one.dtype for one in getattr(model, tensors)()] for model in (ours, theirs))
            assert found == wanted
        batch = program.make_batch(theirs, job, "cpu")
        torch.testing.assert_close(ours(**batch)[0], theirs(**batch)[0], atol=0.02, rtol=0.02)


def test_a_gpu_streams_only_where_its_budget_cannot_hold_the_weights(zoo, monkeypatch):
    monkeypatch.setattr(backend, "check_device", lambda device: 80 << 30)
    model = read_model(zoo("bert", "ner", hidden=384, heads=12))

    def fastest(budget):
        planned = backend.TransformersBackend(model, "ner", 16, "cuda", "float32", budget)
        return max(planned.layouts(4), key=planned.speed), planned

    with pytest.raises(memfit.DoesNotFit, match="raise --device-budget") as refusal:
        fastest("100MiB")
    (_, tight), (layout, ample) = fastest(refusal.value.smallest_budget_bytes), fastest(None)
    assert layout.resident and not any(one.resident for one in tight.layouts(4))
    assert tight.device_plan.footprint.held["weights"] < MIB < ample.device_plan.footprint.held["weights"]
    slowest = min(ample.speed(one) for one in ample.layouts(4) if one.resident)
    assert all(ample.speed(one) < slowest for one in ample.layouts(4) if not one.resident)
