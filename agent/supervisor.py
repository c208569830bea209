"""The agent's main loop. It loads no numpy and no runtime, and never waits on slow work."""

from __future__ import annotations

import logging
import time
from functools import partial
from pathlib import Path
from typing import Callable, Sequence

import msgspec

from agent import logs
from agent.bench.handler import BenchHandler
from agent.deployment.handover import take_handovers
from agent.deployment.reconciler import Reconciler
from agent.doctor import diagnose
from agent.health import HealthWatch
from agent.job import Finished
from agent.link.duplicate_identity import DuplicateIdentityWatch
from agent.link.reporter import Reporter
from agent.link.reports import model_reports
from agent.link.requests import Requests
from agent.link.uplink import Uplink
from agent.serving.listener import Listener
from agent.serving.pool import Crashed
from agent.sidecars import Sidecar
from agent.state.desired import recall_removal, take_entries
from agent.state.ledger_file import ledger_path, read_ledger, write_ledger
from agent.state.removals import Removals
from agent.state.store_watch import StoreWatch
from agent.state.store_writer import StoreWriter
from agent.systemd import Notifier
from agent.transfer.puller import Puller
from sdk.base.formats import is_too_new
from sdk.base.states import EntryState
from sdk.base.text import one_line
from sdk.bundle.signing import Signed
from sdk.errors import LinkError, TrustError
from sdk.hardware.sensors import read_sensors
from sdk.ipc.messages import Fault, Tally
from sdk.mqtt.events import Connected, Disconnected, Oversized, Received, Resumed
from sdk.mqtt.mailbox import Mailbox
from sdk.protocol import wire
from sdk.protocol.messages import Desired, Hello, Request
from sdk.protocol.records import FleetDocument, Trace
from sdk.protocol.topics import Channel
from sdk.protocol.trust import Refuse, Trust
from sdk.setup.device_config import DeviceConfig
from sdk.version import VERSION

log = logging.getLogger("edgeship")
_TICK_SECONDS = 0.25
_SAVE_RETRY_SECONDS = 5


class Supervisor:
    """The caller holds the store's lock. `companions` are commands to keep running."""

    def __init__(self, config: DeviceConfig, companions: Sequence[Sequence[str]] = ()) -> None:
        self._config = config
        self._store = StoreWriter(Path(config.store))
        self._store.create()
        self._store.refuse_if_newer()
        self._store.clear_temporary_files()
        self._log_refusal = logs.Refusals()
        # By topic: why its last message cannot be read without an upgrade.
        self._too_new: dict[str, str] = {}
        self.ledger = read_ledger(self._store)
        self.ledger.starts += 1
        self._removals = Removals(self._store)
        pinned = Trust.pinned(config.fleet, config.root_key)
        self._trust = pinned.updated(self.ledger.keys, self._log_refusal)
        self._saved = b""
        self._save_due: float | None = 0.0
        self._link_status = "not connected"

        self._mailbox = Mailbox()
        self._uplink = Uplink(config, self._trust, self._mailbox)
        self._reporter = Reporter(self._uplink, self.ledger.starts)
        self._twin = DuplicateIdentityWatch()
        self._puller = self._new_puller()
        self._health = HealthWatch(self._store, self.ledger, self._save)
        self._desk = Listener(
            self._store, self._mailbox, lambda: self._health.figures, config.call_timeout
        )
        self._companions = [Sidecar(command, self._store) for command in companions]
        self.reconciler = Reconciler(
            self._store,
            self.ledger,
            lambda: self._trust,
            self._puller,
            self._mailbox,
            config.call_timeout,
            self._desk.accelerator_lent,
        )
        self._bench = BenchHandler(
            self._store,
            self.reconciler,
            self._new_puller(),
            lambda: self._trust,
            config.call_timeout,
            self._desk.accelerator_lent,
        )
        self._requests = Requests(
            {
                "hello": self._hello,
                "logs": self._logs,
                "doctor": self._doctor,
                "bench": self._bench.answer,
            }
        )

    def run(self, should_stop: Callable[[], bool], *, resume_later: bool = True) -> None:
        log.info("edgeship %s runs as '%s' on %s.", VERSION, self._config.name, self._store.root)
        notifier = Notifier()
        self._changed()
        self._desk.start()
        own_files: dict[Path, Callable[[], None]] = {
            self._store.socket: self._desk.listen_again,
            ledger_path(self._store): partial(write_ledger, self._store, self.ledger),
        }
        store_watch = StoreWatch(self._store, own_files)
        notifier.ready()
        next_tick = 0.0
        try:
            while not should_stop():
                if time.monotonic() >= next_tick:
                    next_tick = time.monotonic() + _TICK_SECONDS
                    store_watch.tick()
                    self._tick(notifier)
                self.reconciler.start_what_is_due()
                self._handle(self._mailbox.get(_TICK_SECONDS))
        finally:
            self.reconciler.stop()
            self._bench.stop()
            for companion in self._companions:
                companion.stop()
            self._desk.stop()
            self._health.record()
            self._save()
            if not resume_later:
                self._abandon_pending()
            self._uplink.close()
            store_watch.close()

    def _abandon_pending(self) -> None:
        """Give up what is unfinished, and leave no trace of it in the store."""
        for assignment in self.ledger.pending():
            pointer = self._store.sound_pointer(assignment.entry.model)
            if pointer is not None and pointer.active.version == assignment.entry.version:
                self.ledger.record(assignment, state=EntryState.ACTIVE, reason=None)
            else:
                reason = assignment.reason or "The deployment was interrupted. Deploy again."
                self.ledger.record(assignment, state=EntryState.REJECTED, reason=reason)
        self._changed()
        self.reconciler.clear_out()

    def _tick(self, notifier: Notifier) -> None:
        job, assignment = self.reconciler.job, self.reconciler.working_on
        if job is not None and assignment is not None:
            self._reporter.show_work(assignment, job)
        self._bench.tick()
        for companion in self._companions:
            companion.keep_running()
        if self._health.is_due() or self._twin.has_left(time.monotonic()):
            self._changed()
        for handover in take_handovers(self._store):
            self._learn_keys(handover.keys, self._log_refusal)
            recall_removal(self.ledger, self._removals, handover.entry.model)
            self.ledger.load_by_hand(handover.entry, handover.ticket)
            self.reconciler.assigned(handover.entry.model)
            self._changed()
        if self._save_due is not None and time.monotonic() >= self._save_due:
            self._save()
        self._reporter.publish()
        notifier.alive(one_line(job.activity if job and assignment else self._link_status))

    def _handle(self, event: object) -> None:
        if isinstance(event, Received):
            self._receive(event)
        elif isinstance(event, Oversized):
            self._log_refusal(TrustError(f"{event.size} bytes on {event.topic} is over the limit"))
        elif isinstance(event, Resumed):
            self._puller.nudge()
            self._bench.puller.nudge()
        elif isinstance(event, Finished):
            self.reconciler.finish(event)
            self._changed()
            self._reporter.end_work()
        elif isinstance(event, (Tally, Fault, Crashed)):
            job = self.reconciler.job
            busy = self._bench.computing or (job is not None and job.computing)
            self._health.take(event, undisturbed=not busy)
        elif isinstance(event, Connected):
            self._set_link_status(f"connected to {event.settings.broker.url}")
            self._uplink.send(Channel.TRACE, self._twin.next_trace())
            self._reporter.say_again()
            self._reporter.publish()
            self._retry_transfers()
        elif isinstance(event, Disconnected):
            self._set_link_status(self._uplink.absence(event))

    def _receive(self, message: Received) -> None:
        """Only the log tells of a bad message. One that is too new goes into the report too."""
        refusals: list[TrustError] = []
        try:
            self._take(message, refusals.append)
        except TrustError as error:
            refusals.append(error)
        was = self._too_new.pop(message.topic, None)
        for refusal in refusals:
            self._log_refusal(refusal)
            if is_too_new(refusal):
                self._too_new[message.topic] = one_line(refusal)
        if self._too_new.get(message.topic) != was:
            self._changed()

    def _take(self, message: Received, refuse: Refuse) -> None:
        channel = self._uplink.channel_of(message.topic)
        if channel is Channel.PIECE:
            piece = wire.Piece.decode(message.payload)
            self._puller.deliver(piece)
            self._bench.puller.deliver(piece)
        elif channel is Channel.DESIRED and message.payload:
            self._take_desired(message.payload, refuse)
        elif channel is Channel.TRACE and message.payload:
            if self._twin.reveals(self._uplink.own(message.payload, Trace), time.monotonic()):
                log.error("Another device uses this one's key. Enrol one of the two afresh.")
                self._changed()
        elif message.topic == self._uplink.topics.keys and message.payload:
            self._learn_keys(wire.decode(message.payload, FleetDocument).items, refuse)
            self._changed()
        elif channel is Channel.REQUEST:
            keys, fleet = self._trust.deploy_keys, self._trust.fleet
            request = wire.verify(message.payload, Request, keys, fleet, self._config.name)
            try:
                self._uplink.send(Channel.REPLY, self._requests.answer(request))
            except LinkError as error:
                refuse(TrustError(f"a request's answer is too large. {error}"))

    def _take_desired(self, payload: bytes, refuse: Refuse) -> None:
        desired = wire.decode(payload, Desired)
        self._learn_keys(desired.keys, refuse)
        name, size = self._config.name, len(payload)
        for entry in take_entries(
            self.ledger, self._removals, desired.entries, self._trust, name, size, refuse
        ):
            self.reconciler.assigned(entry.model)
            pointer = self._store.sound_pointer(entry.model)
            if pointer is not None and pointer.active.version == entry.version:
                self._reporter.await_outcome()
        self._changed()

    def _learn_keys(self, lists: tuple[Signed, ...], refuse: Refuse) -> None:
        self._trust = self._trust.updated(lists, refuse)
        self.ledger.keys = self._trust.chain
        self._uplink.follow(self._trust)
        for model in self.ledger.drop_revoked(self._trust):
            log.warning("'%s' is rejected: the key that signed it is revoked.", model)
            self.reconciler.assigned(model)

    def _hello(self, request: Request) -> Hello:
        self._retry_transfers()
        self._changed()
        session, counter = self._requests.session, self._reporter.counter
        return Hello(
            session, counter, read_sensors(), self._health.figures, self._reporter.activity
        )

    def _new_puller(self) -> Puller:
        return Puller(self._uplink.ask_for, self._log_refusal, self._config.device_key)

    def _logs(self, request: Request) -> list[str]:
        return logs.last_lines(self._store.agent, int(request.arguments.get("lines", 100)))

    def _doctor(self, request: Request) -> object:
        """With `afresh` the runtimes are tried again; with `patient`, None says to ask again."""
        if request.arguments.get("afresh"):
            self.reconciler.look_again()
        trying = self.reconciler.probe.is_stale() and self.reconciler.working_on is None
        if trying and request.arguments.get("patient"):
            return None
        return diagnose(self._store, self.reconciler.probe.capabilities)

    def _retry_transfers(self) -> None:
        self.reconciler.retries.hurry()
        self._puller.nudge()

    def _changed(self) -> None:
        for model in self._health.review():
            self.reconciler.rolled_back(model)
        self._save()
        models = model_reports(self._store, self.ledger, self.reconciler.problems)
        too_new = min(self._too_new.values(), default=None)
        capabilities = self.reconciler.probe.capabilities
        self._reporter.update(capabilities, models, self._twin.present, too_new, self._trust.chain)
        self._reporter.publish()

    def _save(self) -> None:
        current = msgspec.json.encode(self.ledger)
        try:
            if current != self._saved:
                write_ledger(self._store, self.ledger)
            self._saved, self._save_due = current, None
        except OSError as error:
            if not self._save_due:
                log.warning("The ledger cannot be saved, and is kept in memory: %s", error)
            self._save_due = time.monotonic() + _SAVE_RETRY_SECONDS

    def _set_link_status(self, status: str) -> None:
        if status != self._link_status:
            log.info("The agent is %s.", one_line(status))
        self._link_status = status
