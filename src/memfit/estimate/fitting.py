"""What fits in a budget, and what would make a job fit. It needs only a way to cost a job."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from memfit.errors import InputError
from memfit.runtime.torch.tracing.job import TorchJob

# Tracing computes token ids and masks for real, so the search for a batch ends somewhere.
MOST_TOKENS = 1 << 21
_MOST_ALLOCATIONS = 1 << 20


@dataclass(frozen=True)
class Fitting:
    limits: Callable[[TorchJob], tuple[int, int]]  # a job's safe limits: on the host, and on the GPU
    budgets: tuple[int | None, int | None]

    def load(self, job: TorchJob) -> float:
        """The share of its tightest budget that a job needs."""
        return max(
            limit / budget for limit, budget in zip(self.limits(job), self.budgets, strict=True) if budget
        )

    def max_batch_size(self, job: TorchJob) -> int:
        def load(size: int) -> float:
            try:
                return self.load(replace(job, batch_size=size))
            except InputError:  # a decoder's classifier with no padding token takes one text at a time
                return math.inf

        return largest(load, job.batch_size, max(job.batch_size, MOST_TOKENS // job.length))

    def max_allocations(self, job: TorchJob) -> int:
        most = 1 if job.trains else _MOST_ALLOCATIONS
        return largest(
            lambda count: self.load(replace(job, allocations=count)), max(1, job.allocations), most
        )

    def suggestions(self, job: TorchJob, max_batch_size: int, max_allocations: int) -> list[dict[str, Any]]:
        """Each change alone, with its figure; and if none is enough, all of them together."""
        found: list[dict[str, Any]] = []
        together: dict[str, Any] = {}
        for change, options in _changes(job, max_batch_size, max_allocations):
            try:
                changed = replace(job, **options)
                if self.load(changed) < self.load(job):
                    found.append(self._describe(change, options, changed))
                    together |= options
            except InputError:  # such as checkpointing, in a model that has none
                continue
        if len(found) > 1 and not any(suggestion["fits"] for suggestion in found):
            found.append(self._describe("all of these together", together, replace(job, **together)))
        return found

    def _describe(self, change: str, options: dict[str, Any], job: TorchJob) -> dict[str, Any]:
        options = {name: value for name, value in options.items() if name != "accumulation"}  # not a flag
        flags = (
            f"--{name.replace('_', '-')} {value}".removesuffix(" True") for name, value in options.items()
        )
        host, device = self.limits(job)
        described = {"change": change, "flags": " ".join(flags), "safe_limit_bytes": host}
        return (
            described
            | ({"device_safe_limit_bytes": device} if job.on_cuda else {})
            | {"fits": self.load(job) <= 1}
        )


def _changes(
    job: TorchJob, max_batch_size: int, max_allocations: int
) -> Iterator[tuple[str, dict[str, Any]]]:
    if job.batch_size > 1:
        size = min(max(1, max_batch_size), job.batch_size - 1)
        if job.trains:
            size = max(part for part in range(1, size + 1) if job.batch_size % part == 0)
            change = f"a smaller batch, with gradients accumulated over {job.batch_size // size} steps"
            yield change, {"batch_size": size, "accumulation": job.batch_size // size}
        else:
            yield "a smaller batch", {"batch_size": size}
    if job.allocations > 1:
        yield "fewer requests at once", {"allocations": max(1, max_allocations)}
    if job.trains and not job.checkpointing:
        yield "gradient checkpointing, which takes about a third longer", {"checkpointing": True}
    if job.dtype == "float32" and not job.autocast:
        yield "half precision, which changes the results", {"dtype": "bfloat16"}
    if job.malloc == "default" and not job.on_cuda:
        yield "running with MALLOC_MMAP_THRESHOLD_=65536, which can take a third longer", {"malloc": "fixed"}


def largest(load: Callable[[int], float], start: int, most: int) -> int:
    """The largest number up to `most` whose load is at most 1, or 0. Each load may cost a trace.

    Loads grow nearly in a straight line, so each guess is interpolated; every third one halves instead,
    in case they do not.
    """
    loads = {start: load(start)}
    low, high = (start, most + 1) if loads[start] <= 1 else (0, start)
    while high - low > 1:
        near, far = (low, high) if low and high in loads else (min(loads), max(loads))
        if loads[far] <= loads[near]:
            guess = low * 16 if low else 1
        elif len(loads) % 3 == 0 and len(loads) > 3 and high in loads:
            guess = (low + high) // 2
        else:
            guess = near + int((1 - loads[near]) * (far - near) / (loads[far] - loads[near]))
        guess = min(max(guess, low + 1), high - 1)
        loads[guess] = load(guess)
        low, high = (guess, high) if loads[guess] <= 1 else (low, guess)
    return low
