"""Whatever shapes a build step's result besides its arguments: code, libraries and processor."""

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
    """None once code or libraries have changed under this process, which then runs a mixture."""
    if _installed() != _INSTALLED_AT_IMPORT:
        return None
    facts = (_source_digest(), _libraries(), sys.version, _processor(), allowed_cpus())
    return hashlib.sha256(repr(facts).encode()).hexdigest()


def _sources() -> list[Path]:
    files = (path for package in ("host_tools", "sdk") for path in (_ROOT / package).rglob("*.py"))
    return sorted(path for path in files if not path.name.startswith("."))


@cache
def _source_digest() -> str:
    """A version number would not do: it stays the same while a checkout is edited."""
    digest = hashlib.sha256()
    for path in _sources():
        digest.update(repr((path.relative_to(_ROOT).as_posix(), path.read_bytes())).encode())
    return digest.hexdigest()


def _libraries() -> list[str]:
    """Every installed package, by the name of its record, which holds the version."""
    # Not `sys.path`, to which some libraries add folders of their own as they load.
    added = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    folders = filter(None, (*added, *site.getsitepackages(), site.getusersitepackages()))
    # Debian's and some of conda's packages have an .egg-info in place of a .dist-info.
    return sorted({path.name for folder in folders for path in Path(folder).glob("*.*-info")})


@cache
def _processor() -> tuple[str, ...]:
    """Each rounds in its own way. Where the system does not name it, the computer stands in."""
    try:
        lines = Path("/proc/cpuinfo").read_text().splitlines()
    except OSError:
        lines = []
    facts = sorted({line for line in lines if line.startswith(_PROCESSOR_FACTS)})
    return (platform.machine(), *(facts or [platform.node()]))


def _installed() -> object:
    try:
        stamps = [(path, path.stat().st_mtime_ns) for path in _sources()]
    except OSError:  # A file went while it was listed.
        return object()
    return stamps, _libraries()


_INSTALLED_AT_IMPORT = _installed()
