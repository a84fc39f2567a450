"""What `train` asks of a task, whatever the method: its rows, its labels and its scores."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, Protocol

from memfit.tables.open import Source
from memfit.tables.rows import BadRow, ReadOptions, Row
from memfit.train.alignment import Span
from memfit.train.corpus import Corpus
from memfit.train.distributed.process_group import ProcessGroup
from memfit.train.options import TrainOptions

TRAINING = "training"  # the role of the input that is learnt from


class Marked(NamedTuple):
    """A row, as `Corpus.add` takes it."""

    texts: list[str]
    marks: list[Span]
    row: Row


class Tally(Protocol):
    """Scores what a learner finds for some rows."""

    def add(self, record: Any, found: Any) -> None: ...

    def total(self) -> dict[str, Any]:
        """Over all the ranks."""


class Goal(ABC):
    """Inputs are read in turn, the training data first. The calls come in the order given here."""

    name: ClassVar[str]
    rows: ClassVar[str]  # what its rows are called
    losses: ClassVar[str]  # what each has a loss
    label_flag: ClassVar[str] = ""
    other_tasks: ClassVar[str] = ""  # for input that this task cannot begin to read
    corpus: ClassVar[type[Corpus[Any]]]
    multi_label = False

    def __init__(self, options: TrainOptions, group: ProcessGroup) -> None:
        self.options, self.group = options, group

    @abstractmethod
    def reading(self, role: str) -> ReadOptions: ...

    def start_from(self, known: Sequence[str], multi_label: bool) -> Sequence[str]:
        """The labels that come first, given those of the model that training goes on from."""
        return known

    @abstractmethod
    def read(self, source: Source, role: str, labels: Mapping[str, int]) -> Iterator[Marked | BadRow]: ...

    @property
    def counts(self) -> Mapping[str, int]:
        """Of the latest input, for the receipt."""
        return {}

    def notes(self, name: str) -> list[str]:
        """On what was mended or left out in the latest input."""
        return []

    def agree(self, new: Iterable[str]) -> list[str]:
        """All the ranks call this with the labels that an input added. Gives them in their lasting order."""
        return list(new)

    @abstractmethod
    def check(self, corpus: Corpus[Any], role: str, unknown: Iterable[str]) -> list[str]:
        """Refuses an input that teaches nothing, or gives notes on it. The model will lack the `unknown`."""

    def names(self, labels: Iterable[str]) -> list[str]:
        """What the model calls these labels."""
        return list(labels)

    def details(self, labels: Sequence[str]) -> dict[str, Any]:
        """For the receipt."""
        return {}

    @abstractmethod
    def tally(self, corpus: Corpus[Any]) -> Tally: ...
