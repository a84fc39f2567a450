"""What `estimate` gives."""

from dataclasses import asdict, dataclass
from typing import Any


@dataclass(frozen=True, kw_only=True)
class Estimate:
    """An ordinary `transformers` job's memory. With CUDA these are the host's, and `device` the GPU's."""

    peak_bytes: int  # the best guess; the six parts below sum to it
    safe_limit_bytes: int  # the container limit to set
    runtime_bytes: int
    weights_bytes: int
    activations_bytes: int
    gradients_bytes: int
    optimizer_bytes: int
    allocator_bytes: int
    per_deployment_memory_bytes: int
    per_allocation_memory_bytes: int
    elasticsearch_bytes: int
    job: dict[str, Any]  # what was estimated, with the defaults filled in
    notes: list[str]
    device: dict[str, int] | None = None

    # With a budget. A job fits if its safe limit does.
    fits: bool | None = None
    max_batch_size: int | None = None
    max_allocations: int | None = None
    suggestions: list[dict[str, Any]] | None = None

    measured_peak_bytes: int | None = None  # with `verify`


def estimate_fields(estimate: Estimate) -> dict[str, Any]:
    return {name: value for name, value in asdict(estimate).items() if value is not None}
