"""Which of a folder's files hold its rows."""

import json
import os
import re
from pathlib import Path
from typing import Final

from memfit.errors import InputError
from memfit.tables.storage.listing import Listing
from memfit.tables.storage.splits import Splits
from memfit.tables.storage.table_logs import LeftOut, StreamLog, why_left_out
from memfit.tables.streams import unreadable
from memfit.tables.table import ArrowFormat, Opening, arrow_format

_FORMATS: Final[dict[str, ArrowFormat]] = {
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
_NOT_A_PART: Final = "not named as Parquet or Arrow"
_NUMBER: Final = re.compile(r"0*([0-9]+)")


def find_parts(folder: Path, opening: Opening) -> tuple[Listing, list[str]]:
    """The files in order, each as FORMAT:PATH; and notes on what was left out."""
    search = _Search(folder, opening)
    try:
        search.run()
    except OSError as error:
        raise unreadable(str(error.filename or folder), error) from None
    if not search.parts and (reasons := search.left_out.counts.keys() - {_NOT_A_PART}):
        raise InputError(f"{folder} has only files {min(reasons)}: name a table that has been written")
    if not search.parts:
        raise InputError(
            f"{folder} is a folder with no Parquet or Arrow files: to read other files in it, give a "
            f"pattern such as '{folder / '*.jsonl'}'"
        )
    search.splits.refuse_several(str(folder))
    return search.parts, list(search.left_out.notes())


def partition(folder: Path) -> str:
    return "/".join(name for name in folder.parts if "=" in name)


def saved_dataset(folder: Path) -> list[Path] | None:
    """Its data files in order. Others beside them are caches of `map` and `filter`."""
    try:
        if (folder / "dataset_dict.json").is_file():
            splits = json.loads((folder / "dataset_dict.json").read_bytes())["splits"]
            raise InputError(
                f"{folder} holds several datasets, the splits {', '.join(splits)}: give one, such as "
                f"{folder / splits[0]}"
            )
        if not ((folder / "state.json").is_file() and (folder / "dataset_info.json").is_file()):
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


class _Search:
    """Holds one entry of each folder on the way down, and no list of names."""

    def __init__(self, root: Path, opening: Opening) -> None:
        self.parts, self.left_out = Listing(opening.scratch), LeftOut()
        self.splits = Splits(str(root), by_partition=opening.one_split)
        self._root, self._logs, self._scratch = root, opening.logs, opening.scratch
        self._prefix_length = len(str(root / "x")) - 1
        self._seen = Listing(opening.scratch)  # the real paths of folders and parts
        # Links wait, so that what has a name of its own is read under that name.
        self._folder_links, self._file_links = Listing(opening.scratch), Listing(opening.scratch)

    def run(self) -> None:
        real = self._root.resolve()
        for above in real.parents:
            self._seen[str(above)] = ""
        self._walk(self._root, real, self._logs.stream_log(real))
        while links := self._folder_links:
            self._folder_links = Listing(self._scratch)
            for link in map(Path, links):
                self._walk(link, link.resolve(), None)
        for entry in self._file_links:  # such as latest.parquet
            format, _, path = entry.partition(":")
            if os.path.realpath(path) not in self._seen:
                self._add(format, path)

    def _walk(self, folder: Path, real: Path, log: StreamLog | None) -> None:
        if str(real) in self._seen:
            return
        self._seen[str(real)] = ""
        self._logs.refuse_table(real)
        if (saved := saved_dataset(folder)) is not None:
            for part in saved:
                self._add("arrow", str(part))
            return
        log = self._logs.stream_log(real) or log
        prefix = str(folder / "x")[:-1]
        with os.scandir(folder) as entries:
            for entry in entries:
                name, path = entry.name, prefix + entry.name
                # Writers keep their markers, logs and unfinished work under such names.
                hidden = name.startswith((".", "_"))
                if not entry.is_dir():
                    if not hidden:
                        self._consider(path, entry, real, log)
                elif not hidden or ("=" in name and name[0] != "."):
                    if not entry.is_symlink():
                        self._walk(folder / name, real / name, log)
                    elif log is None:
                        self._folder_links[path] = path
                    else:
                        self._walk(folder / name, Path(path).resolve(), log)
        if log is not None and log.folder == real:
            for name in log.names:
                if f"{real}\0{name}" not in self._seen:
                    raise InputError(f"{folder} lacks {name}, which its log lists: copy it again")

    def _consider(self, path: str, entry: os.DirEntry[str], real: Path, log: StreamLog | None) -> None:
        format = _format(path)
        if log is not None:
            self._seen[f"{log.folder}\0{entry.name}"] = ""
        if format is None:
            self.left_out.add(path, _NOT_A_PART)
        elif why := why_left_out(real, entry.name, log):
            self.left_out.add(path, why)
        elif entry.is_symlink():
            self._file_links.append(f"{format}:{path}")
        else:
            self._seen[os.path.join(real, entry.name)] = ""
            self._add(format, path)

    def _add(self, format: str, path: str) -> None:
        relative = path[self._prefix_length :]
        self.parts[_natural_order(relative)] = f"{format}:{path}"
        self.splits.add(relative)


def _format(path: str) -> ArrowFormat | None:
    suffix = os.path.splitext(path)[1]
    if not _SNIFFED.fullmatch(suffix) or (os.path.exists(path) and not os.path.isfile(path)):
        return _FORMATS.get(suffix.lower())
    with open(path, "rb") as file:
        return arrow_format(file.read(8))


def _natural_order(path: str) -> str:
    """part-2 before part-10: a number sorts before any text, and by its length first."""
    numbered = _NUMBER.sub(lambda number: f"\0{chr(len(number[1]))}{number[1]}", path)
    return numbered + "\0\0" + path.replace(os.sep, "\1")
