"""Orders entries. Everyone keeps only the latest for each model, so merges never conflict."""

from __future__ import annotations

import hashlib
from contextlib import suppress
from typing import Iterable, Iterator, NamedTuple

from msgspec.structs import replace

from sdk.base.formats import is_shadow, is_upgrade, model_of
from sdk.bundle.signing import Signed, SigningKey
from sdk.errors import TrustError
from sdk.protocol import wire
from sdk.protocol.messages import Entry
from sdk.protocol.records import UPGRADE
from sdk.protocol.trust import Refuse, Trust

# No clock gives a higher sequence.
_END_OF_TIME = 2**48


class VerifiedEntry(NamedTuple):
    entry: Entry
    signed: Signed

    @property
    def rank(self) -> tuple[int, int, str]:
        """The epoch comes first, so that no sequence of a revoked key blocks those that follow."""
        digest = hashlib.sha256(self.signed.payload.encode()).hexdigest()
        return self.entry.epoch, self.entry.sequence, digest

    @property
    def recency(self) -> tuple[int, tuple[int, int, str]]:
        """Among trusted entries the last one wins, even if its signer had an old key list."""
        return min(self.entry.sequence, _END_OF_TIME), self.rank


def check_epoch(entry: Entry, trust: Trust) -> Entry:
    if entry.epoch > trust.number:
        raise TrustError(f"the entry follows key list {entry.epoch}, and ours is {trust.number}")
    return entry


def verified_entries(
    entries: Iterable[Signed], trust: Trust, device: str, refuse: Refuse
) -> Iterator[VerifiedEntry]:
    """Yield the entries that a trusted key signed for `device`, and `refuse` the others."""
    for signed in entries:
        if trust.has_revoked(signed.key):
            # This is no error: devices echo such an entry for as long as its model serves.
            continue
        try:
            entry = wire.verify(signed, Entry, trust.deploy_keys, trust.fleet, device)
            check_epoch(entry, trust)
            if is_upgrade(entry.model) and (grant := trust.grant_of(signed.key)):
                grant.require(UPGRADE)
        except TrustError as error:
            refuse(error)
        else:
            yield VerifiedEntry(entry, signed)


def claimed_entries(entries: Iterable[Signed]) -> Iterator[VerifiedEntry]:
    """Yield the entries that are well formed, without checking any signature."""
    for signed in entries:
        with suppress(TrustError):
            yield VerifiedEntry(wire.decode(signed.payload.encode(), Entry), signed)


def merged(
    held: dict[str, VerifiedEntry], others: Iterable[VerifiedEntry]
) -> dict[str, VerifiedEntry]:
    result = dict(held)
    for other in others:
        mine = result.get(other.entry.model)
        if mine is None or other.recency > mine.recency:
            result[other.entry.model] = other
    return {name: each for name, each in result.items() if not _is_overtaken(each, result)}


def _is_overtaken(known: VerifiedEntry, held: dict[str, VerifiedEntry]) -> bool:
    """A shadow ends with the next entry of its model, whichever release of edgeship signed that."""
    own = held.get(model_of(known.entry.model)) if is_shadow(known.entry.model) else None
    return own is not None and own.recency > known.recency


def still_trusted(held: dict[str, VerifiedEntry], trust: Trust) -> dict[str, VerifiedEntry]:
    keys = trust.deploy_keys
    return {model: each for model, each in held.items() if each.signed.key in keys}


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
    sequence = next_sequence(now_ms, highest)
    # A huge sequence from a revoked key is not continued.
    if highest and highest.entry.epoch < trust.number:
        sequence = min(sequence, _END_OF_TIME)
    return replace(entry, epoch=trust.number, sequence=sequence)


def next_sequence(now_ms: int, highest: VerifiedEntry | None) -> int:
    """Return the next sequence: the time, or one above `highest` if the clock is behind."""
    return max(now_ms, highest.entry.sequence + 1 if highest else 1)
