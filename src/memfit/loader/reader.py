"""Reads ranges of rows with `pread`. A mapping's pages would count as resident, and fault one by one."""

import os
from itertools import pairwise
from typing import Final, NamedTuple, Self

import numpy as np

from memfit.errors import InputError
from memfit.loader.columns import ArrayLevel, LoaderColumn
from memfit.loader.store import ArrowFolder, advise, reading, stamp
from memfit.runtime.kernels import read_spans
from memfit.tables.formats.arrow.buffers import Damaged

_MOST_OPEN_FILES: Final = 64
_PROBE_EVERY: Final = 16  # advice on pages that are cached already costs a quarter of reading them


class Spans(NamedTuple):
    """Ranges of rows, or of the items in them, each inside one chunk and counted from its start."""

    chunks: np.ndarray
    starts: np.ndarray
    stops: np.ndarray

    @property
    def total(self) -> int:
        return int((self.stops - self.starts).sum())

    def times(self, size: int) -> "Spans":
        return Spans(self.chunks, self.starts * size, self.stops * size)

    def filled(self) -> "Spans":
        return Spans(*(each[self.stops > self.starts] for each in self))


class RangeReader:
    """For one thread. It keeps a few files open until it is closed."""

    def __init__(self, store: ArrowFolder) -> None:
        self.store = store
        self._open: dict[int, int] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        while self._open:
            os.close(self._open.popitem()[1])

    def spans(self, starts: np.ndarray, stops: np.ndarray) -> Spans:
        """Ranges of the table's rows, none of them empty, cut where chunks end."""
        edges = self.store.first_rows
        first = np.searchsorted(edges, starts, "right") - 1
        counts = np.searchsorted(edges, stops, "left") - first
        chunks = np.arange(counts.sum()) + np.repeat(first - (np.cumsum(counts) - counts), counts)
        low, high = edges[chunks], edges[chunks + 1]
        starts, stops = np.repeat(starts, counts), np.repeat(stops, counts)
        return Spans(chunks, np.maximum(starts, low) - low, np.minimum(stops, high) - low)

    def descend(self, level: ArrayLevel, spans: Spans) -> tuple[np.ndarray, Spans]:
        """The length of each list in the spans, and the spans of their items."""
        if level.offsets is None:
            return np.full(spans.total, level.size), spans.times(level.size)
        chunks, starts, stops = spans.filled()
        counts = stops - starts + 1
        offsets = np.empty(counts.sum(), level.offsets)
        self._read(*self._places(level, level.offsets.itemsize, Spans(chunks, starts, stops + 1)), offsets)
        last = np.cumsum(counts) - 1
        offsets = offsets.astype(np.int64)
        items = Spans(chunks, offsets[last - counts + 1], offsets[last])
        lengths = np.delete(np.diff(offsets), last[:-1])
        wrong = (items.starts < 0) | (items.stops > self.store.item_counts(level, chunks))
        wrong[np.searchsorted(np.cumsum(counts - 1), np.flatnonzero(lengths < 0), "right")] = True
        if wrong.any():
            with reading(self.store.paths[self.store.files(chunks[wrong])[0]]):
                raise Damaged("its offsets point outside their lists")
        return lengths, items

    def values(self, column: LoaderColumn, spans: Spans, into: np.ndarray) -> None:
        if column.dtype.kind == "b":
            self._bits(self.store.data_positions(column.leaf, spans.chunks), spans, into)
        else:
            self._read(*self._places(column.leaf, column.dtype.itemsize, spans), into)

    def nulls(self, level: ArrayLevel, spans: Spans) -> np.ndarray | None:
        """Which items are null; None if no chunk has one."""
        positions = self.store.validity_positions(level, spans.chunks)
        if (positions < 0).all():
            return None
        valid = np.ones(spans.total, bool)
        self._bits(positions, spans, valid)
        return np.logical_not(valid, out=valid)

    def expect_offsets(self, level: ArrayLevel, spans: Spans) -> None:
        """Has the kernel start reading them all at once, so that a cold disk is not waited for one by one."""
        if level.offsets is not None:
            self._expect(*self._places(level, level.offsets.itemsize, spans._replace(stops=spans.stops + 1)))

    def expect_values(self, column: LoaderColumn, spans: Spans) -> None:
        if column.dtype.kind != "b":
            self._expect(*self._places(column.leaf, column.dtype.itemsize, spans))

    def _places(
        self, level: ArrayLevel, width: int, spans: Spans
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Files, positions in them, and sizes in bytes."""
        chunks, starts, stops = spans.filled()
        positions = self.store.data_positions(level, chunks) + starts * width
        return self.store.files(chunks), positions, (stops - starts) * width

    def _expect(self, *parts: np.ndarray) -> None:
        places = np.stack(parts, axis=1)
        if hasattr(os, "posix_fadvise") and not self._are_cached(places[::_PROBE_EVERY].tolist()):
            for file, position, size in places.tolist():
                os.posix_fadvise(self._descriptor(file), position, size, os.POSIX_FADV_WILLNEED)

    def _are_cached(self, places: list[list[int]]) -> bool:
        byte = (bytearray(1),)
        try:
            for file, position, size in places:
                os.preadv(self._descriptor(file), byte, position + size // 2, os.RWF_NOWAIT)
        except (OSError, AttributeError, NotImplementedError):  # not cached, or the system cannot tell
            return False
        return True

    def _read(self, files: np.ndarray, positions: np.ndarray, sizes: np.ndarray, into: np.ndarray) -> None:
        rest = into.view(np.uint8)
        firsts = np.flatnonzero(np.diff(files, prepend=-1)).tolist()
        for first, stop in pairwise([*firsts, len(files)]):
            file = int(files[first])
            descriptor = self._descriptor(file)
            with reading(self.store.paths[file]):
                is_whole = read_spans(descriptor, positions[first:stop], sizes[first:stop], rest)
            if not is_whole:
                raise self._changed(file)
            rest = rest[sizes[first:stop].sum() :]

    def _bits(self, positions: np.ndarray, spans: Spans, into: np.ndarray) -> None:
        """Where a position is negative, `into` stays as it is."""
        at = 0
        places = self.store.files(spans.chunks), positions, spans.starts, spans.stops
        for file, position, start, stop in zip(*(each.tolist() for each in places), strict=True):
            if position >= 0:
                packed = np.empty((stop + 7) // 8 - start // 8, np.uint8)
                files, firsts, sizes = np.array([[file], [position + start // 8], [len(packed)]])
                self._read(files, firsts, sizes, packed)
                bits = np.unpackbits(packed, bitorder="little")
                into[at : at + stop - start] = bits[start % 8 : start % 8 + stop - start]
            at += stop - start

    def check_unchanged(self) -> None:
        for file, descriptor in self._open.items():
            if stamp(descriptor) != self.store.stamps[file]:
                raise self._changed(file)

    def _descriptor(self, file: int) -> int:
        if file not in self._open:
            if len(self._open) == _MOST_OPEN_FILES:
                # Files are visited in a cycle, so the one opened last is needed latest.
                os.close(self._open.popitem()[1])
            with reading(self.store.paths[file]):
                self._open[file] = os.open(self.store.paths[file], os.O_RDONLY)
                advise(self._open[file], "POSIX_FADV_RANDOM")
            if stamp(self._open[file]) != self.store.stamps[file]:
                raise self._changed(file)
        return self._open[file]

    def _changed(self, file: int) -> InputError:
        return InputError(f"{self.store.paths[file]} changed after the loader opened it: make a new Loader")
