"""The time zone behind a series' UTC offsets, so that its future changes its clocks too."""

import datetime
import zoneinfo
from collections.abc import Iterator
from contextlib import suppress
from typing import Final

import numpy as np

from memfit.forecast.series.axis import Ticks
from memfit.forecast.series.times import MICROS

_EPOCH: Final = datetime.datetime(1970, 1, 1)
_MICRO: Final = datetime.timedelta(microseconds=1)
_MOST_PROBES: Final = 64
_MOST_REMEMBERED: Final = 256
# Tried first: many zones share each of their rules, and some of those have since left them.
_USUAL: Final = (
    *(f"Europe/{city}" for city in ("Berlin", "London", "Helsinki")),
    *(f"America/{city}" for city in ("New_York", "Chicago", "Denver", "Los_Angeles", "Halifax", "Anchorage")),
    *("Australia/Sydney", "Australia/Adelaide", "Pacific/Auckland"),
)


def offsets_at(zone: datetime.tzinfo, ticks: Ticks, on_wall: bool = False) -> Ticks:
    def offset(tick: int) -> int:
        when = _EPOCH + tick * _MICRO
        local = when.replace(tzinfo=zone) if on_wall else when.replace(tzinfo=datetime.UTC).astimezone(zone)
        return (local.utcoffset() or datetime.timedelta()) // _MICRO

    return np.array(list(map(offset, ticks.tolist())), np.int64)


class Zones:
    def __init__(self, named: str | None, notes: list[str]) -> None:
        self._named, self._notes = _load(named) if named else None, notes
        self._found: dict[bytes, datetime.tzinfo | None] = {}

    def of(self, instants: Ticks, offsets: Ticks) -> datetime.tzinfo:
        """The input's own; else one that changed its clocks when these did; else the last offset."""
        if self._named:
            return self._named
        changes = np.flatnonzero(np.diff(offsets))[-_MOST_PROBES // 2 :]
        zone = None
        if len(changes):
            probes = np.concatenate([changes, changes + 1, [len(offsets) - 1]])
            zone = self._search(instants[probes], offsets[probes])
        return zone or datetime.timezone(datetime.timedelta(seconds=int(offsets[-1]) // MICROS))

    def _search(self, instants: Ticks, offsets: Ticks) -> datetime.tzinfo | None:
        key = instants.tobytes() + offsets.tobytes()
        if key not in self._found:
            if len(self._found) >= _MOST_REMEMBERED:
                self._found.clear()
            matches = (zone for zone in _zones() if np.array_equal(offsets_at(zone, instants), offsets))
            self._found[key] = zone = next(matches, None)
            note = f"the UTC offsets change as in {zone}, so future times follow that zone"
            if zone is None:
                note = "the UTC offsets change as in no known time zone, so future times keep the last one"
            if note not in self._notes:
                self._notes.append(note)
        return self._found[key]


def _zones() -> Iterator[datetime.tzinfo]:
    yield from filter(None, map(_load, _USUAL))
    yield from filter(
        None, map(_load, sorted(name for name in zoneinfo.available_timezones() if "/" in name))
    )


def _load(name: str) -> datetime.tzinfo | None:
    with suppress(ValueError, KeyError, OSError):
        return zoneinfo.ZoneInfo(name)
    return None
