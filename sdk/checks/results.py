"""What the hardware checks are asked for and what they find, as both cross the link."""

from __future__ import annotations

from collections import Counter
from itertools import groupby
from typing import Dict, Iterable, Iterator, Optional, Tuple

from msgspec import Struct, field
from msgspec.structs import replace

from sdk.protocol.requests import Order, Outcome
from sdk.runtimes.backends import ACCELERATORS
from sdk.setup.diagnosis import Diagnosis, Finding


class CheckState:
    """What came of a check. Plain strings, so that an older reader accepts a new one."""

    PASSED = "passed"
    FAILED = "failed"
    SKIPPED = "skipped"


class CheckResult(Struct, frozen=True):
    """One hardware check of one variant on one backend."""

    runtime: str
    provider: str
    variant: str
    # The name of the check, or "all" if the result stands for every check of the variant.
    check: str
    # One of "passed", "failed" or "skipped".
    state: str
    # Why the check failed or was skipped.
    reason: Optional[str] = None


class CheckOutcome(Outcome, frozen=True, kw_only=True):
    results: Tuple[CheckResult, ...] = ()
    # The device and the backends that were checked. It comes with the last answer.
    diagnosis: Optional[Diagnosis] = None

    @property
    def rows(self) -> tuple[CheckResult, ...]:
        return self.results


class CheckRequest(Order[CheckOutcome], frozen=True, kw_only=True):
    """Asks an agent to run the checks that it was installed with."""

    action = "check"
    # What `pack` gives for the Edge TPU's model, whose compiler does not run on Arm.
    compiled: Dict[str, bytes] = field(default_factory=dict)


def with_results(diagnosis: Diagnosis, results: Iterable[CheckResult]) -> Diagnosis:
    """Add a finding for each backend's passed checks, and one for each reason for the others."""
    return replace(diagnosis, findings=(*diagnosis.findings, *_findings(results)))


def _findings(results: Iterable[CheckResult]) -> Iterator[Finding]:
    for (runtime, provider), group in groupby(results, lambda row: (row.runtime, row.provider)):
        rows, subject = list(group), f"checks of {runtime} on {provider}"
        states = Counter(row.state for row in rows)
        if states[CheckState.PASSED]:
            yield Finding(subject, "ok", f"{states[CheckState.PASSED]} passed")
        # The accelerator is what a board is bought for, so it must not pass unchecked.
        is_unchecked = provider in ACCELERATORS and states[CheckState.SKIPPED] == len(rows)
        for (variant, state, reason), same in groupby(rows, _fate):
            first, *others = (row.check for row in same)
            if state != CheckState.PASSED:
                level = "problem" if state != CheckState.SKIPPED or is_unchecked else "note"
                which = f"{first} and {len(others)} more" if others else first
                yield Finding(subject, level, f"{variant}, {which}: {state}. {reason}")


def _fate(row: CheckResult) -> tuple[str, str, str | None]:
    return row.variant, row.state, row.reason
