"""The order of entries. Everyone keeps the highest for each model, so merges never conflict."""

from __future__ import annotations

import hashlib
from typing import Iterable, Iterator, NamedTuple

from sdk.bundle.signing import Signed
from sdk.errors import TrustError
from sdk.protocol import wire
from sdk.protocol.messages import Entry
from sdk.protocol.trust import Refuse, Trust


class VerifiedEntry(NamedTuple):
    entry: Entry
    signed: Signed

    @property
    def rank(self) -> tuple[int, str]:
        return rank_of(self.entry.sequence, self.signed)


def rank_of(sequence: int, signed: Signed) -> tuple[int, str]:
    return sequence, hashlib.sha256(signed.payload.encode()).hexdigest()


def verified_entries(
    entries: Iterable[Signed], trust: Trust, device: str, refuse: Refuse
) -> Iterator[VerifiedEntry]:
    """Those that a trusted key signed for `device`. One bad entry does not spoil the others."""
    for signed in entries:
        try:
            entry = wire.verify(signed, Entry, trust.deploy_keys, trust.fleet, device)
        except TrustError as error:
            refuse(error)
        else:
            yield VerifiedEntry(entry, signed)


def merged(
    held: dict[str, VerifiedEntry], others: Iterable[VerifiedEntry]
) -> dict[str, VerifiedEntry]:
    result = dict(held)
    for other in others:
        mine = result.get(other.entry.model)
        if mine is None or other.rank > mine.rank:
            result[other.entry.model] = other
    return result


def next_sequence(now_ms: int, highest: VerifiedEntry | None) -> int:
    """The clock orders hosts that cannot see each other; the count covers a slow clock."""
    return max(now_ms, highest.entry.sequence + 1 if highest else 1)
