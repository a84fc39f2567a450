"""Files that lie among a table's parts and hold none of its rows: deleted, uncommitted or cached ones."""

import json
import os
import re
from contextlib import suppress
from functools import lru_cache, partial
from pathlib import Path
from typing import Final

from memfit.errors import InputError
from memfit.job.cloud.urls import is_object_url, split_url
from memfit.tables.storage.listing import Listing
from memfit.tables.storage.remote import ObjectPath, absolute, is_folder, is_there, locate, without_links
from memfit.tables.storage.walk import descendants

# These keep old versions of rows among their Parquet files; only the log says which are current.
_LOGS: Final = {"_delta_log": "a Delta", ".hoodie": "a Hudi", "snapshot/LATEST": "a Paimon"}
_ICEBERG_LOG: Final = re.compile(r".*\.metadata\.json.*")
_HIVE_VERSION: Final = re.compile(r"base_[0-9]{7}(?:_v[0-9]+)?|(?:delete_)?delta_[0-9]{7}_[0-9]{7}.*")
_STREAM_LOG: Final = "_spark_metadata"
_DATASETS_CACHE: Final = re.compile(r"cache-[0-9a-f]{16}.*\.arrow")


class TableLogs:
    """Looks in and above folders, and remembers the last few."""

    def __init__(self, scratch: Path | None) -> None:
        self._scratch = scratch
        self.refuse_table = lru_cache(64)(_refuse_table)
        self._locate = lru_cache(64)(_locate)
        self._committed = lru_cache(2)(partial(_committed, scratch=scratch))

    def why_left_out(self, path: str, root: str | None = None) -> str | None:
        """The end of a sentence about "a file", unless it holds rows. `root` is the folder being searched."""
        if is_object_url(path) and not split_url(path).key:
            return None
        home, name = os.path.split(path.rstrip(os.sep))
        folder, stream = self._locate(home, root)
        if "_temporary" in folder.parts or name == "_temporary":
            return "that a writer has not finished (in _temporary)"
        if stream and name not in self._committed(stream) and not ("=" in name and is_folder(path)):
            return "that Spark's stream has not committed"
        if _DATASETS_CACHE.fullmatch(name) and (folder / "dataset_info.json").exists():
            return "that `datasets` cached for `map` or `filter`"
        return None

    def refuse_incomplete(self, folder: str) -> None:
        """Raises if a Spark stream wrote this folder, and a file that it committed is gone."""
        if is_folder(os.path.join(folder, _STREAM_LOG)):
            present = Listing(self._scratch)
            for _, entry in descendants(folder):
                present[entry.name] = ""
            for name in self._committed(absolute(folder)):
                if name not in present:
                    raise InputError(f"{folder} lacks {name}, which its log lists: copy it again")


def _refuse_table(name: str) -> None:
    """Raises if the Parquet files in this folder belong to a table that keeps deleted rows."""
    folder = locate(without_links(name))
    _refuse_if(_has(folder, _HIVE_VERSION), folder, "a transactional Hive")
    _refuse_if(_has(folder / "metadata", _ICEBERG_LOG), folder, "an Iceberg")
    # Their files may lie at any depth: under dates, or under prefixes that spread the load.
    while True:
        for log, kind in _LOGS.items():
            _refuse_if(is_there(os.path.join(folder, log)), folder, kind)
        if folder.parent == folder:
            return
        folder, name = folder.parent, folder.name
        _refuse_if(name == "data" and _has(folder / "metadata", _ICEBERG_LOG), folder, "an Iceberg")
        _refuse_if(_HIVE_VERSION.fullmatch(name), folder, "a transactional Hive")


def _refuse_if(is_table: object, folder: str | Path, kind: str) -> None:
    if is_table:
        raise InputError(
            f"{folder} is {kind} table, whose files include deleted rows: export it to Parquet in another "
            "folder, or read it in Spark and use memfit.spark"
        )


def _has(folder: Path, name: re.Pattern[str]) -> bool:
    if isinstance(folder, ObjectPath):
        return any(map(name.fullmatch, folder.some_names()))
    with suppress(OSError), os.scandir(folder) as entries:
        return any(name.fullmatch(entry.name) for entry in entries)
    return False


def _locate(home: str, root: str | None) -> tuple[Path, Path | None]:
    """The folder without links, and that of the Spark stream whose log rules it."""
    real = locate(without_links(home))
    # Unlike the other tables, Hive's may be kept as text.
    _refuse_if(_HIVE_VERSION.fullmatch(real.name), real.parent, "a transactional Hive")
    top = root and absolute(root)
    for folder in dict.fromkeys((absolute(home), real)):
        while not is_folder(folder / _STREAM_LOG):
            if "=" not in folder.name and top not in folder.parents:
                break
            folder = folder.parent
        else:
            return real, folder
    return real, None


def _committed(folder: Path, scratch: Path | None) -> Listing:
    """The names, each unique, of the files that a Spark stream committed. A batch run again leaves others.

    The log has a file for each batch, and `N.compact` stands for all up to N. Each is a line with the
    version, then a line of JSON for each part.
    """
    logs, names = folder / _STREAM_LOG, Listing(scratch)
    batches = (re.fullmatch(r"([0-9]+)(\.compact)?", entry.name) for _, entry in descendants(str(logs)))
    for number in range(max((int(batch[1]) for batch in batches if batch), default=-1), -1, -1):
        log = next(filter(is_there, (logs / f"{number}.compact", logs / str(number))), None)
        if log is None:
            raise InputError(f"{logs} lacks the log of batch {number}: copy it again")
        try:
            with log.open("rb") as lines:
                if lines.readline().strip() != b"v1":
                    raise ValueError("its version is not v1")
                for line in lines:
                    name = json.loads(line)["path"].rpartition("/")[2]
                    names[name] = name
        except (OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
            raise InputError(
                f"{log} is not a Spark stream's log that memfit can read ({error}): read the folder in "
                "Spark and use memfit.spark"
            ) from None
        if log.suffix:
            break
    return names
