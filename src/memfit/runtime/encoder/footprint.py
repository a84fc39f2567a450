"""The encoder's buffers and arithmetic, as numbers. The backend allocates by these same figures."""

from collections import Counter
from dataclasses import dataclass
from functools import cached_property

from memfit.memory.sizes import KIB, MIB
from memfit.models.families.spec import AttentionSpec, EncoderSpec

# Rows in one matrix product. At 512, products on unpacked weights are within 5% of their best rate.
TILE_TOKENS = 512
PADDING_FLOATS = 16
SPREAD_OVER = 32  # neighbouring channels
CONVERTED_AT_ONCE = 1 << 16  # weights, to int8

# Queries scored at once. With fewer, laying out the keys again costs more; with more, so do the scores that
# a mask then hides.
_QUERIES, _CAUSAL_QUERIES, _LOCAL_QUERIES = 256, 128, 64
_LONG_SCORES = 1 << 21  # of one head, over a long text

# What no buffer of ours accounts for: the runtime's code and kernel tables, paged in at first use; one
# layer's sessions; a thread's stack, on which the runtime lays out blocks of matrices, and its
# small arrays. `benchmarks/budgets.py` shows how far plans are from measured peaks.
_RUNTIME_BYTES, _INT8_RUNTIME_BYTES = 14 * MIB, 2 * MIB
_SESSION_BYTES, _INT8_SESSION_BYTES = 448 * KIB, 256 * KIB
_THREAD_BYTES, _INT8_THREAD_BYTES = 768 * KIB, 512 * KIB + 10 * CONVERTED_AT_ONCE
_ALIGNING_FLOATS = 16 * 12  # lost between the parts of a scratch buffer


def row_stride(width: int) -> int:
    """Of the rows that enter a float32 product, and so of its weights' rows; the rest of each is zeros.

    The kernel reads a dozen rows side by side. If they lie a multiple of 4 KiB apart, they all want one set
    of the L1 cache, and the product takes a quarter longer.
    """
    return width if width % 1024 else width + PADDING_FLOATS


def spread_sources(spec: EncoderSpec) -> frozenset[str]:
    """The values whose outliers are spread before they go to int8. Families with a gate have large ones."""
    widths = {"input": spec.hidden, "activated": spec.inner} if spec.names.gate else {}
    return frozenset(name for name, width in widths.items() if width % SPREAD_OVER == 0)


def is_by_head(kind: AttentionSpec, length: int) -> bool:
    """Whether a query sees so many keys that they are scored a head at a time."""
    local = kind.before is not None and kind.after is not None
    return length > TILE_TOKENS and not (local and (kind.before or 0) + (kind.after or 0) <= TILE_TOKENS)


def queries_at_once(spec: EncoderSpec, kind: AttentionSpec, length: int) -> int:
    """It depends on the text alone, so that its sums are made in one order whatever its batch-mates."""
    if is_by_head(kind, length):
        rows = min(_QUERIES, max(_LOCAL_QUERIES, _LONG_SCORES // length))
        return max(1, rows * spec.key_heads // spec.heads)
    if kind.before is not None:
        return _LOCAL_QUERIES
    return _QUERIES if kind.after is None else _CAUSAL_QUERIES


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

    def long_tokens(self, threads: int, wave_tokens: int) -> int:
        """Texts longer than a tile are shared among the threads, this many tokens of them at a time."""
        if self.max_length <= TILE_TOKENS:
            return 0
        return max(self.max_length, min(wave_tokens, 4 * threads * TILE_TOKENS))

    @cached_property
    def layer_floats(self) -> int:
        floats = 0
        for tensor in self.spec.layer_tensors(1).values():
            rows, *columns = tensor.shape
            if not columns:
                floats += aligned(rows)
            elif self.int8:
                floats += aligned(-(-rows * columns[0] // 4)) + aligned(rows)
            else:
                floats += aligned(rows * row_stride(columns[0]))
        return floats

    @cached_property
    def scratch_floats(self) -> int:
        """One thread's: the queries, then room that the steps of a layer use in turn."""
        spec, rows = self.spec, TILE_TOKENS
        turning = spec.query_width if spec.attention[0].rotary else 0
        projecting = rows * (spec.hidden + turning + self._copy_floats(spec.hidden))
        projecting += rows * spec.hidden * (self.int8 and "input" in spread_sources(spec))
        scoring = rows * spec.query_width + max(map(self.score_floats, set(spec.attention)))
        feeding = 2 * spec.hidden + (3 if spec.names.gate else 2) * spec.inner
        feeding += PADDING_FLOATS + max(map(self._copy_floats, (spec.hidden, spec.query_width)))
        attending = 2 * rows * spec.key_width + max(projecting, scoring)
        return rows * spec.query_width + max(attending, rows * feeding) + _ALIGNING_FLOATS

    def _copy_floats(self, width: int) -> int:
        """Of a row as a product takes it, where that is not the row itself: its bytes, or padded."""
        if self.int8:
            return -(-width // 4) + 1
        return row_stride(width) if row_stride(width) > width else 0

    def score_floats(self, kind: AttentionSpec) -> int:
        spec, longest = self.spec, self.max_length
        # A tile's texts have as many keys as queries, and at most a tile of them in all.
        short = spec.heads * TILE_TOKENS * min(queries_at_once(spec, kind, 1), longest)
        if longest <= TILE_TOKENS:
            return short
        group = spec.heads // spec.key_heads
        if is_by_head(kind, longest):
            usual = min(_LONG_SCORES, _QUERIES * longest)
            return max(short, usual, max(_LOCAL_QUERIES, group) * longest)
        keys = _LOCAL_QUERIES + (kind.before or 0) + (kind.after or 0)
        return max(short, spec.heads * _LOCAL_QUERIES * keys)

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


def aligned(floats: int) -> int:
    """Rounded up to whole cache lines."""
    return -(-floats // 16) * 16
