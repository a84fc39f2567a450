"""Many rows as columns, for a job that spends less on a row than making a `Row` of it would take."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

from memfit.tables.rows import Row


@dataclass(frozen=True)
class RowBlock:
    """Of one input."""

    lines: Sequence[int]
    names: Collection[str]
    column: Callable[[str], list[Any]]
    row: Callable[[int], Row]  # by its place in the block


def block_of(rows: Sequence[Row]) -> RowBlock:
    names = dict.fromkeys(name for row in rows for name in row.cells)
    lines = [row.line for row in rows]
    return RowBlock(lines, names, lambda name: [row.cells.get(name) for row in rows], rows.__getitem__)
