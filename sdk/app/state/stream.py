"""A sequence of calls that owns a model's state, and keeps one version."""

from __future__ import annotations

import logging
import os
import threading
from collections.abc import Mapping
from typing import Any, Callable, overload

from sdk.app.inputs import InputChecker
from sdk.app.loaded import LoadedVersion, VersionSource
from sdk.bundle.manifest import short
from sdk.errors import InputError, StateLostError
from sdk.interface import Array, Tensors, TensorSpec
from sdk.runtimes.state import first_state, next_state

log = logging.getLogger("edgeship")


class StreamSource(VersionSource):
    """Holds the version that `origin` has now, whatever is deployed later."""

    def __init__(self, origin: VersionSource) -> None:
        self._origin = origin
        self._held = origin.after_fork() if origin.loaded.inherited else origin.loaded
        # For a file that keeps its state inside the runtime, a copy that is this stream's alone.
        self._own = self._held.for_one_stream()
        self._has_told = False

    @property
    def loaded(self) -> LoadedVersion:  # type: ignore[override]
        latest = self._latest()
        return self._own or latest

    def for_keeping(self) -> LoadedVersion:
        """Never the stream's own copy, whose state another run would move on."""
        return self._in_this_process()

    def forget(self) -> None:
        if self._own is not None:
            self._own = self._in_this_process().for_one_stream()

    def after_fork(self) -> LoadedVersion:
        return self._load_again()

    def _latest(self) -> LoadedVersion:
        """Follow the version to another variant, or into or out of the agent."""
        current = self._origin.loaded
        if current.version == self._held.version:
            self._held = current
        elif not self._has_told:
            self._has_told = True
            log.warning(
                "'%s' %s is deployed, but a stream stays on %s until it closes. Open a new one at "
                "a good moment.",
                current.name,
                short(current.version),
                short(self._held.version),
            )
        return self._held

    def _load_again(self) -> LoadedVersion:
        if self._own is not None:
            raise StateLostError(
                f"The state of '{self._own.name}' stayed in the parent process. Call `reset`."
            )
        return self._in_this_process()

    def _in_this_process(self) -> LoadedVersion:
        if self._latest().inherited:
            self._origin.after_fork()
        if (loaded := self._latest()).inherited:
            raise StateLostError(
                f"This stream's version of '{loaded.name}', {short(loaded.version)}, stayed in the "
                "parent process. Open a new stream."
            )
        return loaded


class Stream:
    """A sequence of calls, which `Model.stream` opens. It owns the state that links them.

    It keeps its version until it is closed. Calls from several threads take turns.
    """

    def __init__(
        self,
        source: StreamSource,
        run: Callable[[Tensors], Tensors],
        start: Mapping[str, Any] | None = None,
    ) -> None:
        loaded = source.loaded
        self._open: tuple[StreamSource, Callable[[Tensors], Tensors]] | None = (source, run)
        self._name, self._version, self._interface = loaded.name, loaded.version, loaded.interface
        self._check = InputChecker(loaded.name, self.inputs, loaded.interface.pinned)
        self._answered = [spec.name for spec in self.outputs]
        self._shows_state = bool(loaded.interface.state) and not loaded.interface.hidden_outputs
        self._start = _checked_start(loaded, {} if start is None else start)
        self._state: Tensors | None = None
        # The state that the last step began with.
        self._before: Tensors | None = None
        self._turns: dict[int, threading.RLock] = {}

    @property
    def _turn(self) -> threading.RLock:
        """Each process has its own lock, since a fork may come while another thread holds it."""
        return self._turns.setdefault(os.getpid(), threading.RLock())

    @overload
    def infer(self, inputs: Mapping[str, Any]) -> Tensors: ...

    @overload
    def infer(self, inputs: Array) -> Any: ...

    def infer(self, inputs: Any) -> Any:
        """Run the next step as `Model.infer` does, with inputs and outputs that lack the state.

        A call that fails leaves the state as it was. Raises `StateLostError` if a TFLite file's
        own variables are gone, as they are when the agent that ran it has ended.
        """
        named = isinstance(inputs, Mapping)
        with self._turn:
            _, run = self._parts()
            feeds = self._checked(inputs) if named else self._check.from_array(inputs)
            state = self._state_for(feeds)
            outputs = run({**feeds, **state})
            self._before, self._state = state, next_state(self._interface.state, outputs)
        if self._shows_state:  # The app may change the arrays that it gets.
            outputs = {name: values.copy() for name, values in outputs.items()}
        if named or len(self._answered) > 1:
            return {name: outputs[name] for name in self._answered}
        return outputs[self._answered[0]]

    def keep(self, inputs: Any, *, reason: str = "") -> bool:
        """Keep the last step's `inputs` with the state that it began with, as `Model.keep` does."""
        from sdk.app.keeping.keeper import keeper  # Apps that keep nothing start sooner.
        from sdk.app.keeping.kept import copy_input

        named = isinstance(inputs, Mapping)
        with self._turn:
            loaded = self._parts()[0].for_keeping()
            feeds = self._checked(inputs) if named else self._check.from_array(inputs)
            state = self._before or self._state_for(feeds)
            return keeper.add(copy_input(loaded, {**feeds, **state}, reason))

    def reset(self) -> None:
        """Forget the state, so that the next call starts a new sequence on the same version."""
        with self._turn:
            self._parts()[0].forget()
            self._before = self._state = None

    def close(self) -> None:
        """Let go of the state and the version. Leaving a `with` block does this."""
        with self._turn:
            self._open = self._before = self._state = None

    def __enter__(self) -> Stream:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @property
    def version(self) -> str:
        """The first eight digits of the version that answers every call."""
        return short(self._version)

    @property
    def inputs(self) -> tuple[TensorSpec, ...]:
        """The inputs that `infer` takes, which are the model's without its state."""
        return self._interface.plain_inputs

    @property
    def outputs(self) -> tuple[TensorSpec, ...]:
        """The outputs that `infer` gives, which are the model's without its state."""
        return self._interface.plain_outputs

    def _parts(self) -> tuple[StreamSource, Callable[[Tensors], Tensors]]:
        if self._open is None:
            raise InputError(f"This stream of '{self._name}' is closed. Open another.")
        return self._open

    def _checked(self, inputs: Mapping[str, Any]) -> Tensors:
        for each in self._interface.state:
            if each.input in inputs:
                raise InputError(f"The stream feeds the state '{each.input}' itself. Leave it out.")
        return self._check.from_mapping(inputs)

    def _state_for(self, feeds: Tensors) -> Tensors:
        state = self._state or {**first_state(self._interface, feeds), **self._start}
        for each in self._interface.state:
            for axis, name, its_axis in each.follows:
                began, now = state[each.input].shape[axis], feeds[name].shape[its_axis]
                if began != now:
                    fix = "give a `start` of that size" if self._start else "call `reset` first"
                    raise InputError(
                        f"Axis {its_axis} of '{name}' has size {now}, and this stream's state was "
                        f"made for {began}. Keep the size, or {fix}."
                    )
        return state

    def __repr__(self) -> str:
        return f"<Stream of {self._name} {self.version}{'' if self._open else ', closed'}>"


def _checked_start(loaded: LoadedVersion, start: Mapping[str, Any]) -> Tensors:
    fed = [each.input for each in loaded.interface.state]
    if not isinstance(start, Mapping) or not all(name in fed for name in start):
        known = f"The state of '{loaded.name}' is {fed}" if fed else f"'{loaded.name}' records none"
        raise InputError(f"`start` takes a dict of arrays by the name of a state's input. {known}.")
    specs = [spec for spec in loaded.interface.inputs if spec.name in start]
    checked = InputChecker(loaded.name, specs).from_mapping(start)
    return {name: values.copy() for name, values in checked.items()}
