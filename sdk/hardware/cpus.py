"""How many cores this process may use."""

from __future__ import annotations

import math
import os
import re
from pathlib import Path, PurePosixPath
from typing import Iterator

from sdk.hardware.sysfs import read_text
from sdk.limits import MIB

_CGROUP_MOUNT = r"^\S+ \S+ \S+ (\S+) (\S+) .* - (cgroup2?) \S* (\S+)$"


def allowed_cpus(root: Path = Path("/")) -> int:
    """Cores that this process can keep busy, within its affinity and its cgroups' quotas."""
    quotas = filter(None, map(_quota, _cpu_groups(root)))
    return min([visible_cpus(), *quotas])


def visible_cpus() -> int:
    """Cores that this process may run on, which a cpuset or `taskset` can limit."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def has_cores_offline(root: Path = Path("/")) -> bool:
    """Whether the kernel has switched some cores off, as a Jetson's lower power modes do."""
    folder = root / "sys/devices/system/cpu"
    present, online = read_text(folder / "present"), read_text(folder / "online")
    return bool(present and online) and present != online


def _quota(group: Path) -> int | None:
    """The group's quota in cores, rounded up so that all of it can be used."""
    words = read_text(group / "cpu.max").split() or [
        read_text(group / name) for name in ("cpu.cfs_quota_us", "cpu.cfs_period_us")
    ]
    try:
        quota, period = map(int, words)
    except ValueError:  # For no quota, cgroup v2 says "max", and v1 says -1.
        return None
    return math.ceil(quota / period) if quota > 0 and period > 0 else None


def _cpu_groups(root: Path) -> Iterator[Path]:
    """The folders of this process's cgroup and of those above it, whose quotas bind it too."""
    own = {}
    for line in read_text(root / "proc/self/cgroup", MIB).splitlines():
        controllers, _, path = line.partition(":")[2].partition(":")
        if not controllers or "cpu" in controllers.split(","):
            own["cgroup" if controllers else "cgroup2"] = PurePosixPath(path)
    for kind, top, folder in _cpu_mounts(root):
        group = own.get(kind)
        # A container mounts only its own part of the tree, and ".." leads out of its namespace.
        if group and ".." not in group.parts:
            within = (each for each in (group, *group.parents) if top in (each, *each.parents))
            yield from (folder / each.relative_to(top) for each in within)


def _cpu_mounts(root: Path) -> Iterator[tuple[str, PurePosixPath, Path]]:
    """For each mount that can hold quotas: its type, the cgroup at its top, and its folder."""
    mounts = read_text(root / "proc/self/mountinfo", MIB)
    for top, folder, kind, options in re.findall(_CGROUP_MOUNT, mounts, re.MULTILINE):
        if kind == "cgroup2" or "cpu" in options.split(","):
            yield kind, PurePosixPath(_unescaped(top)), root / _unescaped(folder).lstrip("/")


def _unescaped(path: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda code: chr(int(code[1], 8)), path)
