"""Shares the sampled calls out among their uses, such as the audit and the replay of failures."""

from __future__ import annotations

import logging
import time
from typing import Callable, ClassVar, Sequence

from agent.live.evaluator import Evaluated, Evaluator
from agent.live.samples import Sample
from sdk.ipc.messages import Subject, Tally
from sdk.limits import MAX_WORKERS

log = logging.getLogger("edgeship")
# A version is forgotten when no app has called it for this long, or more are called than can run.
_SILENT_SECONDS = 3600
_REVIEW_SECONDS = 1.0


class Use:
    """One use of live calls. It runs on the supervisor's thread, so it loads no numpy.

    It does its work by `Evaluator.submit`, and keeps what must last itself, since the evaluator's
    processes end. It reports by `HealthWatch.note`, in its field of `Findings`.
    """

    # The kinds of sample that it takes. Ordinary calls come at its `rate`, and others all come.
    kinds: ClassVar[tuple[str, ...]] = ("call",)

    def rate(self, subject: Subject, now: float) -> float:
        """Return how many ordinary calls a second it wants, of a version that apps are calling.

        It is asked twice a second. Fewer may come: an app gives at most 8 a second, and where the
        copy is dear, one call in 150 or one every 5 s.
        """
        return 0.0

    def take(self, sample: Sample, now: float) -> None:
        """Receive a sample. Its memory stays taken for as long as it is referred to."""

    def count(self, tally: Tally, now: float) -> None:
        """Hear of all the calls that an app made, sampled or not."""

    def tick(self, now: float) -> None:
        """Do what time alone makes due. It is called about once a second."""

    def stop(self) -> None:
        """Save what must outlast the agent."""


class Uses:
    """Runs on the supervisor's thread. `rates` may be read from any."""

    def __init__(self, evaluator: Evaluator, uses: Sequence[Use]) -> None:
        # The samples a second that apps are asked for.
        self.rates: dict[Subject, float] = {}
        self._evaluator = evaluator
        self._uses = uses
        self._heard_at: dict[Subject, float] = {}
        # When each use is next due a sample of each version.
        self._due_at: dict[Subject, dict[Use, float]] = {}
        self._review_at = 0.0

    def count(self, tally: Tally) -> None:
        now = self._heard_at[tally.subject] = time.monotonic()
        for use in self._uses:
            _safely(use.count, tally, now)
        self._ask(tally.subject, now)

    def take(self, sample: Sample) -> None:
        now, about = time.monotonic(), sample.about
        self._heard_at[about.subject] = now
        for use in self._uses:
            if about.kind in use.kinds and (about.kind != "call" or self._is_due(use, sample, now)):
                _safely(use.take, sample, now)

    def finish(self, evaluated: Evaluated) -> None:
        _safely(evaluated.done, evaluated.outcome)

    def tick(self) -> None:
        now = time.monotonic()
        if now < self._review_at:
            return
        self._review_at = now + _REVIEW_SECONDS
        self._evaluator.tick()
        for use in self._uses:
            _safely(use.tick, now)
        latest = sorted(self._heard_at, key=self._heard_at.__getitem__, reverse=True)
        for place, subject in enumerate(latest):
            if place >= MAX_WORKERS or now - self._heard_at[subject] > _SILENT_SECONDS:
                for table in (self._heard_at, self._due_at, self.rates):
                    table.pop(subject, None)

    def stop(self) -> None:
        self._evaluator.stop()
        for use in self._uses:
            _safely(use.stop)

    def _ask(self, subject: Subject, now: float) -> None:
        self.rates[subject] = max((_rate(use, subject, now) for use in self._uses), default=0.0)

    def _is_due(self, use: Use, sample: Sample, now: float) -> bool:
        """Hold a use to its own rate, though another wants more or several apps send samples."""
        subject = sample.about.subject
        rate, due_at = _rate(use, subject, now), self._due_at.setdefault(subject, {})
        # Samples arrive in batches, so one may come up to a second early.
        if not rate or now + 1 < due_at.get(use, 0.0):
            return False
        due_at[use] = max(now, due_at.get(use, 0.0)) + 1 / rate
        return True


def _rate(use: Use, subject: Subject, now: float) -> float:
    return _safely(use.rate, subject, now) or 0.0


def _safely(method: Callable[..., float | None], *arguments: object) -> float | None:
    """No use may take the agent down with it."""
    try:
        return method(*arguments)
    except Exception:
        log.exception("A use of the live calls failed.")
        return None
