"""What an encoder's kernels cost. The buffers are sized by laying them out, with no memory behind them."""

from collections import Counter
from dataclasses import dataclass
from functools import cached_property

from memfit.memory.buffers import Scratch
from memfit.memory.sizes import KIB, MIB
from memfit.models.families.spec import AttentionSpec, EncoderSpec
from memfit.runtime.kernels.int8 import CONVERTED_AT_ONCE
from memfit.runtime.kernels.placement import Placement, place_embeddings, place_scores, place_weights
from memfit.runtime.kernels.tiling import TILE_TOKENS, score_floats

# What no buffer of ours accounts for: the runtime's code and kernel tables, paged in at first use; one
# layer's sessions; a thread's stack, on which the runtime lays out blocks of matrices, and its
# small arrays. `benchmarks/budgets.py` shows how far plans are from measured peaks.
_RUNTIME_BYTES, _INT8_RUNTIME_BYTES = 14 * MIB, 2 * MIB
_SESSION_BYTES, _INT8_SESSION_BYTES = 448 * KIB, 256 * KIB
_THREAD_BYTES, _INT8_THREAD_BYTES = 768 * KIB, 512 * KIB + 10 * CONVERTED_AT_ONCE


@dataclass(frozen=True)
class EncoderCosts:
    spec: EncoderSpec
    max_length: int
    int8: bool = False

    @property
    def state_bytes(self) -> int:
        """Of one token between layers."""
        return 4 * self.spec.hidden

    @property
    def memory_bytes(self) -> int:
        """Of the key and the value of one token of a long text."""
        return 8 * self.spec.key_width

    @cached_property
    def layer_floats(self) -> int:
        scratch = Scratch()
        place_weights(self.spec, self.int8, scratch)
        return scratch.peak_floats

    @cached_property
    def scratch_floats(self) -> int:
        """One thread's: the most that any step takes for a full tile."""
        spec, scratch = self.spec, Scratch()
        states = Scratch().take(TILE_TOKENS, spec.hidden)
        place_embeddings(scratch.branch(), states)
        placement = Placement(spec, self.int8, states, scratch)
        placement.projections(has_entry_norm=spec.pre_norm)
        scores = max(score_floats(spec, kind, self.max_length) for kind in set(spec.attention))
        place_scores(placement.spare, placement.query.shape, (scores,))
        placement.finishing(TILE_TOKENS)
        return scratch.peak_floats

    @property
    def fixed_bytes(self) -> int:
        """The runtime, the tables of positions and token types, and those of masks and distances."""
        spec = self.spec
        rows = spec.token_types + 4
        if spec.names.positions:
            rows += self.max_length + (spec.padding_id or 0) + 1
        offsets = 2 * self.max_length * (spec.heads if spec.distance_buckets else len(set(spec.attention)))
        return _RUNTIME_BYTES + self.int8 * _INT8_RUNTIME_BYTES + rows * self.state_bytes + 4 * offsets

    @property
    def thread_bytes(self) -> int:
        # Cosines and sines for each kind of rotary positions, and the angles that they are made from.
        kinds = len({kind.rotary for kind in self.spec.attention if kind.rotary})
        angles = 4 * TILE_TOKENS * self.spec.head_width * (kinds + bool(kinds))
        ids = 32 * max(0, self.max_length - TILE_TOKENS)  # and positions, while a long text is embedded
        return 4 * self.scratch_floats + angles + ids + _THREAD_BYTES + self.int8 * _INT8_THREAD_BYTES

    @property
    def layer_bytes(self) -> int:
        return 4 * self.layer_floats

    @property
    def resident_bytes(self) -> int:
        return self.spec.layers * (self.layer_bytes + _SESSION_BYTES + self.int8 * _INT8_SESSION_BYTES)

    @property
    def packing_bytes(self) -> int:
        """While the last layer is made resident: our copy of it, and the runtime's."""
        return 2 * self.layer_bytes + self.int8 * _INT8_THREAD_BYTES

    @cached_property
    def _kinds(self) -> Counter[AttentionSpec]:
        return Counter(map(self.spec.attention_of, range(self.spec.layers)))

    def flops(self, length: int) -> int:
        """Of the matrix products for one sequence."""
        spec, middle = self.spec, length // 2
        columns = 2 * (spec.query_width + spec.key_width) + (3 if spec.names.gate else 2) * spec.inner
        seen = sum(
            count * len(range(*kind.keys(middle, middle + 1, length))) for kind, count in self._kinds.items()
        )
        return 2 * length * (spec.layers * spec.hidden * columns + 2 * spec.query_width * seen)
