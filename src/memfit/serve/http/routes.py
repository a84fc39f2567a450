"""Every route, and what answers it."""

import base64
import hashlib
import re
import time
from collections.abc import Awaitable, Callable
from functools import lru_cache
from importlib import metadata, resources
from typing import Any

import orjson
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route, Router
from starlette.types import ASGIApp

from memfit.serve.http import cohere, hub, native, openai, tei, tei_tokens
from memfit.serve.http.catalog import Catalog
from memfit.serve.http.connections import HEALTHY, PROBES
from memfit.serve.http.exchange import Exchange
from memfit.serve.http.gate import Gate
from memfit.serve.http.metrics import Metrics
from memfit.serve.http.openapi import document
from memfit.serve.server.allowance import QueueAllowance
from memfit.serve.server.refusals import NotReady
from memfit.serve.server.supervisor import Supervisor

POSTS = {
    "/models/{name:path}/predict": native.PREDICT,
    "/embed": tei.EMBED,
    "/predict": tei.PREDICT,
    "/rerank": tei.RERANK,
    "/v1/embeddings": openai.EMBEDDINGS,
    "/embeddings": openai.EMBEDDINGS,
    "/embed_all": tei_tokens.EMBED_ALL,
    "/embed_sparse": tei.EMBED_SPARSE,
    "/similarity": tei.SIMILARITY,
    "/tokenize": tei_tokens.TOKENIZE,
    "/decode": tei_tokens.DECODE,
    "/v1/rerank": cohere.FIRST_RERANK,
    "/v2/rerank": cohere.SECOND_RERANK,
    "/invocations": hub.INVOCATIONS,
    "/models/{name:path}": hub.BY_NAME,
    "/": hub.AT_ROOT,
}


def make_app(supervisor: Supervisor, allowance: QueueAllowance, metrics: Metrics) -> ASGIApp:
    settings, started, version = supervisor.settings, int(time.time()), metadata.version("memfit")
    catalog = Catalog(supervisor.pools, settings, supervisor.names)

    @lru_cache(1)
    def described(parameters: frozenset[str]) -> bytes:
        """Of all that it says, only the models' parameters can change."""
        return orjson.dumps(document(catalog, version))

    def openapi() -> Response:
        names = frozenset(name for pool in catalog.pools.values() for name in pool.profile.parameters)
        return Response(described(names), media_type="application/json")

    openapi()  # now, so that its memory is taken before there is any load

    def health() -> Response:
        if supervisor.preloading:
            raise NotReady("the models are still loading", {"retry-after": "1"})
        return _json(HEALTHY)

    def info() -> Response:
        known = [pool for pool in catalog.pools.values() if pool.profile.task in tei.USUAL_ROUTES]
        pool = next(iter(known or catalog.pools.values()))
        return _json(tei.describe(catalog, pool, version, allowance.requests.total))

    gets: dict[str, Callable[[], Response]] = {
        **dict.fromkeys(PROBES, health),
        "/info": info,
        "/v1/models": lambda: _json(openai.list_models(catalog, started)),
        "/pools": lambda: _json(metrics.pools()),
        "/metrics": lambda: Response(metrics.prometheus(), media_type="text/plain; version=0.0.4"),
        "/openapi.json": openapi,
        "/": _status_page,
    }
    routes = [
        *(
            Route(path, Exchange(one, catalog, allowance, metrics), methods=["POST"])
            for path, one in POSTS.items()
        ),
        *(Route(path, _in_the_loop(answer), methods=["GET"]) for path, answer in gets.items()),
    ]
    gate = Gate(Router(routes, redirect_slashes=False), settings.api_key, settings.replaces_tei)
    if not settings.cors_allow_origin:
        return gate
    # Outside the gate: a browser asks first without the key, and must be allowed to read a refusal.
    return CORSMiddleware(
        gate, settings.cors_allow_origin, ("GET", "POST"), ("*",), expose_headers=("retry-after",)
    )


def _in_the_loop(answer: Callable[[], Response]) -> Callable[[Request], Awaitable[Response]]:
    """Starlette would give a plain function a thread."""

    async def endpoint(_: Request) -> Response:
        return answer()

    return endpoint


def _json(value: Any) -> Response:
    return Response(orjson.dumps(value), media_type="application/json")


def _status_page() -> Response:
    page = resources.files(__package__).joinpath("status.html").read_text(encoding="utf-8")
    rules = ["default-src 'none'", "connect-src 'self'", "img-src data:", "frame-ancestors 'none'"]
    for tag, text in re.findall(r"(?s)<(script|style)>(.*?)</\1>", page):
        rules.append(
            f"{tag}-src 'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"
        )
    return Response(page, media_type="text/html", headers={"content-security-policy": "; ".join(rules)})
