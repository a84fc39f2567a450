"""Finds a table's delimiter, its header and how it uses quotes, from its first lines."""

import re
from dataclasses import dataclass
from itertools import compress
from typing import Final, Literal

from memfit.errors import InputError
from memfit.tables.columns import Alternatives, has_columns, listed, loosely, missing_column, takes_words
from memfit.tables.formats.csv_sample import Readings, Record, share_fitting
from memfit.tables.formats.csv_titles import MAX_TITLE_ROWS, header_by_shape, headers_by_name, stacked_header
from memfit.tables.formats.text_input import NOT_UTF8, Sample
from memfit.tables.rows import ReadOptions
from memfit.tables.spans import asked_spans

_MAX_COLUMNS: Final = 16_384  # as in Excel
_QUOTING_BYTES: Final = 64 << 10
_QUOTED_TSV_CELL: Final = re.compile(r'(?<![^\t\r\n])"([^"]*(?:""[^"]*)*)(?:"(?![^\t\r\n])|(\Z))')
_COLUMN_NAME: Final = re.compile(r"[^\W\d][\w.\-]{0,40}(?: \w+)?\Z")

# strict: a cell that opens with a quote must close with one. none: quotes are ordinary characters.
# unknown: the first lines did not say, so each row is judged for itself.
Quoting = Literal["strict", "none", "unknown"]
_Tables = dict[str, list[Record]]


@dataclass(frozen=True)
class Header:
    names: tuple[str, ...]  # distinct and not empty
    cells: list[str]  # as they stand in the file, up to the last that is filled; a row may end there too
    delimiter: str | None  # None: there is one column, and a comma is part of its text
    padded: bool  # a space follows each delimiter
    quoting: Quoting
    lines: int  # up to and including the header
    has_title: bool
    is_in_file: bool  # False if --column-names stands in for it
    has_unread_columns: bool = False  # unnamed last ones, which the start of a stream left empty


def find_header(sample: Sample, usual: str, options: ReadOptions, name: str) -> Header:
    readings = Readings(sample, usual, options)
    tables, at = readings.tables, 0
    if options.column_names:
        delimiter = _delimiter_for(options.column_names, tables, name)
    elif found := _candidates(tables, options.wanted):
        delimiter, at = _only(found, name)
    else:
        raise _no_header(tables, options.wanted, name)
    row = tables[delimiter][at]
    padded = row.reach > 1 and all(cell.startswith(" ") for cell in row.cells[1:] if cell)
    if padded:
        row = next(readings.records(delimiter, row.first_line, padded=True))
    names, cells, lines = row.cells, row.cells[: row.reach], row.last_line + 1
    is_in_file = True
    if not (options.wanted or options.column_names or padded) and (
        stacked := stacked_header(tables[delimiter])
    ):
        names = cells = stacked[1]
        at, lines = 0, tables[delimiter][stacked[0]].last_line + 1
    if options.column_names:
        names = list(options.column_names)
        pairs = zip(cells, names, strict=False)
        is_in_file = row.reach <= len(names) and all(loosely(a) in ("", loosely(b)) for a, b in pairs)
        if not is_in_file:
            padded = padded and all(c[0] == " " for other in tables[delimiter] for c in other.cells[1:2] if c)
            cells, lines = names, row.first_line
    place = f"{name}, line {row.first_line + 1}"
    if re.search("[\udc80-\udcff]", "".join(cells)):
        raise InputError(f"{place}: {NOT_UTF8}")
    quoting: Quoting = "strict"
    if delimiter == "\t" and not options.escape_char:
        quoting = _tsv_quoting(
            sample.data[:_QUOTING_BYTES].decode(errors="replace"),
            readings.lines[row.first_line] if is_in_file else "",
            sample.complete and len(sample.data) <= _QUOTING_BYTES,
        )
    distinct = _distinct_names(names, options.wanted, place)
    between = delimiter if len(names) > 1 else None
    return Header(distinct, cells, between, padded, quoting, lines, at > 0, is_in_file)


def looks_like_table(sample: Sample, options: ReadOptions, surely: bool = False) -> str | None:
    """The delimiter, if the input starts with a header. `surely` asks for more than one column to show it."""
    readings, wanted = Readings(sample, ",", options), options.wanted
    if readings.declared:
        return readings.declared
    for delimiter, at in _candidates(readings.tables, wanted, or_first=False):
        rows = readings.tables[delimiter]
        cells = [cell for cell in rows[at].cells if cell]
        is_regular = share_fitting(rows, at) >= 0.8 and (at == 0 or at + 1 < len(rows))
        is_prose = any(cell.startswith(" ") for cell in cells)
        if len(rows[at].cells) == 1:
            if not surely and at == 0 and any(cells[0] == w.column for option in wanted for w in option):
                return delimiter
        elif (is_regular and not is_prose) if surely else (is_regular or not is_prose or not wanted):
            return delimiter
    for delimiter, rows in () if surely else readings.tables.items():
        # A table that lacks the wanted column is to be refused, not read as lines of text.
        if rows and len(rows[0].cells) > 1 and share_fitting(rows, 0) >= 0.8:
            is_named = len(rows) > 2 and all(_COLUMN_NAME.match(cell) for cell in rows[0].cells[1:])
            if is_named or not wanted or has_columns(wanted, rows[0].cells):
                return delimiter
    return None


def _candidates(tables: _Tables, wanted: Alternatives, or_first: bool = True) -> list[tuple[str, int]]:
    """The delimiters and header rows that read the table equally well."""
    ranks: dict[tuple[str, int], tuple[float, ...]] = {}
    for delimiter, rows in tables.items():
        if wanted:
            for at in headers_by_name(rows, wanted):
                row, fits = rows[at], share_fitting(rows, at) >= 0.5
                # One cell is what a title looks like, and a header under the wrong delimiter.
                is_wide = row.filled > 1 and (at == 0 or (at + 1 < len(rows) and row.cells[1][:1] != " "))
                ranks[delimiter, at] = (is_wide, -row.first_line, fits, len(row.cells) > 1)
        elif (found := header_by_shape(rows)) is not None:
            # In "2024-01-31;1,5" either mark gives two cells, but only one gives nothing but numbers.
            body = rows[found + 1 :]
            digits = sum(len("".join(compress(row.cells, row.numeric))) for row in body[:20])
            ranks[delimiter, found] = (sum(row.fits(rows[found]) for row in body), digits)
    if not ranks and not wanted and or_first:
        ranks = {
            (d, 0): (len(rows[0].cells) > 1, share_fitting(rows, 0)) for d, rows in tables.items() if rows
        }
    top = max(ranks.values(), default=())
    best = [reading for reading, rank in ranks.items() if rank == top]
    is_one_column = all(len(tables[delimiter][at].cells) == 1 for delimiter, at in best)
    return best[:1] if is_one_column else best


def _only(found: list[tuple[str, int]], name: str) -> tuple[str, int]:
    if len(found) > 1:
        marks = " or by ".join(repr(delimiter) for delimiter, _ in found)
        raise InputError(
            f"{name}, line 1: its cells could be separated by {marks}: say which with --delimiter"
        )
    return found[0]


def _delimiter_for(names: tuple[str, ...], tables: _Tables, name: str) -> str:
    """The one that gives the most rows a cell for each name."""
    header = Record(list(names), 0, 0)
    shares = {d: sum(row.fits(header) for row in rows) / len(rows) for d, rows in tables.items() if rows}
    if not shares:
        raise InputError(f"{name} has no row in its first lines: delete the blank ones, or shorten the first")
    if len(names) == 1:
        return next(iter(shares))
    if (best := max(shares.values())) < 0.5:
        row = max((tables[delimiter][0] for delimiter in shares), key=lambda row: len(row.cells))
        raise InputError(
            f"{name}, line {row.first_line + 1}: --column-names gives {len(names)} names, and its cells are "
            f"{listed(row.cells)}: give a name for each, or say what separates them with --delimiter"
        )
    return _only([(delimiter, 0) for delimiter, share in shares.items() if share == best], name)[0]


def _distinct_names(cells: list[str], wanted: Alternatives, place: str) -> tuple[str, ...]:
    if len(cells) > _MAX_COLUMNS:
        raise InputError(
            f"{place}: it has over {_MAX_COLUMNS:,} columns: if its rows and columns are swapped, transpose "
            "it"
        )
    needed = {loosely(w.column) for alternative in wanted for w in alternative}
    exact = {w.column for alternative in wanted for w in alternative} & set(cells)
    taken = set(cells)
    names: dict[str, None] = {}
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
        names[cell] = None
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


def _no_header(tables: _Tables, wanted: Alternatives, name: str) -> InputError:
    def fit(rows: list[Record]) -> tuple[int, int]:
        widths = [len(row.cells) for row in rows]
        return max(((widths.count(width), width) for width in set(widths) if width > 1), default=(0, 1))

    rows = max(tables.values(), key=fit)
    if not rows:
        return InputError(f"{name} has no header in its first lines: its first line should name the columns")
    count, width = fit(rows)
    likely = rows[0]
    if count * 2 > len(rows):
        likely = next((row for row in rows if len(row.cells) == width and row.filled > 1), likely)
    naming = "name all its columns in order with --column-names, as in --column-names id,label,text"
    if has_columns(wanted, likely.cells) and likely is rows[0]:
        return InputError(
            f"{name}, line {likely.first_line + 1}: {listed(likely.cells)} could be a header or a row of "
            f"data: {naming}. If the first line has those same names, it is read as the header"
        )
    hint = f"; if the file has no header, {naming}"
    if all(takes_words([alternative]) for alternative in wanted):
        hint = "; this job reads words and their tags, from CoNLL or from lists in two columns"
        hint += ", or a text and its spans" * bool(asked_spans(wanted))
    elif width == 1:
        hint += ", or use --input-format txt to read each line as a text; --delimiter names another separator"
    if row := next((row for row in rows[1:MAX_TITLE_ROWS] if has_columns(wanted, row.cells)), None):
        hint = f"; if line {row.first_line + 1} is the header, delete the lines above it{hint}"
        likely = rows[0] if has_columns(wanted, likely.cells) else likely
    return missing_column(wanted, [cell for cell in likely.cells if cell], name, hint)
