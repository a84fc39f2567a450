"""`prepare`: tokenized training rows from some files."""

import os
import time
import zlib
from contextlib import ExitStack, closing
from dataclasses import fields, replace
from itertools import islice
from pathlib import Path
from typing import Any

from memfit.errors import InputError
from memfit.job.flags import Flags, check_kinds, name_list, read_options, thread_count
from memfit.job.job import Job, input_list
from memfit.memory.allocator import trim
from memfit.memory.plan import Plan, make_plan
from memfit.memory.receipt import Receipt
from memfit.memory.sizes import KIB, MIB, format_size
from memfit.prepare import make_recipe
from memfit.prepare.description import manifest, stored_options
from memfit.prepare.footprint import PrepareWay, PrepareWays
from memfit.prepare.output import PreparedOutput
from memfit.prepare.recipe import RecipeOptions
from memfit.prepare.spelled_labels import number_kinds, text_labels
from memfit.prepare.stream import ChunkStream
from memfit.prepare.tokenizing import BulkTokenizer, own_threads_only
from memfit.tables.open import Source, open_source
from memfit.tables.options import DEFAULT_MAX_ROW_BYTES
from memfit.tables.rows import BadRow, Row, Scan
from memfit.tokenize.tokenizer import TextTokenizer
from memfit.tokenize.tokenizer_folder import TokenizerFolder

_WHOLE_NUMBERS = ("threads", "limit", "max_length", "stride", "seed")
_TEXTS = ("task", "revision", "input_format", "encoding")
_CHECKPOINT_SECONDS = 2.0
_SAMPLE_CHUNKS = 24
_NEAR_BYTES = 8 * MIB  # this close to its plan, the job hands back what the heap has freed
_REJECTED_BYTES = 32 * KIB
_REAL_WORK = ("tokenize", "assemble")


def run_prepare(flags: Flags, *, whole_process: bool) -> Receipt:
    job = _Preparation(check_kinds(flags, _WHOLE_NUMBERS, _TEXTS), whole_process)
    with own_threads_only(), job.resources:
        receipt = job.run()
    del job
    trim()  # a caller goes on to train, and needs the memory back
    return receipt


class _Preparation(Job):
    def __init__(self, flags: Flags, whole_process: bool) -> None:
        super().__init__(flags, whole_process)
        self._target = os.fspath(flags["output"])
        if self._target in ("", "-"):
            raise InputError("prepare writes a folder: name one with -o")
        given = {option.name: flags[option.name] for option in fields(RecipeOptions)}
        options = replace(RecipeOptions(**given), labels=name_list(flags["labels"], "--labels") or None)
        self._folder = TokenizerFolder(flags["tokenizer"], flags["revision"])
        self._recipe = recipe = make_recipe(flags["task"], self._folder, options)
        self.counts, self.tally = (*self.counts, *recipe.counts), recipe.tally
        reading = read_options(flags, recipe.wanted, recipe.max_row_bytes)
        self._reading = replace(reading, keep_columns=reading.keep_columns or ())
        if reading.keep_columns and recipe.mixes_rows:
            raise InputError(
                f"--task {recipe.name} mixes rows, so it can keep no column: leave out --keep-columns"
            )
        self._output = PreparedOutput(self._target, recipe.columns)
        self._number_columns: tuple[str, ...] = ()
        self.resources = ExitStack()
        self.resources.callback(self._output.close)

    def run(self) -> Receipt:
        flags, output, recipe = self.flags, self._output, self._recipe
        source = self._open()
        self.begin(Path(self._target), inputs=source.paths)
        plan = self._plan(source)
        way, workers = plan.way, f"{plan.way.workers} thread{'s' * (plan.way.workers > 1)}"
        summary = (
            f"{recipe.name}, {recipe.max_length:,} tokens a row, {workers}, {way.cached_words:,} words cached"
        )
        details = {
            "task": recipe.name,
            "threads": way.workers,
            "cached_words": way.cached_words,
            "summary": summary,
        }
        receipt = self.accept(plan, details, f"preparing with {self._folder.name}")
        self.report.note(*source.notes)
        if self._target.lower().endswith((".jsonl", ".parquet", ".csv", ".npy", ".arrow")):
            self.report.note(f"prepare writes a folder of Arrow data, so {self._target} will be a folder")
        if way.max_row_bytes < self._reading.max_row_bytes:
            source = self._open(max_row_bytes=way.max_row_bytes)

        self.stopwatch.switch("check")
        if flags["dry_run"]:
            self.foresee(output, lambda: self._identity(source), source.paths)
            details |= self._estimate(way, source)
            return self.end_dry_run(receipt)
        identity = self._identity(source)
        if self.is_done(output, identity, source.paths):
            details["resumed_rows"] = self.tally["rows"]
            return self.save(self.measured(receipt, self._folder.folder))
        scan = self._scan(way, source)
        stream = self._load(way, source)
        done, earlier = output.start(identity, scan.columns, flags["overwrite"])
        recipe.carried = earlier.pop("carried", [])
        self._keep_numbering(earlier.pop("numbering", None))
        self.tally.update(earlier)
        if done:
            details["resumed_rows"] = self.tally["rows"]
            self.report.note(f"resuming after {done:,} rows")

        self._write(stream, source, done, receipt.planned_peak_bytes)
        self.report.note(*source.notes)
        if self.tally["unlabelled"]:
            self.report.note(
                "a question with no `answers` is counted as unlabelled, and marked as unanswerable"
            )
        if self.tally["dropped_tokens"] and not self.tally["rows"]:
            self.report.note("the input does not fill one block, so the folder is empty: lower --max-length")
        receipt = self.measured(receipt, self._folder.folder)
        self._account(receipt)
        self.report.receipt(self.save(receipt), self._target)
        return receipt

    def _keep_numbering(self, earlier: int | None) -> None:
        """The labels may come from a folder beside the output, which the job's identity does not cover."""
        self.tally["numbering"] = zlib.crc32(ascii(self._recipe.labels).encode())
        if earlier not in (None, self.tally["numbering"]):
            raise InputError(
                f"the rows written so far for {self._target} number their tags differently, since the "
                "folders beside it have changed: add --overwrite to start again"
            )

    def _open(self, **changes: Any) -> Source:
        source = open_source(
            input_list(self.flags["inputs"]),
            replace(self._reading, **changes),
            self._output.folder,
            one_split=True,
        )
        return self.resources.enter_context(closing(source))

    def _plan(self, source: Source) -> Plan[PrepareWay]:
        """QA's large default for a row gives way to a tight budget, if no row of the input needs it."""
        limits = [self._reading.max_row_bytes]
        while (
            self.flags["max_row_bytes"] is None
            and source.is_rereadable
            and limits[-1] > DEFAULT_MAX_ROW_BYTES
        ):
            limits.append(limits[-1] // 2)
        held = {
            "Python and libraries": self.meter.baseline_bytes,
            "file buffers": source.buffer_bytes + self._output.buffer_bytes,
        }
        held |= self.files_in_memory(self._output, lambda: self._most_bytes(source), self._folder.folder)
        while True:
            ways = PrepareWays(
                self._recipe, thread_count(self.flags), limits, held, bool(self._reading.keep_columns)
            )
            plan = make_plan(ways.all, ways.footprint, self.budget)
            limit = plan.way.max_row_bytes
            if not plan.fits or limit == limits[0]:
                return plan
            rows = self._open(max_row_bytes=limit, skip_bad_rows=True).read()
            large = (row for row in rows if isinstance(row, BadRow) and "--max-row-bytes" in row.reason)
            if (row := next(large, None)) is None:
                return plan
            self.report.note(
                f"{row.place} is over {format_size(limit)}, so the plan needs the whole row limit"
            )
            limits = limits[:1]

    def _most_bytes(self, source: Source) -> int | None:
        """Of an output in memory. Past the budget, the rest of the input is taken to be like its start."""
        if not source.is_rereadable:
            return None
        limit, total_bytes = min(self._reading.max_row_bytes, DEFAULT_MAX_ROW_BYTES), MIB
        for number, row in enumerate(self._open(max_row_bytes=limit, skip_bad_rows=True).read(), 1):
            total_bytes += self._recipe.most_bytes(row) if isinstance(row, Row) else _REJECTED_BYTES
            del row
            if total_bytes > self.budget.usable_bytes:
                return total_bytes * max(number, source.estimate_rows() or 0) // number
        return total_bytes

    def _scan(self, way: PrepareWay, source: Source) -> Scan:
        """Only the types of kept columns need a pass over the input, which would take as long as the job."""
        if not self._reading.keep_columns:
            return Scan(None)
        scan = source.scan(True)
        if not (source.is_rereadable and (names := text_labels(scan.columns))):
            return scan
        whole = self._open(shard=(0, 1), skip_bad_rows=True, max_row_bytes=way.max_row_bytes)
        kinds = number_kinds(whole.read(), names)
        self._number_columns = tuple(kinds)
        return replace(scan, columns=scan.columns | kinds)

    def _load(self, way: PrepareWay, source: Source) -> ChunkStream:
        recipe = self._recipe
        recipe.plain_text_files = source.plain_text_files
        if recipe.needs_scan:
            whole = self._open(shard=(0, 1), keep_columns=()) if source.is_rereadable else None
            recipe.scan(
                whole.read() if whole else None,
                Path(self._target),
                self._reading.skip_bad_rows,
            )
        self.stopwatch.switch("load")
        trim()
        plain = TextTokenizer(recipe.files, vocabulary=1 << 31, compact=way.compact)
        trim()
        tokenizer = BulkTokenizer(plain, recipe.needs_offsets, way.workers, way.cached_words)
        self.resources.callback(tokenizer.close)
        recipe.load(tokenizer)
        self.report.note(*recipe.notes)
        self.stopwatch.switch("write")
        return ChunkStream(recipe, self._output, self._reading, way, self.stopwatch, self._number_columns)

    def _write(self, stream: ChunkStream, source: Source, done: int, planned_bytes: int) -> None:
        output, saved = self._output, time.monotonic()
        total = source.estimate_rows() if self.report.on_terminal else None
        with self.report.progress(total, done, self.meter, self.budget.limit_bytes) as gauge:
            for chunk, tokens in stream.chunks(source, done):
                for bad in chunk.rejected:
                    if not self._reading.skip_bad_rows:
                        raise bad.error()
                    output.reject(bad)
                    self.rejections.add(bad)
                for data in stream.batches(chunk, tokens):
                    output.append(data)
                output.advance(chunk.rows)
                done += chunk.rows + len(chunk.rejected)
                if not chunk.is_open and time.monotonic() - saved >= _CHECKPOINT_SECONDS:
                    output.checkpoint({**self.tally, "carried": self._recipe.carried})
                    saved = time.monotonic()
                if self.meter.used_bytes() > planned_bytes - _NEAR_BYTES:
                    trim()
                gauge.show(done)
        self.stopwatch.switch("write")
        self.rejections.refuse_if_most(self.tally["rejected"], self.tally["input_rows"])
        self._recipe.finish(Path(self._target))
        output.publish(dict(self.tally), manifest(self._recipe, self._reading))

    def _estimate(self, way: PrepareWay, source: Source) -> dict[str, Any]:
        """From the first rows, while the cache is cold: so the time is on the long side."""
        if not source.is_rereadable or (total := source.estimate_rows()) is None:
            return {}
        self._output.packaging.begin(self._scan(way, source).columns)
        stream = self._load(way, source)
        started, size_bytes = time.perf_counter(), 0
        for chunk, tokens in islice(stream.chunks(source, 0), _SAMPLE_CHUNKS):
            size_bytes += sum(map(len, stream.batches(chunk, tokens)))
        scale = total / max(1, self.tally["input_rows"] + self.tally["rejected"])
        seconds = round((time.perf_counter() - started) * scale, 1)
        return {"estimated_rows": total, "estimated_seconds": seconds, "disk_bytes": int(size_bytes * scale)}

    def _identity(self, source: Source) -> dict[str, Any] | None:
        """All that the output depends on. The budget and the threads are not part of it."""
        if (inputs := source.identity()) is None:
            return None
        options = stored_options(self._recipe, self._reading) | {"task": self._recipe.name}
        return {
            "input": inputs,
            "tokenizer": self._folder.folder.identity(with_files=True),
            "options": options,
        }

    def _account(self, receipt: Receipt) -> None:
        assert receipt.stages and receipt.seconds
        work = sum(receipt.stages.get(stage, 0) for stage in _REAL_WORK)
        seen = self._recipe.tokenizer.tally
        receipt.plan["input_rows"] = self.tally["input_rows"]
        receipt.plan["work_seconds"] = round(work, 4)
        receipt.plan["overhead_seconds"] = round(receipt.seconds - work, 4)
        receipt.plan["tokenized_share"] = round(seen["tokenized"] / max(1, seen["characters"]), 4)
