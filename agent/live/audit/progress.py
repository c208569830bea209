"""Keeps each audit's evidence and budget on disk, since a device may lose power every day."""

from __future__ import annotations

import logging
from typing import Sequence, Tuple

import msgspec
from msgspec import Struct

from agent.live.audit.budget import Balance
from agent.live.audit.evidence import SavedEvidence
from sdk.base.files import write_atomically
from sdk.base.formats import decode_versioned
from sdk.errors import BundleError
from sdk.limits import MAX_SAVED_AUDITS
from sdk.store.reader import Store, read_stored

log = logging.getLogger("edgeship")
_FORMAT = 1
_NAME = "audits.json"


class Progress(Struct, frozen=True):
    # The model's name, the member's version, and the winner's variant, runtime and provider.
    key: str
    evidence: SavedEvidence
    budget: Balance
    repeats: int
    cpu_seconds: float


class _Audits(Struct, frozen=True, kw_only=True):
    format: int = _FORMAT
    # The one that was saved last comes last.
    audits: Tuple[Progress, ...] = ()


def read_progress(store: Store) -> dict[str, Progress]:
    """If the file is damaged, the audits begin afresh."""
    path = store.agent / _NAME
    try:
        saved = decode_versioned(read_stored(path), _Audits, _FORMAT, str(path), BundleError)
    except (BundleError, OSError):
        return {}
    return {each.key: each for each in saved.audits}


def save_progress(store: Store, audits: Sequence[Progress]) -> None:
    known = read_progress(store)
    if all(known.get(each.key) == each for each in audits):
        return
    keys = {each.key for each in audits}
    kept = (*(each for each in known.values() if each.key not in keys), *audits)
    try:
        data = msgspec.json.encode(_Audits(audits=kept[-MAX_SAVED_AUDITS:]))
        write_atomically(store.agent / _NAME, data)
    except OSError as error:
        log.warning("The audit's evidence cannot be saved: %s.", error.strerror)
