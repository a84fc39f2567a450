"""`evaluate`: how near a model's results come to what people marked, in memory that does not grow."""

from contextlib import ExitStack, closing
from dataclasses import replace
from typing import Any

from memfit.errors import InputError, spelled
from memfit.predict.choice import find_task
from memfit.predict.dry_run import estimate_work
from memfit.predict.options import LoadOptions
from memfit.predict.pipeline import RowResult
from memfit.predict.task_job import TaskJob
from memfit.predict.tasks.task import Task
from memfit.tables.open import open_source
from memfit.tables.options import input_list
from memfit.tables.rejections import Rejections
from memfit.tables.rows import BadRow
from memfit.train.options import EvaluateOptions
from memfit.train.scorers import SCORERS
from memfit.train.scorers.scorer import Scorer


def run_evaluate(options: EvaluateOptions, *, whole_process: bool) -> dict[str, Any]:
    """The scores, which a dry run leaves empty."""
    with ExitStack() as stack:
        return _Evaluation(options, whole_process, stack).run()


def _make_scorer(task: Task, options: EvaluateOptions) -> Scorer:
    if (scorer := SCORERS.get(task.name)) is None:
        fix = "give --task classify to score its classes, or " * (task.head == "classify")
        raise InputError(
            f"{task.model.name} is not a tagger, a classifier or a model that answers questions (its task is "
            f"{task.name}): {fix}name one of those, such as a folder that `memfit train` wrote"
        )
    for flag in (flag for other in SCORERS.values() for flag in other.flags if flag not in scorer.flags):
        if getattr(options, flag) is not None:
            raise InputError(f"{spelled(flag)} does not apply to the task {task.name}: leave it out")
    return scorer(task, options)


class _Evaluation(TaskJob):
    def __init__(self, options: EvaluateOptions, whole_process: bool, stack: ExitStack) -> None:
        super().__init__(options, whole_process)
        # To `predict`, labels would ask for zero-shot.
        self.task, self.backend = find_task(replace(options.part(LoadOptions), labels=None))
        self._scorer, self._rejections = _make_scorer(self.task, options), Rejections()
        self.source = open_source(input_list(options.inputs), self._scorer.reading, one_split=True)
        stack.callback(self.source.close)

    def run(self) -> dict[str, Any]:
        scorer, source = self._scorer, self.source
        self.begin(inputs=source.paths)
        self.scan_input()
        own = {"labels": scorer.held_bytes} if scorer.held_bytes else {}
        receipt = self.plan_task(scorer.reading.max_row_bytes, own, {})
        self.report.note(*source.notes)
        if self.options.dry_run:
            receipt.plan.update(estimate_work(self.ways, self.chosen.way, source, None))
            self.end_dry_run(receipt)
            return {}

        with closing(self.waves(scorer.rows(source), 0, receipt)) as waves:
            for wave in waves:
                self._count(wave)
        self._rejections.refuse_if_most(self.tally["rejected"], self.tally["rows"])
        if not self.tally["tokens"]:
            why = "; ".join(scorer.notes()[:1] if scorer.counts else ()) or "name a file that has some"
            raise InputError(f"the input has no {scorer.unit} to score: {why}")
        scores = scorer.finish()
        self.tally.update(scorer.counts)
        self.report.note(*source.notes, *scorer.notes())
        self.report.receipt(self.save(self.measured(receipt)), f"scored {scorer.subject}")
        return scores

    def _count(self, wave: list[RowResult]) -> None:
        for finished in wave:
            row = finished.row
            if isinstance(row, BadRow):
                if not self._scorer.reading.skip_bad_rows:
                    raise row.error()
                self.report.say(f"left out {row.place}: {row.reason}")
                self._rejections.add(row)
                self.tally["rejected"] += 1
                continue
            self._scorer.add(row, finished.result)
            self.tally.update(
                rows=1, tokens=finished.tokens, truncated=finished.truncated, replaced=row.replaced
            )
