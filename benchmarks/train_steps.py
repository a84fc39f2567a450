"""Runs the command with timers in fine-tuning's steps: `train_steps.py LOG train ...`, for train_ranks.py.

Each rank adds a line to LOG for each step, with the seconds of its parts.
"""

import json
import sys
import time
from collections import Counter

from memfit.memory.allocator import settle_process

settle_process()

from memfit.cli import main  # noqa: E402
from memfit.train.finetune.learner import FinetuneLearner  # noqa: E402

log, seconds = sys.argv.pop(1), Counter[str]()


def timed(name: str) -> None:
    call = getattr(FinetuneLearner, name)

    def run(learner: FinetuneLearner, *arguments: object) -> object:
        if name == "_sum_over_ranks":
            started = time.perf_counter()
            learner._group.totals(1)
            seconds["waiting"] += time.perf_counter() - started
        started = time.perf_counter()
        result = call(learner, *arguments)
        seconds[name] += time.perf_counter() - started
        if name == "update":
            seconds["gradient"] -= seconds["waiting"] + seconds["_sum_over_ranks"]
            with open(log, "a") as file:
                file.write(json.dumps(seconds) + "\n")
            seconds.clear()
        return result

    setattr(FinetuneLearner, name, run)


for name in ("gradient", "_sum_over_ranks", "update"):
    timed(name)
main()
