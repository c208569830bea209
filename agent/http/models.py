"""Tracks the deployed models for the HTTP server. The agent's workers run them."""

from __future__ import annotations

import logging
import threading
import time
from contextlib import suppress

from sdk.app.sources import StoreSource
from sdk.app.state.routing import StateRouter
from sdk.base.background.watcher import watch
from sdk.base.formats import is_name
from sdk.base.text import one_line, suggest
from sdk.bundle.compatibility import breaking_changes
from sdk.errors import BusyError, EdgeError, ModelNotFoundError
from sdk.ipc.client import SharedRunner
from sdk.model import Model
from sdk.store.reader import InstalledVersion, Store

log = logging.getLogger("edgeship")
_RETRY_SECONDS = 5
_LOAD_WAIT_SECONDS = 60
# How long calls in progress get to finish after their version is rolled back or removed.
_GRACE_SECONDS = 2


class _Slot:
    def __init__(self) -> None:
        self.loading = threading.Lock()
        self.model: Model | None = None
        self.source: StoreSource | None = None
        # The version that was last loaded or tried, and when a failed load is tried again.
        self.installed: InstalledVersion | None = None
        self.retry_at = 0.0
        self.fault: str | None = None
        # It outlasts each version, to answer the clients that still bring that version's state.
        self.router = StateRouter(strict=True)

    def unload(self) -> None:
        """Drop the model and abort its hung calls, which would starve the next version."""
        source, self.model, self.source = self.source, None, None
        if source is None:
            return
        self.router.release(source.loaded.version)
        if isinstance(runner := source.loaded.runner, SharedRunner):
            threading.Timer(_GRACE_SECONDS, runner.abort).start()


class Models:
    """Pins each `Model` to one version, so that a response names the version that answered."""

    def __init__(self, store: Store) -> None:
        self.store = store
        self._slots: dict[str, _Slot] = {}
        watch(self)

    def active_version(self, name: str) -> InstalledVersion:
        """Return the model's active version. `name` comes from a URL, so it is validated."""
        pointer = self.store.pointer(name) if is_name(name) else None
        if pointer is None:
            if (slot := self._slots.pop(name, None)) is not None:
                slot.unload()
            hint = suggest(name[:80], self.store.names())
            raise ModelNotFoundError(f"No model {name[:80]!r} is deployed. {hint}")
        return pointer.active

    def loaded_version(self, name: str) -> str | None:
        """Return the loaded version of the model, or None. This never blocks."""
        model = slot.model if (slot := self._slots.get(name)) else None
        return None if model is None else model.version

    def get(self, name: str, version: str | None = None) -> Model:
        """Return the model. Wait while it loads, unless the previous version can answer."""
        installed, slot = self.active_version(name), self._slots.setdefault(name, _Slot())
        if self._is_stale(slot, installed):
            stand_in = slot.model if version is None else None
            if slot.loading.acquire(timeout=0 if stand_in else _LOAD_WAIT_SECONDS):
                try:
                    if self._is_stale(slot, installed):
                        self._load(name, slot, installed)
                finally:
                    slot.loading.release()
            elif stand_in:
                return stand_in
        if (model := slot.model) is None:
            raise BusyError(slot.fault or f"'{name}' is still loading. Try again.")
        if version not in (None, model.version):
            raise ModelNotFoundError(
                f"'{name}' has version {model.version}, not {str(version)[:80]!r}. "
                "Leave the version out to follow deployments."
            )
        return model

    def refresh(self) -> None:
        """Follow deployments between calls too, or an old version would stay loaded and stored."""
        for name, slot in list(self._slots.items()):
            with suppress(EdgeError):  # The next call reports the error.
                if self.active_version(name) != slot.installed and not slot.loading.locked():
                    self.get(name)

    def faults(self) -> list[str]:
        """Retry each model that failed to load, and return the errors that remain."""
        faults = []
        for name, slot in list(self._slots.items()):
            try:
                if slot.model is None and slot.fault is not None:
                    self.get(name)
            except BusyError as error:
                faults.append(str(error))
            except ModelNotFoundError:
                continue
        return faults

    def _is_stale(self, slot: _Slot, installed: InstalledVersion) -> bool:
        return slot.installed != installed or time.monotonic() >= slot.retry_at

    def _is_installed(self, name: str, version: str) -> bool:
        """Return whether the pointer still names `version`. Only a rollback takes it out."""
        pointer = self.store.pointer(name)
        return pointer is not None and any(each.version == version for each in pointer.installed)

    def _load(self, name: str, slot: _Slot, installed: InstalledVersion) -> None:
        try:
            if slot.source is not None and not self._is_installed(name, slot.source.loaded.version):
                slot.unload()
            source = StoreSource(self.store, name, follow=False, shared=True)
            if slot.source and breaking_changes(
                slot.source.loaded.interface, source.loaded.interface
            ):
                slot.router = StateRouter(strict=True)
            slot.source, slot.model = source, Model(source, slot.router)
            slot.fault, slot.retry_at = None, float("inf")
        except (EdgeError, OSError) as error:
            fault = one_line(error)
            if fault != slot.fault:
                log.warning("HTTP cannot load '%s'. %s", name, fault)
            slot.fault, slot.retry_at = fault, time.monotonic() + _RETRY_SECONDS
        slot.installed = installed
