"""Answers a host's requests, and refuses any that is replayed."""

from __future__ import annotations

import secrets
from collections import deque
from typing import Any, Callable, Mapping

import msgspec

from sdk.base.text import one_line
from sdk.errors import EdgeError, TrustError
from sdk.protocol.messages import HelloRequest, Reply, Request
from sdk.protocol.records import Grant
from sdk.protocol.requests import Query

_REMEMBERED = 1024
_UPGRADE = "Upgrade it with `edge device upgrade`."

# Takes a query, and returns its answer.
Handler = Callable[[Any], object]


class Requests:
    def __init__(self, handlers: Mapping[type[Query[Any]], Handler]) -> None:
        # A request names the session, so one recorded before a restart is of no use after it.
        self.session = secrets.token_hex(8)
        self._handlers = {kind.action: (kind, handler) for kind, handler in handlers.items()}
        self._answered: deque[str] = deque(maxlen=_REMEMBERED)
        self._answered_in_session: set[str] = set()

    def answer(self, request: Request, asker: Grant | None = None) -> Reply:
        """`asker` is the grant of the key that signed the request."""
        self._admit(request)
        if request.action not in self._handlers:
            return _failure(request, f"This agent cannot {request.action!r}. {_UPGRADE}")
        kind, handler = self._handlers[request.action]
        try:
            if kind.right is not None:
                _known(asker).require(kind.right)
            body = handler(msgspec.convert(request.arguments, kind))
            if kind.is_sealed:
                from sdk.protocol.sealing import seal  # An idle agent is spared its ciphers.

                body = seal(msgspec.msgpack.encode(body), _known(asker).key)
            return Reply(request.id, body=body)
        except msgspec.ValidationError as error:  # Not a ValueError in Python 3.8's msgspec.
            return _failure(request, f"This agent cannot read the request: {error}. {_UPGRADE}")
        except (EdgeError, OSError, ValueError, TypeError) as error:
            return _failure(request, error)

    def _admit(self, request: Request) -> None:
        if request.id in self._answered or request.id in self._answered_in_session:
            raise TrustError(f"request {request.id} is a repeat")
        if request.action == HelloRequest.action:
            self._answered.append(request.id)
            return
        if request.session != self.session:
            raise TrustError(f"request {request.id} is from an earlier session")
        self._answered_in_session.add(request.id)
        if len(self._answered_in_session) > _REMEMBERED:
            self.session, self._answered_in_session = secrets.token_hex(8), set()


def _known(asker: Grant | None) -> Grant:
    if asker is None:
        raise TrustError("The device does not know the key that asks.")
    return asker


def _failure(request: Request, why: object) -> Reply:
    return Reply(request.id, error=one_line(why))
