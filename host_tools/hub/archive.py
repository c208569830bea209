"""What the broker retains for each device, as it was signed, kept on disk to be put back."""

from contextlib import suppress
from typing import NamedTuple

from host_tools.fleet.connection.peer import Peer
from host_tools.fleet.connection.session import Session
from host_tools.fleet.devices import Device
from sdk.errors import TrustError
from sdk.protocol import wire
from sdk.protocol.messages import Desired, Report
from sdk.protocol.topics import Channel


class _Kept(NamedTuple):
    desired: Desired
    report: bytes | None


class Archive:
    """An observer of the hub's session. The session itself mends the desired documents."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._kept: dict[str, _Kept] = {}
        self._unsaved: dict[str, Peer] = {}
        # Reports that we have put back, until the broker's copy is seen again.
        self._restored: dict[str, bytes] = {}
        session.observers.append(self._observe)

    def recall(self, device: Device) -> Peer:
        """The device as it was last known."""
        peer, fleet = Peer(device), self._session.fleet
        kept = _Kept(Desired(), None)
        if found := self._session.history.retained(device):
            with suppress(TrustError):  # A damaged row is as good as none.
                kept = _Kept(wire.decode(found[0], Desired), found[1])
        peer.learn(kept.desired.entries, fleet.trust)
        self._kept[device.name] = kept
        self._offer(peer)
        return peer

    def drop(self, name: str, *, removed: bool) -> None:
        """Stop following a device. One that was `removed` leaves nothing, here or on the broker."""
        self.save()
        if removed:
            # Its owner has cleared these, and we may have put them back meanwhile.
            for channel in (Channel.DESIRED, Channel.REPORT):
                self._session.publish(self._session.peers[name], channel, b"", retain=True)
            self._session.history.forget(name)
        self._session.drop_peer(name)
        del self._kept[name]
        self._restored.pop(name, None)

    def save(self) -> None:
        if self._unsaved:
            with self._session.history.batch():
                for name, peer in self._unsaved.items():
                    desired, report = self._kept[name]
                    self._session.history.keep_retained(peer.device, wire.encode(desired), report)
            self._unsaved.clear()

    def _observe(self, peer: Peer) -> None:
        name = peer.device.name
        kept, seen = self._kept[name], peer.retained_report
        report = seen if seen and seen != kept.report and self._is_latest(peer, seen) else None
        entries = tuple(each.signed for each in peer.entries.values())
        if (now := _Kept(Desired(entries=entries), report or kept.report)) != kept:
            self._kept[name], self._unsaved[name] = now, peer
            self._offer(peer)
        if not self._session.is_caught_up(peer):
            self._restored.pop(name, None)
        elif now.report is not None:
            self._restore(peer, now.report)

    def _restore(self, peer: Peer, report: bytes) -> None:
        """Fill a gap. The device's own may have come just before ours: then that goes back too."""
        name, seen = peer.device.name, peer.retained_report
        ours = self._restored.get(name)
        if ours is not None and seen != ours:
            return
        self._restored.pop(name, None)
        lacking = seen != report and seen == ours
        if lacking and self._session.publish(peer, Channel.REPORT, report, retain=True):
            self._restored[name] = report

    def _is_latest(self, peer: Peer, signed: bytes) -> bool:
        device, fleet = peer.device, self._session.fleet.id
        try:
            return wire.verify(signed, Report, [device.key], fleet, device.name) == peer.report
        except TrustError:
            return False

    @staticmethod
    def _offer(peer: Peer) -> None:
        """A device is served only what it is to have."""
        peer.offered = {each.entry.version for each in peer.entries.values() if each.entry.version}
