"""An encoder's weights, by role. The vectors are held; the matrices stay on disk unless they are packed."""

from dataclasses import dataclass, field, replace

import numpy as np

from memfit.memory.buffers import allocate
from memfit.models.families.spec import AttentionSpec, EncoderSpec
from memfit.models.weights import Floats, Weights
from memfit.runtime.encoder.distances import DistanceVectors, distance_bias
from memfit.runtime.kernels import Count, Matrix, Program, pack_into

_MOST_DAMPING = 8


@dataclass(frozen=True)
class Layer:
    attention: AttentionSpec
    matrices: dict[str, Matrix]  # by role, such as `query`
    vectors: dict[str, Floats]  # by role and part, such as `query.bias`
    # By side, `keys` or `queries`: the matrix and the bias that make them of the distances' vectors.
    distance_makers: dict[str, tuple[Matrix, Floats]] = field(default_factory=dict)
    distance_sides: dict[str, Floats] = field(default_factory=dict)  # what they make, if it is resident

    def packed(self, program: Program, relative: DistanceVectors | None) -> "Layer":
        """This layer with resident matrices, once `program` has run."""
        matrices, sides = pack_into(program, list(self.matrices.values())), {}
        if relative:
            rows = len(relative.vectors)
            for side, (matrix, _) in self.distance_makers.items():
                sides[side] = allocate(rows * matrix.outputs).reshape(rows, matrix.outputs)
            self.make_sides(program, Count(rows), relative, sides)
        return replace(self, matrices=dict(zip(self.matrices, matrices, strict=True)), distance_sides=sides)

    def make_sides(
        self, program: Program, count: Count, relative: DistanceVectors, out: dict[str, Floats]
    ) -> None:
        for at, (side, (matrix, bias)) in enumerate(self.distance_makers.items()):
            program.product(count, relative.vectors, matrix, bias, out[side], beside=at > 0)


class EncoderWeights:
    """The tables of words and positions are never held: they can be most of a model."""

    def __init__(self, spec: EncoderSpec, weights: Weights, max_length: int, dtype: str) -> None:
        def table(name: str, rows: int) -> Matrix:
            return Matrix.stored(weights.require(f"{name}.weight", (rows, width)))

        names, width = spec.names, spec.embedding_width
        self.layers = [_read_layer(spec, weights, number, dtype) for number in range(spec.layers)]
        self.words = table(names.words, spec.vocabulary)
        self.positions = table(names.positions, spec.positions) if names.positions else None
        self.types = None
        if spec.token_types:
            self.types = Matrix.of(weights.read(f"{names.types}.weight", (spec.token_types, width)))
        normed = {"first_norm": width if spec.projects_after_norm else spec.hidden, "last_norm": spec.hidden}
        self.norms = {
            f"{role}.{part}": weights.read(f"{name}.{part}", (size,))
            for role, size in normed.items()
            if (name := getattr(names, role))
            for part in ("weight", "bias")[: 1 + (role in spec.biased)]
        }
        _read_entrance(spec, weights, self.layers[0])
        if dtype != "float32" and not spec.pre_norm:
            gain = (
                None if spec.projection and spec.projects_after_norm else self.norms.get("first_norm.weight")
            )
            for layer in self.layers:
                _damp(layer, ("query", "key", "value"), gain)
                _damp(layer, ("gate", "expand"), layer.vectors["attention_norm.weight"])
                gain = layer.vectors.get("convolution_norm.weight", layer.vectors["feed_norm.weight"])
        self.distances = distance_bias(spec, weights, max_length) if spec.distance_buckets else None
        self.relative = DistanceVectors(spec, spec.relative, weights, max_length) if spec.relative else None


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
    for side, module in spec.relative.sides.items() if spec.relative else ():
        name = spec.names.stem.format(number) + module
        matrix = Matrix.stored(weights.require(f"{name}.weight", (spec.query_width, spec.hidden)))
        layer.distance_makers[side] = matrix, weights.read(f"{name}.bias", (spec.query_width,))
    return layer


def _read_entrance(spec: EncoderSpec, weights: Weights, first: Layer) -> None:
    """What works on the embeddings is kept with the first layer. Like them, it stays in float32."""
    for role, tensor in spec.entrance_tensors().items():
        if len(tensor.shape) > 1:
            first.matrices[role.removesuffix(".weight")] = Matrix.stored(
                weights.require(tensor.name, tensor.shape)
            )
        else:
            first.vectors[role] = weights.read(tensor.name, tensor.shape)


def _damp(layer: Layer, roles: tuple[str, ...], gain: Floats | None) -> None:
    """Moves what a norm's `gain` has above its median from the states to the weights, before rounding.

    Where norms follow the sums, their few large gains are what makes a few channels huge.
    """
    if gain is None or not (usual := np.sort(np.abs(gain))[len(gain) // 2]) > 0:
        return
    damping = usual / np.clip(np.abs(gain), usual, _MOST_DAMPING * usual)
    for role in layer.matrices.keys() & roles:
        layer.matrices[role] = replace(layer.matrices[role], damping=damping)
