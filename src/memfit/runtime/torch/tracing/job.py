"""An ordinary `transformers` job, as its options. Nothing here imports torch."""

from dataclasses import dataclass

# Each task's class in transformers.
MODEL_CLASSES = {
    "embed": "AutoModel",
    "classify": "AutoModelForSequenceClassification",
    "ner": "AutoModelForTokenClassification",
    "qa": "AutoModelForQuestionAnswering",
    "fill-mask": "AutoModelForMaskedLM",
    "causal-lm": "AutoModelForCausalLM",
    "seq2seq": "AutoModelForSeq2SeqLM",
}
DTYPES = ("float32", "bfloat16", "float16")
OPTIMIZERS = {"adamw": "AdamW", "sgd": "SGD"}
STEPS = 3
# What its peak is made of.
PARTS = ("runtime", "weights", "activations", "gradients", "optimizer", "allocator")


@dataclass(frozen=True)
class TorchJob:
    """Loads a model, then takes `STEPS` steps on full batches of random tokens."""

    task: str
    batch_size: int
    length: int
    mode: str = "inference"
    dtype: str = "float32"
    optimizer: str = "adamw"
    checkpointing: bool = False
    device: str = "cpu"
    autocast: str | None = None
    lora_rank: int | None = None
    new_tokens: int | None = None
    malloc: str = "default"
    allocations: int = 1
    accumulation: int = 1  # batches to an optimizer step; from the second on, the gradients are all there

    @property
    def trains(self) -> bool:
        return self.mode == "training"

    @property
    def on_cuda(self) -> bool:
        return self.device != "cpu"
