"""What `train` prints."""

from typing import Any

from memfit.job import report
from memfit.job.report import format_seconds
from memfit.memory.receipt import Receipt
from memfit.memory.sizes import format_size
from memfit.train.scores import describe_scores

_MOST_LABELS = 20


def describe_epoch(record: dict[str, Any], epochs: int, best_epoch: int) -> str:
    rate = record["words"] / max(record["seconds"], 1e-3)
    line = f"epoch {record['epoch']}/{epochs}: loss {record['loss']:.4f}, "
    line += f"{format_seconds(record['seconds'])}, {rate:,.0f} words/s"
    if "validation" not in record:
        return line
    verdict = "the best so far" if best_epoch == record["epoch"] else f"epoch {best_epoch} is the best"
    line += f"; validation F1 {100 * record['validation']['f1']:.2f}, {verdict}"
    return "\n  ".join([line, *describe_scores(record["validation"], _MOST_LABELS)])


def describe_test(scores: dict[str, Any], epoch: int) -> str:
    line = f"test F1 {100 * scores['f1']:.2f}, with the model of epoch {epoch}"
    return "\n  ".join([line, *describe_scores(scores, _MOST_LABELS)])


def describe_dry_run(receipt: Receipt) -> str:
    plan = receipt.plan
    disk = f"about {format_size(plan['disk_bytes'])} at the most; "
    disk += f"the model keeps {format_size(plan['model_bytes'])}"
    if plan.get("cache_bytes"):
        disk += f", and the cache in {plan['cache']} {format_size(plan['cache_bytes'])}"
    whole, first, epoch = (
        format_seconds(plan[f"estimated_{part}seconds"]) for part in ("", "preparing_", "epoch_")
    )
    time = f"about {whole}: {first} to prepare, then {plan['epochs']:,} x {epoch} for an epoch "
    time += f"of {plan['estimated_rows']:,} sentences"
    own = {"disk": f"disk    {disk}", "time": f"time    {time}"}
    return "\n".join(own.get(line[:4], line) for line in report.describe_dry_run(receipt).split("\n"))
