"""What a host knows of one device during a session. Pure: it is handed verified messages."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from host_tools.fleet.devices import Device
from host_tools.fleet.home import log_refusal
from sdk.bundle.signing import Signed
from sdk.errors import TrustError
from sdk.protocol.entries import VerifiedEntry, merged, verified_entries
from sdk.protocol.messages import Activity, Desired, Hello, ModelReport, Report
from sdk.protocol.trust import Refuse, Trust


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
    # The highest entry known for each model, from any source.
    entries: dict[str, VerifiedEntry] = field(default_factory=dict)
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

    def model(self, name: str) -> ModelReport | None:
        return self.report.models.get(name) if self.report else None

    def forget_broker(self) -> None:
        """The link is gone, and the broker may have lost anything by the time it is back."""
        self.retained = self.retained_report = self.published = self.present = None
        self.too_new = False

    def learn(self, entries: Iterable[Signed], trust: Trust, refuse: Refuse = log_refusal) -> None:
        known = {entry.signed for entry in self.entries.values()}
        new = (signed for signed in entries if signed not in known)
        verified = verified_entries(new, trust, self.device.name, refuse)
        self.entries = merged(self.entries, verified)

    def desired(self, trust: Trust) -> Desired:
        entries = tuple(self.entries[model].signed for model in sorted(self.entries))
        return Desired(trust.chain, entries)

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
        self.report, self._doubted = report, None
        self.learn((each.entry for each in report.models.values() if each.entry), trust)

    def take_hello(self, hello: Hello, trust: Trust) -> None:
        """A device whose store was wiped counts from zero again, and only its hello can say so."""
        self.hello = hello
        if self.present is False:  # The will of its last connection came late.
            self.present = True
        if self._doubted is not None and self._doubted.counter == hello.counter:
            self.take_report(self._doubted, trust)
        elif self.report is not None and self.report.counter[0] > hello.counter[0]:
            self.report = None
        self.activity = hello.activity
