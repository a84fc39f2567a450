"""A loader's batches, against plain Python."""

import numpy as np
import pytest

from memfit.runtime.kernels import FlatColumn, native, read_spans, take_rows
from memfit.runtime.kernels.library import COLUMN_TYPES


@pytest.fixture(params=native.paths)
def each_path(request):
    before = native.path
    native.use(request.param)
    yield
    native.use(before)


def random_values(rng, code, count):
    if code[0] in "iu":
        limits = np.iinfo(code)
        return rng.integers(limits.min, min(limits.max, 2**63 - 1), count, dtype=code, endpoint=True)
    return rng.random(count) < 0.5 if code == "b1" else (rng.normal(size=count) * 99).astype(code)


@pytest.mark.parametrize("code", COLUMN_TYPES)
def test_rows_are_widened_and_padded(each_path, code):
    rng = np.random.default_rng(COLUMN_TYPES.index(code))
    for _ in range(20):
        item, left, pad = int(rng.choice([1, 1, 3])), bool(rng.integers(2)), int(rng.choice([0, 1, -100]))
        edges = np.cumsum([0, *rng.integers(0, 90, 12)])
        values, rows = random_values(rng, code, edges[-1] * item), rng.integers(0, 12, 7)
        nulls = rng.random(len(values)) < 0.1 if rng.integers(2) else None
        column, width = FlatColumn(values, item, edges, nulls, pad, left), int(np.diff(edges)[rows].max())
        take_rows(rows, [(column, width, out := np.empty((7, width * item), column.dtype))])
        for row, found in zip(rows, out, strict=True):
            places = range(edges[row] * item, edges[row + 1] * item)
            wanted = [-1 if nulls is not None and nulls[at] else values[at].item() for at in places]
            padding = [pad] * (width * item - len(wanted))
            assert (
                found.tolist() == np.array(padding + wanted if left else wanted + padding, out.dtype).tolist()
            )


def test_without_edges_a_row_is_an_item(each_path):
    table, rows = np.arange(600_000, dtype=np.int32).reshape(6, -1), np.array([5, 0, 5])
    take_rows(rows, [(FlatColumn(table.ravel(), 100_000), 1, out := np.empty((3, 100_000), np.int64))])
    assert np.array_equal(out, table[rows])


@pytest.mark.parametrize(
    ("edges", "rows", "width", "out"),
    [
        ([0, 2, 4], [2], 2, np.empty(2, np.int64)),
        ([0, 2, 4], [-1], 2, np.empty(2, np.int64)),
        ([0, 2, 5], [1], 3, np.empty(3, np.int64)),
        ([-1, 1, 4], [0], 2, np.empty(2, np.int64)),
        ([3, 2, 4], [0], 2, np.empty(2, np.int64)),
        ([0, 3, 4], [0], 2, np.empty(2, np.int64)),
        ([0, 2, 4], [0], 2, np.empty(1, np.int64)),
        ([0, 2, 4], [0], 2, np.empty(2, np.int32)),
        ([0, 2, 4], [0], 2, np.empty(4, np.int64)[::2]),
        (None, [3], 2, np.empty(2, np.int64)),
    ],
)
def test_what_would_leave_an_array_is_refused(edges, rows, width, out):
    column = FlatColumn(np.zeros(4, np.int8), 1, edges and np.array(edges))
    with pytest.raises(ValueError):
        take_rows(np.array(rows), [(column, width, out)])


def test_spans_are_read_end_to_end_and_never_past_the_file_or_the_array(tmp_path):
    (tmp_path / "file").write_bytes(bytes(range(100)))
    out = np.zeros(5, np.uint8)
    with open(tmp_path / "file", "rb") as file:
        assert read_spans(file.fileno(), np.array([97, 0, 3]), np.array([3, 0, 2]), out)
        assert out.tolist() == [97, 98, 99, 3, 4]
        assert not read_spans(file.fileno(), np.array([98]), np.array([3]), out)
        assert not read_spans(file.fileno(), np.array([0, 0]), np.array([3, 3]), out)
    with pytest.raises(OSError, match="Bad file descriptor"):
        read_spans(-1, np.array([0]), np.array([1]), out)
