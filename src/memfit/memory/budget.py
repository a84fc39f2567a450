"""Where a job's budget comes from."""

import os
from dataclasses import dataclass

from memfit.errors import InputError
from memfit.memory.limits import available_bytes, container_bytes
from memfit.memory.sizes import MIB, format_size, parse_size, round_up
from memfit.memory.ulimits import tightest_ulimit

_DEFAULT_PERCENT = 80
# A container is also charged for its shell or init, and for the kernel's tables. A process's size varies too.
_CONTAINER_BYTES = 16 * MIB


@dataclass(frozen=True)
class Budget:
    limit_bytes: int
    available_bytes: int | None = None  # what the container or host can really give the job
    limiter: str = ""  # what holds `available_bytes` down, if it is a limit that the user can raise
    limiter_bytes: int = 0

    @property
    def usable_bytes(self) -> int:
        """A budget above what the container has left would only get the job killed."""
        available = self.available_bytes
        return self.limit_bytes if available is None else min(self.limit_bytes, available)

    def within_ulimits(self, own_bytes: int, threads: int) -> "Budget":
        """For a job in this one process, once its imports are done."""
        if (ulimit := tightest_ulimit()) is None:
            return self
        available = max(0, own_bytes + ulimit.room_bytes(threads))
        if self.available_bytes is not None and self.available_bytes <= available:
            return self
        return Budget(self.limit_bytes, available, str(ulimit), ulimit.limit_bytes)

    def safe_limit(self, planned_bytes: int, smallest_bytes: int, outside_bytes: int = 0) -> int:
        """A container's limit whose default budget has room for a plan. The rest is left for the page cache.

        `outside_bytes` is what the container holds that the budget does not cover.
        """
        needed_bytes = max(planned_bytes, smallest_bytes) * 100 // _DEFAULT_PERCENT
        limit_bytes = round_up(needed_bytes + outside_bytes + _CONTAINER_BYTES)
        # A plan may fill its budget, and must not then ask for more than the container that it fits.
        if needed_bytes <= (self.available_bytes or 0) and (container := container_bytes()):
            return min(limit_bytes, round_up(container))
        return limit_bytes

    def shortage(self, needed_bytes: int) -> str:
        """Why no budget can give so much, and the fix; empty if one can."""
        if self.available_bytes is None or needed_bytes <= self.available_bytes:
            return ""
        available = format_size(self.available_bytes)
        if not self.limiter:
            return f"only {available} is available here: free some memory, or use a larger machine"
        # Enough that the default budget, a share of what is available, fits too.
        enough = round_up(self.limiter_bytes - self.available_bytes + needed_bytes * 100 // _DEFAULT_PERCENT)
        return f"{self.limiter} leaves {available}: raise that limit to {enough // MIB}MiB"


def resolve_budget(budget: str | int | None, own_bytes: int = 0, name: str = "--budget") -> Budget:
    """The option, else MEMFIT_BUDGET, else a share of what is available.

    `own_bytes` is memory that the job has taken already, and that its budget covers.
    """
    if budget is None and (budget := os.environ.get("MEMFIT_BUDGET") or None):
        name = "MEMFIT_BUDGET"
    if budget is None:
        budget = f"{_DEFAULT_PERCENT}%"
    available = available_bytes()
    if available is not None:
        available += own_bytes
    elif isinstance(budget, str) and "%" in budget:
        raise InputError(f"this system does not say how much memory is available: set {name} to a size")
    limit_bytes = parse_size(budget, name, percent_of=available)
    if (container := container_bytes()) is None:
        return Budget(limit_bytes, available)
    return Budget(
        limit_bytes, available, f"the container's memory limit of {format_size(container)}", container
    )
