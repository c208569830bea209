"""A variant's files, once they are stored under their hashes."""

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
