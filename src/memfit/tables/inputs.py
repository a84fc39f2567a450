"""The tables of a job, in order. Past the first few, each is opened for a pass and dropped after it."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any, Final

from memfit.errors import InputError
from memfit.job.output.changes import condense
from memfit.memory.sizes import MIB
from memfit.tables.answers import ANSWER, answers_column
from memfit.tables.columns import find_fields, find_kept, missing_column, takes_words
from memfit.tables.formats.detect import Opener
from memfit.tables.identity import describe, stamp
from memfit.tables.kinds import NULL
from memfit.tables.rows import ReadOptions
from memfit.tables.scan import ColumnTypes
from memfit.tables.storage.folders import partition
from memfit.tables.storage.listing import Listing
from memfit.tables.streams import is_descriptor
from memfit.tables.table import Opening, Selection, Table

_HELD_TABLES: Final = 8
_CHECKED_TABLES: Final = 1000
_SMALL_TEXT_BUFFER_BYTES: Final = 10 * MIB  # no reader asks for more, for a file that `is_small_text`
_MAX_NOTES: Final = 10
_KNOWN_COLUMNS: Final = 32


@dataclass(frozen=True)
class Part:
    table: Table
    stamp: int | None  # of its files, when they were first opened
    kept: dict[str, str]  # names in --keep-columns, to this input's spelling

    @contextmanager
    def unchanged(self) -> Iterator[None]:
        self.check_unchanged()
        try:
            yield
        except InputError:
            self.check_unchanged()  # a file that is being rewritten looks malformed
            raise
        self.check_unchanged()

    def check_unchanged(self) -> None:
        if stamp(self.table.paths) != self.stamp:
            raise InputError(
                f"{self.table.name} changed while it was being read: run again once it is complete"
            )


class Tables:
    """Opens each input, to check it and to learn what holds for all of them.

    Of very many, the small text files wait for the first pass: the plan, or the refusal, can do without them.
    """

    def __init__(
        self, inputs: Sequence[object], options: ReadOptions, opening: Opening, streams: ExitStack
    ) -> None:
        self._options, self._opener = options, Opener(options, opening, streams)
        self.held: dict[int, Part] = {}  # by number: the first few, and those that cannot be opened twice
        self._names = Listing(opening.scratch)  # STAMP:NAME for each table
        self._files = Listing(opening.scratch)  # PARTITION, NUL and PATH; a searched folder has no NUL
        self._noted = Listing(opening.scratch)
        self._notes: list[str] = []
        self._note_count = self.count = self._buffer_bytes = 0
        self.plain_text_files = Listing(opening.scratch)
        self.spellings: dict[str, dict[str, None]] = {}  # of each name in --keep-columns that an input has
        self.known_columns: dict[str, None] = {}  # the first few, for messages
        self.kept_types = ColumnTypes()  # as far as headers, schemas and JSON's first rows tell
        self.has_stream = self.has_object = False
        self.all_semicolons = self.all_have_columns = True
        self._waiting = False
        for source in inputs:
            for one in self._opener.expand(source):
                if self.count >= _CHECKED_TABLES and isinstance(one, str) and self._opener.is_small_text(one):
                    self._postpone(one)
                else:
                    self._admit(one)
            self._note(self._opener.notes)
            self._opener.notes.clear()

    def __iter__(self) -> Iterator[Part]:
        for number, entry in enumerate(self._names):
            part = self.held.get(number)
            if part is None:
                first_stamp, _, name = entry.partition(":")
                part = self._open(name, int(first_stamp))
                part.check_unchanged()
                if self._waiting:
                    self._learn(part)
            try:
                yield part
            finally:
                if number not in self.held:
                    self._note(part.table.notes)
        self._waiting = False

    def opened(self) -> "Tables":
        """Itself, once no file is waiting."""
        for _ in self if self._waiting else ():
            pass
        return self

    @property
    def buffer_bytes(self) -> int:
        """With room for the listings to fill their caches, and for a table to be opened."""
        is_long = self.count > _HELD_TABLES or self._files.is_on_disk
        return self._buffer_bytes + 2 * MIB * is_long

    @property
    def notes(self) -> list[str]:
        for part in self.held.values():
            self._note(part.table.notes)
        more = self._note_count - _MAX_NOTES
        return [*self._notes[:_MAX_NOTES], f"and {more:,} more notes like these"] if more > 1 else self._notes

    def paths(self) -> Iterator[Path]:
        return (Path(entry.rpartition("\0")[2]) for entry in self._files)

    def identity(self) -> list[dict[str, Any]]:
        whole = self._options.limit is None
        entries = (entry.partition("\0") for entry in self._files)
        return condense(
            describe(Path(path), whole) | ({"partition": ascii(values)} if values else {})
            for values, is_file, path in entries
            if is_file
        )

    def _postpone(self, name: str) -> None:
        path = Path(name).absolute()
        self._files.append(f"\0{path}")
        self._names.append(f"{stamp([path]) or 0}:{name}")
        self.count += 1
        self._buffer_bytes, self._waiting = max(self._buffer_bytes, _SMALL_TEXT_BUFFER_BYTES), True

    def _admit(self, source: object) -> None:
        part = self._open(source)
        table, has_files = part.table, False
        is_stream = not table.rereadable
        if table.folder:
            self._files.append(str(table.folder))
        for path in table.paths:
            values = partition(path.parent.relative_to(table.folder)) if table.folder else ""
            self._files.append(f"{values}\0{path}")
            has_files, is_stream = True, is_stream or is_descriptor(path)
        if self.count < _HELD_TABLES or is_stream or not has_files:
            self.held[self.count] = part
        self._names.append("" if self.count in self.held else f"{part.stamp or 0}:{source}")
        self.count += 1
        self.has_stream |= is_stream
        self.has_object |= not has_files
        self._learn(part)

    def _learn(self, part: Part) -> None:
        table = part.table
        self._buffer_bytes = max(self._buffer_bytes, table.buffer_bytes)
        self._note(table.notes)
        self.all_have_columns &= table.columns is not None
        self.all_semicolons &= table.delimiter == ";"
        if table.is_running_text:
            self.plain_text_files[table.name] = ""
        for name, spelling in part.kept.items():
            self.spellings.setdefault(name, {})[spelling] = None
        columns = table.columns or dict.fromkeys(table.first_keys, NULL)
        if len(self.known_columns) < _KNOWN_COLUMNS:
            self.known_columns.update(dict.fromkeys(islice(columns, _KNOWN_COLUMNS)))
        if self._options.keep_columns is not None:
            columns = {name: columns.get(name, NULL) for name in part.kept.values()}
        with suppress(InputError):  # the scan raises it, if the output needs one set of columns
            self.kept_types.declare(columns)

    def _open(self, source: object, first_stamp: int | None = None) -> Part:
        table, options = self._opener.open(source), self._options
        kept = dict(table.kept_names)
        names = table.columns
        if names is not None:
            empty = not names and table.may_be_blank
            fields = {} if empty else find_fields(options.wanted, names, table.name)
            if fields is None:
                raise missing_column(options.wanted, names, table.name, _hint(table, options))
            if any(ANSWER in ask for ask in options.wanted) and (name := answers_column(names, table.name)):
                fields[ANSWER.role] = name
            kept = find_kept(options.keep_columns or (), names, table.name)
            cells = names if options.keep_columns is None else kept.values()
            table.select(Selection(fields, tuple(dict.fromkeys(cells))))
        return Part(table, stamp(table.paths) if first_stamp is None else first_stamp, kept)

    def _note(self, notes: Sequence[str]) -> None:
        for note in notes:
            if note not in self._noted:
                self._noted[note] = ""
                self._note_count += 1
                if len(self._notes) <= _MAX_NOTES:
                    self._notes.append(note)


def _hint(table: Table, options: ReadOptions) -> str:
    if not takes_words(options.wanted):
        return "; words and tags are read with --task ner" * ("tokens" in (table.columns or ()))
    if table.delimiter is None:
        return table.column_hint
    only_words = all(takes_words([ask]) for ask in options.wanted)
    return "; a word on each line needs --input-format conll" * only_words
