"""Which accelerators are plugged in, whether or not their software is installed."""

from __future__ import annotations

import shutil
from pathlib import Path

from sdk.hardware.sysfs import find, read_text

_NVIDIA_PCI, _CORAL_PCI = "0x10de", "0x1ac1"
# A USB accelerator changes its identity when its firmware loads.
_CORAL_USB = (("1a6e", "089a"), ("18d1", "9302"))


def has_nvidia_gpu(root: Path = Path("/")) -> bool:
    """Not a Jetson's, which is on no bus."""
    return _NVIDIA_PCI in _pci_vendors(root) or shutil.which("nvidia-smi") is not None


def has_edge_tpu(root: Path = Path("/")) -> bool:
    return _CORAL_PCI in _pci_vendors(root) or any(
        (read_text(device / "idVendor"), read_text(device / "idProduct")) in _CORAL_USB
        for device in find(root / "sys/bus/usb/devices", "*")
    )


def _pci_vendors(root: Path) -> list[str]:
    return [read_text(path) for path in find(root / "sys/bus/pci/devices", "*/vendor")]
