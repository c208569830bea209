"""The file of a download: resumes it after an interruption, and verifies it at the end."""

from __future__ import annotations

from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO, Callable, Iterator

from sdk.bundle.blob import Blob
from sdk.bundle.manifest import short
from sdk.errors import TrustError
from sdk.limits import PIECE_BYTES
from sdk.transfer.download import Download


@contextmanager
def resumed(
    download: Download, path: Path, check: Callable[[], None] = lambda: None
) -> Iterator[BinaryIO]:
    """Open `path` to append after its last valid piece, and advance `download` to there."""
    path.touch()
    with path.open("r+b") as file:
        while download.resume(file.read(PIECE_BYTES)):
            check()
        file.truncate(file.seek(min(download.done * PIECE_BYTES, download.blob.size)))
        yield file


def verify_file(path: Path, blob: Blob) -> None:
    """Raise `TrustError` unless the file is `blob`. A wrong one is deleted, so none resumes it."""
    if Blob.of_file(path) != blob:
        path.unlink()
        raise TrustError(f"file {short(blob.sha256)} does not match its hash")
