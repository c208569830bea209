"""Keeps the fleet view up to date, from the broker and from what other commands record."""

import logging
import threading
import time
from contextlib import ExitStack, closing
from dataclasses import replace

from host_tools.connection.session.peer import Peer
from host_tools.connection.session.saved_entries import recall
from host_tools.connection.session.session import Session
from host_tools.dashboard.asking import Asking
from host_tools.dashboard.cards import Card, card_of
from host_tools.dashboard.fleet_view import DataSource, FleetView
from host_tools.dashboard.pulse import Pulse
from host_tools.dashboard.rows import Link
from host_tools.fleet.devices import Device, all_devices
from host_tools.fleet.history import open_history
from host_tools.fleet.home import Fleet
from host_tools.fleet.key_secret import secret_in_environment
from host_tools.fleet.sync import FleetSync
from host_tools.monitoring.status import status
from sdk.base.paths import LOCAL_DEVICE, edge_home, local_store
from sdk.base.text import one_line
from sdk.errors import EdgeError
from sdk.hardware.sensors import Sensors
from sdk.ipc.client import read_metrics
from sdk.protocol.messages import Hello
from sdk.store.reader import Store

log = logging.getLogger("edgeship")
_ROUND_SECONDS = 0.5
_RETRY_SECONDS = 2
# With no message from a device, its card is still made again this often: time alone can change it.
_REVIEW_SECONDS = 60
_LOCAL_REPORT_SECONDS = 30
_LEAST_SLEEP_SECONDS = 5


def open_fleet() -> Fleet | None:
    """Return the fleet, or None if there is none. Unlike `Fleet.open`, this never creates one."""
    empty = not (edge_home() / "fleet.json").exists() and secret_in_environment() is None
    return None if empty else Fleet.open(create=False)


def keep_current(view: FleetView, stopping: threading.Event) -> None:
    """Update `view` until `stopping` is set. Errors are shown on the page, and retried."""
    # It outlives the connections, or each new start would ask the devices as often as the first.
    asking = Asking()
    while not stopping.is_set():
        try:
            if (fleet := open_fleet()) is None:
                stopping.wait(_ROUND_SECONDS)
                continue
            with ExitStack() as stack:
                history = stack.enter_context(open_history(fleet))
                fleet_sync = stack.enter_context(FleetSync(fleet, wait=False))
                session = stack.enter_context(closing(Session(fleet, history, [], read_only=True)))
                broker = fleet.settings.broker
                pulse = stack.enter_context(closing(Pulse(fleet, broker))) if broker else None
                _Watcher(view, session, fleet_sync, pulse, asking).run(stopping)
        except Exception as error:
            if (fault := one_line(error)) != view.source.fault:
                expected = isinstance(error, (EdgeError, OSError))
                log.warning("The fleet cannot be read: %s", fault, exc_info=not expected)
            view.source = DataSource(view.source.home, view.source.fleet, fault=fault)
            asking.excuse(time.monotonic())
            stopping.wait(_RETRY_SECONDS)


class _Watcher:
    def __init__(
        self,
        view: FleetView,
        session: Session,
        fleet_sync: FleetSync,
        pulse: Pulse | None,
        asking: Asking,
    ) -> None:
        self._view, self._session, self._fleet_sync, self._pulse = view, session, fleet_sync, pulse
        self._fleet = session.fleet
        self._broker = self._fleet.settings.broker
        self._asking = asking
        # The devices that are connected only while a command runs: `local`, and tunnelled ones.
        self._on_demand: list[Device] = []
        self._changed: set[str] = set()
        self._links: dict[str, Link] = {}
        self._review_at = self._local_report_at = 0.0
        session.observers.append(lambda peer: self._changed.add(peer.device.name))

    def run(self, stopping: threading.Event) -> None:
        """Run until `stopping` is set, the fleet moves to another broker, or this computer wakes.

        After a sleep the connections are dead, and their keepalives would take minutes to tell.
        """
        self._read_roster()
        offset = _clock_offset()
        while not stopping.is_set():
            before, offset = offset, _clock_offset()
            slept = max(0, offset - before)
            if slept > _LEAST_SLEEP_SECONDS or self._fleet.settings.broker != self._broker:
                self._show(is_following=False)
                self._view.source = replace(self._check_source(), confirmed=False)
                self._asking.resume(time.monotonic(), slept)
                return
            source = self._check_source()
            self._show(is_following=source.fault is None)
            self._view.source = source
            if self._pulse and self._view.is_page_open:
                self._pulse.beat(can_sign=source.can_ask)
                if source.can_ask and source.confirmed:
                    self._ask_devices()
            self._session.wait(stopping.is_set, _ROUND_SECONDS)
            if self._fleet_sync.poll() or not self._has_local():
                self._read_roster()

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
        self._asking.keep_only(linked)
        self._view.keep_only({device.name for device in devices})

    def _check_source(self) -> DataSource:
        session, pulse = self._session, self._pulse
        fault, behind = None, [it for it in session.peers.values() if not session.is_caught_up(it)]
        if pulse is not None:
            pulse.listen()
            why = next(filter(None, map(session.link_fault, behind)), None)
            if fault := pulse.broker_fault or (why and pulse.describe(why)):
                self._asking.excuse(time.monotonic())
        return DataSource(
            home=str(self._fleet.folder),
            fleet=self._fleet.id,
            broker=self._broker.url if self._broker else None,
            confirmed=pulse is not None and pulse.is_confirmed and not (fault or behind),
            can_ask=self._can_sign(),
            fault=fault,
            hub_fault=pulse.hub_fault if pulse else None,
            checked_at=time.time(),
        )

    def _ask_devices(self) -> None:
        online = (peer for peer in self._session.peers.values() if peer.online)
        for peer in self._asking.choose(online, self._view.on_view(), time.monotonic()):
            self._session.refresh(peer)

    def _can_sign(self) -> bool:
        try:
            return self._fleet.can_sign
        except EdgeError:  # The home has no keys.
            return False

    def _show(self, *, is_following: bool) -> None:
        session, now = self._session, time.monotonic()
        peers = session.peers
        links = {name: self._link_of(peer, now, is_following) for name, peer in peers.items()}
        changed = self._changed | {name for name in links if links[name] != self._links.get(name)}
        if is_review := now >= self._review_at:
            changed, self._review_at = set(links), now + _REVIEW_SECONDS
        self._changed, self._links = set(), links
        cards = []
        for name in changed & links.keys():
            if peers[name].hello_at > peers[name].greeted_at:  # It has answered since it could not.
                peers[name].unreachable = None
            cards.append(card_of(peers[name], links[name], session.history))
        if is_review or self._view.is_page_open:
            cards.extend(map(self._recorded_card, self._on_demand))
        self._view.put(cards)

    def _link_of(self, peer: Peer, now: float, is_following: bool) -> Link:
        if not (is_following and self._session.is_caught_up(peer)):
            # Losing the broker is no news of a device, so it does not end a trouble.
            last = self._links.get(peer.device.name)
            return last if last in ("offline", "silent") else "unknown"
        if not peer.online:
            return "offline"
        return "silent" if self._asking.is_silent(peer, now) else "online"

    def _recorded_card(self, device: Device) -> Card:
        history = self._session.history
        peer = recall(Peer(device), self._fleet, history)
        if not (device.is_local and peer.report):
            return card_of(peer, "idle", history)
        store = Store(local_store())
        try:
            figures = read_metrics(store)
        except EdgeError:  # No agent runs between commands, unless the user keeps one.
            return card_of(peer, "idle", history)
        history.keep_metrics(device, figures)
        peer.hello = Hello("", peer.report.counter, Sensors(), free_disk=store.free_bytes())
        is_due = self._view.is_page_open and time.monotonic() >= self._local_report_at
        if is_due and self._can_sign():
            self._local_report_at = time.monotonic() + _LOCAL_REPORT_SECONDS
            threading.Thread(target=_take_local_report, daemon=True).start()
        return card_of(peer, "online", history)


def _clock_offset() -> float:
    """This grows while the computer sleeps, since the monotonic clock then stands still."""
    return time.time() - time.monotonic()


def _take_local_report() -> None:
    """Record what the local agent has done by itself, such as a rollback. It has no broker."""
    try:
        status(devices=[LOCAL_DEVICE])
    except (EdgeError, OSError) as error:
        log.warning("The local agent cannot be asked: %s", one_line(error))
