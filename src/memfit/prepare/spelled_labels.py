"""A CSV file's cells are text. A kept label that is always a number is stored as one, for a model to take."""

import math
import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from memfit.prepare.recipe import Rows
from memfit.tables.kinds import NULL, STRING, Kind, kind_of
from memfit.tables.rows import BadRow, Row

_NAMES = ("labels", "label", "label_ids")
# A leading zero makes it a code, which a number would respell.
_NUMBER = re.compile(r"[-+]?(0|[1-9][0-9]{0,14}|(?=\.[0-9]))(\.[0-9]*)?([eE][-+]?[0-9]{1,3})?")


def text_labels(columns: Mapping[str, Any]) -> list[str]:
    return [name for name in _NAMES if columns.get(name) is STRING]


def number_kinds(rows: Rows, names: list[str]) -> dict[str, Kind]:
    """Those of the columns whose every cell is a number or blank, and not all blank."""
    kinds = dict.fromkeys(names, NULL)
    for row in rows:
        if isinstance(row, Row):
            for name in list(kinds):
                try:
                    kinds[name] = kind_of(_number(row.cells.get(name)), kinds[name])
                except ValueError:
                    del kinds[name]
        del row
        if not kinds:
            break
    return {name: kind for name, kind in kinds.items() if kind is not NULL}


def with_numbers(rows: Rows, names: Collection[str]) -> Iterator[Row | BadRow]:
    for row in rows:
        if isinstance(row, Row):
            row.cells = {**row.cells, **{name: _number(row.cells.get(name)) for name in names}}
        yield row
        del row


def _number(cell: object) -> int | float | None:
    if cell is None or not (text := str(cell).strip()):
        return None
    if not (match := _NUMBER.fullmatch(text)) or not math.isfinite(float(text)):
        raise ValueError(text)
    return float(text) if match[2] or match[3] else int(text)
