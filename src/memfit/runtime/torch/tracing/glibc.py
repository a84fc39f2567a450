"""How much glibc's malloc keeps resident for a trace's tensors, under its default settings.

A block above a threshold is mapped and unmapped on its own. But freeing one raises the threshold to its
size, up to 32 MiB, and smaller blocks then come from the heap, whose holes stay resident. torch asks for
aligned blocks, and aligning one leaves a sliver beside it that some small object soon occupies. While it
does, the hole cannot join its neighbours, and is just too small for another block of the same size.
Which slivers get occupied differs from run to run, so the trace is replayed under several seeds.
"""

import heapq
import random
from collections.abc import Iterable

from memfit.memory.sizes import KIB, MIB
from memfit.runtime.torch.tracing.holes import Holes
from memfit.runtime.torch.tracing.job import STEPS
from memfit.runtime.torch.tracing.trace import Allocation, Event, Trace

_FIRST_THRESHOLD, _LAST_THRESHOLD = 128 * KIB, 32 * MIB
_SLIVER_BYTES = 96
# The share of freed blocks whose sliver is occupied, and for how many later events on average: longer
# in training, where autograd's graph lives on. Fitted on the first group of `benchmarks/estimate_cases.py`.
_INFERENCE, _TRAINING = (0.4, 30), (0.5, 300)
_SEEDS = 9


def heap_peaks(trace: Trace, trains: bool = False) -> list[int]:
    """The peak in each replay, lowest first."""
    heaps = (_Heap(random.Random(seed), *(_TRAINING if trains else _INFERENCE)) for seed in range(_SEEDS))
    return sorted(heap.replay(trace.repeated(STEPS)) for heap in heaps)


class _Heap:
    def __init__(self, chance: random.Random, occupied: float, occupied_events: int) -> None:
        self._occupied, self._occupied_events = occupied, occupied_events
        self._chance, self._holes = chance, Holes()
        self._top = self._mapped = 0
        self._threshold = _FIRST_THRESHOLD
        self._starts: dict[Allocation, int] = {}
        self._slivers: list[tuple[float, int]] = []  # when each occupied one is freed, and its start

    def replay(self, events: Iterable[Event]) -> int:
        peak = 0
        for now, (block, taken) in enumerate(events):
            while self._slivers and self._slivers[0][0] <= now:
                start = heapq.heappop(self._slivers)[1]
                self._give(start, start + _SLIVER_BYTES)
            if taken:
                self._take(block)
                peak = max(peak, self._top + self._mapped)
            else:
                self._free(block, now)
        return peak

    def _take(self, block: Allocation) -> None:
        size = block.size_bytes + _SLIVER_BYTES
        if hole := self._holes.take(size):
            self._holes.give(hole[0] + size, hole[1])
            self._starts[block] = hole[0]
        elif size >= self._threshold:
            self._mapped += block.size_bytes
        else:
            self._starts[block] = self._holes.take_ending_at(self._top)
            self._top = self._starts[block] + size

    def _free(self, block: Allocation, now: int) -> None:
        if block not in self._starts:
            self._mapped -= block.size_bytes
            if self._threshold <= block.size_bytes < _LAST_THRESHOLD:
                self._threshold = block.size_bytes + 4 * KIB
            return
        start = self._starts.pop(block)
        end = start + block.size_bytes
        if self._chance.random() < self._occupied:
            heapq.heappush(self._slivers, (now + self._chance.expovariate(1 / self._occupied_events), end))
        else:
            end += _SLIVER_BYTES
        self._give(start, end)

    def _give(self, start: int, end: int) -> None:
        self._holes.give(start, end)
        last = self._holes.take_ending_at(self._top)
        if self._top - last >= 2 * self._threshold:  # the free end of the heap goes back to the kernel
            self._top = last
        else:
            self._holes.give(last, self._top)
