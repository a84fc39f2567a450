"""How much of a checkpoint becomes resident. `transformers` maps the file, and uses its pages in place."""

import math
import mmap
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

from memfit.memory.meter import process_bytes
from memfit.memory.sizes import KIB, MIB
from memfit.models.weights import Weights
from memfit.tracing.job import STEPS
from memfit.tracing.trace import Trace, Weight

# Touching a byte maps its neighbours too: 64 KiB of them, or up to 2 MiB if the page cache holds the
# file in large pieces, as it may after a download or a copy.
_SMALLEST_SPAN, _LARGEST_SPAN = 64 * KIB, 2 * MIB
_FEWEST_SAMPLES, _MOST_SAMPLES = 48, 256
_DTYPES = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}


@dataclass(frozen=True)
class Checkpoint:
    dtype: str
    spans: Sequence[int] = (_SMALLEST_SPAN,)  # what one touch maps, at sampled places

    def _converts(self, weight: Weight) -> bool:
        other_dtype = weight.dtype != self.dtype and weight.dtype in _DTYPES.values()
        return weight.stored and (other_dtype or weight.rearranged)

    def _read_bytes(self, trace: Trace) -> int:
        """To convert a tensor is to read it, and the file stays mapped until the last one is done."""
        item_bytes = 4 if self.dtype == "float32" else 2
        return sum(weight.elements * item_bytes for weight in filter(self._converts, trace.weights))

    def loading_bytes(self, trace: Trace) -> int:
        """Both copies of what is converted."""
        converted = filter(self._converts, trace.weights)
        return self._read_bytes(trace) + sum(weight.size_bytes for weight in converted)

    def resident_bytes(self, trace: Trace, requests: int = 1, *, at_most: bool = False) -> int:
        """The weights while the job runs: on average, or however the file is cached."""
        total = 0.0
        for weight in trace.weights:
            if weight.used_whole or not weight.stored or self._converts(weight):
                total += weight.size_bytes
            elif weight.lookups:
                touches, row_bytes = STEPS * requests * weight.lookups, weight.size_bytes / weight.rows
                hits = [touches * (span + row_bytes) / weight.size_bytes for span in self.spans]
                most = min(weight.size_bytes, touches * 2 * _LARGEST_SPAN)
                total += most if at_most else weight.size_bytes * fmean(1 - math.exp(-hit) for hit in hits)
            elif at_most:
                total += weight.size_bytes
        if any(weight.stored and not self._converts(weight) for weight in trace.weights):
            # One tensor that needs no converting keeps the whole file mapped, with all that was read.
            total += self._read_bytes(trace)
        return int(total)


def inspect_checkpoint(paths: Sequence[Path], stated_dtype: str) -> Checkpoint:
    """From the files, if they are on this machine; else from what the config says."""
    if not paths:
        return Checkpoint(stated_dtype if stated_dtype in _DTYPES.values() else "float32")
    weights = Weights(paths)
    try:
        largest = weights.largest()
        with mmap.mmap(largest.file.fileno(), 0, access=mmap.ACCESS_READ) as mapped:
            # One in each large piece if possible: the cache keeps what we touch, so a few would mislead.
            count = min(max(largest.size_bytes // _LARGEST_SPAN, _FEWEST_SAMPLES), _MOST_SAMPLES)
            places = [
                largest.offset + (2 * at + 1) * largest.size_bytes // (2 * count) for at in range(count)
            ]
            return Checkpoint(_DTYPES.get(largest.dtype, "float32"), [_span(mapped, at) for at in places])
    finally:
        weights.close()


def _span(mapped: mmap.mmap, place: int) -> int:
    before = process_bytes("RssFile")
    mapped[place]
    grown = process_bytes("RssFile") - before
    mapped.madvise(mmap.MADV_DONTNEED)
    return min(max(grown, _SMALLEST_SPAN), _LARGEST_SPAN)
