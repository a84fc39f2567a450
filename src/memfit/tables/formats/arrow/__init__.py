"""Readers of Parquet, Arrow IPC, `datasets` folders and Arrow objects."""

import importlib
from typing import Final

from memfit.tables.formats.arrow.types import merge_types
from memfit.tables.rows import ReadOptions
from memfit.tables.table import Opening, Table

__all__ = ["merge_types", "open_arrow"]

# By name, so that only Parquet pays for importing pyarrow.parquet.
_READERS: Final = {
    "parquet": ("parquet", "ParquetTable"),
    "arrow": ("ipc", "IpcTable"),
    "object": ("objects", "open_object"),
}


def open_arrow(source: object, format: str, options: ReadOptions, opening: Opening | None = None) -> Table:
    """One input, with its columns known and no row read."""
    module, name = _READERS[format]
    shared = (opening or Opening(),) if format == "parquet" else ()
    table: Table = getattr(importlib.import_module(f"{__name__}.{module}"), name)(source, options, *shared)
    return table
