"""A worker: takes a batch of requests' rows, and gives back each result as JSON."""

import base64
import os
import signal
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, field, fields, replace
from typing import Any

import orjson

from memfit.errors import InputError, MemfitError
from memfit.files.rows import HELD_FACTOR, BadRow, Row
from memfit.files.writers.spelling import as_json
from memfit.jobs.pipeline import Finished, Pipeline
from memfit.jobs.serving.forking import describe_error
from memfit.memory.allocator import trim
from memfit.memory.meter import private_bytes
from memfit.serving.wire import Channel, Header
from memfit.tasks.embed import normalize
from memfit.tasks.task import TaskOptions

_TASK_OPTIONS = {option.name for option in fields(TaskOptions)}
_REPORT_SECONDS = 1.0  # between signs of life, and between looks at its own memory


@dataclass
class _Piece:
    options: dict[str, Any]
    common: dict[str, str]
    start: int
    rows: list[memoryview]
    results: list[bytes] = field(default_factory=list)
    tokens: int = 0
    truncated: int = 0
    error: Header | None = None


def work(pipeline: Pipeline, channel: Channel) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # its batch will be run by another
    worker = _Worker(pipeline, channel)
    worker.warm_up()
    channel.send({})
    while True:
        worker.answer(*channel.receive()[:2])


class _Worker:
    def __init__(self, pipeline: Pipeline, channel: Channel) -> None:
        self._pipeline, self._channel, self._task = pipeline, channel, pipeline.ways.task
        self._defaults, self._options = self._task.options, dict[str, Any]()
        self._tokenizer = getattr(self._task, "tokenizer", None)
        self._keeps_end = bool(self._tokenizer and self._tokenizer.keeps_end)
        self._heard_at = self._measured_at = float("inf")
        self._private_bytes = 0

    def warm_up(self) -> None:
        """Only a worker that has run the model is ready."""
        row = {wanted.role: ["a"] if wanted.words else "a" for wanted in self._task.wanted[0]}
        self._run([_Piece({}, {}, 0, [memoryview(orjson.dumps(row))])])
        self._measured_at = 0

    def answer(self, header: Header, payload: bytes) -> None:
        self._heard_at, rest = time.monotonic(), memoryview(payload)
        pieces, alike = [], dict[bytes, list[_Piece]]()
        for described in header["pieces"]:
            piece = _Piece(described["options"], described["common"], described["start"], [])
            for size in described["sizes"]:
                piece.rows.append(rest[:size])
                rest = rest[size:]
            pieces.append(piece)
            alike.setdefault(orjson.dumps(piece.options, option=orjson.OPT_SORT_KEYS), []).append(piece)
        for group in alike.values():
            self._attempt(group)
        if time.monotonic() - self._measured_at >= _REPORT_SECONDS:
            trim()
            self._private_bytes, self._measured_at = private_bytes(), time.monotonic()
        good, counts = [piece for piece in pieces if not piece.error], Counter[str]()
        for piece in good:
            counts.update(rows=len(piece.rows), tokens=piece.tokens, truncated=piece.truncated)
        outcomes = [
            one.error or {"sizes": list(map(len, one.results)), "tokens": one.tokens} for one in pieces
        ]
        reply = {"outcomes": outcomes, "counts": counts, "private_bytes": self._private_bytes}
        self._channel.send(reply, (result for piece in good for result in piece.results))

    def _attempt(self, group: list[_Piece]) -> None:
        """An error is kept to the request that caused it."""
        try:
            self._take(group[0].options)
        except InputError as error:
            path = self._task.model.name  # clients know it by another name
            refusal = InputError(str(error).replace(path, "the model")) if os.sep in path else error
            for piece in group:
                piece.error = describe_error(refusal)
            return
        try:
            self._run(group)
        except MemfitError as error:
            self._pipeline.runner.release()  # which waits for what was still running
            if len(group) == 1:
                group[0].error = describe_error(MemfitError(str(error)))  # the model's fault
                return
            for piece in group:
                piece.results, piece.tokens, piece.truncated, piece.error = [], 0, 0, None
                self._attempt([piece])

    def _run(self, group: list[_Piece]) -> None:
        owners = (piece for piece in group for _ in piece.rows)
        with closing(self._pipeline.run(_rows(group), few=True)) as waves:
            for wave in waves:
                for finished in wave:
                    self._record(next(owners), finished)
                if time.monotonic() - self._heard_at >= _REPORT_SECONDS:
                    self._heard_at = time.monotonic()
                    self._channel.send({})

    def _take(self, options: dict[str, Any]) -> None:
        if options == self._options:
            return
        self._options = {"": "half taken"}
        own = {key: options[key] for key in options.keys() & _TASK_OPTIONS}
        if own.keys() & {"prompt", "prompt_name"}:  # either replaces the configured prompt
            own = {"prompt": None, "prompt_name": None} | own
        if self._tokenizer:
            self._tokenizer.keeps_end = options.get("keeps_end", self._keeps_end)
        self._task.vary(replace(self._defaults, **own), options.get("raw", False))
        self._options = options

    def _record(self, piece: _Piece, finished: Finished) -> None:
        row, result, options = finished.row, finished.result, piece.options
        if isinstance(row, BadRow):
            piece.error = describe_error(InputError(f"input {row.line}: {row.reason}"))
        elif finished.truncated and not options.get("truncate", True):
            reason = f"is longer than {self._task.max_length} tokens: shorten it, or set truncate to true"
            piece.error = describe_error(InputError(f"input {row.line} {reason}"))
        if result is not None and self._task.column.shape == "records":
            result = list(result)
        elif result is not None and self._task.column.shape == "vector":
            result = (normalize(result) if options.get("unit") else result).astype("<f4", copy=False)
            result = base64.b64encode(result.tobytes()).decode() if options.get("base64") else result
        piece.results.append(bytes(memoryview(as_json(result))))  # orjson leaves room to spare in its own
        piece.tokens += finished.tokens
        piece.truncated += finished.truncated


def _rows(group: list[_Piece]) -> Iterator[Row]:
    for piece in group:
        for number, raw in enumerate(piece.rows, piece.start + 1):
            values = piece.common | orjson.loads(raw)
            words = len(values.get("tokens") or ())
            yield Row("the input", number, "row", values, {}, HELD_FACTOR * len(raw) + 64 * words + 384)
