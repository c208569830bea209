"""Hashes the code, libraries and processor, which shape a build step's result as its inputs do."""

import hashlib
import os
import platform
import site
import sys
from functools import cache
from pathlib import Path

from sdk.hardware.cpus import allowed_cpus

_ROOT = Path(__file__).resolve().parents[2]
_PROCESSOR_FACTS = ("model name", "flags", "Features", "CPU implementer", "CPU part")


def toolchain_digest() -> str | None:
    """Return a hash of the toolchain, or None if it has changed since this process started."""
    if _installed() != _INSTALLED_AT_IMPORT:
        return None
    facts = (_source_digest(), _libraries(), sys.version, _processor(), allowed_cpus())
    return hashlib.sha256(repr(facts).encode()).hexdigest()


def _sources() -> list[Path]:
    files = (path for package in ("host_tools", "sdk") for path in (_ROOT / package).rglob("*.py"))
    return sorted(path for path in files if not path.name.startswith("."))


@cache
def _source_digest() -> str:
    """Hash edgeship's source. Its version number stays the same while a checkout is edited."""
    digest = hashlib.sha256()
    for path in _sources():
        digest.update(repr((path.relative_to(_ROOT).as_posix(), path.read_bytes())).encode())
    return digest.hexdigest()


def _libraries() -> list[str]:
    """List the installed packages by their metadata folders, whose names hold the versions."""
    # Not `sys.path`, to which some libraries add folders of their own as they load.
    added = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    folders = filter(None, (*added, *site.getsitepackages(), site.getusersitepackages()))
    # Debian's and some of conda's packages have an .egg-info in place of a .dist-info.
    return sorted({path.name for folder in folders for path in Path(folder).glob("*.*-info")})


@cache
def _processor() -> tuple[str, ...]:
    """Identify the processor, since each rounds differently. The host name is the fallback."""
    try:
        lines = Path("/proc/cpuinfo").read_text().splitlines()
    except OSError:
        lines = []
    facts = sorted({line for line in lines if line.startswith(_PROCESSOR_FACTS)})
    return (platform.machine(), *(facts or [platform.node()]))


def _installed() -> object:
    try:
        stamps = [(path, path.stat().st_mtime_ns) for path in _sources()]
    except OSError:  # A file was removed during the listing.
        return object()
    return stamps, _libraries()


_INSTALLED_AT_IMPORT = _installed()
