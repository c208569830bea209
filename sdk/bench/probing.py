"""Finds out which backends work here, and which of them a race or a benchmark should list."""

from __future__ import annotations

from typing import Collection, Iterator, Sequence

from sdk.hardware.capability import Capability
from sdk.runtimes.backends import Backend


def backends_to_list(
    backends: Sequence[Backend], capabilities: Sequence[Capability], expected: Collection[object]
) -> Iterator[tuple[Backend, Capability]]:
    """Those of a variant's backends that get a row, each with what its probe found.

    The first always does. Another does if it is installed, or if its provider is `expected`.
    """
    found = {(each.runtime, each.provider): each for each in capabilities}
    for backend in backends:
        capability = found[backend.runtime, backend.provider]
        is_installed = capability.works or capability.version
        if is_installed or backend is backends[0] or backend.provider in expected:
            yield backend, capability
