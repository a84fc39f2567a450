"""The child process that estimates. It starts as the estimated job would, so it can measure its baseline."""

import functools
import json
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from memfit.errors import InputError
from memfit.estimate import elasticsearch
from memfit.estimate.fitting import MOST_TOKENS, Fitting
from memfit.job.children import Json, answer_parent
from memfit.models.checkpoints import is_pickled
from memfit.models.settings import Settings
from memfit.runtime.torch.tracing import configs
from memfit.runtime.torch.tracing.baseline import measure_baseline
from memfit.runtime.torch.tracing.checkpoint import Checkpoint
from memfit.runtime.torch.tracing.job import TorchJob
from memfit.runtime.torch.tracing.trace import Trace

_NO_HEADERS_NOTE = (
    "the headers of the weight files could not be read, so the safe limit allows for any "
    "dtype and for untied tensors; with the headers it is usually lower"
)


def _settle_job(config: Any, options: Json, embeds: bool) -> TorchJob:
    """Fill in what the model decides, and refuse what it cannot do."""
    task = options["task"] or ("embed" if embeds else configs.own_task(config))
    if task == "embed" and options["mode"] == "training":
        raise InputError("the embed task has no loss to train on: give another --task, such as classify")
    new_tokens = options["new_tokens"] or 0
    if new_tokens and task not in ("causal-lm", "seq2seq"):
        raise InputError(f"--new-tokens is for the tasks causal-lm and seq2seq, and this one is {task}")
    limit = configs.longest_input(configs.build_empty(config, task, options["dtype"]))
    after = new_tokens if task == "causal-lm" else 0
    usual = limit or getattr(config, "n_positions", None)
    if not (options["length"] or usual):
        raise InputError(
            f"a {config.model_type} model has no maximum length to use as the default: give --length"
        )
    length = options["length"] or max(1, (usual or 0) - after)
    if limit and max(length + after, new_tokens) > limit:
        asked = f"--length {length}" + (f" with --new-tokens {new_tokens}" if new_tokens else "")
        raise InputError(f"{asked} is past the model's maximum of {limit} tokens: lower it")
    if options["batch_size"] * (length + new_tokens) > 8 * MOST_TOKENS:
        raise InputError(
            f"a batch of over {8 * MOST_TOKENS:,} tokens is too large to trace: lower --batch-size or "
            "--length"
        )
    return replace(TorchJob(**options), task=task, length=length)


def _task_notes(config: Any, job: TorchJob) -> list[str]:
    """For a task that nobody chose. A head that was left out can be most of a job's memory."""
    tasks = configs.tasks_of(config)
    if job.task != "embed" or tasks["embed"] in (config.architectures or ()):
        return []
    others = ", ".join(task for task in tasks if task != "embed")
    note = f"the config names no known task, so this is the model without a head; --task can be {others}"
    return [note] if others else []


def _checkpoints(
    config: Any, job: TorchJob, stored: tuple[Any, list[Path]] | None
) -> tuple[Checkpoint, Checkpoint, list[str]]:
    """What the best guess counts, what the safe limit counts, and notes. A config may have no weights."""
    from memfit.runtime.torch.tracing.loading import described_checkpoint, likely_checkpoint, worst_checkpoint

    if stored is None:
        likely, worst = (described_checkpoint(config, job, untied=untied) for untied in (False, True))
        return likely, worst, []
    headers, paths = stored
    worst = worst_checkpoint(config, job, headers)
    if headers is None:
        return described_checkpoint(config, job, untied=False), worst, [_NO_HEADERS_NOTE]
    likely = likely_checkpoint(config, job, headers, paths)
    # Only the file itself tells whether a pickle is of the older form.
    may_be_older = not paths and any(is_pickled(file) for _, _, file, _ in headers.values())
    return likely, replace(worst, is_mapped=likely.is_mapped and not may_be_older), []


def _curves(job: TorchJob, max_batch_size: int, peak_bytes: Callable[[TorchJob], int]) -> list[Any]:
    """For a few lengths, the peak at each of a few batch sizes that the model can take."""
    widest = max(4, 2 * job.batch_size, max_batch_size * 5 // 4)
    curves: dict[int, list[list[int]]] = {}
    for length in sorted({max(1, job.length >> halvings) for halvings in range(3)}, reverse=True):
        marked = {job.batch_size, max(1, max_batch_size)} if length == job.length else set()
        for size in sorted({1, widest // 3, 2 * widest // 3, widest} | marked):
            with suppress(InputError):
                point = [size, peak_bytes(replace(job, batch_size=size, length=length))]
                curves.setdefault(length, []).append(point)
    return list(curves.items())


def _estimate(
    config_path: str,
    stored_path: str | None,
    options: Json,
    embeds: bool,
    budgets: list[int | None],
    curves: bool,
    verifies: bool,
) -> Json:
    settings, stored = Settings(Path(config_path)), None
    if stored_path:
        headers, paths, settings.values = json.loads(Path(stored_path).read_text())
        stored = headers, list(map(Path, paths))
    config = configs.read_config(settings)
    job = _settle_job(config, options, embeds)
    if verifies and job.on_cuda:
        from memfit.runtime.torch.runner import check_device

        check_device(job.device, "--verify")
    baseline = measure_baseline(job)
    # Only now, or these would be in the baseline.
    from memfit.runtime.torch.tracing.peak import Peak, device_peak, host_peak
    from memfit.runtime.torch.tracing.tracer import trace_job

    likely, worst, notes = _checkpoints(config, job, stored)

    @functools.lru_cache(maxsize=4)
    def traced(job: TorchJob, untied: frozenset[str]) -> Trace:
        return trace_job(config, job, untied)

    def peaks_with(job: TorchJob, checkpoint: Checkpoint) -> tuple[Peak, Peak]:
        trace = traced(replace(job, malloc="default", allocations=1), checkpoint.untied)
        host = host_peak(job, trace, checkpoint, baseline.loaded_bytes, baseline.running_bytes)
        return host, device_peak(job, trace) if job.on_cuda else host

    @functools.cache
    def peaks(job: TorchJob) -> tuple[Peak, Peak]:
        guess = peaks_with(job, likely)
        most = (
            guess
            if (worst.sources, worst.is_mapped) == (likely.sources, likely.is_mapped)
            else peaks_with(job, worst)
        )
        host, device = (
            replace(one, safe_limit_bytes=max(one.safe_limit_bytes, other.safe_limit_bytes))
            for one, other in zip(guess, most, strict=True)
        )
        return host, device

    def fields(peak: Peak) -> Json:
        totals = {"peak_bytes": peak.peak_bytes, "safe_limit_bytes": peak.safe_limit_bytes}
        parts = {f"{name}_bytes": size for name, size in peak.parts.items()}
        return totals | parts | {"per_allocation_memory_bytes": peak.request_bytes}

    host, device = peaks(job)
    weights_bytes = traced(replace(job, malloc="default", allocations=1), likely.untied).weights_bytes
    answer: Json = fields(host) | {
        "per_deployment_memory_bytes": weights_bytes,
        "elasticsearch_bytes": elasticsearch.reserved_bytes(
            weights_bytes, weights_bytes, host.request_bytes, job.allocations
        ),
        "job": {name: value for name, value in asdict(job).items() if name != "accumulation"},
        "device": fields(device) if job.on_cuda else None,
        "notes": notes + ([] if options["task"] or embeds else _task_notes(config, job)),
    }
    if any(budgets):
        fitting = Fitting(
            lambda job: (peaks(job)[0].safe_limit_bytes, peaks(job)[1].safe_limit_bytes),
            (budgets[0], budgets[1]),
        )
        fits, most = fitting.load(job) <= 1, (fitting.max_batch_size(job), fitting.max_allocations(job))
        answer |= {"fits": fits, "max_batch_size": most[0], "max_allocations": most[1]}
        answer["suggestions"] = [] if fits else fitting.suggestions(job, *most)
    if curves:
        answer["curves"] = _curves(job, answer.get("max_batch_size", 0), lambda job: peaks(job)[1].peak_bytes)
    return answer


if __name__ == "__main__":
    answer_parent(_estimate)
