"""DeBERTa, CamemBERT and ELECTRA beside transformers, at the smallest budget and at an ample one."""

import argparse
import json
from pathlib import Path

import numpy as np
from harness import Bench, mib, row, table

from support.answers import Reference
from support.models import DEBERTA, make_model

# The sizes of camembert-base, and of 2 of the 24 layers of deberta-v2-xlarge. The vocabularies are small.
_RANDOM = {
    "camembert": {"hidden": 768, "layers": 12, "heads": 12},
    "deberta-v2": {"hidden": 1536, "layers": 2, "heads": 24, "position_buckets": 256}
    | {"conv_kernel_size": 3, "conv_act": "gelu"},
}
# Each model's task, and the tokens of its longest text.
_CASES = {
    DEBERTA: ("embed", 1400),
    "cross-encoder/ms-marco-electra-base": ("rerank", 512),
    "camembert": ("embed", 512),
    "deberta-v2": ("embed", 700),
}


def compare(bench: Bench, name: str) -> None:
    task, length = _CASES[name]
    model: str | Path = (
        make_model(bench.folder / name, name, task, **_RANDOM[name]) if name in _RANDOM else name
    )
    texts = [*bench.queries()[::800], " ".join(bench.paragraphs()[:20])]
    rows = [{"text": text} | ({"query": texts[0]} if task == "rerank" else {}) for text in texts]
    wanted = np.array(list(map(Reference(model, task, length), rows)))
    job = model, bench.write("texts.jsonl", rows), "--task", task, "--max-length", length, "--budget"
    smallest = bench.predict(*job, "1MiB")[1]["smallest_budget_bytes"]
    for budget in (smallest, 2 << 30):
        run, receipt = bench.predict(*job, f"{budget}B")
        lines = (bench.folder / "out.jsonl").read_text().splitlines()
        got = np.array([[*json.loads(line).values()][-1] for line in lines])
        memory = map(mib, (budget, receipt["planned_peak_bytes"], run.peak_bytes))
        row(name, length, receipt["plan"]["weights"], *memory, f"{np.abs(got - wanted).max():.1e}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--models", nargs="+", choices=_CASES, default=list(_CASES))
    bench = Bench(__doc__, parser)
    table("Model", "Longest text", "Weights", "Budget MiB", "Planned", "Peak", "Largest difference")
    for name in bench.options.models:
        compare(bench, name)
