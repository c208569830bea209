"""Loads the Edge TPU delegate, and finds out why when it will not load."""

from __future__ import annotations

import ctypes
import importlib
import mmap
import os
import sys
import time
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from sdk.errors import BusyError, EdgeError
from sdk.hardware.fixes import FixableError
from sdk.hardware.sysfs import find, read_number
from sdk.runtimes.forking import ProcessClaim

CUSTOM_OPERATOR = "edgetpu-custom-op"

_LIBRARIES = {"darwin": "libedgetpu.1.dylib", "win32": "edgetpu.dll"}
_LIBRARY = _LIBRARIES.get(sys.platform, "libedgetpu.so.1")
_RELEASES = "https://github.com/feranick/libedgetpu/releases"
# libedgetpu maps memory for a PCIe card in pages of this size, whatever the kernel uses.
_PAGE_BYTES = 4096
_PI_KERNEL_WITH_SMALL_PAGES = Path("/boot/firmware/kernel8.img")
_RETRY_SECONDS = 0.2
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
    devices = list_devices()
    if not devices:
        raise FixableError(
            "No Edge TPU is connected. Plug in the USB accelerator, or load the driver of an M.2 "
            "or PCIe card.",
            "sudo modprobe apex",
        )
    delegate = _try_to_open(runtime)
    if delegate is None and not any(map(_is_held, devices)):
        # A holder may have just let go, or may still be loading a USB accelerator's firmware.
        time.sleep(_RETRY_SECONDS)
        delegate = _try_to_open(runtime)
    if delegate is None:
        raise _why_it_does_not_open(devices)
    _claim.make()
    return delegate


def _try_to_open(runtime: ModuleType) -> Any:
    """Return the delegate or None. libedgetpu gives no reason for a failure."""
    pycoral = find_pycoral()
    try:
        return pycoral.load_edgetpu_delegate() if pycoral else runtime.load_delegate(_LIBRARY)
    except ValueError:
        return None


def _why_it_does_not_open(devices: list[EdgeTpu]) -> EdgeError:
    """Only a held device is busy, because a deployment waits for as long as a device is busy."""
    allowed = list(filter(_may_open, devices))
    if not allowed:
        group = "plugdev" if devices[0].bus == "usb" else "apex"
        return FixableError(
            f"This user may not open the Edge TPU at {devices[0].path}. Join the group '{group}', "
            "then log in again.",
            f'sudo usermod -aG {group} "$USER"',
        )
    if any(map(_is_held, allowed)):
        return BusyError("The Edge TPU is connected, but another process is using it.")
    problem = "The Edge TPU will not open, although no other process is using it."
    if allowed[0].bus == "usb":
        return FixableError(
            f"{problem} Plug it in again, with another cable or a powered hub.",
            "sudo dmesg | grep -i usb",
        )
    read_driver_log = "sudo dmesg | grep -E 'apex|gasket'"
    if mmap.PAGESIZE == _PAGE_BYTES:
        return FixableError(f"{problem} The kernel's log should say why.", read_driver_log)
    problem += f" libedgetpu needs 4 KiB pages, and this kernel's are {mmap.PAGESIZE // 1024} KiB."
    if not _PI_KERNEL_WITH_SMALL_PAGES.exists():
        return FixableError(problem, read_driver_log)
    return FixableError(
        f"{problem} Switch to the Pi's other kernel, and reboot.",
        r"printf '\n[all]\nkernel=kernel8.img\n' | sudo tee -a /boot/firmware/config.txt",
    )


def _is_held(device: EdgeTpu) -> bool:
    """Ask the kernel, because a process cannot see the open files of another user's processes."""
    if sys.platform != "linux":
        return True  # Other systems do not tell, and a holder is the usual cause.
    path = Path(device.path)
    if device.bus == "usb":
        # An interface is bound to usbfs while a program has claimed it.
        return any(link.resolve().name == "usbfs" for link in find(path, "*:*/driver"))
    # For /dev/apex_0, the gasket driver gives the holder's process id, or 0.
    owner = read_number(path.parent.parent / "sys/class/apex" / path.name / "device_owner")
    return owner not in (None, 0, os.getpid())


def _may_open(device: EdgeTpu) -> bool:
    node = Path(device.path)
    if device.bus == "usb":
        try:
            bus, number = (int((node / name).read_text()) for name in ("busnum", "devnum"))
        except (OSError, ValueError):  # Only Linux has these files, and such permissions.
            return True
        node = Path(f"/dev/bus/usb/{bus:03}/{number:03}")
    return os.access(node, os.R_OK | os.W_OK)
