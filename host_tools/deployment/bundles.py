"""Builds and signs a version, or imports one from a bundle file."""

import os
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Unpack

from msgspec.structs import replace

from host_tools.artifacts.version_store import VersionStore
from host_tools.base.outputs import BUNDLE, check_output
from host_tools.base.paths import PathLike
from host_tools.builder.options import BuildOptions, check_build_options, input_files
from host_tools.builder.summary import Build, summarise
from host_tools.deployment.replacement import note_bundle_origin, note_origin
from host_tools.fleet.home import Fleet
from host_tools.models.identify import identify
from host_tools.toolbox.sources import make_buildable
from sdk.base.progress import Progress, ignore_progress
from sdk.bundle import BUNDLE_SUFFIX
from sdk.bundle.archive import is_bundle_path, open_bundle, write_bundle
from sdk.bundle.blob import Blob
from sdk.bundle.manifest import Manifest, encode_manifest
from sdk.bundle.seal import Seal
from sdk.errors import BundleError, InputError, TrustError

if TYPE_CHECKING:
    from host_tools.models.identify import Model


@dataclass(frozen=True)
class BuiltBundle(Build):
    path: Path
    size: int


def build(
    model: "Model",
    output: PathLike,
    *,
    target: str = "local",
    progress: Progress = ignore_progress,
    **options: Unpack[BuildOptions],
) -> BuiltBundle:
    """Build and check a model's variants for `target`, and sign them into the bundle `output`.

    Pass the bundle to `deploy` later. The result lists every variant, with the reason for each one
    that was left out.
    """
    path = Path(output)
    if not is_bundle_path(path):
        raise InputError(f"{path} is not a valid name for a bundle. End it in {BUNDLE_SUFFIX}.")
    check_build_options(options, target)
    written = Path(os.path.realpath(path))  # Write through a symlink, so that it stays one.
    check_output(written, BUNDLE, (model, *input_files(options)))
    fleet = Fleet.open()
    with tempfile.TemporaryDirectory(prefix="edgeship-") as folder:
        manifest = _build(model, options, target, Path(folder), progress)
        data, seal = _sealed(fleet, manifest)
        write_bundle(written, data, seal, Path(folder))
    version = Blob.of_bytes(data).sha256
    note_origin(fleet, version, model, named=options.get("name") is not None)
    summary = summarise(manifest, version, manifest.name)
    return BuiltBundle(**vars(summary), path=path, size=path.stat().st_size)


def store_model(
    fleet: Fleet,
    model: "Model",
    options: BuildOptions,
    target: str,
    progress: Progress,
    *,
    allow_unguarded: bool = False,
) -> str:
    """Build a model into the version store, and return its version."""
    version_store = VersionStore(fleet)
    with version_store.staging() as folder:
        manifest = _build(model, options, target, folder, progress)
        if allow_unguarded:
            manifest = _for_agents_without_guard(manifest)
        version = version_store.put(*_sealed(fleet, manifest), folder)
    note_origin(fleet, version, model, named=options.get("name") is not None)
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
        for blob in bundle.manifest.blobs:
            bundle.extract(blob, folder)
        manifest = _for_agents_without_guard(bundle.manifest)
        if allow_unguarded and manifest != bundle.manifest:
            version = version_store.put(*_sealed(fleet, manifest), folder)
        else:
            version = version_store.put(bundle.manifest_bytes, bundle.seal, folder)
    note_bundle_origin(fleet, version, path, built_as=bundle.version)
    return version


def _for_agents_without_guard(manifest: Manifest) -> Manifest:
    """Allow guarded variants to run unguarded. That choice is signed, so the version changes."""
    return replace(manifest, allow_unguarded=any(each.guard for each in manifest.variants))


def _build(
    model: "Model", options: BuildOptions, target: str, folder: Path, progress: Progress
) -> Manifest:
    from host_tools.builder.pipeline import build_files  # Loads onnx, which a bundle does not need.

    with tempfile.TemporaryDirectory(prefix="edgeship-") as scratch:
        found = identify(model, Path(scratch))
        source = make_buildable(found, options, Path(scratch), progress)
        manifest = build_files(source.model, source.options, folder, progress, target=target)
    notes = (*source.notes, *manifest.notes)
    return replace(manifest, name=options.get("name") or found.name, notes=notes)


def _sealed(fleet: Fleet, manifest: Manifest) -> tuple[bytes, Seal]:
    data = encode_manifest(manifest)
    seal = Seal.of(Blob.of_bytes(data).sha256, fleet.id, fleet.deploy_key(), fleet.trust.chain)
    return data, seal
