"""Makes and stores a clone's own key and name, tied to the board that it runs on."""

from __future__ import annotations

import logging
import re
from pathlib import Path
from typing import Callable, Optional, Tuple

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from sdk.base.files import write_atomically
from sdk.base.formats import check_digest, decode_versioned, is_too_new
from sdk.bundle.signing import SigningKey
from sdk.errors import EdgeError
from sdk.hardware.sysfs import find, read_text
from sdk.limits import KIB
from sdk.protocol.records import joining_name
from sdk.setup.device_config import SYSTEM_IDENTITY, DeviceConfig

log = logging.getLogger("edgeship")
IDENTITY_FORMAT = 1


class Hardware(Struct, frozen=True):
    """The identifiers of a board, which a copy of its disk does not share."""

    serial: str = ""
    addresses: Tuple[str, ...] = ()

    def differs_from(self, other: Hardware) -> bool:
        """Return True only on clear evidence, since a new identity needs a new approval."""
        if self.serial and other.serial:
            return self.serial != other.serial
        both = self.addresses and other.addresses
        return bool(both) and not set(self.addresses) & set(other.addresses)


class Identity(Struct, frozen=True, kw_only=True):
    format: int = IDENTITY_FORMAT
    fleet: str
    name: str
    secret: str
    hardware: Hardware
    admitted: bool = False
    certificate: Optional[str] = None

    def __post_init__(self) -> None:
        check_digest(self.secret)

    def __repr__(self) -> str:
        return f"Identity({self.name!r})"

    def applied_to(self, image: DeviceConfig) -> DeviceConfig:
        broker = image.broker
        if broker is not None and self.certificate:  # The image's login only allows join requests.
            broker = replace(broker, certificate=None, private_key=None)
        return replace(
            image,
            name=self.name,
            device_key=self.secret,
            join_token=None,
            identity=SYSTEM_IDENTITY,
            device_certificate=self.certificate,
            broker=broker,
        )


def read_hardware(root: Path = Path("/")) -> Hardware:
    in_cpuinfo = re.search(r"^Serial\s*: (\w+)", read_text(root / "proc/cpuinfo", 64 * KIB), re.M)
    serials = (read_text(root / "proc/device-tree/serial-number"), in_cpuinfo and in_cpuinfo[1])
    # Only factory MAC addresses count, and none of a virtual or USB adapter.
    addresses = (
        read_text(adapter / "address")
        for adapter in find(root / "sys/class/net", "*")
        if read_text(adapter / "addr_assign_type") == "0"
        and (adapter / "device").exists()
        and not any(part.startswith("usb") for part in (adapter / "device").resolve().parts)
    )
    serial = next((each for each in serials if each and each.strip("0")), "")
    return Hardware(serial, tuple(sorted(each for each in addresses if each.strip("0:"))))


def own_identity(image: DeviceConfig, hardware: Hardware, disown: Callable[[], None]) -> Identity:
    """Return the stored identity, or make a new one and call `disown` if it is another board's.

    Nothing uses a key before it is on disk, so a power cut leaves one identity or none.
    """
    path = Path(image.identity)
    held = read_identity(path)
    if held is not None and held.fleet == image.fleet and not held.hardware.differs_from(hardware):
        addresses = tuple(sorted({*held.hardware.addresses, *hardware.addresses})[:16])
        known = Hardware(held.hardware.serial or hardware.serial, addresses)
        # Until the clone is admitted, a new token may change its name.
        name = (
            held.name if held.admitted else joining_name(image.name, SigningKey(held.secret).public)
        )
        now = replace(held, name=name, hardware=known)
        return held if now == held else save(path, now)
    if held is not None:
        log.warning("This disk was '%s' on another board or in another fleet.", held.name)
    if path.exists():
        disown()
    key = SigningKey()
    name = joining_name(image.name, key.public)
    return save(
        path, Identity(fleet=image.fleet, name=name, secret=key.reveal(), hardware=hardware)
    )


def read_identity(path: Path) -> Identity | None:
    try:
        return decode_versioned(path.read_bytes(), Identity, IDENTITY_FORMAT, str(path))
    except FileNotFoundError:
        return None
    except EdgeError as error:
        if is_too_new(error):
            raise
        log.error("%s is damaged, so this device must join again.", path)  # `error` may quote it.
        return None


def save(path: Path, identity: Identity) -> Identity:
    path.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(path, msgspec.json.encode(identity), 0o600)
    return identity
