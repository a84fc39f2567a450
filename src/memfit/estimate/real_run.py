"""The child process that runs an estimated job for real."""

from contextlib import suppress
from pathlib import Path

import torch

from memfit.errors import MemfitError
from memfit.job.children import Json, answer_parent
from memfit.memory.meter import process_bytes
from memfit.runtime.torch.tracing import program
from memfit.runtime.torch.tracing.configs import first_line
from memfit.runtime.torch.tracing.job import TorchJob


def _run(folder: str, options: Json) -> Json:
    with suppress(OSError):  # should memory run out after all, the kernel ends this process and no other
        Path("/proc/self/oom_score_adj").write_text("1000")
    job = TorchJob(**options)
    try:
        torch.manual_seed(0)
        model = program.load(folder, job, as_usual=True)
        program.run(model, job)
    except Exception as error:  # whatever the model's own code raises
        raise MemfitError(f"--verify: the job failed: {first_line(error)}") from None
    device_bytes = torch.cuda.max_memory_reserved(job.device) if job.on_cuda else 0
    return {"peak_bytes": process_bytes("VmHWM"), "device_bytes": device_bytes}


if __name__ == "__main__":
    answer_parent(_run)
