"""Does the smallest budget hold, and is it used? Every family and task, then the headline jobs."""

import itertools
from typing import Any

from harness import HEADLINE_JOBS, Bench, mib, row, table

from support.models import FAMILIES, TASKS, make_model


def rows_for(task: str, texts: list[str]) -> list[dict[str, str]]:
    if task == "qa":
        return [{"question": "Where was it first seen?", "context": text} for text in texts]
    return [
        {"query": "lobster fishing", "text": text} if task == "rerank" else {"text": text} for text in texts
    ]


def report(name: str, peak_bytes: int, receipt: dict[str, Any]) -> bool:
    plan, budget, planned = receipt["plan"], receipt["budget_bytes"], receipt["planned_peak_bytes"]
    way = f"{plan['weights']}, {plan['threads']} x {plan['batch_tokens']}"
    row(name, way, mib(budget), mib(planned), mib(peak_bytes), f"{peak_bytes / budget:.0%}")
    return bool(peak_bytes <= planned <= budget)


def main(bench: Bench) -> None:
    paragraphs, held = bench.paragraphs(), []
    columns = "Weights, threads x tokens", "Budget MiB", "Planned", "Measured", "Used"
    # Two layers fill the same buffers as twelve. Half of the models have MiniLM's width, half BERT-base's.
    table("Random weights, at the budget that a refusal names", *columns)
    for number, (family, task) in enumerate(itertools.product(FAMILIES, TASKS)):
        hidden = (384, 768)[number % 2]
        model = make_model(bench.folder / "model" / family, family, task, hidden=hidden, heads=12, layers=2)
        source = bench.write("rows.jsonl", rows_for(task, paragraphs[: 300 if hidden == 384 else 150]))
        _, refusal = bench.predict(model, source, "--budget", "1MiB")
        run, receipt = bench.predict(model, source, "--budget", f"{refusal['smallest_budget_bytes']}B")
        held.append(report(f"{family} {task}, {hidden} wide", run.peak_bytes, receipt))

    table("300 paragraphs", *columns)
    source = bench.write("rows.jsonl", rows_for("embed", paragraphs[:300]))
    for model, task, budget in HEADLINE_JOBS:
        _, refusal = bench.predict(model, source, "--task", task, "--budget", "1MiB")
        for size in (budget, f"{refusal['smallest_budget_bytes']}B"):
            run, receipt = bench.predict(model, source, "--task", task, "--budget", size)
            held.append(report(model, run.peak_bytes, receipt))
    if not all(held):
        raise SystemExit("a job passed its plan")


if __name__ == "__main__":
    main(Bench(__doc__))
