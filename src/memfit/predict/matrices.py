"""Vectors in the forms that sentence-transformers gives them, and its ways to compare them.

These arrays are the caller's memory.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from memfit.errors import InputError
from memfit.job.extras import require_extra
from memfit.models.weights import Floats
from memfit.predict.tasks.embed import normalize

_MEASURES = ("cosine", "dot", "euclidean", "manhattan")


def torch_for(purpose: str) -> Any:
    require_extra("torch", purpose)
    import torch

    return torch


def quantizer(precision: str) -> Callable[[Floats], Any]:
    ways: dict[str, Callable[[Floats], Any]] = {
        "float32": lambda matrix: matrix,
        "ubinary": lambda matrix: np.packbits(matrix > 0, axis=-1),
        "binary": lambda matrix: _signed(np.packbits(matrix > 0, axis=-1)),
        "uint8": partial(_levels, precision),
        "int8": lambda matrix: _signed(_levels(precision, matrix)),
    }
    if precision not in ways:
        raise InputError(f"precision {precision!r} is not one of {', '.join(ways)}")
    return ways[precision]


def _signed(levels: np.ndarray) -> np.ndarray:
    """From 0 to 255, to -128 to 127."""
    return np.asarray(levels ^ 128).view(np.int8)


def _levels(precision: str, matrix: Floats) -> np.ndarray:
    """Each column's range, in this matrix alone, has 255 steps."""
    if len(matrix) == 1:
        raise InputError(f"precision {precision!r} takes its ranges from the call's texts: give several")
    if len(matrix):
        step = np.ptp(matrix, axis=0) / 255
        matrix = (matrix - matrix.min(axis=0)) / np.where(step, step, 1)
    return matrix.clip(0, 255).astype(np.uint8)


def sparse_tensor(torch: Any, vectors: Sequence[Mapping[str, np.ndarray]], width: int) -> Any:
    rows = np.repeat(np.arange(len(vectors)), [len(vector["values"]) for vector in vectors])
    columns, values = (
        np.concatenate([np.empty(0, kind), *(vector[name] for vector in vectors)])
        for name, kind in (("indices", np.int64), ("values", np.float32))
    )
    places = np.stack((rows, columns))
    return torch.sparse_coo_tensor(
        places, values, (len(vectors), width), is_coalesced=True, check_invariants=False
    )


def similarities(measure: str, first: Any, second: Any, pairwise: bool) -> Floats:
    if measure not in _MEASURES:
        raise InputError(f"the model's similarity_fn_name {measure!r} is not among {', '.join(_MEASURES)}")
    if measure == "dot" and not pairwise and getattr(second, "is_sparse", False) and second.ndim == 2:
        # A whole corpus of sparse vectors would not fit as a dense matrix.
        scores: Floats = (second.cpu().float() @ torch_for("this").from_numpy(_matrix(first)).T).T.numpy()
        return scores
    one, other = _matrix(first), _matrix(second)
    if measure == "cosine":
        one, other = normalize(one), normalize(other)
    if measure in ("cosine", "dot"):
        return np.asarray((one * other).sum(axis=1) if pairwise else one @ other.T)
    distance = partial(np.linalg.norm, ord=2 if measure == "euclidean" else 1, axis=1)
    if pairwise:
        return -np.asarray(distance(one - other), np.float32)
    return -np.array([distance(other - row) for row in one], np.float32).reshape(len(one), len(other))


def _matrix(vectors: Any) -> Floats:
    """From a vector or several, as arrays, tensors or lists."""
    if isinstance(vectors, list | tuple) and vectors and hasattr(vectors[0], "detach"):
        return np.vstack(list(map(_matrix, vectors)))
    if hasattr(vectors, "detach"):
        vectors = vectors.detach().cpu().to_dense().float().numpy()
    return np.atleast_2d(np.asarray(vectors, np.float32))
