"""An encoder, described in the terms that the backend runs. Adapters fill this in from a config."""

from collections.abc import Iterable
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
    "tanh": "tanh",
}
_LONGEST_RELATIVE = 32768


@dataclass(frozen=True)
class NormSpec:
    """A layer norm whose tensors are `name`.weight and `name`.bias."""

    name: str
    epsilon: float
    bias: bool = True


@dataclass(frozen=True)
class DenseSpec:
    """A linear layer whose tensors are `name`.weight and `name`.bias, and what follows it."""

    name: str
    inputs: int
    outputs: int
    activation: str | None = None
    bias: bool = True
    norm: NormSpec | None = None  # after the activation


@dataclass(frozen=True)
class Names:
    """Where a model's modules are stored; None for one that it lacks.

    Those after `stem`, which takes a layer's number, are a layer's. Roles that name the same module share
    its rows, in the order of these fields.
    """

    stem: str
    query: str
    key: str
    value: str
    mix: str  # the projection after attention
    attention_norm: str
    gate: str | None  # if there is one, it is what is activated, and `expand` multiplies it
    expand: str
    shrink: str
    feed_norm: str
    query_norm: str | None = None  # over each head
    key_norm: str | None = None

    words: str = "embeddings.word_embeddings"
    positions: str | None = "embeddings.position_embeddings"
    types: str = "embeddings.token_type_embeddings"
    first_norm: str | None = "embeddings.LayerNorm"
    last_norm: str | None = None


ATTENTION_ROLES = frozenset(("query", "key", "value", "mix"))
FEED_ROLES = frozenset(("gate", "expand", "shrink"))
NORM_ROLES = frozenset(("attention_norm", "feed_norm", "first_norm", "last_norm"))


@dataclass(frozen=True)
class Tensor:
    """A run of the rows of a stored tensor."""

    name: str
    shape: tuple[int, ...]
    stored_shape: tuple[int, ...]
    first_row: int = 0


@dataclass(frozen=True)
class Rotary:
    """Positions as turns of the pairs that a head's two halves form."""

    base: float
    # A text of more than `trained` tokens gets a larger base ("dynamic NTK"), the more so with this factor.
    stretch: float = 0.0
    trained: int = 0


@dataclass(frozen=True)
class RelativeSpec:
    """A table with a vector for each bucket of distance, of which every layer makes keys and queries."""

    table: str
    norm: str | None  # over its rows
    buckets: int  # on each side of zero
    # If set, only half of them have one distance each. The others widen by a constant factor, up to this one.
    farthest: int | None
    # A layer's modules that make the keys and the queries; None where attention has no such term.
    key: str | None
    query: str | None

    @property
    def sides(self) -> dict[str, str]:
        return {side: module for side, module in (("keys", self.key), ("queries", self.query)) if module}

    def rows(self, max_length: int) -> int:
        """At least as many of the table's rows as texts of this length use."""
        return min(2 * self.buckets, 2 * max_length - 1)


@dataclass(frozen=True)
class ConvolutionSpec:
    """Over the embeddings of `taps` neighbouring tokens. It is added to the first layer's states."""

    name: str
    taps: int
    activation: str
    norm: str  # after that sum


@dataclass(frozen=True)
class AttentionSpec:
    """How many tokens before and after itself a token sees. None is all of them."""

    before: int | None = None
    after: int | None = None
    rotary: Rotary | None = None

    def keys(self, start: int, end: int, length: int) -> tuple[int, int]:
        """The range of positions that the queries from `start` to `end` see."""
        return (
            0 if self.before is None else max(0, start - self.before),
            length if self.after is None else min(length, end + self.after),
        )


@dataclass(frozen=True)
class ModelShape:
    """What a task needs to know of any model."""

    hidden: int
    vocabulary: int
    positions: int

    @property
    def max_tokens(self) -> int:
        return self.positions

    @property
    def longest_tokens(self) -> int:
        """The most that a job may ask for. It is more than `max_tokens` where that is only a default."""
        return self.max_tokens

    @property
    def takes_any_length(self) -> bool:
        """Whether `positions` is only a setting, with no table behind it."""
        return False

    @property
    def fewest_tokens(self) -> int:
        """Of an empty text."""
        return 2

    def head_layers(self, task: str, outputs: int) -> tuple[DenseSpec, ...]:
        """What a task applies to the backend's output; nothing, where the backend runs the head itself."""
        return ()


@dataclass(frozen=True)
class EncoderSpec(ModelShape):
    """A stack of transformer layers. The defaults are BERT's."""

    prefix: str  # of the encoder's tensors, in a checkpoint with a head
    tokenizer_class: str  # what transformers assumes when the tokenizer's settings name none
    layers: int
    heads: int
    key_heads: int  # each serves `heads // key_heads` neighbouring heads of queries
    head_width: int
    inner: int  # the width of the feed-forward block
    token_types: int  # 0 where there is no table of them
    activation: str
    norm_epsilon: float
    names: Names
    # The layer between a text's state and its label scores, and the name of the one that gives them.
    pooler: DenseSpec | None
    classifier: str
    pools_mean: bool = False  # whether a text's state is the mean of its tokens', and not the first one's
    pools_tokens: bool = False  # whether each token's state passes through `pooler` too
    token_classifier: str = "classifier"
    span_classifier: str = "qa_outputs"
    # If set, positions count from the number after this id, and the token itself takes none.
    padding_id: int | None = None
    distance_buckets: int = 0  # of a learned bias on attention, by the distance between two tokens
    attention: tuple[AttentionSpec, ...] = (AttentionSpec(),)  # by layer; the pattern repeats
    biased: frozenset[str] = ATTENTION_ROLES | FEED_ROLES | NORM_ROLES
    # Norms come before each block, and not after its sum. The first layer's is `first_norm`, if there is one.
    pre_norm: bool = False
    rms_norm: bool = False  # norms do not take the mean away
    other_names: Names | None = None  # that some checkpoints use
    other_prefix: str = ""
    text_pooler: DenseSpec | None = None  # makes `pooler_output` of the first token's state
    # Widens embeddings that are not as wide as the states: before `first_norm`, or else after it.
    projection: DenseSpec | None = None
    projects_after_norm: bool = False
    relative: RelativeSpec | None = None
    score_terms: int = 1  # attention's scores are scaled as a sum of so many products
    convolution: ConvolutionSpec | None = None

    @property
    def max_tokens(self) -> int:
        return self.positions if self.padding_id is None else self.positions - self.padding_id - 1

    @property
    def longest_tokens(self) -> int:
        is_open = self.relative and self.takes_any_length  # its last bucket has all the farther distances
        return max(self.max_tokens, _LONGEST_RELATIVE) if is_open else self.max_tokens

    @property
    def takes_any_length(self) -> bool:
        return self.names.positions is None

    @property
    def fewest_tokens(self) -> int:
        return 1 if self.names.first_norm is None else 2  # a decoder's texts have no opening token

    @property
    def embedding_width(self) -> int:
        return self.projection.inputs if self.projection else self.hidden

    @property
    def query_width(self) -> int:
        return self.heads * self.head_width

    @property
    def key_width(self) -> int:
        return self.key_heads * self.head_width

    def attention_of(self, layer: int) -> AttentionSpec:
        return self.attention[layer % len(self.attention)]

    def head_layers(self, task: str, outputs: int) -> tuple[DenseSpec, ...]:
        by_token = {"ner": self.token_classifier, "qa": self.span_classifier}
        last = DenseSpec(by_token.get(task, self.classifier), self.hidden, outputs)
        return (self.pooler, last) if self.pooler and (self.pools_tokens or task not in by_token) else (last,)

    def layer_tensors(self, layer: int) -> dict[str, Tensor]:
        """By role, such as `query.weight`."""
        hidden, inner = self.hidden, self.inner
        shapes: dict[str, tuple[int, ...]] = {
            "query": (self.query_width, hidden),
            **dict.fromkeys(("key", "value"), (self.key_width, hidden)),
            "mix": (hidden, self.query_width),
            **dict.fromkeys(("gate", "expand"), (inner, hidden)),
            "shrink": (hidden, inner),
            **dict.fromkeys(("attention_norm", "feed_norm"), (hidden,)),
            **dict.fromkeys(("query_norm", "key_norm"), (self.head_width,)),
        }
        if self.pre_norm and self.names.first_norm and layer == 0:
            del shapes["attention_norm"]
        modules = {role: module for role in shapes if (module := getattr(self.names, role))}
        stem, tensors = self.names.stem.format(layer), {}
        for role, module in modules.items():
            sharing = [other for other in modules if modules[other] == module]
            rows = [shapes[other][0] for other in sharing]
            first_row = sum(rows[: sharing.index(role)])
            for part, shape in (("weight", shapes[role]), ("bias", shapes[role][:1])):
                if part == "weight" or role in self.biased:
                    whole = (sum(rows), *shape[1:])
                    tensors[f"{role}.{part}"] = Tensor(f"{stem}{module}.{part}", shape, whole, first_row)
        return tensors

    def entrance_tensors(self) -> dict[str, Tensor]:
        """Those of the projection and the convolution, by role."""
        modules: list[tuple[str, str, tuple[int, ...], bool]] = []
        if dense := self.projection:
            modules.append(("projection", dense.name, (dense.outputs, dense.inputs), dense.bias))
        if window := self.convolution:
            modules.append(("convolution", window.name, (self.hidden, self.hidden, window.taps), True))
            modules.append(("convolution_norm", window.norm, (self.hidden,), True))
        return {
            f"{role}.{part}": Tensor(f"{name}.{part}", size, size)
            for role, name, shape, biased in modules
            for part, size in (("weight", shape), ("bias", shape[:1]))[: 1 + biased]
        }


def read_activation(config: Settings, key: str, default: str = "gelu") -> str:
    name = config.get(key, default)
    if name not in _ACTIVATIONS:
        raise InputError(f"{config.path}: {key} {name!r} is not supported, only {', '.join(_ACTIVATIONS)}")
    return _ACTIVATIONS[name]


def knows_activations(config: Settings, *keys: str) -> bool:
    return all(config.get(key, "gelu") in _ACTIVATIONS for key in keys)


def read_biased(config: Settings, **switches: Iterable[str]) -> frozenset[str]:
    """The roles of those of the config's keys that are true."""
    return frozenset(role for key, roles in switches.items() if config.get(key, False) for role in roles)


def split_evenly(config: Settings, whole: int, parts: int) -> int:
    if whole % parts:
        raise bad_sizes(config)
    return whole // parts


def bad_sizes(config: Settings) -> InputError:
    return InputError(f"{config.path}: the sizes in it do not describe a model; fetch it again")
