"""Where a batch's arrays lie in its buffer. Running and planning both go through this layout."""

from dataclasses import dataclass

import numpy as np

from memfit.memory.buffers import Scratch, aligned
from memfit.models.families.spec import EncoderSpec
from memfit.models.weights import Floats
from memfit.runtime.kernels import input_floats


@dataclass(frozen=True)
class BatchShape:
    rows: int  # the most tokens
    block_rows: int  # the most that pass through a layer at once
    streamed: bool = False  # whether the weights are


class BatchArrays:
    """Those that a product reads are wide enough to be quantized in place."""

    def __init__(
        self, spec: EncoderSpec, dtype: str, shape: BatchShape, max_length: int, sums: bool, room: Scratch
    ) -> None:
        """With `sums`, the states of all the layers are added up."""

        def take(room: Scratch, count: int, width: int) -> Floats:
            stride = aligned(max(width, input_floats(width, dtype)))
            # A tile reads a dozen rows side by side. If they lie a multiple of 2 KiB apart, they all want the
            # same few sets of the L1 cache.
            return room.take(count, stride + 16 * (stride % 512 == 0))

        rows, block = shape.rows, shape.block_rows
        self.ids, self.positions, self.types = room.take(3, rows, dtype=np.int32)
        self.chosen = room.take(block, dtype=np.int32)  # the rows that the last layer finishes, if not all
        kinds = dict.fromkeys(kind.rotary for kind in spec.attention if kind.rotary)
        self.angles = {rotary: room.take(rows, spec.head_width) for rotary in kinds}
        self.states = take(room, rows, spec.hidden)[:, : spec.hidden]
        self.sums = room.take(rows, spec.hidden) if sums else None
        if spec.convolution:
            self.neighbours = room.take(rows, spec.convolution.taps, dtype=np.int32)
            self.convolved = room.take(rows, spec.hidden)
        # The states as products take them: normed, quantized, or as they are.
        entering = spec.hidden if spec.pre_norm else input_floats(spec.hidden, dtype) * (dtype != "float32")
        self.input = take(room, block, entering) if entering else self.states

        # These two work on the embeddings, so the layers' room is theirs until those are done.
        if spec.projection:
            self.embedded = take(room.branch(), block, spec.embedding_width)[:, : spec.embedding_width]
        if spec.convolution:
            unfolded = spec.convolution.taps * spec.hidden
            self.unfolded = take(room.branch(), block, unfolded)[:, :unfolded]

        # The feed-forward block takes attention's room, but for keys and values that later blocks still need.
        if rows == block:
            self.inner = take(room.branch(), block, spec.inner)
        self.key, self.value = (take(room, rows, spec.key_width)[:, : spec.key_width] for _ in range(2))
        self.distance_sides = {}  # of one layer at a time
        if spec.relative and shape.streamed:
            for side in spec.relative.sides:
                self.distance_sides[side] = room.take(spec.relative.rows(max_length), spec.query_width)
        if rows > block:
            self.inner = take(room.branch(), block, spec.inner)
        self.spare = room.branch().take(block, spec.hidden)
        self.query = take(room, block, spec.query_width)
