"""What a forecast would take in disk and time, judged from the first rows of its input."""

from itertools import islice, pairwise
from typing import Any, Final

from memfit.backends.encoder.speed import flops_a_second
from memfit.backends.forecasters.costs import Costs, Layout
from memfit.files.rows import Row, Source
from memfit.files.writers import Output
from memfit.memory.limits import usable_cores
from memfit.series.columns import Named, find_columns
from memfit.series.store import POINT

_SAMPLE_ROWS: Final = 50_000
_NUMBER_BYTES, _OTHER_BYTES = 20, 60  # of a row as JSON
_READING_SECONDS, _WRITING_SECONDS = 4e-6, 1e-5  # for a point, and for a row


def estimate_work(
    costs: Costs,
    layout: Layout,
    named: Named,
    source: Source,
    output: Output,
    max_row_bytes: int,
    shards: int,
) -> dict[str, Any]:
    """More keys for the plan. A stream is left unread, so nothing is known of it."""
    if not (total := source.estimate_rows()):
        return {}
    rows = (row for row in source.read(max_row_bytes) if isinstance(row, Row))
    if (first := next(rows, None)) is None:
        return {}
    columns = find_columns(named, first)
    series, points = len(columns.series_among(first.cells)), total
    if columns.id is not None:
        ids = [hash(str(row.cells.get(columns.id))) for row in islice(rows, _SAMPLE_ROWS)] or [0]
        runs = 1 + sum(one != other for one, other in pairwise(ids))
        series = len(set(ids))
        if runs == series:  # each series comes whole, so new ones keep coming
            series = max(1, round(series * total / (len(ids) + 1)))
        points = -(-total // series)
    ask, model, own = costs.ask, costs.model, -(-series // shards)
    flops = own * model.token_flops * model.traits.work_tokens(min(points, costs.context), ask.horizon)
    cores = layout.speed * min(1, min(usable_cores(), own) / layout.threads)
    seconds = flops / (cores * flops_a_second()) + series * points * _READING_SECONDS
    written = output.disk_bytes(
        own * ask.horizon, _OTHER_BYTES + _NUMBER_BYTES * len(ask.levels), _NUMBER_BYTES
    )
    return {
        "estimated_rows": own * ask.horizon,
        "estimated_seconds": round(seconds + own * ask.horizon * _WRITING_SECONDS, 1),
        "disk_bytes": written + 2 * series * points * POINT.itemsize,
    }
