"""From rows of a window to padded arrays."""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any, Final, NamedTuple

import numpy as np

from memfit.errors import InputError
from memfit.loader.buffers import BufferPool
from memfit.loader.columns import LoaderColumn, padding_value
from memfit.loader.window import ShuffleBuffer
from memfit.runtime.kernels import FlatColumn, take_rows

_TOKEN_INDEXES: Final = ("start_positions", "end_positions", "context_start", "context_end")


class Padding(NamedTuple):
    token_id: int | None
    left: bool


class Gathered(NamedTuple):
    cells: dict[str, Any]  # an array, or for text a list
    rows: int
    tokens: int
    padding: int


class _Lane(NamedTuple):
    """A column of numbers in one window."""

    values: FlatColumn
    item_shape: tuple[int, ...]
    edges_of: LoaderColumn | None  # whose offsets it shares; None if its rows are all of one shape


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
        self._lanes: dict[str, _Lane] = {}
        self._lengths: dict[LoaderColumn, np.ndarray] = {}
        self._width = window.extents[lead].longest[0] if lead else 0

    def enter_window(self) -> None:
        """Call it once a window is loaded."""
        window, padding = self._window, self._padding
        for name in self._pools:
            column = self._columns[name]
            extent = window.extents[column]
            edges_of = (extent.like or column) if extent.is_ragged else None
            item_shape = tuple(extent.longest[extent.is_ragged :])
            values = FlatColumn(
                window.buffers[column],
                math.prod(item_shape),
                window.edges[edges_of][0] if edges_of else None,
                window.nulls.get(column),
                padding_value(name, padding.token_id),
                padding.left,
            )
            self._lanes[name] = _Lane(values, item_shape, edges_of)
        ragged = {lane.edges_of for lane in self._lanes.values()}
        self._lengths = {column: np.diff(window.edges[column][0]) for column in ragged if column}

    def gather(self, rows: np.ndarray, begun: Gathered | None = None) -> Gathered:
        """`begun` holds the batch's first rows, if those were in an earlier window."""
        if begun:
            return self._join([begun, self.gather(rows)])
        lengths = {column: of_window[rows] for column, of_window in self._lengths.items()}
        widths = {column: int(of_batch.max()) for column, of_batch in lengths.items()}
        cells: dict[str, Any] = {}
        takings = []
        for name, column in self._columns.items():
            if lane := self._lanes.get(name):
                values, item_shape, edges_of = lane
                width = widths[edges_of] if edges_of else 1
                shape = (len(rows), width, *item_shape) if edges_of else (len(rows), *item_shape)
                cells[name] = array = self._pools[name].take(shape, values.dtype)
                takings.append((values, width, array))
            else:
                cells[name] = self._texts(column, rows)
        take_rows(rows, takings)
        if self._lead not in lengths:
            return Gathered(cells, len(rows), len(rows) * self._width, 0)
        width, tokens = widths[self._lead], int(lengths[self._lead].sum())
        if self._padding.left:
            for name in cells.keys() & _TOKEN_INDEXES:
                cells[name] += width - lengths[self._lead]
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
