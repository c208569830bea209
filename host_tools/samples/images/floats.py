"""Refuses float samples that were not made with the stated preprocessing.

Most wrong samples have values outside the preprocessing's range. Others lie inside it: floats of 0
to 1 lie inside -1 to 1, and so does a pale picture. But pixels have 256 levels, so the steps
between a sample's values reveal its scale. Where resizing has blurred the steps, the remaining sign
is that the samples fill another common range and stop at its ends.
"""

from collections.abc import Sequence
from typing import NamedTuple, NoReturn

import numpy as np

from host_tools.samples.images.preprocessing import implied_range
from sdk.errors import InputError
from sdk.interface import Array, Preparation

_Range = tuple[float, float]

# The ranges into which other code commonly scales pixels. The last is ImageNet's.
_USUAL_RANGES = ((0.0, 1.0), (-1.0, 1.0), (0.0, 255.0), (-2.12, 2.64))
# Bicubic resizing overshoots black and white at edges. These limits are in pixel levels.
_MAX_OVERSHOOT, _MAX_MEAN_OVERSHOOT = 64, 2.5
# Samples whose levels all lie closer together than this show no picture.
_MIN_LEVELS = 5
_POINTS = 1024
# Fewer values than this can fall on another range's steps by chance.
_MIN_DISTINCT = 16
# If at most this share of the samples lies in another range, they are taken for pale pictures.
_MIN_SHARE = 0.05


class _Image(NamedTuple):
    name: str
    low: float
    high: float
    # The least value that every channel goes down to.
    floor: float
    # Whether its values fall on the 256 levels that the preprocessing produces.
    is_exact: bool


class FloatImages:
    """Checks float images. Pass each to `add`, then call `check`. Both raise `InputError`."""

    def __init__(self, preparation: Preparation) -> None:
        self._preparation = preparation
        self._range = least, most = implied_range(preparation)
        self._others = [
            (low, high)
            for low, high in _USUAL_RANGES
            if max(abs(low - least), abs(high - most)) > (most - least) / 10
        ]
        self._images: list[_Image] = []
        # The extremes are tracked per channel, since the channels' means may lie many levels apart.
        self._darkest, self._brightest = np.array(np.inf), np.array(-np.inf)

    def add(self, batch: Array, name: str) -> None:
        for values in batch:
            self._add(values, name)

    def check(self) -> None:
        images = self._images
        if 0 < (self._brightest - self._darkest).max() < _MIN_LEVELS:
            self._refuse(images)
        for low, high in self._others:
            if high - low < 0.6 * (self._range[1] - self._range[0]):
                self._check_filling(low, high)

    def _add(self, values: Array, name: str) -> None:
        wanted = self._preparation
        planes = values if wanted.layout == "nchw" else np.moveaxis(values, -1, 0)
        planes = planes.reshape(len(planes), -1).astype(np.float64)
        mean, std = (np.reshape(part, (-1, 1)) for part in (wanted.mean, wanted.std))
        levels = (planes * std + mean) / wanted.scale
        some = np.s_[:, :: max(1, planes.size // _POINTS) | 1]
        is_exact = _are_whole(np.unique(levels[some]))
        image = _Image(name, planes.min(), planes.max(), planes.min(axis=1).max(), is_exact)
        overshoot = np.abs(levels - levels.clip(0, 255))
        if not (overshoot.max() <= _MAX_OVERSHOOT and overshoot.mean() <= _MAX_MEAN_OVERSHOOT):
            self._refuse([image])
        distinct = np.unique(planes[some])
        if not image.is_exact and len(distinct) >= _MIN_DISTINCT:
            for low, high in self._others:
                steps = (distinct - low) / (high - low) * 255
                if _lies_in(image, (low, high)) and _are_whole(steps):
                    self._refuse([image])
        self._images.append(image)
        self._darkest = np.minimum(self._darkest, levels.min(axis=1))
        self._brightest = np.maximum(self._brightest, levels.max(axis=1))

    def _check_filling(self, low: float, high: float) -> None:
        unsure = [each for each in self._images if not each.is_exact and each.low < each.high]
        inside = [each for each in unsure if _lies_in(each, (low, high))]
        near = [each for each in unsure if _lies_in(each, (low, high), margin=0.25)]
        if len(near) == len(self._images):
            # With no other samples to compare against, a resizer's overshoot counts as inside.
            inside = [each for each in near if _lies_in(each, (low, high), margin=0.1)]
        # Pale pictures do not stop at this range's ends, so some would lie just outside them.
        if len(inside) <= _MIN_SHARE * len(self._images) or len(inside) < 0.9 * len(near):
            return
        least, most = _ends(inside)
        span = (most - least) / (high - low)
        above_black = (min(each.floor for each in inside) - low) / (high - low)
        fills = above_black < 0.1 and span > 0.5
        all_dim = above_black < 0.05 and len(inside) == len(self._images)
        if fills or all_dim:
            self._refuse(inside)

    def _refuse(self, images: Sequence[_Image]) -> NoReturn:
        (low, high), (least, most) = _ends(images), self._range
        which = f"{images[0].name} holds"
        if len(images) > 1:
            which = f"{images[0].name} and {len(images) - 1} more hold"
        raise InputError(
            f"{which} floats from {low:.3g} to {high:.3g}, which are not on the scale of the "
            f"preprocessing: it turns black and white into {least:.3g} and {most:.3g}. Floats must "
            "be prepared already. Give the pixels as uint8 from 0 to 255, or as image files, and "
            "they are prepared for you; or correct --preprocess, --scale, --mean and --std."
        )


def _are_whole(distinct: Array) -> bool:
    """Whether nearly all values are whole numbers. The exceptions may be padding."""
    strays = np.count_nonzero(~np.isclose(distinct, np.rint(distinct), rtol=0, atol=0.02))
    return bool(strays <= len(distinct) // _MIN_DISTINCT)


def _lies_in(image: _Image, ends: _Range, margin: float = 0.001) -> bool:
    slack = margin * (ends[1] - ends[0])
    return ends[0] - slack <= image.low and image.high <= ends[1] + slack


def _ends(images: Sequence[_Image]) -> _Range:
    return min(each.low for each in images), max(each.high for each in images)
