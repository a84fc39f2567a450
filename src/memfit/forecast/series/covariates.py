"""A table's covariates: read as numbers or as categories, and kept on disk with a record for each row."""

import hashlib
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Final

import numpy as np
from numpy.typing import NDArray

from memfit.errors import InputError
from memfit.forecast.series.axis import Ticks
from memfit.forecast.series.labels import as_seen
from memfit.forecast.series.store import PointStore, as_stored
from memfit.forecast.series.values import NumberReader
from memfit.tables.blocks import RowBlock
from memfit.tables.cost import Unusable

NO_ROW: Final = -1
READ_BYTES: Final = 256 << 10  # of records at a time

# After the doubts about a number. "none" is a gap among numbers, and a category among words.
_WORD, _NONE = 3, 4
_LONGEST_LABEL: Final = 200  # only their order depends on these


def _record(count: int) -> np.dtype[Any]:
    return np.dtype([("values", "<f8", (count,)), ("kinds", "u1", (count,))])


def record_bytes(count: int) -> int:
    return _record(count).itemsize


@dataclass(frozen=True)
class CovariateTable:
    store: PointStore
    names: tuple[str, ...]
    categories: tuple[int, ...]  # by their places
    factors: NDArray[np.float64]  # for each doubt about a number

    def read(self, rows: Ticks, columns: Sequence[int]) -> NDArray[np.float64]:
        """As [column, row]: numbers, or the codes of categories. An empty cell is NaN, and so is `NO_ROW`."""
        record, found = _record(len(self.names)), np.full((len(columns), len(rows)), np.nan)
        factors, is_category = np.append(self.factors, [np.nan, np.nan]), np.isin(columns, self.categories)
        places = np.flatnonzero(rows != NO_ROW)
        places, step = places[np.argsort(rows[places])], max(1, READ_BYTES // record.itemsize)
        for start in range(0, len(places), step):
            some = places[start : start + step]
            records = np.frombuffer(self.store.records(rows[some], record.itemsize), record)
            values, kinds = records["values"][:, columns], records["kinds"][:, columns]
            found[:, some] = np.where(is_category, values, values * factors[kinds]).T
        return found


class CovariateReader:
    def __init__(
        self, names: tuple[str, ...], categorical: Sequence[str], numbers: NumberReader, store: PointStore
    ) -> None:
        self._names, self._numbers, self._store = names, numbers, store
        self._declared = {names.index(name) for name in categorical}
        self._words: dict[int, str] = {}  # by column: its first word, and where that is
        self._numeric: set[int] = set()
        self._filled: set[int] = set()
        self._rows = 0

    def read(self, columns: Sequence[str], block: RowBlock, kept: list[int]) -> Ticks:
        """Stores the rows at these places in the block, and gives their numbers."""
        records = np.zeros(len(kept), _record(len(columns)))
        for column, name in enumerate(columns):
            cells = block.column(name)
            cells = cells if len(cells) == len(kept) else [cells[at] for at in kept]
            values, kinds = records["values"][:, column], records["kinds"][:, column]
            if column not in self._declared and (plain := self._numbers.read_all(cells)) is not None:
                values[:] = plain
            else:
                values[:], kinds[:] = zip(*self._read_each(column, cells, block, kept), strict=True)
                self._numbers.weigh(np.where(kinds < _WORD, values, np.nan)[None], kinds[None])
            if (is_filled := ~np.isnan(values)).any():
                self._filled.add(column)
            if (is_filled & (kinds < _WORD)).any():
                self._numeric.add(column)
        self._store.add_records(records.tobytes())
        self._rows += len(kept)
        return np.arange(self._rows - len(kept), self._rows)

    def _read_each(
        self, column: int, cells: list[Any], block: RowBlock, kept: list[int]
    ) -> list[tuple[float, int]]:
        found, known, labels = [], dict[str, tuple[float, int]](), dict[float, str]()
        for at, cell in zip(kept, cells, strict=True):
            if not (read := known.get(text := str(cell)) if isinstance(cell, str) else None):
                if (read := self._number(column, cell, block, at)) is None:
                    label = as_stored(as_seen(str(cell)))
                    read = _code(_folded(label)), _NONE if _folded(label) == "none" else _WORD
                    labels.setdefault(read[0], label[:_LONGEST_LABEL])
                    if read[1] == _WORD and column not in self._words:
                        self._words[column] = f"{label[:40]!r} ({block.row(at).place})"
                if isinstance(cell, str):
                    known[text] = read
            found.append(read)
        self._store.add_labels(labels)
        return found

    def _number(self, column: int, cell: Any, block: RowBlock, at: int) -> tuple[float, int] | None:
        """Or a gap. None for a word."""
        if isinstance(cell, str) and cell.strip().lower() == "none":
            return None
        is_declared = column in self._declared  # then its cells say nothing of the table's decimal mark
        try:
            read = (NumberReader(".") if is_declared else self._numbers).read(cell, partial(block.row, at))
        except Unusable:
            return None
        return None if is_declared and not np.isnan(read[0]) else read

    def finish(self, factors: NDArray[np.float64]) -> CovariateTable:
        for column, name in enumerate(self._names):
            if column not in self._filled:
                raise InputError(f"the covariate {name!r} has no values: leave it out of --covariates")
            if column in self._words and column in self._numeric:
                raise InputError(
                    f"the covariate {name!r} has numbers, and also {self._words[column]}: correct that "
                    "cell, or if they are all categories, name the column with --categorical"
                )
        categories = tuple(sorted(self._filled - self._numeric))
        return CovariateTable(self._store, self._names, categories, factors)


def _folded(label: str) -> str:
    """People type one category in several ways: Radio, radio and `radio.`"""
    return unicodedata.normalize("NFKC", label).casefold().removesuffix(".")


def _code(label: str) -> float:
    """A hash that a double holds exactly, so that no list of the categories grows with the table."""
    return float(int.from_bytes(hashlib.blake2b(label.encode(), digest_size=8).digest()) >> 11)
