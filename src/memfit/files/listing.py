"""What a job keeps for each of its files. There may be millions, so a long listing moves to disk."""

import os
import tempfile
import weakref
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Final

from memfit.errors import MemfitError
from memfit.memory.sizes import KIB
from memfit.memory.tmpfs import scratch_folder

_HELD_BYTES: Final = 256 * KIB  # in memory at first, and then as the database's cache
_ENTRY_BYTES: Final = 150  # two strings and their place in a dict, without the characters

_SCHEMA: Final = f"""
    PRAGMA journal_mode = OFF; PRAGMA synchronous = OFF; PRAGMA locking_mode = EXCLUSIVE;
    PRAGMA mmap_size = 0; PRAGMA cache_size = -{_HELD_BYTES // KIB};
    CREATE TABLE entries (key BLOB PRIMARY KEY, value BLOB) WITHOUT ROWID;
    BEGIN;
"""


class Listing:
    """A mapping of strings, in the order of its keys. Its scratch file has no name, and goes when it does."""

    def __init__(self, folder: Path | None = None) -> None:
        self._folder = folder
        self._held: dict[str, str] = {}
        self._held_bytes = self._appended = 0
        self._database: Any = None

    def __setitem__(self, key: str, value: str) -> None:
        if self._database is not None:
            self._execute("INSERT OR REPLACE INTO entries VALUES (?, ?)", key, value)
            return
        self._held_bytes += (_ENTRY_BYTES + len(key) + len(value)) * (key not in self._held)
        self._held[key] = value
        if self._held_bytes > _HELD_BYTES:
            self._move_to_disk()

    def append(self, value: str) -> None:
        """For a listing that is kept in the order of arrival."""
        self[f"{self._appended:012}"] = value
        self._appended += 1

    def get(self, key: str) -> str | None:
        if self._database is None:
            return self._held.get(key)
        found = self._execute("SELECT value FROM entries WHERE key = ?", key).fetchone()
        return found and _decode(found[0])

    def __contains__(self, key: object) -> bool:
        return isinstance(key, str) and self.get(key) is not None

    def __bool__(self) -> bool:
        return bool(self._held) or self._database is not None

    def __iter__(self) -> Iterator[str]:
        """The values."""
        if self._database is None:
            yield from [self._held[key] for key in sorted(self._held)]
        else:
            yield from (_decode(row[0]) for row in self._execute("SELECT value FROM entries ORDER BY key"))

    def _move_to_disk(self) -> None:
        import sqlite3  # most jobs do without its 2 MiB

        self._folder = scratch_folder(self._folder)
        descriptor, path = tempfile.mkstemp(".memfit-tmp", ".", self._folder)
        os.close(descriptor)
        try:
            self._database = sqlite3.connect(path, isolation_level=None, check_same_thread=False)
            weakref.finalize(self, self._database.close)
            self._database.executescript(_SCHEMA)
        except sqlite3.OperationalError as error:
            raise self._failure(error) from error
        finally:
            with suppress(OSError):  # Windows allows it only once the file is closed
                os.unlink(path)
        while self._held:
            self.__setitem__(*self._held.popitem())

    def _execute(self, query: str, *texts: str) -> Any:
        try:
            # As UTF-8, keys sort as Python's strings do. A file's name may hold lone surrogates.
            return self._database.execute(query, [text.encode(errors="surrogatepass") for text in texts])
        except self._database.OperationalError as error:
            raise self._failure(error) from error

    def _failure(self, error: Exception) -> MemfitError:
        return MemfitError(f"cannot keep the list of input files in {self._folder} ({error}): free some space")


@dataclass(frozen=True)
class Paths:
    """Paths that are made anew each time that they are walked."""

    walk: Callable[[], Iterator[Path]]

    def __iter__(self) -> Iterator[Path]:
        return self.walk()


def _decode(data: bytes) -> str:
    return data.decode(errors="surrogatepass")
