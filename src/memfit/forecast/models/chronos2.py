"""Chronos-2: an encoder over the history's patches and empty ones for the future."""

from typing import Final

import numpy as np

from memfit.forecast.models.attention import Rotation, attend, keep_last, positions_of
from memfit.forecast.models.chronos import Chronos, Packed
from memfit.forecast.models.forecaster import Doubles, require
from memfit.forecast.models.workspace import Workspace
from memfit.forecast.request import ForecastRequest, Traits
from memfit.models.settings import Settings
from memfit.models.weights import Floats

_DECILES: Final = (0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9)


class Chronos2(Chronos):
    """Here each series is alone; `groups.py` runs those that see each other."""

    channels = 3
    paths = _DECILES

    def __init__(self, config: Settings) -> None:
        super().__init__(config)
        own, levels = self.own, self.levels
        require(config, own.count("output_patch_size") == self.patch, "patches in and out are of one size")
        require(config, self.head_width % 2 == 0, "d_kv is even")
        context, steps = own.count("context_length"), own.count("max_output_patches", 1) * self.patch
        self.traits = Traits(
            "Chronos-2",
            context,
            self.patch,
            steps,
            levels[0],
            levels[-1],
            len(_DECILES),
            7,
            takes_groups=True,
        )
        self.squashes, self.rotary_base = own.get("use_arcsinh", False), config.get("rope_theta", 10000.0)
        self.time_scale = own.count("time_encoding_scale", context)
        self.token_flops = 2 * self.layers * self.width * (6 * self.heads * self.head_width + 2 * self.inner)
        for number in range(self.layers):
            block = f"encoder.block.{number}.layer"
            self.declare_attention(f"{block}.0", "self_attention", "qkvo")
            self.declare_attention(f"{block}.1", "self_attention", "qkvo")
            self.tensors.on_demand |= {f"{block}.1.self_attention.{role}.weight" for role in "qk"}
            self.declare_feed_forward(f"{block}.2", "mlp")
        self.tensors.residual_block(
            "output_patch_embedding", self.width, self.inner, len(levels) * self.patch
        )

    def future_tokens(self, steps: int) -> int:
        return -(-steps // self.patch)

    def scratch_floats(self, rows: int, request: ForecastRequest) -> int:
        a_row = self.width + max(
            3 * self.heads * self.head_width, self.inner + 2 * len(self.levels) * self.patch
        )
        return rows * (3 * self.patch + self.width + self.head_width + a_row)

    def pool(self, by_path: Doubles) -> Doubles:
        """Quantiles of all the paths' quantiles, each weighed by the probability that it stands for."""
        values = by_path.reshape(-1, by_path.shape[-1]).T
        weights = np.outer(_masses(self.paths), _masses(self.levels)).ravel()
        pooled = np.empty(by_path.shape[1:])
        for step, row in enumerate(values):
            order = np.argsort(row)
            pooled[:, step] = np.interp(self.levels, np.cumsum(weights[order]), row[order])
        return pooled

    def run(self, work: Workspace, packed: Packed, steps: int) -> Floats:
        groups, future = packed.groups, self.future_tokens(steps)
        for group in groups:
            past, times = group.length - future - self.has_register, group.view(packed.patches)[:, :, 0]
            scaled = (np.arange(-past * self.patch, future * self.patch) / self.time_scale).reshape(
                -1, self.patch
            )
            times[:, :past], times[:, -future:] = scaled[:past], scaled[past:]
        states = self.embed(work, packed, steps)
        rotation = Rotation(work, positions_of(groups, [0] * len(groups)), self.head_width, self.rotary_base)
        for number in range(self.layers):
            block = f"encoder.block.{number}.layer"
            with work.frame():
                self._attend(work, f"{block}.0", packed, rotation, states)
            if number == self.layers - 1:  # no other token is looked at again
                states = keep_last(work, groups, states, future)
            self.attend_alone(work, f"{block}.1", "self_attention", states)
            self.feed_forward(work, f"{block}.2", "mlp", states)
        work.rms_norm("encoder.final_layer_norm", states, self.epsilon, out=states)
        by_patch = work.residual_block("output_patch_embedding", states)
        by_level = work.take(len(states) // future, len(self.levels), future, self.patch)
        by_level[:] = by_patch.reshape(-1, future, len(self.levels), self.patch).transpose(0, 2, 1, 3)
        return by_level.reshape(len(by_level), len(self.levels), -1)

    def _attend(
        self, work: Workspace, layer: str, packed: Packed, rotation: Rotation, states: Floats
    ) -> None:
        normed = work.rms_norm(f"{layer}.layer_norm", states, self.epsilon)
        projected = [work.linear(f"{layer}.self_attention.{role}", normed) for role in "qkv"]
        rotation.apply(*projected[:2])
        for group, mask in zip(packed.groups, packed.masks, strict=True):
            query, key, value = map(group.view, projected)
            attend(query, key, value, self.head_width, mask=mask)
        work.add_linear(f"{layer}.self_attention.o", projected[0], states)


def _masses(levels: tuple[float, ...]) -> Doubles:
    edges = np.array([0, *levels, 1])
    masses: Doubles = edges[2:] - edges[:-2]
    return masses / float(masses.sum())
