"""Files that lie among a table's parts and hold none of its rows: deleted, uncommitted or cached ones."""

import json
import os
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Final, NamedTuple

from memfit.errors import InputError
from memfit.tables.storage.listing import Listing

# These keep old versions of rows among their Parquet files; only the log says which are current.
_LOGS: Final = {"_delta_log": "a Delta", ".hoodie": "a Hudi", "snapshot/LATEST": "a Paimon"}
_ICEBERG_LOG: Final = re.compile(r".*\.metadata\.json.*")
_HIVE_VERSION: Final = re.compile(r"base_[0-9]{7}(?:_v[0-9]+)?|(?:delete_)?delta_[0-9]{7}_[0-9]{7}.*")
_STREAM_LOG: Final = "_spark_metadata"
_DATASETS_CACHE: Final = re.compile(r"cache-[0-9a-f]{16}.*\.arrow")

_NOT_COMMITTED: Final = "that Spark's stream has not committed"
_UNFINISHED: Final = "that a writer has not finished (in _temporary)"
_CACHED: Final = "that `datasets` cached for `map` or `filter`"


class StreamLog(NamedTuple):
    folder: Path
    names: Listing  # of the committed files; each is unique


class TableLogs:
    """Looks in and above folders, which are given without links. The last few are remembered."""

    def __init__(self, scratch: Path | None) -> None:
        self._scratch = scratch
        self.refuse_table = lru_cache(64)(self._refuse_table)
        self._refuse_above = lru_cache(64)(self._refuse_within)
        self.stream_log = lru_cache(8)(self._stream_log)

    def _refuse_table(self, folder: Path) -> None:
        """Raises if the Parquet files in this folder belong to a table that keeps deleted rows."""
        self._refuse_above(folder)
        _refuse_iceberg(folder)
        if _has(folder, _HIVE_VERSION):
            raise _has_deleted_rows(folder, "a transactional Hive")

    def _refuse_within(self, folder: Path) -> None:
        # Their files may lie at any depth: under dates, or under prefixes that spread the load.
        if folder.parent != folder:
            self._refuse_above(folder.parent)
        for log, kind in _LOGS.items():
            if os.path.exists(os.path.join(folder, log)):
                raise _has_deleted_rows(folder, kind)
        if folder.name == "data":
            _refuse_iceberg(folder.parent)
        refuse_hive_version(folder)

    def _stream_log(self, folder: Path) -> StreamLog | None:
        """Of the Spark stream that wrote this folder, or the table of which it is a partition."""
        if os.path.isdir(os.path.join(folder, _STREAM_LOG)):
            return _read_stream_log(folder, self._scratch)
        return self.stream_log(folder.parent) if "=" in folder.name else None


def refuse_hive_version(folder: Path) -> None:
    """Unlike the other tables, Hive's may be kept as text."""
    if _HIVE_VERSION.fullmatch(folder.name):
        raise _has_deleted_rows(folder.parent, "a transactional Hive")


def why_left_out(folder: Path, name: str, log: StreamLog | None) -> str | None:
    """The end of a sentence about "a file", unless it holds rows of the table."""
    if "_temporary" in folder.parts or name == "_temporary":
        return _UNFINISHED
    if log is not None and name not in log.names:
        return _NOT_COMMITTED
    return _CACHED if _DATASETS_CACHE.fullmatch(name) and (folder / "dataset_info.json").exists() else None


class LeftOut:
    """Counts files by the reason for which they are not read."""

    def __init__(self) -> None:
        self.counts: Counter[str] = Counter()
        self._first: dict[str, str] = {}

    def add(self, path: str, why: str) -> None:
        self.counts[why] += 1
        self._first[why] = min(path, self._first.get(why, path))

    def notes(self) -> Iterator[str]:
        for why, count in sorted(self.counts.items()):
            if count == 1:
                yield f"left out {self._first[why]}, a file {why}"
            else:
                yield f"left out {count:,} files {why}, such as {self._first[why]}"


def _refuse_iceberg(folder: Path) -> None:
    if _has(folder / "metadata", _ICEBERG_LOG):
        raise _has_deleted_rows(folder, "an Iceberg")


def _has(folder: Path, name: re.Pattern[str]) -> bool:
    with suppress(OSError), os.scandir(folder) as entries:
        return any(name.fullmatch(entry.name) for entry in entries)
    return False


def _has_deleted_rows(folder: Path, kind: str) -> InputError:
    return InputError(
        f"{folder} is {kind} table, whose files include deleted rows: export it to Parquet in another "
        "folder, or read it in Spark and use memfit.spark"
    )


def _read_stream_log(folder: Path, scratch: Path | None) -> StreamLog:
    """The files that a Spark stream has committed here. A batch that was run again leaves others.

    The log has a file for each batch, and `N.compact` stands for all up to N. Each is a line with the
    version, then a line of JSON for each part.
    """
    logs, names = folder / _STREAM_LOG, Listing(scratch)
    with os.scandir(logs) as entries:
        batches = (re.fullmatch(r"([0-9]+)(\.compact)?", entry.name) for entry in entries)
        last = max((int(batch[1]) for batch in batches if batch), default=-1)
    for number in range(last, -1, -1):
        log = next(filter(Path.exists, (logs / f"{number}.compact", logs / str(number))), None)
        if log is None:
            raise InputError(f"{logs} lacks the log of batch {number}: copy it again")
        try:
            with log.open("rb") as lines:
                if lines.readline().strip() != b"v1":
                    raise ValueError("its version is not v1")
                for line in lines:
                    name = json.loads(line)["path"].rpartition("/")[2]
                    names[name] = name
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
            raise InputError(
                f"{log} is not a Spark stream's log that memfit can read ({error}): read the folder in "
                "Spark and use memfit.spark"
            ) from None
        if log.suffix:
            break
    return StreamLog(folder, names)
