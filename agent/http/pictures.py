"""Answers a JPEG or PNG with what `Model.detect` or `Model.classify` finds in it."""

from __future__ import annotations

import io
import threading
import warnings
from contextlib import ExitStack, contextmanager
from typing import Any, Iterator, Sequence

import msgspec
import numpy as np

from agent.http.wire.inference import TooLargeError
from sdk.base.text import one_line, suggest
from sdk.errors import BusyError, EdgeError, InputError, UnavailableError
from sdk.interface import Array
from sdk.limits import (
    MAX_HTTP_DECODED_PIXELS,
    MAX_HTTP_OBJECTS,
    MAX_HTTP_PICTURE_PIXELS,
    MAX_IMAGE_SIDE,
)
from sdk.model import Model
from sdk.processing.results import Detection

_OPTIONS: dict[str, dict[str, type]] = {
    "detect": {"confidence": float, "iou": float},
    "classify": {"top": int},
}
_ROOM_WAIT_SECONDS = 10

# What a client's file makes Pillow remark on does not belong in the agent's log.
warnings.filterwarnings("ignore", module=r"PIL\.")


def read_options(method: str, query: Sequence[tuple[str, str]]) -> dict[str, Any]:
    """Parse the query. The model checks the ranges."""
    known, options = _OPTIONS[method], {}
    for name, text in query:
        if name not in known:
            raise InputError(f"{method} has no option {name[:80]!r}. {suggest(name[:80], known)}")
        if name in options:
            raise InputError(f"The option {name} is given twice. Give it once.")
        try:
            options[name] = known[name](text[:80])
        except ValueError:
            kind = "a whole number" if known[name] is int else "a number, such as 0.5"
            raise InputError(f"The option {name} is {text[:80]!r}. Give {kind}.") from None
    return options


class Pictures:
    """Bounds the pixels that all calls hold together, since a small file can hold very many."""

    def __init__(self) -> None:
        self._room = threading.Condition()
        self._pixels = 0

    def answer(self, model: Model, method: str, body: bytes, options: dict[str, Any]) -> bytes:
        results: list[Any]
        with ExitStack() as held:
            frame = self._decode(body, held)
            if method == "detect":
                results = _describe_all(model.detect(frame, channels="rgb", **options))
            else:
                results = model.classify(frame, channels="rgb", **options)
        return msgspec.json.encode({"version": model.version, "results": results})

    def _decode(self, body: bytes, held: ExitStack) -> Array:
        try:
            from PIL import Image, UnidentifiedImageError

            from sdk.processing.pictures import check_depth, decode_picture
        except ImportError as cause:
            raise UnavailableError(
                "Pictures need Pillow, which the agent lacks. Enrol the device again, or run "
                "`pip install pillow` in the agent's environment."
            ) from cause

        def admit(width: int, height: int) -> None:
            if width * height > MAX_HTTP_PICTURE_PIXELS or max(width, height) > MAX_IMAGE_SIDE:
                raise _too_large()
            held.enter_context(self._holding(width * height))

        try:
            picture = decode_picture(io.BytesIO(body), ("JPEG", "PNG"), admit)
        except (EdgeError, MemoryError):
            raise
        except Image.DecompressionBombError:
            raise _too_large() from None
        except UnidentifiedImageError:
            raise InputError(
                "The body is not a JPEG or PNG file. Send the file's own bytes, with no form "
                "around them, as `curl --data-binary @FILE` does."
            ) from None
        except Exception as cause:
            raise InputError(f"The picture is unreadable: {one_line(cause)}.") from cause
        check_depth([] if picture.peak is None else [("the picture", picture.peak)])
        return picture.pixels

    @contextmanager
    def _holding(self, pixels: int) -> Iterator[None]:
        with self._room:
            most = MAX_HTTP_DECODED_PIXELS - pixels
            if not self._room.wait_for(lambda: self._pixels <= most, _ROOM_WAIT_SECONDS):
                raise BusyError("Other pictures fill the server's memory. Try again.")
            self._pixels += pixels
        try:
            yield
        finally:
            with self._room:
                self._pixels -= pixels
                self._room.notify_all()


def _describe_all(found: list[Detection]) -> list[dict[str, Any]]:
    described, runs = [], 0
    while found:
        each = found.pop(0)  # Its mask is as large as the picture, and goes with it.
        fields = {
            "box": each.box,
            "score": each.score,
            "class_id": each.class_id,
            "name": each.name,
        }
        if each.keypoints is not None:
            fields["keypoints"] = each.keypoints.tolist()
        if each.mask is not None:
            counts = _run_lengths(each.mask)
            if (runs := runs + len(counts)) > MAX_HTTP_OBJECTS:
                raise InputError("The masks are too many and too ragged to send. Raise confidence.")
            fields["mask"] = {"size": each.mask.shape, "counts": counts}
        described.append(fields)
    return described


def _run_lengths(mask: Array) -> list[int]:
    """COCO's uncompressed form: down each column in turn, and beginning with the background."""
    values = mask.ravel(order="F")
    starts = np.flatnonzero(np.diff(values, prepend=False))
    return list(np.diff(starts, prepend=0, append=values.size).tolist())


def _too_large() -> TooLargeError:
    return TooLargeError(
        f"The picture is over {MAX_HTTP_PICTURE_PIXELS:,} pixels, or {MAX_IMAGE_SIDE:,} a side. "
        "Shrink it first."
    )
