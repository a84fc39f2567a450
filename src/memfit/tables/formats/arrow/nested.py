"""Lists, structs, maps and dictionaries as cells; and the choice of a `Column` for each type."""

import bisect
import dataclasses
import functools
import itertools
from typing import Any, Final
from weakref import WeakValueDictionary

import pyarrow as pa

from memfit.tables.formats.arrow import columns, types
from memfit.tables.formats.arrow.cells import Level, Levels
from memfit.tables.formats.arrow.columns import Column
from memfit.tables.formats.arrow.layout import ArrayBuffers, Damaged

# A dictionary this small is a set of categories: it is decoded once, and keeps its order in the output.
_MOST_LEVELS: Final = 1024
_MOST_LEVEL_BYTES: Final = 32 << 10
_LIVING_LEVELS: Final = WeakValueDictionary[tuple[str, ...], Levels]()


def column_for(layout: ArrayBuffers, declared: Any, as_text: bool = False) -> Column:
    """`declared` is the type with its extensions. With `as_text`, binary values are read as UTF-8."""
    if types.is_extension(declared):
        if declared.extension_name == "arrow.uuid":
            return columns.Uuids(layout)
        return column_for(layout, declared.storage_type, as_text)
    type = layout.type
    if pa.types.is_fixed_size_binary(type):
        return columns.FixedTexts(layout) if as_text else columns.Fixed(layout)
    if types.is_text(type) or types.is_bytes(type):
        return (columns.Views if types.is_view(type) else columns.Texts)(
            layout, as_text or types.is_text(type)
        )
    if pa.types.is_dictionary(type):
        return _Dictionary(
            layout, [column_for(part, declared.value_type, as_text) for part in layout.children]
        )
    for matches, flat in _FLAT:
        if matches(type):
            return flat(layout)
    pairs = zip(layout.children, types.children(declared), strict=True)
    children = [column_for(child, child_type, as_text) for child, child_type in pairs]
    if pa.types.is_struct(type):
        return _Structs(layout, children)
    if pa.types.is_map(type):
        return _Maps(layout, children[0])
    if pa.types.is_fixed_size_list(type):
        return _FixedLists(layout, children[0])
    return (_ListViews if types.is_list_view(type) else _Lists)(layout, children[0])


def is_readable(type: Any) -> bool:
    """All but unions, run-end encoding and calendar intervals are."""
    if types.is_extension(type):
        return is_readable(type.storage_type)
    if pa.types.is_dictionary(type):
        return is_readable(type.value_type)
    if pa.types.is_union(type) or pa.types.is_run_end_encoded(type) or pa.types.is_interval(type):
        return False
    return all(map(is_readable, types.children(type)))


class _Lists(Column):
    """A list of numbers with no null among them is a numpy array, at a tenth of a list's memory."""

    def __init__(self, layout: ArrayBuffers, items: Column) -> None:
        super().__init__(layout)
        self._items = items
        self._numbers = items if type(items) is columns.Numbers else None

    def weigh(self, start: int, stop: int, most_values: int) -> tuple[int, int]:
        size, values = self._weigh_items(*self.span(start, stop), most_values)
        return size, values + stop - start

    def values(self, start: int, stop: int, valid: list[bool] | None) -> list[Any]:
        first, last, bounds = self.bounds(start, stop)
        return self._cut(first, last, bounds)

    def _weigh_items(self, first: int, last: int, most_values: int) -> tuple[int, int]:
        count = last - first
        if self._numbers and (count > 32 * most_values or self._numbers.all_valid(first, last)):
            return self._numbers.weigh(first, last, most_values)[0], 0
        return (0, count) if count > most_values else self._items.weigh(first, last, most_values)

    def _cut(self, first: int, last: int, bounds: list[tuple[int, int]]) -> list[Any]:
        if self._numbers and self._numbers.all_valid(first, last):
            array = self._numbers.array(first, last)
            return [array[left:right].copy() for left, right in bounds]  # a view would keep the batch
        items = self._items.cells(first, last)
        return [items[left:right] for left, right in bounds]


class _FixedLists(_Lists):
    def span(self, start: int, stop: int) -> tuple[int, int]:
        size = self.layout.type.list_size
        return (self.offset + start) * size, (self.offset + stop) * size

    def bounds(self, start: int, stop: int) -> tuple[int, int, list[tuple[int, int]]]:
        size = self.layout.type.list_size
        return *self.span(start, stop), [(index * size, (index + 1) * size) for index in range(stop - start)]


class _ListViews(_Lists):
    def weigh(self, start: int, stop: int, most_values: int) -> tuple[int, int]:
        weights = [
            self._weigh_items(first, first + size, most_values) for first, size in self._each(start, stop)
        ]
        return sum(size for size, _ in weights), sum(values + 1 for _, values in weights)

    def values(self, start: int, stop: int, valid: list[bool] | None) -> list[Any]:
        return [self._cut(first, first + size, [(0, size)])[0] for first, size in self._each(start, stop)]

    def _each(self, start: int, stop: int) -> list[tuple[int, int]]:
        return list(zip(self.offsets(start, stop), self.offsets(start, stop, buffer=1), strict=True))


class _Maps(_Lists):
    """An object, if the keys are distinct strings; else a list of [key, value]."""

    def values(self, start: int, stop: int, valid: list[bool] | None) -> list[Any]:
        keys_are_text = types.is_text(types.plain(self.layout.type.key_type))
        maps: list[Any] = []
        for entries in super().values(start, stop, valid):
            pairs = [list(entry.values()) for entry in entries]
            members = {str(key): value for key, value in pairs} if keys_are_text else None
            maps.append(members if members is not None and len(members) == len(pairs) else pairs)
        return maps


class _Structs(Column):
    def __init__(self, layout: ArrayBuffers, fields: list[Column]) -> None:
        super().__init__(layout)
        self._fields = fields
        self._names = [field.name for field in layout.type]

    def weigh(self, start: int, stop: int, most_values: int) -> tuple[int, int]:
        weights = [field.weigh(start, stop, most_values) for field in self._fields]
        return sum(size for size, _ in weights), sum(values for _, values in weights) + stop - start

    def values(self, start: int, stop: int, valid: list[bool] | None) -> list[Any]:
        if not self._fields:
            return [{} for _ in range(start, stop)]
        rows = zip(*(field.cells(start, stop) for field in self._fields), strict=True)
        return [dict(zip(self._names, row, strict=True)) for row in rows]


class _Dictionary(Column):
    def __init__(self, layout: ArrayBuffers, parts: list[Column]) -> None:
        super().__init__(layout)
        self._indices = columns.Numbers(dataclasses.replace(layout, type=layout.type.index_type))
        self._parts = parts
        self._starts = list(itertools.accumulate((part.layout.length for part in parts), initial=0))

    @functools.cached_property
    def _levels(self) -> tuple[Level, ...] | None:
        if not types.is_text(self.layout.type.value_type) or self._starts[-1] > _MOST_LEVELS:
            return None
        if (
            sum(part.weigh(0, part.layout.length, _MOST_LEVELS)[0] for part in self._parts)
            > _MOST_LEVEL_BYTES
        ):
            return None
        try:
            values = tuple(value for part in self._parts for value in part.cells(0, part.layout.length))
        except UnicodeDecodeError:  # only the rows that use that value are bad
            return None
        return None if None in values else _shared_levels(values)

    def weigh(self, start: int, stop: int, most_values: int) -> tuple[int, int]:
        size = values = 0
        for index in self._used(start, stop):
            if index is None:
                values += 1
            elif self._levels:
                size, values = size + len(self._levels[index]), values + 1
            else:
                part, at = self._find(index)
                more_size, more_values = part.weigh(at, at + 1, most_values)
                size, values = size + more_size, values + more_values
        return size, values

    def values(self, start: int, stop: int, valid: list[bool] | None) -> list[Any]:
        return [None if index is None else self._value(index) for index in self._used(start, stop)]

    def opening(self, index: int, most_bytes: int) -> str:
        (used,) = self._used(index, index + 1)
        if used is None:
            return ""
        part, at = self._find(used)
        return part.opening(at, most_bytes)

    def _used(self, start: int, stop: int) -> list[int | None]:
        indices = self._indices.cells(start, stop)
        if not all(index is None or 0 <= index < self._starts[-1] for index in indices):
            raise Damaged("an index points outside its dictionary")
        return indices

    def _value(self, index: int) -> Any:
        if self._levels:
            return self._levels[index]
        part, at = self._find(index)
        return part.cells(at, at + 1)[0]

    def _find(self, index: int) -> tuple[Column, int]:
        number = bisect.bisect_right(self._starts, index) - 1
        return self._parts[number], index - self._starts[number]


@functools.lru_cache(maxsize=16)
def _shared_levels(values: tuple[str, ...]) -> tuple[Level, ...]:
    """Every batch brings its own copy of a dictionary, and rows should not keep them all alive."""
    shared = _LIVING_LEVELS.setdefault(values, Levels(values))  # a table may have more columns than the cache
    levels = tuple(map(Level, values))
    for level in levels:
        level.levels = shared
    return levels


_FLAT: Final[tuple[tuple[Any, type[Column]], ...]] = (
    (pa.types.is_integer, columns.Numbers),
    (pa.types.is_floating, columns.Numbers),
    (pa.types.is_boolean, columns.Booleans),
    (types.is_moment, columns.Moments),
    (pa.types.is_decimal, columns.Decimals),
    (pa.types.is_null, columns.Nulls),
)
