"""The recurrence of an LSTM, both directions at once. Arrays are [direction, row, ...].

The gates are input, forget, output and candidate. A gate is (1 + tanh) / 2, which is a sigmoid of twice
its input, so that one call of `tanh` serves all four.
"""

import numpy as np

from memfit.backends.tagger.packing import Packing, Scratch, gather
from memfit.models.weights import Floats


class Recurrence:
    """`gates` come in as the inputs' share of them, and are overwritten."""

    def __init__(self, packing: Packing, gates: Floats, weight: Floats, scratch: Scratch) -> None:
        self._packing, self._gates, self._weight, self._scratch = packing, gates, weight, scratch
        width = weight.shape[1]
        self.states, self._cells, self._squashed = scratch.take(3, 2, packing.words, width)
        states, cells, squashed = self.states, self._cells, self._squashed
        carried = scratch.take(2, packing.sentences, 4 * width)
        entering, keeping, showing, candidate = _split(gates)
        before = 0
        for start, end in packing.steps:
            now, earlier = slice(start, end), slice(before, before + end - start)
            step = gates[:, now]
            if start:
                step += np.matmul(states[:, earlier], weight, out=carried[:, : end - start])
            np.tanh(step, out=step)
            shares = step[..., : 3 * width]
            shares *= 0.5
            shares += 0.5
            cell, spare = cells[:, now], squashed[:, now]
            np.multiply(entering[:, now], candidate[:, now], out=cell)
            if start:
                cell += np.multiply(keeping[:, now], cells[:, earlier], out=spare)
            np.multiply(np.tanh(cell, out=spare), showing[:, now], out=states[:, now])
            before = start

    def backward(self, d_states: Floats) -> Floats:
        """The gradient of the gates' inputs. `d_states` is overwritten."""
        packing, gates, width = self._packing, self._gates, self._weight.shape[1]
        entering, keeping, showing, candidate = _split(gates)
        # All that does not depend on the later steps is worked out at once, outside the loop.
        slopes = self._scratch.take(*gates.shape)
        d_entering, d_keeping, d_showing, d_candidate = _split(slopes)
        shares, of_shares = gates[..., : 3 * width], slopes[..., : 3 * width]
        np.subtract(1, shares, out=of_shares)
        of_shares *= shares
        of_shares *= 2
        d_entering *= candidate
        d_showing *= self._squashed
        d_keeping[:, : packing.sentences] = 0
        d_keeping[:, packing.sentences :] *= self._before(self._cells)
        np.subtract(1, np.square(candidate, out=d_candidate), out=d_candidate)
        d_candidate *= entering
        d_cells = np.subtract(1, np.square(self._squashed, out=self._squashed), out=self._squashed)
        d_cells *= showing

        turned = self._scratch.take(2, 4 * width, width)
        turned[:] = self._weight.swapaxes(1, 2)
        spare = self._scratch.take(2, packing.sentences, width)
        inner = slopes.reshape(2, -1, 4, width)[:, :, :2]
        later = slice(0, 0)
        for start, end in reversed(packing.steps):
            now, going_on = slice(start, end), later.stop - later.start
            d_state, d_cell, room = d_states[:, now], d_cells[:, now], spare[:, :going_on]
            if going_on:
                d_state[:, :going_on] += np.matmul(slopes[:, later], turned, out=room)
            d_cell *= d_state
            if going_on:
                d_cell[:, :going_on] += np.multiply(d_cells[:, later], keeping[:, later], out=room)
            inner[:, now] *= d_cell[:, :, None]
            d_showing[:, now] *= d_state
            d_candidate[:, now] *= d_cell
            later = now
        return slopes

    def earlier_states(self) -> Floats:
        """What the weight multiplied, for each row after the first step."""
        return self._before(self.states)

    def _before(self, values: Floats) -> Floats:
        previous = self._packing.previous
        out = self._scratch.take(2, len(previous), values.shape[2])
        for direction in range(2):
            gather(values[direction], previous, out[direction])
        return out


def _split(gates: Floats) -> list[Floats]:
    return np.split(gates, 4, axis=2)
