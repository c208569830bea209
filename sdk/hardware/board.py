"""Identifies the board, its operating system and its processor."""

from __future__ import annotations

import os
import platform
import re
import struct
from pathlib import Path
from typing import Optional, Tuple

from msgspec import Struct

from sdk.hardware.cpus import allowed_cpus
from sdk.hardware.sysfs import read_text
from sdk.hardware.targets import JETSON, PLAIN_TARGET, TARGETS
from sdk.limits import KIB

# The instruction sets that decide which precision wins, as /proc/cpuinfo names them.
_FEATURES = (
    *("neon", "asimd", "asimddp", "asimdhp", "atomics", "i8mm", "bf16", "sve"),
    *("avx2", "avx_vnni", "avx512f", "avx512_vnni", "avx512_bf16", "amx_int8"),
)
# Jetson Linux (L4T) releases. One that is not listed still gives its JetPack major version.
_JETPACK = {
    "32.6": "4.6",
    "32.7": "4.6",
    "35.1": "5.0",
    **dict.fromkeys(("35.2", "35.3", "35.4", "35.5", "35.6"), "5.1"),
    "36.2": "6.0",
    "36.3": "6.0",
    "36.4.0": "6.1",
    "36.4": "6.2",
    "36.5": "6.2",
    "38.2": "7.0",
    "38.4": "7.1",
    "39.2": "7.2",
    "32": "4",
    "34": "5",
    "35": "5",
    "36": "6",
    "38": "7",
    "39": "7",
}


class Board(Struct, frozen=True):
    # The name of a target, or "other". A Coral USB stick does not make its host a "coral".
    kind: str = "other"
    model: Optional[str] = None
    os: Optional[str] = None
    # A version such as "6.2", or only "7" for a JetPack that is newer than this edgeship.
    jetpack: Optional[str] = None
    machine: Optional[str] = None
    # The word size of this Python. A 32-bit Raspberry Pi OS runs on a 64-bit kernel, so `machine`
    # does not show it.
    bits: int = 64
    python: Optional[str] = None
    # The number of cores that this process may use.
    cores: int = 1
    features: Tuple[str, ...] = ()
    memory_bytes: Optional[int] = None


def read_board(root: Path = Path("/")) -> Board:
    cpuinfo = read_text(root / "proc/cpuinfo", 16 * KIB)
    model = _device_tree(root, "model") or _field(cpuinfo, "Model") or _field(cpuinfo, "model name")
    l4t = _l4t_release(root)
    present = (_field(cpuinfo, "Features") or _field(cpuinfo, "flags") or "").split()
    return Board(
        kind=JETSON.name if l4t else _kind(f"{_device_tree(root, 'compatible')} {model}".lower()),
        model=model,
        os=_os_name(root),
        jetpack=_jetpack(l4t),
        machine=platform.machine(),
        bits=8 * struct.calcsize("P"),
        python=platform.python_version(),
        cores=allowed_cpus(),
        features=tuple(feature for feature in _FEATURES if feature in present),
        memory_bytes=_memory(root),
    )


def system_release(board: Board) -> Optional[str]:
    """What decides which packages fit, such as "JetPack 6". None if any recent one does."""
    if board.jetpack:
        return f"JetPack {board.jetpack.partition('.')[0]}"
    # The 64-bit Raspberry Pi OS calls itself "Debian GNU/Linux 12 (bookworm)".
    debian = re.match(r"Debian .*\((\w+)\)", board.os or "")
    return f"Pi OS {debian[1].title()}" if debian and board.kind == PLAIN_TARGET.name else None


def _kind(description: str) -> str:
    known = (each for each in TARGETS.values() if each.board and re.search(each.board, description))
    return next((target.name for target in known), "other")


def _device_tree(root: Path, name: str) -> str:
    return read_text(root / "proc/device-tree" / name).replace("\0", " ")


def _field(text: str, name: str) -> Optional[str]:
    match = re.search(rf"^{name}[ \t]*[:=][ \t]*(.+)$", text, re.MULTILINE)
    return match[1].strip("\"' ") if match else None


def _os_name(root: Path) -> str:
    name = _field(read_text(root / "etc/os-release"), "PRETTY_NAME")
    return name or f"{platform.system()} {platform.release()}"


def _l4t_release(root: Path) -> Tuple[str, ...]:
    release = read_text(root / "etc/nv_tegra_release")
    match = re.match(r"# R(\d+) \(release\), REVISION: (\d+)\.(\d+)", release)
    if not match and "nvidia,tegra" in _device_tree(root, "compatible"):
        packages = read_text(root / "var/lib/dpkg/status", 8192 * KIB)
        match = re.search(
            r"^Package: nvidia-l4t-core\n(?:.+\n)*?Version: (\d+)\.(\d+)\.(\d+)",
            packages,
            re.MULTILINE,
        )
    return match.groups() if match else ()


def _jetpack(l4t: Tuple[str, ...]) -> Optional[str]:
    releases = (".".join(l4t[:length]) for length in (3, 2, 1))
    return next((_JETPACK[release] for release in releases if release in _JETPACK), None)


def _memory(root: Path) -> Optional[int]:
    match = re.search(r"MemTotal:\s*(\d+) kB", read_text(root / "proc/meminfo"))
    if match:
        return int(match[1]) * KIB
    try:
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    except (AttributeError, ValueError, OSError):  # Windows has no sysconf.
        return None
