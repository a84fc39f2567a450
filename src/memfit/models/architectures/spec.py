"""An encoder, described in the terms that the backend runs. Adapters fill this in from a config."""

from dataclasses import dataclass

from memfit.errors import InputError
from memfit.models.settings import Settings

# transformers' names for activations, and ours.
_ACTIVATIONS = {
    "gelu": "gelu",
    "gelu_python": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu": "relu",
    "silu": "silu",
    "swish": "silu",
}


@dataclass(frozen=True)
class DenseSpec:
    """A linear layer whose tensors are `name`.weight and `name`.bias, and what follows it."""

    name: str
    inputs: int
    outputs: int
    activation: str | None = None
    bias: bool = True


@dataclass(frozen=True)
class LayerNames:
    """Where a layer's modules are stored. `stem` takes the layer's number."""

    stem: str
    query: str
    key: str
    value: str
    mix: str  # the projection after attention
    mix_norm: str
    expand: str
    shrink: str
    shrink_norm: str


@dataclass(frozen=True)
class ModelShape:
    """What a task needs to know of any model."""

    hidden: int
    vocabulary: int
    positions: int

    @property
    def max_tokens(self) -> int:
        return self.positions

    def head_layers(self, task: str, outputs: int) -> tuple[DenseSpec, ...]:
        """What a task applies to the backend's output; nothing, where the backend runs the head itself."""
        return ()


@dataclass(frozen=True)
class EncoderSpec(ModelShape):
    """A post-norm transformer encoder with learned positions."""

    prefix: str  # of the encoder's tensors, in a checkpoint with a head
    tokenizer_class: str  # what transformers assumes when the tokenizer's settings name none
    layers: int
    heads: int
    inner: int  # the width of the feed-forward block
    token_types: int  # 0 where there is no table of them
    activation: str
    norm_epsilon: float
    names: LayerNames
    # The layer between the first token's state and a whole text's label scores, and the latter's name.
    pooler: DenseSpec
    classifier: str
    # If set, positions count from the number after this id, and the token itself takes none.
    padding_id: int | None = None
    distance_buckets: int = 0  # of a learned bias on attention, by the distance between two tokens

    @property
    def max_tokens(self) -> int:
        return self.positions if self.padding_id is None else self.positions - self.padding_id - 1

    def head_layers(self, task: str, outputs: int) -> tuple[DenseSpec, ...]:
        if task in ("ner", "qa"):
            return (DenseSpec("classifier" if task == "ner" else "qa_outputs", self.hidden, outputs),)
        return self.pooler, DenseSpec(self.classifier, self.hidden, outputs)

    def layer_tensors(self, layer: int) -> dict[str, tuple[str, tuple[int, ...]]]:
        """For each role, such as `query.weight`: the stored tensor's name and shape."""
        hidden, inner = self.hidden, self.inner
        shapes: dict[str, tuple[int, ...]] = {
            **dict.fromkeys(("query", "key", "value", "mix"), (hidden, hidden)),
            "mix_norm": (hidden,),
            "expand": (inner, hidden),
            "shrink": (hidden, inner),
            "shrink_norm": (hidden,),
        }
        stem = self.names.stem.format(layer)
        return {
            f"{role}.{part}": (f"{stem}{getattr(self.names, role)}.{part}", part_shape)
            for role, shape in shapes.items()
            for part, part_shape in (("weight", shape), ("bias", shape[:1]))
        }


def read_activation(config: Settings, key: str) -> str:
    name = config.get(key, "gelu")
    if name not in _ACTIVATIONS:
        raise InputError(f"{config.path}: {key} {name!r} is not supported, only {', '.join(_ACTIVATIONS)}")
    return _ACTIVATIONS[name]
