"""What Sundial and Timer-XL share: a causal transformer that keeps its keys and values between passes."""

from collections.abc import Sequence
from typing import ClassVar, Final

import numpy as np

from memfit.forecast.models.attention import (
    Rotation,
    SeriesGroup,
    attend,
    group_lengths,
    keep_last,
    positions_of,
)
from memfit.forecast.models.forecaster import Doubles, Forecaster, require
from memfit.forecast.models.parameters import Tensors
from memfit.forecast.models.workspace import Workspace
from memfit.forecast.request import ForecastRequest
from memfit.models.settings import Settings
from memfit.models.weights import Floats

CONTEXT: Final = 2880  # the longest that either was trained on; their configs do not say

_ROTARY_BASE: Final = 10000.0  # the makers' code does not read `rope_theta`


class Past:
    """The keys and values of a tile's series, if another pass will need them."""

    def __init__(self, work: Workspace, model: "Causal", lengths: Sequence[int], later_tokens: int) -> None:
        self.groups = group_lengths(lengths)  # of the coming pass
        self.seen = [0] * len(self.groups)
        self.kept = [
            work.take(model.layers, 2, group.count, group.length + later_tokens, model.width)
            for group in self.groups
            if later_tokens
        ]

    def extend(self, tokens: int) -> None:
        """The next pass has so many tokens of every series."""
        self.seen = [seen + group.length for seen, group in zip(self.seen, self.groups, strict=True)]
        self.groups = [
            SeriesGroup(group.first, group.count, group.first * tokens, tokens) for group in self.groups
        ]


class Causal(Forecaster):
    norms_first: ClassVar[bool]

    def __init__(self, config: Settings) -> None:
        self.width, self.inner = config.count("hidden_size"), config.count("intermediate_size")
        self.layers, self.heads = config.count("num_hidden_layers"), config.count("num_attention_heads")
        self.patch, self.head_width = config.count("input_token_len"), self.width // self.heads
        lengths: list[int] = config.get("output_token_lens", [])
        is_whole = (
            len(lengths) == 1 and type(lengths[0]) is int and lengths[0] > 0 and lengths[0] % self.patch == 0
        )
        require(config, is_whole, "output_token_lens has one length, a multiple of input_token_len")
        require(config, self.width % (2 * self.heads) == 0, "each head has an even width")
        require(config, config.get("hidden_act", "silu") == "silu", "the activation is silu")
        self.pass_steps: int = lengths[0]
        self.token_flops = 2 * self.layers * self.width * (4 * self.width + 3 * self.inner)
        self.tensors = tensors = Tensors()
        for layer in map("model.layers.{}".format, range(self.layers)):
            for role in "qkvo":
                tensors.linear(f"{layer}.self_attn.{role}_proj", self.width, self.width, bias=role != "o")
            tensors.linear(f"{layer}.ffn_layer.gate_proj", self.width, self.inner)
            tensors.linear(f"{layer}.ffn_layer.up_proj", self.width, self.inner)
            tensors.linear(f"{layer}.ffn_layer.down_proj", self.inner, self.width)
            tensors.norm(f"{layer}.norm1", self.width, bias=True)
            tensors.norm(f"{layer}.norm2", self.width, bias=True)
        tensors.norm("model.norm", self.width, bias=True)

    def later_tokens(self, request: ForecastRequest) -> int:
        return (self.traits.passes(request.horizon) - 1) * self.pass_steps // self.patch

    def past_floats(self, rows: int, request: ForecastRequest) -> int:
        return rows * self.layers * 2 * self.width if self.later_tokens(request) else 0

    def pass_floats(self, rows: int) -> int:
        """From the patches to the end of `advance`."""
        a_row = 2 * self.patch + 3 * self.width + self.head_width + max(3 * self.width, self.inner)
        return rows * a_row

    def advance(self, work: Workspace, past: Past, states: Floats) -> Floats:
        """The last token's final state, for each series. `states` are the new tokens' embeddings."""
        rotation = Rotation(work, positions_of(past.groups, past.seen), self.head_width, _ROTARY_BASE)
        for number in range(self.layers):
            layer = f"model.layers.{number}"
            with work.frame():
                normed = work.layer_norm(f"{layer}.norm1", states) if self.norms_first else states
                work.add_linear(
                    f"{layer}.self_attn.o_proj", self._attend(work, number, past, rotation, normed), states
                )
            if number == self.layers - 1:  # no other token is looked at again
                states = keep_last(work, past.groups, states, 1)
            with work.frame():
                if self.norms_first:
                    self._feed_forward(work, layer, work.layer_norm(f"{layer}.norm2", states), states)
                else:
                    normed = work.layer_norm(f"{layer}.norm1", states)
                    self._feed_forward(work, layer, normed, normed)
                    states[:] = work.layer_norm(f"{layer}.norm2", normed)
        return work.layer_norm("model.norm", states)

    def _attend(self, work: Workspace, number: int, past: Past, rotation: Rotation, normed: Floats) -> Floats:
        projected = [work.linear(f"model.layers.{number}.self_attn.{role}_proj", normed) for role in "qkv"]
        rotation.apply(*projected[:2])
        for at, (group, seen) in enumerate(zip(past.groups, past.seen, strict=True)):
            query, key, value = map(group.view, projected)
            if past.kept:
                kept, new = past.kept[at][number], slice(seen, seen + group.length)
                kept[0, :, new], kept[1, :, new] = key, value
                key, value = kept
            attend(query, key, value, self.head_width, self.head_width**-0.5, seen)
        return projected[0]

    def _feed_forward(self, work: Workspace, layer: str, normed: Floats, total: Floats) -> None:
        with work.frame():
            hidden = work.linear(f"{layer}.ffn_layer.gate_proj", normed, activation="silu")
            work.linear(f"{layer}.ffn_layer.up_proj", normed, hidden, merge="multiply")
            work.add_linear(f"{layer}.ffn_layer.down_proj", hidden, total)


def fill_gaps(history: Doubles) -> Doubles:
    """Neither model was trained on gaps. They become straight lines, and a last one stays level."""
    known = np.flatnonzero(~np.isnan(history))
    return (
        history if len(known) == len(history) else np.interp(np.arange(len(history)), known, history[known])
    )
