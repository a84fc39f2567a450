"""Makes a row's fields what a task expects: a clean string, a list of clean words, gold, or None."""

import math
import numbers
import re
import reprlib
from collections.abc import Iterable, Iterator, Mapping
from sys import getsizeof
from typing import Any, Final

import orjson

from memfit.errors import InputError
from memfit.tables.answers import ANSWER, answer_texts, first_answer
from memfit.tables.columns import find_fields, missing_column, takes_words
from memfit.tables.cost import ROW_BYTES, VALUE_BYTES, Unusable, row_size, too_large, weigh
from memfit.tables.kinds import SpelledNumber
from memfit.tables.labels import LABEL, read_labels
from memfit.tables.printed_lists import parse_list
from memfit.tables.rows import HELD_FACTOR, Answer, BadRow, InputColumn, ReadOptions, Row
from memfit.tables.spans import SPANS, VERDICT, read_spans, spans_bytes

_SURROGATE: Final = re.compile("[\ud800-\udfff]")
_EXCERPT_HELD_BYTES: Final = 32 << 10
_GOLD_ROLES: Final = (ANSWER.role, LABEL)  # their cells of text may hold lists
_NOT_WORDS: Final = 'must be a list of words, in JSON if it is a cell of text: ["New", "York"]'


def clean(row: Row, options: ReadOptions, limit_bytes: int) -> Row | BadRow:
    """The same row, with its fields as the task expects them; the copies count towards its size.

    Files give no lone surrogates: decoders refuse them, and the JSON reader replaces its own.
    """
    word_roles = options.word_roles
    extra = 0  # the most that `_repair` would add
    if SPANS in row.fields:  # even null ones are read
        row.held_bytes += spans_bytes(row.fields)
        extra = VALUE_BYTES
    for role, value in row.fields.items():
        if type(value) is str:
            if role in word_roles or role in _GOLD_ROLES:
                values = 1 + sum(map(value.count, ",:[{{"))
                if role != ANSWER.role:  # numpy prints no commas
                    values = max(values, 1 + value.count(" "))
                width = 1 if value.isascii() and "\\u" not in value else HELD_FACTOR
                extra += width * len(value) + VALUE_BYTES * values
            elif "\0" in value:
                extra += max(getsizeof(value), 2 * len(value)) + VALUE_BYTES
        elif value is None or type(value) is Answer:
            continue
        elif type(value) is list and role in word_roles and role != SPANS:
            if not all(type(word) is str and "\0" not in word for word in value):
                extra += 2 * sum(map(getsizeof, value)) + VALUE_BYTES * len(value)
        elif type(value) is list and role == LABEL:
            extra += VALUE_BYTES * (1 + len(value))
        else:
            extra += VALUE_BYTES
    if extra:
        row.size_bytes = row_size(row.size_bytes, row.held_bytes + extra)
        if row.size_bytes > limit_bytes:
            return bad_row(row, too_large(limit_bytes, row.size_bytes))
        try:
            _repair(row, options)
        except Unusable as error:
            return bad_row(row, str(error))
    return row


def _repair(row: Row, options: ReadOptions) -> None:
    """Raises Unusable for a field that is no text."""
    for role, value in row.fields.items():
        fixed: Any
        if role == LABEL:
            fixed = read_labels(value, row.fields.get(VERDICT.role))
        elif role == SPANS:
            fixed = read_spans(row.fields, options.offsets)
        elif role != ANSWER.role:
            fixed = _words(value, role, row) if role in options.word_roles else _text(value, role, row)
        elif options.all_answers:
            fixed = answer_texts(value)
        else:  # it comes after the context, which is clean by now
            fixed = value if type(value) is Answer else first_answer(value, row.fields.get("context") or "")
        if fixed is not value:
            row.fields[role] = fixed
            row.held_bytes += weigh(fixed)


def bad_row(row: Row, reason: str) -> BadRow:
    """For a fault that is found once the row's own text is gone."""
    values = dict(row.cells) if isinstance(row.cells, dict) and row.cells else row.fields
    return BadRow(row.file, row.line, row.unit, reason, shown(values, row.held_bytes), row.size_bytes)


def shown(values: dict[str, Any], held_bytes: int) -> str:
    """For `BadRow.raw`: the values as JSON, shortened if they are large."""
    if held_bytes > _EXCERPT_HELD_BYTES:
        return reprlib.repr(values)
    return orjson.dumps(values, default=_spell, option=orjson.OPT_NON_STR_KEYS).decode()


def _spell(value: object) -> object:
    return orjson.Fragment(value.spelling) if isinstance(value, SpelledNumber) else str(value)


def python_rows(
    rows: Iterable[object], options: ReadOptions, place: str = "the input, row {}"
) -> Iterator[Row]:
    """Rows from a caller's own objects, lazily. A bad one raises InputError with its number in `place`."""
    if isinstance(rows, str | bytes | Mapping):
        raise InputError(f"rows must be a list or another iterable of rows, not one {type(rows).__name__}")
    if hasattr(rows, "columns") and hasattr(rows, "shape"):  # iterating would give the columns
        raise InputError('rows is a table: pass one column, as in table["text"], or use memfit.predict')
    return _python_rows(rows, options, place)


def _python_rows(rows: Iterable[object], options: ReadOptions, place: str) -> Iterator[Row]:
    number = 0
    for item in rows:
        number += 1  # noqa: SIM113 - enumerate would keep the item alive
        row = Row("the input", number, "row", {}, {}, ROW_BYTES)
        try:
            row.fields = _python_fields(item, options.wanted, place.format(number))
            row.size_bytes = _checked_size(row.fields.values(), options.max_row_bytes)
            row.held_bytes += sum(map(weigh, row.fields.values()))
            _repair(row, options)
        except Unusable as error:
            raise InputError(f"{place.format(number)}: {error}") from None
        yield row
        del row, item


def _python_fields(item: Any, wanted: tuple[tuple[InputColumn, ...], ...], place: str) -> dict[str, Any]:
    if hasattr(item, "_asdict"):  # a named tuple
        item = item._asdict()
    if hasattr(item, "keys"):  # a mapping, or a row of a pandas table
        names = [name for name in item.keys() if isinstance(name, str)]  # noqa: SIM118
        columns = find_fields(wanted, names, place)
        if columns is None:
            raise missing_column(wanted, names, place)
        return {role: _plain(item[name]) for role, name in columns.items()}
    item = _plain(item)
    first = wanted[0]
    if _is_null(item):
        return {w.role: None for w in first}
    if isinstance(item, list) and len(first) == 1 and takes_words(wanted):
        return {next(w.role for alternative in wanted for w in alternative if w.words): item}
    if len(first) == 1:
        return {first[0].role: item}
    for alternative in wanted:
        if isinstance(item, list) and len(item) == len(alternative):
            return {w.role: _plain(value) for w, value in zip(alternative, item, strict=True)}
    raise Unusable(f"a row must be ({', '.join(w.column for w in first)}), or a dict with those keys")


def _plain(value: Any) -> Any:
    if isinstance(value, tuple):
        return list(value)
    for method in ("tolist", "as_py"):  # numpy's and pyarrow's values
        if hasattr(value, method):
            return getattr(value, method)()
    return value


def _checked_size(values: Iterable[Any], limit_bytes: int) -> int:
    stored_bytes = words = 0
    for value in values:
        words += len(value) if isinstance(value, list) else 0
        for text in value if isinstance(value, list) else (value,):
            if isinstance(text, str) and not text.isascii() and len(text) <= limit_bytes:
                stored_bytes += len(text.encode(errors="replace"))
            elif isinstance(text, str | bytes):
                stored_bytes += len(text)
    size_bytes = row_size(stored_bytes, stored_bytes + words * VALUE_BYTES)
    if size_bytes > limit_bytes:
        raise Unusable(too_large(limit_bytes, size_bytes if stored_bytes <= limit_bytes else 0))
    return size_bytes


def _is_null(value: Any) -> bool:
    # pandas marks a missing string with NaN or with its own NA.
    return (
        value is None or (isinstance(value, float) and math.isnan(value)) or type(value).__name__ == "NAType"
    )


def _text(value: Any, role: str, row: Row) -> str | None:
    if isinstance(value, bytes):
        try:
            value = value.decode()
        except UnicodeDecodeError:
            raise Unusable(f"its {role} is bytes that are not UTF-8: decode it first") from None
    if isinstance(value, str):
        if "\0" in value:
            row.replaced = True
            value = value.replace("\0", "\ufffd")
        if not value.isascii() and _SURROGATE.search(value):
            row.replaced = True
            value = value.translate(dict.fromkeys(range(0xD800, 0xE000), 0xFFFD))
        return str(value)
    if _is_null(value):
        return None
    if isinstance(value, bool):
        return "true" if value else "false"
    if isinstance(value, numbers.Number | SpelledNumber):
        return str(value)
    what = "an object" if isinstance(value, dict) else f"a {type(value).__name__}"
    raise Unusable(
        f"its {role} is {what}, not a string: give each text a row of its own, or name another column"
    )


def _words(value: Any, role: str, row: Row) -> list[str] | None:
    if _is_null(value):
        return None
    if isinstance(value, str):
        value = parse_list(value, role)
    if not isinstance(value, list):
        raise Unusable(f"its {role} {_NOT_WORDS}")
    words: list[str] = []
    for word in value:
        text = None if isinstance(word, list | dict) else _text(word, role, row)
        if text is None:
            raise Unusable(f"word {len(words) + 1} of its {role} is not a string: every word must be one")
        words.append(text)
    return words
