"""Tagged sentences, copied to a nameless file in a form from which any one can be read."""

import hashlib
import os
import struct
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryFile

import numpy as np
from numpy.typing import NDArray

from memfit.predict.tasks.words import LONGEST_WORD
from memfit.tables.rows import BYTES_PER_VALUE
from memfit.train.alignment import Span

_MARK = struct.Struct("<QQ")  # where a sentence starts: in the file, and among all the words
_TWO_MARKS = struct.Struct("<QQQQ")


@dataclass(frozen=True, slots=True)
class Sentence:
    words: list[str]
    tags: NDArray[np.uint16]  # numbered as in `iob2_names`
    first_word: int  # its place in the corpus


@dataclass(frozen=True)
class Whole:
    """All the ranks' sentences."""

    sentences: int = 0
    words: int = 0
    entities: int = 0
    share: range = range(0)  # the numbers among them of this rank's own


class Corpus:
    """One rank's sentences, numbered from 0.

    `labels` numbers the labels as they first appear. A job's corpora share it, the training data first.
    """

    def __init__(self, name: str, folder: Path | None, labels: dict[str, int]) -> None:
        self.name, self.labels = name, labels
        self.sentences = self.words = self.entities = self.disk_bytes = 0
        self.row_bytes = 0  # the least --max-row-bytes that its largest sentence would pass
        self._digest = hashlib.blake2b(digest_size=16)
        self._data, self._marks = TemporaryFile(dir=folder), TemporaryFile(dir=folder)  # noqa: SIM115
        self._marks.write(_MARK.pack(0, 0))
        self.whole = Whole()
        self._agreed_tags: NDArray[np.uint16] | None = None

    def add(self, words: list[str], entities: Iterable[Span]) -> None:
        tags = np.zeros(len(words), np.uint16)
        for label, start, end in entities:
            begin = 2 * self.labels.setdefault(label, len(self.labels)) + 1
            tags[start], tags[start + 1 : end] = begin, begin + 1
            self.entities += 1
        if max(map(len, words)) > LONGEST_WORD:
            words = [word[:LONGEST_WORD] for word in words]
        text = "\0".join(words).encode()  # readers leave no NUL in a word
        self._digest.update(b"%d %d " % (len(words), len(text)))
        self._digest.update(text)
        self.disk_bytes += self._data.write(tags.data) + self._data.write(text)
        self.sentences, self.words = self.sentences + 1, self.words + len(words)
        self.row_bytes = max(self.row_bytes, len(text) + BYTES_PER_VALUE * len(words))
        self._marks.write(_MARK.pack(self.disk_bytes, self.words))

    def seal(self) -> None:
        self._data.flush()
        self._marks.flush()
        self.whole = Whole(self.sentences, self.words, self.entities, range(self.sentences))

    def join(self, whole: Whole, labels: dict[str, int]) -> None:
        """Become a share of `whole`, and number the tags by the labels that the ranks have agreed on."""
        tags = [0, *(2 * labels[label] + place for label in self.labels for place in (1, 2))]
        if tags != list(range(len(tags))):
            self._agreed_tags = np.array(tags, np.uint16)
        self.whole, self.labels = whole, labels

    def own(self, numbers: Iterable[int]) -> Iterator[int]:
        """Of these sentences of the whole, those that are here, by their numbers here."""
        share = self.whole.share
        return (share.index(number) for number in numbers if number in share)

    @property
    def digest(self) -> str:
        """Of the words alone: other tags need no other vectors."""
        return self._digest.hexdigest()

    def length(self, number: int) -> int:
        _, first_word, _, end_word = self._place(number)
        return end_word - first_word

    def row_bytes_of(self, number: int) -> int:
        start, first_word, end, end_word = self._place(number)
        return end - start + (BYTES_PER_VALUE - 2) * (end_word - first_word)

    def __getitem__(self, number: int) -> Sentence:
        start, first_word, end, end_word = self._place(number)
        record, count = os.pread(self._data.fileno(), end - start, start), end_word - first_word
        tags = np.frombuffer(record, np.uint16, count)
        tags = tags.copy() if self._agreed_tags is None else self._agreed_tags[tags]
        return Sentence(str(memoryview(record)[2 * count :], "utf-8").split("\0"), tags, first_word)

    def sample(self, count: int, *, of_whole: bool = False) -> range:
        """Sentences from all over the corpus."""
        sentences = self.whole.sentences if of_whole else self.sentences
        return range(0, sentences, max(1, sentences // count))

    def close(self) -> None:
        for file in (self._data, self._marks):
            file.raw.close()  # what a full disk has left in the buffer is not wanted

    def _place(self, number: int) -> tuple[int, ...]:
        return _TWO_MARKS.unpack(os.pread(self._marks.fileno(), _TWO_MARKS.size, number * _MARK.size))
