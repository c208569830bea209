"""Tells whether other work shared the processor, or the memory, with a timing."""

from __future__ import annotations

import os
import time
from pathlib import Path

from sdk.hardware.cpus import visible_cpus
from sdk.hardware.sysfs import read_text
from sdk.limits import KIB

# Cores' worth of other work above which timings are flagged.
_NOTICEABLE_CORES = 0.35
_SPARE_CORES = 0.15
_SHORTEST_WATCH_SECONDS, _LONGEST_WATCH_SECONDS = 0.25, 10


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


class SpareTime:
    """Tells whether our cores have lately had idle time."""

    def __init__(self) -> None:
        self._seen = (float("-inf"), 0.0)
        self._is_left = True

    def is_left(self) -> bool:
        """If it was last asked long ago, it watches the cores for a moment first."""
        if time.monotonic() - self._seen[0] > _LONGEST_WATCH_SECONDS:
            self._seen = (time.monotonic(), _busy_seconds())
            time.sleep(_SHORTEST_WATCH_SECONDS)
        if (wall := time.monotonic() - self._seen[0]) >= _SHORTEST_WATCH_SECONDS:
            busy = _busy_seconds()
            self._is_left = visible_cpus() - (busy - self._seen[1]) / wall >= _SPARE_CORES
            self._seen = (time.monotonic(), busy)
        return self._is_left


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
