"""An encoder's arithmetic, as the steps of a program."""

from collections.abc import Mapping
from dataclasses import dataclass

from memfit.models.families.spec import EncoderSpec
from memfit.models.weights import Floats
from memfit.runtime.encoder.arrays import BatchArrays
from memfit.runtime.encoder.weights import EncoderWeights, Layer
from memfit.runtime.kernels import Count, Indices, Matrix, Pieces, Program, RelativePositions


@dataclass(frozen=True)
class LayerBlock:
    """Rows of a batch that pass through a layer together."""

    start: int
    count: Count
    pieces: Pieces
    origins: Indices | None = None  # where they were, if they have been moved to the leading rows

    @property
    def rows(self) -> slice:
        return slice(self.start, self.start + self.count.most)


class LayerSteps:
    """Adds steps to `program`."""

    def __init__(
        self, spec: EncoderSpec, dtype: str, weights: EncoderWeights, arrays: BatchArrays, distances: Count
    ) -> None:
        """`distances` is how many of the distances' vectors the texts use, if the model has any."""
        self._spec, self._dtype, self._weights, self._arrays = spec, dtype, weights, arrays
        self.program, self._distances = Program(), distances

    def embed(self, first: Layer, blocks: list[LayerBlock]) -> None:
        for block in blocks:
            self._embed(first, block)
        if convolution := self._spec.convolution:
            arrays = self._arrays
            for block in blocks:  # now, because the first layer writes over a block's neighbours
                self.program.unfold(
                    block.count, arrays.states, arrays.neighbours[block.rows], arrays.unfolded
                )
                out = arrays.convolved[block.rows]
                self._product(first, block, "convolution", arrays.unfolded, out, convolution.activation)

    def _embed(self, first: Layer, block: LayerBlock) -> None:
        spec, weights, arrays, rows = self._spec, self._weights, self._arrays, block.rows
        states = arrays.states[rows]
        embedded = arrays.embedded if spec.projection else states
        self.program.gather(block.count, weights.words, arrays.ids[rows], embedded)
        for table, index in ((weights.types, arrays.types), (weights.positions, arrays.positions)):
            if table:
                self.program.gather(block.count, table, index[rows], embedded, "add")
        if spec.projects_after_norm:
            self._norm(block, weights.norms, "first_norm", embedded, embedded)
        if spec.projection:
            self._product(first, block, "projection", embedded, states)
        if not spec.projects_after_norm:
            self._norm(block, weights.norms, "first_norm", states, states)
        self._add_up(block, "store")

    def layer(self, layer: Layer, blocks: list[LayerBlock], chosen: LayerBlock | None, is_last: bool) -> None:
        """With `chosen`, only those rows are finished, and they become the leading ones."""
        at_once = len(blocks) == 1 and not chosen
        relative = self._relative(layer)
        for block in blocks:  # every query needs the keys of all the blocks
            self._project(layer, block, ("key", "value", "query") if at_once else ("key", "value"))
        if chosen:
            states, spare = self._arrays.states, self._arrays.spare
            self.program.gather(chosen.count, Matrix.of(states), chosen.origins, spare)
            self.program.gather(chosen.count, Matrix.of(spare), None, states)
        for block in [chosen] if chosen else blocks:
            if not at_once:
                self._project(layer, block, ("query",))
            self._attend(layer, block, relative)
            self._feed_forward(layer, block)
            states = self._arrays.states[block.rows]
            if "convolution" in layer.matrices:
                convolved = Matrix.of(self._arrays.convolved[block.start :])
                self.program.gather(block.count, convolved, block.origins, states, "add")
                self._norm(block, layer.vectors, "convolution_norm", states, states)
            if is_last:
                self._norm(block, self._weights.norms, "last_norm", states, states)
            self._add_up(block, "add")

    def _relative(self, layer: Layer) -> RelativePositions | None:
        """A streamed layer makes its distances' keys and queries again for each wave."""
        if not (relative := self._weights.relative):
            return None
        if not (sides := layer.distance_sides):
            layer.make_sides(self.program, self._distances, relative, sides := self._arrays.distance_sides)
        return RelativePositions(relative.rows, **sides)

    def _project(self, layer: Layer, block: LayerBlock, roles: tuple[str, ...]) -> None:
        arrays, x = self._arrays, self._enter(layer, block, "attention_norm", "query")
        places = {
            "query": arrays.query[:, : self._spec.query_width],
            "key": arrays.key[block.rows],
            "value": arrays.value[block.rows],
        }
        for role in roles:
            self._product(layer, block, role, x, places[role], beside=role != roles[0])
        for role in roles:
            self._norm(block, layer.vectors, f"{role}_norm", places[role], places[role])
            if role != "value" and (rotary := layer.attention.rotary):
                self.program.rotate(
                    block.count, places[role], arrays.angles[rotary][block.start :], block.origins
                )

    def _attend(self, layer: Layer, block: LayerBlock, relative: RelativePositions | None) -> None:
        spec, arrays, kind = self._spec, self._arrays, layer.attention
        context, width = arrays.query[:, : spec.query_width], spec.head_width
        reach, distances = (kind.before, kind.after), self._weights.distances
        scale = (spec.score_terms * width) ** -0.5
        self.program.attend(
            block.pieces, context, arrays.key, arrays.value, width, scale, reach, distances, None, relative
        )
        x = self.program.quantize(block.count, context, self._dtype, arrays.query)
        self._leave(layer, block, "mix", x, "attention_norm")

    def _feed_forward(self, layer: Layer, block: LayerBlock) -> None:
        spec, x = self._spec, self._enter(layer, block, "feed_norm", "expand")
        inner = self._arrays.inner[:, : spec.inner]
        self._product(layer, block, "gate" if spec.names.gate else "expand", x, inner, spec.activation)
        if spec.names.gate:
            self._product(layer, block, "expand", x, inner, merge="multiply")
        x = self.program.quantize(block.count, inner, self._dtype, self._arrays.inner)
        self._leave(layer, block, "shrink", x, "feed_norm")

    def _enter(self, layer: Layer, block: LayerBlock, norm: str, role: str) -> Floats:
        """The states, as the first products of a half of the layer take them."""
        x, room = self._arrays.states[block.rows], self._arrays.input
        if self._spec.pre_norm:
            x = self._norm(block, layer.vectors, norm, x, room[:, : self._spec.hidden])
        return self.program.quantize(block.count, x, self._dtype, room, layer.matrices[role].damping)

    def _leave(self, layer: Layer, block: LayerBlock, role: str, x: Floats, norm: str) -> None:
        """The last product of a half of the layer, which is added to the states."""
        states = self._arrays.states[block.rows]
        self._product(layer, block, role, x, states, merge="add")
        if not self._spec.pre_norm:
            self._norm(block, layer.vectors, norm, states, states)

    def _product(
        self,
        layer: Layer,
        block: LayerBlock,
        role: str,
        x: Floats,
        out: Floats,
        activation: str | None = None,
        merge: str = "store",
        beside: bool = False,
    ) -> None:
        matrix, bias = layer.matrices[role], layer.vectors.get(f"{role}.bias")
        self.program.product(block.count, x, matrix, bias, out, activation, merge, beside)

    def _norm(
        self, block: LayerBlock, vectors: Mapping[str, Floats], role: str, x: Floats, out: Floats
    ) -> Floats:
        """Gives `out`, or `x` where the model has no such norm."""
        if (gain := vectors.get(f"{role}.weight")) is None:
            return x
        spec, bias = self._spec, vectors.get(f"{role}.bias")
        self.program.norm(block.count, x, gain, bias, spec.norm_epsilon, out, centred=not spec.rms_norm)
        return out

    def _add_up(self, block: LayerBlock, merge: str) -> None:
        if (sums := self._arrays.sums) is not None:
            states = Matrix.of(self._arrays.states[block.rows])
            self.program.gather(block.count, states, None, sums[block.rows], merge)
