"""Answers a host's orders to time a model and to check the hardware.

Orders are rare, so the code that carries them out is imported only then.
"""

from __future__ import annotations

from functools import partial
from typing import Callable, Iterator

from agent.bench.turns import Turns, Work
from agent.deployment.reconciler import Reconciler
from agent.doctor import diagnose_every_backend
from agent.job import Lender
from agent.state.store_writer import StoreWriter
from agent.transfer.fetcher import Fetcher
from agent.transfer.puller import Puller
from sdk.bench.results import BenchOutcome, BenchRequest, Timing
from sdk.checks.results import CheckOutcome, CheckRequest, CheckResult
from sdk.errors import InputError
from sdk.protocol.trust import Trust
from sdk.setup.device_config import DeviceConfig
from sdk.store.reader import Store


class OrderHandler:
    """The public methods run on the supervisor's thread, and the others on the job's."""

    def __init__(
        self,
        config: DeviceConfig,
        store: Store,
        reconciler: Reconciler,
        puller: Puller,
        trust: Callable[[], Trust],
        borrow: Lender,
    ) -> None:
        self.puller = puller
        self._config = config
        self._store = store
        self._probe = reconciler.probe
        self._trust = trust
        self._scratch = StoreWriter(store.agent / "bench")
        self.turns = Turns(self._scratch, reconciler, borrow)

    def bench(self, order: BenchRequest) -> BenchOutcome:
        work = self.turns.follow(order, partial(self._timings, order))
        timings, progress = work.progress_since(order.received)
        refused = isinstance(work.error, InputError)
        version = work.subject or order.version
        return BenchOutcome(version=version, timings=timings, refused=refused, **progress)

    def check(self, order: CheckRequest) -> CheckOutcome:
        from sdk.checks.redaction import Redactor

        work = self.turns.follow(order, partial(self._check_results, order))
        results, progress = work.progress_since(order.received)
        diagnosis = work.subject if progress["done"] else None
        outcome = CheckOutcome(results=results, diagnosis=diagnosis, **progress)
        # Only the device knows its own secrets, so they are taken out here.
        config = self._config
        redactor = Redactor(config.broker, config.device_key, config.join_token, config.http_token)
        return redactor.clean(outcome)

    def _timings(self, order: BenchRequest, work: Work) -> Iterator[Timing]:
        from agent.bench.job import BenchJob, active_version

        job, scratch = work.job, self._scratch
        run = BenchJob(job, order, self._store, scratch, self._config.call_timeout)
        if order.model is not None:
            installed = active_version(self._store, order.model)
            work.subject = installed.version
            return run.deployed(installed, self._probe.current(job))
        assert order.version is not None
        fetcher = Fetcher(job, scratch, self.puller, self._trust(), order.version, order.catalog)
        return run.offered(fetcher, self._probe.current(job))

    def _check_results(self, order: CheckRequest, work: Work) -> Iterator[CheckResult]:
        from sdk.checks.series import CheckSeries

        job = work.job
        work.subject = diagnosis = diagnose_every_backend(self._store, job)
        series = CheckSeries(
            self._scratch.cache, order.compiled, job.say, job.spawn, job.accelerator_lent
        )
        return series.run(diagnosis.capabilities)
