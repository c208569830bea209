"""`edge key`: adds and revokes other operators' keys, and replaces the owner's own."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import replace

from host_tools.connection.key_uptake import spread
from host_tools.enrolment.adoption import KeyDeployments, settle_deployments
from host_tools.enrolment.grants import (
    check_new_name,
    editing_keys,
    find_grant,
    live_grants,
    share_revocation,
    sign_list,
)
from host_tools.enrolment.offers import check_secret_file, shared_broker
from host_tools.fleet.devices import sign_roster_again
from host_tools.fleet.home import PRIVATE, Fleet, key_at
from host_tools.fleet.key_secret import KeySecret
from host_tools.fleet.logins import Credentials, LoginChoice
from host_tools.fleet.sync import refresh, share, sync
from host_tools.hub.broker.authority import manages_broker, revoke_certificate
from sdk.base.files import move_durably, write_atomically
from sdk.bundle.signing import SigningKey, fingerprint
from sdk.errors import InputError, LinkError
from sdk.protocol.records import COLLECT, DEPLOY, JOIN, OWNER, RIGHTS, UPGRADE, WATCH, Grant


@dataclass(frozen=True)
class KeySummary:
    name: str
    # One of "deploy", "watch" or "join".
    role: str
    fingerprint: str
    revoked: bool
    # For a join token, `target` and `tags` are those of the devices that join with it.
    target: str | None
    tags: Mapping[str, str]
    # What it may do beyond its role, such as "collect" or "upgrade".
    rights: tuple[str, ...] = ()


@dataclass(frozen=True)
class KeyListing:
    fleet: str
    root: str
    keys: tuple[KeySummary, ...]


@dataclass(frozen=True)
class AddedKey:
    key: KeySummary
    path: Path
    notes: tuple[str, ...]


@dataclass(frozen=True)
class Revocation:
    key: KeySummary
    # This is None for a key that cannot deploy, or if the broker could not be read.
    deployments: KeyDeployments | None
    # Why the broker, or a device that is online, does not have the new key list yet.
    unpublished: str | None
    notes: tuple[str, ...]


def list_keys() -> KeyListing:
    """List the fleet's keys and join tokens, including those that were recently revoked."""
    fleet = Fleet.open()
    if not fleet.is_owner:
        refresh(fleet)
    keys = tuple(map(summarise_key, fleet.trust.grants))
    return KeyListing(fleet.id, fingerprint(fleet.trust.roots[-1]), keys)


def add_key(
    name: str,
    output: str | os.PathLike[str],
    *,
    watch: bool = False,
    collect: bool = False,
    upgrade: bool = False,
    credentials: Credentials | None = None,
    share_login: bool = False,
) -> AddedKey:
    """Create the key `name`, and write to `output` all that another computer needs to deploy.

    With `watch`, the key can see the fleet but cannot deploy. With `collect`, it can also fetch the
    live inputs that devices hold. With `upgrade`, it can also upgrade agents, and so run code on
    every device. The file is a secret.
    """
    rights = (COLLECT,) * collect + (UPGRADE,) * upgrade
    if watch and rights:
        raise InputError(f"A --watch key cannot {rights[0]}. Give only one of the two options.")
    path, key = check_secret_file(Path(output)), SigningKey()
    with editing_keys("Adding a key") as fleet:
        check_new_name(fleet, name)
        broker = shared_broker(fleet, "operator", key, LoginChoice(credentials, share_login))
        blobs = fleet.settings.blobs
        grant = Grant(name, WATCH if watch else DEPLOY, key.public, rights=rights)
        sign_list(fleet, [*fleet.trust.grants, grant])
        secret = KeySecret(
            fleet=fleet.id,
            root=fleet.settings.root,
            keys=fleet.trust.chain,
            private_key=key.reveal(),
            broker=broker,
            blobs=replace(blobs, write_key=None) if blobs and watch else blobs,
        )
        write_atomically(path, f"{secret.reveal()}\n".encode(), PRIVATE)
        notes = [share(fleet)]
    if broker.is_loopback:
        notes.append(f"The broker is {broker.url}, so the key works only on this computer.")
    return AddedKey(summarise_key(grant), path, tuple(filter(None, notes)))


def revoke_key(name: str, *, adopt: bool = False) -> Revocation:
    """Revoke the key or join token `name`. The models that are installed keep serving.

    The key's pending deployments are cancelled, unless you pass `adopt` to re-sign them with your
    own key. Adopt the deployments of a key that is retired, but never of one that was stolen.
    """
    if name == OWNER:
        raise InputError(f"'{OWNER}' is the fleet's own key. Run `edge key replace` instead.")
    with editing_keys("Revoking a key", urgent=True) as fleet:
        grant, deployments, notes = find_grant(fleet, name), None, []
        if adopt and (grant.role != DEPLOY or grant.revoked):
            raise InputError(f"'{name}' has no valid deployments to re-sign. Leave --adopt out.")
        if grant.role == DEPLOY and not grant.revoked:
            try:
                deployments = settle_deployments(fleet, [grant.key], adopt=adopt)
            except LinkError as error:
                if adopt:
                    raise
                notes.append(f"The key's deployments could not be listed. {error}")
        revoke_certificate(fleet, "token" if grant.role == JOIN else "operator", grant.key)
        revoked = replace(grant, revoked=True)
        if not grant.revoked:
            sign_list(fleet, [*(each for each in fleet.trust.grants if each != grant), revoked])
        uptake = spread(fleet)
        unpublished = share_revocation(fleet) or uptake.fault
        notes += uptake.notes
    if fleet.settings.broker is not None and not manages_broker(fleet):
        notes.append("Its holder still knows a login of the broker. Change that at the broker.")
    if fleet.settings.blobs is not None and grant.role != JOIN:
        notes.append("Its holder still knows the blob store's keys. Change them at the store.")
    return Revocation(summarise_key(revoked), deployments, unpublished, tuple(notes))


def replace_keys(*, adopt: bool = False) -> Revocation:
    """Replace the owner's root key and deploy key. Devices switch to the new keys by themselves.

    `adopt` means the same as in `revoke_key`. If the call is interrupted, repeat it to finish.
    """
    with editing_keys("Replacing the fleet's keys") as fleet:
        fleet.root_key()  # Make no new keys without the old one.
        sync(fleet)
        root, deploy = (key_at(fleet.key_path(role, upcoming=True)) for role in ("root", "deploy"))
        new_grant = Grant(OWNER, DEPLOY, deploy.public)
        if root.public not in fleet.trust.roots:
            # Both keys are trusted for a moment, so that every device's record stays valid
            # throughout.
            grants = [*(each for each in fleet.trust.grants if each != new_grant), new_grant]
            sign_list(fleet, grants, (*fleet.trust.roots, root.public))
        sign_roster_again(fleet)
        sync(fleet)
        old = [each for each in live_grants(fleet) if each.name == OWNER and each != new_grant]
        deployments = settle_deployments(fleet, [each.key for each in old], adopt=adopt)
        kept = [each for each in fleet.trust.grants if each not in old]
        sign_list(fleet, [*kept, *(replace(each, revoked=True) for each in old)], (root.public,))
        for role in ("root", "deploy"):
            move_durably(fleet.key_path(role, upcoming=True), fleet.key_path(role))
        unpublished, uptake_notes = spread(fleet)
    notes = [*uptake_notes, f"Back up {fleet.folder} again: an earlier backup can no longer sign."]
    if manages_broker(fleet):
        notes.append("The hub's certificate authority, and your login at its broker, are the same.")
    return Revocation(summarise_key(new_grant), deployments, unpublished, tuple(notes))


def summarise_key(grant: Grant) -> KeySummary:
    rights = tuple(filter(grant.allows, RIGHTS))
    return KeySummary(
        grant.name, grant.role, grant.fingerprint, grant.revoked, grant.target, grant.tags, rights
    )
