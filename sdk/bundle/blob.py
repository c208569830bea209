"""A file of a bundle, named by its content."""

from __future__ import annotations

import hashlib
from pathlib import Path

from msgspec import Struct

from sdk.base.files import sha256_of_file
from sdk.base.formats import check_digest
from sdk.base.text import format_limit
from sdk.limits import MAX_FILE_BYTES


class Blob(Struct, frozen=True):
    """A file, named by its content. Bundles and stores keep it under the name `sha256`."""

    sha256: str
    size: int

    def __post_init__(self) -> None:
        check_digest(self.sha256)
        if not 0 <= self.size <= MAX_FILE_BYTES:
            limit = format_limit(MAX_FILE_BYTES)
            raise ValueError(f"a file of {self.size} bytes is beyond the limit of {limit}")

    @classmethod
    def of_bytes(cls, data: bytes) -> Blob:
        return cls(hashlib.sha256(data).hexdigest(), len(data))

    @classmethod
    def of_file(cls, path: Path) -> Blob:
        return cls(sha256_of_file(path), path.stat().st_size)

    def is_at(self, path: Path) -> bool:
        """Whether `path` holds exactly this file."""
        try:
            return Blob.of_file(path) == self
        except PermissionError:
            raise
        except OSError:  # Missing, or on a block that the card can no longer read.
            return False
