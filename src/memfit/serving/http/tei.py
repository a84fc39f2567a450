"""The routes of text-embeddings-inference 1.9."""

from collections.abc import Iterable
from functools import partial
from typing import Any, Final

import orjson

from memfit.files.rows import Wanted
from memfit.serving.batcher import Request
from memfit.serving.http.bodies import (
    Document,
    check_size,
    choice,
    encode_rows,
    optional,
    required,
    texts,
)
from memfit.serving.http.orders import Catalog, Order, Protocol, as_list, as_one, first_of, listed
from memfit.serving.pool import Pool
from memfit.serving.refusals import Empty, Refusal

TEXT: Final = ((Wanted("text", "text", ""),),)
_SINGLE_OR_PAIR: Final = ((*TEXT[0], Wanted("pair", "pair", "")), TEXT[0])
_QUERY_AND_TEXT: Final = ((Wanted("query", "text", ""), Wanted("text", "pair", "")),)


def _options(document: Document, **others: Any) -> dict[str, Any]:
    """Only what departs from the model's own settings, so that usual requests share a pass."""
    direction = choice(document, "truncation_direction", ("left", "right"))
    options = others | {
        "keeps_end": direction and direction == "left",
        "truncate": None if optional(document, "truncate", bool, True) else False,
    }
    return {key: value for key, value in options.items() if value is not None}


def read_embed(catalog: Catalog, pool: Pool, document: Document) -> Order:
    if document.get("prompt") is not None:
        raise Refusal("this route takes only prompt_name: prompt is a parameter of /models/NAME/predict")
    options = _options(
        document,
        dimensions=optional(document, "dimensions", int),
        prompt_name=optional(document, "prompt_name", str),
        **{"unit" if optional(document, "normalize", bool, True) else "raw": True},
    )
    rows = encode_rows(texts(required(document, "inputs"), "inputs"), TEXT, catalog.settings)
    return Order(pool, rows, as_list, options)


def _read_predict(catalog: Catalog, pool: Pool, document: Document) -> Order:
    inputs = required(document, "inputs")
    is_batch = isinstance(inputs, list) and bool(inputs) and isinstance(inputs[0], list)
    items = []
    for at, item in enumerate(inputs if is_batch else [inputs]):
        parts = texts(item, f"inputs[{at}]" if is_batch else "inputs")
        if len(parts) > 2:
            raise Refusal('a list of strings is one text or one pair: send a batch as [["a"], ["b"], ["c"]]')
        if len(parts) < 2 and pool.profile.task == "rerank":
            raise Refusal(f"{pool.name} is a reranker, and scores pairs: send [query, text]")
        items.append(dict(zip(("text", "pair"), parts, strict=False)))
    options = _options(document, raw=optional(document, "raw_scores", bool) or None)
    if pool.profile.task == "rerank":
        render = partial(_labelled, orjson.dumps(pool.profile.labels[0]), is_batch)
        return Order(pool, encode_rows(items, _QUERY_AND_TEXT, catalog.settings), render, options)
    rows = encode_rows(items, _SINGLE_OR_PAIR, catalog.settings)
    return Order(pool, rows, as_list if is_batch else as_one, options | {"top_k": len(pool.profile.labels)})


def _labelled(label: bytes, is_batch: bool, request: Request) -> Iterable[bytes]:
    answers = (b'[{"label":%b,"score":%b}]' % (label, score) for score in request.results)
    return listed(answers) if is_batch else answers


def read_rerank(catalog: Catalog, pool: Pool, document: Document) -> Order:
    query, candidates = required(document, "query"), required(document, "texts")
    if not isinstance(query, str) or not isinstance(candidates, list):
        raise Refusal("query must be a string, and texts a list of strings")
    if not query:
        raise Empty("query is an empty string")
    check_size([query], "query", catalog.settings)
    # The query is kept once, not once for each text.
    common = {"query": orjson.loads(encode_rows([query], TEXT, catalog.settings)[0])["text"]}
    options = _options(document, raw=optional(document, "raw_scores", bool) or None)
    render = partial(_ranked, optional(document, "return_text", bool, False))
    return Order(
        pool, encode_rows(texts(candidates, "texts"), TEXT, catalog.settings), render, options, common
    )


def _ranked(with_text: bool, request: Request) -> Iterable[bytes]:
    scores = [orjson.loads(score) or 0.0 for score in request.results]
    return listed(
        b'{"index":%d,"score":%b%b'
        % (at, request.results[at], b"," + request.rows[at][1:] if with_text else b"}")
        for at in sorted(range(len(scores)), key=scores.__getitem__, reverse=True)
    )


def describe(catalog: Catalog, pool: Pool, version: str, max_requests: int) -> dict[str, Any]:
    """`GET /info`."""
    profile, labels = pool.profile, dict(enumerate(pool.profile.labels))
    kind = {"embed": "embedding", "rerank": "reranker"}.get(profile.task, "classifier")
    pooling = profile.pooling.replace("lasttoken", "last_token")
    names = {
        "id2label": {str(number): label for number, label in labels.items()},
        "label2id": {label: number for number, label in labels.items()},
    }
    return {
        "model_id": pool.model.options["model"] if profile.commit else pool.name,  # never a path
        "model_sha": profile.commit,
        "model_dtype": pool.model.options["dtype"],
        "served_model_name": pool.name,
        "model_type": {kind: {"pooling": pooling} if kind == "embedding" else names},
        "max_concurrent_requests": max_requests,
        "max_input_length": profile.max_length,
        "max_batch_tokens": pool.plan.way.batch_tokens,
        "max_batch_requests": None,
        "max_client_batch_size": catalog.settings.max_inputs,
        "auto_truncate": True,
        "tokenization_workers": pool.plan.workers,
        "version": version,
        "sha": None,
        "docker_label": None,
    }


EMBED: Final = Protocol(first_of("embed"), read_embed)
PREDICT: Final = Protocol(first_of("classify", "rerank"), _read_predict)
RERANK: Final = Protocol(first_of("rerank"), read_rerank)
