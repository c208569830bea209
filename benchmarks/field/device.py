"""A broker, an agent and an app that calls at a steady rate. They serve one measurement."""

import contextlib
import logging
import multiprocessing
import os
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple
from unittest import mock

import numpy as np

import host_tools
import sdk
from benchmarks.field.bundles import NAME, signed
from benchmarks.field.cases import Case
from benchmarks.scratch import scratch_home
from host_tools.deployment.deploy import Deployment
from host_tools.monitoring.model_status import ModelStatus
from sdk.app.metering import exporter
from sdk.findings import Findings
from sdk.interface import Array
from sdk.ipc.client import read_metrics
from tests.system.rig import Rig

DEVICE = "cam-1"
# Races take turns, or they would leave no time to the apps that are being watched already.
_RACING = multiprocessing.Semaphore(1)
_RACES_LEFT = multiprocessing.Value("i")
_POLL_SECONDS = 0.5


class Device:
    def __init__(self, rig: Rig, case: Case, **settings: object) -> None:
        self.rig, self.case = rig, case
        self.agent = rig.device(DEVICE, **settings)
        os.environ["EDGE_STORE"] = self.agent.config.store

    def deploy(self, kind: str, **options: Any) -> Deployment:
        path = signed(self.case, kind, self.rig.folder)
        return host_tools.deploy(path, devices=[DEVICE], **options)

    def install(self, kind: str, **options: Any) -> None:
        _count_races(1)
        try:
            with _RACING:
                result = self.deploy(kind, **options)
        finally:
            _count_races(-1)
        if not result.succeeded:
            raise RuntimeError(f"{kind} was not installed: {result.devices[0].reason}")

    def findings(self) -> Findings:
        """From the agent's socket, which is cheap enough to ask again and again."""
        figures = read_metrics(self.agent.store).get(NAME)
        return figures.findings if figures else Findings()

    def status(self) -> ModelStatus:
        """Through the broker, as `edge status` has it."""
        return host_tools.status(devices=[DEVICE]).devices[0].models[0]


def _count_races(more: int) -> None:
    with _RACES_LEFT.get_lock():
        _RACES_LEFT.value += more


def wait_for_races() -> None:
    """Return once no other device is racing, or waiting to."""
    while _RACES_LEFT.value:
        time.sleep(_POLL_SECONDS)


@contextlib.contextmanager
def started(case: Case, **settings: object) -> Iterator[Device]:
    logging.disable()  # The loaded model would remark on its guard, and on its store's removal.
    with scratch_home() as folder, Rig(folder) as rig:
        yield Device(rig, case, **settings)


class Progress(NamedTuple):
    seconds: float
    calls: int
    # The calls that the app handed to the agent, for all uses together.
    sampled: int

    def __str__(self) -> str:
        rate = self.calls / self.seconds
        return f"{self.sampled} sampled calls and {self.seconds:.0f} s, at {rate:.0f} calls/s"


class App(contextlib.ExitStack):
    """Calls the model from a thread, on the case's live pictures."""

    def __init__(self, case: Case, calls_a_second: float) -> None:
        super().__init__()
        self.condition: Callable[[Array], Array] = lambda picture: picture
        self._pictures, self._rate = case.pictures, calls_a_second
        self._calls = self._sampled = 0
        self._stopped = threading.Event()
        self._fault: Exception | None = None

    def __enter__(self) -> "App":
        send = exporter.send_sample  # type: ignore[attr-defined]

        def counted(*arguments: Any) -> None:
            send(*arguments)
            self._sampled += 1

        self.enter_context(mock.patch.object(exporter, "send_sample", counted))
        self.model = sdk.load(NAME)
        self._began = time.monotonic()
        thread = threading.Thread(target=self._call)
        thread.start()
        self.callback(thread.join)
        self.callback(self._stopped.set)
        return self

    def progress(self, since: Progress | None = None) -> Progress:
        if self._fault is not None:
            raise self._fault
        now = (time.monotonic() - self._began, self._calls, self._sampled)
        return Progress(*(a - b for a, b in zip(now, since or (0, 0, 0), strict=True)))  # type: ignore[arg-type]

    def until(self, condition: Callable[[], object], seconds: float) -> bool:
        """Go on calling until `condition` holds, and return False if it never does in time."""
        began = self.progress()
        while not condition():
            if self.progress(began).seconds > seconds:
                return False
            time.sleep(_POLL_SECONDS)
        return True

    def _call(self) -> None:
        luck = np.random.default_rng(0)
        try:
            while not self._stopped.wait(self._began + self._calls / self._rate - time.monotonic()):
                picture = np.asarray(self._pictures[luck.integers(len(self._pictures))])
                self.model.infer_image(self.condition(picture), channels="rgb")
                self._calls += 1
        except Exception as error:
            self._fault = error
