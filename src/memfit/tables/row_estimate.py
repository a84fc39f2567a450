"""Roughly how many rows some inputs have, from their first bytes."""

from collections.abc import Iterable
from contextlib import suppress
from typing import Final

from memfit.errors import InputError
from memfit.tables.formats.text_input import TextTable
from memfit.tables.origin import FileOrigin
from memfit.tables.rows import LARGE_ROW_AHEAD
from memfit.tables.table import Table

_SAMPLE_BYTES: Final = 512 << 10
_SAMPLE_ROWS: Final = 100_000
_LARGE_ROW_BYTES: Final = 128 << 10


def estimate_rows(tables: Iterable[Table]) -> int | None:
    rows = 0.0
    rates: dict[tuple[str, ...], float] = {}  # rows a byte, for each ending such as .csv.gz
    for table in tables:
        if table.row_count is not None:
            rows += table.row_count
        elif isinstance(table, TextTable) and isinstance(origin := table.text.origin, FileOrigin):
            ending = tuple(origin.path.suffixes[-2:])
            if not rates.get(ending):
                rates[ending] = _rows_per_byte(table, origin)
            rows += rates[ending] * origin.path.stat().st_size
        else:
            return None
    return round(rows)


def _rows_per_byte(table: TextTable, origin: FileOrigin) -> float:
    rows = 0
    with suppress(InputError):  # reading will report it
        for item in table.rows(_LARGE_ROW_BYTES):
            rows += 1
            # A large row is counted and not read: there may be no room for it yet.
            if item is LARGE_ROW_AHEAD or origin.bytes_read > _SAMPLE_BYTES or rows >= _SAMPLE_ROWS:
                break
    return rows / max(origin.bytes_read, 1)
