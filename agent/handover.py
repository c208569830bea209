"""How `edge-agent load` passes a verified bundle to the supervisor: a file in the store."""

from __future__ import annotations

import logging
from typing import Iterator, Tuple

import msgspec

from sdk.bundle.signing import Signed
from sdk.files import write_atomically
from sdk.protocol.messages import Entry
from sdk.store import Store

log = logging.getLogger("edgeship")


class Handover(msgspec.Struct, frozen=True):
    ticket: str
    entry: Entry
    keys: Tuple[Signed, ...]


def hand_over(store: Store, handover: Handover) -> None:
    write_atomically(store.agent / f"{handover.ticket}.load", msgspec.json.encode(handover))


def take_handovers(store: Store) -> Iterator[Handover]:
    for path in sorted(store.agent.glob("*.load")):
        try:
            data = path.read_bytes()
            path.unlink()
            handover = msgspec.json.decode(data, type=Handover)
        except (OSError, msgspec.DecodeError) as error:
            log.warning("Cannot take over %s: %s", path, error)
        else:
            yield handover
