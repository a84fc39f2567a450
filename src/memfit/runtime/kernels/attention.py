"""Attention, a block of queries at a time: its memory grows in line with a text's length."""

from collections.abc import Iterator
from functools import partial

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from memfit.job.thread_pool import Call
from memfit.memory.buffers import Scratch
from memfit.models.families.spec import AttentionSpec, EncoderSpec
from memfit.models.weights import Floats, Weights
from memfit.runtime.kernels import graphs
from memfit.runtime.kernels.onnx_runtime import Graph
from memfit.runtime.kernels.placement import place_scores
from memfit.runtime.kernels.tiling import is_by_head, queries_at_once

# Of MPNet's distances. transformers uses these whatever the config says.
_BUCKETS_A_SIDE, _EXACT, _FARTHEST = 16, 8, 128


class Attention:
    """It has no weights of a layer, so the calls made for a tile serve in every layer of their kind."""

    def __init__(self, spec: EncoderSpec, weights: Weights, max_length: int) -> None:
        self._spec = spec
        offsets = np.arange(1 - max_length, max_length)
        distances = _distance_bias(spec, weights, offsets) if spec.distance_buckets else None
        self._biases = {kind: _bias(kind, offsets, distances) for kind in set(spec.attention)}
        scores, mix = graphs.attention_scores(spec), graphs.attention_mix()
        self._whole = Graph(scores + mix + graphs.join_heads())
        self._scores, self._mix = Graph(scores), Graph(mix)

    def calls(
        self, kind: AttentionSpec, query: Floats, first: int, memory: Floats, out: Floats, spare: Scratch
    ) -> Iterator[Call]:
        """These fill `out`, which may be `query`, for the positions from `first` of texts of one length.

        `query` is [position, text * key head, its heads of queries, width]. `memory` holds the keys and
        then the values, each [position, text * key head, width], as a view where they lie by head.
        """
        length = memory.shape[1]
        blocks = -(-len(query) // queries_at_once(self._spec, kind, length))
        step = -(-len(query) // blocks)
        by_head = is_by_head(kind, length)
        for heads in [slice(at, at + 1) for at in range(query.shape[1])] if by_head else [slice(None)]:
            for start in range(0, len(query), step):
                rows = slice(start, min(start + step, len(query)))
                queries = slice(first + rows.start, first + rows.stop)
                keys = slice(*kind.keys(queries.start, queries.stop, length))
                bias = self._bias_of(kind, heads, queries, keys)
                yield from self._block(
                    query[rows, heads], memory[:, keys, heads], bias, out[rows, heads], spare
                )

    def _bias_of(self, kind: AttentionSpec, heads: slice, queries: slice, keys: slice) -> Floats | None:
        """[head, query, key], for the last of the keys: those before them have none."""
        bias = self._biases[kind]
        if bias is None:
            return None
        if self._spec.distance_buckets:
            return bias[heads, queries, keys]
        if kind.keys(queries.stop - 1, queries.start + 1, keys.stop) == (keys.start, keys.stop):
            return None  # every query sees them all
        return bias[:, queries, queries.start if kind.before is None else keys.start : keys.stop]

    def _block(
        self, query: Floats, memory: Floats, bias: Floats | None, out: Floats, spare: Scratch
    ) -> list[Call]:
        (count, batch, group, width), keys = query.shape, memory.shape[1]
        by_head, scores = place_scores(spare, (batch, count * group, width), (batch, count * group, keys))
        arrays = {
            "key": memory[0],
            "value": memory[1],
            "scores": scores,
            "shares": scores,
            "by_head": by_head,
        }
        calls: list[Call] = []
        if group == 1 and query.flags.c_contiguous:
            arrays["query"] = query[:, :, 0]
            if bias is None:
                return [self._whole.bind(arrays | {"context": out[:, :, 0]})]
        else:
            # The heads that share a key become more rows of one product.
            arrays["query"] = by_head.reshape(count * group, batch, width)
            calls.append(
                partial(np.copyto, by_head.reshape(count, group, batch, width), query.swapaxes(1, 2))
            )
        calls.append(self._scores.bind(arrays))
        if bias is not None:
            biased = scores.reshape(-1, len(bias), count, group, keys)[..., keys - bias.shape[2] :]
            calls.append(partial(np.add, biased, bias[:, :, None], out=biased))
        mixed = by_head.reshape(batch, count, group, width).swapaxes(0, 1)
        return [*calls, self._mix.bind(arrays), partial(np.copyto, out, mixed)]


def _bias(kind: AttentionSpec, offsets: np.ndarray, distances: Floats | None) -> Floats | None:
    """[head or 1, query, key], as a view in which each query's row is the one above it, shifted by one."""
    if distances is None and kind.before is None and kind.after is None:
        return None
    by_offset = np.zeros((1, len(offsets)), np.float32) if distances is None else distances
    if kind.before is not None:
        by_offset[:, offsets < -kind.before] = -np.inf
    if kind.after is not None:
        by_offset[:, offsets > kind.after] = -np.inf
    return sliding_window_view(by_offset, (len(offsets) + 1) // 2, axis=1)[:, ::-1]


def _distance_bias(spec: EncoderSpec, weights: Weights, offsets: np.ndarray) -> Floats:
    """A learned number for each head and each bucket of distance from query to key."""
    table = weights.read("encoder.relative_attention_bias.weight", (spec.distance_buckets, spec.heads))
    distance = np.abs(offsets)
    # Near tokens have a bucket each; farther buckets widen by a constant factor.
    octaves = np.log2(np.maximum(distance, 1) / _EXACT) / np.log2(_FARTHEST / _EXACT)
    far = _EXACT + (octaves * (_BUCKETS_A_SIDE - _EXACT)).astype(int)
    bucket = np.where(distance < _EXACT, distance, np.minimum(far, _BUCKETS_A_SIDE - 1))
    bucket += (offsets > 0) * _BUCKETS_A_SIDE
    return np.ascontiguousarray(table.take(bucket, axis=0, mode="clip").T)
