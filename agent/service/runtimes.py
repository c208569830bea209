"""Installs the runtimes that a board needs, given its target and what it has already."""

from __future__ import annotations

import re
import shlex
import shutil
from pathlib import Path
from typing import Iterator, Sequence

from agent.service.environment import pip_install
from agent.service.system import apt_install, run, say
from sdk.base.text import format_size, one_line
from sdk.errors import EdgeError
from sdk.hardware.accelerators import Driver
from sdk.hardware.board import Board
from sdk.hardware.installed import find_present
from sdk.hardware.packages import (
    RIVALS,
    WHEEL_ALONE,
    Package,
    Present,
    find_pairing,
    installable_pairing,
    with_numpy_limit,
)
from sdk.hardware.targets import Target
from sdk.limits import GIB, MIB
from sdk.runtimes.backends import BACKENDS, Backend

# An optional runtime must leave this much of the disk for models.
_DISK_TO_KEEP = GIB
_PROBE = (
    "import sys; from sdk.runtimes.backends import probe; found = probe(*sys.argv[1:]); "
    "sys.exit(0 if found.works else found.reason)"
)
# Every target gets these packages, because they all run on the processor.
OPTIONAL = {package: each for each in BACKENDS for package in each.packages if package.is_optional}


def packages_for(target: Target) -> list[Package]:
    """Those of the backends that can run its variants, then its own, then the optional ones."""
    of_backends = (
        package
        for backend in BACKENDS
        if set(backend.variants) & set(target.variants)
        and (backend.threaded or backend.provider in target.accelerators)
        for package in backend.packages
        if not package.is_optional
    )
    by_name = {package.name: package for package in (*of_backends, *target.packages)}
    return [*by_name.values(), *OPTIONAL]


def find_installed(target: Target, board: Board) -> Present:
    return find_present(board, packages_for(target), _driver_of(target))


def install(environment: Path, target: Target, board: Board, given: Sequence[str]) -> list[str]:
    """Return a note for each runtime that cannot be had, since another runtime may do."""
    if displaced := displaced_by(given):
        _uninstall(environment, *displaced)
    if wheels := tuple(path for path in given if path.endswith(".whl")):
        say("installing the wheels that you gave")
        pip_install(environment, *with_numpy_limit(wheels, find_installed(target, board)))
    # The driver comes first, since its version may decide which runtime fits.
    notes = list(_install_driver(_driver_of(target), find_installed(target, board)))
    for package in packages_for(target):
        present = find_installed(target, board)  # The last package may have changed numpy.
        is_given = any(Path(path).name.startswith(package.modules) for path in wheels)
        if is_given or package.is_in(present):
            continue
        say(f"installing {package.name}")
        try:
            if package.is_optional:
                _install_optional(environment, package, present, OPTIONAL[package])
            else:
                pip_install(environment, *package.pip_arguments(present))
        except EdgeError as error:
            outcome = "is left out of the race" if package.is_optional else "is not installed"
            notes.append(f"{package.name} {outcome}: {one_line(error)}")
    return notes


def displaced_by(packages: Sequence[str]) -> list[str]:
    """What must leave the environment before these files come in."""
    names = [Path(package).name for package in packages]
    return [
        rival
        for start, rivals in RIVALS.items()
        if any(name.startswith(start) for name in names)
        for rival in rivals
    ]


def app_command(wheel: Path, target: Target, present: Present) -> str:
    """The command that gives an app `sdk`, and every runtime that may win a race here."""
    needed = [str(wheel)]
    optional: list[str] = []
    for package in packages_for(target):
        if not package.is_optional:
            needed += package.for_app(present)
        elif package.is_in(present):
            optional += package.for_app(present)
    steps = [with_numpy_limit(tuple(needed), present)]
    if optional:
        steps.append((*WHEEL_ALONE, *optional))
    return " && ".join(shlex.join(("python3", "-m", "pip", "install", *step)) for step in steps)


def _install_optional(
    environment: Path, package: Package, present: Present, backend: Backend
) -> None:
    free, needed = shutil.disk_usage(environment).free, package.megabytes * MIB + _DISK_TO_KEEP
    if free < needed:
        raise EdgeError(
            f"the disk has {format_size(free)} free, and it is installed only with "
            f"{format_size(needed)}. Free some space, and enrol again."
        )
    pip_install(environment, *package.pip_arguments(present))
    try:
        run(environment / "bin/python", "-I", "-c", _PROBE, backend.runtime, backend.provider)
    except EdgeError as cause:
        _uninstall(environment, *package.modules)
        last_words = str(cause).partition("\n")[2] or "It crashes or hangs."
        raise EdgeError(f"its wheel does not work on this board. {last_words}") from cause


def _uninstall(environment: Path, *distributions: str) -> None:
    """pip leaves the system's own packages alone."""
    run(environment / "bin/python", "-I", "-m", "pip", "uninstall", "-y", *distributions)


def _driver_of(target: Target) -> Driver | None:
    return target.accelerator.driver if target.accelerator else None


def _install_driver(driver: Driver | None, present: Present) -> Iterator[str]:
    """Yield a note if that fails."""
    if driver is None or present.driver:
        return
    try:
        offered = _offered_by_apt(driver.package)
        if offered is None:
            raise EdgeError("This device's apt sources do not have it.")
        if find_pairing(offered) and not installable_pairing(present._replace(driver=offered)):
            raise EdgeError(f"apt has version {offered}, which no LiteRT for this Python fits.")
        apt_install(driver.package)
    except EdgeError as error:
        yield f"{driver.name} is not installed. {one_line(error)} {driver.advice}"


def _offered_by_apt(package: str) -> str | None:
    try:
        shown = run("apt-cache", "show", "--no-all-versions", package)
    except EdgeError:
        return None
    match = re.search(r"^Version: (\S+)", shown, re.MULTILINE)
    return match[1] if match else None
