"""A Raspberry Pi under qemu: Debian's arm64 Python and the real aarch64 wheels, on emulated cores.

Nothing is installed. Files under the unpacked root shadow the host's, which is how the emulated
process gets a Pi's /proc.
"""

import os
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

from sdk.base.locks import locked
from tests.tools import CACHE, ROOT, program

_BASE = "fp asimd evtstrm crc32 cpuid"
BOARDS = {
    "4": ("cortex-a72", "0xd08", _BASE),
    "5": ("cortex-a76", "0xd0b", f"{_BASE} atomics fphp asimdhp asimdrdm asimddp"),
}
_WHEELS = ("numpy", "paho-mqtt", "cryptography", "zstandard", "msgspec")
_RUNTIMES = ("onnxruntime", "ai-edge-litert")


def pi_python(board, folder):
    """An executable that is Python on a Raspberry Pi of that number."""
    shared = _unpacked()
    cpu, part, features = BOARDS[board]
    root = folder / "root"
    (root / "proc/device-tree").mkdir(parents=True)
    for entry in (shared / "arm64").iterdir():
        (root / entry.name).symlink_to(entry)
    (root / "proc/device-tree/model").write_text(f"Raspberry Pi {board} Model B Rev 1.0\0")
    core = (
        f"Features\t: {features}\nCPU implementer\t: 0x41\nCPU architecture: 8\n"
        f"CPU variant\t: 0x0\nCPU part\t: {part}\nCPU revision\t: 1\n\n"
    )
    cores = range(os.cpu_count())
    (root / "proc/cpuinfo").write_text("".join(f"processor\t: {n}\n{core}" for n in cores))

    python = folder / "python"
    command = [
        *(shared / "native/usr/bin/qemu-aarch64-static", "-cpu", cpu, "-L", root),
        # As its own argv[0], the script is also `sys.executable`, so that children are emulated.
        *("-0", python),
        *("-E", f"PYTHONHOME={root}/usr", "-E", f"PYTHONPATH={shared}/site:{ROOT}"),
        _interpreter(shared),
    ]
    python.write_text(f'#!/bin/sh\nexec {shlex.join(map(str, command))} "$@"\n')
    python.chmod(0o755)
    return python


def _unpacked():
    folder = CACHE / "raspberry"
    with locked(CACHE / "raspberry.lock", timeout=900):
        if not folder.exists():
            with tempfile.TemporaryDirectory(dir=CACHE) as scratch:
                made = Path(scratch, "made")
                native = subprocess.check_output(
                    [program("dpkg"), "--print-architecture"], text=True
                )
                _unpack_packages(native.strip(), made / "native", "qemu-user-static")
                _unpack_packages("arm64", made / "arm64", "python3", "libstdc++6")
                version = _interpreter(made).name.removeprefix("python")
                target = (
                    "--python-version",
                    version,
                    "--python-platform",
                    "aarch64-manylinux_2_28",
                )
                install = ("pip", "install", "--target", made / "site", "--only-binary", ":all:")
                command = [sys.executable, "-m", "uv", *install, *target, *_WHEELS, *_RUNTIMES]
                subprocess.run(command, check=True)
                made.rename(folder)
    return folder


def _interpreter(folder):
    return (folder / "arm64/usr/bin/python3").resolve()


def _unpack_packages(architecture, destination, *packages):
    destination.mkdir(parents=True)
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
