"""The outcome of a race, as the store keeps it and the device reports it."""

from __future__ import annotations

from typing import Optional, Tuple

from msgspec import Struct


class Candidate(Struct, frozen=True, kw_only=True):
    """One variant on one provider with one thread count. What never ran has None there."""

    variant: str
    runtime: Optional[str] = None
    provider: Optional[str] = None
    threads: Optional[int] = None
    p50_ms: Optional[float] = None
    # Processor time of one call, summed over its threads, when calls follow one another.
    cpu_ms: Optional[float] = None
    # "selected", "slower", "inaccurate", "unproven", "unavailable", "failed" or "skipped".
    verdict: str
    reason: Optional[str] = None
    # Signal to noise on the golden inputs, on the device.
    snr_db: Optional[float] = None
    # The share of the operators that the provider ran itself, 0 to 1.
    graph_share: Optional[float] = None


class Race(Struct, frozen=True):
    # Those that passed come first, best first.
    candidates: Tuple[Candidate, ...] = ()
    # Other work kept the processor busy, so the timings are rough.
    under_load: bool = False
    # Why the accelerator that the target stands for is not used.
    accelerator_unused: Optional[str] = None

    @property
    def passing(self) -> Tuple[Candidate, ...]:
        return tuple(each for each in self.candidates if each.verdict in ("selected", "slower"))

    @property
    def selected(self) -> Optional[Candidate]:
        return next(iter(self.passing), None)


def place_of(candidate: Candidate) -> str:
    """One word for where it runs: the provider, unless the runtime is the telling part."""
    is_usual = candidate.runtime in ("onnxruntime", "litert", None)
    return (candidate.provider if is_usual else candidate.runtime) or ""
