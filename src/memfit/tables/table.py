"""One input, as `tables.open` sees it: what every reader provides.

Parquet, Arrow, folders and Python objects are read by `memfit.tables.formats.arrow`, which is imported only
when one is given. It provides:

    def open_arrow(source: object, format: ArrowFormat, options: ReadOptions, opening: Opening) -> Table
        `source` is a Path that exists, or with "object" whatever the caller passed. A stream is
        copied to a file first, and then the Path is /proc/self/fd/N. "arrow" covers Feather and
        both IPC layouts. It reads no rows, and raises InputError for what it cannot read.

    def merge_types(a: Any, b: Any) -> Any
        The type of a column that is `a` in one input and `b` in another. Each is a
        `pyarrow.DataType` or a `Kind` (never both a `Kind`). Raises InputError if there is none.

The source does the rest: choosing columns, cleaning fields, --limit, --shard, raising or passing on
bad rows, checksums, and noticing that a file changed.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Protocol, TypeAlias

from memfit.tables.listing import Listing
from memfit.tables.rows import BadRow, LargeRowAhead, Row
from memfit.tables.table_logs import TableLogs

ArrowFormat: TypeAlias = Literal["parquet", "arrow", "folder", "object"]
Item: TypeAlias = Row | BadRow | LargeRowAhead


def arrow_format(start: bytes) -> ArrowFormat | None:
    """What a file's first eight bytes say that it is."""
    if start.startswith(b"PAR1\x15"):
        return "parquet"
    return "arrow" if start.startswith((b"ARROW1\0\0", b"\xff\xff\xff\xff")) else None


class Opening:
    """What the tables of one source share."""

    def __init__(self, scratch: Path | None = None, one_split: bool = False) -> None:
        self.scratch = scratch  # the folder to prefer for scratch files
        self.one_split = one_split  # the job learns from its rows or is scored on them
        self.logs = TableLogs(scratch)
        self.plans = Listing(scratch)  # for each Parquet file, since planning one takes a pass over it


@dataclass(frozen=True)
class Selection:
    """The columns to read, under the input's own names. No others need be read."""

    fields: Mapping[str, str]  # role to column, for `Row.fields`
    cells: tuple[str, ...]  # for `Row.cells`, in order


class Table(Protocol):
    """One holds no file and no buffer, except inside `rows`. It may be opened anew for each pass."""

    @property
    def name(self) -> str:
        """For `Row.file` and messages."""

    @property
    def columns(self) -> Mapping[str, Any] | None:
        """Names and types (`pyarrow.DataType` or `Kind`); None where each row names its own."""

    @property
    def row_count(self) -> int | None:
        """Exact, and known without reading rows; else None."""

    @property
    def paths(self) -> Iterable[Path]:
        """Every file that the rows come from; none for an object in memory."""

    @property
    def folder(self) -> Path | None:
        """Where its files were searched for, so that a new one there would be read too."""

    @property
    def rereadable(self) -> bool:
        """Whether `rows` can be called twice."""

    @property
    def notes(self) -> Sequence[str]:
        """What was detected that the user should hear of."""

    def select(self, selection: Selection) -> None:
        """Called once, before `buffer_bytes` and `rows`, unless `columns` is None.

        Raises InputError if a column cannot be used as it is asked for.
        """

    @property
    def buffer_bytes(self) -> int:
        """The most that `rows` holds for the selected columns, apart from the rows themselves."""

    def rows(self, large_row_bytes: int, start: int = 0) -> Iterator[Item]:
        """A `Row` or a `BadRow` for each row from `start`, which is 0 unless `row_count` is known.

        A row over `ReadOptions.max_row_bytes` is a `BadRow`, whether or not they are skipped; only
        a fault that ends the input raises. `Row.fields` is a new dict of plain Python values as
        they stand in the input: the source checks and cleans them. `Row.cells` is any Mapping.
        `LARGE_ROW_AHEAD` comes as `Source.read` says. The iterator may be dropped before its end.
        """
