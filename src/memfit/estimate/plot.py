"""The figure of an estimate: the peak by batch size and length, and what the peak is made of."""

import io
from pathlib import Path
from typing import Any

from memfit.estimate.result import Estimate, estimate_fields
from memfit.estimate.table import describe_job
from memfit.job.atomic import write_atomically
from memfit.memory.sizes import GIB, MIB, format_size
from memfit.runtime.torch.tracing.job import PARTS

_BLUES, _GREY, _RED = ("#08467f", "#3b86c4", "#8dbbdf"), "#555555", "#c23b22"


def draw(path: Path, model: str, estimate: Estimate, curves: list[Any], budget_bytes: int | None) -> None:
    """With CUDA it shows the GPU's memory."""
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

    sizes = estimate.device or estimate_fields(estimate)
    unit, unit_name = (GIB, "GiB") if sizes["peak_bytes"] >= 4 * GIB else (MIB, "MiB")
    figure = Figure(figsize=(11, 4.6), layout="constrained")
    where = "on the GPU (not yet checked on one)" if estimate.device else "of the process"
    figure.suptitle(f"{model}\n{describe_job(estimate.job)}", x=0.01, ha="left", parse_math=False)
    lines, bars = figure.subplots(1, 2, width_ratios=(3, 2))

    for (length, points), colour in zip(curves, _BLUES, strict=False):
        batches, peaks = zip(*points, strict=True)
        lines.plot(
            batches, [peak / unit for peak in peaks], color=colour, marker=".", label=f"{length:,} tokens"
        )
    batch, peak, safe = (
        estimate.job["batch_size"],
        sizes["peak_bytes"] / unit,
        sizes["safe_limit_bytes"] / unit,
    )
    lines.errorbar(
        batch, peak, [[0], [safe - peak]], fmt="ko", capsize=4, label="this job, and its safe limit"
    )
    if budget_bytes:
        lines.axhline(
            budget_bytes / unit, color=_RED, linestyle="--", label=f"budget, {format_size(budget_bytes)}"
        )
    if (
        most := estimate.max_batch_size
    ):  # short of where the peak meets the budget, by the safe limit's margin
        lines.axvline(most, color=_RED, linestyle=":", label=f"largest safe batch, {most:,}")
    lines.set(xlabel="batch size", ylabel=unit_name, title=f"Peak memory {where}")
    lines.set_ylim(bottom=0)
    lines.xaxis.set_major_locator(MaxNLocator(integer=True))
    lines.grid(alpha=0.25)
    lines.legend(frameon=False)

    parts = {part: size for part in reversed(PARTS) if (size := sizes[f"{part}_bytes"])}
    drawn = bars.barh(list(parts), [size / unit for size in parts.values()], color=_BLUES[1], height=0.6)
    bars.bar_label(drawn, list(map(format_size, parts.values())), padding=4, color=_GREY)
    bars.set(xlabel=unit_name, title=f"What its {format_size(sizes['peak_bytes'])} are made of")
    bars.margins(x=0.22)
    for axes in (lines, bars):
        axes.spines[["top", "right"]].set_visible(False)

    image = io.BytesIO()
    figure.savefig(image, format=path.suffix[1:].lower(), dpi=120)
    write_atomically(path, image.getvalue())
