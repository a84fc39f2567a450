"""OpenAI's embeddings and list of models."""

import re
from collections.abc import Iterable
from functools import partial
from typing import Any, Final, Literal

import orjson

from memfit.serve.http.bodies import Body, Count, Document, Inputs, checked, encode_inputs, most_values
from memfit.serve.http.catalog import Catalog, Endpoint, Submission, first_of, listed
from memfit.serve.options import ServeOptions
from memfit.serve.server.batcher import Request
from memfit.serve.server.pool import Pool
from memfit.serve.server.refusals import Refusal

_TOKEN_IDS: Final = re.compile(rb'(?<!\\)"input"\s*+:\s*+\[\s*+\[?\s*+[0-9]')


def _refuse_many_ids(body: bytearray, settings: ServeOptions) -> None:
    """LangChain's ids usually pass the body's limits, and sending fewer would not help."""
    if _TOKEN_IDS.search(body) and body.count(b",") >= (most := most_values(settings)):
        raise Refusal(
            f"input holds more than {most:,} token ids: send text. In LangChain, pass "
            "check_embedding_ctx_length=False to OpenAIEmbeddings"
        )


class EmbeddingsBody(Body):
    input: Inputs
    model: str | None = None
    dimensions: Count | None = None
    encoding_format: Literal["float", "base64"] = "float"
    user: Any = None  # it only tells OpenAI whom to blame for abuse


def _read(catalog: Catalog, pool: Pool, document: Document) -> Submission:
    body = checked(document, EmbeddingsBody)
    asked = {"unit": True, "dimensions": body.dimensions, "base64": body.encoding_format == "base64" or None}
    options: Document = {key: value for key, value in asked.items() if value is not None}
    pool = catalog.chosen(body.model, pool, ["embed"])
    rows, has_ids = encode_inputs(body.input, "input", catalog.settings)
    if has_ids:
        options["ids"] = "own"
    if not catalog.settings.auto_truncate:
        options["too_long"] = "shorten it, since the server's auto_truncate is false"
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


EMBEDDINGS: Final = Endpoint(first_of("embed"), _read, _refuse_many_ids, may_choose=True)
