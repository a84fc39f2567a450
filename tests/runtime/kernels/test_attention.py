"""Attention, against numpy's float64. A query's bits depend on its own text alone."""

from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np

from memfit.runtime.kernels import Pieces, Program, RelativePositions
from support.kernels import Frame, assert_near, assert_same_bits, run

CAUSAL = (None, 0)


@dataclass
class Case:
    texts: list[range]  # the rows of each
    query: np.ndarray
    key: np.ndarray
    value: np.ndarray
    width: int
    reach: tuple = (None, None)
    distances: np.ndarray | None = None
    key_bias: np.ndarray | None = None
    relative: RelativePositions | None = None

    def __str__(self):
        biases = self.distances is not None, self.key_bias is not None, self.relative is not None
        return str((self.texts, self.query.shape, self.key.shape, self.width, self.reach, biases))

    def attend(self, attending=None, query=None, threads=1):
        query = Frame(self.query if query is None else query)
        whole = [(rows.start, rows.step, len(rows), rows.start, range(len(rows))) for rows in self.texts]
        pieces = Pieces(len(self.key), len(query.inside), max(map(len, self.texts)))
        pieces.set(whole if attending is None else attending)
        program, rest = (
            Program(),
            (self.width**-0.5, self.reach, self.distances, self.key_bias, self.relative),
        )
        program.attend(pieces, query.inside, self.key, self.value, self.width, *rest)
        run(program, threads)
        return query.result()

    def wanted(self, rows, positions):
        """For these positions of the text that has these rows."""
        query, key, value = (
            array[rows].astype(float).reshape(len(rows), -1, self.width).swapaxes(0, 1)
            for array in (self.query, self.key, self.value)
        )
        key, value = (array.repeat(len(query) // len(key), axis=0) for array in (key, value))
        scores = query[:, positions] @ key.swapaxes(1, 2) * self.width**-0.5
        back = np.subtract.outer(positions, range(len(rows)))
        if self.relative:
            chosen = self.relative.rows[len(self.relative.rows) // 2 + back][None]
            if (table := self.relative.keys) is not None:
                by_row = query[:, positions] @ self._by_head(table)
                scores += np.take_along_axis(by_row, chosen, 2)
            if (table := self.relative.queries) is not None:
                scores += np.take_along_axis((key @ self._by_head(table)).swapaxes(1, 2), chosen, 1)
        if self.distances is not None:
            scores += self.distances[:, self.distances.shape[1] // 2 + back]
        if self.key_bias is not None:
            scores += self.key_bias[rows]
        before, after = (np.inf if tokens is None else tokens for tokens in self.reach)
        scores[:, (back > before) | (-back > after)] = -np.inf
        shares = np.exp(scores - scores.max(axis=2, keepdims=True))
        return (shares @ value / shares.sum(axis=2, keepdims=True)).swapaxes(0, 1).reshape(len(positions), -1)

    def _by_head(self, table):
        return table.astype(float).reshape(len(table), -1, self.width).transpose(1, 2, 0) * self.width**-0.5

    def check(self, allowed=5e-6):
        got, wanted = self.attend(), self.query.astype(float)  # rows of no text stay as they are
        for rows in self.texts:
            wanted[rows] = self.wanted(rows, range(len(rows)))
        assert_near(got, wanted, allowed, self)
        return got


def plain_case(draw, texts, width, heads=1, key_heads=1):
    rows = max(text[-1] for text in texts) + 1
    arrays = (draw.placed(draw.floats(rows, count * width)) for count in (heads, key_heads, key_heads))
    return Case(texts, *arrays, width)


def odd_case(draw):
    """Texts of one length are interleaved, and a row between two such groups belongs to none."""
    while True:
        texts, start = [], 0
        for _ in range(draw.size(3)):
            length, count = draw.size(600), draw.size(3)
            texts += [range(start + at, start + length * count, count) for at in range(count)]
            start += length * count + 1
        width, key_heads, group = draw.size(130), draw.size(3), draw.one_of([1, 1, 2, 3])
        work = sum((len(rows) + 16) ** 2 for rows in texts) * key_heads * group * (width + 40)
        if work < 4e7 * draw.share:
            break
    case = plain_case(draw, texts, width, key_heads * group, key_heads)
    case.reach = tuple(draw.one_of([None, None, 0, draw.size(200)]) for _ in range(2))
    distances = draw.floats(key_heads * group, 2 * max(map(len, texts)) + draw.one_of([-1, 5]))
    case.distances, case.key_bias = draw.perhaps(draw.placed(distances)), draw.perhaps(draw.floats(start - 1))
    case.relative = draw.perhaps(odd_relative(draw, case))
    return case


def odd_relative(draw, case, sides=None):
    """Any distance may have any row."""
    count, longest = draw.size(70), max(map(len, case.texts))
    rows = draw.rng.integers(count, size=2 * longest + draw.one_of([-1, 5]), dtype=np.int32)
    sides = sides or draw.one_of([["keys"], ["queries"], ["keys", "queries"]])
    tables = {side: draw.placed(draw.floats(count, case.query.shape[1]) / 2) for side in sides}
    return RelativePositions(rows, **tables)


def test_odd_shapes_reaches_and_biases(draw):
    for _ in draw.cases(50):
        odd_case(draw).check()


def test_each_reach_and_bias_over_several_blocks_of_keys(draw):
    case = plain_case(draw, [range(101)], 3, heads=2)
    for reach in [(None, None), CAUSAL, (0, None), (0, 0), (1, 1), (64, 64), (17, 0), (100, 10**12)]:
        replace(case, reach=reach).check()
    replace(case, distances=draw.floats(2, 201), reach=CAUSAL).check()
    replace(case, key_bias=draw.floats(101)).check()


def test_vectors_for_distances_over_several_pieces_and_blocks(draw):
    case = plain_case(draw, [range(290), range(290, 291), range(291, 308)], 3, heads=2, key_heads=2)
    for sides in (["keys"], ["queries"], ["keys", "queries"]):
        case.relative = odd_relative(draw, case, sides)
        whole = case.check()
    for at in (0, 289):
        assert_same_bits(case.attend([(0, 1, 290, 0, range(at, at + 1))], case.query[[at]]), whole[[at]])


def test_every_short_length_and_narrow_head(draw):
    texts = [range(length * (length - 1) // 2, length * (length + 1) // 2) for length in range(1, 19)]
    plain_case(draw, texts, 5).check()
    for width in range(1, 14):
        plain_case(draw, [range(3), range(3, 20)], width).check()


def test_the_same_bits_however_a_text_is_cut(draw):
    for _ in draw.cases(20):
        case, attending = odd_case(draw), []
        for rows in case.texts:
            cuts = sorted({0, len(rows), *draw.rng.integers(len(rows), size=3).tolist()})
            attending += [(rows.start, rows.step, len(rows), rows[a], range(a, b)) for a, b in pairwise(cuts)]
        whole = case.attend()
        assert_same_bits(case.attend(attending[::-1], threads=draw.one_of([2, 3, 7])), whole, case)
        # One text alone, with its last queries in an array of their own.
        rows = draw.one_of(case.texts)
        first, bias = (
            int(draw.rng.integers(len(rows))),
            None if case.key_bias is None else case.key_bias[rows],
        )
        alone = replace(case, key=case.key[rows], value=case.value[rows], key_bias=bias)
        got = alone.attend([(0, 1, len(rows), 0, range(first, len(rows)))], case.query[rows[first:]])
        assert_same_bits(got, whole[rows[first:]], case)


def test_a_long_text(draw):
    length = 8200 if draw.share == 1 else 700
    case, rows = plain_case(draw, [range(length)], 8), range(length)
    for reach, positions in [((None, None), rows[-9:]), (CAUSAL, rows[190:199]), ((5, 20), rows[-530:])]:
        case.reach = reach
        got = case.attend([(0, 1, length, 0, positions)], case.query[positions], threads=2)
        assert_near(got, case.wanted(rows, positions), 5e-6, reach)


def test_queries_past_the_last_key(draw):
    """As when a decoder's queries attend to a shorter text."""
    case = plain_case(draw, [range(40)], 6)
    short = replace(case, key=case.key[:7], value=case.value[:7], key_bias=draw.floats(7))
    hidden = replace(case, key_bias=np.pad(short.key_bias, (0, 33), constant_values=-np.inf))
    assert_near(short.attend([(0, 1, 7, 0, range(40))]), hidden.wanted(range(40), range(40)), 5e-6)


def test_scores_far_apart(draw):
    case = plain_case(draw, [range(200)], 4)
    for bias in (np.linspace(-500, 500, 200), np.linspace(500, -500, 200), np.full(200, -500)):
        replace(case, key_bias=bias.astype(np.float32)).check(allowed=3e-4)
    replace(case, query=case.query * 100).check(allowed=3e-4)


def test_a_hidden_key_adds_nothing(draw):
    """Not even when it fills the first block of keys, and has huge values."""
    case = plain_case(draw, [range(130)], 4)
    hidden = (np.arange(130) < 100) | (np.arange(130) % 3 == 0)
    case.value[hidden] *= 1e30
    for bias in (-np.inf, np.finfo(np.float32).min, -1e9):
        replace(case, key_bias=np.where(hidden, bias, 0).astype(np.float32)).check()


def test_what_is_not_a_number_shows_in_its_own_text_and_head(draw):
    for name, position in [("query", 3), ("key", 0), ("key", 50), ("key", 98), ("value", 97)]:
        case = plain_case(draw, [range(99), range(99, 104)], 2, heads=2, key_heads=2)
        getattr(case, name)[position, 2:] = np.nan
        broken = np.zeros(case.query.shape, bool)
        broken[position if name == "query" else slice(99), 2:] = True
        assert np.array_equal(np.isnan(case.attend()), broken), (name, position)


def test_no_texts(draw):
    case = plain_case(draw, [range(5)], 4)
    assert_same_bits(case.attend([], threads=2), case.query)
