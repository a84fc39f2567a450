"""What a forecast would take in disk and time, judged from the first rows of its input."""

from itertools import islice, pairwise
from typing import Any, Final, NamedTuple

from memfit.forecast.models.footprint import Costs
from memfit.forecast.request import ForecastRequest
from memfit.forecast.series.columns import ColumnChoice, find_columns
from memfit.forecast.series.covariates import record_bytes
from memfit.forecast.series.store import POINT
from memfit.memory.limits import usable_cores
from memfit.runtime.kernels import flops_a_second
from memfit.runtime.runner import Layout
from memfit.tables.blocks import block_of
from memfit.tables.open import Source
from memfit.tables.output import Output
from memfit.tables.rows import Row

_SAMPLE_ROWS: Final = 50_000
_NUMBER_BYTES, _OTHER_BYTES = 20, 60  # of a row as JSON
_READING_SECONDS, _WRITING_SECONDS = 4e-6, 1e-5  # for a point, and for a row


class Shape(NamedTuple):
    series: int
    points: int  # in each
    name_bytes: int  # of the longest name


def sample_shape(named: ColumnChoice, source: Source, max_row_bytes: int) -> Shape | None:
    """A stream is left unread, so nothing is known of it."""
    if not (total := source.estimate_rows()):
        return None
    rows = (row for row in source.read() if isinstance(row, Row))
    if (first := next(rows, None)) is None:
        return None
    columns = find_columns(named, block_of([first]))
    if columns.id is None:
        names = columns.series_among(first.cells)
        return Shape(len(names), total, max(len(name.encode(errors="replace")) for name in names))
    ids, name_bytes = [], 0
    for row in islice(rows, _SAMPLE_ROWS):
        ids.append(hash(name := str(row.cells.get(columns.id))))
        name_bytes = max(name_bytes, len(name.encode(errors="replace")))
    runs, series = 1 + sum(one != other for one, other in pairwise(ids)), max(1, len(set(ids)))
    if runs == series:  # each series comes whole, so new ones keep coming
        series = max(1, round(series * total / (len(ids) + 1)))
    return Shape(series, -(-total // series), name_bytes)


def output_bytes(shape: Shape, request: ForecastRequest, output: Output, shards: int, cutoffs: int) -> int:
    cell_bytes = _OTHER_BYTES * (2 if cutoffs else 1) + shape.name_bytes + _NUMBER_BYTES * len(request.levels)
    rows = -(-shape.series // shards) * max(1, cutoffs) * request.horizon
    return output.disk_bytes(rows, cell_bytes, _NUMBER_BYTES)


def estimate_work(
    costs: Costs, layout: Layout, shape: Shape, output: Output, shards: int, cutoffs: int, covariates: int
) -> dict[str, Any]:
    """More keys for the plan."""
    series, points, _ = shape
    request, model, own = costs.request, costs.model, -(-series // shards)
    forecasts = own * max(1, cutoffs)
    flops = (
        forecasts
        * costs.members
        / costs.targets
        * model.token_flops
        * model.traits.work_tokens(min(points, costs.context), request.horizon)
    )
    cores = costs.speed(layout) * min(
        1, min(usable_cores(), forecasts if costs.members == 1 else layout.threads) / layout.threads
    )
    seconds = flops / (cores * flops_a_second()) + series * points * (1 + covariates) * _READING_SECONDS
    return {
        "estimated_rows": forecasts * request.horizon,
        "time_summary": f" for about {own:,} series" + f", from {cutoffs:,} cutoffs each" * (cutoffs > 1),
        "estimated_seconds": round(seconds + forecasts * request.horizon * _WRITING_SECONDS, 1),
        "disk_bytes": output_bytes(shape, request, output, shards, cutoffs)
        + series * points * (2 * POINT.itemsize + record_bytes(covariates)),
    }
