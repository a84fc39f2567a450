"""The figure of a forecast: for each of the first series its history, its median and its quantiles.

A backtest has those for each of its last cutoffs, with what happened and the seasonal naive forecast.
"""

import datetime
import io
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Final

import numpy as np

from memfit.forecast.models.footprint import Costs
from memfit.forecast.models.forecaster import Doubles
from memfit.forecast.request import ForecastRequest
from memfit.forecast.scores import NAIVE, spell_score
from memfit.forecast.series.histories import Series
from memfit.forecast.series.times import DAY
from memfit.job.atomic import write_atomically
from memfit.memory.sizes import MIB

PANELS: Final = 6
CUTOFFS: Final = 8
DRAWING_BYTES: Final = 96 * MIB  # matplotlib's imports and fonts, and the picture

_GREY, _BLUE, _ORANGE = "#555555", "#1f6fb2", "#d98324"
_HORIZONS_SHOWN, _FEWEST_SHOWN, _MOST_DRAWN = 3, 60, 4000
_TICKS: Final = 5


Panel = Sequence[tuple[Series, Doubles]]  # one series' forecasts, a horizon apart


def held_bytes(costs: Costs, cutoffs: int) -> int:
    a_forecast = 8 * (3 * costs.context + (5 + len(costs.request.levels)) * costs.request.horizon)
    return PANELS * max(1, min(cutoffs, CUTOFFS)) * a_forecast


def draw(
    path: Path,
    model: str,
    panels: Sequence[Panel],
    total: int,
    request: ForecastRequest,
    cutoffs: int,
    scores: Mapping[str, Any] | None,
) -> None:
    from matplotlib.figure import Figure

    across = 1 if len(panels) < 4 or cutoffs > 3 else 2
    down = -(-len(panels) // across)
    figure = Figure(figsize=(12, 1.2 + 2.3 * down), layout="constrained")
    which = f", the first {len(panels)} of {total:,} series" * (total > len(panels))
    title = f"{model}: {request.horizon:,} step{'s' * (request.horizon > 1)} ahead"
    if scores:
        last = f"the last {CUTOFFS} of " * (cutoffs > CUTOFFS)
        title += f" of {last}{cutoffs:,} cutoff{'s' * (cutoffs > 1)}{which}\nIn the whole backtest: "
        title += ", ".join(
            f"{key.upper()} {spell_score(scores[key])} (seasonal naive {spell_score(scores[NAIVE][key])})"
            for key in ("mae", "mase")
        )
    figure.suptitle(title if scores else title + which, x=0.01, ha="left", parse_math=False)
    for at, panel in enumerate(panels, 1):
        axes = figure.add_subplot(down, across, at)
        _panel(axes, panel, request.levels)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=6, frameon=False)
    image = io.BytesIO()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # a name in a script that the font lacks
        figure.savefig(image, format=path.suffix[1:].lower(), dpi=110)
    write_atomically(path, image.getvalue())


def _panel(axes: Any, panel: Panel, levels: tuple[float, ...]) -> None:
    series, horizon = panel[0][0], panel[0][1].shape[1]
    history = series.history[-max(_FEWEST_SHOWN, _HORIZONS_SHOWN * horizon) // (2 if series.outcome else 1) :]
    first, thin = 1 - len(history), slice(None, None, -(-horizon * len(panel) // _MOST_DRAWN))
    line = np.concatenate([history, *(one.outcome.actual for one, _ in panel if one.outcome)])
    known = np.pad(~np.isnan(line), 1)
    alone = known[1:-1] & ~known[:-2] & ~known[2:]  # a line would not show these
    style = {"color": _GREY, "linewidth": 1, "marker": ".", "markevery": alone.tolist()}
    axes.plot(np.arange(len(line)) + first, line, label="actual" if series.outcome else "history", **style)
    for number, (one, result) in enumerate(panel):
        ahead, result = np.arange(1, horizon + 1)[thin] + number * horizon, result[:, thin]
        hidden = "_" * bool(number)  # from the legend
        marker = "." * (horizon < 25)
        axes.plot(ahead, result[0], color=_BLUE, linewidth=1.5, marker=marker, label=f"{hidden}forecast")
        for at in range(len(levels) // 2):
            band = f"{hidden}q{levels[at]} to q{levels[-1 - at]}"
            shade = 0.2 if len(levels) < 4 else 0.12
            edges = [ahead[0] - 0.4, ahead[0] + 0.4] if horizon == 1 else ahead
            axes.fill_between(
                edges, result[1 + at], result[-1 - at], color=_BLUE, alpha=shade, lw=0, label=band
            )
        if one.outcome:
            naive = {
                "color": _ORANGE,
                "linewidth": 0.8,
                "alpha": 0.8,
                "zorder": 1.5,
                "marker": "_" * (horizon == 1),
            }
            axes.plot(ahead, one.outcome.baseline.forecast[thin], label=f"{hidden}seasonal naive", **naive)
        cutoff = f"{hidden}cutoff" if one.outcome else None
        axes.axvline(number * horizon + 0.5, color="black", linewidth=0.8, linestyle=":", label=cutoff)
    axes.set_title(series.name[:60], loc="left", fontsize=11, parse_math=False)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25, axis="y" if series.outcome else "both")
    axes.margins(x=0.01)
    _mark_times(axes, panel, first, horizon)


def _mark_times(axes: Any, panel: Panel, first: int, horizon: int) -> None:
    """The axis counts steps, so that weekends and short months leave no holes."""
    series, futures = panel[0][0], [one.future.wall for one, _ in panel if one.future]
    if (future := series.future) is None:
        axes.set_xlabel("step")
        return
    steps = np.concatenate([series.steps, np.arange(1, len(futures) * horizon + 1)])
    wall = np.concatenate([series.wall, *futures])[steps >= first]
    steps = steps[steps >= first]
    chosen = np.unique(np.searchsorted(steps, np.linspace(steps[0], steps[-1], 2 * _TICKS + 1)[1::2]))
    kind, labels = future.axis.kind, wall[chosen].tolist()
    if kind == "decimal":
        labels = [f"{tick / 1e6:g}" for tick in labels]
    elif kind != "whole":
        times: list[datetime.datetime] = wall[chosen].astype("M8[us]").tolist()
        clock = "\n%H:%M:%S" if any(time.second for time in times) else "\n%H:%M" * bool((wall % DAY).any())
        labels = [time.strftime("%Y-%m-%d" + clock) for time in times]
    axes.set_xticks(steps[chosen], labels, fontsize=9)
