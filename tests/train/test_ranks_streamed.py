"""Ranks that stream their weights, or of which only some do, train as one rank does."""

import os
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import numpy as np
import pytest
from safetensors.numpy import load_file
from train.test_ranks import on_ranks

import memfit
from memfit.runtime.torch.runner import cpu_kernels
from memfit.runtime.torch.streaming.loading import load_streamed
from memfit.runtime.torch.tracing import program
from memfit.runtime.torch.tracing.job import TorchJob
from memfit.train.distributed import gloo
from memfit.train.finetune import gradients
from memfit.train.finetune.state import TrainingState
from memfit.train.finetune.streamed import StreamedParameters
from support.architectures import open_checkpoint, save_small, stream_everything
from support.command import run
from support.tagged import read_log, sentences, write_conll

pytestmark = pytest.mark.filterwarnings("ignore")

JOB = TorchJob("ner", 2, 8, mode="training")


def open_rank(folder, streams, stack):
    files = None
    if streams:
        config, headers, weights = open_checkpoint(folder)
        files = stack.enter_context(closing(StreamedParameters(folder, threads=1)))
        with closing(weights):
            model = load_streamed(config, "ner", headers, weights, (), files.adopt)[0]
    else:
        model = program.load(folder, JOB)
    state = TrainingState(model.eval(), files)
    for group in state._optimizer.param_groups:
        group["eps"] = 1e-4  # or a gradient that is only rounding would move its weight by a whole step
    return model, state


@pytest.mark.parametrize(
    ("kind", "streams"),
    [
        pytest.param("bert", (True, False), id="the leader"),
        pytest.param("bert", (False, True, True), id="the others"),
        pytest.param("albert", (True, True), id="all"),
        pytest.param("xlnet", (False, True), id="three dimensions"),
    ],
)
@pytest.mark.slow_but("the leader", "the others")
def test_every_rank_ends_with_one_ranks_weights_and_moments(tmp_path, monkeypatch, kind, streams):
    stream_everything(monkeypatch)
    monkeypatch.setattr(gradients, "PIECE_BYTES", 3500)
    monkeypatch.setattr(gloo, "_BEAT_SECONDS", 0.05)
    folder = save_small(tmp_path / "model", kind, "ner")

    def steps(model, state, numbers, own, group=None):
        for step in numbers:
            state.clear_gradients()
            for batch in batches[step][own]:
                model(**batch).loss.backward()
            if group:
                state.sum_over(group)
            state.update(step, 0.01, 2)

    def work(place):
        model, state = ranks[place.rank]
        with gloo.joined(place) as group:
            # Only the leader has the checkpoint; the others have been trained on something else.
            steps(model, state, [2], slice(2))
            if group.is_leader:
                state.restore(tmp_path / "start", whole_state=True)
            state.follow_leader(group, whole_state=True)
            steps(
                model, state, [1, 2], slice(place.rank, place.rank + 1), group
            )  # a third rank gets no batch
        state.save(tmp_path / f"rank {place.rank}", whole_state=True)

    with ExitStack() as stack, cpu_kernels(1):
        model, state = open_rank(folder, False, stack)
        batches = [[program.make_batch(model, JOB, "cpu") for _ in range(2)] for _ in range(3)]
        for numbers, name in (([0], "start"), ([1, 2], "alone")):
            steps(model, state, numbers, slice(2))
            state.save(tmp_path / name, whole_state=True)
        ranks = [open_rank(folder, one, stack) for one in streams]
        assert on_ranks(len(ranks), work) == [None] * len(ranks)
    for rank in range(len(streams)):
        found = load_file(tmp_path / f"rank {rank}")
        for name, values in load_file(tmp_path / "alone").items():
            np.testing.assert_allclose(
                found[name], values, atol=1e-6 if "exp_avg" in name else 5e-5, rtol=1e-3
            )


@pytest.mark.slow
def test_a_rank_with_the_smallest_budget_streams_beside_one_that_does_not(zoo, tmp_path):
    model, data = zoo(hidden=256, heads=4, layers=2), write_conll(tmp_path / "in.conll", sentences(20))
    job = [model, data, "-o", tmp_path / "out", "--method", "finetune", "--epochs", 2, "--batch-size", 7]
    job += ["--dropout", 0, "--max-length", 64, "--threads", 1]

    def launch(*budgets):
        """As torchrun would."""
        with socket.create_server(("127.0.0.1", 0)) as free:
            place = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free.getsockname()[1])}

        def rank(number, budget):
            return run("train", *job, "--budget", budget, env=os.environ | place | {"RANK": str(number)})

        with ThreadPoolExecutor(2) as threads:
            return list(threads.map(rank, range(2), budgets))

    budget = launch("1MiB", "1MiB")[0].receipt["smallest_budget_bytes"]
    tight, ample = launch(f"{budget}B", "8GiB")
    assert (tight.status, ample.status) == (0, 0), tight.stderr + ample.stderr
    assert tight.receipt["plan"]["weights"] == "streamed"
    assert tight.peak_bytes <= budget < ample.peak_bytes
    options = {"epochs": 2, "batch_size": 7, "dropout": 0, "max_length": 64, "threads": 1}
    memfit.train(model, data, tmp_path / "one", method="finetune", **options)
    found, wanted = ([epoch["loss"] for epoch in read_log(tmp_path / name)] for name in ("out", "one"))
    assert found == pytest.approx(wanted, rel=1e-5)
