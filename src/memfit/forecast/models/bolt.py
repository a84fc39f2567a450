"""Chronos-Bolt: a T5 encoder over patches, and one decoder token that gives all the quantiles."""

import math

import numpy as np

from memfit.forecast.models.attention import attend
from memfit.forecast.models.chronos import Chronos, Packed
from memfit.forecast.models.forecaster import FEWEST_ROWS, Doubles, require
from memfit.forecast.models.workspace import Workspace
from memfit.forecast.request import ForecastRequest, Traits
from memfit.models.settings import Settings
from memfit.models.weights import Floats

_BIAS = "encoder.block.0.layer.0.SelfAttention.relative_attention_bias.weight"


class ChronosBolt(Chronos):
    def __init__(self, config: Settings) -> None:
        super().__init__(config)
        self.paths, steps = self.levels, self.own.count("prediction_length")
        context, levels = self.own.count("context_length"), self.levels
        self.traits = Traits(
            "Chronos-Bolt", context, self.patch, steps, levels[0], levels[-1], len(levels), 3
        )
        self._decoder_layers = config.count("num_decoder_layers", self.layers)
        self._start_token = config.get("decoder_start_token_id", 0)
        self._buckets = config.count("relative_attention_num_buckets", 32)
        self._max_distance = config.count("relative_attention_max_distance", 128)
        require(config, 0 <= self._start_token <= self.has_register, "the decoder starts with a known token")
        require(config, 1 <= self._buckets // 4 < self._max_distance, "distances outnumber their buckets")
        joined, tensors = self.heads * self.head_width, self.tensors
        self.token_flops = 2 * self.layers * self.width * (4 * joined + 2 * self.inner)
        tensors.small[_BIAS] = self._buckets, self.heads
        for number in range(self.layers):
            self.declare_attention(f"encoder.block.{number}.layer.0", "SelfAttention", "qkvo")
            self.declare_feed_forward(f"encoder.block.{number}.layer.1", "DenseReluDense")
        for number in range(self._decoder_layers):
            block = f"decoder.block.{number}.layer"
            self.declare_attention(f"{block}.0", "SelfAttention", "vo")
            self.declare_attention(f"{block}.1", "EncDecAttention", "qo")
            for role in "kv":
                tensors.matrices[f"{block}.1.EncDecAttention.{role}.weight"] = joined, self.width
            self.declare_feed_forward(f"{block}.2", "DenseReluDense")
        tensors.norm("decoder.final_layer_norm", self.width)
        tensors.residual_block("output_patch_embedding", self.width, self.inner, len(levels) * steps)

    def future_tokens(self, steps: int) -> int:
        return 0

    def scratch_floats(self, rows: int, request: ForecastRequest) -> int:
        joined, outputs = self.heads * self.head_width, len(self.levels) * self.traits.pass_steps
        encoding = rows * (self.width + max(3 * joined, self.inner))
        a_series = (2 + self.heads) * self.width + joined + self.inner + 2 * outputs
        decoding = rows // FEWEST_ROWS * a_series
        return rows * (2 * self.patch + self.width) + max(encoding, decoding)

    def pool(self, by_path: Doubles) -> Doubles:
        pooled: Doubles = np.quantile(by_path.reshape(-1, by_path.shape[-1]), self.levels, axis=0)
        return pooled

    def run(self, work: Workspace, packed: Packed, steps: int) -> Floats:
        encoded = self._encode(work, packed, self.embed(work, packed, steps))
        states = work.take(sum(group.count for group in packed.groups), self.width)
        states[:] = work.tensor("shared.weight")[self._start_token]
        for number in range(self._decoder_layers):
            block = f"decoder.block.{number}.layer"
            self.attend_alone(work, f"{block}.0", "SelfAttention", states)
            with work.frame():
                self._attend_across(work, f"{block}.1", packed, encoded, states)
            self.feed_forward(work, f"{block}.2", "DenseReluDense", states)
        work.rms_norm("decoder.final_layer_norm", states, self.epsilon, out=states)
        return work.residual_block("output_patch_embedding", states).reshape(
            len(states), len(self.levels), -1
        )

    def _encode(self, work: Workspace, packed: Packed, states: Floats) -> Floats:
        bias = self._distance_bias(work, max(group.length for group in packed.groups))
        for number in range(self.layers):
            layer = f"encoder.block.{number}.layer.0"
            with work.frame():
                normed = work.rms_norm(f"{layer}.layer_norm", states, self.epsilon)
                projected = [work.linear(f"{layer}.SelfAttention.{role}", normed) for role in "qkv"]
                for group, mask in zip(packed.groups, packed.masks, strict=True):
                    query, key, value = map(group.view, projected)
                    attend(query, key, value, self.head_width, distances=bias, mask=mask)
                work.add_linear(f"{layer}.SelfAttention.o", projected[0], states)
            self.feed_forward(work, f"encoder.block.{number}.layer.1", "DenseReluDense", states)
        return work.rms_norm("encoder.final_layer_norm", states, self.epsilon, out=states)

    def _distance_bias(self, work: Workspace, length: int) -> Floats:
        """For each head, by a query's position minus a key's."""
        offsets, half = np.arange(1 - length, length), self._buckets // 2
        distances, exact = np.abs(offsets), half // 2
        growth = np.log(np.maximum(distances, exact) / exact) / math.log(self._max_distance / exact)
        far = np.minimum(exact + (growth * (half - exact) + 1e-9).astype(int), half - 1)
        buckets = half * (offsets < 0) + np.where(distances < exact, distances, far)
        return np.ascontiguousarray(work.tensor(_BIAS)[buckets].T)

    def _attend_across(
        self, work: Workspace, layer: str, packed: Packed, encoded: Floats, states: Floats
    ) -> None:
        """With one query a series, the keys' and values' weights are applied to it, not to every token."""
        name, by_head = f"{layer}.EncDecAttention", (self.heads, self.head_width, self.width)
        normed = work.rms_norm(f"{layer}.layer_norm", states, self.epsilon)
        query = work.linear(f"{name}.q", normed)
        split = query.reshape(-1, self.heads, self.head_width).transpose(1, 0, 2)
        wide = work.take(len(states), self.heads, self.width)
        np.matmul(split, work.tensor(f"{name}.k.weight").reshape(by_head), out=wide.transpose(1, 0, 2))
        for group, mask in zip(packed.groups, packed.masks, strict=True):
            attend(wide[group.members], group.view(encoded), group.view(encoded), self.width, mask=mask)
        values = work.tensor(f"{name}.v.weight").reshape(by_head)
        np.matmul(wide.transpose(1, 0, 2), values.transpose(0, 2, 1), out=split)
        work.add_linear(f"{name}.o", query, states)
