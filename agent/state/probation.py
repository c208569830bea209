"""Decides a version's health from the apps' real calls. It does no I/O and reads no clock."""

from __future__ import annotations

from typing import Dict, List, Optional

from msgspec import Struct
from msgspec.structs import replace

from sdk.base.states import Health
from sdk.bundle.release import ONLY, find_member
from sdk.findings import Findings
from sdk.ipc.messages import Fault, Subject, Tally
from sdk.metrics import Figures, commonest, count_reason, milliseconds_of, percentile_ms
from sdk.store.reader import InstalledVersion

# Probation runs from the first call: for this long and this many calls, or else for a day.
PROBATION_SECONDS, PROBATION_CALLS, LONGEST_PROBATION_SECONDS = 600, 100, 24 * 3600
FAULTS_TO_FAIL = 3
MIN_TIMED_CALLS = 20
_RECENT_CALLS = 4000
_OLD_SDK_SECONDS = 600
_FAULTS = {"crash": "crashed or hung", "error": "failed", "nan": "gave NaN"}


class Probation(Struct, kw_only=True, omit_defaults=True):
    """One deployment of one version, as the ledger keeps it."""

    version: str
    # Identifies the entry. A later entry for the same version starts a new probation.
    entry: Optional[str] = None
    max_latency_ms: Optional[float] = None
    health: str = Health.PROBATION
    reason: Optional[str] = None
    # Why the device rolled back to this version, if no entry's state says so.
    restored: Optional[str] = None
    calls: int = 0
    refused: int = 0
    errors: int = 0
    crashes: int = 0
    checked: int = 0
    nans: int = 0
    unchecked_calls: int = 0
    unguarded_calls: int = 0
    unchecked_reasons: Dict[str, int] = {}
    # Whether the winner has a guard, and how much longer to report an app whose sdk has none.
    guarded: bool = False
    old_sdk_seconds: float = 0
    # Call counts by latency bucket. They are halved now and then, so that old calls fade.
    latencies: Dict[int, float] = {}
    # During probation: its seconds so far, the version's own faults, and the calls that were timed.
    seconds: float = 0
    faults: List[Fault] = []
    timed: int = 0
    slow: int = 0
    findings: Findings = Findings()
    # The counts and the latency limit of each named member. The verdict is the release's alone.
    members: Dict[str, Probation] = {}
    # For a single model with side files, the version that a `Subject` names.
    manifest: Optional[str] = None

    @classmethod
    def of(cls, installed: InstalledVersion, max_latency_ms: float | None = None) -> Probation:
        members = {
            name: cls(version=each.version, max_latency_ms=max_latency_ms)
            for name, each in installed.members.items()
        }
        if members and ONLY not in members:
            return cls(version=installed.version, members=members)
        manifest = members[ONLY].version if members else None
        return cls(version=installed.version, max_latency_ms=max_latency_ms, manifest=manifest)

    def part_for(self, subject: Subject) -> Probation | None:
        """Return the record of a member, or None if this version does not have that member."""
        part = find_member(self.members or {ONLY: self}, subject.member)
        return part if part and (part.manifest or part.version) == subject.version else None

    def count(self, tally: Tally, undisturbed: bool) -> None:
        """Add an app's calls. The latency limit applies only while the agent itself was idle."""
        if self.members and (part := self.part_for(tally.subject)):
            part.count(tally, undisturbed)
            if part.health == Health.FAILING and self.health == Health.PROBATION:
                self._fail(f"In {tally.subject.name}, {part.reason}")
        answered = sum(tally.latencies.values())
        self.calls += tally.calls
        self.refused += tally.refused
        self.errors += tally.errors
        self.checked += tally.checked
        self.nans += tally.nans
        self.unchecked_calls += tally.unchecked_calls
        self.unguarded_calls += tally.unguarded_calls
        if tally.unchecked_reason is not None:
            count_reason(self.unchecked_reasons, tally.unchecked_reason, tally.unchecked_calls)
        # An app whose sdk has no guard runs a float variant, so its times are not the winner's.
        is_old = self.guarded and not tally.guards
        if is_old:
            self.old_sdk_seconds = _OLD_SDK_SECONDS
        if sum(self.latencies.values()) > _RECENT_CALLS:
            self.latencies = {key: n / 2 for key, n in self.latencies.items() if n > 0.1}
        for bucket, count in tally.latencies.items():
            self.latencies[bucket] = self.latencies.get(bucket, 0) + count
        limit = self.max_latency_ms
        if self.health == Health.PROBATION and limit is not None and undisturbed and not is_old:
            self.timed += answered
            self.slow += sum(
                n for key, n in tally.latencies.items() if milliseconds_of(key) > limit
            )
            if self.timed >= MIN_TIMED_CALLS and 2 * self.slow > self.timed:
                self._fail(
                    f"{self.slow} of {self.timed} live calls took over the limit of {limit:g} ms; "
                    f"the median is {percentile_ms(self.latencies, 0.5):g} ms."
                )

    def count_crash(self, subject: Subject) -> None:
        self.crashes += 1
        if self.members and (part := self.part_for(subject)):
            part.crashes += 1

    def blame(self, fault: Fault) -> None:
        if self.health != Health.PROBATION or (fault.worker is not None and fault in self.faults):
            return
        self.faults.append(fault)
        if len(self.faults) >= FAULTS_TO_FAIL:
            did = " or ".join(dict.fromkeys(_FAULTS[each.kind] for each in self.faults))
            named = dict.fromkeys(each.subject.name for each in self.faults if each.subject.member)
            self._fail(f"{' and '.join(named) or 'It'} {did} {len(self.faults)} times in live use.")

    def age(self, seconds: float) -> None:
        self.old_sdk_seconds = max(0, self.old_sdk_seconds - seconds)
        if self.health != Health.PROBATION or not self.calls:
            return
        self.seconds += seconds
        proven = self.seconds >= PROBATION_SECONDS and self.calls >= PROBATION_CALLS
        if (
            proven and all(each.calls for each in self.members.values())
        ) or self.seconds >= LONGEST_PROBATION_SECONDS:
            self.health = Health.HEALTHY

    def metrics(self) -> Figures:
        return Figures(
            version=self.version,
            health=self.health,
            calls=self.calls,
            refused=self.refused,
            errors=self.errors,
            crashes=self.crashes,
            checked=self.checked,
            nans=self.nans,
            unchecked_calls=self.unchecked_calls,
            unguarded_calls=self.unguarded_calls,
            unchecked_reason=commonest(self.unchecked_reasons),
            old_sdk=self.old_sdk_seconds > 0,
            p50_ms=percentile_ms(self.latencies, 0.5),
            p95_ms=percentile_ms(self.latencies, 0.95),
            p99_ms=percentile_ms(self.latencies, 0.99),
            findings=self.findings,
            members={
                name: replace(each.metrics(), health=self.health)
                for name, each in self.members.items()
            },
        )

    def _fail(self, reason: str) -> None:
        self.health, self.reason = Health.FAILING, reason
