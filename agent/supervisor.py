"""The agent's main loop. It loads no numpy and no runtime, and never waits on slow work."""

from __future__ import annotations

import logging
import time
from functools import partial
from pathlib import Path
from typing import Any, Callable, Sequence

from agent.deployment.handover import take_handovers
from agent.job import Finished
from agent.link.duplicate_identity import DuplicateIdentityWatch
from agent.link.inbox import Arrival, Inbox
from agent.link.reports import model_reports
from agent.link.requests import Requests
from agent.live.evaluator import Evaluated
from agent.live.samples import Sample
from agent.serving.pool import Crashed
from agent.state.changes import ChangeRecorder
from agent.state.desired import recall_removal, take_entries
from agent.state.ledger_file import ledger_path, write_ledger
from agent.state.store_watch import StoreWatch
from agent.systemd import Notifier
from agent.upgrades.record import Launch
from agent.wiring.parts import Parts
from agent.wiring.requests import request_handlers
from sdk.base.text import one_line
from sdk.errors import LinkError, TrustError
from sdk.hardware.sensors import read_sensors
from sdk.ipc.messages import Fault, Tally
from sdk.mqtt.events import Connected, Disconnected, Oversized, Received, Resumed
from sdk.protocol import wire
from sdk.protocol.channels import Channel
from sdk.protocol.messages import Desired, Hello, HelloRequest, Request
from sdk.protocol.records import FleetDocument, Trace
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
        self.parts = parts = Parts(config, sidecars, launch)
        self._change_recorder = ChangeRecorder(parts.ledger)
        self._link_status = "not connected"
        self._duplicate_watch = DuplicateIdentityWatch()
        handlers = request_handlers(
            parts.store, parts.reconciler, parts.orders, parts.uses.capturer
        )
        self._requests = Requests({HelloRequest: self._hello, **handlers})
        self._inbox = Inbox(
            parts.uplink,
            {
                Channel.DESIRED: self._on_desired,
                Channel.PIECE: self._on_piece,
                Channel.REQUEST: self._on_request,
                Channel.TRACE: self._on_trace,
            },
            self._on_key_lists,
            parts.log_refusal,
        )
        self._event_handlers: dict[type, Callable[[Any], None]] = {
            Connected: self._on_connected,
            Disconnected: lambda event: self._set_link_status(parts.uplink.absence(event)),
            Received: self._on_received,
            Oversized: self._on_oversized,
            Resumed: self._on_resumed,
            Finished: self._on_finished,
            Tally: parts.take_calls,
            Fault: parts.take_calls,
            Crashed: parts.take_calls,
            Sample: parts.uses.take,
            Evaluated: parts.uses.finish,
        }

    def run(self, should_stop: Callable[[], bool], *, resume_later: bool = True) -> None:
        parts = self.parts
        notifier = Notifier()
        self._changed()
        parts.listener.start()
        own_files: dict[Path, Callable[[], None]] = {
            parts.store.socket: parts.listener.listen_again,
            ledger_path(parts.store): partial(write_ledger, parts.store, parts.ledger),
        }
        store_watch = StoreWatch(parts.store, own_files)
        log.info("edgeship %s runs as '%s' on %s.", VERSION, parts.config.name, parts.store.root)
        notifier.ready()
        next_tick = 0.0
        try:
            while not (should_stop() or self._makes_way_for_upgrade()):
                if time.monotonic() >= next_tick:
                    next_tick = time.monotonic() + _TICK_SECONDS
                    store_watch.tick()
                    self._tick(notifier)
                parts.reconciler.start_what_is_due()
                event = parts.mailbox.get(_TICK_SECONDS)
                if handler := self._event_handlers.get(type(event)):
                    handler(event)
            parts.upgrader.stop()
        finally:
            parts.reconciler.stop()
            parts.orders.turns.stop()
            for sidecar in parts.sidecars:
                sidecar.stop()
            parts.uses.stop()
            parts.listener.stop()
            parts.health.record()
            parts.saver.save()
            if not resume_later:
                parts.reconciler.abandon_pending()
                self._changed()
                parts.reconciler.delete_unused()
            parts.uplink.close()
            store_watch.close()

    def _makes_way_for_upgrade(self) -> bool:
        return self.parts.upgrader.wants_restart and not self.parts.orders.turns.computing

    def _tick(self, notifier: Notifier) -> None:
        parts = self.parts
        job, assignment = parts.reconciler.job, parts.reconciler.working_on
        if job is not None and assignment is not None:
            parts.reporter.show_work(assignment, job)
        parts.orders.turns.tick()
        parts.uses.tick()
        parts.upgrader.tick(parts.ledger)
        for sidecar in parts.sidecars:
            sidecar.keep_running()
        if parts.health.is_due() or self._duplicate_watch.has_left(time.monotonic()):
            self._changed()
        if parts.usage.look():
            self._changed()
        for handover in take_handovers(parts.store):
            parts.learn_keys(handover.keys, parts.log_refusal)
            recall_removal(parts.ledger, parts.removals, handover.entry.model)
            parts.ledger.load_by_hand(handover.entry, handover.ticket)
            parts.reconciler.assigned(handover.entry.model)
            self._changed()
        parts.saver.save_if_due()
        parts.reporter.publish()
        notifier.alive(one_line(job.activity if job and assignment else self._link_status))

    def _on_connected(self, event: Connected) -> None:
        self._set_link_status(f"connected to {event.settings.broker.url}")
        self.parts.uplink.send(Channel.TRACE, self._duplicate_watch.next_trace())
        self.parts.reporter.publish_again()
        self.parts.reporter.publish()
        self._retry_transfers()

    def _on_received(self, event: Received) -> None:
        too_new = self._inbox.too_new
        self._inbox.receive(event, self.parts.trust)
        if self._inbox.too_new != too_new:
            self._changed()

    def _on_oversized(self, event: Oversized) -> None:
        self.parts.log_refusal(TrustError(f"{event.size} bytes on {event.topic} is over the limit"))

    def _on_resumed(self, event: Resumed) -> None:
        self.parts.puller.nudge()
        self.parts.orders.puller.nudge()

    def _on_finished(self, event: Finished) -> None:
        self.parts.reconciler.finish(event)
        self._changed()
        self.parts.reporter.end_work()

    def _on_desired(self, desired: Desired, arrival: Arrival) -> None:
        parts = self.parts
        name, size, refuse = parts.config.name, arrival.size, arrival.refuse
        parts.learn_keys(desired.keys, refuse)
        for entry in take_entries(
            parts.ledger, parts.removals, desired.entries, parts.trust, name, size, refuse
        ):
            parts.reconciler.assigned(entry.model)
            pointer = parts.store.sound_pointer(entry.model)
            if pointer is not None and pointer.active.version == entry.version:
                parts.reporter.await_outcome()
        self._changed()

    def _on_piece(self, piece: wire.Piece, arrival: Arrival) -> None:
        self.parts.puller.deliver(piece)
        self.parts.orders.puller.deliver(piece)

    def _on_request(self, request: Request, arrival: Arrival) -> None:
        try:
            self.parts.uplink.send(Channel.REPLY, self._requests.answer(request, arrival.signer))
        except LinkError as error:
            raise TrustError(f"a request's answer is too large. {error}") from error

    def _on_trace(self, trace: Trace, arrival: Arrival) -> None:
        if self._duplicate_watch.is_own(trace):
            self.parts.upgrader.heard_broker()
        if self._duplicate_watch.reveals(trace, time.monotonic()):
            log.error("Another device uses this one's key. Enrol one of the two again.")
            self._changed()

    def _on_key_lists(self, document: FleetDocument, arrival: Arrival) -> None:
        self.parts.learn_keys(document.items, arrival.refuse)
        self._changed()

    def _hello(self, request: HelloRequest) -> Hello:
        parts = self.parts
        self._retry_transfers()
        parts.usage.look(asked=True)
        self._changed()
        return Hello(
            self._requests.session,
            parts.reporter.counter,
            read_sensors(),
            parts.health.metrics,
            parts.reporter.activity,
            app_versions=parts.usage.app_versions(),
            free_disk=parts.store.free_bytes(),
            uptime=parts.reporter.uptime,
        )

    def _retry_transfers(self) -> None:
        self.parts.reconciler.retries.hurry()
        self.parts.puller.nudge()

    def _changed(self) -> None:
        parts = self.parts
        for model in parts.health.review():
            parts.reconciler.rolled_back(model)
        parts.uses.comparisons.follow(parts.reconciler.probe.capabilities)
        parts.upgrader.follow(parts.ledger)
        models = model_reports(parts.store, parts.ledger, parts.reconciler.problems)
        models = parts.upgrader.shown_in(models, parts.trust)
        changes = self._change_recorder.note(models, parts.reporter.uptime)
        parts.saver.save()
        capabilities, too_new = parts.reconciler.probe.capabilities, self._inbox.too_new
        parts.reporter.show_captures(
            parts.uses.capturer.folder.waiting(), parts.uses.capturer.fault
        )
        parts.reporter.update(
            capabilities,
            parts.usage.with_app_versions(models),
            self._duplicate_watch.present,
            too_new,
            parts.trust.chain,
            parts.usage.is_disk_low,
            changes,
        )
        parts.reporter.publish()

    def _set_link_status(self, status: str) -> None:
        if status != self._link_status:
            log.info("The agent is %s.", one_line(status))
        self._link_status = status
