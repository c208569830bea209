"""Runs hosts' orders one at a time, when no deployment is under way.

The host repeats its order until the answer says `done`. So a lost message costs nothing, and work
whose host has gone stops by itself.
"""

from __future__ import annotations

import logging
import shutil
import time
from typing import Any, Callable, Iterator

from agent.deployment.reconciler import Reconciler
from agent.job import Finished, Job, Lender
from agent.state.store_writer import StoreWriter
from sdk.base.text import one_line
from sdk.errors import BusyError, EdgeError
from sdk.mqtt.mailbox import Mailbox
from sdk.protocol.requests import Order

log = logging.getLogger("edgeship")

# With the longest reasons, this many still fit in a message.
_ROWS_PER_REPLY = 32
# After this long a silence from its host, an order yields to another host's, or is cancelled.
_GIVES_WAY_SECONDS, _ABANDONED_SECONDS = 30, 300


class Work:
    """One order, and what has come of it so far."""

    def __init__(self, order_id: str, job: Job, carry_out: Callable[[Work], Iterator[Any]]) -> None:
        self.order_id = order_id
        self.job = job
        self.carry_out = carry_out
        self.started = self.done = False
        self.heard = time.monotonic()
        # What the rows are about, once `carry_out` knows it.
        self.subject: Any = None
        self.rows: list[Any] = []
        self.error: Exception | None = None

    def progress_since(self, received: int) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Return the rows that follow those `received`, and the fields of an `Outcome`."""
        rows = tuple(self.rows[received:][:_ROWS_PER_REPLY])
        return rows, {
            "activity": one_line(self.job.activity or "waiting for the agent's other work"),
            "done": self.done and received + len(rows) >= len(self.rows),
            "error": None if self.error is None else one_line(self.error),
        }


class Turns:
    """Every method runs on the supervisor's thread, except `_run`."""

    def __init__(self, scratch: StoreWriter, reconciler: Reconciler, borrow: Lender) -> None:
        self._scratch = scratch
        self._reconciler = reconciler
        self._borrow = borrow
        self._finished = Mailbox()
        self._work: Work | None = None
        self._clear_scratch()

    @property
    def computing(self) -> bool:
        return self._work is not None and self._work.job.computing

    def follow(self, order: Order[Any], carry_out: Callable[[Work], Iterator[Any]]) -> Work:
        """Return the order's work. A new order gets its rows from `carry_out`, on a thread."""
        work = self._work
        if work is None or work.order_id != order.id:
            if order.received or order.cancel:
                raise EdgeError("The agent restarted, or took other work. Run this command again.")
            earlier, work = work, Work(order.id, Job(self._borrow), carry_out)
            if earlier is not None and not earlier.done:
                self._make_way(earlier)
                return work  # It is taken when the host repeats it.
            self._work = work
        work.heard = time.monotonic()
        if order.cancel:
            self._give_up(work, "It was interrupted.")
        self.tick()
        return work

    def tick(self) -> None:
        work = self._work
        if work is None or work.done:
            return
        if isinstance(finished := self._finished.get(0), Finished):
            work.done, work.error = True, work.error or finished.error
            if not isinstance(work.error, (EdgeError, OSError, type(None))):
                log.error("A benchmark or hardware check failed.", exc_info=work.error)
        elif time.monotonic() - work.heard > _ABANDONED_SECONDS:
            self._give_up(work, "The host was silent for too long.")
        elif self._reconciler.working_on is not None:
            # Each would spoil the other's timings, and the race decides what apps get.
            self._give_up(work, "A deployment is under way, and comes first. Try again after it.")
        elif not work.started and self._reconciler.job is None:
            work.started = True
            work.job.start(lambda job: self._run(work), self._finished)
        else:
            self._reconciler.make_way()

    def stop(self) -> None:
        if self._work is not None:
            self._work.job.cancel()
            self._work.job.join(timeout=10)

    def _make_way(self, earlier: Work) -> None:
        if time.monotonic() - earlier.heard < _GIVES_WAY_SECONDS and not earlier.job.cancelled:
            raise BusyError(
                "Another benchmark or hardware check is under way. Try again when it is over."
            )
        self._give_up(earlier, "Another host's command took its place.")

    def _give_up(self, work: Work, why: str) -> None:
        if not work.done:
            work.error = work.error or EdgeError(why)
            work.done = not work.started
            work.job.cancel()

    def _run(self, work: Work) -> None:
        try:
            self._scratch.create()
            for row in work.carry_out(work):
                work.job.check()  # A child that was ended on purpose has not failed.
                work.rows.append(row)
        finally:
            work.job.end_children()
            self._clear_scratch()

    def _clear_scratch(self) -> None:
        shutil.rmtree(self._scratch.root, ignore_errors=True)
