"""Notices that an input has changed: between runs by its content, and during one by its stat."""

import os
import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Final

from memfit.tables.storage.remote import ObjectPath
from memfit.tables.streams import unreadable

_BLOCK_BYTES: Final = 256 << 10
_START_BYTES: Final = 16 << 20


def describe(path: Path, whole: bool) -> dict[str, Any]:
    """Unless `whole`, a large file is known by its start and the time it was last written."""
    if isinstance(path, ObjectPath):  # it is known by its ETag, so none of it is fetched
        found = path.stat()
        return {"name": path.name, "bytes": found.st_size, "crc32": found.st_mtime_ns}
    checksum = done = 0
    try:
        with path.open("rb", buffering=0) as file:
            status = os.fstat(file.fileno())
            while (whole or done < _START_BYTES) and (block := file.read(_BLOCK_BYTES)):
                checksum = zlib.crc32(block, checksum)
                done += len(block)
    except OSError as error:
        raise unreadable(str(path), error) from None
    name = os.fsencode(path.name).decode(errors="replace")
    facts: dict[str, Any] = {"name": name, "bytes": status.st_size, "crc32": checksum}
    if done < status.st_size:
        facts["modified_ns"] = status.st_mtime_ns
    return facts


def stamp(paths: Iterable[Path]) -> int | None:
    """A number that changes when any of the files is written; None if one is gone."""
    found = 0
    try:
        for status in (path.stat() for path in paths):
            found = hash((found, status.st_size, status.st_mtime_ns))
    except OSError:
        return None
    return found
