"""How much torch's caching allocator reserves on a GPU for a trace. Not yet checked on one."""

from itertools import chain

from memfit.memory.sizes import MIB, round_up
from memfit.runtime.torch.tracing.holes import Holes
from memfit.runtime.torch.tracing.job import STEPS
from memfit.runtime.torch.tracing.trace import Allocation, Trace

# The context, the kernels loaded into it and cuBLAS's workspace; and, on the host, what the driver and
# CUDA's libraries add to a process. Both depend on the card and the versions. They are round, high figures.
CONTEXT_BYTES = 700 * MIB
HOST_LIBRARY_BYTES = 1024 * MIB

# The sizes in c10/cuda/CUDACachingAllocator.cpp.
_GRAIN, _SMALL, _SMALL_SEGMENT, _MEDIUM, _MEDIUM_SEGMENT = 512, MIB, 2 * MIB, 10 * MIB, 20 * MIB


def reserved_bytes(trace: Trace) -> int:
    """With the weights. The allocator keeps every segment, so the end is also the peak."""
    pools = {True: Holes(), False: Holes()}  # small blocks have segments of their own
    places: dict[Allocation, tuple[int, int]] = {}
    reserved = segments = 0
    weights = ((Allocation(weight.size_bytes), True) for weight in trace.weights)
    for block, taken in chain(weights, trace.repeated(STEPS)):
        size = round_up(block.size_bytes, _GRAIN)
        small = size <= _SMALL
        if not size:
            continue
        if not taken:
            pools[small].give(*places.pop(block))
            continue
        if not (hole := pools[small].take(size)):
            segment = (
                _SMALL_SEGMENT if small else _MEDIUM_SEGMENT if size < _MEDIUM else round_up(size, 2 * MIB)
            )
            start = reserved + segments  # a byte apart, since segments never join
            hole, reserved, segments = (start, start + segment), reserved + segment, segments + 1
        start, end = hole
        if small or end - start - size > _SMALL:  # a smaller remainder stays with the block
            pools[small].give(start + size, end)
            end = start + size
        places[block] = start, end
    return reserved
