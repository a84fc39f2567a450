"""Cuts a question-answering file into records: one context each, with its questions."""

import codecs
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import islice, repeat
from typing import Final

from memfit.tables.cost import VALUE_BYTES, Unusable, row_size, too_large
from memfit.tables.formats.json_cursor import RUN_BYTES, Broken, Cursor, gather
from memfit.tables.formats.json_text import parse, parsed_cost, rough_cost
from memfit.tables.formats.qa_annotated import joined_tokens
from memfit.tables.formats.qa_formats import Members, QaFormat
from memfit.tables.formats.text_input import TextInput, TooLong
from memfit.tables.rows import HELD_FACTOR

# A line that takes less is parsed at once. Other records are walked, and only the members that are read
# count against the row limit.
SMALL_COST_BYTES: Final = 512 << 10

_LATE_TITLE: Final = (
    "the 'title' comes after its paragraphs, and memfit cannot look ahead for it, because the input is a "
    "stream or the title is too long: put it first, with jq '.data |= map({title, paragraphs})', or "
    "leave it out with --keep-columns"
)
_NOT_OBJECT: Final = "it is not a JSON object: repair it, or name the file's format with --input-format"


@dataclass(slots=True)
class QaRecord:
    members: Members = field(default_factory=dict)
    stored_bytes: int = 0  # of the members that were read
    cost_bytes: int = 0  # the most that those hold
    replaced: bool = False
    fault: str | None = None
    refused_bytes: int = 0  # its size with a member that was over the limit
    start: bytes = b""  # of its line, if it has one to itself


class Records:
    """One reading of a file. `line` and `place` say where the latest record is."""

    def __init__(self, format: QaFormat, limit_bytes: int, titles: Iterator[bytes | None] | None) -> None:
        """`titles` are from `article_titles`, or are empty for a stream. None says that nobody reads them."""
        self.line = 0
        self.place: dict[str, int] = {}  # the numbers of its article and paragraph
        self._format, self._limit_bytes, self._titles = format, limit_bytes, titles
        self._articles = 0  # since the last that was taken from `titles`

    def by_line(self, text: TextInput) -> Iterator[QaRecord]:
        pieces, ends = text.pieces(), text.line_ends
        for self.line, piece in enumerate(pieces, 1):
            record = QaRecord(start=piece.removeprefix(codecs.BOM_UTF8) or b" ")
            is_short = piece[-1] in ends and len(piece) <= self._limit_bytes
            line = _line(record.start, pieces, ends)
            try:
                if is_short and piece[:1] == b"{" and rough_cost(piece) <= SMALL_COST_BYTES:
                    record.stored_bytes = len(piece)
                    record.members, record.replaced = parse(piece)
                elif (cursor := Cursor(line)).peek():
                    (record,) = self._walk(cursor, record, ())
                    if cursor.peek():
                        raise Broken("there is more after its closing }: give each object a line of its own")
                else:
                    continue
            except (Broken, Unusable) as error:
                record.members, record.fault = {}, str(error)
            yield record
            deque(line, maxlen=0)

    def in_document(self, cursor: Cursor) -> Iterator[QaRecord]:
        """Raises Broken."""
        while first := cursor.peek():
            if first not in b"[{":
                raise Broken("it is not a JSON object or array: name the file's format with --input-format")
            for number in cursor.items() if first == b"[" else (0,):
                self.place = {"article": number} if self._format.levels else {}
                yield from self._walk(cursor, QaRecord(), self._format.levels)

    def _walk(self, cursor: Cursor, record: QaRecord, levels: tuple[str, ...]) -> Iterator[QaRecord]:
        """An object is a record, unless it has an array of them under one of the keys in `levels`."""
        if cursor.peek() != b"{":
            cursor.skip()
            yield QaRecord(fault=_NOT_OBJECT, start=record.start)
            return
        if not levels and (small := cursor.small(self._limit_bytes - record.stored_bytes)):
            record.members |= small[0]  # SQuAD's paragraphs are read faster at once
            record.stored_bytes += small[1]
            yield record
            return
        level = None  # of the records that were found inside
        for key in cursor.members():
            if key in levels and cursor.peek() == b"[":
                level = "article" if key == "data" else "paragraph"
                if key == "paragraphs":
                    self._look_for_title(record)
                for self.place[level] in cursor.items():
                    inner = QaRecord() if key == "data" else _within(record)
                    yield from self._walk(cursor, inner, levels[levels.index(key) + 1 :])
                self.place.pop(level, None)
            elif level is None and self._format.reads(key):
                self._read_member(cursor, record, key)
            else:
                cursor.skip()
                is_wanted = key == "title" and level == "paragraph" and self._titles is not None
                if is_wanted and "title" not in record.members:
                    raise Broken(_LATE_TITLE)
        if level is None:
            yield record

    def _look_for_title(self, article: QaRecord) -> None:
        """A file that was written with sorted keys, such as XQuAD, has each title after its paragraphs."""
        self._articles += 1
        if self._titles is not None and "title" not in article.members:
            passed, self._articles = self._articles - 1, 0
            try:
                if raw := next(islice(self._titles, passed, None), None):
                    self._read_member(Cursor([raw, b" "]), article, "title")
            except Broken:  # this reading will come to the damage too, and knows its line
                self._titles = None

    def _read_member(self, cursor: Cursor, record: QaRecord, key: str) -> None:
        """After a fault, the other members still tell the questions."""
        limit_bytes = self._limit_bytes
        first, room_bytes = cursor.peek(), limit_bytes - record.stored_bytes
        is_tokens = key == "document_tokens" and first == b"["
        is_text = is_tokens or first == b'"'
        raw = gather(_token_text(cursor, record), room_bytes) if is_tokens else cursor.read(room_bytes)
        if isinstance(raw, TooLong):
            record.fault, record.refused_bytes = too_large(limit_bytes), record.stored_bytes + raw.size_bytes
            return
        stored_bytes = record.stored_bytes + len(raw)
        cost_bytes = record.cost_bytes + (
            HELD_FACTOR * len(raw) + VALUE_BYTES if is_text else parsed_cost(raw)
        )
        if (size_bytes := row_size(stored_bytes, cost_bytes)) > limit_bytes:
            record.fault, record.refused_bytes = too_large(limit_bytes, size_bytes), size_bytes
            return
        record.stored_bytes, record.cost_bytes = stored_bytes, cost_bytes
        try:
            if is_tokens:
                record.members.setdefault("document_text", raw.decode())
            else:
                record.members[key], replaced = parse(raw)
                record.replaced |= replaced
        except Unusable as error:
            record.fault = f"in its {key!r}, {error}"


def article_titles(cursor: Cursor) -> Iterator[bytes | None]:
    """Each article's title as JSON, from a second reading of the file that runs ahead of the first."""

    def walk(is_outermost: bool) -> Iterator[bytes | None]:
        if cursor.peek() != b"{":
            return cursor.skip()
        title, arrays = None, 0
        for key in cursor.members():
            if key == "data" and is_outermost and cursor.peek() == b"[":
                for _ in cursor.items():
                    yield from walk(is_outermost=False)
            elif key == "title":
                raw = cursor.read(RUN_BYTES)
                title = None if isinstance(raw, TooLong) else bytes(raw)
            else:
                arrays += key == "paragraphs" and cursor.peek() == b"["
                cursor.skip()
        yield from repeat(title, arrays)

    while first := cursor.peek():
        for _ in cursor.items() if first == b"[" else (0,):
            yield from walk(is_outermost=True)


def _token_text(cursor: Cursor, record: QaRecord) -> Iterator[bytes]:
    """Natural Questions' tokens as text, which is a fifteenth of their JSON."""
    for number in cursor.items():
        try:
            if not (tokens := cursor.run()):
                if isinstance(raw := cursor.read(RUN_BYTES), TooLong):
                    raise Unusable(f"one of its 'document_tokens' is over {RUN_BYTES >> 10} KiB: split it")
                token, replaced = parse(raw)
                tokens, record.replaced = [token], record.replaced or replaced
            yield (b" " if number > 1 else b"") + joined_tokens(tokens).encode()
        except Unusable as error:
            record.fault = str(error)


def _within(article: QaRecord) -> QaRecord:
    """A paragraph starts with its article's title."""
    members = {"title": article.members["title"]} if "title" in article.members else {}
    return QaRecord(
        members,
        article.stored_bytes,
        article.cost_bytes,
        article.replaced,
        article.fault,
        article.refused_bytes,
    )


def _line(piece: bytes, pieces: Iterator[bytes], ends: bytes) -> Iterator[bytes]:
    yield piece
    while piece[-1] not in ends:
        yield (piece := next(pieces))
