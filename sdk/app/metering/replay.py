"""Tries a failed call on the previous version, to learn whether the new one is to blame."""

from __future__ import annotations

from typing import Any

from msgspec.structs import replace

from sdk.app.inputs import InputChecker
from sdk.app.metering.meter import holds_nan
from sdk.base.states import Health
from sdk.bundle.release import find_member
from sdk.errors import EdgeError
from sdk.interface import Tensors
from sdk.ipc.client import SharedRunner
from sdk.ipc.messages import Fault, Sampled, Subject
from sdk.store.reader import InstalledVersion, Pointer, Store


def pointer_to(store: Store, subject: Subject) -> Pointer | None:
    """Return the model's pointer, if `subject` is in its active version."""
    try:
        pointer = store.pointer(subject.model)
    except (EdgeError, OSError):
        return None
    return pointer if pointer and subject.within(pointer.active) else None


def pointer_on_probation(store: Store, subject: Subject) -> Pointer | None:
    pointer = pointer_to(store, subject)
    return pointer if pointer and pointer.health == Health.PROBATION else None


def fault_of(store: Store, failed: Sampled, feeds: Tensors) -> Fault | None:
    """Return the fault, if the failure is its version's own and that version is on probation."""
    subject = failed.subject
    pointer = pointer_on_probation(store, subject)
    if pointer is None:
        return None
    release = store.rollback_target(pointer)
    previous = release and find_member(release.each_member(), subject.member)
    # With no version to compare with, an error may be the input's fault.
    counts = failed.kind != "error" if previous is None else _works(store, subject, previous, feeds)
    kind: Any = failed.kind
    return Fault(subject, kind, failed.worker) if counts else None


def _works(store: Store, subject: Subject, installed: InstalledVersion, feeds: Tensors) -> bool:
    """Return whether `installed` answers. It runs in a worker, which may hold the Edge TPU."""
    winner = installed.race.selected
    assert winner and winner.runtime and winner.provider and winner.threads
    try:
        manifest = store.manifest(installed.version)
        feeds = InputChecker(subject.name, manifest.interface.inputs).from_mapping(feeds)
        config = store.runner_config(
            manifest,
            winner.variant,
            winner.runtime,
            winner.provider,
            winner.threads,
            installed.example_shapes,
        )
        subject = replace(subject, version=installed.version)
        runner = SharedRunner(store, subject, winner.variant, config, winner.fallback)
        try:
            return not holds_nan(runner.run(feeds))
        finally:
            runner.close()
    except EdgeError:
        return False
