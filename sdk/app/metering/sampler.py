"""The one sampler of live calls. A due call is copied, and the background thread hands it over."""

from __future__ import annotations

import math
import random
from collections import deque
from time import perf_counter
from typing import Callable, Iterator, NamedTuple

import numpy as np

from sdk.guard.runner import Unchecked
from sdk.interface import Array, Tensors
from sdk.ipc.messages import FAILURES, Sampled, SampleKind, Subject
from sdk.limits import MAX_LIVE_SAMPLE_BYTES, MAX_LIVE_SAMPLE_TENSORS, MAX_WAITING_SAMPLES

Run = Callable[[Tensors], Tensors]

# Until the agent has said what it wants. A script that makes one call is sampled too.
_FIRST_RATE = 1.0
_MOST_IN_A_ROUND = 4
# A copy that adds more than this share to a call would show in the app's p99. So it is made for
# one call in this many, or once in this many seconds, which is as many calls at 30 a second.
_CHEAP_SHARE, _RARE_CALLS, _RARE_SECONDS = 0.05, 150, 5.0


class Copied(NamedTuple):
    """A call that waits in the app for the background thread."""

    about: Sampled
    feeds: Tensors
    outputs: Tensors


class Pace:
    """Decides how many of the next calls to sample. It reads no clock."""

    def __init__(self) -> None:
        # The samples a second that the agent wants.
        self.rate = _FIRST_RATE
        self._is_cheap = False
        self._wanted = self._affordable = 1.0

    def due(self, seconds: float, calls: int) -> int:
        """Return how many samples are due, after `calls` more calls in `seconds`."""
        self._wanted = _refilled(self._wanted, self.rate * seconds) if self.rate else 0.0
        earned = max(calls / _RARE_CALLS, seconds / _RARE_SECONDS)
        self._affordable = _refilled(self._affordable, earned)
        return int(self._wanted if self._is_cheap else min(self._wanted, self._affordable))

    def spend(self, cost: float, call_seconds: float) -> None:
        """Count a sample, which took `cost` seconds to copy and hand over."""
        self._is_cheap = cost <= _CHEAP_SHARE * call_seconds
        self._wanted, self._affordable = max(0, self._wanted - 1), max(0, self._affordable - 1)


def _refilled(credit: float, earned: float) -> float:
    """Credit is not hoarded, so that samples never come in a burst after a pause."""
    return min(credit + earned, 1 + earned, _MOST_IN_A_ROUND)


class Sampler:
    """Samples the calls on one loaded version. Nothing here waits or does I/O."""

    def __init__(self, subject: Subject) -> None:
        self.subject = subject
        self.pace = Pace()
        # How many calls are still to be sampled. It is all that an ordinary call reads.
        self.owed = 0
        self._variant: str | None = None
        self._skip, self._gap, self._recent_calls = 0, 1, 1
        self._copy_seconds = 0.0
        self._waiting: deque[Copied] = deque()
        self._random = random.Random()  # The app may have seeded the shared one.

    def around(self, run: Run, variant: str | None) -> Run:
        """Return `run`, with its due calls sampled."""
        self._variant = variant

        def call(feeds: Tensors) -> Tensors:
            return self._run_if_due(run, feeds) if self.owed > 0 else run(feeds)

        return call

    def suspect(self, kind: SampleKind, feeds: Tensors, worker: str | None) -> None:
        """Hand over a failed call, which the agent tries on the previous version."""
        if self._has_room(kind) and all(map(_is_finite, feeds.values())):
            self._add(self._describe(kind, {}, worker=worker), _copies(feeds), {})

    def schedule(self, seconds: float, calls: int) -> None:
        """Choose among the coming calls. Chance keeps two cameras that take turns both in view."""
        due, self._recent_calls = self.pace.due(seconds, calls), calls or self._recent_calls
        if due and (calls or self.owed <= 0):
            self._gap = max(1, self._recent_calls // due)
            self._skip = self._random.randrange(self._gap)
        self.owed = due

    def take(self) -> Iterator[Copied]:
        """Yield the waiting calls. The time until the next is asked for counts as their cost."""
        for _ in range(len(self._waiting)):
            copied, began = self._waiting.popleft(), perf_counter()
            yield copied
            if copied.about.kind == "call":
                self.pace.spend(self._copy_seconds + perf_counter() - began, copied.about.seconds)

    def _run_if_due(self, run: Run, feeds: Tensors) -> Tensors:
        self._skip -= 1
        if self._skip >= 0:
            return run(feeds)
        self.owed -= 1
        self._skip = self._random.randrange(self._gap)
        began = perf_counter()
        # The model runs on the copy, since a camera's thread may be writing to the app's buffer.
        copies = _copies(feeds) if self._has_room("call") else None
        copied = perf_counter()
        outputs = run(copies or feeds)
        answered = perf_counter()
        about = self._describe("call", outputs, seconds=answered - copied)
        if not self._add(about, copies, outputs):
            self.pace.spend(math.inf, about.seconds)
        for name, output in outputs.items():
            # A view of an input would let the app change the sample.
            if isinstance(output, np.ndarray) and _overlaps(output, copies or {}):
                outputs[name] = output.copy()
        self._copy_seconds = copied - began + perf_counter() - answered
        return outputs

    def _describe(
        self,
        kind: SampleKind,
        outputs: Tensors,
        seconds: float = 0.0,
        worker: str | None = None,
    ) -> Sampled:
        unchecked = isinstance(outputs, Unchecked)
        return Sampled(self.subject, kind, self._variant, unchecked, seconds, worker)

    def _has_room(self, kind: SampleKind) -> bool:
        alike = FAILURES if kind in FAILURES else (kind,)
        return sum(each.about.kind in alike for each in self._waiting.copy()) < MAX_WAITING_SAMPLES

    def _add(self, about: Sampled, feeds: Tensors | None, outputs: Tensors) -> bool:
        answers = None if feeds is None else _copies(outputs, beside=feeds)
        if feeds is None or answers is None:
            return False
        self._waiting.append(Copied(about, feeds, answers))
        return True


def _copies(tensors: Tensors, beside: Tensors | None = None) -> Tensors | None:
    """Copy the arrays, or return None if they and those `beside` are too much for a sample."""
    arrays = {name: each for name, each in tensors.items() if isinstance(each, np.ndarray)}
    together = [*arrays.values(), *(beside or {}).values()]
    size = sum(each.nbytes for each in together)
    if size > MAX_LIVE_SAMPLE_BYTES or len(together) > MAX_LIVE_SAMPLE_TENSORS:
        return None
    try:
        return {name: each.copy() for name, each in arrays.items()}
    except MemoryError:
        return None


def _overlaps(array: Array, others: Tensors) -> bool:
    return any(np.may_share_memory(array, other) for other in others.values())


def _is_finite(array: Array) -> bool:
    return array.dtype.kind != "f" or bool(np.isfinite(array).all())
