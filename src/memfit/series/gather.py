"""One pass over a table's rows, which leaves its points in a `Store`."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Final

import numpy as np
from numpy.typing import NDArray

from memfit.errors import InputError
from memfit.files.cost import Unusable
from memfit.files.fields import row_excerpt
from memfit.files.rows import BadRow, LargeRowAhead, Row
from memfit.memory.sizes import MIB
from memfit.series.axis import Axis, Stored, TimeReader
from memfit.series.columns import Columns, Named, find_columns
from memfit.series.store import POINT, TIME_FIELDS, Points, Store, as_stored
from memfit.series.times import NO_OFFSET, NUMBER
from memfit.series.values import NumberReader

_BATCH_BYTES: Final = MIB  # of rows, before they become arrays
_BATCH_CELLS: Final = 32_768
_WAITING_POINTS: Final = 128 << 10  # before they go to disk
_WAITING_NAME_BYTES: Final = 4 * MIB
_LONGEST_NAME: Final = 1000
_MOST_COLUMNS: Final = 16_384
# A batch and its cells, the spellings of times, the names, and the waiting points three times over.
GATHERING_BYTES: Final = (
    10 * MIB + _WAITING_NAME_BYTES + 3 * (POINT.itemsize + 8) * (_WAITING_POINTS + _BATCH_CELLS)
)


@dataclass(frozen=True)
class Findings:
    """What only the whole table could say."""

    axis: Axis
    factors: NDArray[np.float64]  # for each doubt about a number
    inputs: list[str]  # such as "a.csv, line"
    is_long: bool
    has_whole_names: bool
    notes: list[str]


class Gatherer:
    def __init__(self, named: Named, store: Store, skip_bad_rows: bool) -> None:
        self._named, self._store, self._skip = named, store, skip_bad_rows
        self._times, self._numbers = TimeReader(), NumberReader()
        self._inputs: list[str] = []
        self._names: dict[str, int] = {}
        self._waiting: list[tuple[NDArray[np.int64], Points]] = []
        self._waiting_points = self._name_bytes = self._rows = 0
        self._has_whole_names = named.id is not None
        self._has_points = False
        self._first_bad: BadRow | None = None

    def gather(self, items: Iterable[Row | BadRow | LargeRowAhead], has_semicolons: bool) -> Findings:
        batch: list[Row] = []
        columns, file, held_bytes, is_timed = None, None, 0, None
        for item in items:
            if type(item) is not Row:
                if isinstance(item, BadRow):
                    self._reject(item)
                continue
            if item.file != file or held_bytes > _BATCH_BYTES:
                self._take(columns, batch)
                batch, held_bytes = [], 0
            if item.file != file:
                columns, file = find_columns(self._named, item), item.file
                if is_timed not in (None, columns.time is not None):
                    raise InputError(f"of {file} and the input before it, only one has a time column")
                is_timed = columns.time is not None
                self._inputs.append(f"{file}, {item.unit}")
            batch.append(item)
            held_bytes += item.held_bytes
        self._take(columns, batch)
        self._flush()
        if not self._has_points:
            bad = self._first_bad
            raise InputError(
                f"no row can be used: {bad.place}: {bad.reason}" if bad else "the input has no rows"
            )
        notes = (
            []
            if is_timed
            else ["no time column was found, so rows are taken in order; --time-column names one"]
        )
        axis, factors = self._times.axis(notes), self._numbers.factors(has_semicolons, notes)
        return Findings(axis, factors, self._inputs, self._named.id is not None, self._has_whole_names, notes)

    def _take(self, columns: Columns | None, rows: list[Row]) -> None:
        if columns is None or not rows:
            return
        keys = () if columns.values else dict.fromkeys(key for row in rows for key in row.cells)
        series = columns.series_among(keys)
        if len(series) > _MOST_COLUMNS:
            raise InputError(f"{rows[0].file} has over {_MOST_COLUMNS:,} columns: write it as a long table")
        step = max(1, _BATCH_CELLS // max(1, len(series)))
        for start in range(0, len(rows) if series else 0, step):
            self._convert(columns, series, rows[start : start + step])
            if self._waiting_points >= _WAITING_POINTS or self._name_bytes >= _WAITING_NAME_BYTES:
                self._flush()

    def _convert(self, columns: Columns, series: list[str], rows: list[Row]) -> None:
        faults: dict[int, str] = {}
        points = np.zeros((len(rows), len(series)), POINT)
        self._read_times(columns, rows, points, faults)
        self._read_values(series, rows, points, faults)
        points["input"], points["line"] = len(self._inputs) - 1, np.array([row.line for row in rows])[:, None]
        ids = [] if columns.id is None else self._read_ids(columns.id, rows, faults)
        for at in sorted(faults):
            row = rows[at]
            self._reject(BadRow(row.file, row.line, row.unit, faults[at], row_excerpt(row)))
        if faults:
            points = np.delete(points, list(faults), axis=0)
            ids = [name for at, name in enumerate(ids) if at not in faults]
        if not points.size:
            return
        for name in dict.fromkeys(ids or series):
            if name not in self._names:
                self._names[name] = len(self._names)
                self._name_bytes += name.__sizeof__() + 160
        owners = np.array(list(map(self._names.__getitem__, ids or series)))
        self._waiting.append((owners if ids else np.tile(owners, len(points)), points.ravel()))
        self._waiting_points += points.size
        self._has_points = True

    def _read_times(self, columns: Columns, rows: list[Row], points: Points, faults: dict[int, str]) -> None:
        stamps: list[Stored] = []
        read, cell_of = self._times.read, columns.time_cell
        for at, row in enumerate(rows):
            try:
                stamps.append(
                    read(cell_of(row), row) if columns.time else (NUMBER, 0, self._rows + at, NO_OFFSET)
                )
            except Unusable as error:
                faults[at] = f"column {columns.time!r}: {error}"
                stamps.append((NUMBER, 0, 0, NO_OFFSET))
        self._rows += len(rows)
        for (name, _), values in zip(TIME_FIELDS, zip(*stamps, strict=True), strict=True):
            points[name] = np.array(values)[:, None]

    def _read_values(
        self, series: list[str], rows: list[Row], points: Points, faults: dict[int, str]
    ) -> None:
        cells = [row.cells.get(name) for row in rows for name in series]
        values = self._numbers.read_all(cells)
        if values is None:
            values, doubts = np.zeros(len(cells)), np.zeros(len(cells), np.uint8)
            for at, cell in enumerate(cells):
                number, column = divmod(at, len(series))
                try:
                    values[at], doubts[at] = self._numbers.read(cell, rows[number])
                except Unusable as error:
                    faults.setdefault(number, f"column {series[column][:60]!r}: {error}{self._advice}")
            points["doubt"] = doubts.reshape(points.shape)
        points["value"] = values.reshape(points.shape)

    @property
    def _advice(self) -> str:
        if self._named.id or self._named.values:
            return ": mend it, or leave it empty"
        return ": mend it, or choose the columns with --value-column; for a long table give --id-column"

    def _read_ids(self, column: str, rows: list[Row], faults: dict[int, str]) -> list[str]:
        cells: list[Any] = [row.cells.get(column) for row in rows]
        names = ["" if cell is None else str(cell).strip() for cell in cells]
        if not all(names) or max(map(len, names)) > _LONGEST_NAME:
            for at, name in enumerate(names):
                if not 0 < len(name) <= _LONGEST_NAME:
                    faults[at] = f"column {column!r}: a series' name has 1 to {_LONGEST_NAME:,} characters"
        self._has_whole_names &= all(
            type(cell) is int and abs(cell) < 1 << 63 for at, cell in enumerate(cells) if at not in faults
        )
        return names

    def _reject(self, bad: BadRow) -> None:
        if not self._skip:
            raise InputError(f"{bad.place}: {bad.reason}. --skip-bad-rows sets such rows aside and goes on")
        self._first_bad = self._first_bad or bad
        self._store.reject(bad)

    def _flush(self) -> None:
        if self._waiting:
            owners, points = map(np.concatenate, zip(*self._waiting, strict=True))
            self._waiting.clear()
            self._store.add(list(map(as_stored, self._names)), owners, points)
        self._names, self._waiting_points, self._name_bytes = {}, 0, 0
