"""Turns a call into a capture: a picture where one will do, and the answer as suggestions."""

from __future__ import annotations

from contextlib import suppress

import numpy as np
from msgspec.structs import replace

from sdk.captures.capture import Capture
from sdk.captures.record import About, Suggestion
from sdk.errors import InferenceError
from sdk.interface import Array, Interface, Preparation, Tensors
from sdk.processing.boxes import CONFIDENT
from sdk.processing.images import place_image, prepare_image
from sdk.processing.results import Geometry, read_classes, read_detections

_TOP = 5
# In levels of 255: what rounding to 8 bits can move a value.
_ROUNDING = 0.51


def make_capture(
    about: About, interface: Interface, feeds: Tensors, outputs: Tensors, frame: Array | None = None
) -> Capture:
    """`frame` holds the RGB or grey pixels that `feeds` were prepared from, if those are known."""
    preparation, picture, is_enough = interface.preparation, frame, len(feeds) == 1
    if preparation is not None:
        image = feeds[preparation.input]
        if frame is None:
            picture = picture_of(image, preparation)
            is_enough = is_enough and picture is not None and _gives(picture, image, preparation)
        if image.dtype == np.uint8:  # `--samples` would take it for pixels, and prepare it again.
            feeds = {**feeds, preparation.input: image.astype(np.int16)}
    suggestions = _suggestions(interface, outputs, picture) if outputs else None
    inputs = {} if picture is not None and is_enough else feeds
    about = replace(about, suggestions=suggestions)
    return Capture(about, picture, inputs, outputs if suggestions is None else {})


def picture_of(image: Array, preparation: Preparation) -> Array | None:
    """Undo the preprocessing of a batch of one. What a crop has cut off comes back as a border."""
    if image.ndim != 4 or len(image) != 1 or not image.size:
        return None
    levels = np.nan_to_num(_levels(image, preparation))
    pixels: Array = np.rint(levels.clip(0, 255)).astype(np.uint8)
    if preparation.fit == "crop":
        borders = (round(side * (1 / preparation.crop_share - 1) / 2) for side in pixels.shape[:2])
        pixels = np.pad(pixels, [*((each, each) for each in borders), (0, 0)], "edge")
    if pixels.shape[2] == 1:
        return pixels[..., 0]
    return pixels[..., ::-1] if preparation.channels == "bgr" else pixels


def _levels(image: Array, preparation: Preparation) -> Array:
    """Return a batch's first image from 0 to 255, with its channels last."""
    values = image[0].transpose(1, 2, 0) if preparation.layout == "nchw" else image[0]
    mean, std = (np.array(each, np.float32) for each in (preparation.mean, preparation.std))
    return np.asarray((values * std + mean) / np.float32(preparation.scale))


def _gives(picture: Array, image: Array, preparation: Preparation) -> bool:
    again = prepare_image(picture, preparation, image.dtype.name)
    if again.shape != image.shape:
        return False
    errors = np.abs(_levels(again, preparation) - _levels(image, preparation))
    return bool(errors.max() <= _ROUNDING)


def _suggestions(
    interface: Interface, outputs: Tensors, picture: Array | None
) -> tuple[Suggestion, ...] | None:
    """Read the answer as `classify` or `detect` would, where it is about one item."""
    scores, head, names = interface.scores, interface.head, interface.class_names
    if scores and (outputs[scores.output].ndim < 2 or len(outputs[scores.output]) == 1):
        with suppress(InferenceError):
            classes = read_classes(scores, outputs, names, _TOP)
            return tuple(Suggestion(it.class_id, it.name, round(it.score, 4)) for it in classes)
    if head and interface.preparation and picture is not None:
        rows, columns = picture.shape[:2]
        sized = interface.preparation.for_frame(rows, columns)
        placement = place_image(picture, interface.preparation)
        geometry = Geometry((columns, rows), (sized.width, sized.height), placement)
        with suppress(InferenceError):
            found = read_detections(head, outputs, names, geometry, CONFIDENT, None)
            return tuple(
                Suggestion(it.class_id, it.name, round(it.score, 4), it.box) for it in found
            )
    return None
