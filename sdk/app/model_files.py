"""Loads a model from a file, with no deployment and so no race."""

from __future__ import annotations

import atexit
import hashlib
import os
import shutil
import tempfile
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Callable

from msgspec.structs import replace

from sdk.app.loaded import LoadedVersion, open_here
from sdk.app.releases import LoadedRelease
from sdk.base.files import sha256_of_file
from sdk.bundle.archive import Bundle, open_bundle
from sdk.bundle.manifest import Manifest
from sdk.bundle.release import ONLY, full_name
from sdk.errors import EdgeError, InferenceError, InputError, UnavailableError
from sdk.guard.runner import GuardedRunner
from sdk.hardware.cpus import allowed_cpus
from sdk.interface import Interface
from sdk.processing.layouts.metadata import own_class_names, own_preparation
from sdk.runtimes.backends import backends_for
from sdk.runtimes.model_formats import BUNDLE, FORMATS, format_by_suffix
from sdk.runtimes.runner import RunnerConfig
from sdk.store.reader import Store
from sdk.store.side_files import SideFiles

_NOT_RUN = {
    ".pt2": "a .pt2 program. Run: edge convert FILE --to onnx -o OUT.onnx",
    ".ort": "in ONNX Runtime's own ORT format. Give the .onnx file that it was made from.",
}


def load_release(path: Path) -> LoadedRelease:
    """Open a bundle, or a model file as a release of one."""
    whole = path.absolute()

    def reload() -> LoadedRelease:
        if (again := load_release(whole)).version != version:
            raise EdgeError(f"{whole} has changed since the parent loaded it. Load it again.")
        return again

    if format_by_suffix(path) == BUNDLE:
        release = _load_bundle(path, reload)
    else:
        only = load_file(path)
        release = LoadedRelease(
            only.name, only.version, {ONLY: only}, SideFiles(only.name, {}), reload
        )
    version = release.version
    return release


def load_file(path: Path) -> LoadedVersion:
    runner_config = config_for_file(path)
    try:
        runner = open_here(runner_config)
    except InferenceError as cause:
        is_pair = _weights_of(path) is not None
        advice = "Copy both files again." if is_pair else "Check the file with `edge inspect`."
        raise InputError(f"{path}: {cause} {advice}") from cause
    interface = Interface(runner.inputs, runner.outputs, None, own_class_names(runner.metadata))
    return LoadedVersion(
        name=path.name,
        version=version_of_file(path),
        variant=None,
        config=runner_config,
        runner=runner,
        interface=replace(interface, preparation=own_preparation(interface, runner.metadata)),
        metadata=runner.metadata,
    )


def config_for_file(path: Path) -> RunnerConfig:
    if advice := _NOT_RUN.get(path.suffix.lower()):
        raise InputError(f"{path} is {advice}")
    found = format_by_suffix(path)
    if found is None or found.backend is None:
        usual = ", ".join(sorted(each.suffixes[0] for each in FORMATS))
        raise InputError(f"{path} is not a model file. Give one of: {usual}.")
    for file in filter(None, (path, found.weights_beside(path))):
        if not file.is_file():
            raise InputError(f"There is no file {file}. Check the path.")
    if path.stat().st_size == 0:
        raise InputError(f"{path} is empty. Export or copy it again.")
    return found.runner_config(path, allowed_cpus())


def version_of_file(path: Path) -> str:
    """The file's hash. For a format of two files, it is the hash of both of theirs."""
    weights = _weights_of(path)
    if weights is None:
        return sha256_of_file(path)
    return hashlib.sha256((sha256_of_file(path) + sha256_of_file(weights)).encode()).hexdigest()


def _weights_of(path: Path) -> Path | None:
    found = format_by_suffix(path)
    return found.weights_beside(path) if found else None


def _load_bundle(path: Path, reload: Callable[[], LoadedRelease]) -> LoadedRelease:
    with open_bundle(path) as bundle, ExitStack() as cleanup:
        release = bundle.release
        store = Store(Path(tempfile.mkdtemp(prefix="edgeship-")))
        remove = partial(_remove, store.root, os.getpid())
        atexit.register(remove)
        cleanup.callback(atexit.unregister, remove)
        cleanup.callback(remove)
        store.blobs.folder.mkdir()
        for name, blob in release.files.items():
            copy = store.file_path(name, blob)
            copy.parent.mkdir(parents=True, exist_ok=True)
            bundle.extract(blob, store.blobs.folder).replace(copy)
            copy.chmod(0o444)
        members = {
            name: _load_member(bundle, store, each.manifest, full_name(release.name, name), path)
            for name, each in release.members.items()
        }
        files = SideFiles.of(store, release.name, release.files)
        cleanups = [cleanup.pop_all().close]
        return LoadedRelease(release.name, release.version, members, files, reload, cleanups)


def _load_member(
    bundle: Bundle, store: Store, manifest: Manifest, name: str, path: Path
) -> LoadedVersion:
    """Load the most exact variant that runs here."""
    faults = []
    for variant in sorted(manifest.variants, key=lambda variant: -variant.accuracy.snr_db):
        backend = next(iter(backends_for(variant.name)), None)
        if backend is None:
            faults.append(f"{variant.name}: this edgeship has no runtime for it.")
            continue
        if reason := backend.why_inexact(manifest.wide_integers):
            faults.append(f"{variant.name} on {backend.runtime}: {reason}.")
            continue
        for each in (variant, *manifest.fallbacks_of(variant)):
            for blob in each.blobs:
                bundle.extract(blob, store.blobs.folder)
        runner_config = store.runner_config(
            manifest, variant.name, backend.runtime, backend.provider, allowed_cpus(), {}
        )
        try:
            runner = open_here(replace(runner_config, may_compile=True))
        except UnavailableError as error:
            faults.append(f"{variant.name}: {error}")
            continue
        if variant.guard is not None:
            configs = (
                store.runner_config(
                    manifest, each.variant, each.runtime, "cpu", runner_config.threads, {}
                )
                for each in variant.guard.fallbacks
            )
            loaders = [partial(open_here, config) for config in configs]
            runner = GuardedRunner(runner, variant.guard, loaders)
        return LoadedVersion(
            name=name,
            version=bundle.version,
            variant=variant.name,
            config=runner_config,
            runner=runner,
            interface=manifest.interface,
            metadata=manifest.metadata,
            fallback=" ".join(faults) or None,
        )
    where = f"{name} in {path}" if len(bundle.release.members) > 1 else path
    raise UnavailableError(f"No variant of {where} runs here. {' '.join(faults)}")


def _remove(folder: Path, owner: int) -> None:
    if os.getpid() == owner:  # A forked child may end before the parent has loaded its fallback.
        shutil.rmtree(folder, ignore_errors=True)
