"""The encoder's buffers and arithmetic, as numbers. The backend allocates by these same figures."""

import math
from dataclasses import dataclass
from functools import cached_property

from memfit.memory.sizes import KIB, MIB
from memfit.models.architectures.spec import EncoderSpec

# Rows in one matrix product. At 512, products on unpacked weights are within 5% of their best rate.
TILE_TOKENS = 512
_FEWEST_QUERIES = 64  # scored at once; with fewer, laying out the keys again costs too much

# What no buffer of ours accounts for: the runtime's code and kernel tables, paged in at first use; one
# layer's two sessions; a thread's stack, on which the runtime lays out blocks of matrices, and its
# small arrays. `benchmarks/budgets.py` shows how far plans are from measured peaks.
_RUNTIME_BYTES = 13 * MIB
_SESSION_BYTES = 384 * KIB
_THREAD_BYTES = 768 * KIB


@dataclass(frozen=True)
class EncoderCosts:
    spec: EncoderSpec
    max_length: int

    @property
    def tile_tokens(self) -> int:
        """The most that a tile can hold."""
        return max(TILE_TOKENS, self.max_length)

    @property
    def state_bytes(self) -> int:
        """Of one token between layers."""
        return 4 * self.spec.hidden

    @cached_property
    def layer_floats(self) -> int:
        return sum(aligned(math.prod(shape)) for _, shape in self.spec.layer_tensors(0).values())

    @cached_property
    def scratch_floats(self) -> int:
        """One thread's: the queries, then room that attention and the feed-forward block use in turn."""
        spec, tokens = self.spec, self.tile_tokens
        attention = 3 * tokens * spec.hidden + _FEWEST_QUERIES * spec.heads * tokens
        feed_forward = TILE_TOKENS * 2 * (spec.hidden + spec.inner)
        return tokens * spec.hidden + max(attention, feed_forward)

    @property
    def fixed_bytes(self) -> int:
        """The runtime, and the tables of positions and token types."""
        rows = self.max_length + (self.spec.padding_id or 0) + 1 + self.spec.token_types + 2
        return _RUNTIME_BYTES + rows * self.state_bytes + 8 * self.spec.heads * self.max_length

    @property
    def thread_bytes(self) -> int:
        return 4 * self.scratch_floats + _THREAD_BYTES

    @property
    def layer_bytes(self) -> int:
        return 4 * self.layer_floats

    @property
    def resident_bytes(self) -> int:
        return self.spec.layers * (self.layer_bytes + _SESSION_BYTES)

    @property
    def packing_bytes(self) -> int:
        """While the last layer is made resident: our copy of it, and the runtime's."""
        return 2 * self.layer_bytes

    def flops(self, length: int) -> int:
        """Of the matrix products for one sequence."""
        spec = self.spec
        return spec.layers * length * 4 * spec.hidden * (2 * spec.hidden + spec.inner + length)


def aligned(floats: int) -> int:
    """Rounded up to whole cache lines."""
    return -(-floats // 16) * 16
