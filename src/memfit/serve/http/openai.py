"""OpenAI's embeddings and list of models."""

import re
from collections.abc import Iterable
from functools import partial
from typing import Any, Final, Literal

import orjson

from memfit.serve.http.bodies import TEXT_ROW, Body, Count, Document, checked, encode_rows, texts
from memfit.serve.http.catalog import Catalog, Endpoint, Submission, first_of, listed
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


class EmbeddingsBody(Body):
    input: str | list[str]
    model: str | None = None
    dimensions: Count | None = None
    encoding_format: Literal["float", "base64"] = "float"
    user: Any = None  # it only tells OpenAI whom to blame for abuse


def _read(catalog: Catalog, pool: Pool, document: Document) -> Submission:
    body = checked(document, EmbeddingsBody)
    asked = {"unit": True, "dimensions": body.dimensions, "base64": body.encoding_format == "base64" or None}
    options = {key: value for key, value in asked.items() if value is not None}
    pool = catalog.chosen(body.model, pool, ["embed"])
    rows = encode_rows(texts(body.input, "input"), TEXT_ROW, catalog.settings)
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


EMBEDDINGS: Final = Endpoint(first_of("embed"), _read, _refuse_token_ids, may_choose=True)
