"""Which keys a fleet trusts, starting from its pinned root. Touches neither disk nor network."""

from __future__ import annotations

from typing import Callable, Iterable, NamedTuple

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
    # The lists that lead here from the pinned root: each that changed the roots, and the last.
    chain: tuple[Signed, ...] = ()
    last_changed_roots: bool = False
    hub_generation: int = 0

    @classmethod
    def pinned(cls, fleet: str, root: str) -> Trust:
        return cls(fleet, (root,))

    @property
    def deploy_keys(self) -> tuple[str, ...]:
        return tuple(each.key for each in self.grants if each.role == DEPLOY and not each.revoked)

    @property
    def sealing_keys(self) -> tuple[str, ...]:
        """Revoked ones too: enough for a bundle that a current key's entry names by its hash."""
        return tuple(each.key for each in self.grants if each.role == DEPLOY)

    def grant_of(self, key: str) -> Grant | None:
        return next((each for each in self.grants if each.key == key), None)

    def has_revoked(self, key: str) -> bool:
        grant = self.grant_of(key)
        return grant is not None and grant.revoked

    def narrowed(self, broker: Broker) -> Broker:
        """So that a hub whose credentials have been replaced cannot pass for it."""
        return at_least(broker, self.fleet, self.hub_generation)

    def updated(self, lists: Iterable[Signed], refuse: Refuse) -> Trust:
        """Follow each list that is newer than ours and signed by a root that we trust by then."""
        trust = self
        for signed in lists:
            if signed in trust.chain:
                continue
            try:
                if wire.decode(signed.payload.encode(), KeyList).number <= trust.number:
                    continue
                keys = wire.verify(signed, KeyList, trust.roots, trust.fleet)
            except TrustError as error:
                refuse(error)
                continue
            kept = trust.chain if trust.last_changed_roots else trust.chain[:-1]
            trust = Trust(
                trust.fleet,
                keys.roots,
                keys.grants,
                keys.number,
                (*kept, signed),
                last_changed_roots=keys.roots != trust.roots,
                hub_generation=max(keys.hub_generation, trust.hub_generation),
            )
        return trust
