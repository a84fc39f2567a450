"""The inputs of a job, as tables. Past the first few, each is opened for a pass and dropped after it."""

import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import Any, Final

from memfit.errors import InputError
from memfit.job.output.changes import condense
from memfit.memory.sizes import MIB
from memfit.tables.answers import ANSWER, answers_column
from memfit.tables.columns import find_fields, find_kept, missing_column, takes_words
from memfit.tables.formats.detect import document_rule, open_table
from memfit.tables.identity import describe, stamp
from memfit.tables.kinds import NULL
from memfit.tables.rows import ReadOptions
from memfit.tables.scan import ColumnTypes
from memfit.tables.storage.find import FileFinder, FoundFile
from memfit.tables.storage.listing import Listing
from memfit.tables.storage.remote import locate, prefetched
from memfit.tables.streams import is_descriptor
from memfit.tables.table import Opening, Selection, Table

_HELD_TABLES: Final = 8
_MAX_NOTES: Final = 10
_KNOWN_COLUMNS: Final = 32


@dataclass(frozen=True)
class OpenInput:
    table: Table
    stamp: int | None  # of its file, when that was first opened
    kept: dict[str, str]  # names in --keep-columns, to this input's spelling

    @contextmanager
    def unchanged(self) -> Iterator[None]:
        self._check_unchanged()
        try:
            yield
        except InputError:
            self._check_unchanged()  # a file that is being rewritten looks malformed
            raise
        self._check_unchanged()

    def _check_unchanged(self) -> None:
        if stamp(self.table.paths) != self.stamp:
            raise InputError(
                f"{self.table.name} changed while it was being read: run again once it is complete"
            )


class Inputs:
    """Opens each input once, to check it and to learn what holds for all of them."""

    def __init__(
        self, names: Sequence[object], options: ReadOptions, scratch: Path | None, one_split: bool
    ) -> None:
        self.opening, self.streams = Opening(scratch), ExitStack()
        self._options, self._finder = options, FileFinder(scratch, one_split, document_rule(options))
        self._held: dict[int, OpenInput] = {}  # by number: the first few, and those that open only once
        self._files = Listing(scratch)  # for each input, its stamp and the fields of its `FoundFile`
        self._notes: dict[str, None] = {}
        self._buffer_bytes = 0
        self._a_document = self._a_text = ""  # the first of each, by name
        self._reopens = self.has_stream = self.has_object = False
        self.all_semicolons = self.all_have_columns = self.is_settled = True
        self.plain_text_files = Listing(scratch)
        self.rules: set[str] = set()
        self.spellings: dict[str, dict[str, None]] = {}  # of each name in --keep-columns that an input has
        self.known_columns: dict[str, None] = {}  # the first few, for messages
        self.kept_types = ColumnTypes()  # as far as headers, schemas and JSON's first rows tell
        each = (
            self._finder.files(os.fsdecode(name)) if isinstance(name, str | os.PathLike) else [name]
            for name in names
        )
        with self.streams:
            self.streams.callback(self._finder.close)
            found = prefetched(chain.from_iterable(each), lambda one: isinstance(one, FoundFile) and one.path)
            for number, given in enumerate(found):
                self._admit(number, given)
            self.streams = self.streams.pop_all()

    def __iter__(self) -> Iterator[OpenInput]:
        for number, entry in enumerate(prefetched(self._files, lambda one: one and one.split("\0")[1])):
            first_stamp, *file = entry.split("\0")
            opened = self._held.get(number) or self._open(FoundFile(*file), int(first_stamp))
            try:
                yield opened
            finally:
                self._note(opened.table)

    @property
    def buffer_bytes(self) -> int:
        """With room for the listings to fill their caches, and for a table to be opened."""
        listings = 2 * MIB * (self._reopens or self._files.is_on_disk)
        return self._buffer_bytes + self._finder.buffer_bytes + listings

    @property
    def notes(self) -> list[str]:
        more = ["and more notes like these"] * (len(self._notes) > _MAX_NOTES)
        return [*self._finder.notes(), *islice(self._notes, _MAX_NOTES), *more]

    def paths(self) -> Iterator[Path]:
        yield from map(locate, self._finder.searched)
        yield from (locate(file.path).absolute() for file in self._found())

    def identity(self) -> list[dict[str, Any]]:
        whole = self._options.limit is None
        return condense(
            describe(locate(file.path), whole)
            | ({"partition": ascii(values)} if (values := file.partition) else {})
            for file in self._found()
        )

    def _found(self) -> Iterator[FoundFile]:
        return (FoundFile(*entry.split("\0")[1:]) for entry in self._files if entry)

    def _admit(self, number: int, given: object) -> None:
        opened = self._open(given)
        table = opened.table
        is_stream = not table.rereadable or any(map(is_descriptor, table.paths))
        self.has_stream |= is_stream
        self.has_object |= not table.paths
        if isinstance(given, FoundFile) and not is_stream:
            # Detecting the format again would take a third of each pass over many short texts.
            given = given._replace(format="txt") if table.is_running_text else given
            self._files.append("\0".join((str(opened.stamp or 0), *given)))
            self._reopens |= number >= _HELD_TABLES and not given.folder
        else:
            self._files.append("")
        if number < _HELD_TABLES or is_stream or not table.paths:
            self._held[number] = opened
        self._learn(opened)

    def _learn(self, opened: OpenInput) -> None:
        table = opened.table
        self._buffer_bytes = max(self._buffer_bytes, table.buffer_bytes)
        self._note(table)
        self.rules.update(table.rules)
        self.is_settled &= table.settled or not table.first_keys
        self.all_have_columns &= table.columns is not None
        self.all_semicolons &= table.delimiter == ";"
        if table.is_running_text:
            self.plain_text_files[table.name] = ""
            self._a_text = self._a_text or table.name
        elif table.document_path:
            self._a_document = self._a_document or table.name
        if self._a_document and self._a_text:  # as docs/* gives; the lines would have no path
            raise InputError(
                f"{self._a_document} would be one row, and {self._a_text} a row for each line: name their "
                "folder or give --input-format documents, to read each file whole; or give --input-format txt"
            )
        for name, spelling in opened.kept.items():
            self.spellings.setdefault(name, {})[spelling] = None
        columns = table.columns or dict.fromkeys(table.first_keys, NULL)
        if len(self.known_columns) < _KNOWN_COLUMNS:
            self.known_columns.update(dict.fromkeys(islice(columns, _KNOWN_COLUMNS)))
        if self._options.keep_columns is not None:
            columns = {name: columns.get(name, NULL) for name in opened.kept.values()}
        with suppress(InputError):  # the scan raises it, if the output needs one set of columns
            self.kept_types.declare(columns)

    def _open(self, given: object, first_stamp: int | None = None) -> OpenInput:
        options = self._options
        table = open_table(given, options, self.opening, self._finder, self.streams)
        kept = dict(table.kept_names)
        if (names := table.columns) is not None:
            fields = (
                {} if table.may_be_blank and not names else find_fields(options.wanted, names, table.name)
            )
            if fields is None:
                raise missing_column(options.wanted, names, table.name, _hint(table, options))
            if any(ANSWER in ask for ask in options.wanted) and (name := answers_column(names, table.name)):
                fields[ANSWER.role] = name
            kept = find_kept(options.keep_columns or (), names, table.name)
            cells = names if options.keep_columns is None else kept.values()
            table.select(Selection(fields, tuple(dict.fromkeys(cells))))
        return OpenInput(table, stamp(table.paths) if first_stamp is None else first_stamp, kept)

    def _note(self, table: Table) -> None:
        if len(self._notes) <= _MAX_NOTES:
            self._notes.update(dict.fromkeys(table.notes))


def _hint(table: Table, options: ReadOptions) -> str:
    if not takes_words(options.wanted):
        return "; words and tags are read with --task ner" * ("tokens" in (table.columns or ()))
    if table.delimiter is None:
        return table.column_hint
    only_words = all(takes_words([ask]) for ask in options.wanted)
    return "; if it has one word per line, add --input-format conll" * only_words
