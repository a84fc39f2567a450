"""`train` on a DataFrame: the driver's half."""

import json
import os
import shutil
import tempfile
from collections.abc import Iterable
from contextlib import ExitStack, closing
from functools import partial, reduce
from pathlib import Path
from typing import Any

from pyspark.sql import DataFrame, Row, functions

from memfit.errors import InputError
from memfit.job.children import Json, plain_option, raise_first_cause
from memfit.job.job import save_receipt
from memfit.job.report import Report, describe_dry_run
from memfit.memory.receipt import Receipt
from memfit.memory.sizes import parse_size
from memfit.spark.barrier import MODEL, OUTCOME, ROLES, SCHEMA, Destination, Stage, train_partition
from memfit.spark.columns import Frame, place_name
from memfit.spark.keywords import keywords_of, refuse_unknown
from memfit.spark.session import bound_batches, executors_of, map_batches, needing_memfit, session_of
from memfit.spark.shipping import address_of, is_url, local_path
from memfit.spark.slots import count_tasks
from memfit.tables.options import FormatOptions
from memfit.train.distributed.process_group import ALONE
from memfit.train.goals import GOALS
from memfit.train.goals.goal import TRAINING, Goal
from memfit.train.options import TrainOptions
from memfit.train.output import ModelOutput

_OF_FILES = set(keywords_of(FormatOptions)) - {"max_row_bytes", "skip_bad_rows"}
KEYWORDS = keywords_of(TrainOptions, without=_OF_FILES)
_DRIVERS = ("model", "inputs", "workers", "validation", "test", "receipt")
_OF_WORDS = ("word_column", "tag_column")  # a task is sent those columns as tokens and tags
_TEXTS = ("query", "text", "question", "context")
_FEW_ROWS = 8  # of a batch, for each task


def train(
    df: DataFrame, model: str | os.PathLike[str], output: str | os.PathLike[str], **options: Any
) -> Receipt:
    """Train a model on the executors, into the driver's folder `output`.

    `options` are those of `memfit.train`. `validation` and `test` are DataFrames, `workers` counts the tasks
    (by default one for each slot), and the budget is each task's. Words and tags are arrays of strings, or of
    Spark NLP annotations.
    """
    spark, target = session_of(df), _target(output)
    refuse_unknown(options, KEYWORDS, "memfit.spark.train")
    chosen = TrainOptions.parse({**options, "model": model, "inputs": df, "output": target}).settled()
    goal = GOALS[str(chosen.task)](chosen, ALONE)
    if chosen.budget is not None:
        parse_size(chosen.budget, "--budget", percent_of=100)
    frames: dict[str, Any] = {role: given for role in ROLES if (given := getattr(chosen, role)) is not None}
    lines, have_words = zip(*(_lines(frame, role, goal) for role, frame in frames.items()), strict=True)
    if any(have_words) and not all(have_words) and chosen.tag_column is not None:
        raise InputError(
            "tag_column names tags in one DataFrame and spans in another: use the same form in both"
        )
    rows = reduce(DataFrame.union, lines)
    report, batch_size = Report(chosen.quiet), chosen.hyperparameters.batch_size
    report.rows = goal.rows
    tasks = count_tasks(spark, chosen.workers, batch_size)
    if tasks > 1 and batch_size < _FEW_ROWS * tasks:
        report.note(
            f"{tasks} tasks share each batch of {batch_size} {goal.rows}: a larger batch_size is faster"
        )
    # A row's place follows from its text alone, so the same rows give the same model, however they
    # were partitioned; and a job that runs again finds its checkpoint and its vectors.
    rows = rows.repartition(tasks, "key").sortWithinPartitions("role", "key", "line")
    rows = rows.select("role", rows.line.cast("binary"))

    with ExitStack() as stack:
        folder = stack.enter_context(closing(ModelOutput(target)))
        address, name = address_of(spark, model, subfolder=chosen.subfolder), os.fsdecode(model)
        stage = Stage(
            address,
            _sendable(chosen, _OF_WORDS if any(have_words) else ()),
            tuple(frames),
            executors_of(spark),
            bound_batches(spark) + chosen.max_row_bytes,
            _destination(folder, target, chosen.overwrite, stack),
            (name.rstrip("/") if is_url(name) else str(local_path(name))) if address.shipped else None,
        )
        report.say(f"training in {tasks} task{'s' * (tasks > 1)}; the first prints to its executor's stderr")
        # The shuffle lets Spark run the stage again if an executor is lost, and us take its rows in pieces.
        ends = map_batches(rows, partial(train_partition, stage), SCHEMA, barrier=True).repartition(
            "name", "at"
        )
        arrived = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix=".memfit", dir=folder.folder)))
        with needing_memfit():
            outcomes = _receive(ends.toLocalIterator(), arrived)
        receipt = _conclude(outcomes, chosen.receipt)
        if (arrived / MODEL).exists():
            _publish(arrived, folder, chosen.overwrite)
    if chosen.dry_run:
        report.say(describe_dry_run(receipt))
    elif "summary" in receipt.plan:
        report.receipt(receipt, os.fspath(output))
    else:
        report.say(f"{output} is up to date; overwrite=True makes it again")
    return receipt


def _target(output: object) -> str:
    if not isinstance(output, str | os.PathLike) or not (name := os.fsdecode(output)) or is_url(name):
        raise InputError(
            f"the output must be a folder on the driver, not {output!r}: a NerTaggerModel's `save` then "
            "copies it to any of Spark's file systems"
        )
    return str(local_path(name))


def _lines(df: DataFrame, role: str, goal: Goal) -> tuple[DataFrame, bool]:
    """As JSON lines, which a task can put on its disk unread; and whether they have words."""
    name = "the DataFrame" if role == "inputs" else f"the {role} DataFrame"
    session_of(df, role)
    frame = Frame(df, name)
    places = frame.find(goal.reading(TRAINING).wanted)
    if has_words := "tokens" in places:
        columns = [frame.words(places[part], part).alias(part) for part in ("tokens", "tags")]
        texts = columns[:1]
    else:
        found = {
            part: frame.text(place) if part in _TEXTS else functions.col(place_name(place))
            for part, place in places.items()
        }
        columns = [column.alias(frame.names[places[part]]) for part, column in found.items()]
        texts = [found[part] for part in _TEXTS if part in found]
    line = functions.to_json(functions.struct(*columns), {"ignoreNullFields": "false"})
    key, number = functions.xxhash64(*texts), functions.lit(ROLES.index(role))
    return frame.df.select(number.alias("role"), key.alias("key"), line.alias("line")), has_words


def _sendable(options: TrainOptions, without: Iterable[str]) -> Json:
    sent = {name: value for name, value in vars(options).items() if name not in (*_DRIVERS, *without)}
    found: Json = json.loads(json.dumps(sent, default=plain_option))
    return found


def _destination(folder: ModelOutput, target: str, overwrite: bool, stack: ExitStack) -> Destination:
    try:
        sign = stack.enter_context(tempfile.NamedTemporaryFile(prefix=".memfit", dir=folder.folder))  # noqa: SIM115
    except OSError as error:
        raise InputError(f"cannot write {target}: {error.strerror}") from None
    try:
        folder.check(None, overwrite, [])
    except InputError as error:
        return Destination(target, sign.name, str(error))
    return Destination(target, sign.name, None)


def _receive(rows: Iterable[Row], folder: Path) -> list[Json]:
    """Each task's outcome, in order. Pieces of files are put in their places."""
    outcomes = {}
    for row in rows:
        if row.name == OUTCOME:
            outcomes[row.at] = json.loads(row.data)
            continue
        (path := folder / row.name).parent.mkdir(parents=True, exist_ok=True)
        path.touch()
        with path.open("r+b") as file:
            file.seek(row.at)
            file.write(row.data)
    return [outcomes[rank] for rank in sorted(outcomes)]


def _conclude(outcomes: list[Json], path: str | os.PathLike[str] | None) -> Receipt:
    if not outcomes:  # Spark runs no task on what it knows to be empty
        raise InputError("the DataFrame has no rows")
    receipt = Receipt(**outcomes[0]["receipt"]) if "receipt" in outcomes[0] else None
    if receipt and path is not None:
        save_receipt(receipt, Path(path))
    raise_first_cause(outcomes)
    assert receipt
    return receipt


def _publish(arrived: Path, folder: ModelOutput, overwrite: bool) -> None:
    def fill(staged: Path) -> None:
        for entry in (arrived / MODEL).iterdir():
            os.replace(entry, staged / entry.name)

    folder.start(None, {}, overwrite)
    folder.publish({}, fill)
    if (rejected := arrived / f"{MODEL}.rejected").exists():
        shutil.move(rejected, folder.rejected_path)
