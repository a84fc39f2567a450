"""The arithmetic of the encoder and the forecasters. Other packages use only the names below.

Kernels work in arrays that the caller owns, on the calling thread, without the GIL. Today they run on ONNX
Runtime, and nothing outside this package knows that.
"""

from memfit.runtime.kernels.dense import Dense, dense_bytes, inner_row_bytes
from memfit.runtime.kernels.embeddings import Embeddings
from memfit.runtime.kernels.footprint import EncoderCosts
from memfit.runtime.kernels.layers import Layer, Layers, LayerStream
from memfit.runtime.kernels.operations import PackedLinear, flops_a_second, layer_norm, linear, silu, softmax
from memfit.runtime.kernels.runs import BlockRun, TileRun
from memfit.runtime.kernels.tiling import TILE_TOKENS

__all__ = [  # noqa: RUF022 - grouped by use
    # An encoder: what it costs, its weights, and one layer's pass over a tile or a block of a long text.
    "TILE_TOKENS",
    "EncoderCosts",
    "Embeddings",
    "Layers",
    "Layer",
    "LayerStream",
    "TileRun",
    "BlockRun",
    # A task's head.
    "Dense",
    "dense_bytes",
    "inner_row_bytes",
    # Single operations.
    "linear",
    "PackedLinear",
    "layer_norm",
    "silu",
    "softmax",
    "flops_a_second",
]
