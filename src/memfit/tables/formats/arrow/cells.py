"""The cells of Arrow inputs that plain Python cannot hold exactly.

Any other is None, a bool, an int, a float, a numpy float32, a `SpelledNumber` (a decimal), a str, bytes,
a numpy array (a list of numbers), a list or a dict.
"""

import datetime
import functools
import zoneinfo
from dataclasses import dataclass
from typing import Any, Final
from weakref import WeakValueDictionary

import numpy as np
import pyarrow as pa

DIGITS: Final = {"s": 0, "ms": 3, "us": 6, "ns": 9}
_DAY_SECONDS: Final = 86_400
_EPOCH: Final = datetime.datetime(1970, 1, 1)


class Level(str):
    """A value of a categorical column, with all its `levels`, whose order means something."""

    levels: "Levels"


class Levels(list[str]):
    """Unlike a list or a tuple, it can be held weakly."""


_LIVING_LEVELS: Final = WeakValueDictionary[tuple[str, ...], Levels]()


@functools.lru_cache(maxsize=16)
def shared_levels(values: tuple[str, ...]) -> tuple[Level, ...]:
    """Every batch brings its own copy of a dictionary, and rows should not keep them all alive."""
    shared = _LIVING_LEVELS.setdefault(values, Levels(values))  # a table may have more columns than the cache
    levels = tuple(map(Level, values))
    for level in levels:
        level.levels = shared
    return levels


@dataclass(frozen=True, slots=True)
class Clock:
    kind: str  # "date", "time", "timestamp" or "duration"
    unit: str  # "D" (days), or one of DIGITS
    zone: str | None = None


@functools.lru_cache(maxsize=64)  # so that rows share it
def clock_of(type: Any) -> Clock:
    if pa.types.is_date(type):
        return Clock("date", "D" if pa.types.is_date32(type) else "ms")
    if pa.types.is_timestamp(type):
        return Clock("timestamp", type.unit, type.tz)
    return Clock("time" if pa.types.is_time(type) else "duration", type.unit)


@dataclass(slots=True)
class Moment:
    """A date, time or duration. `datetime` has no nanoseconds, and pyarrow imports pandas to get them."""

    ticks: int
    clock: Clock

    def ticks_in(self, unit: str | None) -> int:
        """`unit` is its own or a finer one, as where inputs differ."""
        return int(self.ticks * 10 ** (DIGITS[unit] - DIGITS[self.clock.unit])) if unit else self.ticks

    def __sizeof__(self) -> int:
        return object.__sizeof__(self) + 48  # with its ticks

    def __str__(self) -> str:
        """ISO 8601."""
        kind, unit = self.clock.kind, self.clock.unit
        if kind == "date":
            return str(np.datetime64(self.ticks if unit == "D" else self.ticks // (1000 * _DAY_SECONDS), "D"))
        seconds, rest = divmod(abs(self.ticks) if kind == "duration" else self.ticks, 10 ** DIGITS[unit])
        fraction = f".{rest:0{DIGITS[unit]}d}" if rest else ""
        if kind == "duration":
            return f"{'-' if self.ticks < 0 else ''}PT{seconds}{fraction}S"
        if kind == "time":
            return f"{seconds // 3600:02d}:{seconds // 60 % 60:02d}:{seconds % 60:02d}{fraction}"
        try:
            when = _EPOCH + datetime.timedelta(seconds=seconds)
            if self.clock.zone:
                when = when.replace(tzinfo=datetime.UTC).astimezone(_zone(self.clock.zone))
            text = when.isoformat()
            return text[:19] + fraction + text[19:]
        except OverflowError:  # outside the years 1 to 9999
            return f"{np.datetime64(seconds, 's')}{fraction}{'+00:00' if self.clock.zone else ''}"


@functools.lru_cache(maxsize=64)
def _zone(name: str) -> datetime.tzinfo:
    """The zone, or UTC where this machine does not know it: the instant is the same."""
    try:
        if name[0] in "+-":
            offset = datetime.timedelta(hours=int(name[1:3]), minutes=int(name[3:].lstrip(":") or 0))
            return datetime.timezone(-offset if name[0] == "-" else offset)
        return zoneinfo.ZoneInfo(name)
    except (ValueError, KeyError, OSError):
        return datetime.UTC
