"""`deploy`: builds a model, sends it to devices, and reports each device's outcome."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Unpack

from host_tools.base.paths import PathLike
from host_tools.builder.options import BuildOptions
from host_tools.builder.summary import Build, summarise
from host_tools.connection.hub.client import HubClient
from host_tools.connection.routes import connect
from host_tools.connection.session.session import Session
from host_tools.deployment import steps
from host_tools.deployment.delivery import DEFAULT_TIMEOUT, DeviceOutcome
from host_tools.deployment.old_agents import explain_old_agent
from host_tools.deployment.options import check_detaching, check_options, target_of_bundle
from host_tools.deployment.preview.changes import FleetPlan
from host_tools.deployment.preview.draft import Draft
from host_tools.deployment.preview.orders import Orders
from host_tools.deployment.rollout.controller import Rollout
from host_tools.deployment.upload import Shipment, hub_for
from host_tools.fleet.devices import Device
from host_tools.fleet.home import Fleet
from host_tools.fleet.order_store import read_orders
from host_tools.fleet.selection import Confirm, select_devices
from host_tools.retention.needs import tidy_host
from sdk.base.paths import LOCAL_DEVICE
from sdk.base.progress import Progress, ignore_progress
from sdk.base.states import EntryState
from sdk.bundle.archive import is_bundle_path
from sdk.errors import InputError
from sdk.protocol.messages import Entry
from sdk.store.policy import RunPolicy

if TYPE_CHECKING:
    from host_tools.graph.files.loading import ModelSource


@dataclass(frozen=True)
class Deployment(Build):
    devices: tuple[DeviceOutcome, ...]
    shipment: Shipment
    # The data that was uploaded to the blob store, which had the rest already.
    uploaded_bytes: int
    # True if a blob store or a hub will serve the devices that are still pending.
    served_later: bool
    # How many devices had to become active.
    min_active: int
    rollout: Rollout | None
    # True if the version was deployed as a shadow, so that no app gets it.
    shadow: bool = False
    # After a dry run, what would change. Nothing was sent, so `devices` is empty.
    plan: FleetPlan | None = None

    @property
    def succeeded(self) -> bool:
        """Whether at least `min_active` devices have installed it, and any rollout passed."""
        active = sum(device.state in EntryState.INSTALLED for device in self.devices)
        return active >= self.min_active and (not self.rollout or self.rollout.state == "passed")


def deploy(
    model: "ModelSource",
    *,
    target: str | None = None,
    devices: Sequence[str] = (),
    tags: Mapping[str, str] | None = None,
    files: Sequence[PathLike] = (),
    require: str | None = None,
    allow_interface_change: bool = False,
    allow_unguarded: bool = False,
    max_change: float | None = None,
    shadow: bool = False,
    max_latency_ms: float | None = None,
    max_threads: int | None = None,
    canary: int | str | None = None,
    soak: float | None = None,
    min_calls: int | None = None,
    max_failures: int | None = None,
    min_active: int | str | None = None,
    detach: bool = False,
    dry_run: bool = False,
    timeout: float = DEFAULT_TIMEOUT,
    confirm: Confirm | bool = False,
    announce: Callable[[Shipment], None] = lambda shipment: None,
    progress: Progress = ignore_progress,
    **options: Unpack[BuildOptions],
) -> Deployment:
    """Build a model, or take a `.edge` bundle, and deploy it to devices.

    Each device races the variants and switches to the fastest one that gives the right answers.
    With no `target`, `devices` or `tags`, a model goes to this computer. `model` may be a release,
    as a folder with an edge.toml. `files` are a single model's side files.

        result = host_tools.deploy("model.onnx", samples="samples.npz", devices=["cam-1"])
        print(result.succeeded, result.devices[0].state)

    A device that rejects the model raises no error, so check `succeeded`, or each device's `state`
    and `reason`. `canary` and `min_active` take a count, or a share such as "10%". `announce` is
    called with the `Shipment` that is about to be sent, before `confirm` is asked.

    With `samples`, the answers are first compared with those of the running version, and the
    figures are in `shipment.comparisons`. `ComparisonError` is raised if the new version is plainly
    worse on the labels, or if more than `max_change` points of its decisions differ. The default is
    50, and 100 lets any version through. With `canary`, the same limit holds for live calls.

    With `shadow`, devices install the version beside the active one and compare the two on live
    calls, but no app gets its answers until `promote`. No comparison stops a shadow.

    With `dry_run`, the model is built and checked in the same way, but nothing is sent and nothing
    needs confirming. The result's `plan` says what would change.
    """
    policy = RunPolicy(
        require=require,
        max_threads=max_threads,
        allow_interface_change=allow_interface_change,
        max_latency_ms=max_latency_ms,
    )
    pacing = check_options(
        policy,
        max_change=max_change,
        shadow=shadow,
        timeout=timeout,
        min_active=min_active,
        detach=detach,
        canary=canary,
        soak=soak,
        min_calls=min_calls,
        max_failures=max_failures,
    )
    if is_bundle_path(model):
        target = target_of_bundle(Path(str(model)), target, options, files)
    elif not (target or devices or tags):
        target = LOCAL_DEVICE
    fleet, tags = replace(Fleet.open(), dry_run=dry_run), dict(tags or {})
    chosen = select_devices(fleet, devices, target, tags)
    target = target or _common_target(chosen)
    source = steps.read(model, options, files, target)
    plan = steps.Plan(
        fleet=fleet,
        named=devices,
        chosen=chosen,
        target=target,
        tags=tags,
        name=options.get("name"),
        options=steps.member_options(source, options),
        max_change=max_change,
        shadow=shadow,
        policy=policy,
        pacing=pacing,
        needed=pacing.needed(len(chosen)),
        confirm=confirm,
        progress=progress,
    )
    if not (dry_run or callable(confirm)):  # No one will be asked, so refuse before the slow build.
        plan.confirm_devices()

    with hub_for(fleet, chosen, strict=detach) as hub:
        if detach:
            check_detaching(chosen, served=hub is not None or fleet.settings.blobs is not None)
        version = steps.build(plan, source, allow_unguarded=allow_unguarded)
        with connect(fleet, chosen, progress) as session:
            release = session.version_store.release(version)
            name = plan.name or release.name
            if dry_run:
                return _rehearse(plan, session, hub, name, version)
            uploader, shipment = steps.confirm(plan, session, hub, name, version, announce)
            uploaded = steps.upload(plan, uploader)
            entry = policy.applied_to(Entry(plan.entry_name(name), 0, version))
            deadline = time.monotonic() + timeout
            if pacing.staged is None:
                sent = steps.publish(plan, uploader, entry)
                rollout, outcomes = None, steps.follow(plan, session, sent, deadline)
            else:
                rollout, outcomes = steps.roll_out(
                    plan, session, uploader, shipment, entry, deadline
                )
            outcomes = [
                explain_old_agent(each, session.peers[each.name], release) for each in outcomes
            ]
            tidy_host(session)
    build = summarise(release, name)
    return Deployment(
        **vars(replace(build, notes=(*build.notes, *uploader.notes))),
        devices=tuple(outcomes),
        shipment=shipment,
        uploaded_bytes=uploaded,
        served_later=uploader.served_later,
        min_active=plan.needed,
        rollout=rollout,
        shadow=shadow,
    )


def _rehearse(
    plan: steps.Plan, session: Session, hub: HubClient | None, name: str, version: str
) -> Deployment:
    # Unlike `apply`, a deployment tries again what has failed.
    draft = Draft(session, hub, Orders(read_orders(plan.fleet)), retry=True)
    packed = draft.add(plan, name, version, check=True).packed
    assert packed is not None
    uploader, shipment = packed
    return Deployment(
        **vars(summarise(session.version_store.release(version), name)),
        devices=(),
        shipment=shipment,
        uploaded_bytes=0,
        served_later=uploader.served_later,
        min_active=0,
        rollout=None,
        shadow=plan.shadow,
        plan=draft.finish(),
    )


def _common_target(devices: Sequence[Device]) -> str:
    targets = sorted({device.target for device in devices})
    if len(targets) > 1:
        raise InputError(
            f"The devices have several targets: {', '.join(targets)}. Deploy to one at a "
            "time, with --target."
        )
    return targets[0]
