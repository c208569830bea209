"""`sdk.pipeline`, which makes one of a model's calls on many frames, and overlaps their steps."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Callable, Generator, Generic, Iterable, Iterator, TypeVar

import numpy as np

from sdk.app.frames import Frame, check_thresholds, check_top
from sdk.base.background.stages import overlapped
from sdk.bundle.manifest import short
from sdk.errors import InputError
from sdk.model import Model

T = TypeVar("T")
_METHODS = (Model.detect, Model.classify, Model.infer_image, Model.infer)


@dataclass(frozen=True, eq=False)
class Result(Generic[T]):
    """One result of `pipeline`.

    `input` is a copy of the frame, and `output` is what the single call returns for it. `version`
    is the one that preprocessed, ran and decoded it.
    """

    input: Any
    output: T
    version: str


def pipeline(
    method: Callable[..., T],
    inputs: Iterable[Any],
    *,
    read_in_thread: bool = True,
    **options: Any,
) -> Generator[Result[T], None, None]:
    """Call a model on each of `inputs`, preprocessing and decoding some while it runs another.

        for result in sdk.pipeline(model.detect, frames, channels="bgr"):
            draw(result.input, result.output)

    `method` is a model's `detect`, `classify`, `infer_image` or `infer`, and `options` are its
    keywords. The results come in order, and an error is raised in its place and ends them. A thread
    reads `inputs`, so that no result waits for a later frame. Pass `read_in_thread=False` if only
    your own thread may read them. Leaving the loop, or `close()`, ends the threads. Raises
    `InputError` for a model with a state.
    """
    calls = _Calls(method, options)
    return overlapped(calls.each_of(inputs), calls.prepare, calls.run, calls.decode, read_in_thread)


class _Calls:
    """A method of `Model`, in three steps. The middle one is the single call's own code."""

    def __init__(self, method: Any, options: dict[str, Any]) -> None:
        if getattr(method, "__func__", None) not in _METHODS:
            raise InputError(
                f"`pipeline` got {method!r}. Give it a loaded model's `detect`, `classify`, "
                '`infer_image` or `infer`, as in `pipeline(model.detect, frames, channels="bgr")`.'
            )
        self._model: Model = method.__self__
        self._name = method.__name__
        bound = inspect.signature(method).bind(None, **_copied(options))
        bound.apply_defaults()
        self._options = bound.kwargs
        if self._name == "detect":
            check_thresholds(self._options["confidence"], self._options["iou"])
        elif self._name == "classify":
            check_top(self._options["top"])
        if self._model._current().interface.state:
            raise InputError(
                f"'{self._model.name}' has a state, so each call needs the answer before it, and "
                "they cannot overlap. Use `model.stream()`."
            )

    def each_of(self, inputs: Iterable[Any]) -> Iterator[Any]:
        shape: tuple[int, ...] = inputs.shape if isinstance(inputs, np.ndarray) else ()
        # Each row of a single frame would pass for a grey picture.
        if self._name != "infer" and len(shape) == 3 and shape[2] in (1, 3, 4):
            raise InputError(f"`inputs` is one frame, of shape {shape}. Pass several, in a list.")
        try:
            return iter(inputs)
        except TypeError as cause:
            raise InputError(
                f"`inputs` is a {type(inputs).__name__}. Pass a list of frames, or a generator "
                "that yields them."
            ) from cause

    def prepare(self, given: Any) -> tuple[Any, Any]:
        own = _copied(given)  # A camera may write its next frame into the same buffer.
        if self._name == "infer":
            return own, own
        decoded_by = None if self._name == "infer_image" else self._name
        frame = Frame(own, self._options["channels"], self._options["other_inputs"], decoded_by)
        if not (loaded := self._model._source.loaded).inherited:
            frame.prepare_early(loaded)
        return own, frame

    def run(self, prepared: tuple[Any, Any]) -> tuple[Any, Any, Any, str]:
        own, call = prepared
        return (own, call, *self._model._call(call))

    def decode(self, ran: tuple[Any, Any, Any, str]) -> Result[Any]:
        own, call, answer, version = ran
        if self._name == "detect":
            answer = call.detections(answer, self._options["confidence"], self._options["iou"])
        elif self._name == "classify":
            answer = call.classes(answer, self._options["top"])
        return Result(own, answer, short(version))


def _copied(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {name: _copied(each) for name, each in value.items()}
    if not isinstance(value, np.ndarray):
        return copy.deepcopy(value)
    if value.ndim == 3 and value.strides[2] < 0:
        # A view such as frame[..., ::-1] is several times quicker to copy as it lies.
        return value[..., ::-1].copy()[..., ::-1]
    return value.copy()
