"""The guard: a lossy variant answers the calls in its checked range, and its fallback the rest."""

from __future__ import annotations

import contextlib
import logging
import threading
import time
from typing import Callable, Dict, Sequence

from sdk.base.background.watcher import watch
from sdk.bundle.guard import Guard
from sdk.errors import BusyError, EdgeError, InputError
from sdk.guard.checked_range import RangeCheck
from sdk.interface import Array, Tensors
from sdk.runtimes.runner import Runner

log = logging.getLogger("edgeship")
_WAIT_SECONDS, _RETRY_SECONDS = 60, 30
_REFUSED = "the faster variant cannot take the input's size or values"


class Unchecked(Dict[str, Array]):
    """The outputs of a call outside the checked range. The reason holds no input value."""

    def __init__(self, outputs: Tensors, reason: str, unguarded: bool = False) -> None:
        super().__init__(outputs)
        self.reason = reason
        # True if no fallback could run, so that the lossy variant gave these outputs.
        self.unguarded = unguarded


class GuardedRunner(Runner):
    """Guards a lossy runner. The watcher's thread tries the fallback's `loaders`, best first."""

    def __init__(
        self, lossy: Runner, guard: Guard, loaders: Sequence[Callable[[], Runner]]
    ) -> None:
        self.inputs, self.outputs = lossy.inputs, lossy.outputs
        self.slow_start = lossy.slow_start
        self.fallback: Runner | None = None
        # Why there is no fallback, once all loaders have failed.
        self.fault: str | None = None
        self._lossy = lossy
        self._outside = RangeCheck(guard.ranges).outside
        self._loaders = loaders
        self._loading = threading.RLock()  # A signal handler may call the model too.
        self._open = [lossy]
        self._try_at = 0.0
        self._closed = False
        watch(self)

    def run(self, feeds: Tensors) -> Tensors:
        reason = self._outside(feeds)
        if reason is None:
            try:
                return self._lossy.run(feeds)
            except InputError:  # An engine may be built for fewer sizes than were checked.
                reason = _REFUSED
        if self.fallback is None and self.fault is None:
            self._load_fallback()
        if self.fallback is None:
            return Unchecked(self._lossy.run(feeds), reason, unguarded=True)
        return Unchecked(self.fallback.run(feeds), reason)

    def refresh(self) -> None:
        """Load the fallback before a call needs it, and try again now and then if that fails."""
        if self._is_due():
            self._load_fallback()

    def close(self) -> None:
        self._closed = True
        with contextlib.suppress(IndexError):
            while True:
                self._open.pop().close()

    def _is_due(self) -> bool:
        return self.fallback is None and not self._closed and time.monotonic() >= self._try_at

    def _load_fallback(self) -> None:
        if not self._loading.acquire(timeout=_WAIT_SECONDS):
            raise BusyError(f"The fallback has not loaded within {_WAIT_SECONDS} s. Try again.")
        try:
            if self._is_due():
                self._try_each_loader()
        finally:
            self._loading.release()
            if self._closed:  # The version was let go meanwhile.
                self.close()

    def _try_each_loader(self) -> None:
        faults = []
        for load in self._loaders:
            try:
                self.fallback = load()
            except (EdgeError, OSError) as error:
                faults.append(str(error))
            else:
                self._open.append(self.fallback)
                self.fault = None
                return
        fault = (
            "The float fallback cannot run, so answers outside the checked range may be wrong. "
            + " ".join(dict.fromkeys(faults))
        )
        if fault != self.fault and not self._closed:
            log.warning("%s", fault)
        self.fault, self._try_at = fault, time.monotonic() + _RETRY_SECONDS
