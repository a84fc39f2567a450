"""From rows of a window to padded arrays."""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any, Final, NamedTuple

import numpy as np

from memfit.errors import InputError
from memfit.loader.buffers import BufferPool
from memfit.loader.columns import LoaderColumn, padding_value
from memfit.loader.window import ShuffleBuffer, margin_values
from memfit.memory.sizes import KIB

# Rows are copied, then widened, so many bytes at a time: the copy stays in the CPU's cache.
STEP_BYTES: Final = 256 * KIB
_TOKEN_INDEXES: Final = ("start_positions", "end_positions", "context_start", "context_end")


class Padding(NamedTuple):
    token_id: int | None
    left: bool


class Gathered(NamedTuple):
    cells: dict[str, Any]  # an array, or for text a list
    rows: int
    tokens: int
    padding: int


class _Shape(NamedTuple):
    """Of the rows of all columns that share their offsets."""

    starts: np.ndarray  # with left padding, before the row by as much
    width: int
    lengths: np.ndarray | None = None  # None if all are the width
    is_padding: np.ndarray | None = None


class _Grid:
    """A column of numbers, or of lists of one length: the window is a table of its rows."""

    def __init__(self, window: ShuffleBuffer, column: LoaderColumn, pool: BufferPool) -> None:
        self._column, self._pool, self._nulls = column, pool, window.nulls if column.nullable else None
        self._shape, self._dtype = tuple(window.extents[column].longest), column.yielded_dtype
        values, row_values = window.buffers[column], max(1, math.prod(self._shape))
        self._table = np.ndarray((len(values) // row_values, *self._shape), values.dtype, values)
        self._step = STEP_BYTES // (row_values * values.itemsize) or 1

    def gather(self, rows: np.ndarray) -> np.ndarray:
        whole, step = self._pool.take((len(rows), *self._shape), self._dtype), self._step
        if not whole.size:
            return whole
        if len(rows) <= step:
            whole[...] = self._table.take(rows, 0)
        else:
            for at in range(0, len(rows), step):
                whole[at : at + step] = self._table.take(rows[at : at + step], 0)
        if self._nulls and (nulls := self._nulls[self._column]) is not None:
            whole[nulls.reshape(-1, *self._shape)[rows]] = -1
        return whole


class _Lane:
    """A column of lists that need padding, with all that is the same for every batch worked out once."""

    def __init__(self, window: ShuffleBuffer, column: LoaderColumn, pad: int, pool: BufferPool) -> None:
        extent = window.extents[column]
        self.source = extent.like or column
        self._column, self._pad, self._pool, self._nulls = column, pad, pool, window.nulls
        self._values, self._dtype = window.buffers[column], column.yielded_dtype
        self._inner = tuple(extent.longest[1:])
        self._item = math.prod(self._inner)
        self._margin = margin_values(column, extent) // max(1, self._item)
        self._width, self._stretches = -1, self._values

    def gather(self, shape: _Shape) -> np.ndarray:
        starts, width, _, is_padding = shape
        padded = self._pool.take((len(starts), width, *self._inner), self._dtype)
        if not padded.size:
            return padded
        if width != self._width:
            self._width, self._stretches = width, _stretches(self._values, width * self._item, self._item)
        starts, flat, row_values = starts + self._margin, padded.ravel(), width * self._item
        step = STEP_BYTES // self._stretches.itemsize or 1
        if len(starts) <= step:
            flat[...] = self._stretches[starts].view(self._values.dtype)
        else:
            for at in range(0, len(starts), step):
                copied = self._stretches[starts[at : at + step]]
                flat[at * row_values : (at + step) * row_values] = copied.view(self._values.dtype)
        if (nulls := self._nulls.get(self._column)) is not None:
            flat[_stretches(nulls, row_values, self._item)[starts].view(bool)] = -1
        if is_padding is not None:
            np.copyto(padded, self._pad, "unsafe", is_padding.reshape(-1, width, *[1] * len(self._inner)))
        return padded


class Collator:
    def __init__(
        self,
        window: ShuffleBuffer,
        columns: Mapping[str, LoaderColumn],
        lead: LoaderColumn | None,
        padding: Padding,
        pools: Mapping[str, BufferPool],
    ) -> None:
        self._window, self._columns, self._padding, self._pools = window, columns, padding, pools
        self._lead = lead and (window.extents[lead].like or lead)
        ragged = [name for name in pools if window.extents[columns[name]].is_ragged]
        self._lanes = {
            name: _Lane(window, columns[name], padding_value(name, padding.token_id), pools[name])
            for name in ragged
        }
        self._grids = {
            name: _Grid(window, columns[name], pool) for name, pool in pools.items() if name not in ragged
        }
        self._width = window.extents[lead].longest[0] if lead else 0

    def gather(self, rows: np.ndarray, begun: Gathered | None = None) -> Gathered:
        """`begun` holds the batch's first rows, if those were in an earlier window."""
        if begun:
            return self._join([begun, self.gather(rows)])
        shapes: dict[LoaderColumn, _Shape] = {}
        cells: dict[str, Any] = {}
        for name, column in self._columns.items():
            if grid := self._grids.get(name):
                cells[name] = grid.gather(rows)
            elif lane := self._lanes.get(name):
                if lane.source not in shapes:
                    shapes[lane.source] = self._shape(lane.source, rows)
                cells[name] = lane.gather(shapes[lane.source])
            else:
                cells[name] = self._texts(column, rows)
        if self._lead not in shapes:
            return Gathered(cells, len(rows), len(rows) * self._width, 0)
        _, width, lengths, _ = shapes[self._lead]
        if lengths is None:
            return Gathered(cells, len(rows), len(rows) * width, 0)
        tokens = int(lengths.sum())
        if self._padding.left:
            for name in cells.keys() & _TOKEN_INDEXES:
                cells[name] += width - lengths
        return Gathered(cells, len(rows), tokens, len(rows) * width - tokens)

    def _join(self, parts: Sequence[Gathered]) -> Gathered:
        cells: dict[str, Any] = {}
        rows, tokens = sum(part.rows for part in parts), sum(part.tokens for part in parts)
        widths = [(part.tokens + part.padding) // part.rows for part in parts]
        for name, column in self._columns.items():
            pieces = [part.cells[name] for part in parts]
            if column.is_text:
                cells[name] = list(itertools.chain(*pieces))
            elif not column.lists:
                if self._padding.left and name in _TOKEN_INDEXES:
                    pieces = [
                        piece + max(widths) - width for piece, width in zip(pieces, widths, strict=True)
                    ]
                cells[name] = np.concatenate(pieces)
            else:
                width, at = max(piece.shape[1] for piece in pieces), 0
                whole = self._pools[name].take((rows, width, *pieces[0].shape[2:]), pieces[0].dtype)
                whole.fill(padding_value(name, self._padding.token_id))
                for piece in pieces:
                    first = width - piece.shape[1] if self._padding.left else 0
                    whole[at : at + len(piece), first : first + piece.shape[1]] = piece
                    at += len(piece)
                cells[name] = whole
        return Gathered(cells, rows, tokens, rows * max(widths) - tokens)

    def _shape(self, column: LoaderColumn, rows: np.ndarray) -> _Shape:
        edges = self._window.edges[column][0]
        starts = edges[rows]
        lengths = edges[1:][rows] - starts
        width = int(lengths.max())
        if lengths.min() == width:
            return _Shape(starts, width)
        # Each row's mask is a stretch of one step: copying it is quicker than comparing.
        step = np.zeros(2 * width, bool)
        if self._padding.left:
            step[:width] = True
            return _Shape(
                starts + lengths - width, width, lengths, _stretches(step, width, 1)[lengths].view(bool)
            )
        step[width:] = True
        return _Shape(starts, width, lengths, _stretches(step, width, 1)[width - lengths].view(bool))

    def _texts(self, column: LoaderColumn, rows: np.ndarray) -> list[Any]:
        edges, nulls = self._window.edges[column], self._window.nulls[column]
        data = self._window.buffers[column].data
        try:
            return [_text(data, edges, nulls, row) for row in rows.tolist()]
        except UnicodeDecodeError:
            raise InputError(
                f"the column {column.name!r} holds text that is not valid UTF-8: copy or make the data again"
            ) from None


def _text(data: memoryview, edges: list[np.ndarray], nulls: np.ndarray | None, at: int) -> Any:
    start, stop = edges[0][at : at + 2].tolist()
    if inner := edges[1:]:
        return [_text(data, inner, nulls, item) for item in range(start, stop)]
    return None if nulls is not None and nulls[at] else str(data[start:stop], "utf-8")


def _stretches(values: np.ndarray, width: int, step: int) -> np.ndarray:
    """A view whose items are `width` values each and start `step` apart: indexing it is a memcpy a row."""
    size = values.itemsize
    return np.ndarray((len(values) - width) // step + 1, (np.void, width * size), values, 0, (step * size,))
