"""Reads requests' bodies within bounds of size, time and memory."""

from __future__ import annotations

import asyncio
import time
import zlib
from contextlib import asynccontextmanager, suppress
from typing import AsyncIterator

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.types import Receive

from agent.http.wire.inference import TooLargeError
from sdk.base.text import format_limit
from sdk.errors import BusyError, InputError
from sdk.limits import (
    MAX_HTTP_BODY_BYTES,
    MAX_HTTP_BUFFERED_BYTES,
    MAX_HTTP_DISCARD_SECONDS,
    MIB,
    MIN_HTTP_BYTES_PER_SECOND,
)

_ENCODINGS = {"gzip": 16 + zlib.MAX_WBITS, "deflate": zlib.MAX_WBITS}


class Bodies:
    """Reads bodies, on the event loop only. A client may pause for `max_pause` seconds."""

    def __init__(self, max_pause: float) -> None:
        self._max_pause = max_pause
        self._buffered = 0

    @asynccontextmanager
    async def read(self, request: Request) -> AsyncIterator[bytearray]:
        """Yield the body. It counts against the shared memory limit until the block ends."""
        if int(request.headers.get("content-length", 0)) > MAX_HTTP_BODY_BYTES:
            raise _too_large()
        body = bytearray()
        try:
            await self._fill(body, request)
            yield body
        finally:
            self._buffered -= len(body)

    async def _fill(self, body: bytearray, request: Request) -> None:
        try:
            async for chunk in _unpacked(request, self._max_pause):
                if len(body) + len(chunk) > MAX_HTTP_BODY_BYTES:
                    raise _too_large()
                if self._buffered + len(chunk) > MAX_HTTP_BUFFERED_BYTES:
                    limit = format_limit(MAX_HTTP_BUFFERED_BYTES)
                    raise BusyError(f"The requests under way fill {limit}. Try again.")
                self._buffered += len(chunk)
                body += chunk
        except Exception:
            # The traceback would keep the body in memory while the client goes on sending.
            self._buffered -= len(body)
            body.clear()
            raise


async def discard(receive: Receive, max_pause: float) -> None:
    """Read the rest of a refused body, for as long as it keeps coming."""

    async def read_on() -> None:
        async for _ in _chunks(receive, float("inf"), max_pause):
            pass

    with suppress(HTTPException, InputError, asyncio.TimeoutError):
        await asyncio.wait_for(read_on(), MAX_HTTP_DISCARD_SECONDS)


async def _unpacked(request: Request, max_pause: float) -> AsyncIterator[bytes]:
    encoding = request.headers.get("content-encoding", "identity").lower()
    if encoding not in ("identity", *_ENCODINGS):
        raise HTTPException(415, "Content-Encoding must be gzip or deflate, or be left out.")
    unpacker = zlib.decompressobj(_ENCODINGS[encoding]) if encoding in _ENCODINGS else None
    async for chunk in _chunks(request.receive, MAX_HTTP_BODY_BYTES, max_pause):
        if unpacker is None:
            yield chunk
            continue
        try:
            # Decompress in pieces, because a few bytes can expand to very many.
            while piece := unpacker.decompress(chunk, MIB):
                yield piece
                chunk = unpacker.unconsumed_tail
                await asyncio.sleep(0)
        except zlib.error as cause:
            raise InputError(f"The body is not valid {encoding}: {cause}.") from cause
        if unpacker.unused_data:
            raise InputError(f"The body goes on after the end of its {encoding} data.")
    if unpacker is not None and not unpacker.eof:
        raise InputError(f"The body's {encoding} data is cut short.")


async def _chunks(receive: Receive, limit: float, max_pause: float) -> AsyncIterator[bytes]:
    began, received, more = time.monotonic(), 0, True
    while more:
        due = began + max_pause + received / MIN_HTTP_BYTES_PER_SECOND
        try:
            wait = min(max(due - time.monotonic(), 0.001), max_pause)
            message = await asyncio.wait_for(receive(), wait)
        except asyncio.TimeoutError:
            why = (
                f"The body came too slowly. Send {format_limit(MIN_HTTP_BYTES_PER_SECOND)} a "
                f"second, with no pause of {max_pause:g} s, and check Content-Length."
            )
            raise HTTPException(408, why, {"Connection": "close"}) from None
        if message["type"] == "http.disconnect":
            raise InputError("The client left before its body was whole.")
        chunk, more = message.get("body", b""), message.get("more_body", False)
        if (received := received + len(chunk)) > limit:
            raise _too_large()
        yield chunk


def _too_large() -> TooLargeError:
    return TooLargeError(f"The body is over {format_limit(MAX_HTTP_BODY_BYTES)}. Split the batch.")
