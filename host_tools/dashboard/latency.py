"""Live latency over time and across versions, cut down to what a chart can show."""

import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from statistics import median

from host_tools.fleet.events.types import VersionsQuery
from host_tools.fleet.history import History, LatencyPoint
from sdk.bundle.manifest import short
from sdk.bundle.release import split_name

_STEPS = 60
_MOST_VERSIONS = 6


@dataclass(frozen=True)
class LatencyStep:
    """The medians over the devices that reported one version in one interval."""

    version: str
    at: float
    p50_ms: float
    p95_ms: float | None
    devices: int


@dataclass(frozen=True)
class VersionLatency:
    """One version's latency, from the last median that each device reported."""

    version: str
    devices: int
    p50_ms: float
    # The tenth and the ninetieth percentile among the devices.
    low_ms: float
    high_ms: float
    # The latency relative to the previous version's, on the devices that ran both.
    ratio: float | None
    # When the last of them was measured.
    at: float


@dataclass(frozen=True)
class Latency:
    steps: list[LatencyStep]
    # Oldest first.
    versions: list[VersionLatency]


def read_latency(history: History, model: str, device: str | None, hours: float) -> Latency:
    points = history.latencies(model, device, since=time.time() - 3600 * hours)
    latest = [each for each in history.latest_latencies(model) if device in (None, each.device)]
    used = history.events.answer(VersionsQuery(split_name(model)[0])).versions
    first_used = {each.version: each.first_used.timestamp() for each in used}
    return Latency(over_time(points), across_versions(latest, first_used))


def over_time(points: Sequence[LatencyPoint]) -> list[LatencyStep]:
    """Group `points`, which come oldest first, into steps. A device counts once in each step."""
    if not points:
        return []
    width = max((points[-1].at - points[0].at) / _STEPS, 1)
    steps: dict[tuple[int, str], dict[str, LatencyPoint]] = defaultdict(dict)
    for point in points:
        index = min(int((point.at - points[0].at) // width), _STEPS - 1)
        steps[index, point.version][point.device] = point
    return [_step(list(devices.values())) for devices in steps.values()]


def across_versions(
    latest: Sequence[LatencyPoint], first_used: Mapping[str, float]
) -> list[VersionLatency]:
    """Order the versions by their first use. During a rollout, all have recent points."""
    by_version: dict[str, list[LatencyPoint]] = defaultdict(list)
    for point in latest:
        by_version[point.version].append(point)
    began = {version: min(each.at for each in points) for version, points in by_version.items()}
    in_order = sorted(by_version, key=lambda version: first_used.get(version, began[version]))
    shown = [by_version[version] for version in in_order[-_MOST_VERSIONS:]]
    return [_version(points, before) for before, points in pairwise([[], *shown])]


def _step(points: Sequence[LatencyPoint]) -> LatencyStep:
    tails = [each.p95_ms for each in points if each.p95_ms is not None]
    return LatencyStep(
        version=short(points[0].version),
        at=median(each.at for each in points),
        p50_ms=median(each.p50_ms for each in points),
        p95_ms=median(tails) if tails else None,
        devices=len(points),
    )


def _version(points: Sequence[LatencyPoint], before: Sequence[LatencyPoint]) -> VersionLatency:
    times = sorted(each.p50_ms for each in points)
    earlier = {each.device: each.p50_ms for each in before if each.p50_ms > 0}
    ratios = [each.p50_ms / earlier[each.device] for each in points if each.device in earlier]
    return VersionLatency(
        version=short(points[0].version),
        devices=len(times),
        p50_ms=median(times),
        low_ms=times[len(times) // 10],
        high_ms=times[-1 - len(times) // 10],
        ratio=median(ratios) if ratios else None,
        at=max(each.at for each in points),
    )
