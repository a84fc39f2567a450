"""One pass over the offsets of the chosen columns, for the sizes that a plan needs. No value is read."""

from dataclasses import dataclass, field
from typing import Final

import numpy as np

from memfit.errors import InputError
from memfit.loader.columns import LoaderColumn
from memfit.loader.order import Blocks
from memfit.loader.reader import RangeReader, Spans

_BLOCKS_AT_ONCE: Final = 64


@dataclass
class Extent:
    """How large a column's rows are. Each list has an entry for each level of lists, outermost first."""

    shortest: list[int] = field(default_factory=list)  # list
    longest: list[int] = field(default_factory=list)
    row_items: list[int] = field(default_factory=list)  # the most in one row
    window_items: list[int] = field(default_factory=list)  # the most that any window of any epoch holds
    like: LoaderColumn | None = None  # an earlier column with the same outermost offsets, which are read once
    is_grid: bool = False  # row n of a chunk starts at n times the one length, so no offset need be read

    @property
    def is_ragged(self) -> bool:
        return bool(self.longest) and self.shortest[0] != self.longest[0]


class _Tally:
    def __init__(
        self, column: LoaderColumn, earlier: list[LoaderColumn], blocks: Blocks, shuffle: bool
    ) -> None:
        depth = len(column.lists)
        self.extent = Extent([2**62] * depth, [0] * depth, [0] * depth, is_grid=True)
        self.alike = list(earlier)
        self._blocks, self._shuffle = blocks, shuffle
        self._items = np.zeros((depth, blocks.strata if shuffle else blocks.windows), np.int64)

    def add(self, depth: int, lengths: np.ndarray, row_edges: np.ndarray) -> None:
        extent = self.extent
        extent.shortest[depth] = int(lengths.min(initial=extent.shortest[depth]))
        extent.longest[depth] = int(lengths.max(initial=extent.longest[depth]))
        extent.row_items[depth] = int(np.diff(row_edges).max(initial=extent.row_items[depth]))

    def add_blocks(self, depth: int, numbers: np.ndarray, items: np.ndarray) -> None:
        if self._shuffle:  # at worst, a window takes the largest block of every stratum
            np.maximum.at(self._items[depth], numbers // self._blocks.windows, items)
        else:
            np.add.at(self._items[depth], numbers // self._blocks.strata, items)

    def finish(self) -> Extent:
        extent = self.extent
        extent.shortest = list(map(min, extent.shortest, extent.longest))
        extent.window_items = (
            self._items.sum(1) if self._shuffle else self._items.max(1, initial=0)
        ).tolist()
        extent.is_grid &= not extent.is_ragged
        extent.like = self.alike[0] if self.alike else None
        return extent


def scan_offsets(reader: RangeReader, blocks: Blocks, shuffle: bool) -> dict[LoaderColumn, Extent]:
    columns = list(dict.fromkeys(reader.store.columns.values()))
    listed = [column for column in columns if column.lists]
    tallies = {column: _Tally(column, listed[:at], blocks, shuffle) for at, column in enumerate(listed)}
    for first in range(0, blocks.count if listed else 0, _BLOCKS_AT_ONCE):
        numbers = np.arange(first, min(first + _BLOCKS_AT_ONCE, blocks.count) + 1)
        edges = blocks.first_rows(numbers)
        rows = reader.spans(edges[:1], edges[-1:])
        for column in listed:
            reader.expect_offsets(column.lists[0], rows)
        outermost: dict[LoaderColumn, tuple[np.ndarray, Spans]] = {}
        for column, tally in tallies.items():
            spans, row_edges = rows, np.arange(rows.total + 1)
            for depth, level in enumerate(column.lists):
                lengths, spans = found = reader.descend(level, spans)
                if depth == 0:
                    outermost[column] = found
                    tally.extent.is_grid &= np.array_equal(spans.starts, rows.starts * lengths[0])
                    tally.alike = [other for other in tally.alike if _same(outermost[other], found)]
                row_edges = np.concatenate(([0], np.cumsum(lengths)))[row_edges]
                tally.add(depth, lengths, row_edges)
                tally.add_blocks(depth, numbers[:-1], np.diff(row_edges[edges - edges[0]]))
    extents = {column: tallies[column].finish() if column.lists else Extent() for column in columns}
    for column, extent in extents.items():
        if column.is_sequence and extent.shortest[1:] != extent.longest[1:]:
            raise InputError(
                f"{reader.store.folder}: the lists inside the column {column.name!r} differ in length, and "
                "only a row's outermost list is padded: give them one length, or leave it out of columns"
            )
    return extents


def _same(one: tuple[np.ndarray, Spans], other: tuple[np.ndarray, Spans]) -> bool:
    return np.array_equal(one[0], other[0]) and np.array_equal(one[1].starts, other[1].starts)
