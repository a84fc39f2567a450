"""One pass over a table's rows, which leaves its points in a `PointStore`."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import Final

import numpy as np
from numpy.typing import NDArray

from memfit.errors import InputError
from memfit.forecast.series.axis import TIME_FIELDS, Axis
from memfit.forecast.series.columns import ColumnChoice, SeriesColumns, find_columns, with_empty_values
from memfit.forecast.series.covariates import CovariateReader, CovariateTable
from memfit.forecast.series.evidence import TimeReader
from memfit.forecast.series.formats import TimeFormat
from memfit.forecast.series.labels import as_seen
from memfit.forecast.series.store import POINT, Points, PointStore, as_stored
from memfit.forecast.series.values import NumberReader
from memfit.memory.sizes import MIB
from memfit.tables.blocks import RowBlock, block_of
from memfit.tables.columns import listed, loosely
from memfit.tables.cost import Unusable
from memfit.tables.fields import bad_row
from memfit.tables.rejections import Rejections
from memfit.tables.rows import BadRow, Row

_BATCH_BYTES: Final = MIB  # of rows, before they become arrays
_BLOCK_CELLS: Final = 65_536
_WAITING_POINTS: Final = 128 << 10  # before they go to disk
_WAITING_BLOCKS: Final = 1024  # of one row each, if the files are tiny
_WAITING_NAME_BYTES: Final = 4 * MIB
_LEANER: Final = 16  # by so much less may wait, where memory matters more than speed
_LONGEST_NAME: Final = 1000
_RAW: Final = np.dtype((np.void, POINT.itemsize))  # numpy copies fields one at a time
_ALIKE: Final = "names that look alike are one series"
_MOST_COLUMNS: Final = 16_384
# A batch and its cells, the spellings of times, the names, and the waiting points three times over.
GATHERING_BYTES: Final = (
    10 * MIB + _WAITING_NAME_BYTES + 3 * (POINT.itemsize + 8) * (_WAITING_POINTS + _BLOCK_CELLS)
)


@dataclass(frozen=True)
class Findings:
    """What only the whole table could say."""

    axis: Axis
    factors: NDArray[np.float64]  # for each doubt about a number
    is_long: bool
    has_whole_names: bool
    notes: list[str]
    rules: set[str]  # by which this table is read otherwise than in the first release, for a job's identity
    covariates: CovariateTable | None


class Gatherer:
    def __init__(
        self, named: ColumnChoice, store: PointStore, skip_bad_rows: bool, is_lean: bool = False
    ) -> None:
        self._divisor = _LEANER if is_lean else 1
        self._named, self._store, self._skip = named, store, skip_bad_rows
        self._times = TimeReader(TimeFormat(named.time_format) if named.time_format else None)
        self._numbers = NumberReader(named.decimal)
        self._covariates = CovariateReader(named.covariates, named.categorical, self._numbers, store)
        self._headings: dict[str, str] = {}  # the first input's, by `loosely`
        self._words: Counter[str] = Counter()  # by how many a wide table's words outnumber its numbers
        self._rules: set[str] = set()
        self._names: dict[str, int] = {}
        self._waiting: list[tuple[NDArray[np.int64], Points]] = []
        self._waiting_points = self._name_bytes = self._rows = self._input = 0
        self._has_whole_names = named.id is not None
        self._rejections, self._rejected, self._usable = Rejections(), 0, 0

    def gather(self, items: Iterable[Row | BadRow | RowBlock], has_semicolons: bool) -> Findings:
        columns: SeriesColumns | None = None
        file, series = None, list[str]()
        for block in self._blocks(items):
            if columns and columns.covariates:
                block = with_empty_values(columns, series, block)
            if (first := block.row(0)).file != file:
                earlier, columns, file = columns, find_columns(self._named, block), first.file
                if earlier and (earlier.time is None) != (columns.time is None):
                    raise InputError(f"of {file} and the input before it, only one has a time column")
                series = columns.series_among(block.names)
                self._input = self._store.add_input(file, first.unit)
                self._headings = self._headings or {loosely(name): name for name in block.names}
            assert columns
            self._take(columns, block)
            if (
                self._waiting_points >= _WAITING_POINTS // self._divisor
                or self._name_bytes >= _WAITING_NAME_BYTES // self._divisor
                or len(self._waiting) >= _WAITING_BLOCKS
            ):
                self._flush()
        self._flush()
        self._refuse_words()
        self._rejections.refuse_if_most(self._rejected, self._usable)
        if not (columns and self._usable):
            raise InputError("the input has no rows")
        notes = (
            []
            if columns.time
            else ["no time column was found, so rows are taken in order; --time-column names one"]
        )
        axis = self._times.axis(columns.heading, notes, self._rules)
        factors, is_long = self._numbers.factors(has_semicolons, notes), self._named.id is not None
        covariates = self._covariates.finish(factors) if self._named.covariates else None
        return Findings(axis, factors, is_long, self._has_whole_names, notes, self._rules, covariates)

    def _blocks(self, items: Iterable[Row | BadRow | RowBlock]) -> Iterator[RowBlock]:
        rows: list[Row] = []
        held_bytes = 0
        for item in items:
            if rows and (type(item) is not Row or item.file != rows[0].file or held_bytes > _BATCH_BYTES):
                yield from _in_blocks(rows)
                rows, held_bytes = [], 0
            if type(item) is Row:
                rows.append(item)
                held_bytes += item.held_bytes
            elif isinstance(item, RowBlock):
                yield item
            elif isinstance(item, BadRow):
                self._reject(item)
        if rows:
            yield from _in_blocks(rows)

    def _take(self, columns: SeriesColumns, block: RowBlock) -> None:
        series = columns.series_among(block.names)
        if len(series) > _MOST_COLUMNS:
            raise InputError(
                f"{block.row(0).file} has over {_MOST_COLUMNS:,} columns: write it as a long table"
            )
        faults: dict[int, str] = {}
        points = np.zeros((len(series), len(block.lines)), POINT)
        points["input"], points["line"] = self._input, block.lines
        self._read_times(columns, block, points, faults)
        self._read_values(series, block, points, faults)
        ids = [] if columns.id is None else self._read_ids(columns.id, block, faults)
        for at in sorted(faults):
            row = block.row(at)
            self._reject(bad_row(row, faults[at]))
        if faults:
            points = np.delete(points, list(faults), axis=1)
            ids = [name for at, name in enumerate(ids) if at not in faults]
        if not points.size:
            return
        if columns.covariates:
            kept = [at for at in range(len(block.lines)) if at not in faults]
            points["row"] = self._covariates.read(columns.covariates, block, kept)
        names = ids or self._as_first_named(series)
        for name in dict.fromkeys(names):
            if name not in self._names:
                self._names[name] = len(self._names)
                self._name_bytes += 2 * name.__sizeof__() + 160  # with its look-alike
                if as_seen(name) != name:
                    self._rules.add(_ALIKE)
        owners = np.array(list(map(self._names.__getitem__, names)))
        self._waiting.append((owners if ids else owners.repeat(points.shape[1]), points.ravel().view(_RAW)))
        self._waiting_points += points.size
        self._usable += points.shape[1]

    def _as_first_named(self, series: list[str]) -> list[str]:
        """A later input may spell a heading in another case."""
        names = series
        if self._input > 1:
            own = set(series)
            firsts = (self._headings.get(loosely(name), name) for name in series)
            names = [name if first in own else first for name, first in zip(series, firsts, strict=True)]
        names = [name.strip() or name for name in names]
        if names != series:
            self._rules.add(_ALIKE)
        return names

    def _refuse_words(self) -> None:
        """A column of remarks is no series, and no reason to set aside the rows that have one."""
        if wordy := [name for name, lead in self._words.items() if lead > 0]:
            raise InputError(
                f"the table has text where a series would have numbers, in {listed(wordy)}: choose the "
                "series with --value-column, or name it with --covariates; for a long table give --id-column"
            )

    def _read_times(
        self, columns: SeriesColumns, block: RowBlock, points: Points, faults: dict[int, str]
    ) -> None:
        if columns.time is None:
            points["ticks"] = self._rows + np.arange(len(block.lines))
            self._rows += len(block.lines)
            return
        times, reasons = self._times.read(columns.times(block), block.row)
        faults.update({at: f"column {columns.heading!r}: {reason}" for at, reason in reasons.items()})
        for name, _ in TIME_FIELDS:
            points[name] = times[name]

    def _read_values(
        self, series: list[str], block: RowBlock, points: Points, faults: dict[int, str]
    ) -> None:
        cells = list(chain.from_iterable(map(block.column, series)))
        values = self._numbers.read_all(cells)
        words, untimed = Counter[int](), set(faults)
        if values is None:
            values, doubts = np.zeros(len(cells)), np.zeros(len(cells), np.uint8)
            for at, cell in enumerate(cells):
                column, number = divmod(at, len(block.lines))
                try:
                    values[at], doubts[at] = self._numbers.read(cell, partial(block.row, number))
                except Unusable as error:
                    values[at] = np.nan
                    words[column] += number not in untimed
                    faults.setdefault(number, f"column {series[column][:60]!r}: {error}{self._advice}")
            points["doubt"] = doubts.reshape(points.shape)
            self._numbers.weigh(values.reshape(points.shape), points["doubt"])
        points["value"] = values = values.reshape(points.shape)
        if (words or self._words) and not (self._named.id or self._named.values):
            for column, name in enumerate(series):
                if name in self._words or (words[column] and len(self._words) < _MOST_COLUMNS):
                    self._words[name] += words[column] - int((~np.isnan(values[column])).sum())

    @property
    def _advice(self) -> str:
        if self._named.id or self._named.values:
            return ": correct it, or leave it empty"
        return ": correct it, or choose the columns with --value-column; for a long table give --id-column"

    def _read_ids(self, column: str, block: RowBlock, faults: dict[int, str]) -> list[str]:
        cells = block.column(column)
        names = ["" if cell is None else str(cell).strip() for cell in cells]
        if not all(names) or max(map(len, names)) > _LONGEST_NAME:
            for at, name in enumerate(names):
                if not name:
                    faults.setdefault(at, f"column {column!r}: the series' name is missing: fill it in")
                elif len(name) > _LONGEST_NAME:
                    faults[at] = (
                        f"column {column!r}: a series' name can have at most {_LONGEST_NAME:,} characters"
                    )
        self._has_whole_names &= all(
            type(cell) is int and abs(cell) < 1 << 63 for at, cell in enumerate(cells) if at not in faults
        )
        return names

    def _reject(self, bad: BadRow) -> None:
        if not self._skip:
            raise bad.error()
        self._rejections.add(bad)
        self._rejected += 1
        self._store.reject(bad)

    def _flush(self) -> None:
        if self._waiting:
            owners, points = map(np.concatenate, zip(*self._waiting, strict=True))
            self._waiting.clear()
            self._store.add(list(map(as_stored, self._names)), owners, points)
        self._names, self._waiting_points, self._name_bytes = {}, 0, 0


def _in_blocks(rows: list[Row]) -> Iterator[RowBlock]:
    """JSON rows may each have keys of their own, and a block has every key in every row."""
    whole = block_of(rows)
    step = max(1, _BLOCK_CELLS // max(1, len(whole.names)))
    if step >= len(rows):
        return iter([whole])
    return (block_of(rows[start : start + step]) for start in range(0, len(rows), step))
