"""What attention learns from the distance between two tokens: MPNet's bias, and DeBERTa's vectors.

DeBERTa's table is held with the nearest distances first. Resident weights keep every layer's keys and queries
of it. A streamed layer makes them again for each wave, from only the rows that its longest text uses.
"""

import numpy as np
from numpy.typing import NDArray

from memfit.memory.buffers import allocate
from memfit.models.families.spec import EncoderSpec, RelativeSpec
from memfit.models.weights import Floats, Weights
from memfit.runtime.kernels import Count, Matrix, Program

# Of MPNet's distances. transformers uses these whatever the config says.
_BUCKETS_A_SIDE, _EXACT, _FARTHEST = 16, 8, 128


def distance_bias(spec: EncoderSpec, weights: Weights, max_length: int) -> Floats:
    """A learned number for each head and each bucket of distance, by a query's position minus a key's."""
    table = weights.read("encoder.relative_attention_bias.weight", (spec.distance_buckets, spec.heads))
    offsets = np.arange(1 - max_length, max_length)
    distance = np.abs(offsets)
    # Near tokens have a bucket each; farther buckets widen by a constant factor.
    octaves = np.log2(np.maximum(distance, 1) / _EXACT) / np.log2(_FARTHEST / _EXACT)
    far = _EXACT + (octaves * (_BUCKETS_A_SIDE - _EXACT)).astype(int)
    bucket = np.where(distance < _EXACT, distance, np.minimum(far, _BUCKETS_A_SIDE - 1))
    bucket += (offsets < 0) * _BUCKETS_A_SIDE
    return np.ascontiguousarray(table.take(bucket, axis=0, mode="clip").T)


def bucket_rows(relative: RelativeSpec, distances: NDArray[np.int32]) -> NDArray[np.int32]:
    """The table's row for each position of a query minus that of a key."""
    buckets = distances
    if relative.farthest:
        exact, sizes = relative.buckets // 2, np.abs(distances)
        # Each step is rounded to float32, as in torch: a distance on the edge of a bucket follows from that.
        ratios = np.append(np.maximum(sizes, exact), relative.farthest - 1) / exact
        logs = np.log(ratios.astype(np.float32), dtype=np.float64).astype(np.float32)
        far = np.ceil(logs[:-1] / logs[-1] * np.float32(exact - 1)) + exact
        buckets = np.where(sizes <= exact, distances, far * np.sign(distances))
    rows: NDArray[np.int32] = np.clip(buckets + relative.buckets, 0, 2 * relative.buckets - 1).astype(
        np.int32
    )
    return rows


class DistanceVectors:
    """The rows of the table that texts of `max_length` use, after its norm.

    The nearest distances come first, so short texts need only the leading rows.
    """

    def __init__(self, spec: EncoderSpec, relative: RelativeSpec, weights: Weights, max_length: int) -> None:
        table = weights.require(f"{relative.table}.weight", (2 * relative.buckets, spec.hidden))
        by_distance = bucket_rows(relative, np.arange(1 - max_length, max_length, dtype=np.int32))
        used = np.flatnonzero(np.bincount(by_distance))
        used = used[np.argsort(np.abs(used - relative.buckets), kind="stable")]
        places = np.zeros(2 * relative.buckets, np.int32)
        places[used] = np.arange(len(used))
        self.rows = places[by_distance]  # of `vectors`, with the distance zero in the middle
        self.vectors = allocate(len(used) * spec.hidden).reshape(len(used), spec.hidden)
        program, count = Program(), Count(len(used))
        program.gather(count, Matrix.stored(table), used.astype(np.int32), self.vectors)
        if relative.norm:
            gain, bias = (
                weights.read(f"{relative.norm}.{part}", (spec.hidden,)) for part in ("weight", "bias")
            )
            program.norm(count, self.vectors, gain, bias, spec.norm_epsilon, self.vectors)
        program.run()

    def needed(self, length: int) -> int:
        """How many of the leading vectors a text of this length uses."""
        middle = len(self.rows) // 2
        return int(self.rows[middle - length + 1 : middle + length].max()) + 1
