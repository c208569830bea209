"""Puts together the uses of live calls that a device's config asks for."""

from __future__ import annotations

from typing import Callable, NamedTuple

from agent.deployment.reconciler import Reconciler
from agent.health import HealthWatch
from agent.live.audit.auditor import Auditor, Surroundings
from agent.live.capture.capturer import Capturer
from agent.live.comparison.watch import ComparisonWatch
from agent.live.drift import DriftWatch
from agent.live.evaluator import Evaluator
from agent.live.failures import FailedCalls
from agent.live.uses import Use, Uses
from agent.state.ledger import Ledger
from agent.state.store_writer import StoreWriter
from sdk.ipc.messages import Fault
from sdk.mqtt.mailbox import Mailbox
from sdk.setup.device_config import DeviceConfig


class Sources(NamedTuple):
    store: StoreWriter
    ledger: Ledger
    health: HealthWatch
    # It is made after the uses.
    reconciler: Callable[[], Reconciler]


class AllUses(Uses):
    def __init__(
        self,
        config: DeviceConfig,
        agent: Sources,
        mailbox: Mailbox,
        blame: Callable[[Fault], None],
    ) -> None:
        store, ledger, health, reconciler = agent
        evaluator = Evaluator(mailbox, config.call_timeout)
        self.capturer = Capturer(store.root, evaluator, automatic=config.capture)
        disagreed = self.capturer.disagreed
        self.comparisons = ComparisonWatch(store, ledger, evaluator, health, disagreed)
        uses: list[Use] = [FailedCalls(store, evaluator, blame), self.capturer]
        uses += (DriftWatch(store, evaluator, health), self.comparisons)
        if config.audit:
            surroundings = Surroundings(
                lambda: reconciler().probe.capabilities,
                None if config.metered else lambda *it: reconciler().extras.ask(*it),
                health.note,
                disagreed,
            )
            uses.append(Auditor(store, evaluator, surroundings))
        super().__init__(evaluator, uses)
