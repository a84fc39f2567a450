"""One input, as `Source` sees it: what the reader of every format provides.

`Source` does the rest: choosing columns, cleaning fields, --limit, --shard, raising or passing on bad rows,
checksums, and noticing that a file changed.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from memfit.tables.blocks import RowBlock
from memfit.tables.rows import BadRow, Row
from memfit.tables.storage.listing import Listing


def arrow_format(start: bytes) -> str | None:
    """What a file's first eight bytes say that it is."""
    if start.startswith(b"PAR1\x15"):
        return "parquet"
    return "arrow" if start.startswith((b"ARROW1\0\0", b"\xff\xff\xff\xff")) else None


class Opening:
    """What the tables of one source share."""

    def __init__(self, scratch: Path | None = None) -> None:
        self.scratch = scratch  # the folder to prefer for scratch files
        self.plans = Listing(scratch)  # for each Parquet file, since planning one takes a pass over it
        self.part_cells: dict[str, None] = {}  # the kept columns of all the parts of folders
        self.part_fields: tuple[str, Mapping[str, str]] = "", {}  # the latest part's folder and fields


@dataclass(frozen=True)
class Selection:
    """The columns to read, under the input's own names. No others need be read."""

    fields: Mapping[str, str]  # role to column, for `Row.fields`
    cells: tuple[str, ...]  # for `Row.cells`, in order


class Table:
    """It holds no file and no buffer, except inside `rows`. It may be opened anew for each pass."""

    name: str  # for `Row.file` and messages
    columns: Mapping[str, Any] | None  # with a `pyarrow.DataType` or a `Kind`; None if each row names its own
    paths: Sequence[Path]  # the file that the rows come from; none for a stream or an object in memory
    notes: Sequence[str]  # what was detected that the user should hear of
    buffer_bytes: int  # the most that `rows` holds for the selected columns, apart from the rows themselves
    row_count: int | None = None  # exact, if it is known without reading rows
    rereadable = True  # `rows` can be called twice

    delimiter: str | None = None  # between a CSV's cells
    document_path = ""  # if it is one document: the `path` of its row
    may_be_blank = False  # if it has no columns it has no rows, and that is no error
    is_running_text = False  # its rows are the lines of a document
    # The rules that it is read by and that an earlier release lacked. They are part of a job's identity, so
    # that an output which that release misread is not taken to be up to date.
    rules: tuple[str, ...] = ()
    column_hint = ""  # ends the message about a column of words that is missing
    # Blank records that were left out though they could be rows: before the last row read, and after it.
    blank_lines = trailing_blank_lines = 0

    # Where `columns` is None: the keys of the first rows; how those spell the names in --keep-columns; and
    # whether a row with the task's columns has been seen.
    first_keys: Collection[str] = ()
    kept_names: Mapping[str, str] = {}
    settled = True

    @property
    def largest_record_bytes(self) -> int:
        """Of what has been read, also if it gave no row: a blank line, a paragraph with no questions."""
        return 0

    def select(self, selection: Selection) -> None:
        """Called once, before `buffer_bytes` and `rows`, unless `columns` is None.

        Raises InputError if a column cannot be used as it is asked for.
        """
        raise NotImplementedError

    def rows(self, limit_bytes: int, start: int = 0) -> Iterator[Row | BadRow]:
        """A `Row` or a `BadRow` for each row from `start`, which is 0 unless `row_count` is known.

        A row over the limit is a `BadRow`, whether or not they are skipped; only a fault that ends the input
        raises, and that is `RowOverLimit` if a higher limit may mend it. `Row.fields` is a new dict of plain
        values as they stand in the input. The iterator may be dropped before its end.
        Plans rest on each row's `size_bytes` and `held_bytes`, so neither may be too low.
        """
        raise NotImplementedError

    def blocks(self, limit_bytes: int) -> Iterator[Row | BadRow | RowBlock]:
        """The same rows, many at once where that is faster."""
        return self.rows(limit_bytes)

    def check_columns(self) -> None:
        """After a pass: raises if there were rows, and none had the task's columns."""

    def spool(self, folder: Path | None) -> None:
        """Makes a stream whose `columns` is None rereadable, by keeping a copy on disk."""
