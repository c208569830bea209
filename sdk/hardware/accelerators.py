"""What an accelerator needs from a device, and whether one is plugged in."""

from __future__ import annotations

import fnmatch
import re
import shutil
from dataclasses import dataclass
from pathlib import Path

from sdk.hardware.sysfs import find, read_text
from sdk.limits import MIB


@dataclass(frozen=True)
class Driver:
    """A Debian package that an accelerator needs, and that the installer gets from apt."""

    name: str
    package: str
    # Matches every edition of the package.
    pattern: str
    # The next step when apt cannot install it.
    advice: str

    def installed_version(self, root: Path = Path("/")) -> str | None:
        installed = re.findall(
            r"^Package: (\S+)\nStatus: \w+ ok installed\n(?:.+\n)*?Version: (\S+)",
            read_text(root / "var/lib/dpkg/status", 16 * MIB),
            re.MULTILINE,
        )
        ours = (version for name, version in installed if fnmatch.fnmatch(name, self.pattern))
        return next(ours, None)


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
        """Return whether it is on a bus, even with no runtime. One inside a chip is on none."""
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
