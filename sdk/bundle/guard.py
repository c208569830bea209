"""The manifest's record of a lossy variant's checked range, and of its fallbacks."""

from __future__ import annotations

from typing import Optional, Tuple

from msgspec import Struct


class CheckedRange(Struct, frozen=True, omit_defaults=True):
    """The calls for which a variant passed the check, as far as one input decides that."""

    input: str
    # The least and greatest size of each axis. None, or no entry at all, sets no bound.
    sizes: Tuple[Tuple[int, Optional[int]], ...] = ()
    # Every value lies between these: one pair, or one for each column along `axis`.
    low: Tuple[float, ...] = ()
    high: Tuple[float, ...] = ()
    # Counted from the end.
    axis: int = -1
    # Each item of a batch lies between these, by `sdk.guard.checked_range.amplitudes`.
    least_amplitude: float = 0.0
    most_amplitude: Optional[float] = None
    # Whether an amplitude of exactly 0 is in the range too, as digital silence may be.
    flat: bool = False
    # Among the values that an amplitude is taken from, the least is at most `most_floor`, and
    # the greatest is at least `least_ceiling`. These keep out an offset, such as haze.
    most_floor: Optional[float] = None
    least_ceiling: Optional[float] = None
    # For a mask, flags or a sparse input: the fewest and the most nonzero values in an item.
    nonzeros: Optional[Tuple[int, int]] = None
    # Whether the first axis is the batch.
    batched: bool = False

    def __post_init__(self) -> None:
        if len(self.low) != len(self.high):
            raise ValueError(f"the range of {self.input[:80]!r} has ends that do not pair up")


class Fallback(Struct, frozen=True):
    """A variant that computes in float, and the runtime on whose CPU provider it runs."""

    variant: str
    runtime: str


class Guard(Struct, frozen=True):
    ranges: Tuple[CheckedRange, ...]
    # Best first. A device needs only one of them: the first that works there.
    fallbacks: Tuple[Fallback, ...]
