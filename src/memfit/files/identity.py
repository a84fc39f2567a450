"""Notices that an input has changed: between runs by its content, and during one by its stat."""

import os
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Final

from memfit.errors import InputError
from memfit.files.origin import unreadable

_BLOCK_BYTES: Final = 256 << 10
_START_BYTES: Final = 16 << 20


def describe(path: Path, whole: bool) -> dict[str, Any]:
    """Unless `whole`, a large file is known by its start and the time it was last written."""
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


class Watch:
    """Remembers how an input's files stood when it was opened."""

    def __init__(self, name: str, paths: Sequence[Path]) -> None:
        self._name = name
        self._paths = paths
        self._stamp = self._look()

    def check(self) -> None:
        if self._look() != self._stamp:
            raise InputError(f"{self._name} changed while it was being read: run again once it is complete")

    def _look(self) -> int | None:
        try:
            return hash(tuple((s.st_size, s.st_mtime_ns) for s in map(os.stat, self._paths)))
        except OSError:
            return None
