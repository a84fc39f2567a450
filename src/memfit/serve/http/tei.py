"""The routes of text-embeddings-inference 1.9."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, Final

import orjson

from memfit.serve.http.bodies import (
    Document,
    check_size,
    choice,
    encode_rows,
    optional,
    refuse_others,
    required,
    texts,
)
from memfit.serve.http.orders import Catalog, Protocol, Submission, as_list, as_one, first_of, listed
from memfit.serve.server.batcher import Request
from memfit.serve.server.pool import Pool
from memfit.serve.server.refusals import Empty, Refusal
from memfit.tables.rows import InputColumn

TEXT: Final = ((InputColumn("text", "text", ""),),)
_SINGLE_OR_PAIR: Final = ((InputColumn("query", "query", ""), *TEXT[0]), TEXT[0])
_CUTTING: Final = ("truncate", "truncation_direction")
# What each task's route takes beside its texts.
PARAMETERS: Final = {
    "embed": ("normalize", "dimensions", "prompt_name", "encoding_format", *_CUTTING),
    "rerank": ("raw_scores", "return_text", "top_n", *_CUTTING),
}


def _options(document: Document, **others: Any) -> dict[str, Any]:
    """Only what departs from the model's own settings, so that usual requests share a pass."""
    direction = choice(document, "truncation_direction", ("left", "right"))
    options = others | {
        "keeps_end": direction and direction == "left",
        "truncate": None if optional(document, "truncate", bool, True) else False,
    }
    return {key: value for key, value in options.items() if value is not None}


def drop_hub_options(document: Document) -> None:
    """Older clients of Hugging Face's API send these. The server always waits, and has no cache."""
    refuse_others(optional(document, "options", dict, {}), ("wait_for_model", "use_cache"), "options")
    document.pop("options", None)


def lift_parameters(document: Document) -> None:
    """Older clients put fields in `parameters`, and newer ones beside it."""
    parameters = optional(document, "parameters", dict, {})
    document.pop("parameters", None)
    document |= {key: value for key, value in parameters.items() if value is not None}


def read_embed(catalog: Catalog, pool: Pool, document: Document) -> Submission:
    if document.get("prompt") is not None:
        raise Refusal("this route takes only prompt_name: prompt is a parameter of /models/NAME/predict")
    inputs = required(document, "inputs")
    refuse_others(document, ("inputs", *PARAMETERS["embed"]))
    choice(document, "encoding_format", ("float",))  # huggingface_hub can ask for base64, but not read it
    options = _options(
        document,
        dimensions=optional(document, "dimensions", int),
        prompt_name=optional(document, "prompt_name", str),
        **{"unit" if optional(document, "normalize", bool, True) else "raw": True},
    )
    rows = encode_rows(texts(inputs, "inputs"), TEXT, catalog.settings)
    return Submission(pool, rows, as_list, options)


def _read_predict(catalog: Catalog, pool: Pool, document: Document) -> Submission:
    inputs = required(document, "inputs")
    refuse_others(document, ("inputs", "raw_scores", *_CUTTING))
    is_batch = isinstance(inputs, list) and bool(inputs) and isinstance(inputs[0], list)
    items = []
    for at, item in enumerate(inputs if is_batch else [inputs]):
        in_pair = isinstance(item, list) and any(item)
        parts = texts(item, f"inputs[{at}]" if is_batch else "inputs", in_pair=in_pair)
        if len(parts) > 2:
            raise Refusal('a list of strings is one text or one pair: send a batch as [["a"], ["b"], ["c"]]')
        if len(parts) < len(pool.profile.wanted[0]):
            raise Refusal(f"{pool.name} scores pairs: send [query, text]")
        items.append(dict(zip(("query", "text")[-len(parts) :], parts, strict=True)))
    options = _options(document, raw_scores=optional(document, "raw_scores", bool))
    rows = encode_rows(items, _SINGLE_OR_PAIR, catalog.settings)
    return Submission(
        pool, rows, as_list if is_batch else as_one, options | {"top_k": len(pool.profile.labels)}
    )


def read_rerank(catalog: Catalog, pool: Pool, document: Document) -> Submission:
    query, candidates = required(document, "query"), required(document, "texts")
    refuse_others(document, ("query", "texts", *PARAMETERS["rerank"]))
    if not isinstance(query, str) or not isinstance(candidates, list):
        raise Refusal("query must be a string, and texts a list of strings")
    if not query:
        raise Empty("query is an empty string")
    check_size([query], "query", catalog.settings)
    # The query is kept once, not once for each text.
    common = {"query": orjson.loads(encode_rows([query], TEXT, catalog.settings)[0])["text"]}
    options = _options(document, raw_scores=optional(document, "raw_scores", bool))
    if (top_n := optional(document, "top_n", int)) == 0:
        raise Refusal("top_n 0 keeps no text: give 1 or more, or leave it out")
    render = partial(_ranked, optional(document, "return_text", bool, False), top_n)
    rows = encode_rows(texts(candidates, "texts", in_pair=True), TEXT, catalog.settings)
    return Submission(pool, rows, render, options, common)


def _ranked(with_text: bool, top_n: int | None, request: Request) -> Iterable[bytes]:
    scores = [orjson.loads(score) or 0.0 for score in request.results]
    return listed(
        b'{"index":%d,"score":%b%b'
        % (at, request.results[at], b"," + request.rows[at][1:] if with_text else b"}")
        for at in sorted(range(len(scores)), key=scores.__getitem__, reverse=True)[:top_n]
    )


def describe(catalog: Catalog, pool: Pool, version: str, max_requests: int) -> dict[str, Any]:
    """`GET /info`."""
    profile, labels = pool.profile, dict(enumerate(pool.profile.labels))
    kind = {"embed": "embedding", "rerank": "reranker"}.get(profile.task, "classifier")
    pooling = profile.pooling.replace("lasttoken", "last_token").replace("pooler_output", "cls")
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


def _route(read: Callable[[Catalog, Pool, Document], Submission], *tasks: str) -> Protocol:
    """text-embeddings-inference has one model. Here a body may name one of several."""

    def read_chosen(catalog: Catalog, pool: Pool, document: Document) -> Submission:
        lift_parameters(document)
        pool = catalog.chosen(document, pool, tasks)
        document.pop("model", None)
        drop_hub_options(document)
        return read(catalog, pool, document)

    return Protocol(first_of(*tasks), read_chosen, may_choose=True)


EMBED: Final = _route(read_embed, "embed")
PREDICT: Final = _route(_read_predict, "classify", "rerank")
RERANK: Final = _route(read_rerank, "rerank")
