"""Parses one row's JSON, after checking that its values will fit."""

import json
import re
from typing import Any, Final

import orjson

from memfit.tables.cost import VALUE_BYTES, Unusable, release, tidy
from memfit.tables.formats.text_input import NOT_UTF8
from memfit.tables.kinds import MAX_NESTING, parse_float, parse_int
from memfit.tables.rows import HELD_FACTOR
from memfit.tables.streams import CHUNK_BYTES

# Not strict: a raw tab inside a string means only one thing.
_DECODER: Final = json.JSONDecoder(parse_float=parse_float, parse_int=parse_int, strict=False)

# An escaped backslash, a surrogate pair, or (the group) a lone surrogate.
_SURROGATES: Final = re.compile(
    rb"\\(?:\\|u[dD][89abAB][0-9a-fA-F]{2}\\u[dD][c-fC-F][0-9a-fA-F]{2}|(u[dD][89a-fA-F][0-9a-fA-F]{2}))"
)
# An escape is matched too, so that a stray backslash cannot join one that is written after it.
_NOT_ASCII: Final = re.compile(rb"(?s)\\.|([\x80-\xff]+)")
_LONG_BYTES: Final = 64 << 10
QUICK_BYTES: Final = 256 << 10  # orjson works on a copy, so longer JSON is left to `parse`
_ASCII: Final = bytes(range(0x80))
_NOT_STRUCTURE: Final = bytes(set(range(256)) - set(b",:[{"))
_CONTINUATIONS: Final = bytes(range(0x80, 0xC0))


class Masker:
    """Blanks escaped quotes and backslashes, chunk by chunk: any quote left opens or closes a string."""

    def __init__(self) -> None:
        self._escaped = False

    def mask(self, chunk: bytes) -> bytes:
        if self._escaped:
            chunk = b"_" + chunk[1:]
        if b"\\" in chunk:
            chunk = chunk.replace(b"\\\\", b"__").replace(b'\\"', b"__")
        self._escaped = chunk.endswith(b"\\")
        return chunk


def rough_cost(raw: bytes | bytearray) -> int:
    """A quick upper bound on the parsed row's memory; it counts punctuation inside strings too."""
    return HELD_FACTOR * len(raw) + VALUE_BYTES * (1 + _count_values(raw))


def longest_within(cost_bytes: int) -> int:
    """No JSON of this length has a `rough_cost` over `cost_bytes`, so it need not be looked at."""
    return cost_bytes // (HELD_FACTOR + 2 * VALUE_BYTES) - 1


def close_cost(raw: bytes | bytearray) -> tuple[int, int]:
    """A closer upper bound, and the number of values."""
    masker = Masker()
    inside = 0
    values = 1
    characters = 0
    for at in range(0, len(raw), CHUNK_BYTES):
        parts = masker.mask(bytes(raw[at : at + CHUNK_BYTES])).split(b'"')
        outside = b"".join(parts[inside::2])
        values += _count_values(outside)
        characters += len(b"".join(parts).translate(None, _CONTINUATIONS))
        inside ^= (len(parts) - 1) & 1
    width = 1 if raw.isascii() and b"\\u" not in raw else HELD_FACTOR
    return width * characters + VALUE_BYTES * values, values


def parse(raw: bytes | bytearray) -> tuple[Any, bool]:
    """The value, and whether a lone surrogate was replaced. A bytearray is emptied on the way."""
    replaced = False
    if b"\\ud" in raw or b"\\uD" in raw:
        raw = raw if isinstance(raw, bytearray) else bytearray(raw)
        replaced = _replace_lone_surrogates(raw)
    size_bytes = len(raw)
    try:
        if size_bytes > _LONG_BYTES and _is_mostly_ascii(raw):
            raw = _escaped(raw)
        text = raw.decode()
    except UnicodeDecodeError:
        raise Unusable(NOT_UTF8) from None
    release(raw)
    try:
        return _DECODER.decode(text), replaced
    except json.JSONDecodeError as error:
        what = error.msg.removesuffix(" at").removesuffix(" starting").lower()
        raise Unusable(f"it is not valid JSON ({what} at character {error.pos + 1}): repair it") from None
    except RecursionError:
        raise Unusable(f"it is nested more than {MAX_NESTING} deep: flatten it") from None
    finally:
        del text
        tidy(size_bytes)


def parse_quickly(raw: bytes | bytearray) -> tuple[Any, bool]:
    """`parse`, for a caller that does not need numbers to keep their spelling."""
    if len(raw) <= QUICK_BYTES:
        try:
            return orjson.loads(raw), False
        except orjson.JSONDecodeError:  # `parse` takes more, and says what is wrong with the rest
            pass
    return parse(raw)


def _is_mostly_ascii(raw: bytes | bytearray) -> bool:
    return not raw.isascii() and 3 * len(raw.translate(None, _ASCII)) < len(raw)


def _escaped(raw: bytes | bytearray) -> bytearray:
    """The same JSON in ASCII. Otherwise one emoji would quadruple it, beside the parser's own copies."""
    result = bytearray()
    at = 0
    with memoryview(raw) as view:
        for match in _NOT_ASCII.finditer(raw):
            if match.lastindex:
                result += view[at : match.start()]
                result += json.dumps(match[1].decode())[1:-1].encode()
                at = match.end()
        result += view[at:]
    release(raw)
    return result


def _count_values(data: bytes | bytearray) -> int:
    marks = data.translate(None, _NOT_STRUCTURE)
    return len(marks) + marks.count(b"{")  # a dict costs as much as two values


def _replace_lone_surrogates(raw: bytearray) -> bool:
    replaced = False
    for match in _SURROGATES.finditer(raw):
        if match.lastindex:
            raw[match.start() : match.end()] = b"\\ufffd"
            replaced = True
    return replaced
