"""The learning curve: the loss and the validation scores, epoch by epoch."""

import json
from pathlib import Path
from typing import Any

from memfit.memory.sizes import MIB

DRAWING_BYTES = 56 * MIB  # matplotlib's imports and one figure
_DARK, _GREY = "#08467f", "#555555"
_LINES = (
    ("precision", "precision", "#3b86c4", "--"),
    ("recall", "recall", "#d98a2b", ":"),
    ("accuracy", "accuracy", "#3a9a5c", "-."),
    ("exact_match", "exact match", "#3b86c4", "--"),
    ("f1", "F1", _DARK, "-"),
)


def draw(path: Path, title: str, log: Path, best: int, test: dict[str, Any] | None, losses: str) -> None:
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

    with log.open("rb") as lines:
        epochs = [json.loads(line, object_hook=lambda fields: fields | {"per_label": None}) for line in lines]
    validated, numbers = "validation" in epochs[0], [epoch["epoch"] for epoch in epochs]
    figure = Figure(figsize=(10 if validated else 6, 4), layout="constrained")
    tested = f"; test F1 {100 * test['f1']:.2f}" if test else ""
    figure.suptitle(f"{title}\nepoch {best} was kept{tested}", x=0.01, ha="left", parse_math=False)
    panels = figure.subplots(1, 1 + validated, squeeze=False)[0]
    panels[0].plot(numbers, [epoch["loss"] for epoch in epochs], color=_DARK, marker=".")
    panels[0].set(title="Training loss", ylabel=f"negative log-likelihood per {losses[:-1]}")
    panels[0].set_ylim(bottom=0)
    if validated:
        for key, label, colour, style in (line for line in _LINES if line[0] in epochs[0]["validation"]):
            values = [100 * epoch["validation"][key] for epoch in epochs]
            panels[1].plot(numbers, values, color=colour, linestyle=style, marker=".", label=label)
        kept = 100 * epochs[best - 1]["validation"]["f1"]
        panels[1].plot(
            best, kept, "o", markersize=11, fillstyle="none", color=_GREY, label=f"kept: F1 {kept:.2f}"
        )
        panels[1].set(title="Scores on the validation data", ylabel="percent")
        panels[1].legend(frameon=False)
    for axes in panels:
        axes.set(xlabel="epoch", xlim=(0.5, numbers[-1] + 0.5))
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        axes.grid(alpha=0.25)
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=110)
