"""The steps of the frozen tagger: an LSTM's recurrence, forwards and backwards, and Adam."""

from typing import NamedTuple

import numpy as np

from memfit.models.weights import Floats
from memfit.runtime.kernels import library
from memfit.runtime.kernels.library import CRows
from memfit.runtime.kernels.operands import Count, address_of, require, rows_of
from memfit.runtime.kernels.program import Indices, Program

_WIDEST_PANEL = 32


class AdamRates(NamedTuple):
    scale: float  # of the gradient
    trace: float  # which is added to it
    first_decay: float  # the moments are plain decayed sums
    second_decay: float
    epsilon: float
    rate: float
    pull: float  # of the average towards the weights


def recurrence_floats(width: int) -> int:
    """The room in which one direction's weights are packed."""
    return 4 * width * -(-width // _WIDEST_PANEL) * _WIDEST_PANEL


class LearningProgram(Program):
    def recur(
        self,
        starts: Indices,
        gates: Floats,
        weight: Floats,
        bias: Floats,
        cells: Floats,
        states: Floats,
        room: Floats,
        backwards: bool = False,
    ) -> None:
        """One direction of an LSTM, over rows that `starts` cuts into positions; learning.h has the layout.

        `backwards` goes over what a run has left. `states` are then their gradients, and the gates are
        replaced by theirs.
        """
        sizes, rows, width = np.diff(starts), len(gates), len(weight)
        require(
            len(sizes)
            and starts[0] == 0
            and starts[-1] == rows
            and sizes[-1] > 0 >= np.diff(sizes).max(initial=0),
            "positions that cover the rows, and never grow",
        )
        require(room.flags.writeable, "room to write in")
        self._add(
            library.RECUR_BACK if backwards else library.RECUR,
            Count(len(sizes)),
            (starts, gates, weight, bias, cells, states, room),
            index=address_of(starts, len(starts), np.int32),
            x=rows_of(gates, rows, 4 * width, written=True),
            value=rows_of(weight, width, 4 * width),
            bias=address_of(bias, 4 * width),
            key=rows_of(cells, rows, width, written=True),
            out=rows_of(states, rows, width, written=True),
            packed=address_of(room, recurrence_floats(width)),
            width=width,
        )

    def adam(
        self,
        rates: AdamRates,
        gradient: Floats,
        first: Floats,
        second: Floats,
        weights: Floats,
        average: Floats,
    ) -> None:
        """Updates the last four."""
        count, numbers = len(gradient), np.array(rates, np.float32)
        updated = {"key": first, "value": second, "out": weights, "distances": average}
        require(all(array.flags.writeable for array in updated.values()), "vectors to write in")
        self._add(
            library.ADAM,
            Count(count),
            (numbers, gradient, *updated.values()),
            gain=address_of(numbers, len(numbers)),
            x=CRows(address_of(gradient, count)),
            **{name: CRows(address_of(array, count)) for name, array in updated.items()},
        )
