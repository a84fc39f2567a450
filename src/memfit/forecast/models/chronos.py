"""What Chronos-Bolt and Chronos-2 share: patches of a scaled series in, quantiles out, and unrolling."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Final

import numpy as np

from memfit.forecast.models.attention import HIDDEN, SeriesGroup, group_lengths
from memfit.forecast.models.forecaster import FEWEST_ROWS, Doubles, Forecaster, require
from memfit.forecast.models.parameters import Tensors
from memfit.forecast.models.workspace import Workspace
from memfit.forecast.request import ForecastRequest
from memfit.models.settings import Settings
from memfit.models.weights import Floats

_FLAT_SCALE: Final = 1e-5


@dataclass(frozen=True)
class Packed:
    """A tile's series, with a row for each token."""

    groups: list[SeriesGroup]
    patches: Floats  # [row, (time,) values and whether each is known, point]
    masks: list[Floats | None]  # for each group, if a patch has no known point


class Chronos(Forecaster):
    paths: tuple[float, ...]  # the quantiles that are fed back, each as a history of its own
    squashes = False
    channels = 2

    def __init__(self, config: Settings) -> None:
        self.own = config.section("chronos_config")
        self.width, self.inner = config.count("d_model"), config.count("d_ff")
        self.heads, self.head_width = config.count("num_heads"), config.count("d_kv")
        self.layers, self.epsilon = config.count("num_layers"), config.get("layer_norm_epsilon", 1e-6)
        self.patch, self.has_register = (
            self.own.count("input_patch_size"),
            self.own.get("use_reg_token", False),
        )
        levels: list[float] = self.own.get("quantiles", [])
        is_rising = all(type(level) is float and 0 < level < 1 for level in levels) and levels == sorted(
            {*levels}
        )
        require(config, is_rising and 0.5 in levels, "the quantiles rise, and include 0.5")
        require(config, self.own.count("input_patch_stride") == self.patch, "patches do not overlap")
        is_relu = config.get("dense_act_fn", "relu") == config.get("feed_forward_proj", "relu") == "relu"
        require(config, is_relu and not config.get("is_gated_act", False), "the activation is a plain relu")
        self.levels = tuple(levels)
        self.tensors = Tensors()
        self.tensors.small["shared.weight"] = 1 + self.has_register, self.width
        self.tensors.residual_block(
            "input_patch_embedding", self.channels * self.patch, self.inner, self.width
        )
        self.tensors.norm("encoder.final_layer_norm", self.width)

    def declare_attention(self, layer: str, name: str, roles: str) -> None:
        joined = self.heads * self.head_width
        self.tensors.norm(f"{layer}.layer_norm", self.width)
        for role in roles:
            sides = (joined, self.width) if role == "o" else (self.width, joined)
            self.tensors.linear(f"{layer}.{name}.{role}", *sides)

    def declare_feed_forward(self, layer: str, name: str) -> None:
        self.tensors.norm(f"{layer}.layer_norm", self.width)
        self.tensors.linear(f"{layer}.{name}.wi", self.width, self.inner)
        self.tensors.linear(f"{layer}.{name}.wo", self.inner, self.width)

    @abstractmethod
    def future_tokens(self, steps: int) -> int:
        """Those that follow the history's and the register."""

    @abstractmethod
    def run(self, work: Workspace, packed: Packed, steps: int) -> Floats:
        """Scaled quantiles as [series, level, step], for at least `steps`."""

    @abstractmethod
    def pool(self, by_path: Doubles) -> Doubles:
        """[level, step] from [path, level, step]."""

    def rows(self, points: int, request: ForecastRequest) -> int:
        return max(FEWEST_ROWS, self.most_tokens(points, request))

    def most_tokens(self, points: int, request: ForecastRequest) -> int:
        """Of a series, in any pass."""
        traits = self.traits
        longest = min(traits.context, points + (traits.passes(request.horizon) - 1) * traits.pass_steps)
        return self._tokens(longest, min(request.horizon, traits.pass_steps))

    def series_bytes(self, request: ForecastRequest) -> int:
        return 8 * len(self.levels) * min(request.horizon, self.traits.pass_steps)

    def spare_bytes(self, request: ForecastRequest) -> int:
        floats = 4 * self.traits.context + 3 * len(self.levels) * request.horizon
        if request.horizon > self.traits.pass_steps:
            floats += len(self.paths) * (
                3 * self.traits.context + 6 * len(self.levels) * self.traits.pass_steps
            )
        return 8 * floats

    def forecast(
        self, work: Workspace, histories: Sequence[Doubles], request: ForecastRequest
    ) -> list[Doubles]:
        firsts = self._pass(work, histories, min(request.horizon, self.traits.pass_steps))
        return [
            self.between((0.5, *request.levels), self._unroll(work, history, first, request.horizon))
            for history, first in zip(histories, firsts, strict=True)
        ]

    def _unroll(self, work: Workspace, history: Doubles, first: Doubles, horizon: int) -> Doubles:
        passes, paths, step = [first], [history] * len(self.paths), self.traits.pass_steps
        for done in range(step, horizon, step):
            paths = [
                np.concatenate([path, more])[-self.traits.context :]
                for path, more in zip(paths, self.between(self.paths, passes[-1]), strict=True)
            ]
            passes.append(self.pool(np.stack(self._pass(work, paths, min(step, horizon - done)))))
        return np.concatenate(passes, axis=1)

    def between(self, levels: Sequence[float], known: Doubles) -> Doubles:
        """Rows for any levels, on straight lines between the model's own."""
        places = np.interp(levels, self.levels, np.arange(len(self.levels)))
        below, share = places.astype(int), (places % 1)[:, None]
        between: Doubles = known[below] * (1 - share) + known[np.ceil(places).astype(int)] * share
        return between

    def _pass(self, work: Workspace, histories: Sequence[Doubles], steps: int) -> list[Doubles]:
        found = []
        for tile in self._tiles(histories, steps, work.rows):
            scales = list(map(scale_of, tile))
            with work.frame():
                scaled = self.run(work, self._pack(work, tile, scales, steps), steps)
                for quantiles, (middle, spread) in zip(scaled, scales, strict=True):
                    wide = quantiles[:, :steps].astype(np.float64)
                    found.append((np.sinh(wide) if self.squashes else wide) * spread + middle)
        return found

    def _tiles(self, histories: Sequence[Doubles], steps: int, room: int) -> Iterator[Sequence[Doubles]]:
        first = used = 0
        for at, history in enumerate(histories):
            rows = max(FEWEST_ROWS, self._tokens(len(history), steps))
            if used + rows > room and used:
                yield histories[first:at]
                first, used = at, 0
            used += rows
        yield histories[first:]

    def _tokens(self, points: int, steps: int) -> int:
        return -(-points // self.patch) + self.has_register + self.future_tokens(steps)

    def _pack(
        self, work: Workspace, tile: Sequence[Doubles], scales: Sequence[tuple[float, float]], steps: int
    ) -> Packed:
        lengths = [self._tokens(len(history), steps) for history in tile]
        patches, groups = work.take(sum(lengths), self.channels, self.patch), group_lengths(lengths)
        patches[:] = 0
        masks: list[Floats | None] = []
        for group in groups:
            past = group.view(patches)[:, : group.length - self._tokens(0, steps)]
            for own, history, (middle, spread) in zip(
                past, tile[group.members], scales[group.members], strict=True
            ):
                points: Doubles = np.full(len(own) * self.patch, np.nan)
                points[-len(history) :] = (history - middle) / spread
                points = (np.arcsinh(points) if self.squashes else points).reshape(-1, self.patch)
                known = ~np.isnan(points)
                own[:, -2], own[:, -1] = np.where(known, points, 0), known
            mask = np.zeros((group.count, group.length), np.float32)
            mask[:, : past.shape[1]][~past[:, :, -1].any(axis=2)] = HIDDEN
            masks.append(mask if mask.any() else None)
        return Packed(groups, patches, masks)

    def embed(self, work: Workspace, packed: Packed, steps: int) -> Floats:
        states = work.residual_block("input_patch_embedding", packed.patches.reshape(len(packed.patches), -1))
        if self.has_register:
            for group in packed.groups:
                group.view(states)[:, -1 - self.future_tokens(steps)] = work.tensor("shared.weight")[1]
        return states

    def feed_forward(self, work: Workspace, layer: str, name: str, states: Floats) -> None:
        with work.frame():
            normed = work.rms_norm(f"{layer}.layer_norm", states, self.epsilon)
            hidden = work.linear(f"{layer}.{name}.wi", normed, activation="relu")
            work.add_linear(f"{layer}.{name}.wo", hidden, states)

    def attend_alone(self, work: Workspace, layer: str, name: str, states: Floats) -> None:
        """Attention in which a token sees only itself, so that queries and keys make no difference."""
        with work.frame():
            normed = work.rms_norm(f"{layer}.layer_norm", states, self.epsilon)
            work.add_linear(f"{layer}.{name}.o", work.linear(f"{layer}.{name}.v", normed), states)


def scale_of(history: Doubles) -> tuple[float, float]:
    """Its middle and its spread. A covariate may be constant, or have no values."""
    known = history[~np.isnan(history)]
    if not len(known):
        return 0.0, 1.0
    if not np.ptp(known):  # the mean of equal numbers may be off by a rounding, which would be their spread
        return float(known[0]), _FLAT_SCALE
    return float(known.mean()), float(known.std()) or _FLAT_SCALE
