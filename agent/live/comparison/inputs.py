"""Turns a call to one version into the same call to another, whose inputs may differ."""

from __future__ import annotations

import numpy as np
from msgspec.structs import replace

from sdk.app.inputs import InputChecker
from sdk.interface import Array, Interface, Preparation, Tensors, TensorSpec
from sdk.processing.images import prepare_image
from sdk.runtimes.state import first_state


class Translator:
    def __init__(self, called: Interface, other: Interface) -> None:
        self._called, self._other = called, other
        ours, theirs = called.plain_inputs, other.plain_inputs
        # An app gives a lone input without its name.
        is_lone = len(ours) == len(theirs) == 1
        self._sources = {it.name: ours[0].name if is_lone else it.name for it in theirs}
        self._checker = InputChecker("the other version", theirs)
        was, now = called.preparation, other.preparation
        self._pictures = (was, now) if was and now and was != now else None

    def obstacle(self) -> str | None:
        """Why no call can be translated, if so."""
        given = {spec.name: spec for spec in self._called.plain_inputs}
        if self._pictures and not _shows_enough(*self._pictures):
            return "their preprocessing keeps different parts or colours of the frame"
        for spec in self._other.plain_inputs:
            source = given.get(self._sources[spec.name])
            if source is None:
                return f"only one of them has the input '{spec.name}'"
            if not self._is_picture(spec) and not _may_fit(source, spec):
                return f"one takes {source}, and the other {spec}"
        return None

    def translate(self, feeds: Tensors) -> Tensors:
        """Return the other version's inputs, with any state as a sequence begins it."""
        own = {name: feeds[source] for name, source in self._sources.items()}
        for spec in filter(self._is_picture, self._other.plain_inputs):
            assert self._pictures is not None
            own[spec.name] = _prepared_again(own[spec.name], *self._pictures, spec.dtype)
        own = self._checker.from_mapping(own)
        return {**own, **first_state(self._other, own)}

    def _is_picture(self, spec: TensorSpec) -> bool:
        return self._pictures is not None and spec.name == self._pictures[1].input


def _may_fit(given: TensorSpec, wanted: TensorSpec) -> bool:
    if given.shape is None or wanted.shape is None:
        return given.dtype == wanted.dtype
    sizes = zip(given.shape, wanted.shape)
    is_alike = all(a == b or isinstance(a, str) or isinstance(b, str) for a, b in sizes)
    return given.dtype == wanted.dtype and len(given.shape) == len(wanted.shape) and is_alike


def _shows_enough(was: Preparation, now: Preparation) -> bool:
    """Whether a picture that was prepared one way still holds what the other way would keep."""
    if (was.fit, was.crop_share, was.free) != (now.fit, now.crop_share, now.free):
        return False
    is_alike = was.fit == "stretch" or was.width * now.height == was.height * now.width
    return is_alike and (was.channels != "grey" or now.channels == "grey")


def _prepared_again(batch: Array, was: Preparation, now: Preparation, dtype: str) -> Array:
    """Undo one preprocessing as far as the pixels, and apply the other. The frame is not kept."""
    values = np.moveaxis(batch, 1, -1) if was.layout == "nchw" else batch
    pixels = np.rint((values * np.array(was.std) + was.mean) / was.scale).clip(0, 255)
    uncropped = replace(now, crop_share=1.0)
    pictures = pixels.astype(np.uint8)
    return np.concatenate([prepare_image(it, uncropped, dtype, was.channels) for it in pictures])
