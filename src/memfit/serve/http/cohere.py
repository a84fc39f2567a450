"""Cohere's rerank routes, in both of their versions."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import Annotated, Any, Final

import msgspec
import orjson

from memfit.serve.http import tei
from memfit.serve.http.bodies import Body, Document, ShortText, check_count, checked
from memfit.serve.http.catalog import Catalog, Endpoint, Submission, first_of, listed
from memfit.serve.server.batcher import Request
from memfit.serve.server.planner import ROW_BYTES
from memfit.serve.server.pool import Pool
from memfit.serve.server.refusals import Empty, Refusal

_Positive = Annotated[int, msgspec.Meta(ge=1, lt=1 << 31)]


class _CohereBody(Body, kw_only=True):
    query: str
    model: str | None = None
    top_n: _Positive | None = None
    return_documents: bool = False


class FirstRerankBody(_CohereBody):
    documents: list[str | Document]
    rank_fields: Annotated[list[ShortText], msgspec.Meta(min_length=1, max_length=64)] | None = None
    max_chunks_per_doc: _Positive = 1


class SecondRerankBody(_CohereBody):
    documents: list[str]
    max_tokens_per_doc: _Positive | None = None
    priority: int = 0  # it changes no answer


def _read_first(catalog: Catalog, pool: Pool, document: Document) -> Submission:
    body, options = checked(document, FirstRerankBody), dict[str, Any]()
    check_count(body.documents, catalog.settings)
    if body.max_chunks_per_doc > 1:  # which matters only to a document that does not fit
        options["too_long"] = (
            "this route does not chunk documents, so split it, or leave max_chunks_per_doc out"
        )
    fields = list(dict.fromkeys(body.rank_fields or ["text"]))
    texts = [_ranked_text(one, fields, at) for at, one in enumerate(body.documents)]
    kept = []
    if body.return_documents and any(isinstance(one, dict) for one in body.documents):
        kept = [_spelled(one, at) for at, one in enumerate(body.documents)]
    return _submission(catalog, pool, body, texts, options, "1", kept)


def _ranked_text(document: str | Document, fields: list[str], at: int) -> str:
    values = [({"text": document} if isinstance(document, str) else document).get(name) for name in fields]
    for name, value in zip(fields, values, strict=True):
        if not isinstance(value, str):
            raise Refusal(
                f"documents[{at}] has no text under {name[:100]!r}: rank_fields names the keys to read"
            )
    return "\n".join(map(str, values))


def _spelled(document: str | Document, at: int) -> bytes:
    try:
        spelled = orjson.dumps({"text": document} if isinstance(document, str) else document)
    except orjson.JSONEncodeError as error:  # an integer past 64 bits
        raise Refusal(f"documents[{at}] cannot be given back ({error}): leave return_documents out") from None
    return bytes(memoryview(spelled))  # orjson leaves room to spare in its own


def _read_second(catalog: Catalog, pool: Pool, document: Document) -> Submission:
    body = checked(document, SecondRerankBody)
    options = {"text_tokens": body.max_tokens_per_doc} if body.max_tokens_per_doc else {}
    return _submission(catalog, pool, body, body.documents, options, "2")


def _submission(
    catalog: Catalog,
    pool: Pool,
    body: _CohereBody,
    texts: list[str],
    options: Document,
    version: str,
    kept: Sequence[bytes] = (),
) -> Submission:
    if not texts:
        raise Empty("documents is empty: send at least one")
    pool = catalog.chosen(body.model, pool, ["rerank"])
    render = partial(_render, os.urandom(16).hex(), version, body.top_n, body.return_documents, kept)
    asked = tei.pairs(catalog, pool, body.query, texts, render, options | {"raw_scores": False})
    return replace(asked, render_bytes=sum(map(len, kept)) + ROW_BYTES * len(kept))


def _render(
    name: str, version: str, top_n: int | None, with_documents: bool, kept: Sequence[bytes], request: Request
) -> Iterable[bytes]:
    documents = kept or request.rows
    results = (
        b'{"index":%d,"relevance_score":%b%b}'
        % (at, request.results[at], b',"document":' + documents[at] if with_documents else b"")
        for at in tei.best_first(request)[:top_n]
    )
    meta = {"api_version": {"version": version}, "tokens": {"input_tokens": request.tokens}}
    return listed(results, b'{"results":', b"," + orjson.dumps({"id": name, "meta": meta})[1:])


FIRST_RERANK: Final = Endpoint(first_of("rerank"), _read_first, may_choose=True)
SECOND_RERANK: Final = Endpoint(first_of("rerank"), _read_second, may_choose=True)
