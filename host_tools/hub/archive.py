"""Saves each device's signed report on disk, and restores it if the broker loses it."""

import time

from host_tools.base.times import now_ms
from host_tools.connection.session.peer import Peer
from host_tools.connection.session.saved_entries import recall
from host_tools.connection.session.session import Session
from host_tools.fleet.devices import Device
from sdk.errors import TrustError
from sdk.protocol import wire
from sdk.protocol.channels import Channel
from sdk.protocol.messages import Desired, Report

_TEND_SECONDS = 60


class Archive:
    """Observes the hub's session, which itself saves and repairs the desired state."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._reports: dict[str, bytes | None] = {}
        self._unsaved: dict[str, Peer] = {}
        # Reports that we have put back, until the broker's copy is seen again.
        self._restored: dict[str, bytes] = {}
        self._tend_at = 0.0
        session.observers.append(self._observe)

    def recall(self, device: Device) -> Peer:
        """Return a peer with the device's last known state."""
        history = self._session.history
        peer, row = recall(Peer(device), self._session.fleet, history), history.retained(device)
        self._reports[device.name] = row[1] if row else None
        self._offer(peer)
        return peer

    def drop(self, name: str, *, removed: bool) -> None:
        """Stop following a device. If it was `removed`, erase its data here and on the broker."""
        self.save()
        if removed:
            # Its owner has cleared these, and we may have put them back meanwhile.
            for channel in (Channel.DESIRED, Channel.REPORT):
                self._session.publish(self._session.peers[name], channel, b"")
            self._session.history.forget(name)
        self._session.drop_peer(name)
        del self._reports[name]
        self._restored.pop(name, None)

    def save(self) -> None:
        history = self._session.history
        if self._unsaved:
            with history.batch():
                for name, peer in self._unsaved.items():
                    row = history.retained(peer.device)
                    desired = row[0] if row else wire.encode(Desired())
                    history.keep_retained(peer.device, desired, self._reports[name])
            self._unsaved.clear()

    def tend_history(self, *, has_new_roster: bool) -> None:
        """Note which devices are still connected, and which have left the fleet."""
        session, history = self._session, self._session.history
        if has_new_roster or time.monotonic() > self._tend_at:
            self._tend_at = time.monotonic() + _TEND_SECONDS
            history.tidy_events(session.fleet)
            with history.batch():
                connected = (name for name, peer in session.peers.items() if peer.present)
                history.events.note_connected(connected, now_ms())

    def _observe(self, peer: Peer) -> None:
        name, seen = peer.device.name, peer.retained_report
        if seen and seen != self._reports[name] and self._is_latest(peer, seen):
            self._reports[name], self._unsaved[name] = seen, peer
        self._offer(peer)
        if not self._session.is_caught_up(peer):
            self._restored.pop(name, None)
        elif (report := self._reports[name]) is not None:
            self._restore(peer, report)

    def _restore(self, peer: Peer, report: bytes) -> None:
        """Republish a report that the broker lacks.

        If the device's own newer report arrived just before ours, that one is republished too.
        """
        name, seen = peer.device.name, peer.retained_report
        ours = self._restored.get(name)
        if ours is not None and seen != ours:
            return
        self._restored.pop(name, None)
        lacking = seen != report and seen == ours
        if lacking and self._session.publish(peer, Channel.REPORT, report):
            self._restored[name] = report

    def _is_latest(self, peer: Peer, signed: bytes) -> bool:
        device, fleet = peer.device, self._session.fleet.id
        try:
            return wire.verify(signed, Report, [device.key], fleet, device.name) == peer.report
        except TrustError:
            return False

    @staticmethod
    def _offer(peer: Peer) -> None:
        """Serve a device only the versions that its entries name."""
        peer.offered = {each.entry.version for each in peer.entries.values() if each.entry.version}
