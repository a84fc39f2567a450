"""`train`: a tagger, a classifier or a model that answers questions, in memory that no data enlarges."""

import gc
import json
from contextlib import ExitStack, closing
from dataclasses import asdict, fields
from functools import partial
from importlib.util import find_spec
from itertools import chain
from pathlib import Path
from typing import Any

from memfit.errors import InputError
from memfit.job.cloud.urls import is_url
from memfit.job.extras import require_extra
from memfit.job.output.changes import READING
from memfit.job.output.packaging import Json
from memfit.job.report import Report, counted, describe_dry_run
from memfit.memory.allocator import trim
from memfit.memory.footprint import Footprint
from memfit.memory.receipt import Receipt
from memfit.memory.sizes import KIB, MIB
from memfit.memory.tmpfs import scratch_folder
from memfit.models.vectors_text import is_one_file
from memfit.tables.rows import PEAK_FACTOR
from memfit.tables.storage.listing import Paths
from memfit.train.curve import DRAWING_BYTES, draw
from memfit.train.data import Data
from memfit.train.distributed.process_group import ALONE, ProcessGroup, Ranks, torchrun_ranks
from memfit.train.distributed.rank import Rank, Tree
from memfit.train.dry_run import check_disk, estimate_time
from memfit.train.frozen.classifying import FrozenClassifying
from memfit.train.frozen.tagging import OverEncoder, OverVectors
from memfit.train.goals import GOALS
from memfit.train.loop import Loop, TrainingProgress
from memfit.train.method import TRAINING_PHASE, Method
from memfit.train.options import SUMMARY, TASK_OPTIONS, TrainOptions
from memfit.train.order import BatchOrder
from memfit.train.output import CURVE, LOG, ModelOutput
from memfit.train.report import describe_epoch, describe_test

_VERSION = 1
# A label's names and counts, in each corpus's scores and as JSON; and Python's own allocator.
_LABEL_BYTES, _SLACK_BYTES = 4 * KIB, 3 * MIB
_OPTIONS = ("word_column", "tag_column", "max_length", "input_format", "encoding")
_LATER_OPTIONS = {"lora_rank", *chain.from_iterable(TASK_OPTIONS.values())}.difference(_OPTIONS)


def run_train(options: TrainOptions, *, whole_process: bool, ranks: Ranks | None = None) -> Receipt:
    """`ranks` is for a launcher other than torchrun and --workers. Each of its ranks makes this call."""
    options = options.settled()
    workers = options.workers
    ranks = ranks or (None if workers == 1 else torchrun_ranks())
    if workers not in (None, 1):
        if ranks:
            raise InputError("this job's ranks have been started already: leave --workers out")
        require_extra("torch", "--workers")
        from memfit.train.distributed.workers import run_workers

        receipt = run_workers(options, whole_process, run_rank)
    else:
        receipt = run_rank(options, whole_process, ranks or ALONE.ranks, None)
    # The command prints it on stdout.
    if options.dry_run and not (whole_process or receipt.plan.get("rank")):
        Report(options.quiet).say(describe_dry_run(receipt))
    return receipt


def run_rank(options: TrainOptions, whole_process: bool, ranks: Ranks, tree: Tree | None) -> Receipt:
    with ExitStack() as stack:
        group = ProcessGroup(ranks)
        if ranks.size > 1:
            require_extra("torch", "training on several ranks")
            from memfit.train.distributed.gloo import joined

            group = stack.enter_context(joined(ranks))
        return _Training(options, whole_process, group, tree, stack).run()


class _Training(Rank):
    output: ModelOutput

    def __init__(
        self,
        options: TrainOptions,
        whole_process: bool,
        group: ProcessGroup,
        tree: Tree | None,
        stack: ExitStack,
    ) -> None:
        super().__init__(options, whole_process, group, tree)
        self._hyper, self._target, self._stack = options.hyperparameters, options.output, stack
        self.output = stack.enter_context(closing(ModelOutput(self._target)))
        self._goal = GOALS[str(options.task)](self.options, group)
        self.report.rows = self._goal.rows
        self._draws, self._method = find_spec("matplotlib") is not None, self._choose_method()
        # Another rank's host need not have the output's place.
        self._data = data = Data(self._goal, scratch_folder(self.output.folder), stack)
        vectors = filter(Path.is_file, [Path(options.model).expanduser()])
        self.inputs, self.skips_bad_rows = (
            Paths(partial(chain, data.paths, list(vectors))),
            options.skip_bad_rows,
        )

    @property
    def peak_with_children_bytes(self) -> int:
        return self._method.folder.peak_with_download_bytes if self._method.folder else 0

    def _choose_method(self) -> Method:
        is_file = is_one_file(self.options.model)
        if is_file and (self._goal.name, self._hyper.method) != ("ner", "frozen"):
            raise InputError(
                f"{self.options.model} is a file, and word vectors can only train a frozen tagger: leave "
                "--method and --task out, or name an encoder"
            )
        if self._hyper.method == "frozen":
            kind = (
                FrozenClassifying
                if self._goal.name == "classify"
                else OverVectors
                if is_file
                else OverEncoder
            )
            return kind(self, self._hyper, self.group)
        require_extra("torch", f"--method {self._hyper.method}")
        from memfit.train.finetune.method import Finetuning

        return Finetuning(self, self._hyper, self.group)

    def identity(self) -> Json | None:
        return self._identity

    def earlier_receipt(self) -> Receipt | None:
        """The plan needs all the rows, so a finished job keeps its sizes."""
        self._check_places()
        self._check_agreement(self._data)
        self._identity = self._identify(self._data)  # all the ranks take part in this
        if self.options.dry_run or not self.is_done(self._identity):
            return None
        sizes = self.whole_budget_bytes, self.tally["smallest_bytes"], self.tally["planned_bytes"]
        return self.receipt_of(*sizes, self.on_leader(self._earlier_details) | self.place)

    def plan(self) -> Receipt:
        data, method, output = self._data, self._method, self.output
        with (
            self.stopwatch.stage("read"),
            self.report.progress(None, 0, self.meter, self.budget.limit_bytes) as gauge,
            output.writing(),
            data.naming_other_tasks(),
        ):
            data.read(gauge.show, method.known_labels, method.is_multi_label)
        trim()
        self._order = self._make_order(data)
        plan, details = method.plan(data, self._around(data), output.folder)
        details |= {"task": self._goal.name, "method": self._hyper.method, **self._goal.details(data.labels)}
        if self.group.size > 1:
            share = {self._goal.rows: data.training.rows}
            share |= {"words": data.training.units} if self._goal.name == "ner" else {}
            details["shares"] = self.group.gather(share)
        receipt = self.accept(plan, details, method.name)
        self.report.note(*data.notes)
        if method.start and not self.group.ranks.own_inputs:  # such a rank has met only its own labels
            self.report.note(*method.start.notes_on(data.trained_labels))
        details |= check_disk(self, method, data, output.folder)
        return receipt

    def estimate(self) -> Json:
        return estimate_time(self, self._method, self._data, self._order)

    def end_dry_run(self, receipt: Receipt) -> Receipt:
        return self.save(receipt)  # whoever started the ranks describes it

    def resume(self, done: int, earlier: Json, details: Json) -> None:
        saved = {field.name: earlier[field.name] for field in fields(TrainingProgress) if done}
        self._progress = TrainingProgress(**saved)
        if done:
            details["resumed_rows"] = done
            epochs, rows = divmod(done, self._order.trained)
            place = f"{counted(rows, self._goal.rows)} of epoch {epochs + 1}" if rows else f"epoch {epochs}"
            self.report.note(f"resuming after {place}")

    def work(self, done: int, receipt: Receipt) -> None:
        data, output, order = self._data, self.output, self._order
        for bad in data.rejected() if self.group.is_leader and not done else ():
            output.reject(bad)
        with closing(self._method.open(order, self._stack)) as learner:
            validation, state = data.corpora.get("validation"), (self.stopwatch, self._progress, self.group)
            loop = Loop(self._goal, self._hyper, order, data.training, validation, learner, output, *state)
            self._summary = self._train(loop, data)
        self._best = loop.best_path
        self.tally.update(data.counts, rows=loop.rows_done, tokens=self._progress.all_words)
        del loop, learner
        gc.collect()
        trim()

    def publish(self, receipt: Receipt) -> None:
        embedded = self.group.gather(self.tally.pop("embedded_tokens", 0))
        receipt.plan.update(_outcome(self._summary), embedded_tokens=sum(embedded))
        for share, tokens in zip(receipt.plan.get("shares", ()), embedded, strict=False):
            share["embedded_tokens"] = tokens
        self.tally.update(
            smallest_bytes=receipt.smallest_budget_bytes, planned_bytes=receipt.planned_peak_bytes
        )
        if self.group.is_leader:
            self.output.publish(
                {**asdict(self._progress), **self.tally}, partial(self._fill, self._best, self._summary)
            )

    def _train(self, loop: Loop, data: Data) -> dict[str, Any]:
        """Gives the summary that the folder keeps."""
        hyper, progress, report = self._hyper, loop.progress, self.report
        if not (loop.validation or loop.order.held_out):
            report.note("with no --validation or --validation-split, the last epoch's model is kept")
        report.say(f"training; the log is written to {self.output.log_path}")
        total = hyper.epochs * loop.order.trained
        with report.progress(total, loop.rows_done, self.meter, self.budget.limit_bytes) as gauge:

            def show(done: int) -> None:
                gauge.stage = f"epoch {progress.epochs + 1}/{hyper.epochs}"
                gauge.show(done)

            for record in loop.run(show):
                gauge.say(describe_epoch(record, hyper.epochs, progress.best_epoch, self._goal.losses))
        if loop.stopped_early:
            stale = counted(progress.stale_epochs, "epochs")
            report.note(f"stopped early: the validation F1 has not risen for {stale}")
        summary = {"version": _VERSION, "model": self._method.name, **asdict(hyper), "task": self._goal.name}
        summary |= {"labels": data.labels}
        summary |= {"epochs_run": progress.epochs, "best_epoch": progress.best_epoch}
        if loop.validation or loop.order.held_out:
            summary["validation_f1"] = progress.best_f1
        if test := data.corpora.get("test"):
            summary["test"] = loop.score(test)
            report.say(describe_test(summary["test"], progress.best_epoch))
        return summary

    def _fill(self, weights: Path, summary: dict[str, Any], folder: Path) -> None:
        self._method.export(weights, folder)
        (folder / SUMMARY).write_text(json.dumps(summary, indent=1) + "\n")
        if self._draws:
            title = f"{Path(self._method.name).name}, {self._hyper.method}"
            draw(
                folder / CURVE,
                title,
                folder / LOG,
                summary["best_epoch"],
                summary.get("test"),
                self._goal.losses,
            )

    def _make_order(self, data: Data) -> BatchOrder:
        hyper, rows, name = self._hyper, data.training.whole.rows, self._goal.rows
        held_out = round(rows * (hyper.validation_split or 0))
        if hyper.validation_split and not 0 < held_out < rows:
            raise InputError(
                f"--validation-split {hyper.validation_split:g} of {counted(rows, name)} leaves none for "
                f"{'training' if held_out else 'validation'}: give more {name}, or another share"
            )
        return BatchOrder(rows, held_out, hyper.batch_size, hyper.seed)

    def _around(self, data: Data) -> Footprint:
        buffers = max(source.buffer_bytes for source in data.sources.values()) + self.output.buffer_bytes
        held = {
            "Python and libraries": self.own_start_bytes + _SLACK_BYTES,
            "file buffers": buffers,
            "labels": len(data.training.labels) * _LABEL_BYTES,
            "talking to other ranks": self.group.buffer_bytes,
        }
        phases = {
            "reading": {"room for one row of --max-row-bytes": PEAK_FACTOR * data.reading.max_row_bytes},
            TRAINING_PHASE: {self._goal.rows: PEAK_FACTOR * data.row_bytes + 2 * MIB},
            "drawing": {"drawing the learning curve": DRAWING_BYTES * self._draws},
        }
        return Footprint(held, phases)

    def _identify(self, data: Data) -> dict[str, Any] | None:
        """All that the weights depend on. The budget, threads, ranks and cache are not part of it."""
        if (inputs := data.identity()) is None:
            return None
        model = {"model": self._method.identity(), "rules": sorted(self._method.rules)}
        reading = sorted({rule for source in data.sources.values() for rule in source.rules})
        return {**inputs, **model, "options": self._options(data), READING: reading}

    def _options(self, data: Data) -> dict[str, Any]:
        options = asdict(self._hyper) | {name: getattr(self.options, name) for name in _OPTIONS}
        # Only where they are given, so that a job which an earlier release began is still the same job.
        options |= {
            name: value
            for name in sorted(_LATER_OPTIONS)
            if (value := getattr(self.options, name)) is not None
        }
        options |= {"task": self._goal.name} if self._goal.name != "ner" else {}
        reading = ("limit", "shard", "max_row_bytes", "delimiter", "escape_char", "column_names")
        return options | {name: getattr(data.reading, name) for name in reading}

    def _check_agreement(self, data: Data) -> None:
        """The rows are compared as they are read."""
        if self.group.size > 1:
            options = self._options(data) | {"dry_run": self.options.dry_run}
            options |= {role: role in data.sources for role in ("validation", "test")}
            self.require_same({"model": self._method.contents(), "options": options})

    def _earlier_details(self) -> dict[str, Any]:
        summary = self.output.earlier_summary()
        return {
            "task": self._goal.name,
            "method": self._hyper.method,
            "resumed_rows": self.tally["rows"],
            **_outcome(summary),
        }

    def _check_places(self) -> None:
        target, cache = Path(self._target).resolve(), self._method.cache
        for name, path in (("the model", Path(self.options.model).expanduser()), ("the cache", cache)):
            if (
                path
                and path.resolve().is_relative_to(target)
                and (path == cache or path.exists() or is_url(path))
            ):
                raise InputError(f"writing {self._target} would replace {name}, {path}: name another output")


def _outcome(summary: dict[str, Any]) -> dict[str, Any]:
    known = {name: summary[name] for name in ("epochs_run", "best_epoch", "validation_f1") if name in summary}
    test = summary.get("test", {})
    return known | {f"test_{name}": test[name] for name in ("f1", "accuracy", "exact_match") if name in test}
