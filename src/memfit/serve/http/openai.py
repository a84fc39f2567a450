"""OpenAI's embeddings and list of models."""

import re
from collections.abc import Iterable
from functools import partial
from typing import Any, Final

import orjson

from memfit.serve.http.bodies import Document, choice, encode_rows, optional, refuse_others, required, texts
from memfit.serve.http.orders import Catalog, Protocol, Submission, first_of, listed
from memfit.serve.http.tei import TEXT
from memfit.serve.server.batcher import Request
from memfit.serve.server.pool import Pool
from memfit.serve.server.refusals import Refusal

_TOKEN_IDS: Final = re.compile(rb'(?<!\\)"input"\s*+:\s*+\[\s*+\[?\s*+[0-9]')


def _refuse_token_ids(body: bytearray) -> None:
    """Before the body is parsed, since LangChain's ids would usually pass its limits first."""
    if _TOKEN_IDS.search(body):
        raise Refusal(
            "input holds token ids, which belong to OpenAI's tokenizer and mean nothing to this model: send "
            "text. In LangChain, pass check_embedding_ctx_length=False to OpenAIEmbeddings"
        )


def _read(catalog: Catalog, pool: Pool, document: Document) -> Submission:
    inputs, pool = required(document, "input"), catalog.chosen(document, pool, ["embed"])
    # `user` only tells OpenAI whom to blame for abuse.
    refuse_others(document, ("input", "model", "dimensions", "encoding_format", "user"))
    options: dict[str, Any] = {"unit": True}
    if (dimensions := optional(document, "dimensions", int)) is not None:
        options["dimensions"] = dimensions
    if choice(document, "encoding_format", ("float", "base64")) == "base64":
        options["base64"] = True
    rows = encode_rows(texts(inputs, "input"), TEXT, catalog.settings)
    return Submission(pool, rows, partial(_render, pool.name), options)


def _render(name: str, request: Request) -> Iterable[bytes]:
    usage = {"prompt_tokens": request.tokens, "total_tokens": request.tokens}
    data = (b'{"object":"embedding","index":%d,"embedding":%b}' % one for one in enumerate(request.results))
    return listed(data, b'{"object":"list","data":', b"," + orjson.dumps({"model": name, "usage": usage})[1:])


def list_models(catalog: Catalog, started: int) -> dict[str, Any]:
    data = [
        {"id": name, "object": "model", "created": started, "owned_by": "memfit"} for name in catalog.pools
    ]
    return {"object": "list", "data": data}


def spell_error(refusal: Refusal) -> dict[str, Any]:
    kinds = {401: "authentication_error", 429: "rate_limit_error", 424: "server_error"}
    codes = {401: "invalid_api_key", 404: "model_not_found"}
    return {
        "message": str(refusal),
        "type": kinds.get(refusal.status, "invalid_request_error"),
        "param": None,
        "code": codes.get(refusal.status),
    }


EMBEDDINGS: Final = Protocol(first_of("embed"), _read, _refuse_token_ids, may_choose=True)
