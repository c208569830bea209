"""One comparison under way: it replays a call at a time, within a share of one core."""

from __future__ import annotations

import time
from collections import deque
from functools import partial
from typing import Callable

from msgspec.structs import replace

from agent.live.comparison.counts import Counts
from agent.live.comparison.pairs import Pair
from agent.live.evaluator import Evaluator, Outcome, Process, Task, fits_in_memory
from agent.live.samples import OnDisagreement, Sample
from sdk.base.backoff import Backoff
from sdk.bundle.manifest import short
from sdk.findings import LiveComparison
from sdk.limits import MAX_AUDIT_SKETCHES, MAX_CANARY_CALLS
from sdk.store.reader import Store

# Samples a second. The first figures should come soon.
_FIRST_RATE, _FIRST_CALLS, _RATE = 4.0, 500, 0.5
# It may use this share of one core, and this many seconds in advance.
_SHARE, _ADVANCE_SECONDS = 0.1, 5.0
_LOAD_SECONDS = 300
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 10, 6 * 3600
# Hosts are told unasked when the calls or the faults reach one of these counts.
_NEWS_OF_CALLS, _NEWS_OF_FAULTS = (20, 100, 1000, 10_000), (1, 10, 100)


class Trial:
    """Runs on the supervisor's thread. It holds one sample at most, so a hang starves no other."""

    def __init__(
        self,
        store: Store,
        evaluator: Evaluator,
        pair: Pair,
        earlier: LiveComparison | None,
        on_result: Callable[[Trial, bool], None],
        on_disagreement: OnDisagreement,
    ) -> None:
        """`on_result` is also told whether the result is worth a report."""
        self.pair, self._on_disagreement = pair, on_disagreement
        self._store, self._evaluator, self._on_result = store, evaluator, on_result
        is_same = earlier is not None and earlier.version == pair.release
        found = earlier if earlier and is_same else LiveComparison(version=pair.release)
        runs = None if pair.obstacle else pair.other.candidate
        variant = runs.variant if runs else None
        self._counts = Counts(replace(found, variant=variant, not_compared=pair.obstacle))
        self._is_possible = pair.obstacle is None
        self._process = Process(f"comparison {id(self)}")
        self._sketches: deque[bytes] = deque(maxlen=MAX_AUDIT_SKETCHES)
        self._pause = Backoff(_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS)
        self._is_busy = False
        # The time by which its share will have paid for all that it has used.
        self._paid_at = 0.0

    @property
    def found(self) -> LiveComparison:
        return self._counts.found

    def rate(self, now: float) -> float:
        is_done = not self.pair.is_shadow and self.found.calls >= MAX_CANARY_CALLS
        affords = self._paid_at - now < _ADVANCE_SECONDS / _SHARE
        if is_done or not (self._is_possible and affords and self._pause.is_over(now)):
            return 0.0
        return _FIRST_RATE if self.found.calls < _FIRST_CALLS else _RATE

    def take(self, sample: Sample, now: float) -> None:
        if self._is_busy or not self.rate(now):
            return
        if self._evaluator.is_running(self._process):
            self._compare(sample)
        elif fits_in_memory(self._size()):
            self._submit("load", (), partial(self._loaded, sample), _LOAD_SECONDS)
        else:
            self._pause.begin(now, reset=True)
            self._set(not_compared="too little memory is free to load it")

    def close(self) -> None:
        self._evaluator.end(self._process)

    def _size(self) -> int:
        version, candidate = self.pair.other
        assert candidate is not None
        return self._store.manifest(version).variant(candidate.variant).size

    def _compare(self, sample: Sample) -> None:
        self._submit("compare", (sample, list(self._sketches)), partial(self._compared, sample))

    def _submit(
        self,
        function: str,
        more: tuple[object, ...],
        then: Callable[[Outcome], None],
        timeout: float | None = None,
    ) -> None:
        def done(outcome: Outcome) -> None:
            now, self._is_busy = time.monotonic(), False
            self._paid_at = max(self._paid_at, now) + outcome.cpu_seconds / _SHARE
            if outcome.error is None:
                then(outcome)
                return
            self.close()  # It may hold memory, or half of a model.
            self._pause.begin(now)
            self._counts.add_fault(outcome.error)
            self._on_result(self, self.found.faults in _NEWS_OF_FAULTS)

        name, arguments = f"agent.live.comparison.replay:{function}", (self._store.root, self.pair)
        task = Task(name, (*arguments, *more), done, self._process, timeout)
        self._is_busy = self._evaluator.submit(task)

    def _loaded(self, sample: Sample, outcome: Outcome) -> None:
        obstacle, has_state = outcome.value
        self._is_possible = obstacle is None
        self._set(not_compared=obstacle and obstacle[:300], first_steps=has_state)
        if self._is_possible:
            self._compare(sample)
        else:
            self.close()

    def _compared(self, sample: Sample, outcome: Outcome) -> None:
        if (call := outcome.value) is None:
            return
        self._counts.add(call)
        if call.disagrees:
            other = "the shadow" if self.pair.is_shadow else "the previous version"
            self._on_disagreement(sample, f"{other}, {short(self.pair.release)}, decided otherwise")
        if call.sketch is not None:
            self._sketches.append(call.sketch)
        is_fault_news = call.failed and self.found.faults in _NEWS_OF_FAULTS
        self._on_result(self, is_fault_news or self.found.calls in _NEWS_OF_CALLS)

    def _set(self, **fields: object) -> None:
        self._counts.found = replace(self.found, **fields)
        self._on_result(self, not self._is_possible)
