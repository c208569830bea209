"""The live metrics: counts and timings of the apps' real calls. They hold no input or output."""

from __future__ import annotations

import math
from typing import Dict, Mapping, Optional

from msgspec import Struct
from msgspec.structs import replace

from sdk.bundle.release import full_name
from sdk.findings import Findings

# Latencies are counted in buckets that are 4% wide, from a microsecond to over an hour.
BUCKETS_PER_DOUBLING = 16
LAST_BUCKET = 32 * BUCKETS_PER_DOUBLING
# Under 1% of ordinary calls leave the checked range.
_MANY_SHARE, _MANY_CALLS = 0.05, 5
_MOST_REASONS = 8


class Figures(Struct, frozen=True, kw_only=True):
    """How the active version of a model has done since it was deployed."""

    version: str
    # A `Health`.
    health: str
    # The calls that reached the model, including those that failed.
    calls: int = 0
    # The calls with a wrong name, type or shape, which never reached the model.
    refused: int = 0
    errors: int = 0
    crashes: int = 0
    # The answers that were searched for NaN.
    checked: int = 0
    # The checked answers that held a NaN.
    nans: int = 0
    # The calls outside the checked range, which the fallback answered.
    unchecked_calls: int = 0
    # The most common reason why a call was outside the checked range.
    unchecked_reason: Optional[str] = None
    # The unchecked calls that the lossy variant answered, because the app could run no fallback.
    unguarded_calls: int = 0
    # True if an app whose sdk has no guard has recently run a float variant in place of the winner.
    old_sdk: bool = False
    # The percentiles cover the last few thousand answers, without those of the fallback.
    p50_ms: Optional[float] = None
    p95_ms: Optional[float] = None
    p99_ms: Optional[float] = None
    # What the sampled calls have shown.
    findings: Findings = Findings()
    # The figures of each named member of a release, whose calls the fields above add up.
    members: Dict[str, Figures] = {}

    def by_model(self, name: str) -> Dict[str, Figures]:
        """Return the figures of each model that apps call, by a name such as "ocr/rec".

        `name` is the release's, and each result has the release's version.
        """
        members = {
            full_name(name, member): replace(each, version=self.version)
            for member, each in self.members.items()
        }
        return members or {name: self}

    def warnings(self) -> list[str]:
        """Where apps get less than the race found, each with the next step."""
        found = []
        if (audit := self.findings.audit) is not None and audit.undemoted:
            found.append(
                f"{audit.variant} gives wrong answers: {audit.undemoted}. "
                "Add live inputs to --samples, and deploy again."
            )
        if self.unguarded_calls:
            found.append(
                f"Answers may be wrong: {self.unguarded_calls:,} of the calls outside the checked "
                "range found no float fallback that runs. The app's log says what it lacks."
            )
        guarded = self.unchecked_calls - self.unguarded_calls
        if guarded >= max(_MANY_CALLS, _MANY_SHARE * self.calls):
            why = f" Most often, {self.unchecked_reason}." if self.unchecked_reason else ""
            found.append(
                f"{guarded:,} of {self.calls:,} calls were outside the checked range, "
                f"so the slower float fallback answered them.{why} "
                "Add such inputs to --samples, and deploy again."
            )
        if self.old_sdk:
            found.append(
                "An app with an old sdk has no guard, so it runs a float variant and not the "
                "winner. Upgrade edgeship in that app."
            )
        return found


def count_reason(reasons: Dict[str, int], reason: str, calls: int) -> None:
    """Count a reason. In a full table it replaces the rarest one, and inherits its count."""
    if reason not in reasons and len(reasons) >= _MOST_REASONS:
        calls += reasons.pop(min(reasons, key=reasons.__getitem__))
    reasons[reason] = reasons.get(reason, 0) + calls


def commonest(reasons: Mapping[str, int]) -> Optional[str]:
    return max(reasons, key=reasons.__getitem__, default=None)


def milliseconds_of(bucket: float) -> float:
    """Return the latency at which a bucket begins."""
    return (math.pow(2, bucket / BUCKETS_PER_DOUBLING) - 1) / 1000


def percentile_ms(latencies: Mapping[int, float], share: float) -> Optional[float]:
    remaining = share * sum(latencies.values())
    for bucket in sorted(latencies):
        remaining -= latencies[bucket]
        if remaining <= 0:
            return float(f"{milliseconds_of(bucket + 0.5):.3g}")
    return None
