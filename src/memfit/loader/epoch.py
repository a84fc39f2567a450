"""One pass over the data: what the background thread runs."""

import itertools
from collections.abc import Generator, Iterator

from memfit.loader.buffers import Pool
from memfit.loader.footprint import SPARE_BATCHES, Way, batch_bytes
from memfit.loader.gather import Gathered, Gatherer
from memfit.loader.order import Order
from memfit.loader.reader import Reader
from memfit.loader.schedule import Schedule, Visit
from memfit.loader.source import Source
from memfit.loader.window import Located, Window


def run_epoch(source: Source, schedule: Schedule, step: int, way: Way) -> Generator[Gathered, None, None]:
    columns = source.store.columns
    pools = {
        name: Pool(batch_bytes(source, column), way.ahead + SPARE_BATCHES)
        for name, column in columns.items()
        if not column.is_text
    }
    try:
        with Reader(source.store) as reader:
            window = Window(reader, source.extents, source.blocks.most_window_rows)
            gatherer = Gatherer(window, columns, source.lead, source.padding, pools)
            visits = schedule.visits(step, source.lengths(reader, schedule.order))
            yield from _batches(window, gatherer, schedule.order, visits)
    finally:
        for pool in pools.values():
            pool.close()


def _batches(window: Window, gatherer: Gatherer, order: Order, visits: Iterator[Visit]) -> Iterator[Gathered]:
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
        stages = look_ahead(upcoming)
        for start, stop in itertools.pairwise(itertools.chain([0], ends)):
            yield gatherer.gather(rows[start:stop], begun)
            begun = None
            next(stages, None)
        if len(rest := rows[ends[-1] if len(ends) else 0 :]):
            begun = gatherer.gather(rest, begun)
