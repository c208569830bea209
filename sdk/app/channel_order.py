"""Remembers the channel orders that an app has stated, so that `keep` need not be told again."""

from __future__ import annotations

from weakref import WeakValueDictionary

import numpy as np

from sdk.interface import Array

_REVERSED = {"rgb": "bgr", "bgr": "rgb"}
# By the order in memory, the arrays that own the pixels, which crops and reversed views share.
_owners: dict[str, WeakValueDictionary[int, Array]] = {
    order: WeakValueDictionary() for order in _REVERSED
}
# By the model's name, which outlasts its versions.
_stated: dict[str, set[str]] = {}


def remember_order(model: str, frame: Array, channels: str) -> None:
    if _has_colours(frame):
        owner, stored = _owner(frame), _as_stored(frame, channels)
        _owners[stored][id(owner)] = owner
        # An app that passes a reversed view holds frames of both orders.
        _stated.setdefault(model, set()).update((channels, stored))


def order_of(model: str, frame: Array) -> str | None:
    """Return the order stated for these pixels, or else the only one ever stated to `model`."""
    if not _has_colours(frame):
        return "grey"
    own = [order for order, owners in _owners.items() if id(_owner(frame)) in owners]
    if len(own) == 1:
        return _as_stored(frame, own[0])
    stated = tuple(_stated.get(model, ()))
    return stated[0] if len(stated) == 1 and not own and frame.strides[2] > 0 else None


def _has_colours(frame: Array) -> bool:
    return frame.ndim == 3 and frame.shape[2] > 1


def _owner(frame: Array) -> Array:
    return frame.base if isinstance(frame.base, np.ndarray) else frame


def _as_stored(frame: Array, order: str) -> str:
    return _REVERSED[order] if frame.strides[2] < 0 else order
