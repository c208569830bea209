"""How a model's shadow is doing, as `status` and the dashboard show it. No I/O."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import datetime

from sdk.bundle.manifest import short
from sdk.findings import ClassChanges, LiveComparison
from sdk.metrics import Figures
from sdk.store.race_results import Candidate

NO_ACTIVE_VERSION = "no version is active, so there are no calls"
NO_AGENT = "no agent runs on local, so nothing samples its calls"


@dataclass(frozen=True)
class ClassAgreement:
    name: str
    # The active version's decisions for the class, and the share that the shadow makes too.
    decisions: int
    agreement: float


@dataclass(frozen=True)
class ShadowStatus:
    # The shadow that is installed or, if there is none yet, the one that the device was given.
    version: str
    # The state of the shadow's last deployment: "shadow", "pending", "rejected" or "damaged".
    state: str
    reason: str | None
    # The winner of its race, which would serve after a promotion.
    selected: Candidate | None
    # All of this in words, without the subject.
    text: str = ""
    # The live calls that it was compared on, and how many were much like an earlier one.
    calls: int = 0
    repeats: int = 0
    # From 0 to 1, or None until either version decides anything. A release has its models' least.
    agreement: float | None = None
    # The classes that agree least come first.
    classes: tuple[ClassAgreement, ...] = ()
    # The variant that the live calls are replayed on, and the median processor time of a replay.
    variant: str | None = None
    p50_ms: float | None = None
    errors: int = 0
    crashes: int = 0
    hangs: int = 0
    not_compared: str | None = None
    # When it was deployed, and whether it is pending because of a fault.
    given_at: datetime | None = None
    blocked: bool = False

    @property
    def faults(self) -> int:
        """The errors, crashes and hangs together."""
        return self.errors + self.crashes + self.hangs


def with_findings(
    shadow: ShadowStatus, live: Figures | None, obstacle: str | None, *, is_installed: bool
) -> ShadowStatus:
    """Add what the device has found. `live` are the active version's metrics."""
    found = live.findings.shadow if live else None
    if found is None or short(found.version) != shadow.version:
        found = LiveComparison(version=shadow.version)
    if obstacle and not found.calls:
        found = LiveComparison(version=shadow.version, not_compared=obstacle)
    copied = ("calls", "repeats", "variant", "p50_ms", "errors", "crashes", "hangs", "not_compared")
    text = found.words + _stand_in(shadow.selected, found)
    return replace(
        shadow,
        **{name: getattr(found, name) for name in copied},
        text=text if is_installed else "is not installed.",
        agreement=found.agreement,
        classes=tuple(sorted(map(_agreement, found.classes), key=lambda each: each.agreement)),
    )


def of_release(shadow: ShadowStatus, members: Sequence[ShadowStatus]) -> ShadowStatus:
    """Add up the models of a release."""
    counts = ("calls", "repeats", "errors", "crashes", "hangs")
    judged = [each for each in members if each.agreement is not None]
    worst = min(judged, key=lambda each: each.agreement or 0.0, default=None)
    waiting = [each for each in members if each.not_compared is None]
    return replace(
        shadow,
        **{name: sum(getattr(each, name) for each in members) for name in counts},  # type: ignore[arg-type]
        text=(worst or (waiting or members)[0]).text,
        agreement=worst.agreement if worst else None,
        not_compared=None if waiting else members[0].not_compared,
    )


def _stand_in(winner: Candidate | None, found: LiveComparison) -> str:
    """Say so if the figures are not those of what would serve after a promotion."""
    is_itself = winner and (winner.variant, winner.provider) == (found.variant, "cpu")
    if winner is None or is_itself or not found.calls:
        return ""
    return (
        f" The calls are replayed on {found.variant} on the CPU, while apps would get "
        f"{winner.variant} on {winner.provider}."
    )


def _agreement(counted: ClassChanges) -> ClassAgreement:
    share = 1 - counted.changed / max(1, counted.decisions)
    return ClassAgreement(counted.name, counted.decisions, round(share, 4))
