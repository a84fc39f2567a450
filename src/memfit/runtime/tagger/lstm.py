"""The recurrence of an LSTM, both directions at once.

The gates are input, forget, output and candidate. A gate is (1 + tanh) / 2, which is a sigmoid of twice
its input, so that one call of `tanh` serves all four.

States are [row, direction, unit], and each gate is laid out like them. A step's rows are then contiguous,
which halves what numpy takes for a call. The products outside take [direction, row, gate and unit].
"""

import numpy as np

from memfit.memory.buffers import Scratch
from memfit.models.weights import Floats
from memfit.runtime.tagger.packing import Packing

_HALF = np.array(0.5, np.float32)


class Recurrence:
    """`inputs` are the inputs' share of the gates, and are overwritten."""

    def __init__(
        self, packing: Packing, inputs: Floats, weight: Floats, bias: Floats, scratch: Scratch
    ) -> None:
        self._packing, self._inputs, self._weight, self._scratch = packing, inputs, weight, scratch
        width = weight.shape[1]
        self._gates = gates = scratch.take(4, packing.words, 2, width)
        np.add(_by_gate(inputs), _by_gate(bias), out=gates)
        self.states, self._cells, self._squashed = scratch.take(3, packing.words, 2, width)
        states, cells, squashed = self.states, self._cells, self._squashed
        carried, weights = inputs.reshape(gates.shape), _by_gate(weight).swapaxes(1, 2)
        factors, products = states.swapaxes(0, 1), carried.swapaxes(1, 2)
        entering, keeping, showing, candidate = gates
        before = 0
        for start, end in packing.steps:
            now, count = slice(start, end), end - start
            step, cell, spare = gates[:, now], cells[now], squashed[now]
            if start:
                np.matmul(factors[:, before : before + count], weights, out=products[:, :, :count])
                step += carried[:, :count]
            shares = np.tanh(step, out=step)[:3]
            shares *= _HALF
            shares += _HALF
            np.multiply(entering[now], candidate[now], out=cell)
            if start:
                cell += np.multiply(keeping[now], cells[before : before + count], out=spare)
            np.multiply(np.tanh(cell, out=spare), showing[now], out=states[now])
            before = start

    def backward(self, d_states: Floats) -> Floats:
        """The gradient of `inputs`. `d_states` is overwritten."""
        packing, gates, scratch, width = self._packing, self._gates, self._scratch, self._weight.shape[1]
        entering, keeping, showing, candidate = gates
        # All that does not depend on the later steps is worked out at once, outside the loop.
        d_entering, d_keeping, d_showing, d_candidate = slopes = scratch.take(*gates.shape)
        for share, slope in zip(gates[:3], slopes, strict=False):
            np.subtract(1, share, out=slope)
            slope *= share
            slope *= 2
        d_entering *= candidate
        d_showing *= self._squashed
        d_keeping[: packing.sentences] = 0
        d_keeping[packing.sentences :] *= scratch.gather(self._cells, packing.previous)
        np.subtract(1, np.square(candidate, out=d_candidate), out=d_candidate)
        d_candidate *= entering
        d_cells = np.subtract(1, np.square(self._squashed, out=self._squashed), out=self._squashed)
        d_cells *= showing

        turned = scratch.take(2, 4 * width, width)
        turned[:] = self._weight.swapaxes(1, 2)
        spare, d_inputs = scratch.take(packing.sentences, 2, width), self._inputs
        products, d_gates = spare.swapaxes(0, 1), _by_gate(d_inputs)
        later = slice(0, 0)
        for start, end in reversed(packing.steps):
            now, going_on = slice(start, end), later.stop - later.start
            d_state, d_cell, room = d_states[now], d_cells[now], spare[:going_on]
            if going_on:
                np.matmul(d_inputs[:, later], turned, out=products[:, :going_on])
                d_state[:going_on] += room
            d_cell *= d_state
            if going_on:
                d_cell[:going_on] += np.multiply(d_cells[later], keeping[later], out=room)
            for slope, factor in zip(slopes[:, now], (d_cell, d_cell, d_state, d_cell), strict=True):
                slope *= factor
            d_gates[:, now] = slopes[:, now]
            later = now
        return d_inputs

    def earlier_states(self) -> Floats:
        """What the weight multiplied, for each row after the first step: [direction, unit, row]."""
        return self._scratch.gather(self.states, self._packing.previous).transpose(1, 2, 0)


def _by_gate(values: Floats) -> Floats:
    """A view of [direction, row, gate and unit] as [gate, row, direction, unit]."""
    return values.reshape(*values.shape[:2], 4, -1).transpose(2, 1, 0, 3)
