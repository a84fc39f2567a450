"""The arithmetic of one encoder layer, as lists of ONNX nodes."""

import math

from memfit.backends.encoder.protobuf import Attribute, Node
from memfit.models.architectures.spec import EncoderSpec

_ACTIVATIONS: dict[str, tuple[str, dict[str, Attribute]]] = {
    "gelu": ("Gelu", {}),
    "gelu_tanh": ("Gelu", {"approximate": "tanh"}),
    "relu": ("Relu", {}),
    "sigmoid": ("Sigmoid", {}),
    "silu": ("com.microsoft.QuickGelu", {"alpha": 1.0}),
    "tanh": ("Tanh", {}),
}


def linear(role: str, source: str, output: str) -> Node:
    return Node("Gemm", (source, f"{role}.weight", f"{role}.bias"), output, {"transB": 1})


def activation(name: str, source: str, output: str) -> Node:
    operator, attributes = _ACTIVATIONS[name]
    return Node(operator, (source,), output, attributes)


def norm(spec: EncoderSpec, role: str, source: str, output: str) -> Node:
    inputs = (source, f"{role}.weight", f"{role}.bias")
    return Node("LayerNormalization", inputs, output, {"epsilon": spec.norm_epsilon})


def projections() -> list[Node]:
    # The keys' bias adds the same amount to all of a query's scores, which the softmax ignores.
    key = Node("Gemm", ("states", "key.weight"), "key", {"transB": 1})
    return [linear("query", "states", "query"), key, linear("value", "states", "value")]


def attention_scores(spec: EncoderSpec) -> list[Node]:
    """From [position, sequence * head, width] to [sequence * head, query, key].

    `transBatch` reads each head's rows in place, by strides, so nothing is transposed first.
    """
    scale = 1 / math.sqrt(spec.hidden // spec.heads)
    attributes: dict[str, Attribute] = {"transB": 1, "transBatchA": 1, "transBatchB": 1, "alpha": scale}
    return [Node("com.microsoft.FusedMatMul", ("query", "key"), "scores", attributes)]


def attention_mix() -> list[Node]:
    return [
        Node("Softmax", ("scores",), "shares"),
        Node("com.microsoft.FusedMatMul", ("shares", "value"), "by_head", {"transBatchB": 1}),
        Node("Transpose", ("by_head",), "context", {"perm": [1, 0, 2]}),
    ]


def after_attention(spec: EncoderSpec) -> list[Node]:
    # Add and LayerNormalization stay apart: the runtime's fused SkipLayerNormalization is 7 times slower.
    return [
        linear("mix", "context", "mixed"),
        Node("Add", ("mixed", "states"), "mixed_sum"),
        norm(spec, "mix_norm", "mixed_sum", "middle"),
        linear("expand", "middle", "expanded"),
        activation(spec.activation, "expanded", "activated"),
        linear("shrink", "activated", "shrunk"),
        Node("Add", ("shrunk", "middle"), "shrunk_sum"),
        norm(spec, "shrink_norm", "shrunk_sum", "new_states"),
    ]
