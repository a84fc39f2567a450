"""Finds a table's delimiter, its header and how it uses quotes, from its first lines."""

import csv
import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice, pairwise
from typing import Final, Literal

from memfit.errors import InputError
from memfit.files.columns import Alternatives, has_columns, loosely, missing_column, takes_words
from memfit.files.encoding import NOT_UTF8
from memfit.files.readers.text_input import Sample

_DELIMITERS: Final = ",;\t|"
_MAX_COLUMNS: Final = 16_384  # as in Excel
_SAMPLE_LINES: Final = 200
_QUOTING_BYTES: Final = 64 << 10
_MAX_TITLE_ROWS: Final = 30

_SEP_LINE: Final = re.compile(r'"?sep=([^\w\r\n"])"?[,;\t]*\s*\Z', re.IGNORECASE)
_QUOTED_TSV_CELL: Final = re.compile(r'(?<![^\t\r\n])"([^"]*(?:""[^"]*)*)(?:"(?![^\t\r\n])|(\Z))')
_COLUMN_NAME: Final = re.compile(r"[^\W\d][\w.\-]{0,40}(?: \w+)?\Z")
_NUMERIC: Final = re.compile(r"[-+−(]?[$€£]?[.,]?[0-9][0-9.,:/ '%)TZeE+-]*\Z")
_TIME_NAME: Final = re.compile(r"\Z|(?i:.*(date|time)|ds|day|week|month|year|period)")

# strict: a cell that opens with a quote must close with one. none: quotes are ordinary characters.
# unknown: the first lines did not say, so each row is judged for itself.
Quoting = Literal["strict", "none", "unknown"]


@dataclass(frozen=True)
class Header:
    names: tuple[str, ...]  # distinct and not empty
    delimiter: str | None  # None: there is one column, and a comma is part of its text
    padded: bool  # a space follows each delimiter
    quoting: Quoting
    lines: int  # up to and including the header
    notes: tuple[str, ...]


@dataclass(frozen=True)
class _Record:
    cells: list[str]
    first_line: int  # from 0
    last_line: int

    @property
    def filled(self) -> int:
        return sum(1 for cell in self.cells if cell.strip())


def find_header(sample: Sample, usual: str, wanted: Alternatives, name: str) -> Header:
    """The header is the first row that has the wanted columns, with at most a title above it."""
    lines = _lines(sample)
    delimiters = usual + _DELIMITERS.replace(usual, "")
    if lines and (declared := _SEP_LINE.match(lines[0])):
        delimiters, lines[0] = declared[1], "\n"
    tables = {delimiter: list(_records(lines, delimiter)) for delimiter in delimiters}
    found = [
        (delimiter, at)
        for delimiter, rows in tables.items()
        if (at := _header_index(rows, wanted)) is not None
    ]
    if not wanted:
        found = _by_shape(tables) or found
    if not found:
        raise _no_header(tables, wanted, name)
    # Under the wrong delimiter the header is one cell, or a line of text further down happens to match.
    delimiter, at = min(found, key=lambda f: (tables[f[0]][f[1]].first_line, -len(tables[f[0]][f[1]].cells)))
    header, body = tables[delimiter][at], tables[delimiter][at + 1 :]
    place = f"{name}, line {header.first_line + 1}"
    if any(re.search("[\udc80-\udcff]", cell) for cell in header.cells):
        raise InputError(f"{place}: {NOT_UTF8}")
    notes = []
    if at:
        notes.append(
            f"{name}: the header is on line {header.first_line + 1}; the lines above it were skipped"
        )
    padded = len(header.cells) > 1 and all(cell.startswith(" ") for cell in header.cells[1:] if cell)
    padded = padded and any(header.cells[1:])
    if padded:
        header = next(_records(lines, delimiter, header.first_line, padded=True))
    names = _distinct_names(header, body, wanted, place, notes)
    quoting: Quoting = "strict"
    if delimiter == "\t":
        quoting = _tsv_quoting(
            sample.data[:_QUOTING_BYTES].decode(errors="replace"),
            lines[header.first_line],
            sample.complete and len(sample.data) <= _QUOTING_BYTES,
        )
    one_column = len(header.cells) == 1
    return Header(
        names, None if one_column else delimiter, padded, quoting, header.last_line + 1, tuple(notes)
    )


def looks_like_table(sample: Sample, wanted: Alternatives) -> str | None:
    """The delimiter, if an input with no telling name starts with a header."""
    lines = _lines(sample)
    if lines and _SEP_LINE.match(lines[0]):
        return ","
    if not wanted and (found := _by_shape({one: list(_records(lines, one)) for one in _DELIMITERS})):
        return found[0][0]
    for delimiter in _DELIMITERS:
        rows = list(_records(lines, delimiter))
        if not rows:
            continue
        at = _header_index(rows, wanted)
        first, *others = rows[at or 0 :]
        if len(first.cells) == 1:
            if at == 0 and any(first.cells[0] == w.column for option in wanted for w in option):
                return delimiter
            continue
        regular = sum(len(row.cells) == len(first.cells) for row in others) >= 0.8 * len(others)
        named = all(_COLUMN_NAME.match(cell) for cell in first.cells[1:]) and len(others) > 1
        if regular and (named or at == 0 or (at is not None and others)):
            return delimiter
    return None


def _lines(sample: Sample) -> list[str]:
    return [line.decode(errors="surrogateescape") for line in islice(sample.lines(), _SAMPLE_LINES)]


def _records(lines: list[str], delimiter: str, start: int = 0, padded: bool = False) -> Iterator[_Record]:
    """The rows that are not blank."""
    reader = csv.reader(lines[start:], delimiter=delimiter, skipinitialspace=padded)
    line = start
    try:
        for cells in reader:
            record = _Record(cells, line, start + reader.line_num - 1)
            line = record.last_line + 1
            if record.filled:
                yield record
    except csv.Error:  # a cell past the csv module's limit; the real reader has none
        return


def _header_index(rows: list[_Record], wanted: Alternatives) -> int | None:
    for at, row in enumerate(rows[:_MAX_TITLE_ROWS]):
        if not wanted or has_columns(wanted, (cell.strip(' "') for cell in row.cells)):
            if at == 0:
                return at
            # A row of data may hold the word "text" too: then the row above it is as full as it is.
            above = rows[at - 1]
            set_apart = above.last_line + 1 < row.first_line and (at < 8 or above.filled < row.filled)
            is_title = above.filled < row.filled or (above.filled == 1 and at <= 3)
            if (set_apart and rows[0].filled <= max(2, row.filled - 1)) or above.cells[0].startswith("#"):
                return at
            if is_title and all(
                title.filled < max(row.filled, 2) or title.filled == 2 for title in rows[:at]
            ):
                return at
    return None


def _by_shape(tables: dict[str, list[_Record]]) -> list[tuple[str, int]]:
    """With no column to look for: the last row of names above rows of its own width that hold numbers."""
    choices = []
    for delimiter, rows in tables.items():
        for at, (row, below) in enumerate(pairwise(rows[: _MAX_TITLE_ROWS + 1])):
            if _is_data(below):
                width = len(row.cells)
                if width > 1 and row.filled >= min(width, below.filled) - 1 and not _is_data(row):
                    fitting = sum(other.filled <= width <= len(other.cells) for other in rows[at + 1 :])
                    choices.append((fitting, width, delimiter, _above_units(rows, at)))
                    break
    fitting, _, delimiter, at = max(choices, key=lambda choice: choice[:2], default=(0, 0, "", 0))
    return [(delimiter, at)] if fitting and 2 * fitting >= len(tables[delimiter]) - at - 1 else []


def _above_units(rows: list[_Record], at: int) -> int:
    """Of two full rows of words, the second is not the header: it holds units, or is a row to be refused."""
    while at and rows[at - 1].last_line + 1 == rows[at].first_line:
        above = rows[at - 1]
        if len(above.cells) != len(rows[at].cells) or above.filled < rows[at].filled or _is_data(above):
            break
        at -= 1
    return at


def _is_data(row: _Record) -> bool:
    """A header may name its columns by numbers, but not its first."""
    cells = [cell.strip() for cell in row.cells]
    numbers = sum(bool(_NUMERIC.match(cell)) for cell in cells)
    return numbers > 0 and not (numbers == len(cells) - 1 and _TIME_NAME.match(cells[0]))


def _distinct_names(
    header: _Record, body: list[_Record], wanted: Alternatives, place: str, notes: list[str]
) -> tuple[str, ...]:
    cells = list(header.cells)
    used = max((at for row in body for at, cell in enumerate(row.cells) if cell.strip()), default=0)
    while not cells[-1].strip() and len(cells) - 1 > used:  # trailing delimiters
        cells.pop()
    if len(cells) > _MAX_COLUMNS:
        raise InputError(f"{place}: it has over {_MAX_COLUMNS:,} columns: is the file turned on its side?")
    needed = {loosely(w.column) for alternative in wanted for w in alternative}
    exact = {w.column for alternative in wanted for w in alternative} & set(cells)
    taken = set(cells)
    names: dict[str, None] = {}
    renamed = []
    for number, cell in enumerate(cells, 1):
        if cell in names and (cell in exact or loosely(cell) in needed - set(map(loosely, exact))):
            raise InputError(
                f"{place}: two columns are named {cell!r}: rename the one that should not be read"
            )
        if cell in names or not cell.strip():
            cell = f"{cell if cell.strip() else 'column'}_{number}"
            while cell in taken:
                cell += "_"
            taken.add(cell)
            renamed.append(cell)
        names[cell] = None
    if renamed:
        notes.append(f"{place}: columns with no name, or a repeated one, became {', '.join(renamed[:8])}")
    return tuple(names)


def _tsv_quoting(text: str, header_line: str, complete: bool) -> Quoting:
    """Spreadsheets and pandas quote cells of a TSV; most other programs write quotes as they come."""
    quoted = bool(_QUOTED_TSV_CELL.search(header_line))
    accounted = 0
    for match in _QUOTED_TSV_CELL.finditer(text):
        if match[2] is None or not complete:
            accounted += match[0].count('"')
        if match[2] is None:
            # Only quoting explains a doubled quote, or a line break or a tab without the other.
            quoted = quoted or '""' in match[1] or ("\n" in match[1]) != ("\t" in match[1])
    stray = text.count('"') > accounted
    if quoted == stray:
        return "unknown"
    return "strict" if quoted else "none"


def _no_header(tables: dict[str, list[_Record]], wanted: Alternatives, name: str) -> InputError:
    def fit(rows: list[_Record]) -> tuple[int, int]:
        widths = [len(row.cells) for row in rows]
        return max(((widths.count(width), width) for width in set(widths) if width > 1), default=(0, 1))

    rows = max(tables.values(), key=fit)
    if not rows:
        return InputError(f"{name} has no header in its first lines: its first line should name the columns")
    count, width = fit(rows)
    likely = rows[0]
    if count * 2 > len(rows):
        likely = next((row for row in rows if len(row.cells) == width and row.filled > 1), likely)
    hint = "; if the file has no header, add one, or use --input-format txt to read each line as a text"
    if all(takes_words([alternative]) for alternative in wanted):
        hint = "; this job reads words and their tags, from CoNLL or from lists in two columns"
    for row in rows[1:_MAX_TITLE_ROWS]:
        if has_columns(wanted, row.cells):
            hint = f"; if line {row.first_line + 1} is the header, delete the lines above it"
            break
    return missing_column(wanted, [cell for cell in likely.cells if cell], name, hint)
