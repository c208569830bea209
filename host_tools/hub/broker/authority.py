"""The owner's side of the hub's broker: issues logins and revokes them.

keys/authority.key  signs certificates and the revocation list; it never goes to the hub
keys/login.key      the owner's own login, which outlasts a change of its other keys
revoked.json        the revoked logins, oldest first
"""

import msgspec

from host_tools.base.times import now_ms
from host_tools.connection.blocking_link import BlockingLink
from host_tools.connection.hub.messages import HubTopics
from host_tools.fleet.home import Fleet, read_key
from host_tools.hub.broker.certificates import Authority, Role, login_name
from sdk.base.files import write_atomically
from sdk.base.formats import decode_versioned
from sdk.base.locks import locked
from sdk.bundle.signing import SigningKey
from sdk.limits import MAX_REVOKED_LOGINS
from sdk.protocol.broker import Broker
from sdk.protocol.hub_names import generation_of

REVOKED_FORMAT = 1


class _Revoked(msgspec.Struct, frozen=True, kw_only=True):
    format: int = REVOKED_FORMAT
    number: int = 0
    logins: tuple[str, ...] = ()


def manages_broker(fleet: Fleet) -> bool:
    """Whether the fleet's broker is the one that its hub runs."""
    broker = fleet.settings.broker
    return broker is not None and generation_of(broker, fleet.id) is not None


def open_authority(fleet: Fleet) -> Authority:
    fleet.require_owner("Certifying a login at the hub's broker")
    return Authority(read_key(fleet.key_path("authority")), fleet.id)


def issue_certificate(fleet: Fleet, role: Role, public_key: str) -> str:
    """Return a client certificate in PEM. It gives no access until a signed record has its key."""
    certificate = open_authority(fleet).client_certificate(role, public_key)
    _set_revoked(fleet, login_name(role, public_key), revoked=False)
    return certificate


def login_for(fleet: Fleet, role: Role, key: SigningKey) -> Broker:
    """Return the hub's broker, with a login for the holder of `key`."""
    broker = fleet.settings.broker
    assert broker is not None
    return broker.with_login(issue_certificate(fleet, role, key.public), key)


def revoke_certificate(fleet: Fleet, role: Role, public_key: str) -> None:
    """Add to the revocation list, which `publish_revocations` then sends."""
    if manages_broker(fleet):
        _set_revoked(fleet, login_name(role, public_key), revoked=True)


def revocation_list(fleet: Fleet) -> bytes:
    revoked = _read(fleet)
    return open_authority(fleet).revocation_list(revoked.number, revoked.logins)


def publish_revocations(fleet: Fleet) -> None:
    """Give the hub the revocation list, if anything was ever revoked."""
    broker, revoked = fleet.settings.broker, _read(fleet)
    if broker is None or not manages_broker(fleet) or not revoked.number:
        return
    with BlockingLink(broker, fleet.id) as link:
        link.publish(
            HubTopics(broker.prefix, fleet.id).revoked, revocation_list(fleet), retain=True
        )
        link.catch_up()


def _set_revoked(fleet: Fleet, login: str, *, revoked: bool) -> None:
    with locked(fleet.folder / "authority.lock", timeout=30):
        saved = _read(fleet)
        if (login in saved.logins) != revoked:
            logins = [each for each in saved.logins if each != login] + [login] * revoked
            number = max(now_ms(), saved.number + 1)
            now = _Revoked(number=number, logins=tuple(logins[-MAX_REVOKED_LOGINS:]))
            write_atomically(fleet.folder / "revoked.json", msgspec.json.encode(now))


def _read(fleet: Fleet) -> _Revoked:
    path = fleet.folder / "revoked.json"
    if not path.exists():
        return _Revoked()
    return decode_versioned(path.read_bytes(), _Revoked, REVOKED_FORMAT, str(path))
