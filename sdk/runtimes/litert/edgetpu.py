"""Loads the Edge TPU delegate, and finds out why when it will not load."""

from __future__ import annotations

import ctypes
import importlib
import mmap
import os
import sys
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from sdk.errors import BusyError
from sdk.hardware.fixes import FixableError
from sdk.runtimes.forking import ProcessClaim

CUSTOM_OPERATOR = "edgetpu-custom-op"

_LIBRARIES = {"darwin": "libedgetpu.1.dylib", "win32": "edgetpu.dll"}
_LIBRARY = _LIBRARIES.get(sys.platform, "libedgetpu.so.1")
_RELEASES = "https://github.com/feranick/libedgetpu/releases"
# A forked child is handed the parent's open device, without the threads that drive it.
_claim = ProcessClaim("The Edge TPU")


class EdgeTpu(NamedTuple):
    bus: str  # "pci" or "usb"
    path: str

    def __str__(self) -> str:
        return f"Coral Edge TPU ({'USB' if self.bus == 'usb' else 'PCIe'})"


class _DeviceRecord(ctypes.Structure):
    _fields_ = (("type", ctypes.c_int), ("path", ctypes.c_char_p))


def find_pycoral() -> ModuleType | None:
    """Coral's own package. The one of that name on PyPI is unrelated, and lacks this module."""
    try:
        return importlib.import_module("pycoral.utils.edgetpu")
    except ImportError:
        return None


def is_compiled(path: str) -> bool:
    with Path(path).open("rb") as file, mmap.mmap(
        file.fileno(), 0, access=mmap.ACCESS_READ
    ) as data:
        return data.find(CUSTOM_OPERATOR.encode() + b"\0") >= 0


def list_devices() -> list[EdgeTpu]:
    """Every Edge TPU that is plugged in, whether it is free or not."""
    if pycoral := find_pycoral():
        return [EdgeTpu(found["type"], found["path"]) for found in pycoral.list_edge_tpus()]
    try:
        library = ctypes.CDLL(_LIBRARY)
    except OSError as cause:
        raise FixableError(
            f"The Edge TPU library does not load ({cause}). Download the libedgetpu1-std package "
            f"for this system and TFLite version from {_RELEASES}.",
            "sudo apt install ./libedgetpu1-std_*.deb",
        ) from cause
    library.edgetpu_list_devices.restype = ctypes.POINTER(_DeviceRecord)
    library.edgetpu_free_devices.restype = None
    count = ctypes.c_size_t()
    records = library.edgetpu_list_devices(ctypes.byref(count))
    devices = [
        EdgeTpu("usb" if records[index].type else "pci", os.fsdecode(records[index].path))
        for index in range(count.value)
    ]
    library.edgetpu_free_devices(records)
    return devices


def load_delegate(runtime: ModuleType) -> Any:
    """Take hold of an Edge TPU, until the last reference to the result is dropped."""
    _claim.check()
    # The library fails in the same words whether the device is absent, forbidden or in use.
    devices = list_devices()
    if not devices:
        raise FixableError(
            "No Edge TPU is connected. Plug in the USB accelerator, or load the driver of an M.2 "
            "or PCIe card.",
            "sudo modprobe apex",
        )
    pycoral = find_pycoral()
    try:
        delegate = pycoral.load_edgetpu_delegate() if pycoral else runtime.load_delegate(_LIBRARY)
    except ValueError as cause:
        if any(map(_may_open, devices)):
            raise BusyError(
                "The Edge TPU is connected and will not open: another process is using it. If "
                "none is, unplug it and plug it in again."
            ) from cause
        group = "plugdev" if devices[0].bus == "usb" else "apex"
        raise FixableError(
            f"This user may not open the Edge TPU at {devices[0].path}. Join the group '{group}', "
            "then log in again.",
            f'sudo usermod -aG {group} "$USER"',
        ) from cause
    _claim.make()
    return delegate


def _may_open(device: EdgeTpu) -> bool:
    node = Path(device.path)
    if device.bus == "usb":
        try:
            bus, number = (int((node / name).read_text()) for name in ("busnum", "devnum"))
        except (OSError, ValueError):  # Only Linux has these files, and such permissions.
            return True
        node = Path(f"/dev/bus/usb/{bus:03}/{number:03}")
    return os.access(node, os.R_OK | os.W_OK)
