"""From rows of a window to padded arrays."""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any, Final, NamedTuple

import numpy as np

from memfit.errors import InputError
from memfit.loading.buffers import Pool
from memfit.loading.columns import Column, padding_value
from memfit.loading.window import Window, margin_values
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
    lengths: np.ndarray
    width: int
    is_padding: np.ndarray | None


class Gatherer:
    def __init__(
        self,
        window: Window,
        columns: Mapping[str, Column],
        lead: Column | None,
        padding: Padding,
        pools: Mapping[str, Pool],
    ) -> None:
        self._window, self._columns, self._lead = window, columns, lead
        self._padding, self._pools = padding, pools
        self._sources = {column: extent.like or column for column, extent in window.extents.items()}
        self._margins = {column: margin_values(column, extent) for column, extent in window.extents.items()}

    def gather(self, rows: np.ndarray, begun: Gathered | None = None) -> Gathered:
        """`begun` holds the batch's first rows, if those were in an earlier window."""
        if begun:
            return self._join([begun, self.gather(rows)])
        shapes: dict[Column, _Shape] = {}
        cells: dict[str, Any] = {}
        for name, column in self._columns.items():
            if column.is_text:
                cells[name] = self._texts(column, rows)
            elif column.lists:
                source = self._sources[column]
                if source not in shapes:
                    shapes[source] = self._shape(source, rows)
                cells[name] = self._sequences(name, column, shapes[source])
            else:
                cells[name] = self._window.buffers[column][rows].astype(column.yielded_dtype)
                if column.nullable and (nulls := self._window.nulls[column]) is not None:
                    cells[name][nulls[rows]] = -1
        if self._lead is None:
            return Gathered(cells, len(rows), 0, 0)
        _, lengths, width, is_padding = shapes[self._sources[self._lead]]
        tokens = len(rows) * width if is_padding is None else int(lengths.sum())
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

    def _shape(self, column: Column, rows: np.ndarray) -> _Shape:
        edges, extent = self._window.edges[column][0], self._window.extents[column]
        starts = edges[rows]
        lengths = edges[1:][rows] - starts
        width = int(lengths.max()) if extent.is_ragged else extent.longest[0]
        if not extent.is_ragged or lengths.min() == width:
            return _Shape(starts, lengths, width, None)
        # Each row's mask is a stretch of one step: copying it is quicker than comparing.
        step = np.zeros(2 * width, bool)
        if self._padding.left:
            step[:width] = True
            return _Shape(starts + lengths - width, lengths, width, _stretches(step, width, 1)[lengths])
        step[width:] = True
        return _Shape(starts, lengths, width, _stretches(step, width, 1)[width - lengths])

    def _sequences(self, name: str, column: Column, shape: _Shape) -> np.ndarray:
        inner = self._window.extents[column].longest[1:]
        count, item = len(shape.starts), math.prod(inner)
        padded = self._pools[name].take((count, shape.width, *inner), column.yielded_dtype)
        if not padded.size:
            return padded
        flat = padded.reshape(count, -1)
        stretches = _stretches(self._window.buffers[column], shape.width * item, item)
        starts = shape.starts + self._margins[column] // item
        step = max(1, STEP_BYTES // (flat.shape[1] * column.dtype.itemsize))
        for at in range(0, count, step):
            flat[at : at + step] = stretches[starts[at : at + step]]
        if column.nullable and (nulls := self._window.nulls[column]) is not None:
            flat[_stretches(nulls, shape.width * item, item)[starts]] = -1
        if shape.is_padding is not None:
            where = shape.is_padding.reshape(count, shape.width, *[1] * len(inner))
            np.copyto(padded, padding_value(name, self._padding.token_id), "unsafe", where)
        return padded

    def _texts(self, column: Column, rows: np.ndarray) -> list[Any]:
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
    """A view whose rows are `width` values each and start `step` apart. Indexing it copies whole rows."""
    size = values.itemsize
    return np.ndarray(
        ((len(values) - width) // step + 1, width), values.dtype, values, 0, (step * size, size)
    )
