"""Where a job's budget comes from."""

import os
from dataclasses import dataclass

from memfit.errors import InputError
from memfit.memory.limits import available_bytes
from memfit.memory.sizes import parse_size

_DEFAULT_SHARE = "80%"


@dataclass(frozen=True)
class Budget:
    limit_bytes: int
    available_bytes: int | None = None  # what the container or host can really give the job

    @property
    def usable_bytes(self) -> int:
        """A budget above what the container has left would only get the job killed."""
        available = self.available_bytes
        return self.limit_bytes if available is None else min(self.limit_bytes, available)


def resolve_budget(budget: str | int | None, own_bytes: int = 0, name: str = "--budget") -> Budget:
    """The option, else MEMFIT_BUDGET, else a share of what is available.

    `own_bytes` is memory that the job has taken already, and that its budget covers.
    """
    if budget is None and (budget := os.environ.get("MEMFIT_BUDGET") or None):
        name = "MEMFIT_BUDGET"
    if budget is None:
        budget = _DEFAULT_SHARE
    available = available_bytes()
    if available is not None:
        available += own_bytes
    elif isinstance(budget, str) and "%" in budget:
        raise InputError(f"this system does not say how much memory is available: set {name} to a size")
    return Budget(parse_size(budget, name, percent_of=available), available)
