"""Keeps the fleet view up to date, from the broker and from what other commands record."""

import logging
import threading
import time
from contextlib import ExitStack, closing
from dataclasses import replace

import msgspec

from host_tools.connection.session.peer import Peer
from host_tools.connection.session.saved_entries import recall
from host_tools.connection.session.session import Session
from host_tools.dashboard.fleet_view import Card, DataSource, FleetView
from host_tools.dashboard.rows import device_row
from host_tools.fleet.devices import Device, all_devices
from host_tools.fleet.history import History, open_history
from host_tools.fleet.home import Fleet
from host_tools.fleet.key_secret import secret_in_environment
from host_tools.fleet.sync import FleetSync
from host_tools.monitoring.model_status import ModelStatus
from host_tools.monitoring.status import device_status
from sdk.base.paths import edge_home, local_store
from sdk.base.states import EntryState
from sdk.base.text import one_line
from sdk.bundle.manifest import short
from sdk.bundle.release import split_name
from sdk.errors import EdgeError
from sdk.hardware.sensors import Sensors
from sdk.ipc.client import read_metrics
from sdk.protocol.messages import Hello
from sdk.store.reader import Store

log = logging.getLogger("edgeship")
_ROUND_SECONDS = 0.5
_RETRY_SECONDS = 2
_REFRESH_SECONDS = 10
_RECENT_SECONDS = 24 * 3600


def open_fleet() -> Fleet | None:
    """Return the fleet, or None if there is none. Unlike `Fleet.open`, this never creates one."""
    empty = not (edge_home() / "fleet.json").exists() and secret_in_environment() is None
    return None if empty else Fleet.open(create=False)


def keep_current(view: FleetView, stopping: threading.Event) -> None:
    """Update `view` until `stopping` is set. Errors are shown on the page, and retried."""
    while not stopping.is_set():
        try:
            if (fleet := open_fleet()) is None:
                stopping.wait(_ROUND_SECONDS)
                continue
            with ExitStack() as stack:
                history = stack.enter_context(open_history(fleet))
                fleet_sync = stack.enter_context(FleetSync(fleet, wait=False))
                session = stack.enter_context(closing(Session(fleet, history, [], read_only=True)))
                _Watcher(view, session, fleet_sync).run(stopping)
        except Exception as error:
            if (fault := one_line(error)) != view.source.fault:
                expected = isinstance(error, (EdgeError, OSError))
                log.warning("The fleet cannot be read: %s", fault, exc_info=not expected)
            view.source = DataSource(view.source.home, view.source.fleet, fault=fault)
            stopping.wait(_RETRY_SECONDS)


class _Watcher:
    def __init__(self, view: FleetView, session: Session, fleet_sync: FleetSync) -> None:
        self._view, self._session, self._fleet_sync = view, session, fleet_sync
        self._fleet = session.fleet
        self._broker = self._fleet.settings.broker
        # The devices that are connected only while a command runs: `local`, and tunnelled ones.
        self._on_demand: list[Device] = []
        self._changed: set[str] = set()
        session.observers.append(lambda peer: self._changed.add(peer.device.name))

    def run(self, stopping: threading.Event) -> None:
        """Run until `stopping` is set, or the fleet moves to another broker."""
        self._read_roster()
        while not stopping.is_set() and self._fleet.settings.broker == self._broker:
            self._show()
            self._session.wait(stopping.is_set, _ROUND_SECONDS)
            if self._fleet_sync.poll() or not self._has_local():
                self._read_roster()
            self._refresh_watched()

    def _has_local(self) -> bool:
        """Whether `local` is listed, if it exists. `FleetSync` does not report its enrolment."""
        return any(device.is_local for device in self._on_demand) or not local_store().exists()

    def _read_roster(self) -> None:
        session, devices = self._session, all_devices(self._fleet)
        linked = {
            device.name: device
            for device in devices
            if self._broker and not (device.is_local or device.tunnel_port)
        }
        self._on_demand = [device for device in devices if device.name not in linked]
        for name, peer in list(session.peers.items()):
            if linked.get(name) != peer.device:
                session.drop_peer(name)
        if self._broker and (new := linked.keys() - session.peers.keys()):
            session.add_peers(self._broker, [Peer(linked[name]) for name in sorted(new)])
            self._changed |= new
        self._view.keep_only({device.name for device in devices})

    def _refresh_watched(self) -> None:
        """Ask the devices that someone is looking at for their metrics.

        Reports bring metrics only every few hours, and asking every device would cost too much
        data.
        """
        for name in self._view.watched():
            peer = self._session.peers.get(name)
            due = peer and peer.online and time.monotonic() - peer.greeted_at > _REFRESH_SECONDS
            if peer and due and self._can_sign():
                self._session.refresh(peer)

    def _can_sign(self) -> bool:
        try:
            return self._fleet.can_sign
        except EdgeError:  # The home has no keys.
            return False

    def _show(self) -> None:
        session, history = self._session, self._session.history
        changed, self._changed = self._changed, set()
        peers = [session.peers[name] for name in changed if name in session.peers]
        cards = [_card(peer, self._link_of(peer), history) for peer in peers]
        cards += [self._recorded_card(device) for device in self._on_demand]
        self._view.put(cards)
        fault = next(filter(None, map(session.link_fault, session.peers.values())), None)
        broker = self._broker.url if self._broker else None
        self._view.source = DataSource(str(self._fleet.folder), self._fleet.id, broker, fault)

    def _link_of(self, peer: Peer) -> str:
        if not self._session.is_caught_up(peer):
            return "unknown"
        return "online" if peer.online else "offline"

    def _recorded_card(self, device: Device) -> Card:
        history = self._session.history
        peer = recall(Peer(device), self._fleet, history)
        if device.is_local and peer.report:
            try:
                figures = read_metrics(Store(local_store()))
            except EdgeError:  # No agent runs between commands, unless the user keeps one.
                return _card(peer, "idle", history)
            peer.hello = Hello("", peer.report.counter, Sensors(), figures)
            history.keep_metrics(device, figures)
        return _card(peer, "online" if peer.online else "idle", history)


def _card(peer: Peer, link: str, history: History) -> Card:
    last = history.last_report(peer.device)
    status = device_status(peer, last.seen if last else None)
    models = tuple(_with_recorded_metrics(each, peer, history) for each in status.models)
    status = replace(status, models=models)
    entries = {model: each.entry for model, each in peer.entries.items()}
    reports = peer.report.models if peer.report else {}
    lost = {model: each.race for model, each in reports.items() if each.race}
    return Card(device_row(status, link, entries), status, entries, lost)


def _with_recorded_metrics(model: ModelStatus, peer: Peer, history: History) -> ModelStatus:
    """Use the history's metrics if they are newer, as after another command's hello."""
    if model.members:
        members = (_with_recorded_metrics(each, peer, history) for each in model.members)
        return replace(model, members=tuple(members))
    known = peer.entries.get(split_name(model.model)[0])
    given_at = known.entry.sequence / 1000 if known and model.state == EntryState.ACTIVE else 0
    since = max(given_at, time.time() - _RECENT_SECONDS)
    points = history.latencies(model.model, peer.device.name, since)
    if not (points and (reported := model.figures)):
        return model
    last = points[-1]
    if short(last.version) != reported.version or last.calls <= reported.calls:
        return model
    newer = {name: getattr(last, name) for name in ("calls", "errors", "p50_ms", "p95_ms")}
    return replace(model, figures=msgspec.structs.replace(reported, **newer, p99_ms=None))
