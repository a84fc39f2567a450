"""Cuts a question-answering file into records: one context each, with its questions."""

import codecs
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import chain
from typing import Any, Final

from memfit.tables.cost import Limits, Unusable, release, tidy
from memfit.tables.formats import json_text
from memfit.tables.formats.json_cursor import Broken, Cursor, TooFar
from memfit.tables.formats.lines import pieces
from memfit.tables.formats.qa_annotated import joined_tokens
from memfit.tables.formats.qa_formats import Members, QaFormat
from memfit.tables.rows import HELD_FACTOR, LARGE_ROW_AHEAD, LargeRowAhead

# A record within both of these is parsed at once, inside the buffer. A larger one is walked, and
# only the members that are read count against the row limit.
_WHOLE_BYTES: Final = 256 << 10
_WHOLE_COST: Final = 2 << 20
WHOLE_BUFFER_BYTES: Final = 4 << 20  # tests/tables/test_read_qa_memory.py measures it

_TITLE_AHEAD_BYTES: Final = 2 << 20
_TITLE_BYTES: Final = 16 << 10
TITLE_BUFFER_BYTES: Final = 2 * _TITLE_AHEAD_BYTES + (256 << 10)  # the chunks, and their masks

_TOKEN_BYTES: Final = 48 << 10  # more than a chunk, so that `Cursor.run` takes none that this refuses
_START_BYTES: Final = 16 << 10
_NOT_OBJECT: Final = "it is not a JSON object: repair it, or name the file's format with --input-format"


@dataclass(slots=True)
class Record:
    start: bytes = b""  # its JSON, or the start of that
    members: Members = field(default_factory=dict)
    fault: str | None = None
    replaced: bool = False
    size_bytes: int = 0  # of the members that were read one by one
    cost_bytes: int = 0  # the most that those hold


class Records:
    """One reading of a file. `line`, `article` and `paragraph` say where the latest record is."""

    def __init__(
        self, format: QaFormat, limits: Limits, titles: bool, on_lost_title: Callable[[], None]
    ) -> None:
        self.line = self.article = self.paragraph = 0
        self._format = format
        self._limits = limits
        self._titles = titles
        self._on_lost_title = on_lost_title
        self._keys = format.keys if titles else format.keys - {"title"}
        self._whole_bytes = min(_WHOLE_BYTES, limits.max_row_bytes)
        self._whole_cost = min(_WHOLE_COST, limits.max_held_bytes)
        self._short_bytes = json_text.longest_within(self._whole_cost)
        self._ordinary_bytes = limits.ordinary_bytes(1)

    def by_line(self, chunks: Iterator[bytes], ends: bytes) -> Iterator[Record | LargeRowAhead]:
        source = pieces(chunks, ends)
        for piece in source:
            self.line += 1
            gathered, size_bytes = [piece.removeprefix(codecs.BOM_UTF8)], len(piece)
            while piece[-1] not in ends and size_bytes <= self._whole_bytes:
                gathered.append(piece := next(source))
                size_bytes += len(piece)
            rest = iter(()) if piece[-1] in ends else _rest_of_line(source, ends)
            if size_bytes <= self._whole_bytes and self._fits_whole(raw := b"".join(gathered)):
                if not raw.isspace():
                    yield self._parsed(raw, Record())
                continue
            cursor = Cursor(chain(gathered, rest))
            if cursor.peek():
                yield from self._long_line(cursor, Record(gathered[0]))
            for _ in rest:
                pass

    def in_document(self, cursor: Cursor) -> Iterator[Record | LargeRowAhead]:
        """Raises Broken."""
        read = self._article if self._format.nested else self._record
        while first := cursor.peek():
            if first not in b"[{":
                raise Broken("it is not a JSON object or array: name the file's format with --input-format")
            for number in cursor.items() if first == b"[" else (0,):
                self.article = number if self._format.nested else 0
                yield from read(cursor, Record())

    def _long_line(self, cursor: Cursor, record: Record) -> Iterator[Record | LargeRowAhead]:
        try:
            if cursor.peek() != b"{":
                raise Broken(_NOT_OBJECT)
            for key in cursor.members():
                yield from self._member(cursor, record, key)
            if cursor.peek():
                raise Broken("there is more after its closing }: give each object a line of its own")
        except Broken as error:
            record.members, record.fault = {}, str(error)
        yield record

    def _article(self, cursor: Cursor, record: Record, top: bool = True) -> Iterator[Record | LargeRowAhead]:
        """SQuAD's document, one of its articles, or a record that stands in the place of one."""
        if cursor.peek() != b"{":
            yield from self._record(cursor, record)
            return
        record.start = cursor.upcoming(_START_BYTES)
        has_records = False
        for key in cursor.members():
            if key == "data" and top and cursor.peek() == b"[":
                has_records = True
                for self.article in cursor.items():
                    yield from self._article(cursor, Record(), top=False)
            elif key == "paragraphs" and cursor.peek() == b"[":
                has_records = True
                if self._titles and "title" not in record.members:
                    self._find_title(cursor, record)
                for self.paragraph in cursor.items():
                    yield from self._record(cursor, _within(record))
                self.paragraph = 0
            elif has_records:
                cursor.skip()
            else:
                yield from self._member(cursor, record, key)
        if not has_records:
            yield record

    def _find_title(self, cursor: Cursor, article: Record) -> None:
        """A file written with sorted keys has each title after its paragraphs."""
        try:
            if raw := cursor.later("title", _TITLE_AHEAD_BYTES, _TITLE_BYTES):
                article.members["title"], article.replaced = json_text.parse_quickly(raw)
        except TooFar:
            self._on_lost_title()
        except Unusable as error:
            article.fault = f"in its article's title, {error}"

    def _record(self, cursor: Cursor, record: Record) -> Iterator[Record | LargeRowAhead]:
        raw = cursor.small(self._whole_bytes)
        if raw is not None and self._fits_whole(raw):
            yield self._parsed(raw, record)
            return
        if raw is not None:
            cursor = Cursor(iter([raw]))
        is_object = cursor.peek() == b"{"
        record.start = cursor.upcoming(_START_BYTES)
        if is_object:
            for key in cursor.members():
                yield from self._member(cursor, record, key)
        else:
            cursor.skip()
            record.fault = _NOT_OBJECT
        yield record

    def _fits_whole(self, raw: bytes) -> bool:
        return len(raw) <= self._short_bytes or json_text.rough_cost(raw) <= self._whole_cost

    def _parsed(self, raw: bytes, record: Record) -> Record:
        record.start = raw
        try:
            value, replaced = json_text.parse_quickly(raw)
            if type(value) is not dict:
                raise Unusable(_NOT_OBJECT)
            record.members |= value
            record.replaced |= replaced
        except Unusable as error:
            record.fault = str(error)
        return record

    def _member(self, cursor: Cursor, record: Record, key: str) -> Iterator[LargeRowAhead]:
        """Adds a member to the record, or passes it. After a fault, the others still tell the questions."""
        if key not in self._keys:
            cursor.skip()
            return
        limits = self._limits
        first = cursor.peek()
        tokens = key == "document_tokens" and first == b"["
        source = self._token_text(cursor, record) if tokens else cursor.pieces()
        raw = bytearray()
        announced = False
        for piece in source:
            raw += piece
            if record.size_bytes + len(raw) > limits.max_row_bytes:
                record.fault = limits.too_long
                release(raw)
                for _ in source:
                    pass
                return
            if record.size_bytes + len(raw) > self._ordinary_bytes and not announced:
                announced = True
                yield LARGE_ROW_AHEAD
        size_bytes = len(raw)
        cost = HELD_FACTOR * size_bytes if tokens or first == b'"' else json_text.close_cost(raw)[0]
        if record.cost_bytes + cost > limits.max_held_bytes:
            record.fault = limits.too_costly(record.cost_bytes + cost, f"with its {key!r} it needs")
            return
        record.size_bytes += size_bytes
        record.cost_bytes += cost
        if record.cost_bytes > limits.ordinary_held_bytes:
            yield LARGE_ROW_AHEAD
        tidy(size_bytes)
        try:
            if tokens:
                record.members.setdefault("document_text", raw.decode())
            else:
                record.members[key], replaced = json_text.parse_quickly(raw)
                record.replaced |= replaced
        except Unusable as error:
            record.fault = f"in its {key!r}, {error}"
        release(raw)

    def _token_text(self, cursor: Cursor, record: Record) -> Iterator[bytes]:
        """Natural Questions' tokens as text, which is a fifteenth of their JSON."""
        for number in cursor.items():
            try:
                run = cursor.run() or [self._token(cursor, record)]
                yield (b" " if number > 1 else b"") + joined_tokens(run).encode()
            except Unusable as error:
                record.fault = str(error)

    def _token(self, cursor: Cursor, record: Record) -> Any:
        raw = cursor.small(_TOKEN_BYTES)
        if raw is None:
            cursor.skip()
            raise Unusable(f"one of its 'document_tokens' is over {_TOKEN_BYTES >> 10} KiB long: split it")
        value, replaced = json_text.parse_quickly(raw)
        record.replaced |= replaced
        return value


def _within(article: Record) -> Record:
    members = {"title": article.members["title"]} if "title" in article.members else {}
    return Record(b"", members, article.fault, article.replaced, article.size_bytes, article.cost_bytes)


def _rest_of_line(source: Iterator[bytes], ends: bytes) -> Iterator[bytes]:
    for piece in source:
        yield piece
        if piece[-1] in ends:
            return
