"""The rows that are in memory at one time, as flat arrays in buffers that every window reuses."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

import numpy as np

from memfit.errors import InputError
from memfit.loader.buffers import own_pages
from memfit.loader.columns import LoaderColumn
from memfit.loader.reader import RangeReader, Spans
from memfit.loader.scan import Extent


@dataclass
class Located:
    """A window before its values are read."""

    # Where each list starts among the items of the next level, and then where the last ends.
    edges: dict[LoaderColumn, list[np.ndarray]] = field(default_factory=dict)
    spans: dict[LoaderColumn, list[Spans]] = field(default_factory=dict)  # of each level, and of the values


def buffer_values(column: LoaderColumn, extent: Extent, window_rows: int) -> int:
    return extent.window_items[-1] if column.lists else window_rows


class ShuffleBuffer:
    def __init__(self, reader: RangeReader, extents: Mapping[LoaderColumn, Extent], most_rows: int) -> None:
        self._reader, self.extents = reader, extents
        self.buffers = {}
        for column, extent in extents.items():
            count = buffer_values(column, extent, most_rows)
            pages = own_pages(count * column.dtype.itemsize)
            self.buffers[column] = np.frombuffer(pages, column.dtype, count)
        self.edges: dict[LoaderColumn, list[np.ndarray]] = {}
        self.nulls: dict[LoaderColumn, np.ndarray | None] = {}

    def locate(self, starts: np.ndarray, stops: np.ndarray, located: Located) -> Iterator[None]:
        """Finds the rows' values and has the kernel fetch them, in short stages to run between batches."""
        reader = self._reader
        rows = reader.spans(starts, stops)
        for column, extent in self.extents.items():
            if column.lists and not (extent.like or extent.is_grid):
                reader.expect_offsets(column.lists[0], rows)
                yield
        for column, extent in self.extents.items():
            edges, spans = located.edges.setdefault(column, []), located.spans.setdefault(column, [rows])
            if extent.like:
                edges.append(located.edges[extent.like][0])
                spans.append(located.spans[extent.like][1])
            elif extent.is_grid:
                edges.append(np.arange(rows.total + 1) * extent.longest[0])
                spans.append(rows.times(extent.longest[0]))
            for level in column.lists[len(edges) :]:
                if level.offsets is None and edges and not column.is_text:
                    spans.append(spans[-1].times(level.size))
                    continue
                lengths, items = reader.descend(level, spans[-1])
                spans.append(items)
                if column.is_text or not edges:
                    edges.append(np.concatenate(([0], np.cumsum(lengths))))
                yield
            reader.expect_values(column, spans[-1])
            yield

    def load(self, located: Located) -> None:
        self.edges = located.edges
        for column, buffer in self.buffers.items():
            spans = located.spans[column]
            values = buffer[: spans[-1].total]
            self._reader.values(column, spans[-1], values)
            if column.nullable:
                items = spans[-2 if column.is_text else -1]
                self.nulls[column] = self._reader.nulls(column.nullable, items)
            if column.dtype == np.uint64 and values.max(initial=0) >= 2**63:
                raise InputError(
                    f"{self._reader.store.folder}: the column {column.name!r} holds a number too large for "
                    "int64: cast it to a string, or leave it out of columns"
                )
        self._reader.check_unchanged()
