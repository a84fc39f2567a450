"""From a request's body to rows: limits first, since parsing is what takes memory."""

import re
from collections.abc import Collection, Mapping
from typing import Any, Final

import orjson

from memfit.errors import InputError
from memfit.memory.sizes import format_size
from memfit.serve.config import ServeOptions, as_keys
from memfit.serve.server.planner import BODY_BYTES_A_VALUE
from memfit.serve.server.refusals import Empty, Malformed, Refusal, TooLarge
from memfit.tables.cost import Unusable
from memfit.tables.fields import python_rows
from memfit.tables.formats import json_text
from memfit.tables.rows import InputColumn, ReadOptions

Document = dict[str, Any]

# A string need not end, or every quote of a broken body would be scanned to its end.
_MARKS: Final = re.compile(rb'(?s)"(?:[^"\\]++|\\.)*+"?|([\[{])|([\]}])|,')
_FEWEST_MARKS: Final = 4096
_WORDS: Final = {
    bool: "true or false",
    int: "a whole number",
    str: "a string",
    list: "a list",
    dict: "an object",
}


def parse(body: bytearray, settings: ServeOptions) -> Document:
    """It empties `body`."""
    depth, most = 0, max(_FEWEST_MARKS, settings.max_body_bytes // BODY_BYTES_A_VALUE)
    for count, mark in enumerate(_MARKS.finditer(body)):
        depth += 1 if mark.lastindex == 1 else -1 if mark.lastindex else 0
        if depth > settings.max_nesting:
            raise Refusal(f"the body is nested more than {settings.max_nesting} deep: flatten it")
        if count >= most:
            raise TooLarge(
                f"the body has more than {most:,} strings, commas and brackets: send less at a time"
            )
    mark = None  # type: ignore[assignment]  # a match would keep the body from being emptied
    if body.startswith(b"\xef\xbb\xbf"):
        del body[:3]
    try:
        document = json_text.parse(body)[0]
    except Unusable as error:
        reason = str(error) if "JSON" in str(error) else "it is not UTF-8"
        raise Malformed(f"the body cannot be read: {reason}") from None
    if not isinstance(document, dict):
        raise Refusal('the body must be a JSON object, such as {"inputs": ["a text"]}')
    return document


def optional(document: Mapping[str, Any], key: str, kind: type, default: Any = None) -> Any:
    value = document.get(key)
    if value is None:
        return default
    if value.__class__ is not kind:
        raise Refusal(f"{key} must be {_WORDS[kind]}")
    if isinstance(value, int) and not 0 <= value < 1 << 31:
        raise Refusal(f"{key} is negative, or far too large")
    if isinstance(value, str) and len(value) > 1 << 14:
        raise Refusal(f"{key} is longer than {1 << 14:,} characters: shorten it")
    return value


def choice(document: Mapping[str, Any], key: str, choices: Collection[str]) -> str | None:
    value: str | None = optional(document, key, str)
    if value is not None and value.lower() not in choices:
        raise Refusal(f"{key} must be {' or '.join(choices)}")
    return value and value.lower()


def required(document: Document, key: str) -> Any:
    if document.get(key) is None:
        raise Refusal(f"the body lacks {key}")
    return document[key]


def refuse_others(document: Mapping[str, Any], known: Collection[str], where: str = "the body") -> None:
    """A field that is not followed must not seem to be. A null asks for nothing."""
    for key, value in document.items():
        if key not in known and value is not None:
            raise Refusal(
                f"{where} has {key[:100]!r}, which memfit does not follow: it takes {', '.join(known)}"
            )


def texts(value: Any, key: str, *, in_pair: bool = False) -> list[str]:
    """One string or a list of them. The protocols that we follow take an empty one only as half of a pair."""
    found = [value] if isinstance(value, str) else value
    if not isinstance(found, list):
        raise Refusal(f"{key} must be a string or a list of strings")
    if not found:
        raise Empty(f"{key} is empty: send at least one text")
    for at, text in enumerate(found):
        place = key if text is value else f"{key}[{at}]"
        if not isinstance(text, str):
            raise Refusal(f"{place} must be a string")
        if not text and not in_pair:
            raise Empty(f"{place} is an empty string: leave it out")
    return found


def check_count(items: list[Any], settings: ServeOptions) -> None:
    if len(items) > settings.max_inputs:
        raise Refusal(f"{len(items):,} inputs are too many: send at most {settings.max_inputs:,} at a time")


def encode_rows(
    items: list[Any], wanted: tuple[tuple[InputColumn, ...], ...], settings: ServeOptions
) -> list[bytes]:
    """Each row's fields as a JSON object, read as `predict` reads them. It empties `items`."""
    check_count(items, settings)
    for number, item in enumerate(items, 1):  # a string of words is JSON that has yet to be parsed
        for value in item.values() if isinstance(item, dict) else (item,):
            if isinstance(value, str) and len(value) > settings.max_row_bytes:
                raise _too_long(f"input {number}", settings)
    items.reverse()
    rows = python_rows((items.pop() for _ in range(len(items))), ReadOptions(wanted, max_row_bytes=1 << 31))
    encoded: list[bytes] = []
    try:
        for row in rows:
            check_size(row.fields.values(), f"input {row.line}", settings)
            encoded.append(bytes(memoryview(orjson.dumps(row.fields))))  # orjson leaves room to spare
            if len(encoded[-1]) > settings.max_row_bytes + 64:
                raise _too_long(f"input {row.line}", settings)
    except InputError as error:
        message = re.sub(r"\. Name the right one.*", "", str(error)).replace("the input, row", "input")
        raise Refusal(as_keys(message)) from None
    return encoded


def check_size(values: Collection[Any], place: str, settings: ServeOptions) -> None:
    size = 0
    for value in values:
        if isinstance(value, list):
            size += sum(len(word) + BODY_BYTES_A_VALUE // 4 for word in value)
        elif value is not None:
            size += len(value)
    if size > settings.max_row_bytes:
        raise _too_long(place, settings)


def _too_long(place: str, settings: ServeOptions) -> Refusal:
    return TooLarge(f"{place} is over the limit of {format_size(settings.max_row_bytes)}: split it")
