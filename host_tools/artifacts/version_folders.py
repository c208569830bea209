"""The folder `versions` of a host or a hub: what it holds, and deleting from it safely."""

import os
import secrets
import shutil
import stat
import time
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, suppress
from pathlib import Path

import msgspec

from host_tools.artifacts.retention import Deployed, Needs, merge_records, why_kept
from sdk.base.files import write_atomically
from sdk.base.formats import decode_versioned, is_digest
from sdk.base.locks import locked
from sdk.bundle.blob_directory import BlobDirectory
from sdk.bundle.release import decode_release
from sdk.errors import EdgeError
from sdk.limits import NEW_VERSION_SECONDS

STAGING, _DROPPED = ".staging-", ".dropped-"
_RECORDS = "deployed.json"
_FORMAT = 1
_UNREADABLE = f"its {_RECORDS} is damaged, or from a newer edgeship"


class _Records(msgspec.Struct, kw_only=True):
    format: int = _FORMAT
    deployed: list[Deployed] = []


class VersionFolders:
    """A folder's time is when its version was last stored, packed or deployed."""

    def __init__(self, root: Path) -> None:
        self.root = root
        root.mkdir(exist_ok=True)

    def stored_at(self) -> dict[str, float]:
        return {it.name: at for it, at in self._folders() if is_digest(it.name)}

    def hold(self, version: str) -> None:
        """Keep a version for another day, since a command is about to use it."""
        with self._lock(), suppress(FileNotFoundError):
            os.utime(self.root / version)

    def create(self, version: str) -> None:
        """Make and hold a version's folder. Until `note` is called, it was never deployed."""
        self.hold(version)
        with suppress(FileExistsError):
            (self.root / version).mkdir()
            self._write(version, [])

    def note(self, record: Deployed) -> None:
        """Save that a version was deployed, if it is stored here."""
        with self._lock(), suppress(FileNotFoundError, EdgeError):
            if (saved := self._read(record.version)) is None:
                saved = [
                    it for it in self._from_manifest(record.version) if it.model == record.model
                ]
            if (records := merge_records([*saved, record])) != saved:
                self._write(record.version, records)

    def records(self, version: str) -> list[Deployed]:
        with suppress(EdgeError):
            records = self._read(version)
            return self._from_manifest(version) if records is None else records
        return []

    def reasons(self, needs: Needs) -> dict[str, str | None]:
        """Return why each stored version is kept, or None for one that nothing needs."""
        stored_at = self.stored_at()
        records = (each for version in stored_at for each in self.records(version))
        kept = why_kept(stored_at, records, needs, time.time())
        return {version: kept.get(version) or self._doubt(version) for version in stored_at}

    def leftovers(self) -> list[str]:
        """Return the names of the folders that killed commands left behind."""
        return [
            path.name
            for path, at in self._folders()
            if path.name.startswith(_DROPPED) or (path.name.startswith(STAGING) and _is_old(at))
        ]

    def tidy(self, needs: Needs) -> list[str]:
        """Delete all that nothing needs, and return the names of the folders."""
        spare = [version for version, why in self.reasons(needs).items() if why is None]
        return [name for name in (*self.leftovers(), *spare) if self.drop(name)]

    def drop(self, name: str, *, even_new: bool = False) -> bool:
        """Delete a folder, unless a command has just begun to hold it. No half of it stays."""
        dropped = self.root / f"{_DROPPED}{secrets.token_hex(8)}"
        try:
            with self._lock():
                is_held = not _is_old((self.root / name).stat().st_mtime)
                if is_held and not (even_new or name.startswith(_DROPPED)):
                    return False
                (self.root / name).rename(dropped)
        except FileNotFoundError:  # Another command has dropped it.
            return False
        shutil.rmtree(dropped, ignore_errors=True)
        return True

    def size(self, names: Iterable[str]) -> int:
        """Return the bytes that dropping these folders frees. Versions share files by links."""
        links, size = Counter[int](), 0
        for path in (each for name in names for each in (self.root / name).rglob("*")):
            with suppress(FileNotFoundError):
                if stat.S_ISREG((status := path.lstat()).st_mode):
                    links[status.st_ino] += 1
                    size += status.st_size * (links[status.st_ino] == status.st_nlink)
        return size

    def _folders(self) -> Iterator[tuple[Path, float]]:
        for path in self.root.iterdir():
            with suppress(FileNotFoundError):
                if stat.S_ISDIR((status := path.lstat()).st_mode):
                    yield path, status.st_mtime

    def _lock(self) -> AbstractContextManager[None]:
        return locked(self.root.with_suffix(".lock"), timeout=30)

    def _read(self, version: str) -> list[Deployed] | None:
        path = self.root / version / _RECORDS
        with suppress(FileNotFoundError):
            return decode_versioned(path.read_bytes(), _Records, _FORMAT, str(path)).deployed
        return None

    def _write(self, version: str, records: list[Deployed]) -> None:
        data = msgspec.json.encode(_Records(deployed=records))
        write_atomically(self.root / version / _RECORDS, data)

    def _doubt(self, version: str) -> str | None:
        try:
            self._read(version)
        except EdgeError:
            return _UNREADABLE
        return None

    def _from_manifest(self, version: str) -> list[Deployed]:
        """An earlier release left no record, so its versions count as deployed when stored."""
        folder = self.root / version
        with suppress(FileNotFoundError):
            release = decode_release((folder / version).read_bytes(), BlobDirectory(folder).read)
            at = (folder / "seal.json").stat().st_mtime
            model, target = release.name, release.target
            return [Deployed(model=model, target=target, version=version, first=at, last=at)]
        return []


def _is_old(at: float) -> bool:
    return time.time() - at >= NEW_VERSION_SECONDS
