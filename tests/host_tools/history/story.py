"""A device and its record, with a made-up clock and no broker."""

from agent.state.changes import ChangeRecorder
from agent.state.ledger import Ledger
from host_tools.fleet.devices import Device
from host_tools.fleet.events.outcomes import Clock, Sighting, take_report
from host_tools.fleet.events.requests import request_record
from host_tools.fleet.events.types import EventsQuery, RunningQuery
from sdk.bundle.signing import Signed
from sdk.hardware.board import Board
from sdk.protocol import wire
from sdk.protocol.messages import (
    Entry,
    Installed,
    Report,
    ReportedModel,
)

CAM = Device("cam", "key", "rpi", {})
BOARD = Board(kind="other", model="Test", cores=1)
START, HOUR = 1_800_000_000_000, 3_600_000


def version(number):
    return f"{number:064x}"


class Story:
    """A device on the true clock `now`, which it never sees."""

    def __init__(self, *, is_old=False):
        self.now, self.models, self._is_old = START, {}, is_old
        self.ledger, self.truth = Ledger(), []
        self.boot()

    def boot(self):
        self.ledger.starts += 1
        self._booted, self._reports, self._recorder = self.now, 0, ChangeRecorder(self.ledger)
        self.publish()

    def publish(self):
        changes, self._reports = self._recorder.note(self.models, self._uptime), self._reports + 1
        own = {} if self._is_old else {"changes": changes, "uptime": self._uptime}
        counter = self.ledger.starts, self._reports
        self.report = Report(counter, "1", BOARD, models=dict(self.models), **own)

    def switch(self, number, name="m", state="active", race=None, **fields):
        entry = Entry(name, self.now, version(number))
        signed, active = Signed(wire.encode(entry).decode(), "", b""), version(number)
        fields = {"active": Installed(active, race=race), **fields}
        self.models[name] = ReportedModel(entry=signed, sequence=self.now, state=state, **fields)
        self.truth.append((self.now, active))
        self.publish()
        return entry

    def read_by(self, log, *, live):
        clock = Clock(self.ledger.starts, self._uptime, self.now)
        clock = clock if live and not self._is_old else None
        take_report(log, CAM, Sighting(self.report, self.now, live, clock))

    @property
    def _uptime(self):
        return (self.now - self._booted) / 1000


def events(log):
    return log.answer(EventsQuery()).events[::-1]


def running(log, at):
    return next(iter(log.answer(RunningQuery(at)).running), None)


def deploy(device, log, number, name="m"):
    device.now += HOUR
    log.add([request_record(CAM, device.switch(number, name), f"key-{number}", device.now)])
    device.read_by(log, live=True)
