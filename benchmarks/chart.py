"""The README's chart: each engine's peak memory against its speed."""

from pathlib import Path

Points = dict[str, tuple[float, float]]  # by "engine, dtype": the peak in MiB, and texts a second

_COLOURS = {
    "memfit": "#0b6bcb",
    "memfit before": "#7fb2e5",
    "ONNX Runtime": "#c25400",
    "CTranslate2": "#1b7f4b",
    "fastembed": "#8a4fb0",
}
_MARKERS = {"float32": "o", "int16": "s", "int8": "^"}
_LINE = 0.055  # the height of a label, as a share of the axes


def _spread(heights: list[float], gap: float) -> list[float]:
    """Moves ascending heights apart until they are `gap` from each other."""
    heights = list(heights)
    for _ in range(100):
        for index in range(1, len(heights)):
            push = max(0, gap - (heights[index] - heights[index - 1])) / 2
            heights[index - 1] -= push
            heights[index] += push
    return heights


def draw(panels: dict[str, Points], path: Path) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    matplotlib.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "memfit", "font.size": 9})
    figure = Figure(figsize=(9, 4.2), layout="constrained")
    figure.suptitle("all-MiniLM-L6-v2 on two cores, with tuned peers: up and to the left is better")
    row = figure.subplots(1, len(panels), squeeze=False)[0]
    for axes, (title, points) in zip(row, panels.items(), strict=True):
        right, top = (1.12 * max(figures) for figures in zip(*points.values(), strict=True))
        # Engines tie, so their labels stand in a column beside the crowd. A far point's label goes under it.
        near = sorted((name for name in points if points[name][0] < 0.6 * right), key=lambda n: points[n][1])
        heights = dict(zip(near, _spread([points[name][1] for name in near], _LINE * top), strict=True))
        column = max((points[name][0] for name in near), default=0) + 0.08 * right
        for name, point in points.items():
            engine, dtype = name.split(", ")
            colour = _COLOURS.get(engine, "#555555")
            axes.scatter(*point, color=colour, marker=_MARKERS[dtype], edgecolors="white", s=48, zorder=3)
            style = {"color": colour, "va": "center", "weight": "bold" if engine == "memfit" else "normal"}
            if name in heights:
                line = {"arrowstyle": "-", "color": colour, "alpha": 0.35, "lw": 0.7, "relpos": (0, 0.5)}
                axes.annotate(name, point, (column, heights[name]), arrowprops=line, **style)
            else:
                axes.annotate(
                    f"{engine},\n{dtype}", point, (6, -34), textcoords="offset points", ha="right", **style
                )
        axes.set(title=title, xlabel="Peak memory on paragraphs, MiB", ylabel="Texts a second")
        axes.set(xlim=(0, right), ylim=(0, top))
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, metadata={"Date": None, "Creator": None})
