"""What `evaluate` asks of a task: which columns hold the truth, and how near each result comes to it."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from typing import Any, ClassVar

from memfit.memory.sizes import KIB
from memfit.predict.tasks.task import Task
from memfit.tables.open import Source
from memfit.tables.rows import BadRow, ReadOptions, Row
from memfit.train.options import EvaluateOptions

LABEL_BYTES = 2 * KIB  # its counts, and its scores as JSON


class Scorer(ABC):
    """Making one reads no input. It holds counts, never rows."""

    flags: ClassVar[tuple[str, ...]] = ()  # the options that are its own, and no task's
    unit: ClassVar[str]  # what its rows are
    reading: ReadOptions
    held_bytes = 0

    @abstractmethod
    def __init__(self, task: Task, options: EvaluateOptions) -> None: ...

    @abstractmethod
    def rows(self, source: Source) -> Iterator[Row | BadRow]:
        """Those that cannot be scored are bad. No field of the others is None."""

    @abstractmethod
    def add(self, row: Row, result: Any) -> None: ...

    @abstractmethod
    def finish(self) -> dict[str, Any]:
        """The scores."""

    @abstractmethod
    def notes(self) -> list[str]: ...

    @property
    def counts(self) -> Mapping[str, int]:
        """For the receipt."""
        return {}

    @property
    def subject(self) -> str:
        return self.unit
