"""Hands the history every verified entry and report that a session takes in."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial

from msgspec.structs import replace

from host_tools.artifacts.version_store import VersionStore
from host_tools.base.times import now_ms
from host_tools.connection.session.peer import Peer
from host_tools.fleet.events.log import EventLog
from host_tools.fleet.events.outcomes import Clock, Sighting, take_report
from host_tools.fleet.events.requests import given_meta, request_record
from host_tools.fleet.home import Fleet
from sdk.base.formats import is_upgrade, shadow_of
from sdk.bundle.signing import Signed
from sdk.errors import EdgeError, TrustError
from sdk.protocol import wire
from sdk.protocol.entries import check_epoch
from sdk.protocol.messages import Entry
from sdk.protocol.records import UPGRADE


class Recorder:
    """It notes the time at once, and gives `later` the writing, for the session's next batch."""

    def __init__(
        self, fleet: Fleet, log: EventLog, later: Callable[[Callable[[], None]], None]
    ) -> None:
        self._fleet, self._log, self._later = fleet, log, later
        # By device: its current entries, as far as they are recorded.
        self._recorded: dict[str, set[Signed]] = {}
        self._meta: dict[str, dict[str, str]] = {}

    def described(self, peer: Peer, entry: Entry, store: VersionStore) -> Entry:
        """Add to a new entry what the history needs, so that its signature covers that too."""
        version, shadow = entry.version, peer.entries.get(shadow_of(entry.model))
        if version is None or is_upgrade(entry.model):
            return entry
        if version not in self._meta:
            self._meta[version] = {}
            with suppress(EdgeError, OSError):  # Then an earlier entry has told the history.
                self._meta[version] = given_meta(store.release(version))
        promotes = shadow is not None and shadow.entry.version == version
        return replace(entry, promotes=promotes, meta=self._meta[version] or entry.meta)

    def take_entries(self, peer: Peer, *, are_new: bool = False) -> None:
        """`are_new` says that those which it has not seen have only just been published."""
        held = {each.signed: each.entry for each in peer.entries.values()}
        reported = peer.report.models.values() if peer.report else ()
        known = {*held, *(each.entry for each in reported if each.entry)}
        records, now = [], now_ms()
        for signed in known - self._recorded.get(peer.device.name, set()):
            grant = self._fleet.trust.grant_of(signed.key)
            if grant and (entry := held.get(signed) or self._verified(peer, signed)):
                records.append(request_record(peer.device, entry, grant.name, now, is_new=are_new))
            else:  # A key list that is still to come may vouch for it.
                known.discard(signed)
        self._recorded[peer.device.name] = known
        if records:
            self._later(partial(self._log.add, sorted(records, key=lambda each: each.sequence)))

    def take_report(self, peer: Peer, *, is_new: bool) -> None:
        """`is_new` says that the device has only just published it."""
        if (report := peer.report) is not None:
            self._take(peer, is_new, report.counter[0], report.uptime if is_new else None)

    def take_confirmed_report(self, peer: Peer) -> None:
        """Take the report of a device that counts from zero again, as a hello has shown."""
        if peer.report is not None:
            self._take(peer, True, 0, None)

    def take_hello(self, peer: Peer) -> None:
        """Take the answer to this session's own hello. Any other could be a replay."""
        if (hello := peer.hello) is not None and peer.report is not None:
            self._take(peer, peer.report.counter == hello.counter, hello.counter[0], hello.uptime)

    def _take(self, peer: Peer, is_current: bool, start: int, uptime: float | None) -> None:
        assert peer.report is not None
        self.take_entries(peer)
        clock = None if uptime is None else Clock(start, uptime, now_ms())
        sighting = Sighting(peer.report, now_ms(), is_current, clock)
        self._later(partial(take_report, self._log, peer.device, sighting))

    def _verified(self, peer: Peer, signed: Signed) -> Entry | None:
        """Verify an entry that the device holds, which may be replaced or of a revoked key."""
        trust = self._fleet.trust
        with suppress(TrustError):
            entry = wire.verify(signed, Entry, trust.sealing_keys, trust.fleet, peer.device.name)
            grant = trust.grant_of(signed.key)
            if not is_upgrade(entry.model) or (
                grant and replace(grant, revoked=False).allows(UPGRADE)
            ):
                return check_epoch(entry, trust)
        return None
