"""JSON: an object a line, or one array of objects or strings. The content decides, not the name."""

import codecs
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import Any, Final, Literal

import orjson

from memfit.errors import InputError
from memfit.tables.answers import ANSWER
from memfit.tables.columns import find_kept
from memfit.tables.cost import BLOCK_BYTES, ROW_BYTES, Limits, Unusable, excerpt, release, weigh
from memfit.tables.formats import json_text
from memfit.tables.formats.json_elements import Elements
from memfit.tables.formats.json_keys import WantedKeys
from memfit.tables.formats.lines import TooLong, whole_lines
from memfit.tables.formats.text_input import Sample, TextInput, TextTable
from memfit.tables.rows import LARGE_ROW_AHEAD, BadRow, LargeRowAhead, ReadOptions, Row
from memfit.tables.table import Item

_LOOKS_LIKE_JSON: Final = re.compile(rb'\s*(?:\{\s*(?:"|\})|\[\s*(?:\{\s*["}]|"|null\s*,|\]\s*\Z))')
_INDENTED: Final = re.compile(rb"\s*\{[ \t]*[\r\n]")
_ARRAY: Final = re.compile(rb"\s*\[")
_ARRAY_A_LINE: Final = re.compile(rb"\s*\[[^\r\n]*\][ \t]*[\r\n]\s*[\[{]")
_COULD_BE_JSON: Final = re.compile(rb'\s*(?:\Z|["\[]|null)|[^{]*\{')

_OPEN_OBJECT: Final = ord("{")
_BARE_ROW_BYTES: Final = ROW_BYTES + weigh({})
_SAMPLE_ROWS: Final = 64
_SAMPLE_ROW_COST: Final = 1 << 20
_SAMPLE_KEYS: Final = 4096
_SHAPES: Final = (
    ". JSON input is an array of rows, or an object a line; if the rows are inside one object, take "
    "them out (jq -c '.data[]'; in pandas, orient=\"records\"). A SQuAD file is read with --task qa"
)


def looks_like_json(sample: Sample) -> bool:
    return bool(_LOOKS_LIKE_JSON.match(sample.data))


class JsonTable(TextTable):
    def __init__(self, text: TextInput, options: ReadOptions) -> None:
        super().__init__(text, options)
        sample = text.sample
        if not _COULD_BE_JSON.match(sample.data):
            raise InputError(
                f"{self.name} is not JSON: it should hold an array of rows, or an object a line. "
                "Name its format with --input-format"
            )
        self._in_array = bool(_ARRAY.match(sample.data)) and not _ARRAY_A_LINE.match(sample.data)
        self._by_line = not self._in_array and not _INDENTED.match(sample.data)
        on_one_line = self._in_array and sample.data.strip().count(b"\n") < 3
        self._unit: Literal["line", "row"] = "row" if on_one_line else "line"
        keys, rows, all_rows = self._first_keys(sample)
        self.first_keys = [key[:64] for key in islice(keys, 32)]  # for messages
        one_object = b"\n" not in sample.data.strip() if self._by_line else rows <= 1
        self._hint = _SHAPES if one_object and not self._in_array and ".jsonl" not in self.name else ""
        self._keys = WantedKeys(options.wanted, keys, self.name)
        self._has_objects = False
        if rows and all_rows and not self._keys.settled:
            raise self._keys.missing(self._hint)
        self._kept: tuple[str, ...] | None = None
        self.kept_names: dict[str, str] = {}  # the names in --keep-columns that the first rows have
        if options.keep_columns is not None:
            self.kept_names = find_kept(options.keep_columns, keys, self.name)
            self._kept = tuple(self.kept_names.get(column, column) for column in options.keep_columns)

    @property
    def settled(self) -> bool:
        """Whether the wanted columns have been seen."""
        return self._keys.settled

    def check_columns(self) -> None:
        """Raises if rows were read and none had the wanted columns."""
        if self._has_objects and not self._keys.settled:
            raise self._keys.missing(self._hint)

    def rows(self, large_row_bytes: int, start: int = 0) -> Iterator[Item]:
        limits = Limits(self.options.max_row_bytes, large_row_bytes)
        ordinary_cost = min(limits.ordinary_held_bytes - 2 * ROW_BYTES, limits.max_held_bytes)
        short_bytes = min(json_text.longest_within(ordinary_cost), large_row_bytes)
        bare = self._kept == ()
        first = True
        for number, raw in self._texts(self.text.chunks(), limits):
            if type(raw) is bytes and len(raw) <= short_bytes and not first:
                yield (bare and self._bare_row(number, raw)) or self._row(number, raw, "")
                continue
            if isinstance(raw, LargeRowAhead):
                yield raw
                continue
            hint, first = self._hint if first else "", False
            if isinstance(raw, TooLong):
                yield BadRow(self.name, number, self._unit, limits.too_long + hint, raw.start)
                continue
            if len(raw) > limits.large_row_bytes or json_text.rough_cost(raw) > ordinary_cost:
                cost, values = json_text.close_cost(raw)
                if cost > limits.max_held_bytes:
                    reason = limits.too_costly(cost, f"its {values:,} or so values need")
                    yield BadRow(self.name, number, self._unit, reason + hint, excerpt(raw))
                    continue
                if cost > ordinary_cost:
                    yield LARGE_ROW_AHEAD
            quick = bare and len(raw) <= json_text.QUICK_BYTES
            yield (quick and self._bare_row(number, raw)) or self._row(number, raw, hint)

    def _texts(
        self, chunks: Iterator[bytes], limits: Limits
    ) -> Iterator[tuple[int, bytes | bytearray | TooLong | LargeRowAhead]]:
        """Each row's JSON, with its line or number."""
        sizes = limits.ordinary_bytes(1), limits.max_row_bytes
        number = 0
        if self._by_line:
            for raw in whole_lines(chunks, self.text.line_ends, *sizes):
                if type(raw) is bytes and raw and raw[0] == _OPEN_OBJECT:
                    number += 1
                    yield number, raw
                    continue
                number += not isinstance(raw, LargeRowAhead)
                if isinstance(raw, bytes | bytearray):
                    if raw[:3] == codecs.BOM_UTF8:  # files joined with cat
                        raw = raw[3:]
                    if not raw or raw.isspace():
                        continue
                yield number, raw
        else:
            elements = Elements(self.name, self._in_array, *sizes)
            for raw in elements.read(chunks):
                number += not isinstance(raw, LargeRowAhead)
                yield elements.line if self._unit == "line" else number, raw

    def _bare_row(self, number: int, raw: bytes | bytearray) -> Row | None:
        """A row that keeps no column, by orjson; None where that refuses it, or may respell a number."""
        try:
            value = orjson.loads(raw)
        except orjson.JSONDecodeError:
            return None
        if type(value) is not dict:
            return None
        fields = self._keys.fields(value)
        held_bytes = _BARE_ROW_BYTES
        for role, field in fields.items():
            if type(field) is str:
                held_bytes += field.__sizeof__() + BLOCK_BYTES
            elif field is None or _holds_only_text(field) or (role == ANSWER.role and _is_answers(field)):
                held_bytes += weigh(field)
            else:
                return None
        self._has_objects = True
        if type(raw) is not bytes:
            release(raw)
        return Row(self.name, number, self._unit, fields, {}, held_bytes)

    def _row(self, number: int, raw: bytes | bytearray, hint: str) -> Row | BadRow:
        start = raw if isinstance(raw, bytes) else excerpt(raw).encode()
        try:
            value, replaced = json_text.parse(raw)
            cells = _as_object(value)
            self._has_objects = True
            fields = self._keys.fields(cells)
            if hint and any(isinstance(field, dict) for field in fields.values()):
                raise Unusable("its text is an object, not a string" + hint)
            held_bytes = ROW_BYTES
            if self._kept is not None:
                cells = {name: cells[name] for name in self._kept if name in cells}
                for field in fields.values():
                    if not any(field is cell for cell in cells.values()):
                        held_bytes += weigh(field)
            return Row(self.name, number, self._unit, fields, cells, held_bytes + weigh(cells), replaced)
        except Unusable as error:
            return BadRow(self.name, number, self._unit, str(error), excerpt(start))

    def _first_keys(self, sample: Sample) -> tuple[dict[str, None], int, bool]:
        """The keys of the first rows, how many rows those are, and whether they are all there are."""
        data = sample.data if sample.complete or not self._by_line else b"".join(islice(sample.lines(), 1024))
        limits = Limits(len(data) + 1, 4 * len(data) + 1024)
        keys: dict[str, None] = {}
        tried = parsed = 0
        ended = False
        with suppress(InputError):
            for _, raw in islice(self._texts(iter([data] if data else []), limits), _SAMPLE_ROWS):
                tried += 1
                if isinstance(raw, bytes | bytearray) and json_text.close_cost(raw)[0] < _SAMPLE_ROW_COST:
                    with suppress(Unusable):
                        row = _as_object(json_text.parse(raw)[0])
                        keys.update(dict.fromkeys(islice(row, max(0, _SAMPLE_KEYS - len(keys)))))
                        parsed += 1
            ended = tried < _SAMPLE_ROWS
        return keys, parsed, sample.complete and ended and parsed == tried


def _holds_only_text(value: Any) -> bool:
    return type(value) is list and set(map(type, value)) <= {str}


def _is_answers(value: Any) -> bool:
    """In Hugging Face's shape, and with nothing else inside."""
    if type(value) is not dict or len(value) != 2 or type(starts := value.get("answer_start")) is not list:
        return False
    return _holds_only_text(value.get("text")) and set(map(type, starts)) <= {int}


def _as_object(value: Any) -> dict[str, Any]:
    if isinstance(value, dict):
        return value
    if value is None or isinstance(value, str):
        return {"text": value}
    what = "an array" if isinstance(value, list) else "a number or a boolean"
    raise Unusable(f'the row is {what}: each must be an object, such as {{"text": "..."}}, or a string')
