"""On an executor: the memory that one task's Python may take."""

import os
import resource

from memfit.errors import DoesNotFit
from memfit.memory.budget import Budget, resolve_budget
from memfit.memory.limits import usable_cores
from memfit.memory.meter import process_bytes
from memfit.memory.sizes import MIB, format_size, round_up
from memfit.spark.shares import OVERHEAD, PYTHON_MEMORY, Executors

OUT_OF_ADDRESSES = (
    f"Python ran out of address space on an executor: raise {PYTHON_MEMORY}, which limits it, or give Python "
    f"its memory in {OVERHEAD} instead"
)
# Mapped and hardly touched, for the process and for each thread: stacks, and the matrix library's buffers.
_IDLE_BYTES = 48 * MIB


def address_limit() -> int | None:
    limit = resource.getrlimit(resource.RLIMIT_AS)[0]
    return None if limit == resource.RLIM_INFINITY else limit


class Room:
    """Make it once the imports are done. `beside_bytes` of the budget are another process's."""

    def __init__(
        self, budget: str | int | None, executors: Executors, threads: int, beside_bytes: int = 0
    ) -> None:
        self._executors = executors
        self._is_default = budget is None and not os.environ.get("MEMFIT_BUDGET")
        found = resolve_budget(budget, process_bytes("RssAnon") + beside_bytes)
        limit_bytes = found.limit_bytes
        if self._is_default:
            limit_bytes = executors.share_bytes(usable_cores(), limit_bytes)
        # Spark enforces its setting on address space, of which libraries take far more than of memory.
        self._idle_bytes = process_bytes("VmSize") - process_bytes() + (1 + threads) * _IDLE_BYTES
        self._idle_bytes -= beside_bytes
        self._cap_bytes = address_limit()
        if self._cap_bytes is not None and self._cap_bytes - self._idle_bytes < limit_bytes:
            limit_bytes = max(0, self._cap_bytes - self._idle_bytes)
        else:
            self._cap_bytes = None
        self.budget = Budget(limit_bytes, found.available_bytes)

    def advised(self, error: DoesNotFit) -> DoesNotFit:
        """The refusal, with the setting of Spark's that would lift it."""
        needed = error.smallest_budget_bytes
        if self._cap_bytes is not None:
            total = round_up(needed + max(0, self._idle_bytes), 16 * MIB) * (self._executors.cores or 1)
            advice = (
                f"{PYTHON_MEMORY} holds each process to {format_size(self._cap_bytes)} of address space, "
                f"much of which is mapped and never used: set it to {total // MIB}m or more, or give Python "
                f"its memory in {OVERHEAD} instead"
            )
        elif self._is_default:
            advice = self._executors.advice(usable_cores(), needed)
        else:
            return error
        return DoesNotFit(f"{error}\n  {advice}", needed)
