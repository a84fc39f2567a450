"""How much of a checkpoint becomes resident. Pure arithmetic.

`transformers` maps each file. It uses a tensor's pages in place, unless it must convert or rearrange it.
"""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean

from memfit.memory.sizes import KIB, MIB
from memfit.runtime.torch.tracing.job import STEPS
from memfit.runtime.torch.tracing.trace import Trace, Weight

# Touching a byte maps its neighbours too: 64 KiB of them, or up to 2 MiB if the page cache holds the
# file in large pieces, as it may after a download or a copy.
SMALLEST_SPAN, LARGEST_SPAN = 64 * KIB, 2 * MIB
STORED_AS = {"float64": "F64", "float32": "F32", "float16": "F16", "bfloat16": "BF16", "int64": "I64"}


def stored_bytes(dtype: str, elements: int) -> int:
    """The name of each dtype of safetensors but BOOL gives its bits."""
    bits = re.search(r"\d+", dtype)
    return elements * (int(bits[0]) if bits else 8) // 8


@dataclass(frozen=True, slots=True)
class TensorOrigin:
    """How a checkpoint holds one of a model's tensors."""

    dtype: str | None  # None if it is unknown, and so whichever costs the most
    file: str = ""
    rearranged: bool = False  # in pieces or in another order, as a layer's experts are
    compared: bool = False  # with one that the config ties it to, which may read the whole of both
    copies: int = 1  # equal ones, which are all loaded and then tied

    def is_converted(self, weight: Weight) -> bool:
        return self.dtype is None or self.dtype != STORED_AS.get(weight.dtype)

    def is_copied(self, weight: Weight) -> bool:
        return self.rearranged or self.is_converted(weight)

    def file_bytes(self, weight: Weight) -> int:
        dtype = self.dtype or ("F16" if weight.dtype == "float32" and not self.rearranged else "F32")
        return self.copies * stored_bytes(dtype, weight.elements)


@dataclass(frozen=True)
class Checkpoint:
    sources: Mapping[str, TensorOrigin]  # by the model's names; a tensor that has none is made afresh
    untied: frozenset[str] = frozenset()  # tensors that the config ties, and that are loaded on their own
    unused: Sequence[tuple[str, int]] = ()  # the file and the size of each run of tensors that is not loaded
    spans: Sequence[int] = (SMALLEST_SPAN,)  # what one touch maps, at sampled places
    is_mapped: bool = True  # a pickle of the older form is read whole, and what is not used is then freed

    def _stored(self, trace: Trace) -> Iterator[tuple[Weight, TensorOrigin]]:
        return ((each, self.sources[each.name]) for each in trace.weights if each.name in self.sources)

    def _made_bytes(self, trace: Trace) -> int:
        return sum(weight.size_bytes for weight in trace.weights if weight.name not in self.sources)

    def _beside_bytes(self, files: set[str], at_most: bool) -> int:
        """Of the tensors that are not loaded, what is mapped with their neighbours."""
        reach = 2 * LARGEST_SPAN if at_most else int(fmean(self.spans))
        return sum(min(size_bytes, reach) for file, size_bytes in self.unused if file in files)

    def _pieces_bytes(self, trace: Trace) -> int:
        """What rearranging may leave in the heap: every converted piece, and the stacks of one tensor's."""
        joined = [(weight, source) for weight, source in self._stored(trace) if source.rearranged]
        converted = sum(weight.size_bytes for weight, source in joined if source.is_converted(weight))
        return converted + max((weight.size_bytes for weight, _ in joined), default=0)

    def loading_bytes(self, trace: Trace, *, at_most: bool = False) -> int:
        """To copy a tensor is to read it, and every file stays mapped until the last one is done."""
        total = self._made_bytes(trace) + self._pieces_bytes(trace) * at_most
        for weight, source in self._stored(trace):
            if source.is_copied(weight):
                total += source.file_bytes(weight) + source.copies * weight.size_bytes
            elif source.copies > 1 or (source.compared and at_most) or not self.is_mapped:
                total += source.file_bytes(weight)
        if not self.is_mapped:
            return total + sum(size_bytes for _, size_bytes in self.unused)
        return total + self._beside_bytes({file for file, _ in self.unused}, at_most)

    def resident_bytes(self, trace: Trace, requests: int = 1, *, at_most: bool = False) -> int:
        """The weights while the job runs: on average, or however the files are cached."""
        if not self.is_mapped:
            # What was freed lies between tensors that stay, where the allocator may keep it.
            return (
                self.loading_bytes(trace, at_most=True)
                if at_most
                else sum(one.size_bytes for one in trace.weights)
            )
        # One tensor that is used in place keeps its whole file mapped, with all that was read of it.
        mapped = {
            source.file
            for weight, source in self._stored(trace)
            if source.dtype is None or not source.is_copied(weight)
        }
        total = self._made_bytes(trace) + self._beside_bytes(mapped, at_most)
        total += self._pieces_bytes(trace) * at_most
        for weight, source in self._stored(trace):
            if source.is_copied(weight):
                total += weight.size_bytes + source.file_bytes(weight) * (source.file in mapped)
            elif (
                weight.used_whole
                or source.copies > 1
                or (at_most and (source.compared or not weight.lookups))
            ):
                total += source.file_bytes(weight)
            elif weight.lookups:
                total += self._touched_bytes(weight, STEPS * requests * weight.lookups, at_most)
        return total

    def whole_bytes(self, trace: Trace) -> int:
        """The most that the weights take, in a job that goes on until it has read every row."""
        return self.resident_bytes(trace, 1 << 30, at_most=True)

    def _touched_bytes(self, table: Weight, touches: int, at_most: bool) -> int:
        if at_most:
            return min(table.size_bytes, touches * 2 * LARGEST_SPAN)
        hits = [touches * (span + table.size_bytes / table.rows) / table.size_bytes for span in self.spans]
        return int(table.size_bytes * fmean(1 - math.exp(-hit) for hit in hits))
