"""The figure of a forecast: for each of the first series its history, its median and its quantiles."""

import datetime
import io
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Final

import numpy as np

from memfit.forecast.models.footprint import Costs
from memfit.forecast.models.forecaster import Doubles
from memfit.forecast.request import ForecastRequest
from memfit.forecast.series.histories import Series
from memfit.job.atomic import write_atomically
from memfit.memory.sizes import MIB

PANELS: Final = 6
DRAWING_BYTES: Final = 96 * MIB  # matplotlib's imports and fonts, and the picture

_GREY, _BLUE = "#555555", "#1f6fb2"
_HORIZONS_SHOWN, _FEWEST_SHOWN, _MOST_DRAWN = 3, 60, 4000
_TICKS: Final = 5


def held_bytes(costs: Costs) -> int:
    return PANELS * 8 * (3 * costs.context + (3 + len(costs.request.levels)) * costs.request.horizon)


def draw(
    path: Path, model: str, panels: Sequence[tuple[Series, Doubles]], total: int, request: ForecastRequest
) -> None:
    from matplotlib.figure import Figure

    across = 1 if len(panels) < 4 else 2
    down = -(-len(panels) // across)
    figure = Figure(figsize=(12, 1.2 + 2.3 * down), layout="constrained")
    which = f", the first {len(panels)} of {total:,} series" * (total > len(panels))
    figure.suptitle(f"{model}: {request.horizon:,} steps ahead{which}", x=0.01, ha="left", parse_math=False)
    for at, (series, result) in enumerate(panels, 1):
        axes = figure.add_subplot(down, across, at)
        _panel(axes, series, result, request.levels)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=6, frameon=False)
    image = io.BytesIO()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # a name in a script that the font lacks
        figure.savefig(image, format=path.suffix[1:].lower(), dpi=110)
    write_atomically(path, image.getvalue())


def _panel(axes: Any, series: Series, result: Doubles, levels: tuple[float, ...]) -> None:
    horizon = result.shape[1]
    history = series.history[-max(_FEWEST_SHOWN, _HORIZONS_SHOWN * horizon) :]
    past, ahead = np.arange(1 - len(history), 1), np.arange(1, horizon + 1)
    thin = slice(None, None, -(-horizon // _MOST_DRAWN))
    ahead, result = ahead[thin], result[:, thin]
    known = np.pad(~np.isnan(history), 1)
    alone = known[1:-1] & ~known[:-2] & ~known[2:]  # a line would not show these
    axes.plot(past, history, color=_GREY, linewidth=1, marker=".", markevery=alone.tolist(), label="history")
    axes.plot(ahead, result[0], color=_BLUE, linewidth=1.5, marker="." * (horizon < 25), label="forecast")
    for at in range(len(levels) // 2):
        band = f"q{levels[at]} to q{levels[-1 - at]}"
        shade = 0.2 if len(levels) < 4 else 0.12
        axes.fill_between(ahead, result[1 + at], result[-1 - at], color=_BLUE, alpha=shade, lw=0, label=band)
    axes.axvline(0.5, color=_GREY, linewidth=0.6, linestyle=":")
    axes.set_title(series.name[:60], loc="left", fontsize=11, parse_math=False)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)
    axes.margins(x=0.01)
    _mark_times(axes, series, past[0], horizon)


def _mark_times(axes: Any, series: Series, first: int, horizon: int) -> None:
    """The axis counts steps, so that weekends and short months leave no holes."""
    if series.future is None:
        axes.set_xlabel("step")
        return
    future = series.future
    steps = np.concatenate([series.steps, np.arange(1, horizon + 1)])
    wall = np.concatenate([series.wall, future.wall])[steps >= first]
    steps = steps[steps >= first]
    chosen = np.unique(np.searchsorted(steps, np.linspace(steps[0], steps[-1], 2 * _TICKS + 1)[1::2]))
    kind, labels = future.axis.kind, wall[chosen].tolist()
    if kind == "decimal":
        labels = [f"{tick / 1e6:g}" for tick in labels]
    elif kind != "whole":
        times: list[datetime.datetime] = wall[chosen].astype("M8[us]").tolist()
        clock = "" if kind == "date" else "\n%H:%M:%S" if any(time.second for time in times) else "\n%H:%M"
        labels = [time.strftime("%Y-%m-%d" + clock) for time in times]
    axes.set_xticks(steps[chosen], labels, fontsize=9)
