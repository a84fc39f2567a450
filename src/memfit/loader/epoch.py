"""One pass over the data: what the background thread runs."""

import itertools
from collections.abc import Generator, Iterator

from memfit.loader.buffers import BufferPool
from memfit.loader.footprint import SPARE_BATCHES, LoaderWay, batch_bytes
from memfit.loader.gather import Collator, Gathered
from memfit.loader.order import EpochOrder
from memfit.loader.reader import RangeReader
from memfit.loader.schedule import Schedule, Visit
from memfit.loader.source import LoaderData
from memfit.loader.window import Located, ShuffleBuffer


def run_epoch(
    source: LoaderData, schedule: Schedule, step: int, way: LoaderWay
) -> Generator[Gathered, None, None]:
    columns = source.store.columns
    pools = {
        name: BufferPool(batch_bytes(source, column), way.ahead + SPARE_BATCHES)
        for name, column in columns.items()
        if not column.is_text
    }
    try:
        with RangeReader(source.store) as reader:
            window = ShuffleBuffer(reader, source.extents, source.blocks.most_window_rows)
            gatherer = Collator(window, columns, source.lead, source.padding, pools)
            visits = schedule.visits(step, source.lengths(reader, schedule.order))
            yield from _batches(window, gatherer, schedule.order, visits)
    finally:
        for pool in pools.values():
            pool.close()


def _batches(
    window: ShuffleBuffer, gatherer: Collator, order: EpochOrder, visits: Iterator[Visit]
) -> Iterator[Gathered]:
    def look_ahead(found: list[tuple[Visit, Located]]) -> Iterator[None]:
        """Locates the next window, a stage after each batch of this one."""
        if visit := next(visits, None):
            found.append((visit, Located()))
            yield from window.locate(*order.ranges(visit.window), found[0][1])

    upcoming: list[tuple[Visit, Located]] = []
    stages = look_ahead(upcoming)
    begun: Gathered | None = None  # a batch whose first rows were in earlier windows
    while True:
        for _ in stages:
            pass
        if not upcoming:
            return
        (_, rows, ends), located = upcoming.pop()
        window.load(located)
        gatherer.enter_window()
        stages = look_ahead(upcoming)
        for start, stop in itertools.pairwise(itertools.chain([0], ends)):
            yield gatherer.gather(rows[start:stop], begun)
            begun = None
            next(stages, None)
        if len(rest := rows[ends[-1] if len(ends) else 0 :]):
            begun = gatherer.gather(rest, begun)
