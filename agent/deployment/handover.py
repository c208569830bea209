"""Passes a verified bundle from `edge-agent load` to the supervisor, by a file in the store.

The agent deletes `TICKET.load`. If it cannot read that file, it writes why to `TICKET.refused`.
"""

from __future__ import annotations

import contextlib
import logging
from pathlib import Path
from typing import Iterator, Tuple

import msgspec

from sdk.base.files import write_atomically
from sdk.base.formats import decode_versioned
from sdk.bundle.signing import Signed
from sdk.errors import BundleError, EdgeError
from sdk.protocol.messages import Entry
from sdk.store.reader import Store

log = logging.getLogger("edgeship")
HANDOVER_FORMAT = 1


class Handover(msgspec.Struct, frozen=True, kw_only=True):
    format: int = HANDOVER_FORMAT
    ticket: str
    entry: Entry
    keys: Tuple[Signed, ...]


def hand_over(store: Store, handover: Handover) -> None:
    write_atomically(store.agent / f"{handover.ticket}.load", msgspec.json.encode(handover))


def raise_if_refused(store: Store, handover: Handover) -> None:
    path = store.agent / f"{handover.ticket}.refused"
    if path.exists():
        why = path.read_text("utf-8", "replace")
        path.unlink()
        raise EdgeError(f"The running agent refused it: {why}")


def read_handover(path: Path) -> Handover:
    return decode_versioned(path.read_bytes(), Handover, HANDOVER_FORMAT, path.name, BundleError)


def take_handovers(store: Store) -> Iterator[Handover]:
    for path in sorted(store.agent.glob("*.load")):
        try:
            handover = read_handover(path)
            path.unlink()
        except (OSError, BundleError) as error:
            _refuse(path, error)
        else:
            yield handover


def _refuse(path: Path, error: Exception) -> None:
    log.warning("Refused a bundle from `edge-agent load`: %s", error)
    with contextlib.suppress(OSError):
        path.unlink()
        write_atomically(path.with_suffix(".refused"), str(error).encode(errors="replace"))
