"""What `huggingface_hub.InferenceClient` sends. It posts every task to the bare address that it was given."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import partial
from operator import mul
from typing import Any, Final

import orjson

from memfit.serving.batcher import Request
from memfit.serving.http import native, tei
from memfit.serving.http.bodies import Document, choice, encode_rows, optional, required, texts
from memfit.serving.http.orders import Catalog, Order, Protocol, as_list, in_path, listed
from memfit.serving.pool import Pool
from memfit.serving.refusals import Refusal

_RENAMED: Final = {"doc_stride": "stride", "max_seq_len": "max_length"}
_ENTITY_KEYS: Final = {b'{"label":': b'{"entity_group":', b',"text":': b',"word":'}


def _default(catalog: Catalog, _: Mapping[str, str]) -> Pool:
    return next(iter(catalog.doing("embed") or catalog.pools.values()))


def _read(catalog: Catalog, pool: Pool, document: Document) -> Order:
    task, inputs = pool.profile.task, document.get("inputs")
    if task == "rerank":
        return tei.read_rerank(catalog, pool, document)
    if task == "embed":
        return (_read_similarity if isinstance(inputs, dict) else tei.read_embed)(catalog, pool, document)
    given = {
        _RENAMED.get(key, key): value for key, value in optional(document, "parameters", dict, {}).items()
    }
    options: dict[str, Any] = {}
    if task == "classify":
        options["top_k"] = len(pool.profile.labels)
        if choice(
            {"function_to_apply": given.pop("function_to_apply", None)}, "function_to_apply", ("none",)
        ):
            options["raw"] = True
    elif task == "ner":  # words are always joined into entities
        choice(
            {"aggregation_strategy": given.pop("aggregation_strategy", None)}, "aggregation_strategy", _JOINS
        )
    elif given.get("top_k") == 1:
        del given["top_k"]
    options |= native.read_parameters(given, pool)
    is_batch = isinstance(inputs, list)
    items = required(document, "inputs") if is_batch else [required(document, "inputs")]
    rows = encode_rows(items, pool.profile.wanted, catalog.settings)
    if task == "classify":
        return Order(pool, rows, as_list, options)
    names = _ENTITY_KEYS if task == "ner" else {b'{"text":': b'{"answer":'}
    return Order(pool, rows, partial(_renamed, names, is_batch), options)


def _renamed(names: Mapping[bytes, bytes], is_batch: bool, request: Request) -> Iterable[bytes]:
    """A quote inside a string is escaped, so only keys can match."""

    def rename(result: bytes) -> bytes:
        for ours, theirs in names.items():
            result = result.replace(ours, theirs)
        return result

    return listed(map(rename, request.results)) if is_batch else map(rename, request.results)


def _read_similarity(catalog: Catalog, pool: Pool, document: Document) -> Order:
    source, others = (required(document["inputs"], key) for key in ("source_sentence", "sentences"))
    if not isinstance(source, str):
        raise Refusal("source_sentence must be a string")
    inputs = texts(source, "source_sentence") + texts(others, "sentences")
    return replace(tei.read_embed(catalog, pool, {"inputs": inputs}), render=_cosines)


def _cosines(request: Request) -> Iterable[bytes]:
    vectors = map(orjson.loads, request.results)
    source = next(vectors)
    return listed(orjson.dumps(sum(map(mul, source, vector))) for vector in vectors)


_JOINS: Final = ("first", "simple")
AT_ROOT: Final = Protocol(_default, _read)
BY_NAME: Final = Protocol(in_path, _read)
