"""The types of text formats' columns, and how JSON numbers keep their spelling.

A cell from a text format is None, a bool, an int within int64, a float (perhaps NaN or infinite,
which Python's `json` writes), a `SpelledNumber`, a str, or a list or dict of those, nested at most
`MAX_NESTING` deep.
"""

import math
from dataclasses import dataclass
from typing import Any, Final, Literal

MAX_NESTING: Final = 200  # orjson writes 255 levels, and a writer adds a few of its own

# Past these a column is kept as JSON text, so that its type stays small whatever the rows hold.
_MAX_DEPTH: Final = 12
_MAX_NODES: Final = 256
_MAX_KEY_CHARS: Final = 128

_EXACT_IN_FLOAT: Final = 1 << 53
_FLOAT_DIGITS: Final = 19  # numpy writes a float64 with this many


class SpelledNumber:
    """A JSON number that an int64 or a float would respell: `1.10`, `1e400`, a 30-digit integer.

    It is neither a float nor a dataclass, which serialisers would write in their own way, silently.
    """

    __slots__ = ("spelling",)

    def __init__(self, spelling: str) -> None:
        self.spelling = spelling

    def __eq__(self, other: object) -> bool:
        return isinstance(other, SpelledNumber) and other.spelling == self.spelling

    def __hash__(self) -> int:
        return hash(self.spelling)

    def __repr__(self) -> str:
        return self.spelling

    def __float__(self) -> float:
        return float(self.spelling)


def parse_float(spelling: str) -> float | SpelledNumber:
    value = float(spelling)
    # Serialisers disagree on how to write exponents (1e-07, 1e-7), so those are always kept.
    return value if repr(value) == spelling and "e" not in spelling else SpelledNumber(spelling)


def parse_int(spelling: str) -> int | SpelledNumber:
    if len(spelling) <= 20 and spelling != "-0":
        value = int(spelling)
        if -(1 << 63) <= value < 1 << 63:
            return value
    return SpelledNumber(spelling)


@dataclass(frozen=True, slots=True)
class Kind:
    """A type that holds every value of a column; any value may be None.

    A "string" column may also hold numbers and booleans, and a "json" column anything: a typed
    format holds both as text.
    """

    name: Literal["null", "bool", "int64", "float", "string", "list", "struct", "json"]
    item: "Kind | None" = None  # of a list
    fields: tuple[tuple[str, "Kind"], ...] = ()  # of a struct, in the order first seen
    past_float: bool = False  # an int64 with values that a float would round
    nodes: int = 1  # this type and all those inside it


NULL: Final = Kind("null")
BOOL: Final = Kind("bool")
INT64: Final = Kind("int64")
FLOAT: Final = Kind("float")
STRING: Final = Kind("string")
JSON: Final = Kind("json")
_LONG_INT64: Final = Kind("int64", past_float=True)


def kind_of(value: Any, kind: Kind = NULL, depth: int = 0) -> Kind:
    """The narrowest kind that holds `value`, and the values of `kind`: `kind` itself, if it does."""
    if value is None or kind is JSON:
        return kind
    if isinstance(value, list) and depth < _MAX_DEPTH:
        item = kind.item or NULL
        for each in value:
            item = kind_of(each, item, depth + 1)
        other = kind if item is kind.item else _list_of(item)
    elif isinstance(value, dict) and depth < _MAX_DEPTH and len(value) < _MAX_NODES:
        known = dict(kind.fields)
        fields = known | {key: kind_of(each, known.get(key, NULL), depth + 1) for key, each in value.items()}
        other = kind if known and fields == known else _struct_of(fields)
    else:
        other = _scalar_kind(value)
    return kind if other is kind else widen(kind, other)


def _scalar_kind(value: Any) -> Kind:
    if isinstance(value, str):
        return STRING
    if isinstance(value, bool):
        return BOOL
    if isinstance(value, int):
        if abs(value) <= _EXACT_IN_FLOAT:
            return INT64
        return _LONG_INT64 if -(1 << 63) <= value < 1 << 63 else JSON
    if isinstance(value, float) or (isinstance(value, SpelledNumber) and _fits_float(value.spelling)):
        return FLOAT
    return JSON


def widen(a: Kind, b: Kind) -> Kind:
    """The narrowest kind that holds the values of both."""
    if a == b or b.name == "null":
        return a
    if a.name == "null":
        return b
    if a.item and b.item:
        return _list_of(widen(a.item, b.item))
    if a.fields and b.fields:
        fields = dict(a.fields)
        for key, kind in b.fields:
            fields[key] = widen(fields.get(key, NULL), kind)
        return _struct_of(fields)
    names = {a.name, b.name}
    if names & {"list", "struct", "json"}:
        return JSON
    if names == {"int64"}:
        return _LONG_INT64
    if names == {"int64", "float"} and not (a.past_float or b.past_float):
        return FLOAT
    return STRING if "string" in names else JSON


def _fits_float(spelling: str) -> bool:
    if spelling.lstrip("-").isdigit():
        return spelling == "-0"
    digits = spelling.lower().partition("e")[0].replace(".", "").strip("-0")
    value = float(spelling)
    return len(digits) <= _FLOAT_DIGITS and math.isfinite(value) and (value != 0 or not digits)


def _list_of(item: Kind) -> Kind:
    return Kind("list", item=item, nodes=item.nodes + 1)


def _struct_of(fields: dict[str, Kind]) -> Kind:
    nodes = 1 + sum(kind.nodes for kind in fields.values())
    # Parquet cannot store a struct that has no fields.
    if not fields or nodes > _MAX_NODES or max(map(len, fields)) > _MAX_KEY_CHARS:
        return JSON
    return Kind("struct", fields=tuple(fields.items()), nodes=nodes)
