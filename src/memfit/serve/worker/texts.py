"""Serving the tasks of `predict`, with its own pipeline."""

import base64
from collections.abc import Iterator, Mapping
from contextlib import closing
from dataclasses import fields, replace
from typing import Any

import orjson

from memfit.errors import InputError, MemfitError
from memfit.job.children import error_as_json
from memfit.memory.plan import Plan
from memfit.models.vectors import VectorsSpec
from memfit.predict.choice import find_task
from memfit.predict.footprint import RUNNING, PredictWay, PredictWays
from memfit.predict.options import LoadOptions, TaskOptions
from memfit.predict.pipeline import Pipeline, RowResult
from memfit.predict.tasks.embed import Embed, normalize
from memfit.predict.tasks.fill_mask import FillMask
from memfit.serve.config import FORECAST_KEYS
from memfit.serve.server.profile import Profile
from memfit.serve.worker.served import Holding, Served, refuse_keys
from memfit.serve.worker.worker import RequestPart, WorkerLoop
from memfit.tables.output.spelling import as_json
from memfit.tables.rows import HELD_FACTOR, BadRow, Row
from memfit.tokenize.tokenizer import TOKENIZING_BYTES

_TASK_OPTIONS = {option.name for option in fields(TaskOptions)}
# Room for twice a batch, whose tokens are only guessed, so that it is seldom split.
_WAVE_TOKENS = 2048
_RECORD_BYTES = 400  # an entity, on its way to JSON
_FILL_BYTES = 80  # a token's text: the longest of any usual vocabulary


class ServedTask(Served):
    def __init__(self, options: Mapping[str, Any], max_row_bytes: int) -> None:
        self._labels = options["labels"]
        if options["task"] == "zero-shot" and self._labels is None:  # every request must then bring its own
            options = {**options, "labels": ["any"]}
        task, backend = find_task(LoadOptions.parse(options))
        refuse_keys(options, FORECAST_KEYS, task.name)
        self.folder, self.weight_files = task.model.folder, task.weight_files
        self._device, self._ways = options["device"], PredictWays(task, backend, 1, max_row_bytes)
        offered = [way for way in self._ways.all if way.ordinary_row_bytes == max_row_bytes]
        if self._device == "cpu":
            offered.sort(key=lambda way: abs(way.layout.wave_tokens - _WAVE_TOKENS))
        self._offered: dict[str, PredictWay] = {}  # by how each holds its weights
        for way in offered:
            self._offered.setdefault(backend.describe(way.layout)["weights"], way)

    def profile(self) -> Profile:
        task, model = self._ways.task, self._ways.task.model
        labels = list(dict.fromkeys(self._labels or ()))
        if task.name in ("classify", "rerank", "ner"):
            labels = list(model.tagger.labels if model.tagger else model.labels())
        longest_label_bytes = max((len(orjson.dumps(label)) for label in labels), default=0)
        filler = task if isinstance(task, FillMask) else None
        return Profile(
            task=task.name,
            device="cuda:0" if self._device == "cuda" else self._device,
            wanted=task.wanted,
            max_length=task.max_length,
            has_windows="stride" in task.flags,
            labels=tuple(labels) if task.name != "ner" else (),
            longest_label_bytes=_FILL_BYTES if filler else longest_label_bytes,
            top_k=filler.top_k if filler else task.options.top_k or 1,
            width=task.width if isinstance(task, Embed) else 0,
            pooling="+".join(task.pooling) if isinstance(task, Embed) else "",
            flops_a_token=(self._ways.backend.flops(64) + task.head_flops(64)) // 64,
            ways=(),
            most_fills=filler.most_top_k if filler else 0,
        )

    def holdings(self) -> list[Holding]:
        task = self._ways.task
        piece_bytes = (
            0 if isinstance(task.model.spec, VectorsSpec) else task.tokenizer_files.cost().piece_bytes
        )
        return [self._holding(weights, way, piece_bytes) for weights, way in self._offered.items()]

    def _holding(self, weights: str, way: PredictWay, piece_bytes: int) -> Holding:
        """What tokenizing takes is each worker's own. Loading counts on the room of a compact one's piece."""
        ways, backend = self._ways, self._ways.backend
        footprint = ways.footprint(way)
        phases = {name: sum(parts.values()) for name, parts in footprint.phases.items()}
        records = _RECORD_BYTES * ways.max_items * bool(ways.task.item_bytes)
        return Holding(
            weights,
            shared_bytes=sum(footprint.held.values()) - TOKENIZING_BYTES - piece_bytes,
            loading_bytes=piece_bytes
            + max(size for name, size in phases.items() if name.startswith("loading")),
            worker_bytes=phases[RUNNING] + TOKENIZING_BYTES + piece_bytes + records,
            batch_tokens=way.layout.wave_tokens // 2,
            speed=backend.speed(way.layout),
            device_bytes=backend.device_plan.footprint.peak_bytes if backend.device_plan else 0,
        )

    def load(self, weights: str) -> WorkerLoop:
        way = self._offered[weights]
        footprint = self._ways.footprint(way)
        plan = Plan(way, footprint, footprint.peak_bytes, footprint.peak_bytes)
        return _TaskWorker(Pipeline(self._ways, plan))


class _TaskWorker(WorkerLoop):
    def __init__(self, pipeline: Pipeline) -> None:
        self._pipeline, self._task = pipeline, pipeline.ways.task
        super().__init__(self._task.model.name)
        self._defaults, self._options = self._task.options, dict[str, Any]()
        self._tokenizer = getattr(self._task, "tokenizer", None)
        self._keeps_end = bool(self._tokenizer and self._tokenizer.keeps_end)

    def warm_up(self) -> None:
        text = self._task.example_text
        row = {wanted.role: [text] if wanted.words else text for wanted in self._task.wanted[0]}
        self.run([RequestPart({}, {}, 0, [memoryview(orjson.dumps(row))])])

    def take(self, options: dict[str, Any]) -> None:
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

    def run(self, group: list[RequestPart]) -> None:
        owners = (piece for piece in group for _ in piece.rows)
        try:
            with closing(self._pipeline.run(self._rows(group), few=True)) as waves:
                for wave in waves:
                    for finished in wave:
                        self._record(next(owners), finished)
                    self.show_life()
        except MemfitError:
            self._pipeline.runner.release()  # which waits for what was still running
            raise

    def _rows(self, group: list[RequestPart]) -> Iterator[Row | BadRow]:
        for piece in group:
            for number, raw in enumerate(piece.rows, piece.start + 1):
                values = piece.common | orjson.loads(raw)
                held_bytes = HELD_FACTOR * len(raw) + 64 * len(values.get("tokens") or ()) + 384
                yield self._task.screened(Row("the input", number, "row", values, {}, held_bytes))

    def _record(self, piece: RequestPart, finished: RowResult) -> None:
        row, result, options = finished.row, finished.result, piece.options
        if isinstance(row, BadRow):
            piece.error = error_as_json(InputError(f"input {row.line}: {row.reason}"))
        elif finished.truncated and not options.get("truncate", True):
            reason = f"is longer than {self._task.max_length} tokens: shorten it, or set truncate to true"
            piece.error = error_as_json(InputError(f"input {row.line} {reason}"))
        if result is not None and self._task.column.shape == "records":
            result = list(result)
        elif result is not None and self._task.column.shape == "vector":
            result = (normalize(result) if options.get("unit") else result).astype("<f4", copy=False)
            result = base64.b64encode(result.tobytes()).decode() if options.get("base64") else result
        piece.results.append(bytes(memoryview(as_json(result))))  # orjson leaves room to spare in its own
        piece.tokens += finished.tokens
        piece.truncated += finished.truncated
