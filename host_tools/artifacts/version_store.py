"""The versions that this host can send, in `EDGE_HOME/versions/VERSION`.

Each folder holds `seal.json`, `deployed.json`, the manifests and the release's files under their
hashes, and `parcels/`, which has the compressed files and deltas that devices download.
"""

import hashlib
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import msgspec

from host_tools.artifacts.version_folders import STAGING, VersionFolders
from host_tools.fleet.home import Fleet
from sdk.base.files import write_atomically
from sdk.base.formats import AGENT, is_digest
from sdk.base.progress import Progress, labelled
from sdk.bundle.blob import Blob
from sdk.bundle.blob_directory import BlobDirectory
from sdk.bundle.manifest import Manifest, Variant
from sdk.bundle.release import Release, decode_release, find_member
from sdk.bundle.seal import Seal, decode_seal
from sdk.errors import TrustError
from sdk.limits import PIECE_BYTES
from sdk.protocol import wire
from sdk.protocol.messages import Catalog, Parcel, Want
from sdk.protocol.upgrades import Upgrade
from sdk.protocol.wire import Piece
from sdk.transfer import codec


class _Change(NamedTuple):
    """A file, and the one that it may be sent as a delta against."""

    file: Blob
    base: Blob
    base_path: Path
    spans: list[codec.Span]


class VersionStore:
    def __init__(self, fleet: Fleet) -> None:
        self._root = fleet.folder / "versions"
        self.folders = VersionFolders(self._root)

    @contextmanager
    def staging(self) -> Iterator[Path]:
        """Yield a temporary folder in which to gather a version's files."""
        with tempfile.TemporaryDirectory(prefix=STAGING, dir=self._root) as folder:
            yield Path(folder)

    def put(self, manifest_bytes: bytes, seal: Seal, staged: Path) -> str:
        version = Blob.of_bytes(manifest_bytes).sha256
        files = self._files(version)
        self.folders.create(version)
        self._parcels(version).folder.mkdir(parents=True, exist_ok=True)
        for blob in _decode_version(manifest_bytes, BlobDirectory(staged).read).contents:
            files.commit(staged / blob.sha256, blob)
        files.write(manifest_bytes)
        # The seal is written last, because it marks the version as complete.
        write_atomically(files.folder / "seal.json", msgspec.json.encode(seal))
        return version

    def has(self, version: str) -> bool:
        return is_digest(version) and (self._root / version / "seal.json").exists()

    def folder(self, version: str) -> Path:
        """The folder that holds each of a version's files, under its hash."""
        return self._root / version

    def release(self, version: str) -> Release:
        return _decode_version(
            (self._root / version / version).read_bytes(), self._files(version).read
        )

    def catalog(self, version: str, base: str | None, progress: Progress) -> Blob:
        """Pack a version for a device that holds `base`: every file whole, and as a delta.

        A fallback that has its variant's weights is a delta against that variant, whatever `base`.
        What a release shares with `base` is left to a second catalog, which few devices need.
        """
        self.folders.hold(version)
        folder, release = self._root / version, self.release(version)
        before = self.release(base) if base and base != version and self.has(base) else None
        held = _held_parts(before) if before and release.manifests else set()
        progress("packing the files")
        parcels = [self._parcel(version, Blob.of_file(folder / version))]
        for name, (manifest, blob) in release.members.items():
            if blob not in held:
                parcels += [self._parcel(version, each) for each in (blob, *manifest.blobs)]
                parcels += self._member_deltas(version, name, before, labelled(progress, name))
        for name, file in release.files.items():
            if file not in held:
                parcels.append(self._parcel(version, file))
                if before and (old := before.files.get(name)):
                    change = _Change(file, old, self._files(before.version).path(old), [])
                    parcels += self._deltas(version, [change])
        whole = self.catalog(version, None, progress) if held & _held_parts(release) else None
        seal = decode_seal((folder / "seal.json").read_bytes(), str(folder / "seal.json"))
        catalog = Catalog(Seal(seal.fleet, seal.signed), tuple(dict.fromkeys(parcels)), whole)
        return self._parcels(version).write(wire.encode(catalog))

    def files(self, version: str, catalog: Blob) -> dict[Blob, Path]:
        """Return the paths of a catalog and of every blob that it names."""
        named = (blob for each in self._listed(version, catalog) for blob in each.blobs)
        return {blob: self._parcels(version).path(blob) for blob in (*named, catalog)}

    def bounds(self, version: str, base: str | None, catalog: Blob) -> tuple[int, int]:
        """Return the least and the most bytes that a device on `base` may download.

        The least is for one variant with the best deltas, and the most for all variants in full.
        """
        release = self.release(version)
        held = self.release(base).contents if base and self.has(base) else ()
        sizes: dict[str, list[int]] = {}
        for parcel in self._listed(version, catalog):
            size = parcel.data.size + (parcel.index.size if parcel.index else 0)
            sizes.setdefault(parcel.file.sha256, []).append(size)

        def least(*blobs: Blob) -> int:
            return sum(min(sizes[blob.sha256]) for blob in blobs if blob not in held)

        def with_fallback(manifest: Manifest, variant: Variant) -> int:
            fallbacks = (least(*each.blobs) for each in manifest.fallbacks_of(variant))
            return least(*variant.blobs) + min(fallbacks, default=0)

        fewest = min(sizes[version]) + least(*{*release.manifests, *release.files.values()})
        for manifest, blob in release.members.values():
            if blob.sha256 in sizes:
                fewest += least(*manifest.golden.replayed_blobs)
                fewest += min(with_fallback(manifest, each) for each in manifest.variants)
        return catalog.size + fewest, catalog.size + sum(map(max, sizes.values()))

    def pieces(self, want: Want) -> Iterator[Piece]:
        """Yield the pieces that a device asked for, or none if this host lacks the version."""
        path = self._parcels(want.version).folder / want.blob
        with suppress(FileNotFoundError), path.open("rb") as file:
            file.seek(want.first * PIECE_BYTES)
            for number in range(want.first, want.first + want.count):
                if data := file.read(PIECE_BYTES):
                    yield Piece(want.blob, number, data)

    def _files(self, version: str) -> BlobDirectory:
        return BlobDirectory(self._root / version)

    def _parcels(self, version: str) -> BlobDirectory:
        return BlobDirectory(self._root / version / "parcels")

    def _listed(self, version: str, catalog: Blob) -> tuple[Parcel, ...]:
        return wire.decode(self._parcels(version).read(catalog), Catalog).parcels

    def _member_deltas(
        self, version: str, name: str, before: Release | None, progress: Progress
    ) -> Iterator[Parcel]:
        manifest, derived = self.release(version).members[name].manifest, set()
        for fallback, changes in self._sharing_weights(version, manifest):
            yield from self._deltas(version, changes)
            derived.add(fallback.name)
        if before is None or (replaced := find_member(before.members, name)) is None:
            return
        earlier = {
            it.name: it for it in (*replaced.manifest.variants, *replaced.manifest.fallbacks)
        }
        for variant in (*manifest.variants, *manifest.fallbacks):
            if variant.name in earlier and variant.name not in derived:
                progress(f"working out what changed in {variant.name}")
                old = earlier[variant.name]
                yield from self._deltas(
                    version, self._changes(version, variant, before.version, old)
                )

    def _sharing_weights(
        self, version: str, manifest: Manifest
    ) -> Iterator[tuple[Variant, list[_Change]]]:
        """Yield each fallback that mostly shares its variant's tensors, with its differences."""
        for variant in manifest.variants:
            for fallback in manifest.fallbacks_of(variant):
                if fallback in manifest.fallbacks:
                    changes = list(self._changes(version, fallback, version, variant))
                    unpaired = sum(
                        each.file.size - sum(span.length for span in each.spans) for each in changes
                    )
                    if unpaired < fallback.size / 2:
                        yield fallback, changes

    def _changes(self, version: str, new: Variant, base: str, old: Variant) -> Iterator[_Change]:
        # It loads onnx, which few commands need.
        from host_tools.artifacts.spans import matching_spans

        here, there = self._files(version), self._files(base)
        graphs = (here.path(new.file), there.path(old.file))
        for file, base_file in zip(new.blobs, old.blobs, strict=False):
            if file == base_file:
                continue
            paths = (here.path(file), there.path(base_file))
            spans = matching_spans(*paths) if file == new.file else matching_spans(*paths, *graphs)
            yield _Change(file, base_file, paths[1], spans)

    def _deltas(self, version: str, changes: Iterable[_Change]) -> Iterator[Parcel]:
        for change in changes:
            delta = self._parcel(version, change.file, change)
            if delta.data.size < self._parcel(version, change.file).data.size:
                yield delta

    def _parcel(self, version: str, file: Blob, change: _Change | None = None) -> Parcel:
        _, base, base_path, spans = change or (file, None, None, [])
        parcels, against = self._parcels(version), base.sha256[:16] if base else "whole"
        record = parcels.folder / f"{file.sha256[:16]}-{against}.json"
        # Another version may have packed it, as when one member of a release has not changed.
        for packed in (record, *self._root.glob(f"*/parcels/{record.name}")):
            with suppress(FileNotFoundError, msgspec.DecodeError):
                parcel = msgspec.json.decode(packed.read_bytes(), type=Parcel)
                if all(parcels.take_from(packed.parent, it) for it in parcel.blobs):
                    return parcel
        with self.staging() as scratch:
            encoded = scratch / "encoded"
            codec.encode(self._files(version).path(file), encoded, base_path, spans)
            data = Blob.of_file(encoded)
            index = parcels.write(_piece_hashes(encoded)) if data.size > PIECE_BYTES else None
            parcels.commit(encoded, data)
        parcel = Parcel(file, data, index, base)
        write_atomically(record, msgspec.json.encode(parcel))
        return parcel


def _decode_version(data: bytes, read: Callable[[Blob], bytes]) -> Release:
    """An agent upgrade is stored and packed as a release that has only side files."""
    with suppress(TrustError):
        return Release(Blob.of_bytes(data).sha256, AGENT, "", {}, wire.decode(data, Upgrade).wheels)
    return decode_release(data, read)


def _held_parts(release: Release) -> set[Blob]:
    """The members' manifests and the side files, which a device that runs the release has."""
    return {*(each.blob for each in release.members.values()), *release.files.values()}


def _piece_hashes(path: Path) -> bytes:
    with path.open("rb") as file:
        pieces = iter(lambda: file.read(PIECE_BYTES), b"")
        return b"".join(hashlib.sha256(piece).digest() for piece in pieces)
