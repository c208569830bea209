"""Finds out which runtimes and accelerators really work, by trying each in a child process."""

from __future__ import annotations

import contextlib
import hashlib
import sys
import time
from pathlib import Path
from typing import Iterable, Sequence

from agent.job import Job
from sdk.base.backoff import Backoff
from sdk.bench.probing import probe_backends
from sdk.bundle.manifest import Manifest
from sdk.hardware.capability import Capability
from sdk.hardware.cpus import allowed_cpus
from sdk.protocol.features import features_used
from sdk.runtimes.backends import BACKENDS, Backend, find_backend
from sdk.runtimes.compile_cache import processor

_FIRST_RETRY_SECONDS, _LONGEST_RETRY_SECONDS = 30.0, 3600.0
_RACING = tuple(backend for backend in BACKENDS if backend.variants)


class Probe:
    def __init__(self) -> None:
        self.capabilities: tuple[Capability, ...] = ()
        self._stamp: object = None
        self._retry_at = float("inf")
        self._backoff = Backoff(_FIRST_RETRY_SECONDS, _LONGEST_RETRY_SECONDS)

    def is_stale(self) -> bool:
        return time.monotonic() >= self._retry_at or self._stamp != _environment_stamp()

    def forget(self) -> None:
        self._stamp = None

    def retry_failed(self) -> None:
        """Probe again if an installed backend did not work, since someone may have fixed it."""
        self._retry_at = 0.0 if self._has_failures() else float("inf")

    def current(self, job: Job) -> tuple[Capability, ...]:
        if self.is_stale() or any(each.busy for each in self.capabilities):
            stamp = _environment_stamp()
            self.capabilities, self._stamp = probe_all(job), stamp
            # A driver may come up after the agent does.
            now = time.monotonic()
            seconds = self._backoff.begin(now)
            self._retry_at = now + seconds if self._has_failures() else float("inf")
        return self.capabilities

    def _has_failures(self) -> bool:
        return any(each.version and not each.works for each in self.capabilities)


def probe_all(job: Job, backends: Iterable[Backend] = _RACING) -> tuple[Capability, ...]:
    job.say("trying the runtimes")
    found = probe_backends(backends, job.spawn, job.accelerator_lent)
    job.check()  # A child that was ended on purpose has not failed.
    return found


def fingerprint(capabilities: Sequence[Capability]) -> str:
    """Hash the working backends and the processor. A new hash calls for a new race."""
    working = [
        (each.runtime, each.provider, each.version)
        + ((each.hardware,) if find_backend(each.runtime, each.provider).hardware_matters else ())
        for each in capabilities
        if each.works
    ]
    return hashlib.sha256(repr((working, allowed_cpus(), processor())).encode()).hexdigest()[:16]


def race_stamp(runtimes: str, manifest: Manifest) -> str:
    """Add the version's features to a `fingerprint`, so that an upgraded agent races again."""
    return "+".join((runtimes, *features_used(manifest)))


def _environment_stamp() -> list[int]:
    """Return a stamp that changes when a package is installed or an accelerator is plugged in."""
    places = [*map(Path, filter(None, sys.path)), Path("/etc/ld.so.cache"), Path("/dev/apex_0")]
    stamp = []
    for place in (*places, *sorted(Path("/dev/bus/usb").glob("*"))):
        with contextlib.suppress(OSError):
            stamp.append(place.stat().st_mtime_ns)
    return stamp
