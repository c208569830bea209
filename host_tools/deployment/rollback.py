"""`rollback` and `remove`, which undo a deployment by publishing new entries."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from dataclasses import replace as changed

from msgspec.structs import replace

from host_tools.connection.routes import connect
from host_tools.connection.session.peer import Peer
from host_tools.connection.session.session import Session
from host_tools.deployment.delivery import DeviceOutcome, follow, state_of
from host_tools.deployment.rollback_plan import as_order, last_rollback, rollback_entries
from host_tools.deployment.rollback_to import WayBack, way_back_to
from host_tools.deployment.rollout.membership import unpassed_canaries
from host_tools.deployment.rollout.pacing import Pacing, check_pacing
from host_tools.deployment.shadows import has_shadow
from host_tools.deployment.upload import Uploader, hub_for
from host_tools.fleet.home import Fleet
from host_tools.fleet.selection import Confirm, confirm_many, select_devices
from host_tools.fleet.standing_orders import (
    is_ordered_within,
    record_rollback,
    record_standing,
    standing_versions,
)
from host_tools.retention.finding import check_digits
from sdk.base.formats import AGENT, check_name, is_name, model_of, shadow_of
from sdk.base.progress import Progress, ignore_progress
from sdk.base.states import EntryState
from sdk.base.text import suggest
from sdk.bundle.manifest import short
from sdk.bundle.release import split_name
from sdk.errors import InputError, ModelNotFoundError
from sdk.protocol.entries import VerifiedEntry
from sdk.protocol.messages import Entry

DEFAULT_TIMEOUT = 300.0
_NO_EARLIER_VERSION = (
    "It has no earlier version, so it was left as it is. Deploy the one that you want."
)


@dataclass(frozen=True)
class Withdrawal:
    model: str
    devices: tuple[DeviceOutcome, ...]
    # For each device, the version that it was rolled back to. It is empty for a removal.
    versions: dict[str, str]
    # How many devices had to finish.
    min_active: int
    # How many devices were left alone, because the rollout that this undoes never reached them.
    untouched: int = 0
    # How many of `devices` an earlier rollback had already returned.
    already_back: int = 0
    # The devices whose shadow this drops.
    shadows: tuple[str, ...] = ()
    # Those of them on which nothing else changes.
    only_shadow_on: tuple[str, ...] = ()
    # True if it was asked to drop only shadows.
    only_shadow: bool = False
    notes: tuple[str, ...] = ()

    @property
    def succeeded(self) -> bool:
        """Whether at least `min_active` devices finished."""
        return sum(each.state in EntryState.DONE for each in self.devices) >= self.min_active


def rollback(
    name: str,
    *,
    to: str | None = None,
    target: str | None = None,
    devices: Sequence[str] = (),
    tags: Mapping[str, str] | None = None,
    shadow: bool = False,
    allow_interface_change: bool = False,
    min_active: int | str | None = None,
    timeout: float = DEFAULT_TIMEOUT,
    confirm: Confirm | bool = False,
    progress: Progress = ignore_progress,
) -> Withdrawal:
    """Undo the last deployment of the model `name`, so that devices run its previous version.

    By default this acts on every device that has the model. A device that was already rolled back
    stays as it is, so calling this again finishes an incomplete rollback and never goes back
    further. Any shadow is dropped too and, with `shadow`, nothing else changes.

    With `to`, devices go to that version, which is any that `versions` lists as kept. Its first
    digits will do. It gets the options that it was deployed with, and devices of a target that it
    was never deployed to stay as they are. Named devices need not have the model any more.
    """
    check_whole_name(name)
    digits = None if to is None else check_digits(to)
    if digits and shadow:
        raise InputError("--shadow drops only the shadow, so --to would be ignored. Give only one.")
    pacing, tags = check_pacing(timeout, min_active), tags or {}
    if shadow:
        return _remove(shadow_of(name), target, devices, tags, pacing, confirm, progress)
    fleet = Fleet.open()
    chosen = select_devices(fleet, devices, target, tags)
    with hub_for(fleet, chosen if to else ()) as hub, connect(fleet, chosen, progress) as session:
        canaries: list[Peer] = []
        if digits:
            holders = [*session.peers.values()] if devices else _peers_with_model(session, name)
            way = way_back_to(session, hub, holders, name, digits, progress, named=bool(devices))
            peers = holders = [peer for peer in holders if peer.device.name in way.entries]
        else:
            holders = _peers_with_model(session, name, named=bool(devices))
            canaries = [] if devices else unpassed_canaries(holders, name)
            peers = canaries or holders
            entries = rollback_entries(peers, name, named=bool(devices))
            way = WayBack(entries, _already_rolled_back(peers, name))
        entries, back = way.entries, way.back
        shadows = [peer.device.name for peer in holders if has_shadow(peer, name)]
        stuck = [it.device.name for it in peers if it.device.name not in (*entries, *shadows)]
        if stuck and (devices or not (entries or shadows)):
            otherwise = ", or name only the other devices" if entries else ""
            raise InputError(
                f"'{name}' has no earlier version on {', '.join(stuck[:5])}. Give --to one from "
                f"`edge versions {name}`, or deploy the one that you want{otherwise}."
            )
        concerned = len({*entries, *shadows, *stuck})
        needed = pacing.needed(concerned)
        going = [session.peers[it].device for it in sorted({*entries} - {*back} | {*shadows})]
        confirm_many(f"Roll '{name}' back on", going, bool(devices) or confirm)
        if allow_interface_change:
            entries = {d: replace(each, allow_interface_change=True) for d, each in entries.items()}
        versions = {device: entry.version for device, entry in entries.items() if entry.version}
        # If the devices hold the files, no upload or hub can delay this.
        server = hub if way.sends_files else None
        uploader = Uploader(session, server, name, versions, progress, deltas=way.sends_files)
        if way.sends_files:
            uploader.upload()
        sent = {each: back.get(each) or uploader.give(each, entries[each]) for each in entries}
        # A new entry ends a shadow by itself, so only the other devices have to be told.
        dropping = Entry(shadow_of(name), 0, None)
        dropped = {
            it: session.assign(session.peers[it], dropping)
            for it in shadows
            if it in back or it not in sent
        }
        deadline = time.monotonic() + timeout
        if not devices and is_ordered_within(fleet, dropping.model, target, tags):
            record_standing(fleet, dropping, target, tags)
        if not devices and (not canaries or _undoes_an_order(fleet, sent)):
            taken = [(session.peers[it].device, _order(uploader, sent[it])) for it in versions]
            record_rollback(fleet, name, taken, tags)
        awaited = min(needed, len(sent | dropped))
        outcomes = follow(
            session, sent | dropped, awaited, deadline, progress, insist=pacing.insists
        )
    outcomes += [DeviceOutcome(each, EntryState.REJECTED, _NO_EARLIER_VERSION) for each in stuck]
    shown = {it: short(version) for it, version in versions.items() if it not in dropped}
    untouched, unchanged = len(holders) - concerned, len(back.keys() - dropped.keys())
    notes = [*way.notes, *uploader.notes]
    is_waiting = any(each.state == EntryState.PENDING for each in outcomes)
    if way.sends_files and is_waiting and not uploader.served_later:
        notes.append(
            "No hub or blob store serves the pending devices. Repeat this command for them."
        )
    done = Withdrawal(name, tuple(outcomes), shown, needed, untouched, unchanged)
    return changed(done, shadows=tuple(shadows), only_shadow_on=tuple(dropped), notes=tuple(notes))


def _order(uploader: Uploader, sent: VerifiedEntry) -> Entry:
    """A device that joins later has nothing to apply a delta to."""
    whole = uploader.whole_catalog(sent.entry.version or "")
    return replace(as_order(sent.entry), catalog=whole or sent.entry.catalog)


def remove(
    name: str,
    *,
    target: str | None = None,
    devices: Sequence[str] = (),
    tags: Mapping[str, str] | None = None,
    min_active: int | str | None = None,
    timeout: float = DEFAULT_TIMEOUT,
    confirm: Confirm | bool = False,
    progress: Progress = ignore_progress,
) -> Withdrawal:
    """Delete the model `name` from devices.

    By default it is removed from every device that has it, and devices that join later no longer
    get it. Any shadow goes with it.
    """
    pacing = check_pacing(timeout, min_active)
    return _remove(check_whole_name(name), target, devices, tags or {}, pacing, confirm, progress)


def _remove(
    name: str,
    target: str | None,
    devices: Sequence[str],
    tags: Mapping[str, str],
    pacing: Pacing,
    confirm: Confirm | bool,
    progress: Progress,
) -> Withdrawal:
    """Remove a model or, given the name of its shadow, only that."""
    fleet, model = Fleet.open(), model_of(name)
    chosen = select_devices(fleet, devices, target, tags, or_none=True)
    names = {name, shadow_of(model)}
    ordered = not devices and any(is_ordered_within(fleet, it, target, tags) for it in names)
    with connect(fleet, chosen, progress) as session:
        peers = _peers_with_model(
            session, name, named=bool(devices), or_none=ordered, or_stopped=True
        )
        needed, entry = pacing.needed(len(peers)), Entry(name, 0, None)
        shadows = tuple(peer.device.name for peer in peers if has_shadow(peer, model))
        what = f"Remove '{name}' from" if name == model else f"Drop the shadow of '{model}' on"
        confirm_many(what, [p.device for p in peers], bool(devices) or confirm)
        sent = {peer.device.name: session.assign(peer, entry) for peer in peers}
        if not devices:
            record_standing(fleet, entry, target, tags)
        deadline = time.monotonic() + pacing.timeout
        outcomes = follow(session, sent, needed, deadline, progress, insist=pacing.insists)
    only = name != model
    return Withdrawal(model, tuple(outcomes), {}, needed, 0, 0, shadows, shadows * only, only)


def check_whole_name(name: str) -> str:
    """Refuse a member's name, which `edge status` shows, and any that no model can have."""
    release, member = split_name(name)
    if is_name(release) and is_name(member):
        raise InputError(
            f"A release changes as a whole, so give '{release}' and not '{name}'. To change or "
            "drop one of its models, edit its edge.toml and deploy it."
        )
    return check_name(name, "model")


def _peers_with_model(
    session: Session,
    name: str,
    *,
    named: bool = False,
    or_none: bool = False,
    or_stopped: bool = False,
) -> list[Peer]:
    """Return the devices that have the model. If the devices were `named`, all must have it.

    With `or_stopped`, it is enough that a stopped rollout has taken the model away again. Such a
    device needs attention until it gets another entry.
    """
    models = {device: _models_of(peer) for device, peer in session.peers.items()}
    for device, peer in session.peers.items():
        wave = known_entry.entry.wave if (known_entry := peer.entries.get(name)) else None
        if or_stopped and wave and wave.stopped:
            models[device].add(name)
    lacking = [device for device in models if name not in models[device]]
    if (named and lacking) or (len(lacking) == len(models) and not or_none):
        known = sorted({model_of(model) for each in models.values() for model in each})
        where = ", ".join(lacking[:5]) if named else "any of the chosen devices"
        if name != (model := model_of(name)) and model in known:
            raise ModelNotFoundError(f"'{model}' has no shadow on {where}. See `edge status`.")
        raise ModelNotFoundError(f"No model {model!r} is on {where}. {suggest(model, known)}")
    return [peer for device, peer in session.peers.items() if name in models[device]]


def _models_of(peer: Peer) -> set[str]:
    reported = peer.report.models.items() if peer.report else ()
    assigned = {model for model, known in peer.entries.items() if known.entry.version}
    names = assigned | {model for model, report in reported if report.active}
    shadowed = {model_of(name) for name in (*names, *dict(reported))}
    shadowed = {model for model in shadowed if has_shadow(peer, model)}
    return (names - {AGENT}) | shadowed | set(map(shadow_of, shadowed))


def _already_rolled_back(peers: Sequence[Peer], name: str) -> dict[str, VerifiedEntry]:
    """Return the finished rollbacks. They are not reissued: an offline device could not confirm."""
    return {
        peer.device.name: known
        for peer in peers
        if (known := last_rollback(peer, name)) and state_of(peer, known)[0] == EntryState.ACTIVE
    }


def _undoes_an_order(fleet: Fleet, sent: Mapping[str, VerifiedEntry]) -> bool:
    """Whether the rollback undoes the version of a standing order.

    A narrow selection of devices may hold only the canaries of a rollout that has passed.
    """
    undone = {each.entry.undoes.version for each in sent.values() if each.entry.undoes}
    return not undone.isdisjoint(standing_versions(fleet))
