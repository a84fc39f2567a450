"""Cells and results as JSON or plain text: whole when small, in bounded pieces when not.

A text can be six times as long in JSON, and orjson builds its output whole.
"""

import binascii
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Final

import numpy as np
import orjson

from memfit.tables.kinds import SpelledNumber
from memfit.tables.rows import ResultColumn, Row

# A row that holds more than this is written in pieces: JSON can be six times its text, and a str
# keeps the UTF-8 copy that orjson asks of it.
_WHOLE_ROW_BYTES: Final = 32 << 10
_WHOLE_RECORDS: Final = 64

_PIECE_CHARS: Final = 3 << 12  # a multiple of three, so that pieces of base64 join
_PIECE_ITEMS: Final = 1024
_OPTIONS: Final = orjson.OPT_SERIALIZE_NUMPY | orjson.OPT_PASSTHROUGH_DATACLASS
_SURROGATE: Final = re.compile("[\ud800-\udfff]")


def as_json(value: Any) -> bytes:
    try:
        return orjson.dumps(value, _spell, _OPTIONS)
    except orjson.JSONEncodeError:  # a lone surrogate, or an integer past 64 bits
        return b"".join(json_pieces(value))


def json_pieces(value: Any) -> Iterator[bytes]:
    if isinstance(value, str):
        yield b'"'
        for start in range(0, len(value), _PIECE_CHARS):
            yield _quoted(value[start : start + _PIECE_CHARS])[1:-1]
        yield b'"'
    elif isinstance(value, bytes):
        yield b'"'
        yield from text_pieces(value)
        yield b'"'
    elif isinstance(value, Mapping):
        yield b"{"
        for index, (key, member) in enumerate(value.items()):
            if index:
                yield b","
            yield from json_pieces(key)
            yield b":"
            yield from json_pieces(member)
        yield b"}"
    elif isinstance(value, Sequence | np.ndarray):
        yield b"["
        for start in range(0, len(value), _PIECE_ITEMS):
            if start:
                yield b","
            yield from _item_pieces(value[start : start + _PIECE_ITEMS])
        yield b"]"
    elif type(value) is int:
        yield b"%d" % value
    else:
        yield orjson.dumps(value, _spell, _OPTIONS)


def text_pieces(value: Any) -> Iterator[bytes]:
    """A cell in a place that holds only text: a string as it is, a list or an object as JSON."""
    if isinstance(value, str):
        for start in range(0, len(value), _PIECE_CHARS):
            yield utf8(value[start : start + _PIECE_CHARS])
    elif isinstance(value, bytes):
        for start in range(0, len(value), _PIECE_CHARS):
            yield binascii.b2a_base64(value[start : start + _PIECE_CHARS], newline=False)
    elif isinstance(value, bool | Mapping | Sequence | np.ndarray):
        yield from json_pieces(value)
    else:
        yield str(value).encode()


def utf8(text: str) -> bytes:
    try:
        return text.encode()
    except UnicodeEncodeError:  # only JSON can spell a lone surrogate
        return _SURROGATE.sub("\ufffd", text).encode()


def settle(result: Any, column: ResultColumn) -> Any:
    """A result in the form that its column promises."""
    if result is None or column.shape != "vector":
        return result
    vector = np.ascontiguousarray(result, dtype="<f4")
    if vector.shape != (column.dimensions,):
        raise ValueError(f"a vector of shape {vector.shape} in a column of {column.dimensions} dimensions")
    return vector


def is_small(row: Row, result: Any, column: ResultColumn) -> bool:
    """Whether the row and its result may be spelled at once."""
    is_long = column.shape == "records" and result is not None and len(result) > _WHOLE_RECORDS
    return row.held_bytes <= _WHOLE_ROW_BYTES and not is_long


def _item_pieces(items: Any) -> Iterator[bytes]:
    if isinstance(items, np.ndarray) or sum(map(_weight, items)) <= 16 * _PIECE_CHARS:
        try:
            yield orjson.dumps(items, _spell, _OPTIONS)[1:-1]
            return
        except orjson.JSONEncodeError:
            pass
    for index, item in enumerate(items):
        if index:
            yield b","
        yield from json_pieces(item)


def _weight(value: Any) -> int:
    """About how many characters a value has; too many, if that would take long to find."""
    if isinstance(value, str | bytes):
        return len(value)
    if isinstance(value, dict):
        return sum(len(key) + _weight(item) for key, item in value.items())
    return 1 << 30 if isinstance(value, list | np.ndarray) else 16


def _quoted(text: str) -> bytes:
    try:
        return orjson.dumps(text)
    except orjson.JSONEncodeError:
        return json.dumps(text, ensure_ascii=False).encode("utf-8", "backslashreplace")


def _spell(value: object) -> Any:
    if isinstance(value, SpelledNumber):
        return orjson.Fragment(value.spelling)
    if isinstance(value, bytes):
        return binascii.b2a_base64(value, newline=False).decode()
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, Sequence | np.ndarray):
        return list(value[:])
    return str(value)  # dates, times and durations spell themselves
