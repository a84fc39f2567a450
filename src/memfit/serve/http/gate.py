"""What stands around every route: the API key, and the one place where refusals become answers."""

import asyncio
import base64
import hmac
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Final

import orjson
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from memfit.serve.http.connections import PROBES
from memfit.serve.http.openai import spell_error
from memfit.serve.server.refusals import Malformed, Refusal, Unauthorized, Unknown, WrongMethod

_MOST_HEADERS: Final = 100  # each takes a few hundred bytes, however short it is
_DRAIN_SECONDS: Final = 5


@dataclass
class Gate:
    routes: ASGIApp
    api_key: str | None
    replaces_tei: bool = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        connection, is_read = scope["state"]["connection"], False

        async def watched_receive() -> Message:
            nonlocal is_read
            message = await receive()
            is_read = not message.get("more_body")
            return message

        connection.begin_request()
        try:
            refusal = await self._route(scope, watched_receive, send)
            if refusal:
                await _refuse(send, *refusal)
                # Closing with the body unread would reset the connection, and lose the answer.
                with suppress(TimeoutError):
                    async with asyncio.timeout(_DRAIN_SECONDS):
                        while not is_read:
                            await watched_receive()
                await send({"type": "http.response.body"})
                if not is_read:
                    connection.abort()
        finally:
            connection.end_request()

    async def _route(
        self, scope: Scope, receive: Receive, send: Send
    ) -> tuple[int, dict[str, str], dict[str, Any]] | None:
        """A refusal comes back as plain values: its traceback would keep the request's rows alive."""
        try:
            self._check(scope)
            try:
                await self.routes({**scope, "app": self}, receive, send)  # with an app, the router raises
            except HTTPException as error:
                if error.status_code == WrongMethod.status:
                    headers = dict(error.headers or {})
                    raise WrongMethod(f"this route does not take {scope['method'][:20]}", headers) from None
                raise Unknown("there is no such route: /openapi.json lists them") from None
        except Refusal as refusal:
            return refusal.status, refusal.headers, self._spell(refusal, scope["path"])
        return None

    def _spell(self, refusal: Refusal, path: str) -> dict[str, Any]:
        """Each protocol's clients look for the message in a place of their own."""
        error: dict[str, Any] = {"error": str(refusal), "error_type": refusal.kind}
        if path in ("/v1/rerank", "/v2/rerank"):
            return error | {"message": str(refusal)}
        if path == "/embeddings" or (path == "/v1/embeddings" and self.replaces_tei):
            error |= {"message": str(refusal), "code": refusal.status, "type": refusal.kind}
        if path == "/embeddings" or path.startswith("/v1/"):
            error["error"] = spell_error(refusal)
        return error

    def _check(self, scope: Scope) -> None:
        if len(scope["headers"]) > _MOST_HEADERS:
            raise Malformed(f"the request has more than {_MOST_HEADERS} headers", {"connection": "close"})
        if self.api_key is None or scope["path"] in PROBES:
            return
        scheme, _, given = Headers(scope=scope).get("authorization", "").partition(" ")
        key = given.strip().encode("latin-1")
        is_page = scope["method"] == "GET"
        # A browser can only ask for a password. It then sends it unasked, so it is good for reading alone.
        if scheme.lower() == "basic" and is_page:
            with suppress(ValueError):
                scheme, key = "bearer", base64.b64decode(key).partition(b":")[2]
        if scheme.lower() != "bearer" or not hmac.compare_digest(key, self.api_key.encode()):
            raise Unauthorized(
                "the API key is missing or wrong: send Authorization: Bearer KEY, or in a browser give the "
                "key as the password",
                {"www-authenticate": 'Basic realm="memfit"' if is_page else "Bearer"},
            )


async def _refuse(send: Send, status: int, headers: dict[str, str], error: dict[str, Any]) -> None:
    body = orjson.dumps(error)
    headers = headers | {"content-type": "application/json", "content-length": str(len(body))}
    raw = [(name.lower().encode(), value.encode()) for name, value in headers.items()]
    await send({"type": "http.response.start", "status": status, "headers": raw})
    await send({"type": "http.response.body", "body": body, "more_body": True})
