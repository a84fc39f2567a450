"""A served model of any kind, and its workers' loop: a batch of rows in, each result out as JSON.

A batch runs on the worker's main thread. Handing it to another lets the kernel wake two workers on one core.
"""

import signal
import time
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import orjson

from memfit.errors import InputError, MemfitError
from memfit.job.children import error_as_json
from memfit.memory.allocator import trim
from memfit.memory.meter import private_bytes
from memfit.models.folder import ModelFolder
from memfit.runtime.runner import Helpers
from memfit.serve.server.profile import RECORD_BYTES, Profile
from memfit.serve.server.wire import Channel, Message
from memfit.serve.worker.helping import HelpingThreads

_REPORT_SECONDS = 1.0  # between signs of life, and between looks at its own memory
_CHUNK_BYTES = 1 << 16


@dataclass
class RequestPart:
    options: dict[str, Any]
    common: dict[str, str]
    start: int
    rows: list[bytes]
    place: int | None = None  # in its batch; the row that warms a worker up is in none
    results: list[bytes] = field(default_factory=list)
    tokens: int = 0
    truncated: int = 0
    error: Message | None = None


class Served(ABC):
    """Making one reads only its settings. A model process calls `load`, and its forked workers `work`."""

    folder: ModelFolder
    weight_files: list[str]

    def __init__(self, planned: ModelFolder) -> None:
        """`planned` watches the files that the server planned for."""
        self._planned = planned
        self._heard_at = float("inf")
        self._measured_at = 0.0

    @abstractmethod
    def profile(self) -> Profile:
        """Its ways are without what processes and their messages add."""

    @abstractmethod
    def load(self, weights: str) -> None:
        """`weights` names one of the ways."""

    @abstractmethod
    def warm_up(self) -> None:
        """Only a worker that has run the model is ready."""

    @abstractmethod
    def take(self, options: dict[str, Any]) -> None:
        """Those of the coming rows. An `InputError` is the request's fault."""

    @abstractmethod
    def run(self, group: list[RequestPart]) -> None:
        """Give each piece its results or its error. What is raised is the model's fault."""

    def use(self, helpers: Helpers) -> None:
        """Only a model whose ways have `helper_bytes` is given any."""
        raise NotImplementedError

    def work(self, channel: Channel, most_helpers: int) -> None:
        """Raises once the model's weights have changed, so that the server loads it again, or refuses."""
        signal.signal(signal.SIGTERM, signal.SIG_DFL)  # its batch will be run by another
        self._channel = channel
        self._planned.check_unchanged(only_weights=True)
        helpers = Helpers(HelpingThreads(most_helpers))
        if most_helpers:
            self.use(helpers)
        self.warm_up()
        channel.send({})
        while True:
            batch = channel.receive()[0]
            helpers.count = batch["helpers"]
            self._answer(batch)
            del batch
            self._report_memory()

    def show_life(self) -> None:
        if time.monotonic() - self._heard_at >= _REPORT_SECONDS:
            self._heard_at = time.monotonic()
            self._channel.send({})

    def send_ahead(self, piece: RequestPart, row: int, chunks: Iterable[bytes]) -> bytes:
        """Send a result of any size as it is made. Returns its end, to go with the batch's other results."""
        if piece.place is None:
            return b""
        held, is_first = bytearray(), True
        for chunk in chunks:
            held += chunk
            if len(held) >= _CHUNK_BYTES:
                self._channel.send({"chunk": (piece.place, row, is_first, held)})
                held, is_first = bytearray(), False
        if is_first and len(held) <= RECORD_BYTES:  # the room that a batch keeps for it
            return bytes(held)
        self._channel.send({"chunk": (piece.place, row, is_first, held)})
        return b""

    def _answer(self, batch: Message) -> None:
        self._heard_at = time.monotonic()
        pieces, alike = [], dict[bytes, list[RequestPart]]()
        for place, (options, common, start, rows) in enumerate(batch["parts"]):
            piece = RequestPart(orjson.loads(options), orjson.loads(common), start, rows, place)
            pieces.append(piece)
            alike.setdefault(options, []).append(piece)
        for group in alike.values():
            self._attempt(group)
        self._planned.check_unchanged(only_weights=True)
        counts = Counter[str]()
        for piece in pieces:
            if not piece.error:
                counts.update(rows=len(piece.rows), tokens=piece.tokens, truncated=piece.truncated)
        outcomes = [one.error or {"results": one.results, "tokens": one.tokens} for one in pieces]
        self._channel.send({"outcomes": outcomes, "counts": counts})

    def _report_memory(self) -> None:
        """After an answer and not with it: a query that comes after a pause would always wait for it."""
        if time.monotonic() - self._measured_at >= _REPORT_SECONDS:
            trim()
            self._channel.send({"private_bytes": private_bytes()})
            self._measured_at = time.monotonic()

    def _attempt(self, group: list[RequestPart]) -> None:
        """An error is kept to the request that caused it."""
        try:
            self.take(group[0].options)
        except InputError as error:
            for piece in group:
                piece.error = error_as_json(error)
            return
        try:
            self.run(group)
        except MemfitError as error:
            if len(group) == 1:
                group[0].error = error_as_json(MemfitError(str(error)))  # the model's fault
                return
            for piece in group:
                piece.results, piece.tokens, piece.truncated, piece.error = [], 0, 0, None
                self._attempt([piece])
