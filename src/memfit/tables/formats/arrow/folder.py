"""A folder as one table: from `datasets.save_to_disk`, or the parts that Spark, Dask or memfit write."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, Final, cast
from urllib.parse import unquote

import pyarrow as pa

from memfit.errors import InputError
from memfit.tables.formats.arrow import open_arrow
from memfit.tables.formats.arrow.base import ArrowTable
from memfit.tables.formats.arrow.types import merge_types
from memfit.tables.rows import ReadOptions, Row
from memfit.tables.storage.folders import find_parts, saved_dataset
from memfit.tables.storage.listing import Listing, Paths
from memfit.tables.table import ArrowFormat, Item, Opening, Selection, Table

_HIVE_NULL: Final = "__HIVE_DEFAULT_PARTITION__"


class FolderTable(Table):
    """One part is open at a time."""

    rereadable = True

    def __init__(self, folder: Path, options: ReadOptions, opening: Opening) -> None:
        self.name = str(folder)
        self.columns: dict[str, Any] = {}
        self.buffer_bytes = self.row_count = 0
        self.notes: list[str] = []
        self._root, self._options, self._opening = folder, options, opening
        self._selection = Selection({}, ())
        saved = saved_dataset(folder)
        self.folder = folder if saved is None else None
        if saved is None:
            self._entries, self.notes = find_parts(folder, opening)
        else:
            self._entries = Listing(opening.scratch)
            for path in saved:
                self._entries.append(f"arrow:{path}")
        entries = self._entries
        self.paths = Paths(lambda: (Path(entry.partition(":")[2]) for entry in entries))
        for part in self._parts():
            self.row_count += part.row_count or 0
            for name, type in {**part.columns, **dict.fromkeys(self._partition(part), pa.string())}.items():
                known = self.columns.setdefault(name, type)
                if known != type:
                    self.columns[name] = merge_types(known, type)

    def select(self, selection: Selection) -> None:
        self._selection, notes = selection, []
        for part in self._parts():
            self._select(part)
            if part.buffer_bytes > self.buffer_bytes:
                self.buffer_bytes, notes = part.buffer_bytes, part.notes
        self.notes += notes

    def rows(self, large_row_bytes: int, start: int = 0) -> Iterator[Item]:
        for part in self._parts():
            count = part.row_count or 0
            if start < count:
                self._select(part)
                rows = part.rows(large_row_bytes, start)
                yield from rows if part.selection is self._selection else self._completed(part, rows)
            start = max(0, start - count)

    def _parts(self) -> Iterator[ArrowTable]:
        for entry in self._entries:
            format, _, path = entry.partition(":")
            table = open_arrow(Path(path), cast(ArrowFormat, format), self._options, self._opening)
            yield cast(ArrowTable, table)

    def _select(self, part: ArrowTable) -> None:
        selection = self._selection
        for name in selection.fields.values():
            if name not in part.columns:
                raise InputError(f"{part.name} has no column {name!r}, which the task reads")
        cells = tuple(name for name in selection.cells if name in part.columns)
        part.select(selection if cells == selection.cells else Selection(selection.fields, cells))

    def _completed(self, part: ArrowTable, rows: Iterator[Item]) -> Iterator[Item]:
        """With the columns that the part lacks: from its path, or null."""
        partition, names = self._partition(part), self._selection.cells

        def complete(item: Item) -> Item:
            if isinstance(item, Row):
                item.cells = {name: item.cells.get(name, partition.get(name)) for name in names}
                item.held_bytes += 64 * len(names)
            return item

        return map(complete, rows)

    def _partition(self, part: ArrowTable) -> dict[str, str | None]:
        """Hive's convention: the rows under `lang=en/` have a column `lang` that the files leave out."""
        pairs = (name.partition("=") for name in part.paths[0].relative_to(self._root).parts[:-1])
        found = {
            unquote(key): None if value == _HIVE_NULL else unquote(value)
            for key, sign, value in pairs
            if sign
        }
        return {key: value for key, value in found.items() if key not in part.columns}
