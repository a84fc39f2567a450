"""A request to a forecaster: its parameters, and its rows as packed doubles."""

import math
from array import array
from typing import Any, Final

from memfit.errors import InputError
from memfit.forecast.request import LARGEST_VALUE
from memfit.serve.config import ServeOptions, as_keys
from memfit.serve.http.bodies import check_count
from memfit.serve.server.profile import Forecasting
from memfit.serve.server.refusals import Refusal

_POINT_KINDS: Final = {int, float, type(None)}


def settle_options(given: dict[str, Any], forecasting: Forecasting) -> dict[str, Any]:
    """All three, so that requests that mean the same can share a pass."""
    horizon, most = given.get("horizon", forecasting.horizon), forecasting.max_horizon
    if horizon is None:
        raise Refusal('the horizon is missing: add "parameters": {"horizon": 24}')
    if not 1 <= horizon <= most:
        raise Refusal(f"horizon must be from 1 to {most:,}, which is the server's max_horizon")
    try:
        levels = forecasting.traits.levels(given.get("quantiles", forecasting.levels))
    except InputError as error:
        raise Refusal(as_keys(str(error))) from None
    return {"horizon": horizon, "quantiles": levels, "seed": given.get("seed", forecasting.seed)}


def encode_series(items: list[Any], context: int, settings: ServeOptions) -> list[bytes]:
    """A gap is NaN, and a null row is empty. One point beyond `context` shows that a row was cut."""
    check_count(items, settings)
    rows = []
    for number, item in enumerate(items, 1):
        if item is None:
            rows.append(b"")
            continue
        if not isinstance(item, list) or not set(map(type, item)) <= _POINT_KINDS:
            raise Refusal(f"input {number} must be a list of numbers, with null for a gap")
        points = item[-context - 1 :]
        if all(point is None for point in points[-context:]):
            where = f" among its last {context:,} points" * (len(item) > context)
            raise Refusal(f"input {number} has no numbers{where}")
        if not all(point is None or abs(point) <= LARGEST_VALUE for point in points):
            raise Refusal(f"input {number} has a number that is not finite, or is too large to forecast")
        rows.append(array("d", [math.nan if point is None else point for point in points]).tobytes())
    return rows
