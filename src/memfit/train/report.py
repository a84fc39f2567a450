"""What `train` prints."""

from typing import Any

from memfit.job.report import format_seconds
from memfit.train.scores import describe_scores

_MOST_LABELS = 20


def describe_epoch(record: dict[str, Any], epochs: int, best_epoch: int, losses: str) -> str:
    rate = record[losses] / max(record["seconds"], 1e-3)
    line = f"epoch {record['epoch']}/{epochs}: loss {record['loss']:.4f}, "
    line += f"{format_seconds(record['seconds'])}, {rate:,.{0 if rate >= 100 else 1}f} {losses}/s"
    if "validation" not in record:
        return line
    verdict = "the best so far" if best_epoch == record["epoch"] else f"epoch {best_epoch} is the best"
    line += f"; validation F1 {100 * record['validation']['f1']:.2f}, {verdict}"
    if "accuracy" in record["validation"]:  # a classifier has many quick epochs
        return f"{line}; accuracy {100 * record['validation']['accuracy']:.2f}"
    return "\n  ".join([line, *describe_scores(record["validation"], _MOST_LABELS)])


def describe_test(scores: dict[str, Any], epoch: int) -> str:
    line = f"test F1 {100 * scores['f1']:.2f}, with the model of epoch {epoch}"
    return "\n  ".join([line, *describe_scores(scores, _MOST_LABELS)])
