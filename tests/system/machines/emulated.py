"""Arm boards under qemu: an arm64 Python and the real aarch64 wheels, on emulated cores.

Nothing is installed on this computer. Files under a board's root shadow this computer's own, which
is how the emulated process gets the board's /proc and /sys.
"""

import hashlib
import os
import shlex
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

from sdk.base.locks import locked
from tests.system.machines import arm_wheels, debian
from tests.tools import CACHE, ROOT, program


class Chip(NamedTuple):
    model: str
    # qemu's name for the core, and the core's part number and features in /proc/cpuinfo.
    cpu: str
    part: int
    features: str
    present: int = os.cpu_count()
    online: int = os.cpu_count()


class StandIn(NamedTuple):
    """What is run in place of a system: a release of Debian, and a Python."""

    debian: str
    python: tuple[int, int]
    # A Python that this release of Debian lacks comes from conda-forge.
    is_from_conda: bool = False
    l4t: int | None = None


_ARMV8 = "fp asimd evtstrm crc32 cpuid"
_ARMV8_2 = f"{_ARMV8} atomics fphp asimdhp asimdrdm asimddp"
BOARDS = {
    "pi4": Chip("Raspberry Pi 4 Model B Rev 1.0", "cortex-a72", 0xD08, _ARMV8),
    "pi5": Chip("Raspberry Pi 5 Model B Rev 1.0", "cortex-a76", 0xD0B, _ARMV8_2),
    # In its 30 W mode. qemu has no Cortex-A78AE, and the A76 has the same instructions.
    "orin": Chip("NVIDIA Jetson AGX Orin", "cortex-a76", 0xD42, _ARMV8_2, present=12, online=8),
}
STAND_INS = {
    # Debian has no Python 3.8, so the wheels for 3.9 stand in, on the same glibc.
    "JetPack 5": StandIn("bullseye", (3, 9), l4t=35),
    "JetPack 6": StandIn("bookworm", (3, 10), is_from_conda=True, l4t=36),
    "JetPack 7": StandIn("trixie", (3, 12), is_from_conda=True, l4t=38),
    "Pi OS Bookworm": StandIn("bookworm", (3, 11)),
    "Pi OS Trixie": StandIn("trixie", (3, 13)),
}


def board_python(board, folder, system="Pi OS Bookworm", target="rpi", instead=None):
    """An executable in `folder` that is Python on one of `BOARDS`, with what enrolment installs.

    `instead` names one more wheel, which hides the installed version of that package.
    """
    chip, stand_in, root = BOARDS[board], STAND_INS[system], folder / "root"
    unpacked = _debian(stand_in.debian, "arm64", "python3", "libstdc++6")
    for name, text in {**_kernel_files(chip), **_system_files(stand_in)}.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    for name in ("usr", "lib"):
        (root / name).symlink_to(unpacked / name)

    home = _conda(stand_in.python) if stand_in.is_from_conda else root / "usr"
    sites = [_site(system, stand_in.python, (), (instead,))] if instead else []
    sites.append(_site(system, stand_in.python, *arm_wheels.requirements(system, target)))
    native = subprocess.check_output([program("dpkg"), "--print-architecture"], text=True).strip()
    qemu = _debian("bookworm", native, "qemu-user-static") / "usr/bin/qemu-aarch64-static"
    python = folder / "python"
    command = [
        *(qemu, "-cpu", chip.cpu, "-L", root),
        # As its own argv[0], the script is also `sys.executable`, so that children are emulated.
        *("-0", python),
        *("-E", f"PYTHONHOME={home}", "-E", f"PYTHONPATH={':'.join(map(str, [*sites, ROOT]))}"),
        (home / "bin/python3").resolve(),
    ]
    python.write_text(f'#!/bin/sh\nexec {shlex.join(map(str, command))} "$@"\n')
    python.chmod(0o755)
    return python


def _kernel_files(chip):
    core = (
        f"Features\t: {chip.features}\nCPU implementer\t: 0x41\nCPU architecture: 8\n"
        f"CPU variant\t: 0x0\nCPU part\t: {chip.part:#x}\nCPU revision\t: 1\n\n"
    )
    cpus = "sys/devices/system/cpu"
    files = {
        "proc/device-tree/model": f"{chip.model}\0",
        "proc/cpuinfo": "".join(f"processor\t: {n}\n{core}" for n in range(chip.online)),
    }
    if chip.online < chip.present:
        files[f"{cpus}/present"] = files[f"{cpus}/possible"] = f"0-{chip.present - 1}\n"
        files[f"{cpus}/online"] = f"0-{chip.online - 1}\n"
        # A core that is offline keeps this file, and loses those of its topology.
        for n in range(chip.present):
            files[f"{cpus}/cpu{n}/cpufreq/cpuinfo_max_freq"] = "2201600\n"
    for n in range(chip.online):
        files[f"{cpus}/cpu{n}/regs/identification/midr_el1"] = f"0x00000000410f{chip.part:x}1\n"
    return files


def _system_files(stand_in):
    files = {"etc/os-release": f'PRETTY_NAME="Debian GNU/Linux ({stand_in.debian})"\n'}
    if stand_in.l4t:
        files["etc/nv_tegra_release"] = f"# R{stand_in.l4t} (release), REVISION: 4.3\n"
    return files


def _cached(make):
    """Calls `make(folder, *arguments)` once for these arguments, and keeps the folder."""

    def kept(*arguments):
        key = hashlib.sha256(repr(arguments).encode()).hexdigest()[:8]
        folder = CACHE / f"emulated{make.__name__}-{key}"
        with locked(folder.with_suffix(".lock"), timeout=900):
            if not folder.exists():
                with tempfile.TemporaryDirectory(dir=CACHE) as scratch:
                    make(Path(scratch, "made"), *arguments)
                    Path(scratch, "made").rename(folder)
        return folder

    return kept


@_cached
def _site(folder, system, python, needed, optional):
    wheels = arm_wheels.resolve(system, python, needed, optional)
    pins = (f"{name}=={version}" for name, version in wheels.items())
    arm_wheels.uv_pip(system, python, "install", "--no-deps", "--target", folder, *pins)


@_cached
def _debian(folder, release, architecture, *packages):
    debian.unpack_packages(folder, release, architecture, *packages)


@_cached
def _conda(folder, python):
    create = (program("micromamba"), "create", "--quiet", "--yes", "--no-pyc", "--prefix", folder)
    arm = ("--platform", "linux-aarch64", "--channel", "conda-forge")
    subprocess.run([*create, *arm, "python={}.{}".format(*python)], check=True)
