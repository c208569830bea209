"""`promote`, which makes a model's shadow its active version."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from host_tools.connection.routes import connect
from host_tools.connection.session.session import Session
from host_tools.deployment.delivery import DeviceOutcome, follow
from host_tools.deployment.rollback import DEFAULT_TIMEOUT, check_whole_name
from host_tools.deployment.rollout.pacing import check_pacing
from host_tools.deployment.shadows import promotion
from host_tools.deployment.upload import Uploader
from host_tools.fleet.home import Fleet
from host_tools.fleet.selection import Confirm, confirm_many, select_devices
from host_tools.fleet.standing_orders import record_promotion
from sdk.base.formats import is_shadow, model_of
from sdk.base.progress import Progress, ignore_progress
from sdk.base.states import EntryState
from sdk.base.text import suggest
from sdk.bundle.manifest import short
from sdk.errors import InputError
from sdk.protocol.messages import Entry


@dataclass(frozen=True)
class Promotion:
    model: str
    devices: tuple[DeviceOutcome, ...]
    # For each device, the version that was its shadow.
    versions: dict[str, str]
    # How many devices had to become active.
    min_active: int
    # The devices that have the model and no shadow of it, so that nothing changes there.
    without_shadow: tuple[str, ...] = ()

    @property
    def succeeded(self) -> bool:
        """Whether at least `min_active` devices are active."""
        return sum(each.state == EntryState.ACTIVE for each in self.devices) >= self.min_active


def promote(
    name: str,
    *,
    target: str | None = None,
    devices: Sequence[str] = (),
    tags: Mapping[str, str] | None = None,
    version: str | None = None,
    allow_interface_change: bool = False,
    min_active: int | str | None = None,
    timeout: float = DEFAULT_TIMEOUT,
    confirm: Confirm | bool = False,
    progress: Progress = ignore_progress,
) -> Promotion:
    """Make the shadow of the model `name` active, by default on every device that has one.

    The devices have its files and its race already, so this computer needs neither. The version
    that it replaces becomes the one that `rollback` returns to. With `version`, nothing changes
    unless each shadow is that version, as `status` shows it.
    """
    check_whole_name(name)
    pacing, fleet, tags = check_pacing(timeout, min_active), Fleet.open(), tags or {}
    with connect(fleet, select_devices(fleet, devices, target, tags), progress) as session:
        entries = _promotions(session, name, named=bool(devices))
        versions = {device: each.version for device, each in entries.items() if each.version}
        _refuse_other_versions(versions, version)
        needed, going = pacing.needed(len(entries)), [session.peers[it].device for it in entries]
        confirm_many(f"Promote the shadow of '{name}' on", going, bool(devices) or confirm)
        if allow_interface_change:
            entries = {d: replace(each, allow_interface_change=True) for d, each in entries.items()}
        uploader = Uploader(session, None, name, versions, progress, deltas=False)
        sent = {device: uploader.give(device, entry) for device, entry in entries.items()}
        deadline = time.monotonic() + timeout
        if not devices:
            record_promotion(fleet, name, list(entries.values()), target, tags)
        outcomes = follow(session, sent, needed, deadline, progress, insist=pacing.insists)
        others = [
            it for it, peer in session.peers.items() if it not in sent and name in peer.entries
        ]
    shown = {device: short(each) for device, each in versions.items()}
    return Promotion(name, tuple(outcomes), shown, needed, tuple(others))


def _promotions(session: Session, name: str, *, named: bool) -> dict[str, Entry]:
    """Return the entry of each device that has a shadow. If the devices were `named`, all must."""
    peers = session.peers
    entries = {it: entry for it, peer in peers.items() if (entry := promotion(peer, name))}
    lacking = [device for device in peers if device not in entries]
    if entries and not (named and lacking):
        return entries
    where = ", ".join(lacking[:5]) if named else "any of the chosen devices"
    known = {each for peer in peers.values() for each in peer.entries}
    shadowed = sorted(model_of(each) for each in known if is_shadow(each))
    hint = f"{suggest(name, shadowed)} " if shadowed and name not in map(model_of, known) else ""
    raise InputError(
        f"'{name}' has no shadow on {where}. {hint}Deploy one with `edge deploy MODEL --shadow`."
    )


def _refuse_other_versions(versions: Mapping[str, str], wanted: str | None) -> None:
    for device, version in versions.items() if wanted is not None else ():
        if wanted not in (version, short(version)):
            raise InputError(
                f"The shadow on {device} is {short(version)}, and --version is {wanted!r}, so "
                "nothing was changed. See `edge status`."
            )
