"""Takes a host's benchmark orders, one at a time, and tells it how far they have got.

The host repeats its order until the answer says `done`. So a lost message costs nothing, and a
benchmark whose host has gone stops by itself.
"""

from __future__ import annotations

import logging
import shutil
import time
from typing import Callable

from agent.bench.job import BenchJob, active_release
from agent.deployment.reconciler import Reconciler
from agent.job import Finished, Job, Lender
from agent.state.store_writer import StoreWriter
from agent.transfer.fetcher import Fetcher
from agent.transfer.puller import Puller
from sdk.base.text import one_line
from sdk.bench.results import BenchOutcome, BenchRequest, Timing
from sdk.errors import BusyError, EdgeError, InputError
from sdk.mqtt.mailbox import Mailbox
from sdk.protocol.trust import Trust
from sdk.store.reader import Store

log = logging.getLogger("edgeship")

# With the longest reasons, this many still fit in a message.
_TIMINGS_PER_REPLY = 32
# Seconds of a host's silence after which another host's order, or else none, replaces its own.
_GIVES_WAY_SECONDS, _ABANDONED_SECONDS = 30, 300


class _Work:
    def __init__(self, order: BenchRequest, job: Job) -> None:
        self.order = order
        self.job = job
        self.started = self.done = False
        self.heard = time.monotonic()
        self.version = order.version
        self.timings: list[Timing] = []
        self.error: Exception | None = None


class BenchHandler:
    """Every method runs on the supervisor's thread, except `_carry_out`."""

    def __init__(
        self,
        store: Store,
        reconciler: Reconciler,
        puller: Puller,
        trust: Callable[[], Trust],
        call_limit: float,
        borrow: Lender,
    ) -> None:
        self.puller = puller
        self._store = store
        self._reconciler = reconciler
        self._trust = trust
        self._call_limit = call_limit
        self._borrow = borrow
        self._scratch = StoreWriter(store.agent / "bench")
        self._finished = Mailbox()
        self._work: _Work | None = None
        self._clear_scratch()

    @property
    def computing(self) -> bool:
        return self._work is not None and self._work.job.computing

    def answer(self, order: BenchRequest) -> BenchOutcome:
        work = self._work
        if work is None or work.order.id != order.id:
            if order.received or order.cancel:
                raise EdgeError(
                    "The agent restarted, or took another benchmark. Run this one again."
                )
            if work is not None and not work.done:
                if time.monotonic() - work.heard < _GIVES_WAY_SECONDS and not work.job.cancelled:
                    raise BusyError("Another benchmark is under way. Try again when it is over.")
                self._give_up(work, "Another host's benchmark took its place.")
                return BenchOutcome(activity="stopping an earlier benchmark")
            work = self._work = _Work(order, Job(self._borrow))
        work.heard = time.monotonic()
        if order.cancel:
            self._give_up(work, "It was interrupted.")
        self.tick()
        timings = tuple(work.timings[order.received :][:_TIMINGS_PER_REPLY])
        return BenchOutcome(
            version=work.version,
            activity=one_line(work.job.activity or "waiting for the agent's other work"),
            timings=timings,
            done=work.done and order.received + len(timings) >= len(work.timings),
            error=None if work.error is None else one_line(work.error),
            refused=isinstance(work.error, InputError),
        )

    def tick(self) -> None:
        work = self._work
        if work is None or work.done:
            return
        if isinstance(finished := self._finished.get(0), Finished):
            work.done, work.error = True, work.error or finished.error
            if not isinstance(work.error, (EdgeError, OSError, type(None))):
                log.error("A benchmark failed.", exc_info=work.error)
        elif time.monotonic() - work.heard > _ABANDONED_SECONDS:
            self._give_up(work, "The host was silent for too long.")
        elif self._reconciler.working_on is not None:
            # Each would spoil the other's timings, and the race decides what apps get.
            self._give_up(work, "A deployment is under way, and comes first. Try again after it.")
        elif not work.started and self._reconciler.job is None:
            work.started = True
            work.job.start(lambda job: self._carry_out(work), self._finished)

    def stop(self) -> None:
        if self._work is not None:
            self._work.job.cancel()
            self._work.job.join(timeout=10)

    def _give_up(self, work: _Work, why: str) -> None:
        if not work.done:
            work.error = work.error or EdgeError(why)
            work.done = not work.started
            work.job.cancel()

    def _carry_out(self, work: _Work) -> None:
        order, job, scratch = work.order, work.job, self._scratch
        run = BenchJob(job, order, self._store, scratch, self._call_limit)
        try:
            scratch.create()
            if order.model is not None:
                release = active_release(self._store, order.model)
                work.version = release.version
                timings = run.deployed(release, self._reconciler.probe.current(job))
            else:
                assert order.version is not None
                trust = self._trust()
                fetcher = Fetcher(job, scratch, self.puller, trust, order.version, order.catalog)
                timings = run.offered(fetcher, self._reconciler.probe.current(job))
            for timing in timings:
                job.check()  # A child that was ended on purpose has not failed.
                work.timings.append(timing)
        finally:
            job.end_children()
            self._clear_scratch()

    def _clear_scratch(self) -> None:
        shutil.rmtree(self._scratch.root, ignore_errors=True)
