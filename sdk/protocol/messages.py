"""Every message between host and device. Readers ignore fields that they do not know."""

from __future__ import annotations

from typing import Any, ClassVar, Dict, Optional, Tuple

from msgspec import Struct, to_builtins

from sdk.base.formats import check_digest, is_name, is_upgrade, model_of
from sdk.bundle.blob import Blob
from sdk.bundle.release import ONLY
from sdk.bundle.seal import Seal
from sdk.bundle.signing import Signed
from sdk.captures.record import Waiting
from sdk.hardware.board import Board
from sdk.hardware.capability import Capability
from sdk.hardware.sensors import Sensors
from sdk.limits import PIECES_IN_FLIGHT
from sdk.metrics import Figures
from sdk.protocol.requests import Query
from sdk.store.policy import RacePolicy, RunPolicy, with_fields_of
from sdk.store.race_results import Race

PROTOCOL_FORMAT = 1


class Message(Struct, frozen=True, kw_only=True, omit_defaults=True):
    # Part of what the signature covers, so that no message can pass for one of another type.
    kind: ClassVar[str]
    # A default is left off the wire, so this one stays 1 whatever the newest format is.
    format: int = 1


# Signed by a deploy key, for one device.


@with_fields_of(RacePolicy)
class Installed(Struct, frozen=True, omit_defaults=True):
    version: str
    require: Optional[str] = None
    race: Optional[Race] = None
    max_threads: Optional[int] = None
    # With it, a host that lacks the version can take it from the blob store and make deltas.
    catalog: Optional[Blob] = None
    # The version and race of each named member of a release, which has no race of its own.
    members: Dict[str, Installed] = {}

    def each_member(self) -> Dict[str, Installed]:
        return self.members or {ONLY: self}


class BlobSource(Struct, frozen=True, omit_defaults=True):
    """A blob store, from which a device pulls a version's data before it asks the broker."""

    # Each blob is at URL/SHA256.
    url: str
    # Requests are signed as S3 wants them, for this region. Without one, a key is sent as Basic.
    region: Optional[str] = None
    # "NAME:SECRET", encrypted to the device.
    sealed_key: Optional[bytes] = None


class Wave(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """An entry's place in a staged rollout. Hosts resume from it; devices only echo it."""

    # The same whenever the same version and options go to the same selection of devices.
    rollout: str
    attempt: int
    number: int
    # How many devices the wave is meant to hold.
    size: int
    # True for the final wave, which holds every remaining device.
    last: bool = False
    # What the device goes back to if the rollout is stopped. None removes the model.
    before: Optional[Installed] = None
    # On the entry that takes the device back: why the rollout was stopped.
    stopped: Optional[str] = None


class Undone(Struct, frozen=True, omit_defaults=True):
    """What a rollback takes back. The device drops it, and a repeat goes no further."""

    version: Optional[str] = None
    wave: Optional[Wave] = None


@with_fields_of(RunPolicy)
class Entry(Message, frozen=True):
    """What one device should have under one model name, or under the name of its shadow."""

    kind = "entry"
    model: str
    sequence: int
    # None removes the model.
    version: Optional[str]
    catalog: Optional[Blob] = None
    require: Optional[str] = None
    allow_interface_change: bool = False
    max_latency_ms: Optional[float] = None
    max_threads: Optional[int] = None
    source: Optional[BlobSource] = None
    wave: Optional[Wave] = None
    # Set if the entry is a rollback.
    undoes: Optional[Undone] = None
    # For the history: whether the version was the device's shadow, and the version's --meta.
    promotes: bool = False
    meta: Dict[str, str] = {}
    # The number of the key list when it was signed.
    epoch: int = 0
    # For an upgrade: the `Platform.installation` that it is for. No other one takes it.
    installation: Optional[str] = None
    # For an upgrade: the new agent's version, for other hosts. A device reads the manifest.
    agent: Optional[str] = None

    def __post_init__(self) -> None:
        if not (is_name(model_of(self.model)) or is_upgrade(self.model)):
            raise ValueError(f"{self.model[:80]!r} is not a model name")
        if self.version is not None:
            check_digest(self.version)
        if self.max_threads is not None and self.max_threads < 1:
            raise ValueError(f"a model cannot run on {self.max_threads} threads")

    def __hash__(self) -> int:
        """The default would fail on `meta`, which is a dict."""
        return hash((self.model, self.sequence, self.version))


class Request(Message, frozen=True):
    """The envelope of a `Query`. It stays untyped, so that an agent can answer an unknown one."""

    kind = "request"
    id: str
    action: str
    # From the device's `Hello`, which only "hello" itself may lack. It dates a replayed request.
    session: Optional[str] = None
    arguments: Dict[str, Any] = {}

    @classmethod
    def of(cls, query: Query[Any], id: str, session: str | None = None) -> Request:
        return cls(id, query.action, session, to_builtins(query))


# Not signed as a whole: an entry vouches for a catalog by its hash.


class Desired(Message, frozen=True):
    kind = "desired state"
    keys: Tuple[Signed, ...] = ()
    entries: Tuple[Signed, ...] = ()


class Parcel(Struct, frozen=True, omit_defaults=True):
    """A file as it travels: compressed, or as a delta against the file `base`."""

    file: Blob
    data: Blob
    # The SHA-256 of each piece of `data`, end to end. None when there is only one piece.
    index: Optional[Blob] = None
    base: Optional[Blob] = None

    @property
    def blobs(self) -> Tuple[Blob, ...]:
        """What a sender holds for it."""
        return (self.data,) if self.index is None else (self.data, self.index)


class Catalog(Message, frozen=True):
    """The ways to get a version's manifest and files."""

    kind = "catalog"
    seal: Seal
    parcels: Tuple[Parcel, ...]
    # Set if `parcels` has only what an update changes: the catalog that has every file.
    whole: Optional[Blob] = None


# Signed by the device.


class Want(Message, frozen=True):
    kind = "want"
    version: str
    blob: str
    first: int
    count: int

    def __post_init__(self) -> None:
        check_digest(self.version)
        check_digest(self.blob)
        if not (0 <= self.first < 2**31 and 0 < self.count <= PIECES_IN_FLIGHT):
            raise ValueError(f"cannot serve {self.count} pieces from piece {self.first}")


class ReportedModel(Struct, frozen=True, kw_only=True, omit_defaults=True):
    # The highest entry that the device has seen, and what became of it.
    entry: Optional[Signed] = None
    sequence: int = 0
    # `edge-agent load` has replaced the entry, and the state is that bundle's.
    loaded_by_hand: bool = False
    state: str
    reason: Optional[str] = None
    bytes_received: int = 0
    # Why data came through the broker, although the entry names a blob store.
    detour: Optional[str] = None
    # The race that got the entry rejected, and the member that ran it.
    race: Optional[Race] = None
    member: str = ONLY
    # What apps get, whatever became of the entry, and what is wrong with it.
    active: Optional[Installed] = None
    previous: Optional[Installed] = None
    problem: Optional[str] = None
    # The active version's metrics, from its last change of health or some hours ago.
    figures: Optional[Figures] = None
    # The versions that apps run, while some app has stayed on another than the active one.
    app_versions: Tuple[str, ...] = ()


class Platform(Struct, frozen=True, omit_defaults=True):
    """What was installed over ssh, which every upgrade builds on. `Board` has the rest."""

    # It changes with each such installation, and when the device loses its record of upgrades.
    installation: str
    # The version of glibc, such as "2.36". None with another C library.
    glibc: Optional[str] = None
    # The versions of all that edgeship and its HTTP server require, by normalised name.
    packages: Dict[str, str] = {}


class Change(Struct, frozen=True, array_like=True):
    """Something that a device did. It is a list on the wire, since each report repeats it."""

    model: str
    # That of the entry that led to it, or 0.
    sequence: int
    # A `ChangeKind`.
    kind: str
    # The version that runs afterwards, or else the one that was rejected or had a variant demoted.
    version: Optional[str]
    reason: Optional[str] = None
    # The variant that was demoted.
    variant: str = ""
    # The start of the agent in which it happened, and how many seconds into it, if that is known.
    start: int = 0
    seconds: Optional[float] = None


class Changes(Struct, frozen=True, omit_defaults=True):
    """A device's own record of its latest changes, for hosts that were not listening."""

    # Random, and new whenever the record begins again.
    series: str
    # How many there have been. `latest` has the last of them, oldest first.
    count: int = 0
    latest: Tuple[Change, ...] = ()


class Report(Message, frozen=True):
    kind = "report"
    # Starts of the agent, and reports since: devices have no clock to order them by.
    counter: Tuple[int, int]
    agent: str
    board: Board
    capabilities: Tuple[Capability, ...] = ()
    models: Dict[str, ReportedModel] = {}
    # Another device has lately connected with this one's key.
    twin: bool = False
    # Why the agent cannot read what it was last sent, until it is upgraded.
    too_new: Optional[str] = None
    # What the agent can do: see features.py.
    features: Tuple[str, ...] = ()
    # The key lists that it holds, from which a host that is behind catches up.
    keys: Tuple[Signed, ...] = ()
    # The inputs that wait for `edge collect`, and why the last could not be written.
    captures: Tuple[Waiting, ...] = ()
    capture_fault: Optional[str] = None
    # The free bytes on the store's disk when the report was made, and whether those are too few.
    free_disk: Optional[int] = None
    low_disk: bool = False
    # The hash of the running agent's wheel. Only an agent under the launcher has these two.
    build: Optional[str] = None
    platform: Optional[Platform] = None
    changes: Optional[Changes] = None
    # The seconds since the agent started, when the report was made. Hosts date `changes` by it.
    uptime: Optional[float] = None


class Activity(Message, frozen=True):
    """What the device is doing about an entry. Sent often, so kept small."""

    kind = "activity"
    model: str
    sequence: int
    text: str
    bytes_received: int = 0


class Presence(Message, frozen=True):
    """Whether a device is online. The broker notices a dead link only after 1.5 keepalives."""

    kind = "presence"
    online: bool


class Reply(Message, frozen=True):
    kind = "reply"
    id: str
    body: Any = None
    error: Optional[str] = None


class Hello(Struct, frozen=True):
    """The body of the reply to "hello": proof that the device is online, and of its last report."""

    session: str
    counter: Tuple[int, int]
    sensors: Sensors
    # The current metrics, by model.
    figures: Dict[str, Figures] = {}
    activity: Optional[Activity] = None
    # The versions that apps run, by model.
    app_versions: Dict[str, Tuple[str, ...]] = {}
    free_disk: Optional[int] = None
    uptime: Optional[float] = None


class HelloRequest(Query[Hello], frozen=True):
    action = "hello"
