"""SQuAD, MRQA, TyDi QA and Natural Questions, as a table with a row for each question."""

import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from sys import getsizeof
from typing import Any, Final, Literal

from memfit.errors import InputError
from memfit.tables.answers import ANSWER
from memfit.tables.columns import Alternatives, has_columns, loosely
from memfit.tables.cost import BLOCK_BYTES, ROW_BYTES, VALUE_BYTES, Limits, Unusable, excerpt, weigh
from memfit.tables.formats.json_cursor import Broken, Cursor
from memfit.tables.formats.qa_annotated import NaturalQuestions, Tydi
from memfit.tables.formats.qa_formats import Mrqa, QaFormat, Squad, member
from memfit.tables.formats.qa_records import TITLE_BUFFER_BYTES, WHOLE_BUFFER_BYTES, Record, Records
from memfit.tables.formats.text_input import Sample, TextInput, TextTable
from memfit.tables.rows import LARGE_ROW_AHEAD, BadRow, LargeRowAhead, ReadOptions, Row
from memfit.tables.table import Item

QA_FORMATS: Final = {"tydi": Tydi(), "nq": NaturalQuestions(), "mrqa": Mrqa(), "squad": Squad()}

_NOT_BY_LINE: Final = re.compile(rb"\s*(?:\[|\{[ \t]*[\r\n])")
_OBJECTS: Final = re.compile(rb"\[\s*(?:[{\]]|\Z)")
_SAMPLE_KEYS: Final = 64
_FIXED_BYTES: Final = ROW_BYTES + 2 * VALUE_BYTES  # with an `Answer`, and `cells` while it is empty


def find_qa_format(text: TextInput, sample: Sample, wanted: Alternatives) -> str | None:
    """By the first object's keys. To a job that reads no `question`, these files are ordinary JSON."""
    asks_questions = any(loosely(w.column) == "question" for alternative in wanted for w in alternative)
    asks_answers = any(ANSWER in alternative for alternative in wanted)
    if not asks_questions and not asks_answers:
        return None
    cursor = Cursor(iter([sample.data]))
    keys = set()
    with suppress(Broken):  # the sample may end inside the object
        if cursor.peek() == b"[":
            next(cursor.items(), None)
        for key in islice(cursor.members(), _SAMPLE_KEYS):
            if key not in Squad.marks or (cursor.peek() and _OBJECTS.match(cursor.upcoming(256))):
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
        sample = text.sample
        self.columns = format.columns
        self._format = format
        self._by_line = not format.nested and not _NOT_BY_LINE.match(sample.data)
        self._unit: Literal["line", "row"] = "line" if self._by_line else "row"
        if b"\r" not in sample.data:  # the first line may be longer than the sample
            self.text.line_ends = b"\n"

    @property
    def buffer_bytes(self) -> int:
        return self.text.buffer_bytes + WHOLE_BUFFER_BYTES + TITLE_BUFFER_BYTES * self._needs_titles

    @property
    def _needs_titles(self) -> bool:
        return self._format.nested and "title" in (*self.selection.cells, *self.selection.fields.values())

    def rows(self, large_row_bytes: int, start: int = 0) -> Iterator[Item]:
        limits = Limits(self.options.max_row_bytes, large_row_bytes)
        records = Records(self._format, limits, self._needs_titles, self._note_lost_title)
        chunks = self.text.chunks()
        cursor = Cursor(chunks)
        number = 0
        try:
            for record in (
                records.by_line(chunks, self.text.line_ends) if self._by_line else records.in_document(cursor)
            ):
                if isinstance(record, LargeRowAhead):
                    yield record
                    continue
                for item in self._questions(record, records, number, limits):
                    number += item is not LARGE_ROW_AHEAD
                    yield item
                    del item
                record.members.clear()
        except Broken as error:
            raise InputError(f"{self.name}, line {cursor.line}: {_where(records)}{error}") from None

    def _questions(self, record: Record, records: Records, before: int, limits: Limits) -> Iterator[Item]:
        format, members, fault = self._format, record.members, record.fault
        entries: list[Any] = [None]
        context = ""
        try:
            entries = format.entries(members) or ([None] if fault else [])
            if entries and not fault:
                context = format.context(members)
        except Unusable as error:
            fault = fault or str(error)
        # A large record lives as long as any of its questions does.
        held_bytes = _FIXED_BYTES + max(getsizeof(context), record.cost_bytes) + BLOCK_BYTES
        ordinary_bytes, max_bytes = limits.ordinary_held_bytes, limits.max_held_bytes
        for index, entry in enumerate(entries, 1):
            line = records.line or before + index
            item: Row | BadRow
            try:
                if fault:
                    raise Unusable(fault)
                item = self._row(line, record, entry, context, held_bytes)
                if item.held_bytes > max_bytes:
                    raise Unusable(limits.too_costly(item.held_bytes, "it needs"))
            except Unusable as error:
                place = _where(records, None if entry is None or entry is members else index, entry)
                item = BadRow(self.name, line, self._unit, f"{place}{error}", excerpt(record.start))
            if isinstance(item, Row) and item.held_bytes > ordinary_bytes:
                yield LARGE_ROW_AHEAD
            yield item
            del item

    def _row(self, line: int, record: Record, entry: Any, context: str, held_bytes: int) -> Row:
        format, members = self._format, record.members
        question = member(entry, format.names["question"], str)
        held_bytes += getsizeof(question) + BLOCK_BYTES
        fields: dict[str, Any] = {}
        for role, name in self.selection.fields.items():
            if role == ANSWER.role:
                fields[role] = format.answer(members, entry, context)
            elif name == "question":
                fields[role] = question
            elif name == "context":
                fields[role] = context
            else:
                fields[role] = format.cell(name, members, entry, context)
                held_bytes += weigh(fields[role])
        cells = {}
        for name in self.selection.cells:
            cell = cells[name] = format.cell(name, members, entry, context)
            held_bytes += VALUE_BYTES if cell is context or cell is question else VALUE_BYTES + weigh(cell)
        return Row(self.name, line, self._unit, fields, cells, held_bytes, record.replaced)

    def _note_lost_title(self) -> None:
        self.text.note(
            f"{self.name}: some titles are null, since they come too long after their articles' paragraphs: "
            "write each 'title' before its 'paragraphs'"
        )


def _where(records: Records, question: int | None = None, entry: Any = None) -> str:
    numbers = {"article": records.article, "paragraph": records.paragraph, "question": question}
    place = ", ".join(f"{name} {number}" for name, number in numbers.items() if number)
    if question and type(entry) is dict and isinstance(id_ := entry.get("qid", entry.get("id")), str | int):
        place += f" (id {str(id_)[:64]})"
    return place and f"in {place}, "
