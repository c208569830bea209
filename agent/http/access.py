"""Accepts or refuses each HTTP request, before its body is read."""

from __future__ import annotations

import hmac
from collections import Counter
from typing import Mapping
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.responses import JSONResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from agent.http.bodies import discard
from sdk.base.network import is_loopback
from sdk.base.text import format_limit, one_line
from sdk.limits import MAX_HTTP_HEADER_BYTES

MALFORMED = (
    f"This is not an HTTP/1.1 request with up to {format_limit(MAX_HTTP_HEADER_BYTES)} of headers."
)


def refusal(status: int, why: object, headers: Mapping[str, str] | None = None) -> Response:
    """Return an error response in the protocol's format."""
    return JSONResponse({"error": one_line(why).encode(errors="replace").decode()}, status, headers)


class AccessControl:
    """Middleware that checks each request's token or origin, and counts responses by status."""

    def __init__(
        self, app: ASGIApp, token: str | None, responses: Counter[int], max_pause: float
    ) -> None:
        self._app = app
        self._token = token
        self._responses = responses
        self._max_pause = max_pause

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        status, unread = 0, True

        async def reading() -> Message:
            nonlocal unread
            message = await receive()
            unread = message.get("more_body", False)
            return message

        async def answering(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                self._responses[status] += 1
            elif unread and status >= 400 and status != 408:
                # Most clients send the whole body first, and would see only a reset connection.
                await send({**message, "more_body": True})
                await discard(receive, self._max_pause)
                message = {"type": "http.response.body"}
            await send(message)

        await (self._refuse(scope) or self._app)(scope, reading, answering)

    def _refuse(self, scope: Scope) -> Response | None:
        headers = Headers(scope=scope)
        # uvicorn's own bound holds only for headers that arrive in several parts.
        parts = (scope["raw_path"], scope["query_string"], *map(b": ".join, headers.raw))
        if sum(len(part) + 2 for part in parts) > MAX_HTTP_HEADER_BYTES:
            return refusal(400, MALFORMED)
        if self._token is not None:
            scheme, _, given = headers.get("authorization", "").partition(" ")
            right = hmac.compare_digest(given.strip().encode(), self._token.encode())
            if right and scheme.lower() == "bearer":
                return None
            why = "Send the agent's `http_token` in the header 'Authorization: Bearer TOKEN'."
            return refusal(401, why, {"WWW-Authenticate": "Bearer"})
        # Any web page can make a browser call loopback, also through DNS rebinding.
        if "origin" in headers or headers.get("sec-fetch-site", "none") != "none":
            return refusal(403, "Web pages may not call this server.")
        if not is_loopback(_host_name(headers.get("host", "localhost"))):
            why = "Call this server as localhost or 127.0.0.1, or set `http_token` in its config."
            return refusal(403, why)
        return None


def _host_name(header: str) -> str:
    try:
        return urlsplit(f"//{header}").hostname or ""
    except ValueError:
        return ""
