"""Finds out which backends work here, and which of them a race or a benchmark should list."""

from __future__ import annotations

from contextlib import closing, nullcontext
from functools import partial
from typing import Callable, Collection, ContextManager, Iterable, Iterator, Sequence

from sdk.base.process import Child, ReplaceableChild, again_if_killed
from sdk.base.text import one_line
from sdk.errors import EdgeError
from sdk.hardware.capability import Capability
from sdk.runtimes.backends import Backend, probe

_PROBE_SECONDS = 120


def probe_backends(
    backends: Iterable[Backend],
    spawn: Callable[[], Child] = Child,
    borrow: Callable[[], ContextManager[object]] = nullcontext,
) -> tuple[Capability, ...]:
    """Try each backend once, in a child process that it may crash.

    `borrow` frees an accelerator that only one process can use, for as long as it lasts.
    """
    found = []
    with closing(ReplaceableChild(spawn)) as children:
        for backend in dict.fromkeys(backends):
            names = backend.runtime, backend.provider
            try:
                with borrow() if backend.exclusive else nullcontext():
                    found.append(again_if_killed(partial(_probe_in, children, *names)))
            except EdgeError as error:
                reason = one_line(f"trying it failed: {error}")
                found.append(Capability(*names, False, version="unknown", reason=reason))
    return tuple(found)


def _probe_in(children: ReplaceableChild, runtime: str, provider: str) -> Capability:
    return children.get().call(probe, runtime, provider, timeout=_PROBE_SECONDS)


def backends_to_list(
    backends: Sequence[Backend], capabilities: Sequence[Capability], expected: Collection[object]
) -> Iterator[tuple[Backend, Capability]]:
    """Yield the backends of a variant that get a row, each with what its probe found.

    The first always does. Another does if it is installed, or if its provider is `expected`.
    """
    found = {(each.runtime, each.provider): each for each in capabilities}
    for backend in backends:
        capability = found[backend.runtime, backend.provider]
        is_installed = capability.works or capability.version
        if is_installed or backend is backends[0] or backend.provider in expected:
            yield backend, capability
