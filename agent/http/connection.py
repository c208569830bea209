"""Adds two time limits that uvicorn lacks: for sending headers, and for reading a response."""

from __future__ import annotations

import asyncio
import fcntl
import socket
import sys
import termios
import time
from http import HTTPStatus
from typing import Any

import h11
import msgspec
from uvicorn.protocols.http.h11_impl import H11Protocol

from agent.http.access import MALFORMED
from sdk.limits import MAX_HTTP_CONNECTIONS, MIN_HTTP_BYTES_PER_SECOND


class BoundedConnection(H11Protocol):
    def __init__(self, max_pause: float, **settings: Any) -> None:
        super().__init__(**settings)
        self._max_pause = max_pause
        self._bytes_per_pause = round(max_pause * MIN_HTTP_BYTES_PER_SECOND)
        self._request_timer: asyncio.TimerHandle | None = None
        self._reading_timer: asyncio.TimerHandle | None = None
        self._waiting_since = 0.0

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        # asyncio leaves Nagle's delay on for a socket that it did not make itself.
        transport.get_extra_info("socket").setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._waiting_since = time.monotonic()
        self._await_request()
        connections: list[Any] = [
            each for each in self.connections if not each.transport.is_closing()
        ]
        if len(connections) > MAX_HTTP_CONNECTIONS:
            # Idle connections must not lock out clients that have work.
            idle = (each for each in connections if not each._is_answering() or each._is_refused())
            longest = min(idle, key=lambda each: each._waiting_since)
            longest._refuse(503, f"There are over {MAX_HTTP_CONNECTIONS} connections. Try again.")

    def connection_lost(self, exc: Exception | None) -> None:
        for timer in (self._request_timer, self._reading_timer):
            if timer is not None:
                timer.cancel()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        self._await_request()

    def on_response_complete(self) -> None:
        self._waiting_since = time.monotonic()
        self._stop_request_timer()
        super().on_response_complete()
        if self.conn.their_state is not h11.IDLE or self.conn.trailing_data[0]:
            self._await_request()

    def pause_writing(self) -> None:
        super().pause_writing()
        self._expect_reading(self._unread() + self._bytes_per_pause)

    def resume_writing(self) -> None:
        super().resume_writing()
        if self._reading_timer is not None:
            self._reading_timer.cancel()

    def send_400_response(self, msg: str) -> None:
        self._refuse(400, MALFORMED)

    def _expect_reading(self, most_unread: int) -> None:
        """Drop a client that reads too slowly, because an unread response stays in memory."""
        if self._unread() > most_unread:
            self.transport.abort()
            return
        self._reading_timer = self.loop.call_later(
            self._max_pause, self._expect_reading, most_unread - self._bytes_per_pause
        )

    def _unread(self) -> int:
        # The kernel holds megabytes, and takes no more until a third of them has gone.
        held = fcntl.ioctl(self.transport.get_extra_info("socket"), termios.TIOCOUTQ, bytes(4))
        return self.transport.get_write_buffer_size() + int.from_bytes(held, sys.byteorder)

    def _is_answering(self) -> bool:
        return self.cycle is not None and not self.cycle.response_complete

    def _is_refused(self) -> bool:
        """Return whether the client has been answered while it is still sending its body."""
        return self.conn.our_state is h11.SEND_BODY and self.conn.their_state is h11.SEND_BODY

    def _await_request(self) -> None:
        """Start the timer for a request's headers, or for the rest of a refused body."""
        if self._is_answering():
            self._stop_request_timer()
        elif self._request_timer is None:
            why = f"The request's headers took over {self._max_pause:g} s."
            self._request_timer = self.loop.call_later(self._max_pause, self._refuse, 408, why)

    def _stop_request_timer(self) -> None:
        if self._request_timer is not None:
            self._request_timer.cancel()
            self._request_timer = None

    def _refuse(self, status: int, why: str) -> None:
        # On an idle connection, the client would take this error for its next call's answer.
        at_rest = self.cycle is not None and not self._is_answering()
        at_rest = at_rest and self.conn.their_state is h11.IDLE and not self.conn.trailing_data[0]
        unanswered = self.conn.our_state in (h11.IDLE, h11.SEND_RESPONSE)
        if unanswered and not at_rest and not self.transport.is_closing():
            body = msgspec.json.encode({"error": why})
            head = (
                f"HTTP/1.1 {status} {HTTPStatus(status).phrase}\r\nconnection: close\r\n"
                f"content-type: application/json\r\ncontent-length: {len(body)}\r\n\r\n"
            )
            self.transport.write(head.encode() + body)
        self.transport.close()
        self.loop.call_later(self._max_pause, self.transport.abort)
