"""Resolves the installer's requirements to real aarch64 wheels, for any row of `SYSTEMS`."""

import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

from agent.service.runtimes import packages_for
from sdk.hardware.packages import SYSTEMS, Present
from sdk.hardware.targets import TARGETS
from tests.tools import ROOT

_PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
_EDGESHIP = (*_PROJECT["dependencies"], *_PROJECT["optional-dependencies"]["http"])
_NEWEST_GLIBC_IN_UV = 40


def requirements(system, target):
    """What a new device is asked to install: with dependencies, and without."""
    row = SYSTEMS[system]
    present = Present(row.python, system, {"numpy": row.numpy})
    needed, optional = list(_EDGESHIP), []
    for package in packages_for(TARGETS[target]):
        if package.is_optional:
            optional += package.for_agent(present)
        else:
            needed += package.pip_arguments(present)
    return tuple(needed), tuple(optional)


def resolve(system, python, needed, optional=()):
    """Give each wheel's version by its name. Like pip, it keeps the system's numpy if it can."""
    with tempfile.TemporaryDirectory() as folder:
        pins = Path(folder, "pins.txt")
        pins.write_text(f"numpy=={SYSTEMS[system].numpy}\n")
        plain = ("compile", "-", "--no-header", "--no-annotate", "--output-file", pins)
        lines = []
        for names, options in ((needed, ()), (optional, ("--no-deps",))):
            uv_pip(system, python, *plain, *options, input="\n".join(names))
            lines += pins.read_text().split()
    return dict(line.split("==") for line in lines)


def uv_pip(system, python, *arguments, input=None):
    glibc = min(SYSTEMS[system].glibc[1], _NEWEST_GLIBC_IN_UV)
    wheels = ("--only-binary", ":all:", "--python-platform", f"aarch64-manylinux_2_{glibc}")
    # Given no interpreter, uv spends seconds looking for one of that version.
    version = ("--python", sys.executable, "--python-version", "{}.{}".format(*python))
    command = [sys.executable, "-m", "uv", "pip", *arguments, "--quiet", *wheels, *version]
    subprocess.run(command, input=input, text=True, check=True, timeout=900)
