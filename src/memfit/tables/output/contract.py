"""What a job asks of an output, and what an output asks of a file format."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Container, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Protocol

from memfit.errors import InputError
from memfit.job.life_cycle import Resumable
from memfit.job.output.packaging import Emit, Json, Packaging
from memfit.job.output.spool import Mark
from memfit.tables.rows import BadRow, ResultColumn, Row


class Output(Resumable, Protocol):
    """Between `start` and `finish`, call `write` or `reject` for each row in order. Always call `close`."""

    @property
    def needs_columns(self) -> bool:
        """Whether `start` needs `columns`."""

    @property
    def writes_columns(self) -> bool:
        """Whether it takes any of the input's."""

    @property
    def is_parquet(self) -> bool:
        """Whether `columns` may have Arrow's types."""

    @property
    def buffer_bytes(self) -> int:
        """The most resident memory that writing adds, apart from the row being written."""

    @property
    def finish_bytes(self) -> int:
        """The same, during `finish`."""

    @property
    def escaped(self) -> int:
        """The cells that this run has changed, so that a spreadsheet does not run them."""

    def expect(self, columns: int) -> None:
        """Have `buffer_bytes` and `finish_bytes` allow for so many columns, nested fields included."""

    def disk_bytes(self, rows: int, cell_bytes: int, result_bytes: int) -> int:
        """Roughly the most disk in use at once, given a row's mean sizes as JSON."""

    def write(self, row: Row, result: Any) -> None: ...

    def reject(self, bad: BadRow) -> None: ...

    def finish(self, tally: Json) -> None: ...

    def abandon(self) -> None:
        """Have `close` drop the saved rows, which no later run should go on from."""

    def close(self) -> None: ...


@dataclass(frozen=True)
class Style:
    result: ResultColumn
    raw_csv: bool = False
    origin: Callable[[], Json] | None = None  # what made the rows so far, for a later --reuse


class Format(Packaging, ABC):
    """Also turns each row and its result into bytes for the spool."""

    escaped = 0
    input_format: ClassVar[str] = ""  # what reads it back, if the spool is the output itself

    def __init__(self, style: Style) -> None:
        self.result, self._origin = style.result, style.origin

    def expect(self, columns: int) -> None:
        """For a format that holds something for each column."""

    @property
    def layout(self) -> object:
        return self.result

    def disk_bytes(self, rows: int, cell_bytes: int, result_bytes: int) -> int:
        return rows * (cell_bytes + result_bytes + len(self.result.name) + 5)

    def begin(self, columns: Mapping[str, Any]) -> None:
        refuse_clash(self.result, columns)

    def origin(self, mark: Mark) -> Json | None:
        if not (self._origin and self.input_format):
            return None
        return self._origin() | {"format": self.input_format, "file": list(mark)}

    @abstractmethod
    def write(self, row: Row, result: Any, emit: Emit) -> None: ...


def refuse_clash(result: ResultColumn, names: Container[str], row: Row | None = None) -> None:
    if result.name in names:
        raise InputError(
            f"{row.place if row else 'the input'} already has a column named {result.name!r}: give the "
            "result another name with --output-column, or leave that column out with --keep-columns"
        )
