"""Sundial: a pre-norm causal transformer whose last token steers noise into sample paths."""

import zlib
from collections.abc import Sequence
from typing import Final

import numpy as np

from memfit.forecast.models.causal import CONTEXT, Causal, Past, fill_gaps
from memfit.forecast.models.forecaster import FEWEST_ROWS, Doubles
from memfit.forecast.models.workspace import Workspace
from memfit.forecast.request import DEFAULT_SAMPLES, ForecastRequest, Traits
from memfit.models.settings import Settings
from memfit.models.weights import Floats

_NET: Final = "flow_loss.net"
_TIME_WIDTH: Final = 256
_HEAD_EPSILON: Final = 1e-6
_SPREAD_EPSILON: Final = 1e-5


def noise_source(history: Doubles, seed: int) -> np.random.Generator:
    """Seeded by the series' own points, so that neither its name nor its neighbours matter."""
    return np.random.default_rng([seed, zlib.crc32(history.astype("<f8").tobytes())])


class Sundial(Causal):
    norms_first = True
    is_sampled = True

    def __init__(self, config: Settings) -> None:
        super().__init__(config)
        self._depth, self._steps = config.count("flow_loss_depth", 3), config.count("num_sampling_steps", 50)
        width, points, tensors = self.width, self.pass_steps, self.tensors
        flow_flops = 4 * self._steps * DEFAULT_SAMPLES * width * (points + self._depth * width)
        pass_tokens = 1 + flow_flops // self.token_flops
        self.traits = Traits("Sundial", CONTEXT, self.patch, points, 0.0, 1.0, 0, pass_tokens)
        tensors.residual_block("model.embed_layer", 2 * self.patch, self.inner, width)
        tensors.linear(f"{_NET}.time_embed.mlp.0", _TIME_WIDTH, width, bias=True)
        tensors.linear(f"{_NET}.time_embed.mlp.2", width, width, bias=True)
        tensors.linear(f"{_NET}.cond_embed", width, width, bias=True)
        tensors.linear(f"{_NET}.input_proj", points, width, bias=True, looped=True)
        self._blocks = [f"{_NET}.res_blocks.{number}" for number in range(self._depth)]
        for block in self._blocks:
            tensors.norm(f"{block}.in_ln", width, bias=True)
            tensors.linear(f"{block}.mlp.0", width, width, bias=True, looped=True)
            tensors.linear(f"{block}.mlp.2", width, width, bias=True, looped=True)
            tensors.linear(f"{block}.adaLN_modulation.1", width, 3 * width, bias=True)
        tensors.linear(f"{_NET}.final_layer.adaLN_modulation.1", width, 2 * width, bias=True)
        tensors.linear(f"{_NET}.final_layer.linear", width, points, bias=True, looped=True)

    def rows(self, points: int, request: ForecastRequest) -> int:
        return max(
            FEWEST_ROWS, self._steps, request.samples, -(-points // self.patch) + self.later_tokens(request)
        )

    def scratch_floats(self, rows: int, request: ForecastRequest) -> int:
        steering = rows * self.width * (3 * self._depth + 4) + self._steps * (3 * self.width + _TIME_WIDTH)
        flowing = rows * (3 * self.pass_steps + 4 * self.width)
        lasts = 2 * (rows // FEWEST_ROWS) * self.width
        return self.past_floats(rows, request) + lasts + max(self.pass_floats(rows), steering + flowing)

    def series_bytes(self, request: ForecastRequest) -> int:
        return 4 * request.samples * request.horizon + 8 * (2 * CONTEXT + self.pass_steps)

    def spare_bytes(self, request: ForecastRequest) -> int:
        return 8 * (
            4 * CONTEXT
            + (2 * request.samples + 4 * len(request.levels) + 4) * max(request.horizon, self.pass_steps)
        )

    def forecast(
        self, work: Workspace, histories: Sequence[Doubles], request: ForecastRequest
    ) -> list[Doubles]:
        """As in the makers' `generate`, a series is scaled once, and each pass goes on from a median."""
        filled, steps = list(map(fill_gaps, histories)), self.pass_steps
        scales = [(one.mean(), one.std() + _SPREAD_EPSILON) for one in filled]
        sources = [noise_source(one, request.seed) for one in filled]
        fresh = [(one - middle) / spread for one, (middle, spread) in zip(filled, scales, strict=True)]
        past = Past(work, self, [-(-len(one) // self.patch) for one in fresh], self.later_tokens(request))
        paths = np.empty((len(fresh), request.samples, request.horizon), np.float32)
        last = work.take(len(fresh), self.width)
        for start in range(0, request.horizon, steps):
            with work.frame():
                last[:] = self.advance(work, past, self._embed(work, fresh))
            with work.frame():
                drawn = self._draw(work, last, sources, request.samples)
                paths[:, :, start : start + steps] = drawn[:, :, : request.horizon - start]
                # torch's median of an even number is the lower of the middle two.
                fresh = [np.sort(one, axis=0)[(request.samples - 1) // 2].astype(np.float64) for one in drawn]
            past.extend(steps // self.patch)
        return [
            np.quantile(one.astype(np.float64), (0.5, *request.levels), axis=0) * spread + middle
            for one, (middle, spread) in zip(paths, scales, strict=True)
        ]

    def _embed(self, work: Workspace, fresh: Sequence[Doubles]) -> Floats:
        patches, end = work.take(sum(-(-len(one) // self.patch) for one in fresh), 2, self.patch), 0
        for one in fresh:
            padded = np.zeros((2, len(one) + -len(one) % self.patch), np.float32)
            padded[0, -len(one) :], padded[1, -len(one) :] = one, 1
            start, end = end, end + padded.shape[1] // self.patch
            patches[start:end] = padded.reshape(2, -1, self.patch).transpose(1, 0, 2)
        return work.residual_block("model.embed_layer", patches.reshape(len(patches), -1), "silu")

    def _draw(
        self, work: Workspace, last: Floats, sources: Sequence[np.random.Generator], samples: int
    ) -> Floats:
        """[series, sample, step], by Euler's method along the learned flow."""
        count, steering = len(last), self._steering(work, last)
        noise, paths = (work.take(count * samples, self.pass_steps) for _ in range(2))
        for own, source in zip(noise.reshape(count, samples, -1), sources, strict=True):
            source.standard_normal(dtype=np.float32, out=own)
        paths[:] = noise

        def steered(name: str | None, states: Floats, by: Floats) -> Floats:
            normed = work.layer_norm(name, states, _HEAD_EPSILON)
            by_series = normed.reshape(count, samples, -1)
            by_series *= 1 + by[:, None, 1]
            by_series += by[:, None, 0]
            return normed

        for step in range(self._steps):
            with work.frame():
                states = work.linear(f"{_NET}.input_proj", paths)
                for block, by in zip(self._blocks, steering, strict=False):
                    with work.frame():
                        normed = steered(f"{block}.in_ln", states, by[step])
                        hidden = work.linear(f"{block}.mlp.0", normed, activation="silu")
                        change = work.linear(f"{block}.mlp.2", hidden, out=normed).reshape(count, samples, -1)
                        change *= by[step, :, None, 2]
                        states += normed
                velocity = work.linear(
                    f"{_NET}.final_layer.linear", steered(None, states, steering[-1][step])
                )
                velocity -= noise
                velocity *= np.float32(1 / self._steps)
                paths += velocity
        return paths.reshape(count, samples, -1)

    def _steering(self, work: Workspace, last: Floats) -> list[Floats]:
        """For each block, [step, series, (shift, scale, gate), width]. A series' samples all share them."""
        half, waves = _TIME_WIDTH // 2, work.take(self._steps, _TIME_WIDTH)
        angles = np.outer(np.arange(self._steps) * (1000 / self._steps), 10000.0 ** -(np.arange(half) / half))
        waves[:, :half], waves[:, half:] = np.cos(angles), np.sin(angles)
        times = work.linear(
            f"{_NET}.time_embed.mlp.2", work.linear(f"{_NET}.time_embed.mlp.0", waves, activation="silu")
        )
        both = work.take(self._steps, len(last), self.width)
        np.add(times[:, None], work.linear(f"{_NET}.cond_embed", last), out=both)
        active = work.silu(both.reshape(-1, self.width))
        return [
            work.linear(f"{block}.adaLN_modulation.1", active).reshape(self._steps, len(last), -1, self.width)
            for block in (*self._blocks, f"{_NET}.final_layer")
        ]
