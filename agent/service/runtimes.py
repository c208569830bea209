"""Which runtimes a board gets, given its target and what it has already."""

from __future__ import annotations

import importlib.util
import re
import sys
from importlib import metadata
from pathlib import Path
from typing import NamedTuple, Sequence

from agent.service.system import run
from sdk.errors import EdgeError
from sdk.hardware.accelerators import Driver
from sdk.hardware.board import Board, system_release
from sdk.hardware.packages import RIVALS, Package, Present
from sdk.hardware.targets import Target
from sdk.runtimes.backends import BACKENDS


class Need(NamedTuple):
    purpose: str
    requirements: tuple[str, ...]


def packages_for(target: Target) -> list[Package]:
    """Those of the backends that can run its variants on its hardware, and then its own."""
    of_backends = (
        package
        for backend in BACKENDS
        if set(backend.variants) & set(target.variants)
        and (backend.threaded or backend.provider in target.accelerators)
        for package in backend.packages
    )
    return list({package.name: package for package in (*of_backends, *target.packages)}.values())


def look_around(target: Target, board: Board) -> Present:
    importlib.invalidate_caches()
    names: set[str] = set()
    for package in packages_for(target):
        names.update(filter(importlib.util.find_spec, package.modules))
        names.update(filter(_version, package.distributions))
    driver = target.accelerator.driver if target.accelerator else None
    return Present(
        frozenset(names),
        numpy_major=int((_version("numpy") or "2").partition(".")[0]),
        python=sys.version_info[:2],
        driver=driver_version(driver) if driver else None,
        system=system_release(board),
    )


def needs(target: Target, present: Present) -> list[Need]:
    """What to install. Nothing goes over a runtime that is there."""
    return [
        Need(package.name, (*package.for_agent(present), *numpy_limit(present)))
        for package in packages_for(target)
        if not package.is_in(present)
    ]


def displaced_by(packages: Sequence[str]) -> list[str]:
    """What must leave the environment before these files come in."""
    names = [Path(package).name for package in packages]
    return [
        rival
        for start, rivals in RIVALS.items()
        if any(name.startswith(start) for name in names)
        for rival in rivals
    ]


def app_requirements(target: Target, present: Present) -> tuple[str, ...]:
    wanted = [package.for_app(present) for package in packages_for(target)]
    uses_system_runtime = not all(wanted)
    limit = numpy_limit(present) if uses_system_runtime else ()
    return (*(requirement for each in wanted for requirement in each), *limit)


def numpy_limit(present: Present) -> tuple[str, ...]:
    """The system's runtimes were built for its numpy, and crash with the next major version."""
    return ("numpy<2",) if present.numpy_major < 2 else ()


def driver_version(driver: Driver) -> str | None:
    try:
        listed = run("dpkg-query", "-W", "-f", "${db:Status-Status} ${Version}\n", driver.pattern)
    except EdgeError:
        return None
    match = re.search(r"^installed (\S+)", listed, re.MULTILINE)
    return match[1] if match else None


def _version(distribution: str) -> str | None:
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return None
