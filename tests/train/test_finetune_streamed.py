"""Fine-tuning with the weights, gradients, moments and activations in files is the same training."""

import errno
import os
import signal
import subprocess
import sys
from contextlib import ExitStack, closing
from functools import partial
from importlib import import_module

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file

import memfit
from memfit import MemfitError
from memfit.memory.sizes import MIB
from memfit.runtime.torch.streaming import spill
from memfit.runtime.torch.streaming.loading import load_streamed
from memfit.runtime.torch.tracing import program
from memfit.runtime.torch.tracing.job import TorchJob
from memfit.train import loop
from memfit.train.finetune import method, scratch, streamed
from memfit.train.finetune.state import TrainingState
from support.architectures import open_checkpoint, save_small, stream_everything
from support.command import run, smallest_budget
from support.tagged import read_log, sentences, write_conll

pytestmark = pytest.mark.filterwarnings("ignore")

TRAIN = sentences(23) + sentences(1, seed=3, parts=(20, 20))


@pytest.fixture(autouse=True)
def in_small_pieces(monkeypatch):
    stream_everything(monkeypatch, piece_bytes=64 << 10)
    monkeypatch.setattr(spill, "_KEPT_BYTES", 0)
    monkeypatch.setattr(scratch, "_GAP_BYTES", 512)


@pytest.fixture
def train(tmp_path, monkeypatch, zoo):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(import_module("memfit.train.job"), "find_spec", lambda name: None)
    write_conll("train.conll", TRAIN)
    make_plan = method.make_plan

    def go(output, streams, **options):
        def only(ways, *rest):
            return make_plan([way for way in ways if way.streamed == streams], *rest)

        monkeypatch.setattr(method, "make_plan", only)
        usual = {"epochs": 2, "batch_size": 8, "learning_rate": 1e-3, "threads": 1, "max_length": 64}
        return memfit.train(zoo(), "train.conll", output, method="finetune", **usual | options)

    return go


@pytest.mark.parametrize(
    "kind", ["bert", "albert", "gpt2", "t5", "deberta-v2", "xlnet", "squeezebert", "llama", "longformer"]
)
@pytest.mark.slow_but("bert", "albert", "gpt2", "t5", "deberta-v2")
def test_steps_with_dropout_equal_a_plain_loops(tmp_path, monkeypatch, kind):
    stream_everything(monkeypatch)
    monkeypatch.setattr(streamed, "_UPDATE_PIECE_BYTES", 3000)
    folder, job = save_small(tmp_path, kind, "ner"), TorchJob("ner", 3, 8, mode="training")
    theirs = program.load(folder, job).train()
    groups = [
        {
            "params": [one for one in theirs.parameters() if (one.ndim > 1) == decays],
            "weight_decay": 0.01 * decays,
        }
        for decays in (True, False)
    ]
    optimizer = torch.optim.AdamW(groups, 0.01, eps=1e-4)
    config, headers, weights = open_checkpoint(folder)
    with ExitStack() as stack, closing(weights):
        files = stack.enter_context(closing(streamed.StreamedParameters(tmp_path, threads=2)))
        ours = load_streamed(config, "ner", headers, weights, (), files.adopt)[0].train()
        state, saving = TrainingState(ours, files), files.spill(lambda: None)
        for group in state._optimizer.param_groups:
            group["eps"] = 1e-4  # or a gradient that is only rounding would move its weight by a whole step
        for step in range(3):
            state.clear_gradients()
            for values in theirs.parameters():
                values.grad = torch.zeros_like(values)
            for seed in (2 * step, 2 * step + 1):
                batch = program.make_batch(theirs, job, "cpu")
                batch["input_ids"][0, -1] = 1  # the padding's row, which some tables do not train
                torch.manual_seed(seed)
                (wanted := theirs(**batch).loss).div(2).backward()
                torch.manual_seed(seed)
                with saving:
                    found = ours(**batch).loss
                found.backward()
                assert found.item() == pytest.approx(wanted.item(), rel=1e-4) and saving.size_bytes
            assert torch.nn.utils.clip_grad_norm_(theirs.parameters(), 1.0) > 1 or step
            optimizer.step()
            state.update(step, 0.01, 2)
        state.save(tmp_path / "state", whole_state=True)
    saved, wanted = load_file(tmp_path / "state"), dict(theirs.state_dict())
    for number, values in enumerate(theirs.parameters()):
        wanted |= {f"{name}.{number}": optimizer.state[values][name] for name in ("exp_avg", "exp_avg_sq")}
    assert saved.keys() == wanted.keys()
    for name, values in wanted.items():
        np.testing.assert_allclose(saved[name], values, atol=1e-6 if "exp_avg" in name else 5e-5, rtol=1e-3)


def assert_same_model(found, wanted):
    losses = [[epoch["loss"] for epoch in read_log(folder)] for folder in (found, wanted)]
    assert losses[0] == pytest.approx(losses[1], rel=1e-5)
    ours, theirs = (load_file(f"{folder}/model.safetensors") for folder in (found, wanted))
    assert list(ours) == list(theirs)
    for name in theirs:
        if "key.bias" not in name:  # its gradient is only rounding
            np.testing.assert_allclose(ours[name], theirs[name], atol=5e-5)


def stop_in_an_update(monkeypatch, train, *arguments, **options):
    """Once some of the fifth step's pieces are written."""
    real, calls = TrainingState.update, []

    def update(self, step, *rest):
        def failing(*given):
            calls.append(given)
            if len(calls) > 3:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            return pwrite(*given)

        if step == 4 and not self._streamed:
            raise MemfitError("No space left")
        if step == 4:
            patch.setattr(os, "pwrite", failing)
        real(self, step, *rest)

    pwrite = os.pwrite
    monkeypatch.setattr(loop, "_CHECKPOINT_SECONDS", 0)
    monkeypatch.setattr(loop, "_CHECKPOINT_SPACING", 0)
    with monkeypatch.context() as patch, pytest.raises(MemfitError, match="No space left"):
        patch.setattr(TrainingState, "update", update)
        train(*arguments, **options)


@pytest.mark.parametrize("streams_first", [True, False])
@pytest.mark.slow_but("True")
def test_a_job_that_stops_in_an_update_resumes_in_the_other_way(train, monkeypatch, streams_first):
    train("whole", False, dropout=0)
    stop_in_an_update(monkeypatch, train, "out", streams_first, dropout=0)
    assert train("out", not streams_first, dropout=0).plan["resumed_rows"] == 32
    assert_same_model("out", "whole")


@pytest.mark.slow
def test_a_streamed_job_resumes_to_the_same_bits_with_dropout_on(train, monkeypatch):
    train("whole", True, validation="train.conll")
    stop_in_an_update(monkeypatch, train, "out", True, validation="train.conll")
    assert train("out", True, validation="train.conll").plan["resumed_rows"] == 32
    resumed, whole = load_file("out/model.safetensors"), load_file("whole/model.safetensors")
    assert all(np.array_equal(resumed[name], whole[name]) for name in whole)


def test_a_dry_run_gives_the_disk_and_what_a_step_writes(train, monkeypatch, capsys):
    plan = train("out", True, dry_run=True).plan
    assert "each step writes about" in capsys.readouterr().err and plan["weights"] == "streamed"
    assert plan["disk_bytes"] > 8 * plan["model_bytes"] + plan["scratch_bytes"] > 11 * plan["model_bytes"]
    written, pwrite = [], os.pwrite
    monkeypatch.setattr(os, "pwrite", lambda *given: written.append(pwrite(*given)) or written[-1])
    train("out", True)
    # Most of this model is its table, of which so few sentences leave the moments of most rows unwritten.
    assert plan["step_bytes"] / 3 < (sum(written) - plan["model_bytes"]) / 6 < plan["step_bytes"]


@pytest.mark.parametrize("how", ["finetune", "lora"])
def test_a_dry_runs_time_has_the_checkpoints_and_the_finished_model(train, zoo, monkeypatch, how):
    monkeypatch.setattr(method, "writing_seconds_a_byte", lambda folder: 1)  # so seconds count bytes
    monkeypatch.setattr(loop, "_CHECKPOINT_SECONDS", 1e9)
    sizes, save = [], TrainingState.save
    monkeypatch.setattr(
        TrainingState, "save", lambda *given: save(*given) or sizes.append(os.path.getsize(given[1]))
    )
    job = partial(memfit.train, zoo(), "train.conll", "out", method=how, epochs=3, max_length=64, threads=1)
    said = job(dry_run=True).plan["estimated_seconds"]
    job()
    sizes += [os.path.getsize("out/model.safetensors")] * (how == "lora")  # else it is the best model's file
    assert said == pytest.approx(sum(sizes), rel=0.05)


_KILLED = """
import os, signal, memfit.cli
from memfit.memory.allocator import settle_process
settle_process()
from memfit.train import loop
from memfit.train.finetune import streamed
loop._CHECKPOINT_SECONDS = loop._CHECKPOINT_SPACING = 0
adamw, calls = streamed._adamw, []
def dying(step, *rest):
    calls.extend([step] * (step == 2))
    if len(calls) > 20:
        os.kill(os.getpid(), signal.SIGKILL)
    adamw(step, *rest)
streamed._adamw = dying
memfit.cli.main()
"""


@pytest.mark.slow
@pytest.mark.parametrize("family", ["bert", "albert"])
def test_the_smallest_budget_streams_holds_and_survives_a_kill(zoo, tmp_path, family):
    model = zoo(family, hidden=384, heads=12, layers=3)
    data = write_conll(tmp_path / "in.conll", TRAIN + sentences(2, seed=4, parts=(200, 200)))
    job = [model, data, "--method", "finetune", "--epochs", 1, "--batch-size", 7, "--dropout", 0]
    budget = smallest_budget(*job, "-o", tmp_path / "tight", verb="train")
    room = f"{int(budget.removesuffix('MiB')) + 10}MiB"  # the script imports in another order
    words = map(str, ["train", *job, "-o", tmp_path / "tight", "--budget", room])
    assert subprocess.run([sys.executable, "-c", _KILLED, *words], check=False).returncode == -signal.SIGKILL
    runs = {
        name: run("train", *job, "-o", tmp_path / name, "--budget", size)
        for name, size in (("tight", budget), ("ample", "8GiB"))
    }
    for done in runs.values():
        assert done.status == 0, done.stderr
        assert done.peak_bytes <= done.receipt["planned_peak_bytes"] <= done.receipt["budget_bytes"]
    assert [done.receipt["plan"]["weights"] for done in runs.values()] == ["streamed", "resident"]
    assert runs["tight"].receipt["plan"]["resumed_rows"] == 14
    assert runs["tight"].peak_bytes < runs["ample"].peak_bytes - 80 * MIB
    assert_same_model(tmp_path / "tight", tmp_path / "ample")
    assert sorted(path.name for path in tmp_path.iterdir() if path.is_file()) == ["in.conll"]
