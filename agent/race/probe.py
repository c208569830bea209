"""Finds out which runtimes and accelerators really work, by trying each in a child process."""

from __future__ import annotations

import contextlib
import hashlib
import sys
import time
from pathlib import Path
from typing import Iterable, Sequence

from agent.job import Job
from sdk.bench.probing import probe_backends
from sdk.bundle.manifest import Manifest
from sdk.hardware.capability import Capability
from sdk.hardware.cpus import allowed_cpus
from sdk.protocol.features import features_used
from sdk.runtimes.backends import BACKENDS, Backend, find_backend
from sdk.runtimes.compile_cache import processor

_FIRST_DOUBT_SECONDS, _LAST_DOUBT_SECONDS = 30.0, 3600.0
_RACING = tuple(backend for backend in BACKENDS if backend.variants)


class Probe:
    def __init__(self) -> None:
        self.capabilities: tuple[Capability, ...] = ()
        self._stamp: object = None
        self._doubt_at = float("inf")
        self._doubt_seconds = _FIRST_DOUBT_SECONDS

    def is_stale(self) -> bool:
        return time.monotonic() >= self._doubt_at or self._stamp != _environment_stamp()

    def forget(self) -> None:
        self._stamp = None

    def doubt(self) -> None:
        """Try again whatever is installed and did not work: someone may have mended it."""
        self._doubt_at = 0.0 if self._has_failures() else float("inf")

    def current(self, job: Job) -> tuple[Capability, ...]:
        if self.is_stale() or any(each.busy for each in self.capabilities):
            stamp = _environment_stamp()
            self.capabilities, self._stamp = probe_all(job), stamp
            # A driver may come up after the agent does.
            wait = self._doubt_seconds if self._has_failures() else float("inf")
            self._doubt_at = time.monotonic() + wait
            self._doubt_seconds = min(2 * self._doubt_seconds, _LAST_DOUBT_SECONDS)
        return self.capabilities

    def _has_failures(self) -> bool:
        return any(each.version and not each.works for each in self.capabilities)


def probe_all(job: Job, backends: Iterable[Backend] = _RACING) -> tuple[Capability, ...]:
    job.say("trying the runtimes")
    found = probe_backends(backends, job.spawn, job.accelerator_lent)
    job.check()  # A child that was ended on purpose has not failed.
    return found


def fingerprint(capabilities: Sequence[Capability]) -> str:
    """Changes when a race could end otherwise. Being busy for a while is no such change."""
    working = [
        (each.runtime, each.provider, each.version)
        + ((each.hardware,) if find_backend(each.runtime, each.provider).hardware_matters else ())
        for each in capabilities
        if each.works
    ]
    return hashlib.sha256(repr((working, allowed_cpus(), processor())).encode()).hexdigest()[:16]


def race_stamp(runtimes: str, manifest: Manifest) -> str:
    """A `fingerprint` for one version. An agent that lacked a feature it uses wrote another."""
    return "+".join((runtimes, *features_used(manifest)))


def _environment_stamp() -> list[int]:
    """Moves when a package or library is installed, or an accelerator is plugged in."""
    places = [*map(Path, filter(None, sys.path)), Path("/etc/ld.so.cache"), Path("/dev/apex_0")]
    stamp = []
    for place in (*places, *sorted(Path("/dev/bus/usb").glob("*"))):
        with contextlib.suppress(OSError):
            stamp.append(place.stat().st_mtime_ns)
    return stamp
