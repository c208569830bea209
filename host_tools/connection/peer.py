"""What a host knows of one device during a session. Pure: it is handed verified messages."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, field

from host_tools.fleet.devices import Device
from host_tools.fleet.home import log_refusal
from sdk.base.states import EntryState
from sdk.bundle.signing import Signed
from sdk.errors import TrustError
from sdk.limits import MAX_LISTED_REMOVALS
from sdk.protocol.entries import (
    VerifiedEntry,
    claimed_entries,
    merged,
    still_trusted,
    verified_entries,
)
from sdk.protocol.features import LATEST_WINS, REMOVALS
from sdk.protocol.messages import Activity, Desired, Hello, Report, ReportedModel
from sdk.protocol.trust import Refuse, Trust

_OLD_KEY_LIST = "It was signed in an EDGE_HOME whose key list was behind. Ask for it again."


@dataclass
class Peer:
    device: Device
    # Why there is no way to the device, where there is none.
    unreachable: str | None = None
    # Whether it is connected, by the broker's word; None where the broker does not say.
    present: bool | None = None
    # Its session greets no one, so the broker's word has to do.
    ungreeted: bool = False
    report: Report | None = None
    hello: Hello | None = None
    activity: Activity | None = None
    # The last entry known for each model, from any source.
    entries: dict[str, VerifiedEntry] = field(default_factory=dict)
    # What the home keeps of them, as far as we know.
    stored: tuple[Signed, ...] = ()
    # Why this home's key lists are known to be out of date, if the device shows that they are.
    home_behind: str | None = None
    # What the broker retains, as far as we know.
    retained: Desired | None = None
    # What it retains as the device's report, verified or not.
    retained_report: bytes | None = None
    # Some of the broker's document is of a newer format, so a merge would erase what it says.
    too_new: bool = False
    # What we have published, until it comes back from the broker.
    published: Desired | None = None
    # The versions that this session sends to it. Were all sent, two commands would send twice.
    offered: set[str] = field(default_factory=set)
    # On the monotonic clock: when it last spoke, was greeted, and answered a hello.
    heard_at: float = 0.0
    greeted_at: float = 0.0
    hello_at: float = 0.0
    _doubted: Report | None = None
    # The entries in its report. They are only its word: their keys may be revoked, or unknown.
    _echoes: dict[str, VerifiedEntry] = field(default_factory=dict)
    # The key lists by which its report and the broker's document were read.
    _read_by: tuple[Signed, ...] = ()

    @property
    def online(self) -> bool:
        """It has answered in this session, has not left since, and our report is its last."""
        if self.ungreeted:
            return bool(self.present)
        if self.hello is None or self.report is None or self.present is False:
            return False
        return self.report.counter >= self.hello.counter

    @property
    def needs_upgrade(self) -> str | None:
        """Why its agent cannot read what it was last sent, if it cannot."""
        why = self.report.too_new if self.report else None
        return why and f"Its agent is too old: {why} Run `edge device add {self.device.name}`."

    def has(self, feature: str) -> bool:
        return self.report is not None and feature in self.report.features

    def model(self, name: str) -> ReportedModel | None:
        return self.report.models.get(name) if self.report else None

    def forget_broker(self) -> None:
        """The link is gone, and the broker may have lost anything by the time it is back."""
        self.retained = self.retained_report = self.published = self.present = None
        self.too_new = False

    def learn(self, entries: Iterable[Signed], trust: Trust, refuse: Refuse = log_refusal) -> None:
        known = {entry.signed for entry in self.entries.values()}
        new = (signed for signed in entries if signed not in known)
        self.take(verified_entries(new, trust, self.device.name, refuse))

    def take(self, entries: Iterable[VerifiedEntry]) -> None:
        self.entries = merged(self.entries, entries)
        for model, echo in self._echoes.items():
            known = self.entries.get(model)
            if known and self.refuses(known) and echo.recency > known.recency:
                del self.entries[model]  # It gave way to an entry that we cannot verify.

    def follow(self, trust: Trust) -> None:
        """Under other key lists, what was refused may count, and what counted may not."""
        if self._read_by != trust.chain:
            self.entries = still_trusted(self.entries, trust)
            self.learn(self.retained.entries if self.retained else (), trust, lambda error: None)
            self._read_echoes(trust)

    def is_ahead(self, trust: Trust) -> bool:
        """It holds an entry from a key list that is newer than ours."""
        return any(each.entry.epoch > trust.number for each in self._echoes.values())

    def refuses(self, known: VerifiedEntry) -> bool:
        """It holds an entry that it puts higher."""
        echo = self._echoes.get(known.entry.model)
        if echo is None or echo.signed == known.signed or echo.rank <= known.rank:
            return False
        return echo.recency > known.recency or not self.has(LATEST_WINS)

    def obstacle(self, known: VerifiedEntry) -> str | None:
        """Why the device will not take an entry, however long we wait."""
        if self.refuses(known):
            return self.home_behind or _OLD_KEY_LIST
        return self.needs_upgrade

    def latest(self, model: str) -> VerifiedEntry | None:
        """What a new entry must follow. The name may be one whose removal no host recalls."""
        removals = [each for each in self.entries.values() if each.entry.version is None]
        last = max(removals, key=lambda each: each.entry.sequence, default=None)
        rivals = filter(None, (self.entries.get(model), last))
        return max(rivals, key=lambda each: each.recency, default=None)

    def has_removed(self, known: VerifiedEntry) -> bool:
        if known.entry.version is not None or self.report is None:
            return False
        if (report := self.report.models.get(known.entry.model)) is not None:
            return (report.entry, report.state) == (known.signed, EntryState.REMOVED)
        # An old agent's report that is too large leaves out all removals but the last.
        later = (each.sequence > known.entry.sequence for each in self.report.models.values())
        return not self.has(REMOVALS) and any(later)

    def unspent(self) -> tuple[Signed, ...]:
        """Its entries, without the removals that it has finished and keeps itself."""
        return tuple(each.signed for each in self.entries.values() if not self.has_removed(each))

    def desired(self, trust: Trust, ordered: Collection[str] = ()) -> Desired:
        """A finished removal is left out, unless it is an exception to what is `ordered`.

        Of many removals, the rest go out as the first are confirmed.
        """
        listed, removals = {}, []
        for model, known in self.entries.items():
            report = self.model(model)
            if known.entry.version or model in ordered or (report and report.active):
                listed[model] = known
            elif not self.has_removed(known):
                removals.append((known.entry.sequence, model))
        for _, model in sorted(removals)[-MAX_LISTED_REMOVALS:]:
            listed[model] = self.entries[model]
        return Desired(trust.chain, tuple(listed[model].signed for model in sorted(listed)))

    def take_report(self, report: Report, trust: Trust) -> None:
        """Keep a report unless it is older than ours."""
        if self.report is not None and report.counter <= self.report.counter:
            vouched = self.hello is not None and self.hello.counter == report.counter
            if report != self.report and not vouched:
                self._doubted = report
                raise TrustError(f"a report of '{self.device.name}' is older than its last")
        # A hello tells what the device has been doing since the report that it names.
        if self.hello is None or self.hello.counter != report.counter:
            self.activity = None
        self._forget_removed(report)
        self.report, self._doubted = report, None
        self._read_echoes(trust)

    def take_hello(self, hello: Hello, trust: Trust) -> None:
        """A device whose store was wiped counts from zero again, and only its hello can say so."""
        self.hello = hello
        if self.present is False:  # The will of its last connection came late.
            self.present = True
        if self._doubted is not None and self._doubted.counter == hello.counter:
            self.take_report(self._doubted, trust)
        elif self.report is not None and self.report.counter[0] > hello.counter[0]:
            self.report, self._echoes = None, {}
        self.activity = hello.activity

    def _forget_removed(self, report: Report) -> None:
        """A name leaves the reports once it is removed. A wiped store would list no removal."""
        removed = [
            each.sequence for each in report.models.values() if each.state == EntryState.REMOVED
        ]
        for model, echo in self._echoes.items():
            was_held = model not in report.models and self.entries.get(model) == echo
            if was_held and (
                self.has_removed(echo) or max(removed, default=0) > echo.entry.sequence
            ):
                del self.entries[model]

    def _read_echoes(self, trust: Trust) -> None:
        reports = self.report.models.values() if self.report else ()
        echoes = [each.entry for each in reports if each.entry]
        self._echoes = {each.entry.model: each for each in claimed_entries(echoes)}
        self._read_by, self.home_behind = trust.chain, None
        if self.is_ahead(trust):
            self.home_behind = (
                f"This EDGE_HOME is behind: '{self.device.name}' has a newer key list. Run a "
                "command in a home that is up to date, or upgrade the device with `edge device "
                "add`, so that it hands the list over."
            )
        self.learn(echoes, trust)
