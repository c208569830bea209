"""Finds what this Python and this system have installed, without importing any of it."""

from __future__ import annotations

import importlib.util
import sys
from contextlib import suppress
from typing import Sequence

from sdk.hardware.accelerators import Driver
from sdk.hardware.board import Board, system_release
from sdk.hardware.cpus import has_cores_offline
from sdk.hardware.packages import Package, Present


def find_present(
    board: Board, packages: Sequence[Package] = (), driver: Driver | None = None
) -> Present:
    from importlib import metadata  # It is slow to import, and few apps ever get here.

    importlib.invalidate_caches()
    versions = {}
    for name in ("numpy", *(name for each in packages for name in each.distributions)):
        with suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    modules = (name for each in packages for name in each.modules)
    return Present(
        python=sys.version_info[:2],
        system=system_release(board),
        versions={name: version for name, version in versions.items() if version},
        modules=frozenset(filter(importlib.util.find_spec, modules)),
        driver=driver.installed_version() if driver else None,
        has_cores_offline=board.machine == "aarch64" and has_cores_offline(),
    )
