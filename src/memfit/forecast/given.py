"""Series that come as Python's values and not as a table: from `memfit.load`, and in a server's requests.

A row is a series, or a mapping with the keys that the makers of Chronos-2 use for one with covariates.
"""

from collections.abc import Mapping
from numbers import Real
from typing import Any, Final, NamedTuple

import numpy as np

from memfit.errors import InputError
from memfit.forecast.categories import by_rank, by_target
from memfit.forecast.models.footprint import Costs
from memfit.forecast.models.forecaster import Doubles
from memfit.forecast.models.groups import UNKNOWN, JointSeries
from memfit.forecast.request import LARGEST_VALUE
from memfit.forecast.series.histories import kept_points
from memfit.tables.columns import listed

_KEYS: Final = ("target", "past_covariates", "future_covariates")


class GivenRow(NamedTuple):
    series: Doubles | JointSeries
    is_nested: bool  # its target is a list of series, and so is its result
    truncated: int
    gaps: int


def read_row(row: Any, place: str, costs: Costs, horizon: int) -> GivenRow:
    parts = row if isinstance(row, Mapping) else {"target": row}
    if "target" not in parts or any(key not in _KEYS for key in parts):
        raise InputError(f"{place} has the keys {listed(list(map(str, parts)))}, and takes {listed(_KEYS)}")
    past, future = (_by_name(parts.get(key), f"{place}: {key}") for key in _KEYS[1:])
    is_nested = isinstance(row, Mapping) and _is_nested(row["target"])
    targets, context = list(row["target"]) if is_nested else [parts["target"]], costs.context
    if others := len(targets) + len(past) - 1:
        costs.model.traits.require_groups("the covariates" if past else "the other targets")
    if others >= costs.members:
        raise InputError(
            f"{place} has {others:,} series beside its first target, and the plan has room for "
            f"{costs.members - 1:,}: load the model with max_covariates = {others}, which may take a larger "
            "budget"
        )
    if unpaired := [str(name) for name in future if name not in past]:
        raise InputError(f"{place}: future_covariates has {listed(unpaired)}, and past_covariates does not")

    histories, futures = [_history(one, place, context) for one in targets], [UNKNOWN] * len(targets)
    gaps = sum(int(np.isnan(one[np.argmin(np.isnan(one)) :]).sum()) for one in histories)
    length = max(map(len, targets))
    for name, cells in past.items():
        called, known = f"{place}: the covariate {str(name)[:60]!r}", future.get(name)
        _require_length(cells, length, f"{called} needs a past value for each of the target's")
        if known is not None:
            _require_length(known, horizon, f"{called} needs a future value for each of the horizon's")
        before, ahead = _covariate(cells, known, None if len(targets) > 1 else targets[0], called, context)
        histories.append(before)
        futures.append(ahead)
    series = JointSeries(histories, futures, len(targets)) if others else histories[0]
    return GivenRow(series, is_nested, sum(len(one) > context for one in targets), gaps)


def _by_name(covariates: Any, place: str) -> Mapping[Any, Any]:
    """A pandas frame will do."""
    if covariates is not None and not (isinstance(covariates, Mapping) or hasattr(covariates, "columns")):
        raise InputError(f'{place} takes names and their values, as in {{"price": [9.5, 9.9]}}')
    return {} if covariates is None else dict(covariates.items())


def _is_nested(target: Any) -> bool:
    if hasattr(target, "ndim"):
        return target.ndim == 2 and len(target) > 0 and not hasattr(target, "columns")
    return isinstance(target, list | tuple) and any(np.ndim(one) > 0 for one in target[:1])


def _require_length(cells: Any, length: int, need: str) -> None:
    is_sized = (
        hasattr(cells, "__len__") and getattr(cells, "ndim", 1) == 1 and not isinstance(cells, str | Mapping)
    )
    if not is_sized or len(cells) != length:
        raise InputError(
            f"{need} {length:,} steps, " + (f"and has {len(cells):,}" if is_sized else "as a list")
        )


def _last(cells: Any, count: int) -> Any:
    return getattr(cells, "iloc", cells)[-count:]


def _numbers(cells: Any) -> Doubles:
    points = np.ma.asarray(cells)
    if points.ndim != 1 or points.dtype.kind not in "biufO":
        raise TypeError
    return np.asarray(np.ma.filled(points.astype(np.float64), np.nan))


def _require_finite(points: Doubles, place: str) -> Doubles:
    if (np.abs(points) > LARGEST_VALUE).any():
        raise InputError(f"{place} has a number that is not finite, or is too large to forecast")
    return points


def _history(series: Any, place: str, context: int) -> Doubles:
    try:
        history = _numbers(_last(series, context))
    except (TypeError, ValueError, IndexError, KeyError, OverflowError):
        raise InputError(
            f"{place} is not a series: each row is a list or an array of numbers, with None or NaN for a "
            "gap. For one series, pass [series]"
        ) from None
    if np.isnan(history).all():
        raise InputError(f"{place} has no numbers{f' among its last {context:,}' * (len(series) > context)}")
    return _require_finite(history, place)


def _covariate(past: Any, future: Any, target: Any, called: str, context: int) -> tuple[Doubles, Doubles]:
    """Categories are encoded by as many rows as a table's are. With no `target`, there are several."""
    before, ahead = _cells(_last(past, kept_points(context))), [] if future is None else _cells(future)
    kinds = {type(cell) for cell in (*before, *ahead) if cell is not None}
    numeric = {kind for kind in kinds - {bool} if issubclass(kind, Real)}
    if not all(issubclass(kind, str | bool) for kind in kinds - numeric):
        raise InputError(f"{called} takes numbers, or else texts or booleans as categories")
    if kinds == numeric and str(getattr(past, "dtype", "")) != "category":
        try:
            values = _require_finite(np.array([*before[-context:], *ahead], np.float64), called)
        except OverflowError:
            raise InputError(f"{called} has a number that is too large to forecast") from None
        return values[: len(values) - len(ahead)], values[len(values) - len(ahead) :]
    if numeric and kinds != numeric:
        raise InputError(
            f"{called} has both numbers and categories: if all are categories, give them as text"
        )
    labels = list(dict.fromkeys(cell for cell in before if cell is not None))
    by_label: dict[Any, float] = {None: np.nan} | {label: at for at, label in enumerate(labels)}
    codes, later = (
        np.array([by_label.get(cell, -1) for cell in some], np.float64) for some in (before, ahead)
    )
    if target is None:
        encode = by_rank(np.arange(len(labels), dtype=np.float64), list(map(str, labels)))
    else:
        encode = by_target(codes, _history(target, called, len(codes)))
    return encode(codes[-context:]), encode(later)


def _cells(column: Any) -> list[Any]:
    """As Python's own values, with None for a gap."""
    if hasattr(column, "isna"):
        column = column.astype(object).where(~column.isna(), None)
    cells = column.tolist() if hasattr(column, "tolist") else column
    plain = (cell.item() if isinstance(cell, np.generic) else cell for cell in cells)
    return [None if isinstance(cell, float) and cell != cell else cell for cell in plain]
