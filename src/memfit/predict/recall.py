"""Rows that need not be run: those that an earlier output has, and those that repeat one of this run."""

import struct
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Final

from memfit.predict.chunking import ChunkRow
from memfit.predict.packing import pack, unpack, unpacked_bytes
from memfit.predict.repeats import Repeats
from memfit.predict.tasks.task import Reading, ResultTooLarge, Task
from memfit.tables.output.spelling import as_json
from memfit.tables.rows import Row
from memfit.tokenize.tokenizer import TokenSequence

_LONGEST_REPEAT: Final = 8192  # in characters
_COUNTS: Final = struct.Struct("<I?")  # a row's tokens, and whether it was cut
_FIRST_BYTES: Final = 400


@dataclass(slots=True)
class Recalled:
    """A reading with nothing to run."""

    output: Any = None
    truncated: bool = False
    tokens: int = 0
    held_bytes: int = 0
    first: "_First | None" = None  # the same text, if it is still on its way; rows end in order

    def sequences(self) -> Iterator[tuple[TokenSequence, Any]]:
        return iter(())

    def absorb(self, note: Any, output: Any) -> None:
        """There is no sequence."""

    def result(self) -> Any:
        if not (first := self.first):
            return self.output
        if first.fault:
            raise ResultTooLarge(first.fault)
        self.truncated, self.tokens = first.truncated, first.tokens
        return first.output


class _First:
    """The reading of a text that may come again."""

    __slots__ = ("_key", "_reading", "_recall", "fault", "output", "tokens", "truncated")

    def __init__(self, recall: "Recall", key: bytes, reading: Reading) -> None:
        self._recall, self._key, self._reading = recall, key, reading
        self.output: Any = None
        self.fault, self.tokens, self.truncated = "", 0, False

    def sequences(self) -> Iterator[tuple[TokenSequence, Any]]:
        for sequence, note in self._reading.sequences():
            self.tokens += len(sequence.ids)
            yield sequence, note

    def absorb(self, note: Any, output: Any) -> None:
        self._reading.absorb(note, output)

    def result(self) -> Any:
        try:
            self.output, self.truncated = self._reading.result(), self._reading.truncated
        except ResultTooLarge as error:
            self.fault = str(error)
            raise
        finally:
            del self._reading
            self._recall.remember(self._key, self)
        return self.output


class Recall:
    """For one stream of rows, whose options do not change. `earlier` finds a packed result by its fields."""

    def __init__(
        self,
        task: Task,
        max_items: int,
        repeats: Repeats,
        earlier: Callable[[Mapping[str, Any]], bytes | None] | None,
    ) -> None:
        self._task, self._max_items, self._repeats, self._earlier = task, max_items, repeats, earlier
        self._running: dict[bytes, _First] = {}

    def begin_chunk(self, fields: dict[str, Any]) -> Reading:
        """An earlier output's chunks are as long as this job's, so one that it has is known to fit."""
        return self._from_earlier(fields) or self._task.begin(fields, self._max_items)

    def begin(self, row: Row) -> tuple[Reading, int]:
        """The row's reading, and what that holds besides the row and its sequences."""
        task, fields, reading = self._task, row.fields, None
        if isinstance(row, ChunkRow):
            reading, row.reading = row.reading, None
        elif reading := self._from_earlier(fields):
            trial = task.begin(fields, self._max_items)  # an output does not say which rows were cut
            for _ in trial.sequences():
                pass
            reading.truncated = trial.truncated
        if isinstance(reading, Recalled):
            return reading, reading.held_bytes
        length = sum(
            len(one) if type(one) is str else sum(map(len, one)) + len(one) for one in fields.values()
        )
        if length > _LONGEST_REPEAT:
            return reading or task.begin(fields, self._max_items), 0
        key = as_json(fields)
        key_bytes = _FIRST_BYTES + 2 * len(key)  # a string keeps the UTF-8 that was asked of it
        if first := self._running.get(key):
            return Recalled(first=first), key_bytes + task.sequence_bytes + task.token_bytes * first.tokens
        if data := self._repeats.get(key):
            tokens, truncated = _COUNTS.unpack_from(data)
            found = Recalled(unpack(data[_COUNTS.size :], task.column), truncated, tokens)
            return found, key_bytes + unpacked_bytes(len(data), task.column)
        key = bytes(memoryview(key))  # orjson leaves spare room in what it gives
        first = self._running[key] = _First(self, key, reading or task.begin(fields, self._max_items))
        return first, key_bytes

    def remember(self, key: bytes, first: _First) -> None:
        del self._running[key]
        if (data := pack(first.output, self._task.column)) is not None:
            self._repeats.put(key, _COUNTS.pack(first.tokens, first.truncated) + data)

    def _from_earlier(self, fields: Mapping[str, Any]) -> Recalled | None:
        if self._earlier is None or (data := self._earlier(fields)) is None:
            return None
        column = self._task.column
        return Recalled(unpack(data, column), held_bytes=unpacked_bytes(len(data), column))
