"""`deploy`: build a model, send it to devices, and learn what each made of it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Unpack

from host_tools.builder.options import BuildOptions
from host_tools.fleet.bundles import (
    Build,
    BuildKeywords,
    build_options,
    shelve_bundle,
    shelve_model,
    summarise,
)
from host_tools.fleet.delivery import DEFAULT_TIMEOUT, DeviceOutcome, check_timeout, deliver
from host_tools.fleet.devices import Device, all_devices
from host_tools.fleet.home import Fleet
from host_tools.fleet.routes import connect
from host_tools.fleet.selection import Confirm, confirm_many, select_devices
from host_tools.fleet.session import Session
from sdk.bundle.archive import is_bundle_path, open_bundle
from sdk.bundle.manifest import Blob
from sdk.children import Progress, ignore_progress
from sdk.errors import InputError
from sdk.places import LOCAL_DEVICE
from sdk.protocol.messages import Entry
from sdk.runtimes import ACCELERATORS

if TYPE_CHECKING:
    from host_tools.graph.loading import ModelSource

_DEFAULT_DROP = ("max_drop", BuildOptions.max_drop)


@dataclass(frozen=True)
class Deployment(Build):
    devices: tuple[DeviceOutcome, ...]

    @property
    def succeeded(self) -> bool:
        return all(device.state == "active" for device in self.devices)


def deploy(
    model: "ModelSource",
    *,
    target: str | None = None,
    devices: Sequence[str] = (),
    tags: Mapping[str, str] | None = None,
    require: str | None = None,
    allow_interface_change: bool = False,
    max_latency_ms: float | None = None,
    max_threads: int | None = None,
    timeout: float = DEFAULT_TIMEOUT,
    confirm: Confirm | bool = False,
    progress: Progress = ignore_progress,
    **options: Unpack[BuildKeywords],
) -> Deployment:
    """Put a model or a `.edge` bundle on devices, each of which keeps its fastest right variant.

    A device's refusal is no error: it is that device's `state` and `reason`. To deploy to several
    devices that `devices` does not name, `confirm` must be true, or a function that says yes.
    """
    check_timeout(timeout)
    if max_latency_ms is not None and not 0 < max_latency_ms < float("inf"):
        raise InputError(f"--max-latency is {max_latency_ms:g}. Give milliseconds, above 0.")
    if max_threads is not None and max_threads < 1:
        raise InputError(f"--max-threads is {max_threads}. Give 1 or more.")
    if require is not None and require not in ACCELERATORS:
        raise InputError(f"--require is {require!r}. Give one of: {', '.join(ACCELERATORS)}.")
    bundle = Path(str(model)) if is_bundle_path(model) else None
    if bundle is not None:
        target = _target_of_bundle(bundle, target, options)
    elif not (target or devices or tags):
        target = LOCAL_DEVICE
    fleet = Fleet.open()
    chosen = select_devices(fleet, devices, target, tags or {})
    wanted = build_options(target or _common_target(chosen), options)
    confirm_many("Deploy to", chosen, bool(devices) or confirm)

    if bundle is not None:
        version = shelve_bundle(fleet, bundle)
    else:
        version = shelve_model(fleet, model, wanted, progress)
    with connect(fleet, chosen, progress) as session:
        manifest = session.shelf.manifest(version)
        name = wanted.name or manifest.name
        _refuse_twin_name(session, name)
        catalogs = catalogs_for(session, name, dict.fromkeys(session.peers, version), progress)
        entries = {
            device: Entry(
                name,
                0,
                version,
                catalog,
                require,
                allow_interface_change,
                max_latency_ms,
                max_threads,
            )
            for device, catalog in catalogs.items()
        }
        outcomes = deliver(session, entries, timeout, progress)
        session.shelf.prune({version, *_versions_in_use(session)})
    return Deployment(**vars(summarise(manifest, version, name)), devices=tuple(outcomes))


def catalogs_for(
    session: Session, model: str, versions: Mapping[str, str], progress: Progress
) -> dict[str, Blob | None]:
    """For each device, the catalog of its version with deltas against what it runs now."""
    packed: dict[tuple[str, str | None], Blob] = {}
    catalogs: dict[str, Blob | None] = {}
    for device, version in versions.items():
        report = session.peers[device].model(model)
        base = report.active.version if report and report.active else None
        if (version, base) not in packed and session.shelf.has(version):
            packed[version, base] = session.shelf.catalog(version, base, progress)
        catalogs[device] = packed.get((version, base))
    return catalogs


def _target_of_bundle(path: Path, target: str | None, options: BuildKeywords) -> str:
    for option, value in options.items():
        unset = value is None or (isinstance(value, (list, tuple, dict)) and not value)
        if not (unset or option == "name" or (option, value) == _DEFAULT_DROP):
            raise InputError(
                f"{path} is built already, so `{option}` would be ignored. Give it to `edge build`."
            )
    with open_bundle(path) as bundle:
        built_for = bundle.manifest.target
    if target not in (None, built_for):
        raise InputError(
            f"{path} was built for {built_for}, not {target}. Build it again, or name the devices "
            "with --device."
        )
    return built_for


def _refuse_twin_name(session: Session, name: str) -> None:
    """Some file systems ignore case, and there the two would share one pointer."""
    for peer in session.peers.values():
        for other, known in peer.entries.items():
            if other != name and other.lower() == name.lower() and known.entry.version:
                raise InputError(
                    f"'{peer.device.name}' has a model '{other}', which differs from '{name}' only "
                    f"in case. Use --name {other}, or another name."
                )


def _common_target(devices: Sequence[Device]) -> str:
    targets = sorted({device.target for device in devices})
    if len(targets) > 1:
        raise InputError(
            f"The devices are of several kinds: {', '.join(targets)}. Deploy to one kind at a "
            "time, with --target."
        )
    return targets[0]


def _versions_in_use(session: Session) -> set[str]:
    known = (each for peer in session.peers.values() for each in peer.entries.values())
    versions = {each.entry.version for each in known if each.entry.version}
    for device in all_devices(session.fleet):
        last = session.history.last_report(device)
        for model in last.report.models.values() if last else ():
            versions.update(each.version for each in (model.active, model.previous) if each)
    return versions
