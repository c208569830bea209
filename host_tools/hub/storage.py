"""The model data on the hub's disk, within a limit. Laid out for `VersionStore` to serve."""

import logging
import os
import shutil
import time
from pathlib import Path

from sdk.base.formats import is_digest
from sdk.base.text import format_size
from sdk.bundle.blob import Blob
from sdk.bundle.blob_directory import BlobDirectory
from sdk.bundle.manifest import short
from sdk.errors import EdgeError
from sdk.limits import MIB

log = logging.getLogger("edgeship")

_UNUSED_SECONDS = 7 * 24 * 3600
# A version is kept this long after a handover, while the entries that name it arrive.
_GRACE_SECONDS = 600
# Left free for the reports and the rules.
_SPARE_BYTES = 64 * MIB


class HubStorage:
    def __init__(self, folder: Path, limit: int) -> None:
        self.limit = limit
        self._folder = folder
        self._in_use: frozenset[str] = frozenset()
        self._offered_at: dict[str, float] = {}
        folder.mkdir(exist_ok=True)
        # Each version's bytes on disk, plus those reserved for a handover that is under way.
        self._sizes = {
            each.name: _size_of(each) for each in folder.iterdir() if is_digest(each.name)
        }

    @property
    def used(self) -> int:
        return sum(self._sizes.values())

    def parcels(self, version: str) -> BlobDirectory:
        return BlobDirectory(self._folder / version / "parcels")

    def partial(self, version: str) -> BlobDirectory:
        """The downloads under way, each named by the hash that it will have."""
        return BlobDirectory(self._folder / version / "partial")

    def holds(self, version: str, blob: Blob) -> bool:
        """Whether the blob is stored and intact. A damaged file is deleted, to be fetched again."""
        path = self.parcels(version).path(blob)
        if path.exists() and Blob.of_file(path).sha256 != blob.sha256:
            log.warning("A file of %s is damaged, and is fetched again.", short(version))
            path.unlink()
        return path.exists()

    def borrow(self, version: str, blob: Blob) -> bool:
        """Link to another version's copy, as of a member that has not changed, if there is one."""
        copies = list(self._folder.glob(f"*/parcels/{blob.sha256}"))
        if copies:
            self.parcels(version).folder.mkdir(parents=True, exist_ok=True)
        return any(self.parcels(version).take_from(each.parent, blob) for each in copies)

    def offered(self, version: str) -> None:
        self._offered_at[version] = time.monotonic()

    def reserve(self, version: str, lacking: list[Blob]) -> None:
        """Make room for these files, dropping unused versions if need be, or raise."""
        partial = map(self.partial(version).path, lacking)
        needed = sum(blob.size for blob in lacking) - sum(map(_size_of, partial))
        self.recount(version)
        free = shutil.disk_usage(self._folder).free - _SPARE_BYTES
        room = min(self.limit - self.used, free)
        spare = [each for each in self._unused() if each != version]
        if needed > (most := room + sum(self._sizes[each] for each in spare)):
            fix = "Free some of its disk" if room == free else "Raise its `max_disk`"
            raise EdgeError(
                f"it needs {format_size(needed)} more, and has room for "
                f"{format_size(max(most, 0))}. {fix}, or remove models from devices."
            )
        while needed > room:
            room += self._drop(spare.pop(0))
        for blobs in (self.parcels(version), self.partial(version)):
            blobs.folder.mkdir(parents=True, exist_ok=True)
        os.utime(self._folder / version)
        self._sizes[version] = self._sizes.get(version, 0) + needed

    def recount(self, version: str) -> None:
        if (self._folder / version).exists():
            self._sizes[version] = _size_of(self._folder / version)

    def tidy(self, in_use: frozenset[str]) -> None:
        """Drop what has not been `in_use` for a week."""
        for version in (self._in_use | in_use) & self._sizes.keys():
            os.utime(self._folder / version)
        for version in self._in_use - in_use:  # These need no grace period: they were used.
            self._offered_at.pop(version, None)
        self._in_use = in_use
        for version in self._unused():
            if time.time() - self._last_used(version) > _UNUSED_SECONDS:
                self._drop(version)

    def _unused(self) -> list[str]:
        """Return the versions that may be dropped, the longest unused first."""
        since = time.monotonic() - _GRACE_SECONDS
        self._offered_at = {version: at for version, at in self._offered_at.items() if at > since}
        unused = self._sizes.keys() - self._in_use - self._offered_at.keys()
        return sorted(unused, key=lambda version: (self._last_used(version), version))

    def _last_used(self, version: str) -> float:
        return (self._folder / version).stat().st_mtime

    def _drop(self, version: str) -> int:
        shutil.rmtree(self._folder / version)
        log.info("Dropped %s, which no device is to get.", short(version))
        return self._sizes.pop(version)


def _size_of(path: Path) -> int:
    return sum(each.stat().st_size for each in (path, *path.rglob("*")) if each.is_file())
