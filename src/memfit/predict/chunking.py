"""--chunk and --source-columns: from the input's rows to those that are run and written."""

from collections import Counter, deque
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Final

from memfit.errors import InputError, spelled
from memfit.predict.options import PredictOptions
from memfit.predict.tasks.task import Reading, Task
from memfit.runtime.backend import Backend
from memfit.runtime.encoder.backend import EncoderBackend
from memfit.tables.columns import find_column
from memfit.tables.kinds import INT64, STRING
from memfit.tables.rows import BadRow, Row
from memfit.tokenize.chunks import ChunkTooSmall, chunks

_TASKS: Final = ("embed", "sparse", "classify")
_CHUNK_COLUMNS: Final = {"chunk": INT64, "start": INT64, "end": INT64}
_SOURCE_COLUMNS: Final = {"file": STRING, "line": INT64}
_ADDED_BYTES: Final = 768  # a row's new dicts and numbers
# In a job's tally: the input's rows that are wholly written, the chunks of the next, and the empty ones.
_ROWS, _CHUNKS, _EMPTY = "input rows", "input chunks", "input empty"

Begin = Callable[[dict[str, Any]], Reading]


@dataclass(slots=True)
class ChunkRow(Row):
    reading: Reading | None = None  # begun already, to see that the chunk fits


def takes_chunks(task: Task) -> bool:
    return task.name in _TASKS


def limit_to_chunks(task: Task, backend: Backend, length: int) -> Backend:
    """Has the task read no more than a chunk, so that no room is kept for a longer text."""
    if not takes_chunks(task):
        fix = "it reads a text of any length already" if "stride" in task.parameters else "leave it out"
        raise InputError(
            f"{spelled('chunk')} is for the tasks {', '.join(_TASKS)}, and this one is {task.name}: {fix}"
        )
    if length > task.max_length:
        most = task.model.spec.max_tokens
        more = f", or add {spelled('max_length')} {length}" * (length <= most)
        raise InputError(
            f"{spelled('chunk')} {length} is more than the {task.max_length:,} tokens that the model reads "
            f"at once: give at most {task.max_length}{more}"
        )
    task.max_length = length
    return backend.for_length(length) if isinstance(backend, EncoderBackend) else backend


class RowMaker:
    """Call `written` for each row that `rows` gave, in order; the tally then says where to resume."""

    def __init__(self, task: Task, options: PredictOptions, tally: Counter[str]) -> None:
        self._task, self._tally = task, tally
        self.chunk, self.overlap = options.chunk, options.stride or 0
        self._has_source = options.source_columns
        self.added = (_SOURCE_COLUMNS if self._has_source else {}) | (_CHUNK_COLUMNS if self.chunk else {})
        self._places: deque[tuple[int, int, int]] = deque()  # for the tally, after each row in flight
        self.empty_rows = 0

    def columns(self, kept: Mapping[str, Any]) -> Mapping[str, Any]:
        self._refuse_clash(kept, "the input")
        # A column of categories could not hold the chunks.
        text = self._text_column(kept) if self.chunk else None
        is_category = text is not None and hasattr(kept[text], "index_type")
        return {**kept, **({text: STRING} if text and is_category else {}), **self.added}

    def inputs_done(self, written: int) -> int:
        return self._tally[_ROWS] if self.chunk else written

    def rows(self, rows: Iterable[Row | BadRow], begin: Begin) -> Iterable[Row | BadRow]:
        """`rows` are those after `inputs_done`. The tokenizer must be loaded before the first is taken."""
        if self.chunk:
            return self._chunked(rows, begin)
        return map(self._sourced, rows) if self._has_source else rows

    def written(self) -> None:
        if self.chunk:
            self._tally[_ROWS], self._tally[_CHUNKS], self._tally[_EMPTY] = self._places.popleft()

    def _sourced(self, row: Row | BadRow) -> Row | BadRow:
        if isinstance(row, Row):
            self._refuse_clash(row.cells, row.place)
            row.cells = {**row.cells, "file": row.file, "line": row.line}
            row.held_bytes += _ADDED_BYTES
        return row

    def _chunked(self, rows: Iterable[Row | BadRow], begin: Begin) -> Iterator[Row | BadRow]:
        number, skipped, self.empty_rows = (self._tally[name] for name in (_ROWS, _CHUNKS, _EMPTY))
        for row in rows:
            if isinstance(row, BadRow):
                self._places.append((number + 1, 0, self.empty_rows))
                yield row
            else:
                yield from self._placed(self.split(row, begin), number, skipped)
            number, skipped = number + 1, 0
            del row  # a large one must be gone before the next is read

    def _placed(self, found: Iterator[ChunkRow], number: int, skipped: int) -> Iterator[ChunkRow]:
        count = 0
        for count, chunk in enumerate(found, 1):
            if count > skipped:
                self._places.append((number, count, self.empty_rows))
                yield chunk
        self.empty_rows += not count

    def split(self, row: Row, begin: Begin) -> Iterator[ChunkRow]:
        self._refuse_clash(row.cells, row.place)
        if not (text := row.fields["text"]):
            return
        name = self._text_column(row.cells)
        cell = row.cells[name] if name else None
        # The task gets a stand-in for a NUL, and the output gets what the input had.
        if not (isinstance(cell, str) and len(cell) == len(text) and (row.replaced or cell == text)):
            name, cell = None, text
        other_bytes = row.held_bytes - text.__sizeof__() - cell.__sizeof__() * (cell is not text)
        other_bytes = max(other_bytes, 0) + _ADDED_BYTES + 64 * len(row.cells)
        line, counted = row.line, 0

        def admit(part: str) -> Reading | None:
            reading = begin({"text": part})
            return None if reading.truncated else reading

        try:
            found = chunks(self._task.tokenizer, text, self._room, self.overlap, admit)
            for number, (start, end, part, reading) in enumerate(found):
                cells, own = dict(row.cells), part if cell is text else cell[start:end]
                if name:
                    cells[name] = own
                if self._has_source:
                    if row.is_document:
                        line, counted = line + _line_ends(text, counted, start), start
                    cells |= {"file": row.file, "line": line}
                cells |= {"chunk": number, "start": start, "end": end}
                held_bytes = other_bytes + 3 * part.__sizeof__()  # with its cell, and that as UTF-8
                replaced = row.replaced and (own != part or (name is None and not number))
                fields = {"text": part}
                yield ChunkRow(row.file, line, row.unit, fields, cells, held_bytes, replaced, reading=reading)
        except ChunkTooSmall as error:
            at = error.args[0]
            raise InputError(
                f"{row.place}: the character {text[at]!r}, at {at:,} in its text, takes more tokens than "
                f"{spelled('chunk')} {self.chunk} has room for: raise it"
            ) from None

    @cached_property
    def _room(self) -> int:
        """The tokens that the special ones and the prompt leave for the text."""
        frames = self._task.begin({"text": ""}, 0).sequences()
        return max(1, self._task.max_length - sum(len(sequence.ids) for sequence, _ in frames))

    def _text_column(self, names: Mapping[str, Any]) -> str | None:
        (wanted,) = self._task.wanted[0]
        return find_column(wanted.column, names, "the input", wanted.flag)

    def _refuse_clash(self, names: Container[str], where: str) -> None:
        for name in self.added:
            if name in names:
                flag = spelled("chunk" if name in _CHUNK_COLUMNS else "source_columns")
                raise InputError(
                    f"{where} already has a column named {name!r}, and {flag} adds one: leave the input's "
                    f"out with {spelled('keep_columns')}"
                )


def task_options(options: PredictOptions) -> PredictOptions:
    """The overlap of chunks is not the task's own option."""
    return replace(options, stride=None) if options.chunk else options


def _line_ends(text: str, start: int, end: int) -> int:
    return text.count("\n", start, end) + text.count("\r", start, end) - text.count("\r\n", start, end)
