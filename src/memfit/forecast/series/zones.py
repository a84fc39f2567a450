"""The time zone behind a series' UTC offsets, so that its future changes its clocks too."""

import zoneinfo
from collections.abc import Iterator
from contextlib import suppress
from datetime import UTC, timedelta, timezone, tzinfo
from functools import lru_cache
from typing import Final

import numpy as np

from memfit.forecast.series.axis import Ticks
from memfit.forecast.series.times import EPOCH, MICRO

_MOST_PROBES: Final = 64
_MOST_REMEMBERED: Final = 256
# Tried first: many zones share each of their rules, and some of those have since left them.
_USUAL: Final = (
    *(f"Europe/{city}" for city in ("Berlin", "London", "Helsinki")),
    *(f"America/{city}" for city in ("New_York", "Chicago", "Denver", "Los_Angeles", "Halifax", "Anchorage")),
    *("Australia/Sydney", "Australia/Adelaide", "Pacific/Auckland"),
)


def offsets_at(zone: tzinfo, ticks: Ticks, on_wall: bool = False) -> Ticks:
    return np.array([_offset(zone, tick, on_wall) for tick in ticks.tolist()], np.int64)


def find_zone(named: str | None, instants: Ticks, offsets: Ticks, notes: list[str]) -> tzinfo:
    """The input's own; else one that changed its clocks when these did; else the last offset."""
    zone = _load(named) if named else None
    if not zone and len(changes := np.flatnonzero(np.diff(offsets))[-_MOST_PROBES // 2 :]):
        probes = np.concatenate([changes, changes + 1, [len(offsets) - 1]])
        zone = _search(np.stack([instants[probes], offsets[probes]], axis=1).tobytes())
        note = f"the UTC offsets change as in {zone}, so future times follow that zone"
        if zone is None:
            note = "the UTC offsets change as in no known time zone, so future times keep the last one"
        if note not in notes:
            notes.append(note)
    return zone or timezone(int(offsets[-1]) * MICRO)


def _offset(zone: tzinfo, tick: int, on_wall: bool = False) -> int:
    when = EPOCH + tick * MICRO
    local = when.replace(tzinfo=zone) if on_wall else when.replace(tzinfo=UTC).astimezone(zone)
    return (local.utcoffset() or timedelta()) // MICRO


@lru_cache(_MOST_REMEMBERED)
def _search(probes: bytes) -> tzinfo | None:
    """`probes` are pairs of an instant and its offset."""
    pairs = np.frombuffer(probes, np.int64).reshape(-1, 2).tolist()
    zones = filter(None, map(_load, _names()))
    return next((zone for zone in zones if all(_offset(zone, at) == offset for at, offset in pairs)), None)


def _names() -> Iterator[str]:
    yield from _USUAL
    yield from sorted(name for name in zoneinfo.available_timezones() if "/" in name)


def _load(name: str) -> tzinfo | None:
    with suppress(ValueError, KeyError, OSError):
        return zoneinfo.ZoneInfo(name)
    return None
