"""The receipt: planned against measured memory, and where the time went."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from typing import Any


@dataclass(frozen=True)
class Receipt:
    """What a job planned and, after a real run, what it used. The keys in `plan` and `stages` may change."""

    budget_bytes: int
    smallest_budget_bytes: int
    planned_peak_bytes: int
    plan: dict[str, Any]
    measured_peak_bytes: int | None = None
    rows: int | None = None
    tokens: int | None = None
    seconds: float | None = None
    stages: dict[str, float] | None = None
    counts: dict[str, int] | None = None
    notes: list[str] = field(default_factory=list)
    safe_limit_bytes: int | None = None  # a container's limit under which this plan runs, with no budget
    scores: dict[str, Any] | None = None  # of `forecast --backtest`
    sizing: dict[str, Any] | None = None  # of `serve --dry-run --rate`: the cores for a load, and its latency


def receipt_fields(receipt: Receipt) -> dict[str, Any]:
    """The receipt as it is written to a file: what was not measured is left out."""
    return {name: value for name, value in asdict(receipt).items() if value is not None}


class Stopwatch:
    """Shares the wall time of one thread among named stages, so that they add up to the whole."""

    def __init__(self, first_stage: str) -> None:
        self._stages: dict[str, float] = {}
        self._current = first_stage
        self._since = time.perf_counter()

    def switch(self, stage: str) -> str:
        """Charge the time so far to the current stage, which is returned, and begin `stage`."""
        now, ended = time.perf_counter(), self._current
        self._stages[ended] = self._stages.get(ended, 0.0) + now - self._since
        self._current, self._since = stage, now
        return ended

    @contextmanager
    def stage(self, stage: str) -> Iterator[None]:
        outer = self.switch(stage)
        try:
            yield
        finally:
            self.switch(outer)

    def stages(self) -> dict[str, float]:
        self.switch(self._current)
        return {name: round(seconds, 4) for name, seconds in self._stages.items()}
