"""JSON: one object per line, or one array of objects or strings. The content decides, not the name."""

import codecs
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice
from typing import Any, Final, Literal, TypeAlias

import orjson

from memfit.errors import InputError
from memfit.tables.answers import ANSWER
from memfit.tables.columns import find_kept
from memfit.tables.cost import BLOCK_BYTES, ROW_BYTES, Unusable, excerpt, release, row_size, too_large, weigh
from memfit.tables.formats.json_cursor import Broken, Cursor
from memfit.tables.formats.json_keys import WantedKeys
from memfit.tables.formats.json_text import LONG_BYTES, parse, parsed_cost, rough_cost
from memfit.tables.formats.text_input import Sample, TextInput, TextTable, TooLong
from memfit.tables.rows import BadRow, ReadOptions, Row

_Raw: TypeAlias = bytes | bytearray | TooLong

_LOOKS_LIKE_JSON: Final = re.compile(rb'\s*(?:\{\s*(?:"|\})|\[\s*(?:\{\s*["}]|"|null\s*,|\]\s*\Z))')
_INDENTED: Final = re.compile(rb"\s*\{[ \t]*[\r\n]")
_ARRAY_A_LINE: Final = re.compile(rb"\s*\[[^\r\n]*\][ \t]*[\r\n]\s*[\[{]")
_COULD_BE_JSON: Final = re.compile(rb'\s*(?:\Z|["\[]|null)|[^{]*\{')

# The buffer covers a row that takes no more than this, so its values need no closer count.
_SMALL_COST_BYTES: Final = 256 << 10
_SHORT_BYTES: Final = 1000  # nor any count at all

_NO_CELLS_BYTES: Final = weigh({})
_OPEN_OBJECT: Final = ord("{")
_SAMPLE_ROWS: Final = 64
_SAMPLE_ROW_COST: Final = 1 << 20
_SAMPLE_KEYS: Final = 4096
_SHAPES: Final = (
    ". JSON input is an array of rows, or one object per line; if the rows are inside one object, take "
    "them out (jq -c '.data[]'; in pandas, orient=\"records\"). A SQuAD file is read with --task qa"
)


def looks_like_json(sample: Sample) -> bool:
    return bool(_LOOKS_LIKE_JSON.match(sample.data))


class JsonTable(TextTable):
    outer_array = re.compile(rb"\s*\[")  # how a file starts whose rows are in one
    is_nested = False  # its rows lie deeper than a line or the outer array

    def __init__(self, text: TextInput, options: ReadOptions) -> None:
        super().__init__(text, options)
        data = text.sample.data
        if not _COULD_BE_JSON.match(data):
            raise InputError(
                f"{self.name} is not JSON: it should hold an array of rows, or one object per line. "
                "Name its format with --input-format"
            )
        self._in_array = bool(self.outer_array.match(data)) and not _ARRAY_A_LINE.match(data)
        self._by_line = not (self._in_array or self.is_nested or _INDENTED.match(data))
        on_one_line = self._in_array and data.strip().count(b"\n") < 3
        self._unit: Literal["line", "row"] = "row" if on_one_line else "line"
        keys, rows, all_rows = self._first_keys(text.sample)
        self.first_keys = [key[:64] for key in islice(keys, 32)]  # for messages
        one_object = b"\n" not in data.strip() if self._by_line else rows <= 1
        self._hint = _SHAPES if one_object and not self._in_array and ".jsonl" not in self.name else ""
        self._keys = WantedKeys(options.wanted, keys, self.name)
        self.settled = self._keys.settled
        if rows and all_rows and not self.settled:
            raise self._keys.missing(self._hint)
        self.kept_names = find_kept(options.keep_columns or (), keys, self.name)
        self._kept = options.keep_columns and tuple(self.kept_names.get(n, n) for n in options.keep_columns)

    def check_columns(self) -> None:
        if self._keys.has_rows and not self._keys.settled:
            raise self._keys.missing(self._hint)

    def rows(self, limit_bytes: int, start: int = 0) -> Iterator[Row | BadRow]:
        text, hint = self.text, self._hint
        texts = _lines(text.lines(limit_bytes)) if self._by_line else self._items(text.chunks(), limit_bytes)
        spellings = self._kept != ()
        is_bare = not spellings and not any(w.words or w == ANSWER for ws in self.options.wanted for w in ws)
        for number, raw in texts:
            if type(raw) is bytes and (size_bytes := len(raw)) <= _SHORT_BYTES:
                yield (is_bare and self._bare_row(number, raw)) or self._row(
                    number, raw, size_bytes, hint, spellings
                )
            elif isinstance(raw, TooLong):
                reason = too_large(limit_bytes) + hint
                yield BadRow(self.name, number, self._unit, reason, raw.start, raw.size_bytes)
            elif (size_bytes := _size(raw)) > limit_bytes:
                reason = too_large(limit_bytes, size_bytes) + hint
                yield BadRow(self.name, number, self._unit, reason, excerpt(raw), size_bytes)
            else:
                yield self._row(number, raw, size_bytes, hint, spellings or len(raw) > LONG_BYTES)
            hint = ""

    def row_starts(self, cursor: Cursor) -> Iterator[int]:
        """Stops before each row that has no line of its own, and gives its number in the array."""
        if self._in_array:
            yield from cursor.items()
        while not self._in_array and cursor.peek():
            yield 0

    def flattened(self, value: Any) -> dict[str, Any]:
        """A parsed row, by its columns. Raises Unusable."""
        return value if type(value) is dict else _as_object(value)

    def _items(self, chunks: Iterable[bytes], limit_bytes: int) -> Iterator[tuple[int, _Raw]]:
        """The elements of the array, or a run of indented objects, each with its line or number."""
        cursor, line = Cursor(chunks), 0
        try:
            for number in self.row_starts(cursor):
                line = cursor.line  # a row that never ends is placed by its start
                raw = cursor.read(limit_bytes)
                yield line if self._unit == "line" else number, raw
                line = 0
                if isinstance(raw, bytearray):
                    release(raw)
            if cursor.peek():
                raise Broken(
                    "there is more after the array's closing ]: a file holds one array, or one object per "
                    "line"
                )
        except Broken as error:
            raise InputError(f"{self.name}, line {line or cursor.line}: {error}") from None

    def _bare_row(self, number: int, raw: bytes) -> Row | None:
        """`_row` in fewer steps, for what `prepare` mostly reads: strings, with no column kept."""
        try:
            value = orjson.loads(raw)
        except orjson.JSONDecodeError:
            return None
        if type(value) is not dict:
            return None
        fields, held_bytes = self._keys.fields(value), ROW_BYTES + _NO_CELLS_BYTES
        for field in fields.values():
            if type(field) is not str:
                return None
            held_bytes += field.__sizeof__() + BLOCK_BYTES
        return Row(self.name, number, self._unit, fields, {}, held_bytes, False, len(raw))

    def _row(
        self, number: int, raw: bytes | bytearray, size_bytes: int, hint: str, spellings: bool
    ) -> Row | BadRow:
        start = raw if size_bytes <= LONG_BYTES else raw[:LONG_BYTES]  # parsing empties a long row
        try:
            value, replaced = parse(raw, spellings)
            cells = self.flattened(value)
            fields = self._keys.fields(cells)
            if hint and any(isinstance(field, dict) for field in fields.values()):
                raise Unusable("its text is an object, not a string" + hint)
            held_bytes = ROW_BYTES
            if self._kept is not None:
                cells = {name: cells[name] for name in self._kept if name in cells} if self._kept else {}
                for field in fields.values():
                    if not cells or not any(field is cell for cell in cells.values()):
                        held_bytes += weigh(field)
                    if not (type(field) is str or spellings) and _may_be_respelled(field):
                        return self._row(number, raw, size_bytes, hint, spellings=True)
            held_bytes += weigh(cells) if cells else _NO_CELLS_BYTES
            return Row(self.name, number, self._unit, fields, cells, held_bytes, replaced, size_bytes)
        except Unusable as error:
            return BadRow(self.name, number, self._unit, str(error), excerpt(start), size_bytes)

    def _first_keys(self, sample: Sample) -> tuple[dict[str, None], int, bool]:
        """The keys of the first rows, how many rows those are, and whether they are all there are."""
        texts = _lines(sample.lines()) if self._by_line else self._items([sample.data], len(sample.data))
        keys: dict[str, None] = {}
        rows, all_rows = 0, sample.complete
        try:
            for tried, (_, raw) in enumerate(islice(texts, _SAMPLE_ROWS), 1):
                with suppress(Unusable):
                    if not isinstance(raw, TooLong) and parsed_cost(raw) < _SAMPLE_ROW_COST:
                        keys |= dict.fromkeys(islice(self.flattened(parse(raw)[0]), _SAMPLE_KEYS - len(keys)))
                        rows += 1
                all_rows &= rows == tried < _SAMPLE_ROWS
        except InputError:  # the sample may end inside a row
            all_rows = False
        return keys, rows, all_rows


def _lines(lines: Iterable[_Raw]) -> Iterator[tuple[int, _Raw]]:
    for number, raw in enumerate(lines, 1):
        if not (type(raw) is bytes and raw and raw[0] == _OPEN_OBJECT) and not isinstance(raw, TooLong):
            raw = raw[3:] if raw.startswith(codecs.BOM_UTF8) else raw  # files joined with cat
            if not raw or raw.isspace():
                continue
        yield number, raw


def _size(raw: bytes | bytearray) -> int:
    return len(raw) if rough_cost(raw) <= _SMALL_COST_BYTES else row_size(len(raw), parsed_cost(raw))


def _may_be_respelled(value: Any) -> bool:
    """By orjson, which reads -0 as 0, and a very long integer as a float."""
    if not isinstance(value, list | dict):
        return type(value) is float or (type(value) is int and value == 0)
    items = value.values() if isinstance(value, dict) else value
    return any(_may_be_respelled(item) for item in items if type(item) is not str)


def _as_object(value: Any) -> dict[str, Any]:
    if isinstance(value, dict):
        return value
    if value is None or isinstance(value, str):
        return {"text": value}
    what = "an array" if isinstance(value, list) else "a number or a boolean"
    raise Unusable(f'the row is {what}: each must be an object, such as {{"text": "..."}}, or a string')
