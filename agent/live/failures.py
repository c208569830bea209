"""Tries each failed call on the previous version, and blames the new one if that answers."""

from __future__ import annotations

import time
from collections import deque
from functools import partial
from pathlib import Path
from typing import Callable

from agent.live.evaluator import Evaluator, Outcome, Process, Task
from agent.live.samples import LiveCall, Sample
from agent.live.uses import Use
from sdk.ipc.messages import FAILURES, Fault
from sdk.limits import MAX_WAITING_SAMPLES
from sdk.store.reader import Store

# A rollback must not wait for the failing app to leave a core idle.
_PROCESS = Process("failures", idle_seconds=10, yields=False)
# Replays get at most a fifth of the time.
_REST_FACTOR, _LONGEST_REST_SECONDS = 4, 30
# It covers loading the previous version, whose worker has time limits of its own.
_REPLAY_SECONDS = 900


class FailedCalls(Use):
    kinds = FAILURES

    def __init__(self, store: Store, evaluator: Evaluator, blame: Callable[[Fault], None]) -> None:
        self._store = store
        self._evaluator = evaluator
        self._blame = blame
        self._waiting: deque[Sample] = deque()
        self._rest_until = 0.0

    def take(self, sample: Sample, now: float) -> None:
        # Each version has its own room, so that one model's bad inputs hide no other's faults.
        alike = sum(each.about.subject == sample.about.subject for each in self._waiting)
        if alike < MAX_WAITING_SAMPLES:
            self._waiting.append(sample)
        self.tick(now)

    def tick(self, now: float) -> None:
        if self._waiting and now >= self._rest_until:
            samples, self._waiting, self._rest_until = [*self._waiting], deque(), float("inf")
            arguments, done = (self._store.root, samples), partial(self._replayed, now)
            function = "agent.live.failures:find_faults"
            self._evaluator.submit(Task(function, arguments, done, _PROCESS, _REPLAY_SECONDS))

    def _replayed(self, began: float, outcome: Outcome) -> None:
        now = time.monotonic()
        faults, seconds = outcome.value or ((), now - began)
        self._rest_until = now + min(_REST_FACTOR * seconds, _LONGEST_REST_SECONDS) * (not faults)
        for fault in faults:
            self._blame(fault)


def find_faults(root: Path, calls: list[LiveCall]) -> tuple[list[Fault], float]:
    """In the evaluator: return the faults among the failed calls, and the seconds that it took."""
    from sdk.app.metering.replay import fault_of  # It loads numpy.

    began = time.monotonic()
    faults = [fault_of(Store(root), call.about, call.feeds) for call in calls]
    return list(filter(None, faults)), time.monotonic() - began
