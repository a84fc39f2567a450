"""A table's series as a model would get them, with no model."""

from contextlib import closing

from memfit.forecast.cases import Cases, Grouping
from memfit.forecast.series.columns import ColumnChoice
from memfit.forecast.series.gather import Gatherer
from memfit.forecast.series.histories import Histories
from memfit.forecast.series.store import PointStore
from memfit.tables.open import open_source
from memfit.tables.rows import ReadOptions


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
        cases = Cases(
            store, findings, Histories(store, findings, context, horizon), Grouping(), (0, 1), False
        )
        return {one.name: one for labelled, _ in cases.each(lambda _: True) for _, one in labelled}


def timed(times, heading="time"):
    return f"{heading};v\n" + "".join(f"{time};{at}\n" for at, time in enumerate(times))
