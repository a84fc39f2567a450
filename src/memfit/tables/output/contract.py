"""What a job asks of an output, and what an output asks of a file format."""

import errno
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Container, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Protocol, TypeAlias

from memfit.errors import InputError, MemfitError
from memfit.tables.rows import BadRow, ResultColumn, Row, Scan

Json: TypeAlias = dict[str, Any]
Emit: TypeAlias = Callable[[bytes], object]


class Output(Protocol):
    """Call `check`, `start`, then `write` or `reject` for each row in order, `finish`; always `close`.

    An `identity` is JSON that names the job's input, model and options; None means that the job
    cannot resume. A `tally` is the job's own JSON, saved with the rows.
    """

    @property
    def needs_columns(self) -> bool:
        """Whether `start` needs `Scan.columns`."""

    @property
    def writes_columns(self) -> bool:
        """Whether it takes any of the input's."""

    @property
    def is_stream(self) -> bool: ...

    @property
    def is_parquet(self) -> bool:
        """Whether `Scan.columns` may have Arrow's types."""

    @property
    def folder(self) -> Path | None:
        """An existing folder on the output's disk."""

    @property
    def rejected_path(self) -> Path | None:
        """Where rejected rows go, if there are any; None if they go to stderr."""

    @property
    def buffer_bytes(self) -> int:
        """The most resident memory that writing adds, apart from the row being written."""

    @property
    def finish_bytes(self) -> int:
        """The same, during `finish`."""

    @property
    def peak_bytes(self) -> int:
        """The most that the rows so far take on the output's disk, until they are published."""

    @property
    def escaped(self) -> int:
        """The cells that this run has changed, so that a spreadsheet does not run them."""

    def limit_to(self, limit_bytes: int) -> None:
        """Stop the job before `peak_bytes` passes this."""

    def expect(self, columns: int) -> None:
        """Have `buffer_bytes` and `finish_bytes` allow for so many columns, nested fields included."""

    def disk_bytes(self, rows: int, cell_bytes: int, result_bytes: int) -> int:
        """Roughly the most disk in use at once, given a row's mean sizes as JSON."""

    def check(self, identity: Json | None, overwrite: bool, inputs: Iterable[Path]) -> Json | None:
        """Refuse an output that may not be written. Gives the tally if this job has nothing left to do."""

    def start(self, identity: Json | None, scan: Scan, overwrite: bool) -> tuple[int, Json]:
        """Lock the output. Gives the rows already done and the tally saved with them."""

    def write(self, row: Row, result: Any) -> None: ...

    def reject(self, bad: BadRow) -> None: ...

    def checkpoint(self, tally: Json) -> None:
        """Make every row so far survive a crash."""

    def finish(self, tally: Json) -> None: ...

    def abandon(self) -> None:
        """Have `close` drop the saved rows, which no later run should go on from."""

    def close(self) -> None: ...


@dataclass(frozen=True)
class Style:
    result: ResultColumn
    raw_csv: bool = False


class Packaging:
    """Turns an append-only spool into the finished output."""

    needs_columns: ClassVar[bool] = False
    writes_columns: ClassVar[bool] = True
    is_folder: ClassVar[bool] = False
    is_parquet: ClassVar[bool] = False
    is_part: ClassVar[bool] = False  # whether reading a folder that holds it would read it
    reserved_bytes: ClassVar[int] = 0  # at the spool's start, for `stage` to fill in
    copies: ClassVar[int] = 1  # of the rows, on disk at once

    # The spool's buffer, a piece of a row, and library pages first touched by writing.
    # tests/tables/test_write_memory.py prints what is measured against these (pytest -s).
    buffer_bytes = finish_bytes = 1 << 20

    @property
    def layout(self) -> object:
        """What a spool's bytes depend on, besides the class, the columns and the job."""
        return None

    def begin(self, columns: Mapping[str, Any]) -> None:
        """Take the kept columns' types."""

    def header(self) -> bytes:
        """The start of a new spool."""
        return b""

    def skip(self, emit: Emit) -> None:
        """Stand in for a rejected row."""

    def flush(self, emit: Emit) -> None:
        """Emit the rows that are held back."""

    def stage(self, spool: Path, staged: Path, rows: int) -> Path:
        """The finished output, on disk: the spool itself or `staged`. The spool must stay resumable."""
        return spool


class Format(Packaging, ABC):
    """Also turns each row and its result into bytes for the spool."""

    escaped = 0

    def __init__(self, style: Style) -> None:
        self.result = style.result

    def expect(self, columns: int) -> None:
        """For a format that holds something for each column."""

    @property
    def layout(self) -> object:
        return self.result

    def disk_bytes(self, rows: int, cell_bytes: int, result_bytes: int) -> int:
        return rows * (cell_bytes + result_bytes + len(self.result.name) + 5)

    def begin(self, columns: Mapping[str, Any]) -> None:
        refuse_clash(self.result, columns)

    @abstractmethod
    def write(self, row: Row, result: Any, emit: Emit) -> None: ...


def refuse_clash(result: ResultColumn, names: Container[str], row: Row | None = None) -> None:
    if result.name in names:
        raise InputError(
            f"{row.place if row else 'the input'} already has a column named {result.name!r}: give the "
            "result another name with --output-column, or leave that column out with --keep-columns"
        )


def explain(error: OSError, name: str, resumable: bool) -> MemfitError:
    """A failed write, in the user's terms."""
    cause = os.strerror(error.errno) if error.errno else str(error)
    again = "run the same command again" + (": it resumes where it stopped" if resumable else "")
    if error.errno in (errno.ENOSPC, errno.EFBIG, errno.EDQUOT):
        return MemfitError(f"the disk is full, writing {name} ({cause}). Free some space and {again}")
    return MemfitError(f"cannot write {name} ({cause}). Mend that and {again}")
