"""Remembers the channel order that an app has stated for each array of pixels that still exists.

So `keep` knows the order of a frame that was passed to `detect`, and never guesses another's.
"""

from __future__ import annotations

from weakref import WeakValueDictionary

import numpy as np

from sdk.errors import InputError
from sdk.interface import Array

_REVERSED = {"rgb": "bgr", "bgr": "rgb"}
# By the order in memory, the arrays that own the pixels, which crops and reversed views share.
_owners: dict[str, WeakValueDictionary[int, Array]] = {
    order: WeakValueDictionary() for order in _REVERSED
}


def remember_order(frame: Array, channels: str) -> None:
    if frame.ndim == 3 and channels in _REVERSED:
        owner = _owner(frame)
        _owners[_as_stored(frame, channels)][id(owner)] = owner


def order_of(frame: Array) -> str:
    if frame.ndim != 3 or frame.shape[2] == 1:
        return "grey"
    stated = [order for order, owners in _owners.items() if id(_owner(frame)) in owners]
    if len(stated) != 1:
        raise InputError(
            "The order of this frame's channels is not known, and is never guessed. Pass "
            '`channels="bgr"` to `keep` if the frame comes from OpenCV, or `channels="rgb"`.'
        )
    return _as_stored(frame, stated[0])


def _owner(frame: Array) -> Array:
    return frame.base if isinstance(frame.base, np.ndarray) else frame


def _as_stored(frame: Array, order: str) -> str:
    return _REVERSED[order] if frame.strides[2] < 0 else order
