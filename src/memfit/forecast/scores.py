"""A backtest's scores. They are sums in the job's tally, so they are saved with the rows that they are of."""

from collections.abc import Mapping
from statistics import NormalDist
from typing import Any, Final

import numpy as np

from memfit.forecast.models.forecaster import Doubles
from memfit.forecast.series.histories import Outcome
from memfit.job.report import counted

NAIVE: Final = "seasonal_naive"
_MODEL, _SEASON = "model", "season "
_MOST_SEASONS: Final = 32


def add_scores(sums: Any, outcome: Outcome, result: Doubles, levels: tuple[float, ...]) -> None:
    """`sums` is a `Counter`. Steps for which the table has no value are not scored."""
    baseline, is_known = outcome.baseline, ~np.isnan(outcome.actual)
    actual = outcome.actual[is_known]
    naive = [baseline.forecast, *(baseline.quantile(NormalDist().inv_cdf(level)) for level in levels)]
    sums["scored"] += len(actual)
    sums["scaled"] += len(actual) * bool(baseline.scale)
    if sum(key.startswith(_SEASON) for key in sums) < _MOST_SEASONS:
        sums[f"{_SEASON}{baseline.season}"] = 1
    for who, (median, *quantiles) in ((_MODEL, list(result)), (NAIVE, naive)):
        errors = np.abs(median[is_known] - actual)
        sums[f"{who} mae"] += float(errors.sum())
        sums[f"{who} mse"] += float(np.square(errors).sum())
        sums[f"{who} mase"] += float(errors.sum()) / baseline.scale if baseline.scale else 0
        for level, quantile in zip(levels, quantiles, strict=True):
            sums[f"{who} {level}"] += int((actual <= quantile[is_known]).sum())


def scores_of(sums: Mapping[str, Any], levels: tuple[float, ...]) -> dict[str, Any]:
    """For the receipt. A mean of nothing is None."""

    def mean(key: str, count: str = "scored") -> float | None:
        return sums[key] / sums[count] if sums.get(count) else None

    def of(who: str) -> dict[str, Any]:
        errors = {"mae": mean(f"{who} mae"), "mse": mean(f"{who} mse"), "mase": mean(f"{who} mase", "scaled")}
        return errors | {"coverage": {str(level): mean(f"{who} {level}") for level in levels}}

    seasons = sorted(int(key.removeprefix(_SEASON)) for key in sums if key.startswith(_SEASON))
    return {**of(_MODEL), "points": sums.get("scored", 0), NAIVE: {**of(NAIVE), "seasons": seasons}}


def describe_scores(scores: Mapping[str, Any]) -> str:
    """A table, under the receipt's lines."""
    naive, levels = scores[NAIVE], list(scores["coverage"])
    levels = sorted({*levels[:1], *levels[len(levels) // 2 :][:1], *levels[-1:]}, key=float)
    rows = [
        [
            f"on {counted(scores['points'], 'values')}",
            "MAE",
            "MSE",
            "MASE",
            *(f"under q{level}" for level in levels),
        ]
    ]
    for name, own in (
        ("model", scores),
        (f"seasonal naive ({', '.join(map(str, naive['seasons'][:4]))})", naive),
    ):
        shares = ("-" if (share := own["coverage"][level]) is None else f"{share:.1%}" for level in levels)
        rows.append([name, *(spell_score(own[key]) for key in ("mae", "mse", "mase")), *shares])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ("  ".join([name.ljust(widths[0]), *map(str.rjust, cells, widths[1:])]) for name, *cells in rows)
    return "  scores  " + "\n          ".join(lines)


def spell_score(score: float | None) -> str:
    return "-" if score is None else f"{score:,.0f}" if 1e3 <= score < 1e12 else f"{score:#.4g}"
