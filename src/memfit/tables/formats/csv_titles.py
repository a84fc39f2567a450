"""Which of a table's first rows is its header. The rows above it are dropped, so none may look like data."""

import re
from collections.abc import Iterator
from itertools import pairwise
from typing import Final

from memfit.tables.columns import Alternatives, has_columns, loosely
from memfit.tables.formats.csv_sample import Record, share_fitting

MAX_TITLE_ROWS: Final = 30
_MAX_CLOSE_TITLE_ROWS: Final = 5  # with no blank line between them and the header
_TIME_NAME: Final = re.compile(r"\Z|(?i:.*(date|time)|ds|day|week|month|year|period)")


def headers_by_name(rows: list[Record], wanted: Alternatives) -> Iterator[int]:
    """The rows that have the wanted columns as headings, with at most a title above them."""
    for at, row in enumerate(rows[:MAX_TITLE_ROWS]):
        if (
            has_columns(wanted, (cell.strip(' "') for cell in row.cells))
            and not _may_be_data(rows, at, wanted)
            and (at == 0 or (share_fitting(rows, at) >= 0.5 and _is_under_title(rows, at)))
        ):
            yield at


def header_by_shape(rows: list[Record]) -> int | None:
    """With no column to look for: the last row of names above rows of its own width that hold numbers."""
    for at, (row, below) in enumerate(pairwise(rows[: MAX_TITLE_ROWS + 1])):
        width = len(row.cells)
        if width > 1 and row.filled >= min(width, below.filled) - 1 and _is_data(below) and not _is_data(row):
            top = _above_units(rows, at)
            # A row of words among rows of numbers is a gap in the data, such as "n/a,n/a".
            is_gap = any(
                above.numeric == below.numeric and (above.numeric[0] or not _is_set_apart(rows, top))
                for above in rows[:top]
            )
            return top if not is_gap and share_fitting(rows, at) >= 0.5 else None
    return None


def stacked_header(rows: list[Record]) -> tuple[int, list[str]] | None:
    """As pandas writes columns of several levels: a row for each level, and one that names only the index.

    It gives that last row's place, and the names. A lower level is part of them if it tells columns apart.
    """
    at = next((at for at, row in enumerate(rows[:_MAX_CLOSE_TITLE_ROWS]) if not all(row.cells[1:])), 0)
    if not 2 <= at < len(rows) - 1 or rows[at].reach != 1 or not rows[at + 1].numeric[0]:
        return None
    if any(row.numeric[0] or len(row.cells) != len(rows[at + 1].cells) for row in rows[: at + 1]):
        return None
    top, *lower = ([cell.strip() for cell in row.cells[1:]] for row in rows[:at])
    levels = [top, *(level for level in lower if len(set(level)) > 1)]
    return at, [rows[at].cells[0], *map(" ".join, zip(*levels, strict=True))]


def _may_be_data(rows: list[Record], at: int, wanted: Alternatives) -> bool:
    """A cell may hold the word "text" too, or the 3 of `--text-column 3`."""
    row = rows[at]
    cells = [loosely(cell) for cell in row.cells]
    asked = {loosely(w.column) for alternative in wanted for w in alternative}
    filled = [cell for cell in cells if cell]
    if filled == list(map(str, range(len(filled)))):  # pandas' headings for columns that have no names
        return False
    places = [place for place, cell in enumerate(cells) if cell in asked]
    if not asked.isdisjoint(set(cells).intersection(map(str, range(len(cells) + 1)))):
        return True
    if row.numeric[0] and cells[0] not in asked:
        # An id or a date, unless the rows below show that it is not one of a series.
        below = [other.cells[0] for other in rows[at + 1 : at + 3] if other.numeric[0]]
        if at > 0 or len({cells[0], *below}) == len(below) + 1 > 1:
            return True
    recurs = any(
        other.cells[place : place + 1] == [row.cells[place]]
        and other.cells[: row.reach] != row.cells[: row.reach]
        for other in rows[at + 1 :]
        for place in places
    )
    return recurs and (at > 0 or any(row.numeric))


def _is_under_title(rows: list[Record], at: int) -> bool:
    header = rows[at]
    is_comment = [row.cells[0].startswith("#") for row in rows]
    # Where rows of data start with # too, it marks a hashtag or a number.
    has_comments = 2 * sum(is_comment[at:]) <= len(rows) - at and not is_comment[at]
    title = [
        row for row, comment in zip(rows[:at], is_comment, strict=False) if not (comment and has_comments)
    ]
    parts = [row.filled if _parts(header) < header.filled else _parts(row) for row in title]
    if not _is_set_apart(rows, at):
        most_rows = _MAX_CLOSE_TITLE_ROWS if header.filled > 1 else 1
        return len(title) <= most_rows and max(parts, default=0) < max(header.filled, 2)
    if header.filled > 2:
        return max(parts, default=0) < header.filled
    # Here a title's "Exported,2024-01-31" is as wide as a row, so it has to start with a line that is not.
    return not title or (len(title) < 8 and parts[0] == 1 and max(parts) <= 2)


def _parts(row: Record) -> int:
    """Its filled cells, but "Reviews, March" and "Exported:,today" are each one phrase."""
    joints = sum(bool(b.strip()) and (b[0] == " " or a.endswith(":")) for a, b in pairwise(row.cells))
    return max(1, row.filled - joints)


def _is_set_apart(rows: list[Record], at: int) -> bool:
    """By a blank line, in a file that does not have one after every row."""
    gaps = [a.last_line + 1 < b.first_line for a, b in pairwise(rows)]
    return at > 0 and gaps[at - 1] and (at == 1 or not all(gaps))


def _above_units(rows: list[Record], at: int) -> int:
    """Of two full rows of words, the second is not the header: it holds units, or is a row to be refused."""
    while at and rows[at - 1].last_line + 1 == rows[at].first_line:
        above = rows[at - 1]
        if len(above.cells) != len(rows[at].cells) or above.filled < rows[at].filled or _is_data(above):
            break
        at -= 1
    return at


def _is_data(row: Record) -> bool:
    """A header may name its columns by numbers, but not its first."""
    numbers = sum(row.numeric)
    return numbers > 0 and not (numbers == len(row.cells) - 1 and _TIME_NAME.match(row.cells[0].strip()))
