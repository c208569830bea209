"""Answers a host's questions, each only once."""

from __future__ import annotations

import secrets
from collections import deque
from typing import Any, Callable, Mapping

import msgspec

from sdk.base.text import one_line
from sdk.errors import EdgeError, TrustError
from sdk.protocol.messages import Reply, Request

_REMEMBERED = 1024
_UPGRADE = "Upgrade it with `edge device add`."

Handler = Callable[[Request], Any]


class Requests:
    def __init__(self, handlers: Mapping[str, Handler]) -> None:
        # A request names the session, so one recorded before a restart is of no use after it.
        self.session = secrets.token_hex(8)
        self._handlers = handlers
        self._answered: deque[str] = deque(maxlen=_REMEMBERED)
        self._answered_in_session: set[str] = set()

    def answer(self, request: Request) -> Reply:
        self._admit(request)
        handler = self._handlers.get(request.action)
        if handler is None:
            return _failure(request, f"This agent cannot {request.action!r}. {_UPGRADE}")
        try:
            return Reply(request.id, body=handler(request))
        except msgspec.ValidationError as error:  # Not a ValueError in Python 3.8's msgspec.
            return _failure(request, f"This agent cannot read the request: {error}. {_UPGRADE}")
        except (EdgeError, OSError, ValueError, TypeError) as error:
            return _failure(request, error)

    def _admit(self, request: Request) -> None:
        if request.id in self._answered or request.id in self._answered_in_session:
            raise TrustError(f"request {request.id} is a repeat")
        if request.action == "hello":
            self._answered.append(request.id)
            return
        if request.session != self.session:
            raise TrustError(f"request {request.id} is from an earlier session")
        self._answered_in_session.add(request.id)
        if len(self._answered_in_session) > _REMEMBERED:
            self.session, self._answered_in_session = secrets.token_hex(8), set()


def _failure(request: Request, why: object) -> Reply:
    return Reply(request.id, error=one_line(why))
