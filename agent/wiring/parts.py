"""Makes the parts of a running agent, and joins them to each other."""

from __future__ import annotations

import logging
from pathlib import Path
from typing import Sequence

from agent import logs
from agent.bench.handler import OrderHandler
from agent.deployment.reconciler import Reconciler
from agent.health import HealthWatch
from agent.link.reporter import Reporter
from agent.link.uplink import Uplink
from agent.serving.listener import Listener
from agent.serving.pool import Crashed
from agent.sidecars import Sidecar
from agent.state.ledger_file import LedgerSaver, read_ledger
from agent.state.removals import Removals
from agent.state.store_writer import StoreWriter
from agent.transfer.puller import Puller
from agent.upgrades.record import Launch
from agent.upgrades.upgrader import Upgrader
from agent.usage import Usage
from agent.wiring.uses import AllUses, Sources
from sdk.bundle.signing import Signed
from sdk.ipc.messages import Fault, Tally
from sdk.mqtt.mailbox import Mailbox
from sdk.protocol.trust import Refuse, Trust
from sdk.setup.device_config import DeviceConfig

log = logging.getLogger("edgeship")


class Parts:
    """Making them opens the store and the link. They belong to the supervisor's thread."""

    def __init__(
        self, config: DeviceConfig, sidecars: Sequence[Sequence[str]], launch: Launch | None
    ) -> None:
        self.config = config
        self.store = StoreWriter(Path(config.store))
        self.store.create()
        self.store.refuse_if_newer()
        self.store.clear_temporary_files()
        self.log_refusal = logs.Refusals()
        self.ledger = read_ledger(self.store)
        self.ledger.starts += 1
        self.removals = Removals(self.store)
        pinned = Trust.pinned(config.fleet, config.root_key)
        self.upgrader = Upgrader(launch, config, self.store)
        self.trust = pinned.updated((*self.upgrader.keys, *self.ledger.keys), self.log_refusal)
        self.ledger.keys = self.trust.chain
        self.upgrader.resume(self.ledger, self.trust)
        self.saver = LedgerSaver(self.store, self.ledger)

        self.mailbox = Mailbox()
        self.uplink = Uplink(config, self.trust, self.mailbox)
        self.reporter = Reporter(self.uplink, self.ledger.starts, self.store.free_bytes)
        if launch is not None:
            self.reporter.show_launch(launch.build, launch.platform)
        self.puller = self._new_puller()
        self.health = HealthWatch(self.store, self.ledger, self.saver.save)
        agent = Sources(self.store, self.ledger, self.health, lambda: self.reconciler)
        self.uses = AllUses(config, agent, self.mailbox, self.take_calls)
        self.listener = Listener(
            self.store,
            self.mailbox,
            lambda: self.health.metrics,
            config.call_timeout,
            rates=self.uses.rates,
        )
        self.usage = Usage(self.store, self.listener.in_use)
        self.sidecars = [Sidecar(command, self.store) for command in sidecars]
        self.reconciler = Reconciler(
            self.store,
            self.ledger,
            lambda: self.trust,
            self.puller,
            self.mailbox,
            config.call_timeout,
            self.upgrader,
            self.listener.accelerator_lent,
        )
        self.orders = OrderHandler(
            config,
            self.store,
            self.reconciler,
            self._new_puller(),
            lambda: self.trust,
            self.listener.accelerator_lent,
        )

    def take_calls(self, event: Tally | Fault | Crashed) -> None:
        if self.upgrader.on_trial and not isinstance(event, Tally):
            return  # The fault may be the new agent's, and must not roll a model back.
        job = self.reconciler.job
        busy = self.orders.turns.computing or (job is not None and job.computing)
        self.health.take(event, undisturbed=not busy)
        if isinstance(event, Tally):
            self.uses.count(event)

    def learn_keys(self, lists: tuple[Signed, ...], refuse: Refuse) -> None:
        self.trust = self.trust.updated(lists, refuse)
        self.ledger.keys = self.trust.chain
        self.uplink.follow(self.trust)
        for model in self.ledger.drop_revoked(self.trust):
            log.warning("'%s' is rejected: the key that signed it is revoked.", model)
            self.reconciler.assigned(model)

    def _new_puller(self) -> Puller:
        return Puller(self.uplink.ask_for, self.log_refusal, self.config.device_key)
