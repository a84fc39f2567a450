"""What flows from readers, through a job, to writers; and what a row may cost in memory.

Text formats become Python rows, not Arrow batches: pyarrow takes 40 MiB to import, and a row takes
microseconds beside the model's milliseconds.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Final, Literal

from memfit.errors import InputError
from memfit.tables.options import FormatOptions

# A row of N bytes, as UTF-8, holds at most HELD_FACTOR * N once read: one emoji makes Python keep
# four bytes for every character of a string. While it is being read or written, the row and all
# its copies take at most PEAK_FACTOR * N.
HELD_FACTOR: Final = 4
PEAK_FACTOR: Final = 10

# A parsed value (a cell, a list item, an entity) costs about a hundred bytes however short it is,
# so a row may hold one for every BYTES_PER_VALUE bytes of the row limit.
BYTES_PER_VALUE: Final = 32

_ROOM_STEP_BYTES: Final = 64 << 10


def room_for_row(size_bytes: int, max_row_bytes: int) -> int:
    """The size to plan for, in steps so coarse that all ordinary inputs get one plan."""
    return min(max_row_bytes, (size_bytes // _ROOM_STEP_BYTES + 1) * _ROOM_STEP_BYTES)


def row_room_name(size_bytes: int, max_row_bytes: int) -> str:
    """As a part of a footprint."""
    return (
        "room for one row of --max-row-bytes" if size_bytes >= max_row_bytes else "room for the largest row"
    )


@dataclass(frozen=True)
class InputColumn:
    """A column that the task reads."""

    role: str  # such as "text", "tokens", "question" or "label"
    column: str  # its name in the file: the role, unless a flag says otherwise
    flag: str  # the flag that names it, for messages; empty where the user has none
    words: bool = False  # a list of strings rather than a string
    named: bool = False  # numbered classes come by their names, where the input has those
    rival: str = ""  # a role that the task could read too: an input with that column has two readings
    doubted_beside: tuple[str, ...] = ()  # other columns that could hold the same thing


@dataclass(frozen=True, slots=True)
class Answer:
    """The gold answer to a row's question: the field `answer`."""

    kind: Literal["none", "span", "passage", "yes", "no"]
    start: int = -1  # in characters of the row's `context` field; -1 where there is no span
    end: int = -1  # exclusive
    # The file's offset did not match its text. The answer was moved to the nearest place that has
    # the text; where there is none, it keeps its kind and its offsets are -1.
    mismatched: bool = False


@dataclass(frozen=True)
class ReadOptions(FormatOptions):
    # Sets of columns that would each do, the preferred one first: `ner` takes text or tokens.
    wanted: tuple[tuple[InputColumn, ...], ...]
    keep_columns: tuple[str, ...] | None = None  # None keeps them all
    all_answers: bool = False  # the field `answer` is not an `Answer`, but every text that is accepted
    offsets: str | None = None  # what those of spans count, if a flag says
    only_input: str = ""  # the name that was given, if just one was: documents' paths are relative to it
    expects_documents: bool = False  # the job cuts chunks

    @cached_property
    def word_roles(self) -> frozenset[str]:
        return frozenset(w.role for alternative in self.wanted for w in alternative if w.words)

    @classmethod
    def of(
        cls,
        options: FormatOptions,
        wanted: tuple[tuple[InputColumn, ...], ...],
        keep_columns: tuple[str, ...] | None,
    ) -> "ReadOptions":
        return cls(wanted, keep_columns, **vars(options.part(FormatOptions)))


@dataclass(slots=True)
class Row:
    """One input row. `fields` is for the task and `cells` for the writer."""

    file: str
    line: int  # from 1; the row's number where a format has no lines
    unit: Literal["line", "row"]
    fields: dict[str, Any]  # by role: str, list[str], Answer or None; no NUL, no lone surrogate
    cells: Mapping[str, Any]  # the kept columns, unchanged, under the file's own names
    held_bytes: int  # an upper bound on the memory that this row keeps alive
    replaced: bool = False  # a NUL or a lone surrogate was replaced
    size_bytes: int = 0  # the smallest row limit that admits it, so reading it takes PEAK_FACTOR times this
    is_document: bool = False  # its text is a whole file, whose lines it has

    @property
    def place(self) -> str:
        return f"{self.file}, {self.unit} {self.line}"


@dataclass(slots=True)
class BadRow:
    """A row that cannot be used. It keeps its place among the rows."""

    file: str
    line: int
    unit: Literal["line", "row"]
    reason: str  # what is wrong, and the fix
    raw: str  # the row as it stood in the file; only its start, if it is large
    size_bytes: int = 0  # as for a Row; of one that is over the limit, any number above the limit

    @property
    def place(self) -> str:
        return f"{self.file}, {self.unit} {self.line}"

    def error(self) -> InputError:
        return InputError(f"{self.place}: {self.reason}. --skip-bad-rows sets such rows aside and goes on")


class RowOverLimit(InputError):
    """A reader cannot pass over a row that is larger than its limit, as with a quote that stays open."""


@dataclass(frozen=True)
class Scan:
    """What one pass over the whole input found, before any work."""

    rows: int | None  # in this shard, bad ones included; None for a stream, which is read once
    # The kept columns in order, each with a type that holds all its values: a `pyarrow.DataType`
    # from Arrow sources, else a `kinds.Kind`. Empty if the input was not passed over.
    columns: dict[str, Any] = field(default_factory=dict)
    largest_row_bytes: int = 0  # what a plan must have room for: the row limit, if there is a stream


@dataclass(frozen=True)
class ResultColumn:
    """The column that a task adds. Any row's value may be None."""

    name: str
    # vector: a float32 array of `dimensions`; number: a float; record: a dict of `fields`;
    # records: a sequence of such dicts, perhaps long and made on demand, so walk it in pieces.
    shape: Literal["vector", "number", "record", "records"]
    dimensions: int = 0
    # Each str, int or float; or list[int] or list[float], for an array of int32 or of float32.
    fields: tuple[tuple[str, type], ...] = ()
