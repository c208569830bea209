"""The manifest's record of how the host read a model's outputs.

The host tells classes from quantities by surveying many answers. A device has one call at a time.
"""

from __future__ import annotations

from typing import Final, Optional, Tuple

from msgspec import Struct

from sdk.interface import Head


class Rule:
    """What an output holds. Plain strings, so that an older reader can pass over a new one."""

    # These four are the rules of `sdk.accuracy.decisions.Decision`.
    HIGHEST: Final = "highest"
    LOWEST: Final = "lowest"
    LABELS: Final = "labels"
    DECIDED: Final = "decided"
    # Class numbers, best first, as a TopK gives them.
    RANKED: Final = "ranked"
    BOXES: Final = "boxes"
    # Numbers that decide nothing by themselves, such as an embedding or a regression.
    VALUES: Final = "values"


class Reading(Struct, frozen=True, omit_defaults=True):
    """How to read one of the model's outputs, or one of the judged tensors."""

    output: str
    rule: str
    # The points that the accuracy check let a variant lose by this reading, if it set a limit.
    limit: Optional[float] = None
    # As in `Decision`.
    axis: Optional[int] = None
    normalised: bool = False
    positions: int = 0
    # The class that fills most of a mask or a sequence, if the samples showed it.
    background: Optional[int] = None
    # For boxes, their layout.
    head: Optional[Head] = None
    # For values, their standard deviation over the samples: one in all, or one for each of a few
    # channels. It is empty if there were no samples, or the values never varied. Scores that are
    # only guessed to be logits have it too, since they may be quantities.
    spread: Tuple[float, ...] = ()
    # The median answer's squared distance from the mean answer, in units of `spread`.
    typical: float = 1.0
