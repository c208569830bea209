"""Sends long-running requests to devices, which all work at once, and collects their results."""

import math
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from msgspec.structs import replace

from host_tools.connection.session.peer import Peer
from host_tools.connection.session.session import Session
from sdk.base.progress import Progress
from sdk.errors import EdgeError, LinkError
from sdk.protocol.requests import Order, Outcome

A = TypeVar("A", bound=Outcome)

# The timeout of each successive try at one answer, which may be queued behind a model's files.
_PATIENCE = (10, 20, 40, 80)
_LEAST_PAUSE, _MOST_PAUSE = 0.1, 2.0


@dataclass
class Collected(Generic[A]):
    peer: Peer
    order: Order[A]
    last: A
    rows: list[Any] = field(default_factory=list)
    silences: int = 0

    def ask(self, session: Session, timeout: float, *, cancel: bool = False) -> A:
        order = replace(self.order, received=len(self.rows), cancel=cancel)
        return session.ask(self.peer, order, timeout)

    def give_up(self, why: str) -> None:
        self.last = replace(self.last, done=True, error=why)


def collect(
    session: Session,
    orders: Mapping[str, Order[A]],
    progress: Progress,
    max_rows: int,
    max_seconds: float = math.inf,
) -> dict[str, Collected[A]]:
    """Repeat each device's order until it is done. A failure goes into its outcome's `error`."""
    everyone = [
        Collected(session.peers[name], order, order.answer_type()())
        for name, order in orders.items()
    ]
    pause, deadline = 0.0, time.monotonic() + max_seconds
    try:
        while (waiting := _busy(everyone)) and time.monotonic() < deadline:
            session.wait(lambda: False, pause)
            pause = min(max(1.15 * pause, _LEAST_PAUSE), _MOST_PAUSE)
            # Poll one silent device a round, since the others give up if they are not polled for
            # minutes.
            silent = [each for each in waiting if each.silences]
            for each in [each for each in waiting if not each.silences] + silent[:1]:
                _poll(session, each, max_rows)
            progress(_progress_text(everyone))
    except KeyboardInterrupt:
        _cancel(session, everyone)
        raise
    _cancel(session, waiting)
    for each in waiting:
        each.give_up(f"The device took over {max_seconds:g} s. See `edge logs`.")
    return dict(zip(orders, everyone, strict=True))


def _poll(session: Session, each: Collected[A], max_rows: int) -> None:
    try:
        each.last = each.ask(session, _PATIENCE[each.silences])
        each.silences = 0
        each.rows += each.last.rows
        if len(each.rows) > max_rows:
            raise EdgeError(f"The device sent over {max_rows} rows, which is the limit.")
    except EdgeError as error:
        each.silences += 1
        was_online = isinstance(error, LinkError) and each.peer.hello is not None
        if not was_online or each.silences == len(_PATIENCE):
            each.give_up(str(error))


def _cancel(session: Session, chosen: list[Collected[A]]) -> None:
    for each in chosen:
        with suppress(EdgeError):  # The device stops anyway once it is no longer polled.
            each.ask(session, 1 / len(chosen), cancel=True)


def _busy(everyone: list[Collected[A]]) -> list[Collected[A]]:
    return [each for each in everyone if not each.last.done]


def _progress_text(everyone: list[Collected[A]]) -> str:
    busy = _busy(everyone)
    if not 1 <= len(busy) <= 3:
        return f"{len(everyone) - len(busy)} of {len(everyone)} devices are done"
    return "; ".join(f"{each.peer.device.name}: {each.last.activity or 'silent'}" for each in busy)
