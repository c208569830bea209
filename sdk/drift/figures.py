"""The figures by which a call is summarised, and how far each must move to matter."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Dict, Optional, Sequence, Tuple

from msgspec import Struct

# The share at either end that is drawn in before averaging, so that outliers have no say.
_OUTLYING = 0.1
_LARGEST_LOG = 700


class TensorSummary(Struct, frozen=True, omit_defaults=True):
    figures: Dict[str, float] = {}
    # The share of the tensor's decisions that each class has. None if it decided nothing.
    classes: Optional[Dict[int, float]] = None
    # "black", "blank", "silent" or "nan", if there is nothing in it.
    blank: Optional[str] = None


class CallSummary(Struct, frozen=True):
    """All that is kept of one call. It never leaves the device."""

    # Equal for calls with equal inputs.
    fingerprint: int
    # One for each tensor of the baseline.
    tensors: Tuple[TensorSummary, ...]


@dataclass(frozen=True)
class Figure:
    # The words for a fall and a rise. "{much}" marks a large one, and "{times}" gives its factor.
    fell: str
    rose: str
    # The least change that matters: a factor if there is a `floor`, and otherwise a difference.
    least: float = 0.0
    # Differences well below it mean nothing. It is added before factors are taken.
    floor: Optional[float] = None
    is_count: bool = False

    def scaled(self, value: float) -> float:
        return value if self.floor is None else math.log(max(value, 0) + self.floor)

    def unscaled(self, value: float) -> float:
        return value if self.floor is None else math.exp(min(value, _LARGEST_LOG)) - self.floor

    @property
    def least_shift(self) -> float:
        return self.least if self.floor is None else math.log(self.least)

    def typical(self, values: Sequence[float]) -> float:
        """The mean on the figure's scale, without outliers. A count's is its plain mean."""
        if self.is_count:
            return math.fsum(values) / len(values)
        return self.unscaled(math.fsum(map(self.scaled, winsorised(values))) / len(values))


FIGURES = {
    "brightness": Figure("{much}darker", "{much}brighter", 1.3, 0.01),
    "contrast": Figure("{much}less contrast", "{much}more contrast", 1.3, 0.01),
    "sharpness": Figure("{much}blurrier", "{much}sharper or noisier", 1.3, 0.01),
    "colour": Figure("{much}less colourful", "{much}more colourful", 1.5, 0.02),
    "tint": Figure("{much}bluer", "{much}redder", 0.1),
    # The tint of a picture whose order of channels is not recorded.
    "balance": Figure("a different tint", "a different tint", 0.1),
    "loudness": Figure("{much}quieter", "{much}louder", 2, 1e-4),
    "pitch": Figure("{much}duller in tone", "{much}shriller in tone", 1.5, 0.01),
    "length": Figure("{times} as long", "{times} as long", 1.5, 1),
    "variety": Figure("{much}more repetitive", "{much}less repetitive", 1.3, 0.01),
    "vocabulary": Figure("made of other tokens", "made of other tokens", 1.5, 1),
    "column": Figure("{much}lower", "{much}higher"),
    "missing": Figure("fewer values are missing", "more values are missing", 0.005),
    "level": Figure("{much}lower", "{much}higher"),
    "spread": Figure("{much}less varied", "{much}more varied", 1.5, 1e-9),
    "boxes": Figure("finds {times} as many boxes", "finds {times} as many boxes", 2, 0.1, True),
    # The share of a mask or a sequence that is not background.
    "coverage": Figure("finds {times} as much", "finds {times} as much", 2, 0.002, True),
    # One minus the confidence, whose factors matter most where the confidence is high.
    "doubt": Figure("{much}more confident", "{much}less confident", 1.5, 0.05),
}


def figure_named(name: str) -> Optional[Figure]:
    """The row for a name such as "brightness" or "column 3". None for a later release's figure."""
    return FIGURES.get(name.partition(" ")[0])


def winsorised(values: Sequence[float]) -> list[float]:
    """The values in order, with those at either end drawn in."""
    ordered, end = sorted(values), int(len(values) * _OUTLYING)
    return [min(max(value, ordered[end]), ordered[-1 - end]) for value in ordered]
