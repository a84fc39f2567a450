"""Roughly how many rows some inputs have, from their first bytes."""

from collections.abc import Iterable
from contextlib import suppress
from typing import Final

from memfit.errors import InputError
from memfit.tables.formats.text_input import TextTable
from memfit.tables.table import Table

_SAMPLE_BYTES: Final = 512 << 10
_SAMPLE_ROWS: Final = 100_000
_ROW_LIMIT_BYTES: Final = 128 << 10  # a larger row is counted and not held: there may be no room for it yet


def estimate_rows(tables: Iterable[Table]) -> int | None:
    rows = 0.0
    rates: dict[tuple[str, ...], float] = {}  # rows a byte, for each ending such as .csv.gz
    for table in tables:
        if table.row_count is not None:
            rows += table.row_count
        elif isinstance(table, TextTable) and (path := table.text.source.path):
            ending = tuple(path.suffixes[-2:])
            rates[ending] = rates.get(ending) or _rows_per_byte(table)
            rows += rates[ending] * path.stat().st_size
        else:
            return None
    return round(rows)


def _rows_per_byte(table: TextTable) -> float:
    rows = 0
    with suppress(InputError):  # reading will report it
        for rows, _ in enumerate(table.rows(_ROW_LIMIT_BYTES), 1):
            if table.text.bytes_read > _SAMPLE_BYTES or rows >= _SAMPLE_ROWS:
                break
    return rows / max(table.text.bytes_read, 1)
