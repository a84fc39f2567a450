"""Where each array of a layer lies in a buffer. Running and planning both go through these functions."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from memfit.memory.buffers import Scratch
from memfit.models.families.spec import EncoderSpec
from memfit.models.weights import Floats
from memfit.runtime.kernels import int8
from memfit.runtime.kernels.onnx_runtime import Arrays
from memfit.runtime.kernels.tiling import PADDING_FLOATS, TILE_TOKENS, row_stride

_PADDING = np.zeros((TILE_TOKENS, PADDING_FLOATS), np.float32)


def place_weights(spec: EncoderSpec, in_int8: bool, room: Scratch) -> dict[str, NDArray[Any]]:
    """Room for the weights of any one layer."""
    arrays = {}
    for role, tensor in spec.layer_tensors(1).items():  # the first layer may lack a norm
        if len(tensor.shape) == 1:
            arrays[role] = room.take(*tensor.shape)
        elif in_int8:
            arrays[role] = room.take(*reversed(tensor.shape), dtype=np.int8)
            arrays[int8.scales_of(role)] = room.take(tensor.shape[0])
        else:
            arrays[role] = room.take(tensor.shape[0], row_stride(tensor.shape[1]))
    return arrays


def place_embeddings(room: Scratch, states: Floats) -> Floats:
    """The sum of a token's embeddings, and the rows that are added to it."""
    return room.take(2, *states.shape)


def place_scores(spare: Scratch, heads: tuple[int, ...], scores: tuple[int, ...]) -> tuple[Floats, Floats]:
    """A block of queries laid out by head, and their scores."""
    room = spare.branch()
    return room.take(*heads), room.take(*scores)


class Placement:
    """For up to a tile of states: the queries, and then room that the steps of a layer use in turn."""

    def __init__(self, spec: EncoderSpec, in_int8: bool, states: Floats, room: Scratch) -> None:
        self._spec, self._in_int8, self._states = spec, in_int8, states
        self._spread = int8.spread_sources(spec) if in_int8 else frozenset()
        self.query = room.take(len(states), spec.query_width)  # the context overwrites it
        self._after_query = room.branch()
        self.memory = room.take(2, len(states), spec.key_width)  # the keys, and the values
        self.spare = room

    def projections(self, has_entry_norm: bool) -> Arrays:
        """The values from a layer's states to its queries, keys and values."""
        spec, room, states = self._spec, self.spare.branch(), self._states
        values = {"query": self.query, "key": self.memory[0], "value": self.memory[1]}
        arrays = {"states": states, "input": room.take(*states.shape) if has_entry_norm else states}
        if spec.attention[0].rotary:
            # Turning cannot work in place. A norm before it moves the heads aside; else the product does.
            arrays["aside"] = aside = room.take(self.query.size)
            if not spec.names.query_norm:
                for role in ("query", "key"):
                    values[role] = aside[: values[role].size].reshape(values[role].shape)
        sources = {"input": states}
        if "input" in self._spread:
            sources = {"input.spread": room.take(*states.shape)}
            arrays |= int8.spread_places("input", arrays["input"], sources["input.spread"])
        return {**arrays, **values, **self._copies(values, sources, room, {})}

    def finishing(self, rows: int) -> Arrays:
        """The values from attention's context to the layer's output, for the leading `rows`."""
        spec, room, states = self._spec, self._after_query.branch(), self._states[:rows]
        total, middle = room.take(2, rows, spec.hidden)
        spent = room.branch()  # the room of `expanded`, once that has been activated
        expanded = room.take(rows * (spec.inner + PADDING_FLOATS))
        activated, *gate = room.take(2 if spec.names.gate else 1, rows, spec.inner)
        values = {
            **dict.fromkeys(("mixed", "mixed_sum", "normed", "shrunk", "shrunk_sum"), total),
            **dict.fromkeys(("opening", "activated"), activated),
            **dict.fromkeys(("states", "new_states"), states),
            **({"gate": gate[0]} if gate else {}),
            "context": self.query[:rows],
            "middle": middle,
            "expanded": expanded[: activated.size].reshape(activated.shape),
        }
        sources = {name: values[name] for name in ("context", "middle", "normed", "activated")}
        if "activated" in self._spread:
            values |= int8.spread_places("activated", activated, gate[0])
            sources["activated.spread"] = gate[0]
        own_room = dict.fromkeys(("activated", "activated.spread"), spent)
        return {**values, **self._copies(values, sources, room, own_room)}

    def _copies(self, values: Arrays, sources: Arrays, room: Scratch, own_room: dict[str, Scratch]) -> Arrays:
        """Of `sources`, as products take them. Each is made once the one before is used: they share room."""
        rows = len(next(iter(sources.values())))
        scales = room.take(rows * self._in_int8)
        rooms = {name: own_room.get(name, room).branch() for name in sources}
        widths = {name: source.shape[1] for name, source in sources.items()}
        if self._in_int8:
            quantized = {
                name: rooms[name].take(rows, width, dtype=np.uint8) for name, width in widths.items()
            }
            return int8.places(values, quantized, scales)
        return {
            f"{name}.padded": rooms[name].take(rows, row_stride(width))
            for name, width in widths.items()
            if row_stride(width) > width
        } | {"padding": _PADDING[:rows]}
