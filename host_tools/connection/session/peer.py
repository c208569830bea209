"""What a host knows of one device during a session. It is given verified messages. No I/O."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, field

from host_tools.fleet.devices import Device
from host_tools.fleet.home import log_refusal
from sdk.base.formats import is_shadow, model_of, shadow_of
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
from sdk.protocol.features import LATEST_WINS, REMOVALS, SHADOWS, UPGRADES
from sdk.protocol.messages import Activity, Desired, Hello, Report, ReportedModel
from sdk.protocol.trust import Refuse, Trust

_OLD_KEY_LIST = "It was signed in an EDGE_HOME whose key list was behind. Ask for it again."


@dataclass
class Peer:
    device: Device
    # Why the device cannot be reached, or None if it can.
    unreachable: str | None = None
    # Whether the broker says that the device is connected, or None if it does not say.
    present: bool | None = None
    # True if the session sends no hellos, so that only `present` tells whether it is online.
    ungreeted: bool = False
    report: Report | None = None
    hello: Hello | None = None
    activity: Activity | None = None
    # The last entry known for each model, from any source.
    entries: dict[str, VerifiedEntry] = field(default_factory=dict)
    # The entries that are saved in the home, as far as we know.
    stored: tuple[Signed, ...] = ()
    # Why this home's key lists are known to be out of date, if the device shows that they are.
    home_behind: str | None = None
    # What the broker retains, as far as we know.
    retained: Desired | None = None
    # The report that the broker retains, verified or not.
    retained_report: bytes | None = None
    # True if part of the broker's document has a newer format, which a merge would erase.
    too_new: bool = False
    # What we have published, until it comes back from the broker.
    published: Desired | None = None
    # What we last published, with what we knew of the device at the time.
    published_on: object = None
    # The versions that this session serves to the device. If it served every version, two commands
    # running at once would both send each piece.
    offered: set[str] = field(default_factory=set)
    # Monotonic times of the device's last message, our last hello, and its last answer to one.
    heard_at: float = 0.0
    greeted_at: float = 0.0
    hello_at: float = 0.0
    # A report that looked older than the last one, kept until a hello confirms it.
    _unconfirmed_report: Report | None = None
    # The entries that the device reports. They are unverified: their keys may be revoked or
    # unknown.
    _reported_entries: dict[str, VerifiedEntry] = field(default_factory=dict)
    # The key lists that the report and the broker's document were verified with.
    _verified_with: tuple[Signed, ...] = ()

    @property
    def online(self) -> bool:
        """Whether the device has answered a hello, is still connected, and sent its last report."""
        if self.ungreeted:
            return bool(self.present)
        if self.hello is None or self.report is None or self.present is False:
            return False
        return self.report.counter >= self.hello.counter

    @property
    def needs_upgrade(self) -> str | None:
        """Why its agent cannot read what it was last sent, if it cannot."""
        why = self.report.too_new if self.report else None
        return why and f"Its agent is too old: {why} Run `{self.upgrade_command}`."

    @property
    def upgrade_command(self) -> str:
        """Only an agent under the launcher can be upgraded over the broker."""
        return f"edge device {'upgrade' if self.has(UPGRADES) else 'add'} {self.device.name}"

    def has(self, feature: str) -> bool:
        return self.report is not None and feature in self.report.features

    def model(self, name: str) -> ReportedModel | None:
        return self.report.models.get(name) if self.report else None

    def forget_broker(self) -> None:
        """Forget what the broker retains, since it may lose anything while the link is down."""
        self.retained = self.retained_report = self.published = self.present = None
        self.published_on, self.too_new = None, False

    def learn(self, entries: Iterable[Signed], trust: Trust, refuse: Refuse = log_refusal) -> None:
        known = {entry.signed for entry in self.entries.values()}
        new = (signed for signed in entries if signed not in known)
        self.take(verified_entries(new, trust, self.device.name, refuse))

    def take(self, entries: Iterable[VerifiedEntry]) -> None:
        self.entries = merged(self.entries, entries)
        for model, reported in self._reported_entries.items():
            known = self.entries.get(model)
            if known and self.refuses(known) and reported.recency > known.recency:
                del self.entries[model]  # The device replaced it with one that we cannot verify.

    def follow(self, trust: Trust) -> None:
        """Verify the entries again if the key lists have changed."""
        if self._verified_with != trust.chain:
            self.entries = still_trusted(self.entries, trust)
            self.learn(self.retained.entries if self.retained else (), trust, lambda error: None)
            self._read_reported_entries(trust)

    def is_ahead(self, trust: Trust) -> bool:
        """Whether the device holds an entry that was signed under a newer key list than ours."""
        return any(each.entry.epoch > trust.number for each in self._reported_entries.values())

    def refuses(self, known: VerifiedEntry) -> bool:
        """Whether the device holds an entry that it ranks above `known`."""
        reported = self._reported_entries.get(known.entry.model)
        if reported is None or reported.signed == known.signed or reported.rank <= known.rank:
            return False
        return reported.recency > known.recency or not self.has(LATEST_WINS)

    def cannot_take(self, known: VerifiedEntry) -> str | None:
        """Why its agent refuses a shadow's entry. Such an agent's report says nothing of it."""
        if self.report is None or self.has(SHADOWS) or not is_shadow(known.entry.model):
            return None
        return (
            "Its agent is too old for a shadow. Upgrade it with "
            f"`edge device add {self.device.name}`."
        )

    def obstacle(self, known: VerifiedEntry) -> str | None:
        """Why the device will not take an entry, however long we wait."""
        if self.refuses(known):
            return self.home_behind or _OLD_KEY_LIST
        return self.needs_upgrade

    def latest(self, model: str) -> VerifiedEntry | None:
        """Return the entry that a new one for `model` must outrank.

        The latest removal of any model counts too, since hosts forget a finished removal. So do a
        model's entry and its shadow's, since their order says whether the shadow has ended.
        """
        removals = [each for each in self.entries.values() if each.entry.version is None]
        last = max(removals, key=lambda each: each.entry.sequence, default=None)
        own = map(self.entries.get, (model_of(model), shadow_of(model_of(model))))
        rivals = filter(None, (*own, last))
        return max(rivals, key=lambda each: each.recency, default=None)

    def has_removed(self, known: VerifiedEntry) -> bool:
        if known.entry.version is not None or self.report is None:
            return False
        if (report := self.report.models.get(known.entry.model)) is not None:
            return (report.entry, report.state) == (known.signed, EntryState.REMOVED)
        # An old agent's report that is too large leaves out all removals but the last.
        later = (each.sequence > known.entry.sequence for each in self.report.models.values())
        return not self.has(REMOVALS) and any(later)

    def entries_to_save(self) -> tuple[Signed, ...]:
        """Return the entries, except removals that the device has finished and remembers itself."""
        return tuple(each.signed for each in self.entries.values() if not self.has_removed(each))

    def desired(self, trust: Trust, ordered: Collection[str] = ()) -> Desired:
        """Return the document that the broker should retain for the device.

        A finished removal is left out, unless it overrides a standing order for a model in
        `ordered`. If there are too many removals, the rest are listed as the first are confirmed.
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
            confirmed = self.hello is not None and self.hello.counter == report.counter
            if report != self.report and not confirmed:
                self._unconfirmed_report = report
                raise TrustError(f"a report of '{self.device.name}' is older than its last")
        # A hello tells what the device has been doing since the report that it names.
        if self.hello is None or self.hello.counter != report.counter:
            self.activity = None
        self._forget_removed(report)
        self.report, self._unconfirmed_report = report, None
        self._read_reported_entries(trust)

    def take_hello(self, hello: Hello, trust: Trust) -> None:
        """Take in a hello. Only a hello can show that a wiped device counts from zero again."""
        self.hello = hello
        if self.present is False:  # The will of its previous connection arrived late.
            self.present = True
        if (
            self._unconfirmed_report is not None
            and self._unconfirmed_report.counter == hello.counter
        ):
            self.take_report(self._unconfirmed_report, trust)
        elif self.report is not None and self.report.counter[0] > hello.counter[0]:
            self.report, self._reported_entries = None, {}
        self.activity = hello.activity

    def _forget_removed(self, report: Report) -> None:
        """Drop the entries of models that were removed, and that `report` no longer lists.

        Only a listed removal counts as proof, because a wiped store lists no models either.
        """
        removed = [
            each.sequence for each in report.models.values() if each.state == EntryState.REMOVED
        ]
        for model, reported in self._reported_entries.items():
            was_held = model not in report.models and self.entries.get(model) == reported
            if was_held and (
                self.has_removed(reported) or max(removed, default=0) > reported.entry.sequence
            ):
                del self.entries[model]

    def _read_reported_entries(self, trust: Trust) -> None:
        reports = self.report.models.values() if self.report else ()
        signed_entries = [each.entry for each in reports if each.entry]
        read = {it.signed: it for it in self.entries.values() if it.signed in signed_entries}
        claimed = (*read.values(), *claimed_entries(it for it in signed_entries if it not in read))
        self._reported_entries = {each.entry.model: each for each in claimed}
        self._verified_with, self.home_behind = trust.chain, None
        if self.is_ahead(trust):
            self.home_behind = (
                f"This EDGE_HOME is behind: '{self.device.name}' has a newer key list. Run a "
                "command in a home that is up to date, or upgrade the device with `edge device "
                "add`, so that it hands the list over."
            )
        self.learn(signed_entries, trust)
