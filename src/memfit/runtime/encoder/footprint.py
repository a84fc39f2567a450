"""What an encoder costs. A batch is sized by laying it out, with no memory behind it."""

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, cached_property

from memfit.memory.buffers import Scratch, aligned
from memfit.memory.sizes import KIB, MIB
from memfit.models.families.spec import AttentionSpec, EncoderSpec
from memfit.runtime.encoder.arrays import BatchArrays, BatchShape
from memfit.runtime.kernels import attention_room_bytes, packed_floats, product_room_bytes

# What no buffer of ours accounts for: the kernels' and numpy's code, paged in at first use; a thread's stack
# and its small arrays; the objects that describe one layer, and the steps of one layer for one block; and for
# each row, the pieces of attention and the lists that they are made from. `benchmarks/budgets.py` shows how
# far plans are from measured peaks.
_RUNTIME_BYTES, _THREAD_BYTES = MIB, 384 * KIB
_LAYER_BYTES, _STEPS_BYTES, _ROW_BYTES = 16 * KIB, 24 * KIB, 256


@dataclass(frozen=True)
class EncoderCosts:
    spec: EncoderSpec
    max_length: int
    dtype: str = "float32"

    @property
    def products(self) -> str:
        """Their type. Where norms come first, nothing checks the growth of a few huge channels."""
        return "fine_int16" if self.dtype == "int16" and self.spec.pre_norm else self.dtype

    @cached_property
    def _shapes(self) -> list[tuple[int, ...]]:
        return [tensor.shape for tensor in self.spec.layer_tensors(1).values()]  # the first may lack a norm

    @cached_property
    def _entrance(self) -> list[tuple[int, int]]:
        """The outputs and inputs of the matrices that work on the embeddings. They are float32."""
        shapes = (tensor.shape for tensor in self.spec.entrance_tensors().values())
        return [(shape[0], math.prod(shape[1:])) for shape in shapes if len(shape) > 1]

    @property
    def _sides(self) -> int:
        return len(self.spec.relative.sides) if self.spec.relative else 0

    @property
    def _distance_rows(self) -> int:
        return self.spec.relative.rows(self.max_length) if self.spec.relative else 0

    @property
    def fixed_bytes(self) -> int:
        """With every layer's biases and norms, and the tables of token types and distances."""
        spec = self.spec
        vectors = sum(shape[0] for shape in self._shapes if len(shape) == 1) + 2 * spec.hidden
        distances = 2 * self.max_length * spec.heads * bool(spec.distance_buckets)
        floats = spec.layers * vectors + (spec.token_types + 4) * spec.hidden + distances
        if spec.relative:
            floats += spec.layers * self._sides * spec.query_width + self._distance_rows * spec.hidden
            floats += 2 * self.max_length
        floats += 4 * spec.hidden * len(self._entrance) + spec.token_types * max(
            0, spec.embedding_width - spec.hidden
        )
        return _RUNTIME_BYTES + spec.layers * _LAYER_BYTES + 4 * floats

    @cached_property
    def resident_bytes(self) -> int:
        floats = (
            packed_floats(shape[0], shape[1], self.products) for shape in self._shapes if len(shape) == 2
        )
        a_layer = sum(map(aligned, floats)) + self._sides * self._distance_rows * self.spec.query_width
        entrance = sum(aligned(packed_floats(*shape)) for shape in self._entrance)
        return 4 * (self.spec.layers * a_layer + entrance)

    def thread_bytes(self, streamed: bool) -> int:
        """When the weights are streamed, this has the thread's slab of them."""
        inputs = {shape[1] for shape in self._shapes if len(shape) == 2}
        products = max(product_room_bytes(width, self.products, streamed) for width in inputs)
        in_floats = [width for _, width in self._entrance] + [self.spec.hidden] * self._sides
        others = (product_room_bytes(width, "float32", streamed) for width in in_floats)
        attention = attention_room_bytes(self.spec.head_width, bool(self._sides))
        return max(products, attention, *others) + _THREAD_BYTES

    @cached_property
    def batch_floats(self) -> Callable[[BatchShape, bool], int]:
        """A plan on many cores asks for the same few shapes thousands of times."""

        @cache
        def measure(shape: BatchShape, sums: bool) -> int:
            BatchArrays(self.spec, self.products, shape, self.max_length, sums, room := Scratch())
            return room.peak_floats

        return measure

    def batch_bytes(self, shape: BatchShape, sums: bool) -> int:
        blocks = -(-shape.rows // shape.block_rows)
        steps = (self.spec.layers + 2 * blocks) * _STEPS_BYTES
        return 4 * self.batch_floats(shape, sums) + steps + shape.rows * _ROW_BYTES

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
        attention, entrance = (2 + self._sides) * spec.query_width * seen, sum(map(math.prod, self._entrance))
        return 2 * length * (spec.layers * spec.hidden * columns + attention + entrance)
