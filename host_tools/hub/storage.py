"""The model data on the hub's disk, within a limit. Laid out for `VersionStore` to serve."""

import logging
import shutil
import time
from collections.abc import Collection, Iterator
from pathlib import Path

from msgspec.structs import replace

from host_tools.artifacts.retention import HELD, NEW, UNSURE, Deployed, Needs, Stored
from host_tools.artifacts.version_folders import VersionFolders
from sdk.base.formats import is_digest
from sdk.base.text import format_size
from sdk.bundle.blob import Blob
from sdk.bundle.blob_directory import BlobDirectory
from sdk.bundle.manifest import short
from sdk.errors import EdgeError, TrustError
from sdk.limits import MIB
from sdk.protocol import wire
from sdk.protocol.messages import Catalog

log = logging.getLogger("edgeship")

# However short room is, a version stays this long after a handover, while its entries arrive.
_GRACE_SECONDS = 600
# Left free for the reports and the rules.
_SPARE_BYTES = 64 * MIB


class HubStorage:
    def __init__(self, folder: Path, limit: int) -> None:
        self.limit = limit
        self._folder = folder
        self.folders = VersionFolders(folder)
        self._needs: Needs | None = None
        self._offered_at: dict[str, float] = {}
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
        if version not in self._offered_at:
            self.folders.hold(version)
        self._offered_at[version] = time.monotonic()

    def reserve(self, version: str, lacking: list[Blob]) -> None:
        """Make room for these files, dropping unused versions if need be, or raise."""
        partial = map(self.partial(version).path, lacking)
        needed = sum(blob.size for blob in lacking) - sum(map(_size_of, partial))
        self.recount(version)
        free = shutil.disk_usage(self._folder).free - _SPARE_BYTES
        room = min(self.limit - self.used, free)
        spare = [each for each in self._spare() if each != version]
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
        self.folders.hold(version)
        self._sizes[version] = self._sizes.get(version, 0) + needed

    def recount(self, version: str) -> None:
        if (self._folder / version).exists():
            self._sizes[version] = _size_of(self._folder / version)

    def note(self, record: Deployed) -> None:
        """Save that a version was deployed, if the hub has it."""
        try:
            self.folders.note(self._checked(record))
        except OSError as error:  # Serving devices matters more.
            log.warning("Cannot note that %s was deployed: %s", short(record.version), error)

    def tidy(self, needs: Needs) -> None:
        """Take in what the fleet needs now, and drop what the rule does not keep."""
        for version in _asked_for(self._needs) - _asked_for(needs):
            self._offered_at.pop(version, None)  # It needs no grace period: it was used.
        self._needs = needs
        for name in self.folders.leftovers():
            self.folders.drop(name)
        self.prune(self._sizes.keys())

    def prune(self, versions: Collection[str]) -> None:
        """Drop those of `versions` that nothing needs."""
        reasons = self._reasons()
        for version in [each for each in versions if reasons.get(each, NEW) is None]:
            self._drop(version)

    def listing(self, after: str) -> Iterator[Stored]:
        """Yield the versions above `after`, in order. A record's catalog has all its files."""
        for version, why in sorted(self._reasons().items()):
            if version > after:
                records = tuple(map(self._checked, self.folders.records(version)))
                yield Stored(version=version, why_kept=why, deployed=records)

    def spare_bytes(self) -> int:
        return self.folders.size(it for it, why in self._reasons().items() if why is None)

    def _checked(self, record: Deployed) -> Deployed:
        is_whole = record.catalog and self._has_all(record.version, record.catalog)
        return record if is_whole else replace(record, catalog=None)

    def _has_all(self, version: str, catalog: Blob) -> bool:
        parcels = self.parcels(version)
        try:
            listed = wire.decode(parcels.read(catalog), Catalog)
        except (OSError, TrustError):
            return False
        has_own = all(parcels.holds(blob) for each in listed.parcels for blob in each.blobs)
        return has_own and (listed.whole is None or self._has_all(version, listed.whole))

    def _reasons(self) -> dict[str, str | None]:
        since = time.monotonic() - _GRACE_SECONDS
        self._offered_at = {version: at for version, at in self._offered_at.items() if at > since}
        if self._needs is None:
            return dict.fromkeys(self.folders.stored_at(), UNSURE)
        reasons = self.folders.reasons(self._needs).items()
        return {it: why or (NEW if it in self._offered_at else None) for it, why in reasons}

    def _spare(self) -> list[str]:
        """Return the versions that may give way when room is short, the least needed first."""
        reasons, stored_at = self._reasons(), self.folders.stored_at()
        if self._needs is None:
            return []
        spare = (self._sizes.keys() & reasons) - _asked_for(self._needs) - self._offered_at.keys()
        ranks = {None: 0, NEW: 1, HELD: 3}
        return sorted(spare, key=lambda it: (ranks.get(reasons[it], 2), stored_at[it], it))

    def _drop(self, version: str) -> int:
        self.folders.drop(version, even_new=True)
        log.info("Dropped %s, which no device is to get.", short(version))
        return self._sizes.pop(version, 0)


def _asked_for(needs: Needs | None) -> set[str]:
    return {it for it, why in needs.versions.items() if why != HELD} if needs else set()


def _size_of(path: Path) -> int:
    return sum(each.stat().st_size for each in (path, *path.rglob("*")) if each.is_file())
