"""--plot, for the jobs that draw."""

from pathlib import Path

from memfit.errors import InputError
from memfit.job.atomic import check_writable, refuse_url
from memfit.job.extras import require_extra

_FORMATS = (".png", ".svg", ".pdf")


def check_plot(name: str) -> Path:
    """Refuses before the work what could not be drawn after it."""
    require_extra("plot", "--plot")
    refuse_url(name, "--plot")
    path = Path(name)
    if path.suffix.lower() not in _FORMATS or path.is_dir():
        raise InputError(f"--plot {name}: name a file that ends in {', '.join(_FORMATS)}")
    check_writable(path, "--plot")
    return path
