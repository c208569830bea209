"""The owner's edits to the signed key list."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from host_tools.connection.key_uptake import catch_up
from host_tools.fleet.home import Fleet, log
from host_tools.fleet.sync import share
from host_tools.hub.broker.authority import publish_revocations
from sdk.base.formats import check_name
from sdk.base.locks import locked
from sdk.base.text import suggest
from sdk.errors import InputError, LinkError, TrustError
from sdk.limits import MAX_LIVE_KEYS, MAX_REVOKED_KEYS
from sdk.protocol.records import OWNER, Grant


@contextmanager
def editing_keys(action: str, *, urgent: bool = False) -> Iterator[Fleet]:
    """Yield the owner's fleet with its newest key list, locked against other commands' edits.

    Only an `urgent` edit goes ahead in a home that is known to be behind.
    """
    fleet = Fleet.open()
    fleet.require_owner(action)
    with locked(fleet.folder / "keys.lock", timeout=120, holder="Another `edge key` command"):
        fleet.reload()
        behind = catch_up(fleet)
        if behind and not urgent:
            raise TrustError(behind)
        if behind:
            log.warning("%s Check `edge key list`: later changes to keys are undone.", behind)
        if fleet.trust.is_forked:  # Merge the forks, because an old agent reads only the last list.
            sign_list(fleet, fleet.trust.grants)
        yield fleet


def sign_list(fleet: Fleet, grants: Iterable[Grant], roots: tuple[str, ...] | None = None) -> None:
    """Sign a new key list. The oldest revoked keys drop off, and are then refused as unknown."""
    listed = list(grants)
    forgotten = [each for each in listed if each.revoked][:-MAX_REVOKED_KEYS]
    kept = tuple(each for each in listed if each not in forgotten)
    fleet.sign_keys(kept, roots)


def check_new_name(fleet: Fleet, name: str) -> None:
    names = [each.name for each in live_grants(fleet)]
    if check_name(name, "key") in (OWNER, *names):
        raise InputError(f"There is a key or join token '{name}' already. Choose another name.")
    if len(names) >= MAX_LIVE_KEYS:
        raise InputError(f"A fleet has up to {MAX_LIVE_KEYS} keys and join tokens. Revoke one.")


def live_grants(fleet: Fleet) -> list[Grant]:
    return [each for each in fleet.trust.grants if not each.revoked]


def find_grant(fleet: Fleet, name: str) -> Grant:
    """Return the live key with that name, or else the last revoked one."""
    named = [each for each in (*fleet.trust.grants, *live_grants(fleet)) if each.name == name]
    if not named:
        known = [each.name for each in live_grants(fleet)]
        raise InputError(f"There is no key or join token {name!r}. {suggest(name, known)}")
    return named[-1]


def share_revocation(fleet: Fleet) -> str | None:
    """Publish the key list, the roster and the revocations. Return why that failed, or None."""
    if fault := share(fleet):
        return fault
    try:
        publish_revocations(fleet)
    except LinkError as error:
        log.warning("The hub gets the list of revoked certificates next time. %s", error)
    return None
