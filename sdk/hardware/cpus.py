"""How many cores this process may use."""

from __future__ import annotations

import os


def allowed_cpus() -> int:
    """Cores that this process may use, which a container or `taskset` can limit."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1
