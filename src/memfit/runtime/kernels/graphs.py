"""The arithmetic of one encoder layer, as lists of ONNX nodes."""

import math

from memfit.models.families.spec import EncoderSpec
from memfit.runtime.kernels import int8
from memfit.runtime.kernels.protobuf import INT64, Attribute, Node
from memfit.runtime.kernels.tiling import row_stride

_ACTIVATIONS: dict[str, tuple[str, dict[str, Attribute]]] = {
    "gelu": ("Gelu", {}),
    "gelu_tanh": ("Gelu", {"approximate": "tanh"}),
    "relu": ("Relu", {}),
    "sigmoid": ("Sigmoid", {}),
    "silu": ("com.microsoft.QuickGelu", {"alpha": 1.0}),
    "tanh": ("Tanh", {}),
}


def linear(role: str, source: str, output: str, bias: bool = True) -> Node:
    return Node("Gemm", (source, f"{role}.weight", f"{role}.bias")[: 2 + bias], output, {"transB": 1})


def activation(name: str, source: str, output: str) -> Node:
    operator, attributes = _ACTIVATIONS[name]
    return Node(operator, (source,), output, attributes)


def layer_norm(role: str, source: str, output: str, epsilon: float, bias: bool = True) -> Node:
    inputs = (source, f"{role}.weight", f"{role}.bias")[: 2 + bias]
    return Node("LayerNormalization", inputs, output, {"epsilon": epsilon})


def norm(spec: EncoderSpec, role: str, source: str, output: str) -> Node:
    if not spec.rms_norm:
        return layer_norm(role, source, output, spec.norm_epsilon, role in spec.biased)
    inputs = (source, f"{role}.weight")
    return Node("SimplifiedLayerNormalization", inputs, output, {"epsilon": spec.norm_epsilon})


def turn(spec: EncoderSpec, role: str) -> list[Node]:
    """Rotary positions, for `query` or `key` heads of the shape [row, head, 1, width]."""
    normed = [norm(spec, f"{role}_norm", "plain", "normed")] if getattr(spec.names, f"{role}_norm") else []
    inputs = ("normed" if normed else "plain", "rows", "cos", "sin")
    return [*normed, Node("com.microsoft.RotaryEmbedding", inputs, "turned", types={"rows": INT64})]


def attention_scores(spec: EncoderSpec) -> list[Node]:
    """From [position, sequence * head, width] to [sequence * head, query, key].

    `transBatch` reads each head's rows in place, by strides, so nothing is transposed first.
    """
    scale = 1 / math.sqrt(spec.head_width)
    attributes: dict[str, Attribute] = {"transB": 1, "transBatchA": 1, "transBatchB": 1, "alpha": scale}
    return [Node("com.microsoft.FusedMatMul", ("query", "key"), "scores", attributes)]


def attention_mix() -> list[Node]:
    return [
        Node("Softmax", ("scores",), "shares"),
        Node("com.microsoft.FusedMatMul", ("shares", "value"), "by_head", {"transBatchB": 1}),
    ]


def join_heads() -> list[Node]:
    return [Node("Transpose", ("by_head",), "context", {"perm": [1, 0, 2]})]


class LayerNodes:
    """The parts of a layer that have weights. Products are in float32, or else in int8."""

    def __init__(self, spec: EncoderSpec, in_int8: bool = False) -> None:
        self._spec, self._in_int8 = spec, in_int8
        self._spread = int8.spread_sources(spec) if in_int8 else frozenset()

    def takes_spread(self, role: str) -> bool:
        """Whether this matrix multiplies a value that has been spread."""
        source = {"query": "input", "key": "input", "value": "input", "shrink": "activated"}.get(role)
        return source in self._spread

    def entry(self, has_norm: bool) -> list[Node]:
        """Makes `input`, which the projections read, from `states`. With no nodes, they are one value."""
        if has_norm:
            return [norm(self._spec, "attention_norm", "states", "input"), *self._prepare("input")]
        return self._prepare("input")

    def queries(self) -> list[Node]:
        return self._linear("query", "input", "query")

    def keys_and_values(self) -> list[Node]:
        return [*self._linear("key", "input", "key"), *self._linear("value", "input", "value")]

    def after_attention(self) -> list[Node]:
        # Add and LayerNormalization stay apart: the runtime's fused SkipLayerNormalization is 7 times slower.
        spec = self._spec
        nodes = [*self._prepare("context"), *self._linear("mix", "context", "mixed")]
        if spec.pre_norm:
            return [
                *nodes,
                Node("Add", ("mixed", "states"), "middle"),
                norm(spec, "feed_norm", "middle", "normed"),
                *self._feed_forward("normed"),
                Node("Add", ("shrunk", "middle"), "new_states"),
            ]
        return [
            *nodes,
            Node("Add", ("mixed", "states"), "mixed_sum"),
            norm(spec, "attention_norm", "mixed_sum", "middle"),
            *self._feed_forward("middle"),
            Node("Add", ("shrunk", "middle"), "shrunk_sum"),
            norm(spec, "feed_norm", "shrunk_sum", "new_states"),
        ]

    def _feed_forward(self, source: str) -> list[Node]:
        spec = self._spec
        nodes = [*self._prepare(source), *self._linear("expand", source, "expanded")]
        if spec.names.gate:
            nodes += self._linear("gate", source, "gate")
            nodes.append(activation(spec.activation, "gate", "opening"))
            nodes.append(Node("Mul", ("opening", "expanded"), "activated"))
        else:
            nodes.append(activation(spec.activation, "expanded", "activated"))
        return [*nodes, *self._prepare("activated"), *self._linear("shrink", "activated", "shrunk")]

    def _prepare(self, source: str) -> list[Node]:
        """The copy of `source` that products take, if they need one."""
        if source in self._spread:
            return [*int8.spread(source), *int8.quantize(f"{source}.spread", "signed")]
        if self._in_int8:
            return int8.quantize(source, self._range(source))
        padded = Node("Concat", (source, "padding"), f"{source}.padded", {"axis": 1})
        return [padded] if self._is_padded(source) else []

    def _is_padded(self, source: str) -> bool:
        spec = self._spec
        width = {"context": spec.query_width, "activated": spec.inner}.get(source, spec.hidden)
        return row_stride(width) > width

    def _range(self, source: str) -> str:
        return self._spec.activation if source == "activated" and not self._spec.names.gate else "signed"

    def _linear(self, role: str, source: str, output: str) -> list[Node]:
        # Unless keys are turned, their bias adds the same to all of a query's scores: softmax ignores it.
        bias = role in self._spec.biased and (role != "key" or self._spec.attention[0].rotary is not None)
        if self.takes_spread(role):
            return int8.linear(role, f"{source}.spread", output, bias, "signed")
        if self._in_int8:
            return int8.linear(role, source, output, bias, self._range(source))
        return [linear(role, f"{source}.padded" if self._is_padded(source) else source, output, bias)]
