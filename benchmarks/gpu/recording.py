"""One check's figures and failures. A failure ends nothing but its own check."""

import gc
import json
import math
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

import memfit

CONTEXT = Path("../context.json")  # what a process takes of the GPU beside torch's allocator, as measured


class Check:
    def __init__(self, device: str) -> None:
        self.on_gpu = device == "cuda"
        self.figures: dict[str, Any] = {}
        self.failures: list[str] = []

    def require(self, holds: object, failure: str) -> None:
        if not holds:
            self.failures.append(failure)

    def at_most(self, name: str, found: float, limit_name: str, limit: float) -> None:
        self.figures |= {name: found, limit_name: limit}
        self.require(found <= limit, f"{name} is {found:,}, over {limit_name}, {limit:,}")

    def same(self, found: Any, wanted: Any, tolerance: float) -> None:
        self.require(wanted, "there is nothing to compare with")
        largest = max(_differences(found, wanted), default=0.0)
        self.at_most("difference_from_cpu", min(largest, 1e9), "tolerance", tolerance)

    def within_budget(self, job: Callable[..., Any], streams: bool | None) -> None:
        """Runs `job(**budget)`. To stream, it gets the smallest budget that its own refusal names."""
        name, budget = "device_budget" if self.on_gpu else "budget", {}
        if streams:
            try:
                job(**{name: "1MiB"})
            except memfit.DoesNotFit as refusal:
                budget = {name: refusal.smallest_budget_bytes}
            self.require(budget, "a budget of 1 MiB was not refused")
        if self.on_gpu:
            gc.collect()
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()
        receipt = job(**budget)
        plan = receipt.plan
        self.figures |= {"weights": plan.get("weights"), "batch_tokens": plan.get("batch_tokens")}
        if streams is not None:
            self.require(("streamed" in plan["weights"]) == streams, f"the weights were {plan['weights']}")
        if self.on_gpu:
            reserved = self.figures["reserved_bytes"] = torch.cuda.max_memory_reserved()
            self.require(reserved, "nothing was put on the GPU")
            planned, budget_bytes = plan["planned_device_bytes"], plan["device_budget_bytes"]
            self.at_most("used_bytes", reserved + context_bytes(), "planned_bytes", planned)
        else:
            planned, budget_bytes = receipt.planned_peak_bytes, receipt.budget_bytes
        self.at_most("planned_bytes", planned, "budget_bytes", budget_bytes)


@contextmanager
def checking(name: str, device: str) -> Iterator[Check]:
    check, started = Check(device), time.monotonic()
    try:
        yield check
    except Exception as error:
        check.failures.append(f"{type(error).__name__}: {error}")
        check.figures["traceback"] = traceback.format_exc()
    record = {"name": name, "failures": check.failures, "seconds": round(time.monotonic() - started, 1)}
    with open("records.jsonl", "a") as file:
        print(json.dumps(record | check.figures), file=file)
    print(f"FAILED {name}: {'; '.join(check.failures)}" if check.failures else f"passed {name}", flush=True)


def context_bytes() -> int:
    """The plans' own figure, if it has not been measured."""
    from memfit.runtime.torch.tracing.cuda_cache import CONTEXT_BYTES

    return json.loads(CONTEXT.read_text()) if CONTEXT.exists() else CONTEXT_BYTES


def _differences(found: Any, wanted: Any) -> Iterator[float]:
    """Of each number. Anything else that differs does so infinitely."""
    if isinstance(wanted, dict) and isinstance(found, dict) and found.keys() == wanted.keys():
        for key in wanted:
            yield from _differences(found[key], wanted[key])
    elif isinstance(wanted, list) and isinstance(found, list) and len(found) == len(wanted):
        for pair in zip(found, wanted, strict=True):
            yield from _differences(*pair)
    elif isinstance(wanted, float) and isinstance(found, float) and math.isfinite(found - wanted):
        yield abs(found - wanted) / max(1, abs(wanted))
    elif found != wanted:
        yield math.inf
