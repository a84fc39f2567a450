"""Which columns of a table hold its times, its series' names and its values."""

import re
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, Final

from memfit.errors import InputError
from memfit.files.blocks import Block
from memfit.files.columns import find_column, listed, loosely
from memfit.files.rows import Row
from memfit.series.times import is_clock, is_date

_TIME_NAMES: Final = (
    *("timestamp", "datetime", "date", "time", "ds", "period"),
    *("day", "week", "month", "quarter", "year", "t", "step"),
)
# What pandas, R and our own reader call an index that was saved with no name.
_INDEX: Final = re.compile(r"column_1_*|unnamed: 0|index|__index_level_0__")
_NUMERAL: Final = re.compile(r"[+-]?[0-9]+([.,][0-9]+)?")


@dataclass(frozen=True)
class Named:
    """What the flags say."""

    time: str | None = None
    id: str | None = None
    values: tuple[str, ...] | None = None


@dataclass(frozen=True)
class Columns:
    """Under one input's own names."""

    time: str | None
    clock: str | None  # if the time of day has a column of its own
    id: str | None
    values: tuple[str, ...] | None  # None: all the others
    indexes: tuple[str, ...] = ()

    def times(self, block: Block) -> list[Any]:
        dates = block.column(self.time or "")
        if self.clock is None:
            return dates
        return [
            date and f"{date} {clock or ''}"
            for date, clock in zip(dates, block.column(self.clock), strict=True)
        ]

    def series_among(self, names: Collection[str]) -> list[str]:
        others = {self.time, self.clock, self.id, *self.indexes}
        return list(self.values or (name for name in names if name not in others))


def find_columns(named: Named, row: Row) -> Columns:
    """From an input's first row."""
    cells, where = row.cells, row.file

    def find(column: str, flag: str) -> str:
        if (found := find_column(column, cells, where, flag)) is None:
            raise InputError(f"{where} has no column {column!r}, which {flag} names; it has {listed(cells)}")
        return found

    id_column = None if named.id is None else find(named.id, "--id-column")
    values = named.values and tuple(find(column, "--value-column") for column in named.values)
    free = [name for name in cells if name != id_column and name not in (values or ())]
    indexes = tuple(name for name in free if _INDEX.fullmatch(loosely(name)))
    if named.time is None:
        _refuse_headerless(list(cells), where)
        time = _likely_time(row, free, () if id_column else indexes)
    else:
        time = find(named.time, "--time-column")
    if time is not None and time not in free:
        raise InputError(
            f"{where}: {time!r} cannot be the time and also an id or a value: name another column"
        )
    clocks = [
        name for name in free if name != time and isinstance(cells[name], str) and is_clock(cells[name])
    ]
    clock = clocks[0] if time and clocks and is_date(f"{cells[time]} {cells[clocks[0]]}") else None
    columns = Columns(time, clock, id_column, values or None, indexes)
    series = columns.series_among(cells)
    if not series:
        raise InputError(f"{where} has no column of values; its columns are {listed(cells)}")
    if id_column is None:
        return columns
    if len(series) > 1 or series == [id_column]:
        raise InputError(
            f"{where}: with --id-column, name the one column of values with --value-column: {listed(series)}"
        )
    return Columns(time, clock, id_column, tuple(series))


def _likely_time(row: Row, names: list[str], indexes: tuple[str, ...]) -> str | None:
    by_name = {loosely(name): name for name in reversed(names)}
    usual = [by_name[name] for name in _TIME_NAMES if name in by_name]
    dated = next((name for name in (*usual, *names) if is_date(row.cells[name])), None)
    if dated is None and len(calendar := by_name.keys() & {"year", "quarter", "month", "week", "day"}) > 1:
        raise InputError(
            f"{row.file} spreads its dates over the columns {listed(sorted(calendar))}: join them into one, "
            "or name the time with --time-column"
        )
    if dated is None and usual and loosely(usual[0]) in ("t", "step") and usual[0] != names[0]:
        usual = []  # more likely a temperature, or a count of steps
    return dated or next(iter((*usual, *indexes)), None)


def _refuse_headerless(names: list[str], where: str) -> None:
    if names and (is_date(names[0]) or all(_NUMERAL.fullmatch(name.strip()) for name in names)):
        raise InputError(
            f"{where} seems to have no header: its columns would be named {listed(names)}. Add a first line "
            "that names them"
        )
    if len(names) > 2 and all(map(is_date, names[1:][-3:])):
        raise InputError(
            f"{where} has a column for each time, such as {names[-1]!r}: turn it, so that each time has a row"
        )
