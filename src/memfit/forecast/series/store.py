"""A table's points on disk, by series, so that neither their number nor their order matters."""

import os
import sqlite3
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Final, Literal

import numpy as np
from numpy.typing import NDArray

from memfit.errors import MemfitError
from memfit.forecast.series.axis import TIME_FIELDS
from memfit.forecast.series.labels import as_seen
from memfit.memory.sizes import KIB, MIB
from memfit.memory.tmpfs import scratch_folder
from memfit.tables.rows import BadRow

Points = NDArray[Any]
_PLACE: Final = [("input", "<u4"), ("line", "<i8"), ("row", "<i8")]  # the last among the covariates' records
POINT: Final = np.dtype([*TIME_FIELDS, ("value", "<f8"), ("doubt", "u1"), *_PLACE])

_CACHE_BYTES: Final = 2 * MIB
STORE_BYTES: Final = _CACHE_BYTES + 2 * MIB  # with the library's own pages
PIECE_POINTS: Final = 8192

_SCHEMA: Final = f"""
    PRAGMA journal_mode = OFF; PRAGMA synchronous = OFF; PRAGMA locking_mode = EXCLUSIVE;
    PRAGMA mmap_size = 0; PRAGMA cache_size = -{_CACHE_BYTES // KIB};
    CREATE TABLE series (name TEXT UNIQUE, spelled TEXT);
    CREATE TABLE inputs (file, unit);
    CREATE TABLE pieces (name TEXT, points BLOB);
    CREATE INDEX pieces_by_name ON pieces (name);
    CREATE TABLE rejected (file, line, unit, reason, raw);
    CREATE TABLE unfit (name TEXT UNIQUE, file, line, unit, reason, raw);
    CREATE TABLE labels (code INTEGER PRIMARY KEY, label TEXT);
    BEGIN;
"""
_ADD_SERIES: Final = """
    INSERT INTO series VALUES (?, ?) ON CONFLICT (name)
    DO UPDATE SET spelled = NULL WHERE spelled NOT NULL AND excluded.spelled IS NULL
"""


class PointStore:
    """A scratch database with no name on disk. No query of it sorts, so it needs no other file.

    Covariates are in a nameless file beside it. Each row has a record, which a wide table's series share.
    """

    def __init__(self, folder: Path | None) -> None:
        self._folder = scratch_folder(folder)
        descriptor, path = tempfile.mkstemp(".memfit-tmp", ".", self._folder)
        os.close(descriptor)
        try:
            with self._using():
                self._database = sqlite3.connect(path, isolation_level=None)
                self._database.executescript(_SCHEMA)
                self._records = tempfile.TemporaryFile(dir=self._folder)  # noqa: SIM115
        finally:
            os.unlink(path)

    def add(self, names: Sequence[str], owners: NDArray[Any], points: Points) -> None:
        """`owners` has each point's place in `names`. Series keep the order in which they first come.

        Names that look alike are one series, which is spelled plainly if any of them is, else as the first.
        """
        seen = list(map(as_seen, names))
        spellings = ((name, None if name == own else own) for name, own in zip(seen, names, strict=True))
        order = np.argsort(owners, kind="stable")
        ends = np.searchsorted(owners[order], np.arange(len(names) + 1)).tolist()
        data, size = points[order].view(np.uint8).data, POINT.itemsize
        pieces = (
            (name, data[start * size : min(start + PIECE_POINTS, end) * size])
            for name, first, end in zip(seen, ends, ends[1:], strict=False)
            for start in range(first, end, PIECE_POINTS)
        )
        with self._using():
            self._database.executemany(_ADD_SERIES, spellings)
            self._database.executemany("INSERT INTO pieces VALUES (?, ?)", pieces)

    def add_input(self, file: str, unit: str) -> int:
        """Its number, for its points."""
        with self._using():
            added = self._database.execute("INSERT INTO inputs VALUES (?, ?)", (as_stored(file), unit))
            return added.lastrowid or 0

    def bad_row(self, point: Points, reason: str, raw: str) -> BadRow:
        """For the row that a point came from."""
        with self._using():
            found = self._database.execute("SELECT * FROM inputs WHERE rowid = ?", (int(point["input"]),))
            file, unit = found.fetchone()
        return BadRow(file, int(point["line"]), unit, reason, raw)

    def reject(self, bad: BadRow) -> None:
        with self._using():
            self._database.execute("INSERT INTO rejected VALUES (?, ?, ?, ?, ?)", _fields(bad))

    def set_aside(self, name: str, bad: BadRow) -> None:
        """A series that cannot be forecast."""
        with self._using():
            self._database.execute("INSERT INTO unfit VALUES (?, ?, ?, ?, ?, ?)", (name, *_fields(bad)))

    def is_set_aside(self, name: str) -> bool:
        with self._using():
            return bool(self._database.execute("SELECT 1 FROM unfit WHERE name = ?", (name,)).fetchone())

    def rejected(self, table: Literal["rejected", "unfit"]) -> Iterator[BadRow]:
        """The rows, or the series."""
        with self._using():
            query = f"SELECT file, line, unit, reason, raw FROM {table} ORDER BY rowid"
            for fields in self._database.execute(query):
                yield BadRow(*fields)

    def add_records(self, records: bytes) -> None:
        with self._using():
            self._records.write(records)
            self._records.flush()

    def records(self, rows: NDArray[np.int64], size: int) -> bytes:
        """Neighbours are read at once."""
        starts = np.flatnonzero(np.diff(rows, prepend=-2) != 1)
        runs = zip(rows[starts].tolist(), np.diff(starts, append=len(rows)).tolist(), strict=True)
        with self._using():
            return b"".join(os.pread(self._records.fileno(), count * size, row * size) for row, count in runs)

    def add_labels(self, labels: Mapping[float, str]) -> None:
        """Of categories, by their codes."""
        with self._using():
            self._database.executemany("INSERT OR IGNORE INTO labels VALUES (?, ?)", labels.items())

    def label(self, code: float) -> str:
        with self._using():
            return str(
                self._database.execute("SELECT label FROM labels WHERE code = ?", (code,)).fetchone()[0]
            )

    def names(self) -> Iterator[str]:
        with self._using():
            for (name,) in self._database.execute(
                "SELECT coalesce(spelled, name) FROM series ORDER BY rowid"
            ):
                yield name

    def pieces(self, name: str) -> Iterator[bytes]:
        """A series' points, in the order read."""
        with self._using():
            query = "SELECT points FROM pieces WHERE name = ?"
            for (data,) in self._database.execute(query, (as_seen(name),)):
                yield data

    def close(self) -> None:
        self._database.close()
        with suppress(OSError):  # a write that found the disk full has been reported
            self._records.close()

    @contextmanager
    def _using(self) -> Iterator[None]:
        try:
            yield
        except (sqlite3.OperationalError, OSError) as error:
            raise MemfitError(
                f"cannot sort the input in {self._folder} ({error}): free some space, or write elsewhere"
            ) from error


def _fields(bad: BadRow) -> tuple[object, ...]:
    return as_stored(bad.file), bad.line, bad.unit, as_stored(bad.reason), as_stored(bad.raw)


def as_stored(text: str) -> str:
    """JSON can spell a lone surrogate, which UTF-8 cannot."""
    return text if text.isascii() else text.encode(errors="replace").decode()
