"""A call with a camera frame, which one version preprocesses, runs and decodes."""

from __future__ import annotations

import weakref
from contextlib import suppress
from numbers import Integral, Real
from typing import Any, Literal, Mapping

import numpy as np
from msgspec.structs import replace

from sdk.app.channel_order import remember_order
from sdk.app.loaded import LoadedVersion
from sdk.errors import EdgeError, InputError
from sdk.interface import Array, Interface, Preparation, Tensors
from sdk.processing.images import place_image, prepare_image
from sdk.processing.layouts.metadata import own_preparation
from sdk.processing.results import (
    Classification,
    Detection,
    Geometry,
    read_classes,
    read_detections,
)

Channels = Literal["rgb", "bgr", "grey"]

# For plain files and bundles of the first release, which record no layout.
_found: weakref.WeakKeyDictionary[LoadedVersion, Interface] = weakref.WeakKeyDictionary()


class Frame:
    """Give it to `Model._call`, and then give the answer to `detections` or `classes`."""

    _interface: Interface

    def __init__(
        self,
        pixels: Array,
        channels: str,
        other_inputs: Mapping[str, Any] | None,
        method: Literal["detect", "classify"] | None = None,
    ) -> None:
        self._pixels, self._channels, self._method = pixels, channels, method
        self._other_inputs = other_inputs or {}
        self._early: tuple[weakref.ref[LoadedVersion], Tensors] | None = None

    def prepare_early(self, loaded: LoadedVersion) -> None:
        """Do the work before the call, which does it again only if another version answers."""
        with suppress(EdgeError):  # The call raises it, and counts it.
            self._early = weakref.ref(loaded), self.prepared_for(loaded)

    def prepared_for(self, loaded: LoadedVersion) -> Tensors:
        early, self._early = self._early, None
        if early is not None and early[0]() is loaded:
            return early[1]
        self._preparation, self._only_output = preparation_of(loaded), loaded.only_output
        feeds = self._feeds(loaded, self._pixels, self._channels)
        remember_order(loaded.name, self._pixels, self._channels)
        if self._method:
            self._interface = self._with_layout(loaded)
            _check_method(loaded.name, self._interface, self._method)
        return feeds

    def detections(self, answer: Any, confidence: float, iou: float | None) -> list[Detection]:
        head, names = self._interface.head, self._interface.class_names
        assert head is not None
        rows, columns = self._pixels.shape[:2]
        sized = self._preparation.for_frame(rows, columns)
        placement = place_image(self._pixels, self._preparation)
        geometry = Geometry((columns, rows), (sized.width, sized.height), placement)
        return read_detections(head, self._outputs(answer), names, geometry, confidence, iou)

    def classes(self, answer: Any, top: int | None) -> list[Classification]:
        scores, names = self._interface.scores, self._interface.class_names
        assert scores is not None
        return read_classes(scores, self._outputs(answer), names, top)

    def _outputs(self, answer: Any) -> Tensors:
        return dict(answer) if self._only_output is None else {self._only_output: answer}

    def _feeds(self, loaded: LoadedVersion, pixels: Array, channels: str) -> Tensors:
        name = self._preparation.input
        if name in self._other_inputs:
            raise InputError(f"The frame is the input '{name}'. Take that out of `other_inputs`.")
        spec = next(spec for spec in loaded.interface.inputs if spec.name == name)
        if spec.shape and isinstance(batch := spec.shape[0], int) and batch > 1:
            raise InputError(
                f"'{loaded.name}' takes {batch} images at a time, and a frame is one. Export it "
                "with a batch size of 1 or a free one, or pass a whole batch to `infer`."
            )
        image = prepare_image(pixels, self._preparation, spec.dtype, channels)
        return {name: image, **self._other_inputs}

    def _with_layout(self, loaded: LoadedVersion) -> Interface:
        """Find a layout that is not recorded as a build would: from generated frames, once."""
        interface = loaded.interface
        if interface.head or interface.scores or interface.unknown_layout:
            return interface
        if loaded not in _found:
            from sdk.processing.layouts.finding import with_layout  # Other apps start sooner.

            size = self._preparation.height, self._preparation.width, 3
            frames = np.random.RandomState(0).randint(0, 256, (2, *size), np.uint8)
            feeds = (loaded.inputs.from_mapping(self._feeds(loaded, x, "rgb")) for x in frames)
            answers = [dict(loaded.runner.run(each)) for each in feeds]
            interface = replace(interface, preparation=self._preparation)
            _found[loaded] = with_layout(interface, loaded.metadata, answers)
        return _found[loaded]


def preparation_of(loaded: LoadedVersion) -> Preparation:
    interface = loaded.interface
    preparation = interface.preparation or own_preparation(interface, loaded.metadata)
    if preparation is None:
        raise InputError(
            f"'{loaded.name}' does not record how its images are prepared. Build or deploy it with "
            "--preprocess imagenet or yolo, or --fit and --scale; or pass a tensor to `infer`."
        )
    return preparation


def check_thresholds(confidence: object, iou: object) -> None:
    for name, value in (("confidence", confidence), ("iou", 0 if iou is None else iou)):
        if not (isinstance(value, Real) and 0 <= float(value) <= 1):
            raise InputError(f"`{name}` is {value!r}. Give a number from 0 to 1.")


def check_top(top: object) -> None:
    if top is not None and not (isinstance(top, Integral) and int(top) > 0):
        raise InputError(f"`top` is {top!r}. Give a whole number from 1 up.")


def _check_method(name: str, interface: Interface, method: str) -> None:
    if interface.head if method == "detect" else interface.scores:
        return
    if interface.unknown_layout:
        raise InputError(f"`{method}` cannot read '{name}': {interface.unknown_layout}.")
    kind, other = ("detector", "detect") if interface.head else ("classifier", "classify")
    raise InputError(
        f"'{name}' is a {kind}: it gives {interface.head or interface.scores}. Call `{other}`, or "
        "state another layout with --layout when you build or deploy it."
    )
