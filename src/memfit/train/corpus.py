"""Training rows, copied to a nameless file in a form from which any one can be read."""

import hashlib
import os
import struct
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any, Generic, TypeVar

import numpy as np
from numpy.typing import NDArray

from memfit.predict.tasks.words import LONGEST_WORD
from memfit.tables.rows import BYTES_PER_VALUE
from memfit.train.alignment import Span

_PLACE = struct.Struct("<QQ")  # where a row starts: in the file, and among all the units
_TWO_PLACES = struct.Struct("<QQQQ")

Record = TypeVar("Record")


@dataclass(frozen=True, slots=True)
class Sentence:
    words: list[str]
    tags: NDArray[np.uint16]  # numbered as in `iob2_names`
    first_word: int  # its place in the corpus


@dataclass(frozen=True, slots=True)
class MarkedTexts:
    texts: list[str]
    marks: NDArray[np.int32]  # a label's number, a start and an end in each row


@dataclass(frozen=True)
class Whole:
    """All the ranks' rows."""

    rows: int = 0
    units: int = 0
    marks: int = 0
    share: range = range(0)  # the numbers among them of this rank's own


class Corpus(ABC, Generic[Record]):
    """One rank's rows, numbered from 0. A row has texts, and marks: its entities, classes or answer.

    A unit is what a frozen encoder gives one vector for: a word of a sentence, or else a whole row.
    `labels` numbers the labels as they first appear. A job's corpora share it, the training data first.
    """

    def __init__(self, name: str, folder: Path | None, labels: dict[str, int]) -> None:
        self.name, self.labels = name, labels
        self.rows = self.units = self.marks = self.disk_bytes = 0
        self.row_bytes = 0  # the least --max-row-bytes that its largest row would pass
        self._digest = hashlib.blake2b(digest_size=16)
        self._data, self._places = TemporaryFile(dir=folder), TemporaryFile(dir=folder)  # noqa: SIM115
        self._places.write(_PLACE.pack(0, 0))
        self.whole = Whole()
        self._agreed: list[int] | None = None  # by a label's number in the file, its number now

    @abstractmethod
    def add(self, texts: list[str], marks: Iterable[Span]) -> None: ...

    @abstractmethod
    def __getitem__(self, number: int) -> Record: ...

    def _append(self, numbers: NDArray[Any], texts: list[str], units: int) -> None:
        text = "\0".join(texts).encode()  # readers leave no NUL in a text
        self._digest.update(b"%d %d " % (len(texts), len(text)))
        self._digest.update(text)
        self.disk_bytes += self._data.write(numbers.data) + self._data.write(text)
        self.rows, self.units = self.rows + 1, self.units + units
        self.row_bytes = max(self.row_bytes, len(text) + BYTES_PER_VALUE * max(len(texts), len(numbers)))
        self._places.write(_PLACE.pack(self.disk_bytes, self.units))

    def seal(self) -> None:
        self._data.flush()
        self._places.flush()
        self.whole = Whole(self.rows, self.units, self.marks, range(self.rows))

    def join(self, whole: Whole, labels: dict[str, int]) -> None:
        """Become a share of `whole`, and number the labels as the ranks have agreed to."""
        if (agreed := [labels[label] for label in self.labels]) != list(range(len(agreed))):
            self._agreed = agreed
        self.whole, self.labels = whole, labels

    def own(self, numbers: Iterable[int]) -> Iterator[int]:
        """Of these rows of the whole, those that are here, by their numbers here."""
        share = self.whole.share
        return (share.index(number) for number in numbers if number in share)

    @property
    def digest(self) -> str:
        """Of the texts alone: other marks need no other vectors."""
        return self._digest.hexdigest()

    def first_unit(self, number: int) -> int:
        return self._place(number)[1]

    def row_bytes_of(self, number: int) -> int:
        start, first_unit, end, end_unit = self._place(number)
        return end - start + (BYTES_PER_VALUE - 2) * (end_unit - first_unit)

    def sample(self, count: int, *, of_whole: bool = False) -> range:
        """Rows from all over the corpus."""
        rows = self.whole.rows if of_whole else self.rows
        return range(0, rows, max(1, rows // count))

    def close(self) -> None:
        for file in (self._data, self._places):
            file.raw.close()  # what a full disk has left in the buffer is not wanted

    def _read(self, number: int) -> tuple[bytes, range]:
        """A row as it was appended, and its units."""
        start, first_unit, end, end_unit = self._place(number)
        return os.pread(self._data.fileno(), end - start, start), range(first_unit, end_unit)

    def _place(self, number: int) -> tuple[int, ...]:
        return _TWO_PLACES.unpack(os.pread(self._places.fileno(), _TWO_PLACES.size, number * _PLACE.size))


class Sentences(Corpus[Sentence]):
    _agreed_tags: NDArray[np.uint16] | None = None

    def add(self, texts: list[str], marks: Iterable[Span]) -> None:
        tags = np.zeros(len(texts), np.uint16)
        for label, start, end in marks:
            begin = 2 * self.labels.setdefault(label, len(self.labels)) + 1
            tags[start], tags[start + 1 : end] = begin, begin + 1
            self.marks += 1
        if max(map(len, texts)) > LONGEST_WORD:
            texts = [word[:LONGEST_WORD] for word in texts]
        self._append(tags, texts, len(texts))

    def join(self, whole: Whole, labels: dict[str, int]) -> None:
        super().join(whole, labels)
        if self._agreed:
            tags = [0, *(2 * label + place for label in self._agreed for place in (1, 2))]
            self._agreed_tags = np.array(tags, np.uint16)

    def __getitem__(self, number: int) -> Sentence:
        record, words = self._read(number)
        tags = np.frombuffer(record, np.uint16, len(words))
        tags = tags.copy() if self._agreed_tags is None else self._agreed_tags[tags]
        return Sentence(str(memoryview(record)[tags.nbytes :], "utf-8").split("\0"), tags, words.start)


class Texts(Corpus[MarkedTexts]):
    def add(self, texts: list[str], marks: Iterable[Span]) -> None:
        numbers = [0]
        for label, start, end in marks:
            numbers += self.labels.setdefault(label, len(self.labels)), start, end
            numbers[0] += 1
        self.marks += numbers[0]
        self._append(np.array(numbers, np.int32), texts, 1)

    def __getitem__(self, number: int) -> MarkedTexts:
        record, _ = self._read(number)
        count = int(np.frombuffer(record, np.int32, 1)[0])
        marks = np.frombuffer(record, np.int32, 3 * count, 4).reshape(count, 3).copy()
        if self._agreed:
            marks[:, 0] = [self._agreed[label] for label in marks[:, 0].tolist()]
        return MarkedTexts(str(memoryview(record)[4 + marks.nbytes :], "utf-8").split("\0"), marks)
