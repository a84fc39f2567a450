"""Adam over one flat array, with a running average of the weights."""

import math
from functools import partial

import numpy as np

from memfit.memory.buffers import allocate
from memfit.models.weights import Floats
from memfit.runtime.tagger.blas import one_blas_thread
from memfit.runtime.tagger.network import Share

_FIRST, _SECOND, _EPSILON = 0.9, 0.99, 1e-8
_LARGEST_NORM = 5.0
# The average weighs step t by about t^8, so it spans the last tenth of the run so far, however long that is.
_AVERAGE_POWER = 8
_BLOCK = 1 << 15  # all of a block's passes stay in the core's own cache
# The moments of a weight that gets no gradient would decay into subnormal floats, which are slow.
_TRACE = 1e-15


class Adam:
    def __init__(self, weights: Floats, average: Floats, share: Share) -> None:
        self._weights, self._average, self._share = weights, average, share
        self.first, self.second = allocate(len(weights)), allocate(len(weights))

    @one_blas_thread()
    def update(self, gradient: Floats, scale: float, step: int, rate: float) -> None:
        """`gradient` counts `scale` times, and is overwritten. Steps count from 0."""
        norm = scale * math.sqrt(np.dot(gradient, gradient))
        scale *= _LARGEST_NORM / max(norm, _LARGEST_NORM)
        # The moments are kept as plain decayed sums, and all their constant factors are applied here.
        spread = math.sqrt((1 - _SECOND) / (1 - _SECOND ** (step + 1)))
        rate *= (1 - _FIRST) / (1 - _FIRST ** (step + 1)) / spread
        pull = (_AVERAGE_POWER + 1) / (step + _AVERAGE_POWER + 1)

        def run(starts: range) -> None:
            for start in starts:
                block = slice(start, start + _BLOCK)
                work, first, second = gradient[block], self.first[block], self.second[block]
                weights, average = self._weights[block], self._average[block]
                work *= scale
                work += _TRACE
                first *= _FIRST
                first += work
                second *= _SECOND
                second += np.square(work, out=work)
                np.sqrt(second, out=work)
                work += _EPSILON / spread
                np.divide(first, work, out=work)
                work *= rate
                weights -= work
                np.subtract(weights, average, out=work)
                work *= pull
                average += work

        starts = range(0, len(gradient), _BLOCK)
        self._share([partial(run, starts[: len(starts) // 2]), partial(run, starts[len(starts) // 2 :])])
