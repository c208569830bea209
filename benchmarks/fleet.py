"""A thousand simulated devices through a stock Mosquitto, and the bytes of an idle real one.

The devices share this computer with the broker and the host, so the wall time is mostly theirs.
"""

import multiprocessing
import os
import re
import resource
import sys
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

from benchmarks.fleet_idle import IdleAgents
from benchmarks.report import Row, at_least, at_most, print_report
from benchmarks.scratch import scratch_home
from host_tools import deploy, status
from tests.processes import eventually
from tests.simulation.fleet import SimulatedFleet
from tests.system.rig import Rig

SMALL, LARGE = 100, 1000
MODEL_BYTES = 250_000


class Cost(NamedTuple):
    active: int
    seconds: float
    # Of the host's process alone.
    cpu_seconds: float
    peak_mib: float


def deploy_in_this_process(bundle: Path) -> Cost:
    began, cpu = time.monotonic(), time.process_time()
    outcomes = deploy(bundle, confirm=True, timeout=600).devices
    seconds, cpu = time.monotonic() - began, time.process_time() - cpu
    peak = int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) / 1024
    return Cost(sum(each.state == "active" for each in outcomes), seconds, cpu, peak)


def deploy_to_all(rig: Rig) -> Cost:
    bundle = rig.bundle(2, target="rpi", padding=os.urandom(MODEL_BYTES))
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as host:
        return host.submit(deploy_in_this_process, bundle).result()


def cost_at(count: int) -> Cost:
    with scratch_home() as folder, Rig(folder) as rig:
        rig.simulate(count, target="rpi")
        return deploy_to_all(rig)


def restart(rig: Rig, devices: SimulatedFleet) -> Iterator[Row]:
    """The broker is killed, and comes back empty."""
    rig.mosquitto.kill()
    eventually(lambda: not devices.connected())
    logged = len(rig.mosquitto.log)
    rig.mosquitto.start()
    eventually(lambda: time.sleep(1) or len(devices.connected()) == len(devices.names), 300)
    arrivals = re.findall(r"(\d+): New client connected .* as sim-", rig.mosquitto.log[logged:])
    seconds = Counter(map(int, arrivals))
    sound = [
        device
        for device in status().devices
        if device.online and [model.state for model in device.models] == ["active"]
    ]
    what = "After a broker restart: online, and known to be active"
    yield at_least(what, len(sound), LARGE, "{:,}")
    what = f"Their return took {max(seconds) - min(seconds) + 1} s; the share of its busiest second"
    yield at_most(what, max(seconds.values()) / LARGE, 0.25, "{:.0%}")


def growth(one: Cost, small: Cost, large: Cost) -> Iterator[Row]:
    """What each device adds to the cost of the first. Linear is 1x, and quadratic 10x."""
    measures = (
        ("seconds", "Wall time", "s"),
        ("cpu_seconds", "The host's processor time", "s"),
        ("peak_mib", "The host's peak memory", "MiB"),
    )
    for field, name, unit in measures:
        first, some, all_ = (getattr(cost, field) for cost in (one, small, large))
        ratio = ((all_ - first) / (LARGE - 1)) / ((some - first) / (SMALL - 1))
        what = (
            f"{name} for each further device, at {LARGE:,} against {SMALL} ({first:.1f}, "
            f"{some:.1f} and {all_:.1f} {unit} for 1, {SMALL} and {LARGE:,})"
        )
        yield at_most(what, ratio, 1.5)


def rows() -> Iterator[Row]:
    # Mosquitto inherits it, and needs a descriptor for each device.
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(4 * LARGE, hard)), hard))
    with IdleAgents() as idle:
        one, small = cost_at(1), cost_at(SMALL)
        with scratch_home() as folder, Rig(folder) as rig:
            devices = rig.simulate(LARGE, target="rpi", distant=True)
            large = deploy_to_all(rig)
            what = f"Simulated devices active with a model of {MODEL_BYTES // 1000} kB"
            yield at_least(what, large.active, LARGE, "{:,}")
            yield at_most("Time until all were", large.seconds, 120, "{:.0f} s")
            yield from growth(one, small, large)
            yield from restart(rig, devices)
        yield from idle.rows()


if __name__ == "__main__":
    sys.exit(0 if print_report("Fleet", rows()) else 1)
