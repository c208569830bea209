"""The messages that say who belongs to a fleet, and what its newcomers get."""

from __future__ import annotations

from typing import Dict, Optional, Tuple

from msgspec import Struct, field

from sdk.base.formats import check_digest, is_name, is_upgrade
from sdk.bundle.signing import Signed, fingerprint
from sdk.errors import TrustError
from sdk.protocol.messages import Entry, Message

# What a key may do: sign deployments, only read, or ask that a new device be let in.
DEPLOY, WATCH, JOIN = "deploy", "watch", "join"
# What a deploy key may do besides, if its grant says so. The owner's key has every right.
COLLECT, UPGRADE = "collect", "upgrade"
RIGHTS = (COLLECT, UPGRADE)
# The name of the owner's deploy key, which no other key can have.
OWNER = "owner"


class Grant(Struct, frozen=True, omit_defaults=True):
    name: str
    role: str
    key: str
    revoked: bool = False
    # For a join token: the target and tags of the devices that join with it.
    target: Optional[str] = None
    tags: Dict[str, str] = field(default_factory=dict)
    # Plain strings, so that a reader passes over a right that it does not know.
    rights: Tuple[str, ...] = ()

    @property
    def fingerprint(self) -> str:
        return fingerprint(self.key)

    def allows(self, right: str) -> bool:
        is_granted = self.name == OWNER or right in self.rights
        return is_granted and self.role == DEPLOY and not self.revoked

    def require(self, right: str) -> None:
        if not self.allows(right):
            raise TrustError(
                f"The key '{self.name}' has no right to {right}. Ask the fleet's owner for a key "
                f"from `edge key add NAME --{right}`."
            )


# Signed by a root key.


class KeyList(Message, frozen=True):
    kind = "key list"
    number: int
    grants: Tuple[Grant, ...]
    # The keys that may sign the next list, and device records.
    roots: Tuple[str, ...]
    # How often the hub's credentials have been replaced.
    hub_generation: int = 0


class DeviceRecord(Message, frozen=True):
    """One device of the fleet. The highest `number` wins, so a removal is a record too."""

    kind = "device record"
    name: str
    key: str
    target: str
    number: int
    tags: Dict[str, str] = field(default_factory=dict)
    removed: bool = False
    # Only the host that enrolled it can reach it.
    tunnelled: bool = False

    def __post_init__(self) -> None:
        if not is_name(self.name):
            raise ValueError(f"{self.name[:80]!r} is not a device name")


class Admission(Message, frozen=True):
    """Tells a device that asked to join that it is in."""

    kind = "admission"
    key: str
    # PEM, for that key, where the fleet has an authority of its own.
    certificate: Optional[str] = None


# Signed by a deploy key.


class Sweep(Struct, frozen=True):
    """Removes many standing orders: all up to sequence `up_to`, except the models in `spares`."""

    up_to: int
    spares: Tuple[str, ...] = ()


class StandingOrder(Message, frozen=True):
    """What the devices of a target (None is any) that have these tags were last given."""

    kind = "standing order"
    entry: Entry
    target: Optional[str] = None
    tags: Dict[str, str] = field(default_factory=dict)
    sweep: Optional[Sweep] = None

    def __post_init__(self) -> None:
        # Any deploy key signs orders, and a host with more rights turns them into entries.
        if is_upgrade(self.entry.model):
            raise ValueError("an upgrade cannot be a standing order")


# Signed by a join token.


class JoinRequest(Message, frozen=True):
    """Vouches that an `Application` comes from a clone of the token's image."""

    kind = "join request"
    application: Signed

    def __post_init__(self) -> None:
        check_digest(self.application.key)


# Signed by the device.


class Application(Message, frozen=True):
    """A clone's request to join. Its signature proves the clone's key, and covers its name."""

    kind = "application"
    # The id of the `DiscoveryCall` that it answers, so that it cannot be replayed later.
    call: str
    # For the person who approves it.
    hostname: str = ""
    board: str = ""
    serial: str = ""


class Trace(Message, frozen=True):
    """Published at each connection, so that a device can notice another that uses its key."""

    kind = "trace"
    run: str
    connection: int


# Not signed as a whole.


class DiscoveryCall(Message, frozen=True):
    kind = "roll call"
    id: str


class FleetDocument(Message, frozen=True):
    """A retained document of the whole fleet: key lists, a shard of the roster, or orders."""

    kind = "fleet document"
    items: Tuple[Signed, ...] = ()


def joining_name(token: str, key: str) -> str:
    """Return a clone's name. It derives from the key, so no clone can take another's name."""
    return f"{token}-{fingerprint(key)}"
