"""`Model`, the object that an app calls."""

from __future__ import annotations

import contextlib
import logging
import threading
import time
from collections.abc import Mapping
from time import perf_counter
from typing import Any, overload

from numpy import ndarray

from sdk.app.frames import Channels, Frame, check_thresholds, check_top, preparation_of
from sdk.app.loaded import LoadedVersion
from sdk.app.snapshot import Snapshot
from sdk.app.sources import ReleaseSource
from sdk.app.state.routing import StateRouter
from sdk.app.state.stream import Stream, StreamSource
from sdk.bundle.manifest import short
from sdk.errors import EdgeError, InputError, NoAgentError
from sdk.guard.runner import Unchecked
from sdk.interface import Array, PinnedInput, Preparation, Tensors, TensorSpec
from sdk.processing.boxes import CONFIDENT
from sdk.processing.images import Placement, place_image
from sdk.processing.results import Classification, Detection

log = logging.getLogger("edgeship")
# How long a shared call waits for an agent that is restarting.
_AGENT_SECONDS = 10


class Model:
    """A model that `sdk.load` has loaded. You can call it from many threads, and after `fork`."""

    def __init__(self, source: ReleaseSource, router: StateRouter | None = None) -> None:
        self._source = source
        self._router = router or StateRouter()
        self._counting = threading.RLock()
        self._unchecked_calls = 0

    @overload
    def infer(self, inputs: Mapping[str, Any]) -> Tensors: ...

    @overload
    def infer(self, inputs: Array) -> Any: ...

    def infer(self, inputs: Any) -> Any:
        """Run the model on one array, or on a dict of arrays by input name.

        A dict gives a dict of outputs. One array gives the output array, or a dict if the model has
        several outputs. The returned arrays are yours to keep or change. Raises `InputError` for a
        wrong name, type or shape. A call that brings an earlier version's state is answered by that
        version.
        """
        return self._call(inputs)[0]

    def infer_with_version(self, inputs: Any) -> tuple[Any, str]:
        """Run the model as `infer` does, and also return the version that answered.

        Reading `version` after a call is not the same, because an update may come in between.
        """
        answer, version = self._call(inputs)
        return answer, short(version)

    def infer_image(
        self,
        frame: Array,
        *,
        channels: Channels,
        other_inputs: Mapping[str, Any] | None = None,
    ) -> Any:
        """Preprocess a frame of any size as the samples were preprocessed, and run the model.

        `frame` holds uint8 pixels as (height, width, 3), and `channels` is their order. OpenCV
        gives "bgr". Pass the model's further inputs, if it has any, in `other_inputs`. The result
        is that of `infer` with one array. Raises `InputError` if the model records no
        preprocessing.
        """
        return self._call(Frame(frame, channels, other_inputs))[0]

    def detect(
        self,
        frame: Array,
        *,
        channels: Channels,
        confidence: float = CONFIDENT,
        iou: float | None = None,
        other_inputs: Mapping[str, Any] | None = None,
    ) -> list[Detection]:
        """Return the objects in a frame whose score is at least `confidence`, best first.

        The frame is given as to `infer_image`. A box is dropped if it overlaps a better one of its
        class by more than `iou`, as intersection over union. By default that is 0.5, and a model
        that chooses its own boxes, such as DETR or an SSD, keeps them all. Raises `InputError` if
        the layout of the model's outputs is not known.
        """
        check_thresholds(confidence, iou)
        call = Frame(frame, channels, other_inputs, "detect")
        return call.detections(self._call(call)[0], confidence, iou)

    def classify(
        self,
        frame: Array,
        *,
        channels: Channels,
        top: int | None = 5,
        other_inputs: Mapping[str, Any] | None = None,
    ) -> list[Classification]:
        """Return the `top` classes of a frame, best first, or all of them with `top=None`.

        The frame is given as to `infer_image`. The scores are probabilities, even if the model
        gives logits. Raises `InputError` if the layout of the model's outputs is not known.
        """
        check_top(top)
        call = Frame(frame, channels, other_inputs, "classify")
        return call.classes(self._call(call)[0], top)

    def keep(
        self,
        inputs: Any,
        *,
        reason: str = "",
        channels: Channels | None = None,
        other_inputs: Mapping[str, Any] | None = None,
    ) -> bool:
        """Keep an input on this device with the model's answer, for `edge collect`.

        `inputs` is a frame, as for `infer_image`, or what `infer` takes. Without `channels`, a
        frame has the order that you gave for that array, or else the only one that you have given
        this model. If there is none, `edge collect` sets the frame apart. The input is copied, and
        a thread writes it, for which an ending app waits. Returns False if too many inputs are
        waiting for that. Every input that is lost is logged as an error.
        """
        from sdk.app.keeping.keeper import keeper  # Apps that keep nothing start sooner.
        from sdk.app.keeping.kept import copy_input

        loaded = self._after_fork() if self._source.loaded.inherited else self._source.loaded
        return keeper.add(copy_input(loaded, inputs, reason, channels, other_inputs))

    def placement(self, frame: Array) -> Placement:
        """Return the scale and padding that `infer_image` gives a frame of this size."""
        return place_image(frame, preparation_of(self._current()))

    def stream(self, *, start: Mapping[str, Any] | None = None) -> Stream:
        """Open a sequence of calls that owns the model's state, and keeps this version.

            with model.stream() as stream:
                probability = stream.infer(chunk)

        The state starts as zeros, or as the arrays in `start`, by the names of its inputs. Streams
        share it neither with each other nor with `infer`.
        """
        source = StreamSource(self._source)
        return Stream(source, lambda feeds: self._call(feeds, stream=source)[0], start)

    def snapshot(self) -> Snapshot[Model]:
        """Hold one version of every model and side file of the release, for a `with` block.

        It loads nothing, so take one for each frame from a model that you have loaded once.
        """
        return Snapshot(self._source, Model)

    def _current(self) -> LoadedVersion:
        self._catch_up()
        return self._source.loaded

    def _catch_up(self) -> None:
        """Load the version that the next call gets, so that a forked child's class names match."""
        with contextlib.suppress(EdgeError, OSError):  # The next call reports the error.
            if self._source.release.inherited and self._source.is_behind():
                self._counting = threading.RLock()
                self._source.in_this_process()

    def _after_fork(self, stream: StreamSource | None = None) -> LoadedVersion:
        self._counting = threading.RLock()  # A thread of the parent may have held it.
        return (stream or self._source).after_fork()

    def _call(
        self, inputs: Any, wait_for_agent: bool = True, stream: StreamSource | None = None
    ) -> tuple[Any, str]:
        loaded = (stream or self._source).loaded
        if loaded.inherited:
            loaded = self._after_fork(stream)
        is_routed = loaded.interface.state and stream is None
        named = type(inputs) is not ndarray and isinstance(inputs, Mapping)
        meter, feeds = loaded.meter, None
        try:
            check = loaded.inputs
            if type(inputs) is Frame:
                # The frame is preprocessed here, so that the same version preprocesses and runs it.
                feeds = check.from_mapping(inputs.prepared_for(loaded))
            else:
                feeds = check.from_mapping(inputs) if named else check.from_array(inputs)
            if is_routed:
                loaded = self._router.choose(loaded, feeds)
                meter = loaded.meter
            began = perf_counter()
            outputs = loaded.run(feeds)
        except NoAgentError:
            if not wait_for_agent:
                raise
            return self._call_once_the_agent_is_back(inputs, stream)
        except EdgeError as error:
            if meter is not None:
                meter.failed(error, None if isinstance(error, InputError) else feeds)
            raise
        if type(outputs) is Unchecked:
            outputs = self._count_unchecked(loaded, feeds, outputs)
        elif meter is not None:
            meter.answered(began, feeds, outputs)
        if is_routed:
            self._router.answered(loaded, outputs)
        answer = outputs if named or loaded.only_output is None else outputs[loaded.only_output]
        return answer, loaded.version

    def _count_unchecked(
        self, loaded: LoadedVersion, feeds: Tensors, outputs: Unchecked
    ) -> Tensors:
        with self._counting:
            self._unchecked_calls += 1
        if loaded.meter is not None:
            loaded.meter.fell_back(feeds, outputs)
        if not loaded.warned_of_unchecked:
            loaded.warned_of_unchecked = True
            how = "without its float fallback" if outputs.unguarded else "with its float fallback"
            log.warning(
                "'%s' answered a call %s: %s. If such inputs are common, add some to --samples. "
                "This is logged once.",
                loaded.name,
                how,
                outputs.reason,
            )
        return dict(outputs)

    def _call_once_the_agent_is_back(
        self, inputs: Any, stream: StreamSource | None
    ) -> tuple[Any, str]:
        deadline = time.monotonic() + _AGENT_SECONDS
        self._source.refresh_soon()
        while time.monotonic() < deadline:
            time.sleep(0.05)
            with contextlib.suppress(NoAgentError):
                return self._call(inputs, wait_for_agent=False, stream=stream)
        return self._call(inputs, wait_for_agent=False, stream=stream)

    @property
    def name(self) -> str:
        """The model's name."""
        return self._source.name

    @property
    def version(self) -> str:
        """The version's first eight digits, as `edge deploy` and `edge status` show them."""
        self._catch_up()
        return short(self._source.release.version)

    @property
    def inputs(self) -> tuple[TensorSpec, ...]:
        """The name, type and shape of each input."""
        return self._current().interface.inputs

    @property
    def pinned(self) -> tuple[PinnedInput, ...]:
        """The inputs that `--set` made constants. A call may leave them out, or pass that value."""
        return self._current().interface.pinned

    @property
    def outputs(self) -> tuple[TensorSpec, ...]:
        """The name, type and shape of each output."""
        return self._current().interface.outputs

    @property
    def metadata(self) -> dict[str, str]:
        """The model file's own metadata, and what `--meta` added."""
        return dict(self._current().metadata)

    @property
    def class_names(self) -> tuple[str, ...]:
        """The name of each class by its index. It is empty if the model records none."""
        return self._current().interface.class_names

    @property
    def preparation(self) -> Preparation | None:
        """The preprocessing that `infer_image` applies, or None if the model records none."""
        return self._current().interface.preparation

    @property
    def variant(self) -> str | None:
        """The variant that answers, such as "onnx-int8", or None for a plain model file."""
        return self._current().variant

    @property
    def provider(self) -> str:
        """The provider that runs the model, such as "cpu", "cuda", "tensorrt" or "edgetpu"."""
        return self._current().runner_config.provider

    @property
    def shared(self) -> bool:
        """Whether the agent runs the model, rather than this process."""
        return self._current().shared

    @property
    def fallback(self) -> str | None:
        """Why this process does not run the race's winner as deployed, or None if it does."""
        loaded = self._current()
        return " ".join(filter(None, (loaded.fallback, loaded.guard_fault))) or None

    @property
    def unchecked_calls(self) -> int:
        """How many calls to this object had inputs outside the variant's checked range."""
        return self._unchecked_calls

    def __repr__(self) -> str:
        if len(members := self._source.release.members) > 1 and "/" not in self.name:
            return f"<Model {self.name} {self.version}, a release of {', '.join(members)}>"
        where = f"{self.provider}, shared" if self.shared else self.provider
        return f"<Model {self.name} {self.version} {self.variant or 'file'} on {where}>"
