"""What a job keeps for each of its files. There may be millions, so a long listing moves to disk."""

import os
import tempfile
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Final

from memfit.errors import MemfitError
from memfit.memory.sizes import KIB
from memfit.memory.tmpfs import scratch_folder

_HELD_BYTES: Final = 128 * KIB  # of the latest entries, and as much again for the database's cache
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

    @property
    def is_on_disk(self) -> bool:
        return self._database is not None

    def __setitem__(self, key: str, value: str) -> None:
        self._held_bytes += (_ENTRY_BYTES + len(key) + len(value)) * (key not in self._held)
        self._held[key] = value
        if self._held_bytes > _HELD_BYTES:
            self._flush()

    def append(self, value: str) -> None:
        """For a listing that is kept in the order of arrival."""
        self[f"{self._appended:012}"] = value
        self._appended += 1

    def get(self, key: str) -> str | None:
        if self._database is None or key in self._held:
            return self._held.get(key)
        found = self._database.execute("SELECT value FROM entries WHERE key = ?", [_encode(key)]).fetchone()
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
            self._flush()
            for (value,) in self._database.execute("SELECT value FROM entries ORDER BY key"):
                yield _decode(value)

    def starting_with(self, start: str) -> Iterator[str]:
        """The values of the keys that do."""
        if self._database is None:
            yield from [self._held[key] for key in sorted(self._held) if key.startswith(start)]
        else:
            self._flush()
            query = "SELECT value FROM entries WHERE key >= ? AND key < ? ORDER BY key"
            for (value,) in self._database.execute(query, [_encode(start), _encode(start) + b"\xff"]):
                yield _decode(value)

    def _flush(self) -> None:
        import sqlite3  # most jobs do without its 2 MiB

        try:
            if self._database is None:
                self._folder = scratch_folder(self._folder)
                descriptor, path = tempfile.mkstemp(".memfit-tmp", ".", self._folder)
                os.close(descriptor)
                try:
                    self._database = sqlite3.connect(path, isolation_level=None, check_same_thread=False)
                    weakref.finalize(self, self._database.close)
                    self._database.executescript(_SCHEMA)
                finally:
                    os.unlink(path)
            entries = ((_encode(key), _encode(value)) for key, value in self._held.items())
            self._database.executemany("INSERT OR REPLACE INTO entries VALUES (?, ?)", entries)
        except sqlite3.OperationalError as error:
            raise MemfitError(
                f"cannot keep the list of input files in {self._folder} ({error}): free some space"
            ) from error
        self._held, self._held_bytes = {}, 0


@dataclass(frozen=True)
class Paths:
    """Paths that are made anew each time that they are walked."""

    walk: Callable[[], Iterator[Path]]

    def __iter__(self) -> Iterator[Path]:
        return self.walk()


def _encode(text: str) -> bytes:
    """As UTF-8, keys sort as Python's strings do. A file's name may hold lone surrogates."""
    return text.encode(errors="surrogatepass")


def _decode(data: bytes) -> str:
    return data.decode(errors="surrogatepass")
