"""estimate_peers.py: other ways to size each case of `estimate_cases.py`, as JSON.

None of them claims to predict a process's peak: they count weights, or one request's tensors.
"""

import functools
import json
import subprocess
import sys
from pathlib import Path

import torch
import transformers
from accelerate.commands.estimate import estimate_training_usage
from accelerate.utils import calculate_maximum_sizes
from estimate_cases import FITTED, HELD_OUT, TRAIN
from torch.profiler import ProfilerActivity, profile

from memfit.runtime.torch.tracing.program import model_class

_MIB = 1 << 20


@functools.cache
def hf_mem(name: str) -> int:
    """The checkpoint's size, from its header on the hub."""
    command = [Path(sys.executable).with_name("hf-mem"), "--model-id", name, "--json-output"]
    return int(json.loads(subprocess.check_output(command))["total_memory"])


@functools.cache
def eland_request(name: str, task: str, batch_size: int, length: int) -> int:
    """eland's method: the sum over the profiler's rows, for one text, extended to the batch from two."""
    model = model_class(task).from_pretrained(name, dtype=torch.float32)
    sums = []
    for rows in range(1, min(batch_size, 2) + 1):
        ids = torch.randint(5, model.config.vocab_size, (rows, length))
        with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
            model(input_ids=ids, **({"decoder_input_ids": ids} if task == "seq2seq" else {}))
        sums.append(profiler.key_averages().total_average().cpu_memory_usage)
    return int(sums[0] + (sums[-1] - sums[0]) * (batch_size - 1))


def sizes(name: str, task: str, batch_size: int, length: int, flags: str) -> dict[str, float | None]:
    with torch.device("meta"):
        model = model_class(task).from_config(
            transformers.AutoConfig.from_pretrained(name), dtype=torch.float32
        )
    float32 = calculate_maximum_sizes(model)[0]
    weights, trains = float32 // (2 if "float16" in flags else 1), TRAIN in flags
    return {
        "accelerate": max(estimate_training_usage(float32, "float32").values()) if trains else weights,
        "hf-mem": hf_mem(name),
        "eland's method": None if trains else float32 + eland_request(name, task, batch_size, length),
        "weights x 1.2 + 500 MiB": weights * 1.2 + 500 * _MIB,
    }


if __name__ == "__main__":
    print(json.dumps([sizes(*case) for case in FITTED + HELD_OUT]))
