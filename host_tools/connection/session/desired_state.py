"""Keeps each device's entries merged among a session, the broker and this host's home."""

from host_tools.connection.session.loop import SessionLoop
from host_tools.connection.session.peer import Peer
from host_tools.fleet.home import log_refusal
from host_tools.fleet.order_store import ordered_models
from sdk.base.formats import is_name, is_too_new
from sdk.errors import EdgeError, TrustError
from sdk.protocol import wire
from sdk.protocol.channels import Channel
from sdk.protocol.entries import claimed_entries
from sdk.protocol.messages import Desired


class DesiredState:
    """Publishes each device's merged entries whenever the broker lacks any of them.

    MQTT has no compare-and-swap, so another host may overwrite them at any time. With `read_only`,
    nothing is published.
    """

    def __init__(self, loop: SessionLoop, *, read_only: bool) -> None:
        self._loop = loop
        self._fleet = loop.fleet
        self._read_only = read_only
        # The models that standing orders give. A long session renews them.
        self.ordered = ordered_models(loop.fleet)
        # The devices whose desired state was not published, because the link's queue was full.
        self._unsent: list[str] = []
        # The devices whose entries may have changed since they were last saved.
        self._touched: dict[str, Peer] = {}

    def take(self, peer: Peer, payload: bytes, *, must_read: bool) -> None:
        """Merge in the broker's document. With `must_read`, a newer format is an error."""
        peer.retained, refusals = None, list[TrustError]()
        try:
            if payload:
                peer.retained = wire.decode(payload, Desired)
                self._fleet.learn_keys(peer.retained.keys)
                peer.learn(peer.retained.entries, self._fleet.trust, refusals.append)
        except TrustError as error:
            refusals.append(error)
        too_new = [each for each in refusals if is_too_new(each)]
        peer.too_new = bool(too_new)
        if too_new and must_read:
            raise EdgeError(f"For device '{peer.device.name}', {too_new[0]}") from too_new[0]
        for refusal in refusals:
            log_refusal(refusal)
        if peer.retained == peer.published:
            peer.published = None
        self.merge(peer)

    def merge(self, peer: Peer) -> None:
        """Publish the device's entries, unless the broker has them all."""
        peer.follow(self._fleet.trust)
        self._touched[peer.device.name] = peer
        if self._read_only or peer.too_new or not self._loop.is_caught_up(peer):
            return
        desired = peer.desired(self._fleet.trust, self.ordered)
        if _covers(peer.retained, desired) or _covers(peer.published, desired):
            return
        # An old host or hub erases the entry of a shadow or an upgrade on sight. So that the two do
        # not overwrite each other without end, it is put back only when the device has news.
        occasion = (desired, peer.present, peer.report and peer.report.counter)
        if occasion == peer.published_on and _covers(peer.retained, _only_models(desired)):
            return
        if self._loop.publish(peer, Channel.DESIRED, wire.encode(desired)):
            peer.published, peer.published_on = desired, occasion
        elif peer.device.name not in self._unsent:
            self._unsent.append(peer.device.name)

    def send_unsent(self) -> None:
        """Publish the documents that did not fit into the link's queue, until it is full again."""
        while self._unsent:
            if peer := self._loop.peers.get(name := self._unsent.pop()):
                self.merge(peer)
            if self._unsent[-1:] == [name]:
                break

    def take_changed(self) -> list[Peer]:
        """Return the devices whose entries have changed since the last call, and need saving."""
        touched, self._touched = self._touched, {}
        return [peer for peer in touched.values() if peer.entries_to_save() != peer.stored]


def _only_models(desired: Desired) -> Desired:
    entries = claimed_entries(desired.entries)
    return Desired(desired.keys, tuple(it.signed for it in entries if is_name(it.entry.model)))


def _covers(document: Desired | None, ours: Desired) -> bool:
    """Whether `document` has all our entries.

    It may have more, or two hosts would overwrite each other's documents without end.
    """
    return (
        document is not None
        and document.keys == ours.keys
        and set(document.entries).issuperset(ours.entries)
    )
