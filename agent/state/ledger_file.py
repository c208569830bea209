"""Keeps the ledger on disk, twice: losing it would let an old entry be replayed."""

from __future__ import annotations

import logging
import time
from pathlib import Path

import msgspec

from agent.state.ledger import LEDGER_FORMAT, Ledger
from sdk.base.files import write_atomically
from sdk.base.formats import decode_versioned, is_too_new
from sdk.errors import BundleError
from sdk.store.reader import Store, read_stored

log = logging.getLogger("edgeship")
_COPIES = ("ledger.json", "ledger.spare")
_RETRY_SECONDS = 5


def ledger_path(store: Store) -> Path:
    return store.agent / _COPIES[0]


def read_ledger(store: Store) -> Ledger:
    for name in _COPIES:
        path = store.agent / name
        try:
            return decode_versioned(
                read_stored(path), Ledger, LEDGER_FORMAT, str(path), BundleError
            )
        except FileNotFoundError:
            continue
        except BundleError as error:
            if is_too_new(error):
                raise
            log.warning("%s", error)
    return Ledger()


def write_ledger(store: Store, ledger: Ledger) -> None:
    for name in _COPIES:
        write_atomically(store.agent / name, msgspec.json.encode(ledger))


class LedgerSaver:
    """Writes the ledger when it has changed. After a failure, `save_if_due` tries again."""

    def __init__(self, store: Store, ledger: Ledger) -> None:
        self._store = store
        self._ledger = ledger
        self._saved = b""
        self._due: float | None = 0.0

    def save(self) -> None:
        current = msgspec.json.encode(self._ledger)
        try:
            if current != self._saved:
                write_ledger(self._store, self._ledger)
            self._saved, self._due = current, None
        except OSError as error:
            if not self._due:
                log.warning("The ledger cannot be saved, and is kept in memory: %s", error)
            self._due = time.monotonic() + _RETRY_SECONDS

    def save_if_due(self) -> None:
        if self._due is not None and time.monotonic() >= self._due:
            self.save()
