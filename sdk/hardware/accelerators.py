"""What an accelerator needs from a device, and whether one is plugged in."""

from __future__ import annotations

import shutil
from dataclasses import dataclass
from pathlib import Path

from sdk.hardware.sysfs import find, read_text


@dataclass(frozen=True)
class Driver:
    """A Debian package that an accelerator needs, and that the installer gets from apt."""

    name: str
    package: str
    # Matches every edition of the package, for `dpkg-query`.
    pattern: str
    # The next step when apt cannot install it.
    advice: str


@dataclass(frozen=True)
class Accelerator:
    name: str
    # The providers that run models on it, best first.
    providers: tuple[str, ...]
    # The groups whose members may open it.
    groups: tuple[str, ...] = ()
    # Rules that give those groups access, if the operating system has none.
    udev_rules: str = ""
    driver: Driver | None = None
    # Any one of these three shows that it is plugged in. A USB id is a vendor and a product.
    pci_vendor: str | None = None
    usb_ids: tuple[tuple[str, str], ...] = ()
    command: str | None = None

    def is_plugged_in(self, root: Path = Path("/")) -> bool:
        """Whatever the state of its runtime. One that is built into a chip is on no bus."""
        pci = [read_text(path) for path in find(root / "sys/bus/pci/devices", "*/vendor")]
        usb = (
            (read_text(device / "idVendor"), read_text(device / "idProduct"))
            for device in find(root / "sys/bus/usb/devices", "*")
        )
        return (
            self.pci_vendor in pci
            or any(ids in self.usb_ids for ids in usb)
            or (self.command is not None and shutil.which(self.command) is not None)
        )
