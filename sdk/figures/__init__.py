"""Live figures: counts and timings of the apps' real calls. They hold no input or output."""

from __future__ import annotations

import math
from typing import Mapping, Optional

from msgspec import Struct

# Latencies are counted in buckets that are 4% wide, from a microsecond to over an hour.
BUCKETS_PER_DOUBLING = 16
LAST_BUCKET = 32 * BUCKETS_PER_DOUBLING


class Figures(Struct, frozen=True, kw_only=True):
    """How the active version of a model has done since it was deployed."""

    version: str
    # "probation", "healthy" or "failing".
    health: str
    # Calls that reached the model, failed ones included.
    calls: int = 0
    # Calls with a wrong name, type or shape, which never reached it.
    refused: int = 0
    errors: int = 0
    crashes: int = 0
    # Answers that were searched for NaN, and those that held one.
    checked: int = 0
    nans: int = 0
    # Of the last few thousand answers.
    p50_ms: Optional[float] = None
    p95_ms: Optional[float] = None
    p99_ms: Optional[float] = None


def milliseconds_of(bucket: float) -> float:
    """Where a bucket begins."""
    return (math.pow(2, bucket / BUCKETS_PER_DOUBLING) - 1) / 1000


def percentile_ms(latencies: Mapping[int, float], share: float) -> Optional[float]:
    remaining = share * sum(latencies.values())
    for bucket in sorted(latencies):
        remaining -= latencies[bucket]
        if remaining <= 0:
            return float(f"{milliseconds_of(bucket + 0.5):.3g}")
    return None
