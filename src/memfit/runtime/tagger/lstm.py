"""The recurrence of an LSTM, in both directions.

States are [row, direction, unit]. Gates are [direction, row, gate and unit], as the products take them.
"""

from collections.abc import Callable, Sequence

from memfit.job.thread_pool import Call
from memfit.memory.buffers import Scratch
from memfit.models.weights import Floats
from memfit.runtime.kernels import LearningProgram, recurrence_floats
from memfit.runtime.tagger.packing import Packing

Share = Callable[[Sequence[Call]], None]  # runs calls that do not depend on each other


class Recurrence:
    """`inputs` are the inputs' share of the gates, and are overwritten."""

    def __init__(
        self, packing: Packing, inputs: Floats, weight: Floats, bias: Floats, scratch: Scratch, share: Share
    ) -> None:
        self._packing, self._gates, self._weight, self._bias = packing, inputs, weight, bias
        self._scratch, self._share = scratch, share
        width = weight.shape[1]
        self.states = scratch.take(packing.words, 2, width)
        self._cells = scratch.take(2, packing.words, width)
        self._rooms = scratch.take(2, recurrence_floats(width))
        self._run(self.states, backwards=False)

    def backward(self, d_states: Floats) -> Floats:
        """The gradient of `inputs`. `d_states` is overwritten."""
        self._run(d_states, backwards=True)
        return self._gates

    def earlier_states(self) -> Floats:
        """What the weight multiplied, for each row after the first step: [direction, unit, row]."""
        return self._scratch.gather(self.states, self._packing.previous).transpose(1, 2, 0)

    def _run(self, states: Floats, backwards: bool) -> None:
        programs = [LearningProgram(), LearningProgram()]
        for way, program in enumerate(programs):
            program.recur(
                self._packing.starts,
                self._gates[way],
                self._weight[way],
                self._bias[way, 0],
                self._cells[way],
                states[:, way],
                self._rooms[way],
                backwards,
            )
        self._share([program.run for program in programs])
