"""Builds and signs a version, or imports one from a bundle file."""

import os
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, Unpack

from msgspec.structs import replace

from host_tools.artifacts.version_store import VersionStore
from host_tools.base.outputs import BUNDLE, check_output
from host_tools.base.paths import PathLike
from host_tools.builder.options import BuildOptions
from host_tools.builder.release.source import BuildSource, read_source
from host_tools.builder.summary import Build, summarise
from host_tools.deployment.replacement import note_bundle_origin, note_origin
from host_tools.fleet.home import Fleet
from host_tools.models.identify import identify
from host_tools.toolbox.sources import make_buildable
from sdk.base.progress import Progress, ignore_progress, labelled
from sdk.bundle import BUNDLE_SUFFIX
from sdk.bundle.archive import is_bundle_path, open_bundle, write_bundle
from sdk.bundle.blob import Blob
from sdk.bundle.blob_directory import BlobDirectory
from sdk.bundle.manifest import Manifest, encode_manifest
from sdk.bundle.release import ONLY, decode_release, encode_release, full_name
from sdk.bundle.seal import Seal
from sdk.errors import BundleError, EdgeError, InputError, TrustError

if TYPE_CHECKING:
    from host_tools.models.identify import Model


@dataclass(frozen=True)
class BuiltBundle(Build):
    path: Path
    size: int


class _Unsigned(NamedTuple):
    """A release whose files lie in a folder, and that has no version yet."""

    name: str
    target: str
    manifests: Mapping[str, Manifest]
    files: Mapping[str, Blob]

    def for_agents_without_guard(self) -> "_Unsigned":
        """Allow guarded variants to run unguarded. That is signed, so the version changes."""
        manifests = {
            name: replace(each, allow_unguarded=any(variant.guard for variant in each.variants))
            for name, each in self.manifests.items()
        }
        return self._replace(manifests=manifests)

    def sealed(self, fleet: Fleet, folder: Path) -> tuple[bytes, Seal]:
        """Add the manifests to `folder`, and return the version's bytes with their signature."""
        manifests = {name: encode_manifest(each) for name, each in self.manifests.items()}
        for each in manifests.values():
            BlobDirectory(folder).write(each)
        data = encode_release(self.name, self.target, manifests, self.files)
        version = Blob.of_bytes(data).sha256
        return data, Seal.of(version, fleet.id, fleet.deploy_key(), fleet.trust.chain)


def build(
    model: "Model",
    output: PathLike,
    *,
    target: str = "local",
    files: Sequence[PathLike] = (),
    progress: Progress = ignore_progress,
    **options: Unpack[BuildOptions],
) -> BuiltBundle:
    """Build and check a model's variants for `target`, and sign them into the bundle `output`.

    `model` may be a release, as a folder with an edge.toml. `files` are a single model's side
    files. Pass the bundle to `deploy` later. The result lists every variant, with the reason for
    each one that was left out.
    """
    path = Path(output)
    if not is_bundle_path(path):
        raise InputError(f"{path} is not a valid name for a bundle. End it in {BUNDLE_SUFFIX}.")
    source = read_source(model, options, files, target)
    written = Path(os.path.realpath(path))  # Write through a symlink, so that it stays one.
    check_output(written, BUNDLE, source.inputs)
    fleet = Fleet.open()
    with tempfile.TemporaryDirectory(prefix="edgeship-") as folder:
        data, seal = _build(source, target, Path(folder), progress).sealed(fleet, Path(folder))
        write_bundle(written, data, seal, Path(folder))
        release = decode_release(data, BlobDirectory(Path(folder)).read)
    note_origin(fleet, release.version, source.origin, named=source.name is not None)
    summary = summarise(release, release.name)
    return BuiltBundle(**vars(summary), path=path, size=path.stat().st_size)


def store_source(
    fleet: Fleet,
    source: BuildSource,
    target: str,
    progress: Progress,
    *,
    allow_unguarded: bool = False,
) -> str:
    """Build a release into the version store, and return its version."""
    version_store = VersionStore(fleet)
    with version_store.staging() as folder:
        built = _build(source, target, folder, progress)
        if allow_unguarded:
            built = built.for_agents_without_guard()
        version = version_store.put(*built.sealed(fleet, folder), folder)
    note_origin(fleet, version, source.origin, named=source.name is not None)
    return version


def store_bundle(fleet: Fleet, path: Path, *, allow_unguarded: bool = False) -> str:
    version_store = VersionStore(fleet)
    with open_bundle(path) as bundle, version_store.staging() as folder:
        try:
            bundle.seal.verify(bundle.version, fleet.id, fleet.trust.deploy_keys)
        except TrustError as cause:
            raise BundleError(
                f"{path} is signed by key {bundle.signer}, which this fleet does not trust. "
                "Build it again here, from its model."
            ) from cause
        release = bundle.release
        for blob in release.contents:
            bundle.extract(blob, folder)
        manifests = {name: each.manifest for name, each in release.members.items()}
        built = _Unsigned(release.name, release.target, manifests, release.files)
        if allow_unguarded and (unguarded := built.for_agents_without_guard()) != built:
            version = version_store.put(*unguarded.sealed(fleet, folder), folder)
        else:
            version = version_store.put(bundle.manifest_bytes, bundle.seal, folder)
    note_bundle_origin(fleet, version, path, built_as=bundle.version)
    return version


def _build(source: BuildSource, target: str, folder: Path, progress: Progress) -> _Unsigned:
    """Build each member. The cache of steps spares the work on one that has not changed."""
    files, manifests = source.stage_files(folder), {}
    for member, (model, options) in source.members.items():
        try:
            manifests[member] = _build_model(
                model, options, target, folder, labelled(progress, member)
            )
        except EdgeError as error:
            if source.name and member:
                error.args = (f"{full_name(source.name, member)}: {error}",)
            raise
    return _Unsigned(source.name or manifests[ONLY].name, target, manifests, files)


def _build_model(
    model: "Model", options: BuildOptions, target: str, folder: Path, progress: Progress
) -> Manifest:
    from host_tools.builder.pipeline import build_files  # Loads onnx, which a bundle does not need.

    with tempfile.TemporaryDirectory(prefix="edgeship-") as scratch:
        found = identify(model, Path(scratch))
        source = make_buildable(found, options, Path(scratch), progress)
        manifest = build_files(source.model, source.options, folder, progress, target=target)
    notes = (*source.notes, *manifest.notes)
    return replace(manifest, name=options.get("name") or found.name, notes=notes)
