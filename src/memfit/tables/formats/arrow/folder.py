"""A file that is one part of a folder, as Spark, Dask, `datasets` or memfit write them."""

from collections.abc import Iterator
from typing import Final
from urllib.parse import unquote

import pyarrow as pa

from memfit.errors import InputError
from memfit.tables.columns import listed
from memfit.tables.rows import HELD_FACTOR, BadRow, Row
from memfit.tables.table import Opening, Selection, Table

_HIVE_NULL: Final = "__HIVE_DEFAULT_PARTITION__"


class FolderPart(Table):
    """Adds the columns that the file lacks: from its path, or as nulls where other parts have them."""

    def __init__(self, table: Table, folder: str, partition: str, opening: Opening) -> None:
        self._table, self._folder, self._opening = table, folder, opening
        self.name, self.paths, self.row_count = table.name, table.paths, table.row_count
        own = table.columns or {}
        # Hive's convention: the rows under `lang=en/` have a column `lang` that the files leave out.
        pairs = (name.split("=", 1) for name in partition.split("/") if name)
        values = {unquote(key): None if value == _HIVE_NULL else unquote(value) for key, value in pairs}
        self._values = {name: value for name, value in values.items() if name not in own}
        self.columns = {**own, **dict.fromkeys(self._values, pa.string())}

    def select(self, selection: Selection) -> None:
        folder, fields = self._opening.part_fields
        fields = fields if folder == self._folder else selection.fields
        if fields != selection.fields or not self._values.keys().isdisjoint(fields.values()):
            names = listed(dict.fromkeys((*fields.values(), *selection.fields.values())))
            raise InputError(
                f"{self.name}: the task reads {names}, and some files in its folder lack those columns"
            )
        self._opening.part_fields = self._folder, fields
        self._opening.part_cells.update(dict.fromkeys(selection.cells))
        self._cells = tuple(name for name in selection.cells if name not in self._values)
        self._table.select(Selection(fields, self._cells))
        self.buffer_bytes, self.notes = self._table.buffer_bytes, self._table.notes

    def rows(self, limit_bytes: int, start: int = 0) -> Iterator[Row | BadRow]:
        names, rows = tuple(self._opening.part_cells), self._table.rows(limit_bytes, start)

        def complete(row: Row | BadRow) -> Row | BadRow:
            if isinstance(row, Row):
                row.cells = {name: row.cells.get(name, self._values.get(name)) for name in names}
                row.held_bytes += 64 * len(names)
                row.size_bytes = max(row.size_bytes, row.held_bytes // HELD_FACTOR)
            return row

        return rows if names == self._cells else map(complete, rows)
