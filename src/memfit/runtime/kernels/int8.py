"""Matrix products in 8-bit integers, with a scale for each token and for each column of weights.

The sums are exact and a token's scale is its own, so no result depends on the other tokens in a tile.
"""

from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from memfit.models.families.spec import EncoderSpec, Tensor
from memfit.models.weights import Floats, Weights
from memfit.runtime.kernels.onnx_runtime import Arrays, Graph
from memfit.runtime.kernels.protobuf import INT8, INT64, UINT8, Node
from memfit.runtime.kernels.tiling import TILE_TOKENS

SPREAD_OVER = 32  # neighbouring channels
CONVERTED_AT_ONCE = 1 << 16  # weights, to int8

# For each kind of value: the byte that stands for zero, and how low it goes, where an activation bounds that.
# A token's thousands of activations nearly always reach the bound, so their least is not looked for.
_RANGES = {
    "signed": (128, None),
    "gelu": (12, -0.17),
    "gelu_tanh": (12, -0.171),
    "relu": (0, 0.0),
    "silu": (16, -0.279),
}
_SMALLEST_SCALE = 1e-30  # for a row of zeros
_HADAMARD = np.array([[(-1) ** (i & j).bit_count() for j in range(SPREAD_OVER)] for i in range(SPREAD_OVER)])
CONSTANTS: Arrays = {
    "hadamard": (_HADAMARD / SPREAD_OVER**0.5).astype(np.float32),
    "one": np.array(1, np.float32),
    "down": np.array(-1 / 128, np.float32),
    **{f"{kind}.zero": np.array(zero, np.uint8) for kind, (zero, _) in _RANGES.items()},
    **{f"{kind}.up": np.array(1 / (255 - zero), np.float32) for kind, (zero, _) in _RANGES.items()},
    **{
        f"{kind}.least": np.array(-low / zero if low else _SMALLEST_SCALE, np.float32)
        for kind, (zero, low) in _RANGES.items()
    },
}
# Given at each run: the runtime's checks of shapes cannot read constants that come from outside a model.
_SHAPES = {"columns": np.array([1], np.int64), "in_runs": np.array([-1, SPREAD_OVER], np.int64)}
_ROWS_OF_ZEROS = {
    f"{kind}.zeros": np.full(TILE_TOKENS, zero, np.uint8) for kind, (zero, _) in _RANGES.items()
}


def scales_of(role: str) -> str:
    return role.replace(".weight", ".scales")


def spread_sources(spec: EncoderSpec) -> frozenset[str]:
    """The values whose outliers are spread before they go to int8. Families with a gate have large ones."""
    widths = {"input": spec.hidden, "activated": spec.inner} if spec.names.gate else {}
    return frozenset(name for name, width in widths.items() if width % SPREAD_OVER == 0)


def spread(source: str) -> list[Node]:
    """Makes `source`.spread, in which each run of channels is turned so that they share any outlier.

    One huge channel would leave a token's others few steps. The weights get the same turn, which cancels it.
    """
    runs, turned, shape = f"{source}.runs", f"{source}.turned", f"{source}.shape"
    return [
        Node("Shape", (source,), shape, types={shape: INT64}, small=True),
        Node("Reshape", (source, "in_runs"), runs, types={"in_runs": INT64}),
        Node("MatMul", (runs, "hadamard"), turned),
        Node("Reshape", (turned, shape), f"{source}.spread"),
    ]


def spread_places(source: str, plain: Floats, out: Floats) -> dict[str, NDArray[Any]]:
    """The runtime copies nothing to reshape a value into its own place."""
    runs, turned = plain.reshape(-1, SPREAD_OVER), out.reshape(-1, SPREAD_OVER)
    steps = {f"{source}.runs": runs, f"{source}.turned": turned, f"{source}.spread": out}
    return {source: plain, **steps, **_SHAPES}


def quantize(source: str, kind: str) -> list[Node]:
    """Makes `source`.bytes and `source`.scales, such that each row's extremes just fit."""
    axes, bytes_, zeros = {"columns": INT64}, f"{source}.bytes", f"{kind}.zeros"
    high, low, above, below, step = (f"{source}.{name}" for name in ("high", "low", "above", "below", "step"))
    lowest = [
        Node("ReduceMin", (source, "columns"), low, {"keepdims": 0}, axes, small=True),
        Node("Mul", (low, "down"), below, small=True),
    ]
    is_bounded = _RANGES[kind][1] is not None
    return [
        *([] if is_bounded else lowest),
        Node("ReduceMax", (source, "columns"), high, {"keepdims": 0}, axes, small=True),
        Node("Mul", (high, f"{kind}.up"), above, small=True),
        Node("Max", (f"{kind}.least", above, below)[: 3 - is_bounded], step, small=True),
        Node("Unsqueeze", (step, "columns"), f"{source}.scales", types=axes),
        Node("QuantizeLinear", (source, step, zeros), bytes_, {"axis": 0}, {zeros: UINT8, bytes_: UINT8}),
    ]


def linear(role: str, source: str, output: str, bias: bool, kind: str) -> list[Node]:
    """Its steps are named `output`.sums and `output`.scaled, and may lie where `output` does."""
    inputs = (f"{source}.bytes", f"{role}.weight", "one", f"{role}.scales", f"{kind}.zero")
    types = {inputs[0]: UINT8, inputs[1]: INT8, inputs[4]: UINT8}
    sums, scaled = f"{output}.sums", f"{output}.scaled" if bias else output
    # The product would take the rows' scales itself, but it rounds differently when there is one row.
    return [
        Node("com.microsoft.MatMulIntegerToFloat", inputs, sums, types=types),
        Node("Mul", (sums, f"{source}.scales"), scaled),
        *([Node("Add", (scaled, f"{role}.bias"), output)] if bias else []),
    ]


def places(values: Arrays, sources: Arrays, scales: Floats) -> dict[str, NDArray[Any]]:
    """Where the steps of `quantize` and `linear` lie, for `values`; `sources` has each one's bytes."""
    return {
        **_SHAPES,
        **{name: zeros[: len(scales)] for name, zeros in _ROWS_OF_ZEROS.items()},
        **{f"{name}.{step}": array for name, array in values.items() for step in ("sums", "scaled")},
        **{f"{name}.bytes": array for name, array in sources.items()},
        **{f"{name}.scales": scales[:, None] for name in sources},
    }


@cache
def saturates() -> bool:
    """Whether this CPU adds neighbouring products in 16 bits, as x86 does without VNNI or AMX.

    The runtime picks its kernel by more than the CPU's flags, so this asks the kernel itself.
    """
    rows, side = 8, 64
    sums = np.empty((rows, side), np.float32)
    arrays: Arrays = {
        "probe.weight": np.full((side, side), 127, np.int8),
        "probe.scales": np.ones(side, np.float32),
        "rows.bytes": np.full((rows, side), 255, np.uint8),
        "out.sums": sums,
    }
    Graph(linear("probe", "rows", "out", False, "signed")[:1], CONSTANTS).run(arrays)
    return bool((sums != side * 127 * 127).any())


def convert(
    weights: Weights, tensor: Tensor, out: NDArray[np.int8], scales: Floats, spreader: Graph | None = None
) -> None:
    """Fill `out`, which is [input, output], a few of the stored rows at a time. `spreader` spreads `rows`."""
    outputs, inputs = tensor.shape
    step = max(1, CONVERTED_AT_ONCE // inputs)
    room = np.empty((2, step, inputs), np.float32)
    for start in range(0, outputs, step):
        rows, sizes = room[:, : outputs - start]
        weights.read_into(tensor.name, rows, tensor.first_row + start)
        if spreader:
            spreader.run(spread_places("rows", rows, sizes))
            rows, sizes = sizes, rows
        np.abs(rows, out=sizes)
        if saturates():
            # Two neighbours then share 127. Rounding may add one, and 128 * 255 still fits in 16 bits.
            sizes[:, : inputs - 1 : 2] += sizes[:, 1::2]
        scale = scales[start : start + step]
        np.maximum(sizes.max(axis=1) / 127, _SMALLEST_SCALE, out=scale)
        rows /= scale[:, None]
        out[:, start : start + step] = np.rint(rows, out=rows).astype(np.int8).T
