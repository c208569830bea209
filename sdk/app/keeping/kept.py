"""Checks and copies an input that the app keeps. The rest is left to the keeper's thread."""

from __future__ import annotations

import logging
import time
from collections.abc import Mapping
from contextlib import suppress
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from msgspec.structs import replace

from sdk.app.channel_order import order_of
from sdk.app.frames import Frame, preparation_of
from sdk.app.loaded import LoadedVersion
from sdk.base.text import format_limit
from sdk.captures.capture import Capture
from sdk.captures.making import make_capture
from sdk.captures.record import KEPT, About
from sdk.errors import EdgeError, InputError
from sdk.interface import Array, Tensors
from sdk.limits import MAX_KEEP_REASON_CHARACTERS, MAX_LIVE_SAMPLE_BYTES
from sdk.processing.images import place_image
from sdk.runtimes.state import first_state

log = logging.getLogger("edgeship")
_STATE_THE_ORDER = 'Pass `channels="bgr"` to `keep` for a frame from OpenCV, or `channels="rgb"`.'


class Kept(NamedTuple):
    loaded: LoadedVersion
    about: About
    feeds: Tensors
    # The RGB or grey pixels that `feeds` were prepared from. Those of no known order have no feeds.
    frame: Array | None

    @property
    def size(self) -> int:
        return _size(self.feeds) + (0 if self.frame is None else self.frame.nbytes)

    def encode(self, *, with_answer: bool) -> bytes:
        """Run the model past its meter, since this is no call of the app's."""
        if not self.about.has_channel_order:
            return Capture(self.about, self.frame, {}, {}).encode()
        interface, outputs = self.loaded.interface, {}
        if with_answer:
            with suppress(EdgeError):  # An input on which the model fails is worth keeping too.
                outputs = dict(self.loaded.runner.run(self.feeds))
        with suppress(InputError):
            interface = replace(interface, preparation=preparation_of(self.loaded))
        capture = make_capture(self.about, interface, self.feeds, outputs, self.frame)
        if self.size + _size(capture.outputs) > MAX_LIVE_SAMPLE_BYTES:
            capture = capture._replace(outputs={})
        if len(data := capture.encode()) > MAX_LIVE_SAMPLE_BYTES:
            raise InputError(f"Packed, it is over {format_limit(MAX_LIVE_SAMPLE_BYTES)}.")
        return data


def copy_input(
    loaded: LoadedVersion,
    inputs: Any,
    reason: str,
    channels: str | None = None,
    other_inputs: Mapping[str, Any] | None = None,
) -> Kept:
    if loaded.deployed_as is None:
        raise InputError(
            f"`keep` is for deployed models, and '{loaded.name}' was loaded from a file. Deploy it."
        )
    if not isinstance(reason, str) or len(reason) > MAX_KEEP_REASON_CHARACTERS:
        raise InputError(f"Give `reason` as text of up to {MAX_KEEP_REASON_CHARACTERS} characters.")
    if channels is not None or _is_frame(loaded, inputs):
        feeds, frame = _from_frame(loaded, inputs, channels, other_inputs)
    elif other_inputs is not None:
        raise InputError("`other_inputs` goes with a frame. Pass tensors together, in one dict.")
    else:
        feeds, frame = _copied(loaded, _by_name(loaded, inputs)), None
    about = About(
        model=loaded.deployed_as[1].name,
        version=loaded.version,
        variant=loaded.variant,
        kind=KEPT,
        reason=reason.encode(errors="replace").decode(),
        time=max(0.0, time.time()),
        has_channel_order=frame is None or bool(feeds),
    )
    if (kept := Kept(loaded, about, feeds, frame)).size > MAX_LIVE_SAMPLE_BYTES:
        raise InputError(
            f"The input takes {kept.size:,} bytes with its tensors, and `keep` takes up to "
            f"{format_limit(MAX_LIVE_SAMPLE_BYTES)}. Keep a smaller frame or batch."
        )
    return kept


def _from_frame(
    loaded: LoadedVersion,
    pixels: Array,
    channels: str | None,
    other_inputs: Mapping[str, Any] | None,
) -> tuple[Tensors, Array]:
    """Return the feeds and the picture. If the order is unknown, the pixels stay as they lie."""
    place_image(pixels, preparation_of(loaded))  # Raises unless it is a picture.
    order = order_of(loaded.name, pixels) if channels is None else channels
    if order is not None:
        given = Frame(pixels, order, other_inputs).prepared_for(loaded)
        return _copied(loaded, given), _as_rgb(pixels, order)
    if len(loaded.interface.inputs) > 1:  # A picture alone would be no sample.
        raise InputError(f"The order of this frame's channels is not known. {_STATE_THE_ORDER}")
    _warn_of_no_order(loaded.name)
    return {}, pixels[..., :3].copy()


@lru_cache(None)
def _warn_of_no_order(model: str) -> None:
    log.warning(
        "A frame is kept for '%s' with no known order of channels, so `edge collect` will set it "
        "apart for you to look at. %s This is logged once.",
        model,
        _STATE_THE_ORDER,
    )


def _by_name(loaded: LoadedVersion, inputs: Any) -> Tensors:
    if isinstance(inputs, Mapping):
        return dict(inputs)
    plain = loaded.interface.plain_inputs
    return {plain[0].name: inputs} if len(plain) == 1 else loaded.inputs.from_array(inputs)


def _copied(loaded: LoadedVersion, given: Tensors) -> Tensors:
    """A step that comes without its state is the first of a sequence."""
    interface = loaded.interface
    if interface.state and not any(each.input in given for each in interface.state):
        with suppress(KeyError, IndexError):  # The check says what is wrong with the inputs.
            arrays = {name: np.asarray(value) for name, value in given.items()}
            given = {**given, **first_state(interface, arrays)}
    return {name: each.copy() for name, each in loaded.inputs.from_mapping(given).items()}


def _is_frame(loaded: LoadedVersion, inputs: Any) -> bool:
    """The tensor of a model that takes images has four axes, so the two cannot be confused."""
    is_pixels = isinstance(inputs, np.ndarray) and inputs.dtype == np.uint8
    takes_images = any(len(spec.shape or ()) == 4 for spec in loaded.interface.inputs)
    return is_pixels and inputs.ndim in (2, 3) and takes_images


def _as_rgb(frame: Array, order: str) -> Array:
    if frame.ndim == 2 or frame.shape[2] == 1:
        return frame.reshape(frame.shape[:2]).copy()
    # Copying as it lies is several times quicker than reversing it.
    return frame.copy()[..., 2::-1] if order == "bgr" else frame.copy()[..., :3]


def _size(tensors: Tensors) -> int:
    return sum(each.nbytes for each in tensors.values())
