"""Checks the options of a deployment, from the command line or from a fleet file."""

from collections.abc import Sequence
from pathlib import Path

from host_tools.artifacts.blob_store import uses_fleet_broker
from host_tools.base.paths import PathLike
from host_tools.builder.options import BuildOptions
from host_tools.builder.release.source import refuse_unused
from host_tools.deployment.comparing.verdict import check_max_change
from host_tools.deployment.rollout.pacing import Pacing, check_pacing
from host_tools.fleet.devices import Device
from host_tools.samples.options import READING_OPTIONS, has_samples
from sdk.bundle.archive import open_bundle
from sdk.errors import InputError
from sdk.store.policy import RunPolicy


def check_options(
    policy: RunPolicy,
    *,
    max_change: float | None,
    shadow: bool,
    timeout: float,
    min_active: int | str | None,
    detach: bool,
    canary: int | str | None,
    soak: float | None,
    min_calls: int | None,
    max_failures: int | None,
) -> Pacing:
    """Raise `InputError` unless the options fit together. The keywords are those of `deploy`."""
    pacing = check_pacing(
        timeout,
        min_active,
        detach,
        canary,
        soak=soak,
        min_calls=min_calls,
        max_failures=max_failures,
    )
    policy.check()
    check_max_change(max_change)
    if shadow and canary is not None:
        raise InputError(
            "--shadow answers no app, so --canary has nothing to watch. Give only one. To try a "
            "shadow on a few devices, choose them with --device or --tag."
        )
    return pacing


def check_detaching(devices: Sequence[Device], *, served: bool) -> None:
    if direct := next((device for device in devices if not uses_fleet_broker(device)), None):
        raise InputError(
            f"'{direct.name}' can be reached only while this command runs. Leave out --detach."
        )
    if not served:
        raise InputError(
            "After --detach, nothing would send devices the model. Start `edge hub` on a server, "
            "set a blob store with `edge init --blobs URL`, or leave out --detach."
        )


def target_of_bundle(
    path: Path, target: str | None, options: BuildOptions, files: Sequence[PathLike]
) -> str:
    used = ["name", *(("metric", "cache", *READING_OPTIONS) if has_samples(options) else ())]
    refuse_unused(options, files, used, f"{path} is built already", "Give it to `edge build`.")
    with open_bundle(path) as bundle:
        built_for = bundle.release.target
    if target not in (None, built_for):
        raise InputError(
            f"{path} was built for {built_for}, not {target}. Build it again, or name the devices "
            "with --device."
        )
    return built_for
