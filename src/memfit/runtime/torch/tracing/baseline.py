"""What Python, torch and transformers take in this environment, measured by running a tiny job."""

import gc
import tempfile
from dataclasses import dataclass, replace
from typing import Any

import torch
import transformers

from memfit.memory.allocator import trim
from memfit.memory.meter import process_bytes
from memfit.runtime.torch.tracing import program
from memfit.runtime.torch.tracing.job import MODEL_CLASSES, TorchJob

_WIDTH, _VOCABULARY = 64, 128


@dataclass(frozen=True)
class Baseline:
    loaded_bytes: int  # once a model has been loaded
    running_bytes: int  # and with the code and buffers that a job's kernels bring in


def measure_baseline(job: TorchJob) -> Baseline:
    """Call it once the real model's classes are imported, and before the tracer is."""
    tiny = replace(job, batch_size=2, length=32, device="cpu", allocations=1, new_tokens=job.new_tokens and 2)
    for task in MODEL_CLASSES:
        program.model_class(task)
    with tempfile.TemporaryDirectory() as folder:
        program.model_class(job.task).from_config(_tiny_config(job.task)).save_pretrained(folder)
        model = program.load(folder, job)
        loaded = _settled_bytes()
        program.run(model, tiny)
    if (job.autocast or job.dtype) == "float32":
        # The matrix library keeps a buffer for each thread, as large as the largest product needed.
        rows = min(job.batch_size * job.length, 2048)
        torch.nn.functional.linear(torch.ones(rows, 768), torch.ones(3072, 768))
    return Baseline(loaded, _settled_bytes())


def _settled_bytes() -> int:
    gc.collect(1)
    trim()
    return process_bytes()


def _tiny_config(task: str) -> Any:
    shared = {
        "vocab_size": _VOCABULARY,
        "hidden_size": _WIDTH,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
    }
    if task == "seq2seq":
        return transformers.T5Config(**shared, d_ff=_WIDTH, num_decoder_layers=1, decoder_start_token_id=0)
    kind = transformers.LlamaConfig if task == "causal-lm" else transformers.BertConfig
    return kind(**shared, intermediate_size=_WIDTH)
