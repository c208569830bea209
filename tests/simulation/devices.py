"""One process of simulated devices. Each is the agent's own supervisor, on a thread.

Link, ledger, puller, store, health and reports are the real ones. What a device would do in child
processes is not: runtimes are not probed, no model runs, and a race's timings are made up. Since
the devices share one disk and a few cores, nothing is flushed to disk and they tick less often.
"""

import importlib
import logging
import math
import multiprocessing
import os
import random
import sys
import threading
import time
from contextlib import nullcontext
from pathlib import Path
from unittest import mock

from agent.link import reporter
from agent.race.racer import Results
from agent.supervisor import Supervisor
from sdk.errors import ChildError, EdgeError
from sdk.hardware.board import Board
from sdk.hardware.capability import Capability
from sdk.ipc.messages import Fault, Subject, Tally
from sdk.metrics import BUCKETS_PER_DOUBLING
from sdk.protocol.broker import Broker
from sdk.runtimes.backends import BACKENDS
from sdk.store.reader import Store
from tests.simulation import upgrades

BOARD = Board(kind="other", model="Simulated device", machine="aarch64", python="3.11.2", cores=4)
_CPU_RUNTIMES = {("onnxruntime", "cpu"), ("litert", "cpu")}
_devices = {}
_traffic = {}
_steady_seconds = reporter._steady_seconds


class DistantBroker(Broker):
    """On loopback, but retried at the pace of a broker that is far away."""

    @property
    def is_loopback(self):
        return False


class _Child:
    alive = True

    def __init__(self, env=None):
        pass

    def call(self, function, *arguments, **_):
        module, _, name = function.partition(":")
        try:
            return getattr(importlib.import_module(module), name)(*arguments)
        except (EdgeError, OSError) as error:
            raise ChildError(str(error)) from error

    def close(self):
        pass


class _Track:
    def __init__(self, job, store, *_, **__):
        self._job, self._device = job, store.root.name

    def race(self, specs, *_, **__):
        self._job.say(f"timing {len(specs)} candidates")
        timed = sorted(((self._milliseconds(each), each) for each in specs), key=lambda x: x[0])
        candidates = [
            spec.candidate(
                "slower" if place else "selected",
                f"{ms / timed[0][0]:.1f}x slower than {timed[0][1]}" if place else None,
                p50_ms=round(ms, 2),
            )
            for place, (ms, spec) in enumerate(timed)
        ]
        return Results(candidates, False, {})

    def _milliseconds(self, spec):
        name = spec.variant.name
        device, luck = (random.Random(seed) for seed in (self._device, self._device + name))
        speed = (2.5 if "int8" in name else 1) * spec.threads**0.7
        return 40 / speed * device.uniform(0.9, 1.2) * luck.uniform(0.9, 1.1)


class _Desk:
    accelerator_lent = nullcontext

    def __init__(self, *_, **__):
        pass

    def start(self):
        pass

    def in_use(self):
        return ()

    def listen_again(self):
        pass

    def stop(self):
        pass


class _Device:
    def __init__(self, config, launched):
        self._store, self._stopping = Store(Path(config.store)), threading.Event()
        self._supervisor = upgrades.supervisor(config) if launched else Supervisor(config)
        self._thread = threading.Thread(
            target=self._supervisor.run, args=(self._stopping.is_set,), daemon=True
        )
        self._thread.start()

    @property
    def connected(self):
        return self._supervisor.parts.uplink.connected

    def serves(self, model):
        pointer = self._store.pointer(model)
        return pointer and pointer.active

    def call(self, model, count, slowdown=1.0, bad_version=None):
        if not (active := self.serves(model)):
            return
        subject, mailbox = Subject(model, active.version), self._supervisor.parts.mailbox
        latencies = {}
        for _ in range(count):
            ms = active.race.selected.p50_ms * slowdown * (1 + random.expovariate(8))
            bucket = int(BUCKETS_PER_DOUBLING * math.log2(1000 * ms + 1))
            latencies[bucket] = latencies.get(bucket, 0) + 1
        nans = count if bad_version and active.version.startswith(bad_version) else 0
        mailbox.put(Tally(subject, latencies, checked=count, nans=nans))
        for _ in range(min(nans, 3)):
            mailbox.put(Fault(subject, "nan"))

    def report_figures(self):
        self._supervisor.parts.health._record_at = 0

    def ask_to_stop(self):
        self._stopping.set()
        self._supervisor.parts.mailbox.put(None)

    def join(self):
        self._thread.join()


def prepare(log, fleet_size):
    crowded = fleet_size > 50
    logging.basicConfig(filename=log, level=logging.WARNING)
    # A thread that waits for the interpreter's lock wakes this often, and there are hundreds.
    sys.setswitchinterval(1)
    if crowded:  # The broker and the host would have computers of their own.
        os.nice(19)
    working = tuple(
        Capability(each.runtime, each.provider, works, "0" if works else None)
        for each in BACKENDS
        for works in [(each.runtime, each.provider) in _CPU_RUNTIMES]
    )
    doubles = {
        "agent.job.Child": _Child,
        "agent.race.probe.probe_all": lambda job: working,
        "agent.deployment.member.Racer": _Track,
        "agent.wiring.parts.Listener": _Desk,
        "agent.supervisor._TICK_SECONDS": 2 if crowded else 0.25,
        "agent.link.reporter.read_board": lambda: BOARD,
        "os.fsync": lambda descriptor: None,
    }
    for name, double in doubles.items():
        mock.patch(name, double).start()
    threading.Thread(target=_keep_calling, daemon=True).start()
    threading.Thread(target=_end_with_parent, daemon=True).start()


def start(configs, launched):
    _devices.update({config.name: _Device(config, launched) for config in configs})


def stop(names):
    stopping = [_devices.pop(name) for name in names if name in _devices]
    for device in stopping:
        device.ask_to_stop()
    for device in stopping:
        device.join()


def connected(names):
    return {name: name in _devices and _devices[name].connected for name in names}


def call(names, model, count, slowdown, bad_version):
    for name in _devices.keys() & names:
        _devices[name].call(model, count, slowdown, bad_version)


def report_figures(names):
    for name in _devices.keys() & names:
        _devices[name].report_figures()


def skip_time(names, seconds):
    reporter._steady_seconds = lambda: _steady_seconds() + seconds


def keep_calling(names, model, count, slowdown, bad_version):
    _traffic[model] = (names, model, count, slowdown, bad_version)


def _keep_calling():
    while True:
        time.sleep(0.5)
        for arguments in list(_traffic.values()):
            call(*arguments)


def _end_with_parent():
    multiprocessing.parent_process().join()
    os._exit(1)
