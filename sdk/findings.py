"""What a device has learnt from sampled live calls. It travels in reports, and holds no input."""

from __future__ import annotations

from typing import Dict, Final, Optional, Tuple

from msgspec import Struct

# Why a member that two releases share is not compared. Hosts recognise it, so do not reword it.
UNCHANGED: Final = "this model is the same in both"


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
    """How the lossy variant that serves has done on live calls."""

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


class Changes(Struct, frozen=True):
    """How one output differs between two versions. Each call weighs the same."""

    # The calls in which either version decided anything, and the sum of the shares that differed.
    calls: int = 0
    changed: float = 0.0
    # The same without the inputs that repeat an earlier one. Only these are evidence.
    distinct: int = 0
    distinct_changed: float = 0.0

    def __add__(self, other: Changes) -> Changes:
        return Changes(*(getattr(self, it) + getattr(other, it) for it in self.__struct_fields__))

    @property
    def change(self) -> float:
        """The mean share of a call's decisions that differ, from 0 to 1."""
        return self.changed / self.calls if self.calls else 0.0


class ClassChanges(Struct, frozen=True):
    """The decisions for one class, by the older version's answers, and how many of them differ."""

    name: str
    decisions: int
    changed: int


class LiveComparison(Struct, frozen=True, kw_only=True):
    """How the active version's live answers compare with those of another version."""

    # The other version, and the variant as which it runs on one thread of the CPU.
    version: str
    variant: Optional[str] = None
    # Why no calls are compared, if so.
    not_compared: Optional[str] = None
    # True for a model with a state. Both versions then answer as at the start of a sequence.
    first_steps: bool = False
    # The calls that were compared, and how many of them were much like an earlier one.
    calls: int = 0
    repeats: int = 0
    # The other version's faults. An answer that holds NaN is an error.
    errors: int = 0
    crashes: int = 0
    hangs: int = 0
    # The median processor time of its recent calls.
    p50_ms: Optional[float] = None
    outputs: Dict[str, Changes] = {}
    # The classes with the most changed decisions come first.
    classes: Tuple[ClassChanges, ...] = ()

    @property
    def faults(self) -> int:
        """The errors, crashes and hangs together."""
        return self.errors + self.crashes + self.hangs

    @property
    def agreement(self) -> Optional[float]:
        """From 0 to 1, for the output that changes most. None until either version decides."""
        changes = [each.change for each in self.outputs.values()]
        return round(1 - max(changes), 4) if changes else None

    @property
    def words(self) -> str:
        """The figures as sentences, of which the first lacks its subject."""
        if self.not_compared:
            text = f"is not compared: {self.not_compared}."
        elif not self.calls:
            text = "has not been compared on any live call yet."
        else:
            calls = f"{self.calls:,} live call{'s' * (self.calls > 1)}"
            calls += f", of which {self.repeats:,} repeat an earlier input" * bool(self.repeats)
            text = f"finds nothing in {calls}, and nor does the active version."
            if self.agreement is not None:
                text = f"agrees {self.agreement:.1%} with the active version over {calls}."
            text += " Each was run as the first step of a sequence." * self.first_steps
        faults = {"errors": self.errors, "crashes": self.crashes, "hangs": self.hangs}
        listed = ", ".join(f"{kind}: {count:,}" for kind, count in faults.items() if count)
        return f"{text} It has faults ({listed})." if listed else text


class Findings(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """One field for each use of the live calls that reports."""

    audit: Optional[AuditFindings] = None
    drift: Optional[Drift] = None
    # Against the model's shadow and, on a canary, against the version that it ran before.
    shadow: Optional[LiveComparison] = None
    previous: Optional[LiveComparison] = None
