"""The README's chart: each engine's peak memory against its speed."""

from pathlib import Path

Points = dict[str, tuple[float, float]]  # an engine's peak in MiB, and its texts a second


def draw(panels: dict[str, Points], path: Path) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    matplotlib.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "memfit", "font.size": 9})
    figure = Figure(figsize=(9, 3.4), layout="constrained")
    figure.suptitle("all-MiniLM-L6-v2 in float32 on two cores: up and to the left is better")
    for axes, (title, points) in zip(figure.subplots(1, len(panels)), panels.items(), strict=True):
        most_memory, most_speed = (max(figures) for figures in zip(*points.values(), strict=True))
        for name, point in points.items():
            colour, far = "#0b6bcb" if name.startswith("memfit") else "#555555", point[0] > 0.7 * most_memory
            axes.scatter(*point, color=colour)
            beside = {"xytext": (-7 if far else 7, -3), "ha": "right" if far else "left"}
            axes.annotate(name, point, textcoords="offset points", color=colour, **beside)
        axes.set(title=title, xlabel="Peak memory, MiB", ylabel="Texts a second")
        axes.set(xlim=(0, 1.08 * most_memory), ylim=(0, 1.15 * most_speed))
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, metadata={"Date": None, "Creator": None})
