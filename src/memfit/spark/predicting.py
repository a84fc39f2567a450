"""`predict` on a DataFrame: the driver's half."""

import os
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from pyspark.sql import DataFrame
from pyspark.sql.types import StructField, StructType

from memfit.errors import InputError
from memfit.predict.options import LoadOptions, PredictOptions
from memfit.spark.columns import Frame, place_name
from memfit.spark.keywords import keywords_of, refuse_unknown
from memfit.spark.session import ask_executor, bound_batches, executors_of, map_batches, session_of
from memfit.spark.shipping import address_of
from memfit.spark.worker import ModelRequest, RowsRead, describe, predict_batches
from memfit.tables.columns import find_kept, listed
from memfit.tables.rows import InputColumn


def predict(
    df: DataFrame,
    model: str | os.PathLike[str],
    *,
    output_column: str | None = None,
    keep_columns: str | Sequence[str] | None = None,
    max_row_bytes: str | int | None = None,
    skip_bad_rows: bool = False,
    **options: Any,
) -> DataFrame:
    """`df` with one more column: `model`'s result for each row, as `memfit predict` gives it.

    `options` are those of `memfit.load`. The budget is each Python worker's, imports included, and by default
    its share of the executor's memory. One task runs at once, to raise `InputError` or `DoesNotFit` here; the
    rows are read when an action asks for them.
    """
    spark = session_of(df)
    refuse_unknown(options, keywords_of(LoadOptions), "memfit.spark.predict")
    own = {"output_column": output_column, "keep_columns": keep_columns, "max_row_bytes": max_row_bytes}
    # An executor finds the model by its address, and the rows come and go through Spark.
    chosen = PredictOptions.parse({**options, **own, "model": "", "inputs": (), "output": ""})
    request = ModelRequest(
        address_of(spark, model, subfolder=chosen.subfolder),
        chosen.part(LoadOptions),
        executors_of(spark),
        bound_batches(spark),
        chosen.max_row_bytes,
    )
    found = ask_executor(spark, partial(describe, request))
    # Every executor takes the same model, whatever its cache calls the latest or its folder holds by then.
    request = replace(request, commit=found["commit"], checksums=found["checksums"])

    frame = Frame(df)
    kept = _kept(frame, chosen.keep_columns)
    result = StructField.fromJson({**found["field"], "name": output_column or found["field"]["name"]})
    if result.name.casefold() in [frame.names[place].casefold() for place in kept]:
        raise InputError(
            f"{frame.name} already has a column named {result.name!r}: give the result another name with "
            "output_column, or leave that column out with keep_columns"
        )
    wanted = [[InputColumn(**column) for column in alternative] for alternative in found["wanted"]]
    sent, places = [frame.df[place_name(place)] for place in kept], {}
    for role, place in frame.find(wanted).items():
        if found["task"] == "ner" and frame.is_list(place):
            role = "tokens"
        column = frame.words(place, role) if role == "tokens" else frame.text(place)
        if place in kept and frame.is_plain(place):
            places[role] = kept.index(place)
        else:
            places[role] = len(sent)
            sent.append(column)
    inputs = frame.df.select(sent).toDF(*map(place_name, range(len(sent))))
    schema = StructType([*(frame.fields[place] for place in kept), result])
    work = partial(predict_batches, request, RowsRead(places, len(kept), skip_bad_rows))
    return map_batches(inputs, work, schema)


def _kept(frame: Frame, names: tuple[str, ...] | None) -> list[int]:
    if names is None:
        return list(range(len(frame.names)))
    found = find_kept(names, frame.names, frame.name)
    if unknown := [name for name in names if name not in found]:
        raise InputError(f"keep_columns names {listed(unknown)}, and the columns are {listed(frame.names)}")
    return [frame.names.index(name) for name in dict.fromkeys(found.values())]
