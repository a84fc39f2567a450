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
        None, one_of(*MODEL_CLASSES), f"{', '.join(MODEL_CLASSES)} (default: what the model is)"
    )
    mode: str = option("inference", one_of("inference", "training"), "inference (the default) or training")
    batch_size: int = option(1, whole_number(1), "default: 1")
    length: int | None = option(None, whole_number(1), "tokens in each input (default: the model's maximum)")
    dtype: str = option("float32", one_of(*DTYPES), f"{', '.join(DTYPES)} (default: float32)")
    optimizer: str = option("adamw", one_of(*OPTIMIZERS), f"{', '.join(OPTIMIZERS)} (default: adamw)")
    checkpointing: bool = option(False, SWITCH, "gradient checkpointing")
    autocast: str | None = option(None, one_of(*DTYPES[1:]), "mixed precision: bfloat16 or float16", "DTYPE")
    lora_rank: int | None = option(None, whole_number(1), "PEFT's default LoRA, of this rank", "R")
    new_tokens: int | None = option(None, whole_number(1), "generate this many tokens after each input")
    allocations: int = option(1, whole_number(), "requests at once, on one copy of the weights")
    malloc: str = option("default", one_of("default", "fixed"), "fixed: with MALLOC_MMAP_THRESHOLD_=65536")
    device: str = option("cpu", DEVICE, "cpu (the default) or cuda; no GPU is needed to ask")

    def check(self) -> None:
        super().check()
        if self.mode == "training" and (self.new_tokens or self.allocations != 1):
            raise InputError("--new-tokens and --allocations are for inference: leave them out, or --mode")
        if self.mode == "inference" and self.checkpointing:
            raise InputError("--checkpointing is for training: add --mode training")


@dataclass(frozen=True, kw_only=True)
class EstimateOptions(EstimatedJobOptions):
    """the answer"""

    budget: Size | None = option(
        None, SIZE, "the job's memory: says what fits, and exits with 3 if it does not"
    )
    device_budget: Size | None = option(None, SIZE, "the same for the GPU's memory")
    verify: bool = option(False, SWITCH, "also run the job for real, and measure it")
    plot: str | None = option(None, PATH, "draw the peak by batch size and length (.png, .svg, .pdf)")
