"""Tells whether other work shared the processor, or the memory, with a timing."""

from __future__ import annotations

import os
import time
from pathlib import Path

from sdk.hardware.sysfs import read_text
from sdk.limits import KIB

# Cores' worth of other work above which timings are flagged.
_NOTICEABLE_CORES = 0.35


class LoadMeter:
    """Sums what others used during our timing rounds, on the cores that we may use."""

    def __init__(self) -> None:
        self._wall = 0.0
        self._others = 0.0
        self._began = (0.0, 0.0)

    def start_round(self) -> None:
        self._began = (time.monotonic(), _busy_seconds())

    def end_round(self, own_cpu_seconds: float) -> None:
        self._wall += time.monotonic() - self._began[0]
        self._others += _busy_seconds() - self._began[1] - own_cpu_seconds

    @property
    def under_load(self) -> bool:
        return self._others > _NOTICEABLE_CORES * self._wall


def available_memory() -> float:
    for line in read_text(Path("/proc/meminfo"), 4 * KIB).splitlines():
        if line.startswith("MemAvailable:"):
            return int(line.split()[1]) * KIB
    return float("inf")


def _busy_seconds() -> float:
    """Return the busy seconds of our cores, or 0 if the system does not tell."""
    if not hasattr(os, "sched_getaffinity"):
        return 0.0
    ours = {f"cpu{number}" for number in os.sched_getaffinity(0)}
    ticks = 0
    for line in read_text(Path("/proc/stat"), 64 * KIB).splitlines():
        name, *columns = line.split() or [""]
        if name in ours:
            user, nice, system, _idle, _waiting, *interrupts_and_stolen = map(int, columns[:8])
            ticks += user + nice + system + sum(interrupts_and_stolen)
    return ticks / os.sysconf("SC_CLK_TCK")
