"""Which of a folder's files hold its rows."""

import json
import os
import re
from collections.abc import Callable
from functools import lru_cache
from pathlib import Path
from typing import Final

from memfit.errors import InputError
from memfit.tables.storage.listing import Listing
from memfit.tables.storage.remote import is_file, is_folder, locate, without_links
from memfit.tables.storage.table_logs import TableLogs
from memfit.tables.storage.walk import descendants
from memfit.tables.streams import unreadable
from memfit.tables.table import arrow_format

NOT_A_PART: Final = "not named as Parquet or Arrow"

_FORMATS: Final = {
    ".parquet": "parquet",
    ".parq": "parquet",
    ".pq": "parquet",
    ".arrow": "arrow",
    ".arrows": "arrow",
    ".feather": "arrow",
    ".ipc": "arrow",
}
# Hive and Trino give their parts no suffix, and others add the codec's. Any other may mark a backup.
_SNIFFED: Final = re.compile(r"(?i)|\.(?:c[0-9]{3}|gz|gzip|snappy|zst|zstd|lz4|brotli)")
_NUMBER: Final = re.compile(r"0*([0-9]+)")


def find_parts(
    root: str, logs: TableLogs, leave_out: Callable[[str, str], None], scratch: Path | None
) -> Listing:
    """In natural order, each as FORMAT:PATH. `leave_out` is given every other file, and the reason."""
    found = Listing(scratch)  # IS_LINKED:FORMAT:PATH, by the part's place without links to folders
    prefix, real = os.path.join(root, ""), lru_cache(8)(without_links)

    def add(format: str, path: str) -> None:
        home, name = os.path.split(path)
        place = os.path.join(real(home), name)
        is_linked = place != os.path.join(real(root), path.removeprefix(prefix))
        entry = f"{is_linked:d}:{format}:{path}"  # what has a name of its own is read under that name
        found[place] = min(entry, found.get(place) or entry)

    def enters(folder: str) -> bool:
        # Writers keep their markers, logs and unfinished work under such names.
        if folder != root and re.fullmatch("_[^=]*", os.path.basename(folder)):
            return False
        logs.refuse_table(folder)
        logs.refuse_incomplete(folder)
        saved = saved_dataset(locate(folder))
        for part in saved or ():
            add("arrow", str(part))
        return saved is None

    for path, entry in descendants(root, enters) if enters(root) else ():
        if not entry.name.startswith("_") and not is_folder(path):
            if (format := _format(path)) is None:
                leave_out(path, NOT_A_PART)
            elif why := logs.why_left_out(path, root):
                leave_out(path, why)
            else:
                add(format, path)
    parts = Listing(scratch)
    for _, format, path in (entry.split(":", 2) for entry in found):
        if not (os.path.islink(path) and os.path.realpath(path) in found):  # such as latest.parquet
            parts[_natural_order(path.removeprefix(prefix))] = f"{format}:{path}"
    return parts


def saved_dataset(folder: Path) -> list[Path] | None:
    """Its data files in order. Others beside them are caches of `map` and `filter`."""
    try:
        if is_file(os.path.join(folder, "dataset_dict.json")):
            splits = json.loads((folder / "dataset_dict.json").read_bytes())["splits"]
            raise InputError(
                f"{folder} holds several datasets, the splits {', '.join(splits)}: give one, such as "
                f"{folder / splits[0]}"
            )
        if not all(is_file(os.path.join(folder, name)) for name in ("state.json", "dataset_info.json")):
            return None
        paths = [
            folder / each["filename"]
            for each in json.loads((folder / "state.json").read_bytes())["_data_files"]
        ]
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise InputError(
            f"{folder} is a `datasets` folder whose description cannot be read: {error}"
        ) from error
    if not paths:
        raise InputError(f"{folder} is a dataset with no rows and no data files")
    for path in paths:
        if folder not in path.parents or not path.is_file():
            raise InputError(f"{folder} is incomplete: its data file {path.name} is missing")
    return paths


def _format(path: str) -> str | None:
    suffix = os.path.splitext(path)[1]
    if not _SNIFFED.fullmatch(suffix) or (os.path.exists(path) and not os.path.isfile(path)):
        return _FORMATS.get(suffix.lower())
    try:
        with locate(path).open("rb") as file:
            return arrow_format(file.read(8))
    except OSError as error:
        raise unreadable(path, error) from None


def _natural_order(path: str) -> str:
    """part-2 before part-10: a number sorts before any text, and by its length first."""
    numbered = _NUMBER.sub(lambda number: f"\0{chr(len(number[1]))}{number[1]}", path)
    return numbered + "\0\0" + path.replace(os.sep, "\1")
