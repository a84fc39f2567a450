"""From a request's body to rows: limits first, since parsing is what takes memory."""

import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Annotated, Any, Final, Literal, TypeVar, get_args, get_origin

import msgspec
import orjson

from memfit.memory.sizes import format_size
from memfit.serve.options import ServeOptions
from memfit.serve.server.planner import BODY_BYTES_A_VALUE
from memfit.serve.server.refusals import Empty, Malformed, Refusal, TooLarge
from memfit.tables.cost import Unusable
from memfit.tables.fields import python_rows
from memfit.tables.formats import json_text
from memfit.tables.rows import InputColumn, ReadOptions

Document = dict[str, Any]
Count = Annotated[int, msgspec.Meta(ge=0, lt=1 << 31)]
Inputs = str | list[str | Count | list[Count]]  # a text, the ids of one, or a list of either
ShortText = Annotated[str, msgspec.Meta(max_length=1 << 14)]
_Body = TypeVar("_Body", bound="Body")

TEXT_ROW: Final = ((InputColumn("text", "text", ""),),)

# A string need not end, or every quote of a broken body would be scanned to its end.
_MARKS: Final = re.compile(rb'(?s)"(?:[^"\\]++|\\.)*+"?|([\[{])|([\]}])|,')
_FEWEST_MARKS: Final = 4096
_ID_BYTES: Final = 8  # what an id counts for against a row's limit, whatever its digits
_WORD_BYTES: Final = 13  # beside its JSON, so that a row's limit also bounds its words


class Body(msgspec.Struct, forbid_unknown_fields=True):
    """A field that is not followed must not seem to be."""


def parse(body: bytearray, settings: ServeOptions) -> Document:
    """It empties `body`."""
    _count_values(body, settings)
    if body.startswith(b"\xef\xbb\xbf"):
        del body[:3]
    document = _decode(body)
    body.clear()
    if not isinstance(document, dict):
        raise Refusal('the body must be a JSON object, such as {"inputs": ["a text"]}')
    return _without_nulls(document)


def most_values(settings: ServeOptions) -> int:
    return max(_FEWEST_MARKS, settings.max_body_bytes // BODY_BYTES_A_VALUE)


def _count_values(body: bytearray, settings: ServeOptions) -> None:
    depth, most = 0, most_values(settings)
    for count, mark in enumerate(_MARKS.finditer(body)):
        depth += 1 if mark.lastindex == 1 else -1 if mark.lastindex else 0
        if depth > settings.max_nesting:
            raise Refusal(f"the body is nested more than {settings.max_nesting} deep: flatten it")
        if count >= most:
            raise TooLarge(
                f"the body has more than {most:,} strings, commas and brackets: send less at a time"
            )


def _decode(body: bytearray) -> object:
    with suppress(msgspec.DecodeError, UnicodeDecodeError):
        return msgspec.json.decode(body)
    try:
        return json_text.parse(body)[0]  # it also takes NaN and lone surrogates, as from Python's clients
    except Unusable as error:
        reason = "it is not UTF-8" if isinstance(error.__context__, UnicodeDecodeError) else error
        raise Malformed(f"the body cannot be read: {reason}") from None


def _without_nulls(document: Document) -> Document:
    """A null asks for nothing."""
    return {key: value for key, value in document.items() if value is not None}


def take_object(document: Document, key: str) -> Document:
    if not isinstance(value := document.pop(key, {}), dict):
        raise Refusal(f"{key} must be an object")
    return _without_nulls(value)


def add_parameters(document: Document, parameters: Document) -> None:
    """For the routes whose fields may stand in either place."""
    for key, value in parameters.items():
        if document.setdefault(key, value) != value:
            raise Refusal(f"{key[:100]} has one value in the body and another in parameters: give one")


def checked(document: Document, kind: type[_Body], where: str = "the body") -> _Body:
    """It empties `document`."""
    try:
        return msgspec.convert(document, kind)
    except msgspec.ValidationError as error:  # which may quote a key or a value of any length
        raise Refusal(f"{error!s:.200}: {where} takes {', '.join(_fields(kind))}") from None
    finally:
        document.clear()


def _fields(kind: type[Body]) -> Iterator[str]:
    for field in msgspec.structs.fields(kind):
        choices = [one for one in get_args(field.type) if one] if get_origin(field.type) is Literal else []
        yield f"{field.name} ({' or '.join(choices)})" if choices else field.name


def texts(value: str | list[str], key: str) -> list[str]:
    """The protocols that we follow take an empty one only as half of a pair."""
    if value == []:
        raise Empty(f"{key} is empty: send at least one text")
    found = [value] if isinstance(value, str) else value
    if "" in found:
        place = f"{key}[{found.index('')}]" if value else key
        raise Empty(f"{place} is an empty string: leave it out")
    return found


def check_count(items: list[Any], settings: ServeOptions) -> None:
    if len(items) > settings.max_inputs:
        raise Refusal(f"{len(items):,} inputs are too many: send at most {settings.max_inputs:,} at a time")


def encode_inputs(inputs: str | list[Any], key: str, settings: ServeOptions) -> tuple[list[bytes], bool]:
    """The rows of `Inputs`, and whether any is of ids."""
    if isinstance(inputs, str) or all(isinstance(item, str) for item in inputs):
        return encode_rows(texts(inputs, key), TEXT_ROW, settings), False
    items: list[Any] = [inputs] if all(isinstance(item, int) for item in inputs) else inputs
    check_count(items, settings)
    for at, item in enumerate(items):
        if isinstance(item, int):
            raise Refusal(
                f"{key}[{at}] is a single token id, and the other items are whole inputs: put each input's "
                "ids in a list"
            )
        if not item:
            raise Empty(f"{key}[{at}] is empty: leave it out")
        if isinstance(item, list) and len(item) > (most := settings.max_row_bytes // _ID_BYTES):
            raise TooLarge(f"input {at + 1} has more than {most:,} ids: split it")
    rows = encode_rows([item if isinstance(item, str) else "" for item in items], TEXT_ROW, settings)
    for at, item in enumerate(items):
        if isinstance(item, list):
            rows[at] = bytes(memoryview(orjson.dumps({"ids": item})))
    return rows, True


def encode_rows(
    items: list[Any],
    wanted: tuple[tuple[InputColumn, ...], ...],
    settings: ServeOptions,
    place: str = "input {}",
) -> list[bytes]:
    """Each row's fields as a JSON object, read as `predict` reads them. It empties `items`."""

    def check_size(size_bytes: int, number: int) -> None:
        if size_bytes > (most := settings.max_row_bytes):
            raise TooLarge(f"{place.format(number)} is over the limit of {format_size(most)}: split it")

    check_count(items, settings)
    for number, item in enumerate(items, 1):  # a string of words is JSON that has yet to be parsed
        for value in item.values() if isinstance(item, dict) else (item,):
            check_size(len(value) if isinstance(value, str) else 0, number)
    items.reverse()
    taken, encoded = (items.pop() for _ in range(len(items))), list[bytes]()
    for row in python_rows(taken, ReadOptions(wanted, max_row_bytes=1 << 31), place):
        words = row.fields.get("tokens") or ()
        check_size(sum(len(value or ()) for value in (*row.fields.values(), *words)), row.line)
        encoded.append(bytes(memoryview(orjson.dumps(row.fields))))  # orjson leaves room to spare
        check_size(len(encoded[-1]) + _WORD_BYTES * len(words) - 64, row.line)  # 64 for its keys
    return encoded
