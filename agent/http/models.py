"""Tracks the deployed models for the HTTP server. The agent's workers run them."""

from __future__ import annotations

import logging
import threading
import time
from contextlib import suppress

from agent.http.served import ServedVersion
from sdk.base.background.watcher import watch
from sdk.base.formats import is_name
from sdk.base.text import one_line, suggest
from sdk.bundle.release import full_name, split_name
from sdk.errors import BundleError, BusyError, EdgeError, ModelNotFoundError
from sdk.limits import HTTP_HOLD_SECONDS
from sdk.model import Model
from sdk.store.reader import InstalledVersion, Pointer, Store

log = logging.getLogger("edgeship")
_RETRY_SECONDS = 5
_LOAD_WAIT_SECONDS = 60


class _Slot:
    def __init__(self) -> None:
        self.loading = threading.Lock()
        self.current: ServedVersion | None = None
        # What `current` took over from, for the clients that name it, and until when.
        self.replaced: ServedVersion | None = None
        self.replaced_until = 0.0
        # The version that was last loaded or tried, and when a failed load is tried again.
        self.installed: InstalledVersion | None = None
        self.retry_at = 0.0
        self.fault: str | None = None

    def held(self, version: str | None, pointer: Pointer) -> ServedVersion | None:
        """Return that version of a release if it is loaded, and has not been rolled back."""
        loaded = (self.current, self.replaced)
        found = next((it for it in loaded if it and it.has_parts and it.version == version), None)
        return found if found and _is_installed(found, pointer) else None

    def drop_unless_in(self, pointer: Pointer | None) -> None:
        """Drop the versions that the pointer does not name. Only a rollback takes one out."""
        if (current := self.current) and not _is_installed(current, pointer):
            self.current = None
            current.abort()
        if (replaced := self.replaced) and not _is_installed(replaced, pointer):
            self.replaced = None
            replaced.abort()


class Models:
    """Pins each `Model` to one version, so that a response names the version that answered.

    A name is a release's, or that of one of its models, such as "ocr/rec".
    """

    def __init__(self, store: Store) -> None:
        self.store = store
        self._slots: dict[str, _Slot] = {}
        watch(self)

    def names(self) -> list[str]:
        """Return the name of each model that can be called."""
        found: list[str] = []
        for name in self.store.names():
            with suppress(BundleError):  # A call to it reports the damage.
                if pointer := self.store.pointer(name):
                    found += [full_name(name, member) for member in pointer.active.each_member()]
        return found

    def loaded_version(self, name: str) -> str | None:
        """Return the loaded version of the model, or None. This never blocks."""
        served = slot.current if (slot := self._slots.get(split_name(name)[0])) else None
        return None if served is None else served.version

    def get(self, name: str, version: str | None = None) -> Model:
        release, member = split_name(name)
        return self.release(release, version).model(member)

    def release(self, name: str, version: str | None = None) -> ServedVersion:
        """Return the release. Wait while it loads, unless the previous version can answer."""
        pointer, slot = self._pointer(name), self._slots.setdefault(name, _Slot())
        if held := slot.held(version, pointer):
            return held
        if self._is_stale(slot, pointer.active):
            stand_in = slot.current if version is None else None
            if slot.loading.acquire(timeout=0 if stand_in else _LOAD_WAIT_SECONDS):
                try:
                    if self._is_stale(slot, pointer.active):
                        self._load(name, slot, pointer.active)
                finally:
                    slot.loading.release()
            elif stand_in:
                return stand_in
        if (served := slot.current) is None:
            raise BusyError(slot.fault or f"'{name}' is still loading. Try again.")
        if version not in (None, served.version):
            raise ModelNotFoundError(
                f"'{name}' has version {served.version}, not {str(version)[:80]!r}. "
                "Leave the version out to follow deployments."
            )
        return served

    def refresh(self) -> None:
        """Follow deployments between calls too, or an old version would stay loaded and stored."""
        for name, slot in list(self._slots.items()):
            if time.monotonic() > slot.replaced_until:
                slot.replaced = None
            with suppress(EdgeError):  # The next call reports the error.
                if self._pointer(name).active != slot.installed and not slot.loading.locked():
                    self.release(name)

    def faults(self) -> list[str]:
        """Retry each model that failed to load, and return the errors that remain."""
        faults = []
        for name, slot in list(self._slots.items()):
            try:
                if slot.current is None and slot.fault is not None:
                    self.release(name)
            except BusyError as error:
                faults.append(str(error))
            except ModelNotFoundError:
                continue
        return faults

    def _pointer(self, name: str) -> Pointer:
        """`name` comes from a URL, so it is validated."""
        pointer = self.store.pointer(name) if is_name(name) else None
        if pointer is None:
            if (slot := self._slots.pop(name, None)) is not None:
                slot.drop_unless_in(None)
            hint = suggest(name[:80], self.store.names())
            raise ModelNotFoundError(f"No model {name[:80]!r} is deployed. {hint}")
        return pointer

    def _is_stale(self, slot: _Slot, installed: InstalledVersion) -> bool:
        return slot.installed != installed or time.monotonic() >= slot.retry_at

    def _load(self, name: str, slot: _Slot, installed: InstalledVersion) -> None:
        try:
            # Even a version that was rolled back hands on its routers, which then refuse its state.
            before = slot.current
            slot.drop_unless_in(self.store.pointer(name))
            served = ServedVersion(self.store, name, before)
            if before:
                before.retire()
            if (old := slot.current) and old.has_parts and old.digest != served.digest:
                slot.replaced_until = time.monotonic() + HTTP_HOLD_SECONDS
                slot.replaced = old
            slot.current, slot.fault, slot.retry_at = served, None, float("inf")
        except (EdgeError, OSError) as error:
            fault = one_line(error)
            if fault != slot.fault:
                log.warning("HTTP cannot load '%s'. %s", name, fault)
            slot.fault, slot.retry_at = fault, time.monotonic() + _RETRY_SECONDS
        slot.installed = installed


def _is_installed(served: ServedVersion, pointer: Pointer | None) -> bool:
    return pointer is not None and any(each.version == served.digest for each in pointer.installed)
