"""Ranks that stream their weights, or of which only some do, train as one rank does."""

from contextlib import ExitStack, closing

import numpy as np
import pytest
from safetensors.numpy import load_file
from train.test_ranks import on_ranks

from memfit.runtime.torch.runner import cpu_kernels
from memfit.runtime.torch.streaming.loading import load_streamed
from memfit.runtime.torch.tracing import program
from memfit.runtime.torch.tracing.job import TorchJob
from memfit.train.distributed import gloo
from memfit.train.finetune import gradients
from memfit.train.finetune.state import TrainingState
from memfit.train.finetune.streamed import StreamedParameters
from support.architectures import open_checkpoint, save_small, stream_everything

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
