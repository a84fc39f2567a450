"""Parses one row's JSON, and says beforehand what that will take.

Values are counted first because 4 MiB of `{},` takes 125 MiB once parsed. orjson respells numbers, so rows
whose columns are kept go to `json`.
"""

import json
import re
from collections.abc import Iterable, Iterator
from typing import Any, Final

import orjson

from memfit.tables.cost import VALUE_BYTES, Unusable, release, row_size, tidy
from memfit.tables.formats.text_input import NOT_UTF8
from memfit.tables.kinds import MAX_NESTING, parse_float, parse_int
from memfit.tables.rows import HELD_FACTOR
from memfit.tables.streams import CHUNK_BYTES

LONG_BYTES: Final = 64 << 10  # past this, no more copies of a row are made than are needed

# Not strict: a raw tab inside a string means only one thing.
_DECODER: Final = json.JSONDecoder(parse_float=parse_float, parse_int=parse_int, strict=False)

# An escaped backslash, a surrogate pair, or (the group) a lone surrogate.
_SURROGATES: Final = re.compile(
    rb"\\(?:\\|u[dD][89abAB][0-9a-fA-F]{2}\\u[dD][c-fC-F][0-9a-fA-F]{2}|(u[dD][89a-fA-F][0-9a-fA-F]{2}))"
)
# An escape is matched too, so that a stray backslash cannot join one that is written after it.
_NOT_ASCII: Final = re.compile(rb"(?s)\\.|([\x80-\xff]+)")
_ASCII: Final = bytes(range(0x80))
_NOT_STRUCTURE: Final = bytes(set(range(256)) - set(b",:[{"))


def with_masks(chunks: Iterable[bytes]) -> Iterator[tuple[bytes, bytes]]:
    """Each chunk, and a copy without escaped quotes and backslashes: any quote left bounds a string."""
    mask = b""
    for chunk in chunks:
        mask = b"_" + chunk[1:] if mask.endswith(b"\\") else chunk
        if b"\\" in mask:
            mask = mask.replace(b"\\\\", b"__").replace(b'\\"', b"__")
        yield chunk, mask


def rough_cost(raw: bytes | bytearray) -> int:
    """A quick upper bound on the parsed value's memory; it counts punctuation inside strings too."""
    return HELD_FACTOR * len(raw) + VALUE_BYTES * (1 + _count_values(raw))


def parsed_cost(raw: bytes | bytearray) -> int:
    """A closer bound, where that would change the row's size: 4 MiB of `{},` takes 125 MiB."""
    if row_size(len(raw), cost_bytes := rough_cost(raw)) == len(raw):
        return cost_bytes
    widening = 0 if raw.isascii() and b"\\u" not in raw else HELD_FACTOR - 1
    cost_bytes, inside = len(raw) + VALUE_BYTES, 0
    for _, mask in with_masks(bytes(raw[at : at + CHUNK_BYTES]) for at in range(0, len(raw), CHUNK_BYTES)):
        parts = mask.split(b'"')
        outside = b"".join(parts[inside::2])
        text_bytes = len(mask) - len(outside) - (len(parts) - 1)
        cost_bytes += VALUE_BYTES * _count_values(outside) + widening * text_bytes
        inside ^= (len(parts) - 1) & 1
    return cost_bytes


def parse(raw: bytes | bytearray, spellings: bool = False) -> tuple[Any, bool]:
    """The value, and whether a lone surrogate was replaced. A long bytearray is emptied on the way.

    Numbers are sure to keep their spelling only with `spellings`, which is slower.
    """
    if not spellings and len(raw) <= LONG_BYTES:
        try:
            return orjson.loads(raw), False
        except orjson.JSONDecodeError:  # `json` takes more, such as NaN, and says what is wrong with the rest
            pass
    size_bytes, replaced = len(raw), False
    if size_bytes <= LONG_BYTES and isinstance(raw, bytearray):
        raw = bytes(raw)  # the caller's stays as it is
    if b"\\ud" in raw or b"\\uD" in raw:
        raw = raw if isinstance(raw, bytearray) else bytearray(raw)
        for match in _SURROGATES.finditer(raw):
            if match.lastindex:
                raw[match.start() : match.end()], replaced = b"\\ufffd", True
    try:
        if size_bytes > LONG_BYTES and 0 < 3 * len(raw.translate(None, _ASCII)) < size_bytes:
            raw = _escaped(raw)
        text = raw.decode()
        release(raw)
        return _DECODER.decode(text), replaced
    except UnicodeDecodeError:
        raise Unusable(NOT_UTF8) from None
    except json.JSONDecodeError as error:
        raise Unusable(f"it is not valid JSON ({error.msg}: character {error.pos + 1}): repair it") from None
    except RecursionError:
        raise Unusable(f"it is nested more than {MAX_NESTING} deep: flatten it") from None
    finally:
        text = ""
        tidy(size_bytes)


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
