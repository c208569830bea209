"""Decides what happens when a version uses a feature that a device's agent lacks. No I/O.

An old agent skips guarded variants by itself: see `sdk/bundle/manifest.py`. The host tells the user
so, and refuses to deploy where more than speed would be lost.
"""

from collections.abc import Iterable
from dataclasses import replace as changed

from msgspec.structs import replace

from host_tools.connection.session.peer import Peer
from host_tools.deployment.delivery import DeviceOutcome
from sdk.bundle.manifest import REPLAY_FILES, Manifest, Variant, unmarked
from sdk.bundle.release import Release
from sdk.errors import InputError
from sdk.protocol.features import GUARD, HELD_NOISE, RELEASES, SHADOWS, WIDE_INTEGERS, features_used
from sdk.protocol.messages import Report
from sdk.runtimes.backends import BACKENDS, Backend

_NAMED_DEVICES = 5


def refuse_old_agents(
    peers: Iterable[Peer], release: Release, require: str | None, *, shadow: bool = False
) -> None:
    """Raise if any agent is too old for this version. A device that never reported passes."""
    names: dict[str, list[str]] = {}
    for peer in peers:
        if peer.report and (why := _obstacle(peer.report, release, require, shadow)):
            names.setdefault(why, []).append(peer.device.name)
    if names:
        raise InputError(" ".join(_refusal(devices, why) for why, devices in names.items()))


def is_trying_runtimes(peer: Peer, release: Release) -> bool:
    """Whether an old agent is still probing its runtimes, which decide what it may be given."""
    report = peer.report
    if not (peer.online and report) or report.capabilities:
        return False
    return any(_lacking(report, each.manifest) for each in release.members.values())


def explain_old_agent(outcome: DeviceOutcome, peer: Peer, release: Release) -> DeviceOutcome:
    """Add a note on what an agent without a guard does, and show variants by their plain names."""
    if release.manifests:  # Only an agent that has the guard installs it.
        return outcome
    manifest = release.member().manifest
    variants = tuple(each for each in outcome.candidates if each.variant != REPLAY_FILES)
    outcome = changed(outcome, candidates=variants)
    if peer.report is None or GUARD not in _lacking(peer.report, manifest):
        return outcome
    guarded = _names(each for each in manifest.variants if each.guard)
    meanwhile = (
        f"It may run {guarded} UNGUARDED, with wrong answers outside the checked range,"
        if manifest.allow_unguarded
        else f"It has no guard, so it runs float and not {guarded}"
    )
    fallbacks = {each.name for each in manifest.fallbacks}
    candidates = tuple(
        replace(each, variant=unmarked(each.variant))
        for each in outcome.candidates
        if each.runtime or each.variant not in fallbacks
    )
    note = f"{meanwhile} until you upgrade it with `edge device add`."
    return changed(outcome, candidates=candidates, old_agent=note)


def _refusal(names: list[str], why: str) -> str:
    shown = ", ".join(f"'{name}'" for name in names[:_NAMED_DEVICES])
    if more := len(names[_NAMED_DEVICES:]):
        shown += f" and {more} more"
    upgrade = f"it with `edge device add {names[0]}`"
    if len(names) > 1:
        upgrade = "each with `edge device add NAME`"
    return f"The agent of {shown} is too old, so nothing was sent. Upgrade {upgrade}. {why}"


def _obstacle(report: Report, release: Release, require: str | None, shadow: bool) -> str | None:
    if shadow and SHADOWS not in report.features:
        return "It cannot run a shadow."
    if release.manifests and RELEASES not in report.features:
        return "It cannot install a release of several models, or side files."
    found = (_member_obstacle(report, each.manifest, require) for each in release.members.values())
    return next(filter(None, found), None)


def _member_obstacle(report: Report, manifest: Manifest, require: str | None) -> str | None:
    lacking = _lacking(report, manifest)
    if HELD_NOISE in lacking:
        return "It cannot check a model that draws random numbers."
    if WIDE_INTEGERS in lacking and (backend_name := _int32_backend(report, manifest, require)):
        return f"It may try {backend_name}, which cuts this model's 64-bit integers to 32."
    if GUARD not in lacking or manifest.allow_unguarded:
        return None
    loss = _loss_without_guard(report, manifest, require)
    return loss and (
        f"It has no guard, {loss}. To accept wrong answers outside the checked range until then, "
        "add --allow-unguarded."
    )


def _lacking(report: Report, manifest: Manifest) -> set[str]:
    return set(features_used(manifest)) - set(report.features)


def _loss_without_guard(report: Report, manifest: Manifest, require: str | None) -> str | None:
    guarded = [each for each in manifest.variants if each.guard]
    others = [each for each in manifest.variants if not each.guard]
    if not others:
        return f"which {_names(guarded)} cannot do without"
    left = {backend.provider for backend in _backends(others)}
    for backend in _backends(guarded):
        is_expected = backend.provider in manifest.accelerators and _may_have(report, backend)
        if backend.provider not in left and (is_expected or backend.provider == require):
            names = _names(each for each in guarded if each.name in backend.variants)
            return f"so it cannot run {names}, and nothing else runs on {backend.provider}"
    return None


def _int32_backend(report: Report, manifest: Manifest, require: str | None) -> str | None:
    raced = (each for each in manifest.variants if manifest.allow_unguarded or not each.guard)
    for backend in _backends([*raced, *manifest.fallbacks]):
        tried = _may_have(report, backend) and require in (None, backend.provider)
        if tried and not backend.int64:
            return backend.runtime if backend.provider == "cpu" else backend.provider
    # An old agent may have backends that this edgeship has dropped, such as Core ML.
    known = {(each.runtime, each.provider) for each in BACKENDS}
    dropped = (each for each in report.capabilities if (each.runtime, each.provider) not in known)
    return next((each.provider for each in dropped if require in (None, each.provider)), None)


def _may_have(report: Report, backend: Backend) -> bool:
    """Whether the device has the backend, or may have it because it lists no runtime yet."""
    found = {(each.runtime, each.provider) for each in report.capabilities}
    return not found or (backend.runtime, backend.provider) in found


def _backends(variants: Iterable[Variant]) -> list[Backend]:
    names = {each.name for each in variants}
    return [each for each in BACKENDS if names.intersection(each.variants)]


def _names(variants: Iterable[Variant]) -> str:
    return " or ".join(each.name for each in variants)
