"""Turns what a user names (a file, a folder or a pattern) into files, in order."""

import os
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from memfit.errors import InputError
from memfit.job.cloud.urls import is_object_url, is_url, parse_url
from memfit.tables.documents import DOCUMENTS, DocumentRule
from memfit.tables.storage.folders import NOT_A_PART, find_parts, saved_dataset
from memfit.tables.storage.listing import Listing
from memfit.tables.storage.remote import absolute, is_folder, locate
from memfit.tables.storage.splits import Splits
from memfit.tables.storage.table_logs import TableLogs
from memfit.tables.storage.walk import WILDCARD, descendants, matches

if TYPE_CHECKING:
    from memfit.tables.storage.snapshots import Snapshot


class FoundFile(NamedTuple):
    path: str  # or - for standard input
    folder: str = ""  # of which it is a part
    format: str = ""  # if it is known already, as a part's is

    @property
    def partition(self) -> str:
        """Such as lang=en/year=2024, from the folders between its table's and itself."""
        return self.folder and _partition(os.path.dirname(self.path.removeprefix(f"{self.folder}/")))


class FileFinder:
    def __init__(self, scratch: Path | None, one_split: bool, documents: DocumentRule | None = None) -> None:
        """With `one_split`, for data that is learned from or scored on, not even a pattern may mix splits."""
        self._scratch, self._one_split, self._logs = scratch, one_split, TableLogs(scratch)
        self._documents = documents
        self.searched = Listing(scratch)  # folders in which a new file would be read too
        self._left_out: Counter[str] = Counter()  # by the reason
        self._examples: dict[str, str] = {}
        self._partitions: set[str] = set()  # the first two that lie above what was named
        self._snapshot: Snapshot | None = None
        self._opened = ExitStack()
        self.buffer_bytes = 0  # for reading from buckets

    def close(self) -> None:
        """Objects in a bucket can be read until then."""
        self._opened.close()
        self._snapshot = None

    def files(self, name: str) -> Iterator[FoundFile]:
        if name == "-":
            yield FoundFile(name)
            return
        if is_object_url(name) or (is_url(name) and not os.path.exists(name)):
            name, exists = self._list(name)
        else:
            exists = os.path.exists(name)
        if exists and (why := self._logs.why_left_out(name)):
            raise InputError(
                f"{name} is a file {why}: name the table's folder or a pattern in quotes, which leave "
                "such files out. To read this one, copy it elsewhere"
            )
        for path in [name] if exists else self._matches(name):
            yield from self._parts(str(locate(path))) if is_folder(path) else [FoundFile(path)]

    def check_named_table(self, folder: str) -> None:
        """For the folder of a Parquet or Arrow file that is named, or a folder that is."""
        self._logs.refuse_table(folder)
        if len(self._partitions) < 2:
            self._partitions.add(_partition(str(absolute(folder))))

    def notes(self) -> Iterator[str]:
        for why, count in sorted(self._left_out.items()):
            if count == 1:
                yield f"left out {self._examples[why]}, a file {why}"
            else:
                yield f"left out {count:,} files {why}, such as {self._examples[why]}"
        if len(self._partitions) > 1:
            yield f"{max(self._partitions)} in a path becomes a column only if the folder above it is named"

    def _list(self, name: str) -> tuple[str, bool]:
        """Lists what a URL stands for. Gives its plain spelling, and whether that very name exists."""
        from memfit.tables.storage.snapshots import READING_BYTES, Snapshot

        url, slash = parse_url(name), "/" * name.endswith("/")
        if self._snapshot is None:
            self._snapshot, self.buffer_bytes = (
                self._opened.enter_context(Snapshot(self._scratch)),
                READING_BYTES,
            )
        snapshot = self._snapshot
        if (not slash and snapshot.add_object(url)) or snapshot.add_start(url, f"{url.key}/".lstrip("/")):
            return str(url), True
        if not (WILDCARD.search(url.key) and snapshot.add_start(url, WILDCARD.split(url.key)[0])):
            raise InputError(
                f"no file matches {url}" if WILDCARD.search(url.key) else f"{url} does not exist"
            )
        return f"{url}{slash}", False

    def _matches(self, pattern: str) -> Iterator[str]:
        fixed = WILDCARD.split(os.path.expanduser(pattern))[0]
        root = fixed[: fixed.rfind(os.sep) + 1]
        splits, before, any_read = Splits(root, by_partition=True), self._left_out.copy(), False
        for name in matches(pattern, self._scratch) if "\0" not in pattern else ():
            if why := self._logs.why_left_out(name):
                self._leave_out(name, why)
                continue
            any_read = True
            if self._one_split:
                splits.add(name[len(root) :] + os.sep * is_folder(name))
            yield name
        shown = pattern if len(pattern) < 300 else pattern[:300] + "..."
        if not any_read and (reasons := self._left_out - before):
            raise InputError(f"{shown} matches only files {min(reasons)}: name the table's folder")
        if not any_read:
            raise InputError(
                f"no file matches {shown}" if WILDCARD.search(pattern) else f"{shown} does not exist"
            )
        if splits.all_in_splits:  # among other files, test-plan.txt is just a name
            splits.refuse_several(shown)

    def _parts(self, folder: str) -> Iterator[FoundFile]:
        if self._documents and self._documents.is_text:
            yield from (FoundFile(path, "", DOCUMENTS) for path in self._documents_in(folder))
            return
        if (saved := saved_dataset(locate(folder))) is not None:
            yield from (FoundFile(str(path), folder, "arrow") for path in saved)
            return
        self.check_named_table(folder)
        self.searched.append(folder)
        splits, before = Splits(folder, by_partition=self._one_split), self._left_out.copy()
        parts = find_parts(folder, self._logs, self._leave_out, self._scratch)
        if not parts and (reasons := (self._left_out - before).keys() - {NOT_A_PART}):
            raise InputError(f"{folder} has only files {min(reasons)}: name a table that has been written")
        if not parts:
            self._left_out = before
            if documents := self._documents_in(folder):
                if self._one_split:
                    for path in documents:
                        splits.add(path.removeprefix(os.path.join(folder, "")))
                    if splits.all_in_splits:
                        splits.refuse_several(folder)
                yield from (FoundFile(path, "", DOCUMENTS) for path in documents)
                return
            raise InputError(
                f"{folder} is a folder with no Parquet or Arrow files: to read other files in it, give a "
                f"pattern such as '{locate(folder) / '*.jsonl'}'"
                + "; to read each file as one row, give --input-format documents"
                * bool(self._documents)
            )
        if self._documents:
            names = (path for path, _ in descendants(folder))
            self._documents.refuse_stray_tables(folder, names, (entry.partition(":")[2] for entry in parts))
        for entry in parts:
            splits.add(entry.partition(":")[2].removeprefix(os.path.join(folder, "")))
        splits.refuse_several(folder)
        for format, path in (entry.split(":", 1) for entry in parts):
            yield FoundFile(path, folder, format)

    def _documents_in(self, folder: str) -> Listing:
        if self._documents is None:
            return Listing()
        # A link that leads nowhere is kept, and named when it cannot be read.
        found = descendants(folder)
        files = (
            path
            for path, entry in found
            if entry.is_file() or (entry.is_symlink() and not os.path.exists(path))
        )
        return self._documents.find(folder, files, self._leave_out, self._scratch)

    def _leave_out(self, path: str, why: str) -> None:
        self._left_out[why] += 1
        self._examples[why] = min(path, self._examples.get(why, path))


def _partition(folder: str) -> str:
    return "/".join(name for name in folder.split(os.sep) if "=" in name)
