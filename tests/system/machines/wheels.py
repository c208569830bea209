"""The wheels that stand in for a device's package index."""

import hashlib
import subprocess
import sys
import zipfile
from importlib import metadata

from packaging.requirements import Requirement

from sdk.base.locks import locked
from tests.tools import CACHE


def wheel_folder():
    """What the agent, its HTTP server and ONNX Runtime need on Debian's Python, fetched once."""
    asked = sorted(
        f"{each.name}{each.specifier}"
        for each in map(Requirement, metadata.requires("edgeship"))
        if not each.marker
        or any(each.marker.evaluate({"extra": x}) for x in ("onnxruntime", "http"))
    )
    folder = CACHE / f"device-wheels-{hashlib.sha256(repr(asked).encode()).hexdigest()[:8]}"
    with locked(CACHE / "device-wheels.lock", timeout=900):
        if not (folder / "complete").exists():
            pip = [sys.executable, "-m", "pip", "--python", "/usr/bin/python3", "download", "-q"]
            subprocess.run([*pip, "--only-binary=:all:", "-d", folder, *asked, "pip"], check=True)
            (folder / "complete").touch()
    return folder


def write_wheel(folder, name, version, files):
    path, info = folder / f"{name}-{version}-py3-none-any.whl", f"{name}-{version}.dist-info"
    with zipfile.ZipFile(path, "w") as wheel:
        for member, text in files.items():
            wheel.writestr(member, text)
        about = f"Metadata-Version: 2.1\nName: {name.replace('_', '-')}\nVersion: {version}\n"
        wheel.writestr(f"{info}/METADATA", about)
        wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        wheel.writestr(f"{info}/RECORD", "")
    return path


def write_broken_copy(wheel, path, member="agent/supervisor.py"):
    """An edgeship that installs and passes its doctor, and whose service dies as it starts."""
    path.parent.mkdir(exist_ok=True)
    with zipfile.ZipFile(wheel) as source, zipfile.ZipFile(path, "w") as copy:
        for name in source.namelist():
            fault = b"\nSupervisor.run = lambda *a, **k: exit('broken on purpose')\n"
            copy.writestr(name, source.read(name) + fault * (name == member))
    return path
