"""Adam over one flat array, with a running average of the weights."""

import math

import numpy as np

from memfit.memory.buffers import allocate
from memfit.models.weights import Floats
from memfit.runtime.kernels import AdamRates, LearningProgram
from memfit.runtime.tagger.blas import one_blas_thread

_FIRST, _SECOND, _EPSILON = 0.9, 0.99, 1e-8
_LARGEST_NORM = 5.0
# The average weighs step t by about t^8, so it spans the last tenth of the run so far, however long that is.
_AVERAGE_POWER = 8
# The moments of a weight that gets no gradient would decay into subnormal floats, which are slow.
_TRACE = 1e-15


class Adam:
    def __init__(self, weights: Floats, average: Floats) -> None:
        self._weights, self._average = weights, average
        self.first, self.second = allocate(len(weights)), allocate(len(weights))

    @one_blas_thread()
    def update(self, gradient: Floats, scale: float, step: int, rate: float) -> None:
        """`gradient` counts `scale` times. Steps count from 0."""
        norm = scale * math.sqrt(np.dot(gradient, gradient))
        scale *= _LARGEST_NORM / max(norm, _LARGEST_NORM)
        # The moments are kept as plain decayed sums, and all their constant factors are applied here.
        spread = math.sqrt((1 - _SECOND) / (1 - _SECOND ** (step + 1)))
        rate *= (1 - _FIRST) / (1 - _FIRST ** (step + 1)) / spread
        pull = (_AVERAGE_POWER + 1) / (step + _AVERAGE_POWER + 1)
        rates = AdamRates(scale, _TRACE, _FIRST, _SECOND, _EPSILON / spread, rate, pull)
        program = LearningProgram()
        program.adam(rates, gradient, self.first, self.second, self._weights, self._average)
        program.run()
