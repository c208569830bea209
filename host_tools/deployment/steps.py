"""The steps of `deploy`, in their order: build, compare, confirm, upload, publish and follow."""

import dataclasses
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec.structs import replace

from host_tools.base.paths import PathLike
from host_tools.builder.options import BuildOptions, check_build_options
from host_tools.builder.release.source import BuildSource, read_source
from host_tools.connection.hub.client import HubClient
from host_tools.connection.session.peer import Peer
from host_tools.connection.session.session import Session
from host_tools.deployment import delivery
from host_tools.deployment.bundles import store_bundle, store_source
from host_tools.deployment.comparing.comparer import bundle_options, compare_with_running
from host_tools.deployment.comparing.running import running_versions
from host_tools.deployment.comparing.verdict import ANY_CHANGE, DEFAULT_MAX_CHANGE, raise_if_stopped
from host_tools.deployment.delivery import DeviceOutcome
from host_tools.deployment.old_agents import is_trying_runtimes, refuse_old_agents
from host_tools.deployment.replacement import check_replacement
from host_tools.deployment.rollout.controller import Rollout, RolloutController
from host_tools.deployment.rollout.pacing import Pacing
from host_tools.deployment.upload import Shipment, Uploader
from host_tools.fleet.devices import Device
from host_tools.fleet.home import Fleet
from host_tools.fleet.selection import Confirm, confirm_many
from host_tools.fleet.standing_orders import record_standing
from sdk.base.formats import shadow_of
from sdk.base.progress import Progress
from sdk.bundle.archive import is_bundle_path
from sdk.bundle.release import Release
from sdk.errors import InputError, LinkError
from sdk.protocol.entries import VerifiedEntry
from sdk.protocol.messages import Entry
from sdk.store.policy import RunPolicy

if TYPE_CHECKING:
    from host_tools.graph.files.loading import ModelSource

# How long an old agent that has just started gets to list its runtimes.
_PROBE_SECONDS = 30


@dataclass(frozen=True)
class Plan:
    """The checked options of one `deploy`, which its steps share."""

    fleet: Fleet
    # The devices that the user named, and all that the selection holds.
    named: Sequence[str]
    chosen: Sequence[Device]
    target: str
    tags: dict[str, str]
    # The model's name, if the user gave one.
    name: str | None
    # Each member's options, whose samples compare it with the running version, and the limit.
    options: Mapping[str, BuildOptions]
    max_change: float | None
    shadow: bool
    policy: RunPolicy
    pacing: Pacing
    # How many devices must become active.
    needed: int
    confirm: Confirm | bool
    progress: Progress

    @property
    def selection(self) -> object:
        """How the devices were chosen. A rollout is resumed only for the same choice."""
        return self.target, self.tags, sorted(set(self.named))

    def peers(self, session: Session) -> dict[str, Peer]:
        """The chosen devices. The session of a fleet file has others too."""
        return {device.name: session.peers[device.name] for device in self.chosen}

    def entry_name(self, model: str) -> str:
        return shadow_of(model) if self.shadow else model

    def confirm_devices(self) -> None:
        confirm_many("Deploy to", self.chosen, bool(self.named) or self.confirm)


def read(
    model: "ModelSource", options: BuildOptions, files: Sequence[PathLike], target: str
) -> BuildSource | Path:
    """Return what there is to build, or the path of a bundle."""
    if not is_bundle_path(model):
        return read_source(model, options, files, target)
    check_build_options(options, target)
    return Path(str(model))


def member_options(source: BuildSource | Path, given: BuildOptions) -> dict[str, BuildOptions]:
    if isinstance(source, Path):
        return bundle_options(source, given)
    return {member: options for member, (_, options) in source.members.items()}


def build(plan: Plan, source: BuildSource | Path, *, allow_unguarded: bool) -> str:
    """Put the signed release into the version store, and return its version."""
    if isinstance(source, Path):
        return store_bundle(plan.fleet, source, allow_unguarded=allow_unguarded)
    return store_source(
        plan.fleet, source, plan.target, plan.progress, allow_unguarded=allow_unguarded
    )


def confirm(
    plan: Plan,
    session: Session,
    hub: HubClient | None,
    name: str,
    version: str,
    announce: Callable[[Shipment], None],
) -> tuple[Uploader, Shipment]:
    """Check the deployment, say what would be sent, and ask the user."""
    uploader, shipment = check(plan, session, hub, name, version)
    plan.progress("")
    announce(shipment)
    plan.confirm_devices()
    return uploader, shipment


def check(
    plan: Plan, session: Session, hub: HubClient | None, name: str, version: str
) -> tuple[Uploader, Shipment]:
    """Raise unless the devices can take the version, and pack it. Nothing is sent."""
    peers = plan.peers(session)
    _refuse_name_in_other_case(peers.values(), name)
    # A shadow takes the place of an earlier shadow, and any other deployment ends that too.
    replaces = check_replacement(session, peers, shadow_of(name), version, named=True)
    if not plan.shadow:
        named = plan.name is not None
        replaces = check_replacement(session, peers, name, version, named=named) + replaces
    _check_agents(plan, session, session.version_store.release(version))
    versions = dict.fromkeys(peers, version)
    uploader = Uploader(session, hub, plan.entry_name(name), versions, plan.progress)
    max_change = ANY_CHANGE if plan.shadow else plan.max_change
    running = running_versions(peers.values(), name, version)
    # This comes second, so that it finds here any version that the uploader has fetched.
    comparisons = compare_with_running(
        session, hub, name, version, running, plan.options, max_change, plan.progress
    )
    raise_if_stopped(comparisons)
    shipment = dataclasses.replace(uploader.shipment(), replaces=replaces, comparisons=comparisons)
    return uploader, shipment


def upload(plan: Plan, uploader: Uploader) -> int:
    """Fill the blob store and the hub, and return the bytes that the blob store was sent."""
    uploaded = uploader.upload()
    if plan.pacing.detach and not uploader.served_later:
        why = " ".join(uploader.notes) or "The hub has stopped answering."
        raise LinkError(f"{why} So --detach is refused, and nothing was changed.")
    return uploaded


def publish(plan: Plan, uploader: Uploader, entry: Entry) -> dict[str, VerifiedEntry]:
    """Give every device the entry at once."""
    sent = {device.name: uploader.give(device.name, entry) for device in plan.chosen}
    _record_for_latecomers(plan, uploader, entry)
    return sent


def follow(
    plan: Plan, session: Session, sent: Mapping[str, VerifiedEntry], deadline: float
) -> list[DeviceOutcome]:
    if plan.pacing.detach:
        return delivery.wait_until_published(session, sent, plan.pacing.timeout)
    return delivery.follow(
        session, sent, plan.needed, deadline, plan.progress, insist=plan.pacing.insists
    )


def roll_out(
    plan: Plan,
    session: Session,
    uploader: Uploader,
    shipment: Shipment,
    entry: Entry,
    deadline: float,
) -> tuple[Rollout, list[DeviceOutcome]]:
    """Publish and follow the entry wave by wave."""
    staged, peers = plan.pacing.staged, plan.peers(session)
    assert staged is not None
    staged = dataclasses.replace(staged, max_change=_live_limit(plan, session, shipment, entry))
    controller = RolloutController(
        session, uploader, entry, plan.selection, staged, plan.progress, peers
    )
    on_pass = partial(_record_for_latecomers, plan, uploader, entry)
    return controller.run(plan.needed, deadline, on_pass, insist=plan.pacing.insists)


def _live_limit(plan: Plan, session: Session, shipment: Shipment, entry: Entry) -> float:
    """Return the canaries' --max-change. What lifts its default on the samples lifts it here."""
    if plan.max_change is not None:
        return plan.max_change
    running = running_versions(plan.peers(session).values(), entry.model, entry.version or "")
    goes_back = [each.is_rollback for each in running]
    is_better = [it.accuracy and it.accuracy.is_plainly_better for it in shipment.comparisons]
    is_lifted = any(each and all(each) for each in (goes_back, is_better))
    return ANY_CHANGE if is_lifted else DEFAULT_MAX_CHANGE


def _record_for_latecomers(plan: Plan, uploader: Uploader, entry: Entry) -> None:
    """Record a standing order, so that devices which match the selection later get the entry."""
    if not plan.named and entry.version is not None:
        whole = replace(entry, catalog=uploader.whole_catalog(entry.version))
        record_standing(plan.fleet, whole, plan.target, plan.tags)


def _refuse_name_in_other_case(peers: Collection[Peer], name: str) -> None:
    """Refuse a name that differs from another only in case, which some file systems ignore."""
    for peer in peers:
        for other, known in peer.entries.items():
            if other != name and other.lower() == name.lower() and known.entry.version:
                raise InputError(
                    f"'{peer.device.name}' has a model '{other}', which differs from '{name}' only "
                    f"in case. Use --name {other}, or another name."
                )


def _check_agents(plan: Plan, session: Session, release: Release) -> None:
    peers = plan.peers(session).values()
    trying = [peer for peer in peers if is_trying_runtimes(peer, release)]
    session.wait(lambda: not any(is_trying_runtimes(p, release) for p in trying), _PROBE_SECONDS)
    refuse_old_agents(peers, release, plan.policy.require, shadow=plan.shadow)
