"""The deployed models as this server holds them. The agent's workers run them."""

from __future__ import annotations

import logging
import threading
import time
from contextlib import suppress

from sdk.app.sources import StoreSource
from sdk.base.formats import is_name
from sdk.base.text import one_line, suggest
from sdk.base.watcher import watch
from sdk.errors import BusyError, EdgeError, ModelNotFoundError
from sdk.ipc.client import SharedRunner
from sdk.model import Model
from sdk.store.reader import InstalledVersion, Store

log = logging.getLogger("edgeship")
_RETRY_SECONDS = 5
_LOAD_WAIT_SECONDS = 60
# How long the calls under way get to finish, once their version is withdrawn.
_GRACE_SECONDS = 2


class _Slot:
    def __init__(self) -> None:
        self.loading = threading.Lock()
        self.model: Model | None = None
        self.source: StoreSource | None = None
        # What was last tried, and when that is worth trying again.
        self.release: InstalledVersion | None = None
        self.retry_at = 0.0
        self.fault: str | None = None

    def withdraw(self) -> None:
        """Calls that hang in the version would keep threads and memory from its successor."""
        source, self.model, self.source = self.source, None, None
        if source is not None and isinstance(runner := source.loaded.runner, SharedRunner):
            threading.Timer(_GRACE_SECONDS, runner.withdraw).start()


class Models:
    """Each `Model` stays on its version, so a response can name the one that really answered."""

    def __init__(self, store: Store) -> None:
        self.store = store
        self._slots: dict[str, _Slot] = {}
        watch(self)

    def release(self, name: str) -> InstalledVersion:
        """`name` comes from a URL. It is only ever looked up as a deployed name."""
        pointer = self.store.pointer(name) if is_name(name) else None
        if pointer is None:
            if (slot := self._slots.pop(name, None)) is not None:
                slot.withdraw()
            hint = suggest(name[:80], self.store.names())
            raise ModelNotFoundError(f"No model {name[:80]!r} is deployed. {hint}")
        return pointer.active

    def answering(self, name: str) -> str | None:
        """The version that a call would get now, if one is loaded. It never blocks."""
        model = slot.model if (slot := self._slots.get(name)) else None
        return None if model is None else model.version

    def get(self, name: str, version: str | None = None) -> Model:
        """Blocks while a model loads, unless its last version can answer meanwhile."""
        release, slot = self.release(name), self._slots.setdefault(name, _Slot())
        if self._is_stale(slot, release):
            stand_in = slot.model if version is None else None
            if slot.loading.acquire(timeout=0 if stand_in else _LOAD_WAIT_SECONDS):
                try:
                    if self._is_stale(slot, release):
                        self._load(name, slot, release)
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

    def look(self) -> None:
        """Follow deployments between calls too, or an old version would stay loaded and stored."""
        for name, slot in list(self._slots.items()):
            with suppress(EdgeError):  # The next call is told.
                if self.release(name) != slot.release and not slot.loading.locked():
                    self.get(name)

    def faults(self) -> list[str]:
        """Why models that were asked for could not be loaded. Each is tried again here."""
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

    def _is_stale(self, slot: _Slot, release: InstalledVersion) -> bool:
        return slot.release != release or time.monotonic() >= slot.retry_at

    def _is_kept(self, name: str, version: str) -> bool:
        """A version that is only replaced stays in the pointer. A rollback takes it out."""
        pointer = self.store.pointer(name)
        return pointer is not None and any(each.version == version for each in pointer.releases)

    def _load(self, name: str, slot: _Slot, release: InstalledVersion) -> None:
        try:
            if slot.source is not None and not self._is_kept(name, slot.source.loaded.version):
                slot.withdraw()
            source = StoreSource(self.store, name, follow=False, shared=True)
            slot.source, slot.model = source, Model(source)
            slot.fault, slot.retry_at = None, float("inf")
        except (EdgeError, OSError) as error:
            fault = one_line(error)
            if fault != slot.fault:
                log.warning("HTTP cannot load '%s'. %s", name, fault)
            slot.fault, slot.retry_at = fault, time.monotonic() + _RETRY_SECONDS
        slot.release = release
