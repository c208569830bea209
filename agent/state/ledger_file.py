"""Keeps the ledger on disk, twice: losing it would let an old entry be replayed."""

from __future__ import annotations

import logging
from pathlib import Path

import msgspec

from agent.state.ledger import LEDGER_FORMAT, Ledger
from sdk.base.files import write_atomically
from sdk.base.formats import decode_versioned, is_too_new
from sdk.errors import BundleError
from sdk.store.reader import Store, read_stored

log = logging.getLogger("edgeship")
_COPIES = ("ledger.json", "ledger.spare")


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
