"""SQuAD, MRQA, TyDi QA and Natural Questions, as a table with a row for each question."""

import re
from collections.abc import Generator, Iterator
from contextlib import suppress
from itertools import islice
from typing import Any, Final, Literal

from memfit.errors import InputError
from memfit.tables.answers import ANSWER
from memfit.tables.columns import Alternatives, has_columns, loosely
from memfit.tables.cost import ROW_BYTES, VALUE_BYTES, Unusable, excerpt, row_size, too_large, weigh
from memfit.tables.fields import shown
from memfit.tables.formats.json_cursor import Broken, Cursor
from memfit.tables.formats.qa_annotated import NaturalQuestions, Tydi
from memfit.tables.formats.qa_formats import Mrqa, QaFormat, Squad, member
from memfit.tables.formats.qa_records import SMALL_COST_BYTES, QaRecord, Records, article_titles
from memfit.tables.formats.text_input import TextInput, TextTable
from memfit.tables.rows import HELD_FACTOR, BadRow, ReadOptions, Row
from memfit.tables.table import Selection

QA_FORMATS: Final = {"tydi": Tydi(), "nq": NaturalQuestions(), "mrqa": Mrqa(), "squad": Squad()}

_NOT_BY_LINE: Final = re.compile(rb"\s*(?:\[|\{[ \t]*[\r\n])")
_OBJECTS: Final = re.compile(rb"\[\s*(?:[{\]]|\Z)")
_SAMPLE_KEYS: Final = 64
_FIXED_BYTES: Final = ROW_BYTES + 4 * VALUE_BYTES  # with an `Answer`, `cells` and what the allocator adds


def find_qa_format(text: TextInput, wanted: Alternatives) -> str | None:
    """By the first object's keys. To a job that reads no `question`, these files are ordinary JSON."""
    asks_questions = any(loosely(w.column) == "question" for alternative in wanted for w in alternative)
    asks_answers = any(ANSWER in alternative for alternative in wanted)
    if not asks_questions and not asks_answers:
        return None
    cursor = Cursor([text.sample.data])
    keys = set()
    with suppress(Broken):  # the sample may end inside the object
        if cursor.peek() == b"[":
            next(cursor.items(), None)
        for key in islice(cursor.members(), _SAMPLE_KEYS):
            if key not in Squad.marks or (cursor.peek() and _OBJECTS.match(cursor.ahead(256))):
                keys.add(key)
            cursor.skip()
    if "question" in map(loosely, keys):
        return None
    name = next((name for name, format in QA_FORMATS.items() if keys & format.marks), None)
    if name is None or (asks_questions and has_columns(wanted, QA_FORMATS[name].columns)):
        return name
    if asks_answers and "annotations" in keys:
        raise InputError(
            f"{text.name} looks like {name}, and as plain JSON its annotations would not be read: "
            "leave out --question-column and --context-column"
        )
    return None


class QaTable(TextTable):
    def __init__(self, text: TextInput, options: ReadOptions, format: QaFormat) -> None:
        super().__init__(text, options)
        if not options.wanted:
            raise InputError(
                f"{self.name}: this job reads no questions and answers: leave out --input-format"
            )
        self.columns = format.columns
        self._format = format
        self._by_line = not format.levels and not _NOT_BY_LINE.match(text.sample.data)
        self._unit: Literal["line", "row"] = "line" if self._by_line else "row"
        if b"\r" not in text.sample.data:  # the first line may be longer than the sample
            text.line_ends = b"\n"
        self.buffer_bytes += 2 * SMALL_COST_BYTES  # tests/tables/test_read_qa_memory.py measures it

    def rows(self, limit_bytes: int, start: int = 0) -> Iterator[Row | BadRow]:
        titles = article_titles(Cursor(self.text.chunks() if self.rereadable else ()))
        records = Records(self._format, limit_bytes, titles if self._reads_titles else None)
        cursor = Cursor(self.text.chunks())
        number = 0
        try:
            for record in records.by_line(self.text) if self._by_line else records.in_document(cursor):
                number += yield from self._questions(record, records, number, limit_bytes)
                record.members.clear()
        except Broken as error:
            raise InputError(f"{self.name}, line {cursor.line}: {_where(records)}{error}") from None

    def _questions(
        self, record: QaRecord, records: Records, before: int, limit_bytes: int
    ) -> Generator[Row | BadRow, None, int]:
        """Returns their number."""
        format, members, fault = self._format, record.members, record.fault
        entries: list[Any] = [None]
        context = ""
        try:
            entries = format.entries(members) or ([None] if fault else [])
            if entries and not fault:
                context = format.context(members)
        except Unusable as error:
            fault = fault or str(error)
        record_bytes = max(row_size(record.stored_bytes, record.cost_bytes), record.refused_bytes)
        self.text.held(record_bytes)
        # The record lives as long as any of its questions does; the buffer covers a small one.
        held_bytes = _FIXED_BYTES + max(weigh(context), record.cost_bytes - SMALL_COST_BYTES)
        for index, entry in enumerate(entries, 1):
            line, size_bytes = records.line or before + index, record_bytes
            try:
                if fault:
                    raise Unusable(fault)
                row = self._row(line, record, entry, context, held_bytes)
                if row.held_bytes > HELD_FACTOR * size_bytes:  # its answers may repeat the context
                    size_bytes = row_size(size_bytes, row.held_bytes)
                row.size_bytes = size_bytes
                if size_bytes > limit_bytes:
                    raise Unusable(too_large(limit_bytes, size_bytes))
            except Unusable as error:
                place = _where(records, None if entry is None or entry is members else index, entry)
                raw = excerpt(record.start) or shown(members, record.cost_bytes)
                yield BadRow(self.name, line, self._unit, f"{place}{error}", raw, size_bytes)
            else:
                yield row
                del row
        return len(entries)

    def _row(self, line: int, record: QaRecord, entry: Any, context: str, held_bytes: int) -> Row:
        format, members = self._format, record.members
        question = member(entry, format.names["question"], str)
        held_bytes += question.__sizeof__()
        values: dict[str, Any] = {"question": question, "context": context}
        for name in self._other_columns:
            values[name] = format.cell(name, members, entry, context)
            held_bytes += VALUE_BYTES + weigh(values[name])
        fields = {}
        for role, name in self.selection.fields.items():
            if role != ANSWER.role:
                fields[role] = values[name]
            elif self.options.all_answers:
                fields[role] = format.accepted(members, entry, context)
                held_bytes += weigh(fields[role])
            else:
                fields[role] = format.answer(members, entry, context)
        cells = {name: values[name] for name in self.selection.cells} if self.selection.cells else {}
        return Row(self.name, line, self._unit, fields, cells, held_bytes, record.replaced)

    def select(self, selection: Selection) -> None:
        super().select(selection)
        names = {*selection.cells, *(name for role, name in selection.fields.items() if role != ANSWER.role)}
        self._other_columns = sorted(names - {"question", "context"})
        self._reads_titles = "title" in names and bool(self._format.levels)
        if self._reads_titles:
            self.buffer_bytes += self.text.buffer_bytes
            if b'"title"' not in self.text.sample.data.partition(b'"paragraphs"')[0]:
                self.spool(None)  # so that a stream can be read twice


def _where(records: Records, question: int | None = None, entry: Any = None) -> str:
    numbers = records.place | {"question": question}
    place = ", ".join(f"{name} {number}" for name, number in numbers.items() if number)
    if question and type(entry) is dict and isinstance(id_ := entry.get("qid", entry.get("id")), str | int):
        place += f" (id {str(id_)[:64]})"
    return place and f"in {place}, "
