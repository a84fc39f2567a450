"""The optional parts of an install."""

from importlib.util import find_spec

from memfit.errors import InputError

_PACKAGES = {
    "torch": ("torch", "transformers"),
    "cloud": ("obstore",),
    "plot": ("matplotlib",),
    "serve": ("msgspec", "starlette", "uvicorn", "prometheus_client"),
    "spark": ("pyspark",),
}
_CPU_BUILD = (
    ". With no GPU, install torch's CPU build first: the default build downloads several GB of CUDA libraries"
)


def require_extra(extra: str, purpose: str, *also: str) -> None:
    """Raise unless the extra's packages, and any others named, can be imported. Nothing is imported."""
    for package in (*_PACKAGES[extra], *also):
        if find_spec(package) is None:
            raise InputError(
                f'{purpose} needs {package}, from the extra "{extra}": pip install "memfit[{extra}]" '
                f'(in a clone, pip install ".[{extra}]"){_CPU_BUILD * (package == "torch")}'
            )
