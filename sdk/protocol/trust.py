"""Which keys a fleet trusts, starting from its pinned root. Touches neither disk nor network."""

from __future__ import annotations

from typing import Callable, Iterable, NamedTuple

from msgspec.structs import replace

from sdk.bundle.signing import Signed
from sdk.errors import TrustError
from sdk.protocol import wire
from sdk.protocol.broker import Broker
from sdk.protocol.hub_names import at_least
from sdk.protocol.records import DEPLOY, Grant, KeyList

Refuse = Callable[[TrustError], None]


class Trust(NamedTuple):
    fleet: str
    roots: tuple[str, ...]
    grants: tuple[Grant, ...] = ()
    number: int = 0
    # The lists that lead here from the pinned root, in order: each that changed the roots, each
    # with a revocation that the last one lacks, and the last.
    chain: tuple[Signed, ...] = ()
    root_changes: tuple[Signed, ...] = ()
    hub_generation: int = 0

    @classmethod
    def pinned(cls, fleet: str, root: str) -> Trust:
        return cls(fleet, (root,))

    @property
    def deploy_keys(self) -> tuple[str, ...]:
        return tuple(each.key for each in self.grants if each.role == DEPLOY and not each.revoked)

    @property
    def sealing_keys(self) -> tuple[str, ...]:
        """The keys that may have sealed a bundle. Revoked ones count: the entry has its hash."""
        return tuple(each.key for each in self.grants if each.role == DEPLOY)

    @property
    def is_forked(self) -> bool:
        """Whether the last key list was signed without knowledge of a revocation."""
        return any(each not in self.root_changes for each in self.chain[:-1])

    def grant_of(self, key: str) -> Grant | None:
        return next((each for each in self.grants if each.key == key), None)

    def has_revoked(self, key: str) -> bool:
        grant = self.grant_of(key)
        return grant is not None and grant.revoked

    def narrowed(self, broker: Broker) -> Broker:
        """Return `broker` with the hub's current name, which replaced credentials cannot prove."""
        return at_least(broker, self.fleet, self.hub_generation)

    def updated(self, lists: Iterable[Signed], refuse: Refuse) -> Trust:
        """Follow each list that is newer than ours and signed by a root that we trust by then.

        A revocation counts whichever list has it: a home that was restored from a backup signs
        newer lists that lack it.
        """
        offered = [signed for signed in lists if signed not in self.chain]
        if not offered:
            return self
        known = {signed: _claimed(signed) for signed in self.chain}
        last = self.chain[-1] if self.chain else None
        roots, root_changes = self.roots, self.root_changes
        for signed in offered:
            try:
                keys = _claimed(signed)
                if last is None or _rank(keys, signed) > _rank(known[last], last):
                    known[signed] = wire.verify(signed, KeyList, roots, self.fleet)
                    if keys.roots != roots:
                        root_changes += (signed,)
                    last, roots = signed, keys.roots
                elif keys.roots == roots and _revokes_more(keys, known[last]):
                    known[signed] = wire.verify(signed, KeyList, roots, self.fleet)
            except TrustError as error:
                refuse(error)
        if last is None:
            return self
        in_order = sorted(known, key=lambda signed: _rank(known[signed], signed))
        revoked_by = {key: signed for signed in in_order for key in _revoked(known[signed])}
        grants = tuple(replace(each, revoked=each.key in revoked_by) for each in known[last].grants)
        newest_hub = max(reversed(in_order), key=lambda signed: known[signed].hub_generation)
        needed = {*root_changes, last, newest_hub}
        needed.update(revoked_by[each.key] for each in grants if each.revoked)
        chain = tuple(signed for signed in in_order if signed in needed)
        number, generation = known[last].number, known[newest_hub].hub_generation
        return Trust(self.fleet, roots, grants, number, chain, root_changes, generation)


def _claimed(signed: Signed) -> KeyList:
    return wire.decode(signed.payload.encode(), KeyList)


def _rank(keys: KeyList, signed: Signed) -> tuple[int, str]:
    return keys.number, signed.payload


def _revoked(keys: KeyList) -> set[str]:
    return {each.key for each in keys.grants if each.revoked}


def _revokes_more(keys: KeyList, other: KeyList) -> bool:
    live = {each.key for each in other.grants if not each.revoked}
    return bool(_revoked(keys) & live) or keys.hub_generation > other.hub_generation
