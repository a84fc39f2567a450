"""A table's series as a model would get them, with no model."""

from contextlib import closing

from memfit import InputError
from memfit.forecast.series.columns import ColumnChoice
from memfit.forecast.series.gather import Gatherer
from memfit.forecast.series.histories import Histories
from memfit.forecast.series.store import PointStore
from memfit.tables.open import open_source
from memfit.tables.rows import BadRow, ReadOptions


def read_series(folder, table, horizon=3, context=512, name="in.csv", skip=False, **named):
    """`table` is a file's text, or any input, or a list of inputs."""
    if isinstance(table, str):
        (folder / name).write_text(table, encoding="utf-8")
        table = folder / name
    inputs, options = table if isinstance(table, list) else [table], ReadOptions((), skip_bad_rows=skip)
    with closing(open_source(inputs, options)) as source, closing(PointStore(folder)) as store:
        findings = Gatherer(ColumnChoice(**named), store, skip).gather(
            source.read_blocks(), source.has_semicolons
        )
        found = list(Histories(store, findings, context, horizon).each((0, 1)))
    for bad in found:
        if isinstance(bad, BadRow):
            raise InputError(f"{bad.place}: {bad.reason}")
    return {one.name: one for one in found}


def timed(times, heading="time"):
    return f"{heading};v\n" + "".join(f"{time};{at}\n" for at, time in enumerate(times))
