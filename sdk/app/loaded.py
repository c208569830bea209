"""Holds one loaded version of a model, and keeps it safe across `fork`."""

from __future__ import annotations

import copy
import os
import threading
import weakref
from abc import ABC, abstractmethod
from typing import Callable, Mapping, Sequence

from sdk.app.inputs import InputChecker
from sdk.app.metering.crash_note import named_after
from sdk.app.metering.meter import Meter
from sdk.bundle.guard import Fallback
from sdk.guard.runner import GuardedRunner
from sdk.interface import Interface, Tensors
from sdk.ipc.client import SharedRunner
from sdk.ipc.messages import Subject
from sdk.runtimes.backends import open_runner
from sdk.runtimes.forking import leak
from sdk.runtimes.runner import Runner, RunnerConfig
from sdk.store.reader import Store

# Held while a runtime loads a model, so that no child is forked with its locks taken.
loading = threading.RLock()
_alive: weakref.WeakSet[LoadedVersion] = weakref.WeakSet()
_alive_at_fork: list[LoadedVersion] = []


class LoadedVersion:
    """A loaded model. It is freed when its last call returns, which makes a hot swap safe."""

    def __init__(
        self,
        *,
        name: str,
        version: str,
        variant: str | None,
        config: RunnerConfig,
        runner: Runner,
        interface: Interface,
        metadata: Mapping[str, str],
        fallback: str | None = None,
        float_fallback: Fallback | None = None,
        provisional: bool = False,
        cleanups: Sequence[Callable[[], None]] = (),
        meter: Meter | None = None,
        deployed_as: tuple[Store, Subject] | None = None,
    ) -> None:
        self._cleanups = (runner.close, *cleanups, *([meter.close] if meter else []))
        # What a copy keeps alive, because it shares their runner, meter or hold on the store.
        self._owners: tuple[object, ...] = ()
        self.name = name
        self.version = version
        self.variant = variant
        self.runner_config = config
        self.runner = runner
        self.interface = interface
        self.metadata = metadata
        self.fallback = fallback
        self.float_fallback = float_fallback
        self.warned_of_unchecked = False
        # True if the cause of `fallback` may be temporary, so that loading is tried again.
        self.provisional = provisional
        self.shared = isinstance(runner, SharedRunner)
        self.meter = meter
        # None for a model that was loaded from a file.
        self.deployed_as = deployed_as
        self.run: Callable[[Tensors], Tensors] = runner.run
        if meter is not None:
            self.run = named_after(meter.subject, meter.sampler.around(runner.run, variant))
        # True in a forked child, where the runner's threads are gone.
        self.inherited = False
        self.rolled_back = False
        self.inputs = InputChecker(name, interface.inputs, interface.pinned)
        self.only_output = interface.outputs[0].name if len(interface.outputs) == 1 else None
        with loading:
            _alive.add(self)

    @property
    def guard_fault(self) -> str | None:
        return self.runner.fault if isinstance(self.runner, GuardedRunner) else None

    def finish_loading(self) -> None:
        """Load now what would load in the background."""
        if isinstance(self.runner, GuardedRunner):
            self.runner.refresh()

    def for_one_stream(self) -> LoadedVersion | None:
        """Return a copy with a runner of its own, if the runtime holds the model's state."""
        with loading:
            if (runner := self.runner.remembering()) is None:
                return None
            own = self._copy()
            own._cleanups, own.runner = (runner.close,), runner
            # No call is sampled, since its inputs alone would give another answer.
            own.run = lambda feeds: runner.run(feeds)
            if self.meter is not None:
                own.run = named_after(self.meter.subject, own.run)
        return own

    def in_release(self, version: str, owner: object) -> LoadedVersion:
        """Return a copy that answers as a release's `version`, and keeps `owner` alive."""
        own = self._copy(owner)
        own.version = version
        if self.meter is not None:
            self.meter.release = version
        return own

    def _copy(self, *owners: object) -> LoadedVersion:
        with loading:
            own = copy.copy(self)
            own._owners, own._cleanups = (self, *owners), ()
            _alive.add(own)
        return own

    def __del__(self) -> None:
        for cleanup in self._cleanups:
            cleanup()


class VersionSource(ABC):
    loaded: LoadedVersion

    @abstractmethod
    def after_fork(self) -> LoadedVersion:
        """Load again in a forked child, once, whichever thread comes first."""


def open_here(config: RunnerConfig) -> Runner:
    with loading:
        return open_runner(config)


def _before_fork() -> None:
    loading.acquire()
    _alive_at_fork.extend(_alive)


def _after_fork_in_parent() -> None:
    _alive_at_fork.clear()
    loading.release()


def _after_fork_in_child() -> None:
    for loaded in _alive_at_fork:
        loaded.inherited = True
        runner = loaded.runner
        last = runner.fallback if isinstance(runner, GuardedRunner) else runner
        if isinstance(last, SharedRunner):  # Its connections are the parent's.
            last.close()
        # Freeing an inherited session waits for ever on threads that the child lacks.
        leak(loaded)
    _after_fork_in_parent()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork,
        after_in_parent=_after_fork_in_parent,
        after_in_child=_after_fork_in_child,
    )
