"""What `huggingface_hub.InferenceClient` sends. It posts every task to the bare address that it was given."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import partial
from operator import mul
from typing import Any, Final

import orjson

from memfit.serve.http import native, tei
from memfit.serve.http.bodies import Document, choice, encode_rows, optional, refuse_others, required, texts
from memfit.serve.http.orders import Catalog, Protocol, Submission, as_list, in_path, listed
from memfit.serve.server.batcher import Request
from memfit.serve.server.pool import Pool
from memfit.serve.server.refusals import Refusal
from memfit.tables.rows import InputColumn

_RENAMED: Final = {
    "doc_stride": "stride",
    "max_seq_len": "max_length",
    "candidate_labels": "labels",
    "hypothesis_template": "template",
    "handle_impossible_answer": "allow_no_answer",
}
_EVERY_LABEL: Final = 1 << 30
_PAIR: Final = ((InputColumn("query", "text", ""), InputColumn("text", "text_pair", "")),)
_THEIR_KEYS: Final = {
    "ner": {b'{"label":': b'{"entity_group":', b',"text":': b',"word":'},
    "qa": {b'{"text":': b'{"answer":'},
    "fill-mask": {b'{"text":': b'{"token_str":'},
}


def _default(catalog: Catalog, _: Mapping[str, str]) -> Pool:
    return next(iter(catalog.doing("embed") or catalog.pools.values()))


def _read(catalog: Catalog, pool: Pool, document: Document) -> Submission:
    task, inputs = pool.profile.task, document.get("inputs")
    if task == "forecast":  # that client has no such task
        return native.PREDICT.read(catalog, pool, document)
    tei.drop_hub_options(document)
    if task in tei.PARAMETERS:
        native.check_names(optional(document, "parameters", dict, {}), tei.PARAMETERS[task], task)
        tei.lift_parameters(document)
    if task == "rerank":
        return tei.read_rerank(catalog, pool, document)
    if task == "embed":
        return (_read_similarity if isinstance(inputs, dict) else tei.read_embed)(catalog, pool, document)
    inputs = required(document, "inputs")
    refuse_others(document, ("inputs", "parameters"))
    given = {
        _RENAMED.get(key, key): value
        for key, value in optional(document, "parameters", dict, {}).items()
        if value is not None
    }
    options = _own_options(given, pool)
    options |= native.read_parameters(given, pool)
    is_batch = isinstance(inputs, list)
    items = inputs if is_batch else [inputs]
    wanted = pool.profile.wanted
    if task == "classify" and any(isinstance(item, dict) and "text_pair" in item for item in items):
        items, wanted = (
            [item if isinstance(item, dict) else {"text": item} for item in items],
            _PAIR + tei.TEXT,
        )
    rows = encode_rows(items, wanted, catalog.settings)
    if task == "classify":
        return Submission(pool, rows, as_list, options)
    return Submission(pool, rows, partial(_renamed, _THEIR_KEYS.get(task, {}), is_batch), options)


def _own_options(given: dict[str, Any], pool: Pool) -> dict[str, Any]:
    """Takes the parameters that only this protocol has out of `given`."""

    def take(key: str, *choices: str) -> str | None:
        return choice({key: given.pop(key, None)}, key, choices)

    match pool.profile.task:
        case "classify":
            return {"top_k": len(pool.profile.labels), "raw": take("function_to_apply", "none") is not None}
        case "ner":
            return {"raw": take("aggregation_strategy", "first", "simple") == "simple"}
        case "zero-shot":
            if given.pop("multi_label", None):
                raise Refusal("multi_label is not available: send each label in a request of its own")
            return {"top_k": _EVERY_LABEL}
        case "qa":
            if given.get("top_k") == 1:
                del given["top_k"]
            return {"raw": True}  # the client cannot read a null: no answer is an empty one
    return {}


def _renamed(names: Mapping[bytes, bytes], is_batch: bool, request: Request) -> Iterable[bytes]:
    """A quote inside a string is escaped, so only keys can match."""

    def rename(result: bytes) -> bytes:
        for ours, theirs in names.items():
            result = result.replace(ours, theirs)
        return result

    return listed(map(rename, request.results)) if is_batch else map(rename, request.results)


def _read_similarity(catalog: Catalog, pool: Pool, document: Document) -> Submission:
    source, others = (required(document["inputs"], key) for key in ("source_sentence", "sentences"))
    refuse_others(document["inputs"], ("source_sentence", "sentences"), "inputs")
    if not isinstance(source, str):
        raise Refusal("source_sentence must be a string")
    inputs = texts(source, "source_sentence") + texts(others, "sentences")
    order = tei.read_embed(catalog, pool, document | {"inputs": inputs, "normalize": True})
    return replace(order, render=_cosines)


def _cosines(request: Request) -> Iterable[bytes]:
    """Null where a vector is, or has a NaN."""
    vectors = (None if b"null" in result else orjson.loads(result) for result in request.results)
    source = next(vectors)
    return listed(orjson.dumps(source and vector and sum(map(mul, source, vector))) for vector in vectors)


AT_ROOT: Final = Protocol(_default, _read)
BY_NAME: Final = Protocol(in_path, _read)
