"""An estimate, for people to read."""

from typing import Any

from memfit.estimate.elasticsearch import node_bytes
from memfit.estimate.result import Estimate, estimate_fields
from memfit.memory.sizes import MIB, format_size, round_up
from memfit.runtime.torch.tracing.job import PARTS


def describe_job(job: dict[str, Any]) -> str:
    words = [f"{job['task']} {job['mode']}", f"{job['batch_size']} x {job['length']} tokens", job["dtype"]]
    extras = {
        f"{job['new_tokens']} new tokens": job["new_tokens"],
        job["optimizer"]: job["mode"] == "training",
        "checkpointing": job["checkpointing"],
        f"autocast to {job['autocast']}": job["autocast"],
        f"LoRA rank {job['lora_rank']}": job["lora_rank"],
        f"{job['allocations']} allocations": job["allocations"] != 1,
        "fixed malloc": job["malloc"] == "fixed",
    }
    return ", ".join(words + [word for word, applies in extras.items() if applies])


def _describe_limit(estimate: Estimate) -> str:
    host, *device = (
        f"{round_up(size) // MIB}MiB"
        for size in (
            estimate.safe_limit_bytes,
            *([estimate.device["safe_limit_bytes"]] if estimate.device else []),
        )
    )
    gpu = f", and use a GPU with {device[0]} free" if device else ""
    return f"Set a memory limit of {host} for this transformers job{gpu}."


def format_table(model: str, estimate: Estimate, own_job: str) -> str:
    """`own_job` says what memfit itself would need."""
    columns = [estimate_fields(estimate), *([estimate.device] if estimate.device else [])]
    lines = [
        _describe_limit(estimate),
        *own_job.splitlines(),
        "",
        f"{model}: {describe_job(estimate.job)}",
        "",
    ]
    if estimate.device:
        lines.append(f"{'host':>24}{'GPU':>12}")
    rows = {part: f"  {part}" for part in PARTS} | {"peak": "peak", "safe_limit": "safe limit"}
    for name, label in (rows | {"measured_peak": "measured"}).items():
        if any(sizes := [column.get(f"{name}_bytes", 0) for column in columns]):
            lines.append(
                f"{label:<13}" + " ".join(f"{format_size(size) if size else '-':>11}" for size in sizes)
            )
    if estimate.job["mode"] == "inference" and not estimate.device and estimate.elasticsearch_bytes:
        usual, automatic = map(format_size, node_bytes(estimate.elasticsearch_bytes))
        lines += [
            "",
            f"Elasticsearch would reserve {format_size(estimate.elasticsearch_bytes)} "
            f"({format_size(estimate.per_deployment_memory_bytes)} per deployment, "
            f"{format_size(estimate.per_allocation_memory_bytes)} per allocation).",
            f"That takes a node of {usual}, or a dedicated ML node of {automatic} with automatic sizing.",
        ]
    if estimate.fits is not None:
        allocations = f"; most allocations: {estimate.max_allocations}" * (
            estimate.job["mode"] == "inference"
        )
        verdict = "It fits the budget" if estimate.fits else "It does not fit the budget"
        lines += ["", f"{verdict}. Largest batch: {estimate.max_batch_size}{allocations}."]
    for suggestion in estimate.suggestions or ():
        size = format_size(suggestion.get("device_safe_limit_bytes", suggestion["safe_limit_bytes"]))
        verdict = "fits" if suggestion["fits"] else "still over"
        lines.append(f"  {size:>9}  {verdict:<10}  {suggestion['change']} ({suggestion['flags']})")
    return "\n".join(lines + [f"\nnote: {note}" for note in estimate.notes])
