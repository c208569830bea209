"""The fleet as `EDGE_HOME` keeps it: keys, trust and broker. Made on first use.

fleet.json      the fleet's id, pinned root and key lists, and for its owner the broker
keys/           the owner's keys, or another operator's secret in operator.key
roster.sqlite   one signed record for each device
standing.json   what each target and tags were last given
versions/       each version's files, and the parcels that devices pull
history.sqlite  what devices were asked for, and what they reported
tunnels/        which running command holds the embedded broker and each tunnel
local/          the local device
"""

import logging
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import msgspec
from msgspec.structs import replace

from host_tools.base.disk import raise_if_full
from host_tools.base.paths import make_private
from host_tools.base.times import now_ms
from host_tools.fleet.blob_settings import BlobSettings
from host_tools.fleet.key_secret import KeySecret, read_secret, secret_in_environment
from sdk.base.files import write_atomically
from sdk.base.formats import decode_versioned
from sdk.base.locks import locked
from sdk.base.paths import edge_home
from sdk.base.text import file_trouble, one_line
from sdk.bundle.signing import Signed, SigningKey, fingerprint
from sdk.errors import EdgeError, InputError, TrustError
from sdk.protocol import wire
from sdk.protocol.broker import Broker
from sdk.protocol.records import DEPLOY, OWNER, Grant, KeyList
from sdk.protocol.trust import Trust

log = logging.getLogger("edgeship")

FLEET_FORMAT = 1
PRIVATE = 0o600
SAVED_SECRET = Path("keys", "operator.key")
_GIVE_A_KEY = "Set EDGE_KEY to a key from `edge key add`, or run `edge init --key-file FILE`."


class NoFleetError(InputError):
    """The home is empty, and no key names a fleet."""


class FleetFile(msgspec.Struct, frozen=True, kw_only=True):
    format: int = FLEET_FORMAT
    id: str
    root: str
    keys: tuple[Signed, ...]
    # True if the fleet was created elsewhere, so that the root key is not here.
    guest: bool = False
    broker: Broker | None = None
    broker_revision: int = 0
    blobs: BlobSettings | None = None


@dataclass
class Fleet:
    folder: Path
    settings: FleetFile
    trust: Trust
    # None for the owner, and in a hub's own folder.
    secret: KeySecret | None = None
    # True for a plan, which learns from the broker and restores nothing that it has lost.
    dry_run: bool = False

    @classmethod
    def open(cls, *, create: bool = True, secret: KeySecret | None = None) -> "Fleet":
        """Open the fleet in `EDGE_HOME`.

        An empty home joins the fleet of the key that it is given. With no key, it creates a new
        fleet if `create` is true.
        """
        try:
            return cls._open(edge_home(), secret or secret_in_environment(), create=create)
        except OSError as cause:
            raise_if_full(cause)
            raise InputError(
                f"{file_trouble(cause)} EDGE_HOME chooses where the keys and history are kept."
            ) from cause

    @classmethod
    def _open(cls, folder: Path, secret: KeySecret | None, *, create: bool) -> "Fleet":
        path = folder / "fleet.json"
        if secret is None and (folder / SAVED_SECRET).exists():
            secret = read_secret(folder / SAVED_SECRET)
        if not (path.exists() or secret or create):
            raise NoFleetError(f"There is no fleet in {folder}. {_GIVE_A_KEY}")
        keep_private(folder)
        if not path.exists():
            with locked(folder / "lock", timeout=30):
                if not path.exists():
                    _write_settings(
                        folder, _settings_from_secret(secret) if secret else _create_fleet(folder)
                    )
        return cls.at(folder, secret)

    @classmethod
    def at(cls, folder: Path, secret: KeySecret | None = None) -> "Fleet":
        """Open the existing home in `folder`, ignoring the environment's variables."""
        settings = _read_settings(folder)
        if secret is None and settings.guest and settings.broker is None:
            raise InputError(f"{folder} has no key for its fleet, {settings.id}. {_GIVE_A_KEY}")
        if secret is not None and (secret.fleet, secret.root) != (settings.id, settings.root):
            raise InputError(
                f"The key is for fleet {secret.fleet}, and {folder} holds fleet {settings.id}. "
                "Set EDGE_HOME to another folder."
            )
        fleet = cls(folder, settings, Trust.pinned(settings.id, settings.root), secret)
        fleet.reload()
        fleet.learn_keys(secret.keys if secret else ())
        return fleet

    def keyless_copy(self, folder: Path, broker: Broker) -> "Fleet":
        """Make or update a home that follows this fleet through `broker`, and cannot sign."""
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        blobs = self.settings.blobs and replace(self.settings.blobs, write_key=None)
        settings = replace(self.settings, guest=True, broker=broker, blobs=blobs)
        with locked(folder / "fleet.lock", timeout=30):
            if (folder / "fleet.json").exists():
                current = _read_settings(folder)
                if current.id != self.id or not current.guest:
                    raise InputError(f"{folder} is the home of fleet {current.id}. Choose another.")
                settings = replace(
                    settings, keys=self.trust.updated(current.keys, log_refusal).chain
                )
            _write_settings(folder, settings)
        return Fleet.at(folder)

    @property
    def id(self) -> str:
        return self.settings.id

    @property
    def is_owner(self) -> bool:
        return self.secret is None and not self.settings.guest

    @property
    def grant(self) -> Grant | None:
        """The key list's entry for the key that this command holds."""
        key = self._own_key()
        return self.trust.grant_of(key.public) if key else None

    @property
    def can_sign(self) -> bool:
        key = self._own_key()
        return key is not None and key.public in self.trust.deploy_keys

    def require_owner(self, action: str) -> None:
        if not self.is_owner:
            raise InputError(
                f"{action} needs the fleet's root key, which only its owner has. Run it "
                "where the fleet was created, without EDGE_KEY or EDGE_KEY_FILE."
            )

    def require_right(self, right: str) -> None:
        """Fail before a device is asked. It is the device that enforces the right."""
        self.refuse_if_revoked()
        if (grant := self.grant) is not None:
            grant.require(right)

    def refuse_if_revoked(self) -> None:
        if self.secret is not None and (grant := self.grant) and grant.revoked:
            raise TrustError(
                f"The key '{grant.name}' has been revoked. Ask the fleet's owner for another."
            )

    def root_key(self) -> SigningKey:
        self.require_owner("This")
        key = self._key_among("root", self.trust.roots)
        if key.public not in self.trust.roots:
            raise TrustError(_replaced("root", self.folder))
        return key

    def deploy_key(self) -> SigningKey:
        self.refuse_if_revoked()
        if (key := self._own_key()) is not None and key.public in self.trust.deploy_keys:
            return key
        if self.is_owner:
            raise TrustError(_replaced("deploy", self.folder))
        raise InputError(
            "This command must sign, but this computer's key can only watch the fleet. Use a key "
            "that `edge key add` made without --watch."
        )

    def request_key(self) -> SigningKey:
        """Return the key that signs a question to the hub, for which a watch key will do."""
        self.refuse_if_revoked()
        return self._own_key() or self.deploy_key()

    def key_path(self, role: str, *, upcoming: bool = False) -> Path:
        """Return a key's path, or with `upcoming` the new key's during `edge key replace`."""
        return self.folder / "keys" / f"{role}.{'next' if upcoming else 'key'}"

    def reload(self) -> None:
        """Take in what other commands have saved."""
        settings = _read_settings(self.folder)
        if self.secret is not None:  # Its credentials are never saved.
            settings = replace(settings, broker=self.secret.broker, blobs=self.secret.blobs)
        self.trust = self.trust.updated(settings.keys, log_refusal)
        broker = settings.broker and self.trust.narrowed(settings.broker)
        self.settings = replace(settings, broker=broker)

    def learn_keys(self, lists: Iterable[Signed]) -> None:
        """Accept newer key lists and save them, so that a revocation is never forgotten."""
        learnt = self.trust.updated(lists, log_refusal)
        if learnt.chain == self.trust.chain:
            return

        def with_keys(saved: FleetFile) -> FleetFile:
            self.trust = learnt.updated(saved.keys, log_refusal)
            return replace(saved, keys=self.trust.chain)

        self._save(with_keys)

    def sign_keys(
        self,
        grants: tuple[Grant, ...],
        roots: tuple[str, ...] | None = None,
        hub_generation: int = 0,
    ) -> None:
        """Sign the next key list, and follow it. The caller holds keys.lock."""
        current = self.trust
        generation = max(hub_generation, current.hub_generation)
        # Numbering by the clock outranks any lists that a home restored from a backup has lost.
        number = max(now_ms(), current.number + 1)
        keys = KeyList(number, grants, roots or current.roots, generation)
        self.learn_keys([wire.sign(keys, self.root_key(), self.id)])

    def set_broker(self, broker: Broker | None) -> None:
        if broker == self.settings.broker:
            return
        self.require_owner("Choosing the broker")
        revision = max(now_ms(), self.settings.broker_revision + 1)
        self._save(lambda saved: replace(saved, broker=broker, broker_revision=revision))

    def set_blobs(self, blobs: BlobSettings | None) -> None:
        self.require_owner("Choosing the blob store")
        self._save(lambda saved: replace(saved, blobs=blobs))

    def _save(self, change: Callable[[FleetFile], FleetFile]) -> None:
        with locked(self.folder / "fleet.lock", timeout=30):
            _write_settings(self.folder, change(_read_settings(self.folder)))
        self.reload()

    def _own_key(self) -> SigningKey | None:
        if self.secret is not None:
            return SigningKey(self.secret.private_key)
        return self._key_among("deploy", self.trust.deploy_keys) if self.is_owner else None

    def _key_among(self, role: str, trusted: tuple[str, ...]) -> SigningKey:
        upcoming = self.key_path(role, upcoming=True)
        if upcoming.exists() and (key := read_key(upcoming)).public in trusted:
            return key
        return read_key(self.key_path(role))


def log_refusal(cause: Exception) -> None:
    log.warning("Refused a message: %s", one_line(cause))


def keep_private(home: Path) -> None:
    """Close the home to other users, or its parts if it must stay open, as a mounted volume may."""
    if make_private(home):
        return
    for name in ("roster.sqlite", "history.sqlite"):
        if not (home / name).exists():
            (home / name).touch(PRIVATE)
        with suppress(OSError):  # Then a folder cannot be closed either.
            (home / name).chmod(PRIVATE)
    closed = [make_private(home / name) for name in ("versions", "tunnels", "local")]
    if not all(closed):
        log.warning("Other users can read %s. Move it to a folder of your own.", home)


def key_at(path: Path) -> SigningKey:
    """Read the key, or create it. An existing key is never replaced, since devices may pin it."""
    if not path.exists():
        path.parent.mkdir(mode=0o700, exist_ok=True)
        write_atomically(path, f"{SigningKey().reveal()}\n".encode(), PRIVATE)
    return read_key(path)


def read_key(path: Path) -> SigningKey:
    try:
        return SigningKey(path.read_text().strip())
    except (FileNotFoundError, ValueError):
        raise EdgeError(
            f"The key {path} is missing or damaged. Restore it from a backup."
        ) from None


def _replaced(role: str, folder: Path) -> str:
    return (
        f"The {role} key in {folder} has been replaced. Use the EDGE_HOME in which `edge key "
        "replace` was run."
    )


def _create_fleet(folder: Path) -> FleetFile:
    root, deploy = (key_at(folder / "keys" / name) for name in ("root.key", "deploy.key"))
    fleet = fingerprint(root.public)
    keys = KeyList(1, (Grant(OWNER, DEPLOY, deploy.public),), (root.public,))
    return FleetFile(id=fleet, root=root.public, keys=(wire.sign(keys, root, fleet),))


def _settings_from_secret(secret: KeySecret) -> FleetFile:
    return FleetFile(id=secret.fleet, root=secret.root, keys=secret.keys, guest=True)


def _read_settings(folder: Path) -> FleetFile:
    path = folder / "fleet.json"
    return decode_versioned(path.read_bytes(), FleetFile, FLEET_FORMAT, str(path))


def _write_settings(folder: Path, settings: FleetFile) -> None:
    data = msgspec.json.format(msgspec.json.encode(settings))
    write_atomically(folder / "fleet.json", data, PRIVATE)  # It may hold passwords.
