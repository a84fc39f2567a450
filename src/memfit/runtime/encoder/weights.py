"""An encoder's weights, by role. The vectors are held; the matrices stay on disk unless they are packed."""

from dataclasses import dataclass, replace

import numpy as np

from memfit.models.families.spec import AttentionSpec, EncoderSpec
from memfit.models.weights import Floats, Weights
from memfit.runtime.kernels import Matrix, Program, pack_into

# Of MPNet's distances. transformers uses these whatever the config says.
_BUCKETS_A_SIDE, _EXACT, _FARTHEST = 16, 8, 128
_MOST_DAMPING = 8


@dataclass(frozen=True)
class Layer:
    attention: AttentionSpec
    matrices: dict[str, Matrix]  # by role, such as `query`
    vectors: dict[str, Floats]  # by role and part, such as `query.bias`

    def packed(self, program: Program) -> "Layer":
        """This layer with resident matrices, once `program` has run."""
        matrices = pack_into(program, list(self.matrices.values()))
        return replace(self, matrices=dict(zip(self.matrices, matrices, strict=True)))


class EncoderWeights:
    """The tables of words and positions are never held: they can be most of a model."""

    def __init__(self, spec: EncoderSpec, weights: Weights, max_length: int, dtype: str) -> None:
        def table(name: str, rows: int) -> Matrix:
            return Matrix.stored(weights.require(f"{name}.weight", (rows, spec.hidden)))

        names = spec.names
        self.layers = [_read_layer(spec, weights, number, dtype) for number in range(spec.layers)]
        self.words = table(names.words, spec.vocabulary)
        self.positions = table(names.positions, spec.positions) if names.positions else None
        self.types = None
        if spec.token_types:
            self.types = Matrix.of(weights.read(f"{names.types}.weight", (spec.token_types, spec.hidden)))
        self.norms = {
            f"{role}.{part}": weights.read(f"{name}.{part}", (spec.hidden,))
            for role in ("first_norm", "last_norm")
            if (name := getattr(names, role))
            for part in ("weight", "bias")[: 1 + (role in spec.biased)]
        }
        if dtype != "float32" and not spec.pre_norm:
            gain = self.norms.get("first_norm.weight")
            for layer in self.layers:
                _damp(layer, ("query", "key", "value"), gain)
                _damp(layer, ("gate", "expand"), layer.vectors["attention_norm.weight"])
                gain = layer.vectors["feed_norm.weight"]
        self.distances = _distance_bias(spec, weights, max_length) if spec.distance_buckets else None


def _read_layer(spec: EncoderSpec, weights: Weights, number: int, dtype: str) -> Layer:
    layer = Layer(spec.attention_of(number), {}, {})
    for role, tensor in spec.layer_tensors(number).items():
        stored = weights.require(tensor.name, tensor.stored_shape)
        if len(tensor.shape) == 2:
            rows = range(tensor.first_row, tensor.first_row + tensor.shape[0])
            layer.matrices[role.removesuffix(".weight")] = Matrix.stored(stored, rows, dtype)
        else:
            layer.vectors[role] = np.empty(tensor.shape, np.float32)
            weights.read_into(tensor.name, layer.vectors[role], tensor.first_row)
    return layer


def _damp(layer: Layer, roles: tuple[str, ...], gain: Floats | None) -> None:
    """Moves what a norm's `gain` has above its median from the states to the weights, before rounding.

    Where norms follow the sums, their few large gains are what makes a few channels huge.
    """
    if gain is None or not (usual := np.sort(np.abs(gain))[len(gain) // 2]) > 0:
        return
    damping = usual / np.clip(np.abs(gain), usual, _MOST_DAMPING * usual)
    for role in layer.matrices.keys() & roles:
        layer.matrices[role] = replace(layer.matrices[role], damping=damping)


def _distance_bias(spec: EncoderSpec, weights: Weights, max_length: int) -> Floats:
    """A learned number for each head and each bucket of distance, by a query's position minus a key's."""
    table = weights.read("encoder.relative_attention_bias.weight", (spec.distance_buckets, spec.heads))
    offsets = np.arange(1 - max_length, max_length)
    distance = np.abs(offsets)
    # Near tokens have a bucket each; farther buckets widen by a constant factor.
    octaves = np.log2(np.maximum(distance, 1) / _EXACT) / np.log2(_FARTHEST / _EXACT)
    far = _EXACT + (octaves * (_BUCKETS_A_SIDE - _EXACT)).astype(int)
    bucket = np.where(distance < _EXACT, distance, np.minimum(far, _BUCKETS_A_SIDE - 1))
    bucket += (offsets < 0) * _BUCKETS_A_SIDE
    return np.ascontiguousarray(table.take(bucket, axis=0, mode="clip").T)
