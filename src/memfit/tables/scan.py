"""Gathers the kept columns of all the inputs, each with a type that holds all its values."""

from collections.abc import Iterable, Mapping
from typing import Any, Final

from memfit.errors import InputError
from memfit.tables.kinds import JSON, NULL, STRING, Kind, kind_of, widen
from memfit.tables.rows import Row

# JSON rows name their own columns, so these keep the result from growing with the input.
_MAX_COLUMNS: Final = 2048
_MAX_NAME_CHARS: Final = 128 << 10
_MAX_NODES: Final = 2048


class ColumnTypes:
    def __init__(self) -> None:
        self._order: dict[str, None] = {}
        self._declared: dict[str, Any] = {}
        self._inferred: dict[str, Kind] = {}
        self._name_chars = 0
        self._nodes = 0
        self._widest = 0  # of the inputs that declare their columns

    def declare(self, types: Mapping[str, Any]) -> None:
        """Adds the columns of an input that has a header or a schema."""
        self._widest = max(self._widest, len(types))
        if len(self._declared) > self._widest + _MAX_COLUMNS:
            raise InputError(
                "the inputs have too many different columns to be one table: choose some with "
                "--keep-columns, or write .jsonl"
            )
        for name, type_ in types.items():
            self._order[name] = None
            self._declared[name] = _merge(name, self._declared.get(name), type_)

    def infer(self, row: Row) -> None:
        for name, value in row.cells.items():
            before = self._inferred.get(name)
            if before is STRING and type(value) is str:
                continue
            if before is None:
                before = self._admit(name, row)
            if (after := kind_of(value, before)) is not before:
                if self._nodes + after.nodes - before.nodes > _MAX_NODES:
                    after = JSON
                self._nodes += after.nodes - before.nodes
                self._inferred[name] = after

    def result(self) -> dict[str, Any]:
        return {
            name: _merge(name, self._declared.get(name), self._inferred.get(name)) for name in self._order
        }

    def _admit(self, name: str, row: Row) -> Kind:
        self._name_chars += len(name)
        if len(self._inferred) >= _MAX_COLUMNS or self._name_chars > _MAX_NAME_CHARS:
            raise InputError(
                f"{row.place}: the rows have too many different keys to be the columns of a table: "
                "choose some with --keep-columns, or write .jsonl"
            )
        self._order[name] = None
        self._inferred[name] = NULL
        return NULL


def count_columns(types: Iterable[Any]) -> int:
    """Of a scan's columns, with the fields that are nested in them."""
    count = 0
    for type_ in types:
        if isinstance(type_, Kind):
            count += type_.nodes
        else:
            from memfit.tables.formats.arrow.types import count_nodes  # already imported: the type is Arrow's

            count += count_nodes(type_)
    return count


def _merge(name: str, a: Any, b: Any) -> Any:
    if a is None or b is None or a is b:
        return b if a is None else a
    if isinstance(a, Kind) and isinstance(b, Kind):
        return widen(a, b)
    from memfit.tables.formats.arrow import merge_types  # already imported, since one of them is Arrow's

    try:
        return merge_types(a, b)
    except InputError as error:
        raise InputError(f"the column {name!r} differs between the inputs: {error}") from None
