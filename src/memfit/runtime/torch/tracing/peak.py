"""From a trace to the peak memory of the whole process, part by part. Pure arithmetic."""

from dataclasses import dataclass
from statistics import fmean

from memfit.memory.sizes import MIB, round_up
from memfit.runtime.torch.tracing import cuda_cache
from memfit.runtime.torch.tracing.checkpoint import Checkpoint
from memfit.runtime.torch.tracing.glibc import heap_peaks
from memfit.runtime.torch.tracing.job import PARTS, TorchJob
from memfit.runtime.torch.tracing.trace import Trace

# What a safe limit adds to the runtime and to the tensors, and how many times the worst replay's waste it
# allows. Fitted on the first group of `benchmarks/estimate_cases.py`.
_RUNTIME_MARGIN, _TENSOR_MARGIN, _WASTE_MARGIN = 0.08, 0.04, 1.5
# The training jobs of that group wasted this many times what their replays did, on average.
_TRAINING_WASTE = 1.25
_DEVICE_MARGIN = 0.1  # not fitted: nothing has been measured on a GPU


@dataclass(frozen=True)
class Peak:
    parts: dict[str, int]
    safe_limit_bytes: int
    request_bytes: int = 0  # what each further request at once adds

    @property
    def peak_bytes(self) -> int:
        return sum(self.parts.values())


def host_peak(
    job: TorchJob, trace: Trace, checkpoint: Checkpoint, loaded_bytes: int, running_bytes: int
) -> Peak:
    """The last two are the runtime's own size once a model is loaded, and while it runs."""
    loading = {"runtime": loaded_bytes, "weights": checkpoint.loading_bytes(trace)}
    loading_doubt = checkpoint.loading_bytes(trace, at_most=True) - loading["weights"]
    if job.on_cuda:
        # Every weight passes through the host, and is copied once CUDA has started.
        passing = checkpoint.whole_bytes(trace)
        moving = {"runtime": running_bytes + cuda_cache.HOST_LIBRARY_BYTES, "weights": passing}
        return _highest([(loading, loading_doubt), (moving, 0)])
    tensors = trace.peak_parts()
    live = sum(tensors.values())
    heaps = [live] if job.malloc == "fixed" else heap_peaks(trace, job.trains)
    if job.trains:
        heaps = [live + int(_TRAINING_WASTE * (heap - live)) for heap in heaps]
    request = {**tensors, "allocator": max(0, int(fmean(heaps)) - live)}
    weights = checkpoint.resident_bytes(trace)
    running = {name: size * job.allocations for name, size in request.items()}
    running |= {"runtime": running_bytes, "weights": weights}
    doubt = checkpoint.resident_bytes(trace, job.allocations, at_most=True) - weights
    doubt += job.allocations * (int(_WASTE_MARGIN * (heaps[-1] - live)) - request["allocator"])
    return _highest([(loading, loading_doubt), (running, doubt)], sum(request.values()))


def device_peak(job: TorchJob, trace: Trace) -> Peak:
    tensors = trace.peak_parts()
    live, reserved = sum(tensors.values()), cuda_cache.reserved_bytes(trace)
    request = {**tensors, "allocator": reserved - trace.weights_bytes - live}
    parts = {"runtime": cuda_cache.CONTEXT_BYTES, "weights": trace.weights_bytes}
    parts |= {name: size * job.allocations for name, size in request.items()}
    return Peak(parts, round_up(int(sum(parts.values()) * (1 + _DEVICE_MARGIN))), sum(request.values()))


def _highest(phases: list[tuple[dict[str, int], int]], request_bytes: int = 0) -> Peak:
    """Each phase is its parts, and how much more than their sum it is known that it may take."""

    def safe(parts: dict[str, int], doubt: int) -> int:
        total, runtime = sum(parts.values()), parts["runtime"]
        return total + doubt + int(_RUNTIME_MARGIN * runtime + _TENSOR_MARGIN * (total - runtime))

    parts = max((parts for parts, _ in phases), key=lambda parts: sum(parts.values()))
    limit = round_up(max(safe(*phase) for phase in phases), MIB)
    return Peak({name: parts.get(name, 0) for name in PARTS}, limit, request_bytes)
