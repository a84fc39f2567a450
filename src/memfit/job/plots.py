"""--plot, for the jobs that draw."""

import os
from pathlib import Path

from memfit.errors import InputError
from memfit.job.atomic import check_writable
from memfit.job.cloud.urls import is_url, refuse_credentials
from memfit.job.extras import require_extra

_FORMATS = (".png", ".svg", ".pdf")


def is_plot_of(plot: Path, output: str) -> bool:
    """Whether `date_plot` was called for the output as it is now. With a bucket, it never was."""
    is_local = not (is_url(plot) or is_url(output))
    return is_local and plot.exists() and plot.stat().st_mtime_ns == os.stat(output).st_mtime_ns


def date_plot(plot: Path, output: str) -> None:
    """Gives a plot the date of the output that it shows."""
    if not (is_url(plot) or is_url(output)):
        written = os.stat(output)
        os.utime(plot, ns=(written.st_atime_ns, written.st_mtime_ns))


def check_plot(name: str) -> Path:
    """Refuses before the work what could not be drawn after it."""
    require_extra("plot", "--plot")
    refuse_credentials(name)
    path = Path(name)
    if path.suffix.lower() not in _FORMATS or path.is_dir():
        raise InputError(f"--plot {name}: name a file that ends in {', '.join(_FORMATS)}")
    check_writable(path, "--plot")
    return path
