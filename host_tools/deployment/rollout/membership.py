"""Works out which devices are in which wave of a rollout, from their signed entries alone."""

import hashlib
from collections import Counter
from collections.abc import Mapping, Sequence

import msgspec
from msgspec.structs import replace

from host_tools.connection.session.peer import Peer
from host_tools.deployment.delivery import state_of
from host_tools.deployment.rollback_plan import asks_for
from sdk.base.states import EntryState
from sdk.protocol.entries import VerifiedEntry
from sdk.protocol.messages import Entry, Wave


class Membership:
    """The devices of one rollout.

    `selection` says how they were chosen. A canary counts only for a rollout of the same selection.
    """

    def __init__(self, peers: Mapping[str, Peer], wanted: Entry, selection: object) -> None:
        self.peers = peers
        self.wanted = wanted
        self.id = _digest(msgspec.json.encode([wanted, selection], order="sorted"))
        # Every host gets the same order, but each version has different canaries.
        self._order = sorted(peers, key=lambda name: _digest(f"{self.id} {name}".encode()))
        self._at_start = {name: self._entry(name) for name in peers}
        self._attempt = self._current_attempt()
        # The last entry that each device had as part of this rollout.
        self.members: dict[str, VerifiedEntry] = {}
        # The devices that already have the wanted entry from another deployment.
        self.holders = {
            name: known
            for name, known in self._at_start.items()
            if known and self._is_wanted(peers[name], known)
        }
        self.update()

    def update(self) -> None:
        """Reread the members, which another run of the same command may be adding too."""
        for name in self._order:
            if (known := self._entry(name)) and self._is_ours(known):
                self.members[name] = known
                self.holders.pop(name, None)

    def concerned(self) -> list[str]:
        """Return the members and the devices that may become members, in picking order."""
        return [n for n in self._order if n not in self.holders and not self.is_overtaken(n)]

    def is_overtaken(self, name: str) -> bool:
        """Whether another command has given the device a different entry since this one began."""
        expected = self.members.get(name) or self.holders.get(name) or self._at_start[name]
        known = self._entry(name)
        return known != expected and not (known and self._is_ours(known))

    def wave_for(self, name: str, number: int, size: int, *, last: bool) -> Wave:
        report = self.peers[name].model(self.wanted.model)
        serving = report.active if report and not last else None
        return Wave(
            rollout=self.id,
            attempt=self._attempt,
            number=number,
            size=size,
            last=last,
            before=serving and replace(serving, race=None, catalog=None),
        )

    def wave_sizes(self) -> tuple[int, ...]:
        sizes = Counter(each.entry.wave.number for each in self.members.values() if each.entry.wave)
        return tuple(sizes[number] for number in sorted(sizes))

    def _current_attempt(self) -> int:
        """Return the latest attempt's number, or the next if that attempt was fully rolled back."""
        marks = (each.entry.wave for each in self._at_start.values() if each)
        waves = [wave for wave in marks if wave and wave.rollout == self.id]
        latest = max((wave.attempt for wave in waves), default=0)
        return latest + all(wave.stopped for wave in waves if wave.attempt == latest)

    def _is_ours(self, known: VerifiedEntry) -> bool:
        wave = known.entry.wave
        return wave is not None and (wave.rollout, wave.attempt) == (self.id, self._attempt)

    def _is_wanted(self, peer: Peer, known: VerifiedEntry) -> bool:
        return asks_for(known.entry, self.wanted) and state_of(peer, known)[0] in (
            EntryState.ACTIVE,
            EntryState.PENDING,
        )

    def _entry(self, name: str) -> VerifiedEntry | None:
        return self.peers[name].entries.get(self.wanted.model)


def unpassed_canaries(peers: Sequence[Peer], model: str) -> list[Peer]:
    """Return the canaries of the last deployment of `model`, if it is a rollout yet to pass."""
    entries = [(peer, known) for peer in peers if (known := peer.entries.get(model))]
    newest = max((known for _, known in entries), key=lambda known: known.rank, default=None)
    if newest is None or (latest := _wave_of(newest.entry)) is None:
        return []
    reached = [
        (peer, wave)
        for peer, known in entries
        if (wave := _wave_of(known.entry))
        and (wave.rollout, wave.attempt) == (latest.rollout, latest.attempt)
    ]
    return [] if any(wave.last for _, wave in reached) else [peer for peer, _ in reached]


def _wave_of(entry: Entry) -> Wave | None:
    return entry.wave or (entry.undoes.wave if entry.undoes else None)


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]
