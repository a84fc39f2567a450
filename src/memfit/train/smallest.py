"""The child process that finds the budget that `memfit train` would name for a model, on full-length rows."""

import json
import os
import tempfile
from pathlib import Path
from typing import Any

from memfit.errors import DoesNotFit
from memfit.job.children import Json, answer_parent
from memfit.memory.allocator import settle_process


def _rows(task: str, length: int) -> list[Json]:
    words = ["a"] * length
    text = " ".join(words)
    if task == "ner":
        return [{"tokens": words, "tags": ["B-PER"] + ["O"] * (length - 1)}]
    if task == "qa":
        return [{"question": "a", "context": text, "answers": {"text": ["a"], "answer_start": [0]}}]
    return [{"text": text, "label": label} for label in ("yes", "no")]


def _answer(**given: Any) -> Json:
    from memfit.train.job import run_train
    from memfit.train.options import TrainOptions

    with tempfile.TemporaryDirectory() as folder:
        rows = Path(folder, "rows.jsonl")
        lines = "".join(f"{json.dumps(row)}\n" for row in _rows(given["task"], given["max_length"]))
        rows.write_text(lines * 2)
        given |= {"inputs": rows, "output": os.path.join(folder, "model"), "quiet": True}
        try:
            # A refusal comes before the weights are downloaded.
            run_train(TrainOptions.parse(given | {"budget": "1MiB"}), whole_process=True)
        except DoesNotFit as refusal:
            return {"bytes": refusal.smallest_budget_bytes}
    raise AssertionError("no job fits in 1 MiB")


if __name__ == "__main__":
    settle_process()
    answer_parent(_answer)
