"""The baseline: what the samples' inputs and outputs were like, for devices to measure drift by.

It holds no position and no extreme. Each number is rounded, and rests on many different samples.
"""

from __future__ import annotations

from typing import Dict, Final, Optional, Tuple

from msgspec import Struct

from sdk.bundle.reading import Reading


class TensorKind:
    """What a tensor holds. Plain strings, so that a reader can pass over one that is new."""

    PICTURE: Final = "picture"
    AUDIO: Final = "audio"
    TOKENS: Final = "tokens"
    TEXT: Final = "text"
    COLUMNS: Final = "columns"
    CLASSES: Final = "classes"
    BOXES: Final = "boxes"
    # Any other numbers.
    VALUES: Final = "values"


class Usual(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """How one figure, such as brightness, is spread over the samples."""

    typical: float
    # On the figure's scale, which is logarithmic for a figure that changes by a factor.
    deviation: float
    # The least shift that matters, on the same scale.
    least_shift: float
    # Pairs of a value and the share of the samples that lie below it.
    cuts: Tuple[Tuple[float, float], ...]
    # Next to no sample lies beyond these.
    low: Optional[float] = None
    high: Optional[float] = None


class Pixels(Struct, frozen=True, omit_defaults=True):
    """How to read a tensor as a picture."""

    # The values of black and of white, for all channels or for each.
    black: Tuple[float, ...]
    white: Tuple[float, ...]
    # "rgb", "bgr" or "grey", if the preprocessing is recorded.
    order: Optional[str] = None
    # The shade of a letterbox's padding from 0 to 1, if the preprocessing is recorded.
    padding: Optional[float] = None


class TensorBaseline(Struct, frozen=True, kw_only=True, omit_defaults=True):
    name: str
    is_output: bool = False
    # A `TensorKind`.
    kind: str
    # The axis of the channels or columns, counted from the end.
    axis: Optional[int] = None
    pixels: Optional[Pixels] = None
    # For classes and boxes.
    reading: Optional[Reading] = None

    figures: Dict[str, Usual] = {}
    # The commonest classes with their shares, and a bound on the share of each of the others.
    classes: Tuple[Tuple[int, float], ...] = ()
    rare_share: float = 0.0
    # Whether samples are often blank or silent, so that such a call means nothing.
    is_often_blank: bool = False


class Baseline(Struct, frozen=True, omit_defaults=True):
    # How many different samples it rests on. If they are too few, there are no `tensors`.
    samples: int
    # How many independent samples they are worth. Frames of one video are worth fewer.
    independent: int = 0
    tensors: Tuple[TensorBaseline, ...] = ()
