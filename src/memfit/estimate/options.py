"""The options of `estimate`."""

from dataclasses import dataclass

from memfit.errors import InputError
from memfit.job.options import (
    DEVICE,
    PATH,
    SIZE,
    SWITCH,
    DeviceOptions,
    ModelOptions,
    Size,
    argument,
    one_of,
    option,
    whole_number,
)
from memfit.runtime.torch.tracing.job import DTYPES, MODEL_CLASSES, OPTIMIZERS


@dataclass(frozen=True, kw_only=True)
class EstimatedJobOptions(DeviceOptions, ModelOptions):
    """the job"""

    model: str = argument("MODEL", "a Hugging Face name, a folder or a config.json")
    task: str | None = option(
        None,
        one_of(*MODEL_CLASSES),
        f"{', '.join(MODEL_CLASSES)} (default: the model's own task, or else embed)",
    )
    mode: str = option(
        "inference",
        one_of("inference", "training"),
        "inference or training; embed cannot be trained (default: inference)",
    )
    batch_size: int = option(1, whole_number(1), "the inputs per batch (default: 1)")
    length: int | None = option(None, whole_number(1), "the tokens per input (default: the model's limit)")
    dtype: str = option(
        "float32", one_of(*DTYPES), f"{', '.join(DTYPES)}, whatever the checkpoint stores (default: float32)"
    )
    optimizer: str = option("adamw", one_of(*OPTIMIZERS), f"{', '.join(OPTIMIZERS)} (default: adamw)")
    checkpointing: bool = option(False, SWITCH, "train with gradient checkpointing")
    autocast: str | None = option(
        None, one_of(*DTYPES[1:]), "use mixed precision, in bfloat16 or float16", "DTYPE"
    )
    lora_rank: int | None = option(
        None, whole_number(1), "add PEFT's default LoRA adapter, of this rank", "R"
    )
    new_tokens: int | None = option(
        None, whole_number(1), "generate this many tokens after each input, greedily and with a cache"
    )
    allocations: int = option(
        1, whole_number(), "the concurrent requests that share one copy of the weights (default: 1)"
    )
    malloc: str = option(
        "default",
        one_of("default", "fixed"),
        "default, or fixed if the job runs with MALLOC_MMAP_THRESHOLD_=65536",
    )
    device: str = option("cpu", DEVICE, "cpu or cuda; the estimate itself needs no GPU (default: cpu)")

    def check(self) -> None:
        super().check()
        if self.mode == "training" and (self.new_tokens or self.allocations != 1):
            raise InputError(
                "--new-tokens and --allocations are for inference: leave them out, or use --mode inference"
            )
        if self.mode == "inference" and self.checkpointing:
            raise InputError("--checkpointing is for training: add --mode training")


@dataclass(frozen=True, kw_only=True)
class EstimateOptions(EstimatedJobOptions):
    """the answer"""

    budget: Size | None = option(
        None, SIZE, "the memory that the job may use: say what fits, and exit with 3 if the job does not"
    )
    device_budget: Size | None = option(None, SIZE, "the GPU memory that the job may use")
    verify: bool = option(False, SWITCH, "also download the weights, run the job and measure its memory")
    plot: str | None = option(
        None, PATH, "plot peak memory by batch size and length, as .png, .svg or .pdf (needs the plot extra)"
    )
