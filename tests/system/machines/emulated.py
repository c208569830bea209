"""Arm boards under qemu: an arm64 Python and the real aarch64 wheels, on emulated cores.

Nothing is installed on this computer. Files under a board's root shadow this computer's own, which
is how the emulated process gets the board's /proc and /sys.
"""

import hashlib
import os
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from sdk.base.locks import locked
from tests.tools import CACHE, ROOT, program


class Chip(NamedTuple):
    model: str
    # qemu's name for the core, and the core's part number and features in /proc/cpuinfo.
    cpu: str
    part: str
    features: str


_ARMV8 = "fp asimd evtstrm crc32 cpuid"
_ARMV8_2 = f"{_ARMV8} atomics fphp asimdhp asimdrdm asimddp"
BOARDS = {
    "pi4": Chip("Raspberry Pi 4 Model B Rev 1.0", "cortex-a72", "0xd08", _ARMV8),
    "pi5": Chip("Raspberry Pi 5 Model B Rev 1.0", "cortex-a76", "0xd0b", _ARMV8_2),
}
_WHEELS = ("numpy", "paho-mqtt", "cryptography", "zstandard", "msgspec")
_RUNTIMES = ("onnxruntime", "ai-edge-litert", "openvino", "ncnn")


def board_python(board, folder):
    """An executable in `folder` that is Python on one of `BOARDS`, with every runtime."""
    chip, root = BOARDS[board], folder / "root"
    (root / "proc/device-tree").mkdir(parents=True)
    for entry in _debian("arm64", "python3", "libstdc++6").iterdir():
        (root / entry.name).symlink_to(entry)
    (root / "proc/device-tree/model").write_text(f"{chip.model}\0")
    core = (
        f"Features\t: {chip.features}\nCPU implementer\t: 0x41\nCPU architecture: 8\n"
        f"CPU variant\t: 0x0\nCPU part\t: {chip.part}\nCPU revision\t: 1\n\n"
    )
    cores = range(os.cpu_count())
    (root / "proc/cpuinfo").write_text("".join(f"processor\t: {n}\n{core}" for n in cores))

    interpreter = (root / "usr/bin/python3").resolve()
    site = _site(interpreter.name.removeprefix("python"), (*_WHEELS, *_RUNTIMES))
    native = subprocess.check_output([program("dpkg"), "--print-architecture"], text=True).strip()
    qemu = _debian(native, "qemu-user-static") / "usr/bin/qemu-aarch64-static"
    python = folder / "python"
    command = [
        *(qemu, "-cpu", chip.cpu, "-L", root),
        # As its own argv[0], the script is also `sys.executable`, so that children are emulated.
        *("-0", python),
        *("-E", f"PYTHONHOME={root}/usr", "-E", f"PYTHONPATH={site}:{ROOT}"),
        interpreter,
    ]
    python.write_text(f'#!/bin/sh\nexec {shlex.join(map(str, command))} "$@"\n')
    python.chmod(0o755)
    return python


def _cached(make):
    """Calls `make(folder, *arguments)` once for these arguments, and keeps the folder."""

    def kept(*arguments):
        key = hashlib.sha256(repr(arguments).encode()).hexdigest()[:8]
        folder = CACHE / f"emulated{make.__name__}-{key}"
        with locked(folder.with_suffix(".lock"), timeout=900):
            if not folder.exists():
                with tempfile.TemporaryDirectory(dir=CACHE) as scratch:
                    made = Path(scratch, "made")
                    made.mkdir()
                    make(made, *arguments)
                    made.rename(folder)
        return folder

    return kept


@_cached
def _site(folder, python, requirements):
    install = ("pip", "install", "--quiet", "--target", folder, "--only-binary", ":all:")
    target = ("--python-version", python, "--python-platform", "aarch64-manylinux_2_36")
    subprocess.run([sys.executable, "-m", "uv", *install, *target, *requirements], check=True)


@_cached
def _debian(destination, architecture, *packages):
    with tempfile.TemporaryDirectory() as folder:
        for name in ("lists/partial", "archives/partial"):
            Path(folder, name).mkdir(parents=True)
        Path(folder, "status").touch()
        settings = {
            "APT::Architecture": architecture,
            "APT::Architectures": architecture,
            "APT::Sandbox::User": "root",
            "Dir::State::lists": f"{folder}/lists",
            "Dir::State::status": f"{folder}/status",
            "Dir::Cache": folder,
        }
        apt = [program("apt-get"), "-qq", *(f"-o{key}={value}" for key, value in settings.items())]
        subprocess.run([*apt, "update"])  # A source without this architecture fails harmlessly.
        download = ("install", "--yes", "--download-only", "--no-install-recommends")
        subprocess.run([*apt, *download, *packages], check=True)
        for package in Path(folder, "archives").glob("*.deb"):
            subprocess.run(["dpkg-deb", "--extract", package, destination], check=True)
