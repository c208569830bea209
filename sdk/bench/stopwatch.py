"""Times calls, and computes their statistics. Every benchmark and race uses this loop."""

from __future__ import annotations

import math
import os
import time
from itertools import cycle
from typing import Callable, Sequence

from msgspec.structs import replace

from sdk.bench.results import Timing, TimingState
from sdk.errors import InputError
from sdk.hardware.cpus import visible_cpus

_NICENESS = 10
_LEAST_CALLS, _MOST_CALLS = 10, 1_000_000
# A slow model gets this long to reach `least_calls`.
_PATIENCE_SECONDS = 20


def time_calls(call: Callable[[], object], seconds: float, least_calls: int = 1) -> list[float]:
    """The duration of each call, in seconds. Calls follow one another without a pause."""
    # The first calls wake the runtime's threads and refill the caches.
    time_warm_calls(call, seconds / 4)
    return time_warm_calls(call, seconds, least_calls)


def time_row(
    row: Timing, calls: Sequence[Callable[[], object]], seconds: float
) -> tuple[Timing, float]:
    """Time `calls` in turn, and return the filled row and the processor seconds used."""
    cpu_before, turns = time.process_time(), cycle(calls)
    durations = time_calls(lambda: next(turns)(), seconds, _LEAST_CALLS)
    return with_statistics(row, durations), time.process_time() - cpu_before


def with_statistics(timing: Timing, durations: Sequence[float]) -> Timing:
    ordered = sorted(durations)
    mean = sum(ordered) / len(ordered)

    def percentile_ms(percent: int) -> float:
        """Use the nearest rank, so that the result is the time of a real call."""
        return rounded(1000 * ordered[max(math.ceil(len(ordered) * percent / 100) - 1, 0)])

    return replace(
        timing,
        state=TimingState.MEASURED,
        calls=len(ordered),
        mean_ms=rounded(1000 * mean),
        min_ms=percentile_ms(0),
        max_ms=percentile_ms(100),
        p50_ms=percentile_ms(50),
        p95_ms=percentile_ms(95),
        p99_ms=percentile_ms(99),
        samples_per_second=rounded((timing.batch or 1) / mean),
    )


def rounded(value: float) -> float:
    return float(f"{value:.4g}")


def check_threads(threads: int) -> None:
    if threads > visible_cpus():
        raise InputError(f"{threads} threads are more than the {visible_cpus()} cores here")


def yield_to_apps() -> None:
    """Lower this process's priority: the device's real work comes first."""
    if hasattr(os, "nice"):
        os.nice(max(0, _NICENESS - os.nice(0)))


def time_warm_calls(
    call: Callable[[], object], seconds: float, least_calls: int = 1
) -> list[float]:
    """As `time_calls`, with no warm-up first."""
    durations: list[float] = []
    now = time.perf_counter()
    end, give_up = now + seconds, now + _PATIENCE_SECONDS
    for count in range(1, _MOST_CALLS + 1):
        began = now
        call()
        now = time.perf_counter()
        durations.append(now - began)
        if now >= end and (count >= least_calls or now >= give_up):
            break
    return durations
