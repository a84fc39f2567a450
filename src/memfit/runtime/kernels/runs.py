"""Running one layer over a tile, or over a block of a long text, inside one thread's scratch buffer."""

from collections.abc import Iterable
from functools import partial

import numpy as np

from memfit.job.thread_pool import Call
from memfit.memory.buffers import Scratch
from memfit.models.families.spec import AttentionSpec, Rotary
from memfit.models.weights import Floats
from memfit.runtime.kernels.layers import Layer, Layers
from memfit.runtime.kernels.onnx_runtime import Arrays, Handles
from memfit.runtime.kernels.placement import Placement
from memfit.runtime.kernels.tiling import is_by_head
from memfit.runtime.tiles import Tile

# Consecutive rows of states: the length of their texts, the positions, and the number of texts.
_Span = tuple[int, range, int]


class _Run:
    """Up to a tile of rows. Their arrays are placed once, and serve in every layer."""

    def __init__(self, layers: Layers, states: Floats, scratch: Floats, spans: list[_Span]) -> None:
        self._spec, self._attention = layers.costs.spec, layers.attention
        self._states, self._spans = states, spans
        self._placement = placement = Placement(self._spec, layers.costs.int8, states, Scratch(scratch))
        self._query, self._memory, self._spare = placement.query, placement.memory, placement.spare
        self._handles = Handles()
        self._angles: dict[Rotary, Arrays] = {}
        self._projections: dict[bool, Arrays] = {}
        self._finishing: dict[int, Arrays] = {}

    def _project(self, layer: Layer, *, queries: bool = True, keys: bool = True) -> None:
        if layer.has_entry_norm not in self._projections:
            self._projections[layer.has_entry_norm] = self._placement.projections(layer.has_entry_norm)
        arrays = {**layer.weights, **self._projections[layer.has_entry_norm]}
        if layer.entry:
            layer.entry.run(arrays, self._handles)
        if queries:
            layer.products.queries.run(arrays, self._handles)
            self._turn(layer, "query", arrays, self._query)
        if keys:
            layer.products.keys_and_values.run(arrays, self._handles)
            self._turn(layer, "key", arrays, self._memory[0])

    def _turn(self, layer: Layer, role: str, arrays: Arrays, out: Floats) -> None:
        if (rotary := layer.attention.rotary) is None:
            return
        if rotary not in self._angles:
            self._angles[rotary] = _angles(rotary, self._spec.head_width, self._spans)
        heads = {"plain": arrays[role], "normed": arrays["aside"][: out.size], "turned": out}
        heads = {name: array.reshape(len(out), -1, 1, self._spec.head_width) for name, array in heads.items()}
        layer.turns[role].run({**layer.weights, **self._angles[rotary], **heads})

    def _by_key_head(self, rows: Floats, positions: int) -> Floats:
        spec = self._spec
        return rows.reshape(positions, -1, spec.heads // spec.key_heads, spec.head_width)

    def _finish(self, layer: Layer, rows: int) -> None:
        """Replace the leading `rows` of the states by the layer's output."""
        if rows not in self._finishing:
            self._finishing[rows] = self._placement.finishing(rows)
        arrays = self._finishing[rows]
        layer.products.after_attention.run({**layer.weights, **arrays}, self._handles)
        if layer.last_norm:
            np.copyto(arrays["middle"], arrays["states"])
            layer.last_norm.run({"plain": arrays["middle"], "states": arrays["states"]})


class TileRun(_Run):
    """Whole texts. With `only`, 0 or -1, just that token of each is finished, in the leading rows."""

    def __init__(self, layers: Layers, states: Floats, scratch: Floats, tile: Tile) -> None:
        spans = [(group.length, range(group.length), len(group.members)) for group in tile.groups]
        super().__init__(layers, states, scratch, spans)
        self._tile = tile
        self._calls: dict[tuple[AttentionSpec, int | None], list[Call]] = {}

    def run(self, layer: Layer, only: int | None) -> None:
        key = layer.attention, only
        if key not in self._calls:
            self._calls[key] = list(self._attend(*key))
        self._project(layer)
        for call in self._calls[key]:
            call()
        self._finish(layer, self._tile.tokens if only is None else len(self._tile.members))

    def _attend(self, kind: AttentionSpec, only: int | None) -> Iterable[Call]:
        rows = 0
        for group in self._tile.groups:
            first, positions = (0, group.length) if only is None else (only % group.length, 1)
            kept = slice(rows, rows + len(group.members) * positions)
            query = self._by_key_head(self._query[group.start : group.end], group.length)
            memory = self._memory[:, group.start : group.end].reshape(2, group.length, -1, query.shape[-1])
            out = self._by_key_head(self._query[kept], positions)
            yield from self._attention.calls(
                kind, query[first : first + positions], first, memory, out, self._spare
            )
            if only is not None:
                yield partial(np.copyto, self._states[kept], group.view(self._states)[first])
            rows = kept.stop


class BlockRun(_Run):
    """Some positions of a text that is longer than a tile.

    All of a text's blocks `remember` their keys and values before any of them may `finish`.
    """

    def __init__(
        self, layers: Layers, states: Floats, scratch: Floats, positions: range, text_memory: Floats
    ) -> None:
        length = len(text_memory) // (2 * layers.costs.spec.key_width)
        super().__init__(layers, states, scratch, [(length, positions, 1)])
        self._positions, self._length, self._text_memory = positions, length, text_memory

    def remember(self, layer: Layer) -> None:
        self._project(layer, queries=False)
        kept = self._remembered(layer.attention)[:, self._positions.start : self._positions.stop]
        np.copyto(kept, self._memory.reshape(kept.shape))

    def finish(self, layer: Layer) -> None:
        self._project(layer, keys=False)
        kind, query = layer.attention, self._by_key_head(self._query, len(self._positions))
        memory = self._remembered(kind)
        for call in self._attention.calls(kind, query, self._positions.start, memory, query, self._spare):
            call()
        self._finish(layer, len(self._positions))

    def _remembered(self, kind: AttentionSpec) -> Floats:
        """[key or value, position, head, width]."""
        if is_by_head(kind, self._length):
            return self._text_memory.reshape(2, -1, self._length, self._spec.head_width).swapaxes(1, 2)
        return self._text_memory.reshape(2, self._length, -1, self._spec.head_width)


def _angles(rotary: Rotary, width: int, spans: list[_Span]) -> Arrays:
    """The cosines and sines of each row. They are made afresh: a table would grow with --max-length."""
    parts = []
    for length, positions, texts in spans:
        base = rotary.base
        if rotary.stretch and length > rotary.trained:
            base *= (rotary.stretch * (length / rotary.trained - 1) + 1) ** (width / (width - 2))
        # In float32, as the models were trained.
        rates = 1 / np.float32(base) ** (np.arange(0, width, 2, dtype=np.float32) / width)
        parts.append(
            np.arange(positions.start, positions.stop, dtype=np.float32).repeat(texts)[:, None] * rates
        )
    angles = np.concatenate(parts)
    parts.clear()
    return {
        "rows": np.arange(len(angles), dtype=np.int64)[:, None],
        "cos": np.cos(angles),
        "sin": np.sin(angles),
    }
