"""Which columns of a table hold its times, its series' names and its values."""

import re
from collections.abc import Collection
from copy import copy
from dataclasses import dataclass
from typing import Any, Final

from memfit.errors import InputError
from memfit.forecast.series.formats import TimeFormat
from memfit.forecast.series.packed import PackedDates
from memfit.forecast.series.times import Stamp, match_clock, read_time
from memfit.tables.blocks import RowBlock
from memfit.tables.columns import find_column, listed, loosely
from memfit.tables.cost import Unusable
from memfit.tables.rows import Row

_TIME_NAMES: Final = (
    *("timestamp", "datetime", "date", "time", "ds", "period"),
    *("day", "week", "month", "quarter", "year", "t", "step"),
)
# What pandas, R and our own reader call an index that was saved with no name.
_INDEX: Final = re.compile(r"column_1_*|unnamed: 0|index|__index_level_0__")
_NUMERAL: Final = re.compile(r"[+-]?[0-9]+([.,][0-9]+)?")
_DATE_PARTS: Final = ("year", "quarter", "month", "week", "day")
_DIRECTIVES: Final = {
    **dict(zip(_DATE_PARTS, ("%Y", "%q", "%m", "%V", "%d"), strict=True)),
    "hour": "%H",
    "minute": "%M",
    "second": "%S",
}
_SAMPLE_ROWS: Final = 8


@dataclass(frozen=True)
class ColumnChoice:
    """What the flags say."""

    time: str | tuple[str, ...] | None = None  # a text may name several, unless a column has that name
    id: str | None = None
    values: tuple[str, ...] | None = None
    time_format: str | None = None
    decimal: str | None = None
    covariates: tuple[str, ...] = ()
    categorical: tuple[str, ...] = ()  # among them


@dataclass(frozen=True)
class SeriesColumns:
    """Under one input's own names."""

    time: str | None
    joined: tuple[str, ...]  # the rest of the time, such as the time of day, if it has columns of its own
    id: str | None
    values: tuple[str, ...] | None  # None: all the others
    covariates: tuple[str, ...]
    indexes: tuple[str, ...] = ()

    @property
    def heading(self) -> str:
        return ",".join((self.time or "", *self.joined))

    def times(self, block: RowBlock) -> list[Any]:
        dates = block.column(self.time or "")
        if not self.joined:
            return dates
        rows = zip(dates, *map(block.column, self.joined), strict=True)
        return [" ".join(map(_as_part, row)) if _as_part(row[0]) else None for row in rows]

    def series_among(self, names: Collection[str]) -> list[str]:
        others = {self.time, *self.joined, self.id, *self.covariates, *self.indexes}
        return list(self.values or (name for name in names if name not in others))


def with_empty_values(columns: SeriesColumns, series: list[str], block: RowBlock) -> RowBlock:
    """Rows that have nothing but times, ids and covariates carry the future, as in a file of its own."""
    own, expected = set(map(loosely, block.names)), (*series, *columns.covariates)
    others = set(map(loosely, filter(None, (columns.time, *columns.joined, columns.id, *columns.covariates))))
    if not all(name in others or _INDEX.fullmatch(name) for name in own):
        return block
    empty = dict.fromkeys(name for name in expected if loosely(name) not in own)

    def row(at: int) -> Row:
        found = copy(block.row(at))
        found.cells = {**found.cells, **empty}
        return found

    def column(name: str) -> list[Any]:
        return [None] * len(block.lines) if name in empty else block.column(name)

    return RowBlock(block.lines, [*block.names, *empty], column, row)


def _as_part(cell: Any) -> str:
    """A column of whole numbers may have been through floats."""
    text = "" if cell is None else str(cell).strip()
    return text[:-2] if text.endswith(".0") and text[:-2].isdecimal() else text


def time_names(time: str | tuple[str, ...]) -> tuple[str, ...]:
    return tuple(name.strip() for name in time.split(",")) if isinstance(time, str) else time


def format_of_parts(time: str | tuple[str, ...] | None) -> str | None:
    """The format of columns that are all named for what they hold, such as year,month."""
    parts = [loosely(name) for name in time_names(time or ())]
    if len(parts) < 2 or "year" not in parts or not all(part in _DIRECTIVES for part in parts):
        return None
    return " ".join(_DIRECTIVES[part] for part in parts)


def find_columns(named: ColumnChoice, block: RowBlock) -> SeriesColumns:
    """From an input's first rows."""
    cells, where = block.row(0).cells, block.row(0).file
    format = TimeFormat(named.time_format) if named.time_format else None

    def find(column: str, flag: str, names: Collection[str] = cells) -> str:
        if (found := find_column(column, names, where, flag)) is None:
            raise InputError(f"{where} has no column {column!r}, which {flag} names; it has {listed(cells)}")
        return found

    id_column = None if named.id is None else find(named.id, "--id-column")
    values = named.values and tuple(find(column, "--value-column") for column in named.values)
    covariates = tuple(find(column, "--covariates", block.names) for column in named.covariates)
    taken = [id_column, *(values or ()), *covariates]
    if twice := [name for name in covariates if taken.count(name) > 1]:
        raise InputError(
            f"{where}: {twice[0]!r} is named twice, or also as an id or a value: correct --covariates"
        )
    free, joined = [name for name in cells if name not in taken], list[str]()
    indexes = tuple(name for name in free if _INDEX.fullmatch(loosely(name)))
    if named.time is None:
        _refuse_headerless(list(cells), where)
        time = _find_time(block, free, () if id_column else indexes, format)
        if time is None:
            _refuse_untimed(block, free, named)
    else:
        names = time_names(named.time)
        if isinstance(named.time, str) and find_column(named.time, cells, where, "--time-column"):
            names = (named.time,)
        time, *joined = (find(name, "--time-column") for name in names)
    for name in (time, *joined) if time else ():
        if name not in free and not (joined and name in covariates):  # an hour may be a covariate too
            raise InputError(
                f"{where}: {name!r} cannot be the time and also an id, a value or a covariate: name another "
                "column"
            )
    others = (name for name in free if name != time and name not in joined)
    clocks = [name for name in others if isinstance(cells[name], str) and match_clock(cells[name])]
    if (
        time
        and clocks
        and _is_date(" ".join(_as_part(cells[name]) for name in (time, *joined, clocks[0])), format)
    ):
        joined.append(clocks[0])
    columns = SeriesColumns(time, tuple(joined), id_column, values or None, covariates, indexes)
    series = columns.series_among(cells)
    if not series:
        raise InputError(f"{where} has no column of values; its columns are {listed(cells)}")
    if id_column is None:
        return columns
    if len(series) > 1 or series == [id_column]:
        raise InputError(
            f"{where}: with --id-column, name the one column of values with --value-column: {listed(series)}"
        )
    return SeriesColumns(time, tuple(joined), id_column, tuple(series), covariates)


def _time_of(cell: Any, format: TimeFormat | None = None) -> Stamp | int | None:
    try:
        return format.read(cell) if format else read_time(cell)
    except Unusable:
        return None


def _is_date(cell: Any, format: TimeFormat | None = None) -> bool:
    return isinstance(_time_of(cell, format), Stamp)


def _find_time(
    block: RowBlock, names: list[str], indexes: tuple[str, ...], format: TimeFormat | None
) -> str | None:
    """A heading decides, then what the cells hold."""
    where, by_name = block.row(0).file, {loosely(name): name for name in reversed(names)}
    rows = [block.row(at).cells for at in range(min(_SAMPLE_ROWS, len(block.lines)))]
    usual = [by_name[name] for name in _TIME_NAMES if name in by_name]
    dates = (name for name in (*usual, *names) if any(_is_date(row.get(name)) for row in rows))
    if (time := next(dates, None)) in usual:
        return time
    dated = [time, *dates] if time else []
    if format and not dated:  # a column of values may fit it too, so all the rows must
        fitting = [name for name in names if all(_is_date(row.get(name), format) for row in rows)]
        dated = [name for name in usual if name in fitting][:1] or fitting
    if len(dated) > 1:
        raise InputError(f"{where}: {listed(dated)} could each be the time: name one with --time-column")
    parts = [by_name[name] for name in _DIRECTIVES if name in by_name]
    if not dated and len(by_name.keys() & _DATE_PARTS) > 1:
        raise InputError(
            f"{where} spreads its dates over the columns {listed(parts)}: name them all, as in "
            f"--time-column {','.join(parts)}. If one column has the whole time, name that one"
        )
    if usual and loosely(usual[0]) in ("t", "step") and usual[0] != names[0]:
        usual = []  # a temperature, or a count of steps
    return next(iter((*dated, *usual, *indexes)), None)


def _refuse_untimed(block: RowBlock, free: list[str], named: ColumnChoice) -> None:
    """With no time column rows are taken in order, unless the table shows that it has another layout."""
    where, (first, *others) = block.row(0).file, block.names
    if named.time_format:
        raise InputError(f"{where}: no column fits --time-format: name the time with --time-column")
    for name in free:
        if _may_be_times(block.column(name), name):
            raise InputError(
                f"{where}: the column {name!r} may hold times or values: name it with --time-column, or "
                "among the series with --value-column"
            )
    labels, cells = block.column(first), block.row(0).cells
    if (
        not named.values
        and len(others) > 2
        and len(set(map(str, labels))) == len(labels)
        and all(isinstance(label, str) and re.search(r"[^\W\deE]", label) for label in labels)
        and all(_NUMERAL.fullmatch(str(cells.get(name)).strip()) for name in others[:3])
    ):
        raise InputError(
            f"{where} seems to have a series in each row, such as {labels[0][:60]!r}, and a column for each "
            "step: transpose it, so that each step has a row. If the rows are steps, choose the series with "
            "--value-column"
        )


def _may_be_times(cells: list[Any], heading: str) -> bool:
    """Numbers in order that spell years or dates, or lie where times since 1970 do."""
    numbers: dict[int, None] = {}
    for cell in cells[: 8 * _SAMPLE_ROWS]:
        if not isinstance(millionths := _time_of(cell), int):
            return False
        numbers[millionths] = None
    order = list(numbers)
    if len(cells) < 3 or len(order) < 2 or sorted(order) not in (order, order[::-1]):
        return False
    found = PackedDates(order, heading)
    return found.spell_dates or (found.is_even and (found.are_years or bool(found.per_second)))


def _refuse_headerless(names: list[str], where: str) -> None:
    if names and (_is_date(names[0]) or all(_NUMERAL.fullmatch(name.strip()) for name in names)):
        raise InputError(
            f"{where} seems to have no header: its columns would be named {listed(names)}. Add a first line "
            "that names them, or give --column-names"
        )
    if len(names) > 2 and all(map(_is_date, names[1:][-3:])):
        raise InputError(
            f"{where} has a column for each time, such as {names[-1]!r}: transpose it, so that each time "
            "has a row"
        )
