"""Says which part of the agent answers each request of a host, other than its hello."""

from __future__ import annotations

from functools import partial
from typing import Any

from agent import logs
from agent.bench.handler import OrderHandler
from agent.deployment.reconciler import Reconciler
from agent.doctor import diagnose
from agent.link.requests import Handler
from agent.live.capture.capturer import Capturer
from agent.live.capture.handler import collection_handlers
from sdk.bench.results import BenchRequest
from sdk.checks.results import CheckRequest
from sdk.protocol.requests import LogsRequest, Query
from sdk.setup.diagnosis import Diagnosis, DoctorRequest
from sdk.store.reader import Store


def request_handlers(
    store: Store, reconciler: Reconciler, orders: OrderHandler, capturer: Capturer
) -> dict[type[Query[Any]], Handler]:
    def doctor(request: DoctorRequest) -> Diagnosis | None:
        if request.afresh:
            reconciler.check_again()
        trying = reconciler.probe.is_stale() and reconciler.working_on is None
        if trying and request.patient:
            return None
        return diagnose(store, reconciler.probe.capabilities)

    return {
        LogsRequest: partial(logs.answer, store.agent),
        DoctorRequest: doctor,
        BenchRequest: orders.bench,
        CheckRequest: orders.check,
        **collection_handlers(capturer),
    }
