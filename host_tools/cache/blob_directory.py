"""Files under the names of their hashes, as a bundle holds them."""

import shutil
from pathlib import Path
from typing import NamedTuple

from sdk.bundle.blob import Blob


class StoredFile(NamedTuple):
    file: Blob
    weights: Blob | None = None
    opset: int | None = None
    ir_version: int | None = None

    @property
    def blobs(self) -> tuple[Blob, ...]:
        return (self.file, self.weights) if self.weights else (self.file,)

    @property
    def size(self) -> int:
        return sum(blob.size for blob in self.blobs)


def shelve(path: Path, shelf: Path, *, keep: bool = False) -> Blob:
    """Move `path` to the shelf, or with `keep`, copy it there."""
    blob = Blob.of_file(path)
    if keep:
        shutil.copyfile(path, shelf / blob.sha256)
    else:
        path.replace(shelf / blob.sha256)
    return blob
