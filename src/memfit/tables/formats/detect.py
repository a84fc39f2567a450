"""Turns what a user names (paths, globs, `-`, Python objects) into tables."""

import os
import re
import stat
import sys
from collections.abc import Iterator
from contextlib import ExitStack
from functools import lru_cache
from pathlib import Path
from typing import Final

from memfit.errors import InputError
from memfit.tables.compression import is_compressed
from memfit.tables.formats import TEXT_FORMATS, open_text
from memfit.tables.rows import ReadOptions
from memfit.tables.storage.folders import partition
from memfit.tables.storage.splits import Splits
from memfit.tables.storage.table_logs import LeftOut, refuse_hive_version, why_left_out
from memfit.tables.storage.walk import WILDCARD, matches
from memfit.tables.streams import ByteInput, InputFile, InputStream, is_descriptor, unreadable
from memfit.tables.table import ArrowFormat, Opening, Table, arrow_format

_FORMATS: Final = (*TEXT_FORMATS, "parquet", "arrow")
_OTHER_NAMES: Final = {
    "text": "txt",
    "tab": "tsv",
    "ndjson": "jsonl",
    "jsonlines": "jsonl",
    "conllu": "conll",
    "iob": "conll",
    "iob2": "conll",
    "bio": "conll",
    "squad2": "squad",
    "tydiqa": "tydi",
    "natural-questions": "nq",
    "pq": "parquet",
    "feather": "arrow",
    "ipc": "arrow",
}
_COMPRESSED: Final = re.compile(r"\.(?:gz|gzip|zst|zstd)\Z")
_URL: Final = re.compile(r"\w\w+://")
_SMALL_BYTES: Final = 4 << 10
_SAID: Final = "/"  # no partition is spelled so


class Opener:
    def __init__(self, options: ReadOptions, opening: Opening, streams: ExitStack) -> None:
        """`streams` closes what has to stay open."""
        self._options, self._opening, self._streams = options, opening, streams
        self._format = _named_format(options.input_format)
        self._real = lru_cache(1)(lambda folder: Path(os.path.realpath(folder)))
        self._partition: str | None = None
        self.notes: list[str] = []  # for the caller to take

    def expand(self, source: object) -> Iterator[object]:
        """The inputs that one name stands for, in order."""
        if not isinstance(source, str | os.PathLike):
            yield source
        elif (name := os.fsdecode(source)) == "-":
            yield name
        elif os.path.exists(name):
            if why := self._why_left_out(name):
                raise InputError(
                    f"{name} is a file {why}: name the table's folder or a pattern in quotes, which leave "
                    "such files out. To read this one, copy it elsewhere"
                )
            yield name
        elif _URL.match(name):
            raise InputError(f"{name} is not a local file: download it first, or pipe it to -")
        else:
            yield from self._matches(name)

    def open(self, source: object) -> Table:
        """One of `expand`'s inputs."""
        if not isinstance(source, str):
            return self._open_arrow(source, "object")
        if source != "-" and os.path.isdir(source):
            return self._open_arrow(Path(source), "folder")
        origin = _origin(source)
        if isinstance(origin, InputStream):
            self._streams.callback(origin.close)
        format = (
            self._format
            or arrow_format(origin.start(8, patient=False)[0])
            or _known(os.path.splitext(_COMPRESSED.sub("", source.lower()))[1])
        )
        if format not in ("parquet", "arrow"):
            return open_text(origin, format, self._options)
        if isinstance(origin, InputStream):
            path = origin.as_file(self._opening.scratch)
        else:
            path = origin.path
            self._opening.logs.refuse_table(self._real(os.path.dirname(source)))
            self._note_partition(path.parent)
        return self._open_arrow(path, "parquet" if format == "parquet" else "arrow")

    def is_small_text(self, name: str) -> bool:
        """Whether it is a file that takes little memory to read, whatever its format turns out to be."""
        if (
            name == "-"
            or self._format in ("parquet", "arrow")
            or not os.path.isfile(name)
            or is_descriptor(name)
        ):
            return False
        data, is_whole = InputFile(name, Path(name)).start(_SMALL_BYTES, patient=False)
        return is_whole and not arrow_format(data) and not is_compressed(data)

    def _open_arrow(self, source: object, format: ArrowFormat) -> Table:
        from memfit.tables.formats.arrow import open_arrow  # pyarrow is large, and text formats do without it

        if isinstance(source, Path) and format == "folder":
            self._note_partition(source.absolute())
        return open_arrow(source, format, self._options, self._opening)

    def _matches(self, pattern: str) -> Iterator[str]:
        fixed = WILDCARD.split(os.path.expanduser(pattern))[0]
        root = fixed[: fixed.rfind(os.sep) + 1]
        splits, left_out, any_read = Splits(root, by_partition=True), LeftOut(), False
        for name in matches(pattern, self._opening.scratch) if "\0" not in pattern else ():
            if why := self._why_left_out(name):
                left_out.add(name, why)
                continue
            any_read = True
            if self._opening.one_split:
                splits.add(name[len(root) :] + os.sep * os.path.isdir(name))
            yield name
        shown = pattern if len(pattern) < 300 else pattern[:300] + "..."
        if not any_read and left_out.counts:
            raise InputError(f"{shown} matches only files {min(left_out.counts)}: name the table's folder")
        if not any_read:
            raise InputError(
                f"no file matches {shown}" if WILDCARD.search(pattern) else f"{shown} does not exist"
            )
        if splits.all_in_splits:  # among other files, test-plan.txt is just a name
            splits.refuse_several(shown)
        self.notes += left_out.notes()

    def _why_left_out(self, name: str) -> str | None:
        home, base = os.path.split(name.rstrip(os.sep))
        folder = self._real(home)
        refuse_hive_version(folder)
        try:
            log = self._opening.logs.stream_log(folder)
        except OSError as error:
            raise unreadable(str(error.filename), error) from None
        # A partition's own folder is searched with the log.
        return why_left_out(folder, base, None if log and "=" in base and os.path.isdir(name) else log)

    def _note_partition(self, folder: Path) -> None:
        """Once, when the inputs lie in two different partitions."""
        found = partition(folder)
        if self._partition not in (None, found, _SAID):
            self.notes.append(
                f"{max(found, self._partition or '')} in a path becomes a column only if the folder above "
                "it is named"
            )
            self._partition = _SAID
        elif self._partition is None:
            self._partition = found


def _known(name: str) -> str | None:
    name = name.lower().lstrip(".")
    return name if name in _FORMATS else _OTHER_NAMES.get(name)


def _named_format(name: str | None) -> str | None:
    if name is None:
        return None
    format = _known(_COMPRESSED.sub("", name))
    if format is None:
        raise InputError(f"--input-format {name} is not known: use one of {', '.join(_FORMATS)}")
    return format


def _origin(path: str) -> ByteInput:
    if path == "-":
        if getattr(sys.stdin, "buffer", None) is None:
            raise InputError("there is no standard input to read: name a file in place of -")
        return InputStream("standard input", sys.stdin.buffer, owned=False)
    name = os.fsencode(path).decode(errors="replace")  # a name that is not UTF-8 must still be printable
    try:
        if stat.S_ISREG(os.stat(path).st_mode) and not is_descriptor(path):
            return InputFile(name, Path(path).absolute())
        return InputStream(name, open(path, "rb", buffering=0), owned=True)
    except OSError as error:
        raise unreadable(name, error) from None
