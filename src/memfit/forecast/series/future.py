"""The times of a forecast, as cells of an output."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from memfit.forecast.series.axis import Axis, Ticks
from memfit.forecast.series.times import DAY, MICROS
from memfit.tables.kinds import FLOAT, INT64, STRING


@dataclass(frozen=True)
class Future:
    axis: Axis
    wall: Ticks
    offsets: Ticks

    @cached_property
    def spelled(self) -> list[Any]:
        """Numbers, or ISO 8601."""
        kind, wall = self.axis.kind, self.wall
        if kind in ("whole", "decimal"):
            return list((wall if kind == "whole" else wall / MICROS).tolist())
        unit = "D" if kind == "date" else "us" if (wall % MICROS).any() else "s"
        texts: list[str] = np.datetime_as_string(wall.astype("M8[us]"), unit).tolist()  # type: ignore[call-overload]
        if kind != "instant":
            return texts
        minutes = (self.offsets // (60 * MICROS)).tolist()
        return [
            f"{text}{'-' if east < 0 else '+'}{abs(east) // 60:02d}:{abs(east) % 60:02d}"
            for text, east in zip(texts, minutes, strict=True)
        ]

    @cached_property
    def typed(self) -> list[Any]:
        """For a column of `column_type`."""
        from memfit.tables.formats.arrow.cells import Clock, Moment

        if self.axis.kind in ("whole", "decimal"):
            return self.spelled
        if self.axis.kind == "date":
            return [Moment(day, Clock("date", "D")) for day in (self.wall // DAY).tolist()]
        clock = Clock("timestamp", "us", _zone(self.axis))
        return [Moment(tick, clock) for tick in (self.wall - self.offsets).tolist()]


def column_type(axis: Axis, typed: bool) -> Any:
    if axis.kind in ("none", "whole", "decimal"):
        return FLOAT if axis.kind == "decimal" else INT64
    if not typed:
        return STRING
    import pyarrow as pa

    return pa.date32() if axis.kind == "date" else pa.timestamp("us", _zone(axis))


def _zone(axis: Axis) -> str | None:
    return axis.zone or "UTC" if axis.kind == "instant" else None
