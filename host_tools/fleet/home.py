"""The fleet as `EDGE_HOME` keeps it: keys, trust and broker. Made on first use.

fleet.json      the fleet's id, pinned root, key lists and broker
keys/           root.key and deploy.key
devices/        one signed record for each device
versions/       each version's files, and the parcels that devices pull
history.sqlite  what devices reported
tunnels/        which running command holds the embedded broker and each tunnel
local/          the local device
"""

import logging
import time
from dataclasses import dataclass
from pathlib import Path

import msgspec
from msgspec.structs import replace

from sdk.bundle.signing import Signed, SigningKey, fingerprint
from sdk.errors import EdgeError
from sdk.files import write_atomically
from sdk.formats import decode_versioned
from sdk.locks import locked
from sdk.places import edge_home
from sdk.protocol import wire
from sdk.protocol.broker import Broker
from sdk.protocol.records import DEPLOY, Grant, KeyList
from sdk.protocol.trust import Trust
from sdk.text import one_line

log = logging.getLogger("edgeship")

FLEET_FORMAT = 1
PRIVATE = 0o600


class FleetFile(msgspec.Struct, frozen=True, kw_only=True):
    format: int = FLEET_FORMAT
    id: str
    root: str
    keys: tuple[Signed, ...]
    broker: Broker | None = None
    broker_revision: int = 0


@dataclass
class Fleet:
    folder: Path
    settings: FleetFile
    trust: Trust

    @classmethod
    def open(cls) -> "Fleet":
        folder = edge_home()
        path = folder / "fleet.json"
        if not path.exists():
            with locked(folder / "lock", timeout=30):
                if not path.exists():
                    _write_settings(folder, _found_fleet(folder))
        settings = decode_versioned(path.read_bytes(), FleetFile, FLEET_FORMAT, str(path))
        trust = Trust.pinned(settings.id, settings.root).updated(settings.keys, log_refusal)
        return cls(folder, settings, trust)

    @property
    def id(self) -> str:
        return self.settings.id

    def root_key(self) -> SigningKey:
        return _read_key(self.folder / "keys" / "root.key")

    def deploy_key(self) -> SigningKey:
        return _read_key(self.folder / "keys" / "deploy.key")

    def set_broker(self, broker: Broker | None) -> None:
        if broker == self.settings.broker:
            return
        revision = max(time.time_ns() // 1_000_000, self.settings.broker_revision + 1)
        self.settings = replace(self.settings, broker=broker, broker_revision=revision)
        _write_settings(self.folder, self.settings)


def log_refusal(cause: Exception) -> None:
    log.warning("Refused a message: %s", one_line(cause))


def _found_fleet(folder: Path) -> FleetFile:
    (folder / "keys").mkdir(mode=0o700, exist_ok=True)
    paths = [folder / "keys" / name for name in ("root.key", "deploy.key")]
    for path in paths:
        if not path.exists():  # A key that is there may be pinned on devices: never replace it.
            write_atomically(path, f"{SigningKey().reveal()}\n".encode(), PRIVATE)
    root, deploy = map(_read_key, paths)
    fleet = fingerprint(root.public)
    keys = wire.sign(KeyList(1, (Grant("owner", DEPLOY, deploy.public),), (root.public,)), root, fleet)
    return FleetFile(id=fleet, root=root.public, keys=(keys,))


def _write_settings(folder: Path, settings: FleetFile) -> None:
    data = msgspec.json.format(msgspec.json.encode(settings))
    write_atomically(folder / "fleet.json", data, PRIVATE)  # It may hold the broker's password.


def _read_key(path: Path) -> SigningKey:
    try:
        return SigningKey(path.read_text().strip())
    except (FileNotFoundError, ValueError):
        raise EdgeError(
            f"The key {path} is missing or damaged. Restore it from a backup."
        ) from None
