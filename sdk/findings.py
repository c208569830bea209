"""What a device has learnt from sampled live calls. It travels in reports, and holds no input."""

from __future__ import annotations

from typing import Final, Optional, Tuple

from msgspec import Struct


class DriftState:
    """A verdict on drift. Plain strings, so that a reader accepts one that a later release adds."""

    STEADY: Final = "steady"
    DRIFTED: Final = "drifted"
    TOO_FEW_CALLS: Final = "too_few_calls"
    # The version was built without samples, or with too few to summarise.
    NO_SAMPLES: Final = "no_samples"
    TOO_FEW_SAMPLES: Final = "too_few_samples"

    # Commands show the following states. No device reports them.

    OLD_AGENT: Final = "old_agent"
    # No agent runs on `local`, so nothing samples its calls.
    NO_AGENT: Final = "no_agent"
    # The device has no active version of the model.
    NOT_ACTIVE: Final = "not_active"

    VERDICTS: Final = (STEADY, DRIFTED)


class Change(Struct, frozen=True):
    """One way in which recent calls differ from the samples."""

    # "input" or "output".
    side: str
    tensor: str
    # Such as "brightness", "boxes", "class 3", "column 0", "blank" or "frozen".
    figure: str
    # The change in plain words, such as "much darker".
    text: str


class Drift(Struct, frozen=True, omit_defaults=True):
    """How a version's recent calls compare with its samples."""

    # A `DriftState`.
    state: str
    # How many sampled calls it rests on.
    calls: int = 0
    # With too few calls, it may say that all of them were blank.
    changes: Tuple[Change, ...] = ()

    @property
    def words(self) -> str:
        return "; ".join(each.text for each in self.changes)


class AuditFindings(Struct, frozen=True, kw_only=True):
    """How the lossy variant that serves has done on live calls, since the agent started."""

    variant: str
    # What it is compared with: "original", "fallback", or None if it is not audited.
    reference: Optional[str] = None
    why_not_original: Optional[str] = None
    # The calls that were compared, and those passed over as too like an earlier one.
    calls: int = 0
    repeats: int = 0
    # The output that is nearest its limit, with its recent loss and that limit, in points.
    output: Optional[str] = None
    loss: Optional[float] = None
    limit: Optional[float] = None
    # The processor time that the audit has used.
    cpu_seconds: float = 0.0
    # Set if it is proven to lose too much and could not be demoted. It says both why.
    undemoted: Optional[str] = None

    @property
    def words(self) -> str:
        if self.reference is None:
            return f"{self.variant} is not audited: {self.why_not_original}."
        against = "the original" if self.reference == "original" else "its float fallback"
        text = f"{self.variant} is audited against {against}."
        if self.loss is None:
            text += " No call has been compared yet."
        else:
            text += f" Over {self.calls:,} distinct call{'s' * (self.calls > 1)}, it has lately"
            text += f" lost {self.loss:.2f} points, where the limit is {self.limit:g}."
        why = self.why_not_original
        return f"{text} {why[0].upper()}{why[1:]}." if why else text


class Findings(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """One field for each use of the live calls that reports."""

    audit: Optional[AuditFindings] = None
    drift: Optional[Drift] = None
