"""`prepare`: tokenized training rows from some files."""

import time
import zlib
from collections.abc import Mapping
from contextlib import ExitStack, closing
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

from memfit.errors import InputError
from memfit.job.life_cycle import WritingJob
from memfit.job.output.changes import READING
from memfit.job.output.packaging import Json
from memfit.memory.allocator import trim
from memfit.memory.plan import make_plan
from memfit.memory.receipt import Receipt
from memfit.memory.sizes import KIB, MIB
from memfit.prepare.choice import make_recipe
from memfit.prepare.description import manifest, stored_options
from memfit.prepare.footprint import PrepareWays
from memfit.prepare.options import PrepareOptions, RecipeOptions
from memfit.prepare.output import PreparedOutput
from memfit.prepare.spelled_labels import number_kinds, text_labels
from memfit.prepare.stream import ChunkStream
from memfit.prepare.tokenizing import BulkTokenizer, own_threads_only
from memfit.tables.open import Source, open_source
from memfit.tables.options import DEFAULT_MAX_ROW_BYTES, input_list
from memfit.tables.rejections import Rejections
from memfit.tables.rows import ReadOptions, Row, room_for_row
from memfit.tokenize.tokenizer import TextTokenizer
from memfit.tokenize.tokenizer_folder import TokenizerFolder

_SAMPLE_CHUNKS = 24
_NEAR_BYTES = 8 * MIB  # this close to its plan, the job hands back what the heap has freed
_REJECTED_BYTES = 32 * KIB
_REAL_WORK = ("tokenize", "assemble")


def run_prepare(options: PrepareOptions, *, whole_process: bool) -> Receipt:
    with own_threads_only(), ExitStack() as stack:
        receipt = _Preparation(options, whole_process, stack).run()
    trim()  # a caller goes on to train, and needs the memory back
    return receipt


class _Preparation(WritingJob):
    options: PrepareOptions
    output: PreparedOutput

    def __init__(self, options: PrepareOptions, whole_process: bool, stack: ExitStack) -> None:
        super().__init__(options, whole_process)
        self._stack, self._tokenizer = (
            stack,
            TokenizerFolder(options.tokenizer, options.revision, options.subfolder),
        )
        self._recipe = recipe = make_recipe(options.task, self._tokenizer, options.part(RecipeOptions))
        self.counts, self.tally = (*self.counts, *recipe.counts), recipe.tally
        if options.keep_columns and recipe.mixes_rows:
            raise InputError(
                f"--task {recipe.name} combines several input rows into one, so it cannot copy their "
                "columns: leave out --keep-columns"
            )
        self.output = stack.enter_context(closing(PreparedOutput(options.output, recipe.columns)))
        self._reading = ReadOptions.of(options, recipe.wanted, options.keep_columns)
        self._source = self._open()
        self.inputs, self.skips_bad_rows = self._source.paths, options.skip_bad_rows
        self._number_columns: tuple[str, ...] = ()
        self._rejections = Rejections()

    @property
    def peak_with_children_bytes(self) -> int:
        return self._tokenizer.folder.peak_with_download_bytes

    def plan(self) -> Receipt:
        options, recipe, source = self.options, self._recipe, self._source
        held = {
            "Python and libraries": self.meter.baseline_bytes,
            "file buffers": source.buffer_bytes + self.output.buffer_bytes,
            **self.output_in_memory(self._most_bytes),
        }
        ways = PrepareWays(recipe, options, held)
        # A pass for the largest row takes a good part of this job's time, so an ample budget does without.
        is_ample = ways.footprint(ways.all[0]).peak_bytes <= self.budget.usable_bytes
        if source.is_rereadable and (options.dry_run or not is_ample):
            with self.stopwatch.stage("check"):
                scan = source.scan(False, self.room_bytes)
            ways.row_bytes = room_for_row(scan.largest_row_bytes, options.max_row_bytes)
        plan = make_plan(ways.all, ways.footprint, self.budget)
        self._way = way = plan.way
        threads = f"{way.workers} thread{'s' * (way.workers > 1)}"
        details = {"task": recipe.name, "threads": way.workers, "cached_words": way.cached_words}
        details["summary"] = (
            f"{recipe.name}, {recipe.max_length:,} tokens per row, {threads}, {way.cached_words:,} words "
            "cached"
        )
        receipt = self.accept(plan, details, f"preparing with {self._tokenizer.name}")
        self.report.note(*source.notes)
        if options.output.lower().endswith((".jsonl", ".parquet", ".csv", ".npy", ".arrow")):
            self.report.note(f"prepare writes a folder of Arrow data, so {options.output} will be a folder")
        return receipt

    def estimate(self) -> Json:
        """From the first rows, while the cache is cold: so the time is on the long side."""
        source = self._source
        if not source.is_rereadable or (total := source.estimate_rows()) is None:
            return {}
        self.output.packaging.begin(self.columns())
        stream = self._load()
        started, size_bytes = time.perf_counter(), 0
        for chunk, tokens in islice(stream.chunks(source, 0), _SAMPLE_CHUNKS):
            size_bytes += sum(map(len, stream.batches(chunk, tokens)))
        scale = total / max(1, self.tally["input_rows"] + self.tally["rejected"])
        seconds = round((time.perf_counter() - started) * scale, 1)
        return {"estimated_rows": total, "estimated_seconds": seconds, "disk_bytes": int(size_bytes * scale)}

    def identity(self) -> Json | None:
        if (inputs := self._source.identity()) is None:
            return None
        options = stored_options(self._recipe, self._reading) | {"task": self._recipe.name}
        tokenizer = self._tokenizer.folder.identity(with_files=True)
        if self._recipe.files.disregards_class:  # an earlier release followed it, and gave other tokens
            tokenizer |= {"class": None}
        return {"input": inputs, "tokenizer": tokenizer, "options": options, READING: self._source.rules}

    def columns(self) -> Mapping[str, Any]:
        if not self._reading.keep_columns:
            return {}
        columns = self._source.scan(True).columns
        if self._source.is_rereadable and (names := text_labels(columns)):
            kinds = number_kinds(self._open(shard=(0, 1), skip_bad_rows=True).read(), names)
            self._number_columns, columns = tuple(kinds), columns | kinds
        return columns

    def resume(self, done: int, earlier: Json, details: Json) -> None:
        self._stream, self._recipe.carried = self._load(), earlier.pop("carried", [])
        # The labels may come from a folder beside the output, which the job's identity does not cover.
        self.tally["numbering"] = zlib.crc32(ascii(self._recipe.labels).encode())
        if earlier.pop("numbering", None) not in (None, self.tally["numbering"]):
            raise InputError(
                f"the rows written so far for {self.options.output} number their tags differently, since "
                "the folders beside it have changed: add --overwrite to start again"
            )
        super().resume(done, earlier, details)

    def work(self, done: int, receipt: Receipt) -> None:
        output, source, stream = self.output, self._source, self._stream
        total = source.estimate_rows() if self.report.on_terminal else None
        with self.report.progress(total, done, self.meter, self.budget.limit_bytes) as gauge:
            for chunk, tokens in stream.chunks(source, done):
                for bad in chunk.rejected:
                    if not self.skips_bad_rows:
                        raise bad.error()
                    output.reject(bad)
                    self._rejections.add(bad)
                for data in stream.batches(chunk, tokens):
                    output.append(data)
                output.advance(chunk.rows)
                if not chunk.is_open:
                    self.checkpoint(carried=self._recipe.carried)
                if self.meter.used_bytes() > receipt.planned_peak_bytes - _NEAR_BYTES:
                    trim()
                gauge.show(done := done + chunk.rows + len(chunk.rejected))

    def publish(self, receipt: Receipt) -> None:
        tally = self.tally
        self._rejections.refuse_if_most(tally["rejected"], tally["input_rows"])
        if tally["input_rows"] and not tally["rows"]:
            self.output.refuse_to_empty("the input gave no prepared rows", "check it, or lower --max-length")
        self._recipe.finish(Path(self.options.output))
        self.output.publish(dict(tally), manifest(self._recipe, self._reading))
        self.report.note(*self._source.notes)
        if tally["unlabelled"]:
            self.report.note(
                "a question with no `answers` is counted as unlabelled, and marked as unanswerable"
            )
        if tally["dropped_tokens"] and not tally["rows"]:
            self.report.note("the input does not fill one block, so the folder is empty: lower --max-length")
        stages, seen = self.stopwatch.stages(), self._recipe.tokenizer.tally
        work = sum(stages.get(stage, 0) for stage in _REAL_WORK)
        receipt.plan["input_rows"] = tally["input_rows"]
        receipt.plan["work_seconds"] = round(work, 4)
        receipt.plan["overhead_seconds"] = round(sum(stages.values()) - work, 4)
        receipt.plan["tokenized_share"] = round(seen["tokenized"] / max(1, seen["characters"]), 4)

    def _open(self, **changes: Any) -> Source:
        reading = replace(self._reading, **changes)
        source = open_source(input_list(self.options.inputs), reading, self.output.folder, one_split=True)
        return self._stack.enter_context(closing(source))

    def _most_bytes(self) -> int | None:
        """Of an output in memory. Past the budget, the rest of the input is taken to be like its start."""
        if not self._source.is_rereadable:
            return None
        limit, total_bytes = min(self.options.max_row_bytes, DEFAULT_MAX_ROW_BYTES), MIB
        for number, row in enumerate(self._open(max_row_bytes=limit, skip_bad_rows=True).read(), 1):
            total_bytes += self._recipe.most_bytes(row) if isinstance(row, Row) else _REJECTED_BYTES
            del row
            if total_bytes > self.budget.usable_bytes:
                return total_bytes * max(number, self._source.estimate_rows() or 0) // number
        return total_bytes

    def _load(self) -> ChunkStream:
        recipe, source, way = self._recipe, self._source, self._way
        recipe.plain_text_files = source.plain_text_files
        if recipe.needs_scan:
            whole = self._open(shard=(0, 1), keep_columns=()).read() if source.is_rereadable else None
            recipe.scan(whole, Path(self.options.output), self.skips_bad_rows)
        self.stopwatch.switch("load")
        trim()
        plain = TextTokenizer(recipe.files, vocabulary=1 << 31, compact=way.compact)
        trim()
        tokenizer = BulkTokenizer(plain, recipe.needs_offsets, way.workers, way.cached_words)
        recipe.load(self._stack.enter_context(closing(tokenizer)))
        self.report.note(*recipe.notes)
        self.stopwatch.switch("write")
        return ChunkStream(recipe, self.output, self._reading, way, self.stopwatch, self._number_columns)
