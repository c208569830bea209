"""Counts the calls on one loaded version, inside the app. Nothing here waits or does I/O."""

from __future__ import annotations

import threading
from collections import Counter
from time import perf_counter

import numpy as np

from sdk.app.metering.sampler import Sampler
from sdk.errors import BusyError, EdgeError, InferenceError, StateLostError
from sdk.guard.runner import Unchecked
from sdk.interface import Array, Tensors
from sdk.ipc.client import WorkerLostError
from sdk.ipc.messages import LONGEST_REASON, SampleKind, Subject, Tally
from sdk.metrics import BUCKETS_PER_DOUBLING, LAST_BUCKET, commonest, count_reason

# This many answers in a row are checked for NaN, at first and after a find. Otherwise ten a second
# are.
_CHECKS_IN_A_ROW = 32
_CHECK_SECONDS = 0.1
_MOST_UNSORTED = 1000


class Meter:
    def __init__(self, subject: Subject, guarded: bool = False) -> None:
        self.subject = subject
        self.guarded = guarded
        # As in `Tally`. It changes while a member that has not changed stays loaded.
        self.release: str | None = None
        self.on_probation = False
        self.sampler = Sampler(subject)
        # The app has let go of the version, so no more calls will come.
        self.closed = False
        # The app has moved on, and keeps this version only for clients that are still using it.
        self.replaced = False
        self._lock = threading.RLock()  # A signal handler may call the model too.
        # A call only adds its time here. They are sorted into buckets later, and all at once.
        self._seconds: list[float] = []
        self._latencies: Counter[int] = Counter()
        self._counts: Counter[str] = Counter()
        self._reasons: dict[str, int] = {}
        self._checks_owed = _CHECKS_IN_A_ROW
        self._check_at = 0.0

    def answered(self, began: float, feeds: Tensors, outputs: Tensors) -> None:
        now = perf_counter()
        self._seconds.append(now - began)
        if self._checks_owed > 0 or now >= self._check_at:
            self._check(now, feeds, outputs)

    def fell_back(self, feeds: Tensors, outputs: Unchecked) -> None:
        with self._lock:
            self._counts["unchecked_calls"] += 1
            self._counts["unguarded_calls"] += outputs.unguarded
            count_reason(self._reasons, outputs.reason[:LONGEST_REASON], 1)
        now = perf_counter()
        if self._checks_owed > 0 or now >= self._check_at:
            self._check(now, feeds, outputs)

    @property
    def has_counts(self) -> bool:
        return bool(self._seconds or self._latencies or self._counts)

    def failed(self, error: EdgeError, feeds: Tensors | None) -> None:
        """Count a failed call. `feeds` is None if the inputs did not pass their check."""
        if isinstance(error, (BusyError, StateLostError)):  # Neither is the model's doing.
            return
        with self._lock:
            self._counts["refused" if feeds is None else "errors"] += 1
        if feeds is not None and isinstance(error, WorkerLostError):
            if error.worker is not None:  # The agent itself counts a crash while loading.
                self._suspect("crash", feeds, error.worker)
        elif feeds is not None and isinstance(error, InferenceError):
            self._suspect("error", feeds, None)

    def take(self) -> Tally | None:
        """Return and reset the counts, or return None if there are none."""
        self._sort()
        with self._lock:
            latencies, self._latencies = self._latencies, Counter()
            counts, self._counts = self._counts, Counter()
            reason, self._reasons = commonest(self._reasons), {}
        if not latencies and not counts:
            return None
        return Tally(
            self.subject,
            dict(latencies),
            unchecked_reason=reason,
            guards=True,
            release=self.release,
            **counts,
        )

    def close(self) -> None:
        self.closed = True

    def _sort(self) -> None:
        with self._lock:
            seconds = np.array(self._seconds[:])
            del self._seconds[: len(seconds)]
            self._latencies.update(count_by_bucket(seconds))

    def _check(self, now: float, feeds: Tensors, outputs: Tensors) -> None:
        self._checks_owed -= 1
        self._check_at = now + _CHECK_SECONDS
        if len(self._seconds) > _MOST_UNSORTED:
            self._sort()
        found = holds_nan(outputs)
        with self._lock:
            self._counts["checked"] += 1
            self._counts["nans"] += found
        if found and self.on_probation:
            self._checks_owed = _CHECKS_IN_A_ROW
            self._suspect("nan", feeds, None)

    def _suspect(self, kind: SampleKind, feeds: Tensors, worker: str | None) -> None:
        if self.on_probation:
            self.sampler.suspect(kind, feeds, worker)


def count_by_bucket(seconds: Array) -> dict[int, int]:
    buckets = np.minimum(np.log2(1 + seconds * 1e6) * BUCKETS_PER_DOUBLING, LAST_BUCKET)
    counts = np.bincount(buckets.astype(np.intp))
    return {int(bucket): int(counts[bucket]) for bucket in np.flatnonzero(counts)}


def holds_nan(tensors: Tensors) -> bool:
    return any(
        isinstance(array, np.ndarray) and array.dtype.kind == "f" and np.isnan(array).any()
        for array in tensors.values()
    )
