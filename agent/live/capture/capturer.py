"""The use of live calls that writes captures: what apps keep, and what the config allows."""

from __future__ import annotations

import contextlib
import logging
import time
from collections import deque
from functools import partial
from pathlib import Path
from typing import NamedTuple

from agent.live.evaluator import Evaluator, Outcome, Process, Task
from agent.live.samples import Sample
from agent.live.uses import Use
from sdk.captures.folder import CaptureFolder
from sdk.captures.record import DISAGREED, KEPT, UNCERTAIN
from sdk.errors import EdgeError
from sdk.ipc.channel import refuse, send
from sdk.ipc.messages import Stored, Subject
from sdk.limits import (
    CAPTURE_BYTES_A_DAY,
    CAPTURES_A_DAY,
    MAX_CAPTURE_SKETCHES,
    MAX_WORKERS,
)

log = logging.getLogger("edgeship")
_SAMPLES_A_SECOND = 2.0
_DAY_SECONDS = 24 * 3600
# This share of a day's allowance may be spent at once.
_BURST = 0.05
# An app is holding the input in memory, and may be about to end.
_KEEPING = Process("keep", idle_seconds=10, yields=False)
_MODULE = "agent.live.capture.writing"


class Written(NamedTuple):
    # 0 if nothing was written.
    size: int = 0
    # Why the folder refused it.
    fault: str | None = None
    sketch: bytes | None = None


class WriteBudget:
    """Spreads one kind's half of the allowance over the day, to spare an SD card."""

    def __init__(self) -> None:
        # As shares of that half.
        self._left = _BURST
        self._counted_at = 0.0

    def is_left(self, now: float) -> bool:
        self._left = min(self._left + max(0, now - self._counted_at) / _DAY_SECONDS, _BURST)
        self._counted_at = max(now, self._counted_at)
        return self._left > 0

    def spend(self, size: int) -> None:
        self._left -= 2 * max(size / CAPTURE_BYTES_A_DAY, 1 / CAPTURES_A_DAY)


class Capturer(Use):
    kinds = ("call", KEPT)

    def __init__(self, store: Path, evaluator: Evaluator, *, automatic: bool) -> None:
        # Why the last capture could not be written.
        self.fault: str | None = None
        self.folder = CaptureFolder(store)
        self._store = store
        self._evaluator = evaluator
        self._automatic = automatic
        self._budgets = {UNCERTAIN: WriteBudget(), DISAGREED: WriteBudget()}
        # What was captured lately, so that a still scene is captured once.
        self._seen: dict[tuple[Subject, str], deque[bytes]] = {}
        # One call is judged at a time, so that each is compared with all before it.
        self._waiting: dict[str, deque[tuple[Sample, str | None]]] = {
            DISAGREED: deque(maxlen=8),
            UNCERTAIN: deque(maxlen=4),
        }
        self._is_judging = False

    def rate(self, subject: Subject, now: float) -> float:
        return _SAMPLES_A_SECOND if self._allows(UNCERTAIN, now) else 0.0

    def take(self, sample: Sample, now: float) -> None:
        if sample.about.kind == KEPT:
            # If it is dropped, its connection closes and the app tries again.
            done = partial(self._kept, sample)
            task = Task(f"{_MODULE}:write_kept", (self._store, sample), done, _KEEPING)
            self._evaluator.submit(task)
        else:
            self._waiting[UNCERTAIN].append((sample, None))
            self.tick(now)

    def disagreed(self, sample: Sample, reason: str) -> None:
        """Hear of a call that the audit or a shadow decided otherwise."""
        if self._allows(DISAGREED, time.monotonic()):
            self._waiting[DISAGREED].append((sample, reason))

    def tick(self, now: float) -> None:
        for kind, waiting in self._waiting.items():
            if not self._allows(kind, now):
                waiting.clear()
            elif waiting and not self._is_judging:
                sample, disagreement = waiting.popleft()
                key = sample.about.subject, kind
                arguments = (self._store, sample, disagreement, list(self._seen.get(key, ())))
                task = Task(f"{_MODULE}:capture_call", arguments, partial(self._judged, *key))
                self._is_judging = self._evaluator.submit(task)

    def _allows(self, kind: str, now: float) -> bool:
        return self._automatic and self._budgets[kind].is_left(now)

    def _judged(self, subject: Subject, kind: str, outcome: Outcome) -> None:
        self._is_judging = False
        written: Written = outcome.value or Written()
        if written.sketch is not None:
            self._budgets[kind].spend(written.size)
            self._note(written.fault)
            seen = self._seen.pop((subject, kind), deque(maxlen=MAX_CAPTURE_SKETCHES))
            seen.append(written.sketch)
            self._seen[subject, kind] = seen
            for oldest in list(self._seen)[:-MAX_WORKERS]:
                del self._seen[oldest]
        self.tick(time.monotonic())

    def _kept(self, sample: Sample, outcome: Outcome) -> None:
        assert sample.sender is not None
        failure = outcome.error and f"The agent's writer {outcome.error}. See `edge logs`."
        self._note(failure or outcome.value.fault)
        if self.fault is not None:
            refuse(sample.sender, EdgeError(self.fault))
        else:
            with sample.sender, contextlib.suppress(OSError):
                send(sample.sender, Stored())

    def _note(self, fault: str | None) -> None:
        if fault is not None and fault != self.fault:
            log.error("Inputs are not being captured or kept. %s", fault)
        self.fault = fault
