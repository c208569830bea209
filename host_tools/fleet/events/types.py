"""What the history answers with, whether this computer or the hub holds it."""

from datetime import datetime
from typing import Final

from msgspec import Struct

from sdk.limits import DEFAULT_EVENTS
from sdk.protocol.messages import Entry


class Action:
    """What an event is. These are plain strings, so that a reader accepts a later release's."""

    # What a key asked for, in a signed entry.
    DEPLOY: Final = "deploy"
    SHADOW: Final = "shadow"
    PROMOTE: Final = "promote"
    ROLLBACK: Final = "rollback"
    REMOVE: Final = "remove"
    UPGRADE: Final = "upgrade"
    ASKED: Final = (DEPLOY, SHADOW, PROMOTE, ROLLBACK, REMOVE, UPGRADE)

    # What happened on a device. After one of these, the event's version is the one that runs.
    ACTIVATED: Final = "activated"
    LOADED: Final = "loaded"
    ROLLED_BACK: Final = "rolled_back"
    REMOVED: Final = "removed"
    # The device was removed from the fleet, so nothing more is known of it.
    RETIRED: Final = "retired"
    SWITCHES: Final = (ACTIVATED, LOADED, ROLLED_BACK, REMOVED, RETIRED)

    REJECTED: Final = "rejected"
    DEMOTED: Final = "demoted"
    UPGRADED: Final = "upgraded"
    # The device made more changes than it remembers, while nobody listened.
    MISSED: Final = "missed"

    STORED: Final = (*ASKED, *SWITCHES, REJECTED, DEMOTED, UPGRADED, MISSED)

    # For a shadow, answers have these in the place of `REMOVE`, `ACTIVATED` and `REMOVED`, so that
    # nobody takes them for a change in what apps get.
    END_SHADOW: Final = "end_shadow"
    SHADOWED: Final = "shadowed"
    SHADOW_ENDED: Final = "shadow_ended"


class Event(Struct, frozen=True, kw_only=True):
    """Something that a key asked of one device, or that the device did."""

    # When it happened. If that is not `exact`, it happened between `earliest` and this time.
    time: datetime
    exact: bool
    # None if the time is exact, or if there is no telling how long ago it was.
    earliest: datetime | None
    device: str
    # None if the event is about the agent, or the whole device.
    model: str | None
    # True if it is about the model's shadow.
    shadow: bool
    version: str | None
    action: str
    # The name of the key that asked for it. None if nobody did, or the request is not on record.
    key: str | None
    # The version's --meta. For an upgrade, `agent` is the new agent's version number.
    meta: dict[str, str]
    reason: str | None


class Running(Struct, frozen=True, kw_only=True):
    """What one device ran under one model's name at some moment."""

    device: str
    model: str
    shadow: bool
    # The version that it was last known to have switched to. None if there was none.
    version: str | None
    since: datetime | None
    # The key that deployed the version there, and the version's --meta.
    key: str | None
    meta: dict[str, str]
    # False if the device may have switched by then. If a switch is on record whose time is not
    # exact, `maybe` has its version, or None for a removal.
    certain: bool
    maybe: tuple[str | None, ...]
    # The version that it had last been asked to run. None after a removal.
    asked: str | None
    # Set if the device has not been heard from since before that moment.
    silent_since: datetime | None


class VersionUse(Struct, frozen=True, kw_only=True):
    """A version that has been deployed under a model's name, or loaded by hand."""

    model: str
    version: str
    first_used: datetime
    # When a device was last asked for it, switched to it or left it. It may still run.
    last_used: datetime
    # The key that first deployed it.
    key: str | None
    meta: dict[str, str]
    # The last entry that asked for it, without what concerns only one device or rollout, and the
    # target of that entry's device.
    entry: Entry | None
    target: str | None


class EventsQuery(Struct, frozen=True, tag=True):
    model: str | None = None
    devices: tuple[str, ...] = ()
    # Here and below, times are in milliseconds since 1970.
    since: int | None = None
    until: int | None = None
    limit: int = DEFAULT_EVENTS


class RunningQuery(Struct, frozen=True, tag=True):
    at: int
    model: str | None = None
    devices: tuple[str, ...] = ()


class VersionsQuery(Struct, frozen=True, tag=True):
    model: str | None = None


class NamesQuery(Struct, frozen=True, tag=True):
    """Asks for the models and devices that the history knows."""


Query = EventsQuery | RunningQuery | VersionsQuery | NamesQuery


class Found(Struct, frozen=True, omit_defaults=True):
    """The answer to a query, which fills only its own fields."""

    events: tuple[Event, ...] = ()
    running: tuple[Running, ...] = ()
    versions: tuple[VersionUse, ...] = ()
    models: tuple[str, ...] = ()
    devices: tuple[str, ...] = ()
    # The devices asked about whose agents keep no record of their own changes.
    old_agents: tuple[str, ...] = ()
