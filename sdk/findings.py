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


class Findings(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """One field for each use of the live calls that reports."""

    drift: Optional[Drift] = None
