"""Runs every check of every variant on each working backend, in child processes."""

from __future__ import annotations

import time
from contextlib import closing, contextmanager, nullcontext
from pathlib import Path
from typing import Any, Callable, ContextManager, Iterable, Iterator, Mapping

from sdk.base.process import Child, ReplaceableChild
from sdk.base.progress import Progress, ignore_progress
from sdk.base.text import one_line
from sdk.checks.results import CheckResult, CheckState
from sdk.errors import BusyError, EdgeError, UnavailableError
from sdk.hardware.capability import Capability
from sdk.limits import MAX_HARDWARE_CHECK_SECONDS
from sdk.runtimes.backends import Backend, find_backend
from sdk.runtimes.runner import RunnerConfig

# Named as text, because the agent's main process must not import numpy.
_SUITE = "sdk.checks.runner_checks"
# The checks are `assert` statements, which an optimising Python would drop.
_ENVIRONMENT = {"PYTHONOPTIMIZE": ""}
# A runtime may refuse these on a processor that lacks the instructions.
_OPTIONAL_PRECISIONS = ("fp16", "bf16")
_ALL = "all"


class CheckSeries:
    def __init__(
        self,
        folder: Path,
        compiled: Mapping[str, bytes],
        say: Progress = ignore_progress,
        spawn: Callable[[Mapping[str, str]], Child] = Child,
        borrow: Callable[[], ContextManager[object]] = nullcontext,
    ) -> None:
        """`borrow` frees an accelerator that only one process can use, for as long as it lasts."""
        self._folder = folder
        self._compiled = compiled
        self._say = say
        self._borrow = borrow
        self._children = ReplaceableChild(lambda: spawn(_ENVIRONMENT))
        self._deadline = 0.0

    def run(self, capabilities: Iterable[Capability]) -> Iterator[CheckResult]:
        for backend in (find_backend(c.runtime, c.provider) for c in capabilities if c.works):
            self._deadline = time.monotonic() + backend.load_limit
            with closing(self._children):
                for variant in backend.variants or ("torchscript",):
                    for check, state, reason in self._check_variant(backend, variant):
                        names = backend.runtime, backend.provider, variant, check
                        yield CheckResult(*names, state, reason and one_line(reason))

    def _check_variant(
        self, backend: Backend, variant: str
    ) -> Iterator[tuple[str, str, str | None]]:
        self._say(f"checking {variant} with {backend.runtime} on {backend.provider}")
        folder = self._folder / f"{backend.runtime}-{backend.provider}-{variant}"
        try:
            config, checks = self._call(
                backend, "prepare", backend, variant, folder, self._compiled
            )
        except EdgeError as error:
            is_absent = isinstance(error, UnavailableError)
            yield _ALL, CheckState.SKIPPED if is_absent else CheckState.FAILED, str(error)
            return
        for check in checks:
            try:
                with self._holding(backend):
                    self._call(backend, check, config)
            except EdgeError as error:
                if check == checks[0] and _cannot_be_tried(backend, config, error):
                    yield _ALL, CheckState.SKIPPED, str(error)
                    return
                self._children.close()  # The failure may have spoilt the process, or its GPU.
                is_busy = isinstance(error, BusyError)
                yield check, CheckState.SKIPPED if is_busy else CheckState.FAILED, str(error)
            else:
                yield check, CheckState.PASSED, None

    def _call(self, backend: Backend, function: str, *arguments: object) -> Any:
        left = round(self._deadline - time.monotonic())
        if left <= 0:
            raise EdgeError(f"The checks of this backend took over {backend.load_limit:g} s.")
        limit = left if backend.builds_engine else min(left, MAX_HARDWARE_CHECK_SECONDS)
        return self._children.get().call(f"{_SUITE}:{function}", *arguments, timeout=limit)

    @contextmanager
    def _holding(self, backend: Backend) -> Iterator[None]:
        """Hold an exclusive accelerator for one check only, since apps wait for it meanwhile."""
        if backend.exclusive:
            with self._borrow(), closing(self._children):
                yield
        else:
            yield


def _cannot_be_tried(backend: Backend, config: RunnerConfig, error: EdgeError) -> bool:
    is_optional = backend.threaded and config.precision in _OPTIONAL_PRECISIONS
    return isinstance(error, BusyError) or (is_optional and isinstance(error, UnavailableError))
