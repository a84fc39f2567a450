"""`memfit.estimate`."""

from memfit.api.paths import AnyPath
from memfit.estimate.job import run_estimate
from memfit.estimate.options import EstimateOptions
from memfit.estimate.result import Estimate


def estimate(
    model: AnyPath,
    *,
    task: str | None = None,
    mode: str = "inference",
    batch_size: int = 1,
    length: int | None = None,
    dtype: str = "float32",
    optimizer: str = "adamw",
    checkpointing: bool = False,
    autocast: str | None = None,
    lora_rank: int | None = None,
    new_tokens: int | None = None,
    allocations: int = 1,
    malloc: str = "default",
    device: str = "cpu",
    revision: str | None = None,
    subfolder: str | None = None,
    budget: str | int | None = None,
    device_budget: str | int | None = None,
    verify: bool = False,
    plot: AnyPath | None = None,
) -> Estimate:
    """The peak memory of an ordinary `transformers` job on `model`, from its config alone.

    The budgets are that job's. One that is too small raises nothing: `fits` is False, and `suggestions`
    says what would help. The work is done in a child process, so the caller never imports torch.
    """
    return run_estimate(EstimateOptions.parse(locals()))
