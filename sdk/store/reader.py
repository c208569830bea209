"""Reads a device's store. It needs neither the agent nor the network, and writes nothing.

models/NAME.json        the pointer: the active version, and the one before
models/NAME.spare       a copy, for when the pointer is damaged
shadows/                the same two files for each shadow, where no app looks
versions/VERSION.json   releases and manifests; a shared lock on one keeps its files from clean-up
blobs/SHA256            model files, golden tensors and side files
files/SHA256/NAME       a read-only copy of a side file, for apps
cache/SHA256/           what a runtime compiled from that file
partial/VERSION/        downloads under way
agent/                  the agent's ledger, demotions, log and lock
agent/removals/         the finished removals that have left the ledger
run/                    the running agent's socket, and spooled metrics; for its group only
"""

from __future__ import annotations

import shutil
from contextlib import suppress
from pathlib import Path
from typing import IO, Callable, Dict, Optional, Tuple

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from sdk.base.formats import check_digest, decode_versioned, is_name, is_shadow, is_too_new
from sdk.base.locks import try_lock
from sdk.base.paths import store_folders
from sdk.base.states import Health
from sdk.base.text import suggest
from sdk.bundle.blob import Blob
from sdk.bundle.blob_directory import BlobDirectory
from sdk.bundle.compatibility import breaking_release_changes
from sdk.bundle.manifest import Manifest, decode_manifest, short
from sdk.bundle.release import ONLY, Release, decode_release, find_member
from sdk.errors import BundleError, ModelNotFoundError
from sdk.hardware.cpus import allowed_cpus
from sdk.runtimes.backends import find_backend
from sdk.runtimes.runner import RunnerConfig
from sdk.store.policy import RacePolicy, with_fields_of
from sdk.store.race_results import Race

# A pointer has format 2 only while its active version has several members.
STORE_FORMAT = 2

ExampleShapes = Dict[str, Tuple[Tuple[int, ...], ...]]


@with_fields_of(RacePolicy)
class InstalledVersion(Struct, frozen=True):
    """A version that has passed its race on this device: a release, or one of its members.

    A release with a document has no race of its own, so reach the races through `each_member`.
    """

    version: str
    race: Race
    example_shapes: ExampleShapes = {}
    # Hash of the runtimes that the race had. When they change, it is run again.
    runtimes: str = ""
    require: Optional[str] = None
    # Where to fetch files again that are damaged, or that a new runtime could use.
    catalog: Optional[Blob] = None
    max_threads: Optional[int] = None
    # Set only in the file. An sdk without guards reads `race`, which then has only float variants.
    guarded_race: Optional[Race] = None
    # Empty if the version is a single manifest, which is then its own only member.
    members: Dict[str, InstalledVersion] = {}
    # Set only in the file, for a release of one. An sdk without releases reads the fields above,
    # which then describe the member.
    release: Optional[InstalledVersion] = None

    def __post_init__(self) -> None:
        check_digest(self.version)

    def each_member(self) -> Dict[str, InstalledVersion]:
        return self.members or {ONLY: self}

    def with_members(
        self, change: Callable[[InstalledVersion], InstalledVersion]
    ) -> InstalledVersion:
        """Return a copy in which `change` has been applied to each member."""
        if not self.members:
            return change(self)
        return replace(self, members={name: change(each) for name, each in self.members.items()})


class Pointer(Struct, frozen=True, kw_only=True):
    format: int = 1
    active: InstalledVersion
    previous: Optional[InstalledVersion] = None
    # Whether an app written for the active version also works on the previous one.
    previous_fits: bool = False
    # The `Health` of the active version.
    health: str = Health.PROBATION
    previous_health: str = Health.PROBATION
    # The last version that proved healthy, while neither of the two newer ones has.
    last_healthy: Optional[InstalledVersion] = None

    @property
    def installed(self) -> Tuple[InstalledVersion, ...]:
        return tuple(filter(None, (self.active, self.previous, self.last_healthy)))


class Store:
    def __init__(self, root: Path) -> None:
        self.root = root
        self.models = root / "models"
        self.shadows = root / "shadows"
        self.versions = root / "versions"
        self.blobs = BlobDirectory(root / "blobs")
        self.files = root / "files"
        self.cache = root / "cache"
        self.partial = root / "partial"
        self.agent = root / "agent"
        # Held by the one agent that may write here.
        self.lock = self.agent / "lock"
        self.removals = self.agent / "removals"
        self.socket = root / "run" / "agent.sock"

    def free_bytes(self) -> int | None:
        """Return the free space on the store's disk, or None while the store is missing."""
        try:
            return shutil.disk_usage(self.root).free
        except OSError:
            return None

    def names(self) -> list[str]:
        return sorted(path.stem for path in self.models.glob("*.json"))

    def shadow_names(self) -> list[str]:
        return sorted(path.stem for path in self.shadows.glob("*.json") if is_shadow(path.stem))

    def pointer_names(self) -> list[str]:
        return [*self.names(), *self.shadow_names()]

    def pointer_path(self, name: str) -> Path:
        return (self.shadows if is_shadow(name) else self.models) / f"{name}.json"

    def spare_path(self, name: str) -> Path:
        return self.pointer_path(name).with_suffix(".spare")

    def manifest_path(self, version: str) -> Path:
        return self.versions / f"{version}.json"

    def file_path(self, name: str, blob: Blob) -> Path:
        return self.files / blob.sha256 / name

    def pointer(self, name: str) -> Pointer | None:
        try:
            return read_pointer(self.pointer_path(name))
        except FileNotFoundError:
            return None
        except BundleError as damage:
            if not is_too_new(damage):
                with suppress(BundleError, FileNotFoundError):
                    return read_pointer(self.spare_path(name))
            raise

    def refuse_if_newer(self) -> None:
        """Raise if a pointer has a newer format, which a writer would overwrite as damaged."""
        for name in self.pointer_names():
            try:
                self.pointer(name)
            except BundleError as error:
                if is_too_new(error):
                    raise

    def release(self, version: str) -> Release:
        return decode_release(self.version_bytes(version), lambda it: self.version_bytes(it.sha256))

    def manifest(self, version: str) -> Manifest:
        """Return the manifest of a member's version."""
        return decode_manifest(self.version_bytes(version))

    def version_bytes(self, version: str) -> bytes:
        try:
            data = read_stored(self.manifest_path(version))
        except FileNotFoundError:
            data = b""
        if Blob.of_bytes(data).sha256 != version:
            raise BundleError(f"The stored manifest of {short(version)} is damaged or missing.")
        return data

    def rollback_target(self, pointer: Pointer) -> InstalledVersion | None:
        """Return the previous version, unless the interface was changed on purpose since."""
        if pointer.previous is None or pointer.previous_fits:
            return pointer.previous
        try:
            new, old = (self.release(each.version) for each in pointer.installed[:2])
        except BundleError:
            return None
        return None if breaking_release_changes(old, new) else pointer.previous

    def hold(self, version: str) -> IO[bytes]:
        """Keep a version from being deleted until the returned file is closed."""
        file = self.manifest_path(version).open("rb")
        if not try_lock(file, shared=True):
            file.close()
            raise BundleError(f"Version {short(version)} is being deleted.")
        return file

    def runner_config(
        self,
        manifest: Manifest,
        variant_name: str,
        runtime: str,
        provider: str,
        threads: int,
        example_shapes: ExampleShapes,
    ) -> RunnerConfig:
        """How an app runs a variant that lies in this store."""
        variant = manifest.variant(variant_name)
        return RunnerConfig(
            path=str(self.blobs.path(variant.file)),
            runtime=runtime,
            provider=provider,
            threads=min(threads, allowed_cpus()),
            precision=find_backend(runtime, provider).precision_for(variant),
            inputs=manifest.interface.inputs,
            outputs=manifest.interface.outputs,
            input_bindings=variant.input_bindings,
            output_bindings=variant.output_bindings,
            example_shapes=example_shapes,
            cache=str(self.cache / variant.file.sha256),
            may_compile=False,
        )


def read_stored(path: Path) -> bytes:
    """Read a file. A read error counts as damage, which is how a worn card often fails."""
    try:
        return path.read_bytes()
    except (FileNotFoundError, PermissionError):
        raise
    except OSError as cause:
        raise BundleError(f"{path} is damaged: {cause.strerror}.") from cause


def read_pointer(path: Path) -> Pointer:
    def guarded(member: InstalledVersion) -> InstalledVersion:
        return replace(member, race=member.guarded_race or member.race, guarded_race=None)

    stored = decode_versioned(read_stored(path), Pointer, STORE_FORMAT, str(path), BundleError)
    return with_each(stored, lambda each: (each.release or each).with_members(guarded))


def encode_pointer(pointer: Pointer) -> bytes:
    """Encode a pointer so that an older sdk runs what it safely can, and refuses the rest."""

    def unguarded(member: InstalledVersion) -> InstalledVersion:
        if not any(each.fallback for each in member.race.passing):
            return member
        return replace(member, race=member.race.without_guards(), guarded_race=member.race)

    def stored(installed: InstalledVersion) -> InstalledVersion:
        installed = installed.with_members(unguarded)
        only = find_member(installed.members, ONLY)
        return installed if only is None else replace(only, release=installed)

    number = STORE_FORMAT if len(pointer.active.members) > 1 else 1
    return msgspec.json.encode(replace(with_each(pointer, stored), format=number))


def with_each(pointer: Pointer, change: Callable[[InstalledVersion], InstalledVersion]) -> Pointer:
    return replace(
        pointer,
        active=change(pointer.active),
        previous=pointer.previous and change(pointer.previous),
        last_healthy=pointer.last_healthy and change(pointer.last_healthy),
    )


def find_store(name: str) -> Store:
    """The first store that has this model."""
    stores = [Store(folder) for folder in store_folders()]
    for store in stores:
        try:
            if is_name(name) and store.pointer_path(name).lstat():
                return store
        except (FileNotFoundError, NotADirectoryError):
            continue
        except PermissionError as cause:
            raise ModelNotFoundError(
                f"This user may not read the store {store.root}. See `edge-agent doctor`."
            ) from cause
    deployed = [known for store in stores for known in store.names()]
    raise ModelNotFoundError(
        f"No model {name!r} is deployed in {' or '.join(str(store.root) for store in stores)}. "
        f"{suggest(name, deployed)} Deploy it with `edge deploy`, or set EDGE_STORE."
    )
