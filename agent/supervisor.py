"""The agent's main loop. It loads no numpy and no runtime, and never waits on slow work."""

from __future__ import annotations

import logging
import time
from functools import partial
from pathlib import Path
from typing import Any, Callable, Sequence

from agent import logs
from agent.bench.handler import OrderHandler
from agent.deployment.handover import take_handovers
from agent.deployment.reconciler import Reconciler
from agent.health import HealthWatch
from agent.job import Finished
from agent.link.duplicate_identity import DuplicateIdentityWatch
from agent.link.inbox import Arrival, Inbox
from agent.link.reporter import Reporter
from agent.link.reports import model_reports
from agent.link.requests import Requests
from agent.link.uplink import Uplink
from agent.live.evaluator import Evaluated
from agent.live.samples import Sample
from agent.serving.listener import Listener
from agent.serving.pool import Crashed
from agent.sidecars import Sidecar
from agent.state.changes import ChangeRecorder
from agent.state.desired import recall_removal, take_entries
from agent.state.ledger_file import LedgerSaver, ledger_path, read_ledger, write_ledger
from agent.state.removals import Removals
from agent.state.store_watch import StoreWatch
from agent.state.store_writer import StoreWriter
from agent.systemd import Notifier
from agent.transfer.puller import Puller
from agent.upgrades.record import Launch
from agent.upgrades.upgrader import Upgrader
from agent.usage import Usage
from agent.wiring.requests import request_handlers
from agent.wiring.uses import AgentParts, AllUses
from sdk.base.text import one_line
from sdk.bundle.signing import Signed
from sdk.errors import LinkError, TrustError
from sdk.hardware.sensors import read_sensors
from sdk.ipc.messages import Fault, Tally
from sdk.mqtt.events import Connected, Disconnected, Oversized, Received, Resumed
from sdk.mqtt.mailbox import Mailbox
from sdk.protocol import wire
from sdk.protocol.channels import Channel
from sdk.protocol.messages import Desired, Hello, HelloRequest, Request
from sdk.protocol.records import FleetDocument, Trace
from sdk.protocol.trust import Refuse, Trust
from sdk.setup.device_config import DeviceConfig
from sdk.version import VERSION

log = logging.getLogger("edgeship")
_TICK_SECONDS = 0.25


class Supervisor:
    """Runs the agent. The caller holds the store's lock. `sidecars` are commands to keep up."""

    def __init__(
        self,
        config: DeviceConfig,
        sidecars: Sequence[Sequence[str]] = (),
        launch: Launch | None = None,
    ) -> None:
        self._config = config
        self._store = StoreWriter(Path(config.store))
        self._store.create()
        self._store.refuse_if_newer()
        self._store.clear_temporary_files()
        self._log_refusal = logs.Refusals()
        self.ledger = read_ledger(self._store)
        self.ledger.starts += 1
        self._removals = Removals(self._store)
        pinned = Trust.pinned(config.fleet, config.root_key)
        self._upgrader = Upgrader(launch, config, self._store)
        self._trust = pinned.updated((*self._upgrader.keys, *self.ledger.keys), self._log_refusal)
        self.ledger.keys = self._trust.chain
        self._upgrader.resume(self.ledger, self._trust)
        self._saver = LedgerSaver(self._store, self.ledger)
        self._change_recorder = ChangeRecorder(self.ledger)
        self._link_status = "not connected"

        self._mailbox = Mailbox()
        self._uplink = Uplink(config, self._trust, self._mailbox)
        self._reporter = Reporter(self._uplink, self.ledger.starts, self._store.free_bytes)
        if launch is not None:
            self._reporter.show_launch(launch.build, launch.platform)
        self._duplicate_watch = DuplicateIdentityWatch()
        self._puller = self._new_puller()
        self._health = HealthWatch(self._store, self.ledger, self._saver.save)
        agent = AgentParts(self._store, self.ledger, self._health, lambda: self.reconciler)
        self._uses = AllUses(config, agent, self._mailbox, self._on_calls)
        self._listener = Listener(
            self._store,
            self._mailbox,
            lambda: self._health.metrics,
            config.call_timeout,
            rates=self._uses.rates,
        )
        self._usage = Usage(self._store, self._listener.in_use)
        self._sidecars = [Sidecar(command, self._store) for command in sidecars]
        self.reconciler = Reconciler(
            self._store,
            self.ledger,
            lambda: self._trust,
            self._puller,
            self._mailbox,
            config.call_timeout,
            self._upgrader,
            self._listener.accelerator_lent,
        )
        self._orders = OrderHandler(
            config,
            self._store,
            self.reconciler,
            self._new_puller(),
            lambda: self._trust,
            self._listener.accelerator_lent,
        )
        handlers = request_handlers(self._store, self.reconciler, self._orders, self._uses.capturer)
        self._requests = Requests({HelloRequest: self._hello, **handlers})
        self._inbox = Inbox(
            self._uplink,
            {
                Channel.DESIRED: self._on_desired,
                Channel.PIECE: self._on_piece,
                Channel.REQUEST: self._on_request,
                Channel.TRACE: self._on_trace,
            },
            self._on_key_lists,
            self._log_refusal,
        )
        self._event_handlers: dict[type, Callable[[Any], None]] = {
            Connected: self._on_connected,
            Disconnected: lambda event: self._set_link_status(self._uplink.absence(event)),
            Received: self._on_received,
            Oversized: self._on_oversized,
            Resumed: self._on_resumed,
            Finished: self._on_finished,
            Tally: self._on_calls,
            Fault: self._on_calls,
            Crashed: self._on_calls,
            Sample: self._uses.take,
            Evaluated: self._uses.finish,
        }

    def run(self, should_stop: Callable[[], bool], *, resume_later: bool = True) -> None:
        notifier = Notifier()
        self._changed()
        self._listener.start()
        own_files: dict[Path, Callable[[], None]] = {
            self._store.socket: self._listener.listen_again,
            ledger_path(self._store): partial(write_ledger, self._store, self.ledger),
        }
        store_watch = StoreWatch(self._store, own_files)
        log.info("edgeship %s runs as '%s' on %s.", VERSION, self._config.name, self._store.root)
        notifier.ready()
        next_tick = 0.0
        try:
            while not (should_stop() or self._makes_way_for_upgrade()):
                if time.monotonic() >= next_tick:
                    next_tick = time.monotonic() + _TICK_SECONDS
                    store_watch.tick()
                    self._tick(notifier)
                self.reconciler.start_what_is_due()
                event = self._mailbox.get(_TICK_SECONDS)
                if handler := self._event_handlers.get(type(event)):
                    handler(event)
            self._upgrader.stop()
        finally:
            self.reconciler.stop()
            self._orders.turns.stop()
            for sidecar in self._sidecars:
                sidecar.stop()
            self._uses.stop()
            self._listener.stop()
            self._health.record()
            self._saver.save()
            if not resume_later:
                self.reconciler.abandon_pending()
                self._changed()
                self.reconciler.delete_unused()
            self._uplink.close()
            store_watch.close()

    def _makes_way_for_upgrade(self) -> bool:
        return self._upgrader.wants_restart and not self._orders.turns.computing

    def _tick(self, notifier: Notifier) -> None:
        job, assignment = self.reconciler.job, self.reconciler.working_on
        if job is not None and assignment is not None:
            self._reporter.show_work(assignment, job)
        self._orders.turns.tick()
        self._uses.tick()
        self._upgrader.tick(self.ledger)
        for sidecar in self._sidecars:
            sidecar.keep_running()
        if self._health.is_due() or self._duplicate_watch.has_left(time.monotonic()):
            self._changed()
        if self._usage.look():
            self._changed()
        for handover in take_handovers(self._store):
            self._learn_keys(handover.keys, self._log_refusal)
            recall_removal(self.ledger, self._removals, handover.entry.model)
            self.ledger.load_by_hand(handover.entry, handover.ticket)
            self.reconciler.assigned(handover.entry.model)
            self._changed()
        self._saver.save_if_due()
        self._reporter.publish()
        notifier.alive(one_line(job.activity if job and assignment else self._link_status))

    def _on_connected(self, event: Connected) -> None:
        self._set_link_status(f"connected to {event.settings.broker.url}")
        self._uplink.send(Channel.TRACE, self._duplicate_watch.next_trace())
        self._reporter.publish_again()
        self._reporter.publish()
        self._retry_transfers()

    def _on_received(self, event: Received) -> None:
        too_new = self._inbox.too_new
        self._inbox.receive(event, self._trust)
        if self._inbox.too_new != too_new:
            self._changed()

    def _on_oversized(self, event: Oversized) -> None:
        self._log_refusal(TrustError(f"{event.size} bytes on {event.topic} is over the limit"))

    def _on_resumed(self, event: Resumed) -> None:
        self._puller.nudge()
        self._orders.puller.nudge()

    def _on_finished(self, event: Finished) -> None:
        self.reconciler.finish(event)
        self._changed()
        self._reporter.end_work()

    def _on_calls(self, event: Tally | Fault | Crashed) -> None:
        if self._upgrader.on_trial and not isinstance(event, Tally):
            return  # The fault may be the new agent's, and must not roll a model back.
        job = self.reconciler.job
        busy = self._orders.turns.computing or (job is not None and job.computing)
        self._health.take(event, undisturbed=not busy)
        if isinstance(event, Tally):
            self._uses.count(event)

    def _on_desired(self, desired: Desired, arrival: Arrival) -> None:
        name, size, refuse = self._config.name, arrival.size, arrival.refuse
        self._learn_keys(desired.keys, refuse)
        for entry in take_entries(
            self.ledger, self._removals, desired.entries, self._trust, name, size, refuse
        ):
            self.reconciler.assigned(entry.model)
            pointer = self._store.sound_pointer(entry.model)
            if pointer is not None and pointer.active.version == entry.version:
                self._reporter.await_outcome()
        self._changed()

    def _on_piece(self, piece: wire.Piece, arrival: Arrival) -> None:
        self._puller.deliver(piece)
        self._orders.puller.deliver(piece)

    def _on_request(self, request: Request, arrival: Arrival) -> None:
        try:
            self._uplink.send(Channel.REPLY, self._requests.answer(request, arrival.signer))
        except LinkError as error:
            raise TrustError(f"a request's answer is too large. {error}") from error

    def _on_trace(self, trace: Trace, arrival: Arrival) -> None:
        if self._duplicate_watch.is_own(trace):
            self._upgrader.heard_broker()
        if self._duplicate_watch.reveals(trace, time.monotonic()):
            log.error("Another device uses this one's key. Enrol one of the two again.")
            self._changed()

    def _on_key_lists(self, document: FleetDocument, arrival: Arrival) -> None:
        self._learn_keys(document.items, arrival.refuse)
        self._changed()

    def _learn_keys(self, lists: tuple[Signed, ...], refuse: Refuse) -> None:
        self._trust = self._trust.updated(lists, refuse)
        self.ledger.keys = self._trust.chain
        self._uplink.follow(self._trust)
        for model in self.ledger.drop_revoked(self._trust):
            log.warning("'%s' is rejected: the key that signed it is revoked.", model)
            self.reconciler.assigned(model)

    def _hello(self, request: HelloRequest) -> Hello:
        self._retry_transfers()
        self._usage.look(asked=True)
        self._changed()
        return Hello(
            self._requests.session,
            self._reporter.counter,
            read_sensors(),
            self._health.metrics,
            self._reporter.activity,
            app_versions=self._usage.app_versions(),
            free_disk=self._store.free_bytes(),
            uptime=self._reporter.uptime,
        )

    def _new_puller(self) -> Puller:
        return Puller(self._uplink.ask_for, self._log_refusal, self._config.device_key)

    def _retry_transfers(self) -> None:
        self.reconciler.retries.hurry()
        self._puller.nudge()

    def _changed(self) -> None:
        for model in self._health.review():
            self.reconciler.rolled_back(model)
        self._uses.comparisons.follow(self.reconciler.probe.capabilities)
        self._upgrader.follow(self.ledger)
        models = model_reports(self._store, self.ledger, self.reconciler.problems)
        models = self._upgrader.shown_in(models, self._trust)
        changes = self._change_recorder.note(models, self._reporter.uptime)
        self._saver.save()
        capabilities, too_new = self.reconciler.probe.capabilities, self._inbox.too_new
        self._reporter.show_captures(
            self._uses.capturer.folder.waiting(), self._uses.capturer.fault
        )
        self._reporter.update(
            capabilities,
            self._usage.with_app_versions(models),
            self._duplicate_watch.present,
            too_new,
            self._trust.chain,
            self._usage.is_disk_low,
            changes,
        )
        self._reporter.publish()

    def _set_link_status(self, status: str) -> None:
        if status != self._link_status:
            log.info("The agent is %s.", one_line(status))
        self._link_status = status
