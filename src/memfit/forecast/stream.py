"""A table's forecasts on their way through the model, to the output, the scores and the plot."""

from collections import Counter, deque
from collections.abc import Generator, Iterator
from contextlib import closing
from typing import NamedTuple

import numpy as np

from memfit.forecast import plot
from memfit.forecast.cases import Cases
from memfit.forecast.models.forecaster import Doubles
from memfit.forecast.models.groups import JointSeries
from memfit.forecast.models.runner import ForecastRunner
from memfit.forecast.series.future import Future
from memfit.forecast.series.histories import Outcome, Series


class ForecastLabel(NamedTuple):
    """What is kept of a forecast while the model runs."""

    number: int
    name: str
    future: Future | None
    outcome: Outcome | None
    counts: Counter[str]
    shown: Series | None  # if the plot has it


class ForecastStream:
    def __init__(self, cases: Cases, cutoffs: int, plots: bool) -> None:
        self._cases, self._cutoffs, self._plots = cases, cutoffs, plots
        self.panels: dict[int, list[tuple[Series, Doubles]]] = {}  # by series

    def run(self, runner: ForecastRunner, done: int) -> Generator[tuple[ForecastLabel, Doubles], None, None]:
        """The forecasts after the first `done`. Earlier ones are made again if the plot shows them."""
        cases, request = self._cases, runner.costs.request
        labelled = self._labelled(done, runner.costs.model.traits.patch)
        with closing(runner.run(labelled, request, max(1, cases.total - done))) as found:
            for labels, results in found:
                for result in results.reshape(len(labels), -1, request.horizon):
                    label = labels.popleft()  # it grows as it is written
                    if label.shown:
                        panel = self.panels.setdefault(cases.place(label.number)[0], [])
                        panel.append((label.shown, result.copy()))
                    if label.number >= done:
                        yield label, result

    def _is_shown(self, number: int) -> bool:
        series, cutoff = self._cases.place(number)
        return self._plots and series < plot.PANELS and cutoff >= self._cutoffs - plot.CUTOFFS

    def _labelled(
        self, done: int, patch: int
    ) -> Iterator[tuple[deque[ForecastLabel], Doubles | JointSeries]]:
        for several, given in self._cases.each(lambda number: number >= done or self._is_shown(number)):
            labels = deque[ForecastLabel]()
            histories = given.histories if isinstance(given, JointSeries) else [given]
            tokens = sum(-(-len(history) // patch) for history in histories)
            for number, one in several:
                gaps = int(np.isnan(one.history).sum())
                counts = Counter(truncated=int(one.is_cut), gaps=gaps, tokens=0 if labels else tokens)
                shown = one if self._is_shown(number) else None
                labels.append(ForecastLabel(number, one.name, one.future, one.outcome, counts, shown))
            several.clear()
            yield labels, given
