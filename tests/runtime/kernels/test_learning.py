"""The LSTM's recurrence and Adam, against float64."""

import numpy as np
import pytest
import torch

from memfit.runtime.kernels import AdamRates, LearningProgram, recurrence_floats
from memfit.runtime.tagger.packing import Packing
from support.kernels import Frame, assert_near, assert_same_bits, run


def recurrence(packing, sums, weight, bias, d_states):
    """The states, and the gradient of the sums."""
    gates, room = Frame(sums), np.full(recurrence_floats(len(weight)), np.nan, np.float32)
    cells, states = (Frame(np.full(d_states.shape, np.nan)) for _ in range(2))
    for rows, backwards in ((states, False), (Frame(d_states), True)):
        program = LearningProgram()
        program.recur(packing.starts, gates.inside, weight, bias, cells.inside, rows.inside, room, backwards)
        run(program)
    cells.result()
    return states.result(), gates.result()


def sentence_states(sums, weight):
    state = cell = torch.zeros(len(weight), dtype=torch.float64)
    for word in sums:
        entering, keeping, showing, candidate = (word + state @ weight).chunk(4)
        cell = (2 * entering).sigmoid() * candidate.tanh() + (2 * keeping).sigmoid() * cell
        yield (state := (2 * showing).sigmoid() * cell.tanh())


def test_a_recurrence_and_its_gradients(draw):
    shapes = [(1, [1]), (128, [3, 9, 3]), (33, [2] * 29)]
    shapes += [(draw.size(70), [draw.size(9) for _ in range(draw.size(15))]) for _ in draw.cases(8)]
    for width, lengths in shapes:
        packing = Packing(lengths)
        sums = draw.floats(packing.words, 4 * width) * draw.one_of([1, 1, 100])
        weight, bias = draw.floats(width, 4 * width) / (2 * width) ** 0.5, draw.floats(4 * width)
        d_states = draw.floats(packing.words, width)
        got = recurrence(packing, sums[packing.order], draw.placed(weight), bias, d_states[packing.order])

        twin, matrix = (
            torch.tensor(sums.astype(float) + bias, requires_grad=True),
            torch.tensor(weight).double(),
        )
        wanted = torch.stack([row for words in twin.split(lengths) for row in sentence_states(words, matrix)])
        wanted.backward(torch.tensor(d_states).double())
        assert_near(got[0][packing.rows], wanted.detach().numpy(), 1e-5, (width, lengths))
        assert_near(got[1][packing.rows], twin.grad.numpy(), 1e-4, (width, lengths))

        first = slice(lengths[0])
        alone = recurrence(Packing(lengths[:1]), sums[first], weight, bias, d_states[first])
        for among, own in zip(got, alone, strict=True):
            assert_same_bits(among[packing.rows][first], own, (width, lengths))


def test_adam(draw):
    rates = AdamRates(
        scale=0.3, trace=0.01, first_decay=0.9, second_decay=0.8, epsilon=0.1, rate=0.5, pull=0.2
    )
    for count in [1, 17, 2**15, 2**15 + 3, *(draw.size(500) for _ in draw.cases(5))]:
        gradient, first, second, weights, average = arrays = [draw.floats(count) for _ in range(5)]
        np.abs(second, out=second)
        used = 0.3 * gradient.astype(float) + 0.01
        moments = 0.9 * first + used, 0.8 * second + used**2
        stepped = weights - 0.5 * moments[0] / (np.sqrt(moments[1]) + 0.1)
        wanted = gradient.copy(), *moments, stepped, 0.8 * average + 0.2 * stepped
        program = LearningProgram()
        program.adam(rates, *arrays)
        run(program, threads=2)
        assert_near(np.stack(arrays), np.stack(wanted), 1e-5, count)


@pytest.mark.parametrize("starts", [[0], [0, 2, 3], [1, 3, 4], [0, 1, 4], [0, 4, 4], [0, 5, 4]])
def test_positions_that_do_not_fit_the_rows_are_refused(starts):
    gates, weight, cells, states = (np.zeros(shape, np.float32) for shape in ((4, 8), (2, 8), (4, 2), (4, 2)))
    operands = gates, weight, weight[0], cells, states, np.zeros(recurrence_floats(2), np.float32)
    LearningProgram().recur(np.array([0, 3, 4], np.int32), *operands)
    with pytest.raises(ValueError, match="the kernels need"):
        LearningProgram().recur(np.array(starts, np.int32), *operands)
