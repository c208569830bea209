"""What the work on live calls costs an app and its device. It needs the computer to itself."""

import contextlib
import itertools
import math
import time
from collections.abc import Iterator
from unittest import mock

import numpy as np
import psutil

import sdk
from agent.live.audit.budget import ADVANCE_SECONDS
from benchmarks.field import bundles
from benchmarks.field.cases import DETECTOR, RESNET, Case
from benchmarks.field.device import Device, started
from benchmarks.report import Row, at_most
from sdk.app.metering import sampler
from sdk.captures.folder import CaptureFolder
from sdk.interface import Array
from sdk.limits import MIB

_FRAMES_A_SECOND = 30
_PICTURES = slice(300)
# The start of a turn is not timed, since the last turn's samples are still being worked on.
_SETTLING_SECONDS, _TIMED_SECONDS = 1.5, 3.5
_RESAMPLES = 2000
# The audit's share is measured at this rate, so that one replayed call is a small part of it.
_AUDIT_RATE, _AUDIT_SECONDS = 100, 25
_LONGEST_WAIT_SECONDS = 60


class _Camera:
    def __init__(self, case: Case) -> None:
        self.model = sdk.load(bundles.NAME)
        self._calls = itertools.cycle(bundles.prepared(case, _PICTURES))
        # The processor time of the calls, on all of the runtime's threads.
        self.cpu_seconds = 0.0

    def run(self, seconds: float, rate: int = _FRAMES_A_SECOND) -> list[float]:
        """Return each call's latency."""
        latencies, start = [], time.perf_counter()
        for frame in range(round(seconds * rate)):
            feeds = next(self._calls)
            time.sleep(max(0, start + frame / rate - time.perf_counter()))
            used, began = time.process_time(), time.perf_counter()
            self.model.infer(feeds)
            latencies.append(time.perf_counter() - began)
            self.cpu_seconds += time.process_time() - used
        return latencies


def costs(pairs: int) -> Iterator[Row]:
    """The detector's calls are quick, and ResNet-18's inputs are large."""
    for case in (DETECTOR, RESNET):
        with started(case, capture=True) as device:
            # Float may win the detector's race, and then there would be no audit.
            device.install("default" if case is RESNET else "lossy")
            camera = _Camera(case)
            if case is RESNET:
                yield from _audit_share(device, camera)
            device.install("next", shadow=True)
            yield from _latencies(device, camera, pairs)
            if case is RESNET:
                yield _idle_memory(device)


def _audit_share(device: Device, camera: _Camera) -> Iterator[Row]:
    """By the kernel's accounts. Before there is a shadow, only the audit's process has a model."""
    supervisor, title = psutil.Process(device.agent.process.pid), device.case.title
    used: dict[int, float] = {}

    def watch(seconds: int) -> tuple[float, float, int]:
        for _ in range(seconds):
            camera.run(1, _AUDIT_RATE)
            for child in supervisor.children(recursive=True):
                with contextlib.suppress(psutil.NoSuchProcess):
                    if child.pid in used or _runs_models(child):
                        used[child.pid] = sum(child.cpu_times()[:2])
        found = device.findings().audit
        return sum(used.values()), camera.cpu_seconds, found.calls + found.repeats if found else 0

    # The app gives every sample that is asked for, so that only the audit's budget holds it back.
    with mock.patch.object(sampler, "_CHEAP_SHARE", math.inf):
        for _ in range(_LONGEST_WAIT_SECONDS):
            if watch(1)[0] >= ADVANCE_SECONDS:
                break
        early, whole = watch(3), watch(_AUDIT_SECONDS)
    audit, model, calls = (b - a for a, b in zip(early, whole, strict=True))
    measured = f"{audit / model:.2%}: {audit:.2f} s of {model:.0f} s, for {calls} calls"
    what = f"{title}: the audit's share of the model's processor time, after its advance"
    yield Row(what, "at most 2%", measured, bool(calls) and 0 < audit <= 0.02 * model)
    measured = f"{whole[0] / whole[1]:.2%}: {whole[0]:.2f} s of {whole[1]:.0f} s"
    yield Row(f"{title}: the same from the first call, with the advance", "", measured)


def _runs_models(process: psutil.Process) -> bool:
    return any("onnxruntime" in each.path for each in process.memory_maps())


def _latencies(device: Device, camera: _Camera, pairs: int) -> Iterator[Row]:
    """One app and one loaded model take turns. With no sample, all four uses have nothing to do."""

    def turn() -> list[float]:
        camera.run(_SETTLING_SECONDS)
        return camera.run(_TIMED_SECONDS)

    def pair() -> tuple[list[float], list[float]]:
        with mock.patch.object(sampler.Pace, "due", lambda *_: 0):
            off = turn()
        return off, turn()

    turn()
    turns, title = 1000 * np.array([pair() for _ in range(pairs)]), device.case.title
    for name, percentile, most in (("median", 50, 0.02), ("p99", 99, 0.10)):
        off, on = np.percentile(turns, percentile, axis=(0, 2))
        low, high = _interval(turns, percentile)
        measured = f"{on / off - 1:+.1%} ({low:+.1%} to {high:+.1%}), from {off:.2f} ms"
        what = f"{title}: the rise of the {name} latency, with its 95% interval"
        yield Row(what, f"at most {most:.0%}", measured, on / off - 1 <= most)
    found = device.findings()
    counts = {
        "audited": found.audit.calls + found.audit.repeats if found.audit else 0,
        "in drift's window": found.drift.calls if found.drift else 0,
        "on the shadow": found.shadow.calls if found.shadow else 0,
    }
    measured = ", ".join(f"{count} {what}" for what, count in counts.items())
    measured += f", {len(CaptureFolder(device.agent.store.root).held())} captured"
    yield Row(f"{title}: the calls that were worked on", "some", measured, all(counts.values()))


def _interval(turns: Array, percentile: int) -> Array:
    """Pairs of turns are resampled whole, because one turn's calls share their luck."""
    draws = np.random.default_rng(0).integers(len(turns), size=(_RESAMPLES, len(turns)))
    off, on = np.transpose([np.percentile(turns[each], percentile, axis=(0, 2)) for each in draws])
    return np.asarray(np.percentile(on / off - 1, (2.5, 97.5)))


def _idle_memory(device: Device) -> Row:
    supervisor, stopped = psutil.Process(device.agent.process.pid), time.monotonic()
    while supervisor.children() and time.monotonic() - stopped < _LONGEST_WAIT_SECONDS:
        time.sleep(1)
    family = (supervisor, *supervisor.children(recursive=True))
    resident = sum(each.memory_info().rss for each in family) / MIB
    what = f"The agent and its children, {time.monotonic() - stopped:.0f} s after those calls"
    return at_most(what, resident, 40, "{:.1f} MiB")
