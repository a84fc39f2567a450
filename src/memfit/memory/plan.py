"""The planner: of a job's ways to run, take the fastest that fits. Pure arithmetic."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from memfit.errors import DoesNotFit
from memfit.memory.budget import Budget
from memfit.memory.footprint import Footprint
from memfit.memory.sizes import MIB, format_size, round_up

Way = TypeVar("Way")

# A process's size after its imports differs between runs, with how the libraries lie in the page
# cache. The smallest budget that we name is this much higher, so that it works on the next run too.
_BASELINE_DRIFT_BYTES = 3 * MIB


@dataclass(frozen=True)
class Plan(Generic[Way]):
    way: Way  # the fastest that fits; if none does, the smallest
    footprint: Footprint
    budget_bytes: int
    smallest_budget_bytes: int
    advice: str = ""  # what else would make it fit
    shortage: str = ""  # why it does not fit what is available, whatever the budget
    device: "Plan[Any] | None" = None  # for a GPU's own memory; the rest is about the host's

    @property
    def fits(self) -> bool:
        return self.footprint.peak_bytes <= self.budget_bytes and not self.shortage

    def describe(self) -> dict[str, Any]:
        """For the receipt."""
        described: dict[str, Any] = {"parts_bytes": self.footprint.peak_parts}
        if device := self.device:
            described["device_budget_bytes"] = device.budget_bytes
            described["planned_device_bytes"] = device.footprint.peak_bytes
        return described

    def require_fit(self, job_name: str, flag: str = "--budget") -> None:
        if self.fits:
            return
        parts = ", ".join(f"{name} {format_size(size)}" for name, size in self.footprint.peak_parts.items())
        fix = f"raise {flag} to {self.smallest_budget_bytes // MIB}MiB"
        cause = self.shortage or f"the budget is {format_size(self.budget_bytes)}: {fix}"
        raise DoesNotFit(
            f"{job_name} needs at least {format_size(self.smallest_budget_bytes)} and {cause}\n"
            + (f"  or {self.advice}\n" if self.advice else "")
            + f"  made of: {parts}",
            self.smallest_budget_bytes,
        )


def make_plan(ways: Sequence[Way], cost: Callable[[Way], Footprint], budget: Budget) -> Plan[Way]:
    """Choose among `ways`, which come fastest first."""
    peaks = [cost(way).peak_bytes for way in ways]
    smallest = min(peaks)
    room = max(budget.usable_bytes, smallest)
    way = next(way for way, peak in zip(ways, peaks, strict=True) if peak <= room)
    named_bytes = round_up(smallest + _BASELINE_DRIFT_BYTES)
    shortage = budget.shortage(named_bytes) if smallest > budget.usable_bytes else ""
    return Plan(way, cost(way), budget.limit_bytes, named_bytes, shortage=shortage)
