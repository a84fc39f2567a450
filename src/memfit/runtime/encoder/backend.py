"""The encoder's ways to run, and what each costs."""

from copy import copy
from dataclasses import replace
from typing import Any

from memfit.memory.footprint import Parts
from memfit.memory.sizes import MIB
from memfit.models.model import Model
from memfit.runtime.backend import Head
from memfit.runtime.encoder.encoder import Encoder, long_tokens
from memfit.runtime.kernels import TILE_TOKENS, EncoderCosts
from memfit.runtime.runner import Layout, Runner
from memfit.tokenize.tokenizer import TokenSequence

_RESIDENT_TILES_A_THREAD = 4
# Streamed waves gain little past this size, and results come out a wave at a time.
_STATES_BYTES, _STATES_BYTES_A_THREAD, _MOST_WAVE_TOKENS = 24 * MIB, 6 * MIB, 1 << 16


class EncoderBackend:
    tile_tokens, device_plan = TILE_TOKENS, None

    def __init__(self, model: Model, costs: EncoderCosts, task: str) -> None:
        self._model, self._costs = model, costs
        self._by_mean = costs.spec.pools_mean and task == "classify"

    def for_length(self, max_length: int) -> "EncoderBackend":
        shorter = copy(self)
        shorter._costs = replace(self._costs, max_length=max_length)
        return shorter

    def layouts(self, threads: int) -> list[Layout]:
        tile, layouts = self.tile_tokens, []
        for count in range(threads, 0, -1):
            layouts.append(Layout(True, count, _RESIDENT_TILES_A_THREAD * count * tile))
            most = max(_STATES_BYTES, _STATES_BYTES_A_THREAD * count) // self._costs.state_bytes
            tiles = min(most, _MOST_WAVE_TOKENS) // tile
            while tiles > count:
                layouts.append(Layout(False, count, tiles * tile))
                tiles = tiles * 9 // 10
            layouts.append(Layout(False, count, count * tile))
        return layouts

    def speed(self, layout: Layout) -> float:
        if layout.resident:
            return layout.threads
        # Streamed threads wait for each other after each layer, for about half a tile.
        return 0.95 * layout.threads * layout.wave_tokens / (layout.wave_tokens + 256 * layout.threads)

    def held(self, layout: Layout) -> Parts:
        costs = self._costs
        return {"runtime": costs.fixed_bytes, "weights": costs.resident_bytes if layout.resident else 0}

    def loading_bytes(self, layout: Layout) -> int:
        return self._costs.packing_bytes if layout.resident else 0

    def running(self, layout: Layout, head: Head) -> Parts:
        costs = self._costs
        long = long_tokens(layout, costs.max_length)
        states = layout.threads * TILE_TOKENS + long if layout.resident else max(layout.wave_tokens, long)
        parts = {
            "weights": 0 if layout.resident else costs.layer_bytes,
            "threads' buffers": layout.threads * (costs.thread_bytes + head.reducing_bytes(self.tile_tokens)),
            "token states": states * costs.state_bytes * (1 + head.mean_of_layers),
        }
        if long:  # their keys and values are given up before the head runs
            one_token = head.first_token_only or getattr(head, "last_token_only", False)
            reducing = head.reducing_bytes(1 if one_token else costs.max_length)
            parts["room for texts of --max-length"] = max(long * costs.memory_bytes, reducing)
        return parts

    def describe(self, layout: Layout) -> dict[str, Any]:
        return layout.describe() | ({"dtype": "int8"} if self._costs.int8 else {})

    def flops(self, length: int) -> int:
        return self._costs.flops(length)

    def open(self, head: Head, layout: Layout) -> Runner[TokenSequence]:
        costs, spec = self._costs, self._costs.spec
        weights = self._model.open_weights(spec.prefix, spec.other_prefix)
        try:
            other = spec.other_names and replace(spec, names=spec.other_names)
            if other and weights.stored(other.layer_tensors(0)["query.weight"].name):
                costs = replace(costs, spec=other)
            head.load_head(weights)
            return Encoder(costs, weights, head, layout, self._by_mean)
        except BaseException:
            weights.close()
            raise
