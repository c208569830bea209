"""Packs the running edgeship as a wheel, with no build tools and no network.

The package is on no index, and a device must run the very code that its host does.
"""

from __future__ import annotations

import base64
import hashlib
import io
import re
import zipfile
from importlib import metadata
from pathlib import Path

from sdk.errors import EdgeError, InputError
from sdk.version import VERSION

WHEEL_NAME = f"edgeship-{VERSION}-py3-none-any.whl"
# Python runs this folder straight from the wheel, before anything is installed.
WHEEL_INSTALLER = f"{WHEEL_NAME}/agent/service"

_PACKAGES = ("sdk", "agent", "host_tools")
_INFO = f"edgeship-{VERSION}.dist-info"
_WHEEL = "Wheel-Version: 1.0\nGenerator: edgeship\nRoot-Is-Purelib: true\nTag: py3-none-any\n"
# Hidden files, bytecode, and what editors and merges leave behind.
_STRAY = re.compile(r"/([.#]|__pycache__/)|(~|\.(pyc|bak|orig|rej))$")
_NEEDS = ("Requires-Python", "Provides-Extra", "Requires-Dist")


def own_wheel() -> bytes:
    """Return the wheel. The same code gives the same bytes on every computer.

    Its hash names an agent's build. So it is not compressed, which zlib and zlib-ng do differently.
    """
    files = {**_code(), **_description()}
    record = [f"{name},sha256={_digest(data)},{len(data)}\n" for name, data in files.items()]
    files[f"{_INFO}/RECORD"] = "".join([*record, f"{_INFO}/RECORD,,\n"]).encode()
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as wheel:
        for name, data in files.items():
            entry = zipfile.ZipInfo(name)
            entry.create_system, entry.external_attr = 3, 0o100644 << 16
            wheel.writestr(entry, data)
    return buffer.getvalue()


def check_package(path: Path) -> Path:
    """Check a file that the installer is to install beside the wheel, and return its path."""
    if path.suffix not in (".whl", ".deb") or not path.is_file():
        raise InputError(f"--package takes a .whl or .deb file, and {path} is not one.")
    return path


def _code() -> dict[str, bytes]:
    root = Path(__file__).resolve().parents[2]
    paths = (path for package in _PACKAGES for path in (root / package).rglob("*"))
    names = sorted(path.relative_to(root).as_posix() for path in paths if path.is_file())
    return {name: (root / name).read_bytes() for name in names if not _STRAY.search(name)}


def _description() -> dict[str, bytes]:
    try:
        installed = metadata.distribution("edgeship")
    except metadata.PackageNotFoundError:
        raise EdgeError(
            "edgeship runs from a folder and is not installed, so what it needs is unknown. "
            "In that folder, run: pip install -e ."
        ) from None
    # The other fields, and the order, depend on the tool that installed edgeship and on when.
    about = ["Metadata-Version: 2.1", "Name: edgeship", f"Version: {VERSION}", "License: MIT"]
    for field in _NEEDS:
        about += sorted(f"{field}: {each}" for each in installed.metadata.get_all(field) or ())
    texts = {
        "METADATA": "".join(f"{line}\n" for line in about),
        "WHEEL": _WHEEL,
        "entry_points.txt": installed.read_text("entry_points.txt"),
        "licenses/LICENSE": installed.read_text("licenses/LICENSE"),
    }
    return {f"{_INFO}/{name}": text.encode() for name, text in texts.items() if text}


def _digest(data: bytes) -> str:
    return base64.urlsafe_b64encode(hashlib.sha256(data).digest()).rstrip(b"=").decode()
