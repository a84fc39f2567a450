"""Serving the tasks of `predict`, with its own pipeline."""

import base64
from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from typing import Any

import orjson

from memfit.errors import InputError, MemfitError
from memfit.forecast.options import HorizonOptions
from memfit.job.children import error_as_json
from memfit.memory.plan import Plan
from memfit.models.folder import ModelFolder
from memfit.models.vectors import VectorsSpec
from memfit.predict.footprint import RUNNING, PredictWay, PredictWays
from memfit.predict.pipeline import Pipeline, RowResult
from memfit.predict.tasks.embed import Embed, normalize
from memfit.predict.tasks.sparse import Sparse
from memfit.runtime.encoder.backend import EncoderBackend
from memfit.runtime.runner import Helpers
from memfit.serve.options import ServedModelOptions
from memfit.serve.server.profile import RECORD_BYTES, PoolWay, Profile, longest_bytes
from memfit.serve.worker.settling import settle_task
from memfit.serve.worker.token_rows import TokenRows
from memfit.serve.worker.tokens import TokenEmbed, TokenSpeller, spell_sparse
from memfit.serve.worker.worker import RequestPart, Served
from memfit.tables.output.spelling import as_json
from memfit.tables.rows import HELD_FACTOR, BadRow, Row
from memfit.tokenize.tokenizer import TOKENIZING_BYTES

# Room for twice a batch, whose tokens are only guessed, so that it is seldom split.
_WAVE_TOKENS = 2048
_ENTITY_BYTES = 400  # on its way to JSON
_VALUE_BYTES = {str: 8, int: 13, float: 28}  # a field's JSON, beside its name and its text


class ServedTask(Served):
    def __init__(self, planned: ModelFolder, options: ServedModelOptions, max_row_bytes: int) -> None:
        super().__init__(planned)
        settled = settle_task(options)
        task, backend, self._required, self._declined = (
            settled.task,
            settled.backend,
            settled.required,
            settled.declined,
        )
        options.refuse(HorizonOptions, task.name)
        # Under `transformers`, a model that takes its pooler's output gives nothing else.
        if type(task) is Embed and (isinstance(backend, EncoderBackend) or not task.takes_pooler):
            task = TokenEmbed(task.model, task.options)
        self._max_row_bytes, self._replaces_tei = max_row_bytes, bool(options.tei_batch_tokens)
        self._task, self._defaults, self._options = task, task.options, dict[str, Any]()
        self.folder, self.weight_files = task.model.folder, task.weight_files
        self._device, self._ways = options.device, PredictWays(task, backend, 1, max_row_bytes)
        offered = [way for way in self._ways.all if way.ordinary_row_bytes == max_row_bytes]
        if self._device == "cpu":
            offered.sort(key=lambda way: abs(way.layout.wave_tokens - _WAVE_TOKENS))
        self._offered: dict[str, PredictWay] = {}  # by how each holds its weights
        for way in offered:
            self._offered.setdefault(backend.describe(way.layout)["weights"], way)

    def profile(self) -> Profile:
        task, results, fields = self._task, self._task.result_traits(), dict(self._task.column.fields)
        return Profile(
            task=task.name,
            device="cuda:0" if self._device == "cuda" else self._device,
            max_length=task.max_length,
            flops_a_token=(self._ways.backend.flops(64) + task.head_flops(64)) // 64,
            ways=tuple(self._way(weights, way) for weights, way in self._offered.items()),
            parameters=("max_length", *task.parameters),
            required=self._required,
            # A client cannot name another column.
            wanted=tuple(tuple(replace(one, flag="") for one in columns) for columns in task.wanted),
            results=results,
            record_bytes=max(
                RECORD_BYTES, 2 + sum(len(key) + _VALUE_BYTES.get(of, 0) for key, of in fields.items())
            ),
            label_bytes=results.text_bytes + longest_bytes(results.labels),
            has_spans="start" in fields,
            has_tokenizer=not isinstance(task.model.spec, VectorsSpec),
            takes_pairs="query_column" in task.flags,
            state_width=task.model.spec.hidden if isinstance(task, TokenEmbed) else 0,
            example_text=task.example_text,
            declined=self._declined,
            hub=task.hub,
        )

    def _way(self, weights: str, way: PredictWay) -> PoolWay:
        """What tokenizing takes is each worker's own. Loading counts on the room of a compact one's piece."""
        task, backend, footprint = self._task, self._ways.backend, self._ways.footprint(way)
        piece = 0 if isinstance(task.model.spec, VectorsSpec) else task.tokenizer_files.cost().piece_bytes
        phases = {name: sum(parts.values()) for name, parts in footprint.phases.items()}
        entities = _ENTITY_BYTES * self._ways.max_items * bool(task.item_bytes)
        return PoolWay(
            weights,
            shared_bytes=sum(footprint.held.values()) - TOKENIZING_BYTES - piece,
            loading_bytes=piece + max(size for name, size in phases.items() if name.startswith("loading")),
            worker_bytes=phases[RUNNING] + TOKENIZING_BYTES + piece + entities,
            device_bytes=backend.device_plan.footprint.peak_bytes if backend.device_plan else 0,
            batch_tokens=way.layout.wave_tokens // 2,
            speed=backend.speed(way.layout),
            helper_bytes=backend.helper_bytes(way.layout) if isinstance(backend, EncoderBackend) else 0,
        )

    def load(self, weights: str) -> None:
        way = self._offered[weights]
        footprint = self._ways.footprint(way)
        self._pipeline = Pipeline(
            self._ways, Plan(way, footprint, footprint.peak_bytes, footprint.peak_bytes)
        )
        # Each handing over of a batch lets the kernel wake this worker on a core that another is using.
        self._pipeline.runner.inline = True
        self._pipeline.runner.release()
        self._tokenizer = getattr(self._task, "tokenizer", None)
        if self._tokenizer and self._replaces_tei:  # which cuts the end, whatever the tokenizer's files say
            self._tokenizer.keeps_end = False
        self._keeps_end = bool(self._tokenizer and self._tokenizer.keeps_end)
        if not isinstance(spec := self._task.model.spec, VectorsSpec):
            self._speller = TokenSpeller(self._task.tokenizer, spec.vocabulary, self._max_row_bytes)
            self._token_rows = TokenRows(self._pipeline, self._speller, self.send_ahead, self.show_life)

    def use(self, helpers: Helpers) -> None:
        self._pipeline.runner.helpers = helpers

    def warm_up(self) -> None:
        text = self._task.example_text
        row = {wanted.role: [text] if wanted.words else text for wanted in self._task.wanted[0]}
        self.run([RequestPart({}, {}, 0, [orjson.dumps(row)])])

    def take(self, options: dict[str, Any]) -> None:
        if options == self._options:
            return
        self._options = {"": "half taken"}
        own = {key: options[key] for key in options.keys() & vars(self._defaults)}
        if own.keys() & {"prompt", "prompt_name"}:  # either replaces the configured prompt
            own = {"prompt": None, "prompt_name": None} | own
        if self._tokenizer:
            self._tokenizer.keeps_end = options.get("keeps_end", self._keeps_end)
        self._task.vary(replace(self._defaults, **own), options.get("raw", False))
        if isinstance(self._task, TokenEmbed):
            gives_states = options.get("gives") == "states"
            if self._task.give_states(self._token_rows.take_states if gives_states else None):
                self._pipeline.runner.release()
        self._options = options

    def run(self, group: list[RequestPart]) -> None:
        owners = (piece for piece in group for _ in piece.rows)
        try:
            if group[0].options.keys() & {"gives", "ids"}:
                for piece, finished in self._token_rows.run(group):
                    self._record(piece, finished)
                return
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
                if (most := piece.options.get("text_tokens")) and most < self._task.max_length:
                    values["text"] = self._speller.first_tokens(values["text"], most)
                held_bytes = HELD_FACTOR * len(raw) + 64 * len(values.get("tokens") or ()) + 384
                yield self._task.screened(Row("the input", number, "row", values, {}, held_bytes))

    def _record(self, piece: RequestPart, finished: RowResult) -> None:
        row, result, options = finished.row, finished.result, piece.options
        if isinstance(row, BadRow):
            piece.error = error_as_json(InputError(f"input {row.line}: {row.reason}"))
        elif finished.truncated and "too_long" in options:
            reason = f"is longer than {self._task.max_length} tokens: {options['too_long']}"
            piece.error = error_as_json(InputError(f"input {row.line} {reason}"))
        piece.tokens += finished.tokens
        piece.truncated += finished.truncated
        if "gives" in options:  # it is JSON already
            piece.results.append(result or b"")
            return
        if result is not None and isinstance(self._task, Sparse):
            chunks = spell_sparse(result, options.get("entries", False))
            piece.results.append(self.send_ahead(piece, len(piece.results), chunks))
            return
        if result is not None and self._task.column.shape == "records":
            result = list(result)
        elif result is not None and self._task.column.shape == "vector":
            result = (normalize(result) if options.get("unit") else result).astype("<f4", copy=False)
            result = base64.b64encode(result.tobytes()).decode() if options.get("base64") else result
        piece.results.append(bytes(memoryview(as_json(result))))  # orjson leaves room to spare in its own
