"""Compares each changed model of a release with each version that devices run."""

import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec

from host_tools.base.worker import BuildWorker
from host_tools.builder.options import BuildOptions
from host_tools.builder.release.release_file import is_release_path, read_release_file
from host_tools.connection.hub.client import HubClient
from host_tools.connection.session.session import Session
from host_tools.deployment.comparing.running import (
    HeldVersion,
    RunningVersion,
    open_version,
    stored_version,
)
from host_tools.deployment.comparing.verdict import VersionComparison, reason_to_stop
from host_tools.samples.options import has_samples
from sdk.base.progress import Progress
from sdk.bundle.archive import open_bundle
from sdk.bundle.manifest import Manifest, short
from sdk.bundle.release import find_member, full_name
from sdk.errors import EdgeError, InputError
from sdk.limits import MAX_COMPARED_VERSIONS

if TYPE_CHECKING:
    from host_tools.deployment.comparing.answers import Answered

_NO_SAMPLES = "there are no samples. To compare the answers, add --samples."
_NO_MEMBER_SAMPLES = "this model has no samples. Give it some in edge.toml."
_NO_RELEASE_SAMPLES = "its models have no samples. For a bundle, add --samples edge.toml."
_TOO_MANY = f"only the {MAX_COMPARED_VERSIONS} most widespread versions are compared."
_GOES_BACK = "This returns to the previous version, so no limit applies."


def compare_with_running(
    session: Session,
    hub: HubClient | None,
    name: str,
    version: str,
    versions: Sequence[RunningVersion],
    options: Mapping[str, BuildOptions],
    max_change: float | None,
    progress: Progress,
) -> tuple[VersionComparison, ...]:
    """Return the comparisons, each with any reason to stop. `options` are those of each member.

    With `ANY_CHANGE` as `max_change`, the figures are the same and none stops.
    """
    if not versions:
        return ()
    with session.version_store.staging() as scratch, BuildWorker() as worker:
        new = stored_version(session.version_store, version)
        comparer = _Comparer(session, hub, name, new, options, worker, scratch, progress)
        found = []
        for place, running in enumerate(versions):
            for each in comparer.compare(running, _TOO_MANY * (place >= MAX_COMPARED_VERSIONS)):
                stop = reason_to_stop(each, max_change)
                if stop and running.is_rollback:
                    found.append(replace(each, notes=(*each.notes, _GOES_BACK)))
                else:
                    found.append(replace(each, stop=stop))
    return tuple(found)


def bundle_options(path: Path, options: BuildOptions) -> dict[str, BuildOptions]:
    """Return the options of each member of a bundle, and refuse samples that it cannot take."""
    if not has_samples(options):
        return {}
    from host_tools.deployment.comparing.answers import SampleRunner

    with open_bundle(path) as bundle:
        members = bundle.release.members
    samples = options.get("samples")
    if is_release_path(samples):
        written = read_release_file(str(samples))
        found = {name: each.options for name, each in written.members.items() if name in members}
        if not found:
            raise InputError(f"{written.path} has none of the models in {path}. Give its own.")
    elif len(members) > 1:
        raise InputError(
            f"{path} holds {len(members)} models, and --samples can be for only one. To compare "
            "each with the running version, give their edge.toml as --samples."
        )
    else:
        found = dict.fromkeys(members, options)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        for name, own in found.items():
            if has_samples(own):
                SampleRunner(own, BuildWorker(), Path(scratch)).read(members[name].manifest)
    return found


class _Comparer:
    def __init__(
        self,
        session: Session,
        hub: HubClient | None,
        name: str,
        new: HeldVersion,
        options: Mapping[str, BuildOptions],
        worker: BuildWorker,
        scratch: Path,
        progress: Progress,
    ) -> None:
        self._session, self._hub, self._name, self._new = session, hub, name, new
        self._worker, self._scratch, self._progress = worker, scratch, progress
        self._options = {member: own for member, own in options.items() if has_samples(own)}
        self._answered: dict[str, Answered] = {}

    def compare(self, running: RunningVersion, skipped: str) -> Iterator[VersionComparison]:
        started, members = time.monotonic(), self._new.release.members
        whole = VersionComparison(
            model=self._name, running=short(running.version), devices=running.devices
        )
        try:
            old = self._open(running, skipped)
        except EdgeError as error:
            yield replace(whole, not_compared=str(error))
            return
        for member, (_, blob) in members.items():
            before = find_member(old.release.members, member)
            if before is None and len(members) == len(old.release.members) == 1:
                (before,) = old.release.members.values()
            if before is None or before.blob == blob:
                continue
            found = replace(whole, model=full_name(self._name, member))
            found = self._compare_member(found, member, before.manifest, old)
            yield replace(found, seconds=round(time.monotonic() - started, 2))
            started = time.monotonic()

    def _open(self, running: RunningVersion, skipped: str) -> HeldVersion:
        if not self._options:
            is_single = len(self._new.release.members) == 1
            raise EdgeError(_NO_SAMPLES if is_single else _NO_RELEASE_SAMPLES)
        if skipped:
            raise EdgeError(skipped)
        folder = Path(tempfile.mkdtemp(dir=self._scratch))
        return open_version(self._session, self._hub, running, folder, self._progress)

    def _compare_member(
        self, found: VersionComparison, member: str, before: Manifest, old: HeldVersion
    ) -> VersionComparison:
        if (options := self._options.get(member)) is None:
            return replace(found, not_compared=_NO_MEMBER_SAMPLES)
        # These load onnx, which a bundle without samples does not need.
        from host_tools.deployment.comparing.answers import SampleRunner
        from host_tools.deployment.comparing.figures import with_figures

        self._progress(f"comparing the answers of '{found.model}' with those of {found.running}")
        runner = SampleRunner(options, self._worker, self._scratch)
        manifest = self._new.release.members[member].manifest
        try:
            if member not in self._answered:
                given = (manifest, self._new.file, runner.read(manifest), "the new version")
                self._answered[member] = runner.answer(*given)
            new, before = self._answered[member], _with_state_of(manifest, before)
            answered = runner.answer(
                before, old.file, runner.read_like(before, new), "that version"
            )
            return with_figures(found, answered, new, options)
        except EdgeError as error:
            return replace(found, not_compared=str(error))


def _with_state_of(new: Manifest, old: Manifest) -> Manifest:
    """Run the same tensors in the same way, although only one version may record them as state."""
    ours, theirs = old.interface, new.interface
    if (ours.inputs, ours.outputs) != (theirs.inputs, theirs.outputs):
        return old
    return msgspec.structs.replace(old, interface=msgspec.structs.replace(ours, state=theirs.state))
