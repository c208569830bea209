"""Gathers all that the page shows of one device, from a peer and from the history."""

import time
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

import msgspec

from host_tools.connection.session.peer import Peer
from host_tools.dashboard.rows import DeviceRow, Link, device_row
from host_tools.fleet.history import History, LastMetrics
from host_tools.monitoring.model_status import ModelStatus, current_hello
from host_tools.monitoring.status import DeviceStatus, device_status
from sdk.base.formats import is_upgrade
from sdk.bundle.manifest import short
from sdk.hardware.sensors import Sensors
from sdk.limits import DASHBOARD_ASK_SECONDS
from sdk.protocol.messages import Entry, Hello
from sdk.store.race_results import Candidate, Race, describe_placement

_SILENT = (
    "The broker lists the agent as connected, but it has not answered the last questions. Check "
    "the device's power and its link."
)


@dataclass(frozen=True)
class Lane:
    candidate: Candidate
    place: str


@dataclass(frozen=True)
class ModelDetail:
    race: list[Lane]
    # The race that got the last entry rejected.
    lost_race: list[Lane]
    # What the audit has found, and how a canary compares with its last version, in words.
    audit: str | None
    against_previous: str | None


class Card(NamedTuple):
    row: DeviceRow
    status: DeviceStatus
    entries: Mapping[str, Entry]
    details: Mapping[str, ModelDetail]


def card_of(peer: Peer, link: Link, history: History) -> Card:
    last_report = history.last_report(peer.device)
    # With no agent, the local store says more than an old answer does.
    reads_store = peer.device.is_local and link == "idle"
    last = LastMetrics({}, 0) if reads_store else history.last_metrics(peer.device)
    shown = replace(peer, hello=None if reads_store else _hello_with(last, peer))
    status = replace(
        device_status(shown, last_report.seen if last_report else None),
        online=link == "online",
        # A fault of the broker is shown once, and not for each device.
        unreachable={"silent": _SILENT, "online": peer.unreachable}.get(link),
        sensors=_sensors(peer),
    )
    entries = {name: each.entry for name, each in peer.entries.items() if not is_upgrade(name)}
    details = {
        each.model: _detail(each, report.race if (report := peer.model(each.model)) else None)
        for model in status.models
        for each in (model, *model.members)
    }
    return Card(device_row(status, link, entries, last), status, entries, details)


def _sensors(peer: Peer) -> Sensors | None:
    """Readings are shown with their age, but an old one does not show that a trouble lasts."""
    if peer.hello is None:
        return None
    is_recent = time.monotonic() - peer.hello_at < 2 * DASHBOARD_ASK_SECONDS
    sensors = peer.hello.sensors
    return sensors if is_recent else msgspec.structs.replace(sensors, throttled=None)


def _hello_with(last: LastMetrics, peer: Peer) -> Hello | None:
    """Return a hello with the newest metrics, whichever command asked for them."""
    if (report := peer.report) is None:
        return None
    hello = current_hello(peer) or Hello(
        "",
        report.counter,
        Sensors(),
        app_versions={name: each.app_versions for name, each in report.models.items()},
        free_disk=report.free_disk,
    )
    return msgspec.structs.replace(hello, figures={**hello.figures, **last.figures})


def _detail(model: ModelStatus, lost: Race | None) -> ModelDetail:
    audit = model.figures.findings.audit if model.figures else None
    previous = model.figures.findings.previous if model.figures else None
    return ModelDetail(
        race=[Lane(each, describe_placement(each)) for each in model.candidates],
        lost_race=[Lane(each, describe_placement(each)) for each in (lost or Race()).candidates],
        audit=audit.words if audit else None,
        against_previous=f"{short(previous.version)} {previous.words}" if previous else None,
    )
