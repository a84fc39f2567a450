"""What a durable output asks of the kind of file or folder that it makes."""

import errno
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, ClassVar, TypeAlias

from memfit.errors import MemfitError
from memfit.job.output.spool import Mark

Json: TypeAlias = dict[str, Any]
Emit: TypeAlias = Callable[[bytes], object]


class Packaging:
    """Turns an append-only spool into the finished output."""

    needs_columns: ClassVar[bool] = False
    writes_columns: ClassVar[bool] = True
    is_folder: ClassVar[bool] = False
    is_in_parts: ClassVar[bool] = False  # any stretch of its spool can be staged alone, as numbered parts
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

    def origin(self, mark: Mark) -> Json | None:
        """What made the rows of a spool that ends there, to be kept beside the output."""
        return None

    def stage(self, spool: Path, staged: Path, rows: int) -> Path:
        """The finished output, on disk: the spool itself or `staged`. The spool must stay resumable."""
        return spool


def explain(error: OSError, name: str, resumable: bool) -> MemfitError:
    """A failed write, in the user's terms."""
    cause = os.strerror(error.errno) if error.errno else str(error)
    again = "run the same command again" + (": it resumes where it stopped" if resumable else "")
    if error.errno in (errno.ENOSPC, errno.EFBIG, errno.EDQUOT):
        return MemfitError(f"the disk is full, writing {name} ({cause}). Free some space and {again}")
    return MemfitError(f"cannot write {name} ({cause}). Fix that and {again}")
