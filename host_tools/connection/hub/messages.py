"""What a host and the hub say to each other. Devices know nothing of a hub."""

from typing import NamedTuple

from msgspec import Struct

from host_tools.artifacts.retention import Stored
from sdk.base.formats import check_digest, is_name
from sdk.bundle.blob import Blob
from sdk.protocol.messages import Message, Want


class HubTopics(NamedTuple):
    prefix: str
    fleet: str

    @property
    def status(self) -> str:
        return f"{self.prefix}/{self.fleet}/_hub/status"

    @property
    def request(self) -> str:
        return f"{self.prefix}/{self.fleet}/_hub/request"

    @property
    def piece(self) -> str:
        return f"{self.prefix}/{self.fleet}/_hub/piece"

    @property
    def revoked(self) -> str:
        return f"{self.prefix}/{self.fleet}/_hub/revoked"

    def answer(self, client: str) -> str:
        return f"{self.prefix}/{self.fleet}/_answer/{client}"

    def answer_piece(self, client: str) -> str:
        return f"{self.answer(client)}/piece"


class HubStatus(Message, frozen=True):
    """Whether the hub runs. It is retained, so a host learns at once that a fleet has no hub."""

    kind = "hub status"
    running: bool
    keeps_history: bool = False


class ListingRequest(Struct, frozen=True, omit_defaults=True):
    """Asks for the hub's versions above `after`, once it has dropped what it can of `prune`."""

    id: str
    after: str = ""
    prune: tuple[str, ...] = ()


class Listing(Struct, frozen=True, omit_defaults=True):
    id: str
    # As many as fit a message. There are none after the last.
    versions: tuple[Stored, ...] = ()
    # The bytes of all the versions that nothing needs.
    spare_bytes: int = 0


class HubRequest(Message, frozen=True):
    """Offers the hub a catalog or, without one, asks if it is alive. A deploy key signs it."""

    kind = "hub request"
    client: str
    version: str | None = None
    catalog: Blob | None = None
    # Pieces of a version that the hub holds, which the host needs.
    want: Want | None = None
    listing: ListingRequest | None = None

    def __post_init__(self) -> None:
        if not is_name(self.client):
            raise ValueError(f"{self.client[:80]!r} cannot name a client")
        if self.version is not None:
            check_digest(self.version)


class HubAnswer(Message, frozen=True):
    kind = "hub answer"
    edgeship: str
    # The bytes of model data that the hub holds, and its limit.
    used: int
    room: int
    # The catalog that the fields below are about.
    catalog: str | None = None
    held: bool = False
    refusal: str | None = None
    want: Want | None = None
    # The bytes of the catalog's files that the hub has so far, and their total.
    done: int = 0
    total: int = 0
    # Whether it answers a request's `want`, as the hub of an earlier release does not.
    gives_pieces: bool = False
    # Whether it reads a shadow's entry, without which it would not send devices the files.
    serves_shadows: bool = False
    # The same for an agent upgrade.
    serves_upgrades: bool = False
    # The blob that was wanted, if the hub does not have it.
    lacks: str | None = None
    # Whether it answers a request's `listing`.
    lists_versions: bool = False
    listing: Listing | None = None
