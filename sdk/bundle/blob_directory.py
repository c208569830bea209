"""A folder of files that are named by their hashes."""

from __future__ import annotations

import os
import shutil
from contextlib import suppress
from pathlib import Path

from sdk.base.files import move_durably, write_atomically
from sdk.bundle.blob import Blob


class BlobDirectory:
    """A folder of blobs. The caller creates the folder, and may keep other files in it."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def path(self, blob: Blob) -> Path:
        return self.folder / blob.sha256

    def holds(self, blob: Blob) -> bool:
        """Whether the file is there. Only `is_intact` reads it."""
        return self.path(blob).exists()

    def is_intact(self, blob: Blob) -> bool:
        return blob.is_at(self.path(blob))

    def read(self, blob: Blob) -> bytes:
        return self.path(blob).read_bytes()

    def write(self, data: bytes) -> Blob:
        """Store `data`, so that a power cut leaves all of it or none."""
        blob = Blob.of_bytes(data)
        write_atomically(self.path(blob), data)
        return blob

    def commit(self, source: Path, blob: Blob) -> None:
        """Move in a file that is known to be `blob`, so that a power cut leaves all or none."""
        move_durably(source, self.path(blob))

    def take_from(self, folder: Path, blob: Blob) -> bool:
        """Return whether the file is intact here, if need be as a link to the one in `folder`."""
        if not self.holds(blob) and blob.is_at(folder / blob.sha256):
            with suppress(OSError):  # FAT and exFAT have no links.
                os.link(folder / blob.sha256, self.path(blob))
        return self.is_intact(blob)

    def stage(self, source: Path, *, copy: bool = False) -> Blob:
        """Hash a file, and move or copy it in. For scratch folders: it does not flush the disk."""
        blob = Blob.of_file(source)
        if copy:
            shutil.copyfile(source, self.path(blob))
        else:
            source.replace(self.path(blob))
        return blob
