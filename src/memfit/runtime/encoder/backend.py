"""The encoder's ways to run, and what each costs."""

from copy import copy
from dataclasses import replace
from typing import Any

from memfit.memory.footprint import Parts
from memfit.models.model import Model
from memfit.runtime.backend import Head
from memfit.runtime.encoder.encoder import TILE_SHAPE, TILE_TOKENS, Encoder, shared_shape
from memfit.runtime.encoder.footprint import EncoderCosts
from memfit.runtime.kernels import native
from memfit.runtime.runner import Layout, Runner
from memfit.tokenize.tokenizer import TokenSequence

_RESIDENT_TILES_A_THREAD = 4
# Streamed waves gain little past so many tokens for each thread, and results come out a wave at a time.
_STREAMED_TOKENS_A_THREAD = 2048
_STREAMED_TOKENS = (16384, 8192, 4096, 3072, 2048, 1536, 1280, 1024, 768, 512)
# Reading and packing the weights takes as long as multiplying them by this many rows.
_STREAMING_ROWS = {"float32": 40, "int16": 80, "int8": 150}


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
        layouts = []
        for count in range(threads, 0, -1):
            layouts.append(Layout(True, count, _RESIDENT_TILES_A_THREAD * count * TILE_TOKENS))
            most = _STREAMED_TOKENS_A_THREAD * max(2, count)
            layouts += (Layout(False, count, tokens) for tokens in _STREAMED_TOKENS if tokens <= most)
        return layouts

    def speed(self, layout: Layout) -> float:
        if layout.resident:
            return layout.threads
        # Streamed threads also wait for each other after each product.
        lost_rows = _STREAMING_ROWS[self._costs.dtype] + 8 * layout.threads
        return 0.95 * layout.threads * layout.wave_tokens / (layout.wave_tokens + lost_rows)

    def held(self, layout: Layout) -> Parts:
        costs = self._costs
        return {"runtime": costs.fixed_bytes, "weights": costs.resident_bytes if layout.resident else 0}

    def loading_bytes(self, layout: Layout) -> int:
        return layout.threads * self._costs.thread_bytes(streamed=True) if layout.resident else 0

    def running(self, layout: Layout, head: Head) -> Parts:
        costs, sums = self._costs, head.mean_of_layers
        by_text = head.first_token_only or getattr(head, "pools", False)
        a_thread = costs.thread_bytes(not layout.resident) + head.reducing_bytes(TILE_TOKENS)
        parts = {"threads' buffers": layout.threads * a_thread, "token states": 0}
        if layout.resident:
            parts["token states"] = layout.threads * costs.batch_bytes(TILE_SHAPE, sums)
        if shape := shared_shape(layout, costs.max_length):
            is_for_long = layout.resident or shape.rows > shape.block_rows
            name = "room for texts of --max-length" if is_for_long else "token states"
            parts[name] = costs.batch_bytes(shape, sums)
            if costs.max_length > TILE_TOKENS and not by_text:
                parts[name] += head.reducing_bytes(shape.rows)
        return parts

    def helper_bytes(self, layout: Layout) -> int:
        """Of each thread among a runner's `helpers`."""
        return self._costs.thread_bytes(not layout.resident)

    def describe(self, layout: Layout) -> dict[str, Any]:
        dtype = self._costs.dtype
        return layout.describe() | {"kernels": native.path} | ({} if dtype == "float32" else {"dtype": dtype})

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
