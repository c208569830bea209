"""The outcome of a race, as the store keeps it and the device reports it."""

from __future__ import annotations

from typing import Dict, Optional, Tuple

from msgspec import Struct
from msgspec.structs import replace

from sdk.bundle.guard import Fallback
from sdk.runtimes.backends import USUAL_RUNTIMES, backends_for


class RaceVerdict:
    """How a candidate fared. Plain strings, so that an older reader accepts a new one."""

    SELECTED = "selected"
    # It passed, and another was quicker or as good.
    SLOWER = "slower"
    INACCURATE = "inaccurate"
    # The host could not show that it is accurate.
    UNPROVEN = "unproven"
    # Its runtime is missing, or cannot run this model.
    UNAVAILABLE = "unavailable"
    # It did not build or load, crashed or hung.
    FAILED = "failed"
    SKIPPED = "skipped"
    # It passed the race, and then the audit found it wrong on live calls.
    DEMOTED = "demoted"


class Candidate(Struct, frozen=True, kw_only=True):
    """One variant on one provider with one thread count. What never ran has None there."""

    variant: str
    runtime: Optional[str] = None
    provider: Optional[str] = None
    threads: Optional[int] = None
    p50_ms: Optional[float] = None
    # The size of the inputs that it was timed on, such as "images 1x3x320x320".
    timed_on: Optional[str] = None
    # The processor time of one call, summed over its threads, when calls follow one another.
    cpu_ms: Optional[float] = None
    # A `RaceVerdict`.
    verdict: str
    reason: Optional[str] = None
    # The signal to noise on the golden inputs, as measured on the device.
    snr_db: Optional[float] = None
    # The share of the operators that the provider ran itself, from 0 to 1.
    graph_share: Optional[float] = None
    # For a guarded variant that passed, the fallback that works on this device.
    fallback: Optional[Fallback] = None

    @classmethod
    def standing_in(cls, fallback: Fallback, lossy: Candidate) -> Candidate:
        """Return an untimed candidate that runs a float variant on the CPU, for `lossy`."""
        return cls(
            variant=fallback.variant,
            runtime=fallback.runtime,
            provider="cpu",
            threads=lossy.threads,
            verdict=RaceVerdict.SLOWER,
        )

    @property
    def key(self) -> Tuple[str, Optional[str], Optional[str]]:
        return self.variant, self.runtime, self.provider


class Race(Struct, frozen=True):
    # Those that passed come first, best first.
    candidates: Tuple[Candidate, ...] = ()
    # Other work kept the processor busy, so the timings are rough.
    under_load: bool = False
    # Why the accelerator that the target stands for is not used.
    accelerator_unused: Optional[str] = None

    @property
    def passing(self) -> Tuple[Candidate, ...]:
        return tuple(
            each
            for each in self.candidates
            if each.verdict in (RaceVerdict.SELECTED, RaceVerdict.SLOWER)
        )

    @property
    def selected(self) -> Optional[Candidate]:
        return next(iter(self.passing), None)

    @property
    def fallbacks(self) -> Tuple[Candidate, ...]:
        """The fallbacks of the passing candidates, except those that passed the race themselves."""
        found = {each.key: each for each in self.passing}
        for each in self.passing:
            if each.fallback is not None:
                fallback = Candidate.standing_in(each.fallback, each)
                found.setdefault(fallback.key, fallback)
        return tuple(each for each in found.values() if each not in self.passing)

    @property
    def usable(self) -> Tuple[Candidate, ...]:
        """All that may answer a call, best first."""
        return (*self.passing, *self.fallbacks)

    @property
    def demoted(self) -> Dict[str, Optional[str]]:
        """The reason for each variant that the audit has demoted."""
        demoted = (each for each in self.candidates if each.verdict == RaceVerdict.DEMOTED)
        return {each.variant: each.reason for each in demoted}

    def without_guards(self) -> Race:
        """The race as it is for an app that cannot guard a variant."""
        first, *rest = (each for each in self.usable if each.fallback is None)
        return replace(
            self, candidates=(replace(first, verdict=RaceVerdict.SELECTED, reason=None), *rest)
        )


def place_of(candidate: Candidate) -> str:
    """Return where a candidate runs: its provider, or its runtime if that is not a usual one."""
    is_usual = candidate.runtime in (*USUAL_RUNTIMES, None)
    return (candidate.provider if is_usual else candidate.runtime) or ""


def unusual_runtime(candidate: Candidate) -> str | None:
    """Return the runtime's name, unless the variant or the provider implies it."""
    is_implied = candidate.runtime in (*USUAL_RUNTIMES, candidate.provider)
    return None if is_implied else candidate.runtime


def describe_placement(candidate: Candidate) -> str:
    if candidate.provider is None:
        return ""
    if candidate.provider == "cpu":
        return f"{unusual_runtime(candidate) or ''} cpu".strip()
    is_only_backend = len(backends_for(candidate.variant)) == 1
    native = candidate.runtime == candidate.provider or is_only_backend
    name = candidate.provider if native else f"{candidate.provider} in {candidate.runtime}"
    if candidate.graph_share is None:
        return name
    return f"{name}, {candidate.graph_share:.0%} of the graph"
