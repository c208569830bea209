"""The order of entries. Everyone keeps the highest for each model, so merges never conflict."""

from __future__ import annotations

import hashlib
from typing import Iterable, Iterator, NamedTuple

from msgspec.structs import replace

from sdk.bundle.signing import Signed, SigningKey
from sdk.errors import TrustError
from sdk.protocol import wire
from sdk.protocol.messages import Entry
from sdk.protocol.trust import Refuse, Trust


class VerifiedEntry(NamedTuple):
    entry: Entry
    signed: Signed

    @property
    def rank(self) -> tuple[int, int, str]:
        return rank_of(self.entry, self.signed)


def rank_of(entry: Entry, signed: Signed) -> tuple[int, int, str]:
    """The epoch comes first, so that no sequence of a revoked key can block those that follow."""
    return entry.epoch, entry.sequence, hashlib.sha256(signed.payload.encode()).hexdigest()


def check_epoch(entry: Entry, trust: Trust) -> Entry:
    if entry.epoch > trust.number:
        raise TrustError(f"the entry follows key list {entry.epoch}, and ours is {trust.number}")
    return entry


def verified_entries(
    entries: Iterable[Signed], trust: Trust, device: str, refuse: Refuse
) -> Iterator[VerifiedEntry]:
    """Those that a trusted key signed for `device`. One bad entry does not spoil the others."""
    for signed in entries:
        if trust.has_revoked(signed.key):
            continue  # No news: devices echo such an entry for as long as its model serves.
        try:
            entry = wire.verify(signed, Entry, trust.deploy_keys, trust.fleet, device)
            check_epoch(entry, trust)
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


def still_trusted(held: dict[str, VerifiedEntry], trust: Trust) -> dict[str, VerifiedEntry]:
    return {model: each for model, each in held.items() if not trust.has_revoked(each.signed.key)}


def sign_entry(
    entry: Entry,
    highest: VerifiedEntry | None,
    now_ms: int,
    trust: Trust,
    key: SigningKey,
    device: str,
) -> VerifiedEntry:
    entry = placed_above(entry, highest, now_ms, trust)
    return VerifiedEntry(entry, wire.sign(entry, key, trust.fleet, device))


def placed_above(entry: Entry, highest: VerifiedEntry | None, now_ms: int, trust: Trust) -> Entry:
    rival = highest if highest and highest.entry.epoch == trust.number else None
    return replace(entry, epoch=trust.number, sequence=next_sequence(now_ms, rival))


def next_sequence(now_ms: int, highest: VerifiedEntry | None) -> int:
    """The clock orders hosts that cannot see each other; the count covers a slow clock."""
    return max(now_ms, highest.entry.sequence + 1 if highest else 1)
