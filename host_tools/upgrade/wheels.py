"""Reads wheels, and has pip fetch those that fit a device's Python."""

import os
import sys
import tempfile
import zipfile
from collections.abc import Sequence
from importlib.metadata import PathDistribution
from pathlib import Path
from typing import NamedTuple

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import parse_wheel_filename
from packaging.version import Version

from host_tools.converters.tools import run_program
from sdk.errors import EdgeError, InputError

# The names that wheels had before PEP 600, by the minor version of glibc.
_LEGACY_TAGS = {5: "manylinux1", 12: "manylinux2010", 17: "manylinux2014"}
_PIP_SECONDS = 900


class Wheel(NamedTuple):
    path: Path
    name: str
    version: Version
    requires: tuple[Requirement, ...]
    requires_python: SpecifierSet


def read_wheel(path: Path) -> Wheel:
    try:
        name, version, _, _ = parse_wheel_filename(path.name)
        with zipfile.ZipFile(path) as archive:
            [info] = (it for it in zipfile.Path(archive).iterdir() if it.suffix == ".dist-info")
            about = PathDistribution(info)
            requires = tuple(map(Requirement, about.requires or ()))
            pythons = SpecifierSet(",".join(about.metadata.get_all("Requires-Python", ())))
    except (ValueError, TypeError, zipfile.BadZipFile) as cause:
        raise InputError(
            f"{path} is not a whole wheel under its own name: {cause}. Copy it again."
        ) from cause
    return Wheel(path, name, version, requires, pythons)


class Platform(NamedTuple):
    """What decides which wheels a device can use."""

    python: str
    machine: str
    glibc: str

    def __str__(self) -> str:
        return f"Python {self.python} on {self.machine} with glibc {self.glibc}"

    @property
    def markers(self) -> dict[str, str]:
        """Every marker is given, since one that is left out would get this computer's value."""
        return {
            "implementation_name": "cpython",
            "implementation_version": self.python,
            "os_name": "posix",
            "platform_machine": self.machine,
            "platform_python_implementation": "CPython",
            "platform_release": "0",
            "platform_system": "Linux",
            "platform_version": "",
            "python_full_version": self.python,
            "python_version": ".".join(self.python.split(".")[:2]),
            "sys_platform": "linux",
        }

    @property
    def pip_arguments(self) -> list[str]:
        """pip takes a platform literally, so each older glibc is listed too."""
        names: list[str] = []
        for minor in range(Version(self.glibc).minor, min(_LEGACY_TAGS) - 1, -1):
            names += filter(None, (f"manylinux_2_{minor}", _LEGACY_TAGS.get(minor)))
        return [
            "--implementation=cp",
            f"--python-version={Version(self.python).base_version}",
            # The last is for a wheel that the user has built on such a device.
            *(f"--platform={name}_{self.machine}" for name in (*names, "linux")),
        ]


class WheelSource:
    """Fetches wheels into `folder`: from the `given` files and folders, or else pip's index."""

    def __init__(self, folder: Path, given: Sequence[Path] = ()) -> None:
        self._folder, self._given = folder, given
        self._found: dict[tuple[Platform, str], Wheel | str] = {}

    def fetch(self, requirement: str, platform: Platform) -> Wheel:
        """Return the newest wheel that fits. Devices of one kind share one run of pip."""
        if (key := (platform, requirement)) not in self._found:
            self._found[key] = self._download(requirement, platform)
        if isinstance(found := self._found[key], str):
            raise EdgeError(found)
        return found

    def _download(self, requirement: str, platform: Platform) -> Wheel | str:
        folder = Path(tempfile.mkdtemp(dir=self._folder))
        command = [sys.executable, "-m", "pip", "download", "--quiet", "--no-input"]
        # pip would read the dependencies' markers as this computer, so it follows none.
        command += ["--disable-pip-version-check", "--no-deps", "--only-binary=:all:"]
        environment = None
        if self._given:
            command += ["--isolated", "--no-index"]
            command += [f"--find-links={each.absolute()}" for each in self._given]
            environment = {**os.environ, "PIP_CONFIG_FILE": os.devnull}
        problem = run_program(
            [*command, *platform.pip_arguments, requirement],
            environment=environment,
            folder=folder,
            last_lines=1,
            seconds=_PIP_SECONDS,
        )
        if problem is None:
            [path] = folder.glob("*.whl")
            return read_wheel(path)
        advice = (
            "Add one to those of --wheels."
            if self._given
            else "Check this computer's network and pip settings, or give the wheel with --wheels."
        )
        return f"No wheel of {requirement} was found for {platform}. {advice} pip said: {problem}"
