"""How many cores this process may use."""

from __future__ import annotations

import os
from pathlib import Path

from sdk.hardware.sysfs import read_text


def allowed_cpus() -> int:
    """Cores that this process may use, which a container or `taskset` can limit."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def has_cores_offline(root: Path = Path("/")) -> bool:
    """Whether the kernel has switched some cores off, as a Jetson's lower power modes do."""
    folder = root / "sys/devices/system/cpu"
    present, online = read_text(folder / "present"), read_text(folder / "online")
    return bool(present and online) and present != online
