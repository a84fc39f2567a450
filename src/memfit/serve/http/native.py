"""`POST /models/{name}/predict`: the rows and results of `predict` and `forecast`."""

from collections.abc import Collection
from typing import Any, Final

import orjson

from memfit.serve.http.bodies import Document, encode_rows, optional, required
from memfit.serve.http.orders import Catalog, Protocol, Submission, in_path, listed
from memfit.serve.http.series import encode_series, settle_options
from memfit.serve.server.pool import Pool
from memfit.serve.server.refusals import Refusal

PARAMETERS: Final[dict[str, dict[str, type]]] = {
    "embed": {"max_length": int, "prompt": str, "prompt_name": str, "dimensions": int},
    "classify": {"max_length": int, "top_k": int, "raw_scores": bool},
    "rerank": {"max_length": int, "raw_scores": bool},
    "ner": {"max_length": int, "stride": int},
    "qa": {"max_length": int, "stride": int, "allow_no_answer": bool},
    "fill-mask": {"max_length": int, "top_k": int},
    "zero-shot": {"max_length": int, "top_k": int, "labels": list, "template": str},
    "forecast": {"horizon": int, "quantiles": list, "seed": int},
}
_LABELS_BYTES: Final = 16 << 10


def check_names(given: dict[str, Any], known: Collection[str], task: str) -> None:
    if unknown := sorted(given.keys() - set(known)):
        raise Refusal(
            f"{unknown[0][:100]!r} is not a parameter of the task {task}: choose from {', '.join(known)}"
        )


def read_parameters(given: dict[str, Any], pool: Pool) -> dict[str, Any]:
    known = PARAMETERS[pool.profile.task]
    check_names(given, known, pool.profile.task)
    options = {key: optional(given, key, known[key]) for key in given if given[key] is not None}
    if pool.profile.task == "zero-shot":
        _check_labels(options.get("labels", pool.profile.labels), is_own="labels" in options)
    return settle_options(options, pool.profile.forecasting) if pool.profile.forecasting else options


def _check_labels(labels: Collection[Any], is_own: bool) -> None:
    if not labels or not all(isinstance(label, str) for label in labels):
        raise Refusal(
            'labels must be a list of strings, as in "parameters": {"labels": ["sport", "politics"]}'
        )
    if is_own and len(orjson.dumps(labels)) > _LABELS_BYTES:
        raise Refusal(f"labels take more than {_LABELS_BYTES:,} bytes in all: send fewer, or shorter ones")


def _read(catalog: Catalog, pool: Pool, document: Document) -> Submission:
    inputs = required(document, "inputs")
    if unknown := sorted(document.keys() - {"inputs", "parameters"}):
        raise Refusal(f"the body has {unknown[0][:100]!r}: it takes inputs, and an object of parameters")
    if not isinstance(inputs, list):
        raise Refusal("inputs must be a list of rows: put a single row in brackets")
    options = read_parameters(optional(document, "parameters", dict, {}), pool)
    if pool.profile.forecasting:
        rows = encode_series(inputs, pool.profile.max_length, catalog.settings)
    else:
        rows = encode_rows(inputs, pool.profile.wanted, catalog.settings)
    return Submission(pool, rows, lambda request: listed(request.results, b'{"results":', b"}"), options)


PREDICT: Final = Protocol(in_path, _read)
