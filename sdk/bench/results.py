"""A benchmark's request and results, which cross the link and are stored in the history."""

from __future__ import annotations

from numbers import Integral, Real
from typing import Dict, Optional, Tuple

from msgspec import Struct

from sdk.base.formats import check_digest, check_name
from sdk.bundle.blob import Blob
from sdk.bundle.release import ONLY
from sdk.errors import InputError
from sdk.limits import MAX_BENCH_BATCH, MAX_BENCH_SECONDS, MAX_BENCH_SWEEP
from sdk.protocol.requests import Order, Outcome


class BenchSweep(Struct, frozen=True, kw_only=True):
    # Left empty, the inputs keep their own batch size.
    batches: Tuple[int, ...] = ()
    # Left empty, each variant has the count that its race found best, or else every core.
    threads: Tuple[int, ...] = ()
    shapes: Dict[str, Tuple[int, ...]] = {}
    # Of timed calls, for each row.
    seconds: float = 1.0

    def __post_init__(self) -> None:
        for option, values in (("--batch", self.batches), ("--threads", self.threads)):
            if len(values) > MAX_BENCH_SWEEP:
                raise InputError(
                    f"{option} has {len(values)} values. Give up to {MAX_BENCH_SWEEP}."
                )
            for value in values:
                if not (isinstance(value, Integral) and 1 <= value <= MAX_BENCH_BATCH):
                    raise InputError(f"{option} is {value!r}. Give 1 to {MAX_BENCH_BATCH}.")
        if not (isinstance(self.seconds, Real) and 0 < self.seconds <= MAX_BENCH_SECONDS):
            raise InputError(
                f"--seconds is {self.seconds!r}. Give more than 0, and up to {MAX_BENCH_SECONDS}."
            )
        for name, shape in self.shapes.items():
            if not all(isinstance(size, Integral) and size >= 1 for size in shape):
                raise InputError(f"The shape of {name!r} is {shape}. Give sizes of 1 or more.")


class TimingState:
    """What came of a timing. Plain strings, so that an older reader accepts a new one."""

    MEASURED = "measured"
    SKIPPED = "skipped"
    UNAVAILABLE = "unavailable"
    FAILED = "failed"


class Timing(Struct, frozen=True, kw_only=True):
    """One variant on one provider, at one thread count and batch size. None is "not known"."""

    variant: str
    runtime: Optional[str] = None
    provider: Optional[str] = None
    threads: Optional[int] = None
    batch: Optional[int] = None
    # A `TimingState`. All but the measured have a reason.
    state: str = TimingState.SKIPPED
    reason: Optional[str] = None
    # True if this is how the device's apps run the model.
    deployed: bool = False
    calls: Optional[int] = None
    mean_ms: Optional[float] = None
    min_ms: Optional[float] = None
    max_ms: Optional[float] = None
    p50_ms: Optional[float] = None
    p95_ms: Optional[float] = None
    p99_ms: Optional[float] = None
    samples_per_second: Optional[float] = None
    # The time to load in a new process. It includes importing the runtime, but no engine build.
    load_ms: Optional[float] = None
    # The most memory that the whole process held.
    peak_memory_bytes: Optional[int] = None
    # The share of the operators that the provider ran itself, from 0 to 1.
    graph_share: Optional[float] = None
    # True if other work kept the processor busy, so that the timings are rough.
    under_load: bool = False
    # The highest temperature during the calls.
    temperature_c: Optional[float] = None
    throttled: Optional[bool] = None
    # The mean power during the calls.
    power_w: Optional[float] = None
    power_mode: Optional[str] = None
    # The size of the inputs, such as "images 1x3x320x320".
    timed_on: Optional[str] = None

    @property
    def runs_on(self) -> str:
        """Such as "onnxruntime/cuda"."""
        return "/".join(dict.fromkeys(filter(None, (self.runtime, self.provider))))


class BenchOutcome(Outcome, frozen=True, kw_only=True):
    version: Optional[str] = None
    timings: Tuple[Timing, ...] = ()
    # The fault lies in what was asked for.
    refused: bool = False

    @property
    def rows(self) -> tuple[Timing, ...]:
        return self.timings


class BenchRequest(Order[BenchOutcome], frozen=True, kw_only=True):
    """Asks an agent to time each variant of a model."""

    action = "bench"
    sweep: BenchSweep
    # The name of a deployed model, or else a version that the host offers, and its catalog.
    model: Optional[str] = None
    version: Optional[str] = None
    catalog: Optional[Blob] = None
    member: str = ONLY

    def __post_init__(self) -> None:
        if self.model is not None:
            check_name(self.model, "model")
        else:
            check_digest(self.version or "")
